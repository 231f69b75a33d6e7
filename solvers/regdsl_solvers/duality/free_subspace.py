"""Splits the coefficient space into directions that a penalty covers and free directions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Index, Mask, find_index
from regdsl_solvers.linalg.design import ExplicitDesign, ProductDesign
from regdsl_solvers.linalg.operators import Identity, Inverse, Invertible, Matrix, Operator, Product, Select
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem

# No operator is factorized to reduce a free subspace up to this dimension, or a tenth of the columns if that is less.
_SMALL_DIMENSION = 20
_MAX_EXPLICIT_COLUMNS = 2000
# An operator vanishes on the free subspace if its image of a free probe is below this fraction of a general probe's.
_NULL_SPACE_TOLERANCE = 1e-11
_MAX_EXPLICIT_ENTRIES = 20_000_000
_PROBE_COUNT = 16


@dataclass(frozen=True, eq=False)
class PenalizedBlock:
    """The rows of a pair's image that equal the coordinates `columns`, in the variables of a `FreeSubspace`."""

    pair: int
    rows: Index | slice
    columns: Index | slice


class FreeSubspace:
    """Variables s = completion·z, each of which is either covered by one pair or free.

    A pair covers a variable if its dual can absorb any small residual there. `free` holds the other indices.
    """

    def __init__(self, problem: Problem, basis_pair: int | None, *, all_free: bool = False) -> None:
        """The basis of the pair at index `basis_pair` defines the variables. With `all_free`, no pair covers any."""
        self._risk = problem.risk
        self._operators = [pair.operator for pair in problem.pairs]
        basis = None if basis_pair is None else problem.pairs[basis_pair].operator.basis
        self.completion: Invertible = basis.completion if basis else Identity(problem.shape[1])
        self.all_free = all_free
        self.penalized_blocks: list[PenalizedBlock] = []
        free = np.ones(problem.shape[1], dtype=bool)
        # Quadratics come first: a residual assigned to one lowers the bound only by its square.
        for k, pair in sorted(enumerate(problem.pairs), key=lambda item: not item[1].smooth):
            may_cover = not all_free and (k == basis_pair or isinstance(pair.operator, Select))
            if may_cover and (basis := pair.operator.basis):
                is_covered = pair.atom.get_penalized_mask(pair.operator.shape[0])[basis.rows] & free[basis.columns]
                if k != basis_pair:
                    is_covered &= ~self.completion.transformed_mask[basis.columns]
                if is_covered.any():
                    self.penalized_blocks.append(
                        PenalizedBlock(k, _to_indexer(basis.rows[is_covered]), _to_indexer(basis.columns[is_covered]))
                    )
                    free[basis.columns[is_covered]] = False
        self.free_indices = np.flatnonzero(free)
        self.transforms_free = bool(self.completion.transformed_mask[self.free_indices].any())

    @classmethod
    def from_problem(cls, problem: Problem, *, all_free: bool = False) -> FreeSubspace:
        """Return the smallest free subspace found over the bases of the pairs. It is cached on the risk."""
        masks = [pair.atom.get_penalized_mask(pair.operator.shape[0]) for pair in problem.pairs]
        packed_masks = [np.packbits(mask).tobytes() for mask in masks]
        key = (cls, all_free, *(pair.operator for pair in problem.pairs), *packed_masks)
        if key not in problem.risk.cache:
            candidates = [cls(problem, None, all_free=all_free)]
            for k in sorted(range(len(masks)), key=lambda k: not problem.pairs[k].smooth):
                is_small = len(candidates[-1].free_indices) <= min(_SMALL_DIMENSION, max(1, problem.shape[1] // 10))
                if not (is_small or all_free) and masks[k].any() and not isinstance(problem.pairs[k].operator, Select):
                    candidates.append(cls(problem, k))
            problem.risk.cache[key] = min(candidates, key=lambda candidate: len(candidate.free_indices))
        subspace: FreeSubspace = problem.risk.cache[key]
        return subspace

    @cached_property
    def lift(self) -> Operator:
        """The map from the free coordinates to the coefficients."""
        embedding = Matrix(sp.csr_array(Select(self.free_indices, self.completion.shape[0]).matrix.T))
        return embedding if isinstance(self.completion, Identity) else Product(Inverse(self.completion), embedding)

    @property
    def is_intercept_only(self) -> bool:
        return all(self.free_indices == self._risk.intercept)

    @cached_property
    def _selects_columns(self) -> bool:
        return not self.transforms_free and (self.is_intercept_only or isinstance(self.completion, Identity))

    @cached_property
    def free_risk(self) -> Risk:
        """The risk of the free coordinates, with the others at zero.

        Its column norms are the reference scale for rounding errors in the columns.
        """
        risk = self._risk
        if self._selects_columns:
            free = risk.select_columns(self.free_indices) if len(self.free_indices) < risk.shape[1] else replace(risk)
            if risk.is_derived and not self.is_intercept_only:
                norms = risk.column_norms[self.free_indices]
            else:
                norms = free.exact_column_norms
        else:
            product = ProductDesign(risk.design, self.lift)
            intercept = find_index(risk.find_intercept_after(self.completion.transformed_mask), self.free_indices)
            max_entries = max(_MAX_EXPLICIT_ENTRIES, risk.design.product_cost / 4)
            is_small = product.shape[1] <= _MAX_EXPLICIT_COLUMNS and product.entry_count <= max_entries
            free = risk.with_design(ExplicitDesign(product.matrix) if is_small else product, intercept)
            # The terms of a column may cancel, as indicators do beside an intercept. Rounding scales with them.
            norms = np.maximum(free.exact_column_norms, self._estimate_term_norms())
        vars(free)["column_norms"] = norms if norms.all() else np.where(norms > 0, norms, free.column_norms)
        return free

    def _estimate_term_norms(self) -> Array:
        """Return the norm that each free column would have if its terms were orthogonal."""
        norms = self._risk.column_norms
        rng = np.random.default_rng(0)
        # One probe at a time keeps the temporary arrays small.
        images = [self.lift.adjoint(rng.choice([-1.0, 1.0], (1, len(norms))) * norms)[0] for _ in range(_PROBE_COUNT)]
        return np.asarray(np.sqrt(np.mean(np.square(images), axis=0)))

    @cached_property
    def has_underflow(self) -> bool:
        """Whether a free column is nonzero although its squares underflow."""
        if self.is_intercept_only or self._risk.is_derived or not self._selects_columns:
            return False
        free = self.free_risk
        has_zero_norm = free.exact_column_norms == 0
        probe = np.random.default_rng(0).standard_normal(len(free.y)) * free.weights
        return bool(has_zero_norm.any() and free.correlate(probe)[:, has_zero_norm].any())

    @cached_property
    def free_operators(self) -> dict[int, Operator]:
        """The operators that are nonzero on the free subspace, by pair index, as maps of the free coordinates."""
        rng = np.random.default_rng(0)
        free_probe = self.lift.apply(rng.standard_normal((1, len(self.free_indices))))
        full_probe = np.abs(free_probe) * rng.standard_normal(free_probe.shape)
        return {
            k: self._restrict(operator)
            for k, operator in enumerate(self._operators)
            if np.abs(operator.apply(free_probe)).sum()
            > _NULL_SPACE_TOLERANCE * np.abs(operator.apply(full_probe)).sum()
        }

    def _restrict(self, operator: Operator) -> Operator:
        if isinstance(self.completion, Identity):
            if len(self.free_indices) == operator.shape[1]:
                return operator
            if isinstance(operator, Select) and np.isin(operator.indices, self.free_indices).all():
                return Select(np.searchsorted(self.free_indices, operator.indices), len(self.free_indices))
            if operator.is_sparse:
                return Matrix(operator.matrix[:, self.free_indices])
        return Product(operator, self.lift)

    def assign_dual_residual(self, residual: Array, duals: list[Array]) -> Array:
        """Update `duals` to cancel `residual` = Xᵀθ + Σ Aᵀu. Return the remainder on the free coordinates."""
        residual = self.completion.solve_adjoint(residual)
        for block in self.penalized_blocks:
            duals[block.pair] = duals[block.pair].copy()
            duals[block.pair][:, block.rows] -= residual[:, block.columns]
        return residual[:, self.free_indices]


def get_covered_rows(pair: Pair) -> Mask:
    """Return the rows of the pair's operator that its atom penalizes or constrains."""
    if pair.atom.is_constraint:
        lower, upper = pair.atom.dual_range
        return np.broadcast_to(np.less(lower, upper), pair.operator.shape[0])
    return pair.atom.get_penalized_mask(pair.operator.shape[0])


def _to_indexer(indices: Index) -> Index | slice:
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices
