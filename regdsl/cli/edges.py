"""Rules between labels as a CSV file of edges."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from regdsl.common.errors import Error, warn
from regdsl.data.frames import Table
from regdsl.data.frames.levels import LevelIndex
from regdsl.data.target import is_unknown, learn_levels
from regdsl.io.answers import read_sheet
from regdsl.language.rules import Rule, create_edge_rule
from regdsl.language.spec import Spec
from regdsl_grammar import did_you_mean

_COLUMN_NAMES = ("source", "target", "kind", "probability")


def add_edge_rules(spec: Spec, path: Path | None, labels: Sequence[str], encoding: str) -> Spec:
    """Return `spec` with the rules of the file that `--constraints` names."""
    if path is None:
        return spec
    table = read_sheet(path, _COLUMN_NAMES, encoding)
    columns = {name: table.to_text(name).to_array() for name in table.names}
    _check_columns(table, columns)
    if len(labels) == 1:  # a column of classes, whose taxonomy this is
        ends = np.concatenate([columns["source"], columns["target"]])
        labels = learn_levels(ends[~is_unknown(ends)], table.source)[0].tolist()
    label_index = LevelIndex(labels)
    rules = [_create_rule(table, columns, row, labels, label_index) for row in range(len(table))]
    return replace(spec, rules=(*spec.rules, *rules))


def _check_columns(table: Table, columns: Mapping[str, np.ndarray]) -> None:
    if "source" not in table or "target" not in table:
        raise Error(f"{table.source} needs the columns source and target, and has {table.format_names()}")
    for name in (name for name in table.names if name not in _COLUMN_NAMES):
        # Under a misspelled `kind`, every edge would become an implication.
        if "kind" not in table and any(str(cell).lower() in ("excludes", "agrees") for cell in columns[name]):
            raise Error(f"{table.source}: the column {name!r} holds kinds of edges; call it kind")
        if "kind" not in table or "probability" not in table:
            warn(f"{table.source}: the column {name!r} is left out; edges have only {', '.join(_COLUMN_NAMES)}")


def _create_rule(
    table: Table, columns: Mapping[str, np.ndarray], row: int, labels: Sequence[str], label_index: LevelIndex
) -> Rule:
    edge = {name: cells[row] for name, cells in columns.items() if cells[row] is not None}

    def get_label(end: str) -> str:
        if end not in edge:
            raise Error(f"{table.describe_cell(row, end)}: the label is missing")
        if (index := label_index.find_index(edge[end])) < 0:
            hint = did_you_mean(edge[end], labels)
            raise Error(f"{table.describe_cell(row, end)}: {edge[end]!r} is not among the targets{hint}")
        return labels[index]

    source = get_label("source")
    target = get_label("target")
    try:
        probability = float(edge.get("probability", "1").replace(",", "."))
    except ValueError:
        raise Error(f"{table.describe_cell(row, 'probability')}: {edge['probability']!r} is not a number") from None
    try:
        return create_edge_rule(source, target, edge.get("kind", "implies").lower(), probability)
    except Error as error:
        raise Error(f"{table.describe_cell(row, 'source')}: {error}") from None
