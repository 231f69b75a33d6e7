"""Identities that every atom must satisfy. An atom class without an entry in `CASES` fails the first test."""

from collections.abc import Callable
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest

from oracle import find_concrete_subclasses, solve_minimum
from regdsl_solvers.objective.atoms import L1, Atom, BallSupport, Box, Coupling, Groups, Nuclear, Quadratic
from regdsl_solvers.objective.custom import Custom

SHAPE = (3, 6)
STEP = 0.7
WEIGHTS = np.array([0.5, 1.0, 2.0, 0.3, 1.5, 4.0])
GROUP_IDS = np.array([1, 0, 2, 0, 1, 1])
GROUP_WEIGHTS = np.array([0.5, 6.0, 1.0])
LOWER = np.array([-0.5, 0.0, -np.inf, 0.2, -np.inf, -1.0])
UPPER = np.array([0.5, np.inf, 0.3, 0.2, np.inf, -0.4])
COUPLING_ROOT = np.array([[1.0, 0.5, 0.0], [0.0, 1.0, -0.3], [0.2, 0.0, 2.0]])
CENTERING = np.identity(3) - 1 / 3


@dataclass(frozen=True)
class AtomCase:
    """An atom with its cost and constraints written independently in CVXPY. A norm also has its dual norm."""

    atom: Atom
    build_cost: Callable
    compute_dual_norm: Callable | None = None
    build_constraints: Callable = lambda U: []


class AbsolutePenalty:
    def value(self, w):
        return np.abs(w).sum()

    def prox(self, w, step):
        return np.sign(w) * np.maximum(np.abs(w) - step, 0)


def split_groups(U):
    return [(weight, U[:, np.flatnonzero(index == GROUP_IDS)]) for index, weight in enumerate(GROUP_WEIGHTS)]


def build_box_constraints(U):
    lower_bounds = [U[:, index] >= LOWER[index] for index in np.flatnonzero(np.isfinite(LOWER))]
    return lower_bounds + [U[:, index] <= UPPER[index] for index in np.flatnonzero(np.isfinite(UPPER))]


CASES = {
    "l1": AtomCase(L1(0.8), lambda U: 0.8 * cp.sum(cp.abs(U)), lambda V: np.abs(V).max() / 0.8),
    "weighted_l1": AtomCase(L1(WEIGHTS), lambda U: cp.sum(cp.abs(U) @ WEIGHTS), lambda V: np.abs(V / WEIGHTS).max()),
    "quadratic": AtomCase(Quadratic(WEIGHTS), lambda U: cp.sum(U**2 @ WEIGHTS) / 2),
    "coupled_quadratic": AtomCase(
        Quadratic(WEIGHTS, Coupling.from_precision(COUPLING_ROOT.T @ COUPLING_ROOT)),
        lambda U: cp.sum((COUPLING_ROOT @ U) ** 2 @ WEIGHTS) / 2,
    ),
    "singular_quadratic": AtomCase(
        Quadratic(2.0, Coupling.from_precision(CENTERING)), lambda U: cp.sum_squares(CENTERING @ U)
    ),
    "groups": AtomCase(
        Groups(GROUP_IDS, GROUP_WEIGHTS),
        lambda U: sum(weight * cp.sum(cp.norm(block, axis=1)) for weight, block in split_groups(U)),
        lambda V: max(np.linalg.norm(block, axis=1).max() / weight for weight, block in split_groups(V)),
    ),
    "groups_across_outputs": AtomCase(
        Groups(GROUP_IDS, GROUP_WEIGHTS, spans_outputs=True),
        lambda U: sum(weight * cp.norm(block, "fro") for weight, block in split_groups(U)),
        lambda V: max(np.linalg.norm(block) / weight for weight, block in split_groups(V)),
    ),
    "nuclear": AtomCase(Nuclear(2.0), lambda U: 2 * cp.normNuc(U), lambda V: np.linalg.norm(V, 2) / 2),
    "box": AtomCase(Box(LOWER, UPPER), lambda U: cp.Constant(0), build_constraints=build_box_constraints),
    "custom": AtomCase(Custom(AbsolutePenalty(), 0.8), lambda U: 0.8 * cp.sum(cp.abs(U))),
}


def parametrize_cases(predicate=lambda case: True):
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=name) for name, case in CASES.items() if predicate(case)]
    )


def generate_image(seed=0):
    return np.random.default_rng(seed).standard_normal(SHAPE)


def test_every_atom_class_has_a_case():
    assert {type(case.atom) for case in CASES.values()} == find_concrete_subclasses(Atom)


@parametrize_cases()
def test_value_and_scaling_match_the_definition(case):
    image = case.atom.prox(3 * generate_image(), STEP)
    expected = case.build_cost(cp.Constant(image)).value
    assert case.atom.value(image) == pytest.approx(expected, rel=1e-12)
    assert case.atom.with_strength(3.0).value(image) == pytest.approx(3 * expected, rel=1e-12)


