"""Renders a fit or an evaluation as HTML: a fragment for notebooks, or a self-contained page."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from os import PathLike
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from regdsl.common.atomic import open_atomic
from regdsl.model.evaluation import EvaluationRecord
from regdsl.model.held_out import HeldOut
from regdsl.model.records import FitRecord
from regdsl.reporting.contributions import ITEMIZED_KINDS, tabulate_coefficients
from regdsl.reporting.names import format_label
from regdsl.reporting.outline import Outline
from regdsl.reporting.summary import Section, build_sections, format_title
from regdsl.reporting.tables import TextTable, tabulate_evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_HEADINGS = {"coef": "Coefficients", "cv": "Tuning"}
_TEMPLATES = Environment(
    loader=PackageLoader("regdsl.reporting"), autoescape=True, trim_blocks=True, undefined=StrictUndefined
)


@dataclass(frozen=True)
class _Block:
    """A part of a page, with one of its last three fields."""

    heading: str
    # 2 for a chapter, and 3 for a part of one.
    level: int = 2
    image_url: str | None = None
    table: TextTable | None = None
    code: str | None = None


def render_html_summary(fit: FitRecord) -> str:
    return _TEMPLATES.get_template("summary.html").render(title=format_title(fit), sections=build_sections(fit))


def write_report(
    fit: FitRecord, path: str | PathLike[str], held_out: HeldOut | None = None, target_name: str = "y",
    extra_sections: Sequence[Section] = (),
) -> None:  # fmt: skip
    """Write the summary with `extra_sections`, the diagnostics on `held_out`, the coefficients, plots and spec."""
    blocks = [
        *(() if held_out is None else _describe_held_out("Held-out rows", held_out, target_name)),
        *_describe_model(fit),
        _Block("Spec, with the chosen values", code=fit.spec),
    ]
    _write_page(path, title=format_title(fit), sections=[*build_sections(fit), *extra_sections], blocks=blocks)


def write_evaluation_report(evaluation: EvaluationRecord, path: str | PathLike[str]) -> None:
    from regdsl.reporting.evaluation import collect_evaluation_plotters

    table = tabulate_evaluation(evaluation)
    blocks = [_Block("Comparison", table=table)]
    blocks += [_draw_block(name, draw, 3) for name, draw in collect_evaluation_plotters(evaluation).items()]
    for name in (name for name in evaluation.ranking if name in evaluation.scores):
        heading = f"{format_label(name)}: the held-out rows of all folds"
        blocks += _describe_held_out(heading, evaluation.held_out[name], evaluation.target_name)
    _write_page(path, title=table.caption, sections=[], blocks=blocks)


def _describe_model(fit: FitRecord) -> Iterator[_Block]:
    from regdsl.reporting.plots import VARIABLE_PLOTS, collect_plotters, infer_layout

    plotters = collect_plotters(fit)
    # The effect of a single pixel or word says little, and so does the raw coefficient of a rare level.
    is_table = "effects" in plotters and infer_layout(fit) is None
    is_table = is_table and any(variable.kind not in ITEMIZED_KINDS for variable in fit.variables)
    omitted: tuple[str, ...] = VARIABLE_PLOTS
    if is_table:
        omitted = ("coef",) if len(fit.predictor.coef) == 1 else ()
    operators = Outline(fit.spec).compressions
    headings = _PLOT_HEADINGS | {key: f"Coefficients under {operator.text}" for key, operator in operators.items()}
    for name, draw in plotters.items():
        if name not in omitted:
            yield _draw_block(headings.get(name, name), draw)
    if fit.predictor.kernel is None and "denoised" not in fit.structure:
        yield _Block("Coefficient table", table=tabulate_coefficients(fit))


def _describe_held_out(heading: str, held_out: HeldOut, target_name: str) -> Iterator[_Block]:
    from regdsl.reporting.diagnostics import collect_diagnostic_plotters, tabulate_classes, tabulate_scores

    held_out = held_out.to_binary()
    yield _Block(heading, table=tabulate_scores(held_out))
    if held_out.target.classes is not None:
        unit = "label" if held_out.target.is_matrix else "class"
        yield _Block(f"Scores by {unit}", 3, table=tabulate_classes(held_out))
    for name, draw in collect_diagnostic_plotters(held_out, target_name).items():
        yield _draw_block(name, draw, 3)


def _draw_block(name: str, draw_plot: Callable[[], Figure], level: int = 2) -> _Block:
    heading = name.replace("_", " ").capitalize() if name.isidentifier() else name
    return _Block(heading, level, image_url=_encode_data_url(draw_plot()))


def _write_page(path: str | PathLike[str], **variables: Any) -> None:
    page = _TEMPLATES.get_template("report.html").render(**variables)
    with open_atomic(path) as file:
        file.write(page.encode())


def _encode_data_url(figure: Figure) -> str:
    """Return `figure` as an SVG data URL. Browsers run no script inside an SVG that is the source of an <img>."""
    from matplotlib import rc_context

    # The browser renders the text, so glyphs that matplotlib's font lacks are harmless.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "regdsl"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image := BytesIO(), format="svg", dpi=150, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
