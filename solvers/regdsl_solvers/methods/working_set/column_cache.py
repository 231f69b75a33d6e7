"""Holds the columns of a working set."""

import numpy as np

from regdsl_solvers.common.arrays import Index, find_index, iter_chunks
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.objective.risk import Risk

# Memory that is reserved but never written costs nothing, so the buffer grows by a large factor.
_GROWTH_FACTOR = 4


class ColumnCache:
    """A dense column keeps its slot while others come and go, so that what was computed from it stays valid.

    Attributes
    ----------
    columns : ndarray
        The column of the full design in each slot.
    risk : Risk
        The risk over the slots.
    """

    def __init__(self, full_risk: Risk) -> None:
        self._full_risk = full_risk
        self.risk = full_risk
        self.columns: Index = np.zeros(0, dtype=np.intp)
        self._buffer = np.empty((0, full_risk.design.shape[0]))

    def load(self, columns: Index) -> Index:
        """Hold exactly the increasing `columns`. Return the slots whose column is new."""
        full_risk = self._full_risk
        changed: Index = np.arange(len(columns))
        if len(columns) == full_risk.shape[1] and full_risk.is_cached("gram"):
            self.columns = columns
            self.risk = full_risk
            return changed
        if full_risk.design.is_sparse:
            self.columns = columns
            matrix = full_risk.design.get_sparse_columns(columns)
            design = ExplicitDesign(matrix if full_risk.row_spans is None else matrix.tocsr())
        else:
            changed = self._replace_columns(columns)
            design = ExplicitDesign(self._buffer[: len(columns)].T)
        self.risk = full_risk.with_design(design, find_index(full_risk.intercept, self.columns))
        self.risk.set_cached(
            column_norms=full_risk.column_norms[self.columns],
            target_scale=full_risk.target_scale,
            curvature_scale=full_risk.curvature_scale[self.columns],
        )
        return changed

    def _replace_columns(self, columns: Index) -> Index:
        design = self._full_risk.design
        count = len(columns)
        held = self.columns[:0] if self.risk is self._full_risk else self.columns
        if count > len(self._buffer):
            buffer = np.empty((min(_GROWTH_FACTOR * count, design.shape[1]), design.shape[0]))
            buffer[: len(held)] = self._buffer[: len(held)]
            self._buffer = buffer
        is_missing = np.zeros(design.shape[1], dtype=bool)
        is_missing[columns] = True
        kept = np.flatnonzero(is_missing[held[:count]])
        self.columns = np.full(count, -1)
        self.columns[kept] = held[kept]
        is_missing[held[kept]] = False
        changed = np.flatnonzero(self.columns < 0)
        self.columns[changed] = new = np.flatnonzero(is_missing)
        for chunk in iter_chunks(len(new), design.shape[0]):
            self._buffer[changed[chunk]] = design.get_dense_columns(new[chunk]).T
        return changed
