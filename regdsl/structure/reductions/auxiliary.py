"""Auxiliary problems on unlabeled rows, and the subspace that their predictors share (Ando and Zhang 2005)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np
import scipy.sparse as sp

from regdsl.common.parallel import map_parallel
from regdsl.structure.reductions.ridge import solve_ridge
from regdsl.structure.reductions.weighted_design import WeightedDesign, compute_leading_eigenvectors, normalize_rows
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Mask, divide_safely, iter_chunks
from regdsl_solvers.common.errors import require_memory

# Without views, the target features are masked in this many blocks, each predicted from all other features. With two
# blocks, every direction is confined to half of the vocabulary, which loses several points of accuracy on text.
_MASK_BLOCK_COUNT = 8
# The ridge strength of the initial classifier, as a fraction of its features' total variance.
_CLASSIFIER_RIDGE = 0.003
_MAX_CLASS_SETS = 1000
# The ridge strength of the second round relative to the first. Its targets are averages, and so have little noise.
_NEIGHBOR_RIDGE = 0.1
# Neighbors are sought among at most this many rows, and make up at most this fraction of them.
_MAX_CANDIDATE_ROWS = 10_000
_MAX_NEIGHBOR_FRACTION = 0.05
# Relative to the largest eigenvalue. The predictors are in single precision.
_RANK_TOLERANCE = 1e-6

# The masked features, and the targets to predict from the others, one column per problem.
Block = tuple[Index, AnyMatrix]


@dataclass(frozen=True, eq=False)
class AuxiliaryProblems:
    """The value of a function of the category "auxiliary"."""

    # Takes the unlabeled rows, the views if any, and a random generator.
    iter_blocks: Callable[[AnyMatrix, Sequence[Index] | None, np.random.Generator], Iterator[Block]]
    uses_labels: bool = False


def create_masked_problems(count: int) -> AuxiliaryProblems:
    """Predict each of the `count` features that are most often nonzero."""

    def iter_blocks(U: AnyMatrix, views: Sequence[Index] | None, rng: np.random.Generator) -> Iterator[Block]:
        frequencies = (U != 0).sum(axis=0)

        def select_most_frequent(features: Index, limit: int) -> Index:
            features = rng.permutation(features)
            return features[np.argsort(-frequencies[features], kind="stable")[:limit]]

        if views is not None:
            yield from ((view, U[:, select_most_frequent(view, ceil(count / len(views)))]) for view in views)
        else:
            selected = rng.permutation(select_most_frequent(np.arange(U.shape[1]), count))
            for masked in np.array_split(selected, min(_MASK_BLOCK_COUNT, len(selected))):
                yield masked, U[:, masked]

    return AuxiliaryProblems(iter_blocks)


def create_target_problems(compute_targets: Callable[[AnyMatrix], AnyMatrix]) -> AuxiliaryProblems:
    """Predict the user's targets: from all features, or with each view masked in turn."""

    def iter_blocks(U: AnyMatrix, views: Sequence[Index] | None, rng: np.random.Generator) -> Iterator[Block]:
        targets = compute_targets(U)
        yield from ((masked, targets) for masked in views or [np.arange(0)])

    return AuxiliaryProblems(iter_blocks)


def create_classifier_problems(
    X: AnyMatrix, Y: Array, weights: Array, scales: Array | None, encode: Callable[[Array], AnyMatrix]
) -> AuxiliaryProblems:
    """Predict `encode(scores)` of a ridge classifier fitted to (X, Y) on one view, from the other features.

    Without views, the features are split in two at random.
    """

    def iter_blocks(U: AnyMatrix, views: Sequence[Index] | None, rng: np.random.Generator) -> Iterator[Block]:
        rows = WeightedDesign.from_rows(X, weights, scales)
        for view in views or np.array_split(rng.permutation(U.shape[1]), 2):
            coefficients = solve_ridge(rows.select_columns(view), Y, _CLASSIFIER_RIDGE)
            coefficients = coefficients if scales is None else coefficients / scales[view, None]
            intercepts = rows.weights @ Y - (rows.weights @ X[:, view]) @ coefficients
            yield view, encode(U[:, view] @ coefficients + intercepts)

    return AuxiliaryProblems(iter_blocks, uses_labels=True)


def encode_top_classes(scores: Array, k: int) -> AnyMatrix:
    """Return one indicator column for each of the most frequent sets of `k` top-scoring classes."""
    top_classes = np.sort(np.argpartition(-scores, k - 1, axis=1)[:, :k], axis=1)
    _, set_of_row, counts = np.unique(top_classes, axis=0, return_inverse=True, return_counts=True)
    indicators = sp.csr_array((np.ones(len(scores)), (np.arange(len(scores)), set_of_row.ravel())))
    return indicators[:, np.argsort(-counts, kind="stable")[:_MAX_CLASS_SETS]]


