"""Random specs over random tables, against CVXPY problems on features that pandas and scikit-learn encode."""

import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.preprocessing import SplineTransformer

import regdsl as rd

GRADES = ["poor", "fair", "good", "best"]
FEATURES = f"""
feature ordinal("grade", levels={GRADES}), categorical("code"), impute(all_numeric), spline("area", knots=4)
feature bins("age", edges=[-0.5, 0.5]), interaction("slope", "city"), drop("unused")
"""
SELECTIONS = {
    "": ["grade", "code", "city", "area", "age", "slope", "slope:city"],
    'columns=["city", "grade", "area"]': ["city", "grade", "area"],
    "columns=[3, 0]": ["area", "grade"],
    'columns=all_except(["code", "slope"])': ["grade", "city", "area", "age", "slope:city"],
    "columns=all_categorical": ["grade", "code", "city", "age"],
    "columns=all_numeric": ["area", "slope"],
}


def create_table(seed, row_count=90):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "grade": rng.permutation(np.resize(GRADES, row_count)),
            "code": rng.permutation(np.resize([30, 4, 200], row_count)),
            "city": rng.permutation(np.resize(["Oslo", "Bern", "Rome"], row_count)),
            "area": np.where(np.arange(row_count) % 9, rng.gamma(3, 20, row_count), np.nan),
            "age": rng.standard_normal(row_count),
            "slope": 3 * rng.standard_normal(row_count),
            "unused": np.nan,
        }
    )
    signal = table["grade"].map(GRADES.index) + np.sin(table["area"].fillna(0) / 20) + table["slope"] / 3
    return table, (signal + rng.standard_normal(row_count)).to_numpy()


def encode_blocks(table):
    def encode_indicators(values):
        return pd.get_dummies(values).to_numpy(float)

    area = table[["area"]].fillna(table["area"].median())
    city = encode_indicators(table["city"])
    return {
        "grade": encode_indicators(pd.Categorical(table["grade"], GRADES)),
        "code": encode_indicators(table["code"]),
        "city": city,
        "area": np.c_[SplineTransformer(4, knots="quantile").fit_transform(area), table["area"].isna()],
        "age": encode_indicators(np.digitize(table["age"], [-0.5, 0.5])),
        "slope": table[["slope"]].to_numpy(),
        "slope:city": table[["slope"]].to_numpy() * city,
    }


def express_term(term, name, w, scale):
    match term, name:
        case "l1", _:
            return cp.norm1(cp.multiply(scale, w))
        case "l2", _:
            return cp.sum_squares(cp.multiply(scale, w)) / 2
        case "group", _:
            return w.size**0.5 * cp.norm(cp.multiply(scale, w))
        case "fused", "grade" | "age":
            return cp.norm1(cp.diff(w))
        case "fused", "code" | "city":
            return 2 / w.size * sum(cp.abs(w[i] - w[j]) for i, j in itertools.combinations(range(w.size), 2))
        case "roughness", "area":
            return cp.sum_squares(cp.diff(w[:-1], 2)) / 2
    return 0


REQUIREMENTS = {
    'increasing(columns=["grade", "area", "slope"])': lambda w: [
        cp.diff(w["grade"]) >= 0,
        cp.diff(w["area"][:-1]) >= 0,
        w["slope"] >= 0,
    ],
    'decreasing(columns="age")': lambda w: [cp.diff(w["age"]) <= 0],
    'bounds(-0.1, 0.2, columns=["city=Rome", "slope"])': lambda w: [
        cp.abs(w["city"][2] - 0.05) <= 0.15,
        cp.abs(w["slope"] - 0.05) <= 0.15,
    ],
    'sum_to(1, columns="code")': lambda w: [cp.sum(w["code"]) == 1],
}
TERMS = [
    *itertools.product(["l1", "l2", "group"], SELECTIONS),
    *(("fused", columns) for columns in SELECTIONS if not columns or "all_c" in columns or "except" in columns),
    *(("roughness", columns) for columns in ("", "columns=all_numeric")),
]


@settings(max_examples=25)
@given(
    seed=st.integers(0, 10**6),
    terms=st.lists(st.tuples(st.sampled_from([0.003, 0.03, 0.3]), st.sampled_from(TERMS)), min_size=1, max_size=3),
    requirements=st.lists(st.sampled_from(list(REQUIREMENTS)), max_size=2, unique=True),
    loss=st.sampled_from(["squared", "poisson", "quantile"]),
    standardize=st.booleans(),
)
def test_both_routes_reach_the_handwritten_optimum(seed, terms, requirements, loss, standardize):
    table, y = create_table(seed)
    y = np.abs(y)
    blocks = encode_blocks(table)
    w = {name: cp.Variable(block.shape[1]) for name, block in blocks.items()}
    f = sum(blocks[name] @ w[name] for name in blocks) + cp.Variable()
    losses = {"squared": cp.square(y - f) / 2, "poisson": cp.exp(f) - cp.multiply(y, f), "quantile": cp.abs(y - f) / 2}
    penalty = sum(
        strength * express_term(term, name, w[name], blocks[name].std(axis=0) if standardize else 1)
        for strength, (term, columns) in terms
        for name in SELECTIONS[columns]
    )
    constraints = [constraint for text in requirements for constraint in REQUIREMENTS[text](w)]
    expected = cp.Problem(cp.Minimize(cp.mean(losses[loss]) + penalty), constraints).solve("CLARABEL")

    lines = [FEATURES, f"loss {loss}", f"option standardize={standardize}"]
    lines += [f"penalty {strength} * {term}({columns})" for strength, (term, columns) in terms]
    spec = rd.parse("\n".join([*lines, *(f"require {text}" for text in requirements)]))
    for solver in "native", "cvxpy":
        fit = rd.fit(spec, table, y, solver=solver)
        assert fit.converged
        assert fit.objective == pytest.approx(expected, abs=3e-6)
        assert_allclose(fit.decision_function(table), np.hstack(list(blocks.values())) @ fit.coef + fit.intercept)
        for variable in fit.variables:
            w[variable.name].value = fit.coef[variable.features]
        (intercept,) = set(f.variables()) - set(w.values())
        intercept.value = fit.intercept
        assert (cp.mean(losses[loss]) + penalty).value == pytest.approx(expected, abs=3e-6)


