"""The packed columns, and coordinate descent on them, against dense linear algebra and CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from oracle import solve_minimum
from regdsl_solvers.linalg.design import ExplicitDesign, ProductDesign, StandardizedDesign
from regdsl_solvers.linalg.operators import Matrix, Select
from regdsl_solvers.methods.separable import SeparablePenalty
from regdsl_solvers.methods.working_set.coordinate_descent import BlockCoordinateDescent, create_partition
from regdsl_solvers.methods.working_set.group_qp import GroupQP
from regdsl_solvers.methods.working_set.history import PathHistory
from regdsl_solvers.methods.working_set.screening import ScreeningFollower
from regdsl_solvers.methods.working_set.solver import WorkingSet
from regdsl_solvers.methods.working_set.tolerance import Tolerance
from regdsl_solvers.objective import packed_columns
from regdsl_solvers.objective.atoms import L1, Box, Groups
from regdsl_solvers.objective.losses import Logistic, Multinomial, Squared
from regdsl_solvers.objective.packed_columns import PackedColumns
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem

DESIGN_KINDS = ["dense", "fortran", "sparse", "standardized", "standardized sparse", "product", "scaled"]


def create_design(kind, matrix):
    """Return a design with the entries of `matrix`."""
    width = matrix.shape[1]
    scale = np.linspace(0.3, 3, width)
    core, border = np.hsplit(matrix, [width - 1])
    shift = core.mean(axis=0)
    match kind:
        case "standardized":
            return StandardizedDesign(ExplicitDesign(core / scale[1:] + shift), shift, scale[1:], border)
        case "standardized sparse":
            return StandardizedDesign(ExplicitDesign(sp.csr_array(core / scale[1:])), 0 * shift, scale[1:], border)
        case "product":
            return ProductDesign(ExplicitDesign(matrix / scale), Matrix(np.diag(scale)))
        case "scaled":
            return ExplicitDesign(matrix / scale).scale_columns(scale)
    convert = {"dense": np.asarray, "fortran": np.asfortranarray, "sparse": sp.csr_array}[kind]
    return ExplicitDesign(convert(matrix))


def generate_matrix(rng, row_count, width):
    """The last column is the intercept's."""
    matrix = (1 + rng.standard_normal((row_count, width))) * (rng.random((row_count, width)) < 0.7)
    matrix[:, -1] = 1
    return matrix


def create_risk(design, loss, y, output_count=1, row_spans=None):
    weights = np.full(len(y), 1 / design.shape[0])
    return Risk(design, loss, y, weights, np.zeros(len(y)), output_count, row_spans, design.shape[1] - 1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(DESIGN_KINDS),
    row_count=st.integers(4, 70),
    width=st.integers(2, 11),
    outputs=st.sampled_from(["one", "shared rows", "tasks"]),
    exponent=st.sampled_from([-60, 0, 60]),
)
def test_packed_products_match_the_matrix(kind, row_count, width, outputs, exponent):
    rng = np.random.default_rng(row_count)
    matrix = generate_matrix(rng, row_count, width) * 10.0**exponent
    spans = (slice(0, 3), slice(3, row_count)) if outputs == "tasks" else None
    blocks = [matrix[span] for span in spans] if spans else [matrix] * (1 if outputs == "one" else 3)
    expected = scipy.linalg.block_diag(*blocks)
    y = 10.0**-exponent * rng.standard_normal(len(expected))
    packed = PackedColumns(create_risk(create_design(kind, matrix), Squared(), y, len(blocks), spans))
    point = 10.0 ** (-2 * exponent) * rng.standard_normal((len(blocks), width)) * (rng.random(width) < 0.7)
    np.testing.assert_allclose(packed.predict(point), expected @ point.ravel(), atol=1e-5 * 10.0**-exponent)
    np.testing.assert_allclose(packed.correlate(y).ravel(), y @ expected, atol=1e-4)


def test_a_large_sparse_design_is_packed_in_chunks(monkeypatch):
    monkeypatch.setattr(packed_columns, "_SPARSE_CHUNK_ENTRIES", 50)
    rng = np.random.default_rng(0)
    matrix = generate_matrix(rng, 40, 6)
    y = rng.standard_normal(40)
    packed = PackedColumns(create_risk(create_design("standardized sparse", matrix), Squared(), y))
    np.testing.assert_allclose(packed.correlate(y)[0], y @ matrix, atol=1e-4)