@parametrize_cases()
def test_prox_minimizes_the_proximal_objective(case):
    image = generate_image()
    variable = cp.Variable(SHAPE)
    objective = STEP * case.build_cost(variable) + cp.sum_squares(variable - image) / 2
    optimum = solve_minimum(objective, case.build_constraints(variable))
    point = case.atom.prox(image, STEP)
    np.testing.assert_allclose(point, variable.value, atol=1e-4)
    assert STEP * case.atom.value(point) + np.sum((point - image) ** 2) / 2 == pytest.approx(optimum, rel=1e-8)


@parametrize_cases()
def test_moreau_identity(case):
    """image = prox(image) + step·dual. The Fenchel-Young equality proves that `dual` is the conjugate's prox."""
    atom = case.atom
    image = generate_image()
    point = atom.prox(image, STEP)
    dual = atom.compute_envelope_gradient(image, STEP)
    np.testing.assert_allclose(point + STEP * dual, image, atol=1e-12)
    if atom.certifiable:
        assert atom.gauge(dual) <= 1 + 1e-12
        assert atom.value(point) + atom.conjugate(dual) == pytest.approx(np.vdot(point, dual), abs=1e-10)


@parametrize_cases(lambda case: case.atom.certifiable)
def test_conjugate_matches_the_supremum(case):
    dual = 0.9 * case.atom.compute_envelope_gradient(generate_image(), STEP)
    variable = cp.Variable(SHAPE)
    objective = case.build_cost(variable) - cp.sum(cp.multiply(dual, variable))
    assert case.atom.conjugate(dual) == pytest.approx(
        -solve_minimum(objective, case.build_constraints(variable)), abs=1e-7
    )


@parametrize_cases(lambda case: case.atom.certifiable)
def test_gauge_is_the_dual_norm_or_zero(case):
    dual = 3 * generate_image()
    expected = case.compute_dual_norm(dual) if case.compute_dual_norm else 0
    assert case.atom.gauge(dual) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("atom", [L1(np.arange(6.0)), Groups(GROUP_IDS, np.arange(3.0)), Nuclear(0.0)])
def test_gauge_is_infinite_along_an_unpenalized_direction(atom):
    assert atom.gauge(generate_image()) == np.inf


@pytest.mark.parametrize("name", ["singular_quadratic", "box"])
def test_conjugate_is_infinite_outside_its_domain(name):
    assert CASES[name].atom.conjugate(np.ones(SHAPE)) == np.inf


def test_box_value_is_infinite_outside_the_bounds():
    assert CASES["box"].atom.value(np.zeros(SHAPE)) == np.inf


@parametrize_cases(lambda case: case.atom.repeat(SHAPE[0]) is not None)
def test_repeated_atom_has_the_same_prox_on_concatenated_outputs(case):
    image = generate_image()
    actual = case.atom.repeat(SHAPE[0]).prox(image.reshape(1, -1), STEP)
    np.testing.assert_allclose(actual.reshape(SHAPE), case.atom.prox(image, STEP))


@parametrize_cases(lambda case: case.atom.is_rotation_invariant)
def test_rotation_invariant_atom_keeps_its_value(case):
    rotation = np.linalg.qr(generate_image(1).T, mode="complete")[0]
    assert case.atom.value(generate_image() @ rotation) == pytest.approx(case.atom.value(generate_image()))


@parametrize_cases()
def test_subgradients_are_within_the_dual_range(case):
    dual = case.atom.compute_envelope_gradient(3 * generate_image(), STEP)
    np.testing.assert_array_equal(np.clip(dual, *case.atom.dual_range), dual)


@parametrize_cases(lambda case: case.atom.describe_cones(SHAPE))
def test_support_functions_sum_to_the_value(case):
    image = case.atom.prox(3 * generate_image(), STEP)
    total = 0.0
    for support in case.atom.describe_cones(SHAPE):
        if isinstance(support, BallSupport):
            total += np.sqrt(np.bincount(support.labels.ravel(), (support.radii * image).ravel() ** 2)).sum()
        else:
            shifted = image - support.offsets
            total += np.sum(shifted * np.select([shifted > 0, shifted < 0], [support.high, support.low]))
    assert total == pytest.approx(case.atom.value(image))


@parametrize_cases()
def test_curvature_matches_finite_differences(case):
    image = generate_image()
    direction = generate_image(1)
    forward, backward = (case.atom.compute_envelope_gradient(image + size * direction, STEP) for size in (1e-6, -1e-6))
    np.testing.assert_allclose(
        case.atom.compute_envelope_hessian(image, STEP).apply(direction), (forward - backward) / 2e-6, atol=1e-5
    )


@parametrize_cases(lambda case: case.atom.certifiable)
def test_cvxpy_expression_has_the_same_value_and_prox(case):
    unit = 2.5
    image = generate_image()
    point = case.atom.prox(image, STEP)
    variable = cp.Variable(SHAPE, value=point / unit)
    cost, constraints = case.atom.to_cvxpy(variable, unit)
    assert (cp.Constant(0) + cost).value == pytest.approx(case.atom.value(point), rel=1e-12)
    solve_minimum(STEP * cost + cp.sum_squares(unit * variable - image) / 2, constraints)
    np.testing.assert_allclose(unit * variable.value, point, atol=1e-4)
