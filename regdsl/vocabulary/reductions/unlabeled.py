"""The functions that need unlabeled rows: `aso` with its auxiliary problems, and `semantic`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.dataset import validate_features
from regdsl.language.labeled_inputs import Unlabeled
from regdsl.language.nodes import Call, unwrap_value
from regdsl.language.parameter_types import Count, Fraction, Positive, is_array, is_integer
from regdsl.language.registry import REGISTRY, ParameterType, register_function
from regdsl.model.terms import Covariance, Subspace
from regdsl.structure.reductions import auxiliary
from regdsl.structure.reductions.auxiliary import AuxiliaryProblems
from regdsl.structure.reductions.correlation import WordCorrelation, compute_word_factors
from regdsl.structure.reductions.weighted_design import WeightedDesign
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.reductions import learning
from regdsl.vocabulary.reductions.features import TopicMethod, Views
from regdsl_solvers.common.arrays import AnyMatrix, Array, Mask


def _convert_to_problems(value: Any) -> AuxiliaryProblems:
    def compute_targets(U: AnyMatrix) -> AnyMatrix:
        targets = value(U.copy()) if callable(value) else value
        is_column = not sp.issparse(targets) and np.ndim(targets) == 1
        targets = validate_features(np.reshape(targets, (-1, 1)) if is_column else targets, name="aux")
        if targets.shape[0] != U.shape[0] or not targets.shape[1]:
            raise Error(
                f"aux needs targets for each of the {U.shape[0]:,} unlabelled rows, got the shape {targets.shape}"
            )
        return targets

    return auxiliary.create_target_problems(compute_targets)


AUXILIARY = ParameterType(
    "auxiliary problems, a matrix of targets or a function that makes one",
    lambda v: callable(v) or is_array(v, 2) or is_array(v, 1),
    _convert_to_problems,
    "auxiliary",
    symbol="T",
)
_NEIGHBOR_COUNT = ParameterType(
    "an integer of at least 0", lambda value: is_integer(value, 0), int, implicit_candidates=(0, 30)
)


def _aux_needs_training_rows(call: Call) -> bool:
    aux = unwrap_value(REGISTRY["reduction"][call.name].bind(call)["aux"])
    return isinstance(aux, Call) and REGISTRY["auxiliary"][aux.name].needs_training_rows(aux)


@register_function("reduction", needs_training_rows=_aux_needs_training_rows)
def aso(
    context: BuildContext,
    U: Unlabeled,
    h: Count,
    aux: Annotated[AuxiliaryProblems, AUXILIARY] | None = None,
    views: Views | None = None,
    ridge: Positive = 0.003,
    neighbours: Annotated[int, _NEIGHBOR_COUNT] = 0,
) -> Subspace:
    """The h directions that predictors of auxiliary problems on the unlabelled rows U share (Ando and Zhang 2005).

    Parameters
    ----------
    U : matrix
        The unlabelled rows.
    h : int
        The number of directions.
    aux : auxiliary problems, matrix or callable, optional
        The problems, their targets, or a function from U to the targets; `masked` by default.
    views : list, optional
        The column count of each view, or the features of each.
        The problems made from one view are predicted from the others.
    ridge : float
        The ridge strength of the predictors, as a fraction of the features' total variance.
    neighbours : int
        If positive, a second round of problems predicts the mean reduced features of each row's nearest neighbours.
        If the term's strength is tuned, cross-validation chooses between 0 and 30 unless it is given.
    """
    learning.check_original_columns(context)
    if context.size < 2:
        raise Error(f"it takes at least two features, got {context.size}")
    problems = aux or masked(context)
    indices = None if views is None else learning.resolve_views(context, views)

    def find_directions(rows: WeightedDesign) -> Array:
        mapped_rows = U if context.kernel is None else context.kernel(U)
        blocks = problems.iter_blocks(mapped_rows, indices, np.random.default_rng(learning.get_seed(context)))
        return auxiliary.compute_shared_directions(rows, list(blocks), h, ridge, neighbours)

    return learning.learn_subspace(context, h, find_directions, U, indices or (), uses_labels=problems.uses_labels)


@register_function("auxiliary", needs_training_rows=lambda call: False)
def masked(context: BuildContext, count: Count = 2000) -> AuxiliaryProblems:
    """Predict each of the `count` most frequent features while it is masked.

    Parameters
    ----------
    count : int
        The number of features to predict.
    """
    return auxiliary.create_masked_problems(count)


def _create_classifier_problems(context: BuildContext, encode: Callable[[Array], AnyMatrix]) -> AuxiliaryProblems:
    """Return problems that predict `encode` of an initial classifier's scores, with one score per class."""
    data = learning.select_weighted_rows(context)
    Y = learning.impute_targets(data)
    Y = np.hstack([-Y, Y]) if data.target.kind == "binary" else Y
    return auxiliary.create_classifier_problems(data.X, Y, data.weights, context.scale, encode)


