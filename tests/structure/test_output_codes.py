import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logsumexp
from scipy.stats import norm
from sklearn.cross_decomposition import PLSSVD
from sklearn.metrics import log_loss

import regdsl as rd
from regdsl.structure.codes.directions import (
    VARIANCE_FLOOR,
    LabelRegression,
    compute_cca,
    compute_pls,
    compute_predictable_directions,
    compute_sparse_cca,
)
from regdsl.structure.codes.inference import JointModel

CODES = ["cca", "pls", "sparse_cca", "predictable"]


def generate_related_labels(rows=1300, labels=5, seed=0):
    """Each row has one of a few noisy topics, and the last label marks the first two of them."""
    rng = np.random.default_rng(seed)
    topic = rng.integers(labels - 1, size=rows)
    X = 0.45 * rng.standard_normal((labels - 1, 12))[topic] + rng.standard_normal((rows, 12))
    return X, np.column_stack([topic[:, None] == np.arange(labels - 1), topic < 2]).astype(float)


(X, X_NEW), (Y, Y_NEW) = (np.split(part, [300]) for part in generate_related_labels())


def fit_spec(output="ecoc(cca, 5)", X=X, Y=Y, spec_text="loss logistic\npenalty 0.02 * l2", **arguments):
    return rd.fit(rd.parse(spec_text + (f"\noutput {output}" if output else "")), X, Y, solver="native", **arguments)


def generate_potentials(seed, labels, strength):
    rng = np.random.default_rng(seed)
    code = rng.standard_normal((3, labels))
    return 2 * rng.standard_normal((7, labels)), rng.random((7, labels)) @ code.T, code, strength * rng.random(3)


def enumerate_log_probabilities(log_odds, variates, code, precisions):
    """Return every assignment, and its log-probability for each row by eq. 20 to 22."""
    assignments = np.array(list(itertools.product([0, 1], repeat=code.shape[1])))
    scores = np.array(
        [
            np.log(expit((2 * y - 1) * log_odds)).sum(axis=1)
            + norm.logpdf(code @ y, variates, precisions**-0.5).sum(axis=1)
            for y in assignments
        ]
    ).T
    return assignments, scores - logsumexp(scores, axis=1, keepdims=True)


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 6), st.sampled_from([0.1, 3.0, 1e4]))
def test_exact_decoding_matches_brute_force(seed, labels, strength):
    parts = generate_potentials(seed, labels, strength)
    assignments, scores = enumerate_log_probabilities(*parts)
    joint = JointModel.from_predictions(*parts)
    assert np.isfinite(joint.compute_log_odds(exact=True)).all()
    np.testing.assert_allclose(expit(joint.compute_log_odds(exact=True)), np.exp(scores) @ assignments, atol=1e-8)
    np.testing.assert_array_equal(joint.compute_decisions(exact=True) > 0, assignments[scores.argmax(axis=1)])
    scores[:, ~assignments.any(axis=1)] = -np.inf
    nonempty = joint.compute_decisions(exact=True, allow_empty=False) > 0
    np.testing.assert_array_equal(nonempty, assignments[scores.argmax(axis=1)])


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(2, 6))
def test_mean_field_is_a_local_minimum_of_the_divergence(seed, labels):
    parts = generate_potentials(seed, labels, 2.0)
    assignments, scores = enumerate_log_probabilities(*parts)

    def compute_divergence(log_odds):
        log_q = np.log(expit(log_odds[:, None] * (2 * assignments - 1))).sum(axis=2)
        return np.sum(np.exp(log_q) * (log_q - scores), axis=1)

    solution = JointModel.from_predictions(*parts).compute_log_odds(exact=False)
    for step in np.vstack([np.eye(labels), -np.eye(labels)]) / 10:
        assert (compute_divergence(solution) <= compute_divergence(solution + step) + 1e-9).all()
    assert (compute_divergence(solution) <= compute_divergence(parts[0])).all()


def generate_rare_labels(empty_fraction):
    rng = np.random.default_rng(0)
    topic = rng.integers(20, size=1500)
    Y = (topic[:, None] == np.arange(20)) & (rng.random((1500, 1)) >= empty_fraction)
    return 0.6 * Y @ rng.standard_normal((20, 15)) + rng.standard_normal((1500, 15)), Y


