"""Runs independent jobs in threads, under the caller's deadline, job limit and operation counters."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from regdsl_solvers.common.counters import Operation, count_operations, merge_counts
from regdsl_solvers.deadline import Deadline, create_deadline, use_deadline

type JobMap = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]

# Starting a thread costs about as much as reading this many entries.
_MIN_JOB_ENTRIES = 200_000

_job_limit: ContextVar[int | None] = ContextVar("n_jobs", default=None)


@contextmanager
def limit_jobs(n_jobs: int | None) -> Iterator[None]:
    """Run at most `n_jobs` jobs at a time inside the block. Negative values count back from the cores, as in joblib."""
    with _job_limit.set(_job_limit.get() if n_jobs is None else n_jobs):
        yield


def use_one_blas_thread() -> AbstractContextManager[None]:
    """Limit BLAS to one thread inside the block.

    OpenBLAS's threads spin for about 0.1 s after each product, on the cores that parallel jobs are about to need.
    """
    return _blas_limiter.limit(1)


def split_work(count: int, width: int) -> list[slice]:
    """Split `count` items of `width` entries into one slice per core, or fewer if those would be small."""
    if (slice_count := count * width // _MIN_JOB_ENTRIES) <= 1:
        return [slice(0, count)]
    slice_count = min(slice_count, count, _count_cores())
    return [slice(count * k // slice_count, count * (k + 1) // slice_count) for k in range(slice_count)]


def map_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each item in order. The results do not depend on the job limit."""
    if len(items) <= 1:
        yield from map(function, items)
        return
    thread_count = min(_resolve_job_limit(), len(items))
    with _blas_limiter.limit(max(1, _count_cores() // len(items))), ThreadPoolExecutor(thread_count) as executor:
        yield from map_jobs(function, items, executor.map if thread_count > 1 else map)


def map_jobs[T, R](function: Callable[[T], R], items: Sequence[T], run_all: JobMap) -> Iterator[R]:
    """Yield `function(item)` for each item in order. `run_all` maps a function over items, in any context."""
    deadline = create_deadline()
    try:
        for result, counts in run_all(partial(_run_job, function, deadline), items):
            merge_counts(counts)
            yield result
    finally:
        # After an error or an interrupt, the running jobs must stop before an executor waits for them.
        deadline.cancel()


def _run_job[T, R](function: Callable[[T], R], deadline: Deadline, item: T) -> tuple[R, Counter[Operation]]:
    with use_deadline(deadline), limit_jobs(1), count_operations() as counts:
        return function(item), counts


@cache
def _count_cores() -> int:
    from joblib import cpu_count

    return int(cpu_count())


def _resolve_job_limit() -> int:
    from joblib.parallel import get_active_backend

    n_jobs = _job_limit.get() or get_active_backend()[1] or -1
    return n_jobs if n_jobs > 0 else max(1, _count_cores() + 1 + n_jobs)


class _BlasLimiter:
    """A reference-counted limit on BLAS threads, which keeps parallel jobs from oversubscribing the cores.

    OpenBLAS has one limit for the whole process. The first caller lowers it and the last one restores it, so that
    overlapping fits leave it as they found it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caller_count = 0
        self._restore = ExitStack()

    @contextmanager
    def limit(self, thread_count: int) -> Iterator[None]:
        with self._lock:
            if self._caller_count == 0:
                libraries = _find_blas_libraries()
                current_limit = min((library["num_threads"] for library in libraries.info()), default=thread_count)
                self._restore.enter_context(libraries.limit(limits=min(thread_count, current_limit)))
            self._caller_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._caller_count -= 1
                if self._caller_count == 0:
                    self._restore.close()


@cache
def _find_blas_libraries() -> Any:
    """Return a controller of NumPy's and SciPy's BLAS. Scanning the loaded libraries takes milliseconds."""
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_blas_limiter = _BlasLimiter()
