"""The batched products and factorizations of many small tasks, against dense linear algebra and CVXPY."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import regdsl as rd
from regdsl_solvers.linalg.block_inverse import invert_coupled_blocks
from regdsl_solvers.objective.atoms import Coupling, Quadratic

TASK_COUNT = 12
WIDTH = 5


@pytest.mark.parametrize("rank", [0, 1, 4, TASK_COUNT])
def test_coupled_inverse_matches_dense_solve(rank):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((TASK_COUNT, 3, WIDTH))
    blocks = rows.mT @ rows
    diagonal = rng.uniform(0.01, 0.1, (TASK_COUNT, WIDTH))
    factors = rng.standard_normal((TASK_COUNT, rank))
    precision = np.linalg.inv(np.eye(TASK_COUNT) + factors @ factors.T)
    weights = np.array([2.0, 0.0, 0.5, 1.0, 0.0])
    columns = np.array([3, 0, 2])
    curvature = Quadratic(weights[columns], Coupling.from_precision(precision)).hessian((TASK_COUNT, len(columns)))
    matrix = scipy.linalg.block_diag(*blocks) + np.diag(diagonal.ravel()) + np.kron(precision, np.diag(weights))
    rhs = rng.standard_normal(diagonal.shape)
    solution = invert_coupled_blocks(blocks, diagonal, curvature, columns)(rhs)
    assert solution.ravel() == pytest.approx(np.linalg.solve(matrix, rhs.ravel()), rel=1e-6)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("term", ["l2", "pooled", "matrix_normal(tasks=T, features=identity)", "l21"])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_small_tasks_match_cvxpy(loss, term, convert):
    rng = np.random.default_rng(0)
    task = rng.permutation(np.repeat(np.arange(TASK_COUNT), 20 + np.arange(TASK_COUNT)))
    X = rng.standard_normal((len(task), WIDTH)) * [1, 1, 30, 1, 1]
    X[:, 0] = task % 2  # collinear with each task's intercept
    y = X[:, 1] + rng.standard_normal(len(task))
    inputs = {"T": 0.5 + np.eye(TASK_COUNT)} if "T" in term else {}
    spec = rd.parse(f"loss {loss}\npenalty 0.1 * {term}", **inputs)
    targets = y > 0 if loss == "logistic" else y
    fit, expected = (rd.fit(spec, convert(X), targets, task, solver=name) for name in ("native", "cvxpy"))
    assert fit.gap <= 1e-6
    assert fit.objective == pytest.approx(expected.objective, rel=2e-6)
