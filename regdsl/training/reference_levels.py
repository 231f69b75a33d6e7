"""Chooses among equivalent solutions: by a variable's reference level, and by centering over a softmax's classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from regdsl.data.variables import LEVEL_KINDS
from regdsl.training.compiler import CompiledSpec
from regdsl_solvers.common.arrays import Array, Index, Mask, Sparse, iter_chunks
from regdsl_solvers.duality.free_subspace import get_covered_rows
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.objective.losses import Loss
from regdsl_solvers.problem import Pair, Problem

# Relative tolerances for features that sum to 1, and for a shift that an operator maps to 0.
_SUM_TOLERANCE = 1e-11
_NULL_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class ReferenceLevels:
    """The variables whose features sum to 1 in every row, and whose common shift no pair penalizes or constrains."""

    # The most frequent level of each.
    indices: Index
    # One row for each: a direction that changes no prediction, and is 1 at that level.
    shifts: Sparse
    # Which of them have penalized coefficients.
    is_penalized: Mask

    @classmethod
    def find(cls, compiled: CompiledSpec, pairs: Sequence[Pair]) -> ReferenceLevels | None:
        width = compiled.variable_count
        is_covered = np.zeros(width, dtype=bool)
        for pair in pairs:
            if isinstance(pair.operator, Select):
                is_covered[pair.operator.indices[get_covered_rows(pair)]] = True
        if is_covered[: compiled.feature_count].all() or not compiled.absorbs_constants:
            return None
        data = compiled.context.data
        # The B-splines sum to 1 like indicators do.
        candidates = [each.value_indices for each in data.compound_variables if each.kind in (*LEVEL_KINDS, "spline")]
        if not (candidates := [each for each in candidates if len(each) > 1 and not is_covered[each].any()]):
            return None
        means = data.row_weights @ data.X / data.row_weights.sum()
        if not (candidates := [each for each in candidates if abs(means[each].sum() - 1) < _SUM_TOLERANCE]):
            return None
        indices = np.array([features[means[features].argmax()] for features in candidates])
        shifts = sp.lil_array((len(candidates), width))
        for row, (features, index) in enumerate(zip(candidates, indices, strict=True)):
            shifts[row, features] = compiled.scale[features] / compiled.scale[index]
            if compiled.risk.intercept is not None:
                shifts[row, compiled.risk.intercept] = (compiled.center[features].sum() - 1) / compiled.scale[index]
        is_free, is_penalized = _test_shifts(shifts.tocsr(), pairs)
        rows = np.flatnonzero(is_free)
        return cls(indices[rows], shifts.tocsr()[rows], is_penalized[rows]) if len(rows) else None

    def create_anchor(self, compiled: CompiledSpec) -> Pair | None:
        """Return a pair that makes the penalized coefficients unique. It is 0 at the optimum."""
        if not len(indices := self.indices[self.is_penalized]):
            return None
        return Pair(Quadratic(compiled.risk.curvature_scale[indices]), Select(indices, compiled.variable_count))

    def apply(self, coefficients: Array) -> Array:
        """Return coefficients with the same objective, in which each reference level is 0."""
        return np.asarray(coefficients - coefficients[:, self.indices] @ self.shifts)


def _test_shifts(shifts: Sparse, pairs: Sequence[Pair]) -> tuple[Mask, Mask]:
    """Return which shifts all `pairs` ignore, and which have coefficients that one of them reads."""
    is_free = np.ones(shifts.shape[0], dtype=bool)
    is_penalized = np.zeros(shifts.shape[0], dtype=bool)
    factors = np.random.default_rng(0).uniform(1, 2, shifts.shape[1])
    for pair in pairs:
        for chunk in iter_chunks(shifts.shape[0], max(pair.operator.shape)):
            directions = shifts[chunk].toarray()
            shifted, perturbed = (
                np.abs(pair.operator.apply(rows) * get_covered_rows(pair)).max(axis=1)
                for rows in (directions, directions * factors)
            )
            is_free[chunk] &= shifted <= _NULL_TOLERANCE * perturbed
            is_penalized[chunk] |= (perturbed > 0) & (not pair.atom.is_constraint)
    return is_free, is_penalized


def find_unpenalized_columns(problem: Problem) -> Mask:
    rng = np.random.default_rng(0)
    is_free = np.ones(problem.shape[1], dtype=bool)
    for pair in problem.pairs:
        probe = rng.uniform(1, 2, (1, pair.operator.shape[0])) * get_covered_rows(pair)
        is_free &= pair.operator.adjoint(probe)[0] == 0
    return is_free


def center_over_classes(loss: Loss, coefficients: Array, column_mask: Mask) -> Array:
    """Return coefficients with the same softmax, in which those of `column_mask` sum to 0 over the classes."""
    by_class = coefficients.reshape(loss.class_count, -1, len(column_mask))
    return np.asarray(by_class - column_mask * by_class.mean(axis=0)).reshape(coefficients.shape)
