"""User-defined penalties and solvers, compared with the built-in terms and with CVXPY models."""

import cvxpy as cp
import numpy as np
import pytest
from sklearn.linear_model import Lasso

import regdsl as rd
from regdsl.extensions import load_plugins
from regdsl.language.registry import REGISTRY
from regdsl_solvers.methods import SOLVERS
from regdsl_solvers.objective.atoms import L1, Groups
from regdsl_solvers.objective.custom import Custom

rng = np.random.default_rng(0)
X = rng.standard_normal((40, 8))
y = X[:, :3] @ [2.0, 2.0, -1.0] + 0.3 * rng.standard_normal(40)


@pytest.fixture(autouse=True)
def _restore_registries():
    snapshots = [(registry, dict(registry)) for registry in (REGISTRY["term"], SOLVERS)]
    yield
    for registry, entries in snapshots:
        registry.clear()
        registry.update(entries)
    load_plugins.cache_clear()


class SoftThreshold:
    def __init__(self, weights=1.0):
        self.weights = weights

    def value(self, w):
        return np.sum(self.weights * np.abs(w))

    def prox(self, w, step):
        w -= np.clip(w, -step * self.weights, step * self.weights)  # in place, as users may
        return w


class Ball:
    def __init__(self, radius):
        if radius <= 0:
            raise ValueError("the radius must be positive")
        self.radius = radius

    def value(self, w):
        return 0 if np.linalg.norm(w) <= self.radius * (1 + 1e-12) else np.inf

    def prox(self, w, step):
        return w * self.radius / max(np.linalg.norm(w), self.radius)


class TraceNorm:
    joins_outputs = True

    def value(self, W):
        return np.linalg.norm(W, "nuc")

    def prox(self, W, step):
        U, s, Vt = np.linalg.svd(W, full_matrices=False)
        return (U * np.maximum(s - step, 0)) @ Vt


def create_variant(**methods):
    return type("Variant", (SoftThreshold,), methods)


def test_plugin_lasso_matches_scikit_learn():
    assert rd.register(SoftThreshold) is SoftThreshold
    fit = rd.fit(rd.Spec().loss(rd.squared).penalty(0.2 * rd.soft_threshold), X, y)
    expected = Lasso(alpha=0.2, tol=1e-12).fit(X, y).coef_
    assert fit.gap is None
    assert fit.converged
    np.testing.assert_allclose(fit.coef, expected, atol=1e-4)
    np.testing.assert_array_equal(fit.coef == 0, expected == 0)


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("loss logistic\npenalty 0.05 * {}(weights=[0, 1, 2, 1, 1, 1, 1, 1]) + 0.1 * l2", y > 0),
        ("loss hinge\npenalty 0.05 * {}", y > 0),
        ("loss squared\npenalty 0.1 * {} + 0.1 * compress(diff)\nrequire nonneg", y),
        ("loss squared\npenalty 0.1 * compress(diff, {})", y),
        ("loss squared\npenalty 0.1 * {}", np.c_[y, X[:, 5]]),
    ],
)
def test_plugin_term_is_interchangeable_with_l1(text, target):
    rd.register(SoftThreshold)
    plugin, built_in = (rd.fit(rd.parse(text.format(name)), X, target) for name in ("SoftThreshold", "l1"))
    assert plugin.objective == pytest.approx(built_in.objective, rel=1e-5)


def test_plugin_term_can_join_outputs():
    rd.register(TraceNorm())
    Y = np.c_[y, -y, X[:, 0]]
    plugin, built_in = (
        rd.fit(rd.parse(f"loss squared\npenalty 0.3 * {name}"), X, Y) for name in ("trace_norm", "nuclear")
    )
    assert plugin.objective == pytest.approx(built_in.objective, rel=1e-5)


def test_plugin_constraint_combines_with_another_term():
    rd.register(Ball, name="inside")
    fit = rd.fit(rd.parse("loss squared\npenalty 1 * inside(radius=1.5) + 0.1 * l1"), X, y)
    w, b = cp.Variable(8), cp.Variable()
    objective = cp.sum_squares(y - X @ w - b) / 80 + 0.1 * cp.norm1(w)
    assert fit.objective == pytest.approx(
        cp.Problem(cp.Minimize(objective), [cp.norm(w) <= 1.5]).solve("CLARABEL"), rel=1e-5
    )


def test_plugin_term_is_tuned_printed_and_saved(tmp_path):
    rd.register(SoftThreshold)
    spec = rd.parse("loss squared\npenalty soft_threshold(2)")
    assert rd.parse(str(spec)) == spec
    fit = rd.fit(spec, X, y)
    assert fit.score(X, y) > 0.95
    fit.save(tmp_path / "own.model")
    del REGISTRY["term"]["soft_threshold"]
    loaded = rd.load(tmp_path / "own.model")
    np.testing.assert_array_equal(loaded.predict(X), fit.predict(X))
    assert "soft_threshold" in loaded.summary()


