"""Every solver against hand-written CVXPY, over random sums of losses, terms, operators and requirements."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import regdsl as rd
from oracle import LOSSES, PROJECTIONS, REQUIREMENTS, TERMS, Case
from regdsl.training.binding import bind_data
from regdsl.training.trainer import Settings, Trainer
from regdsl_solvers.duality.certificate import certify

SOLVERS = [
    "cvxpy",
    "native",
    "newton",
    "working_set",
    "cut_pursuit",
    "fista",
    "interior_point",
    "multipliers",
    "primal_dual",
]
QUADRATIC_TERMS = {
    "l2", "l2(weights=c)", "prior(C)", "pooled", "compress(diff(order=2), l2)", "compress(L, l2)", "project(R)",
    "project(R, shrink=0)",
}  # fmt: skip
# Terms and requirements that separate over coefficients or disjoint groups.
SEPARABLE_PARTS = {"l1", "elastic_net(0.3)", "l1(weights=c)", "group(3)", "l21", "nonneg", "bounds(-0.2, 0.3)"}
# Terms on differences between pairs of coefficients.
GRAPH_TERMS = {f"compress({name}, l1)" for name in ("diff", "grid(3, 4)", "graph(G)", "blocks(3, diff)")}
GRAPH_TERMS.add("total_variation(3, 4)")


def get_required_solvers(case):
    """Returns the solvers that must accept `case`. Others may accept it too, for example after a rewrite."""
    required = {"cvxpy", "native", "multipliers"}
    parts = {*case.terms, *case.requirements}
    if case.loss in ("hinge", "quantile(0.3)"):
        return required if "nuclear" in parts else required | {"interior_point"}
    if parts <= QUADRATIC_TERMS:
        required |= {"newton", "fista"}
    parts -= {"l2"}
    if (len(parts) == 1 and parts <= SEPARABLE_PARTS) or parts == {"l1", "group(3)"}:
        required |= {"working_set", "fista"}
    if parts in ({"nuclear"}, {"compress(diff, l1)"}):
        required.add("fista")
    if parts in ({"compress(smooth, l1)"}, {"compress(dct(3, 4), l1)"}, {'compress(wavelet("haar"), l1)'}):
        required.add("working_set")
    if parts & GRAPH_TERMS and parts <= GRAPH_TERMS | {"l1", "l1(weights=c)"}:
        required.add("cut_pursuit")
    return required


def fit_with_each_solver(case):
    required_solvers = get_required_solvers(case)
    for solver in SOLVERS:
        try:
            yield solver, case.fit(solver)
        except rd.Error as error:
            if solver in required_solvers or "cannot take this problem" not in str(error):
                raise


def check_against_oracle(case):
    optimum = case.optimum()
    for solver, fit in fit_with_each_solver(case):
        value = case.value_at(fit.coef, fit.intercept)
        assert fit.solver.startswith("cvxpy") == (solver == "cvxpy")
        assert fit.objective == pytest.approx(value, rel=1e-7, abs=1e-8), solver
        assert case.relative_error(value, optimum) - 1e-7 <= fit.gap <= 1e-6, solver


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss(loss):
    check_against_oracle(Case(loss, {"l1": 0.02, "l2": 0.05}, weighted=True, offset=True))


@pytest.mark.parametrize("term", [*TERMS, *PROJECTIONS])
def test_each_term(term):
    check_against_oracle(Case("huber(0.7)", {term: 0.05}, outputs=2))


@pytest.mark.parametrize("requirement", REQUIREMENTS)
def test_each_requirement(requirement):
    check_against_oracle(Case("squared", {}, (requirement,)))


@settings(max_examples=60)
@example(983)  # a transform's rows cancel over fused coefficients
@example(34419)
@example(911)  # degenerate requirements under a nonsmooth loss
@example(975)
@given(st.integers(0, 10**6))
def test_solvers_agree_and_the_gap_bounds_the_error(seed):
    case = Case.random(seed)
    try:
        check_against_oracle(case)
    except rd.Error as error:
        if "no coefficients meet" in str(error):
            assert case.optimum() == np.inf
        elif "separable" in str(error):
            assert case.is_separable()
        else:
            raise


@pytest.mark.parametrize("loss", ["logistic", "hinge", "multinomial"])
@pytest.mark.parametrize(("row_count", "expected"), [(8, True), (200, False)])
def test_the_separability_error_agrees_with_linear_programming(loss, row_count, expected):
    case = Case(loss, {"pooled": 0.1} if loss != "multinomial" else {}, rows=row_count)
    assert case.is_separable() == expected
    if expected:
        with pytest.raises(rd.Error, match="separable"):
            case.fit("native")
    else:
        assert case.fit("native").converged


@settings(max_examples=120)
@given(st.integers(0, 10**6), st.sampled_from([1e-4, 1e-2, 1.0]))
def test_the_gap_bounds_the_error_of_perturbed_points_and_duals(seed, noise):
    case = replace(Case.random(seed), requirements=(), rows=60)
    rng = np.random.default_rng(seed)
    trainer = Trainer(case.spec, bind_data(case.spec, case.X, case.y, **case.options), Settings("native", 1e-8))
    best = trainer.fit().result
    problem = trainer.get_pipeline(trainer.compile({}), trainer.get_strengths({}))[1].problem

    def perturb(values):
        return values + noise * rng.standard_normal(values.shape) * (rng.random(values.shape) < 0.5)

    perturbed = replace(best.solution, coefficients=perturb(best.solution.coefficients))
    for solution in perturbed, replace(perturbed, duals=tuple(map(perturb, perturbed.duals)), slopes=None):
        certificate = certify(problem, solution)
        assert certificate.gap >= case.relative_error(certificate.objective, best.objective) - 1e-12


def test_the_gap_includes_an_error_along_unpenalized_features():
    case = Case("squared", {"l1(weights=c)": 100.0})
    trainer = Trainer(case.spec, bind_data(case.spec, case.X, case.y), Settings("native"))
    best = trainer.fit().result
    problem = trainer.get_pipeline(trainer.compile({}), trainer.get_strengths({}))[1].problem
    shifted = best.solution.coefficients + 0.3 * np.eye(1, problem.shape[1])
    certificate = certify(problem, replace(best.solution, coefficients=shifted))
    assert certificate.gap == pytest.approx(1 - best.objective / certificate.objective, rel=1e-6)


@pytest.mark.parametrize("solver", ["cvxpy", "native", "multipliers", "fista"])
@pytest.mark.parametrize(
    "terms", [{"l1": 0.1}, {"group(3)": 0.15}, {"l21": 0.15}, {"compress(diff, l1)": 0.2, "l1": 0.05}]
)
def test_zeros_and_fused_neighbors_are_exact(solver, terms):
    coef = Case("logistic", terms, outputs=2).fit(solver).coef
    for values in coef, np.diff(coef):
        assert (values == 0).any()
        assert np.abs(values[values != 0]).min() > 1e-6


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("solver", ["cvxpy", "native"])
def test_bounds_and_order_hold_exactly(solver, standardize):
    coef = (
        Case("squared", {"l2": 0.01}, ("bounds(-0.2, 0.3)", "increasing"), standardize=standardize, seed=3)
        .fit(solver)
        .coef
    )
    assert coef.min() >= -0.2
    assert coef.max() <= 0.3
    assert np.diff(coef).min() == 0


@pytest.mark.parametrize("seed", range(8))
def test_to_cvxpy_has_the_same_optimum_in_the_users_units(seed):
    case = replace(Case.random(seed), requirements=(), rows=60, intercept=True)
    problem = rd.to_cvxpy(case.spec, case.X, case.y, **case.options)
    problem.solve(solver="CLARABEL", canon_backend="SCIPY")
    assert problem.value == pytest.approx(case.optimum(), rel=1e-5, abs=1e-7)
    variables = problem.var_dict
    assert case.value_at(variables["coef"].value, variables["intercept"].value) == pytest.approx(
        problem.value, rel=1e-5
    )