def test_rare_labels_get_lower_thresholds_and_no_empty_set(tmp_path):
    X, Y = generate_rare_labels(0)
    spec = rd.parse("loss logistic\npenalty 0.01 * l2")
    rd.fit(spec.output(rd.ecoc), X[:500], Y[:500]).save(tmp_path / "model")
    model = rd.load(tmp_path / "model")
    assert model.predict(X[500:]).any(axis=1).all()
    assert model.score(X[500:], Y[500:]) > rd.fit(spec, X[:500], Y[:500]).score(X[500:], Y[500:]) + 0.2
    # One variate per label: the potential is neutral where the variate equals the threshold.
    thresholds = np.array([0.2, 0.7])
    joint = JointModel.from_predictions(np.zeros((1, 2)), thresholds[None], np.eye(2), np.full(2, 9.0), thresholds)
    np.testing.assert_allclose(joint.compute_log_odds(exact=True), 0, atol=1e-12)


def test_the_empty_set_is_predicted_if_training_has_it():
    X, Y = generate_rare_labels(0.5)
    model = rd.fit(rd.parse("loss logistic\npenalty 0.01 * l2\noutput ecoc"), X[:500], Y[:500])
    assert np.mean(~model.predict(X).any(axis=1)) > 0.4


def test_mean_field_agrees_with_exact_decoding():
    exact, approximate = (fit_spec(f"ecoc(cca, 5, weight=0.5, decode={method})") for method in ("exact", "mean_field"))
    assert np.mean(exact.predict(X_NEW) == approximate.predict(X_NEW)) > 0.95
    np.testing.assert_array_equal(approximate.predict(X_NEW), approximate.predict_proba(X_NEW) > 0.5)


@pytest.fixture(scope="module")
def regression():
    """Least squares in place of ridge, with the second half of the rows held out."""
    rng = np.random.default_rng(1)
    X = rng.standard_normal((400, 8))
    labels = (X @ rng.standard_normal((8, 5)) + 2 * rng.standard_normal((400, 5)) > 0).astype(float)
    design = np.column_stack([X, np.ones(400)])
    fitted, held_out = (design @ np.linalg.lstsq(design[rows], labels[rows])[0] for rows in (slice(400), slice(200)))
    held_out[:200] = np.nan
    return LabelRegression(X, np.ones(8), labels, np.ones(400), fitted, held_out)


def assert_parallel(rows, others, tolerance=1e-8):
    cosines = np.sum(rows * others, axis=1) / np.linalg.norm(rows, axis=1) / np.linalg.norm(others, axis=1)
    np.testing.assert_allclose(np.abs(cosines), 1, atol=tolerance)


def test_cca_is_the_svd_of_the_whitened_cross_covariance(regression):
    covariance = np.cov(regression.X, regression.labels, rowvar=False, bias=True)
    left = np.linalg.inv(np.linalg.cholesky(covariance[:8, :8]))
    right = np.linalg.inv(np.linalg.cholesky(covariance[8:, 8:] + VARIANCE_FLOOR * np.eye(5)))
    assert_parallel(compute_cca(regression, 5), np.linalg.svd(left @ covariance[:8, 8:] @ right.T)[2] @ right)


def test_pls_matches_scikit_learn(regression):
    assert_parallel(
        compute_pls(regression, 3), PLSSVD(3, scale=False).fit(regression.X, regression.labels).y_weights_.T
    )


def test_sparse_cca_has_few_labels_and_with_all_is_cca(regression):
    code = compute_sparse_cca(regression, 5, 2)
    assert np.count_nonzero(code, axis=1).max() == 2
    assert np.linalg.matrix_rank(code) == 5
    assert_parallel(compute_sparse_cca(regression, 5, 5), compute_cca(regression, 5))


def test_predictable_starts_with_the_least_held_out_error(regression):
    def compute_relative_error(rows):
        errors = (regression.labels - regression.held_out)[200:] @ rows.T
        return np.mean(errors**2, axis=0) / np.var(regression.labels @ rows.T, axis=0)

    alternatives = np.vstack([np.random.default_rng(0).standard_normal((2000, 5)), compute_cca(regression, 5)])
    assert (
        compute_relative_error(compute_predictable_directions(regression, 1))[0]
        <= compute_relative_error(alternatives).min() + 1e-4
    )


def test_predictable_can_be_longer_than_the_labels():
    code = fit_spec("ecoc(predictable, 12)").structure["code"]
    assert code.shape == (12, 5)
    assert len(np.unique(code.round(6), axis=0)) == 12


