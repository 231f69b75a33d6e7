"""The gamma, Tweedie, binomial and negative binomial losses through the public API."""

import dask.array as da
import numpy as np
import pytest
from sklearn.linear_model import TweedieRegressor

import regdsl as rd

rng = np.random.default_rng(0)
X = rng.standard_normal((200, 4))
amounts = rng.gamma(2, np.exp(X[:, 0] / 2))
counts = rng.poisson(amounts)


@pytest.mark.parametrize(("loss", "power", "y"), [("gamma", 2, amounts), ("tweedie(1.2)", 1.2, counts * amounts)])
def test_saved_model_predicts_and_scores_as_scikit_learn_does(loss, power, y, tmp_path):
    expected = TweedieRegressor(power=power, link="log", alpha=0.1, tol=1e-10).fit(X, y)
    rd.fit(rd.parse(f"loss {loss}\npenalty 0.1 * l2"), X, y).save(tmp_path / "m.model")
    fit = rd.load(tmp_path / "m.model")
    np.testing.assert_allclose(fit.predict(X), expected.predict(X), rtol=1e-4)
    assert fit.score(X, y) == pytest.approx(expected.score(X, y), rel=1e-4)
    assert fit.score(da.from_array(X, chunks=(70, 4)), da.from_array(y, chunks=70)) == pytest.approx(fit.score(X, y))


@pytest.mark.parametrize("unit", [1e-15, 1e15])
@pytest.mark.parametrize("loss", ["gamma", "tweedie"])
def test_tuned_predictions_scale_with_the_unit_of_y(loss, unit):
    spec = rd.parse(f"loss {loss}\npenalty l1")
    fit = rd.fit(spec, X, unit * amounts)
    assert fit.converged
    np.testing.assert_allclose(fit.predict(X) / unit, rd.fit(spec, X, amounts).predict(X), rtol=1e-2)


def test_negative_binomial_approaches_poisson():
    fit = rd.fit(rd.parse("loss negative_binomial(1e9)\npenalty 0.05 * l1"), X, counts)
    assert fit.converged
    np.testing.assert_allclose(fit.coef, rd.fit(rd.parse("loss poisson\npenalty 0.05 * l1"), X, counts).coef, atol=1e-4)


def test_binomial_output_of_only_ones_gets_a_constant():
    with pytest.warns(rd.DataWarning, match="get a constant"):
        fit = rd.fit(rd.parse("loss binomial\npenalty 0.1 * l2"), X, np.ones(200))
    np.testing.assert_allclose(fit.predict(X), 200.5 / 201)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("gamma", counts, "above 0.*in row"),
        ("tweedie", -amounts, "negative in row 0"),
        ("negative_binomial", -amounts, "negative in row 0"),
        ("binomial", counts, "proportions.*outside"),
        ("binomial", X[:, 0] > 0, "separable"),
        ("tweedie(2)", amounts, "between 1 and 2"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(loss, y, message):
    with pytest.raises(rd.Error, match=message):
        rd.fit(rd.parse(f"loss {loss}"), X, y)
