"""Operators made of other operators."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Mask
from regdsl_solvers.linalg.operators.base import Basis, Identity, Invertible, Operator, Select
from regdsl_solvers.linalg.operators.explicit import create_operator


class Blocks(Operator):
    """The block diagonal of `parts`, repeated `copies` times."""

    def __init__(self, parts: Sequence[Operator], copies: int = 1) -> None:
        self.parts = tuple(parts)
        self.copies = copies
        self._starts = np.cumsum([(0, 0), *(part.shape for part in parts)], axis=0)
        self.shape = (copies * int(self._starts[-1, 0]), copies * int(self._starts[-1, 1]))

    def _dispatch(self, method: str, rows: Array, axis: int) -> Array:
        blocks = np.hsplit(rows.reshape(len(rows) * self.copies, self._starts[-1, axis]), self._starts[1:-1, axis])
        images = [getattr(part, method)(block) for part, block in zip(self.parts, blocks, strict=True)]
        return np.reshape(images[0] if len(images) == 1 else np.hstack(images), (len(rows), self.shape[1 - axis]))

    def apply(self, rows: Array) -> Array:
        return self._dispatch("apply", rows, 1)

    def adjoint(self, rows: Array) -> Array:
        return self._dispatch("adjoint", rows, 0)

    @property
    def entry_count(self) -> int:
        return self.copies * sum(part.entry_count for part in self.parts)

    @property
    def product_cost(self) -> int:
        return self.copies * sum(part.product_cost for part in self.parts)

    @property
    def is_sparse(self) -> bool:
        return True

    @cached_property
    def matrix(self) -> AnyMatrix:
        single_copy = sp.block_diag([sp.csr_array(part.matrix) for part in self.parts])
        return sp.csr_array(sp.kron(sp.eye_array(self.copies), single_copy, format="csr"))

    def _tile_indices(self, indices: Sequence[Index], axis: int) -> Index:
        single_copy = np.concatenate(
            [local + start for local, start in zip(indices, self._starts[:-1, axis], strict=True)]
        )
        return np.asarray(np.add.outer(np.arange(self.copies) * self._starts[-1, axis], single_copy).ravel())

    @cached_property
    def basis(self) -> Basis | None:
        bases = [part.basis for part in self.parts if part.basis is not None]
        if len(bases) < len(self.parts):
            return None
        completion = _InvertibleBlocks([basis.completion for basis in bases], self.copies)
        rows = self._tile_indices([basis.rows for basis in bases], 0)
        columns = self._tile_indices([basis.columns for basis in bases], 1)
        return Basis(completion, rows, columns)


class _InvertibleBlocks(Blocks, Invertible):
    def solve(self, rows: Array) -> Array:
        return self._dispatch("solve", rows, 0)

    def solve_adjoint(self, rows: Array) -> Array:
        return self._dispatch("solve_adjoint", rows, 1)


def stack_operators(parts: Sequence[Operator]) -> Operator:
    """Return the vertical concatenation of `parts`."""
    return create_operator(sp.vstack([sp.csr_array(part.matrix) for part in parts], format="csr"))


def embed_operator(operator: Operator, indices: Index, width: int) -> Operator:
    """Return `operator` applied to the distinct coordinates `indices` of a longer vector."""
    if isinstance(operator, Select):
        return Select(indices[operator.indices], width)
    return _Embedded(operator, Select(indices, width))


class _Embedded(Operator):
    def __init__(self, operator: Operator, selection: Select) -> None:
        self.operator = operator
        self.selection = selection
        self.shape = (operator.shape[0], selection.shape[1])

    def apply(self, rows: Array) -> Array:
        return self.operator.apply(self.selection.apply(rows))

    def adjoint(self, rows: Array) -> Array:
        return self.selection.adjoint(self.operator.adjoint(rows))

    @property
    def entry_count(self) -> int:
        return self.operator.entry_count

    @property
    def product_cost(self) -> int:
        return self.operator.product_cost

    @property
    def is_sparse(self) -> bool:
        return self.operator.is_sparse

    @cached_property
    def matrix(self) -> AnyMatrix:
        if not self.is_sparse:
            return self.selection.adjoint(self.operator.matrix)
        inner = sp.csr_array(self.operator.matrix)
        if np.array_equal(self.selection.indices, np.arange(inner.shape[1])):
            return sp.csr_array((inner.data, inner.indices, inner.indptr), shape=self.shape)
        parts = inner.data, self.selection.indices[inner.indices], inner.indptr
        # SciPy may sort unsorted indices in place, which would permute the entries of `inner` too.
        return sp.csr_array(parts, shape=self.shape).sorted_indices()

    @cached_property
    def basis(self) -> Basis | None:
        if (inner := self.operator.basis) is None:
            return None
        is_identity = isinstance(inner.completion, Identity)
        completion = Identity(self.shape[1]) if is_identity else _PartialTransform(inner.completion, self.selection)
        return Basis(completion, inner.rows, self.selection.indices[inner.columns])


class _PartialTransform(Invertible):
    """Transforms the coordinates that `selection` selects, and is the identity on the others."""

    def __init__(self, operator: Invertible, selection: Select) -> None:
        self.operator = operator
        self.selection = selection
        self.shape = (selection.shape[1], selection.shape[1])

    def _dispatch(self, method: str, rows: Array) -> Array:
        result = np.array(rows)
        result[:, self.selection.indexer] = getattr(self.operator, method)(self.selection.apply(rows))
        return result

    def apply(self, rows: Array) -> Array:
        return self._dispatch("apply", rows)

    def adjoint(self, rows: Array) -> Array:
        return self._dispatch("adjoint", rows)

    def solve(self, rows: Array) -> Array:
        return self._dispatch("solve", rows)

    def solve_adjoint(self, rows: Array) -> Array:
        return self._dispatch("solve_adjoint", rows)

    @property
    def transformed_mask(self) -> Mask:
        mask = np.zeros(self.shape[0], dtype=bool)
        mask[self.selection.indexer] = self.operator.transformed_mask
        return mask

    @property
    def product_cost(self) -> int:
        return self.operator.product_cost
