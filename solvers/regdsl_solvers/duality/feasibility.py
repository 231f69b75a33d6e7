"""Finds coefficients that meet a problem's requirements, or proves that none do."""

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Sparse, divide_safely
from regdsl_solvers.common.errors import Error
from regdsl_solvers.duality.active_face import project_onto_active_face
from regdsl_solvers.objective.atoms import Box
from regdsl_solvers.problem import Problem

_MAX_FACE_PROJECTIONS = 3
_MAX_REFINEMENTS = 8
# With more operator entries, a linear program is solved only if the null model is infeasible.
_MAX_OPTIONAL_PROGRAM_ENTRIES = 50_000
# The fraction of a row's rounding tolerance by which the linear program may violate its bounds.
_TOLERANCE_FRACTION = 0.01
# The least cost of moving a coefficient, relative to the greatest. HiGHS ignores costs below its tolerance.
_MIN_RELATIVE_COST = 1e-5
_INFEASIBLE_STATUS = 2


class InfeasibleError(Error):
    """No coefficients meet the requirements."""


def restore_feasibility(problem: Problem, point: Array) -> Array:
    """Return `point` if it meets the requirements, else a point that does, nearby unless the problem is large.

    Raises `InfeasibleError` if there is none. The deadline does not apply.
    """
    requirements = Problem(problem.risk, tuple(pair for pair in problem.pairs if pair.atom.is_constraint))
    if _is_feasible(requirements, point):
        return point
    if (projected := _project_violated_rows(requirements, point)) is not None:
        return projected
    null_point = problem.risk.start()
    entry_count = len(point) * sum(pair.operator.entry_count for pair in requirements.pairs)
    if entry_count > _MAX_OPTIONAL_PROGRAM_ENTRIES and _is_feasible(requirements, null_point):
        return null_point
    for origin in point, null_point:
        if (projected := _project_by_linear_program(requirements, origin)) is not None:
            return projected
    raise InfeasibleError("no coefficients were found that meet all the 'require' statements to working precision")


def _is_feasible(requirements: Problem, point: Array) -> bool:
    return requirements.penalty(point) == 0


def _project_violated_rows(requirements: Problem, point: Array) -> Array | None:
    """Move the violated rows exactly onto their bounds. Return None if other rows keep becoming violated."""
    for _ in range(_MAX_FACE_PROJECTIONS):
        targets = [pair.atom.prox(pair.operator.apply(point), 1.0) for pair in requirements.pairs]
        point = project_onto_active_face(requirements, point, targets)
        if _is_feasible(requirements, point):
            return point
    return None


def _project_by_linear_program(requirements: Problem, point: Array) -> Array | None:
    """Project in a weighted 1-norm, by linear programs with iterative refinement.

    Each program is in units of the largest remaining violation, so the magnitude of other bounds does not matter.
    """
    matrix = sp.vstack([sp.csr_array(pair.operator.matrix) for pair in requirements.pairs], format="csr")
    boxes = [atom for atom in requirements.atoms if isinstance(atom, Box)]
    low = np.concatenate([box.low for box in boxes])
    high = np.concatenate([box.high for box in boxes])
    for _ in range(_MAX_REFINEMENTS):
        images = point @ matrix.T
        tolerances = np.hstack([pair.compute_tolerance(point, requirements.risk) for pair in requirements.pairs])
        margins = _TOLERANCE_FRACTION * tolerances
        corrections = [
            _solve_correction(matrix, lower, upper, requirements.risk.column_norms)
            for lower, upper in zip(low - images - margins, high - images + margins, strict=True)
        ]
        point = np.asarray(point + np.array(corrections))
        if (projected := _project_violated_rows(requirements, point)) is not None:
            return projected
        if _is_feasible(requirements, point):
            return point
    return None


def _solve_correction(matrix: Sparse, low: Array, high: Array, costs: Array) -> Array:
    """Return the d of least Σ costs·|d| with low ≤ matrix·d ≤ high, or zero if HiGHS fails."""
    from scipy.optimize import LinearConstraint, milp

    row_scales = divide_safely(1.0, abs(matrix).max(axis=1).toarray().ravel(), 1.0)
    scaled = sp.diags_array(row_scales) @ matrix
    column_scales = divide_safely(1.0, abs(scaled).max(axis=0).toarray().ravel(), 1.0)
    scaled = scaled @ sp.diags_array(column_scales)
    violation = float((row_scales * np.maximum(low, -high)).max())
    if violation <= 0:
        return np.zeros(len(costs))
    costs = costs * column_scales
    costs = np.maximum(costs / costs.max(), _MIN_RELATIVE_COST)
    rows = LinearConstraint(sp.hstack([scaled, -scaled]), row_scales * low / violation, row_scales * high / violation)
    program = milp(np.tile(costs, 2), constraints=rows)
    if program.status == _INFEASIBLE_STATUS:
        raise InfeasibleError("no coefficients meet all the 'require' statements at once")
    if program.x is None:
        return np.zeros(len(costs))
    increase, decrease = np.split(program.x, 2)
    return np.asarray(violation * column_scales * (increase - decrease))