@pytest.mark.parametrize("code", CODES)
def test_a_code_beats_independent_classifiers(code):
    coded, plain = fit_spec(f"ecoc({code}, 5)"), fit_spec(None)
    assert coded.score(X_NEW, Y_NEW) > plain.score(X_NEW, Y_NEW) + 0.05
    np.testing.assert_allclose(coded.coef, plain.coef)


def test_zero_weight_leaves_the_classifiers_unchanged():
    np.testing.assert_allclose(
        fit_spec("ecoc(cca, 5, weight=0)").predict_proba(X_NEW), fit_spec(None).predict_proba(X_NEW)
    )


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge"])
def test_probabilities_are_calibrated(loss):
    probabilities = fit_spec(spec_text=f"loss {loss}\npenalty 0.02 * l2").predict_proba(X_NEW)
    independent = fit_spec(None).predict_proba(X_NEW)
    assert log_loss(Y_NEW.ravel(), probabilities.ravel()) < 1.05 * log_loss(Y_NEW.ravel(), independent.ravel())


@pytest.mark.filterwarnings("ignore::regdsl.DataWarning")
@pytest.mark.parametrize("decode", ["exact", "mean_field"])
@pytest.mark.parametrize("code", CODES)
def test_constant_duplicate_rare_and_unknown_labels(code, decode):
    partial_labels = np.where(np.random.default_rng(0).random(Y.shape) < 0.2, np.nan, Y)
    degenerate_labels = [np.zeros(300), np.ones(300), np.full(300, np.nan), np.arange(300) == 7]
    labels = np.column_stack([partial_labels, partial_labels[:, 0], 1 - partial_labels[:, 1], *degenerate_labels])
    model = fit_spec(f"ecoc({code}, 20, decode={decode})", Y=labels)
    assignments, probabilities = model.predict(X_NEW), model.predict_proba(X_NEW)
    np.testing.assert_array_equal(assignments[:, 5:7], np.column_stack([assignments[:, 0], 1 - assignments[:, 1]]))
    np.testing.assert_allclose(probabilities[:, 7:10], np.tile([0.5 / 301, 300.5 / 301, 0.5], (1000, 1)))
    assert np.isfinite(probabilities).all()
    assert not model.structure["code"][:, 7:10].any()
    assert np.mean((assignments[:, :5] == Y_NEW).all(axis=1)) > fit_spec(None, Y=partial_labels).score(X_NEW, Y_NEW)


@pytest.mark.parametrize("code", ["cca", "pls", "sparse_cca"])
def test_the_length_stops_at_the_rank(code):
    assert len(fit_spec(f"ecoc({code}, 99)").structure["code"]) == np.linalg.matrix_rank(Y - Y.mean(axis=0))
    assert len(fit_spec(f"ecoc({code}, 99)", X=X[:, :2]).structure["code"]) == 2


@pytest.mark.parametrize("code", CODES)
def test_constant_features_give_constant_probabilities(code):
    probabilities = fit_spec(f"ecoc({code})", X=np.ones((300, 2))).predict_proba(np.ones((3, 2)))
    assert np.isfinite(probabilities).all()
    assert np.ptp(probabilities, axis=0).max() < 1e-12


@pytest.mark.parametrize("code", CODES)
def test_sparse_features_give_the_same_model(code):
    sparse = fit_spec(f"ecoc({code}, 3)", X=sp.csr_array(X)).predict_proba(sp.csr_array(X_NEW))
    np.testing.assert_allclose(sparse, fit_spec(f"ecoc({code}, 3)").predict_proba(X_NEW), atol=5e-3)


def test_standardize_makes_units_irrelevant():
    units = np.geomspace(1e-3, 1e3, 12)
    spec_text = "loss logistic\npenalty 0.02 * l2\noption standardize=true"
    scaled = fit_spec("ecoc(pls, 2)", X=X * units, spec_text=spec_text).predict_proba(X_NEW * units)
    np.testing.assert_allclose(scaled, fit_spec("ecoc(pls, 2)", spec_text=spec_text).predict_proba(X_NEW), atol=1e-4)


