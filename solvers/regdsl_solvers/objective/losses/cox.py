"""The Cox proportional hazards model. y is the time of an event, or minus the time of censoring."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask, iter_chunks
from regdsl_solvers.common.errors import Error
from regdsl_solvers.linalg.design import Design
from regdsl_solvers.objective.losses.base import Cells, Loss, WeightedLoss
from regdsl_solvers.objective.losses.hessian import LossHessian

if TYPE_CHECKING:
    import cvxpy as cp

    from regdsl_solvers.objective.losses.risk_sets import PartialLikelihood, RiskSets

# The rounding error of the value, relative to the total weight.
_VALUE_ROUNDING = 1e-14


@dataclass(frozen=True)
class Cox(Loss):
    """The negative log partial likelihood, with `ties` "efron" or "breslow". Each output has its own risk sets."""

    ties: str

    name = "cox"
    classifies = False
    smooth = True
    asymptotic = False
    has_target_units = False
    target_requirement = "the times of the cox loss must be finite"
    couples_rows = True
    is_survival = True
    has_conjugate = False
    has_log_link = True
    separated_rows = "rows that have no event, or whose events all come first,"
    score_metric = "concordance"

    def bind(self, cells: Cells) -> WeightedCoxLoss:
        return WeightedCoxLoss(self, cells)

    def _refuse_elementwise(self, *arguments: object) -> NoReturn:
        raise Error("the cox loss is not a sum over rows, so only its risk has a value and derivatives")

    value = saturated_value = derivative = second_derivative = conjugate = to_cvxpy = _refuse_elementwise  # type: ignore[assignment]

    def derivative_range(self, y: Array) -> tuple[Array, float]:
        return np.where(y > 0, -1.0, 0.0), np.inf

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return 0.0

    @staticmethod
    def inverse_link(f: Array) -> Array:
        """The hazard relative to that at f = 0."""
        return np.exp(f)

    @staticmethod
    def find_invalid_targets(y: Array) -> Mask:
        return np.isinf(y)

    def find_asymptotic_targets(self, y: Array) -> Mask:
        return np.ones(y.shape, dtype=bool)

    @classmethod
    def has_unbounded_intercept(cls, has_positive: Mask, has_below_one: Mask) -> Mask:
        return np.zeros_like(has_positive)

    def compute_rounding_loss(self, y: Array, weights: Array) -> float:
        return _VALUE_ROUNDING * float(weights.sum())


class WeightedCoxLoss(WeightedLoss):
    """The sum of the partial likelihoods of the outputs that have an event."""

    def __init__(self, loss: Cox, cells: Cells) -> None:
        # This module loads Numba, which prediction does not need.
        from regdsl_solvers.objective.losses.risk_sets import PartialLikelihood, RiskSets

        super().__init__(loss, cells)
        self._cells = cells
        self._evaluate = PartialLikelihood
        self._risk_sets: dict[int, RiskSets] = {
            output: RiskSets(self.y[span], self.weights[span], is_efron=loss.ties == "efron")
            for output, span in enumerate(cells.output_slices)
            if self.weights[span] @ (self.y[span] > 0)
        }

    def iter_likelihoods(self, f: Array) -> Iterator[tuple[int, slice, PartialLikelihood]]:
        """Yield the index, cells and partial likelihood of each output that has an event."""
        for output, sets in self._risk_sets.items():
            span = self._cells.output_slices[output]
            yield output, span, self._evaluate(sets, f[span])

    @property
    def is_informative(self) -> bool:
        return any(len(sets.rows) > 1 for sets in self._risk_sets.values())

    @cached_property
    def _weight_constant(self) -> float:
        """The difference that the sample weights, in place of the normalized ones, make inside the logarithms."""
        if (totals := self._cells.weight_totals) is None:
            return 0.0
        return float(sum(sets.term_weights.sum() * np.log(totals[output]) for output, sets in self._risk_sets.items()))

    @cached_property
    def saturated_value(self) -> float:
        return sum(sets.saturated_value for sets in self._risk_sets.values()) + self._weight_constant

    def value(self, f: Array) -> float:
        return sum((likelihood.value for _, _, likelihood in self.iter_likelihoods(f)), 0.0)

    def gradient(self, f: Array) -> Array:
        if f.ndim > 1:
            return np.array([self.gradient(row) for row in f])
        gradient = np.zeros(len(f))
        for _, span, likelihood in self.iter_likelihoods(f):
            gradient[span][likelihood.sets.rows] = likelihood.expected_events - likelihood.sets.event_weights
        return gradient

    def compute_hessian(self, f: Array) -> LossHessian:
        parts = tuple((span, likelihood) for _, span, likelihood in self.iter_likelihoods(f))
        diagonal = np.zeros(len(f))
        for span, likelihood in parts:
            diagonal[span][likelihood.sets.rows] = likelihood.expected_events
        return _CoxHessian(diagonal, parts=parts)

    def to_cvxpy(self, f: cp.Expression, unit: float, constraints: list[cp.Constraint]) -> cp.Expression:
        import cvxpy as cp

        spans = self._cells.output_slices
        costs = [sets.to_cvxpy(f[spans[output]], constraints) for output, sets in self._risk_sets.items()]
        return sum(costs, cp.Constant(self._weight_constant))


@dataclass(frozen=True, eq=False)
class _CoxHessian(LossHessian):
    """diag(diagonal) − Mᵀ·diag(term_weights)·M, where M takes the mean over each event's risk set."""

    parts: tuple[tuple[slice, PartialLikelihood], ...] = ()
    couples_rows = True

    def apply(self, direction: Array) -> Array:
        result = self.diagonal * direction
        for span, likelihood in self.parts:
            sets = likelihood.sets
            means = likelihood.compute_means(direction[span][sets.rows][None])[0]
            result[span][sets.rows] -= likelihood.distribute(sets.term_weights * means)
        return result

    def compute_gram(self, design: Design, cells: slice) -> Array:
        gram = super().compute_gram(design, cells)
        width = design.shape[1]
        for span, likelihood in self.parts:
            if span == cells:
                sets = likelihood.sets
                chunks = (np.arange(width)[chunk] for chunk in iter_chunks(width, design.shape[0]))
                columns = (design.get_dense_columns(chunk).T[:, sets.rows] for chunk in chunks)
                root = np.vstack([likelihood.compute_means(each) for each in columns]) * np.sqrt(sets.term_weights)
                gram = gram - root @ root.T
        return gram
