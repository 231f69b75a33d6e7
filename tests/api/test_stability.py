"""`stability_selection`, against scikit-learn's exact lasso path."""

from itertools import islice

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, lars_path
from sklearn.preprocessing import scale

import regdsl as rd
from regdsl.api.evaluation.stability import _iter_halves
from regdsl.training.binding import bind_data

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.standard_normal((80, 32))).add_prefix("g")
Y = (X["g3"] - X["g7"] + 0.7 * RNG.standard_normal(80)).to_numpy()


def create_spec(penalty):
    return rd.parse(f"loss squared\npenalty {penalty}")


def list_halves(count, **per_row):
    return list(islice(_iter_halves(create_spec("l1"), bind_data(create_spec("l1"), X, Y, **per_row)), count))


def test_frequencies_are_those_of_the_first_variables_on_the_lasso_path():
    stability = rd.stability_selection(create_spec("l1"), X, Y, 20)
    counts = np.zeros(32)
    for rows in list_halves(20):
        counts[lars_path(scale(X.to_numpy()[rows]), Y[rows] - Y[rows].mean(), max_iter=4, method="lasso")[1]] += 1
    assert_allclose([stability.frequencies[name] for name in X], counts / 20, atol=0.051)
    assert set(stability.selected) == {"g3", "g7"}
    assert stability.false_selection_bound == pytest.approx(1)
    assert "2 of 32 variables" in str(stability)
    assert [bar.get_width() for bar in stability.plot().axes[0].patches[:5]] == list(stability.frequencies.values())[:5]


def test_given_strength_is_fitted_once_on_each_half():
    stability = rd.stability_selection(create_spec("0.2 * l1"), X, Y, 6)
    expected = np.mean([Lasso(0.2, tol=1e-10).fit(X.iloc[rows], Y[rows]).coef_ != 0 for rows in list_halves(6)], axis=0)
    assert_allclose([stability.frequencies[name] for name in X], expected)


def test_halves_are_complementary_and_keep_groups():
    groups = np.arange(80) // 4
    first, second = list_halves(2, groups=groups)
    assert sorted([*first, *second]) == list(range(80))
    assert not set(groups[first]) & set(groups[second])


def test_selection_is_by_variable_in_any_units_and_beside_unpenalized_ones():
    table = X.assign(g3=X["g3"] / 1000, color=np.resize(list("abcd"), 80))
    y = Y + 4 * (table["color"] == "a") + X["g0"]
    stability = rd.stability_selection(create_spec('group(columns=all_except(["g0"])) + 0.01 * l2'), table, y, 8)
    assert stability.forced == ("g0",)
    assert set(stability.selected) == {"g0", "g3", "g7", "color"}


@pytest.mark.parametrize(
    ("penalty", "arguments", "message"),
    [
        ("0.1 * l2", {"resamples": 2}, "keeps every variable"),
        ("0.1 * l1", {"max_selected": 3}, "without a strength"),
        ("l1", {"threshold": 0.5}, "above 0.5"),
        ("l1", {"resamples": 1.5}, "at least 2"),
        ("l2\nkernel rbf", {}, "kernel"),
    ],
)
def test_invalid_argument_is_rejected(penalty, arguments, message):
    with pytest.raises(rd.Error, match=message):
        rd.stability_selection(create_spec(penalty), X, Y, **arguments)


def test_words_of_a_text_are_selected_one_by_one():
    rng = np.random.default_rng(1)
    words = np.array([f"w{index}" for index in range(20)])
    has_word = rng.random((80, 20)) < 0.4
    documents = {"note": [" ".join(words[row]) for row in has_word]}
    spec = rd.parse('feature text("note")\nloss squared\npenalty l1')
    stability = rd.stability_selection(
        spec, documents, has_word[:, 7] + 0.1 * rng.standard_normal(80), 10, max_selected=1
    )
    assert stability.selected == ["w7"]
    assert set(stability.frequencies) == set(words)
