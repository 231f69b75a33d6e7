"""The primal-dual method as a solver: which problems it accepts, and when it stops."""

from dataclasses import replace

import numpy as np

from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.linalg.operators import Edges
from regdsl_solvers.linalg.sparsity import has_diagonal_gram
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.methods.primal_dual.graph import find_group_weights
from regdsl_solvers.methods.primal_dual.state import Phase, PrimalDualState, is_entrywise
from regdsl_solvers.problem import Pair, Problem, Solution

_MAX_ROWS = 1000
# The design is copied as a dense array, whose products may cost this many times as much.
_MAX_DENSE_COST_RATIO = 20
_BYTES_PER_ENTRY = 300.0
_BYTES_PER_DESIGN_ENTRY = 16.0
# A fold stops once the squared residual over the objective is below this multiple of tol.
_APPROXIMATION_RATIO = 0.5
# Below this multiple the point should be within tol, and the duals are favored until they certify it.
_CERTIFICATE_RATIO = 4e-4
# If an epoch leaves more than this fraction of the gap, the point is at fault, and its residual must fall further.
_MAX_GAP_FRACTION = 0.7
_RESIDUAL_REDUCTION = 4.0


class PrimalDual(Solver):
    """The primal-dual hybrid gradient method with reflected Halpern steps and restarts, on a working set of columns.

    An iteration costs one sweep over the edges and two float32 passes over the working set, and factorizes no matrix
    over the columns. Each restart recomputes the gradient in float64, and with it the loss's quadratic model.

    Preconditions: the loss is smooth and a sum over cells, the design is diagonal or has few rows, and each pair is
    entrywise on the coefficients or a sum of norms of differences.

    References: Chambolle and Pock (2011), A first-order primal-dual algorithm for convex problems; Lu and Yang (2024),
    Restarted Halpern PDHG for linear programming.
    """

    name = "primal_dual"
    one_output_at_a_time = True

    def __init__(self) -> None:
        self.approximation = _ApproximatePrimalDual()

    def estimate(self, problem: Problem) -> Estimate | str:
        risk = problem.risk
        if not risk.loss.smooth or risk.loss.couples_rows or problem.joins_outputs:
            return "the objective is not a smooth loss of single predictions plus a penalty on each output"
        edge_pairs = [pair for pair in problem.pairs if not is_entrywise(pair)]
        if not edge_pairs or not all(map(_is_norm_of_differences, edge_pairs)):
            return "the terms are not norms of differences between pairs of coefficients"
        row_count = 0 if has_diagonal_gram(risk.design, None) else risk.design.shape[0]
        if row_count > _MAX_ROWS or row_count * risk.shape[1] > _MAX_DENSE_COST_RATIO * risk.design.product_cost:
            return f"the design is neither diagonal, nor dense with at most {_MAX_ROWS:,} rows"
        entry_count = risk.shape[1] + sum(pair.operator.shape[0] for pair in edge_pairs)
        return Estimate(bytes=_BYTES_PER_ENTRY * entry_count + _BYTES_PER_DESIGN_ENTRY * row_count * risk.shape[1])

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        state = PrimalDualState(problem, start, Phase.PRIMAL)
        threshold = _CERTIFICATE_RATIO * tol
        last_gap = np.inf
        for residual in state.iterate(0.0):
            if residual > threshold and state.phase is Phase.PRIMAL:
                continue
            solution = state.get_exact_solution()
            if (gap := certify(problem, solution).gap or 0.0) <= tol:
                return state.record(solution)
            if state.phase is Phase.PRIMAL:
                threshold = residual / _RESIDUAL_REDUCTION
                state.phase = Phase.DUAL
            elif gap >= _MAX_GAP_FRACTION * last_gap:
                state.phase = Phase.PRIMAL
            last_gap = gap
        return state.record(state.get_exact_solution())


class _ApproximatePrimalDual(PrimalDual):
    """Stops on the residual of the iteration, with no certificate."""

    def __init__(self) -> None:
        self.approximation = None

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        state = PrimalDualState(problem, start, Phase.ROUGH)
        threshold = _APPROXIMATION_RATIO * tol
        has_converged = any(residual <= threshold for residual in state.iterate(threshold))
        solution = state.get_solution()
        return state.record(replace(solution, residual=tol, value=state.value) if has_converged else solution)


def _is_norm_of_differences(pair: Pair) -> bool:
    operator = pair.operator
    if find_group_weights(pair) is None or not operator.is_sparse or operator.entry_count > 2 * operator.shape[0]:
        return False
    return len(Edges.from_matrix(operator.matrix).rows) == operator.shape[0]
