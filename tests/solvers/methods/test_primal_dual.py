"""The primal-dual solver for total variation, against hand-written CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import regdsl as rd
from oracle import LOSSES, Case, solve_minimum

MASK = np.ones((4, 5, 4), dtype=bool)
MASK[0, :2] = MASK[2, 2, 1] = False
VOXELS = np.argwhere(MASK)
COEFFICIENTS = 0.5 * ((VOXELS[:, 0] >= 2) & (VOXELS[:, 1] >= 2))


def create_axis_differences(axis):
    """Return each voxel's forward difference along `axis`, or 0 if it has no neighbor there."""
    is_successor = (VOXELS[:, None] + np.eye(3)[axis] == VOXELS).all(axis=2)
    return is_successor - np.diag(is_successor.sum(axis=1))


DIFFERENCES = [create_axis_differences(axis) for axis in range(3)]


def lower_variation(w, norm):
    return cp.sum(cp.norm(cp.vstack([matrix @ w for matrix in DIFFERENCES]), norm, axis=0))


PENALTIES = {
    "0.03 * total_variation(mask=M, isotropic=true) + 0.03 * l1": lambda w: (
        0.03 * lower_variation(w, 2) + 0.03 * cp.norm1(w),
        [],
    ),
    "0.02 * total_variation(mask=M)": lambda w: (0.02 * lower_variation(w, 1), []),
    "0.02 * total_variation(mask=M) + 0.1 * l2\nrequire bounds(0, 0.3)": lambda w: (
        0.02 * lower_variation(w, 1) + 0.05 * cp.sum_squares(w),
        [w >= 0, w <= 0.3],
    ),
    "0.02 * total_variation(mask=M) + 0.02 * group(71)": lambda w: (
        0.02 * lower_variation(w, 1) + 0.02 * np.sqrt(71) * cp.norm(w),
        [],
    ),
}
SPARSE_VARIATION = next(iter(PENALTIES))


def create_data(loss):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, len(VOXELS)))
    signal = X @ COEFFICIENTS + 0.3 * rng.standard_normal(len(X))
    if loss == "poisson":
        return X, rng.poisson(np.exp(signal)).astype(float)
    return X, np.sign(signal) if loss in ("logistic", "squared_hinge") else signal


def parse_spec(loss, penalty):
    return rd.parse(f"loss {loss}\npenalty {penalty}", M=MASK)


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        *(("squared", each) for each in PENALTIES),
        *((each, SPARSE_VARIATION) for each in ("logistic", "poisson", "squared_hinge")),
    ],
)
def test_objective_matches_cvxpy(loss, penalty):
    X, y = create_data(loss)
    fit = rd.fit(parse_spec(loss, penalty), X, y, solver="primal_dual")
    w = cp.Variable(len(VOXELS))
    cost, constraints = PENALTIES[penalty](w)
    expected = solve_minimum(cp.sum(LOSSES[loss](y, X @ w + cp.Variable())) / len(y) + cost, constraints)
    assert fit.converged
    assert fit.objective == pytest.approx(expected, rel=3e-6)


def test_denoising_with_unknown_voxels_matches_cvxpy():
    y = COEFFICIENTS + 0.2 * np.random.default_rng(0).standard_normal(len(VOXELS))
    y[::7] = np.nan
    known = np.flatnonzero(~np.isnan(y))
    fit = rd.denoise(parse_spec("squared", "0.002 * total_variation(mask=M, isotropic=true)"), y, solver="primal_dual")
    w = cp.Variable(len(y))
    expected = solve_minimum(cp.sum_squares(w[known] - y[known]) / (2 * len(known)) + 0.002 * lower_variation(w, 2), [])
    assert fit.converged
    assert fit.objective == pytest.approx(expected, rel=3e-6)


def test_zeros_and_ties_are_exact():
    spec = parse_spec("squared", "0.05 * total_variation(mask=M) + 0.05 * l1")
    fit, expected = (rd.fit(spec, *create_data("squared"), solver=name) for name in ("primal_dual", "cut_pursuit"))
    np.testing.assert_array_equal(fit.coef == 0, expected.coef == 0)
    assert len(np.unique(fit.coef)) == len(np.unique(expected.coef)) < len(VOXELS) / 2


def test_folds_score_as_those_of_an_active_set_method():
    spec = parse_spec("squared", "tune(0.3, 0.1, 0.03, 0.01) * (total_variation(mask=M) + l1)")
    fit, expected = (rd.fit(spec, *create_data("squared"), solver=name) for name in ("primal_dual", "cut_pursuit"))
    assert fit.chosen == expected.chosen
    for name, curve in fit.cv.items():
        np.testing.assert_allclose(
            curve.fold_scores.mean(axis=0), expected.cv[name].fold_scores.mean(axis=0), rtol=0.03
        )


def test_tuning_denoises_a_large_image():
    image = np.zeros((46, 46))
    image[10:30, 15:40] = 1
    noisy = image + 0.3 * np.random.default_rng(0).standard_normal(image.shape)
    fit = rd.denoise(rd.parse("loss squared\npenalty total_variation"), noisy, cv=2)
    assert fit.solver == "primal_dual"
    assert fit.converged
    assert np.std(fit.structure["denoised"] - image) < 0.1


@pytest.mark.parametrize(
    "seed", [507, 2362, 1702], ids=["rejected epochs", "linear tails", "interpolation with an intercept"]
)
def test_step_sizes_stay_stable(seed):
    case = Case.random(seed)
    fit = case.fit("primal_dual")
    assert fit.converged
    assert case.relative_error(case.value_at(fit.coef, fit.intercept), case.optimum()) <= 2e-6


def test_rejects_second_differences():
    spec = rd.parse("loss squared\npenalty 0.1 * compress(diff(order=2), l1)")
    with pytest.raises(rd.Error, match="not norms of differences"):
        rd.fit(spec, sp.eye_array(20), np.arange(20.0) ** 2, solver="primal_dual")
