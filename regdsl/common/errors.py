"""The exceptions and warnings of regdsl."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from regdsl_grammar import Span
from regdsl_solvers.common.errors import ConvergenceWarning, Error

__all__ = [
    "ConvergenceWarning",
    "DataWarning",
    "Error",
    "SpecError",
    "WarningRecord",
    "collect_warnings",
    "create_spec_error",
    "ignore_data_warnings",
    "warn",
]

type WarningRecord = tuple[str, type[Warning]]

_collected_warnings: ContextVar[list[WarningRecord] | None] = ContextVar("collected_warnings", default=None)

_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


class SpecError(Error):
    """An error that already shows its location in a spec."""


class DataWarning(UserWarning):
    """The data was interpreted in a way that the user should check, or allowed only a simpler model."""


def create_spec_error(cause: str, span: Span | None) -> Error:
    return SpecError(span.annotate(cause)) if span else Error(cause)


@contextmanager
def collect_warnings() -> Iterator[list[WarningRecord]]:
    """Make `warn` append to the yielded list instead. Unlike `warnings.catch_warnings`, this is thread-safe."""
    records: list[WarningRecord] = []
    with _collected_warnings.set(records):
        yield records


@contextmanager
def ignore_data_warnings() -> Iterator[None]:
    """Drop each `DataWarning` that `warn` gets inside the block, and issue the other warnings after it."""
    with collect_warnings() as records:
        yield
    for message, category in records:
        if category is not DataWarning:
            warn(message, category)


def warn(message: str, category: type[Warning] = DataWarning) -> None:
    """Issue a warning, attributed to the first caller outside regdsl."""
    if (records := _collected_warnings.get()) is not None:
        records.append((message, category))
    else:
        warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PREFIX,))
