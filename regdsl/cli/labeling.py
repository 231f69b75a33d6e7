"""Merges the labels in a data file with those in answer sheets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from regdsl.cli.columns import extract_class_names
from regdsl.cli.loading import Job
from regdsl.common.errors import Error, warn
from regdsl.data.target import is_unknown
from regdsl.io.answers import Answer, apply_answers, is_yes_no_column, parse_binary_labels, read_answers
from regdsl.labels.class_column import ClassColumn
from regdsl.training.binding import get_loss_name
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.objective.losses import get_loss_type


@dataclass(frozen=True, eq=False)
class Labels:
    names: tuple[str, ...]
    # 1, 0, or NaN for unknown: in the data file, and with the answers.
    initial: Array
    known: Array
    answers: list[Answer]
    # Not None if the target is a column of classes, for which `names` stand.
    class_column: ClassColumn | None


def load_labels(job: Job, sheets: Sequence[Path], classes: Sequence[str] | None) -> Labels:
    column = _find_class_column(job, classes)
    if column is None:
        names = job.target_names
        initial = parse_binary_labels(job.table, names)
    else:
        names = tuple(map(str, column.labels))
        values = extract_class_names(job.table, column.name)
        initial = column.encode(values, lambda row: job.table.describe_cell(row, column.name))
    row_ids = job.row_ids
    answers = read_answers(sheets, names, row_ids, job.options.id, job.options.encoding, column)
    return Labels(names, initial, apply_answers(initial, answers, names, row_ids, column), answers, column)


def add_answers(job: Job, sheets: Sequence[Path], classes: Sequence[str] | None) -> Job:
    """Return `job` with the answers in its targets."""
    if not (sheets or classes):
        return job
    labels = load_labels(job, sheets, classes)
    if (column := labels.class_column) is None:
        return replace(job, Y=labels.known)
    row_classes = column.decode(labels.known)
    if count := np.count_nonzero((labels.known == 1).any(axis=1) & is_unknown(row_classes)):
        warn(f"{count:,} rows of {column.name!r} name an ancestor and not a class, so they count as unlabelled")
    return replace(job, spec=replace(job.spec, rules=()), Y=row_classes[:, None])


def _find_class_column(job: Job, classes: Sequence[str] | None) -> ClassColumn | None:
    """Return the target as a column of classes, unless it is one or more columns of yes and no."""
    name, *others = job.target_names
    if others and classes:
        raise Error(f"--classes needs a single --target column, got {len(job.target_names)}")
    if others or not (classes or job.spec.rules or not is_yes_no_column(job.table, name)):
        return None
    if not get_loss_type(loss_name := get_loss_name(job.spec)).classifies:
        raise Error(f"answers name classes, so they need a loss such as logistic, not {loss_name}")
    listed = [part.strip() for text in classes or () for part in text.split(",") if part.strip()]
    given = listed or job.table.declared_levels.get(name) or None
    return ClassColumn.learn(name, extract_class_names(job.table, name), job.spec.rules, given)
