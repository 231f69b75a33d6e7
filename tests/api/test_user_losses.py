"""Users' own smooth losses, compared with the built-in ones and with direct minimization."""

import dask.array as da
import numpy as np
import pytest
from scipy.optimize import minimize

import regdsl as rd
from regdsl.language.registry import REGISTRY

pytestmark = pytest.mark.usefixtures("own_vocabulary")

rng = np.random.default_rng(0)
X = rng.standard_normal((80, 6))
signal = X @ [0.8, 0.8, 0, 0, -0.5, -0.5]
y = signal + rng.standard_t(3, 80) + 5
counts = rng.poisson(np.exp(signal))


class LogCosh:
    def __init__(self, scale=1.0):
        self.scale = scale

    def value(self, y, f):
        return self.scale * np.logaddexp((f - y) / self.scale, (y - f) / self.scale)

    def derivative(self, y, f):
        return np.tanh((f - y) / self.scale)


class Counts:
    link = "log"

    def value(self, y, f):
        return np.exp(f) - y * f

    def derivative(self, y, f):
        return np.exp(f) - y

    def second_derivative(self, y, f):
        return np.exp(f)


class LogLoss:
    classifies = True

    def value(self, y, f):
        return np.logaddexp(0, -y * f)

    def derivative(self, y, f):
        return -y / (1 + np.exp(y * f))


@pytest.mark.parametrize("penalty", ["0.05 * l1", "0.1 * l2", "0.05 * compress(diff)", "0.05 * group(2)", "l1"])
@pytest.mark.parametrize(("loss", "built_in", "target"), [(Counts, "poisson", counts), (LogLoss, "logistic", y > 5)])
def test_fit_equals_that_of_the_built_in_loss(penalty, loss, built_in, target):
    rd.register(loss, name="own")
    expected = rd.fit(rd.parse(f"loss {built_in}\npenalty {penalty}"), X, target, tol=1e-9)
    fit = rd.fit(rd.parse(f"loss own\npenalty {penalty}"), X, target)
    assert fit.converged
    assert fit.gap <= 1e-6
    assert fit.objective == pytest.approx(expected.objective, rel=1e-5)
    np.testing.assert_allclose(fit.predict(X), expected.predict(X), rtol=1e-2)


def test_parameters_reach_the_constructor():
    rd.register(LogCosh)
    fit = rd.fit(rd.Spec().loss(rd.log_cosh(scale=0.5)).penalty(0.1 * rd.l2), X, y)
    expected = minimize(lambda z: LogCosh(0.5).value(y, X @ z[1:] + z[0]).mean() + 0.05 * z[1:] @ z[1:], np.zeros(7))
    assert fit.objective == pytest.approx(expected.fun, rel=1e-7)


def test_saved_model_predicts_without_the_class(tmp_path):
    rd.register(Counts)
    fit = rd.fit(rd.parse("loss counts\npenalty 0.1 * l2"), X, counts)
    fit.save(tmp_path / "m.model")
    del REGISTRY["loss"]["counts"]
    loaded = rd.load(tmp_path / "m.model")
    np.testing.assert_array_equal(loaded.predict(X), np.exp(fit.decision_function(X)))
    assert "counts(y, f)" in loaded.summary()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"derivative": lambda self, y, f: 2 * np.tanh(f - y)}, "derivative is not the derivative of value"),
        ({"second_derivative": lambda self, y, f: 1 + 0 * f}, "second_derivative is not the derivative of derivative"),
        ({"value": lambda self, y, f: np.sum(f - y)}, "one number for each entry"),
        ({"value": lambda self, y, f: np.log(-y)}, "not finite at y="),
        ({"value": lambda self, y, f: f + 0 * y, "derivative": lambda self, y, f: 1 + 0 * f}, "no finite lowest value"),
        (
            {
                "value": lambda self, y, f: np.log1p((f - y) ** 2),
                "derivative": lambda self, y, f: 2 * (f - y) / (1 + (f - y) ** 2),
            },
            "not convex",
        ),
        ({"link": "probit"}, "link of a loss must be one of"),
    ],
)
def test_invalid_loss_raises_an_error_that_names_the_cause(methods, message):
    def register_and_fit():
        rd.register(type("Broken", (LogCosh,), methods))
        rd.fit(rd.parse("loss broken\npenalty 0.1 * l2"), X, y)

    with pytest.raises(rd.Error, match=message):
        register_and_fit()


def test_cvxpy_and_dask_refuse_a_user_loss():
    rd.register(LogCosh)
    spec = rd.parse("loss log_cosh\npenalty 0.1 * l2")
    with pytest.raises(rd.Error, match="no CVXPY form"):
        rd.fit(spec, X, y, solver="cvxpy")
    with pytest.raises(rd.Error, match="cannot run on distributed rows"):
        rd.fit(spec, da.from_array(X), da.from_array(y))
