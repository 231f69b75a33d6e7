import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.decomposition import KernelPCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler

import regdsl as rd


def generate_data(n, seed=0):
    X = np.random.default_rng(seed).normal(size=(n, 3)) + 0.5
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2]


def fit_spec(text, X, y, **inputs):
    return rd.fit(rd.parse(f"loss squared\n{text}", **inputs), X, y, solver="native")


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("kernel", "settings"),
    [
        ("rbf(gamma=0.3)", {"kernel": "rbf", "gamma": 0.3}),
        ("poly(2, gamma=0.5, coef0=2)", {"kernel": "poly", "degree": 2, "gamma": 0.5, "coef0": 2}),
        ("linear", {"kernel": "linear"}),
    ],
)
def test_l2_is_kernel_ridge(kernel, settings, convert, standardize):
    (X, y), (X_test, _) = generate_data(40), generate_data(10, seed=1)
    options = f"option intercept=false\noption standardize={standardize}"
    model = fit_spec(f"kernel {kernel}\npenalty 0.01 * l2\n{options}", convert(X), y)
    scaler = StandardScaler(with_mean=standardize and kernel != "linear", with_std=standardize).fit(X)
    expected = KernelRidge(0.01 * 40, **settings).fit(scaler.transform(X), y).predict(scaler.transform(X_test))
    for rows in X_test, sp.csr_array(X_test):
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-5)


@pytest.mark.parametrize("unlabeled", [False, True])
def test_projection_onto_kernel_pca_has_its_representer_form(unlabeled):
    (X, y), (X_test, _), (U, _) = generate_data(30), generate_data(10, seed=1), generate_data(50, seed=2)
    reduction, inputs = ("pca(4, on=U)", {"U": U}) if unlabeled else ("pca(4)", {})
    model = fit_spec(f"kernel rbf(0.3)\npenalty 0.1 * project({reduction})\noption intercept=false", X, y, **inputs)
    source = U if unlabeled else X
    components = KernelPCA(4, kernel="rbf", gamma=0.3).fit(source)
    axes = components.eigenvectors_ / np.sqrt(components.eigenvalues_)

    def compute_augmented_kernel(A):
        scores, training_scores = (rbf_kernel(rows, source, gamma=0.3) @ axes for rows in (A, X))
        return rbf_kernel(A, X, gamma=0.3) + scores @ training_scores.T / 0.05

    expected = compute_augmented_kernel(X_test) @ np.linalg.solve(
        compute_augmented_kernel(X) + 0.1 * 30 * np.eye(30), y
    )
    np.testing.assert_allclose(model.predict(X_test), expected, atol=1e-5)


@pytest.mark.parametrize("reduction", ["pls(2)", "discriminant(1)", "lpp(4)", "lpp(4, orthogonal=true)"])
def test_kernel_reductions_separate_rings(reduction):
    rng = np.random.default_rng(0)
    is_outer = np.arange(120) % 2
    angle = rng.uniform(0, 7, 120)
    X = (1 + 2 * is_outer[:, None]) * np.c_[np.cos(angle), np.sin(angle)] + rng.normal(0, 0.1, (120, 2))
    model = rd.fit(
        rd.parse(f"loss logistic\nkernel rbf(0.5)\npenalty 0.01 * project({reduction})"), X[:80], is_outer[:80]
    )
    np.testing.assert_array_equal(model.predict(X[80:]), is_outer[80:])


def test_nystrom_keeps_a_sample_and_saves(tmp_path):
    (X, y), (X_test, y_test) = generate_data(12_000), generate_data(200, seed=1)
    with pytest.raises(rd.Error, match="nystrom"):
        fit_spec("kernel rbf\npenalty 1e-6 * l2", X, y)
    model = fit_spec("kernel rbf(nystrom=100)\npenalty 1e-6 * l2", X, y)
    assert model.coef.shape == (100,)
    assert np.mean((model.predict(X_test) - y_test) ** 2) < 0.01 * y_test.var()
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(rd.load(tmp_path / "model").predict(X_test), model.predict(X_test))


def test_repeated_rows_change_nothing():
    X, y = generate_data(20)
    once, twice = (fit_spec("kernel rbf\npenalty 0.01 * l2", np.tile(X, (k, 1)), np.tile(y, k)) for k in (1, 2))
    np.testing.assert_allclose(twice.predict(X + 0.1), once.predict(X + 0.1), atol=1e-6)


@pytest.mark.parametrize("reduction", ["select([0])", "cluster(2)", "cca([1, 2], 1)", "topics(2)", "[[1, 0, 0]]"])
def test_reductions_of_columns_are_rejected(reduction):
    with pytest.raises(rd.Error, match="kernel"):
        fit_spec(f"kernel rbf\npenalty 1 * project({reduction})", *generate_data(3))
