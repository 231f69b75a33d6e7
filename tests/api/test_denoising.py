"""`denoise` against CVXPY, and the plots of images."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.fft

import regdsl as rd
from oracle import compute_total_variation, solve_minimum

rng = np.random.default_rng(0)
clean = np.add.outer(np.arange(8) > 2, np.arange(10) > 5) * 1.0
image = clean + 0.3 * rng.standard_normal(clean.shape)


@pytest.mark.parametrize(("term", "norm"), [("total_variation(isotropic=true)", 2), ("compress(grid)", 1)])
def test_image_with_unknown_pixels_matches_cvxpy(term, norm):
    is_known = np.random.default_rng(0).random(image.shape) < 0.8
    W = cp.Variable((1, image.size))
    risk = cp.sum_squares((W[0] - image.ravel())[is_known.ravel()]) / 2 / is_known.sum()
    expected = solve_minimum(risk + 0.003 * compute_total_variation(W, np.ones(image.shape), norm))
    fit = rd.denoise(rd.parse(f"loss squared\npenalty 0.003 * {term}"), np.where(is_known, image, np.nan))
    assert fit.converged
    assert fit.objective == pytest.approx(expected, rel=2e-6)


def test_transform_takes_the_shape_of_the_image():
    transformed = scipy.fft.dctn(image, norm="ortho")
    expected = scipy.fft.idctn(transformed - np.clip(transformed, -0.4, 0.4), norm="ortho")
    fit = rd.denoise(rd.Spec().loss(rd.squared).penalty(0.4 / image.size * rd.compress(rd.dct)), image)
    np.testing.assert_allclose(fit.structure["denoised"], expected, atol=1e-4)
    assert "dct(8, 10)" in fit.spec


def test_tuning_by_leaving_points_out_reduces_the_error():
    fit = rd.denoise(rd.parse("loss squared\npenalty total_variation"), image)
    assert np.mean((fit.structure["denoised"] - clean) ** 2) < np.mean((image - clean) ** 2) / 2


def test_saved_fit_plots_data_and_means_on_the_scale_of_y(tmp_path):
    counts = rng.poisson(np.repeat([2, 20], 30))
    rd.denoise(rd.parse("loss poisson\npenalty 0.1 * total_variation"), counts, offset=1).save(tmp_path / "m.model")
    fit = rd.load(tmp_path / "m.model")
    data_line, fit_line = fit.plot().axes[0].lines
    np.testing.assert_array_equal(data_line.get_ydata(), counts)
    np.testing.assert_allclose(fit_line.get_ydata(), np.exp(fit.coef + 1))


def test_saved_coefficients_are_plotted_inside_their_mask(tmp_path):
    mask = clean > 0
    X = rng.standard_normal((30, mask.sum()))
    spec = rd.parse("loss squared\npenalty 0.1 * total_variation(mask=M)", M=mask)
    rd.fit(spec, X, X[:, :20].sum(axis=1)).save(tmp_path / "m.model")
    fit = rd.load(tmp_path / "m.model")
    drawn = fit.plot().axes[0].images[0].get_array()
    np.testing.assert_array_equal(drawn.mask, ~mask)
    np.testing.assert_array_equal(drawn[mask], fit.coef)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("loss logistic\npenalty l2", {}, "takes a loss of numbers"),
        ("loss squared\npenalty l2\noption intercept=true", {}, "no intercept"),
        ("loss squared\npenalty l2", {"sample_weight": np.ones(3)}, "must broadcast to the shape of y"),
        ("loss squared\npenalty total_variation(mask=[[1, 2]])", {}, "mask must hold true and false"),
        ("loss squared\npenalty total_variation(mask=[[1, 0]])", {}, "mask has the shape"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(text, arguments, message):
    with pytest.raises(rd.Error, match=message):
        rd.denoise(rd.parse(text), image, **arguments)


def test_relaxed_fit_is_the_mean_of_each_segment():
    signal = np.repeat([0.0, 2.0, 1.0], 30) + 0.1 * np.random.default_rng(0).standard_normal(90)
    coef = rd.denoise(rd.parse("loss squared\npenalty 0.02 * total_variation\noption relax=1"), signal).coef
    assert len(np.unique(coef)) < 10
    np.testing.assert_allclose(coef, [signal[coef == value].mean() for value in coef], atol=1e-6)
