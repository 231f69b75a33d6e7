"""Validates and encodes one block of the user's inputs, on a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from dask.sizeof import sizeof

from regdsl.common.errors import Error, WarningRecord
from regdsl.data.dataset import (
    Dataset,
    validate_features,
    validate_labels,
    validate_offset,
    validate_per_row,
    validate_weights,
)
from regdsl.data.frames import Columns
from regdsl.data.target import Target
from regdsl.distributed.blocks import record_warnings
from regdsl.distributed.folds import RowUnits
from regdsl.labels.enforcement import fill_implied
from regdsl.language.rules import Rule
from regdsl.training.binding import check_targets
from regdsl_solvers.common.arrays import AnyMatrix, Array
from regdsl_solvers.objective.losses import Loss


@dataclass(frozen=True, eq=False)
class Block:
    index: int
    # The rows, sorted by task. X holds the features minus the reader's `shift`, then a column of ones.
    data: Dataset
    # None unless the spec is tuned.
    units: RowUnits | None
    # What reading the block would have issued.
    warnings: Sequence[WarningRecord]


@sizeof.register(Block)  # type: ignore[untyped-decorator]
def _measure_block(block: Block) -> int:
    """Dask schedules and spills by the size of each result."""
    data = block.data
    unit_arrays = [] if block.units is None else [block.units.strata, block.units.units]
    return int(sizeof([data.X, data.Y, data.weights, data.task, data.offset, *unit_arrays]))


@dataclass(frozen=True, eq=False)
class BlockEncoder:
    """The counterpart of `bind_data` for one block, given the target and the columns of all blocks."""

    target: Target
    columns: Columns | None
    loss_type: type[Loss]
    rules: tuple[Rule, ...]
    shift: Array | float = 0.0

    def __call__(self, X: Any, y: Any, task: Any, sample_weight: Any, offset: Any, groups: Any) -> Dataset | None:
        """Return None if the block has no row of positive weight. The result's `groups` are the user's values."""
        row_count = X.shape[0]
        if not row_count and not y.shape[0]:
            return None
        y = validate_labels(y, row_count)[0]
        if self.columns:
            import pyarrow

            # Arrow keeps the buffers with which it read the frame, and they count against a worker's memory limit.
            pyarrow.default_memory_pool().release_unused()
            X = self.columns.encode(X)
        X = validate_features(X, self.columns)
        Y = self.target.encode(y)
        if np.isinf(Y).any():
            raise Error(f"y is infinite in row {np.argwhere(np.isinf(Y))[0, 0]}")
        if sample_weight is not None and not validate_per_row(sample_weight, row_count, "sample_weight").any():
            return None
        data = Dataset(
            X=self._shift_and_append_ones(X),
            Y=Y,
            target=self.target,
            weights=validate_weights(sample_weight, row_count),
            task=None if task is None else self.target.encode_tasks(validate_per_row(task, row_count, "task")),
            offset=self._encode_offset(offset, row_count),
            groups=None if groups is None else validate_per_row(groups, row_count, "groups"),
        )
        check_targets(data, self.loss_type)
        if self.rules:
            data = fill_implied(self.rules, data)
        return data if data.task is None else data.take(np.argsort(data.task, kind="stable"))

    def _encode_offset(self, offset: Any, row_count: int) -> Array | None:
        column_count = len(self.target.columns)
        if offset is not None and self.target.kind == "multiclass" and column_count == 2:
            # Two classes under a softmax take one offset: the log-odds of the second.
            return np.outer(np.asarray(validate_offset(offset, (row_count, 1))), [0, 1])
        return validate_offset(offset, (row_count, column_count))

    def _shift_and_append_ones(self, X: AnyMatrix) -> AnyMatrix:
        if sp.issparse(X):
            ones = sp.csr_array(np.ones((X.shape[0], 1)))
            shifted = X - ones @ sp.csr_array(np.atleast_2d(self.shift)) if np.any(self.shift) else X
            return sp.hstack([shifted, ones], format="csr")
        extended = np.ones((X.shape[0], X.shape[1] + 1))
        np.subtract(X, self.shift, out=extended[:, :-1])
        return extended


def read_block(
    encode: Callable[..., Dataset | None], fold_seed: int | None, block_index: int, *sources: Any
) -> Block | None:
    """Return the block for `encode(*sources)`. `fold_seed` is None if no folds are needed."""
    data, warnings = record_warnings(encode, block_index, *sources)
    if data is None:
        return None
    units = None if fold_seed is None else RowUnits.from_block(data, data.groups, fold_seed, block_index)
    return Block(block_index, replace(data, groups=None), units, warnings)
