"""A dataset whose blocks stay on the workers. Its one operation is a sum over the blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.sizeof import sizeof

from regdsl.common.errors import Error
from regdsl.data.frames import Columns
from regdsl.data.observations import Observations
from regdsl.data.target import Target
from regdsl.distributed.alignment import align_blocks
from regdsl.distributed.blocks import Lazy, create_tasks, get_cache_budget, inline_reads, reduce_tasks, run_in_block
from regdsl.distributed.folds import FoldFunction
from regdsl.distributed.levels import learn_columns, learn_target
from regdsl.distributed.reader import Block, BlockEncoder, read_block
from regdsl.language.spec import Spec
from regdsl.training.binding import get_loss_name
from regdsl_solvers.common.arrays import Array, divide_safely
from regdsl_solvers.distributed.block_sums import Sums
from regdsl_solvers.distributed.risk import BlockJob
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.objective.losses import Loss, get_loss_type

# Maps a block index and that block of each source to a `Block`, or to None if it has no rows.
type BlockReader = Callable[..., Block | None]
type RowFilter = Callable[[Block], Block | None]


@dataclass(frozen=True, eq=False)
class DistributedDataset:
    # For each of the reader's sources, one lazy value per block.
    sources: Sequence[Sequence[Lazy]]
    reader: BlockReader
    target: Target
    columns: Columns | None
    # The first block's means of X (0 for a sparse column) and of Y. Sums relative to them avoid cancellation.
    feature_shift: Array
    target_shift: Array
    # One per block, if this is a subset of the rows.
    row_filters: Sequence[RowFilter] | None = None

    @classmethod
    def from_collections(cls, spec: Spec, X: Any, y: Any, **per_row: Any) -> DistributedDataset:
        """`per_row` has `task`, `sample_weight`, `offset` and `groups`. The blocks stay in memory if they fit."""
        if X.ndim != 2:
            raise Error(f"X must have rows and columns, got {X.ndim} axes")
        if not X.shape[1]:
            raise Error("X has no columns")
        if y is None:
            raise Error("fitting requires y to be passed, but the target y is None")
        aligned = align_blocks(X, y=y, **per_row)
        target = learn_target(spec, y, per_row["task"])
        columns = learn_columns(X)
        if aligned.is_shuffled:  # every pass must see the same rows in the same order
            aligned = aligned.persist()
        encoder = BlockEncoder(target, columns, get_loss_type(get_loss_name(spec)), spec.rules)
        fold_seed = spec.options["seed"] if spec.hyperparameters else None
        sample = _sample_first_block(partial(read_block, aligned.bind(encoder), fold_seed), aligned.sources)
        reader = partial(read_block, aligned.bind(replace(encoder, shift=sample.feature_means)), fold_seed)
        create = partial(
            cls, target=target, columns=columns, feature_shift=sample.feature_means, target_shift=sample.target_means
        )
        if sample.byte_count * len(aligned) > get_cache_budget():
            # Reading the rows again in each pass costs no more than reading them back from a spill file.
            return create([inline_reads(source) for source in aligned.sources], reader)
        sources = [list(source) for source in aligned.sources]
        for source, block in zip(sources, sample.sources, strict=True):
            source[sample.block_index] = block
        return create([dask.persist(*create_tasks(reader, "read", *sources))], _get_persisted_block)

    @property
    def block_count(self) -> int:
        return len(self.sources[0])

    def select_fold(self, functions: Sequence[FoldFunction], fold_index: int, *, held_out: bool) -> DistributedDataset:
        """Return the held-out rows of a fold, or its training rows. `functions` is from `assign_folds`."""
        filters = [partial(_select_fold, function, fold_index, held_out) for function in functions]
        return replace(self, row_filters=filters)

    def sum_blocks[T: tuple[Any, ...]](self, job: Callable[[Block], T]) -> T:
        """Return the elementwise sum of `job` over the blocks, in one pass."""
        filters: Sequence[RowFilter | None] = self.row_filters or [None] * self.block_count
        tasks = create_tasks(partial(_run_job, job, self.reader), "pass", filters, *self.sources)
        sums: Any = reduce_tasks(tasks, _add_elementwise)
        assert sums is not None, "neither a dataset nor a side of a fold is empty"
        return sums  # type: ignore[no-any-return]

    def sum_risks(self, loss: Loss, job: BlockJob) -> Sums:
        """Return the sum of `job` over the blocks' risks under `loss`, in one pass."""
        return self.sum_blocks(partial(run_on_risk, loss, job))


def run_on_risk(loss: Loss, job: BlockJob, block: Block) -> Sums:
    """Return `job` of the block's risk, whose weights are the user's and are not normalized."""
    data = block.data
    risk = Observations(data, loss, "rows", free_intercepts=False).create_risk(ExplicitDesign(data.X), None)
    weights = np.where(np.isnan(data.Y), 0.0, data.weights[:, None]).T.ravel()
    return job(replace(risk, weights=weights))


@dataclass(frozen=True, eq=False)
class _Sample:
    block_index: int
    # That block of each source, persisted so that it is read only once.
    sources: Sequence[Lazy]
    feature_means: Array
    target_means: Array
    byte_count: int


def _sample_first_block(reader: BlockReader, sources: Sequence[Sequence[Lazy]]) -> _Sample:
    """Describe the first block that has a row of positive weight."""
    describe = dask.delayed(partial(_describe_block, reader))
    for block_index, blocks in enumerate(zip(*sources, strict=True)):
        persisted = dask.persist(*blocks, traverse=False)
        if (description := describe(block_index, *persisted).compute()) is not None:
            return _Sample(block_index, persisted, *description)
    raise Error("X has no row of positive weight")


def _describe_block(reader: BlockReader, block_index: int, *sources: Any) -> tuple[Array, Array, int] | None:
    """Return the block's means of X and of Y, and its size in bytes."""
    if (block := run_in_block(reader, block_index, *sources)) is None:
        return None
    data = block.data
    feature_means = data.weights @ data.X / data.weights.sum()
    if not isinstance(data.X, np.ndarray):  # shifting any other column would make it dense
        feature_means *= np.bincount(data.X.indices, minlength=len(feature_means)) == len(data.Y)
    Y = data.Y if data.offset is None else data.Y - data.offset
    target_means = divide_safely(data.weights @ np.nan_to_num(Y), data.weights @ ~np.isnan(Y))
    return feature_means[:-1], target_means, sizeof(block)


def _get_persisted_block(_block_index: int, block: Block | None) -> Block | None:
    return block


def _select_fold(get_folds: FoldFunction, fold_index: int, held_out: bool, block: Block) -> Block | None:
    assert block.units is not None
    rows = np.flatnonzero((get_folds(block.units) == fold_index) == held_out)
    return Block(block.index, block.data.take(rows), None, ()) if block.data.weights[rows].any() else None


def _run_job[T](
    job: Callable[[Block], T], reader: BlockReader, block_index: int, row_filter: RowFilter | None, *sources: Any
) -> T | None:
    block = reader(block_index, *sources)
    if block is not None and row_filter is not None:
        block = row_filter(block)
    return None if block is None else job(block)


def _add_elementwise(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(first + second for first, second in zip(left, right, strict=True))
