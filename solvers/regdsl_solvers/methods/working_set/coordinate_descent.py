"""Minimizes a quadratic model of the risk plus a separable penalty, by block coordinate descent on the columns.

The model only proposes a step, which the objective then judges. Single precision therefore suffices.
"""

from typing import TYPE_CHECKING

import numpy as np

from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.methods.separable import SeparablePenalty
from regdsl_solvers.methods.working_set.tolerance import Tolerance
from regdsl_solvers.objective.packed_columns import PackedColumns
from regdsl_solvers.objective.risk import LossHessian, Risk

if TYPE_CHECKING:
    from regdsl_solvers.kernels.blocks import Partition, Penalty

# The two parts of a coupled Hessian need double precision if they cancel to less than this fraction.
_MIN_UNCANCELLED_FRACTION = 1e-3
# The deadline is checked after reading about this many entries, or after this many sweeps.
_ENTRIES_PER_CALL = 5e8
_MIN_SWEEPS_PER_CALL = 6
_NO_ENTRIES = np.zeros(0)
_NO_SINGLE_ENTRIES = np.zeros(0, np.float32)


def create_partition(penalty: SeparablePenalty) -> Partition:
    from regdsl_solvers.kernels.blocks import Partition

    if (groups := penalty.groups) is None:
        indices = np.arange(len(penalty.l1) + 1)
        return Partition(indices[:-1], indices, indices, spans_outputs=False)
    sizes = np.append(0, np.bincount(groups.ids, minlength=len(groups.weights)))
    return Partition(np.argsort(groups.ids, kind="stable"), sizes.cumsum(), np.cumsum(sizes**2), groups.spans_outputs)


def arrange_penalty(penalty: SeparablePenalty) -> Penalty:
    from regdsl_solvers.kernels.blocks import Penalty

    low, high = (_NO_ENTRIES, _NO_ENTRIES) if penalty.box is None else penalty.bounds
    group_weights = _NO_ENTRIES if penalty.groups is None else penalty.groups.weights
    return Penalty(penalty.l1, penalty.ridge, low, high, group_weights)


class BlockCoordinateDescent:
    """Block coordinate descent with Anderson extrapolation (Bertrand and Massias 2021).

    It visits only the blocks that are nonzero or close to leaving 0, and measures a block when it first visits it.
    """

    def __init__(
        self, risk: Risk, packed: PackedColumns, partition: Partition, loss_hessian: LossHessian, max_sweeps: int,
        free_intercept: int | None,
    ) -> None:  # fmt: skip
        from regdsl_solvers.kernels.column_model import create_hessian

        self._risk = risk
        self._columns = packed.columns
        self._partition = partition
        self._max_sweeps = max_sweeps
        diagonal = loss_hessian.diagonal
        coupling = _NO_ENTRIES if loss_hessian.coupling is None else loss_hessian.coupling.ravel()
        needs_double = len(coupling) and dot(coupling, coupling) > (1 - _MIN_UNCANCELLED_FRACTION) * diagonal.sum()
        intercept = -1 if free_intercept is None or len(coupling) else free_intercept
        self._hessian = create_hessian(
            packed.columns, diagonal, coupling, intercept, partition.gram_starts[-1],
            _NO_ENTRIES if needs_double else _NO_SINGLE_ENTRIES,
        )  # fmt: skip

    def minimize(
        self, penalty: SeparablePenalty, point: Array, gradient: Array, tolerance: Tolerance
    ) -> tuple[Array, bool]:
        """Return the minimizer, and whether it was reached within the limit on sweeps."""
        from regdsl_solvers.kernels.column_model import read_point, start_descent
        from regdsl_solvers.kernels.sweeps import descend

        risk = self._risk
        hessian = self._hessian
        model, variables, blocks, state, products = start_descent(
            self._columns, hessian, self._partition, arrange_penalty(penalty), point, gradient, risk.curvature_scale
        )
        accuracy, min_progress, max_gap, max_violation = tolerance
        sweeps_per_call = int(min(max(_ENTRIES_PER_CALL / risk.product_cost, _MIN_SWEEPS_PER_CALL), self._max_sweeps))
        for _ in range(0, self._max_sweeps, sweeps_per_call):
            count, min_progress, is_solved = descend(
                model,
                None,
                variables,
                blocks,
                hessian.grams,
                state,
                products,
                min_progress,
                accuracy,
                max_gap,
                max_violation,
                sweeps_per_call,
            )
            record_operation("passes", count)
            if is_solved or is_past_deadline():
                break
            accuracy = 0.0
        return read_point(hessian, variables, state), is_solved
