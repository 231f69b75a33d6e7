"""The active learner, against the formulas of Zhang (2010) written as loops."""

import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import regdsl as rd
from regdsl.api.active.scoring import STRATEGIES
from regdsl.training.trainer import Trainer

SPEC = rd.parse("loss logistic\npenalty 0.05 * l2")
# Labels 0 and 1 imply 2 and exclude each other; label 3 is independent.
GRAPH = nx.DiGraph([(0, 2), (1, 2), (0, 1, {"kind": "excludes"})])
IMPLICATIONS = {(0, 1): [(2, 1), (1, 0)], (1, 1): [(2, 1), (0, 0)], (2, 0): [(0, 0), (1, 0)]}


def generate_taxonomy(rows, known=0, seed=0):
    X = np.random.default_rng(seed).standard_normal((rows, 4))
    parent = X[:, 0] > -0.3
    truth = np.column_stack([parent & (X[:, 1] > 0.3), parent & (X[:, 1] < -0.3), parent, X[:, 2] > 0]) * 1.0
    return X, truth, np.where(np.arange(rows)[:, None] < known, truth, np.nan)


def answer_queries(learner, truth, count):
    questions = learner.ask(count)
    for row, label in questions:
        learner.tell(row, label, truth[row, label])
    return questions


@pytest.mark.parametrize(
    ("strategy", "reward", "implications"),
    [
        ("voi", lambda p: -np.log2(p), IMPLICATIONS),
        ("voi_zero_one", lambda p: p < 0.5, IMPLICATIONS),
        ("entropy", lambda p: -np.log2(p), {}),
        ("least_confidence", lambda p: p < 0.5, {}),
    ],
)
def test_scores_equal_value_of_information(strategy, reward, implications):
    X, truth, Y = generate_taxonomy(50, known=25)
    Y[25:35, 2] = truth[25:35, 2]
    learner = rd.ActiveLearner(SPEC, X, Y, GRAPH, strategy)
    positive = learner.fit().predict_proba(X)
    known = ~np.isnan(learner.Y)
    probability = np.stack([1 - positive, positive], axis=2)
    expected = np.where(known, np.nan, 0.0)
    for row, label, value in itertools.product(range(50), range(4), (0, 1)):
        outcomes = [(label, value), *implications.get((label, value), [])]
        rewards = [
            reward(probability[row, other, other_value]) for other, other_value in outcomes if not known[row, other]
        ]
        expected[row, label] += probability[row, label, value] * sum(rewards)
    np.testing.assert_allclose(learner.scores(), expected, atol=0.02)
    ((row, label),) = learner.ask(1)
    assert expected[row, label] == pytest.approx(np.nanmax(expected), abs=0.02)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_labels_are_learned_without_repeated_queries(strategy):
    X, truth, Y = generate_taxonomy(12)
    learner = rd.ActiveLearner(SPEC, X, Y, GRAPH, strategy)
    asked = []
    while True:
        before = learner.Y
        if not (batch := answer_queries(learner, truth, 7)):
            break
        assert all(np.isnan(before[query]) for query in batch)
        related = [row for row, label in batch if label < 3]
        assert len(set(related)) == len(related)
        asked += batch
    assert len(set(asked)) == len(asked) < truth.size
    assert (truth == learner.Y).all()
    assert np.isnan(Y).all()


def test_labels_are_queried_round_robin():
    X, truth, Y = generate_taxonomy(200, known=30)
    Y[:30, 3] = 0
    learner = rd.ActiveLearner(SPEC, X, Y, GRAPH, "voi")
    assert np.bincount([answer_queries(learner, truth, 1)[0][1] for _ in range(8)]).tolist() == [2, 2, 2, 2]


def test_skipped_and_pending_queries_are_not_repeated():
    X, _, Y = generate_taxonomy(3)
    learner = rd.ActiveLearner(SPEC, X, Y, GRAPH)
    learner.tell(0, 3, None)
    first = learner.ask(2)
    second = learner.ask(np.int64(3))
    assert sorted(row for row, label in first + second if label < 3) == [0, 1, 2]
    rest = [query for _ in range(5) for query in learner.ask(20)]
    assert sorted([*first, *second, *rest, (0, 3)]) == list(itertools.product(range(3), range(4)))


