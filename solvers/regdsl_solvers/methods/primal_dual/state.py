"""The restarts of the primal-dual method, each of which renews the working set, the step sizes and the loss's model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from math import sqrt

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, divide_safely, dot, to_dense
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.active_face import project_onto_active_face
from regdsl_solvers.linalg.single_precision import SinglePrecisionDesign
from regdsl_solvers.linalg.sparsity import has_diagonal_gram
from regdsl_solvers.methods.admm.warm_start import PathHistory
from regdsl_solvers.methods.primal_dual.epoch import Epoch, LossModel
from regdsl_solvers.methods.primal_dual.graph import GroupedGraph
from regdsl_solvers.methods.separable import SeparablePenalty, is_separable
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem, Solution

_MAX_ITERATIONS = 20_000
# An epoch has at most this many iterations, plus this fraction of those so far.
_MIN_EPOCH_LENGTH = 30
_EPOCH_GROWTH = 0.15
# A column at 0 is in the working set if its gradient is above this fraction of its threshold.
_MIN_KKT_SCORE = 0.9
# The typical norm of a group's differences is at least this fraction of the typical coefficient.
_MIN_TYPICAL_NORM = 0.05
# A group's dual step is radius / (_OWN_NORM_FACTOR·norm + offset). An epoch changes the offset by a bounded factor.
_OWN_NORM_FACTOR = 10.0
_MAX_OFFSET_CHANGE = 10.0
# The weight in the residual of the loss's own duality gap.
_LOSS_GAP_WEIGHT = 0.1
# The least curvature of a row, relative to the mean.
_MIN_RELATIVE_CURVATURE = 0.02
# An epoch is rejected if the loss's curvature along it exceeds the model's by this factor.
_MAX_CURVATURE_RATIO = 1.8
# It is also rejected if the loss exceeds its last value and the null model's by this factor.
_MAX_LOSS_GROWTH = 2.0
# The damping then grows by this factor, and it falls by the square root after each accepted epoch.
_DAMPING_GROWTH = 4.0


class Phase(Enum):
    """What the step sizes favor. The value is the least offset, in typical norms of a group's differences."""

    # The large differences, which determine the predictions.
    ROUGH = 0.3
    # The small differences, which dominate the last digits of the objective.
    PRIMAL = 0.03
    # The feasibility of the duals, once the point has converged.
    DUAL = 50.0


def is_entrywise(pair: Pair) -> bool:
    """Return whether the pair is part of the primal prox. All others are dualized."""
    return is_separable(pair) and (pair.atom.entrywise or pair.smooth)


@dataclass(eq=False)
class _PathCache:
    """What the problems with the same risk and operators share."""

    graph: GroupedGraph
    # The rows whose loss is dualized, and their `LossModel.features`.
    rows: Index
    features: Array
    typical_coefficient: float
    history: PathHistory
    # Balances the distances that the point and the duals move, like PDLP's primal weight (Applegate et al. 2021).
    min_offset: float = 0.0

    @classmethod
    def from_pairs(cls, risk: Risk, edge_pairs: list[Pair]) -> _PathCache:
        rows = np.arange(0)
        features = np.zeros((risk.shape[1], 0), np.float32)
        if not has_diagonal_gram(risk.design, None):
            rows = np.flatnonzero(risk.weights)
            features = np.ascontiguousarray(to_dense(SinglePrecisionDesign.from_design(risk.design).matrix[rows]).T)
        return cls(GroupedGraph.from_pairs(edge_pairs), rows, features, _estimate_coefficient_size(risk), PathHistory())


def _estimate_coefficient_size(risk: Risk) -> float:
    """Return the standard deviation of a step of steepest descent from the null model."""
    predictions = risk.predict(risk.start())
    gradient = risk.correlate(risk.slopes(predictions))
    direction = risk.predict(gradient)
    curvature = dot(direction, risk.compute_hessian(predictions).apply(direction))
    return float(divide_safely(dot(gradient, gradient), curvature) * gradient.std()) or 1.0