@pytest.mark.parametrize("loss", ["squared", "cox"])
@pytest.mark.parametrize("penalty", ["penalty 0.02 * fused", "", 'penalty 0.1 * l2(columns="slope")'])
def test_most_frequent_level_is_zero_where_a_shift_is_free(loss, penalty):
    table, y = create_table(0)
    table.loc[:20, ["grade", "city"]] = "good", "Rome"
    y = np.c_[np.exp(-y), np.ones(len(y))] if loss == "cox" else y
    spec = rd.parse(f'feature ordinal("grade", levels={GRADES})\nloss {loss}\n{penalty}')
    fit = rd.fit(spec, table[["grade", "city", "slope"]], y, solver="native")
    coef = dict(zip(fit.feature_names, fit.coef, strict=True))
    assert coef["grade=good"] == coef["city=Rome"] == 0
    assert coef["grade=poor"] != 0
    assert fit.converged
    assert not fit.notes


def test_no_level_is_fixed_if_some_rows_have_none():
    table, y = create_table(0)
    table.loc[:9, "city"] = None
    with pytest.warns(rd.DataWarning, match="category is missing"):
        fit = rd.fit(rd.parse("loss squared"), table[["city"]], y)
    assert fit.intercept == pytest.approx(y[:10].mean(), abs=1e-4)


def test_adaptive_lasso_divides_by_the_ridge_coefficients():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 6))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = X @ [3, -2, 0.5, 0, 0, 0] + rng.standard_normal(60)
    sizes = np.abs(Ridge(alpha=X.shape[1]).fit(X, y).coef_)
    expected = rd.fit(rd.parse("loss squared\npenalty 0.05 * l1(weights=c)", c=1 / sizes), X, y)
    fit = rd.fit(rd.parse("loss squared\npenalty 0.05 * adaptive(l1)"), X, y)
    assert fit.objective == pytest.approx(expected.objective, rel=1e-5)


def test_tuned_adaptive_fused_recovers_the_groups_of_levels():
    rng = np.random.default_rng(0)
    codes = rng.integers(9, size=600)
    y = codes % 3 + 0.3 * rng.standard_normal(600)
    spec = rd.parse("feature categorical(0)\nloss squared\npenalty adaptive(fused)\noption selection=one_se")
    coef = rd.fit(spec, codes[:, None], y).coef.reshape(3, 3)
    assert (coef == coef[0]).all()
    assert_allclose(np.diff(coef[0]), 1, atol=0.15)


def test_group_weights_are_matched_by_variable_name():
    table, y = create_table(0)
    spec = rd.parse(
        "loss squared\npenalty 0.1 * group(weights=c)", c=pd.Series({"slope": 100, "city": 100, "grade": 0})
    )
    fit = rd.fit(spec, table[["grade", "city", "slope"]], y, solver="native")
    assert (fit.importances[0] > 0).tolist() == [True, False, False]


def test_variable_name_stands_for_its_features_in_lists():
    table, y = create_table(0)
    X = table[["grade", "city", "slope"]]
    listed = rd.fit(rd.parse('loss squared\npenalty 0.02 * group([["grade"], ["city"], ["slope"]])'), X, y)
    assert listed.objective == pytest.approx(rd.fit(rd.parse("loss squared\npenalty 0.02 * group"), X, y).objective)


@pytest.mark.parametrize("name", ["absolute", "roughness", "text"])
def test_registered_penalty_takes_columns_and_may_shadow_a_newer_function(name, own_vocabulary):
    class Absolute:
        def value(self, w):
            return np.abs(w).sum()

        def prox(self, w, step):
            return w - np.clip(w, -step, step)

    rd.register(Absolute, name)
    table, y = create_table(0)
    custom, expected = (
        rd.fit(rd.parse(f'loss squared\npenalty 0.05 * {term}(columns="city")'), table[["slope", "city", "age"]], y)
        for term in (name, "l1")
    )
    assert custom.objective == pytest.approx(expected.objective, rel=1e-5)


@pytest.mark.parametrize("penalty", ["fused", "group", "l2 + roughness"])
def test_compressed_rows_give_the_same_tuned_model(penalty, monkeypatch):
    table, y = create_table(0, row_count=500)
    spec = rd.parse(f'feature impute("area"), spline("area")\nloss squared\npenalty {penalty}')
    X = table[["grade", "city", "area"]]
    expected = rd.fit(spec, X, y)
    monkeypatch.setattr("regdsl_solvers.routing.rewrites.compression._MIN_APPROXIMATE_COST", 0)
    fit = rd.fit(spec, X, y)
    assert fit.gap <= 1e-6
    assert fit.chosen == pytest.approx(expected.chosen, rel=1e-3)
    assert fit.objective == pytest.approx(expected.objective, rel=1e-4)
