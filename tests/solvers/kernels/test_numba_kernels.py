"""Each Numba kernel, called directly, against CVXPY, networkx, scikit-learn or dense linear algebra."""

import cvxpy as cp
import networkx as nx
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from sklearn.covariance import graphical_lasso

from oracle import solve_minimum
from regdsl_solvers.kernels import active_set, chain, covariance_sweeps, graphs, triangular

with_seeds = pytest.mark.parametrize("seed", range(4))


@pytest.mark.parametrize("size", [2, 3, 30])
@pytest.mark.parametrize("strength", [0.1, 1.0, 100.0])
def test_chain_prox_matches_cvxpy(size, strength):
    rng = np.random.default_rng(size)
    signal = rng.standard_normal(size)
    weights = np.r_[strength * rng.choice([0, 0.5, 1, 2], size - 1), 0]
    actual = np.empty(size)
    chain.denoise_chain(signal, weights, actual)
    expected = cp.Variable(size)
    solve_minimum(cp.sum_squares(expected - signal) / 2 + weights[:-1] @ cp.abs(cp.diff(expected)))
    np.testing.assert_allclose(actual, expected.value, atol=1e-5)


@with_seeds
def test_active_set_solver_matches_cvxpy(seed):
    rng = np.random.default_rng(seed)
    size = 20
    design = rng.standard_normal((25, size)) + rng.standard_normal((25, 1))
    hessian = design.T @ design
    linear = 5 * rng.standard_normal(size)
    l1_weights = rng.choice([0.0, 1.0, 4.0], size)
    ridge_weights = rng.choice([0.0, 0.5], size)
    lower = rng.choice([-np.inf, -0.2, 0.0], size)
    upper = rng.choice([np.inf, 0.3], size)
    limits = np.array([l1_weights, ridge_weights, lower, upper, np.full(size, 1e-10), ridge_weights])
    x = np.zeros(size)
    gradient = linear.copy()
    factor = np.zeros((size, size))
    order = np.zeros(size, np.intp)
    count, converged = active_set.minimize(hessian, gradient, x, limits, factor, order, 0, 200)

    expected = cp.Variable(size)
    penalty = l1_weights @ cp.abs(expected) + ridge_weights @ expected**2 / 2
    bounds = [expected >= np.maximum(lower, -100), expected <= np.minimum(upper, 100)]
    solve_minimum(cp.sum_squares(design @ expected) / 2 + linear @ expected + penalty, bounds)
    assert converged
    np.testing.assert_allclose(x, expected.value, atol=1e-5)
    np.testing.assert_allclose(gradient, linear + hessian @ x, atol=1e-10)
    triangle = np.triu(factor[:count, :count])
    active_hessian = (hessian + np.diag(ridge_weights))[np.ix_(order[:count], order[:count])]
    np.testing.assert_allclose(triangle.T @ triangle, active_hessian, atol=1e-10)


@pytest.mark.parametrize("alpha", [0.02, 0.3])
def test_covariance_sweeps_match_scikit_learn(alpha):
    rng = np.random.default_rng(0)
    size = 9
    correlation = np.corrcoef(rng.standard_normal((40, size)) + rng.standard_normal((40, 1)), rowvar=False)
    # The kernel penalizes the diagonal and scikit-learn does not, so their inputs differ by alpha·I.
    sample_covariance = correlation - alpha * np.identity(size)
    roots = np.full(size, np.sqrt(alpha))
    covariance = correlation.copy()
    regression = np.zeros((size, size))
    diagonal = np.ones(size)
    state = (sample_covariance, roots, covariance, regression, diagonal)
    changes = [covariance_sweeps.sweep_covariance(*state, 1e-12, np.empty(size * size)) for _ in range(40)]
    precision = np.empty((size, size))
    dual = np.empty((size, size))
    precision_norm = covariance_sweeps.compute_primal_and_dual(*state, precision, dual)

    expected_covariance, expected_precision = graphical_lasso(correlation, alpha, tol=1e-9, enet_tol=1e-12)
    assert changes[-1] < 1e-18 < changes[0]
    np.testing.assert_allclose(precision, expected_precision, atol=1e-6)
    np.testing.assert_allclose(dual, expected_covariance, atol=1e-6)
    assert precision_norm == pytest.approx(np.abs(expected_precision).sum(), rel=1e-6)


@with_seeds
def test_component_labels_match_networkx(seed):
    rng = np.random.default_rng(seed)
    heads, tails = rng.integers(30, size=(2, 40))
    joined = rng.random(40) < 0.6
    labels = np.empty(30, np.intp)
    count = graphs.label_components(heads, tails, joined, labels)
    graph = nx.empty_graph(30)
    graph.add_edges_from(zip(heads[joined], tails[joined], strict=True))
    expected = sorted(nx.connected_components(graph), key=min)
    assert [set(np.flatnonzero(labels == label)) for label in range(count)] == expected


def test_column_sums_match_a_matrix_product():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((5, 9))
    weights = rng.standard_normal(9)
    run_starts = np.array([0, 2, 3, 7, 9])
    run_labels = np.array([1, 0, 1, 2])
    sums = np.ones((5, 3))
    graphs.sum_columns(matrix, run_starts, run_labels, weights, sums)
    membership = np.identity(3)[np.repeat(run_labels, np.diff(run_starts))]
    np.testing.assert_allclose(sums, 1 + (matrix * weights) @ membership, atol=1e-12)


@with_seeds
def test_minimum_cut_matches_networkx(seed):
    rng = np.random.default_rng(seed)
    node_count = 25
    # Arcs 2e and 2e + 1 are the two directions of edge e.
    origins = np.array(nx.gnm_random_graph(node_count, 45, seed=seed).edges).ravel()
    destinations = origins[np.arange(len(origins)) ^ 1]
    capacities = rng.integers(0, 4, len(origins)).astype(float)
    supplies = rng.integers(-6, 7, node_count).astype(float)
    arcs = np.argsort(origins, kind="stable")
    starts = np.r_[0, np.cumsum(np.bincount(origins, minlength=node_count))]
    residuals = capacities.copy()
    excess = supplies.copy()
    side = np.zeros(node_count, np.intp)
    graphs.compute_minimum_cut(starts, arcs, destinations[arcs], residuals, excess, 1e-12, side)

    graph = nx.DiGraph()
    graph.add_weighted_edges_from(zip(origins, destinations, capacities, strict=True), "capacity")
    for node, supply in enumerate(supplies):
        graph.add_edge(*(("source", node) if supply > 0 else (node, "sink")), capacity=abs(supply))
    source_side = {"source", *np.flatnonzero(side)}
    cut_edges = nx.edge_boundary(graph, source_side, data="capacity")
    assert sum(capacity for *_, capacity in cut_edges) == nx.minimum_cut_value(graph, "source", "sink")
    assert residuals.min() >= 0
    np.testing.assert_array_equal(excess, supplies - np.bincount(origins, capacities - residuals, node_count))
    assert excess[side == 1].min(initial=0) >= 0 >= excess[side == 0].max(initial=0)


def test_forward_substitution_matches_scipy():
    rng = np.random.default_rng(0)
    lower = np.tril(rng.standard_normal((12, 12)) * (rng.random((12, 12)) < 0.4), -1) + np.identity(12)
    right_hand_sides = rng.standard_normal((12, 3))
    expected = scipy.linalg.solve_triangular(lower, right_hand_sides, lower=True)
    factor = sp.csc_array(lower)
    triangular.solve_unit_lower(factor.indptr, factor.indices, factor.data, right_hand_sides)
    np.testing.assert_allclose(right_hand_sides, expected, atol=1e-12)