class PrimalDualState:
    """The point, the duals of the edges and the slopes of the loss, for a problem with one output."""

    def __init__(self, problem: Problem, start: Solution | None, phase: Phase) -> None:
        self.phase = phase
        self._problem = problem
        self._risk = risk = problem.risk
        self._entrywise_problem = Problem(risk, tuple(filter(is_entrywise, problem.pairs)))
        self._penalty = SeparablePenalty.from_problem(self._entrywise_problem)
        self._edge_pairs = {k: pair for k, pair in enumerate(problem.pairs) if not is_entrywise(pair)}
        edge_pairs = list(self._edge_pairs.values())
        if (key := (_PathCache, *(pair.operator for pair in problem.pairs))) not in risk.cache:
            risk.cache[key] = _PathCache.from_pairs(risk, edge_pairs)
        self._cache: _PathCache = risk.cache[key]
        self._graph = self._cache.graph.with_strengths(edge_pairs)
        start = self._cache.history.extrapolate(problem, start or Solution.from_coefficients(problem, risk.start()))
        self._point = self._penalty.clip(start.coefficients)[0].copy()
        # The duals outside the working set do not change, so they are projected onto their balls here.
        duals = [pair.atom.compute_envelope_gradient(start.duals[k], 1.0) for k, pair in self._edge_pairs.items()]
        self._duals = np.hstack(duals)[0]
        self._predictions = risk.predict(self._point[None])
        self._slopes = risk.slopes(self._predictions) if start.slopes is None else start.slopes * (risk.weights > 0)
        # It multiplies the model's curvature, and divides the primal step sizes.
        self._damping = 1.0
        self._count = 0
        self._update_model()

    @property
    def value(self) -> float:
        penalty = self._penalty.value(self._point) + dot(self._graph.radii, self._graph.compute_norms(self._point))
        return self._risk.value(self._predictions) + penalty

    def _update_model(self) -> None:
        risk = self._risk
        rows = self._cache.rows
        slopes = risk.slopes(self._predictions)
        curvatures = risk.compute_hessian(self._predictions).diagonal
        floors = _MIN_RELATIVE_CURVATURE * (curvatures.sum() / risk.weights.sum() or 1.0) * risk.weights
        self._curvatures = self._damping * np.maximum(curvatures, floors)
        column_curvatures: Array = np.zeros(len(self._point))
        if not len(rows):
            self._slopes = slopes
            column_curvatures = risk.design.compute_gram_diagonal(self._curvatures)
        gradient = risk.correlate(self._slopes)[0]
        by_row = (slopes - self._slopes)[rows], self._curvatures[rows]
        by_column = gradient, column_curvatures, self._curvatures.sum() * risk.column_norms**2
        self._model = LossModel(self._cache.features, *by_row, *by_column)
        self._gradient = (gradient + self._graph.compute_divergence(self._duals)[:-1])[None]
        self._kkt_scores = self._penalty.compute_kkt_scores(self._gradient)

    def iterate(self, min_residual: float) -> Iterator[float]:
        """Yield the squared residual over the objective after each epoch. An epoch ends early at `min_residual`."""
        while self._count < _MAX_ITERATIONS and not is_past_deadline():
            scale = self._problem.get_error_scale(min(self.value, self._risk.null_value)) or 1.0
            residual = self._run_epoch(min_residual * scale) / scale
            yield residual

    def _run_epoch(self, min_residual: float) -> float:
        """Return an estimate of the squared residual over all columns, or infinity if the epoch is rejected."""
        risk = self._risk
        is_selected = (self._kkt_scores > _MIN_KKT_SCORE) | (self._point != 0) | self._penalty.unpenalized_mask
        columns = np.flatnonzero(is_selected)
        graph, edges = self._graph.select_nodes(columns)
        point = self._point.copy()
        edge_steps, offset = self._compute_edge_steps(graph, point[columns])
        epoch = Epoch(self._model.select_columns(columns), self._penalty.select_columns(columns), graph, edge_steps)
        max_count = _MIN_EPOCH_LENGTH + int(_EPOCH_GROWTH * self._count)
        point[columns], duals, slope_change = epoch.run(point[columns], self._duals[edges], max_count, min_residual)
        if not np.isfinite(epoch.residual):
            raise np.linalg.LinAlgError("its iterates are not finite")
        self._count += epoch.count
        if self.phase is not Phase.DUAL:
            self._cache.min_offset = offset * float(
                np.clip(epoch.distance_ratio, 1 / _MAX_OFFSET_CHANGE, _MAX_OFFSET_CHANGE)
            )
        predictions = risk.predict(point[None])
        is_accepted = risk.loss.is_quadratic or self._is_model_valid(predictions)
        if is_accepted:
            self._point = point
            self._predictions = predictions
            self._duals[edges] = duals
            self._slopes[self._cache.rows] += slope_change
        self._damping = max(self._damping * _DAMPING_GROWTH ** (-0.5 if is_accepted else 1), 1.0)
        self._update_model()
        if not is_accepted:
            return np.inf
        violations = (np.abs(self._gradient[0]) - self._penalty.l1)[~is_selected & (self._kkt_scores > 1)]
        omitted_residual = float(np.median(epoch.node_steps)) * dot(violations, violations) if len(violations) else 0.0
        loss_gap = dot(self._model.slope_errors, self._model.slope_errors / self._model.row_curvatures)
        # Primal steps that are too short make the residual small at a large error.
        return (epoch.residual + omitted_residual) * max(epoch.distance_ratio, 1.0) ** 2 + _LOSS_GAP_WEIGHT * loss_gap

    def _is_model_valid(self, predictions: Array) -> bool:
        """A loss with linear tails has little curvature along a step that overshoots, so its value is checked too."""
        risk = self._risk
        change = predictions - self._predictions
        curvature = dot(risk.slopes(predictions) - risk.slopes(self._predictions), change)
        is_bounded = risk.value(predictions) <= _MAX_LOSS_GROWTH * max(risk.value(self._predictions), risk.null_value)
        return is_bounded and curvature <= _MAX_CURVATURE_RATIO * dot(self._curvatures, change**2)

    def _compute_edge_steps(self, graph: GroupedGraph, point: Array) -> tuple[Array, float]:
        """Return the step sizes and their offset.

        A group's dual changes by radius/norm per unit change of its differences. Steps in that ratio resolve small and
        large differences at the same rate.
        """
        norms = graph.compute_norms(point)
        typical = max(sqrt(dot(norms, norms) / max(len(norms), 1)), _MIN_TYPICAL_NORM * self._cache.typical_coefficient)
        offset = max(self.phase.value * typical, self._cache.min_offset)
        return np.asarray(self._damping * graph.radii / (_OWN_NORM_FACTOR * norms + offset))[graph.indices[2]], offset

    def get_solution(self) -> Solution:
        point = self._point[None].copy()
        heights = [pair.operator.shape[0] for pair in self._edge_pairs.values()]
        edge_duals = iter(np.hsplit(self._duals[None].copy(), np.cumsum(heights[:-1], dtype=int)))
        other_duals = iter(self._penalty.compute_duals(self._entrywise_problem, point, self._gradient))
        duals = tuple(next(other_duals if is_entrywise(pair) else edge_duals) for pair in self._problem.pairs)
        return Solution(point, duals, self._slopes.copy(), self._count)

    def get_exact_solution(self) -> Solution:
        """Return the solution with exact ties in each group whose dual is inside its ball."""
        solution = self.get_solution()
        step = _MIN_TYPICAL_NORM * self._cache.typical_coefficient / (self._graph.radii.max() or 1.0)
        targets = [pair.operator.apply(solution.coefficients) for pair in self._problem.pairs]
        for k, pair in self._edge_pairs.items():
            targets[k] = pair.atom.prox(targets[k] + step * solution.duals[k], step)
        return replace(solution, coefficients=project_onto_active_face(self._problem, solution.coefficients, targets))

    def record(self, solution: Solution) -> Solution:
        """Keep `solution` for the warm start of the next strength, and return it."""
        self._cache.history.append(self._problem, solution)
        return solution
