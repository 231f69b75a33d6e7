"""Active learning on a column of classes, with and without a taxonomy."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import regdsl as rd

X, CODES = load_iris(return_X_y=True)
CLASSES = np.array(["cat", "dog", "oak"])[CODES]
SPEC = rd.parse("loss multinomial\npenalty 0.01 * l2")
TAXONOMY = nx.DiGraph([("cat", "animal"), ("dog", "animal"), ("oak", "plant"), ("animal", "life"), ("plant", "life")])


def keep_every(step):
    return pd.Series(np.where(np.arange(len(X)) % step, None, CLASSES), name="kind")


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1, max_size=9), st.data())
def test_answer_fills_exactly_the_labels_that_all_its_classes_share(pairs, data):
    graph = nx.DiGraph((f"n{min(pair)}", f"n{max(pair) + 1}") for pair in pairs)
    classes = sorted({"other", *(node for node in graph if not graph.in_degree(node))})
    learner = rd.ActiveLearner(SPEC, X[:2], [None, None], graph, classes=classes)
    answer = data.draw(st.sampled_from(learner.labels))
    learner.tell(0, "class", answer)
    holding = [{name, *(nx.descendants(graph, name) if name in graph else ())} for name in classes]
    possible = np.array([[label in labels for label in learner.labels] for labels in holding if answer in labels])
    assert_array_equal(learner.Y[0], np.where(possible.all(axis=0), 1, np.where(possible.any(axis=0), np.nan, 0)))
    assert np.isnan(learner.Y[1]).all()


def test_scores_follow_the_probabilities_of_scikit_learn():
    known = np.arange(len(X)) % 5 == 0
    reference = LogisticRegression(alpha=0.01 * known.sum(), tol=1e-10, max_iter=1000).fit(X[known], CLASSES[known])
    probabilities = np.sort(reference.predict_proba(X[~known]))
    expected = {
        "auto": 1 - probabilities[:, 2] + probabilities[:, 1],
        "entropy": -np.sum(probabilities * np.log2(probabilities), axis=1),
        "least_confidence": 1 - probabilities[:, 2],
    }
    for strategy, values in expected.items():
        scores = rd.ActiveLearner(SPEC, X, keep_every(5), strategy=strategy).scores()
        assert_allclose(scores[~known], values, atol=0.03)
        assert np.isnan(scores[known]).all()


def test_loop_asks_each_row_once_and_fits_the_classes():
    learner = rd.ActiveLearner(SPEC, X, pd.Series([None] * len(X), name="kind"), TAXONOMY)
    assert learner.labels == ("cat", "dog", "oak", "animal", "plant")
    with pytest.raises(rd.Error, match="cross-validation needs"):
        learner.evaluate()
    learner.tell(0, "kind", "animal")
    learner.tell(1, "kind", None)
    rows = []
    for _ in range(4):
        for row, label in learner.ask(10):
            learner.tell(row, label, CLASSES[row].upper())
            rows.append(row)
    assert len({0, 1, *rows}) == 42
    rows.sort()
    assert_allclose(learner.fit().coef, rd.fit(SPEC, X[rows], CLASSES[rows]).coef, atol=2e-3)
    assert learner.fit().score(X, CLASSES) > 0.9
    assert_allclose(
        learner.evaluate().scores["spec"], rd.evaluate(SPEC, X[rows], CLASSES[rows], baselines=False).scores["spec"]
    )


@pytest.mark.parametrize(
    ("y", "classes", "expected"),
    [
        (np.array([2.0, 0.0, 10.0, np.nan]), None, (0, 2, 10)),
        ([0, 1, None, None], range(3), (0, 1, 2)),
        (pd.Series(["b", None, None, None], dtype=pd.CategoricalDtype(["b", "a"])), None, ("a", "b")),
    ],
)
def test_classes_come_from_values_declaration_or_argument(y, classes, expected):
    assert rd.ActiveLearner(SPEC, X[:4], y, classes=classes).labels == expected


def test_invalid_answer_changes_nothing():
    learner = rd.ActiveLearner(SPEC, X, keep_every(50), TAXONOMY)
    before = learner.Y
    for row, answer, message in [
        (1, "dgo", "not a class of 'kind'"),
        (0, "dog", "contradicts"),
        (0, "plant", "contra"),
    ]:
        with pytest.raises(rd.Error, match=message):
            learner.tell(row, "kind", answer)
    assert_array_equal(learner.Y, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"Y": ["cat", None, None]}, "two or more classes"),
        ({"classes": ["cat", "oak"]}, "row 1: 'dog' is not a class"),
        ({"classes": "cat,dog"}, "must be a list"),
        ({"Y": np.eye(3), "classes": ["a", "b"]}, "single column"),
        ({"constraints": nx.DiGraph([("cat", "pet", {"probability": 0.9})])}, "hard rules"),
        ({"constraints": nx.DiGraph([("cat", "c"), ("a", "b"), ("b", "a")])}, "cycle"),
        ({"constraints": nx.DiGraph([("oak", "plant")])}, "none of its classes"),
        ({"constraints": nx.DiGraph([("class", "cat")])}, "only target"),
    ],
)
def test_invalid_column_is_rejected(arguments, message):
    with pytest.raises(rd.Error, match=message):
        rd.ActiveLearner(**{"spec": SPEC, "X": X[:3], "Y": ["cat", "dog", None], **arguments})