def test_invalid_answer_raises_and_changes_nothing():
    X, _, Y = generate_taxonomy(5)
    learner = rd.ActiveLearner(SPEC, X, pd.DataFrame(Y, columns=list("abcd")), nx.DiGraph(["ab", "bc"]))
    learner.tell(1, "a", True)
    learner.tell(1, "d", 0)
    learner.tell(1, "c", 1)
    before = learner.Y
    assert before[1].tolist() == [1, 1, 1, 0]
    for arguments, message in [
        ((1, "c", 0), "contradicts earlier ones.*b -> c"),
        ((1, "d", 1), "contradicts the earlier no"),
        ((1, "e", 1), "no label 'e'"),
        ((5, "a", 1), "from 0 to 4"),
        ((2, "a", "yes"), "value must be"),
        ((2, "a", 0.5), "value must be"),
    ]:
        with pytest.raises(rd.Error, match=message):
            learner.tell(*arguments)
        np.testing.assert_array_equal(learner.Y, before)


def test_only_ask_refits_and_uses_warm_start(monkeypatch):
    starts = []
    original_init = Trainer.__init__

    def spy(self, spec, data, settings, start=None):
        starts.append(start is not None)
        original_init(self, spec, data, settings, start)

    monkeypatch.setattr(Trainer, "__init__", spy)
    X, truth, Y = generate_taxonomy(60, known=20)
    learner = rd.ActiveLearner(SPEC, X, Y)
    answer_queries(learner, truth, 5)
    assert starts == [False]
    learner.ask(2)
    learner.ask(2)
    assert starts == [False, True]


def test_co_testing_scores_cross_entropy_between_views():
    X, _, Y = generate_taxonomy(60, known=30)
    views = [X[:, :2], X[:, 1:]]
    learner = rd.ActiveLearner([SPEC, SPEC], views, Y[:, 2], strategy="voi")
    p, q = (fit.predict_proba(view) for fit, view in zip(learner.fit(), views, strict=True))
    expected = -sum((a * np.log2(b)).sum(axis=1) for a in (p, q) for b in (p, q)) / 4
    np.testing.assert_allclose(learner.scores()[30:], expected[30:], atol=0.02)


@pytest.mark.filterwarnings("ignore::regdsl.DataWarning")
@pytest.mark.parametrize("text", ["loss logistic\npenalty l2", "loss hinge\npenalty 0.1 * l2"])
def test_tuned_and_hinge_specs_work_without_initial_labels(text):
    X, truth, Y = generate_taxonomy(100)
    learner = rd.ActiveLearner(rd.parse(text), sp.csr_array(X), Y, GRAPH)
    with pytest.raises(rd.Error, match="both a yes and a no"):
        learner.fit()
    for count in 4, 8, 30, 30:
        assert len(answer_queries(learner, truth, count)) == count
        fit = learner.fit()
    assert np.mean(fit.predict(X) == truth) > 0.8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"strategy": "entopy"}, "entropy"),
        ({"spec": rd.parse("loss squared")}, "yes/no"),
        ({"Y": np.full((5, 2), 2)}, "row 0, column 0 has 2"),
        ({"Y": np.zeros((4, 2))}, "5 rows"),
        ({"spec": [SPEC] * 3, "X": [np.eye(5)] * 2}, "one spec for each"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    with pytest.raises(rd.Error, match=message):
        rd.ActiveLearner(**{"spec": SPEC, "X": np.eye(5), "Y": np.zeros((5, 2)), **overrides})


def test_learning_curves_share_start_and_auto_beats_random():
    X, truth, _ = generate_taxonomy(300)
    X_test, test_truth, _ = generate_taxonomy(300, seed=1)
    curves = rd.learning_curves(
        SPEC, X, truth, X_test, test_truth, GRAPH, strategies=["auto", "random"], questions=45, points=2, runs=4
    )
    assert curves.questions.tolist() == [0, 20, 45]
    assert (curves.auc["auto"][:, 0] == curves.auc["random"][:, 0]).all()
    assert curves.auc["auto"][:, -1].mean() > curves.auc["random"][:, -1].mean() > curves.auc["random"][:, 0].mean()
    assert [line.get_label() for line in curves.plot().axes[0].lines] == ["auto", "random"]
    assert str(curves).splitlines()[0] == "| questions | 0 | 20 | 45 |"
