"""Accelerated proximal gradient descent, for terms whose sum has a cheap prox."""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, dot
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.linalg.operators import Select, is_coordinate_selection
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.methods.network import find_edges
from regdsl_solvers.objective.atoms import L1, Box, Groups, Quadratic
from regdsl_solvers.problem import Pair, Problem, Solution

_MAX_ITERATIONS = 5000
# The gap is computed once the estimated error is below this multiple of tol.
_CERTIFY_RATIO = 30
_MAX_CHECK_INTERVAL = 50
# The factors by which the Lipschitz estimate changes: after an iteration, and at least and at most after a failed step.
_LIPSCHITZ_DECAY = 0.95
_MIN_LIPSCHITZ_GROWTH = 1.5
_MAX_LIPSCHITZ_GROWTH = 1000
_MAX_LIPSCHITZ = 1e100


class Fista(Solver):
    """FISTA with a diagonal metric, backtracking and adaptive restarts.

    Preconditions: the loss is smooth, and the prox of the sum of the nonsmooth terms is a composition of their proxes.

    References: Beck and Teboulle (2009), A fast iterative shrinkage-thresholding algorithm; O'Donoghue and Candès
    (2015), Adaptive restart for accelerated gradient schemes; Yu (2013), On decomposing the proximal map.
    """

    name = "fista"

    def estimate(self, problem: Problem) -> Estimate | str:
        if not problem.risk.loss.smooth:
            return "the loss is not smooth"
        if _find_proxes(problem) is None:
            return "the terms and requirements together have no cheap prox"
        return Estimate(bytes=150.0 * np.prod(problem.shape))

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        return _FistaState(problem).run(start.coefficients if start else problem.risk.start(), tol)


class _CoordinateProx:
    """The prox of an atom on some of the coordinates."""

    def __init__(self, pair: Pair) -> None:
        assert isinstance(pair.operator, Select)
        self.atom = pair.atom
        self.columns = pair.operator.indexer
        self.entrywise = pair.atom.entrywise

    def apply(self, point: Array, steps: Array) -> Array:
        """Apply the prox to `point` in place, and return the dual."""
        image = point[:, self.columns]
        step = steps[self.columns] if self.entrywise else float(steps[self.columns][0])
        candidate = self.atom.prox(image, step)
        dual = (image - candidate) / step
        point[:, self.columns] = candidate
        return dual


class _ChainProx:
    """The prox of l1 on differences between neighboring coordinates."""

    entrywise = False

    def __init__(self, weights: Array | float, tails: Index, gains: Array) -> None:
        self.columns = slice(tails[0], tails[-1] + 2)
        self._edge_indices = tails - tails[0]
        self._gains = gains
        self._dual_bounds = weights
        self._weights = np.zeros(tails[-1] - tails[0] + 2)
        self._weights[self._edge_indices] = weights * np.abs(gains)

    @classmethod
    def find(cls, pair: Pair) -> _ChainProx | None:
        if not isinstance(pair.atom, L1) or (edges := find_edges(pair)) is None:
            return None
        is_chain = (edges.heads == edges.tails + 1).all() and (np.diff(edges.tails) > 0).all()
        return cls(pair.atom.weights, edges.tails, edges.weights) if is_chain else None

    def apply(self, point: Array, steps: Array) -> Array:
        from regdsl_solvers.kernels.chain import denoise_chain

        signals = np.array(point[:, self.columns], order="C")
        step = steps[self.columns][0]
        smoothed = np.empty(signals.shape)
        for signal, result in zip(signals, smoothed, strict=True):
            denoise_chain(signal, step * self._weights, result)
        point[:, self.columns] = smoothed
        flows = np.cumsum(smoothed - signals, axis=1)[:, self._edge_indices]
        return np.asarray(np.clip(flows / (step * self._gains), -self._dual_bounds, self._dual_bounds))


def _find_proxes(problem: Problem) -> dict[int, _CoordinateProx | _ChainProx] | None:
    """Return proxes by pair index whose composition, in order, is the prox of the sum; or None if none is known."""
    nonsmooth = {index: pair for index, pair in enumerate(problem.pairs) if not pair.smooth}
    selections = {index: pair for index, pair in nonsmooth.items() if is_coordinate_selection(pair.operator)}
    atoms = [pair.atom for pair in selections.values()]
    constraints = [atom for atom in atoms if atom.is_constraint]
    if len(nonsmooth) - len(selections) > 1 or len(constraints) > 1:
        return None
    # The decomposition theorems are specific to atoms: L1 and Box compose with a chain, or with one Groups.
    others = [atom for atom in atoms if not isinstance(atom, L1 | Box)]
    if others and len(nonsmooth) > 1:
        has_one_group_norm = len(others) == 1 and isinstance(others[0], Groups) and len(selections) == len(nonsmooth)
        if not (has_one_group_norm and all(atom.is_interval_support for atom in constraints)):
            return None
    proxes: dict[int, _CoordinateProx | _ChainProx] = {}
    for index in nonsmooth.keys() - selections.keys():
        chain = _ChainProx.find(nonsmooth[index])
        if chain is None or not all(_is_uniform_on(pair, chain.columns) for pair in selections.values()):
            return None
        proxes[index] = chain
    for index, pair in sorted(
        selections.items(), key=lambda item: (not item[1].atom.entrywise, item[1].atom.is_constraint)
    ):
        proxes[index] = _CoordinateProx(pair)
    return proxes


