"""Merges the atoms that act directly on coordinates into one penalty that separates over columns or groups."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask, divide_safely, dot
from regdsl_solvers.linalg.operators import Select, is_coordinate_selection
from regdsl_solvers.objective.atoms import L1, Atom, Box, Groups, Quadratic
from regdsl_solvers.problem import Pair, Problem

# Stands for a threshold of 0 in a quotient.
_MIN_THRESHOLD = 1e-150
# The fraction of its typical curvature that an unpenalized column is assumed to have along any direction.
_MIN_CURVATURE_FRACTION = 1e-4


def is_separable(pair: Pair) -> bool:
    return pair.atom.is_separable and is_coordinate_selection(pair.operator)


class _Subgradients(NamedTuple):
    """A subgradient of each nonsmooth part of the penalty, and what they leave of the negative gradient."""

    l1: Array
    box: Array
    groups: Array
    residual: Array


@dataclass(frozen=True, eq=False)
class SeparablePenalty:
    """Σ l1·|z| + ½·Σ ridge·z² + groups(z), within `box`. A column in no group has its own group of weight 0."""

    l1: Array
    ridge: Array
    box: Box | None
    groups: Groups | None
    # False only if `ridge` is 0.
    has_ridge: bool = True

    @classmethod
    def from_problem(cls, problem: Problem) -> SeparablePenalty:
        width = problem.shape[1]
        l1 = np.zeros(width)
        ridge = np.zeros(width)
        box = groups = None
        has_ridge = False
        for pair in filter(is_separable, problem.pairs):
            assert isinstance(pair.operator, Select)
            columns = pair.operator.indexer
            match pair.atom:
                case L1(weights):
                    l1[columns] += weights
                case Quadratic(weights):
                    ridge[columns] += weights
                    has_ridge = True
                case Box(low, high):
                    box = Box(np.full(width, -np.inf), np.full(width, np.inf))
                    box.low[columns] = low
                    box.high[columns] = high
                case Groups() as atom:
                    ids = np.full(width, -1)
                    ids[columns] = np.where(atom.get_penalized_mask(len(atom.ids)), atom.ids, -1)
                    ungrouped = np.flatnonzero(ids < 0)
                    ids[ungrouped] = len(atom.weights) + np.arange(len(ungrouped))
                    groups = Groups(ids, np.concatenate([atom.weights, np.zeros(len(ungrouped))]), atom.spans_outputs)
                case atom:
                    raise NotImplementedError(f"SeparablePenalty cannot represent {type(atom).__name__}")
        return cls(l1, ridge, box, groups, has_ridge)

    def select_columns(self, indices: Index) -> SeparablePenalty:
        box = self.box and self.box.select_columns(indices)
        groups = self.groups and self.groups.select_columns(indices)
        return SeparablePenalty(self.l1[indices], self.ridge[indices], box, groups, self.has_ridge)

    def scale_thresholds(self, factor: float) -> SeparablePenalty:
        return replace(self, l1=factor * self.l1, groups=self.groups and self.groups.with_strength(factor))

    @property
    def atoms(self) -> list[Atom]:
        weighted = [atom for atom in (L1(self.l1), Quadratic(self.ridge)) if np.any(atom.weights)]
        return [*weighted, *filter(None, (self.box, self.groups))]

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        if self.box is None:
            return np.full(len(self.l1), -np.inf), np.full(len(self.l1), np.inf)
        return self.box.low, self.box.high

    def clip(self, point: Array) -> Array:
        return point if self.box is None else self.box.prox(point, 1.0)

    @cached_property
    def grouped_mask(self) -> Mask:
        return np.zeros(len(self.l1), bool) if self.groups is None else self.groups.get_penalized_mask(len(self.l1))

    @cached_property
    def thresholds(self) -> Array:
        """The size of gradient at which each column, or its group, leaves 0."""
        if self.groups is None:
            return self.l1
        return np.where(self.grouped_mask, self.groups.weights[self.groups.ids], self.l1)

    @cached_property
    def strength(self) -> float:
        """The sum of the thresholds, which orders the penalties of a path."""
        return float(self.thresholds.sum())

    @cached_property
    def unpenalized_mask(self) -> Mask:
        """The columns that nothing holds at 0."""
        if self.box is None:
            return np.asarray(self.thresholds == 0)
        low, high = self.bounds
        return np.asarray((low > 0) | (high < 0) | ((self.thresholds == 0) & (low != 0) & (high != 0)))

    def is_free(self, column: int) -> bool:
        is_unbounded = self.box is None or -self.box.low[column] == self.box.high[column] == np.inf
        return bool(is_unbounded and self.thresholds[column] == self.ridge[column] == 0)

    def value(self, point: Array) -> float:
        total = dot(point, np.copysign(self.l1, point))
        if self.has_ridge:
            total += dot(point, self.ridge * point) / 2
        return total + (self.groups.value(point) if self.groups else 0.0)

    def compute_kkt_scores(self, gradient: Array) -> Array:
        """Return each column's gradient over its threshold. A column at 0 is optimal if its score is at most 1."""
        if self.box is not None:
            gradient = np.where(np.where(gradient < 0, self.box.high, self.box.low) == 0, 0.0, gradient)
        sizes = np.abs(gradient)
        if self.groups is not None:
            group_sizes = self.groups.compute_norms(np.maximum(sizes - self.l1, 0)).take(self.groups.ids, axis=1)
            sizes = np.where(self.grouped_mask, group_sizes, sizes)
        return np.asarray((sizes[0] if len(sizes) == 1 else sizes.max(axis=0)) / (self.thresholds + _MIN_THRESHOLD))

    def find_threshold_factor(self, point: Array, gradient: Array) -> float:
        """Return about the multiple of the thresholds at which `point`, which has this `gradient`, is optimal.

        A solution on other rows has a few large violations, so the median over the support counts if there is one.
        """
        scores = self.compute_kkt_scores(gradient + self.ridge * point if self.has_ridge else gradient)
        is_candidate = (self.thresholds > 0) & ~self.unpenalized_mask
        if len(support_scores := scores[is_candidate & point.any(axis=0)]):
            return float(np.median(support_scores))
        return float(scores[is_candidate].max(initial=0))

    def _find_subgradients(self, point: Array, gradient: Array) -> _Subgradients:
        """Return the subgradients at `point` that come closest to cancelling `gradient`."""
        residual = -gradient - self.ridge * point
        of_box = of_groups = np.zeros(point.shape)
        if self.groups is not None:
            norms = self.groups.compute_norms(point)
            of_groups = point * divide_safely(self.groups.weights, norms).take(self.groups.ids, axis=1)
            residual -= of_groups
        of_l1 = np.where(point == 0, np.minimum(np.maximum(residual, -self.l1), self.l1), np.copysign(self.l1, point))
        residual -= of_l1
        if self.box is not None:
            of_box = np.where(point == np.where(residual > 0, self.box.high, self.box.low), residual, 0.0)
            residual -= of_box
        if self.groups is not None:
            at_zero = self.groups.compute_envelope_gradient(residual * (norms == 0).take(self.groups.ids, axis=1), 1.0)
            of_groups = of_groups + at_zero
            residual -= at_zero
        return _Subgradients(of_l1, of_box, of_groups, residual)

    def estimate_gap(self, point: Array, gradient: Array, curvature_scale: Array, error_scale: float) -> float:
        """Return roughly the relative gap that the certificate would find."""
        residual = np.abs(self._find_subgradients(point, gradient).residual)
        # Under a norm alone the dual must shrink into its ball. A ridge or the loss's curvature absorbs a residual.
        is_norm = (self.thresholds > 0) & (self.ridge == 0)
        shrinkage = float((residual.max(axis=0)[is_norm] / self.thresholds[is_norm]).max(initial=0))
        curvature = np.where(self.ridge > 0, self.ridge, _MIN_CURVATURE_FRACTION * curvature_scale)
        absorbed = float(np.sum(residual[:, ~is_norm] ** 2 / curvature[~is_norm]))
        linear = dot(residual * is_norm, np.abs(point)) + shrinkage * self.value(point)
        return (linear + absorbed) / error_scale + shrinkage**2

    def compute_duals(self, problem: Problem, point: Array, gradient: Array) -> tuple[Array, ...]:
        """Return a dual for each pair of `problem`, given the gradient of everything that is not merged here."""
        if len(problem.pairs) == 1 and self.box is None:
            return (problem.pairs[0].operator.apply(np.where(self.unpenalized_mask, 0, -gradient)),)
        subgradients = self._find_subgradients(point, gradient)
        duals = []
        for pair in problem.pairs:
            match pair.atom:
                case L1(weights):
                    duals.append(pair.operator.apply(divide_safely(subgradients.l1, self.l1)) * weights)
                case Box():
                    duals.append(pair.operator.apply(subgradients.box))
                case Groups():
                    duals.append(pair.operator.apply(subgradients.groups))
                case _:
                    duals.append(pair.compute_dual(point))
        return tuple(duals)