def _predict_classes(context: BuildContext, scores: Array) -> Mask:
    if context.data.target.kind == "multilabel":
        return scores > 0
    return np.asarray(scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1]))


def _count_classes(context: BuildContext) -> int:
    if context.data.target.classes is None:
        raise Error("it takes classes, but the loss is a regression loss; use predicted or masked")
    return 2 if context.data.target.kind == "binary" else len(context.data.target.columns)


@register_function("auxiliary")
def predicted(context: BuildContext) -> AuxiliaryProblems:
    """Predict what a first model, fitted to the training rows on other features, predicts."""
    is_regression = context.data.target.classes is None
    return _create_classifier_problems(
        context, lambda scores: scores if is_regression else _predict_classes(context, scores).astype(float)
    )


@register_function("auxiliary")
def top_k(context: BuildContext, k: Count) -> AuxiliaryProblems:
    """Predict which k classes a first classifier, fitted on other features, ranks highest.

    Parameters
    ----------
    k : int
        The size of the set of classes; less than the number of classes.
    """
    if k >= (class_count := _count_classes(context)):
        raise Error(f"k must be less than the number of classes, {class_count}, got {k}")
    return _create_classifier_problems(context, lambda scores: auxiliary.encode_top_classes(scores, k))


@register_function("auxiliary")
def confidence(context: BuildContext, levels: Count = 3) -> AuxiliaryProblems:
    """Predict whether a first classifier, fitted on other features, chooses a class above each of some thresholds.

    Parameters
    ----------
    levels : int
        The number of thresholds per class, at evenly spaced quantiles of its scores.
    """
    _count_classes(context)
    return _create_classifier_problems(
        context, lambda scores: auxiliary.encode_confident_classes(scores, _predict_classes(context, scores), levels)
    )


@register_function("covariance")
def semantic(
    context: BuildContext,
    U: Unlabeled,
    topics: Count = 20,
    rounds: Count = 10,
    method: TopicMethod = "nmf",
    weight: Fraction = 0.2,
) -> Covariance:
    """(1 − weight)·I + weight·(the correlation of words over the topics of bootstrap samples of U) (Zhang 2011, §4).

    Parameters
    ----------
    U : matrix
        The unlabelled rows: counts or tf-idf.
    topics : int
        The number of topics per sample; at least 2.
    rounds : int
        The number of bootstrap samples.
    method : {nmf, lda}
        Non-negative matrix factorisation or latent Dirichlet allocation.
    weight : float
        The weight of the correlation matrix, between 0 and 1.
    """
    learning.check_unlabeled_width(context, U)
    if topics < 2:
        raise Error(f"topics must be at least 2, got {topics}")

    def learn() -> tuple[Covariance, WordCorrelation]:
        factors = compute_word_factors(U, topics, rounds, method, np.random.default_rng(learning.get_seed(context)))
        axes, singular_values, _ = np.linalg.svd(factors, full_matrices=False)
        covariance = Covariance(np.ascontiguousarray(axes.T), 1 - weight + weight * singular_values**2, 1 - weight)
        return covariance, WordCorrelation(factors.astype(np.float32))

    covariance, words = context.memoize(learn)
    return replace(covariance, structure={"word_correlation": replace(words, names=context.data.feature_names)})
