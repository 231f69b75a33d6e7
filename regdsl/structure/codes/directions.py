"""Methods that choose directions in label space. Each returns at most `count` directions as rows, the best first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import ceil, sqrt

import numpy as np

from regdsl_solvers.common.arrays import AnyMatrix, Array, divide_safely

# Added to the variance along every unit direction, which bounds the precision of a rare label.
VARIANCE_FLOOR = 0.002
_MAX_BOOSTING_ROUNDS = 16
_RANK_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class LabelRegression:
    """A ridge regression of the labels on the features. Labels are 0, 1 or NaN, and none is constant."""

    # The features, and the scale that the model divides each by.
    X: AnyMatrix
    scales: Array
    labels: Array
    weights: Array
    # In-sample predictions.
    fitted: Array
    # Out-of-fold predictions; NaN in the rows that no fold holds out.
    held_out: Array

    def _compute_moment_factor(self, values: Array, row_factors: Array | float = 1.0) -> Array:
        """Return Z such that ZᵀZ is the weighted second moment of `values`.

        NaN counts as 0, and each column is averaged over its known entries. Unlike pairwise deletion, this always
        gives a positive semidefinite matrix.
        """
        weights = (self.weights * row_factors)[:, None] * ~np.isnan(values)
        return np.asarray(np.nan_to_num(values) * np.sqrt(divide_safely(weights, weights.sum(axis=0))))

    @cached_property
    def errors(self) -> Array:
        return self.labels - self.held_out

    @cached_property
    def means(self) -> Array:
        return np.asarray(self.weights @ np.nan_to_num(self.labels) / (self.weights @ ~np.isnan(self.labels)))

    @cached_property
    def covariance(self) -> Array:
        factor = self._compute_moment_factor(self.labels - self.means)
        return factor.T @ factor

    @cached_property
    def explained_covariance(self) -> Array:
        """S_yx·(S_xx + αI)⁻¹·S_xy: the covariance of the labels with their ridge predictions."""
        fitted = np.where(np.isnan(self.labels), np.nan, self.fitted) - self.means
        products = self._compute_moment_factor(self.labels - self.means).T @ self._compute_moment_factor(fitted)
        return (products + products.T) / 2

    def compute_error_covariance(self, row_factors: Array | float = 1.0) -> Array:
        factor = self._compute_moment_factor(self.errors, row_factors)
        return _add_variance_floor(factor.T @ factor)

    def compute_error_variances(self, code: Array) -> Array:
        """Return the held-out mean squared error of each variate."""
        return np.asarray(np.sum(code @ self.compute_error_covariance() * code, axis=1))


Directions = Callable[[LabelRegression, int], Array]


@dataclass(frozen=True, eq=False)
class OutputCode:
    """The settings of an output code, which training learns."""

    compute_directions: Directions
    # None means the number of distinct labels.
    direction_count: int | None
    # None means the weight with the best held-out score.
    weight: float | None
    # "auto", "exact" or "mean_field".
    decode: str


def compute_cca(regression: LabelRegression, count: int) -> Array:
    return _find_leading(regression.explained_covariance, _add_variance_floor(regression.covariance))[:count]


def compute_pls(regression: LabelRegression, count: int) -> Array:
    centered = np.nan_to_num(regression.labels - regression.means) * regression.weights[:, None]
    known_weights = regression.weights @ ~np.isnan(regression.labels)
    cross_covariance = (regression.X.T @ centered) / regression.scales[:, None] / known_weights
    return _find_leading(cross_covariance.T @ cross_covariance, np.eye(len(known_weights)))[:count]


def compute_sparse_cca(regression: LabelRegression, count: int, size: int | None) -> Array:
    """Return canonical directions of at most `size` labels each, by forward selection and deflation."""
    remaining = regression.explained_covariance
    covariance = _add_variance_floor(regression.covariance)
    label_count = len(covariance)
    tolerance = _RANK_TOLERANCE * remaining.diagonal().max(initial=_RANK_TOLERANCE)
    directions: list[Array] = []
    while len(directions) < min(count, label_count):
        direction = _find_sparse_leading(remaining, covariance, min(size or ceil(sqrt(label_count)), label_count))
        image = remaining @ direction
        if direction @ image <= tolerance:
            break
        directions.append(direction)
        # The Schur complement: the explained covariance given this variate.
        remaining = remaining - np.outer(image, image) / (direction @ image)
    return _normalize_rows(np.reshape(directions, (-1, label_count)))


def compute_predictable_directions(regression: LabelRegression, count: int) -> Array:
    """Return the directions with the least held-out error relative to their variance.

    One round spans the labels. As in boosting, the next round upweights the rows with the largest errors, so it finds
    other directions and `count` may exceed the number of labels.
    """
    row_factors = np.ones(len(regression.labels))
    errors = np.nan_to_num(regression.errors)
    rounds = [_find_leading(regression.covariance, regression.compute_error_covariance())]
    while len(rounds) < min(ceil(count / len(rounds[0])), _MAX_BOOSTING_ROUNDS):
        row_factors += np.mean((errors @ rounds[-1].T) ** 2 / regression.compute_error_variances(rounds[-1]), axis=1)
        rounds.append(_find_leading(regression.covariance, regression.compute_error_covariance(row_factors)))
    return np.vstack(rounds)[:count]


def compute_residual_directions(regression: LabelRegression) -> Array:
    """Return the null space of the explained covariance.

    These variates are predicted by their mean. They give the decoder constraints such as "the labels sum to 1".
    """
    directions, rank = _solve_eigenproblem(regression.explained_covariance, _add_variance_floor(regression.covariance))
    return directions[rank:]


def _add_variance_floor(covariance: Array) -> Array:
    return covariance + VARIANCE_FLOOR * np.eye(len(covariance))


def _solve_eigenproblem(A: Array, B: Array) -> tuple[Array, int]:
    """Return the generalized eigenvectors v in decreasing order of vᵀAv / vᵀBv, and the rank of A."""
    from scipy.linalg import eigh

    values, vectors = eigh(A, B)
    return _normalize_rows(vectors.T[::-1]), int(np.count_nonzero(values > _RANK_TOLERANCE * max(values[-1], 0)))


def _find_leading(A: Array, B: Array) -> Array:
    directions, rank = _solve_eigenproblem(A, B)
    return directions[:rank]


def _find_sparse_leading(A: Array, B: Array, size: int) -> Array:
    """Maximize vᵀAv / vᵀBv over `size` nonzeros, greedily adding the coordinate with the largest scaled gradient."""
    from scipy.linalg import eigh

    support: list[int] = []
    direction = np.zeros(len(A))
    scores = A.diagonal() / B.diagonal()
    for _ in range(size):
        scores[support] = -np.inf
        support.append(int(scores.argmax()))
        values, vectors = eigh(A[np.ix_(support, support)], B[np.ix_(support, support)])
        direction[support] = vectors[:, -1]
        scores = (vectors[:, -1] @ (A[support] - values[-1] * B[support])) ** 2 / B.diagonal()
    return direction


def _normalize_rows(rows: Array) -> Array:
    """Scale each row to unit norm, with its largest entry positive."""
    largest = rows[np.arange(len(rows)), np.abs(rows).argmax(axis=1)]
    return np.asarray(rows * (np.sign(largest) / np.linalg.norm(rows, axis=1))[:, None])
