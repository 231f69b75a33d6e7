"""Runs independent jobs on a Dask cluster. Each large array is sent once, however many jobs and calls refer to it."""

import io
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
from dask.base import tokenize

from regdsl.common.errors import Error, WarningRecord, collect_warnings, warn

_MIN_SCATTERED_BYTES = 50_000
# How often the remaining jobs are submitted without a new result in between.
_MAX_ATTEMPTS = 3
_WORKER_TIMEOUT_SECONDS = 30


@dataclass(frozen=True, eq=False)
class _ScatteredArray:
    client: Any
    # A hash of the array's contents when it was scattered.
    token: str
    future: Any


# By the id of the array, for as long as it exists.
_scattered_arrays: dict[int, _ScatteredArray] = {}


def submit_to_cluster[T, R](client: Any, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each item in order, and issue each job's warnings in this process.

    Dask cannot recompute a scattered array, so it cancels the jobs that need one when its last worker dies. Those are
    submitted again, with their arrays. Dask also cancels the remaining jobs if the caller stops early.
    """
    done_count = 0
    failure_count = 0
    while done_count < len(items):
        try:
            for future in _submit_jobs(client, function, items[done_count:]):
                result, records = future.result()
                for message, category in records:
                    warn(message, category)
                done_count += 1
                failure_count = 0
                yield result
        except (CancelledError, _ScatterError) as error:
            failure_count += 1
            if failure_count == _MAX_ATTEMPTS or client.status != "running":
                raise Error(f"the Dask cluster lost a job's data {failure_count} times in a row: {error}") from error
            _forget_futures(client)


class _ScatterError(Exception):
    """A worker died while it was receiving an array."""


def _submit_jobs[T](client: Any, function: Callable[[T], Any], items: Sequence[T]) -> list[Any]:
    jobs = []
    # By id: each array, so that the id stays its own, and its future.
    scattered: dict[int, tuple[np.ndarray, Any]] = {}
    for item in items:
        file = io.BytesIO()
        pickler = _JobPickler(file)
        pickler.dump((function, item))
        for key, array in pickler.arrays.items():
            if key not in scattered:
                scattered[key] = array, _scatter_array(client, array)
        futures = [scattered[key][1] for key in pickler.arrays]
        jobs.append(client.submit(_run_pickled_job, file.getvalue(), tuple(pickler.arrays), *futures, pure=False))
    return jobs


def _scatter_array(client: Any, array: np.ndarray) -> Any:
    """Return a future of `array` on the workers: the previous one, if the array is unchanged and is still there."""
    token = tokenize(array)
    previous = _scattered_arrays.get(id(array))
    if previous and previous.client is client and previous.token == token and previous.future.status == "finished":
        return previous.future
    try:
        future = client.scatter(array, broadcast=True, hash=False, timeout=_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise Error(f"the Dask cluster has had no worker for {_WORKER_TIMEOUT_SECONDS} seconds") from None
    except (OSError, KeyError) as error:
        raise _ScatterError(error) from error
    if previous is None:
        weakref.finalize(array, _scattered_arrays.pop, id(array), None)
    _scattered_arrays[id(array)] = _ScatteredArray(client, token, future)
    return future


def _forget_futures(client: Any) -> None:
    """The client may not yet have learned which of its futures are lost."""
    for key, scattered in list(_scattered_arrays.items()):
        if scattered.client is client:
            _scattered_arrays.pop(key, None)


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Replaces each large array by its id, and collects it in `arrays`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.arrays: dict[int, np.ndarray] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not np.ndarray or value.nbytes < _MIN_SCATTERED_BYTES or value.dtype.hasobject:
            return None
        self.arrays[id(value)] = value
        return id(value)


def _run_pickled_job(job: bytes, keys: tuple[int, ...], *arrays: np.ndarray) -> tuple[Any, list[WarningRecord]]:
    unpickler = pickle.Unpickler(io.BytesIO(job))
    unpickler.persistent_load = dict(zip(keys, arrays, strict=True)).__getitem__  # type: ignore[method-assign]
    function, item = unpickler.load()
    with collect_warnings() as records:
        return function(item), records
