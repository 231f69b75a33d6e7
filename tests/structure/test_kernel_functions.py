"""The rbf and polynomial kernels and their feature maps, against scikit-learn's pairwise kernels."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

from regdsl.structure.reductions.kernels import Kernel, KernelFeatures

CENTER = np.array([0.5, -1.0, 0.0])
SCALE = np.array([2.0, 0.5, 1.0])

with_kernels = pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (Kernel(CENTER, SCALE, 0.3), partial(rbf_kernel, gamma=0.3)),
        (Kernel(CENTER, SCALE, 0.3, 2, 1.5), partial(polynomial_kernel, gamma=0.3, degree=2, coef0=1.5)),
        (Kernel(CENTER, SCALE, 0.3, 3, 0.0), partial(polynomial_kernel, gamma=0.3, degree=3, coef0=0)),
    ],
    ids=["rbf", "poly", "homogeneous_poly"],
)
with_storage = pytest.mark.parametrize("convert", [np.asarray, sp.csr_array], ids=["dense", "sparse"])


def generate_rows(row_count):
    rng = np.random.default_rng(row_count)
    return rng.standard_normal((row_count, 3)) * (rng.random((row_count, 3)) < 0.7)


@with_kernels
@with_storage
@pytest.mark.parametrize("convert_landmarks", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
def test_kernel_matches_scikit_learn(kernel, reference, convert, convert_landmarks):
    X = generate_rows(7)
    landmarks = generate_rows(15)
    expected = reference((X - CENTER) / SCALE, (landmarks - CENTER) / SCALE)
    np.testing.assert_allclose(kernel(convert(X), convert_landmarks(landmarks)), expected, atol=1e-11)


@with_kernels
@with_storage
def test_feature_inner_products_reproduce_the_kernel(kernel, reference, convert):
    X = generate_rows(7)
    landmarks = np.tile(generate_rows(15), (2, 1))  # duplicates make the kernel matrix singular
    features = KernelFeatures.from_landmarks(kernel, convert(landmarks))
    expected = reference((X - CENTER) / SCALE, (landmarks - CENTER) / SCALE)
    assert features(convert(X)).shape[1] <= 15
    np.testing.assert_allclose(features(convert(X)) @ features(convert(landmarks)).T, expected, atol=1e-8)
