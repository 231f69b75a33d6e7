"""Inputs that have broken other solvers, on both routes and across losses and terms."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import regdsl as rd
from oracle import CLASSIFICATION, FEATURE_COUNT, INPUTS, LOSSES, REGRESSION, Case

ROUTES = ["cvxpy", "native"]
NORMS = [
    "l1",
    "group(3)",
    "compress(diff, l1)",
    "compress(grid(3, 4), l1)",
    "compress(dct(3, 4), l1)",
    "l21",
    "nuclear",
]
QUADRATICS = ["l2", "prior(C)", "project(R)"]
# Every loss and every term occurs, each in several combinations.
PAIRS = list(zip(itertools.cycle(LOSSES), 2 * (NORMS + QUADRATICS), strict=False))

parametrize_routes = pytest.mark.parametrize("solver", ROUTES)
parametrize_specs = pytest.mark.parametrize(("loss", "term"), PAIRS)


def fit_text(text, X, y, solver, **options):
    return rd.fit(rd.parse(text, **INPUTS), X, y, solver=solver, **options)


def assert_same_model(left, right, X_left, X_right):
    assert left.objective == pytest.approx(right.objective, rel=3e-6)
    assert left.decision_function(X_left) == pytest.approx(right.decision_function(X_right), abs=0.03)


@parametrize_routes
@parametrize_specs
def test_sparse_with_weights_equals_dense_with_repeated_rows(loss, term, solver):
    loss = "cox(breslow)" if loss == "cox" else loss  # Efron's rule would treat repeated rows as ties
    case = Case(loss, {term: 0.03, "l2(weights=c)": 0.01}, weighted=True, standardize=True)
    rows = np.repeat(np.arange(case.rows), case.weights)
    weighted = rd.fit(case.spec, sp.csc_array(case.X), case.y, sample_weight=case.weights, solver=solver)
    assert_same_model(weighted, rd.fit(case.spec, case.X[rows], case.y[rows], solver=solver), case.X, case.X)


@parametrize_routes
@parametrize_specs
@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e6, 1e20])
def test_scaling_x_scales_the_model(loss, term, scale, solver):
    case = Case(loss, {term: 0.03})
    scaled = replace(case, terms={term: 0.03 * scale ** (2 if term in QUADRATICS else 1)})
    assert rd.fit(scaled.spec, scale * case.X, case.y, solver=solver).objective == pytest.approx(
        case.fit("native").objective, rel=2e-6
    )


@parametrize_routes
@pytest.mark.parametrize("term", NORMS + QUADRATICS)
@pytest.mark.parametrize(("loss", "degree"), [("squared", 2), ("quantile(0.3)", 1)])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scaling_y_scales_the_model(loss, degree, term, scale, solver):
    case = Case(loss, {term: 0.03})
    scaled = replace(case, terms={term: 0.03 * scale ** (degree - (2 if term in QUADRATICS else 1))})
    objective = rd.fit(scaled.spec, case.X, scale * case.y, solver=solver).objective
    assert objective / scale**degree == pytest.approx(case.fit("native").objective, rel=2e-6)


@parametrize_routes
@parametrize_specs
def test_one_column_shifted_or_scaled_by_a_million(loss, term, solver, request):
    if loss.startswith("cox") and "dct" in term:
        reason = "without a conjugate, the gap stays above 1e-6 where a transform mixes such columns"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=rd.ConvergenceWarning, strict=False))
    case = Case(loss, {term: 0.03})
    perturbation = 1e6 * (np.arange(FEATURE_COUNT) == 2)
    expected = case.fit("native")
    assert rd.fit(case.spec, sp.csr_array(case.X + perturbation), case.y, solver=solver).objective == pytest.approx(
        expected.objective, rel=2e-6
    )
    scaled = rd.fit(case.spec, case.X * (1 + perturbation), case.y, solver=solver)
    assert scaled.objective == pytest.approx(
        rd.fit(case.spec, case.X * (1 + perturbation), case.y, solver="multipliers").objective, rel=2e-6
    )
    if "project" not in term:
        standardized = replace(case, standardize=True)
        objective = rd.fit(standardized.spec, case.X * (1 + perturbation), case.y, solver=solver).objective
        assert objective == pytest.approx(standardized.fit("native").objective, rel=2e-6)


@parametrize_routes
@parametrize_specs
@pytest.mark.parametrize("strength", [0.03, 0])
def test_constant_zero_and_duplicate_columns(loss, term, strength, solver):
    case = Case(loss, {term: strength}, rows=150, seed=1)
    case.X[:, 1] = 0.1
    case.X[:, 4] = 0
    case.X[:, 7] = case.X[:, 8]
    result = case.fit(solver)
    assert result.objective == pytest.approx(case.optimum(), rel=2e-6)
    assert np.abs(result.coef).max() < 20


def create_strided_view(X):
    return np.repeat(np.repeat(X, 2, axis=0), 2, axis=1)[::2, ::2]


def create_noncanonical_csr(X):
    """Return X in CSR format with unsorted 64-bit indices and every entry stored as two duplicates."""
    matrix = sp.csr_array(X[:, ::-1])
    matrix.data = np.repeat(matrix.data / 2, 2)
    matrix.indptr = 2 * matrix.indptr.astype(np.int64)
    matrix.indices = np.repeat(X.shape[1] - 1 - matrix.indices.astype(np.int64), 2)
    return sp.csr_array((matrix.data, matrix.indices, matrix.indptr), shape=X.shape)


@parametrize_routes
@pytest.mark.parametrize("rows", [40, 4000])
@pytest.mark.parametrize(
    "convert",
    [
        np.float32,
        np.uint8,
        np.bool_,
        np.asfortranarray,
        create_strided_view,
        create_noncanonical_csr,
        sp.coo_array,
        lambda X: sp.csr_array(X > 0),
    ],
)
def test_any_storage_gives_the_same_model_and_is_not_modified(convert, rows, solver):
    rng = np.random.default_rng(0)
    X = (rng.random((rows, FEATURE_COUNT)) < 0.4) * 1.0
    y = X[:, 0] - X[:, 5] + rng.standard_normal(rows)
    converted = convert(X)
    buffers = (
        [getattr(converted, name) for name in ("data", "indices", "indptr") if hasattr(converted, name)]
        if sp.issparse(converted)
        else [converted]
    )
    for buffer in *buffers, y:
        buffer.flags.writeable = False
    text = "loss squared\npenalty 0.01 * compress(diff, l1) + 0.01 * l1\noption standardize=true"
    assert fit_text(text, converted, y, solver).coef == pytest.approx(fit_text(text, X, y, "native").coef, abs=1e-4)


@parametrize_routes
@pytest.mark.parametrize("loss", [*REGRESSION, "poisson"])
@pytest.mark.parametrize("term", ["l1", "l2", "compress(diff, l1)", "nuclear"])
def test_one_row_and_one_column(loss, term, solver):
    text = f"loss {loss}\npenalty 0.1 * {term}"
    assert fit_text(text, [[1.0, 2.0, 4.0]], [3.0], solver).predict([[1.0, 2.0, 4.0]]) == pytest.approx([3.0], rel=1e-5)
    assert fit_text(text, np.arange(8.0)[:, None], np.arange(8.0) % 5 + np.arange(8), solver).coef[0] > 0


@parametrize_routes
@pytest.mark.parametrize("loss", REGRESSION)
@pytest.mark.parametrize("term", NORMS + QUADRATICS)
def test_constant_targets_and_perfect_fits_converge(loss, term, solver):
    X = Case(loss, {}).X
    for constant in 0.0, 3.7:
        constant_fit = fit_text(f"loss {loss}\npenalty 0.1 * {term}", X, np.full(len(X), constant), solver)
        assert constant_fit.predict(X) == pytest.approx(constant, abs=1e-9)
    for rows in len(X), 8:
        exact = fit_text(f"loss {loss}\npenalty 0 * {term}", X[:rows], X[:rows] @ np.arange(FEATURE_COUNT) + 1, solver)
        assert exact.predict(X[:rows]) == pytest.approx(X[:rows] @ np.arange(FEATURE_COUNT) + 1, abs=1e-5)


@parametrize_routes
def test_no_counts_give_a_small_constant(solver):
    with pytest.warns(rd.DataWarning, match="no count above zero"):
        result = fit_text("loss poisson\npenalty 0.1 * l1", np.eye(10), np.zeros(10), solver)
    assert result.predict(np.eye(10)) == pytest.approx(0.05)


@parametrize_routes
def test_a_singular_prior_keeps_the_model_in_its_range(solver):
    case = Case("logistic", {})
    factor = INPUTS["R"].T
    singular = rd.fit(
        rd.parse("loss logistic\npenalty 0.1 * prior(C)", C=factor @ factor.T), case.X, case.y, solver=solver
    )
    reduced = fit_text("loss logistic\npenalty 0.1 * l2", case.X @ factor, case.y, solver)
    assert singular.coef == pytest.approx(factor @ reduced.coef, abs=1e-3)
    with pytest.raises(rd.Error, match="positive semidefinite"):
        rd.fit(
            rd.parse("loss logistic\npenalty 0.1 * prior(C)", C=np.diag(np.arange(FEATURE_COUNT) - 1.0)), case.X, case.y
        )


@parametrize_routes
@pytest.mark.parametrize("loss", [*CLASSIFICATION, "multinomial"])
@pytest.mark.parametrize("penalty", ["", "penalty 0 * l2", "penalty 0.1 * l1(weights=c)", "penalty l2(weights=c)"])
def test_separable_classes_are_rejected(loss, penalty, solver):
    X = Case(loss, {}).X
    with pytest.raises(rd.Error, match="separable"):
        fit_text(f"loss {loss}\n{penalty}", X, X[:, 0] > 0.5, solver)


@parametrize_routes
def test_separation_hidden_by_an_operator_or_a_requirement_is_rejected(solver):
    X = Case("logistic", {}).X
    for text in "penalty 0.1 * compress(diff, l1)", "require nonneg":
        with pytest.raises(rd.Error, match="separable"):
            fit_text(f"loss logistic\n{text}", X, X.sum(axis=1) > 4, solver)


@pytest.mark.parametrize(
    ("loss", "change", "message"),
    [
        ("squared", {"X": np.nan}, "NaN in row 3, column 1"),
        ("squared", {"X": -np.inf}, "infinity in row 3, column 1"),
        ("squared", {"y": np.inf}, "infinite or too large in row 3"),
        ("poisson", {"y": -1}, "negative in row 3"),
        ("squared", {"sample_weight": -1}, "row 3 has -1"),
        ("squared", {"offset": np.nan}, "offset holds NaN, infinity or too large a number in row 3"),
        ("logistic", {"y": 1}, "one class"),
    ],
)
@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_bad_values_are_rejected_with_their_index(loss, change, message, convert):
    arrays = {"X": np.ones((6, 2)), "y": np.ones(6), "sample_weight": np.ones(6), "offset": np.zeros(6)}
    for name, value in change.items():
        arrays[name][(3, 1) if name == "X" else 3] = value
    with pytest.raises(rd.Error, match=message):
        rd.fit(rd.parse(f"loss {loss}\npenalty 1 * l2"), **{**arrays, "X": convert(arrays["X"])})


@parametrize_routes
def test_contradictory_requirements_are_rejected(solver):
    with pytest.raises(rd.Error, match="no coefficients meet"):
        Case("squared", {}, ("bounds(-1, 0)", "sum_to(1)")).fit(solver)


@parametrize_routes
@pytest.mark.parametrize("term", NORMS + QUADRATICS)
def test_counts_near_a_million(term, solver):
    X = Case("poisson", {}).X
    rng = np.random.default_rng(0)
    true_coef = rng.normal(0, 0.05, FEATURE_COUNT)
    result = fit_text(f"loss poisson\npenalty 1 * {term}", X, rng.poisson(1e6 * np.exp(X @ true_coef)), solver)
    assert result.coef == pytest.approx(true_coef, abs=2e-3)


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge", "squared", "quantile"])
@pytest.mark.parametrize("term", ["l1", "l2", "group(7)"])
def test_thousands_of_raw_expression_levels_on_few_rows(loss, term):
    rng = np.random.default_rng(0)
    X = np.round(rng.lognormal(rng.normal(5, 1.5, 2100), 0.7, (38, 2100)))
    y = np.arange(38) % 3 == 0
    assert fit_text(f"loss {loss}\npenalty 0.01 * {term}", X, y, "native").gap <= 1e-6


@parametrize_routes
@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("strength", [1e-3, 10])
def test_third_differences_on_spectra(norm, strength, solver):
    rng = np.random.default_rng(0)
    wavelength = np.linspace(0, 1, 200)
    peaks = np.exp(-(((wavelength - rng.random((8, 1))) / 0.06) ** 2))
    amounts = rng.random((40, 8))
    X = amounts @ peaks + rng.normal(0, 1e-4, (40, 200))
    y = 85 + amounts @ rng.normal(size=8) + rng.normal(0, 0.1, 40)
    assert (
        fit_text(f"loss squared\npenalty {strength} * compress(diff(order=3), {norm})", X, y, solver).score(X, y) > 0.5
    )


@pytest.mark.parametrize(
    ("text", "shape", "solver", "message"),
    [
        ("penalty 1 * compress(dct(100000, 100000), l1)", (5, 4), "auto", "10,000,000,000 wide"),
        ("penalty 1 * compress(blocks(1000000000, grid(100000, 100000)), l1)", (5, 4), "auto", "do not split"),
        ("penalty 1 * compress(dct, l1)", (300_000, 300_000), "cvxpy", "GB of memory"),
        ("penalty 1 * compress(dct, l1)", (3, 300_000), "cvxpy", "GB of memory"),
    ],
)
def test_requests_too_large_are_rejected(text, shape, solver, message):
    with pytest.raises(rd.Error, match=message):
        fit_text(f"loss squared\n{text}", sp.eye_array(*shape, format="csr"), np.arange(shape[0]) % 7, solver)
