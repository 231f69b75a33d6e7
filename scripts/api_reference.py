"""Generates docs/api.md from the public docstrings. Run it after changing one."""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import regdsl as rd
from regdsl.api.active.simulation import LearningCurves
from regdsl.api.comparison import Comparison, Run, Trial
from regdsl.api.evaluation.results import Evaluation
from regdsl.api.evaluation.stability import Stability
from regdsl.model.baseline import BaselineHazard
from regdsl.model.curve import Curve
from regdsl.model.evaluation import LearningCurve
from regdsl.model.stats import Stats

PAGE_PATH = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by scripts/api_reference.py. Do not edit. -->

After `import regdsl as rd`. [Python](python.md) shows these in use, and [the language](language.md) lists the losses,
terms and operators, which are attributes of `rd` too."""
# A string is an attribute of regdsl. A class is one that users receive as a result, and do not import.
CHAPTERS: dict[str, list[str | type]] = {
    "Specs": ["parse", "read", "Spec", "tune"],
    "Fitting": ["fit", "path", "denoise", "explain", "to_cvxpy", "graphical_lasso"],
    "Results": ["Fit", "load", "Path", Curve, Stats, BaselineHazard],
    "Evaluating": ["evaluate", Evaluation, LearningCurve, "stability_selection", Stability],
    "scikit-learn estimators": ["Classifier", "Regressor"],
    "Active learning": ["ActiveLearner", "learning_curves", LearningCurves],
    "Comparing solvers": ["compare", Comparison, Run, Trial],
    "Extending": ["register", "check_penalty"],
    "Errors and warnings": ["Error", "ConvergenceWarning", "DataWarning"],
}
# Members that only regdsl itself calls, and those that scikit-learn generates.
INTERNAL_MEMBER_PATTERN = re.compile(
    r"_.*|iter_.*|set_.*_request|predict_with_truth|bind_rows|get_metric|compute_survival|with_chosen|with_implicit_tuning|relates_features"
)
FIELD_SECTIONS = {"Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns"}
SECTION_HEADING_PATTERN = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)


def generate_page() -> str:
    paragraphs = [INTRODUCTION]
    for title, entries in CHAPTERS.items():
        paragraphs.append(f"## {title}")
        for entry in entries:
            if isinstance(entry, str):
                paragraphs += format_object(f"rd.{entry}", getattr(rd, entry))
            else:
                paragraphs += format_object(entry.__name__, entry)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def format_object(name: str, value: Any) -> Iterator[str]:
    """Yield the Markdown paragraphs of a function, or of a class and its members."""
    docstring = inspect.getdoc(value) or ""
    yield f"### `{name}`"
    if not inspect.isclass(value) or "Parameters\n" in docstring:
        yield f"`{name}{format_signature(value)}`"
    yield from format_docstring(docstring)
    if inspect.isclass(value):
        members = find_public_members(value)
        properties = [key for key, member in members.items() if isinstance(member, property | cached_property)]
        if properties:
            yield "**Properties**"
            yield "\n".join(f"- `{key}`: {' '.join(members[key].__doc__.split())}" for key in properties)
        for key, member in members.items():
            if key not in properties:
                yield f"#### `{value.__name__}.{key}{format_signature(getattr(value, key))}`"
                yield from format_docstring(inspect.getdoc(member) or "")


def find_public_members(cls: type) -> dict[str, Any]:
    """Return the documented methods and properties of `cls` that regdsl defines."""
    members = {
        name: member
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("regdsl")
        for name, member in vars(base).items()
        if not INTERNAL_MEMBER_PATTERN.fullmatch(name)
    }
    return {
        name: member
        for name, member in members.items()
        if (inspect.isroutine(member) or isinstance(member, property | cached_property)) and member.__doc__
    }


def format_signature(function: Any) -> str:
    """Return the signature without `self` and without annotations."""
    parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values()
    return str(inspect.Signature([item.replace(annotation=item.empty) for item in parameters if item.name != "self"]))


def format_docstring(docstring: str) -> Iterator[str]:
    """Yield the Markdown paragraphs of a NumPy-style docstring."""
    summary, *sections = SECTION_HEADING_PATTERN.split(docstring)
    yield summary.strip()
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        yield f"**{heading}**"
        if heading in FIELD_SECTIONS:
            yield "\n".join(map(format_field, re.split(r"\n(?=\S)", body.strip())))
        else:
            yield f"```text\n{body.strip()}\n```" if heading == "Examples" else body.strip()


def format_field(field: str) -> str:
    """Return "name : type", followed by an indented description, as a list item."""
    header, _, description = field.partition("\n")
    name, _, type_name = header.partition(" : ")
    label = f"`{name}` ({type_name})" if type_name else f"`{name}`"
    return f"- {label}: {' '.join(description.split())}" if description.strip() else f"- {label}"


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), encoding="utf-8")
