import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA, LatentDirichletAllocation
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import StandardScaler

import regdsl as rd
from regdsl.structure.reductions import ridge, weighted_design
from regdsl.structure.reductions.topic_models import DirichletTopics, FactorTopics
from regdsl.structure.reductions.weighted_design import WeightedDesign


def generate_table(n=60, p=8, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) @ rng.normal(size=(p, p)) + 2
    return X, X @ rng.normal(size=p) + rng.normal(size=n)


def generate_counts(n=60, seed=0):
    """Each row draws on one of three blocks of six words."""
    rng = np.random.default_rng(seed)
    block = np.arange(n) % 3
    return rng.poisson(3.0 * (np.arange(18) // 6 == block[:, None])).astype(float), block


def fit_spec(reduction, X, y, loss="squared", extra_lines="", sample_weight=None, **inputs):
    spec = rd.parse(f"loss {loss}\npenalty 0.5 * project({reduction})\n{extra_lines}", **inputs)
    return rd.fit(spec, X, y, sample_weight=sample_weight, solver="native")


def fit_directions(*arguments, **keywords):
    return fit_spec(*arguments, **keywords).structure["reduction"]


def assert_same_span(actual, expected, tolerance=1e-6):
    assert actual.shape == expected.shape
    assert scipy.linalg.subspace_angles(actual.T, expected.T).max() < tolerance


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(60, 8), (12, 30)])
def test_pca_and_pls_match_scikit_learn(convert, shape):
    X, y = generate_table(*shape)
    assert_same_span(fit_directions("pca(3)", convert(X), y), PCA(3).fit(X).components_)
    for targets in y, np.c_[y, X[:, 0] ** 2]:
        expected = PLSRegression(3, scale=False, tol=1e-20, max_iter=5000).fit(X, targets).x_rotations_.T
        assert_same_span(fit_directions("pls(3)", convert(X), targets), expected)


def test_projection_has_its_closed_form():
    X, y = generate_table()
    R = PCA(3).fit(X).components_
    centered = X - X.mean(axis=0)
    penalty = 0.5 * (np.eye(8) - R.T @ R / 1.05)
    expected = np.linalg.solve(centered.T @ centered / 60 + penalty, centered.T @ y / 60)
    np.testing.assert_allclose(fit_spec("pca(3)", X, y).coef, expected, atol=1e-5)


def test_within_pca_is_principal_component_regression():
    X, y = generate_table()
    scores = PCA(3).fit_transform(X)
    model = rd.fit(rd.parse("loss squared\nrequire within(pca(3))"), X, y)
    np.testing.assert_allclose(model.predict(X), Ridge(0).fit(scores, y).predict(scores), atol=1e-4)


def test_discriminant_matches_scikit_learn_and_stops_at_its_rank():
    X, y = generate_table(90)
    classes = np.digitize(y, np.quantile(y, [0.2, 0.6]))
    expected = LinearDiscriminantAnalysis(solver="eigen").fit(X, classes).scalings_.T
    assert_same_span(fit_directions("discriminant(5, ridge=1e-12)", X, classes, "logistic"), expected[:2])
    assert_same_span(fit_directions("discriminant(1, ridge=1e-12)", X, classes, "logistic"), expected[:1])


def test_lpp_solves_its_eigenproblem():
    X, y = generate_table()
    adjacency = kneighbors_graph(X, 5).toarray()
    adjacency = np.maximum(adjacency, adjacency.T)
    degrees = adjacency.sum(axis=1)
    Z = X - np.average(X, axis=0, weights=degrees)
    laplacian, scatter = Z.T @ (np.diag(degrees) - adjacency) @ Z, Z.T @ np.diag(degrees) @ Z
    expected = scipy.linalg.eigh(laplacian, scatter)[1].T
    assert_same_span(fit_directions("lpp(3)", X, y), expected[:3])
    first, second = fit_directions("lpp(2, orthogonal=true)", X, y)
    assert_same_span(first[None], expected[:1])
    # Where the quotient is least across the first direction, its gradient lies along that direction.
    gradient = (laplacian - (second @ laplacian @ second) / (second @ scatter @ second) * scatter) @ second
    assert_same_span(gradient[None], first[None])


