"""Sparse factorizations, and the measures that predict their cost."""

import numpy as np
import pytest
import scipy.sparse as sp

from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.factors import SparseInverse
from regdsl_solvers.linalg.operators import Differences, create_grid_differences
from regdsl_solvers.linalg.sparsity import estimate_dense_block_size

OPERATORS = {
    "tridiagonal": Differences(80),
    "banded": Differences(80, order=3),
    "general": create_grid_differences((2, 40)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_sparse_inverse_solves_and_forms_the_kernel(name):
    rng = np.random.default_rng(0)
    matrix = sp.csr_array(OPERATORS[name].matrix.T @ OPERATORS[name].matrix)
    diagonal = rng.uniform(0.1, 1, 80)
    X = rng.standard_normal((5, 80))
    expected = np.linalg.solve(matrix.toarray() + np.diag(diagonal), X.T)
    inverse = SparseInverse(matrix, diagonal)
    np.testing.assert_allclose(inverse(X[0]), expected[:, 0], atol=1e-9)
    np.testing.assert_allclose(inverse(X.T), expected, atol=1e-9)
    np.testing.assert_allclose(inverse.compute_kernel(ExplicitDesign(X)), X @ expected, atol=1e-8)


def test_dense_block_size_ignores_the_column_order_and_counts_dense_rows():
    shuffled_chain = Differences(2000).matrix[:, np.random.default_rng(0).permutation(2000)]
    assert estimate_dense_block_size([shuffled_chain]) <= 2
    assert estimate_dense_block_size([shuffled_chain, sp.csr_array(np.ones((10, 2000)))]) in (11, 12)