def create_penalty(rng, width, structure):
    """Return l1 and ridge weights, nonnegativity on every fourth column, and groups. The intercept is free."""
    is_feature = np.arange(width) < width - 1
    box = Box(np.where(is_feature & (np.arange(width) % 4 == 0), 0, -np.inf), np.full(width, np.inf))
    groups = None
    if structure != "entries":
        ids = np.append(rng.permutation(width - 1) // 3, width // 3 + 1)  # one group is empty
        weights = np.append(rng.choice([0.02, 0.5], width // 3 + 1), 0)
        groups = Groups(ids, weights, spans_outputs=structure == "spanning groups")
    return SeparablePenalty(rng.choice([0.0, 0.1], width) * is_feature, 0.03 * is_feature, box, groups)


def minimize_with_cvxpy(hessian, gradient, origin, penalty):
    """Return the least value of the model plus `penalty`."""
    point = cp.Variable(origin.shape)
    step = cp.vec(point - origin, order="C")
    cost = cp.quad_form(step, hessian, assume_PSD=True) / 2 + gradient.ravel() @ step
    cost += cp.sum(cp.abs(point) @ penalty.l1 + cp.square(point) @ penalty.ridge / 2)
    if (groups := penalty.groups) is not None:
        for group in np.unique(groups.ids):
            block = point[:, groups.ids == group]
            norms = cp.norm(block, "fro") if groups.spans_outputs else cp.sum(cp.norm(block, axis=1))
            cost += groups.weights[group] * norms
    return solve_minimum(cost, [point[:, penalty.box.low == 0] >= 0])


def evaluate_model(hessian, gradient, origin, penalty, point):
    step = (point - origin).ravel()
    return step @ hessian @ step / 2 + gradient.ravel() @ step + penalty.value(point)


@pytest.mark.parametrize("structure", ["entries", "groups", "spanning groups"])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("loss", [Squared(), Logistic(), Multinomial(3)], ids=["squared", "logistic", "multinomial"])
def test_column_model_matches_cvxpy(loss, kind, structure):
    rng = np.random.default_rng(0)
    matrix = generate_matrix(rng, 45, 10)
    y = np.where(np.arange(3)[:, None] == rng.integers(3, size=45), 1.0, -1.0).ravel()
    risk = create_risk(create_design(kind, matrix), loss, y, output_count=3)
    penalty = create_penalty(rng, 10, structure)
    origin = 0.1 * rng.random(risk.shape)
    expansion = risk.expand(risk.predict(origin))
    gradient = risk.correlate(expansion.slopes)
    model = BlockCoordinateDescent(
        risk, PackedColumns(risk), create_partition(penalty), expansion.hessian, 600, risk.intercept
    )
    point, is_solved = model.minimize(penalty, origin, gradient, Tolerance(1e-4))

    design = scipy.linalg.block_diag(*[matrix] * 3)
    hessian = design.T @ expansion.hessian.apply_each(design.T).T
    case = (hessian + hessian.T) / 2, gradient, origin, penalty
    assert is_solved
    assert 0 < np.count_nonzero(point) < point.size
    assert evaluate_model(*case, point) == pytest.approx(minimize_with_cvxpy(*case), abs=1e-6)


@pytest.mark.parametrize("noise", [1.0, 0.01], ids=["independent", "collinear"])
def test_gram_model_matches_cvxpy(noise):
    rng = np.random.default_rng(1)
    matrix = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 13)) + noise * rng.standard_normal((60, 13))
    hessian = matrix.T @ matrix / 60
    gradient = (matrix @ rng.standard_normal(13) @ matrix / 60)[None]
    penalty = create_penalty(rng, 13, "groups")
    origin = np.zeros((1, 13))
    updated = gradient.copy()
    point, is_solved = GroupQP(hessian, np.ones(13), penalty).minimize(penalty, origin, updated, Tolerance(1e-7))
    case = hessian, gradient, origin, penalty
    assert is_solved
    assert evaluate_model(*case, point) == pytest.approx(minimize_with_cvxpy(*case), abs=1e-7)
    np.testing.assert_allclose(updated, gradient + point @ hessian, atol=1e-9)


def test_extrapolation_follows_a_parabola_and_stops_at_kinks():
    def create_l1(strength):
        return SeparablePenalty(np.full(4, strength), np.zeros(4), None, None)

    history = PathHistory()
    for strength in 4.0, 3.0, 2.0:
        history.append(create_l1(strength), np.array([[strength**2, strength - 1.5, max(3.5 - strength, 0), 0]]))
    np.testing.assert_allclose(history.extrapolate(create_l1(1.0)), [[1, 0, 1.5, 0]])
    assert history.extrapolate(create_l1(3.0)) is None


@pytest.mark.parametrize("noise", [1.0, 1e-3], ids=["independent", "collinear"])
@pytest.mark.parametrize("ratio", [0.7, 0.01], ids=["short steps", "long steps"])
def test_approximate_path_is_within_its_tolerance(noise, ratio):
    rng = np.random.default_rng(2)
    matrix = rng.standard_normal((70, 6)) @ rng.standard_normal((6, 150)) + noise * rng.standard_normal((70, 150))
    matrix[:, -1] = 1
    y = matrix[:, :5].sum(axis=1) + noise * rng.standard_normal(70)
    risk = create_risk(ExplicitDesign(matrix), Squared(), y)
    strengths = 10 * ratio ** np.arange(np.log(1e-4 * noise) / np.log(ratio))
    features = Select(np.arange(149), 150)
    problems = [Problem(risk, (Pair(L1(strength), features),)) for strength in strengths]
    solutions = WorkingSet(is_approximate=True).path(problems, 1e-4, None)
    assert ScreeningFollower.find(problems[0]) is not None
    for index in np.linspace(0, len(problems) - 1, 4).astype(int):
        point = cp.Variable(150)
        optimum = solve_minimum(cp.sum_squares(matrix @ point - y) / 140 + strengths[index] * cp.norm1(point[:-1]))
        assert problems[index].value(solutions[index].coefficients) == pytest.approx(optimum, rel=3e-4)
        assert solutions[index].value == pytest.approx(optimum, rel=3e-4)
