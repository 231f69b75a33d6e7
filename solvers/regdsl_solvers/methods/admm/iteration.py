"""The iteration of ADMM, and the adaptation of its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, divide_safely, dot
from regdsl_solvers.linalg.operators import Matrix, Operator
from regdsl_solvers.methods.admm.anderson import AndersonAcceleration
from regdsl_solvers.methods.admm.metric import Metric
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem, Solution

# The range of a penalty parameter and its value at a cold start, relative to `Metric.reference_parameters`.
_MIN_PARAMETER = 1e-8
_MAX_PARAMETER = 1e6
_INITIAL_PARAMETER = 1.0
# One adaptation changes a penalty parameter or a curvature by at most this factor.
_MAX_CHANGE = 10.0
# From this step on, the parameters follow the iterates' changes instead of their norms.
_MIN_STEPS_FOR_CHANGES = 100
# While the duals are favored, a parameter is this fraction of the ratio of norms, and may change by more.
_DUAL_PHASE_FACTOR = 0.2
_MAX_DUAL_PHASE_CHANGE = 1e3
# The iteration may diverge if the loss's curvature along a step exceeds the metric's by this factor.
_MAX_CURVATURE_RATIO = 1.8
# The metric's curvatures are renewed once they differ from the loss's by this fraction of their sum.
_MAX_CURVATURE_MISMATCH = 0.5


@dataclass(frozen=True, eq=False)
class _Parts:
    """Views of a flat state. `images` and `duals` have one row per output, with the pairs side by side."""

    point: Array
    predictions: Array
    images: Array
    slopes: Array
    duals: Array


class AdmmIteration:
    """ADMM in the form of a preconditioned primal-dual iteration. With M the `Metric`, one step is

        uₖ⁺ = the gradient of gₖ's Moreau envelope at Aₖ·z + uₖ/ρₖ,
        z⁺ = z − M⁻¹·(Xᵀθ + Σ Aₖᵀ(2·uₖ⁺ − uₖ)).

    For a smooth loss θ is its gradient. A piecewise linear loss has a dual update like a pair's. One instance serves
    all problems with the same risk and operators, and keeps its factors between them.
    """

    def __init__(self, risk: Risk, operators: Sequence[Operator]) -> None:
        self._risk = risk
        self._operators = operators
        self._metric = Metric(risk, operators)
        self._heights = [operator.shape[0] for operator in operators]
        self._columns = [slice(*ends) for ends in pairwise(np.cumsum([0, *self._heights]).tolist())]
        self._stacked = None
        if all(operator.is_sparse for operator in operators):
            self._stacked = Matrix(sp.vstack([operator.matrix for operator in operators], format="csr"))
        image_size = risk.output_count * sum(self._heights)
        point_size = risk.output_count * risk.shape[1]
        sizes = [point_size, len(risk.y), image_size, len(risk.y), image_size]
        self._segments = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]
        # The point's change is part of the residual only where the metric is an upper bound.
        self._residual_segment = slice(0 if self._metric.proximal_weights.any() else point_size, sum(sizes[:3]))
        self._loss_parameter = 1 / risk.target_scale
        self.count = 0

    def start(self, problem: Problem, start: Solution) -> None:
        """Begin to solve `problem`."""
        risk = self._risk
        self._atoms = problem.atoms
        self._state = np.zeros(self._segments[-1].stop)
        parts = self._split(self._state)
        parts.point[:] = start.coefficients
        parts.predictions[:] = risk.predict(start.coefficients)
        parts.images[:] = self._apply_operators(start.coefficients)
        parts.duals[:] = np.hstack(start.duals)
        if not risk.loss.smooth and start.slopes is not None:
            parts.slopes[:] = start.slopes
        self._previous = self._mapped = self._state
        self._last_gradient: tuple[Array, Array] | None = None
        self._anderson = AndersonAcceleration(
            len(self._state), self._residual_segment.stop - self._residual_segment.start
        )
        self.count = 0
        self.residual = np.inf
        self._favors_duals = False
        self._last_iterates: tuple[list[Array], list[Array]] | None = None
        if not self._metric.is_factorized:
            self._update_metric(_INITIAL_PARAMETER * self._metric.reference_parameters, self._compute_curvatures())

    def _split(self, state: Array) -> _Parts:
        point, predictions, images, slopes, duals = self._segments
        output_count = self._risk.output_count
        return _Parts(
            state[point].reshape(output_count, -1),
            state[predictions],
            state[images].reshape(output_count, -1),
            state[slopes],
            state[duals].reshape(output_count, -1),
        )

    def _apply_operators(self, point: Array) -> Array:
        if self._stacked is not None:
            return self._stacked.apply(point)
        return np.hstack([operator.apply(point) for operator in self._operators])

    def _apply_adjoints(self, duals: Array) -> Array:
        if self._stacked is not None:
            return self._stacked.adjoint(duals)
        parts = zip(self._operators, self._columns, strict=True)
        return np.asarray(sum(operator.adjoint(duals[:, columns]) for operator, columns in parts))

    def step(self) -> None:
        """Take one step. `residual` becomes the squared norm of the plain step in the metric."""
        risk = self._risk
        self.count += 1
        old = self._split(self._state)
        mapped = np.empty(len(self._state))
        new = self._split(mapped)
        shifted = old.images + old.duals * self._entry_steps
        for atom, columns, step in zip(self._atoms, self._columns, self._steps, strict=True):
            new.duals[:, columns] = atom.compute_envelope_gradient(shifted[:, columns], step)
        if risk.loss.smooth:
            new.slopes[:] = 0
            slopes = risk.slopes(old.predictions)
            if not risk.loss.is_quadratic and self._raise_curvatures(old.predictions, slopes):
                return
        else:
            errors = old.predictions + risk.offset - risk.y
            np.clip(old.slopes + self._metric.curvatures * errors, *risk.slope_range, out=new.slopes)
            slopes = 2 * new.slopes - old.slopes
        point_step, prediction_step = self._metric.solve(slopes, self._apply_adjoints(2 * new.duals - old.duals))
        np.subtract(old.point, point_step, out=new.point)
        np.subtract(old.predictions, prediction_step, out=new.predictions)
        new.images[:] = self._apply_operators(new.point)

        change = mapped - self._state
        residual = change[self._residual_segment] * self._primal_scales
        residual[-len(self._dual_scales) :] += change[self._segments[3].start :] * self._dual_scales
        self.residual = dot(residual, residual)
        self._previous = self._state
        self._mapped = mapped
        self._state = self._anderson.extrapolate(mapped, residual)

    def _raise_curvatures(self, predictions: Array, slopes: Array) -> bool:
        """If the metric underestimated the loss's curvature along the last step, undo it and return True."""
        last_gradient = self._last_gradient
        self._last_gradient = predictions, slopes
        if last_gradient is None:
            return False
        curvatures = self._metric.curvatures
        change = predictions - last_gradient[0]
        slope_change = slopes - last_gradient[1]
        if not dot(slope_change, change) > _MAX_CURVATURE_RATIO * dot(curvatures * change, change):
            return False
        secants = divide_safely(slope_change, change)
        self._state = self._mapped = self._previous
        self._last_gradient = None
        self._update_metric(self._metric.penalty_parameters, np.clip(secants, curvatures, _MAX_CHANGE * curvatures))
        return True

    def _compute_curvatures(self) -> Array:
        risk = self._risk
        if not risk.loss.smooth:
            return self._loss_parameter * risk.weights
        return risk.compute_hessian(self._split(self._mapped).predictions).exact_diagonal

    def favor_duals(self, is_enabled: bool) -> None:
        """Set whether the penalty parameters stay small, which speeds up the duals once the point has converged."""
        was_enabled = self._favors_duals
        self._favors_duals = is_enabled
        if is_enabled and not was_enabled:
            self.adapt()

    def adapt(self) -> None:
        """Adapt the penalty parameters and the curvatures to the current iterate."""
        risk = self._risk
        metric = self._metric
        parts = self._split(self._mapped)
        duals = [parts.duals[:, columns] for columns in self._columns]
        images = self.compute_proxes()
        parameters = list(metric.penalty_parameters)
        if not risk.loss.smooth:
            root_weights = np.sqrt(risk.weights)
            duals.append(divide_safely(parts.slopes, root_weights))
            images.append(root_weights * (parts.predictions + risk.offset - risk.y))
            parameters.append(self._loss_parameter)
        targets = self._balance_parameters(duals, images, parameters)
        if not risk.loss.smooth:
            self._loss_parameter = targets.pop()
        curvatures = None
        if not risk.loss.is_quadratic:
            curvatures = np.maximum(self._compute_curvatures(), metric.curvatures / _MAX_CHANGE)
            bounded = metric.bound_curvatures(curvatures)
            if np.abs(bounded - metric.curvatures).sum() <= _MAX_CURVATURE_MISMATCH * bounded.sum():
                curvatures = None
        limits = np.outer([_MIN_PARAMETER, _MAX_PARAMETER], metric.reference_parameters)
        self._update_metric(np.clip(targets, *limits), curvatures)

    def _balance_parameters(self, duals: list[Array], images: list[Array], parameters: list[float]) -> list[float]:
        """Return the parameters that give the dual and the primal error equal weight.

        At first the errors are taken as proportional to the iterates. Later they are estimated by the changes since the
        last adaptation, as in PDLP (Applegate et al. 2021).
        """
        last_iterates = self._last_iterates
        self._last_iterates = duals, images
        if self._favors_duals:
            blocks = zip(duals, images, parameters, strict=True)
            return [
                _compute_norm_ratio(_DUAL_PHASE_FACTOR * dual, image, rho, _MAX_DUAL_PHASE_CHANGE)
                for dual, image, rho in blocks
            ]
        if last_iterates is None or self.count < _MIN_STEPS_FOR_CHANGES:
            return list(map(_compute_norm_ratio, duals, images, parameters, strict=True))
        dual_changes = map(np.subtract, duals, last_iterates[0], strict=True)
        image_changes = map(np.subtract, images, last_iterates[1], strict=True)
        ratios = map(_compute_norm_ratio, dual_changes, image_changes, parameters, strict=True)
        return [sqrt(ratio * parameter) for ratio, parameter in zip(ratios, parameters, strict=True)]

    def _update_metric(self, penalty_parameters: Array, curvatures: Array | None) -> None:
        metric = self._metric
        if not metric.update(penalty_parameters, curvatures):
            return
        self._anderson.reset()
        self._previous = self._state = self._mapped
        output_count = self._risk.output_count
        self._steps = (1 / metric.penalty_parameters).tolist()
        self._entry_steps = np.repeat(self._steps, self._heights)
        weights = np.concatenate([metric.curvatures, np.tile(1 / self._entry_steps, output_count)])
        self._dual_scales = divide_safely(1.0, np.sqrt(weights))
        proximal_weights = np.tile(metric.proximal_weights, output_count)
        self._primal_scales = np.sqrt(np.concatenate([proximal_weights, weights]))[self._residual_segment]

    def compute_proxes(self) -> list[Array]:
        """Return each atom's prox, which has exact zeros and bounds, and is the pair's image at convergence."""
        parts = self._split(self._mapped)
        shifted = parts.images + parts.duals * self._entry_steps
        pairs = zip(self._atoms, self._columns, self._steps, strict=True)
        return [atom.prox(shifted[:, columns], step) for atom, columns, step in pairs]

    def estimate_value(self) -> float:
        """Return the objective, with each pair's prox in place of its image."""
        penalty = sum(atom.value(prox) for atom, prox in zip(self._atoms, self.compute_proxes(), strict=True))
        return self._risk.value(self._split(self._mapped).predictions) + penalty

    def estimate_optimum(self) -> float:
        """Return the Lagrangian, whose error is the product of the primal and the dual error."""
        parts = self._split(self._mapped)
        return self.estimate_value() + dot(parts.duals, parts.images - np.hstack(self.compute_proxes()))

    def get_solution(self) -> Solution:
        parts = self._split(self._mapped)
        duals = tuple(parts.duals[:, columns].copy() for columns in self._columns)
        # The duals match these slopes, and not those of a later projection of the point.
        slopes = self._risk.slopes(parts.predictions) if self._risk.loss.smooth else parts.slopes.copy()
        return Solution(parts.point.copy(), duals, slopes, self.count)


def _compute_norm_ratio(dual: Array, image: Array, current: float, max_change: float = _MAX_CHANGE) -> float:
    """Return ‖dual‖/‖image‖ within the factor `max_change` of `current`."""
    dual_norm = sqrt(dot(dual, dual))
    image_norm = sqrt(dot(image, image))
    if not image_norm:
        return current * (_MAX_CHANGE if dual_norm else 1)
    if not dual_norm:
        return current / _MAX_CHANGE
    return min(max(dual_norm / image_norm, current / max_change), current * max_change)
