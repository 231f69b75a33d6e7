"""Threads share operators without changing them, and a fit does not modify the warning filters."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import pywt
import scipy.sparse as sp

import regdsl as rd
from regdsl_solvers.linalg.operators import Factored, Wavelet


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_threads_share_a_factorization(convert):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((100, 100))
    rows = rng.standard_normal((20, 100))
    operator = Factored(convert(matrix))
    with ThreadPoolExecutor(4) as pool:
        solutions = list(pool.map(operator.solve, [rows] * 200))
    assert np.abs(np.array(solutions) - np.linalg.solve(matrix, rows.T).T).max() < 1e-8


@pytest.mark.parametrize("solver", ["cvxpy", "native"])
def test_concurrent_fits_agree_and_never_set_a_warning_filter(monkeypatch, solver):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 16))
    spec = rd.parse('loss logistic\npenalty 0.02 * compress(wavelet("db4", 16), l1)')
    expected = rd.fit(spec, X, X[:, 0] > 0, solver=solver)
    filters = list(warnings.filters)
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.delattr(warnings.catch_warnings, "__enter__")
        fits = list(pool.map(lambda _: rd.fit(spec, X, X[:, 0] > 0, solver=solver), range(8)))
    assert warnings.filters == filters
    assert [fit.objective for fit in fits] == pytest.approx([expected.objective] * 8, rel=1e-12)


def test_wavelet_matches_the_multilevel_transform():
    image = np.random.default_rng(0).standard_normal((8, 16))
    with pytest.warns(UserWarning, match="boundary"):
        expected = pywt.coeffs_to_array(pywt.wavedecn(image, "db4", "periodization", 3))[0]
    assert Wavelet("db4", image.shape).apply(image.reshape(1, -1))[0] == pytest.approx(expected.ravel())
