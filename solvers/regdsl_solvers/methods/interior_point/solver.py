"""A primal-dual interior-point method for piecewise linear losses."""

from dataclasses import replace

from regdsl_solvers.methods.augmented_lagrangian import create_initial_hessian, run_augmented_lagrangian
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.methods.interior_point.approximation import ApproximateInteriorPoint
from regdsl_solvers.methods.interior_point.newton_system import NormalEquations
from regdsl_solvers.methods.interior_point.predictor_corrector import TOLERANCE_FRACTION, PredictorCorrector
from regdsl_solvers.problem import Problem, Solution

_POLISH_PENALTY = 1e4


class InteriorPoint(Solver):
    """Mehrotra's predictor-corrector method. Augmented Lagrangian iterations then make zeros and bounds exact.

    With a nonsmooth loss and nonsmooth terms, a problem is nearly a linear program. Active-set methods take hundreds of
    iterations on it, and this method about twenty. It ignores warm starts.

    Preconditions: the loss is piecewise linear, every atom describes its cones, and the Hessian can be factorized.

    Reference: Mehrotra (1992), On the implementation of a primal-dual interior point method.
    """

    name = "interior_point"
    one_output_at_a_time = True

    def __init__(self) -> None:
        self.approximation = ApproximateInteriorPoint(self, NormalEquations)

    def estimate(self, problem: Problem) -> Estimate | str:
        if problem.risk.loss.smooth:
            return "the loss is smooth"
        risk = problem.risk
        outputs = risk.output_count
        if any(pair.atom.describe_cones((outputs, pair.operator.shape[0])) is None for pair in problem.pairs):
            return "a term has no form in linear or second-order cones"
        plan = create_initial_hessian(problem).plan_factorization()
        if plan is None or (problem.joins_outputs and not plan.is_joint):
            return "its linear systems are too large to factor"
        return Estimate(bytes=32.0 * min(risk.design.shape) ** 2)

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        unpolished = PredictorCorrector(problem).run(TOLERANCE_FRACTION * tol)
        polished = run_augmented_lagrangian(problem, tol, unpolished, _POLISH_PENALTY)
        return replace(polished, iterations=unpolished.iterations + polished.iterations)