def test_cca_of_two_views_is_classical_cca():
    X, y = generate_table(200)
    S = np.cov(X.T)
    within = scipy.linalg.block_diag(S[:3, :3], S[3:, 3:])
    expected = scipy.linalg.eigh(S - within, within)[1].T[-2:]
    assert_same_span(fit_directions("cca([3, 5], 2, ridge=1e-12)", X, y), expected)
    assert_same_span(fit_directions("cca([[0, 1, 2], [3, 4, 5, 6, 7]], 2, ridge=1e-12)", X, y), expected)


def test_cca_of_three_views_ignores_large_view_specific_noise():
    rng = np.random.default_rng(0)
    shared = rng.normal(size=500)
    X = rng.normal(size=(500, 6)) * [0.3, 3, 0.3, 3, 0.3, 3] + shared[:, None] * [1, 0, 1, 0, 1, 0]
    assert set(fit_spec("cca([2, 2, 2], 1)", X, shared).structure["strongest_features"][0][:3]) == {0, 2, 4}


def test_cluster_and_topics_find_planted_blocks():
    X, block = generate_counts()
    blocks = np.kron(np.eye(3), np.ones(6))
    assert_same_span(fit_directions("cluster(3)", sp.csr_array(X), block), blocks)
    for method in "nmf", "lda":
        strongest = fit_spec(f"topics(3, method={method})", X, block).structure["strongest_features"]
        assert {frozenset(k // 6 for k in words[:6]) for words in strongest} == {frozenset([k]) for k in range(3)}


def test_select_takes_indices_names_and_masks():
    X, y = generate_table(p=4)
    frame = pd.DataFrame(X, columns=list("abcd"))
    for features in "[1, 3]", '["d", "b"]', "[false, true, false, true]":
        np.testing.assert_array_equal(fit_directions(f"select({features})", frame, y), np.eye(4)[[1, 3]])


def test_strongest_features_are_reported_by_name():
    X, y = generate_table(p=4)
    frame = pd.DataFrame(X * [1, 1, 100, 1], columns=list("abcd"))
    assert fit_spec("pca(1)", frame, y).structure["strongest_features"][0][0] == "c"


@pytest.mark.parametrize("extra_lines", ["", "kernel rbf"])
def test_an_unlabeled_frame_is_encoded_like_the_data(extra_lines):
    X, y = generate_table(p=2)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 2, "c": ["no", "yes"] * 30})
    coded = pd.get_dummies(frame).to_numpy(float)
    by_name = fit_spec("pca(1, on=U)", frame, y, extra_lines=extra_lines, U=frame[list("cab")].assign(note="other"))
    assert by_name.objective == pytest.approx(
        fit_spec("pca(1, on=U)", coded, y, extra_lines=extra_lines, U=coded).objective
    )


@pytest.mark.parametrize("extra_lines", ["", "kernel rbf"])
@pytest.mark.parametrize("reduction", ["pca(2)", "pls(2)", "lpp(2)"])
def test_a_matrix_with_missing_targets_is_reduced_as_its_stacked_rows(reduction, extra_lines):
    X, _ = generate_table()
    rng = np.random.default_rng(1)
    Y = np.where(rng.random((60, 3)) < 0.4, np.nan, X @ rng.normal(size=(8, 3)) + [0, 20, 40])
    rows, task = np.nonzero(~np.isnan(Y))
    spec = rd.parse(f"loss squared\npenalty 0.5 * project({reduction})\n{extra_lines}")
    stacked = rd.fit(spec, X[rows], Y[rows, task], task=task, solver="native")
    assert stacked.objective == pytest.approx(rd.fit(spec, X, Y, solver="native").objective, rel=1e-5)


