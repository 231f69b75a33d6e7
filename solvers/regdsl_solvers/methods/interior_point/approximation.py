"""The variant of an interior-point method for cross-validation folds."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from regdsl_solvers.linalg.operators import Operator
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.methods.interior_point.newton_system import NewtonSystem
from regdsl_solvers.methods.interior_point.predictor_corrector import PredictorCorrector
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem, Solution


class ApproximateInteriorPoint(Solver):
    """Stops on the complementarity gap, with no exact finish and no certificate."""

    one_output_at_a_time = True

    def __init__(self, exact: Solver, create_system: Callable[[Risk, Sequence[Operator]], NewtonSystem]) -> None:
        self.name = exact.name
        self._exact = exact
        self._create_system = create_system

    def estimate(self, problem: Problem) -> Estimate | str:
        return self._exact.estimate(problem)

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        iterate = PredictorCorrector(problem, self._create_system)
        solution = iterate.run(tol)
        return replace(solution, residual=iterate.estimate_error(), value=iterate.estimate_value())
