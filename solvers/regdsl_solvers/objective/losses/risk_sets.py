"""The risk sets of one output of a Cox model, and the partial likelihood over them."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.kernels.risk_sets import sum_exposures, sum_risk_sets

if TYPE_CHECKING:
    import cvxpy as cp


class RiskSets:
    """The rows that are at risk at any event, by decreasing time, in the blocks that `kernels.risk_sets` describes.

    Parameters
    ----------
    y : ndarray
        The time of an event, or minus the time of censoring. At least one event must have a positive weight.
    weights : ndarray
        A row of weight 0 is left out, also from the counts of ties.
    is_efron : bool
        Whether tied events leave the risk set gradually. Each then has their mean weight, as in R's survival package.
    """

    def __init__(self, y: Array, weights: Array, *, is_efron: bool) -> None:
        times = np.abs(y)
        rows = np.flatnonzero((weights > 0) & (times >= times[(weights > 0) & (y > 0)].min()))
        self.rows = rows[np.lexsort((y[rows] > 0, -times[rows]))]
        self.weights = weights[self.rows]
        self.is_event = y[self.rows] > 0
        self.event_weights = self.weights * self.is_event
        events = np.flatnonzero(self.is_event)
        negated_times, first_events, self.tie_counts = np.unique(
            -times[self.rows[events]], return_index=True, return_counts=True
        )
        self.event_times = -negated_times
        self.event_starts = events[first_events]
        self.ends = self.event_starts + self.tie_counts
        self.block_of_row = np.repeat(np.arange(len(self.ends)), np.diff(self.ends, prepend=0))
        self.block_of_event = self.block_of_row[events]
        self.block_weights = np.bincount(self.block_of_event, self.weights[events])
        # The weight of each event's logarithm in the partial likelihood.
        self.term_weights = (self.block_weights / self.tie_counts)[self.block_of_event]
        ranks = events - self.event_starts[self.block_of_event]
        self.fractions = 1 - ranks / self.tie_counts[self.block_of_event] if is_efron else np.ones(len(events))
        # The infimum is approached where each block's events are equal and dominate the rest of their risk set.
        self.saturated_value = dot(self.term_weights, np.log(self.fractions * self.block_weights[self.block_of_event]))

    def to_cvxpy(self, f: cp.Expression, constraints: list[cp.Constraint]) -> cp.Expression:
        """Return the negative log partial likelihood, with a number of exponential cones linear in the rows.

        Each auxiliary variable is at least the log-sum-exp of its children in a graph. Every block has one for its
        events and one for the rest of its risk set, and every event has one for its whole risk set.
        """
        import cvxpy as cp

        block_count = len(self.ends)
        tied = np.arange(block_count)
        rest = block_count + tied
        terms = 2 * block_count + np.arange(len(self.fractions))
        variables = cp.Variable(2 * block_count + len(terms))
        unit = float(self.weights.mean())
        edges = [
            (variables.size + self.rows, self.block_of_row + block_count * ~self.is_event, self.weights / unit),
            (tied[:-1], rest[1:], np.ones(block_count - 1)),
            (rest[:-1], rest[1:], np.ones(block_count - 1)),
            (tied[self.block_of_event], terms, self.fractions),
            (rest[self.block_of_event], terms, np.ones(len(terms))),
        ]
        children, parents, factors = map(np.concatenate, zip(*edges, strict=True))
        if self.event_starts[0] == 0:  # the first block has only events, so its other sum is empty
            is_kept = children != rest[0]
            children, parents, factors = (values[is_kept] for values in (children, parents, factors))
        nodes = cp.hstack([variables, f])
        shares = cp.exp(nodes[children] + np.log(factors) - nodes[parents])
        incidence = sp.csr_array((np.ones(len(parents)), (parents, np.arange(len(parents)))))
        constraints.append(incidence @ shares <= 1)
        return self.term_weights @ (variables[terms] + np.log(unit)) - self.event_weights @ f[self.rows]


class PartialLikelihood:
    """The negative log partial likelihood of `sets` at the predictions `f`. Its vectors are over `sets.rows`."""

    def __init__(self, sets: RiskSets, f: Array) -> None:
        self.sets = sets
        f = f[sets.rows]
        # Each block's unit is the largest hazard in its risk set, so that no sum overflows or underflows.
        self._log_units = np.maximum.accumulate(f)[sets.ends - 1]
        decays = np.zeros(len(sets.ends))
        decays[1:] = np.exp(self._log_units[:-1] - self._log_units[1:])
        self._layout = sets.event_starts, sets.ends, decays, sets.fractions
        self._log_hazards = f - self._log_units[sets.block_of_row]
        self._hazards = sets.weights * np.exp(self._log_hazards)
        self._denominators = sum_risk_sets(self._hazards[None], *self._layout)[0]

    @property
    def value(self) -> float:
        """The value minus its infimum."""
        sets = self.sets
        total = dot(sets.term_weights, np.log(self._denominators)) - dot(sets.event_weights, self._log_hazards)
        return max(total - sets.saturated_value, 0.0)

    @cached_property
    def expected_events(self) -> Array:
        """Each row's weighted cumulative hazard. The gradient is this minus `sets.event_weights`."""
        return self.distribute(self.sets.term_weights)

    def compute_means(self, vectors: Array) -> Array:
        """Return the hazard-weighted mean over each event's risk set, for each row of `vectors`."""
        sums = sum_risk_sets(np.ascontiguousarray(vectors * self._hazards), *self._layout)
        return np.asarray(sums / self._denominators)

    def distribute(self, values: Array) -> Array:
        """Apply the adjoint of `compute_means` to one vector."""
        return self._hazards * sum_exposures(values / self._denominators, *self._layout)

    def compute_log_cumulative_hazards(self) -> Array:
        """Return the logarithm of the cumulative hazard at f = 0, at `sets.event_times` in increasing order."""
        increments = np.bincount(self.sets.block_of_event, self.sets.term_weights / self._denominators)
        return np.logaddexp.accumulate((np.log(increments) - self._log_units)[::-1])
