"""The terms of the whole coefficient matrix W, which has one row per output or task."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from regdsl.common.errors import Error
from regdsl.language.nodes import Call, is_number, unwrap_value
from regdsl.language.parameter_types import POSITIVE, Count, Flag, NonNegative, OutputWeights
from regdsl.language.registry import REGISTRY, ParameterType, register_function
from regdsl.model.terms import Covariance, Term
from regdsl.structure.covariances import CovarianceEstimator
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.matrix_normal import Side, create_matrix_normal_term
from regdsl.vocabulary.shared_subspace import SharedSubspace
from regdsl.vocabulary.terms import COVARIANCE, create_coefficient_term
from regdsl_solvers.common.errors import require_memory
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.objective.atoms import Coupling, Groups, Nuclear, Quadratic
from regdsl_solvers.objective.losses import get_loss_type
from regdsl_solvers.problem import Pair

_COVARIANCE_OR_IDENTITY = replace(COVARIANCE, choices=("identity",))
BetweenFeatures = Annotated[Covariance | str, _COVARIANCE_OR_IDENTITY]
BetweenTasks = Annotated[Covariance | str, replace(_COVARIANCE_OR_IDENTITY, labels="outputs", relates_features=False)]
# These are tuned for numeric targets only. On a few rows of classes, the choice costs more accuracy than it gains.
_CORRELATION = ParameterType(
    "a number of at least 0 and below 1",
    lambda value: is_number(value) and 0 <= value < 1,
    implicit_candidates=(0.015, 0.4),
    tries_candidates=lambda given, loss: "tasks" not in given and not get_loss_type(loss).classifies,
)
_INTERCEPT_SCALE = replace(
    POSITIVE,
    implicit_candidates=(1, 3),
    tries_candidates=lambda given, loss: not (given >= {"tasks", "features"} or get_loss_type(loss).classifies),
)

_MAX_GRAPHICAL_LASSO_SIZE = 5000
_COVARIANCE_BYTES_PER_ENTRY = 64.0
_GRAPHICAL_LASSO_BYTES_PER_ENTRY = 100.0


@register_function("term", formula="Σⱼ ‖W[:, j]‖₂", selects_features=True)
def l21(context: BuildContext) -> Term:
    """The multi-task lasso: all outputs use the same few features."""
    return create_coefficient_term(context, Groups(np.arange(context.size), np.ones(context.size), spans_outputs=True))


@register_function("term", formula="Σ singular values of W")
def nuclear(context: BuildContext) -> Term:
    """The nuclear (trace) norm: W has low rank, so the outputs share a few directions."""
    return create_coefficient_term(context, Nuclear())


def _expand_pooled(call: Call) -> tuple[Call, ...]:
    if not unwrap_value(REGISTRY["term"][call.name].bind(call)["intercept"]):
        return (call,)
    settings = {name: value for name, value in call.settings.items() if name != "intercept"}
    return replace(call, arguments=(), settings=settings), replace(
        call, name="pooled_intercept", arguments=(), settings={}
    )


def _create_pooling_atom(output_count: int) -> Quadratic:
    return Quadratic(coupling=Coupling.from_precision(np.eye(output_count) - 1 / output_count))


@register_function("term", formula="½ Σₜ ‖wₜ − mean w‖²", expand=_expand_pooled)
def pooled(context: BuildContext, intercept: Flag = False) -> Term:
    """Shrinks each output towards the mean of all outputs, which is unpenalised.

    Parameters
    ----------
    intercept : bool, default False
        Whether the intercepts shrink to their mean too. This adds the term `pooled_intercept`, with a tuned strength.
    """
    output_count = len(context.data.target.outputs)
    return Term(()) if output_count == 1 else create_coefficient_term(context, _create_pooling_atom(output_count))


@register_function("term", formula="½ Σₜ (bₜ − mean b)²", allowed_with_kernel=lambda call: True)
def pooled_intercept(context: BuildContext) -> Term:
    """Shrinks each output's intercept b, its prediction at the mean row, towards their mean: a random intercept."""
    if not context.spec.options["intercept"] or get_loss_type(unwrap_value(context.spec.loss_call).name).is_survival:
        raise Error("the model has no intercepts to pool, because of 'option intercept=false' or a survival loss")
    if (output_count := len(context.data.target.outputs)) == 1:
        return Term(())
    intercept = Select(np.array([context.size]), context.size + 1)
    return Term((Pair(_create_pooling_atom(output_count), intercept),), couples_intercept=True)


