"""Counts the expensive operations of a fit. Each context has its own counters, so threads share none."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

type Operation = Literal["passes", "factorizations", "solves"]

_current_counts: ContextVar[Counter[Operation] | None] = ContextVar("operation_counts", default=None)


@contextmanager
def count_operations() -> Iterator[Counter[Operation]]:
    """Yield a new counter that receives the operations recorded inside the block."""
    counts = Counter[Operation]()
    with _current_counts.set(counts):
        yield counts


def record_operation(operation: Operation, count: int = 1) -> None:
    if (counts := _current_counts.get()) is not None:
        counts[operation] += count


def merge_counts(counts: Mapping[Operation, int]) -> None:
    """Add the counts of a job that ran in another context to the current counter."""
    for operation, count in counts.items():
        record_operation(operation, count)
