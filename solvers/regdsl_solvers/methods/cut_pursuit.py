"""Cut pursuit, for total variation, order constraints and bounds on any graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Index, Mask, dot, sum_by_label
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.duality.feasibility import restore_feasibility
from regdsl_solvers.linalg.factors import factorize_cholesky
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.methods.backtracking import Backtracking
from regdsl_solvers.methods.base import Estimate, Solver, iterate_until_deadline
from regdsl_solvers.methods.network import Network, NetworkLayout, find_edges
from regdsl_solvers.methods.separable import SeparablePenalty
from regdsl_solvers.methods.working_set.active_set_qp import ActiveSetQP
from regdsl_solvers.newton.hessian import compute_joint_gram
from regdsl_solvers.objective.atoms import Box, Quadratic
from regdsl_solvers.problem import Problem, Solution

_MAX_COMPONENTS = 3000
_MAX_WARM_START_COMPONENTS = 1000
# An iteration makes at most this many splits, or one for each component if that is more.
_MIN_SPLIT_LIMIT = 40
_MAX_ITERATIONS = 200
# Up to this width, the Hessian of tall data may be formed over the columns and merged afterward.
_MAX_GRAM_WIDTH = 600
_MAX_STALLS = 4
# A relative decrease below this is rounding error.
_MIN_DECREASE = 1e-15
# The gap is computed once an iteration decreases the objective by less than this multiple of tol.
_CERTIFY_RATIO = 30
_FLOW_ROUNDING = 1e-14
# Relative to the Hessian's diagonal. There may be more components than rows.
_DAMPING = 1e-9
# The damping of a component without curvature refers to this fraction of its typical curvature.
_MIN_RELATIVE_CURVATURE = 1e-3


class CutPursuit(Solver):
    """An active-set method over partitions of a graph into components on which the solution is constant.

    A minimum cut finds the components to split, and a proximal Newton step on one value a component finds those to
    merge. The flows of the cut are the duals.

    Preconditions: the loss is smooth, every nonsmooth pair is a flow network, and quadratic terms are sparse.

    Reference: Landrieu and Obozinski (2017), Cut pursuit: fast algorithms to learn piecewise constant functions.
    """

    name = "cut_pursuit"
    one_output_at_a_time = True

    def __init__(self, *, is_certified: bool = True) -> None:
        self._is_certified = is_certified
        self.approximation = CutPursuit(is_certified=False) if is_certified else None

    def estimate(self, problem: Problem) -> Estimate | str:
        risk = problem.risk
        nonsmooth = [pair for pair in problem.pairs if not pair.smooth]
        if all(isinstance(pair.operator, Select) for pair in nonsmooth):
            return "no term or requirement is on differences"
        if not risk.loss.smooth:
            return "the loss is not smooth"
        if not all(pair.operator.is_sparse if pair.smooth else find_edges(pair) for pair in problem.pairs):
            return "a term or requirement is not on differences between pairs of coefficients"
        rank = min(risk.design.shape) * (risk.output_count if problem.joins_outputs else 1)
        if rank > _MAX_COMPONENTS and risk.design.is_sparse:
            return "there may be too many fused components"
        edges = sum(pair.operator.shape[0] for pair in nonsmooth)
        return Estimate(bytes=300.0 * edges + 200.0 * min(rank, _MAX_COMPONENTS) ** 2)

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        return self.path([problem], tol, start)[0]

    def path(self, problems: Sequence[Problem], tol: float, start: Solution | None) -> list[Solution]:
        layout = NetworkLayout([pair for pair in problems[0].pairs if not pair.smooth], problems[0].risk.output_count)
        solutions = []
        for problem in iterate_until_deadline(problems):
            start = _CutPursuitState(problem, layout, start).run(tol, is_certified=self._is_certified)
            solutions.append(start)
        return solutions


class _CutPursuitState:
    def __init__(self, problem: Problem, layout: NetworkLayout, start: Solution | None) -> None:
        self.problem = problem
        self.risk = problem.risk
        self.layout = layout
        self.network = network = layout.create_network([pair for pair in problem.pairs if not pair.smooth])
        self.quadratics = [(pair.atom, pair.operator) for pair in problem.pairs if isinstance(pair.atom, Quadratic)]
        self.line_search = Backtracking(self.risk)
        self.fixed_nodes = slice(prod(problem.shape), None)
        if start is None or not self._is_warm_start(start):
            start = Solution.from_coefficients(problem, restore_feasibility(problem, self.risk.start()))
        self.node_values = np.append(start.coefficients, layout.fixed_values)
        duals = [dual for dual, pair in zip(start.duals, problem.pairs, strict=True) if not pair.smooth]
        self.flows = np.clip(layout.convert_to_flows(duals), network.low, network.high)
        self.predictions = self.risk.predict(start.coefficients)

    def _is_warm_start(self, start: Solution) -> bool:
        """Return whether `start` is feasible and has few enough components."""
        node_values = np.append(start.coefficients, self.layout.fixed_values)
        count = self.network.find_components(self.network.compute_differences(node_values) == 0)[1]
        is_small = count - len(self.layout.fixed_values) < _MAX_WARM_START_COMPONENTS
        return is_small and self.network.value(node_values) < np.inf

    def _get_coefficients(self, node_values: Array) -> Array:
        return node_values[: self.fixed_nodes.start].reshape(self.problem.shape)

    def run(self, tol: float, *, is_certified: bool) -> Solution:
        """Without a certificate, the error is estimated by the last iteration's decrease of the objective."""
        value = self._compute_objective(self.node_values, self.predictions)
        decrease = np.inf
        stall_count = 0
        for iteration in range(_MAX_ITERATIONS):
            if is_past_deadline():
                return self._build_solution(iteration)
            scale = self.problem.get_error_scale(value)
            if not is_certified and decrease <= tol * scale:
                return replace(self._build_solution(iteration), residual=tol, value=value)
            gradient = self._compute_gradient()
            labels, count, is_increasing = self._split_components(gradient)
            solution = self._build_solution(iteration)
            may_be_optimal = is_certified and decrease <= _CERTIFY_RATIO * tol * scale
            if may_be_optimal and (certify(self.problem, solution).gap or 0.0) <= tol:
                break
            if decrease <= _MIN_DECREASE * scale:
                stall_count += 1
            if stall_count > _MAX_STALLS or count - len(self.layout.fixed_values) > _MAX_COMPONENTS:
                break
            new_value = self._take_step(
                self._compute_newton_target(gradient, labels, count, is_increasing), gradient, value
            )
            decrease = value - new_value
            value = new_value
        return solution

    def _compute_objective(self, node_values: Array, predictions: Array) -> float:
        quadratic = sum(
            atom.value(operator.apply(self._get_coefficients(node_values))) for atom, operator in self.quadratics
        )
        return self.risk.value(predictions) + quadratic + self.network.value(node_values)

    def _compute_gradient(self) -> Array:
        gradient = self.risk.correlate(self.risk.slopes(self.predictions))
        point = self._get_coefficients(self.node_values)
        gradient = sum((pair.gradient(point) for pair in self.problem.pairs if pair.smooth), gradient)
        return np.append(gradient, np.zeros(len(self.layout.fixed_values)))

    def _build_solution(self, iteration: int) -> Solution:
        point = self._get_coefficients(self.node_values)
        flows = iter(self.layout.convert_to_duals(self.flows))
        duals = [pair.compute_dual(point) if pair.smooth else next(flows) for pair in self.problem.pairs]
        return Solution(point, tuple(duals), iterations=iteration)

    def _split_components(self, gradient: Array) -> tuple[Index, int, Mask]:
        """Update the flows. Return the labels and count of the split components, and the edges with head > tail."""
        network = self.network
        differences = network.compute_differences(self.node_values)
        fused = differences == 0
        self.flows = np.where(fused, self.flows, np.where(differences > 0, network.high, network.low))
        labels, count = network.find_components(fused)
        excess = gradient + network.compute_divergence(self.flows)
        # The Newton step removes each component's mean excess. A fixed node absorbs any amount.
        excess[self.fixed_nodes] -= np.bincount(labels, excess)[labels[self.fixed_nodes]]
        excess -= (np.bincount(labels, excess) / np.bincount(labels))[labels]
        tolerance = _FLOW_ROUNDING * (np.abs(gradient).max() + np.abs(self.flows).max())
        is_source_side = network.find_minimum_cut(self.flows, fused, excess, tolerance)

        pieces, piece_count = network.find_components(
            fused & (is_source_side[network.heads] == is_source_side[network.tails])
        )
        sizes = np.bincount(pieces)
        piece_excess = np.bincount(pieces, excess)
        sizes[pieces[self.fixed_nodes]] = network.node_count
        # The largest piece of each component stays. The others split off, those of greatest decrease first.
        parent_labels = np.empty(piece_count, dtype=np.intp)
        parent_labels[pieces] = labels
        by_size = np.argsort(sizes, kind="stable")
        largest = np.empty(count, dtype=np.intp)
        largest[parent_labels[by_size]] = by_size
        split_decrease = np.where(np.abs(piece_excess) > 1e3 * tolerance * np.sqrt(sizes), piece_excess**2 / sizes, 0)
        split_decrease[largest] = 0
        split_decrease[np.argsort(-split_decrease)[max(_MIN_SPLIT_LIMIT, count) :]] = 0
        split_labels = np.where(split_decrease > 0, np.arange(piece_count), -1)[pieces]
        labels, count = network.find_components(fused & (split_labels[network.heads] == split_labels[network.tails]))
        return labels, count, np.where(fused, is_source_side[network.tails], differences > 0)

    def _compute_newton_target(self, gradient: Array, labels: Index, count: int, is_increasing: Mask) -> Array:
        """Minimize the penalty plus a quadratic model of the smooth part, over one value a component."""
        risk = self.risk
        fixed_labels = labels[self.fixed_nodes]
        variable_labels = labels[: self.fixed_nodes.start]
        # Components are labeled in the order of their first nodes, so fixed nodes that stand alone come last.
        variable_count = variable_labels.max() + 1
        free = np.setdiff1d(np.arange(variable_count), fixed_labels, assume_unique=True)
        hessian = self._compute_hessian(variable_labels, variable_count)
        curvature_scale = sum_by_label(variable_labels, np.tile(risk.curvature_scale, risk.output_count), count)
        damping = _DAMPING * (hessian.diagonal()[free] + _MIN_RELATIVE_CURVATURE * curvature_scale[free])
        inverse_factor = np.zeros((count, len(free)))
        inverse_factor[free] = np.linalg.inv(factorize_cholesky(hessian[free].take(free, axis=1), damping))
        node_values = np.empty(count)
        node_values[labels] = self.node_values
        reduced, flows = self.network.contract(labels, count, is_increasing)
        slope = np.bincount(labels, gradient) + reduced.compute_divergence(flows)
        node_values = node_values - inverse_factor @ (slope @ inverse_factor)
        return _solve_flow_dual(reduced, inverse_factor, node_values, flows, curvature_scale, fixed_labels)[labels]

    def _compute_hessian(self, labels: Index, count: int) -> Array:
        """Return the Hessian of the risk and the quadratic terms, over one value a component."""
        hessian = self._compute_risk_hessian(labels, count)
        for rows, columns, entries in self._penalty_hessians:
            np.add.at(hessian, (labels[rows], labels[columns]), entries)
        return hessian

    def _compute_risk_hessian(self, labels: Index, count: int) -> Array:
        risk = self.risk
        row_count, width = risk.design.shape
        is_narrow = risk.output_count == 1 and width <= min(row_count, _MAX_GRAM_WIDTH)
        if is_narrow and risk.has_shared_gram:
            return _merge_variables(risk.gram, labels, count)
        loss_hessian = self.line_search.damp_hessian(risk.compute_hessian(self.predictions), self.predictions)
        if is_narrow and risk.design.is_sparse:  # merged columns would be dense
            return _merge_variables(compute_joint_gram(risk, loss_hessian), labels, count)
        if risk.output_count == 1:
            return compute_joint_gram(risk, loss_hessian, [risk.design.merge_columns(labels, count)])
        output_labels = [np.unique(row, return_inverse=True) for row in labels.reshape(risk.shape)]
        parts = [
            part.merge_columns(local, len(present))
            for part, (present, local) in zip(risk.output_designs, output_labels, strict=True)
        ]
        part_labels = np.concatenate([present for present, _ in output_labels])
        return _merge_variables(compute_joint_gram(risk, loss_hessian, parts), part_labels, count)

    @cached_property
    def _penalty_hessians(self) -> list[tuple[Index, Index, Array]]:
        """The rows, columns and values of the nonzeros of each quadratic term's Hessian, over all coefficients."""
        output_count, width = self.risk.shape
        hessians = []
        for atom, operator in self.quadratics:
            curvature = atom.hessian((output_count, operator.shape[0]))
            if isinstance(operator, Select) and not atom.joins_outputs:
                indices = np.add.outer(width * np.arange(output_count), operator.indices).ravel()
                hessians.append((indices, indices, curvature.diagonal.ravel()))
            else:
                matrix = operator.matrix
                if output_count > 1:
                    matrix = sp.kron(sp.eye_array(output_count), matrix, format="csr")
                hessian = sp.coo_array(matrix.T @ (curvature.to_matrix() @ matrix))
                hessians.append((hessian.row, hessian.col, hessian.data))
        return hessians

    def _take_step(self, target: Array, gradient: Array, value: float) -> float:
        origin = self.node_values
        direction = target - origin
        shift = self.risk.predict(self._get_coefficients(direction))

        def interpolate(length: float) -> tuple[Array, Array]:
            return target if length == 1 else origin + length * direction, self.predictions + length * shift

        slope = dot(gradient, direction) + self.network.value(target) - self.network.value(origin)
        length, value = self.line_search.search(
            lambda length: self._compute_objective(*interpolate(length)), value, slope
        ) or (0.0, value)
        self.node_values, self.predictions = interpolate(length)
        return value


