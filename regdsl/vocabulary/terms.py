"""The terms that apply to each output's coefficients w, summed over the outputs."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.language.checking import freeze_value
from regdsl.language.nodes import is_number
from regdsl.language.parameter_types import (
    FeatureWeights,
    GroupWeights,
    Proportion,
    is_array,
    is_feature_list,
    is_integer,
    to_finite_array,
)
from regdsl.language.registry import ParameterType, register_function
from regdsl.model.terms import Covariance, Term
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.operators import OPERATOR
from regdsl_solvers.common.arrays import Array, Index, to_dense
from regdsl_solvers.common.errors import require_memory
from regdsl_solvers.linalg.operators import Matrix, Operator, Select, SpectralScaling, create_operator
from regdsl_solvers.objective.atoms import L1, Atom, Box, Groups, Quadratic
from regdsl_solvers.problem import Pair

# Values below this fraction of the largest are rounding errors.
_ZERO_TOLERANCE = 1e-13
# The relative asymmetry or negative eigenvalue that a given covariance may have.
_COVARIANCE_TOLERANCE = 1e-6
_EIGH_BYTES_PER_ENTRY = 40.0

Norm = Annotated[
    Callable[[BuildContext], Term],
    ParameterType(
        "l1, l2 or group(g)", category="term", only=("l1", "l2", "group"), deferred=True, allows_columns=False
    ),
]


def create_coefficient_term(context: BuildContext, atom: Atom) -> Term:
    return Term((Pair(atom, Select.all(context.size)),))


def _check_weights(context: BuildContext, weights: Array | None) -> Array | float:
    if weights is None:
        return 1.0
    context.check_width(len(weights), "the list of weights")
    return _check_nonnegative(weights)


def _check_nonnegative(weights: Array) -> Array:
    if (weights < 0).any():
        raise Error(f"weights must not be negative, got weights[{np.argmin(weights)}]={weights.min()}")
    return weights


@register_function("term", formula="‖w‖₁", selects_features=True)
def l1(context: BuildContext, weights: FeatureWeights | None = None) -> Term:
    """The lasso, Σ cⱼ·abs(wⱼ), which selects few features. Adding `l2` gives the elastic net.

    Parameters
    ----------
    weights : array of shape (p,), optional
        The nonnegative factor cⱼ of each feature; 1 by default. A weight of 0 leaves a feature unpenalised.
    """
    return create_coefficient_term(context, L1(_check_weights(context, weights)))


@register_function("term", formula="½‖w‖²", allowed_with_kernel=lambda call: not call.get_children())
def l2(context: BuildContext, weights: FeatureWeights | None = None) -> Term:
    """Ridge, ½ Σ cⱼ·wⱼ², which shrinks all coefficients.

    Parameters
    ----------
    weights : array of shape (p,), optional
        The nonnegative factor cⱼ of each feature; 1 by default. A weight of 0 leaves a feature unpenalised.
    """
    return create_coefficient_term(context, Quadratic(_check_weights(context, weights)))


@register_function("term", formula="{l1_ratio}·‖w‖₁ + (1 − {l1_ratio})·½‖w‖²", selects_features=True)
def elastic_net(context: BuildContext, l1_ratio: Proportion = 0.5, weights: FeatureWeights | None = None) -> Term:
    """The elastic net, which selects few features and keeps correlated ones together.

    Parameters
    ----------
    l1_ratio : float, default 0.5
        The share of `l1`, from 0 (ridge) to 1 (the lasso). It is glmnet's `alpha`.
    weights : array of shape (p,), optional
        The nonnegative factor of each feature in both parts; 1 by default.
    """
    factors = _check_weights(context, weights)
    parts = (l1_ratio, L1(factors)), (1 - l1_ratio, Quadratic(factors))
    return Term(tuple(Pair(atom.with_strength(share), Select.all(context.size)) for share, atom in parts if share))


def _is_grouping(value: Any) -> bool:
    if is_integer(value, 1):
        return True
    if sp.issparse(value) or not (isinstance(value, tuple) or hasattr(value, "__array__")):
        return False
    items = value if isinstance(value, tuple) else np.atleast_1d(value).tolist()
    predicates = is_number, lambda item: isinstance(item, str), lambda item: is_feature_list(freeze_value(item, None))
    return len(items) > 0 and any(all(map(predicate, items)) for predicate in predicates)


_GROUPING = ParameterType(
    "a group size, an id for each feature, or lists of features", _is_grouping, symbol="g", labels="features"
)


@register_function("term", formula="Σₖ √(size of k)·‖wₖ‖₂", selects_features=True)
def group(
    context: BuildContext, g: Annotated[Any, _GROUPING] | None = None, weights: GroupWeights | None = None
) -> Term:
    """The group lasso, which selects few groups: by default, whole variables. `g` is a group size, one id per feature,
    or lists of features, which may overlap.

    Parameters
    ----------
    g : int, array of shape (p,) or list of lists, optional
        The size of consecutive groups, the group id of each feature, or the column indices or names in each group.
        Features in no group are unpenalised. By default each variable is a group.
    weights : array of shape (groups,), optional
        A nonnegative factor for each group, in place of the square root of its size. Ids count in sort order.
    """
    if g is None:
        sizes = np.array([len(variable.feature_names) for variable in context.variables])
        ids = np.repeat(np.arange(len(sizes)), sizes)
        return create_coefficient_term(context, Groups(ids, _get_group_weights(sizes, weights)))
    if is_integer(g, 1):
        if context.size % g:
            raise Error(f"{context.size:,} features do not split into groups of {g:,}")
        g = np.arange(context.size) // g
    elif not isinstance(g, tuple):
        g = np.atleast_1d(g)
    if np.ndim(g[0]):
        return _create_listed_groups(context, [np.unique(context.resolve_columns(features)) for features in g], weights)
    context.check_width(len(g), "the list of ids")
    _, ids, sizes = np.unique(np.asarray(g), return_inverse=True, return_counts=True)
    return create_coefficient_term(context, Groups(ids, _get_group_weights(sizes, weights)))


def _get_group_weights(sizes: Index, weights: Array | None) -> Array:
    if weights is None:
        return np.sqrt(sizes)
    if len(weights) != len(sizes):
        raise Error(f"weights must have one number for each of the {len(sizes):,} groups, got {len(weights):,}")
    return _check_nonnegative(weights)


def _create_listed_groups(context: BuildContext, members: list[Any], weights: Array | None) -> Term:
    sizes = np.array([len(features) for features in members])
    weights = _get_group_weights(sizes, weights)
    selection = Select(np.concatenate(members), context.size)
    ids = np.repeat(np.arange(len(members)), sizes)
    if not selection.is_distinct:
        return Term((Pair(Groups(ids, weights), selection),))
    feature_ids = np.full(context.size, len(members))
    feature_ids[selection.indices] = ids
    return create_coefficient_term(context, Groups(feature_ids, np.r_[weights, 0]))


def create_norm_pair(context: BuildContext, norm: Callable[[BuildContext], Term], operator: Operator) -> Pair:
    """Return the pair for norm(operator·w)."""
    (pair,) = norm(context).pairs
    assert isinstance(pair.operator, Select)
    if pair.operator.is_distinct:
        return Pair(pair.atom, operator)
    return Pair(pair.atom, create_operator(operator.matrix[pair.operator.indices]))


@register_function("term", formula="{norm}({P}·w)", default_norm="l1", layout="operands")
def compress(context: BuildContext, P: Annotated[Operator, OPERATOR], norm: Norm | None = None) -> Term:
    """The generalised lasso: coefficients that are sparse or small after the transform P (Zhang 2011, §3). The norm is
    `l1` by default.

    Parameters
    ----------
    P : operator or matrix of shape (m, p)
        The transform, such as `diff`, `dct` or `wavelet`.
    norm : term, default l1
        `l1`, `l2`, `group(g)` or a registered penalty, applied to P·w.
    """
    context.check_width(P.shape[1], "the operator")
    if not P.shape[0]:
        return Term(())

    def extract_structure(W: Array) -> dict[str, object]:
        image = P.apply(W)
        # An inverse transform turns exact zeros into rounding errors.
        threshold = _ZERO_TOLERANCE * np.abs(P.apply(W * np.random.default_rng(0).standard_normal(W.shape))).max()
        image = np.where(np.abs(image) <= threshold, 0.0, image)
        return {"Pw": image[0] if context.data.target.is_single else image}

    return Term((create_norm_pair(context.with_width(P.shape[0]), norm or l1, P),), structure=extract_structure)


def to_covariance(matrix: Any) -> Covariance:
    if (shape := np.shape(matrix))[0] != shape[1]:
        raise Error(f"a covariance must be square, got the shape {shape}")
    require_memory(_EIGH_BYTES_PER_ENTRY * shape[0] ** 2, f"a dense covariance of {shape[0]:,} features")
    matrix = to_dense(to_finite_array(matrix))
    if np.abs(matrix - matrix.T).max() > _COVARIANCE_TOLERANCE * np.abs(matrix).max():
        raise Error("a covariance must be symmetric")
    variances, directions = np.linalg.eigh((matrix + matrix.T) / 2)
    if variances[0] < -_COVARIANCE_TOLERANCE * variances[-1] or variances[-1] <= 0:
        raise Error(
            f"a covariance must be positive semidefinite and not zero; this has the eigenvalue {variances[0]:.3g}"
        )
    return Covariance(
        np.ascontiguousarray(directions.T), np.where(variances > _ZERO_TOLERANCE * variances[-1], variances, 0.0)
    )


COVARIANCE = ParameterType(
    "a covariance",
    lambda value: is_array(value, 2),
    to_covariance,
    "covariance",
    symbol="C",
    labels="features",
    relates_features=True,
)


def create_gaussian_pairs(covariance: Covariance, atom: Quadratic) -> tuple[Pair, ...]:
    """Return `atom` of the whitened coefficients, constrained to zero along directions of zero variance."""
    has_variance = covariance.variances > 0
    gains = np.where(has_variance, covariance.variances, covariance.variances.max()) ** -0.5
    whitened = Pair(
        atom, SpectralScaling(covariance.directions, gains, covariance.rest**-0.5 if covariance.rest else 1.0)
    )
    return (
        (whitened,)
        if has_variance.all()
        else (whitened, create_zero_constraint(Matrix(covariance.directions[~has_variance])))
    )


def create_zero_constraint(operator: Operator) -> Pair:
    zeros = np.zeros(operator.shape[0])
    return Pair(Box(zeros, zeros), operator)


@register_function("term", formula="½·wᵀ{C}⁻¹w")
def prior(context: BuildContext, C: Annotated[Covariance, COVARIANCE]) -> Term:
    """A Gaussian prior of covariance C (Zhang 2011, §4). A singular C keeps w in its range.

    Parameters
    ----------
    C : covariance or matrix of shape (p, p)
        A symmetric positive semidefinite matrix, or a function such as `semantic(U)`.
    """
    context.check_width(C.directions.shape[1], "the covariance")
    return Term(create_gaussian_pairs(C, Quadratic()), structure=lambda W: C.structure)