def encode_confident_classes(scores: Array, predicted: Mask, threshold_count: int) -> AnyMatrix:
    """Return one indicator column per class and quantile: the class is `predicted` with a score above the quantile."""
    quantiles = np.arange(1, threshold_count + 1) / (threshold_count + 1)
    columns = [
        sp.csr_array(in_class[:, None] & (score[:, None] > np.quantile(score[in_class], quantiles)), dtype=float)
        for score, in_class in zip(scores.T, predicted.T, strict=True)
        if in_class.any()
    ]
    return sp.hstack(columns, format="csr") if columns else np.zeros((len(scores), 1))


def compute_shared_directions(
    rows: WeightedDesign, blocks: Sequence[Block], count: int, ridge: float, neighbor_count: int = 0
) -> Array:
    """Return the `count` leading left singular vectors of the problems' ridge coefficients, as unnormalized rows.

    With a positive `neighbor_count` these only embed the rows, and the result comes from a second set of problems:
    to predict the mean embedding of each row's nearest neighbors.
    """
    predictors = _solve_problems(rows, blocks, ridge)
    if not neighbor_count:
        return _find_singular_directions(predictors, count)
    # A signed square root keeps a few large coefficients, such as those of fixed phrases, from setting the distances.
    for chunk in iter_chunks(*predictors.shape):
        predictors[chunk] = np.copysign(np.sqrt(np.abs(predictors[chunk])), predictors[chunk])
    directions = normalize_rows(_find_singular_directions(predictors, count))
    if not len(directions):
        return directions
    targets = average_neighbors(normalize_rows(rows.design.apply(directions).T), neighbor_count)
    return _find_singular_directions(solve_ridge(rows, normalize_rows(targets), _NEIGHBOR_RIDGE * ridge), count)


def average_neighbors(points: Array, neighbor_count: int) -> Array:
    """Return for each row of `points` the mean of the rows that have the largest inner products with it."""
    points = np.ascontiguousarray(points, dtype=np.float32)
    # A fixed sample bounds the cost per row. A stride could alias with the order of the rows.
    candidates = np.random.default_rng(0).permutation(points)[:_MAX_CANDIDATE_ROWS]
    neighbor_count = min(neighbor_count, ceil(_MAX_NEIGHBOR_FRACTION * len(candidates)))

    def average_chunk(chunk: slice) -> Array:
        nearest = np.argpartition(points[chunk] @ candidates.T, -neighbor_count, axis=1)[:, -neighbor_count:]
        return np.asarray(candidates[nearest].mean(axis=1), dtype=float)

    chunks = iter_chunks(len(points), max(len(candidates), neighbor_count * points.shape[1]))
    return np.vstack(list(map_parallel(average_chunk, list(chunks))))


def _solve_problems(rows: WeightedDesign, blocks: Sequence[Block], ridge: float) -> Array:
    """Return one column of coefficients per problem."""
    problem_count = sum(targets.shape[1] for _, targets in blocks)
    width = rows.shape[1]
    require_memory(8.0 * problem_count * width, f"solving {problem_count:,} auxiliary problems on {width:,} features")
    predictors = np.zeros((width, problem_count), np.float32)
    start = 0
    for unmasked, coefficients in map_parallel(partial(_solve_block, rows, ridge), blocks):
        predictors[unmasked, start : start + coefficients.shape[1]] = coefficients
        start += coefficients.shape[1]
    return predictors


def _find_singular_directions(predictors: Array, count: int) -> Array:
    is_tall = predictors.shape[0] > predictors.shape[1]
    gram = predictors.T @ predictors if is_tall else predictors @ predictors.T
    eigenvalues, vectors = compute_leading_eigenvectors(gram, count)
    vectors = vectors[eigenvalues > _RANK_TOLERANCE * eigenvalues[0]]
    return np.asarray(vectors @ predictors.T if is_tall else vectors, dtype=float)


def _solve_block(rows: WeightedDesign, ridge: float, block: Block) -> tuple[Index, Array]:
    """Return the unmasked features and their coefficients."""
    masked, values = block
    unmasked = np.setdiff1d(np.arange(rows.shape[1]), masked)
    targets = WeightedDesign.from_rows(values)
    coefficients = solve_ridge(rows.select_columns(unmasked), targets.design.core.matrix, ridge)
    # With unit-variance targets, each problem's influence is proportional to its predictability.
    coefficients *= divide_safely(1.0, np.sqrt(targets.variances))
    return unmasked, coefficients
