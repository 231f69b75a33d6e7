"""Identities that every loss must satisfy. A loss class without an entry in `LOSSES` fails the first test."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.special import logit

from oracle import find_concrete_subclasses
from regdsl_solvers.common.errors import Error
from regdsl_solvers.objective import losses

LOSSES = [
    losses.Squared(),
    losses.Huber(0.7),
    losses.Quantile(0.3),
    losses.Hinge(),
    losses.SquaredHinge(),
    losses.ModifiedHuber(),
    losses.Logistic(),
    losses.Poisson(),
    losses.Gamma(),
    losses.Tweedie(1.3),
    losses.Binomial(),
    losses.NegativeBinomial(2.5),
    losses.Multinomial(3),
]
ROW_COUNT = 40
STEP = 1e-6


def parametrize_losses(selected_losses):
    return pytest.mark.parametrize("loss", selected_losses, ids=lambda loss: type(loss).__name__)


def generate_sample(loss, seed=0):
    """Return targets and predictions, class by class for the multinomial loss. The targets do not depend on `seed`."""
    rng = np.random.default_rng(0)
    if loss.couples_outputs:
        y = np.where(
            np.arange(loss.class_count)[:, None] == rng.integers(loss.class_count, size=ROW_COUNT), 1.0, -1.0
        ).ravel()
    elif isinstance(loss, losses.Gamma):
        y = rng.gamma(2.0, size=ROW_COUNT)
    elif isinstance(loss, losses.Binomial):
        y = rng.integers(5, size=ROW_COUNT) / 4
    elif loss.has_log_link:
        y = rng.poisson(1.5, ROW_COUNT).astype(float)
    elif loss.classifies:
        y = rng.choice([-1.0, 1.0], ROW_COUNT)
    else:
        y = rng.standard_normal(ROW_COUNT)
    return y, 2 * np.random.default_rng(seed + 1).standard_normal(len(y))


def sum_by_row(values):
    return values.reshape(-1, ROW_COUNT).sum(axis=0)


def test_every_loss_class_has_a_case():
    # Margin is a base class without abstract methods.
    # The losses without a conjugate are tested through their risks, in test_weighted_losses.py.
    expected = {each for each in find_concrete_subclasses(losses.Loss) if each.has_conjugate} - {losses.Margin}
    assert {type(loss) for loss in LOSSES} == expected


@parametrize_losses(LOSSES)
def test_derivative_matches_finite_differences(loss):
    y, f = generate_sample(loss)
    direction = generate_sample(loss, seed=1)[1]
    expected = sum_by_row(loss.value(y, f + STEP * direction) - loss.value(y, f - STEP * direction)) / (2 * STEP)
    np.testing.assert_allclose(sum_by_row(loss.derivative(y, f) * direction), expected, rtol=1e-6, atol=1e-7)


@parametrize_losses([loss for loss in LOSSES if loss.smooth])
def test_second_derivative_matches_finite_differences(loss):
    y, f = generate_sample(loss)
    direction = generate_sample(loss, seed=1)[1]
    expected = (loss.derivative(y, f + STEP * direction) - loss.derivative(y, f - STEP * direction)) / (2 * STEP)
    actual = loss.second_derivative(y, f) * direction
    if (coupling := loss.compute_coupling(f)) is not None:
        actual -= (coupling * sum_by_row(coupling.ravel() * direction)).ravel()
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@parametrize_losses(LOSSES)
def test_fenchel_young_equality_holds_at_the_slope(loss):
    y, f = generate_sample(loss)
    slope = loss.derivative(y, f)
    actual = sum_by_row(loss.value(y, f) + loss.conjugate(y, slope))
    np.testing.assert_allclose(actual, sum_by_row(slope * f), rtol=1e-10, atol=1e-10)


@parametrize_losses(LOSSES)
def test_fenchel_young_inequality_holds_at_other_slopes(loss):
    y, f = generate_sample(loss)
    for seed in range(1, 11):
        # A convex combination reaches the interior of the domain for piecewise linear losses too.
        slope = np.average(
            [loss.derivative(y, f), loss.derivative(y, generate_sample(loss, seed)[1])], 0, [10 - seed, seed]
        )
        gaps = sum_by_row(loss.value(y, f) + loss.conjugate(y, slope) - slope * f)
        assert np.isfinite(gaps).all()
        assert gaps.min() >= -1e-10


@parametrize_losses(LOSSES)
def test_derivative_range_is_tight(loss):
    y, f = generate_sample(loss)
    lower, upper = (np.broadcast_to(bound, y.shape) for bound in loss.derivative_range(y))
    assert np.all((lower <= loss.derivative(y, f)) & (loss.derivative(y, f) <= upper))
    for row_block in np.identity(len(y) // ROW_COUNT):
        selected = np.repeat(row_block, ROW_COUNT) > 0
        for bound, prediction in (lower, -1e4), (upper, 1e4):
            slope = loss.derivative(y, prediction * selected)
            np.testing.assert_allclose(
                np.clip(slope, -100, 100)[selected], np.clip(bound, -100, 100)[selected], 0, 1e-9
            )


@parametrize_losses(LOSSES)
def test_value_is_measured_from_its_infimum(loss):
    y, f = generate_sample(loss)
    assert loss.value(y, f).min() >= 0
    minimizer = 50 * y if loss.classifies else y
    if loss.has_log_link:
        minimizer = np.log(np.maximum(y, 1e-30))
    elif isinstance(loss, losses.Binomial):
        minimizer = np.clip(logit(y), -50, 50)
    np.testing.assert_allclose(loss.value(y, minimizer), 0, atol=1e-12)


@parametrize_losses(LOSSES)
def test_loss_defines_every_attribute_and_is_found_by_name(loss):
    assert [name for name in losses.Loss.__annotations__ if not hasattr(loss, name)] == []
    assert losses.get_loss_type(loss.name) is type(loss)
    assert loss.smooth or losses.get_loss_type(loss.smooth_alternative).smooth
    assert loss.couples_outputs == (loss.compute_coupling(generate_sample(loss)[1]) is not None)


def test_unknown_loss_name_raises_an_error():
    with pytest.raises(Error, match="unknown loss 'cubic'"):
        losses.get_loss_type("cubic")


@parametrize_losses([loss for loss in LOSSES if not loss.classifies])
def test_inverse_link_gives_the_target_of_zero_loss(loss):
    f = generate_sample(loss)[1]
    y = loss.inverse_link(f)
    np.testing.assert_allclose(loss.value(y, f), 0, atol=1e-12)
    assert not loss.find_invalid_targets(np.append(y, np.nan)).any()


@parametrize_losses([losses.Logistic(), losses.SquaredHinge(), losses.ModifiedHuber(), losses.Squared()])
def test_margin_minimizes_the_expected_loss_under_its_probability(loss):
    margins = np.linspace(-0.9, 0.9, 7)
    probabilities = loss.compute_probabilities(margins[:, None])[:, 0]
    ones = np.ones(len(margins))
    derivatives = probabilities * loss.derivative(ones, margins) + (1 - probabilities) * loss.derivative(-ones, margins)
    np.testing.assert_allclose(derivatives, 0, atol=1e-8)


@parametrize_losses(LOSSES)
def test_unbounded_intercept_has_a_finite_replacement(loss):
    is_unbounded = loss.has_unbounded_intercept(np.array([True, False]), np.array([True, True]))
    assert not is_unbounded[0]
    assert not is_unbounded[1] or -np.inf < loss.fit_smoothed_constant(10, is_positive=False) < 0


@parametrize_losses(LOSSES)
def test_cvxpy_expression_equals_the_value(loss):
    y, f = generate_sample(loss)
    weights = np.resize(np.random.default_rng(0).random(ROW_COUNT), len(y))
    unit = 2.5 if loss.has_target_units else 1.0
    variable = cp.Variable(len(y), value=f / unit)
    expression = loss.to_cvxpy(y, variable, weights, unit)
    assert expression.is_convex()
    assert expression.value == pytest.approx(weights @ (loss.value(y, f) + loss.saturated_value(y)), rel=1e-12)


@pytest.mark.parametrize("power", [1.001, 1.5, 1.999])
@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
def test_tweedie_conjugate_is_accurate_far_from_the_minimizer(power, unit):
    loss = losses.Tweedie(power)
    f = np.log(unit) + np.linspace(-25, 25, 101)
    y = np.full(len(f), unit)
    slope = loss.derivative(y, f)
    np.testing.assert_allclose(loss.conjugate(y, slope), slope * f - loss.value(y, f), rtol=1e-9, atol=1e-12)


@parametrize_losses([losses.Poisson(), losses.Gamma(), losses.Tweedie(1.3)])
def test_constant_is_optimal_with_weights_and_offsets(loss):
    y, offset = generate_sample(loss)
    weights = np.random.default_rng(0).random(ROW_COUNT)
    assert weights @ loss.derivative(y, offset + loss.fit_constant(y, weights, offset)) == pytest.approx(0, abs=1e-10)


@parametrize_losses([loss for loss in LOSSES if loss.smooth])
@pytest.mark.parametrize("scale", [1, 30])
def test_expansion_equals_its_separate_parts(loss, scale):
    y, f = generate_sample(loss)
    weights = np.tile(np.arange(ROW_COUNT) % 3 / 2, loss.class_count)
    weighted = loss.bind(losses.Cells(y, weights, [slice(0, len(y))]))
    expansion = weighted.expand(scale * f)
    assert expansion.value == pytest.approx(weighted.value(scale * f), rel=1e-13)
    np.testing.assert_allclose(expansion.slopes, weighted.gradient(scale * f), rtol=1e-12, atol=1e-15)
    expected = weighted.compute_hessian(scale * f).apply(f)
    np.testing.assert_allclose(expansion.hessian.apply(f), expected, rtol=1e-12, atol=1e-14)