@pytest.mark.parametrize("reduction", ["pls(1)", "discriminant(1)"])
def test_tasks_of_opposite_signs_do_not_cancel(reduction):
    X = np.random.default_rng(0).normal(size=(400, 5))
    task = np.arange(400) % 2
    spec = rd.parse(f"loss logistic\npenalty 0.5 * project({reduction})")
    actual = rd.fit(spec, X, (X[:, 3] > 0) == task, task=task, solver="native").structure["reduction"]
    assert abs(actual[0, 3]) > 0.95


@pytest.mark.parametrize("reduction", ["pca(3)", "pls(3)", "lpp(3)", "cca([4, 4], 2)", "cluster(3)"])
def test_standardized_reductions_do_not_depend_on_units(reduction):
    X, y = generate_table()
    Z = StandardScaler().fit_transform(X)
    raw = Z * np.geomspace(0.01, 100, 8) + 5
    standardized = fit_spec(reduction, raw, y, extra_lines="option standardize=true")
    np.testing.assert_allclose(standardized.predict(raw), fit_spec(reduction, Z, y).predict(Z), atol=1e-4)


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from(["pca(3)", "pls(2)", "cca([4, 4], 2)"]))
def test_weights_act_like_repeated_rows(seed, reduction):
    X, y = generate_table(40, seed=seed)
    repeat_counts = np.random.default_rng(seed).integers(0, 4, 40)
    repeated = fit_directions(reduction, np.repeat(X, repeat_counts, axis=0), np.repeat(y, repeat_counts))
    assert_same_span(fit_directions(reduction, X, y, sample_weight=repeat_counts), repeated)


def test_training_rows_are_reduced_in_each_fold_and_unlabeled_rows_once(monkeypatch):
    (X, y), (U, _) = generate_table(50), generate_table(200, seed=1)
    sizes = []
    axes = WeightedDesign.compute_principal_axes
    monkeypatch.setattr(
        WeightedDesign, "compute_principal_axes", lambda rows, count: sizes.append(rows.shape[0]) or axes(rows, count)
    )
    rd.fit(rd.parse("loss squared\npenalty tune(0.1, 1) * project(pca(2), shrink=0.05)"), X, y)
    assert set(sizes) == {40, 50}
    sizes.clear()
    spec = rd.parse("loss squared\npenalty tune(0.1, 1) * project(pca(2, on=U), shrink=0.05)", U=U)
    for rows in slice(30), slice(None):
        assert_same_span(rd.fit(spec, X[rows], y[rows]).structure["reduction"], PCA(2).fit(U).components_)
    assert sizes == [200]


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(80, 20), (20, 80)])
def test_iterative_and_direct_linear_algebra_agree(convert, shape, monkeypatch):
    X, _ = generate_table(*shape)
    rng = np.random.default_rng(0)
    targets = rng.normal(size=(len(X), 70)) + 1
    weights = rng.integers(1, 4, len(X))
    scales = rng.uniform(0.5, 2, X.shape[1])
    rows = WeightedDesign.from_rows(convert(X), weights, scales)
    repeated = np.repeat(X / scales, weights, axis=0)
    expected = Ridge(0.1 * repeated.var(axis=0).sum() * len(repeated)).fit(X / scales, targets, weights).coef_.T
    np.testing.assert_allclose(ridge.solve_ridge(rows, convert(targets), 0.1), expected, atol=1e-10)
    for module in ridge, weighted_design:
        monkeypatch.setattr(module, "MAX_DIRECT_SIZE", 0)
    assert np.linalg.norm(ridge.solve_ridge(rows, convert(targets), 0.1) - expected) < 0.03 * np.linalg.norm(expected)
    assert_same_span(rows.compute_principal_axes(3)[1], PCA(3).fit(repeated).components_, 1e-4)


