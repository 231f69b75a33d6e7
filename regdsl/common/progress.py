"""A progress bar on standard error, for long work in a terminal only."""

import sys
import threading
from contextlib import ExitStack
from typing import Any, Self

_DELAY_SECONDS = 0.5
_terminal_lock = threading.Lock()


class Progress:
    """A tqdm bar that appears after `_DELAY_SECONDS`. Work nested in other work shows no bar of its own."""

    def __init__(self, description: str, total: int | None = None) -> None:
        self.total = total
        self._description = description
        self._bar: Any = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if sys.stderr is not None and sys.stderr.isatty() and _terminal_lock.acquire(blocking=False):
            from tqdm import tqdm

            self._cleanup.callback(_terminal_lock.release)
            self._bar = self._cleanup.enter_context(tqdm(desc=self._description, delay=_DELAY_SECONDS, leave=False))
        return self

    def advance(self, steps: int = 1) -> None:
        if self._bar is not None:
            self._bar.total = self.total
            self._bar.update(steps)

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
