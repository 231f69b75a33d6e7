"""The operators that `compress` takes. A size that the data determines may be left out."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Annotated, Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.predicates import is_graph
from regdsl.language.parameter_types import Count, Text, is_array, is_integer, to_finite_array
from regdsl.language.registry import ParameterType, register_function
from regdsl.vocabulary.context import BuildContext
from regdsl_solvers.linalg import operators
from regdsl_solvers.linalg.operators import Operator

_MAX_ORDER = 10

OPERATOR = ParameterType(
    "an operator or a matrix",
    lambda value: is_array(value, 2),
    lambda value: operators.create_operator(to_finite_array(value)),
    "operator",
    symbol="P",
    labels="features",
    relates_features=True,
)
_COPIES_OR_BLOCK = replace(
    OPERATOR,
    description="a number of copies, an operator or a matrix",
    accepts=lambda value: is_integer(value, 1) or is_array(value, 2),
    convert=lambda value: int(value) if is_integer(value, 1) else operators.create_operator(to_finite_array(value)),
    deferred=True,
)


def resolve_shape(context: BuildContext, sizes: tuple[int | None, ...]) -> tuple[int, ...]:
    """Return `sizes`, or else the context's width, after checking them against the data before any allocation."""
    shape = tuple(size for size in sizes if size is not None) or (context.size,)
    if context.width is not None:
        context.check_width(prod(shape), "the operator")
    elif prod(shape) > context.data.X.shape[1]:
        raise Error(f"the operator is {prod(shape):,} wide, but the data has {context.data.X.shape[1]:,} features")
    return shape


def _resolve_difference_size(context: BuildContext, p: int | None, order: int) -> int:
    (size,) = resolve_shape(context, (p,))
    if order > min(size, _MAX_ORDER):
        raise Error(f"the order may be at most {min(size, _MAX_ORDER)} here, got {order}")
    return size


@register_function("operator", layout="sequence")
def diff(context: BuildContext, p: Count | None = None, order: Count = 1) -> Operator:
    """The (p − order) × p differences: the fused lasso and trend filtering.

    Parameters
    ----------
    p : int, optional
        The number of coefficients; inferred from the data by default.
    order : int, default 1
        The order of the differences, at most 10.
    """
    return operators.Differences(_resolve_difference_size(context, p, order), order)


@register_function("operator", layout="sequence")
def smooth(context: BuildContext, p: Count | None = None, order: Count = 1) -> Operator:
    """Invertible: the mean, the mean of each lower order of differences, then the differences of this order.

    Parameters
    ----------
    p : int, optional
        The number of coefficients; inferred from the data by default.
    order : int, default 1
        The order of the differences, at most 10.
    """
    return operators.Smooth(_resolve_difference_size(context, p, order), order)


@register_function("operator", layout="axes")
def dct(context: BuildContext, *sizes: Count) -> Operator:
    """The orthonormal DCT-II of a row-major signal with these axes.

    Parameters
    ----------
    *sizes : int
        The shape of the row-major signal; one axis of all coefficients by default.
    """
    return operators.Cosine(resolve_shape(context, sizes))


@register_function("operator", layout="axes")
def wavelet(context: BuildContext, name: Text = "haar", *sizes: Count) -> Operator:
    """An orthonormal, periodic wavelet transform, as deep as every size can be halved. `name` is PyWavelets'.

    Parameters
    ----------
    name : str, default "haar"
        The name of an orthogonal wavelet in PyWavelets.
    *sizes : int
        The shape of the row-major signal; one axis of all coefficients by default.
    """
    return operators.Wavelet(name.lower(), resolve_shape(context, sizes))


@register_function("operator", layout="axes")
def grid(context: BuildContext, *sizes: Count) -> Operator:
    """Differences between neighbours along each axis: anisotropic total variation.

    Parameters
    ----------
    *sizes : int
        The shape of the row-major signal; one axis of all coefficients by default.
    """
    return operators.create_grid_differences(resolve_shape(context, sizes))


@register_function("operator")
def graph(
    context: BuildContext, G: Annotated[Any, ParameterType("a networkx graph", is_graph, symbol="G")]
) -> Operator:
    """One row weight·(wᵢ − wⱼ) for each edge of a graph whose nodes are column numbers or names.

    Parameters
    ----------
    G : networkx.Graph
        The nodes are column indices or names. The edge attribute `weight` is 1 by default.
    """
    context = context if context.width is not None else context.with_width(len(G))
    edges = [edge for edge in G.edges(data="weight", default=1.0) if edge[0] != edge[1] and edge[2] != 0]
    tails = context.resolve_columns(edge[0] for edge in edges)
    heads = context.resolve_columns(edge[1] for edge in edges)
    if edges and not is_array(tuple(edge[2] for edge in edges), 1):
        raise Error("an edge's weight must be a number")
    return operators.create_edge_differences(heads, tails, to_finite_array([edge[2] for edge in edges]), context.size)


def _try_build_block(context: BuildContext, part: Callable[[BuildContext], Any]) -> Any:
    """Build a block without a width, or return None if it needs one. Any other error recurs on the second attempt."""
    try:
        return part(context.with_width(None))
    except Error:
        if context.width is None:
            raise
        return None


@register_function("operator", layout="blocks")
def blocks(context: BuildContext, *parts: Annotated[Callable[[BuildContext], Any], _COPIES_OR_BLOCK]) -> Operator:
    """Block diagonal: `blocks(k, P)` repeats P k times, and `blocks(P1, P2)` concatenates different blocks.

    Parameters
    ----------
    *parts : int, operator or matrix
        A number of copies and one block, or several blocks. One block may omit its size.
    """
    built = [_try_build_block(context, part) for part in parts[:1]]
    if len(parts) == 2 and isinstance(copies := built[0], int):
        if context.width is not None and context.width % copies:
            raise Error(f"{context.width:,} features do not split into {copies:,} equal blocks")
        built = [parts[1](context.with_width(context.width and context.width // copies))]
    else:
        copies = 1
        built = [*built, *(_try_build_block(context, part) for part in parts[1:])]
        remaining_width = (context.width or 0) - sum(block.shape[1] for block in built if isinstance(block, Operator))
        width = remaining_width if remaining_width > 0 and sum(block is None for block in built) == 1 else None
        built = [
            part(context.with_width(width)) if block is None else block
            for part, block in zip(parts, built, strict=True)
        ]
    if not built or not all(isinstance(block, Operator) for block in built):
        raise Error("expected blocks(k, P) or blocks(P1, P2, ...)")
    resolve_shape(context, (copies * sum(block.shape[1] for block in built),))
    return operators.Blocks(built, copies)


@register_function("operator", layout="operands")
def stack(context: BuildContext, *parts: Annotated[Operator, OPERATOR]) -> Operator:
    """The vertical concatenation of several operators.

    Parameters
    ----------
    *parts : operator or matrix
        Operators of equal width.
    """
    if len(widths := {part.shape[1] for part in parts}) != 1:
        raise Error(f"the operators must have equal widths, got the widths {sorted(widths)}")
    return operators.stack_operators(parts)


@register_function("operator")
def identity(context: BuildContext, p: Count | None = None) -> Operator:
    """The p × p identity.

    Parameters
    ----------
    p : int, optional
        The number of coefficients; inferred from the data by default.
    """
    (size,) = resolve_shape(context, (p,))
    return operators.Select(np.arange(size), size)
