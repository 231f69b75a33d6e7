"""Projection penalties, which shrink the coefficients towards the subspace of a reduction."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np

from regdsl.language.parameter_types import STRENGTH, is_array, to_finite_array
from regdsl.language.registry import ParameterType, register_function
from regdsl.model.terms import Nonlinear, Subspace, Term
from regdsl.structure.reductions.nonlinear import Transformer, TransformerFeatures
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.reductions import learning
from regdsl.vocabulary.terms import Norm, create_norm_pair, create_zero_constraint, l2
from regdsl_solvers.common.arrays import Array, to_dense
from regdsl_solvers.common.errors import Error
from regdsl_solvers.linalg.operators import Complement, Remainder, Select, SpectralScaling, embed_operator
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.problem import Pair


class _GivenSubspace(Subspace):
    """The span of the user's own matrix, whose columns are X's."""


def _is_transformer(value: object) -> bool:
    # A data frame has a method `transform` too, but no `fit`.
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in ("fit", "transform"))


def _to_reduction(value: Any) -> Any:
    return value if _is_transformer(value) else _GivenSubspace.spanned_by(to_dense(to_finite_array(value)))


REDUCTION = ParameterType(
    "a reduction, a matrix or a scikit-learn transformer",
    lambda value: _is_transformer(value) or is_array(value, 2),
    _to_reduction,
    "reduction",
    symbol="R",
    labels="features",
)
Reduction = Annotated[Subspace | Nonlinear | Transformer, REDUCTION]
# At the last candidate the term is the plain norm.
Shrink = Annotated[float, replace(STRENGTH, implicit_candidates=(0.002, 0.01, 0.05, 0.25, 1, 5, 1e6))]


def _scale_directions(context: BuildContext, R: Subspace) -> Array:
    """Return an orthonormal basis of `R` in the standardized coordinates that terms apply to."""
    if isinstance(R, _GivenSubspace):
        learning.check_original_columns(context)
    context.check_width(R.directions.shape[1], "the reduction")
    if context.scale is None or not len(R.directions):
        return R.directions
    return Subspace.spanned_by(R.directions * context.scale).directions


def create_subspace_pairs(directions: Array, shrink: float, atom: Quadratic) -> tuple[Pair, ...]:
    """Return min over u in the subspace of atom(w − u) + shrink·atom(u), for an atom with a scalar weight."""
    if shrink > 0 or not len(directions):
        return (Pair(atom, SpectralScaling(directions, np.full(len(directions), np.sqrt(shrink / (1 + shrink))))),)
    return (Pair(atom, Complement(directions)),)


@register_function(
    "term",
    formula="min over u in {R} of {norm}(w − u) + {shrink}·½‖u‖²",
    allowed_with_kernel=lambda call: True,
    default_norm="l2",
)
def project(context: BuildContext, R: Reduction, norm: Norm | None = None, shrink: Shrink = 0.05) -> Term:
    """The distance from the subspace of a reduction, in `l2` by default; `shrink` penalises the component inside it.

    If the strength is tuned, so is `shrink`, unless it is given. With a nonlinear reduction ψ the model gains
    v·ψ(x), and the term is norm(w) + shrink·½‖v‖² (Zhang 2011, §6).

    Parameters
    ----------
    R : reduction, matrix of shape (d, p) or scikit-learn transformer
        The reduction, such as `pca(10)`.
    norm : term, default l2
        `l1`, `l2`, `group(g)` or a registered penalty, applied to the component outside the subspace.
    shrink : float, default 0.05
        The relative strength of the ridge penalty inside the subspace.
    """
    feature_count = context.size
    (norm_pair,) = (norm or l2)(context).pairs
    if not isinstance(R, Subspace | Nonlinear):
        learning.check_no_kernel(context)
        R = learning.create_nonlinear_reduction(
            context,
            context.reductions.get(
                (R, repr(context.feature_names)),
                partial(TransformerFeatures.learn, R, context.data, learning.get_seed(context)),
            ),
            {},
        )
    if isinstance(R, Nonlinear):
        reduced_count = R.features(context.data.X[:1]).shape[1]
        pairs = (
            Pair(
                norm_pair.atom,
                embed_operator(norm_pair.operator, np.arange(feature_count), feature_count + reduced_count),
            ),
            *_create_shrinkage_pairs(feature_count, reduced_count, shrink),
        )
        return Term(
            pairs, features=R.features, structure=lambda W: {**R.structure, "reduction_coef": W[:, feature_count:]}
        )
    directions = _scale_directions(context, R)
    reduced_count = len(directions)
    structure = {**R.structure, "reduction": R.directions}
    if isinstance(norm_pair.atom, Quadratic) and np.isscalar(norm_pair.atom.weights):
        return Term(create_subspace_pairs(directions, shrink, norm_pair.atom), structure=lambda W: structure)
    pairs = (
        create_norm_pair(context, norm or l2, Remainder(directions)),
        *_create_shrinkage_pairs(feature_count, reduced_count, shrink),
    )
    return Term(pairs, latent_count=reduced_count, structure=lambda W: structure)


def _create_shrinkage_pairs(feature_count: int, reduced_count: int, shrink: float) -> tuple[Pair, ...]:
    return (
        (
            Pair(
                Quadratic(shrink),
                Select(np.arange(feature_count, feature_count + reduced_count), feature_count + reduced_count),
            ),
        )
        if shrink and reduced_count
        else ()
    )


@register_function("requirement", allowed_with_kernel=lambda call: True)
def within(context: BuildContext, R: Reduction) -> Term:
    """w lies in the subspace of a linear reduction: the model sees only the reduced features.

    Parameters
    ----------
    R : reduction or matrix of shape (d, p)
        A linear reduction, such as `pca(10)`.
    """
    if not isinstance(R, Subspace):
        raise Error("a nonlinear reduction has no subspace; use project")
    directions = _scale_directions(context, R)
    return Term(
        (create_zero_constraint(Complement(directions)),),
        structure=lambda W: {**R.structure, "reduction": R.directions},
    )
