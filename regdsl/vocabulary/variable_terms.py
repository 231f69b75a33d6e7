"""Terms on the levels and the spline coefficients of single variables, and adaptive weights."""

import json
from dataclasses import replace
from typing import Annotated

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.variables import LEVEL_KINDS, Variable
from regdsl.language.registry import ParameterType, register_function
from regdsl.model.terms import Term
from regdsl.vocabulary.context import BuildContext
from regdsl_solvers.common.arrays import Array, Index, Sparse
from regdsl_solvers.linalg.operators import Matrix, create_edge_differences
from regdsl_solvers.objective.atoms import L1, Atom, Groups, Quadratic
from regdsl_solvers.problem import Pair

_MAX_UNORDERED_LEVELS = 300
_MAX_LISTED_NAMES = 3
# A part's size in the ridge fit counts as at least this fraction of the largest.
_MIN_RELATIVE_SIZE = 1e-6

_ADAPTABLE = ParameterType("l1, group or fused", category="term", only=("l1", "group", "fused"))


def _create_unscaled_term(context: BuildContext, atom: Atom, matrix: Sparse) -> Term:
    """Return atom(matrix·w), for w in the user's units."""
    if not matrix.shape[0]:
        return Term(())
    if context.scale is None or (context.scale[matrix.indices] == 1).all():
        return Term((Pair(atom, Matrix(matrix)),))
    scaled = sp.csr_array(matrix @ sp.diags_array(1 / context.scale))
    return Term((Pair(atom, Matrix(scaled)),), depends_on_rows=True)


def _check_variables(context: BuildContext, variables: list[Variable], expected: str, advice: str) -> None:
    """Raise an error if none of the context's variables is among `variables`, or `columns` names one that is not."""
    usable_names = {variable.name for variable in variables}
    others = [variable for variable in context.variables if variable.name not in usable_names]
    if others and (not variables or context.is_selection_explicit):
        names = ", ".join(f"{each.name!r} is {each.kind}" for each in others[:_MAX_LISTED_NAMES])
        ellipsis = ", ..." if others[_MAX_LISTED_NAMES:] else ""
        example = others[0].name if context.feature_names else 0
        raise Error(f"it applies to {expected}, but {names}{ellipsis}; {advice.format(json.dumps(example))}")


@register_function("term", formula="Σ over related levels i, j of abs(wᵢ − wⱼ)")
def fused(context: BuildContext) -> Term:
    """Merges levels (Gertheiss and Tutz 2010): Σ abs(wₖ₊₁ − wₖ) over each ordinal variable, and (2/k)·Σ abs(wᵢ − wⱼ)
    over all pairs of each unordered variable's k levels, of which there may be 300."""
    variables = [variable for variable in context.variables if variable.kind in LEVEL_KINDS]
    advice = "declare one with 'feature ordinal({0})', 'categorical({0})' or 'bins({0})'"
    _check_variables(context, variables, "categorical and ordinal variables", advice)
    tails, heads, weights = map(np.concatenate, zip(*map(_list_related_levels, variables), strict=True))
    differences = create_edge_differences(heads, tails, np.ones(len(heads)), context.size)
    return _create_unscaled_term(context, L1(weights), sp.csr_array(differences.matrix))


def _list_related_levels(variable: Variable) -> tuple[Index, Index, Array]:
    """Return the two features and the weight of each difference that `fused` penalizes."""
    features = variable.value_indices
    if variable.kind == "ordinal":
        return features[:-1], features[1:], np.ones(len(features[1:]))
    if len(features) > _MAX_UNORDERED_LEVELS:
        raise Error(
            f"the variable {variable.name!r} has {len(features):,} unordered levels, and the limit is "
            f'{_MAX_UNORDERED_LEVELS}; merge the rare ones with categorical("{variable.name}", min_count=...), '
            "or leave it out with columns="
        )
    first, second = np.triu_indices(len(features), 1)
    return features[first], features[second], np.full(len(first), 2.0) / len(features)


@register_function("term", formula="½‖second differences of each spline‖²")
def roughness(context: BuildContext) -> Term:
    """Smooths each spline variable, by the second differences of its coefficients (Eilers and Marx 1996)."""
    variables = [variable for variable in context.variables if variable.is_smooth]
    _check_variables(context, variables, "spline variables", "add 'feature spline({0})'")
    starts = np.concatenate([variable.value_indices[:-2] for variable in variables])
    all_differences = sp.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(context.size, context.size + 2))
    return _create_unscaled_term(context, Quadratic(), sp.csr_array(all_differences)[starts, : context.size])


@register_function("term", formula="{term}, with each part divided by its size in a ridge fit", fits_rows=True)
def adaptive(context: BuildContext, term: Annotated[Term, _ADAPTABLE]) -> Term:
    """`l1`, `group` or `fused`, with each part divided by its size in a ridge fit to the training rows, so that large
    effects are shrunk less (Zou 2006).

    Parameters
    ----------
    term : term
        `l1`, `group` or `fused`. With several outputs, a part's size is its root mean square over them.
    """
    assert context.fit_ridge is not None
    coef = context.fit_ridge() if context.selected is None else context.fit_ridge()[:, context.selected]
    pairs = []
    for pair in term.pairs:
        if not isinstance(atom := pair.atom, L1 | Groups):
            raise Error("term must be l1, group or fused")
        image = pair.operator.apply(coef)
        sizes = np.sqrt(np.mean((atom.compute_norms(image) if isinstance(atom, Groups) else image) ** 2, axis=0))
        sizes = np.maximum(sizes, _MIN_RELATIVE_SIZE * sizes.max() or 1.0)
        pairs.append(Pair(replace(atom, weights=atom.weights / sizes), pair.operator))
    return Term(tuple(pairs), depends_on_rows=True)
