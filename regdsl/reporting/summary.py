"""The text summary of a fit: its objective, certificate, chosen hyperparameters and learned structure."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from regdsl.common.escaping import escape_control_characters
from regdsl.data.frames import Columns
from regdsl.model.records import FitRecord
from regdsl.reporting import names
from regdsl.reporting.contributions import Contribution, rank_contributions
from regdsl.reporting.names import format_choice, format_label, format_list
from regdsl.reporting.outline import Outline
from regdsl.reporting.tables import format_number
from regdsl_solvers.common.termination import Termination
from regdsl_solvers.objective.losses import get_loss_type

if TYPE_CHECKING:
    from rich.console import RenderableType

_MAX_SECTION_LINES = 10
_MAX_LINE_LENGTH = 200
_MAX_LISTED_ITEMS = 8
_MAX_FEATURES_PER_OUTPUT = 4
_MAX_LISTED_EDGES = 3

# A heading and its lines.
type Section = tuple[str, list[str]]


def format_summary(fit: FitRecord) -> str:
    sections = build_sections(fit)
    width = max(len(heading) for heading, _ in sections) + 2
    rows = [f"{'' if k else heading:{width}}{line}" for heading, lines in sections for k, line in enumerate(lines)]
    return "\n".join([format_title(fit), "", *rows])


def render_summary(fit: FitRecord) -> RenderableType:
    """Return the summary with colors, for a `rich` console."""
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for heading, lines in build_sections(fit):
        is_warning = heading == "note" or (heading == "gap" and not fit.converged)
        table.add_row(Text(heading), Text("\n".join(lines), style="yellow" if is_warning else ""))
    return Group(Text(format_title(fit), style="bold"), Text(), table)


def format_title(fit: FitRecord) -> str:
    if "denoised" in fit.structure:
        return f"Denoising of {' × '.join(f'{size:,}' for size in fit.structure['denoised'].shape)} points"
    kind = fit.predictor.target.kind
    model = {"regression": "Regression", "survival": "Survival model"}.get(kind, f"{kind.capitalize()} classifier")
    rows = _format_count(fit.shape[0], "row")
    if fit.labeled_row_count is not None and fit.labeled_row_count < fit.shape[0]:
        rows = f"{_format_count(fit.labeled_row_count, 'labeled row')} of {fit.shape[0]:,}"
    return f"{model} fitted on {rows} and {_format_count(fit.shape[1], 'feature')}"


def build_sections(fit: FitRecord) -> list[Section]:
    """Return the nonempty sections, with control characters escaped."""
    builders = (
        _describe_objective,
        _describe_target,
        _describe_solution,
        _describe_coefficients,
        _describe_structure,
        _describe_stored_data,
    )
    return [
        (escape_control_characters(heading), [escape_control_characters(line) for line in _limit_line_count(lines)])
        for builder in builders
        for heading, lines in builder(fit)
        if lines
    ]


def _limit_line_count(lines: list[str]) -> list[str]:
    excess = len(lines) - _MAX_SECTION_LINES
    return [*lines[:_MAX_SECTION_LINES], f"… ({excess:,} more)"] if excess > 1 else lines


def _limit_line_length(lines: list[str]) -> list[str]:
    return [format_label(line, _MAX_LINE_LENGTH) for line in lines]


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _describe_objective(fit: FitRecord) -> Iterator[Section]:
    outline = Outline(fit.spec)
    options = outline.options
    is_multioutput = len(fit.predictor.coef) > 1
    sums_outputs = is_multioutput and not get_loss_type(fit.predictor.loss).couples_outputs
    loss = f"Σ over outputs of the mean of {outline.loss}" if sums_outputs else f"mean of {outline.loss}"
    yield "minimise", _limit_line_length([loss, *(f"+ {penalty}" for penalty in outline.penalties)])
    yield "subject to", _limit_line_length(outline.format_directives("require"))
    summands = {
        "x·w" if fit.predictor.kernel is None else "φ(x)·w": True,
        "ψ(x)·v": bool(fit.predictor.extras),
        "b": options.get("intercept") != "false" and fit.predictor.target.kind != "survival",
        "offset": fit.has_offset,
    }
    notation = ["f = " + " + ".join(summand for summand, is_present in summands.items() if is_present)]
    if is_multioutput:
        notation.append("each output's w is a row of W, and a term in w adds up over them")
    notation += [f"φ is the feature map of the kernel {kernel}" for kernel in outline.format_directives("kernel")]
    yield "where", _limit_line_length([*notation, *outline.definitions])
    yield "features", _limit_line_length(outline.format_directives("feature"))
    yield "output", _limit_line_length(outline.format_directives("output"))
    yield "rules", _limit_line_length(outline.rules)
    yield "options", [", ".join(f"{name}={value}" for name, value in options.items())] if options else []
    if options.get("standardize") in ("true", "numeric") and fit.feature_statistics is None:
        yield "units", ["coefficients are per unit of the raw columns, so a column of small numbers ranks high"]


def _describe_target(fit: FitRecord) -> Iterator[Section]:
    target = fit.predictor.target
    if target.is_matrix:
        yield "outputs" if target.classes is None else "labels", [format_list(target.columns)]
    elif target.classes is not None and target.kind == "binary":
        negative, positive = map(format_label, target.classes.tolist())
        yield "classes", [f"{negative} (y = −1), {positive} (y = +1)"]
    elif target.classes is not None:
        yield "classes", [format_list(target.columns)]
    if target.tasks is not None:
        yield "tasks", [format_list(target.tasks.tolist())]


def _describe_stored_data(fit: FitRecord) -> Iterator[Section]:
    """Say which of the training data's own values a model file would hold."""
    columns = fit.columns or Columns(())
    contents = []
    if fit.predictor.holds_training_rows:
        contents.append("training rows")
    numeric_levels = fit.predictor.encoding.known_values if fit.predictor.encoding else {}
    if level_count := sum(map(len, [*columns.levels.values(), *numeric_levels.values()])):
        contents.append(_format_count(level_count, "category level"))
    if columns.vocabularies:
        contents.append(_format_count(sum(len(each.words) for each in columns.vocabularies.values()), "word"))
    if fit.feature_statistics is not None and fit.feature_statistics.histograms:
        contents.append(_format_count(len(fit.feature_statistics.histograms), "histogram"))
    yield "model file", [f"holds {', '.join(contents)}"] if contents else []