@register_function("term", formula="½·tr(Ω⁻¹WΣ⁻¹Wᵀ)")
def matrix_normal(
    context: BuildContext,
    sparse: Flag = False,
    tasks: BetweenTasks | None = None,
    features: BetweenFeatures | None = None,
    task_alpha: NonNegative | None = None,
    feature_alpha: NonNegative | None = None,
    correlation: Annotated[float, _CORRELATION] = 0.015,
    intercept_scale: Annotated[float, _INTERCEPT_SCALE] = 1,
) -> Term:
    """A Gaussian prior with the covariance Ω between tasks and Σ between features (Zhang 2011, §5).

    Each is learned unless it is given, as a matrix or `identity`. Under `sparse` the learned ones have sparse
    inverses, and `task_alpha` and `feature_alpha` set how sparse.

    Parameters
    ----------
    sparse : bool, default False
        Whether the learned covariances have sparse inverses (graphical lasso).
    tasks : matrix or "identity", optional
        The positive definite covariance Ω; learned by default.
    features : covariance, matrix or "identity", optional
        The covariance Σ; learned by default.
    task_alpha : float, optional
        The graphical lasso penalty for a learned Ω. 0 makes its inverse dense.
    feature_alpha : float, optional
        The same for a learned Σ.
    correlation : float, default 0.015
        The correlation of any two tasks in the initial fit, from which Ω is learned. If the strength is tuned and
        y is numeric, cross-validation chooses between 0.015 and 0.4 unless it is given.
    intercept_scale : float, default 1
        If a side is learned, the prior standard deviation of an intercept relative to that of a coefficient. If the
        strength is tuned and y is numeric, cross-validation chooses between 1 and 3 unless it is given.
    """
    output_count = len(context.data.target.outputs)
    if isinstance(tasks, Covariance):
        if tasks.directions.shape != (output_count, output_count) or not tasks.variances.all():
            raise Error(f"'tasks' must be positive definite, with one row for each of the {output_count:,} outputs")
    elif tasks is None:
        require_memory(_COVARIANCE_BYTES_PER_ENTRY * output_count**2, f"a covariance between {output_count:,} tasks")
    if isinstance(features, Covariance):
        context.check_width(features.directions.shape[1], "the covariance")
    return create_matrix_normal_term(
        context,
        _resolve_covariance("task", tasks, task_alpha, sparse, output_count),
        _resolve_covariance("feature", features, feature_alpha, sparse, context.size),
        correlation,
        intercept_scale,
    )


def _resolve_covariance(
    name: str, given: Covariance | str | None, alpha: float | None, sparse: bool, size: int
) -> Side:
    if given is not None:
        if alpha is not None:
            raise Error(f"'{name}_alpha' is for a learned covariance, but '{name}s' is given")
        return None if isinstance(given, str) else given
    sparse = sparse if alpha is None else alpha > 0
    if sparse:
        if size > _MAX_GRAPHICAL_LASSO_SIZE:
            raise Error(
                f"a sparse inverse takes at most {_MAX_GRAPHICAL_LASSO_SIZE:,} {name}s, and the data has {size:,}; "
                f"leave out sparse=true, or set {name}_alpha=0 or {name}s=identity"
            )
        require_memory(_GRAPHICAL_LASSO_BYTES_PER_ENTRY * size**2, f"a graph of {size:,} {name}s")
    return CovarianceEstimator(sparse, alpha)


@register_function("term", formula="min over Θ of {h} orthonormal rows of Σₜ project(Θ, shrink={shrink})")
def shared(
    context: BuildContext,
    h: Count,
    shrink: NonNegative = 0.05,
    convex: Flag = False,
    weights: OutputWeights | None = None,
) -> Term:
    """The tasks lie near one learned subspace of `h` directions (Ando and Zhang 2005).

    `convex=true` is the relaxation of Chen et al. (2009), which has no local minima.

    Parameters
    ----------
    h : int
        The dimension of the subspace: below the number of tasks, and at most the number of features.
    shrink : float, default 0.05
        The relative strength of the ridge penalty inside the subspace.
    convex : bool, default False
        Whether to use the convex relaxation, which requires `shrink` > 0.
    weights : array of shape (tasks,), optional
        A nonnegative weight for each task.
    """
    output_count = len(context.data.target.outputs)
    if h >= output_count:
        raise Error(f"h must be below the number of tasks or outputs, which is {output_count:,}, got {h:,}")
    if h > context.size:
        raise Error(f"h must not exceed the number of features, which is {context.size:,}, got {h:,}")
    if convex and not shrink:
        raise Error("convex=true needs a shrink above 0")
    if weights is not None and (len(weights) != output_count or (weights < 0).any()):
        raise Error(f"'weights' must hold a number of at least 0 for each of the {output_count:,} tasks or outputs")
    return SharedSubspace(context, h, shrink, convex, weights).create_initial_term()