@pytest.mark.parametrize("reduction", ["pca(2)", "pls(2)", "lpp(2)", "cluster(2)", "cca([2, 2], 1)", "aso(U, 2)"])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_constant_rows_reduce_to_nothing(reduction, convert):
    X = convert(np.full((7, 4), 0.1))
    model = fit_spec(reduction, X, np.arange(7.0), **({"U": X} if "U" in reduction else {}))
    assert len(model.structure["reduction"]) == 0
    np.testing.assert_allclose(model.predict(X), 3, atol=1e-5)


def test_a_transformer_adds_scaled_features_and_is_not_modified():
    X, y = generate_table()
    sampler = RBFSampler(gamma=0.01, n_components=5, random_state=0)
    model = fit_spec("T", X, y, T=sampler)
    assert not hasattr(sampler, "random_weights_")
    psi = sampler.fit_transform(X)
    joined = np.c_[X, psi * np.sqrt((X**2).sum() / (psi**2).sum() / 0.05)]
    np.testing.assert_allclose(model.predict(X), Ridge(0.5 * 60).fit(joined, y).predict(joined), atol=1e-4)


def test_transformers_get_labels_and_a_seed_and_cannot_change_the_rows():
    X, y = generate_table()
    original = X.copy()
    classes = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    for transformer in LinearDiscriminantAnalysis(), RBFSampler(n_components=4), StandardScaler(copy=False):
        first, second = (fit_spec("T", X, classes, "logistic", T=transformer).decision_function(X) for _ in range(2))
        np.testing.assert_allclose(first, second)
    np.testing.assert_array_equal(X, original)


def test_a_frozen_transformer_is_not_fitted_again():
    X, y = generate_table()
    learned = PCA(2).fit(generate_table(seed=1)[0])
    components = learned.components_.copy()
    assert fit_spec("T", X, y, T=FrozenEstimator(learned)).structure["reduction_coef"].shape == (1, 2)
    np.testing.assert_array_equal(learned.components_, components)


def test_topic_features_match_independent_inference():
    from scipy.optimize import nnls

    X, _ = generate_counts()
    lda = LatentDirichletAllocation(3, random_state=0).fit(X)
    np.testing.assert_allclose(DirichletTopics(lda.exp_dirichlet_component_)(X), lda.transform(X), atol=1e-3)
    topics = np.random.default_rng(0).random((3, 18)) ** 3
    np.testing.assert_allclose(FactorTopics(topics)(X), [nnls(topics.T, x)[0] for x in X], atol=1e-6)


@pytest.mark.parametrize("reduction", ["pca(2)", "topics(3)", "topics(3, method=lda)"])
def test_models_save_and_load(reduction, tmp_path):
    X, block = generate_counts()
    model = fit_spec(reduction, sp.csr_array(X), block, "logistic")
    model.save(tmp_path / "model")
    np.testing.assert_allclose(rd.load(tmp_path / "model").decision_function(X[:5]), model.decision_function(X)[:5])


def test_a_foreign_transformer_is_not_saved(tmp_path):
    with pytest.raises(rd.Error, match="PCA"):
        fit_spec("T", *generate_table(), T=PCA(2)).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("reduction", "inputs", "message"),
    [
        ("pca(9)", {}, "8 features cannot be reduced to 9"),
        ("pca(2, on=U)", {"U": np.eye(3)}, "have 3 features, but the data has 8"),
        ("discriminant(1)", {}, "takes classes"),
        ("cca([3, 3], 1)", {}, "views is 6 wide"),
        ("cca([8], 1)", {}, "two or more"),
        ("cca([[0, 1], [1, 2]], 1)", {}, "one view only"),
        ("topics(2)", {}, "never negative"),
        ("select([8])", {}, "not a column number"),
        ("T", {"T": PCA(20)}, "PCA could not be fitted"),
        ("T", {"T": PCA}, "must be a reduction"),
    ],
)
def test_errors_name_their_cause(reduction, inputs, message):
    with pytest.raises(rd.Error, match=message):
        fit_spec(reduction, *generate_table(), **inputs)
