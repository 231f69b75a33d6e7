"""Risks of cross-validation folds that share one design, and the work that has been done on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, batched
from operator import add

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask, dot
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.threads import map_threads

# A Gram matrix is shared up to this width, if there are at least this many rows per column.
_MAX_GRAM_WIDTH = 1500
_MIN_ROWS_PER_COLUMN = 1.5
# Each fold's held-out rows are split into this many jobs, which evens out the threads' work.
_JOBS_PER_FOLD = 2
# A value from a Gram matrix has enough digits if its terms cancel to no less than this fraction.
_MIN_UNCANCELLED_FRACTION = 1e-8


@dataclass(frozen=True, eq=False)
class _Moments:
    """A quadratic risk on some rows, to second order around a point. Every output has the Hessian `gram`."""

    row_count: int
    value: float
    gradient: Array
    gram: Array

    def __add__(self, other: _Moments) -> _Moments:
        if not other.row_count or not self.row_count:
            return self if self.row_count else other
        return _Moments(
            self.row_count + other.row_count, self.value + other.value, self.gradient + other.gradient,
            self.gram + other.gram,
        )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Holdout:
    """Computes the mean loss on the rows that a least-squares fold leaves out, without a pass over them."""

    # The risk on all the rows, and the weights of the held-out cells in it.
    risk: Risk
    weights: Array
    # What the fold multiplies the columns by.
    scale: Array
    # Around `risk.start()`.
    moments: _Moments | None

    def score_predictions(self, predictions: Array) -> Array:
        """Leading axes of the cells' `predictions` are a batch."""
        losses = self.risk.loss.value(self.risk.y, predictions + self.risk.offset)
        return np.asarray(losses @ self.weights / self.weights.sum())

    def score_points(self, points: Sequence[Array]) -> Array | None:
        """Return the loss for each of the fold's `points`, or None if the moments are missing or too inexact."""
        if (moments := self.moments) is None:
            return None
        steps = np.array(points) * self.scale - self.risk.start()
        used = np.flatnonzero(steps.any(axis=(0, 1)))
        steps = steps[..., used]
        gram = moments.gram[used].take(used, axis=1)
        values = moments.value + np.sum(steps * (moments.gradient[:, used] + steps @ gram / 2), axis=(1, 2))
        magnitudes = moments.value + np.sum((np.abs(steps) @ np.sqrt(gram.diagonal())) ** 2, axis=1)
        return values / self.weights.sum() if (values > _MIN_UNCANCELLED_FRACTION * magnitudes).all() else None


def share_design(
    risk: Risk, folds: Sequence[Risk], masks: Sequence[Mask], scales: Sequence[Array]
) -> list[tuple[Risk, Holdout | None]]:
    """Return `folds` with their columns multiplied by `scales`, and with the statistics that follow from `risk`'s.

    Each fold is `risk` with the weight 0 on the rows outside its mask, and the other weights scaled by a constant.
    """
    parts: Sequence[_Moments | None] = [None] * len(folds)
    complements = parts
    if _shares_moments(risk, masks):
        parts, complements = _compute_fold_moments(risk, masks)
    shared = []
    for fold, mask, scale, part, complement in zip(folds, masks, scales, parts, complements, strict=True):
        is_scaled = (scale != 1).any()
        if is_scaled:
            fold = fold.with_design(fold.design.scale_columns(scale), fold.intercept, is_derived=False)
        # The norms only set the solvers' scales, so those of all the rows serve.
        fold.set_cached(exact_column_norms=risk.exact_column_norms * scale)
        holdout = None
        if risk.has_shared_gram and (weights := risk.weights * np.tile(~mask, risk.output_count)).any():
            holdout = Holdout(risk, weights, scale, part)
        if complement is not None:
            factor = fold.weights.sum() / (risk.weights @ np.tile(mask, risk.output_count))
            gradient = complement.gradient + (fold.start() - risk.start()) @ complement.gram
            gram = complement.gram * (factor * np.outer(scale, scale) if is_scaled else factor)
            fold.set_cached(gram=gram, null_gradient=factor * gradient * scale)
        shared.append((fold, holdout))
    return shared


def _shares_moments(risk: Risk, masks: Sequence[Mask]) -> bool:
    """Return whether Gram matrices describe the folds' losses at a low cost, and the held-out rows are disjoint."""
    row_count, width = risk.design.shape
    is_tall = row_count >= max(_MIN_ROWS_PER_COLUMN, len(masks) / 10) * width and width <= _MAX_GRAM_WIDTH
    return is_tall and risk.has_shared_gram and np.min(np.sum(masks, axis=0)) == len(masks) - 1


def _compute_fold_moments(risk: Risk, masks: Sequence[Mask]) -> tuple[list[_Moments], list[_Moments]]:
    """Return the moments of each fold's held-out rows and of its other rows, at one pass for all.

    It also caches the sum of all the parts on `risk`.
    """
    row_count, width = risk.design.shape
    weights = risk.weights[:row_count]
    residuals = (risk.start_predictions + risk.offset - risk.y).reshape(-1, row_count)
    zero = _Moments(0, 0.0, np.zeros(risk.shape), np.zeros((width, width)))

    def compute_part(rows: Index) -> _Moments:
        if not len(rows):
            return zero
        design = risk.design.select_rows(rows)
        slopes = residuals[:, rows] * weights[rows]
        value = dot(slopes, residuals[:, rows]) / 2
        return _Moments(len(rows), value, design.adjoint(slopes), design.compute_gram(weights[rows]))

    is_never_held_out = np.all(masks, axis=0)
    row_sets = [np.flatnonzero(is_member) for is_member in (is_never_held_out, *np.logical_not(masks))]
    pieces = map_threads(compute_part, [piece for rows in row_sets for piece in np.array_split(rows, _JOBS_PER_FOLD)])
    common, *parts = [reduce(add, group) for group in batched(pieces, _JOBS_PER_FOLD, strict=True)]
    # Prefix and suffix sums avoid the cancellation of subtracting a part from the total.
    *prefixes, total = accumulate(parts, initial=common)
    suffixes = list(accumulate(parts[:0:-1], initial=zero))[::-1]
    risk.set_cached(gram=total.gram, null_gradient=total.gradient)
    return parts, list(map(add, prefixes, suffixes, strict=True))
