"""The primal-dual iterations between two restarts, on a working set of columns and a quadratic model of the loss."""

from dataclasses import dataclass

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, divide_safely, dot
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.methods.primal_dual.graph import GroupedGraph
from regdsl_solvers.methods.separable import SeparablePenalty

# The fraction of the bound on the dual step sizes that goes to the slopes of the loss. The edges get the rest.
_LOSS_SHARE = 0.2
# An epoch ends once the squared residual has fallen by this factor.
_RESTART_REDUCTION = 25.0
# A shorter epoch costs less than its restart, and its `distance_ratio` is misleading.
_MIN_LENGTH = 20


@dataclass(frozen=True, eq=False)
class LossModel:
    """A quadratic model of the loss at the anchor. It is either dualized by row, or separable by column."""

    # The dualized rows of the design in float32, transposed.
    features: Array
    # By dualized row: the loss's slope less its dual variable, and its curvature.
    slope_errors: Array
    row_curvatures: Array
    # By column: Xᵀθ, the separable curvature, and a positive estimate of the whole curvature.
    gradient: Array
    column_curvatures: Array
    typical_curvatures: Array

    def select_columns(self, indices: Index) -> LossModel:
        by_column = self.gradient[indices], self.column_curvatures[indices], self.typical_curvatures[indices]
        return LossModel(self.features.take(indices, axis=0), self.slope_errors, self.row_curvatures, *by_column)


class Epoch:
    """Reflected Halpern iterations, which are anchored at their first iterate.

    The point and the edges' duals have diagonal step sizes. The slopes θ step in the metric of the kernel matrix of the
    columns, so that the conditioning of the design limits no step size. The products with the design are of differences
    from the anchor, so their float32 rounding errors vanish at convergence.
    """

    def __init__(self, model: LossModel, penalty: SeparablePenalty, graph: GroupedGraph, edge_steps: Array) -> None:
        self._model = model
        self._penalty = penalty
        self._graph = graph
        self._edge_steps = edge_steps
        self._degrees = degrees = graph.compute_degrees(edge_steps)
        # A column without edges, such as the intercept, takes about a Newton step.
        self.node_steps = (1 - _LOSS_SHARE) / np.where(degrees > 0, degrees, model.typical_curvatures)
        scaled = model.features * np.sqrt(self.node_steps / _LOSS_SHARE, dtype=np.float32)[:, None]
        self._metric = (scaled.T @ scaled).astype(float)
        self.count = 0
        # The squared norm of the last plain step.
        self.residual = np.inf
        # The distance that the point has moved over that of the duals, in the metric of the step sizes.
        self.distance_ratio = 1.0

    def run(self, point: Array, duals: Array, max_count: int, min_residual: float) -> tuple[Array, Array, Array]:
        """Return the new point, the new duals of the edges, and the change of the slopes."""
        from regdsl_solvers.kernels.primal_dual import step_edges, step_nodes

        model = self._model
        penalty = self._penalty
        graph = self._graph
        nodes = np.tile(point, (3, 1))
        edges = np.tile(duals, (3, 1))
        quadratic = model.gradient - model.column_curvatures * point, model.column_curvatures + penalty.ridge
        node_parameters = np.array([self.node_steps, *quadratic, penalty.l1, *penalty.bounds])
        edge_parameters = np.array([self._edge_steps, graph.gains])
        indices = graph.indices.astype(np.uint32)
        resolvent = np.linalg.inv(np.eye(len(self._metric)) + model.row_curvatures[:, None] * self._metric)
        divergence = graph.compute_divergence(duals)
        reflected = np.zeros(len(point) + 1)
        shift = np.empty(len(point), np.float32)
        slope_change = np.zeros(len(resolvent))
        while True:
            self.count += 1
            weight = self.count / (self.count + 1)
            gradient = model.features @ slope_change.astype(np.float32)
            self.residual = step_nodes(nodes, weight, node_parameters, gradient, divergence, reflected, shift)
            self.residual += step_edges(edges, weight, edge_parameters, indices, graph.radii, reflected, divergence)
            step = resolvent @ (model.slope_errors + model.row_curvatures * (shift @ model.features) - slope_change)
            self.residual += dot(step, self._metric @ step)
            if self.count == 1:
                min_residual = max(min_residual, self.residual / _RESTART_REDUCTION)
            has_converged = self.count >= _MIN_LENGTH and not self.residual > min_residual
            if has_converged or self.count == max_count or is_past_deadline():
                break
            slope_change = weight * (slope_change + 2 * step)
        slope_change += step
        # Columns without edges are left out, since their step sizes do not respond to the ratio.
        primal_distance = dot(self._degrees, (nodes[2] - point) ** 2) / (1 - _LOSS_SHARE)
        dual_distance = np.sum((edges[2] - duals) ** 2 / self._edge_steps) + dot(
            slope_change, self._metric @ slope_change
        )
        self.distance_ratio = float(np.sqrt(divide_safely(primal_distance, dual_distance, 1.0)))
        return nodes[2], edges[2], slope_change
