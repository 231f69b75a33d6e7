"""The command line's work on a directory of Parquet files."""

import logging
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from regdsl.common.errors import Error

try:
    import dask.dataframe as dd

    import distributed
except ImportError as error:
    raise Error(f"a directory of Parquet files needs Dask: install regdsl with its 'dask' extra ({error})") from None

from regdsl.api.fitting import fit
from regdsl.api.results import Fit
from regdsl.cli.columns import check_loss_options
from regdsl.cli.options import DataOptions
from regdsl.data.frames.spelling import match_spellings
from regdsl.distributed.blocks import get_row_blocks, map_blocks
from regdsl.distributed.training import check_distributable
from regdsl.io.tables import list_parquet_files
from regdsl.language.spec import Spec

_CONNECT_TIMEOUT_SECONDS = 5
_WORKER_TIMEOUT_SECONDS = 30
# Larger files are split by their row groups.
_BLOCK_SIZE = "64 MiB"


def create_local_cluster(**options: Any) -> Any:
    """Start worker processes on this machine, with no dashboard. Every port is a free one on loopback."""
    return distributed.LocalCluster(
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        # A worker would print the traceback of an error that the client reports anyway.
        silence_logs=logging.CRITICAL,
        **options,
    )


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def connect_client(scheduler: str | None) -> Iterator[Any]:
    """Yield a client of the scheduler at an address, or else of a new cluster that listens on loopback only."""
    with ExitStack() as stack:
        if scheduler is None:
            cluster = stack.enter_context(create_local_cluster())
        try:
            client = stack.enter_context(distributed.Client(scheduler or cluster, timeout=_CONNECT_TIMEOUT_SECONDS))
        except (OSError, ValueError) as error:
            raise Error(f"cannot reach a Dask scheduler at {scheduler}; is 'dask scheduler' running? {error}") from None
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise Error(f"the scheduler has no workers; start some with 'dask worker {scheduler}'") from None
        if scheduler is None:  # Ctrl-C reaches our workers too, but this process closes them, with no traceback
            client.run(_ignore_interrupts)
        try:
            yield client
        except distributed.KilledWorker:
            raise Error("workers keep dying on one block; give them more memory, or use smaller files") from None
        except FileNotFoundError as error:
            raise Error(f"every worker must see the directory under the same path: {error}") from None


def read_directory(directory: Path) -> Any:
    """Return a lazy Dask frame."""
    if not list_parquet_files(directory):
        raise Error(f"{directory} holds no Parquet files")
    try:
        return dd.read_parquet(directory.resolve(), blocksize=_BLOCK_SIZE)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {directory} as Parquet: {error}") from None


def _select_frame(frame: Any, names: Sequence[str]) -> Any:
    """Return the columns `names`, matched in any letter case."""
    new_names = match_spellings(frame.columns, names)
    old_names = {name: old_name for old_name, name in new_names.items()}
    if absent := [name for name in names if name not in frame.columns and name not in old_names]:
        raise Error(f"the directory has no column {absent[0]!r}")
    selected = frame[[old_names.get(name, name) for name in names]]
    return selected.rename(columns=new_names) if new_names else selected


def _select_series(frame: Any, name: str | None) -> Any:
    return None if name is None else _select_frame(frame, [name])[name]


def _select_targets(frame: Any, names: Sequence[str]) -> Any:
    return _select_frame(frame, names) if len(names) > 1 else _select_series(frame, names[0])


def _select_per_row(frame: Any, options: DataOptions) -> dict[str, Any]:
    names = {"task": options.task, "sample_weight": options.weight, "offset": options.offset}
    per_row = {argument: _select_series(frame, name) for argument, name in names.items()}
    if options.exposure is not None:
        log_exposures = _select_series(frame, options.exposure).map_partitions(_compute_log_exposures)
        per_row["offset"] = log_exposures if options.offset is None else per_row["offset"] + log_exposures
    return per_row


def _compute_log_exposures(exposures: Any) -> Any:
    if (exposures <= 0).any():
        raise Error(f"the column {exposures.name!r} has the value {exposures.min():g}; an exposure must be above 0")
    return np.log(exposures)


def fit_on_cluster(
    spec: Spec, options: DataOptions, variable_names: Sequence[str], target_names: Sequence[str],
    arguments: Mapping[str, Any], scheduler: str | None,
) -> Fit:  # fmt: skip
    check_distributable(spec)
    check_loss_options(spec, options, target_names)
    frame = read_directory(options.data)
    X = _select_frame(frame, variable_names)
    y = _select_targets(frame, target_names)
    per_row = _select_per_row(frame, options) | {"groups": _select_series(frame, options.group)}
    with connect_client(scheduler):
        return fit(spec, X, y, **per_row, **arguments)


def score_directory(
    model: Fit, options: DataOptions, directory: Path, target_names: Sequence[str], scheduler: str | None
) -> float:
    frame = read_directory(directory)
    y = _select_targets(frame, target_names)
    per_row = _select_per_row(frame, options)
    with connect_client(scheduler):
        return model.score(frame, y, **per_row)


def map_directory[T](directory: Path, function: Callable[[Any], T], scheduler: str | None = None) -> Iterator[T]:
    """Yield `function` of each block, a pandas frame, in order. At most one result per cluster thread is held."""
    blocks = map_blocks(function, "predict", get_row_blocks(read_directory(directory)))
    with connect_client(scheduler) as client:
        for batch in batched(blocks, sum(client.nthreads().values()), strict=False):
            yield from client.compute(list(batch), sync=True)
