"""An interior-point method in linear time, for trend filtering of any order."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Mask
from regdsl_solvers.duality.active_face import project_onto_active_face
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.linalg.curvature import Curvature
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.linalg.sparsity import compute_bandwidth, has_diagonal_gram
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.methods.interior_point.approximation import ApproximateInteriorPoint
from regdsl_solvers.methods.interior_point.banded_system import create_banded_system
from regdsl_solvers.methods.interior_point.cones import NonnegativeOrthant
from regdsl_solvers.methods.interior_point.predictor_corrector import TOLERANCE_FRACTION, PredictorCorrector
from regdsl_solvers.methods.interior_point.rotation_system import create_fold_system
from regdsl_solvers.objective.atoms import find_interval_supports
from regdsl_solvers.problem import Problem, Solution

_MAX_BANDWIDTH = 12
_MAX_DENSE_ROW_COUNT = 2000
_DESIGN_COPY_COUNT = 3
_BYTES_PER_BAND_ENTRY = 8.0
_BYTES_PER_UNKNOWN = 250.0
# The projection onto the active face multiplies the curvature of each active row by this.
_ACTIVE_CURVATURE_RATIO = 1e10
# The number of further steps that may follow a projection whose gap exceeds tol.
_MAX_EXTRA_STEPS = 12


class BandedInteriorPoint(Solver):
    """A primal-dual interior-point method whose Newton systems are banded, so that a step takes linear time.

    One more Newton system projects the result onto its active face. The method ignores warm starts.

    Preconditions: the design has few rows, or each row has at most one nonzero beside the intercept, as in denoising;
    the operators are banded; and each atom is quadratic, l1 or a bound on single outputs.

    Reference: Kim, Koh, Boyd and Gorinevsky (2009), ℓ₁ trend filtering.
    """

    name = "banded"
    one_output_at_a_time = True

    def __init__(self) -> None:
        self.approximation = ApproximateInteriorPoint(self, create_fold_system)

    def estimate(self, problem: Problem) -> Estimate | str:
        risk = problem.risk
        is_diagonal = has_diagonal_gram(risk.design, risk.intercept)
        dense_row_count = 0 if is_diagonal else max(design.shape[0] for design in risk.output_designs)
        if dense_row_count > min(_MAX_DENSE_ROW_COUNT, risk.shape[1]):
            return f"the design is not diagonal, and has more rows than columns or than {_MAX_DENSE_ROW_COUNT:,}"
        if problem.joins_outputs or risk.loss.couples_outputs or risk.loss.couples_rows:
            return "the outputs or the rows are coupled"
        operators = [pair.operator for pair in problem.pairs if not isinstance(pair.operator, Select)]
        if not operators or (risk.loss.smooth and all(pair.smooth for pair in problem.pairs)):
            return "the objective is smooth, or no term or requirement is on differences"
        if any(find_interval_supports(pair.atom, (1, pair.operator.shape[0])) is None for pair in problem.pairs):
            return "a term is not a sum over the entries of its image"
        if not all(operator.is_sparse for operator in operators):
            return "an operator is not sparse"
        bandwidth = max(compute_bandwidth(sp.csr_array(operator.matrix)) for operator in operators)
        if bandwidth > _MAX_BANDWIDTH:
            return f"an operator has the bandwidth {bandwidth:,}, and the limit is {_MAX_BANDWIDTH}"
        unknown_count = risk.shape[1] + sum(operator.shape[0] for operator in operators)
        band_width = 3 * (bandwidth // 2 + 1) * unknown_count / risk.shape[1] + _DESIGN_COPY_COUNT * dense_row_count
        return Estimate(bytes=unknown_count * (_BYTES_PER_UNKNOWN + _BYTES_PER_BAND_ENTRY * band_width))

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        iterate = PredictorCorrector(problem, create_banded_system)
        iterate.run(TOLERANCE_FRACTION * tol)
        best = None
        best_gap = np.inf
        for _ in range(_MAX_EXTRA_STEPS):
            if not iterate.can_step:
                break
            point = _step_and_project(iterate)
            solution = replace(iterate.get_solution(), coefficients=point)
            if (gap := certify(problem, solution).gap or 0.0) < best_gap:
                best = solution
                best_gap = gap
            if gap <= tol:
                break
        return best or iterate.get_solution()


def _find_active_rows(iterate: PredictorCorrector) -> dict[int, tuple[Mask, Array]]:
    """Take a step. Return, by block, the rows that approach a breakpoint, and the breakpoints.

    Along the central path, the curvature tends to infinity at a breakpoint, and to 0 elsewhere.
    """
    orthants = {block: cones for block, cones in iterate.cones.items() if isinstance(cones, NonnegativeOrthant)}
    old_curvatures = {block: cones.linearize().diagonal for block, cones in orthants.items()}
    iterate.take_step()
    return {
        block: (cones.linearize().diagonal > old_curvatures[block], cones.offsets) for block, cones in orthants.items()
    }


def _project_by_newton_step(iterate: PredictorCorrector, active_rows: dict[int, tuple[Mask, Array]]) -> Array:
    """Return the projection of the point onto the face of `active_rows`, in the Hessian's norm."""
    curvatures = iterate.compute_curvatures()
    mismatches: list[Array | float] = [0.0] * len(curvatures)
    for block, (is_active, offsets) in active_rows.items():
        curvatures[block] = Curvature(np.where(is_active, _ACTIVE_CURVATURE_RATIO, 1.0) * curvatures[block].diagonal)
        mismatches[block] = is_active * (iterate.images[block] - offsets)
    iterate.system.factorize(curvatures)
    return iterate.point + iterate.system.solve(np.zeros(iterate.point.shape), mismatches)[0]


def _step_and_project(iterate: PredictorCorrector) -> Array:
    """Take a step, and return a point near the new iterate with exact zeros, ties and bounds."""
    active_rows = _find_active_rows(iterate)
    point = _project_by_newton_step(iterate, active_rows)
    targets = {pair: pair.atom.prox(pair.operator.apply(point), 0.0) for pair in iterate.problem.pairs}
    for block, pair in enumerate(iterate.owners, 1):
        if block in active_rows:
            targets[pair] = np.where(*active_rows[block], targets[pair])
    return project_onto_active_face(iterate.problem, point, list(targets.values()))
