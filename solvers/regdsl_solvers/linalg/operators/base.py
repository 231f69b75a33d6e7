"""The operator interface and its basic types. An operator maps each row of a matrix, so calls are batched."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Mask, create_unit_rows, iter_chunks
from regdsl_solvers.common.errors import require_memory


class Operator(ABC):
    """A linear map A of the given `shape`."""

    shape: tuple[int, int]

    @abstractmethod
    def apply(self, rows: Array) -> Array:
        """A·z for each row z."""

    @abstractmethod
    def adjoint(self, rows: Array) -> Array:
        """Aᵀ·u for each row u."""

    @property
    def entry_count(self) -> int:
        """The number of entries that `matrix` stores."""
        return self.shape[0] * self.shape[1]

    @property
    def product_cost(self) -> int:
        """The approximate number of multiplications in one product."""
        return self.entry_count

    @property
    def is_sparse(self) -> bool:
        """Whether `matrix` is a sparse array."""
        return False

    @cached_property
    def matrix(self) -> AnyMatrix:
        require_memory(8.0 * self.entry_count, f"a {self.shape[0]:,} x {self.shape[1]:,} matrix")
        return self.get_dense_columns(np.arange(self.shape[1]))

    def get_dense_columns(self, indices: Index) -> Array:
        columns = np.empty((len(indices), self.shape[0]))
        for chunk in iter_chunks(len(indices), max(self.shape)):
            columns[chunk] = self.apply(create_unit_rows(indices[chunk], self.shape[1]))
        return columns.T

    @cached_property
    def basis(self) -> Basis | None:
        """Variables in which this operator selects coordinates, or None if they are too costly to compute."""
        return None


class Invertible(Operator):
    @abstractmethod
    def solve(self, rows: Array) -> Array:
        """A⁻¹·u for each row u."""

    @abstractmethod
    def solve_adjoint(self, rows: Array) -> Array:
        """A⁻ᵀ·z for each row z."""

    @property
    def transformed_mask(self) -> Mask:
        """The coordinates that the operator may change."""
        return np.ones(self.shape[0], dtype=bool)

    @cached_property
    def basis(self) -> Basis | None:
        indices = np.arange(self.shape[0])
        return Basis(self, indices, indices)


@dataclass(frozen=True, eq=False)
class Basis:
    """New variables s = completion·z for an operator A, in which (A·z)[rows] = s[columns].

    `rows` is a maximal set of independent rows of A, so the other coordinates of s span A's null space.
    """

    completion: Invertible
    rows: Index
    columns: Index


class Inverse(Operator):
    def __init__(self, operator: Invertible) -> None:
        self.operator = operator
        self.shape = operator.shape

    def apply(self, rows: Array) -> Array:
        return self.operator.solve(rows)

    def adjoint(self, rows: Array) -> Array:
        return self.operator.solve_adjoint(rows)

    @property
    def product_cost(self) -> int:
        return self.operator.product_cost


class Product(Operator):
    """The product outer·inner, which is formed only if `matrix` is read."""

    def __init__(self, outer: Operator, inner: Operator) -> None:
        self.outer = outer
        self.inner = inner
        self.shape = (outer.shape[0], inner.shape[1])

    def apply(self, rows: Array) -> Array:
        return self.outer.apply(self.inner.apply(rows))

    def adjoint(self, rows: Array) -> Array:
        return self.inner.adjoint(self.outer.adjoint(rows))

    @property
    def product_cost(self) -> int:
        return self.outer.product_cost + self.inner.product_cost


class InvertibleProduct(Product, Invertible):
    outer: Invertible
    inner: Invertible

    def solve(self, rows: Array) -> Array:
        return self.inner.solve(self.outer.solve(rows))

    def solve_adjoint(self, rows: Array) -> Array:
        return self.outer.solve_adjoint(self.inner.solve_adjoint(rows))


class Identity(Invertible):
    def __init__(self, size: int) -> None:
        self.shape = (size, size)

    def apply(self, rows: Array) -> Array:
        return rows

    adjoint = solve = solve_adjoint = apply

    @property
    def transformed_mask(self) -> Mask:
        return np.zeros(self.shape[0], dtype=bool)

    @property
    def entry_count(self) -> int:
        return self.shape[0]


class Select(Operator):
    """Selects the coordinates `indices`, which may repeat."""

    def __init__(self, indices: Index, width: int) -> None:
        self.indices = indices
        self.shape = (len(indices), width)
        steps = np.diff(indices)
        self.is_distinct = bool((steps > 0).all()) or len(np.unique(indices)) == len(indices)
        is_contiguous = len(indices) > 0 and (steps == 1).all()
        self.indexer = slice(indices[0], indices[-1] + 1) if is_contiguous else indices

    @classmethod
    def all(cls, width: int) -> Select:
        return cls(np.arange(width), width)

    def apply(self, rows: Array) -> Array:
        return rows[:, self.indexer]

    def adjoint(self, rows: Array) -> Array:
        if not self.is_distinct:
            return np.asarray(self.matrix.T @ rows.T).T
        result = np.zeros((len(rows), self.shape[1]))
        result[:, self.indexer] = rows
        return result

    @property
    def entry_count(self) -> int:
        return self.shape[0]

    @property
    def is_sparse(self) -> bool:
        return True

    @cached_property
    def matrix(self) -> AnyMatrix:
        count = self.shape[0]
        return sp.csr_array((np.ones(count), self.indices, np.arange(count + 1)), shape=self.shape)

    @cached_property
    def basis(self) -> Basis | None:
        if self.is_distinct:
            return Basis(Identity(self.shape[1]), np.arange(self.shape[0]), self.indices)
        columns, rows = np.unique(self.indices, return_index=True)
        return Basis(Identity(self.shape[1]), rows, columns)


def is_coordinate_selection(operator: Operator) -> TypeGuard[Select]:
    """Return whether a penalty on this operator's image is a penalty on distinct coordinates."""
    return isinstance(operator, Select) and operator.is_distinct
