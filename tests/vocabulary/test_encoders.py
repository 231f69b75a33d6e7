"""The encoders of the `feature` statement, against scikit-learn and pandas."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.preprocessing import SplineTransformer

import regdsl as rd
from regdsl_solvers.common.arrays import to_dense

rng = np.random.default_rng(0)
WORDS = ["the", "flat", "is", "bright", "dark", "quiet", "and", "small", "loft", "view", "noisy", "of"]
TABLE = pd.DataFrame(
    {
        "area": np.where(np.arange(60) % 7, rng.gamma(3, 20, 60), np.nan),
        "rooms": rng.integers(1, 5, 60),
        "grade": rng.choice(["poor", "fair", "good"], 60),
        "age": rng.uniform(0, 90, 60),
        "note": [" ".join(rng.choice(WORDS, 6)) for _ in range(60)],
    }
)
PLAIN = TABLE.drop(columns="note")
Y = np.sin(TABLE["age"] / 15).to_numpy() + TABLE["rooms"].to_numpy() + 0.3 * rng.standard_normal(60)
ADDITIVE = "impute(all_numeric), spline(all_numeric)"


def create_spec(features, rest="penalty 0.1 * l2", **inputs):
    return rd.parse(f"feature {features}\nloss squared\n{rest}", **inputs)


def fit_encoders(features, X, **arguments):
    return rd.fit(create_spec(features), X, np.resize(Y, np.shape(X)[0]), solver="native", **arguments)


def encode(fit, X):
    return to_dense(fit.predictor.encode(X if fit.columns is None else fit.columns.encode(X)))


@settings(max_examples=20)
@given(seed=st.integers(0, 10**6), knots=st.integers(2, 9), scale=st.sampled_from([1e-8, 1, 1e9]))
def test_spline_matches_scikit_learn_inside_and_beyond_the_range(seed, knots, scale):
    X, new_rows = scale * np.random.default_rng(seed).standard_t(3, (2, 40, 3)) * [[[1]], [[3]]]
    expected = SplineTransformer(knots, knots="quantile").fit(X / scale).transform(new_rows / scale)
    assert_allclose(encode(fit_encoders(f"spline(all_numeric, {knots})", X), new_rows), expected, atol=1e-9)


def test_spline_keeps_its_size_under_ties_and_is_linear_for_few_values():
    X = np.c_[np.maximum(np.arange(60) - 45, 0), np.arange(60) % 9]
    fit = fit_encoders("spline(all_numeric)", X)
    assert [(variable.kind, len(variable.feature_names)) for variable in fit.variables] == [
        ("spline", 8),
        ("numeric", 1),
    ]
    assert_allclose(encode(fit, X)[:, :8].sum(axis=1), 1)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_impute_matches_scikit_learn(convert):
    X = TABLE[["area", "age"]].to_numpy()
    new_rows = np.array([[np.nan, np.nan], [1, 2]])
    fit = fit_encoders("impute(all_numeric)", convert(X))
    assert fit.feature_names == ("x0", "x0[missing]", "x1")
    expected = SimpleImputer(strategy="median", add_indicator=True).fit(X).transform(new_rows)
    assert_allclose(fit.predict(convert(new_rows)), expected[:, [0, 2, 1]] @ fit.coef + fit.intercept)


def test_sample_weights_act_like_repeated_rows():
    counts = np.arange(60) % 4
    spec = create_spec('impute("area"), spline("area"), bins("age", 4)')
    weighted = rd.fit(spec, PLAIN, Y, sample_weight=counts)
    repeated = rd.fit(spec, PLAIN.loc[PLAIN.index.repeat(counts)], Y.repeat(counts))
    assert_allclose(encode(weighted, PLAIN), encode(repeated, PLAIN), atol=1e-12)


def test_bins_have_equal_counts_and_open_ends():
    fit = fit_encoders("bins(0, 4)", np.arange(60.0)[:, None])
    assert fit.variables[0].levels == ("[-inf, 15)", "[15, 30)", "[30, 45)", "[45, inf)")
    assert_array_equal(fit.feature_statistics.row_counts, 15)
    assert_array_equal(encode(fit, np.array([[-5], [15], [44.9], [1e9]])), np.eye(4))
    mostly_zero = np.maximum(np.arange(60.0) - 56, 0)[:, None]
    assert fit_encoders("bins(0, 4)", mostly_zero).variables[0].levels == ("[-inf, 1)", "[1, inf)")


def test_rare_levels_share_one_indicator():
    X = pd.DataFrame({"city": ["a"] * 5 + ["b", "c"] + ["d"] * 3, "code": [7] * 8 + [8, 9]})
    fit = fit_encoders("categorical([0, 1], min_count=3)", X)
    assert fit.feature_names == ("city=a", "city=d", "city=(other)", "code=7", "code=(other)")
    assert_array_equal(encode(fit, X).sum(axis=0), [5, 3, 2, 8, 2])


def test_ordinal_levels_follow_the_list_the_dtype_or_the_values():
    X = PLAIN[["rooms", "grade"]].assign(size=pd.Categorical(np.resize(["S", "L", "M"], 60), ["S", "M", "L"]))
    fit = fit_encoders('ordinal("grade", ["poor", "fair", "good", "best"]), ordinal(["rooms", "size"])', X)
    levels = [variable.levels for variable in fit.variables]
    assert levels == [("1", "2", "3", "4"), ("poor", "fair", "good", "best"), ("S", "M", "L")]
    assert_array_equal(encode(fit, {"rooms": 2, "grade": "best", "size": "L"}).nonzero()[1], [1, 7, 10])
    with pytest.warns(rd.DataWarning, match="column 'rooms': training did not see the category '9'"):
        fit.predict({"rooms": 9, "grade": "best", "size": "L"})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        (", ngrams=3, min_count=2, sublinear=true", {"ngram_range": (1, 3), "min_df": 2, "sublinear_tf": True}),
        (", ngrams=2, stop_words=english", {"ngram_range": (1, 2), "stop_words": "english"}),
        (', stop_words=["Flat", "of"]', {"stop_words": ["flat", "of"]}),
    ],
)
def test_text_matches_scikit_learn(arguments, expected):
    vectorizer = TfidfVectorizer(**expected).fit(TABLE["note"][:40])
    fit = fit_encoders(f'text("note"{arguments})', TABLE[["note"]][:40])
    assert list(fit.feature_names) == vectorizer.get_feature_names_out().tolist()
    assert_allclose(encode(fit, TABLE[40:]), vectorizer.transform(TABLE["note"][40:]).toarray())


def test_sparse_and_chunked_encodings_equal_the_dense_one(monkeypatch):
    features = f'text("note"), bins("age"), ordinal("rooms", [4, 3, 2, 1]), {ADDITIVE}, interaction("area", "grade")'
    fit = fit_encoders(features, TABLE)
    expected = encode(fit, TABLE)
    monkeypatch.setattr("regdsl.data.encoding._MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr("regdsl.data.frames.columns._MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr("regdsl_solvers.common.arrays._CHUNK_ENTRIES", 1)
    for max_dense_width in 0, 1000:
        monkeypatch.setattr("regdsl.data.encoding._MAX_DENSE_WIDTH", max_dense_width)
        fit = fit_encoders(features, TABLE)
        features_matrix = fit.predictor.encode(fit.columns.encode(TABLE))
        assert sp.issparse(features_matrix)
        assert_allclose(features_matrix.toarray(), expected)


@pytest.mark.parametrize(
    "features",
    [f'drop("note"), {ADDITIVE}', 'drop(["note", "area"]), bins("age", 3)', 'text("note", 2, 3), drop("area")'],
)
def test_each_fold_learns_its_own_encoders(features):
    spec = create_spec(features, "penalty tune(0.01, 0.1) * l2")
    folds = list(KFold(3).split(TABLE))
    curve = rd.fit(spec, TABLE, Y, cv=folds).cv["l2"]
    for (training, held_out), scores in zip(folds, curve.fold_scores, strict=True):
        fit = rd.fit(spec.with_chosen({"l2": curve.values[0]}), TABLE.iloc[training], Y[training])
        assert scores[0] == pytest.approx(np.mean((fit.predict(TABLE.iloc[held_out]) - Y[held_out]) ** 2) / 2, rel=1e-3)


def test_encoder_arguments_are_tuned():
    fit = rd.fit(
        create_spec('drop("area"), spline("age", tune(2, 5))', "penalty 1e-5 * l2"), PLAIN, np.sin(PLAIN["age"] / 7)
    )
    assert fit.chosen == {"spline.knots": 5}
    assert fit.shape[1] == len(fit.coef) == len(fit.feature_names) == 11


def test_dropped_columns_are_neither_checked_nor_needed():
    X = PLAIN.assign(day=pd.date_range("2020-01-01", periods=60))
    fit = fit_encoders('drop(["day", "area"]), spline(3)', X)
    assert [variable.kind for variable in fit.variables] == ["numeric", "categorical", "spline"]
    assert_allclose(fit.predict(X[["age", "grade", "rooms"]]), fit.predict(X))


def test_saved_model_predicts_from_frames_records_and_dicts(tmp_path):
    fit = fit_encoders(ADDITIVE, PLAIN)
    fit.save(tmp_path / "fit.model")
    loaded = rd.load(tmp_path / "fit.model")
    expected = fit.predict(PLAIN)
    records = PLAIN.to_dict("records")
    assert_allclose(loaded.predict(records), expected)
    assert_allclose(loaded.predict(PLAIN.to_dict("list")), expected)
    assert_allclose(loaded.predict({**records[0], "area": None}), expected[:1])
    assert_allclose(loaded.predict({**records[1], "grade": records[1]["grade"].upper()}), expected[1:2])
    assert_allclose(loaded.predict(dd.from_pandas(PLAIN, 2)).compute(scheduler="sync"), expected)
    assert_allclose(rd.fit(create_spec(ADDITIVE), records, Y, solver="native").coef, fit.coef)
    with pytest.raises(rd.Error, match=r"no column 'rooms'.*did you mean 'room'"):
        loaded.predict({"area": 1, "room": 2, "grade": "good", "age": 3})
    with pytest.raises(rd.Error, match="column 'age': 'old' is not a number"):
        loaded.predict({**records[0], "age": "old"})


def test_importances_and_effects_describe_the_predictions():
    fit = fit_encoders(ADDITIVE, PLAIN)
    features = encode(fit, PLAIN)
    effects = {each.name: features[:, each.features] @ fit.coef[each.features] for each in fit.variables}
    assert_allclose(fit.importances[0], [effect.std() for effect in effects.values()])
    for name in "area", "rooms", "age":
        assert_allclose(fit.compute_effect(name, PLAIN[name])[:, 0], effects[name])


def test_estimator_passes_raw_tables_to_the_encoders():
    estimator = clone(rd.Regressor('feature impute("area"), spline("age", k)\nloss squared\npenalty 0.1 * l2', k=4))
    estimator.fit(PLAIN, Y)
    assert len(estimator.fit_.coef) == 12
    assert_allclose(estimator.predict(PLAIN.to_dict("records")), estimator.predict(PLAIN))


@pytest.mark.parametrize(
    "rest", ["kernel rbf\npenalty l2", 'penalty 0.1 * project(pca(2, on=U), columns=["age", "area"])']
)
def test_encoders_precede_kernels_and_apply_to_unlabeled_rows(rest):
    encoded = encode(fit_encoders(ADDITIVE, PLAIN), PLAIN)
    fit = rd.fit(create_spec(ADDITIVE, rest.replace("y l2", "y 0.01 * l2"), U=PLAIN), PLAIN, Y)
    indices = [*range(13, 21), *range(9)]
    plain_rest = rest.replace("y l2", "y 0.01 * l2").replace('["age", "area"]', str(indices))
    expected = rd.fit(rd.parse(f"loss squared\n{plain_rest}", U=encoded), encoded, Y)
    assert_allclose(fit.predict(PLAIN), expected.predict(encoded), atol=1e-4)


def test_feature_is_still_a_free_name():
    spec = rd.parse("feature = 0.1\ntext = 2\nfeature spline(text)\nloss squared\npenalty feature * l2")
    assert spec.names == {"feature": 0.1, "text": 2}
    assert spec == rd.parse(str(spec)) == rd.Spec().feature(rd.spline(2)).loss(rd.squared).penalty(0.1 * rd.l2)
    assert spec != spec.with_values(text=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('feature spline("aeg")', r"<spec>:2:9: spline: there is no column 'aeg'; did you mean 'age'\?"),
        ('penalty l1(columns="grde")', r":2:9: l1: there is no column 'grde'; did you mean 'grade'\?"),
        ("penalty l1(columns=age)", 'for a column, write "age"'),
        ("penalty l1(columns=7)", "7 is not a column number from 0 to 2"),
        ('feature ordinal("grade", ["poor", "fair", "goood"])', r"'grade' has the level 'good'.*did you mean 'goood'"),
        ('feature ordinal("rooms", [1, 2, 3])', "'rooms' has the level '4', which is not in levels"),
        ('feature ordinal("rooms", [1, 2, 2])', "lists '2' more than once"),
        ('feature spline("grade")', "'grade' is of the kind 'categorical', not numeric"),
        ('feature bins("age", edges=[2, 1])', "edges must be increasing"),
        ('feature interaction("age", "age")', "the same variable"),
        ("feature drop([0, 1, 2])", "drop every column"),
        ('feature drop("age")\npenalty l1(columns="age")', "'age' is dropped"),
        ('feature drop("grade")\npenalty fused', r":3:9: fused: .*'rooms' is numeric.*feature ordinal\(\"rooms\"\)"),
        ('penalty fused(columns=["grade", "age"])', "'age' is numeric"),
        ("penalty roughness", r"add 'feature spline\("),
        ("penalty lasso", "did you mean 'l1'"),
        ("penalty 0.1 * Ridge", "did you mean 'l2'"),
        ("penalty compress(diff, l1(columns=0))", "takes no 'columns'"),
        ("penalty compress(diff, group)", "belong to no variable"),
        ("kernel rbf\npenalty project(pca(2), columns=0)", "belong to no variable"),
        ("penalty group(weights=[1, 2])", "one number for each of the 3 groups"),
    ],
)
def test_error_names_the_cause(text, message):
    with pytest.raises(rd.Error, match=message):
        rd.fit(rd.parse(f"loss squared\n{text}"), PLAIN.drop(columns="area"), Y)


@pytest.mark.parametrize("features", ["", 'feature spline("area")', 'feature bins("area")', 'feature impute("age")'])
def test_missing_number_without_impute_is_an_error(features):
    spec = rd.parse(f"{features}\nloss squared\npenalty l2")
    with pytest.raises(rd.Error, match=r"'area'.*impute"):
        rd.fit(spec, PLAIN, Y)
    with pytest.raises(rd.Error, match=r"'area'.*impute"):
        rd.fit(spec.with_chosen({"l2": 1}), PLAIN.fillna({"area": PLAIN["age"]}), Y).predict(PLAIN)


@pytest.mark.parametrize("text", ['feature spline("age")', "penalty adaptive(l1)"])
def test_dask_refuses_what_is_learned_from_rows(text):
    frame = dd.from_pandas(PLAIN.assign(y=Y), 2)
    with pytest.raises(rd.Error, match="cannot run on distributed rows"):
        rd.fit(rd.parse(f"loss squared\n{text}"), frame[["age"]], frame["y"])


def test_terms_on_variables_run_on_dask():
    frame = dd.from_pandas(PLAIN.assign(y=Y), 2)
    names = ["grade", "age", "rooms"]
    spec = rd.parse('loss squared\npenalty 0.01 * fused + 0.1 * group(columns=all_except("grade"))')
    fit = rd.fit(spec, frame[names], frame["y"])
    expected = rd.fit(spec, PLAIN[names], Y)
    assert_allclose(fit.coef, expected.coef, atol=1e-3)
    assert_allclose(fit.importances, expected.importances, atol=1e-3)
