"""Fits, predictions and scores on Dask collections equal those in memory."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Lasso, LogisticRegression

import regdsl as rd

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")

ROWS = 1500
WIDTH = 12
MAX_PASSES = 40
rng = np.random.default_rng(0)
X = rng.standard_normal((ROWS, WIDTH)) * rng.uniform(0.5, 3, WIDTH) + 3 * rng.standard_normal(WIDTH)
X[:, 1:] += 0.5 * X[:, :-1]
signal = (X - X.mean(axis=0)) @ np.repeat([0, 0.4, -0.3], 4)
y_real = signal + rng.standard_normal(ROWS) + 100
y_binary = np.where(signal + rng.logistic(size=ROWS) > 1, "yes", "no")
y_multiclass = np.digitize(signal + rng.logistic(size=ROWS), [-1, 1])
counts = rng.poisson(np.exp(signal / 4 + 1))
y_missing = np.where(rng.random((ROWS, 2)) < 0.2, np.nan, np.c_[y_real, 2 * signal + rng.standard_normal(ROWS)])
task = rng.integers(0, 3, ROWS)
weights = rng.integers(0, 3, ROWS).astype(float)
X_LARGE_MEAN = sp.csr_array(X + 1e7 * (np.arange(WIDTH) == 5))
X_WIDE = sp.random_array((ROWS, 5000), density=0.004, rng=rng, format="csr")
y_wide = X_WIDE[:, :300] @ (6 * rng.standard_normal(300)) + rng.logistic(size=ROWS) > 0


def parse_spec(text):
    return rd.parse("loss " + text.replace("; ", "\n"))


def split_rows(values, block_size=400):
    return da.from_array(values, chunks=(block_size, *values.shape[1:]), asarray=False)


CASES = [
    ("squared; penalty 0.1 * l1", X, y_real, {}),
    ("squared; penalty 0.1 * l1", np.c_[X, X[:, 0], np.full(ROWS, 0.1)], y_real, {}),
    ("squared; penalty 0.1 * l1; option standardize=true", X_LARGE_MEAN, y_real, {}),
    ("squared; penalty 0.1 * l21; option intercept=false", X, y_missing, {}),
    ("squared; penalty 0.1 * matrix_normal", X, y_real, {"task": task}),
    ("huber(0.5); penalty 0.05 * l1", X, y_real, {}),
    ("poisson; penalty 0.05 * group(4)", X, counts, {"offset": signal / 9}),
    ("gamma; penalty 0.05 * elastic_net", X, 1e4 * (counts + 0.1), {"sample_weight": weights}),
    ("tweedie(1.3); penalty 0.05 * l1", X, 100.0 * counts, {"offset": signal / 9}),
    ("negative_binomial(3); penalty 0.02 * total_variation(3, 4, isotropic=true)", X, counts, {}),
    ("binomial; penalty 0.01 * l1", X, np.minimum(counts, 4) / 4, {"sample_weight": weights}),
    ("logistic", X, y_binary, {}),
    ("logistic; penalty 0.01 * compress(diff, l1)", X, y_binary, {}),
    ("logistic; penalty 0.1 * l1 + 0.1 * compress(diff); option standardize=true", X, y_binary,
     {"sample_weight": weights}),
    ("logistic; penalty 0.01 * l1 + 0.1 * pooled; option task_weight=rows", X, y_binary, {"task": task}),
    ("logistic; require nonneg; require sum_to(1)", X, y_binary, {}),
    ("logistic; penalty 0.01 * nuclear", X, y_multiclass, {}),
    ("squared_hinge; penalty 0.01 * l2", X, y_binary, {}),
    ("modified_huber; penalty 0.01 * project(select([4, 5]), shrink=0)", X, y_binary, {}),
    ("multinomial; penalty 0.01 * l21", X, y_multiclass, {}),
    ("multinomial; penalty 0.01 * compress(diff, l1)", X, y_multiclass, {}),
    ("multinomial; penalty 0.01 * l2", X, y_binary, {"offset": signal / 3}),
    ("logistic; penalty 0.001 * l1", X_WIDE, y_wide, {}),
    ("logistic; penalty 0.001 * l2", X_WIDE, y_wide, {}),
]  # fmt: skip


@pytest.mark.parametrize(("text", "features", "y", "per_row"), CASES, ids=[case[0] for case in CASES])
def test_objective_equals_the_in_memory_objective(text, features, y, per_row):
    expected = rd.fit(parse_spec(text), features, y, **per_row, solver="native", tol=1e-9)
    fit = rd.fit(parse_spec(text), split_rows(features), split_rows(y, 350), **per_row, solver="native")
    assert fit.converged
    assert fit.shape == features.shape
    assert fit.iterations <= MAX_PASSES
    assert fit.objective == pytest.approx(expected.objective, rel=1e-6)
    method = "predict_proba" if text.startswith("multinomial") else "decision_function"
    arguments = features, per_row.get("task"), per_row.get("offset")
    np.testing.assert_allclose(getattr(fit, method)(*arguments), getattr(expected, method)(*arguments), atol=0.05)


@settings(max_examples=15)
@given(st.sampled_from([case for case in CASES if "l1" in case[0]]), st.sampled_from([0.5, 0.1, 1e-2, 1e-4]))
def test_gap_bounds_the_error_at_a_loose_tolerance(case, tol):
    text, features, y, per_row = case
    optimum = rd.fit(parse_spec(text), features, y, **per_row, solver="native", tol=1e-9).objective
    fit = rd.fit(parse_spec(text), split_rows(features), y, **per_row, solver="native", tol=tol)
    assert (fit.objective - optimum) / fit.objective <= fit.gap + 1e-9 <= tol + 1e-9


def test_squared_path_reads_each_block_once():
    reads = []

    def read_block(start):
        reads.append(start)
        return np.c_[X, y_real][start : start + 500]

    table = da.concatenate(
        [da.from_delayed(dask.delayed(read_block)(k), (500, WIDTH + 1), float) for k in (0, 500, 1000)]
    )
    path = rd.path(parse_spec("squared; penalty l1"), table[:, :-1], table[:, -1])
    assert sorted(reads) == [0, 500, 1000]
    assert path.converged
    for k in 0, 40, 99:
        lasso = Lasso(path.strengths[k], tol=1e-12, max_iter=10_000).fit(X, y_real)
        np.testing.assert_allclose(path.coefs[k], lasso.coef_, atol=1e-4)


def test_logistic_path_equals_the_in_memory_path():
    spec = parse_spec("logistic; penalty compress(diff, l1)")
    expected = rd.path(spec, X, y_binary)
    path = rd.path(spec, split_rows(X, ROWS), y_binary)
    np.testing.assert_allclose(path.strengths, expected.strengths, rtol=1e-3)
    np.testing.assert_allclose(path.objectives, expected.objectives, rtol=1e-3)


def test_frames_with_categories_and_an_empty_block():
    frame = pd.DataFrame(X[:, 3:6], columns=list("abc")).assign(
        site=np.repeat(["n", "s", "w"], 500), y=y_binary, k=range(ROWS)
    )
    lazy = dd.from_pandas(frame, npartitions=5)
    frame = frame[frame.k >= 300]
    lazy = lazy[lazy.k >= 300]
    spec = parse_spec("logistic; penalty 0.01 * l2")
    features = ["a", "site", "b", "c"]
    fit = rd.fit(spec, lazy[features], lazy.y)
    expected = rd.fit(spec, frame[features], frame.y, solver="native")
    assert fit.feature_names == expected.feature_names
    assert fit.objective == pytest.approx(expected.objective, rel=1e-6)
    assert list(fit.predict(lazy).compute()) == list(fit.predict(frame))
    assert fit.score(lazy, lazy.y) == pytest.approx(fit.score(frame, frame.y))


def test_a_series_of_several_classes():
    frame = dd.from_pandas(
        pd.DataFrame(X).rename(columns=str).assign(y=np.array(list("cab"))[y_multiclass]), npartitions=3
    )
    fit = rd.fit(parse_spec("multinomial; penalty 0.01 * l2"), frame.drop(columns="y"), frame.y)
    expected = LogisticRegression(alpha=0.01 * ROWS, tol=1e-9, max_iter=2000).fit(X, frame.y.compute())
    assert list(fit.classes) == list("abc")
    np.testing.assert_allclose(fit.predict_proba(frame).compute(), expected.predict_proba(X), atol=2e-3)


def test_predictions_are_lazy_and_scores_equal_in_memory_scores():
    fit = rd.fit(parse_spec("squared; penalty 0.1 * l2"), X, y_missing, task=task, solver="native")
    lazy = fit.predict(split_rows(X), task=task)
    assert isinstance(lazy, da.Array)
    assert lazy.shape == y_missing.shape
    np.testing.assert_allclose(lazy.compute(), fit.predict(X, task=task))
    assert fit.score(split_rows(X), y_missing, task, weights) == pytest.approx(fit.score(X, y_missing, task, weights))


@pytest.mark.parametrize(
    ("text", "y", "cause"),
    [
        ("hinge; penalty 0.1 * l2", y_binary, "thousands of passes"),
        ("logistic; kernel rbf; penalty 0.1 * l2", y_binary, "every row with every other"),
        ("logistic; penalty 0.1 * project(pca(2))", y_binary, "rows in one process"),
        ("multinomial; penalty 0.1 * nuclear", y_multiclass, "one class against the rest"),
        ("logistic; penalty l1; option metric=auc", y_binary, "held-out loss"),
        ("logistic", signal > 0, "separable"),
        ("logistic", np.zeros(ROWS), "only one class"),
        ("poisson", counts - 1, "block 0.*at least 0"),
        ("squared", y_real[1:], "each of X's 1500 rows"),
    ],
)
def test_unsupported_inputs_raise_an_error_with_the_cause(text, y, cause):
    with pytest.raises(rd.Error, match=cause):
        rd.fit(parse_spec(text), split_rows(X), y)


def test_a_free_feature_that_separates_a_few_rows_is_refused():
    separating_column = (y_binary == "yes") & (np.arange(ROWS) < 40)
    with pytest.raises(rd.Error, match="separable"):
        rd.fit(parse_spec("logistic"), split_rows(np.c_[X, separating_column]), y_binary)


def test_nothing_is_gathered_silently():
    spec = parse_spec("squared; penalty 0.1 * l1")
    for operation in lambda: rd.to_cvxpy(spec, split_rows(X), y_real), lambda: rd.fit(spec, X, split_rows(y_real)):
        with pytest.raises(rd.Error, match="never gathered"):
            operation()


def test_auxiliary_problems_that_need_no_labels_run_on_blocks():
    spec = rd.parse("loss squared\npenalty 0.5 * project(aso(U, 2))", U=X[:200])
    expected = rd.fit(spec, X, y_real, solver="native")
    assert rd.fit(spec, split_rows(X), y_real).objective == pytest.approx(expected.objective)


def test_held_out_tasks_get_the_mean_model():
    sites = np.arange(ROWS) % 20
    fit = rd.fit(
        parse_spec("squared; penalty tune(0.01, 0.1) * l2"), split_rows(X), y_real, task=sites, groups=sites, cv=2
    )
    assert fit.cv["l2"].scores.max() < 1


def test_a_distributed_input_is_not_gathered():
    with pytest.raises(rd.Error, match="never gathered"):
        rd.parse("loss squared\npenalty project(pca(2, on=U))", U=split_rows(X))
