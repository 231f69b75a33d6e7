"""Each operator against a reference matrix, and the basis that certificates and rewrites rely on."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import regdsl as rd
from oracle import FEATURE_COUNT, INPUTS, OPERATORS
from regdsl.training.binding import bind_data
from regdsl.training.compiler import CompiledSpec
from regdsl_solvers.common.arrays import to_dense
from regdsl_solvers.linalg import operators
from regdsl_solvers.linalg.design import ExplicitDesign, ProductDesign, StandardizedDesign


def build_operator(name):
    spec = rd.parse(f"loss squared\npenalty 1 * compress({name}, l1)", **INPUTS)
    return (
        CompiledSpec(spec, bind_data(spec, np.eye(FEATURE_COUNT), np.arange(FEATURE_COUNT))).terms[0].pairs[0].operator
    )


def check_operator(operator):
    height, width = operator.shape
    matrix = to_dense(operator.matrix)
    assert pytest.approx(matrix, abs=1e-10) == operator.apply(np.eye(width)).T
    assert operator.adjoint(np.eye(height)) == pytest.approx(matrix, abs=1e-10)
    basis = operator.basis
    inverse = basis.completion.solve(np.eye(width)).T
    assert basis.completion.solve_adjoint(np.eye(width)) == pytest.approx(inverse, abs=1e-8)
    assert basis.completion.apply(inverse.T) == pytest.approx(np.eye(width), abs=1e-8)
    assert (matrix @ inverse)[basis.rows] == pytest.approx(np.eye(width)[basis.columns], abs=1e-8)
    assert len(basis.rows) == np.linalg.matrix_rank(matrix)


@pytest.mark.parametrize("name", OPERATORS)
def test_language_operator_matches_reference_matrix(name):
    operator = build_operator(name)
    check_operator(operator)
    probe = np.random.default_rng(0).standard_normal(FEATURE_COUNT)
    assert np.sort(np.abs(operator.apply(probe[None])[0])) == pytest.approx(np.sort(np.abs(OPERATORS[name] @ probe)))


@pytest.mark.parametrize("operator", [operators.Wavelet("db2", (8, 4)), operators.Cosine((2, 3, 4))])
def test_transforms_of_several_axes_are_orthonormal(operator):
    check_operator(operator)
    assert operator.matrix @ operator.matrix.T == pytest.approx(np.eye(operator.shape[0]), abs=1e-10)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(1, 12))
def test_random_operator_has_consistent_adjoint_and_basis(seed, width, height):
    rng = np.random.default_rng(seed)
    tails = rng.integers(width, size=height)
    heads = (tails + rng.integers(1, width, size=height)) % width
    check_operator(operators.create_edge_differences(heads, tails, rng.uniform(-2, 2, height), width))
    check_operator(operators.create_operator(rng.integers(-1, 2, (height, width)) + np.eye(height, width) * 0.5))
    directions = np.linalg.qr(rng.standard_normal((width, min(height, width - 1))))[0].T
    scaling = operators.SpectralScaling(directions, rng.uniform(0.5, 2, len(directions)), 0.7)
    for operator in scaling, operators.Complement(directions), operators.Remainder(directions):
        check_operator(operators.embed_operator(operator, np.arange(operator.shape[1]) + 1, operator.shape[1] + 2))


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, sp.csr_array])
@pytest.mark.parametrize("is_centered", [False, True])
@pytest.mark.parametrize("is_transformed", [False, True])
def test_matrix_free_design_matches_explicit_matrix(convert, is_centered, is_transformed):
    rng = np.random.default_rng(0)
    X = rng.random((9, 5)).round()
    shift = rng.random(5) * is_centered
    scale = rng.random(5)
    border = rng.random((9, 2))
    design = StandardizedDesign(ExplicitDesign(convert(X)), shift, scale, border)
    matrix = np.hstack([(X - shift) * scale, border])
    if is_transformed:
        design = ProductDesign(design, operators.Smooth(7))
        matrix = matrix @ operators.Smooth(7).matrix
    row_weights = rng.random(9)
    column_weights = rng.random(7)
    labels = np.array([0, 0, 1, 2, 1, 1, 0])
    assert to_dense(design.matrix) == pytest.approx(matrix)
    assert design.adjoint(np.eye(9)) == pytest.approx(matrix)
    assert design.compute_gram(row_weights) == pytest.approx(matrix.T * row_weights @ matrix)
    assert design.compute_kernel(column_weights) == pytest.approx(matrix * column_weights @ matrix.T)
    assert np.log(design.compute_gram_diagonal(row_weights)) == pytest.approx(
        np.log(row_weights @ matrix**2), abs=1 if is_transformed else 1e-9
    )
    assert design.merge_columns(labels, 3).matrix == pytest.approx(matrix @ np.eye(3)[labels])
    assert to_dense(design.select_rows(np.array([1, 4])).select_columns(np.array([0, 3, 6])).matrix) == pytest.approx(
        matrix[[1, 4]][:, [0, 3, 6]]
    )
