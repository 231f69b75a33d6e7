"""Tables of formatted cells, for a terminal or a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor, isfinite, log10

import numpy as np

from regdsl.model.evaluation import PLAIN_L2, Estimate, EvaluationRecord
from regdsl.reporting.names import format_label

_DEFAULT_DIGIT_COUNT = 3


@dataclass(frozen=True)
class TextTable:
    """The first `text_column_count` columns are aligned left, and the others right."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footnote: str = ""
    text_column_count: int = 1

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        formats = [f"{'<' if index < self.text_column_count else '>'}{width}" for index, width in enumerate(widths)]
        lines = ["   ".join(map(format, cells, formats, strict=True)).rstrip() for cells in (self.header, *self.rows)]
        return "\n\n".join(filter(None, [self.caption, "\n".join(lines), self.footnote]))


def convert_to_json(value: object) -> object:
    """Return nested mappings, sequences and arrays in JSON's types, which have no NaN and no infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(convert_to_json, value))
    return None if isinstance(value, float) and not isfinite(value) else value


def format_number(value: float, digit_count: int = 4) -> str:
    """Return an integer in full, another number to `digit_count` significant digits, and NaN as nothing."""
    if value != value:
        return ""
    if isinstance(value, int):
        return f"{value:,}"
    text = f"{value:z.{digit_count}g}"
    return f"{float(text):,.0f}" if 1e3 <= abs(float(text)) < 1e9 else text


def tabulate_evaluation(evaluation: EvaluationRecord) -> TextTable:
    names = evaluation.ranking
    scores = [evaluation.get_score(name) for name in names]
    decimals = _count_decimals(scores)
    columns = {
        "": [format_label(name) for name in names],
        evaluation.metric: [format_estimate(score, decimals) for score in scores],
    }
    references = {f"minus {PLAIN_L2}": PLAIN_L2} if evaluation.baselines else {}
    if len(names) > 1 and names[0] not in references.values():
        references["minus the best"] = names[0]
    for heading, reference in references.items():
        differences = [evaluation.get_difference(name, reference) for name in names]
        columns[heading] = [format_estimate(difference, decimals, "+") for difference in differences]
        columns[heading][names.index(reference)] = ""
    footnote = "± is one standard error" + ("; a difference is paired by fold." if references else ".")
    if (curve := evaluation.learning_curve) is not None and (needed := evaluation.labels_needed):
        first_count, *_, total = curve.label_counts.tolist()
        cells = {name: _format_labels_needed(count, first_count, total) for name, count in needed.items()}
        columns["labels needed"] = [cells.get(name, "") for name in names]
        footnote += f"\nLabels needed: to score as well as {PLAIN_L2} does with {total:,}."
    row_count = len(np.unique(np.concatenate([rows for _, rows in evaluation.folds])))
    fold_count = len(evaluation.folds)
    caption = (
        f"Held-out {evaluation.metric} of {row_count:,} rows in {fold_count} fold{'s' * (fold_count > 1)}; "
        f"{'higher' if evaluation.higher_is_better else 'lower'} is better"
    )
    return TextTable(caption, list(columns), list(zip(*columns.values(), strict=True)), footnote)


def format_estimate(estimate: Estimate, decimals: int = _DEFAULT_DIGIT_COUNT, sign: str = "") -> str:
    mean = f"{estimate.mean:{sign}z,.{decimals}f}"
    return f"{mean} ± {estimate.standard_error:,.{decimals}f}" if isfinite(estimate.standard_error) else mean


def _count_decimals(scores: Sequence[Estimate]) -> int:
    """Return the decimals that show the best score to `_DEFAULT_DIGIT_COUNT` digits, or the least error to one."""
    size = max(filter(isfinite, [abs(scores[0].mean), scores[0].standard_error, 0.0])) or 1.0
    errors = [score.standard_error for score in scores if size * 1e-6 < score.standard_error < np.inf]
    return max(0, _DEFAULT_DIGIT_COUNT - 1 - floor(log10(size * 0.999)), -floor(log10(min(errors, default=size))))


def _format_labels_needed(count: int | None, first_count: int, total: int) -> str:
    if count is None:
        return f"over {total:,}"
    return f"{'at most ' * (count == first_count)}{count:,} ({1 - count / total:.0%} fewer)"