@pytest.mark.parametrize("atom", [L1(0.5), Groups(np.array([0, 0, 1, 1, 1]), np.array([0.1, 1.0]))])
def test_finite_differences_match_the_exact_curvature(atom):
    class ProxOnly:
        def prox(self, w, step):
            return atom.prox(w[None], step)[0]

    image, direction = np.random.default_rng(1).standard_normal((2, 2, 5))
    actual = Custom(ProxOnly()).compute_envelope_hessian(image, 0.7).apply(direction)
    np.testing.assert_allclose(actual, atom.compute_envelope_hessian(image, 0.7).apply(direction), atol=1e-6)


@pytest.mark.parametrize(
    ("extension", "name", "expected_message"),
    [
        (SoftThreshold, "l1", "own names"),
        (SoftThreshold, "fit", "own names"),
        (SoftThreshold, "penalty", "cannot be a name"),
        (SoftThreshold, "two words", "cannot be a name"),
        (create_variant(prox=None), None, "has no prox"),
        (create_variant(name="group"), None, "own names"),
        (type("Newton", (), {"solve": print}), None, "own solver names"),
    ],
)
def test_invalid_registration_is_rejected(extension, name, expected_message):
    with pytest.raises(rd.Error, match=expected_message):
        rd.register(extension, name)


@pytest.mark.parametrize(
    ("penalty", "term", "solver", "expected_message"),
    [
        (Ball, "ball", "auto", "missing"),
        (Ball, "ball(radios=1)", "auto", "did you mean 'radius'"),
        (Ball, "ball(-1)", "auto", "2:13: ball: .*must be positive"),
        (Ball, "ball(1)", "cvxpy", "no CVXPY form"),
        (create_variant(prox=lambda self, w, step: w[1:]), "variant", "auto", "shape of w"),
        (create_variant(prox=lambda self, w, step: w * np.nan), "variant", "auto", "NaN"),
    ],
)
def test_invalid_plugin_use_is_rejected(penalty, term, solver, expected_message):
    rd.register(penalty)
    with pytest.raises(rd.Error, match=expected_message):
        rd.fit(rd.parse(f"loss squared\npenalty 1 * {term}"), X, y, solver=solver)


def test_correct_penalties_pass_the_check():
    for penalty in SoftThreshold, SoftThreshold(1e-3), SoftThreshold(0), Ball(2), TraceNorm():
        assert rd.check_penalty(penalty) is None
    assert rd.check_penalty(SoftThreshold(np.arange(5.0)), size=5) is None


@pytest.mark.parametrize(
    ("penalty", "expected_message"),
    [
        (create_variant(prox=lambda self, w, step: w - np.clip(w, -1, 1)), "does not minimize"),
        (create_variant(prox=lambda self, w, step: w - np.clip(w, -1.02 * step, 1.02 * step)), "does not minimize"),
        (create_variant(prox=lambda self, w, step: w * (np.abs(w) > step)), "does not minimize"),
        (create_variant(prox=lambda self, w, step: np.maximum(w - step, 0)), "does not minimize"),
        (create_variant(prox=lambda self, w, step: w), "does not minimize"),
        (create_variant(prox=lambda self, w, step: 0 * w), "does not minimize"),
        (create_variant(value=lambda self, w: np.sqrt(np.abs(w)).sum()), "not convex"),
        (create_variant(value=lambda self, w: np.abs(w)), "one number"),
        (create_variant(value=lambda self, w: 0 if w.min() >= 0 else np.inf), "infinite"),
        (create_variant(prox=lambda self, w, step: None), "shape of w"),
        (SoftThreshold(np.ones(7)), "size="),
        (Ball, "cannot instantiate Ball"),
    ],
)
def test_incorrect_penalties_fail_the_check(penalty, expected_message):
    with pytest.raises(rd.Error, match=expected_message):
        rd.check_penalty(penalty)


class GradientDescent:
    def solve(self, problem, tol, start):
        risk = problem.risk
        point = risk.start()
        for _ in range(self.steps):
            point = point - 0.4 * risk.correlate(risk.slopes(risk.predict(point)))
        return point


def test_plugin_solver_result_is_certified():
    solver = rd.register(GradientDescent())
    spec = rd.parse("loss squared")
    solver.steps = 300
    fit = rd.fit(spec, X, y, solver="gradient_descent")
    assert (fit.solver, fit.converged) == ("gradient_descent", True)
    np.testing.assert_allclose(fit.coef, np.linalg.lstsq(np.c_[X, np.ones(40)], y)[0][:8], atol=1e-6)
    assert rd.fit(spec, X, y, solver="native").solver != "gradient_descent"
    solver.steps = 2
    with pytest.warns(rd.ConvergenceWarning):
        unconverged = rd.fit(spec, X, y, solver="gradient_descent")
    assert unconverged.gap >= 1 - fit.objective / unconverged.objective - 1e-9


def test_entry_points_load_and_a_broken_one_only_warns(tmp_path, monkeypatch):
    (tmp_path / "flat_plugin.py").write_text(
        "class Flat:\n    def value(self, w): return 0.0\n    def prox(self, w, step): return w\n"
    )
    (package := tmp_path / "flat_plugin-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: flat_plugin\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[regdsl.plugins]\nbroken = flat_plugin:Absent\nlevel = flat_plugin:Flat\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    load_plugins.cache_clear()
    with pytest.warns(UserWarning, match="'broken'.*did not load"):
        load_plugins()
    assert str(rd.parse("loss squared\npenalty level")).endswith("penalty level\n")
