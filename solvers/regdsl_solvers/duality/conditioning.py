"""Finds nearly collinear free directions, and bounds the error that a dual residual can hide along them.

A residual r on the free coordinates changes the lower bound by r·(z* − z). Along a direction of singular value σ the
optimum z* may lie 1/σ away from z, so a residual at rounding level can hide an arbitrarily large error.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely, dot, to_dense
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.common.errors import describe_memory_shortfall
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.linalg.design import Design
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem

_EPSILON = float(np.finfo(float).eps)
# If the Gram matrix of unit columns has no smaller eigenvalue, a residual at rounding level is harmless.
_MIN_EIGENVALUE = 1e-10
# Eigenvectors below this eigenvalue are analyzed again without squaring the matrix.
_REFINED_EIGENVALUE = 1e-8
# Singular values at rounding level count as zero only if all the others are above this.
_MIN_RANK_GAP = 1e-11
# A dual correction above this fraction of the dual's norm is too large for a local bound.
_MAX_RELATIVE_CORRECTION = 0.01
_REFINEMENT_STEPS = 2
# Columns that were computed through an operator's inverse carry this much more rounding error than the data's.
_DERIVED_ROUNDING_FACTOR = 8
MAX_ANALYZED_COLUMNS = 2000


@dataclass(frozen=True, eq=False)
class WeakDirections:
    """The right singular vectors of a matrix of unit columns whose singular values are small but not zero."""

    vectors: Array
    singular_values: Array
    # Whether rounding error cannot be told from the smallest singular values.
    is_rank_ambiguous: bool = False

    @classmethod
    def create_empty(cls, width: int) -> WeakDirections:
        return cls(np.zeros((0, width)), np.zeros(0))


def compute_null_threshold(column_count: int) -> float:
    """Return the singular value that rounding alone leaves in a singular matrix of unit columns."""
    return float(_EPSILON * (4 + np.sqrt(column_count)))


class FreeColumns:
    """One output's free columns, with rows weighted and columns scaled to unit norm."""

    def __init__(self, design: Design, weights: Array, norms: Array, *, is_derived: bool) -> None:
        self._design = design
        self._null_threshold = compute_null_threshold(design.shape[1]) * (_DERIVED_ROUNDING_FACTOR if is_derived else 1)
        self._root_weights = np.sqrt(weights)
        self.scales = 1 / (norms * np.sqrt(weights.sum() or 1.0))
        self._gram = design.compute_gram(weights) * np.outer(self.scales, self.scales)
        self._last_analysis: tuple[bytes, WeakDirections] | None = None

    @cached_property
    def _is_well_conditioned(self) -> bool:
        return len(self._gram) <= len(self._root_weights) and _has_no_small_eigenvalue(self._gram)

    @cached_property
    def weak_directions(self) -> WeakDirections:
        """The weak directions of the design, ignoring the operators."""
        width = len(self._gram)
        return WeakDirections.create_empty(width) if self._is_well_conditioned else self._analyze(np.zeros((0, width)))

    def find_weak_directions(self, subspace: FreeSubspace, movable: dict[int, Array]) -> WeakDirections:
        """Return the directions that are weak even with the operator rows whose duals are `movable`, by pair."""
        if self._is_well_conditioned or not any(mask.any() for mask in movable.values()):
            return self.weak_directions
        key = b"".join(mask.tobytes() for mask in movable.values())
        if self._last_analysis is None or key != self._last_analysis[0]:
            blocks = [to_dense(subspace.free_operators[k].matrix[np.flatnonzero(mask)]) for k, mask in movable.items()]
            rows = np.vstack(blocks) * self.scales
            self._last_analysis = key, self._analyze(divide_safely(rows, np.linalg.norm(rows, axis=1, keepdims=True)))
        return self._last_analysis[1]

    def _analyze(self, extra_rows: Array) -> WeakDirections:
        gram = self._gram + extra_rows.T @ extra_rows
        width = len(gram)
        if len(extra_rows) and _has_no_small_eigenvalue(gram):
            return WeakDirections.create_empty(width)
        record_operation("factorizations")
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        is_small = eigenvalues < _REFINED_EIGENVALUE
        small = eigenvectors[:, is_small].T
        large = eigenvectors[:, ~is_small]
        row_count = len(self._root_weights)
        if describe_memory_shortfall(32.0 * len(small) * row_count):
            return replace(WeakDirections.create_empty(width), is_rank_ambiguous=True)

        def apply_matrix(vectors: Array) -> Array:
            return np.hstack([self._design.apply(vectors * self.scales) * self._root_weights, vectors @ extra_rows.T])

        # The eigenvectors of a Gram matrix have half the digits, and iterative refinement restores the rest.
        for _ in range(_REFINEMENT_STEPS):
            images, extra_images = np.hsplit(apply_matrix(small), [row_count])
            products = self._design.adjoint(images * self._root_weights) * self.scales + extra_images @ extra_rows
            small = small - (products @ large / eigenvalues[~is_small]) @ large.T
        rotation, singular_values, _ = np.linalg.svd(apply_matrix(small), full_matrices=False)
        is_weak = singular_values > self._null_threshold
        is_full_rank = np.count_nonzero(is_weak) == len(small)
        is_rank_ambiguous = not is_full_rank and bool((singular_values[is_weak] < _MIN_RANK_GAP).any())
        return WeakDirections(rotation.T[is_weak] @ small, singular_values[is_weak], is_rank_ambiguous)


