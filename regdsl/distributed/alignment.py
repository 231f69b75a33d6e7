"""Splits X and the per-row inputs into blocks that hold the same rows in the same order.

A shuffle (`merge`, `sort_values`, `set_index`) orders the rows of a partition differently in each run, and Dask runs it
once for each collection that it optimizes separately. Columns of one frame are therefore computed as one expression,
whose tasks return them together. Any other input is matched by position, and repartitioned if necessary.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.utils import key_split

from regdsl.common.errors import Error, warn
from regdsl.common.predicates import is_distributed
from regdsl.data.frames import split_labels
from regdsl.distributed.blocks import Lazy, get_row_blocks

# The names of the Dask tasks whose output has no defined row order.
_SHUFFLE_TASK = re.compile(r"(disk|simple|task|p2p)shuffle|hashjoin|rearrangebycolumn")


@dataclass(frozen=True, eq=False)
class AlignedBlocks:
    """Each source has one lazy value per block: a tuple of inputs that are computed together, or a single input."""

    sources: Sequence[Sequence[Lazy]]
    # For each source, the names of its inputs.
    names: Sequence[tuple[str, ...]]
    # Whether a second computation of the blocks may order the rows differently.
    is_shuffled: bool

    def __len__(self) -> int:
        return len(self.sources[0])

    def bind[T](self, job: Callable[..., T]) -> Callable[..., T]:
        """Return a function of one block of each source, which calls `job` with the inputs as keyword arguments."""
        return partial(_call_with_inputs, job, self.names)

    def persist(self) -> AlignedBlocks:
        """Return the same blocks, computed once and kept on the workers."""
        blocks = dask.persist(*(block for source in self.sources for block in source), traverse=False)
        return replace(self, sources=[blocks[start : start + len(self)] for start in range(0, len(blocks), len(self))])


def _call_with_inputs[T](job: Callable[..., T], names: Sequence[tuple[str, ...]], *blocks: Any) -> T:
    inputs: dict[str, Any] = {}
    for source_names, block in zip(names, blocks, strict=True):
        inputs.update(zip(source_names, block if len(source_names) > 1 else [block], strict=True))
    return job(**inputs)


def align_blocks(X: Any, **per_row: Any) -> AlignedBlocks:
    """Return the blocks of the Dask collection `X` and of `per_row`, whose values may be in memory or scalars."""
    joint = {name: values for name, values in per_row.items() if _shares_partitions(X, values)}
    blocks = _compute_jointly(X, list(joint.values())) if joint else get_row_blocks(X)
    shuffles = _find_shuffles(blocks)
    count_feature_rows = cache(partial(_count_rows, X))
    sources = [blocks]
    names = [("X", *joint)]
    is_shuffled = bool(shuffles)
    for name, values in per_row.items():
        if name in joint:
            continue
        names.append((name,))
        if not is_distributed(values) and np.ndim(values) == 0:
            sources.append([values] * len(blocks))
            continue
        if not is_distributed(values):
            values = da.from_array(split_labels(values)[0], chunks=-1, name=False)
        own_blocks = get_row_blocks(values)
        if _find_shuffles(own_blocks) != shuffles:
            is_shuffled = True
            warn(
                f"X and {name} are matched by position, but they do not come from the same Dask shuffle (merge, "
                "sort_values, set_index), which leaves the order of rows undefined; pass both as columns of one frame"
            )
        if len(own_blocks) != len(blocks) or not _has_same_chunks(X, values):
            own_blocks = _repartition(name, own_blocks, _count_rows(values), count_feature_rows())
        sources.append(own_blocks)
    return AlignedBlocks(sources, names, is_shuffled)


def get_known_row_counts(collection: Any) -> tuple[int, ...] | None:
    """Return the number of rows in each block, or None if that takes a pass."""
    return collection.chunks[0] if isinstance(collection, da.Array) and not np.isnan(collection.shape[0]) else None


def _is_frame(value: Any) -> bool:
    """Return whether `value` is a Dask frame or series."""
    return is_distributed(value) and not isinstance(value, da.Array)


def _shares_partitions(X: Any, values: Any) -> bool:
    """Return whether both derive, partition by partition, from one Dask frame."""
    if not (_is_frame(X) and _is_frame(values)):
        return False
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return bool(are_co_aligned(X.expr, values.expr) and X.npartitions == values.npartitions)


def _compute_jointly(X: Any, others: Sequence[Any]) -> list[Lazy]:
    """Return, for each partition, the lazy tuple of that partition of `X` and of each of `others`."""
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr._expr import are_co_aligned

    joint = X.map_partitions(_create_tuple, *others, meta=X._meta, enforce_metadata=False, align_dataframes=False)
    expression = joint.expr.simplify()
    # Pushing each input's column selection below a shuffle may duplicate the shuffle.
    if not are_co_aligned(*expression.dependencies()):
        expression = joint.expr
    return list(new_collection(expression.lower_completely().fuse()).to_delayed(optimize_graph=False))


def _create_tuple(*partitions: Any) -> tuple[Any, ...]:
    return partitions


def _find_shuffles(blocks: Sequence[Delayed]) -> set[str]:
    """Return the names of the shuffles in the graph of `blocks`."""
    names = {key[0] for key in blocks[0].dask if isinstance(key, tuple) and isinstance(key[0], str)}
    return {name for name in names if _SHUFFLE_TASK.match(key_split(name))}


def _has_same_chunks(X: Any, values: Any) -> bool:
    """Return whether equally many blocks can be paired without counting their rows.

    Counting the rows of an array of unknown chunk sizes takes a full pass. Such blocks are paired as they are, and a
    pair of different lengths is an error in its task.
    """
    return not (_is_frame(X) and _is_frame(values)) and get_known_row_counts(X) == get_known_row_counts(values)


def _count_rows(collection: Any) -> tuple[int, ...]:
    if (row_counts := get_known_row_counts(collection)) is not None:
        return row_counts
    if _is_frame(collection) and collection.ndim == 2:
        collection = collection[list(collection.columns[:1])]  # reads one column only
    return tuple(dask.compute(*(block.shape[0] for block in get_row_blocks(collection))))


def _repartition(
    name: str, blocks: Sequence[Lazy], row_counts: Sequence[int], new_row_counts: Sequence[int]
) -> list[Lazy]:
    if sum(row_counts) != sum(new_row_counts):
        raise Error(
            f"{name} must have one value or row for each of X's {sum(new_row_counts)} rows, got {sum(row_counts)}"
        )
    if row_counts == new_row_counts:
        return list(blocks)
    starts = np.cumsum([0, *row_counts])
    new_blocks = []
    for start, stop in pairwise(np.cumsum([0, *new_row_counts]).tolist()):
        first_block = min(int(np.searchsorted(starts, start, "right")), len(blocks)) - 1
        stop_block = max(int(np.searchsorted(starts, stop)), first_block + 1)
        slices = [
            dask.delayed(_slice_rows)(blocks[index], max(start - starts[index], 0), stop - starts[index])
            for index in range(first_block, stop_block)
        ]
        new_blocks.append(dask.delayed(np.concatenate)(slices))
    return new_blocks


def _slice_rows(block: Any, start: int, stop: int) -> np.ndarray:
    return split_labels(block)[0][start:stop]
