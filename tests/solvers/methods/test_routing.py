"""The first route for each row of the rule table, and the position of users' solvers in it."""

import numpy as np
import pytest
import scipy.sparse as sp

import regdsl as rd
from regdsl_solvers.methods import SOLVERS, Conic
from regdsl_solvers.routing.rules import RULES


def explain_route(loss, penalty, shape=(400, 200)):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    y = np.arange(shape[0]) % (3 if loss == "multinomial" else 2)
    return rd.explain(rd.parse(f"loss {loss}\npenalty {penalty}"), X, y, solver="native")


def test_every_native_solver_has_a_rule():
    native = {name for name, solver in SOLVERS.items() if not isinstance(solver, Conic)}
    assert {rule.solver for rule in RULES} == native


@pytest.mark.parametrize(
    ("loss", "penalty", "shape", "solver", "reason"),
    [
        ("logistic", "0.1 * l2", (400, 200), "newton", "smooth"),
        ("hinge", "0.1 * l2", (400, 200), "multipliers", "quadratic"),
        ("hinge", "0.1 * l1", (100, 40), "interior_point", "small"),
        ("hinge", "0.1 * l1", (400, 200), "working_set", "separate"),
        ("logistic", "0.1 * compress(diff, l1)", (400, 200), "working_set", "separate"),
        ("multinomial", "0.1 * compress(diff, l1)", (400, 200), "cut_pursuit", "graph"),
        ("multinomial", "0.1 * nuclear", (400, 200), "fista", "prox"),
        ("hinge", "0.1 * l2\nrequire increasing", (100, 200), "banded", "nonsmooth"),
        ("hinge", "0.1 * l1 + 0.1 * compress(diff, l1)", (400, 200), "interior_point", "nonsmooth"),
        ("squared", "0.1 * compress(diff, l2)\nrequire nonneg", (50, 200), "banded", "no term makes zeros"),
        ("squared", "0.1 * compress(diff(order=2), l1) + 0.1 * l1", (50, 200), "banded", "rows are few"),
        ("logistic", "0.1 * group(4) + 0.1 * group(5)", (400, 200), "admm", "one factorization"),
        ("logistic", "0.1 * l1\nrequire sum_to(0)", (400, 200), "linear_constraints", "few linear constraints"),
    ],
)
def test_first_route_and_its_reason(loss, penalty, shape, solver, reason):
    explanation = explain_route(loss, penalty, shape)
    assert explanation.solver == solver
    assert reason in explanation.partition("because")[2].splitlines()[0]


def test_denoising_goes_to_fista():
    spec = rd.parse("loss squared\npenalty 0.1 * compress(diff, l1)")
    assert rd.explain(spec, sp.eye_array(500), np.arange(500.0), solver="native").solver == "fista"


@pytest.mark.parametrize(("length", "solver"), [(500, "working_set"), (5000, "banded")])
def test_trend_filter_goes_to_banded_if_it_is_long(length, solver):
    spec = rd.parse("loss squared\npenalty 0.1 * compress(diff(order=2), l1)")
    assert rd.explain(spec, sp.eye_array(length), np.arange(length) % 7.0, solver="native").solver == solver


@pytest.mark.parametrize(
    ("shape", "isotropic", "solver"),
    [((40, 40), False, "cut_pursuit"), ((40, 40), True, "admm"), ((22, 22, 22), True, "primal_dual")],
)
def test_regression_on_images_is_routed_by_their_bandwidth(shape, isotropic, solver):
    X = np.random.default_rng(0).standard_normal((20, np.prod(shape)))
    spec = rd.parse(
        f"loss squared\npenalty 0.1 * total_variation(mask=M, isotropic={str(isotropic).lower()})", M=np.ones(shape)
    )
    assert rd.explain(spec, X, X[:, 0], solver="native").solver == solver


@pytest.mark.parametrize(("intercept", "solver"), [(False, "primal_dual"), (True, "admm")])
def test_large_image_goes_to_a_splitting_method(intercept, solver):
    spec = rd.parse("loss squared\npenalty 0.1 * total_variation(40, 40)").option(intercept=intercept)
    assert rd.explain(spec, sp.eye_array(1600), np.arange(1600) % 7.0, solver="native").solver == solver


@pytest.mark.usefixtures("own_vocabulary")
@pytest.mark.parametrize(("estimate", "expected"), [(1e-9, "user"), (60.0, "newton"), ("not supported", "newton")])
def test_user_solver_is_ranked_by_its_estimate(estimate, expected):
    class UserSolver:
        def estimate(self, problem):
            return estimate

        def solve(self, problem, tol, start):
            return problem.risk.start()

    rd.register(UserSolver, name="user")
    assert explain_route("logistic", "0.1 * l2").solver == expected
