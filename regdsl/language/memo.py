"""A cache for values that depend only on a spec's inputs, shared by all folds and fits."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.language.nodes import Call, unwrap_value

_FINGERPRINT_SAMPLE_SIZE = 100_000


class Memo:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._results: dict[Hashable, tuple[object, Any]] = {}

    def get[T](self, source: tuple[object, ...], compute: Callable[[], T]) -> T:
        """Return `compute()`, cached by `source`. Concurrent callers block until the first has finished."""
        key = compute_fingerprint(source)
        with self._lock:
            if key not in self._results:
                self._results[key] = source, compute()  # the reference prevents reuse of its ids
            result: T = self._results[key][1]
            return result

    def __reduce__(self) -> tuple[Callable[..., Memo], tuple[object]]:
        return _restore_memo, (list(self._results.values()),)


def _restore_memo(entries: list[tuple[object, Any]]) -> Memo:
    memo = Memo()
    memo._results = {compute_fingerprint(source): (source, result) for source, result in entries}
    return memo


def compute_fingerprint(value: Any) -> Hashable:
    """Return a key that is equal for identical expressions over the same input objects."""
    value = unwrap_value(value)
    if isinstance(value, Call):
        return value.name, compute_fingerprint(value.arguments), compute_fingerprint(tuple(value.settings.items()))
    if isinstance(value, tuple):
        return tuple(map(compute_fingerprint, value))
    if isinstance(value, int | float | str | None):
        return isinstance(value, bool), value  # distinguishes a Boolean mask from the indices 1 and 0
    entries = getattr(value, "data", None) if sp.issparse(value) else value
    if isinstance(entries, np.ndarray) and entries.dtype.kind in "biuf":
        # Hashing a sample of the entries detects an array that was overwritten in place.
        return id(value), hash(entries.flat[:: max(1, entries.size // _FINGERPRINT_SAMPLE_SIZE) | 1].tobytes())
    return id(value)
