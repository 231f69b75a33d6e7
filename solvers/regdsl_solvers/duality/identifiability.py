"""Directions that neither the penalties nor the data determine, such as the constant under `diff` on centered rows.

A fit along such a direction follows rounding errors in the data, with huge coefficients.
"""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from regdsl_solvers.common.arrays import Array, draw_signs
from regdsl_solvers.duality.free_subspace import FreeSubspace, get_covered_rows
from regdsl_solvers.linalg.operators import Invertible, Matrix, Select, SpectralScaling
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem

# A standard deviation below this fraction of the columns' scale is rounding. It covers data saved with four decimals.
_ROUNDING_SCALE = 5e-5
_NULL_SPACE_TOLERANCE = 1e-9
_EXACT_TOLERANCE = 1e-14
# Rounding makes the entries of a constant direction equal, so that projecting it out keeps fused coefficients equal.
_DIRECTION_DECIMALS = 13
# A larger null space is not examined: its basis would have more than this many entries.
_MAX_BASIS_ENTRIES = 4_000_000
_PROBE_COUNT = 16


def find_unidentified_directions(problem: Problem, compute_moments: Callable[[Array], Array]) -> Array:
    """Return orthonormal rows that span the unidentified directions.

    These lie in the null space of every pair, involve penalized columns only, and leave the predictions unchanged up to
    rounding, or only shift them if there is an intercept. `compute_moments` is as `compute_prediction_moments`.
    """
    null_space = _find_penalized_null_space(problem)
    if not len(null_space):
        return null_space
    column_norms = problem.risk.column_norms
    directions = np.linalg.qr((null_space * column_norms).T)[0].T / column_norms
    moments = compute_moments(directions)
    if not (total_weight := moments[-1, -1]):
        return directions[:0]
    means = moments[-1, :-1] / total_weight if problem.risk.intercept is not None else np.zeros(len(directions))
    variances, axes = np.linalg.eigh(moments[:-1, :-1] / total_weight - np.outer(means, means))
    unidentified = np.linalg.qr(directions.T @ axes[:, variances <= _ROUNDING_SCALE**2])[0].T
    return np.asarray(unidentified.round(_DIRECTION_DECIMALS))


def compute_prediction_moments(risk: Risk, directions: Array) -> Array:
    """Return the weighted Gram matrix of the predictions along the rows `directions` and a last column of ones."""
    row_weights = risk.weights.reshape(-1, risk.design.shape[0]).sum(axis=0)
    predictions = np.vstack([risk.design.apply(directions), np.ones(len(row_weights))])
    return np.asarray(predictions * row_weights @ predictions.T)


def find_intercept_shifts(risk: Risk, directions: Array) -> Array | None:
    """Return what each direction adds to every prediction, or None unless that is constant to the last digits.

    This is the case for indicators beside an intercept. Such directions need no change to the design, which stays
    sparse: moving along them is offset by the intercept alone.
    """
    predictions = risk.design.apply(directions)
    is_constant = np.ptp(predictions, axis=1) <= _EXACT_TOLERANCE * np.abs(predictions).max(axis=1)
    return predictions[:, 0] if risk.design.is_sparse and risk.intercept is not None and is_constant.all() else None


def project_design(problem: Problem, directions: Array) -> Problem:
    """Return a problem whose objective at z is that of `problem` at z without its part along `directions`.

    The directions join the design's null space. One more quadratic pair makes the minimizer unique, and is 0 there.
    Unlike an equality constraint, it leaves every specialized solver applicable.
    """
    risk = problem.risk
    # One pivot coordinate per direction suffices, unless a term couples the outputs.
    pivots = np.sort(scipy.linalg.qr(directions, mode="r", pivoting=True)[1][: len(directions)])
    joins_outputs = any(atom.joins_outputs for atom in problem.atoms)
    regularizer = Pair(
        Quadratic(risk.curvature_scale[pivots]),
        Matrix(directions) if joins_outputs else Select(pivots, problem.shape[1]),
    )
    design = risk.design.compose(SpectralScaling(directions, np.zeros(len(directions))))
    return Problem(risk.with_design(design, risk.intercept), (*problem.pairs, regularizer))


def _find_penalized_null_space(problem: Problem) -> Array:
    """Return a basis, in rows, of the directions over penalized columns in the null space of every pair."""
    width = problem.shape[1]
    empty = np.zeros((0, width))
    if all(isinstance(pair.operator, Select | Invertible) or pair.atom.is_constraint for pair in problem.pairs):
        return empty
    subspace = FreeSubspace.from_problem(problem)
    if subspace.is_intercept_only or len(subspace.free_indices) * width > _MAX_BASIS_ENTRIES:
        return empty
    is_penalized = np.zeros(width, dtype=bool)
    for pair in problem.pairs:
        if not pair.atom.is_constraint:
            probe = np.random.default_rng(0).standard_normal((1, pair.operator.shape[0])) * get_covered_rows(pair)
            is_penalized |= pair.operator.adjoint(probe)[0] != 0
    basis = scipy.linalg.orth(subspace.lift.get_dense_columns(np.arange(len(subspace.free_indices)))).T
    constraints = [basis[:, ~is_penalized]]
    for pair in problem.pairs:
        row_norms = np.sqrt(np.mean(pair.operator.apply(draw_signs(_PROBE_COUNT, width)) ** 2, axis=0))
        active = get_covered_rows(pair) & (row_norms > 0)
        constraints.append(pair.operator.apply(basis)[:, active] / row_norms[active])
    _, singular_values, right_vectors = np.linalg.svd(np.linalg.qr(np.hstack(constraints).T, mode="r"))
    rank = np.count_nonzero(singular_values > _NULL_SPACE_TOLERANCE)
    return np.asarray(right_vectors[rank:] @ basis * is_penalized)
