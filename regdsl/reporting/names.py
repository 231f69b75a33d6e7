"""Formats the user's feature and output names for display, and selects the entries to display."""

from collections.abc import Hashable, Sequence
from heapq import nlargest
from typing import TYPE_CHECKING, Any

import numpy as np

from regdsl.common.escaping import escape_control_characters
from regdsl.data.target import Target
from regdsl_solvers.common.arrays import Array

if TYPE_CHECKING:
    import networkx as nx


def format_output_name(name: object) -> str:
    """Return a name as text. That of an output may be a pair of a target column and a task."""
    return " / ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def format_label(name: object, max_length: int = 100) -> str:
    """Return `name` as one printable line. A long one is cut in the middle, since related names differ at the end."""
    text = escape_control_characters(format_output_name(name))
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def format_list(names: Sequence[object], max_count: int = 12) -> str:
    remainder = [f"… ({len(names) - max_count:,} more)"] if len(names) > max_count else []
    return ", ".join([*map(format_label, names[:max_count]), *remainder])


def format_feature_label(feature_names: Sequence[str] | None, index: int) -> str:
    return format_label(feature_names[index]) if feature_names else f"x{index}"


def format_output_labels(target: Target) -> list[str]:
    """Return one label per row of the coefficient matrix. The label of a single output is empty."""
    return [""] if target.is_single else [format_label(name) for name in target.outputs]


def format_choice(value: float | str) -> str:
    """Return a chosen hyperparameter value as a spec writes it."""
    return str(value).lower() if isinstance(value, bool | str) else f"{value:.4g}"


def find_largest_indices(values: Array, max_count: int) -> list[int]:
    """Return the indices of up to `max_count` nonzero values, by decreasing magnitude."""
    nonzero = np.flatnonzero(values)
    indices: list[int] = nonzero[np.argsort(-np.abs(values[nonzero]), kind="stable")[:max_count]].tolist()
    return indices


def find_heaviest_edges(graph: nx.Graph[Any], max_count: int) -> list[tuple[Hashable, Hashable, float]]:
    """Return up to `max_count` edges as (tail, head, weight), by decreasing absolute weight."""
    return nlargest(max_count, graph.edges(data="weight", default=1.0), key=lambda edge: abs(edge[2]))
