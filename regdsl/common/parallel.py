"""Runs independent jobs in threads, or on joblib's active Dask backend."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from regdsl_solvers.threads import map_jobs, map_threads


def count_cluster_threads() -> int:
    """Return the threads of the cluster of `joblib.parallel_config(backend="dask")`, or 0 outside such a block.

    A cluster that has no workers yet counts as one thread.
    """
    client = _get_dask_client()
    return 0 if client is None else max(1, sum(client.nthreads().values()))


def map_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each item in order. The results do not depend on the job limit."""
    if len(items) <= 1 or (client := _get_dask_client()) is None:
        return map_threads(function, items)
    from regdsl.common.dask_jobs import submit_to_cluster

    return map_jobs(function, items, partial(submit_to_cluster, client))


def _get_dask_client() -> Any:
    from joblib.parallel import get_active_backend

    return getattr(get_active_backend()[0], "client", None)
