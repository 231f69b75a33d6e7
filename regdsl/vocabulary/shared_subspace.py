"""A subspace that the tasks share: alternating structure optimization, and its convex relaxation.

Both penalize ½·s·tr(W(sI + M)⁻¹Wᵀ). The first takes for M a projection of rank h (Ando and Zhang 2005), and the second
any 0 ⪯ M ⪯ I of trace h (Chen et al. 2009). For a given W, the best M has W's right singular vectors.
"""

from dataclasses import dataclass

import numpy as np

from regdsl.common.errors import ConvergenceWarning, warn
from regdsl.model.terms import Structure, Term
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.projection import create_subspace_pairs
from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.linalg.operators import Select, SpectralScaling
from regdsl_solvers.objective.atoms import Coupling, Quadratic
from regdsl_solvers.problem import Pair

_MAX_ITERATIONS = 200
# Thresholds on the relative decrease of the term that optimizing M would give: to stop, and to warn at the limit.
_CONVERGENCE_TOLERANCE = 1e-7
_WARNING_TOLERANCE = 1e-4
# The fraction of the ridge penalty that is added to the denominator of that relative decrease.
_RIDGE_FLOOR = 1e-6
# Nesterov's momentum after k steps is k / (k + this).
_MOMENTUM_OFFSET = 3
_MIN_RELATIVE_SINGULAR_VALUE = 1e-12
_LISTED_FEATURE_COUNT = 5


@dataclass(frozen=True, eq=False)
class _Iterate:
    iteration: int
    # The last solution, and its extrapolation, from which M was computed.
    fitted: Array
    extrapolated: Array
    # Iterations since the last restart of the momentum.
    momentum_steps: int


@dataclass(frozen=True, eq=False)
class SharedSubspace:
    context: BuildContext
    h: int
    shrink: float
    convex: bool
    weights: Array | None

    def create_initial_term(self) -> Term:
        """Return the term of the initial fit, a ridge penalty."""
        pairs = (Pair(self._atom, Select.all(self.context.size)),)
        return Term(pairs, refine=lambda W: self._create_term(_Iterate(1, W, W, 0)))

    @property
    def _atom(self) -> Quadratic:
        return Quadratic(coupling=None if self.weights is None else Coupling(self.weights, np.eye(len(self.weights))))

    def _optimize_subspace(self, W: Array) -> tuple[Array, tuple[Pair, ...]]:
        """Return the h leading directions of W, and the penalty under the optimal M for W."""
        weighted = W if self.weights is None else np.sqrt(self.weights)[:, None] * W
        axes, values, _ = np.linalg.svd(weighted.T, full_matrices=False)
        leading = np.ascontiguousarray(axes.T[: self.h])
        if not self.convex:
            return leading, create_subspace_pairs(leading, self.shrink, self._atom)
        eigenvalues = solve_water_filling(values, self.h, self.shrink)
        scale_factors = np.sqrt(self.shrink / (self.shrink + eigenvalues[eigenvalues > 0]))
        return leading, (Pair(self._atom, SpectralScaling(axes.T[eigenvalues > 0], scale_factors)),)

    def _create_term(self, iterate: _Iterate) -> Term:
        directions, pairs = self._optimize_subspace(iterate.extrapolated)

        def compute_relative_gain(W: Array) -> float:
            value = _evaluate_pairs(pairs, W)
            return (value - _evaluate_pairs(self._optimize_subspace(W)[1], W)) / (
                value + _RIDGE_FLOOR * self._atom.value(W) or 1.0
            )

        def refine(W: Array) -> Term | None:
            if iterate.iteration == _MAX_ITERATIONS or compute_relative_gain(W) <= _CONVERGENCE_TOLERANCE:
                return None
            # Alternating minimization converges slowly, so extrapolate W, with an adaptive restart.
            step = W - iterate.fitted
            momentum_steps = iterate.momentum_steps + 1 if dot(W - iterate.extrapolated, step) > 0 else 0
            momentum = momentum_steps / (momentum_steps + _MOMENTUM_OFFSET)
            return self._create_term(_Iterate(iterate.iteration + 1, W, W + momentum * step, momentum_steps))

        def extract_structure(W: Array) -> Structure:
            if iterate.iteration == _MAX_ITERATIONS and compute_relative_gain(W) > _WARNING_TOLERANCE:
                warn(f"the shared subspace did not converge in {_MAX_ITERATIONS} iterations", ConvergenceWarning)
            return self._describe_directions(directions)

        return Term(pairs, structure=extract_structure, refine=refine)

    def _describe_directions(self, directions: Array) -> Structure:
        """Rank the features in standardized units, and report the directions in the user's units."""
        top_features = np.argsort(-np.abs(directions), axis=1, kind="stable")[:, :_LISTED_FEATURE_COUNT]
        if self.context.scale is not None:
            directions = np.linalg.qr((directions / self.context.scale).T)[0].T
        signs = np.where(np.take_along_axis(directions, top_features[:, :1], axis=1) < 0, -1, 1)
        names = self.context.data.feature_names or range(self.context.size)
        return {
            "shared_directions": signs * directions,
            "strongest_features": [[names[j] for j in strongest] for strongest in top_features],
        }


def _evaluate_pairs(pairs: tuple[Pair, ...], W: Array) -> float:
    return sum(pair.atom.value(pair.operator.apply(W)) for pair in pairs)


def solve_water_filling(values: Array, total: int, shrink: float) -> Array:
    """Return the m in [0, 1] with sum `total` that minimizes Σ values² / (shrink + m)."""
    values = np.maximum(values / (values.max() or 1.0), _MIN_RELATIVE_SINGULAR_VALUE)

    def compute_allocation(multiplier: Array | float) -> Array:
        return np.asarray(np.clip(np.multiply.outer(multiplier, values) - shrink, 0, 1))

    # Σ m is piecewise linear in the multiplier, with a breakpoint where an entry leaves 0 or reaches 1.
    breakpoints = np.sort(np.concatenate([shrink / values, (1 + shrink) / values]))
    return compute_allocation(float(np.interp(total, compute_allocation(breakpoints).sum(axis=1), breakpoints)))
