"""Identities of the losses that have no conjugate: the Cox model and users' own losses."""

import cvxpy as cp
import numpy as np
import pytest

from oracle import build_cox_loss
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.objective.losses import Cox, CustomLoss, Poisson
from regdsl_solvers.objective.risk import Risk

ROW_COUNT = 40
STEP = 1e-6


class UserPoisson:
    def value(self, y, f):
        return np.exp(f) - y * f

    def derivative(self, y, f):
        return np.exp(f) - y


LOSSES = [Cox("efron"), Cox("breslow"), CustomLoss(UserPoisson())]
parametrize_losses = pytest.mark.parametrize("loss", LOSSES, ids=["efron", "breslow", "custom"])


def generate_risk(loss, seed=0):
    """Return a risk with ties, offsets and some weights of 0, and predictions."""
    rng = np.random.default_rng(seed)
    y = rng.integers(1, 9, ROW_COUNT) * (rng.choice([-1.0, 1.0], ROW_COUNT) if loss.is_survival else 1.0)
    weights = rng.integers(4, size=ROW_COUNT).astype(float)
    design = ExplicitDesign(rng.standard_normal((ROW_COUNT, 3)))
    offset, predictions = rng.standard_normal((2, ROW_COUNT))
    totals = np.array([weights.sum()])
    return Risk(design, loss, y, weights / totals, offset, weight_totals=totals), predictions


def compute_cox_definition(risk, predictions):
    f = cp.Constant(predictions + risk.offset)
    weights = risk.weights * risk.weight_totals
    return build_cox_loss(f, np.abs(risk.y), risk.y > 0, weights, risk.loss.ties == "efron").value


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_cox_value_matches_the_definition(ties, scale):
    risk, predictions = generate_risk(Cox(ties))
    expected = compute_cox_definition(risk, scale * predictions)
    assert risk.value(scale * predictions) + risk.saturated_loss == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox_saturated_loss_is_the_limit_of_a_perfect_ranking(ties):
    risk, _ = generate_risk(Cox(ties))
    predictions = 50.0 * ((risk.y > 0) - 2 * np.abs(risk.y)) - risk.offset
    assert risk.saturated_loss == pytest.approx(compute_cox_definition(risk, predictions), rel=1e-12)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("seed", range(3))
def test_cox_cvxpy_form_equals_the_value(ties, seed):
    risk, predictions = generate_risk(Cox(ties), seed)
    constraints = []
    cost = risk.weighted_loss.to_cvxpy(cp.Constant(predictions + risk.offset), 1.0, constraints)
    actual = cp.Problem(cp.Minimize(cost), constraints).solve(solver="CLARABEL")
    assert actual == pytest.approx(compute_cox_definition(risk, predictions), rel=1e-6)


def test_custom_loss_matches_the_built_in_one():
    risk, predictions = generate_risk(CustomLoss(UserPoisson()))
    expected = generate_risk(Poisson())[0]
    assert risk.value(predictions) == pytest.approx(expected.value(predictions), rel=1e-12)
    assert risk.saturated_loss == pytest.approx(expected.saturated_loss, rel=1e-12)
    assert risk.null_intercepts == pytest.approx(expected.null_intercepts, rel=1e-12)


@parametrize_losses
def test_derivatives_match_finite_differences(loss):
    risk, predictions = generate_risk(loss)
    direction = generate_risk(loss, seed=1)[1]
    above = predictions + STEP * direction
    below = predictions - STEP * direction
    expected_slope = (risk.value(above) - risk.value(below)) / (2 * STEP)
    assert risk.slopes(predictions) @ direction == pytest.approx(expected_slope, rel=1e-6)
    expected_product = (risk.slopes(above) - risk.slopes(below)) / (2 * STEP)
    np.testing.assert_allclose(risk.compute_hessian(predictions).apply(direction), expected_product, atol=1e-7)


@parametrize_losses
def test_gram_matrix_matches_hessian_products(loss):
    risk, predictions = generate_risk(loss)
    hessian = risk.compute_hessian(predictions)
    X = risk.design.matrix
    expected = hessian.apply_each(X.T) @ X
    np.testing.assert_allclose(hessian.compute_gram(risk.design, risk.output_slices[0]), expected, atol=1e-12)


@parametrize_losses
@pytest.mark.parametrize("shrink", [0.0, 0.5, 0.99, 1.0])
def test_conjugate_bound_satisfies_the_fenchel_young_inequality(loss, shrink):
    risk, predictions = generate_risk(loss)
    slopes = shrink * risk.slopes(predictions)
    bound = risk.bound_conjugate(predictions, shrink)
    for point in np.random.default_rng(0).normal(predictions, np.geomspace(1e-4, 2, 30)[:, None]):
        assert slopes @ point - risk.value(point) <= bound + 1e-12
