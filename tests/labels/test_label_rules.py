"""Rules between labels, against the enumeration of every assignment."""

import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import regdsl as rd
from regdsl.labels import component
from regdsl.labels.rule_set import RuleSet
from regdsl.language.rules import Rule

LABEL_COUNT = 6
BASE_SPEC = "loss logistic\npenalty 0.1 * l2\n"


def check_rules(rules, Y):
    holds = {
        "->": lambda Y: Y[:, 0] <= Y[:, 1],
        "<->": lambda Y: Y[:, 0] == Y[:, 1],
        "exclusive": lambda Y: Y.sum(axis=1) <= 1,
        "one_of": lambda Y: Y.sum(axis=1) == 1,
    }
    return np.all([np.ones(len(Y), bool), *(holds[r.relation](Y[:, list(r.labels)]) for r in rules)], axis=0)


def enumerate_assignments(rules):
    assignments = np.array(list(itertools.product([0, 1], repeat=LABEL_COUNT)))
    return assignments[check_rules(rules, assignments)]


def parse_rules(*lines):
    return rd.parse(BASE_SPEC + "".join(f"constraint {line}\n" for line in lines)).rules


def draw_labels(min_size, max_size):
    return st.lists(st.integers(0, LABEL_COUNT - 1), min_size=min_size, max_size=max_size, unique=True).map(tuple)


any_rules = st.lists(
    st.builds(Rule, st.sampled_from(["->", "->", "<->"]), draw_labels(2, 2))
    | st.builds(Rule, st.sampled_from(["exclusive", "one_of"]), draw_labels(2, 4)),
    min_size=1,
    max_size=5,
)


@pytest.mark.parametrize("has_tables", [True, False])
@settings(max_examples=80)
@given(any_rules)
def test_propagation_and_decisions_match_enumeration(has_tables, rules):
    with pytest.MonkeyPatch.context() as patch:
        if not has_tables:
            patch.setattr(component, "_MAX_CASES", 1)
        valid = enumerate_assignments(rules)
        rng = np.random.default_rng(0)
        if not valid.any(axis=0).all():
            with pytest.raises(rd.Error, match="contradict"):
                RuleSet(rules, range(LABEL_COUNT))
            return
        rule_set = RuleSet(rules, range(LABEL_COUNT))
        for signs in rng.choice([-1, 0, 0, 0, 1], (15, LABEL_COUNT)):
            consistent = valid[((2 * valid - 1) * signs >= 0).all(axis=1)]
            if not len(consistent):
                with pytest.raises(rd.Error, match="row 0 breaks"):
                    rule_set.fill_implied(signs[None])
                continue
            filled = rule_set.fill_implied(signs[None])[0]
            expected = 1 * consistent.all(axis=0) - ~consistent.any(axis=0)
            assert ((filled == expected) | ((filled == 0) & (not has_tables))).all()
        log_odds = rng.standard_normal((40, LABEL_COUNT))
        decided = rule_set.decide(log_odds)
        is_valid = check_rules(rules, 1 * (log_odds > 0))
        assert check_rules(rules, 1 * decided).all()
        assert (decided[is_valid] == (log_odds[is_valid] > 0)).all()
        if has_tables:
            assert (decided == valid[(log_odds @ valid.T).argmax(axis=1)]).all()


def test_conditioned_probabilities_are_marginals_over_valid_assignments():
    rules = parse_rules("one_of(0, 1, 2)", "3 -> 0", "4 -> 0", "exclusive(3, 4)")
    probabilities = np.random.default_rng(0).uniform(0.1, 0.9, (2, LABEL_COUNT))
    signs = np.zeros((2, LABEL_COUNT))
    signs[1, 3] = -1
    valid = enumerate_assignments(rules)
    weights = np.where(valid, probabilities[:, None], 1 - probabilities[:, None]).prod(axis=2)
    weights[1] *= valid[:, 3] == 0
    expected = weights @ valid / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        RuleSet(rules, range(LABEL_COUNT)).compute_marginals(probabilities, signs), expected, atol=1e-6
    )