def _merge_variables(hessian: Array, labels: Index, count: int) -> Array:
    """Return the Hessian over one variable a label."""
    pair_labels = np.add.outer(count * labels, labels).ravel()
    return sum_by_label(pair_labels, hessian.ravel(), count**2).reshape(count, count)


def _solve_flow_dual(
    network: Network, inverse_factor: Array, node_values: Array, flows: Array, weights: Array, fixed_nodes: Index
) -> Array:
    """Solve the dual, a box-constrained QP in the flows, on a working set of edges. Return the node values.

    `node_values` minimize the model at the given flows. Its inverse Hessian is F·Fᵀ, with F = `inverse_factor`.
    """
    fixed_values = node_values[fixed_nodes]
    in_working_set = np.zeros(len(flows), dtype=bool)

    def find_violations() -> Mask:
        differences = network.compute_differences(node_values)
        return ((differences > 0) & (flows < network.high)) | ((differences < 0) & (flows > network.low))

    while (violations := find_violations() & ~in_working_set).any():
        in_working_set |= violations
        edges = np.flatnonzero(in_working_set)
        rows = inverse_factor[network.heads[edges]] - inverse_factor[network.tails[edges]]
        zeros = np.zeros(len(edges))
        flow_bounds = SeparablePenalty(zeros, zeros, Box(network.low[edges], network.high[edges]), None)
        slope = -network.compute_differences(node_values)[None, edges]
        new_flows = ActiveSetQP(rows @ rows.T, zeros).minimize(flow_bounds, flows[None, edges], slope)[0][0]
        node_values = node_values - inverse_factor @ ((new_flows - flows[edges]) @ rows)
        flows[edges] = new_flows
    # Make the values exactly equal across edges whose flow is strictly within its bounds.
    fused = (network.low < flows) & (flows < network.high)
    while (violations := find_violations()).any() or fused.any():
        labels = network.find_components(fused | violations | (network.compute_differences(node_values) == 0))[0]
        fused = np.zeros_like(fused)
        merged = np.bincount(labels, weights * node_values) / np.maximum(np.bincount(labels, weights), 1e-300)
        merged[labels[fixed_nodes]] = fixed_values
        node_values = merged[labels]
    return node_values
