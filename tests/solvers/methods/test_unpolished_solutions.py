"""The CVXPY route and the interior-point method before their final polish, which would hide their own errors."""

import numpy as np
import pytest

from oracle import LOSSES, REQUIREMENTS, Case
from regdsl.training.binding import bind_data
from regdsl.training.trainer import Settings, Trainer
from regdsl_solvers.methods import Conic
from regdsl_solvers.methods.interior_point.predictor_corrector import PredictorCorrector

TERMS = ["l1(weights=c)", "l2", "group(overlap)", "l21", "pooled", "compress(diff, l1)", "project(R, l1, shrink=0.3)"]


def build_problem(case):
    trainer = Trainer(case.spec, bind_data(case.spec, case.X, case.y, **case.options), Settings("cvxpy"))
    return trainer.get_pipeline(trainer.compile({}), trainer.get_strengths({}))[1].problem


def assert_optimal(case, problem, solution):
    """Checks the objective against the oracle, and the KKT conditions with the duals as the solver returned them."""
    risk = problem.risk
    predictions = risk.predict(solution.coefficients)
    objective = risk.value(predictions) + risk.saturated_loss
    gradient = risk.correlate(risk.slopes(predictions) if solution.slopes is None else solution.slopes)
    for pair, dual in zip(problem.pairs, solution.duals, strict=True):
        image = pair.operator.apply(solution.coefficients)
        # This holds exactly when `dual` is a subgradient at `image`, so it implies feasibility too.
        np.testing.assert_allclose(pair.atom.prox(image + dual, 1.0), image, atol=1e-3)
        if pair.atom.is_constraint:
            np.testing.assert_allclose(pair.atom.prox(image, 1.0), image, atol=1e-7)
        else:
            objective += pair.atom.value(image)
        gradient = gradient + pair.operator.adjoint(dual)
    assert objective == pytest.approx(case.optimum(), rel=1e-6)
    np.testing.assert_allclose(gradient, 0, atol=1e-3 if solution.slopes is None else 1e-6)


@pytest.mark.parametrize(
    ("backend", "loss", "term", "requirements"),
    [
        *[("CLARABEL", loss, "l1", ()) for loss in LOSSES],
        *[("CLARABEL", "huber(0.7)", term, ()) for term in [*TERMS, "nuclear"]],
        *[("CLARABEL", "squared", "l2", (requirement,)) for requirement in REQUIREMENTS],
        ("SCS", "logistic", "group(3)", ("nonneg",)),
        ("OSQP", "squared", "l1", ("increasing",)),
    ],
    ids=str,
)
def test_unpolished_cvxpy_solution_is_optimal(backend, loss, term, requirements):
    case = Case(loss, {term: 0.05}, requirements, outputs=2, weighted=True, offset=True)
    problem = build_problem(case)
    assert_optimal(case, problem, Conic(backend).solve_unpolished(problem, 1e-8))


@pytest.mark.parametrize("loss", ["hinge", "quantile(0.3)"])
@pytest.mark.parametrize(
    ("term", "requirements"), [*[(term, ()) for term in TERMS], *[("l1", (name,)) for name in REQUIREMENTS]], ids=str
)
def test_unpolished_interior_point_solution_is_optimal(loss, term, requirements):
    case = Case(loss, {term: 0.05}, requirements, outputs=2, weighted=True, offset=True)
    problem = build_problem(case)
    solution = PredictorCorrector(problem).run(1e-7)
    assert_optimal(case, problem, solution)
    assert solution.iterations <= 40
