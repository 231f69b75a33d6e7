"""Operators given by their entries, and the detection of their structure."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Sparse, multiply, to_dense
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.operators.base import Basis, Invertible, Operator, Select

_MAX_QR_FLOPS = 3e11
_RANK_TOLERANCE = 1e-13
# A matrix counts as singular if solving for a random vector has a larger error.
_MAX_SOLVE_ERROR = 1e-5
# Up to this density, or two nonzeros per row, a dense matrix is converted to a sparse one.
_MAX_SPARSE_DENSITY = 0.05


class Matrix(Operator):
    def __init__(self, matrix: AnyMatrix) -> None:
        self.matrix = matrix
        self.shape = (matrix.shape[0], matrix.shape[1])

    @cached_property
    def _transposed(self) -> AnyMatrix:
        return self.matrix.T

    def apply(self, rows: Array) -> Array:
        return np.asarray(self.matrix @ rows.T).T if self.is_sparse else multiply(rows, self._transposed)

    def adjoint(self, rows: Array) -> Array:
        return np.asarray(self._transposed @ rows.T).T if self.is_sparse else multiply(rows, self.matrix)

    @property
    def entry_count(self) -> int:
        return int(self.matrix.size)

    @property
    def is_sparse(self) -> bool:
        return bool(sp.issparse(self.matrix))

    def get_dense_columns(self, positions: Index) -> Array:
        return to_dense(self.matrix[:, positions])

    @cached_property
    def basis(self) -> Basis | None:
        height, width = self.shape
        if self.is_sparse and len((edges := Edges.from_matrix(self.matrix)).rows) == height:
            return edges.compute_forest_basis()
        if height == width and (factored := Factored.try_factorize(self.matrix)) is not None:
            return factored.basis
        if max(height, width) * width * width > _MAX_QR_FLOPS:
            return None
        return _compute_qr_basis(to_dense(self.matrix))


def create_operator(matrix: AnyMatrix) -> Operator:
    """Return the operator of `matrix` as a `Select`, a sparse `Matrix` or a dense one, according to its entries."""
    if not sp.issparse(matrix) and np.count_nonzero(matrix) > max(
        _MAX_SPARSE_DENSITY * matrix.size, 2 * matrix.shape[0]
    ):
        return Matrix(np.asarray(matrix, dtype=float))
    sparse = sp.csr_array(matrix, dtype=float, copy=True)
    sparse.sum_duplicates()
    sparse.eliminate_zeros()
    if (np.diff(sparse.indptr) == 1).all() and (sparse.data == 1).all():
        return Select(sparse.indices.astype(np.intp), sparse.shape[1])
    return Matrix(sparse)


class Factored(Matrix, Invertible):
    """A square matrix with its LU factors."""

    def __init__(self, matrix: AnyMatrix, *, triangular: bool = False) -> None:
        from scipy.sparse.linalg import splu

        super().__init__(matrix)
        record_operation("factorizations")
        if self.is_sparse:
            order = {"permc_spec": "NATURAL", "diag_pivot_thresh": 0} if triangular else {}
            self._factors = splu(sp.csc_array(matrix), **order)
        else:
            self._factors = scipy.linalg.lapack.dgetrf(matrix)[:2]

    @classmethod
    def try_factorize(cls, matrix: AnyMatrix) -> Factored | None:
        """Return the factorized matrix, or None if it is singular to working precision."""
        try:
            factored = cls(matrix)
        except RuntimeError:  # SuperLU raises this for an exactly singular matrix
            return None
        probe = np.random.default_rng(0).standard_normal((1, matrix.shape[0]))
        error = np.abs(factored.solve(factored.apply(probe)) - probe).max()
        return factored if error < _MAX_SOLVE_ERROR else None

    def _solve(self, rows: Array, *, transposed: bool) -> Array:
        if self.is_sparse:
            return np.asarray(self._factors.solve(rows.T, "T" if transposed else "N")).T
        # lu_solve shifts the pivots in place while it runs, and threads share this operator.
        lu, pivots = self._factors
        return np.asarray(scipy.linalg.lu_solve((lu, pivots.copy()), rows.T, int(transposed), check_finite=False)).T

    def solve(self, rows: Array) -> Array:
        return self._solve(rows, transposed=False)

    def solve_adjoint(self, rows: Array) -> Array:
        return self._solve(rows, transposed=True)

    @cached_property
    def basis(self) -> Basis | None:
        indices = np.arange(self.shape[0])
        return Basis(self, indices, indices)

    def __reduce__(self) -> tuple[type[Factored], tuple[AnyMatrix]]:
        return Factored, (self.matrix,)  # SuperLU's factors cannot be pickled


def _compute_qr_basis(matrix: Array) -> Basis:
    norms = np.linalg.norm(matrix, axis=1, keepdims=True)
    orthogonal, triangle, order = scipy.linalg.qr((matrix / np.where(norms > 0, norms, 1)).T, pivoting=True)
    rank = np.count_nonzero(np.abs(triangle.diagonal()) > _RANK_TOLERANCE * max(matrix.shape))
    rows = np.sort(order[:rank])
    return Basis(Factored(np.vstack([matrix[rows], orthogonal[:, rank:].T])), rows, np.arange(rank))


@dataclass(frozen=True, eq=False)
class Edges:
    """The rows of a matrix that are gain·(z[head] − z[tail]).

    A row with one entry is an edge to the ground: one more node, numbered `width`, whose value is zero.
    """

    rows: Index
    heads: Index
    tails: Index
    weights: Array
    width: int

    @classmethod
    def from_matrix(cls, matrix: Sparse) -> Edges:
        counts = np.diff(matrix.indptr)
        width = matrix.shape[1]
        rows = np.flatnonzero((counts == 1) | (counts == 2))
        first, last = matrix.indptr[rows], matrix.indptr[rows + 1] - 1
        is_edge = (first == last) | (matrix.data[first] == -matrix.data[last])
        rows, first, last = rows[is_edge], first[is_edge], last[is_edge]
        tails = np.where(first == last, width, matrix.indices[first])
        return cls(rows, matrix.indices[last].astype(np.intp), tails.astype(np.intp), matrix.data[last], width)

    def compute_forest_basis(self) -> Basis:
        """Return the basis of a breadth-first forest: each node's difference from its parent, or a root's value."""
        from scipy.sparse.csgraph import breadth_first_order

        ground = self.width
        node_count = self.width + 1
        labels = label_components(self.heads, self.tails, node_count)
        roots = np.unique(labels, return_index=True)[1]
        roots = roots[labels[roots] != labels[ground]]
        heads = np.r_[self.heads, roots]
        tails = np.r_[self.tails, np.full(len(roots), ground)]
        adjacency = sp.csr_array((np.ones(len(heads)), (heads, tails)), shape=(node_count, node_count))
        order, parents = breadth_first_order(adjacency, ground, directed=False)
        # Among parallel edges between a node and its parent, the choice is arbitrary.
        parent_edges = np.empty(node_count, dtype=np.intp)
        for child, parent in (heads, tails), (tails, heads):
            matches = np.flatnonzero(parents[child] == parent)
            parent_edges[child[matches]] = matches
        edges = parent_edges[order[1:]]
        children = order[1:].astype(np.intp)
        gains = np.r_[self.weights, np.ones(len(roots))][edges] * np.where(heads[edges] == children, 1, -1)
        original = np.flatnonzero(edges < len(self.rows))
        return Basis(_Forest(children, parents[children], gains), self.rows[edges[original]], original)


def label_components(heads: Index, tails: Index, node_count: int) -> Index:
    """Return the index of each node's connected component."""
    from scipy.sparse.csgraph import connected_components

    adjacency = sp.csr_array((np.ones(len(heads), dtype=bool), (heads, tails)), shape=(node_count, node_count))
    return np.asarray(connected_components(adjacency, directed=False)[1], dtype=np.intp)


