"""Output codes for multi-label problems."""

from functools import partial
from typing import Annotated

from regdsl.common.errors import Error
from regdsl.language.parameter_types import Count, NonNegative, create_choice_type
from regdsl.language.registry import ParameterType, register_function
from regdsl.structure.codes import decoder, directions  # noqa: F401  (importing decoder registers its stored records)
from regdsl.structure.codes.directions import Directions, OutputCode
from regdsl.vocabulary.context import BuildContext
from regdsl_solvers.common.errors import require_memory

_BYTES_PER_LABEL_PAIR = 80.0


@register_function("output")
def ecoc(
    context: BuildContext,
    code: Annotated[Directions, ParameterType("cca, pls, sparse_cca or predictable", category="code")] | None = None,
    d: Count | None = None,
    weight: NonNegative | None = None,
    decode: Annotated[str, create_choice_type("auto", "exact", "mean_field")] = "auto",
) -> OutputCode:
    """Also predicts d linear combinations of the labels, and decodes all labels jointly (Zhang 2011, §8).

    Parameters
    ----------
    code : {cca, pls, sparse_cca, predictable}, optional
        How the combinations are chosen; `cca` by default.
    d : int, optional
        The number of combinations; by default the number of labels.
    weight : float, optional
        The weight of the combinations relative to the classifiers; by default chosen on held-out rows.
    decode : {auto, exact, mean_field}
        The inference method. `auto` is exact for up to 14 labels.
    """
    target = context.data.target
    if target.classes is None:
        raise Error("an output code is for labels, but this loss fits numbers; use one such as 'loss logistic'")
    if target.kind != "multilabel":
        raise Error("an output code needs y as a matrix with one binary column per label, but y has one class a row")
    if target.tasks is not None:
        raise Error("an output code cannot be combined with tasks; fit each task separately, or omit the tasks")
    label_count = len(target.columns)
    require_memory(_BYTES_PER_LABEL_PAIR * label_count**2, f"an output code over {label_count:,} labels")
    return OutputCode(code or directions.compute_cca, d, weight, decode)


@register_function("code")
def cca(context: BuildContext) -> Directions:
    """The combinations of labels that correlate most with the features: regularised canonical correlation analysis."""
    return directions.compute_cca


@register_function("code")
def pls(context: BuildContext) -> Directions:
    """The orthogonal combinations of labels that covary most with the features: partial least squares."""
    return directions.compute_pls


@register_function("code")
def sparse_cca(context: BuildContext, size: Count | None = None) -> Directions:
    """Well-predicted combinations of at most `size` labels each: sparse canonical correlation analysis.

    Parameters
    ----------
    size : int, optional
        The maximum number of labels per combination; by default the square root of the number of labels.
    """
    return partial(directions.compute_sparse_cca, size=size)


@register_function("code")
def predictable(context: BuildContext) -> Directions:
    """The combinations of labels with the least held-out error. There may be more of them than labels."""
    return directions.compute_predictable_directions
