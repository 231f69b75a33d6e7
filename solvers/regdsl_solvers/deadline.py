"""Cooperative time limits and cancellation. A deadline belongs to one context, so it never affects another thread."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

from regdsl_solvers.common.errors import Error


class SolverTimeoutError(Error):
    """Raised by `check_deadline` after the deadline."""


@dataclass
class Deadline:
    """A point in wall-clock time, so that it keeps its meaning in a worker process. It also expires with `parent`."""

    expires_at: float
    parent: Deadline | None = None

    @property
    def remaining_seconds(self) -> float:
        return min(self.expires_at - time.time(), inf if self.parent is None else self.parent.remaining_seconds)

    @property
    def is_cancelled(self) -> bool:
        return self.remaining_seconds == -inf

    def cancel(self) -> None:
        self.expires_at = -inf


_current_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def create_deadline(seconds: float = inf) -> Deadline:
    """Return a deadline that expires after `seconds`, or with the current deadline if that is earlier."""
    return Deadline(time.time() + seconds, _current_deadline.get())


@contextmanager
def use_deadline(deadline: Deadline | None) -> Iterator[None]:
    """Make `deadline` the current deadline inside the block. None suspends the current one."""
    with _current_deadline.set(deadline):
        yield


def time_limit(seconds: float) -> AbstractContextManager[None]:
    """Limit the solvers that run inside the block to `seconds` in total."""
    return use_deadline(create_deadline(seconds))


def get_remaining_seconds() -> float:
    deadline = _current_deadline.get()
    return inf if deadline is None else deadline.remaining_seconds


def is_past_deadline() -> bool:
    return get_remaining_seconds() <= 0


def check_deadline() -> None:
    """Raise `SolverTimeoutError` if the current deadline has passed."""
    if is_past_deadline():
        raise SolverTimeoutError("time_limit was reached")