def _describe_solution(fit: FitRecord) -> Iterator[Section]:
    yield "tuned", [_format_hyperparameter(fit, name, value) for name, value in fit.chosen.items()]
    yield "solver", [f"{fit.solver}, {_format_count(fit.iterations, 'iteration')}" if fit.iterations else fit.solver]
    yield "objective", [f"{fit.objective:.8g}"]
    status = "converged" if fit.converged else "NOT converged"
    if fit.stats is not None and fit.stats.termination != Termination.CONVERGED:
        status += f": {Termination(fit.stats.termination).explanation}"
    gap = f"none under a user's own term; {status}" if fit.gap is None else f"{fit.gap:.1e}, {status}"
    scope = ["the gap refers to the last convex step, with the learned structure held fixed"] if fit.learned else []
    yield "gap", [gap, *scope]
    yield "note", list(fit.notes)


def _format_hyperparameter(fit: FitRecord, name: str, value: float | str) -> str:
    if (curve := fit.cv.get(name)) is None:
        return f"{name} = {format_choice(value)}  (not cross-validated)"
    is_chosen = curve.values == (format_choice(value) if curve.values.dtype.kind == "U" else value)
    index = int(np.argmax(is_chosen)) if is_chosen.any() else curve.best_index
    rank = "best" if curve.scores[index] == curve.scores[curve.best_index] else "within one standard error of the best"
    score = f"held-out {curve.metric} {curve.scores[index]:.4g} ± {curve.errors[index]:.2g}"
    folds = _format_count(len(curve.fold_scores), "fold")
    return f"{name} = {format_choice(value)}  ({score}, {rank} of {len(curve.values)} in {folds})"


def _describe_coefficients(fit: FitRecord) -> Iterator[Section]:
    W = fit.predictor.coef
    if fit.predictor.kernel is not None:
        yield "kernel", [f"{_format_count(W.shape[1], 'dimension')} of its feature space"]
        return
    operators = {key: f"{format_label(each.text)}·w" for key, each in Outline(fit.spec).compressions.items()}
    arrays = [("w" if len(W) == 1 else "W", W)]
    arrays += [(operators.get(key, key), value) for key, value in fit.structure.items() if key.startswith("Pw")]
    yield "nonzeros", [", ".join(f"{np.count_nonzero(a):,} of {a.size:,} in {name}" for name, a in arrays)]
    if "denoised" in fit.structure:
        return
    if len(W) == 1:
        yield "intercept", [] if fit.predictor.baselines else [f"{fit.predictor.intercept[0]:.4g}"]
        yield "strongest", _format_contributions(rank_contributions(fit, 0, _MAX_LISTED_ITEMS))
    else:
        outputs = names.format_output_labels(fit.predictor.target)
        width = max(map(len, outputs[: _MAX_SECTION_LINES + 1]))
        lines = [f"{name:{width}}  " for name in outputs]
        for index in range(min(len(W), _MAX_SECTION_LINES + 1)):  # the other lines are only counted
            contributions = rank_contributions(fit, index, _MAX_FEATURES_PER_OUTPUT)
            items = [
                each.name + ("" if isinstance(each.effect, str) else f" {each.effect:+.3g}") for each in contributions
            ]
            lines[index] += ", ".join(items) or "none"
        yield "strongest", lines


def _format_contributions(contributions: list[Contribution]) -> list[str]:
    width = max((len(each.name) for each in contributions), default=0)
    effects = [each.effect if isinstance(each.effect, str) else f"{each.effect:+.4g}" for each in contributions]
    lines = [f"{each.name:{width}}  {effect}" for each, effect in zip(contributions, effects, strict=True)]
    line_width = max(map(len, lines), default=0)
    return [
        line if each.importance is None else f"{line:{line_width}}  importance {format_number(each.importance, 3)}"
        for line, each in zip(lines, contributions, strict=True)
    ]


def _describe_structure(fit: FitRecord) -> Iterator[Section]:
    keys = [key for key in fit.structure if not key.startswith(("Pw", "strongest_features"))]
    yield "structure", [f"{key}: {_format_structure_value(fit.structure[key])}" for key in keys]
    for key, directions in fit.structure.items():
        if key.startswith("strongest_features"):
            labels = [[f"x{j}" if isinstance(j, int) else j for j in row[:_MAX_LISTED_ITEMS]] for row in directions]
            yield "directions", [f"{k}: {format_list(row)}" for k, row in enumerate(labels, 1)]


def _format_structure_value(value: Any) -> str:
    if hasattr(value, "edges"):
        edges = names.find_heaviest_edges(value, _MAX_LISTED_EDGES)
        heaviest = ", ".join(f"{format_label(a)} – {format_label(b)} {weight:+.2f}" for a, b, weight in edges)
        return _format_count(value.number_of_edges(), "edge") + (f", led by {heaviest}" if heaviest else "")
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f":
        return format_list([f"{number:.3g}" for number in value], _MAX_LISTED_ITEMS)
    if shape := getattr(value, "shape", None):
        return " × ".join(f"{size:,}" for size in shape)
    return f"{value:.4g}" if isinstance(value, float) else format_label(value)
