import numpy as np
import pandas as pd
import pytest

import regdsl as rd

rng = np.random.default_rng(0)
NAMES = list("abcd")
TASKS = ["east", "north", "west"]
X = pd.DataFrame(rng.normal(size=(60, 4)), columns=NAMES)
y = rng.normal(size=60)
task = TASKS * 20
WEIGHTS = pd.Series([0.0, 0.01, 0.02, 3], NAMES)
ROWS = pd.DataFrame(rng.normal(size=(2, 4)), columns=NAMES)


def create_covariance(names):
    return pd.DataFrame(np.cov(rng.normal(size=(len(names), 9))), names, names)


def fit_coefficients(line, value, X=X):
    spec = rd.parse(f"loss squared\npenalty 0.1 * l2\n{line}", V=value)
    return rd.fit(spec, X, y, task=task, solver="native").coef


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("penalty 0.1 * l1(V)", WEIGHTS),
        ("penalty 0.05 * group(V)", pd.Series(list("xxxy"), NAMES)),
        ("penalty 0.1 * compress(V, l1)", ROWS),
        ("penalty 1 * project(V)", ROWS),
        ("penalty 1 * project(select(V))", WEIGHTS > 1),
        ("penalty 1 * prior(V)", create_covariance(NAMES)),
        ("penalty 1 * matrix_normal(tasks=V, features=identity)", create_covariance(TASKS)),
        ("penalty 1 * shared(1, weights=V)", pd.Series([0.1, 1, 5], TASKS)),
        ("require bounds(V)", WEIGHTS),
        ("require linear(V, -1)", ROWS),
    ],
)
def test_inputs_are_aligned_by_label(line, value):
    is_square = value.ndim == 2 and value.shape[0] == value.shape[1]
    reversed_order = value.iloc[::-1] if value.ndim == 1 else value.iloc[:: -1 if is_square else 1, ::-1]
    assert fit_coefficients(line, reversed_order) == pytest.approx(fit_coefficients(line, value.to_numpy()), abs=1e-6)


def test_reused_spec_is_aligned_with_the_columns_of_each_fit():
    spec = rd.parse("loss squared\npenalty 1 * l2(c) + 1 * project(pca(1, on=U))", c=WEIGHTS, U=X)
    original_order, reversed_order = (rd.fit(spec, frame, y, solver="native").coef for frame in (X, X[NAMES[::-1]]))
    assert reversed_order[::-1] == pytest.approx(original_order, abs=1e-6)


def test_partially_matching_labels_are_rejected():
    with pytest.raises(rd.Error, match="but not 'a'"):
        fit_coefficients("penalty 0.1 * l1(V)", WEIGHTS.rename({"a": "other"}))
