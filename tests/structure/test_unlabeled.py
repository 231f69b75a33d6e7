import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

import regdsl as rd
from regdsl.structure.reductions import auxiliary

WORD_COUNT = 240


def generate_documents(n, seed):
    """Return short documents, most of whose words come from the sixty of their class."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 4
    return sp.csr_array(rng.poisson(np.where(np.arange(WORD_COUNT) // 60 == y[:, None], 0.15, 0.01)), dtype=float), y


U, _ = generate_documents(1000, 0)


def fit_spec(term, X, y, loss="modified_huber", **inputs):
    return rd.fit(rd.parse(f"loss {loss}\npenalty 0.1 * {term}", **inputs), X, y, solver="native")


@pytest.mark.parametrize(
    "term",
    [
        "project(aso(U, 3))",
        "project(aso(U, 3, neighbours=10))",
        "project(aso(U, 6, aux=predicted))",
        "project(aso(U, 6, aux=top_k(2)))",
        "project(aso(U, 6, aux=confidence))",
        "prior(semantic(U, topics=4, rounds=3))",
    ],
)
def test_unlabeled_rows_improve_accuracy_and_the_model_saves(term, tmp_path):
    (X, y), (X_test, y_test) = generate_documents(12, 1), generate_documents(400, 2)
    model = fit_spec(term, X, y, U=U)
    assert np.mean(model.predict(X_test) == y_test) > np.mean(fit_spec("l2", X, y).predict(X_test) == y_test) + 0.05
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(rd.load(tmp_path / "model").predict(X_test), model.predict(X_test))


@pytest.mark.parametrize("as_function", [False, True])
def test_custom_problems_give_the_singular_vectors_of_their_predictors(as_function):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 10))
    targets = rows @ rng.normal(size=(10, 2)) @ rng.normal(size=(2, 7)) + 0.1 * rng.normal(size=(300, 7))
    aux = (lambda U: targets) if as_function else targets
    model = fit_spec("project(aso(U, 2, aux=T))", rows[:20], targets[:20, 0], "squared", U=rows, T=aux)
    predictors = Ridge(0.003 * rows.var(axis=0).sum() * 300).fit(rows, targets / targets.std(axis=0)).coef_
    expected = np.linalg.svd(predictors)[2][:2]
    assert scipy.linalg.subspace_angles(model.structure["reduction"].T, expected.T).max() < 1e-5


def test_each_view_is_predicted_from_the_other():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 7)) + rng.normal(size=(300, 7))
    predictors = np.zeros((7, 7))
    for masked, unmasked in (slice(3), slice(3, 7)), (slice(3, 7), slice(3)):
        ridge = Ridge(0.003 * rows[:, unmasked].var(axis=0).sum() * 300)
        predictors[masked, unmasked] = ridge.fit(rows[:, unmasked], rows[:, masked] / rows[:, masked].std(axis=0)).coef_
    model = fit_spec("project(aso(U, 3, views=[3, 4]))", rows[:20], rows[:20, 0], "squared", U=rows)
    expected = np.linalg.svd(predictors)[2][:3]
    assert scipy.linalg.subspace_angles(model.structure["reduction"].T, expected.T).max() < 1e-5


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(2, 6), st.integers(1, 12))
def test_average_neighbors_matches_a_brute_force_search(row_count, width, neighbor_count):
    points = normalize(np.random.default_rng(row_count).normal(size=(row_count, width)))
    nearest = np.argsort(cdist(points, points))[:, : min(neighbor_count, -(-row_count // 20))]
    np.testing.assert_allclose(
        auxiliary.average_neighbors(points, neighbor_count), points[nearest].mean(axis=1), atol=0.01
    )


def test_neighbors_are_tuned_only_beside_a_tuned_strength():
    X, y = generate_documents(20, 1)
    assert not fit_spec("project(aso(U, 3))", X, y, U=U).chosen
    spec = rd.parse("loss squared\nR = aso(U, 3)\npenalty tune(0.1, 1) * project(R, shrink=0.05)", U=U)
    model = rd.fit(spec, X, y)
    assert model.cv["aso.neighbours"].values.tolist() == [0, 30]
    np.testing.assert_allclose(rd.fit(rd.parse(model.spec, U=U), X, y).coef, model.coef, atol=1e-4)


def test_top_classes_and_confidence_are_encoded_as_indicators():
    scores = np.array([[3.0, 2, 1], [2, 4, 1], [1, 2, 3], [5, 0, -1]])
    assert auxiliary.encode_top_classes(scores, 2).toarray().tolist() == [[1, 0], [1, 0], [0, 1], [1, 0]]
    confident = auxiliary.encode_confident_classes(scores, scores == scores.max(axis=1, keepdims=True), 1)
    assert confident.toarray()[:, 0].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(("aux", "solves"), [("masked", {2}), ("predicted", range(13, 40))])
def test_only_problems_that_use_labels_are_solved_again(aux, solves, monkeypatch):
    calls = []
    solve = auxiliary.compute_shared_directions
    monkeypatch.setattr(auxiliary, "compute_shared_directions", lambda *given: calls.append(1) or solve(*given))
    spec = rd.parse(f"loss modified_huber\npenalty tune(0.1, 1) * project(aso(U, 3, aux={aux}))", U=U)
    for seed in 1, 2:
        rd.fit(spec, *generate_documents(20, seed))
    assert len(calls) in solves


@pytest.mark.parametrize("method", ["nmf", "lda"])
def test_semantic_is_the_prior_of_its_word_correlation(method, tmp_path):
    X, y = generate_documents(20, 1)
    frame = pd.DataFrame(X.toarray(), columns=[f"w{k}" for k in range(WORD_COUNT)])
    model = fit_spec(f"prior(semantic(U, topics=4, rounds=2, method={method}))", frame, y, "squared", U=U[:400])
    model.save(tmp_path / "model")
    words = rd.load(tmp_path / "model").structure["word_correlation"]
    covariance = 0.8 * np.eye(WORD_COUNT) + 0.2 * words.factors @ words.factors.T
    np.testing.assert_allclose(covariance.diagonal(), 1, atol=1e-6)
    np.testing.assert_allclose(model.coef, fit_spec("prior(C)", frame, y, "squared", C=covariance).coef, atol=1e-5)
    assert words.most_correlated("w70", 5) == words.most_correlated(70, 5)
    nearest = np.array([int(words.most_correlated(k, 1)[0][0][1:]) for k in range(WORD_COUNT)])
    assert np.mean(nearest // 60 == np.arange(WORD_COUNT) // 60) > 0.9
    assert (nearest != np.arange(WORD_COUNT)).all()
    with pytest.raises(rd.Error, match="no word 'v70'"):
        words.most_correlated("v70")


@pytest.mark.parametrize(
    ("term", "inputs", "message"),
    [
        ("project(aso(U, 2))", {"U": U[:, :10]}, "have 10 features"),
        ("project(aso(U, 2, aux=top_k(4)))", {"U": U}, "less than the number of classes"),
        ("project(aso(U, 2, aux=T))", {"U": U, "T": np.eye(3)}, "each of the 1,000 unlabelled rows"),
        ("project(aso(U, 2, aux=maskd))", {"U": U}, "masked"),
        ("prior(semantic(U))", {"U": -U}, "never negative"),
        ("prior(semantic(U))", {"U": 0 * U}, "empty"),
        ("prior(semantic(U, topics=1))", {"U": U}, "at least 2"),
    ],
)
def test_errors_name_their_cause(term, inputs, message):
    with pytest.raises(rd.Error, match=message):
        fit_spec(term, *generate_documents(8, 1), **inputs)
