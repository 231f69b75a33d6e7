"""The reductions that `project` and `within` take."""

from typing import Annotated, Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.language.labeled_inputs import Unlabeled
from regdsl.language.nodes import Call
from regdsl.language.parameter_types import Count, Features, Flag, Positive, create_choice_type
from regdsl.language.registry import REGISTRY, ParameterType, register_function
from regdsl.model.terms import Nonlinear, Subspace
from regdsl.structure.reductions import linear
from regdsl.structure.reductions.topic_models import DirichletTopics, FactorTopics, learn_topics
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.reductions import learning
from regdsl_solvers.common.arrays import AnyMatrix, Array, create_unit_rows
from regdsl_solvers.common.errors import require_memory

Views = Annotated[
    Any, ParameterType("two or more column counts, or lists of features", learning.is_views, symbol="views")
]
TopicMethod = Annotated[str, create_choice_type("nmf", "lda")]


def _omits_on(call: Call) -> bool:
    return REGISTRY["reduction"][call.name].bind(call)["on"] is None


@register_function("reduction", needs_training_rows=lambda call: False)
def select(context: BuildContext, features: Features) -> Subspace:
    """A subset of the features.

    Parameters
    ----------
    features : list
        Column indices or names, or one Boolean per column.
    """
    learning.check_original_columns(context)
    if all(isinstance(feature, bool | np.bool_) for feature in features):
        context.check_width(len(features), "the list of flags")
        features = np.flatnonzero(features)
    indices = np.unique(context.resolve_columns(features))
    require_memory(8.0 * len(indices) * context.size, f"selecting {len(indices):,} of {context.size:,} features")
    return Subspace(create_unit_rows(indices, context.size))


@register_function("reduction", needs_training_rows=_omits_on)
def cluster(context: BuildContext, d: Count, on: Unlabeled | None = None) -> Subspace:
    """The sums of d clusters of correlated features, in the training rows or the unlabelled rows `on`.

    Parameters
    ----------
    d : int
        The number of k-means clusters.
    on : matrix, optional
        Unlabelled rows to learn from in place of the training rows.
    """
    learning.check_original_columns(context)
    return learning.learn_subspace(
        context, d, lambda rows: linear.cluster_features(rows, d, learning.get_seed(context)), on
    )


@register_function("reduction", needs_training_rows=_omits_on)
def pca(context: BuildContext, d: Count, on: Unlabeled | None = None) -> Subspace:
    """Principal component analysis: the d directions of most variance, in the training rows or the rows `on`.

    Parameters
    ----------
    d : int
        The number of directions.
    on : matrix, optional
        Unlabelled rows to learn from in place of the training rows.
    """
    return learning.learn_subspace(context, d, lambda rows: rows.compute_principal_axes(d)[1], on)


@register_function("reduction")
def pls(context: BuildContext, d: Count) -> Subspace:
    """Partial least squares: d directions that covary with the targets.

    Parameters
    ----------
    d : int
        The number of directions.
    """
    targets = learning.create_output_targets(context)
    return learning.learn_subspace(context, d, lambda rows: linear.compute_pls(rows, targets, d))


@register_function("reduction")
def discriminant(context: BuildContext, d: Count, ridge: Positive = 0.001) -> Subspace:
    """Linear discriminant analysis: directions that separate the classes, at most one fewer than classes.

    Parameters
    ----------
    d : int
        The maximum number of directions.
    ridge : float
        The regularisation of the covariance, as a fraction of the features' mean variance.
    """
    if context.data.target.classes is None:
        raise Error("it takes classes, but the loss is a regression loss; use pls")
    labels = learning.create_output_targets(context)
    return learning.learn_subspace(context, d, lambda rows: linear.compute_lda(rows, labels, d, ridge))


@register_function("reduction", needs_training_rows=_omits_on)
def lpp(
    context: BuildContext, d: Count, orthogonal: Flag = False, on: Unlabeled | None = None, neighbours: Count = 5
) -> Subspace:
    """Locality preserving projections: d directions along which a row and its nearest neighbours differ least.

    Parameters
    ----------
    d : int
        The number of directions.
    orthogonal : bool
        Whether to constrain each direction to be orthogonal to the earlier ones.
    on : matrix, optional
        Unlabelled rows to learn from in place of the training rows.
    neighbours : int
        The number of nearest neighbours of each row.
    """
    # Duplicates of a row would otherwise be its nearest neighbors.
    return learning.learn_subspace(
        context, d, lambda rows: linear.compute_lpp(rows, d, neighbours, orthogonal), on, merge_duplicates=True
    )


@register_function("reduction", needs_training_rows=_omits_on)
def cca(context: BuildContext, views: Views, d: Count, on: Unlabeled | None = None, ridge: Positive = 0.1) -> Subspace:
    """Canonical correlation analysis: the d directions on which several views agree most (Zhang 2011, §7).

    Parameters
    ----------
    views : list
        The column count of each view, or the features of each.
    d : int
        The number of directions.
    on : matrix, optional
        Unlabelled rows to learn from in place of the training rows.
    ridge : float
        The regularisation of each view's covariance, as a fraction of its mean principal variance.
    """
    learning.check_original_columns(context)
    indices = learning.resolve_views(context, views)
    return learning.learn_subspace(
        context, d, lambda rows: linear.compute_multiview_cca(rows, indices, d, ridge), on, indices
    )


@register_function("reduction")
def topics(context: BuildContext, d: Count, method: TopicMethod = "nmf", on: Unlabeled | None = None) -> Nonlinear:
    """A row's weights on d topics, which are learned from the training rows or the unlabelled rows `on`.

    Parameters
    ----------
    d : int
        The number of topics.
    method : {nmf, lda}
        Non-negative matrix factorisation or latent Dirichlet allocation.
    on : matrix, optional
        Unlabelled rows to learn from in place of the training rows.
    """
    learning.check_no_kernel(context)
    learning.check_dimension(context, d)

    def learn(X: AnyMatrix, weights: Array) -> FactorTopics | DirichletTopics:
        return learn_topics(X, weights, d, method, np.random.default_rng(learning.get_seed(context)))

    if on is None:
        data = learning.select_weighted_rows(context)
        model = learn(data.X, data.weights)
    else:
        learning.check_unlabeled_width(context, on)
        model = context.memoize(lambda: learn(on, np.ones(on.shape[0])))
    return learning.create_nonlinear_reduction(
        context, model, learning.describe_strongest_features(context, learning.find_strongest_columns(model.topics))
    )
