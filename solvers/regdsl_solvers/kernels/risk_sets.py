"""Sums over the nested risk sets of the Cox model, in linear time.

Rows are sorted by decreasing time. Block k holds the rows that enter the risk set at the k-th event time: the censored
ones from ends[k − 1] to event_starts[k], then the tied events up to ends[k]. Each block's values are in a unit of its
own, and decays[k] converts the unit of block k − 1 to that of block k. `fractions` has one entry per event: the share
of its block's events that counts in its risk set.
"""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def sum_risk_sets(values: Array, event_starts: Index, ends: Index, decays: Array, fractions: Array) -> Array:
    """Return the sum over each event's risk set, for each row of the matrix `values`."""
    sums = np.empty((len(values), len(fractions)))
    for vector in range(len(values)):
        total = 0.0
        start = 0
        event = 0
        for block in range(len(ends)):
            total *= decays[block]
            for row in range(start, event_starts[block]):
                total += values[vector, row]
            tied = 0.0
            for row in range(event_starts[block], ends[block]):
                tied += values[vector, row]
            for _ in range(event_starts[block], ends[block]):
                sums[vector, event] = total + fractions[event] * tied
                event += 1
            total += tied
            start = ends[block]
    return sums


@compile_kernel
def sum_exposures(values: Array, event_starts: Index, ends: Index, decays: Array, fractions: Array) -> Array:
    """Apply the adjoint of `sum_risk_sets`: for each row, sum `values` over the events at which it is at risk."""
    sums = np.empty(ends[-1])
    total = 0.0
    event = len(fractions)
    for block in range(len(ends) - 1, -1, -1):
        tied_total = total
        for _ in range(event_starts[block], ends[block]):
            event -= 1
            total += values[event]
            tied_total += fractions[event] * values[event]
        for row in range(event_starts[block], ends[block]):
            sums[row] = tied_total
        for row in range(ends[block - 1] if block else 0, event_starts[block]):
            sums[row] = total
        total *= decays[block]
    return sums