class _Forest(Invertible):
    """s[k] = gains[k]·(z[children[k]] − z[parents[k]]). Parents come first, so zeros in s give equal neighbors."""

    def __init__(self, children: Index, parents: Index, gains: Array) -> None:
        size = len(children)
        self.shape = (size, size)
        self._children = children
        self._gains = gains
        self._node_order = np.argsort(children)
        inner = np.flatnonzero(parents < size)
        to_parents = sp.csr_array((np.ones(len(inner)), (inner, self._node_order[parents[inner]])), shape=self.shape)
        self._incidence = Factored(sp.eye_array(size, format="csr") - to_parents, triangular=True)

    def apply(self, rows: Array) -> Array:
        return self._incidence.apply(rows[:, self._children]) * self._gains

    def adjoint(self, rows: Array) -> Array:
        return self._incidence.adjoint(rows * self._gains)[:, self._node_order]

    def solve(self, rows: Array) -> Array:
        return self._incidence.solve(rows / self._gains)[:, self._node_order]

    def solve_adjoint(self, rows: Array) -> Array:
        return self._incidence.solve_adjoint(rows[:, self._children]) / self._gains

    @property
    def product_cost(self) -> int:
        return 10 * self.shape[0]


def create_edge_differences(heads: Index, tails: Index, gains: Array, width: int) -> Matrix:
    """Return the operator with one row gain·(z[head] − z[tail]) per edge."""
    entries = np.column_stack([-gains, gains]).ravel()
    columns = np.column_stack([tails, heads]).ravel()
    return Matrix(sp.csr_array((entries, columns, np.arange(0, len(entries) + 1, 2)), shape=(len(gains), width)))


def create_grid_differences(shape: tuple[int, ...]) -> Matrix:
    """Return the forward differences along every axis of a row-major grid."""
    grid = np.arange(np.prod(shape)).reshape(shape)
    heads = np.concatenate([np.delete(grid, 0, axis).ravel() for axis in range(grid.ndim)])
    tails = np.concatenate([np.delete(grid, -1, axis).ravel() for axis in range(grid.ndim)])
    return create_edge_differences(heads, tails, np.ones(len(heads)), grid.size)