def test_rows_of_zero_weight_are_ignored():
    weighted = fit_spec(X=np.vstack([X, X]), Y=np.vstack([Y, 1 - Y]), sample_weight=np.repeat([3.0, 0.0], 300))
    np.testing.assert_allclose(weighted.predict_proba(X_NEW), fit_spec().predict_proba(X_NEW), atol=1e-3)


def test_weights_act_like_repeated_rows():
    counts = np.random.default_rng(0).integers(1, 4, 300)
    rows = np.repeat(np.arange(300), counts)
    weighted, repeated = (
        fit_spec("ecoc(pls, 3)", sample_weight=counts),
        fit_spec("ecoc(pls, 3)", X[rows], Y[rows], groups=rows),
    )
    np.testing.assert_allclose(weighted.structure["code"], repeated.structure["code"], atol=1e-9)
    assert np.mean(weighted.predict(X_NEW) == repeated.predict(X_NEW)) > 0.97


def test_many_labels_are_decoded_row_by_row():
    X, Y = generate_related_labels(900, labels=25)
    model = fit_spec("ecoc", X[:600], Y[:600])
    assert model.score(X[600:], Y[600:]) > fit_spec(None, X[:600], Y[:600]).score(X[600:], Y[600:]) + 0.05
    np.testing.assert_allclose(model.predict_proba(X[:1]), model.predict_proba(X)[:1], atol=1e-9)
    with pytest.raises(rd.Error, match="at most 16 labels"):
        fit_spec("ecoc(decode=exact)", X, Y)


@pytest.mark.parametrize("kernel", ["", "\nkernel rbf(gamma=0.05)"])
def test_a_saved_model_predicts_identically(kernel, tmp_path):
    model = fit_spec(X=X[:120], Y=Y[:120], spec_text="loss squared_hinge\npenalty 0.02 * l2" + kernel)
    model.save(tmp_path / "coded.model")
    loaded = rd.load(tmp_path / "coded.model")
    np.testing.assert_array_equal(loaded.predict_proba(X_NEW), model.predict_proba(X_NEW))
    np.testing.assert_array_equal(loaded.structure["code"], model.structure["code"])


def test_the_length_can_be_tuned():
    assert fit_spec("ecoc(cca, tune(1, 4), weight=4)").chosen == {"ecoc.d": 4}


def test_hard_rules_hold_after_decoding():
    spec_text = 'loss logistic\npenalty 0.02 * l2\nconstraint one_of("0", "1", "2", "3")'
    assert (fit_spec("ecoc(cca, 1)", spec_text=spec_text).predict(X_NEW)[:, :4].sum(axis=1) == 1).all()


def test_the_builder_and_the_text_agree():
    spec = rd.Spec().loss(rd.logistic).output(rd.ecoc(rd.sparse_cca(2), 3, decode="mean_field"))
    assert spec == rd.parse("loss logistic\noutput ecoc(sparse_cca(2), 3, decode=mean_field)") == rd.parse(str(spec))


@pytest.mark.filterwarnings("ignore::regdsl.DataWarning")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spec_text": "loss squared\npenalty 1 * l2"}, "fits numbers"),
        ({"Y": Y[:, :4].argmax(axis=1)}, "one class a row"),
        ({"task": np.arange(300) % 2}, "tasks"),
        ({"Y": np.tile([0, 1], (300, 1))}, "constant"),
        ({"groups": np.zeros(300)}, "too few rows or groups"),
        ({"output": "ecoc(pca, 2)"}, "cca, pls, sparse_cca or predictable"),
        ({"output": "ecoc(cca, 0)"}, "at least 1"),
        ({"output": "ecoc(cca, 2, weight=-1)"}, "at least 0"),
    ],
)
def test_errors_name_their_cause(arguments, message):
    with pytest.raises(rd.Error, match=message):
        fit_spec(**arguments)


def test_the_code_follows_the_given_folds():
    weights = np.arange(300) % 7 > 0
    halves = [(np.arange(150), np.arange(150, 300)), (np.arange(150, 300), np.arange(150))]
    given = fit_spec(spec_text="loss logistic\npenalty l2", cv=iter(halves), sample_weight=weights).structure[
        "code_variances"
    ]
    first = np.arange(300)[weights] < 150
    kept = fit_spec(X=X[weights], Y=Y[weights], cv=[(first, ~first), (~first, first)]).structure["code_variances"]
    assert given == pytest.approx(kept)
    assert given != pytest.approx(fit_spec(sample_weight=weights).structure["code_variances"])