def _has_no_small_eigenvalue(gram: Array) -> bool:
    record_operation("factorizations")
    try:
        np.linalg.cholesky(gram - _MIN_EIGENVALUE * np.eye(len(gram)))
    except np.linalg.LinAlgError:
        return False
    return True


def get_free_columns(risk: Risk, subspace: FreeSubspace) -> list[FreeColumns]:
    """Return each output's free columns, or none if they are too few to be collinear or too many to analyze."""
    if not 1 < len(subspace.free_indices) <= MAX_ANALYZED_COLUMNS:
        return []
    if (key := (FreeColumns, subspace)) not in risk.cache:
        free = subspace.free_risk
        outputs: list[FreeColumns] = []
        for design, cells in zip(free.output_designs, free.output_slices, strict=True):
            reuses_first = (
                outputs
                and free.row_spans is None
                and np.array_equal(free.weights[cells], free.weights[free.output_slices[0]])
            )
            if reuses_first:
                outputs.append(outputs[0])
            else:
                outputs.append(FreeColumns(design, free.weights[cells], free.column_norms, is_derived=free.is_derived))
        risk.cache[key] = outputs
    return list(risk.cache[key])


def bound_dual_correction(
    problem: Problem, subspace: FreeSubspace, slopes: Array, duals: Sequence[Array], residual: Array
) -> float:
    """Return a bound on the norm of the change in `slopes` that would cancel `residual` along the weak directions.

    The norm is √(Σ θ²/weight). The bound is 0 if there are no weak directions, and infinite if it is unknown.
    """
    if subspace.has_underflow:
        return np.inf
    risk = problem.risk
    if not (outputs := get_free_columns(risk, subspace)):
        return 0.0
    # Where every direction is free, the penalties are too weak to absorb rounding error, and only constraints count.
    absorbing = [k for k in subspace.free_operators if not subspace.all_free or problem.atoms[k].is_constraint]
    metrics = {k: problem.atoms[k].compute_dual_metric(duals[k]).diagonal for k in absorbing}
    squared_norm = 0.0
    for output, (columns, cells) in enumerate(zip(outputs, risk.output_slices, strict=True)):
        weak = columns.find_weak_directions(subspace, {k: metric[output] > 0 for k, metric in metrics.items()})
        if weak.is_rank_ambiguous:
            return np.inf
        if len(weak.vectors):
            rounding = 2 * _EPSILON * _compute_dual_norm(slopes[cells], risk.weights[cells])
            corrections = (np.abs(weak.vectors @ (residual[output] * columns.scales)) + rounding) / weak.singular_values
            squared_norm += dot(corrections, corrections)
    if squared_norm and np.sqrt(squared_norm) > _MAX_RELATIVE_CORRECTION * _compute_dual_norm(slopes, risk.weights):
        return np.inf
    return float(np.sqrt(squared_norm))


def _compute_dual_norm(slopes: Array, weights: Array) -> float:
    return float(np.sqrt(dot(slopes, divide_safely(slopes, weights))))


def bound_error(risk: Risk, predictions: Array, excess: float, correction: float) -> float:
    """Return a bound on the objective's error, given the `excess` over a dual value that lacks a `correction`.

    The error is at most excess + correction·d, for the weighted distance d between the predictions and the optimum's.
    """
    if risk.loss.is_quadratic:  # strong convexity gives d² ≤ 2·error
        return float((correction + np.sqrt(correction**2 + 2 * excess)) ** 2 / 2)
    deviations = np.abs(predictions - risk.null_predictions) + risk.target_scale
    return excess + 2 * correction * float(np.sqrt(dot(risk.weights, deviations**2)))
