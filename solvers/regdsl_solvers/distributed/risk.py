"""A risk that is a sum over blocks of rows, each an ordinary `Risk` on a worker.

A block's design is the features beside a column of ones, and its weights are the user's. Centering, scaling and the
division by each output's total weight are applied to the sums, so that the blocks are independent of one another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Index, Sparse, dot
from regdsl_solvers.common.counters import count_operations, record_operation
from regdsl_solvers.common.errors import require_memory
from regdsl_solvers.distributed.block_sums import Sums, sum_dual, sum_expansion, sum_hessian_product, sum_line_losses
from regdsl_solvers.distributed.expansion import Expansion
from regdsl_solvers.objective.losses import Loss
from regdsl_solvers.objective.risk import Risk

type BlockJob = Callable[[Risk], Sums]

# The width of the largest Hessian that the workers send: 128 MB.
MAX_HESSIAN_WIDTH = 4000
# Up to this width, the full Hessian is sent whatever the terms are.
SMALL_HESSIAN_WIDTH = 1000
# The client holds three float64 copies of each Hessian.
_BYTES_PER_HESSIAN_ENTRY = 24.0


@dataclass(frozen=True, eq=False)
class DualSums:
    """Sums over a dual θ of the risk, which has one entry per cell and stays on the workers."""

    # The risk at the point that θ certifies.
    candidate_value: float
    conjugate: float
    l1_norm: float
    # Whether the step makes a large change to a prediction whose loss has no minimizer.
    is_diverging: bool
    # Xᵀθ.
    gradient: Array


class BlockRisk:
    """Evaluates a distributed risk in the problem's variables. Each evaluation is one pass over the blocks.

    If the loss couples the classes, a point is a single row that holds one class after another.

    Parameters
    ----------
    sum_blocks : callable
        Runs a job on every block and returns the sum of the results.
    loss : Loss
        The blocks' loss.
    transform : sparse array of shape (block columns, variables)
        Maps an output's variables to its coefficients on a block's columns.
    base_predictions : array of shape (outputs,)
        Each output's prediction when all its variables are 0.
    output_weights : array of shape (outputs,)
        The factor of each output's row weights.
    mean_squares : array of shape (variables,)
        The mean square of the column that each variable multiplies.
    """

    def __init__(
        self,
        sum_blocks: Callable[[BlockJob], Sums],
        loss: Loss,
        transform: Sparse,
        base_predictions: Array,
        output_weights: Array,
        mean_squares: Array,
    ) -> None:
        self._sum_blocks = sum_blocks
        self.loss = loss
        self._block_width = transform.shape[0]
        self._transform = sp.block_diag([transform] * loss.class_count, format="csc")
        self._base_predictions = base_predictions
        self._output_weights = output_weights
        self.mean_squares = np.tile(mean_squares, loss.class_count)
        # The arguments come from one pass for the column statistics.
        self.pass_count = 1
        record_operation("passes")

    def expand(self, point: Array, columns: Index | None = None) -> Expansion:
        """Return the expansion around `point`, with the Hessian on `columns` only."""
        columns = np.arange(0) if columns is None else columns
        hessian_bytes = _BYTES_PER_HESSIAN_ENTRY * len(point) * len(columns) ** 2
        require_memory(hessian_bytes, f"the Hessians of {len(point):,} outputs")
        block_columns = self._find_block_columns(columns) if len(columns) else None
        sums = self.run_pass(partial(sum_expansion, point=self._map_point(point), columns=block_columns))
        return self.create_expansion(point, columns, sums)

    def create_expansion(self, point: Array, columns: Index, sums: Sums) -> Expansion:
        """Return the expansion for the result of `sum_expansion`."""
        losses, saturated_losses, gradient, *grams = sums
        weights = self._output_weights
        return Expansion(
            point=point,
            values=(losses * weights).reshape(len(point), -1).sum(axis=1),
            saturated_loss=dot(saturated_losses, weights),
            gradient=self._map_gradient(gradient * weights[:, None]),
            columns=columns,
            hessians=self._map_hessians(grams[0], columns) if grams else np.zeros((1, 0, 0)),
        )

    def evaluate_line(self, point: Array, step: Array, lengths: Array) -> Array:
        """Return the risk at point + length·step for each of `lengths`."""
        return self._run_step_pass(partial(sum_line_losses, lengths=lengths), point, step)[0]

    def evaluate(self, point: Array) -> float:
        return float(self.evaluate_line(point, np.zeros(point.shape), np.zeros(1))[0])

    def apply_hessian(self, point: Array, step: Array) -> Array:
        """Return the product of the full Hessian at `point` with `step`."""
        return self._map_gradient(self._run_step_pass(sum_hessian_product, point, step)[0])

    def evaluate_dual(self, point: Array, step: Array, candidate: Array, scale: float = 1.0) -> DualSums:
        """Return the sums of θ: the loss derivatives at point + step, linearized at `point` and clipped to their range.

        The conjugate is evaluated at scale·θ, and the risk at `candidate`.
        """
        job = partial(sum_dual, candidate=self._map_point(candidate), scale=scale)
        scalars, gradient = self._run_step_pass(job, point, step)
        value, conjugate, l1_norm, diverging_count = scalars.tolist()
        return DualSums(value, conjugate, l1_norm, diverging_count > 0, self._map_gradient(gradient))

    def _run_step_pass(self, job: Callable[..., Sums], point: Array, step: Array) -> Sums:
        return self.run_pass(
            partial(job, output_weights=self._output_weights, point=self._map_point(point), step=self._map_step(step))
        )

    def run_pass(self, job: BlockJob) -> Sums:
        """Return the sum of `job` over the blocks, and count the pass."""
        self.pass_count += 1
        record_operation("passes")
        with count_operations():  # discards the blocks' own counts, which a threaded scheduler would add
            return self._sum_blocks(job)

    def _map_step(self, step: Array) -> Array:
        return np.asarray(step @ self._transform.T).reshape(-1, self._block_width)

    def _map_point(self, point: Array) -> Array:
        coefficients = self._map_step(point)
        coefficients[:, -1] += self._base_predictions
        return coefficients

    def _map_gradient(self, gradient: Array) -> Array:
        return np.asarray(gradient.reshape(-1, self._transform.shape[0]) @ self._transform)

    def _map_hessians(self, grams: Array, columns: Index) -> Array:
        transform = self._transform
        if self.loss.class_count == 1:
            transform = transform[:, columns][self._find_block_columns(columns)]
        hessians = np.array([transform.T @ (transform.T @ gram).T for gram in grams])
        weights = self._output_weights
        if (weights == weights[0]).all():  # a shared Hessian stays shared
            weights = weights[:1]
        return np.asarray(hessians * weights[:, None, None])

    def _find_block_columns(self, columns: Index) -> Index:
        """Return the columns of a block that the variables `columns` multiply."""
        if len(columns) == len(self.mean_squares):
            return np.arange(self._block_width)
        return np.unique(self._transform[:, columns].indices)
