"""Finds the range over which a strength changes the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import sqrt

from regdsl.language.spec import Assignment, Hyperparameter
from regdsl.training.trainer import Trainer
from regdsl_solvers.common.arrays import draw_signs
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.objective.atoms import Box
from regdsl_solvers.objective.losses import Squared
from regdsl_solvers.problem import Pair, Problem

# A term is negligible this far below both its largest useful strength and its strength on random coefficients.
_NONSMOOTH_DEPTH = 1e-4
_QUADRATIC_DEPTH = 1e-7
# Typical optimal strengths, as fractions of the largest useful one.
_NONSMOOTH_TYPICAL = 0.03
_QUADRATIC_TYPICAL = 1e-3
# A model is null if its penalty exceeds the least attainable one by no more than this fraction of the objective.
_NULL_TOLERANCE = 1e-5
# A solution as rough as a fold's shows that the model is not null if it is better by this many tolerances.
_EVIDENT_TOLERANCE_COUNT = 30
_MIN_FEATURES_FOR_ROUGH_SOLVES = 2000
_MAX_BRACKET_FACTOR = 1e9
# At this multiple of the loss's curvature, a quadratic term leaves the intercepts next to no freedom.
_INTERCEPT_TOP = 100


@dataclass(frozen=True)
class StrengthRange:
    """The useful values of a strength. `top` is λ_max or, for quadratic terms, a strength that fits next to nothing."""

    top: float
    bottom: float
    has_nonsmooth: bool
    has_quadratic: bool

    @property
    def typical(self) -> float:
        """A plausible value where there are too few rows or too little time to cross-validate."""
        return self.top * (_NONSMOOTH_TYPICAL if self.has_nonsmooth else _QUADRATIC_TYPICAL)


def find_strength_range(
    trainer: Trainer, hyperparameter: Hyperparameter, others: Assignment, precision: float | None = None
) -> StrengthRange:
    """Return the range of the strength `hyperparameter` at the values `others` of the remaining hyperparameters.

    Where λ_max has no closed form, `top` is an estimate. With `precision`, solves then bracket it within that factor.
    """
    assignment = {**{other.name: 1.0 for other in trainer.spec.hyperparameters}, **others, hyperparameter.name: 1.0}
    compiled = trainer.compile(assignment)
    strengths = trainer.get_strengths(assignment)
    template = trainer.get_template(compiled, strengths)
    problem = template.create_problem(strengths)
    own = [
        index
        for index, owner in enumerate(template.owners)
        if owner in hyperparameter.penalties and not isinstance(problem.atoms[index], Box)
    ]
    if not own:
        return StrengthRange(1.0, 1.0, has_nonsmooth=False, has_quadratic=False)
    random_strength = _compute_random_strength(problem, [problem.pairs[index] for index in own])
    if all(_selects_intercept(problem.pairs[index], problem) for index in own):
        # The null model fits the intercepts, so its gradient gives no scale. Use the loss's curvature in one of them.
        top = _INTERCEPT_TOP * (random_strength / problem.risk.shape[1] or 1.0)
        return StrengthRange(top, top * _QUADRATIC_DEPTH, has_nonsmooth=False, has_quadratic=True)
    nonsmooth = [index for index in own if not problem.pairs[index].smooth]
    top = trainer.estimate_lambda_max(compiled, problem, (nonsmooth or own) + template.anchor_indices)
    if nonsmooth and precision is not None and not _has_closed_form(problem, nonsmooth):
        trainer.check_solvable({**assignment, hyperparameter.name: top})
        is_null = _NullModelTest(trainer, hyperparameter, assignment, [problem.pairs[index] for index in nonsmooth])
        top = is_null.bracket_threshold(top, precision)
    bottom = min(top, random_strength or top) * (_NONSMOOTH_DEPTH if nonsmooth else _QUADRATIC_DEPTH)
    return StrengthRange(top, bottom, has_nonsmooth=bool(nonsmooth), has_quadratic=len(nonsmooth) < len(own))


def _selects_intercept(pair: Pair, problem: Problem) -> bool:
    return isinstance(pair.operator, Select) and pair.operator.indices.tolist() == [problem.risk.intercept]


def _has_closed_form(problem: Problem, nonsmooth: Sequence[int]) -> bool:
    """Return whether the dual of the null model is unique and known exactly, so that its gauge is λ_max."""
    pair = problem.pairs[nonsmooth[0]]
    if not (problem.risk.loss.smooth and problem.certifiable) or sum(not each.smooth for each in problem.pairs) > 1:
        return False
    basis = pair.operator.basis
    if basis is None or len(basis.rows) < pair.operator.shape[0]:
        return False
    is_least_squares = isinstance(problem.risk.loss, Squared) and len(problem.pairs) == 1
    return is_least_squares or FreeSubspace.from_problem(replace(problem, pairs=(pair,))).is_intercept_only


def _compute_random_strength(problem: Problem, pairs: Sequence[Pair]) -> float:
    """Return the strength at which `pairs` cost as much as the null model's loss, at random coefficients.

    The coefficients give predictions of the target's scale, so the smallest columns and the roughest directions of an
    operator dominate. Those are the last to enter the model as the strength falls.
    """
    risk = problem.risk
    coefficients = draw_signs(*risk.shape) * risk.target_scale / risk.column_norms / sqrt(risk.shape[1])
    penalty = sum(pair.value(coefficients, risk) for pair in pairs)
    return risk.null_loss / penalty if penalty else 0.0


@dataclass(frozen=True)
class _Optimum:
    objective: float
    # The value of the nonsmooth pairs at strength 1, and the difference that is negligible in it.
    value: float
    tolerance: float


class _NullModelTest:
    """Tells by solving whether a strength gives the null model, in which the nonsmooth `pairs` are least."""

    def __init__(
        self, trainer: Trainer, hyperparameter: Hyperparameter, assignment: Assignment, pairs: Sequence[Pair]
    ) -> None:
        settings = replace(trainer.settings, tol=max(trainer.settings.tol, _NULL_TOLERANCE / 10))
        self._trainer = trainer.with_settings(settings)
        self._rough_trainer = trainer.with_settings(settings.for_folds())
        self._name = hyperparameter.name
        self._assignment = assignment
        self._pairs = pairs

    def _solve(self, trainer: Trainer, strength: float) -> _Optimum:
        trained = trainer.fit({**self._assignment, self._name: strength})
        value = sum(pair.value(trained.result.solution.coefficients, trained.compiled.risk) for pair in self._pairs)
        objective = trained.result.objective - trainer.saturated_loss
        return _Optimum(objective, value, _NULL_TOLERANCE * objective / strength)

    def bracket_threshold(self, estimate: float, precision: float) -> float:
        """Return a strength that gives the null model and is within the factor `precision` of the least that does."""
        upper = estimate
        null = self._solve(self._trainer, upper)
        # Requirements may keep the pairs above 0, so raise the strength until their value stops falling.
        while null.value > null.tolerance and upper < _MAX_BRACKET_FACTOR * estimate:
            stronger = self._solve(self._trainer, 10 * upper)
            if null.value - stronger.value <= null.tolerance:
                break
            upper *= 10
            null = stronger

        is_large = self._trainer.shape[1] >= _MIN_FEATURES_FOR_ROUGH_SOLVES

        def is_null(strength: float) -> bool:
            if is_large:
                rough = self._solve(self._rough_trainer, strength)
                # A rough solution's error also raises the value of the pairs, but it does not lower the objective.
                decrease = (null.objective - rough.objective - (upper - strength) * null.value) / strength
                if min(decrease, rough.value - null.value) > _EVIDENT_TOLERANCE_COUNT * rough.tolerance:
                    return False
            optimum = self._solve(self._trainer, strength)
            return optimum.value - null.value <= optimum.tolerance

        return _find_threshold(is_null, upper, precision)


def _find_threshold(holds: Callable[[float], bool], start: float, precision: float) -> float:
    """Return the least value at which a monotone predicate holds, by exponential search down from `start`."""
    upper = start
    factor = precision
    while holds(lower := upper / factor):
        if lower < start / _MAX_BRACKET_FACTOR:
            return start
        upper = lower
        factor = min(factor**2, 10.0)
    while upper > 1.001 * precision * lower:
        middle = sqrt(upper * lower)
        if holds(middle):
            upper = middle
        else:
            lower = middle
    return upper
