"""Recognizes the types of optional or slow libraries without importing them."""

import sys

from regdsl.common.errors import Error


def is_graph(value: object) -> bool:
    return "networkx" in sys.modules and isinstance(value, sys.modules["networkx"].Graph)


def is_distributed(value: object) -> bool:
    """Return whether `value` is a Dask array, series or data frame."""
    return hasattr(type(value), "to_delayed")


def check_in_memory(*values: object) -> None:
    """Reject Dask collections, for work that needs all rows in one process."""
    if any(map(is_distributed, values)):
        raise Error(
            "this needs all the rows in one process, and Dask's are never gathered silently; only fit, path and a "
            "model's predictions take a Dask X. Call .compute() on rows that fit in memory"
        )
