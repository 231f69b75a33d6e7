"""Directions that no term penalizes and that the rows cannot determine are fixed at 0."""

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import regdsl as rd

RNG = np.random.default_rng(0)
WALKS = RNG.standard_normal((80, 12)).cumsum(axis=1)
# Each row sums to 0, up to the rounding.
SERIES = (WALKS - WALKS.mean(axis=1, keepdims=True)).round(6)
TARGET = SERIES[:, :4].sum(axis=1) + RNG.standard_normal(80)
LOSSES = {
    "squared": lambda f: cp.sum_squares(TARGET - f) / 160,
    "logistic": lambda f: cp.sum(cp.logistic(cp.multiply(-np.sign(TARGET), f))) / 80,
}
TERMS = {
    "compress(diff, l1)": lambda w: cp.norm1(cp.diff(w)),
    "compress(diff(order=2), l2)": lambda w: cp.sum_squares(cp.diff(w, 2)) / 2,
    "compress(grid(12), l1) + 0.1 * compress(diff, l2)": lambda w: (
        cp.norm1(cp.diff(w)) + cp.sum_squares(cp.diff(w)) / 2
    ),
}
CONVERTERS = {"dense": np.asarray, "sparse": sp.csr_array, "dask": lambda X: da.from_array(X, chunks=(30, 12))}


@pytest.mark.parametrize("storage", CONVERTERS)
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("loss", LOSSES)
def test_objective_is_that_of_the_problem_with_the_constant_fixed(loss, term, storage):
    w = cp.Variable(12)
    objective = LOSSES[loss](SERIES @ w + cp.Variable()) + 0.1 * TERMS[term](w)
    expected = cp.Problem(cp.Minimize(objective), [cp.sum(w) == 0]).solve(solver="CLARABEL")
    y = TARGET if loss == "squared" else TARGET > 0
    fit = rd.fit(rd.parse(f"loss {loss}\npenalty 0.1 * {term}"), CONVERTERS[storage](SERIES), y, solver="native")
    assert fit.objective == pytest.approx(expected, rel=2e-6)
    assert fit.coef.sum() == pytest.approx(0, abs=1e-6)
    assert "1 unidentified direction is fixed at 0" in fit.summary()


def test_cvxpy_form_has_the_same_optimum():
    spec = rd.parse("loss squared\npenalty 0.1 * compress(diff, l1)")
    problem = rd.to_cvxpy(spec, SERIES, TARGET)
    assert problem.solve(solver="CLARABEL") == pytest.approx(rd.fit(spec, SERIES, TARGET).objective, rel=2e-6)
    assert problem.var_dict["coef"].value.sum() == pytest.approx(0, abs=1e-6)


def test_tuned_predictions_do_not_depend_on_rounding():
    fit = rd.fit(rd.parse("loss logistic\npenalty compress(diff, l1)"), SERIES, TARGET > 0)
    assert fit.decision_function(SERIES.round(3)) == pytest.approx(fit.decision_function(SERIES), abs=0.02)


@pytest.mark.parametrize(
    ("statements", "X"),
    [
        ("penalty 0.1 * compress(diff, l1)", WALKS),
        ("penalty 0.1 * compress(diff, l1) + 0.01 * l1", SERIES),
        ("penalty 0.1 * compress(diff, l1)\nrequire sum_to(3)", SERIES),
        ("penalty 0.1 * compress(diff, l1)\noption intercept=false", np.eye(4)[np.arange(80) % 4]),
        ("penalty 0.1 * compress([[1, -1, 0, 0]], l1)", np.c_[WALKS[:, :3], WALKS[:, 2] + 1e-5 * TARGET]),
    ],
    ids=["varying rows", "another term", "a requirement", "no intercept", "unpenalized columns"],
)
def test_determined_directions_stay_free(statements, X):
    assert "unidentified" not in rd.fit(rd.parse(f"loss squared\n{statements}"), X, TARGET).summary()