def _is_uniform_on(pair: Pair, columns: slice) -> bool:
    """Return whether an L1 or Box pair applies one function to all `columns`, so that its prox keeps ties."""
    atom = pair.atom
    parameters = (atom.low, atom.high) if isinstance(atom, Box) else atom.dual_range
    is_covered = pair.operator.adjoint(np.ones((1, pair.operator.shape[0])))[0, columns].all()
    return bool(is_covered) and all(np.min(values) == np.max(values) for values in parameters)


class _FistaState:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.risk = problem.risk
        self.proxes = _find_proxes(problem) or {}
        self.quadratics = {index: pair for index, pair in enumerate(problem.pairs) if pair.smooth}
        # Each coordinate has a step of its own scale, unless a prox needs one step for several.
        self.metric = problem.risk.curvature_scale.copy()
        for pair in problem.pairs:
            if isinstance(atom := pair.atom, Quadratic) and is_coordinate_selection(operator := pair.operator):
                hessian = atom.hessian((self.risk.output_count, operator.shape[0]))
                self.metric += operator.adjoint(hessian.diagonal).max(axis=0)
        for prox in self.proxes.values():
            if not prox.entrywise:
                self.metric[prox.columns] = self.metric[prox.columns].mean()

    def _compute_quadratic_gradient(self, point: Array) -> Array | float:
        return sum((pair.gradient(point) for pair in self.quadratics.values()), 0.0)

    def run(self, point: Array, tol: float) -> Solution:
        risk = self.risk
        lipschitz = momentum = 1.0
        next_check = 1
        predictions = risk.predict(point)
        extrapolated, extrapolated_predictions = point, predictions
        for iteration in range(1, _MAX_ITERATIONS + 1):
            slopes = risk.slopes(extrapolated_predictions)
            gradient = risk.correlate(slopes) + self._compute_quadratic_gradient(extrapolated)
            while True:
                step = 1 / (lipschitz * self.metric)
                candidate = extrapolated - step * gradient
                duals = {index: prox.apply(candidate, step) for index, prox in self.proxes.items()}
                change = candidate - extrapolated
                candidate_predictions = risk.predict(candidate)
                squared_norm = dot(change * self.metric, change)
                curvature = dot(
                    risk.slopes(candidate_predictions) - slopes, candidate_predictions - extrapolated_predictions
                )
                curvature += (
                    dot(change, np.asarray(self._compute_quadratic_gradient(change))) if self.quadratics else 0.0
                )
                if curvature <= 1.01 * lipschitz * squared_norm + 1e-28 * risk.null_value or lipschitz > _MAX_LIPSCHITZ:
                    break
                lipschitz = min(
                    max(_MIN_LIPSCHITZ_GROWTH * lipschitz, curvature / max(squared_norm, 1e-300)),
                    _MAX_LIPSCHITZ_GROWTH * lipschitz,
                )
            if is_past_deadline():
                return self._build_solution(candidate, candidate_predictions, duals, change / step, iteration)
            if iteration >= next_check or iteration == _MAX_ITERATIONS:
                next_check = iteration + 1 + min(iteration // 5, _MAX_CHECK_INTERVAL)
                solution = self._build_solution(candidate, candidate_predictions, duals, change / step, iteration)
                if solution.residual <= _CERTIFY_RATIO * tol:
                    gap = certify(self.problem, solution).gap
                    if (solution.residual if gap is None else gap) <= tol or squared_norm == 0:
                        break
            if dot(change * self.metric, candidate - point) < 0:
                momentum = 1.0
            next_momentum = (1 + np.sqrt(1 + 4 * momentum**2)) / 2
            weight = (momentum - 1) / next_momentum
            momentum = next_momentum
            extrapolated = candidate + weight * (candidate - point)
            extrapolated_predictions = candidate_predictions + weight * (candidate_predictions - predictions)
            point, predictions = candidate, candidate_predictions
            lipschitz *= _LIPSCHITZ_DECAY
        return solution

    def _build_solution(
        self, point: Array, predictions: Array, duals: dict[int, Array], residual: Array, iterations: int
    ) -> Solution:
        duals = duals | {index: pair.compute_dual(point) for index, pair in self.quadratics.items()}
        scale = self.problem.get_error_scale(abs(self.risk.value(predictions) + self.problem.penalty(point))) or 1.0
        # The error is at most the proximal-gradient residual times the distance to the optimum, about the point's size.
        displacement = point - self.risk.start()
        size = dot(displacement * self.metric, displacement) + scale
        error = np.sqrt(dot(residual / self.metric, residual) * size) / scale
        return Solution(
            point, tuple(duals[index] for index in sorted(duals)), iterations=iterations, residual=float(error)
        )