def test_soft_rules_multiply_along_a_chain_and_fill_in_nothing():
    rule_set = RuleSet(parse_rules("a -> b @ 0.9", "b -> c", "exclusive(c, d) @ 0.5"), "abcd")
    np.testing.assert_allclose(rule_set.implication_probabilities[0], [1, 0.9, 0.9, 0, 0, 0, 0, 0.45], atol=1e-6)
    np.testing.assert_allclose(rule_set.implication_probabilities[3], [0, 0, 0, 1, 0.45, 0.5, 0.5, 0], atol=1e-6)
    assert rule_set.fill_implied(np.array([[1, 0, 0, 0], [1, -1, 0, 0]])).tolist() == [[1, 0, 0, 0], [1, -1, 0, 0]]


def test_a_contradiction_is_reported_with_its_chain_alone():
    with pytest.raises(rd.Error, match=r"'a' can never be yes: a -> b; b -> c; exclusive\(a, c\)") as error:
        RuleSet(parse_rules("d -> b", "a -> b", "b -> c", "exclusive(a, c)"), "abcd")
    assert "d -> b" not in str(error.value)


def test_a_graph_keeps_every_rule_on_one_pair():
    spec = rd.Spec(rules=parse_rules("a -> b @ 0.8", "a <-> b @ 0.6", "a -> b", "one_of(a, c, d)"))
    assert spec.graph.edges["a", "b"]["kind"] == "implies"
    assert "probability" not in spec.graph.edges["a", "b"]
    assert set(rd.Spec().constraint(spec.graph).rules) == set(spec.rules)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (nx.DiGraph([("a", "b", {"kind": "causes"})]), "'causes'"),
        (nx.DiGraph([("a", "b", {"probability": 2})]), "edge 'a' -> 'b'"),
        (nx.Graph([("a", "b")]), "DiGraph"),
        (nx.DiGraph(one_of=["a", "b"]), "list of sets"),
    ],
)
def test_bad_graphs_are_rejected(graph, message):
    with pytest.raises(rd.Error, match=message):
        rd.Spec().constraint(graph)


@pytest.fixture
def animals():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((80, 4))
    kind = rng.integers(0, 3, 80)
    return X, pd.DataFrame({"cat": kind == 0, "dog": kind == 1, "pet": kind < 2, "wild": kind == 2}).astype(float)


ANIMAL_SPEC = BASE_SPEC + "constraint cat -> pet\nconstraint dog -> pet\nconstraint one_of(cat, dog, wild)\n"


def test_a_fit_uses_implied_labels_and_its_saved_model_satisfies_the_rules(animals, tmp_path):
    X, Y = animals
    partial = Y.assign(pet=Y.pet.where(Y.wild == 1), wild=np.nan)
    fit = rd.fit(rd.parse(ANIMAL_SPEC), X, partial)
    np.testing.assert_allclose(fit.coef, rd.fit(rd.parse(BASE_SPEC), X, Y).coef, atol=1e-4)
    assert partial.wild.isna().all()
    fit.save(tmp_path / "model")
    extreme_rows = 5 * np.random.default_rng(1).standard_normal((300, 4))
    rules = parse_rules("0 -> 2", "1 -> 2", "one_of(0, 1, 3)")
    assert not check_rules(rules, 1 * (fit.decision_function(extreme_rows) > 0)).all()
    assert check_rules(rules, fit.predict(extreme_rows)).all()
    assert (rd.load(tmp_path / "model").predict(extreme_rows) == fit.predict(extreme_rows)).all()


def test_data_errors_name_their_cause(animals):
    X, Y = animals
    with pytest.raises(rd.Error, match=r"(?s)no label 'pett'.*'pet'"):
        rd.fit(rd.parse(BASE_SPEC + "constraint cat -> pett"), X, Y)
    with pytest.raises(rd.Error, match="matrix of yes/no labels"):
        rd.fit(rd.parse(ANIMAL_SPEC), X, Y.cat)
    Y.loc[7] = [1, 0, 0, 0]
    with pytest.raises(rd.Error, match="row 7 breaks the rule cat -> pet: 'cat' is yes and 'pet' is no"):
        rd.fit(rd.parse(ANIMAL_SPEC), X, Y)
