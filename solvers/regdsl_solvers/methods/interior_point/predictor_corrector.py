"""The iterate of Mehrotra's predictor-corrector method."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.linalg.curvature import Curvature
from regdsl_solvers.linalg.operators import Operator
from regdsl_solvers.methods.augmented_lagrangian import estimate_image_sizes
from regdsl_solvers.methods.interior_point.cones import Cones, NonnegativeOrthant, SecondOrderCones
from regdsl_solvers.methods.interior_point.newton_system import NewtonSystem, NormalEquations
from regdsl_solvers.objective.atoms import BallSupport, IntervalSupport, Quadratic
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem, Solution

_MAX_ITERATIONS = 100
# The fraction of the step to the boundary of the cones that is taken.
_BOUNDARY_FRACTION = 0.99
# The initial complementarity gap, relative to the null model's risk.
_INITIAL_GAP = 10.0
# Below this fraction of the initial gap, a step only adds rounding error.
_MIN_RELATIVE_GAP = 1e-20
# An iteration whose result will be certified aims at this fraction of tol.
TOLERANCE_FRACTION = 0.1
# A step is halved while a smooth loss's curvature along it exceeds the Newton system's by this factor.
_MAX_CURVATURE_RATIO = 1.5
_MIN_STEP_LENGTH = 1e-6


def _iter_cones(problem: Problem, pair: Pair) -> Iterator[Cones]:
    for support in pair.atom.describe_cones((problem.risk.output_count, pair.operator.shape[0])) or ():
        if isinstance(support, BallSupport):
            yield SecondOrderCones(support)
        else:
            yield NonnegativeOrthant(support, estimate_image_sizes(problem, pair) if pair.atom.is_constraint else 1.0)


@dataclass(frozen=True)
class _ConeDirection:
    """The search direction of one set of cones."""

    cones: Cones
    duals: Array
    slacks: Array
    multipliers: Array

    def compute_max_steps(self) -> tuple[float, float]:
        cones = self.cones
        primal = cones.compute_max_step(cones.multipliers, self.multipliers)
        return primal, cones.compute_max_step(cones.slacks, self.slacks)

    def compute_gap_change(self, primal: float, dual: float) -> float:
        first_order = primal * dot(self.multipliers, self.cones.slacks) + dual * dot(
            self.cones.multipliers, self.slacks
        )
        return first_order + primal * dual * dot(self.multipliers, self.slacks)

    def apply(self, primal: float, dual: float) -> None:
        self.cones.multipliers += primal * self.multipliers
        self.cones.slacks += dual * self.slacks
        self.cones.duals += dual * self.duals


class PredictorCorrector:
    """The iterate. Block 0 of `system` is the loss, and block k + 1 belongs to the pair `owners[k]`.

    `cones` has the cones of each nonsmooth block, by its index. The loss must not couple the outputs.
    """

    def __init__(
        self, problem: Problem, create_system: Callable[[Risk, Sequence[Operator]], NewtonSystem] = NormalEquations
    ) -> None:
        self.problem = problem
        self.risk = risk = problem.risk
        self.point = risk.start()
        self.iterations = 0
        self.owners: list[Pair] = []
        self.cones: dict[int, Cones] = {}
        if not risk.loss.smooth:
            loss_support = IntervalSupport(*np.array([risk.y - risk.offset, *risk.slope_range])[:, None])
            self.cones[0] = NonnegativeOrthant(loss_support, risk.weights)
        for pair in problem.pairs:
            if pair.smooth:
                self.owners.append(pair)
            for cones in _iter_cones(problem, pair):
                self.owners.append(pair)
                self.cones[len(self.owners)] = cones
        self.system = create_system(risk, [pair.operator for pair in self.owners])
        self.images = self._compute_images(self.point)
        self._cone_count = sum(cones.count for cones in self.cones.values())
        self._infeasibility = 1.0
        self._initial_gap = _INITIAL_GAP * (risk.null_value or 1.0)
        for block, cones in self.cones.items():
            cones.initialize(self.images[block], self._initial_gap / max(self._cone_count, 1))

    @property
    def can_step(self) -> bool:
        has_gap = self._compute_gap() > _MIN_RELATIVE_GAP * self._initial_gap
        return has_gap and self.iterations < _MAX_ITERATIONS and not is_past_deadline()

    def run(self, tol: float) -> Solution:
        """Iterate until the estimated relative error is within `tol`, or `can_step` is false."""
        while self.can_step and self.estimate_error() > tol:
            self.take_step()
        return self.get_solution()

    def estimate_value(self) -> float:
        """Return the objective without the constraints."""
        terms = zip(self.owners, self.images[1:], strict=True)
        penalty = sum(pair.atom.value(image) for pair, image in terms if not pair.atom.is_constraint)
        return self.risk.value(self.images[0][0]) + penalty

    def estimate_error(self) -> float:
        """Return the greater of the relative complementarity gap and what is left of the initial infeasibility."""
        scale = self.problem.get_error_scale(self.estimate_value()) or 1.0
        return max(self._compute_gap() / scale, self._infeasibility)

    def get_solution(self) -> Solution:
        slopes, *duals = self._compute_duals()
        pair_duals = tuple(
            sum(
                (dual for owner, dual in zip(self.owners, duals, strict=True) if owner is pair),
                np.zeros((self.risk.output_count, pair.operator.shape[0])),
            )
            for pair in self.problem.pairs
        )
        return Solution(self.point, pair_duals, slopes[0].copy(), self.iterations)

    def compute_curvatures(self) -> list[Curvature]:
        """Return the Jacobian of each block's dual with respect to its image."""
        curvatures = {block: cones.linearize() for block, cones in self.cones.items()}
        if self.risk.loss.smooth:
            curvatures[0] = Curvature(self.risk.compute_hessian(self.images[0][0]).diagonal[None])
        for block, pair in enumerate(self.owners, 1):
            if isinstance(pair.atom, Quadratic):
                curvatures[block] = pair.atom.hessian(self.images[block].shape)
        return [curvatures[block] for block in sorted(curvatures)]

    def _compute_images(self, point: Array) -> list[Array]:
        return [self.risk.predict(point)[None], *(pair.operator.apply(point) for pair in self.owners)]

    def _compute_duals(self) -> list[Array]:
        slopes = self.risk.slopes(self.images[0][0])[None] if self.risk.loss.smooth else self.cones[0].duals
        blocks = enumerate(self.owners, 1)
        return [slopes, *(pair.compute_dual(self.point) if pair.smooth else self.cones[k].duals for k, pair in blocks)]

    def _compute_gap(self) -> float:
        return sum(dot(cones.multipliers, cones.slacks) for cones in self.cones.values())

    def take_step(self) -> None:
        slopes, *duals = self._compute_duals()
        gradient = self.risk.correlate(slopes[0])
        for pair, pair_dual in zip(self.owners, duals, strict=True):
            gradient += pair.operator.adjoint(pair_dual)
        curvatures = self.compute_curvatures()
        self.system.factorize(curvatures)
        point_step, directions = self._compute_direction(gradient, self._compute_centering_steps(gradient))
        max_steps = np.min([direction.compute_max_steps() for direction in directions], axis=0)
        primal, dual = (_BOUNDARY_FRACTION * max_steps).tolist()
        if len(self.cones) < len(self.images):  # a smooth block couples the primal and dual variables
            primal = dual = self._limit_step(point_step, min(primal, dual), slopes[0], curvatures)
        self.point = self.point + primal * point_step
        self.images = self._compute_images(self.point)
        for direction in directions:
            direction.apply(primal, dual)
        self._infeasibility *= 1 - min(primal, dual)
        self.iterations += 1

    def _compute_centering_steps(self, gradient: Array) -> list[Array]:
        """Return the multipliers' steps toward the complementarity that the predictor's progress suggests."""
        _, directions = self._compute_direction(gradient, [-cones.multipliers for cones in self.cones.values()])
        primal, dual = np.min([direction.compute_max_steps() for direction in directions], axis=0)
        gap = self._compute_gap()
        reduction = max(1 + sum(direction.compute_gap_change(primal, dual) for direction in directions) / gap, 0)
        complementarity = reduction**3 * gap / self._cone_count
        return [
            each.cones.compute_centering_step(complementarity, each.slacks, each.multipliers) for each in directions
        ]

    def _compute_direction(
        self, gradient: Array, centering_steps: Sequence[Array]
    ) -> tuple[Array, list[_ConeDirection]]:
        """Return the Newton direction, given the multipliers' steps at fixed duals."""
        blocks = list(zip(self.cones.items(), centering_steps, strict=True))
        mismatches: list[Array | float] = [0.0] * len(self.images)
        for (block, cones), centering in blocks:
            mismatches[block] = self.images[block] - cones.compute_image(cones.multipliers + centering)
        point_step, dual_steps = self.system.solve(gradient, mismatches)
        directions = []
        for (block, cones), centering in blocks:
            slacks, multipliers = cones.compute_steps(dual_steps[block])
            multipliers += centering
            directions.append(_ConeDirection(cones, dual_steps[block], slacks, multipliers))
        return point_step, directions

    def _limit_step(self, point_step: Array, length: float, slopes: Array, curvatures: Sequence[Curvature]) -> float:
        """Return a length up to `length` over which the quadratic model of a smooth loss holds."""
        risk = self.risk
        if risk.loss.is_quadratic or not risk.loss.smooth:
            return length
        changes = self._compute_images(point_step)
        model = sum(dot(change, curvature.apply(change)) for change, curvature in zip(changes, curvatures, strict=True))
        while length > _MIN_STEP_LENGTH:
            slope_change = risk.slopes(self.images[0][0] + length * changes[0][0]) - slopes
            if dot(slope_change, changes[0][0]) <= _MAX_CURVATURE_RATIO * model:
                break
            length /= 2
        return length
