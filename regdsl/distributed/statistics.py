"""The statistics of the columns and outputs of a distributed dataset, from one pass."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.distributed.blocks import issue_warnings
from regdsl.distributed.dataset import DistributedDataset, run_on_risk
from regdsl.distributed.folds import UnitCounts
from regdsl.distributed.reader import Block
from regdsl_solvers.common.arrays import Array, divide_safely
from regdsl_solvers.distributed.block_sums import Sums, sum_expansion
from regdsl_solvers.distributed.risk import MAX_HESSIAN_WIDTH
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.objective.losses import Squared

# A variance is rounding error below this fraction of the shifted mean square, plus its square times the squared mean.
_VARIANCE_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """All means and variances are weighted."""

    row_count: int
    labeled_row_count: int
    has_offset: bool
    # By feature.
    means: Array
    variances: Array
    # By output: the weight of the known targets, of those above 0 and of the others.
    total_weights: Array
    positive_weights: Array
    nonpositive_weights: Array
    target_means: Array
    offset_means: Array
    unit_counts: UnitCounts
    # Under a quadratic loss, a point on the blocks' columns and the `sum_expansion` around it. Otherwise None and ().
    expansion_point: Array | None
    expansion_sums: Sums


def compute_statistics(dataset: DistributedDataset, *, is_quadratic: bool, has_intercept: bool) -> ColumnStatistics:
    """Run the first pass, and issue the warnings from reading the blocks.

    If the loss `is_quadratic`, the same pass collects the moments that determine every fit.
    """
    target = dataset.target
    width = len(dataset.feature_shift) + 1
    point = None
    if is_quadratic and (width + 1) ** 2 * target.task_count <= MAX_HESSIAN_WIDTH**2:
        point = np.zeros((len(target.outputs), width))
        point[:, -1] = np.repeat(dataset.target_shift, target.task_count) if has_intercept else 0.0
    warnings, unit_counts, counts, column_sums, output_sums, *expansion_sums = dataset.sum_blocks(
        partial(_sum_statistics, point)
    )
    issue_warnings(warnings)
    row_count, labeled_row_count, offset_row_count = counts.tolist()
    total_weights, positive_weights, nonpositive_weights, target_sums, offset_sums = output_sums
    if not total_weights.any():
        raise Error("y has no known value in a row of positive weight")
    if target.kind in ("binary", "multiclass") and not np.minimum(positive_weights, nonpositive_weights).any():
        raise Error("the rows of positive weight hold only one class; a classifier needs two or more classes")
    shifted_means, mean_squares = column_sums[:, :-1] / column_sums[0, -1]
    means = dataset.feature_shift + shifted_means
    variances = mean_squares - shifted_means**2
    rounding = _VARIANCE_ROUNDING * (mean_squares + _VARIANCE_ROUNDING * means**2)
    return ColumnStatistics(
        row_count=row_count,
        labeled_row_count=labeled_row_count,
        has_offset=offset_row_count > 0,
        means=means,
        variances=np.where(variances > rounding, variances, 0.0),
        total_weights=total_weights,
        positive_weights=positive_weights,
        nonpositive_weights=nonpositive_weights,
        target_means=divide_safely(target_sums, total_weights),
        offset_means=divide_safely(offset_sums, total_weights),
        unit_counts=unit_counts,
        expansion_point=point,
        expansion_sums=tuple(expansion_sums),
    )


def _sum_statistics(point: Array | None, block: Block) -> tuple[Any, ...]:
    data = block.data
    design = ExplicitDesign(data.X)
    row_count = len(data.Y)
    known_counts = np.count_nonzero(~np.isnan(data.Y), axis=1)
    row_weights = data.weights * known_counts
    unit_counts = UnitCounts(Counter(), {}) if block.units is None else UnitCounts.from_units(block.units, block.index)
    counts = np.array([row_count, np.count_nonzero(known_counts), 0 if data.offset is None else row_count])
    column_sums = np.vstack([design.adjoint(row_weights[None]), design.compute_gram_diagonal(row_weights)])
    sums = list(block.warnings), unit_counts, counts, column_sums, _sum_outputs(data)
    if point is None:
        return sums
    return *sums, *run_on_risk(Squared(), partial(sum_expansion, point=point, columns=np.arange(point.shape[1])), block)


def _sum_outputs(data: Dataset) -> Array:
    """Return, by output, the weighted sums of the known, positive and nonpositive cells, of y and of the offset."""
    row_count = len(data.Y)
    task = np.zeros(row_count, dtype=np.intp) if data.task is None else data.task
    task_weights = sp.csr_array((data.weights, (task, np.arange(row_count))), shape=(data.target.task_count, row_count))
    is_known = ~np.isnan(data.Y)
    offset = np.where(is_known, 0.0 if data.offset is None else data.offset, 0.0)
    cell_values = is_known, data.Y > 0, data.Y <= 0, np.nan_to_num(data.Y), offset
    return np.array([(task_weights @ values.astype(float)).T.ravel() for values in cell_values])
