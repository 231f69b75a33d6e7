"""Constraints on each output's coefficients, in the user's units."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.language.nodes import is_number
from regdsl.language.parameter_types import Matrix, Real, is_array
from regdsl.language.registry import ParameterType, register_function
from regdsl.model.terms import Term
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.terms import create_coefficient_term
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.linalg.operators import Differences, Operator, create_operator
from regdsl_solvers.objective.atoms import Box
from regdsl_solvers.problem import Pair

_LIMIT = ParameterType(
    "a number or a list of numbers", lambda value: is_number(value) or is_array(value, 1), symbol="b"
)
Limit = Annotated[Any, replace(_LIMIT, labels="features")]


def _broadcast_limits(limit: Any, count: int) -> Array:
    values = np.asarray(limit, dtype=float)
    if values.shape not in ((), (count,)) or np.isnan(values).any():
        raise Error(f"expected one limit or {count:,} of them, without NaN, got {values.size:,}")
    return np.full(count, values)


def _create_linear_constraint(context: BuildContext, operator: Operator, low: Any, high: Any) -> Term:
    """Return the requirement low ≤ operator·w ≤ high, for w in the user's units."""
    if context.scale is not None:
        operator = create_operator(operator.matrix @ sp.diags_array(1 / context.scale))
    count = operator.shape[0]
    return Term((Pair(Box(_broadcast_limits(low, count), _broadcast_limits(high, count)), operator),) if count else ())


@register_function("requirement")
def bounds(context: BuildContext, lo: Limit = -np.inf, hi: Limit = np.inf) -> Term:
    """lo ≤ w ≤ hi, with one limit for all features or one per feature.

    Parameters
    ----------
    lo : float or array of shape (p,), default -inf
        The lower bounds.
    hi : float or array of shape (p,), default inf
        The upper bounds.
    """
    low, high = _broadcast_limits(lo, context.size), _broadcast_limits(hi, context.size)
    if (is_empty := (low > high) | (low == np.inf) | (high == -np.inf)).any():
        raise Error(f"no finite value lies between lo={low[is_empty][0]} and hi={high[is_empty][0]}")
    if context.scale is None:
        return create_coefficient_term(context, Box(low, high))
    term = create_coefficient_term(context, Box(low * context.scale, high * context.scale))
    return replace(term, enforce=lambda coef: np.clip(coef, low, high))


@register_function("requirement")
def nonneg(context: BuildContext) -> Term:
    """w ≥ 0."""
    return bounds(context, 0.0)


@register_function("requirement", layout="sequence")
def increasing(context: BuildContext) -> Term:
    """No coefficient is below the one before it. If `columns` selects one variable, or any with levels or a spline,
    the effect of each variable rises with its value."""
    return _create_monotone_term(context, 1.0)


@register_function("requirement", layout="sequence")
def decreasing(context: BuildContext) -> Term:
    """No coefficient is above the one before it. With `columns`, it mirrors `increasing`."""
    return _create_monotone_term(context, -1.0)


def _create_monotone_term(context: BuildContext, sign: float) -> Term:
    limits = (0.0, np.inf) if sign > 0 else (-np.inf, 0.0)
    variables = () if context.selected is None else context.variables.items
    if len(variables) == 1 or any(variable.kind != "numeric" or variable.is_smooth for variable in variables):
        slopes = np.array([variable.start for variable in variables if variable.kind == "numeric"], dtype=np.intp)
        chains = [variable.value_indices for variable in variables]
    else:
        slopes = np.zeros(0, dtype=np.intp)
        chains = [np.concatenate([each.value_indices[:1] for each in variables] or [np.arange(context.size)])]
    if context.selected is None:
        operator: Operator = Differences(context.size)
    else:
        identity = sp.eye_array(context.size, format="csr")
        rows = [identity[slopes], *(identity[chain[1:]] - identity[chain[:-1]] for chain in chains)]
        operator = create_operator(sp.vstack(rows, format="csr"))

    def enforce(coef: Array) -> Array:
        rising = sign * coef
        rising[:, slopes] = np.maximum(rising[:, slopes], 0)
        for chain in chains:
            rising[:, chain] = np.maximum.accumulate(rising[:, chain], axis=1)
        return sign * rising

    return replace(_create_linear_constraint(context, operator, *limits), enforce=enforce)


@register_function("requirement")
def sum_to(context: BuildContext, c: Real = 1.0) -> Term:
    """The coefficients sum to c.

    Parameters
    ----------
    c : float, default 1.0
        The required sum.
    """
    return _create_linear_constraint(context, create_operator(np.ones((1, context.size))), c, c)


@register_function("requirement")
def linear(context: BuildContext, A: Matrix, b: Annotated[Any, _LIMIT]) -> Term:
    """A·w ≤ b.

    Parameters
    ----------
    A : matrix of shape (m, p)
        One row per inequality.
    b : float or array of shape (m,)
        The upper bounds.
    """
    context.check_width(A.shape[1], "the matrix")
    if (invalid := np.flatnonzero(np.equal(b, -np.inf))).size:
        raise Error(f"b must be greater than -inf, got b[{invalid[0]}]=-inf")
    return _create_linear_constraint(context, create_operator(A), -np.inf, b)
