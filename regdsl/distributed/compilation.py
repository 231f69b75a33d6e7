"""Connects the in-memory compiler to a distributed dataset, through the dataset's column statistics."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from regdsl.data.dataset import Dataset
from regdsl.distributed.dataset import DistributedDataset
from regdsl.distributed.statistics import ColumnStatistics
from regdsl.training.compiler import CompiledSpec
from regdsl_solvers.common.arrays import Array, divide_safely
from regdsl_solvers.distributed.block_sums import sum_by_output
from regdsl_solvers.distributed.expansion import Expansion
from regdsl_solvers.distributed.risk import SMALL_HESSIAN_WIDTH, BlockRisk
from regdsl_solvers.objective.losses import Loss


def create_compiler_input(dataset: DistributedDataset, statistics: ColumnStatistics) -> Dataset:
    """Return `statistics` in the form that the compiler takes: a `Dataset` of two synthetic rows per output.

    The rows are the column means plus and minus the standard deviations. They have the real data's column means and
    variances, and each output's total weight, classes present, mean target and mean offset, which is all that the
    compiler reads for a spec that `check_distributable` accepts. They have neither the real correlations nor the
    real loss, so nothing may be fitted or scored on them: `create_block_risk` replaces the compiled risk.
    """
    target = dataset.target
    output_count = len(statistics.total_weights)
    outputs = np.arange(output_count)
    target_columns, tasks = np.divmod(outputs, target.task_count)
    Y: Array = np.full((output_count, 2, len(target.columns)), np.nan)
    if target.classes is None:
        Y[outputs, :, target_columns] = statistics.target_means[:, None]
    else:
        is_positive = np.column_stack([statistics.positive_weights > 0, statistics.nonpositive_weights == 0])
        Y[outputs, :, target_columns] = np.where(is_positive, 1.0, -1.0)
    Y = Y.reshape(2 * output_count, -1)
    return Dataset(
        X=np.tile(statistics.means + np.outer([1, -1], np.sqrt(statistics.variances)), (output_count, 1)),
        Y=Y,
        target=target,
        weights=np.repeat(statistics.total_weights / 2, 2),
        task=None if target.tasks is None else np.repeat(tasks, 2),
        offset=np.broadcast_to(np.repeat(statistics.offset_means, 2)[:, None], Y.shape),
        columns=dataset.columns,
    )


def create_block_risk(dataset: DistributedDataset, statistics: ColumnStatistics, compiled: CompiledSpec) -> BlockRisk:
    """Return the risk of `dataset` in the variables of `compiled`."""
    feature_count = compiled.feature_count
    has_intercept = compiled.risk.intercept is not None
    # Beside an intercept, a constant column has the coefficient 0.
    scale = np.where((statistics.variances == 0) & has_intercept, 0.0, 1 / compiled.scale)
    # What each variable adds to the coefficient of the blocks' column of ones.
    constant_row = np.zeros(compiled.variable_count)
    constant_row[:feature_count] = scale * (dataset.feature_shift - compiled.center)
    mean_squares = np.zeros(compiled.variable_count)
    mean_squares[:feature_count] = scale**2 * (statistics.variances + (statistics.means - compiled.center) ** 2)
    if has_intercept:
        constant_row[-1] = 1
        mean_squares[-1] = 1
    feature_rows = sp.diags_array(scale, shape=(feature_count, compiled.variable_count))
    return BlockRisk(
        sum_blocks=partial(dataset.sum_risks, compiled.risk.loss),
        loss=compiled.risk.loss,
        transform=sp.vstack([feature_rows, sp.csr_array(constant_row[None])], format="csr"),
        base_predictions=_compute_base_predictions(compiled),
        output_weights=divide_safely(sum_by_output(compiled.risk, compiled.risk.weights), statistics.total_weights),
        mean_squares=mean_squares,
    )


def compute_null_expansion(risk: BlockRisk, statistics: ColumnStatistics, compiled: CompiledSpec) -> Expansion:
    """Return the expansion around the intercept-only model. It takes a pass unless `statistics` has the moments."""
    base_predictions = _compute_base_predictions(compiled)
    point = np.zeros(compiled.risk.shape)
    if compiled.risk.intercept is not None:
        for output in np.flatnonzero(statistics.total_weights).tolist():
            point[output, -1] = _fit_constant(risk.loss, statistics, output) - base_predictions[output]
    if statistics.expansion_point is None:
        point = point.reshape(-1, len(risk.mean_squares))
        width = point.shape[1]
        return risk.expand(point, np.arange(width) if width <= SMALL_HESSIAN_WIDTH else None)
    first_point = np.zeros(point.shape)
    first_point[:, -1] = statistics.expansion_point[:, -1] - base_predictions
    expansion = risk.create_expansion(first_point, np.arange(compiled.variable_count), statistics.expansion_sums)
    return expansion.recenter(point)


def _fit_constant(loss: Loss, statistics: ColumnStatistics, output: int) -> float:
    """Return an output's best constant prediction, or an approximation of it."""
    offset = np.full(2, statistics.offset_means[output])
    if not loss.classifies:
        return loss.fit_constant(np.full(2, statistics.target_means[output]), np.ones(2), offset)
    class_weights = np.array([statistics.positive_weights[output], statistics.nonpositive_weights[output]])
    return loss.fit_constant(np.array([1.0, -1.0]), class_weights, offset)


def _compute_base_predictions(compiled: CompiledSpec) -> Array:
    """Return each output's prediction when all its variables are 0."""
    return compiled.create_predictor(np.zeros(compiled.risk.shape)).intercept
