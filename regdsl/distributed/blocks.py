"""Dask task graphs over blocks of rows: one task per block, and tree reductions of their results."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import batched
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import narwhals  # noqa: F401  (its first import deadlocks if several of Dask's threads run it at once)
from dask.delayed import Delayed
from dask.task_spec import Task

import distributed
from regdsl.common.errors import Error, WarningRecord, collect_warnings, warn
from regdsl_solvers.common.errors import get_memory_budget

# A `dask.delayed` value, or a constant in its place.
type Lazy = Any

_REDUCTION_FAN_IN = 8
# The fractions of memory that blocks may keep between passes. Workers start to spill to disk at 0.6.
_WORKER_CACHE_FRACTION = 0.3
_LOCAL_CACHE_FRACTION = 0.5


def get_row_blocks(collection: Any) -> list[Lazy]:
    """Return the partitions of a Dask frame or series, or the full-width row blocks of a Dask array."""
    if not isinstance(collection, da.Array):
        # Dask's tuning would merge the partitions of a narrow selection of columns.
        with dask.config.set({"optimization.tune.active": False}):
            return list(collection.to_delayed())
    if any(count > 1 for count in collection.numblocks[1:]):
        collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    blocks = list(collection.to_delayed(optimize_graph=False).ravel())
    return [block.to_scipy_sparse() for block in blocks] if hasattr(collection._meta, "to_scipy_sparse") else blocks


def create_tasks(job: Callable[..., Any], name: str, *arguments: Sequence[Lazy]) -> list[Lazy]:
    """Return the lazy `job(block_index, *block_arguments)` of each block.

    `job` is embedded in each task, so that the location of the block alone determines where the task runs.
    """
    task = dask.delayed(partial(run_in_block, job), name="regdsl")
    key = f"regdsl-{name}-{uuid4().hex}"
    return [task(index, *row, dask_key_name=(key, index)) for index, row in enumerate(zip(*arguments, strict=True))]


def run_in_block[T](job: Callable[..., T], block_index: int, *arguments: Any) -> T:
    """Return `job(block_index, *arguments)`. An error names the block, because its row indices are relative to it."""
    try:
        return job(block_index, *arguments)
    except Error as error:
        raise Error(_locate_message(str(error), block_index)) from None


def _locate_message(message: str, block_index: int) -> str:
    return f"in block {block_index} of the rows: {message}"


def map_blocks(job: Callable[..., Any], name: str, *arguments: Sequence[Lazy]) -> list[Lazy]:
    """Return the lazy `job(*block_arguments)` of each block. Its warnings reach the client when it is computed."""
    return create_tasks(partial(_forward_warnings, job), name, *arguments)


def _forward_warnings[T](job: Callable[..., T], block_index: int, *arguments: Any) -> T:
    result, records = record_warnings(job, block_index, *arguments)
    for message, category in records:
        distributed.warn(message, category)
    return result


def record_warnings[T](job: Callable[..., T], block_index: int, *arguments: Any) -> tuple[T, list[WarningRecord]]:
    """Return `job(*arguments)` and the warnings that it would have issued, each naming the block."""
    with collect_warnings() as records:
        result = job(*arguments)
    return result, [(_locate_message(message, block_index), category) for message, category in records]


def issue_warnings(records: Iterable[WarningRecord]) -> None:
    """Issue the blocks' warnings in this process. Of those that differ only in row indices and counts, the first."""
    distinct: dict[str, WarningRecord] = {}
    for message, category in records:
        distinct.setdefault(re.sub(r"(?<=[ (])\d[\d,]*", "", message), (message, category))
    for message, category in distinct.values():
        warn(message, category)


def inline_reads(blocks: Sequence[Lazy]) -> list[Lazy]:
    """Return blocks that come directly from files as nested tasks, so that they never wait in a worker's memory."""
    graph = blocks[0].dask if isinstance(blocks[0], Delayed) else {}
    tasks = [graph.get(getattr(block, "key", None)) for block in blocks]
    return tasks if all(isinstance(task, Task) and not task.dependencies for task in tasks) else list(blocks)


def reduce_tasks[T](tasks: Sequence[Lazy], combine: Callable[[T, T], T]) -> T | None:
    """Compute `tasks` and combine their results in order, in a tree on the workers. None results are skipped."""
    combine_batch = dask.delayed(partial(_combine_results, combine))
    while len(tasks) > 1:
        tasks = [combine_batch(*batch) for batch in batched(tasks, _REDUCTION_FAN_IN, strict=False)]
    result: T | None = tasks[0].compute()
    return result


def _combine_results[T](combine: Callable[[T, T], T], *results: T | None) -> T | None:
    present = [result for result in results if result is not None]
    return reduce(combine, present) if present else None


def get_cache_budget() -> float:
    """Return the bytes of blocks that may stay in memory between passes."""
    client: Any = None
    with suppress(ValueError):  # without a cluster, Dask's threads do the work
        client = distributed.default_client()
    if client is None:
        return _LOCAL_CACHE_FRACTION * get_memory_budget()
    workers = client.sync(client.scheduler.identity)["workers"].values()
    return _WORKER_CACHE_FRACTION * float(sum(worker["memory_limit"] or get_memory_budget() for worker in workers))
