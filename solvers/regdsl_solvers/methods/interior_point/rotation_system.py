"""A faster and less accurate linear system for banded operators beside a design of few rows."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, to_dense
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.curvature import Curvature
from regdsl_solvers.linalg.factors import BandedFactor, invert_dense
from regdsl_solvers.linalg.operators import Operator, Select
from regdsl_solvers.linalg.sparsity import compute_bandwidth, find_column_ranges, has_diagonal_gram
from regdsl_solvers.methods.interior_point.banded_system import MIN_CURVATURE, WOODBURY_DAMPING, create_banded_system
from regdsl_solvers.methods.interior_point.newton_system import NewtonSystem
from regdsl_solvers.objective.risk import Risk


class _RotationSystem(NewtonSystem):
    """Factorizes Σ Aᵀ·J·A for one output by Givens rotations, and adds the design's rows by the Woodbury identity.

    The factor is accurate, but Δu = J·A·Δz loses digits as J grows, so the system serves only a loose tolerance.
    """

    def __init__(self, risk: Risk, operators: Sequence[Operator]) -> None:
        super().__init__(risk, operators)
        self._cells = np.flatnonzero(risk.weights)
        self._columns = np.ascontiguousarray(to_dense(risk.design.select_rows(self._cells).matrix).T)
        self._banded = [k for k, operator in enumerate(operators, 1) if not isinstance(operator, Select)]
        matrix = sp.vstack([sp.csr_array(operators[k - 1].matrix) for k in self._banded], format="csr")
        first_columns, _ = find_column_ranges(matrix)
        entries = matrix.tocoo()
        rows = np.zeros((matrix.shape[0], compute_bandwidth(matrix) + 1))
        rows[entries.row, entries.col - first_columns[entries.row]] = entries.data
        self._order = np.argsort(first_columns, kind="stable")
        self._first_columns = first_columns[self._order]
        self._rows = rows[self._order]

    def factorize(self, curvatures: Sequence[Curvature]) -> None:
        from regdsl_solvers.kernels.banded import add_weighted_rows

        record_operation("factorizations")
        self._curvatures = [curvature.diagonal for curvature in curvatures]
        factor = np.zeros((self.risk.shape[1], self._rows.shape[1]))
        factor[:, 0] = WOODBURY_DAMPING * self.risk.curvature_scale
        for operator, curvature in zip(self.operators, self._curvatures[1:], strict=True):
            if isinstance(operator, Select):
                factor[:, 0] += operator.adjoint(curvature)[0]
        row_weights = np.concatenate([self._curvatures[k][0] for k in self._banded])[self._order]
        add_weighted_rows(factor, self._first_columns, self._rows.copy(), row_weights)
        roots = np.sqrt(factor[:, 0])
        factor[:, 0] = 1
        self._factor = BandedFactor(factor.T * roots)
        root = self._factor.apply_inverse_root(self._columns)
        weights = np.maximum(self._curvatures[0][0, self._cells], MIN_CURVATURE)
        self._capacitance_inverse = invert_dense(root.T @ root, 1 / weights)

    def solve(self, gradient: Array, mismatches: Sequence[Array | float]) -> tuple[Array, list[Array]]:
        blocks = list(zip(self.operators, self._curvatures[1:], mismatches[1:], strict=True))
        rhs = -gradient
        for operator, curvature, mismatch in blocks:
            if isinstance(mismatch, np.ndarray):
                rhs -= operator.adjoint(curvature * mismatch)
        slope_step = np.zeros((1, len(self.risk.y)))
        offsets = (slope_step + mismatches[0])[0, self._cells]
        slopes = self._capacitance_inverse(self._factor.solve(rhs[0]) @ self._columns + offsets)
        slope_step[0, self._cells] = slopes
        step = self._factor.solve(rhs[0] - self._columns @ slopes)[None]
        dual_steps = [curvature * (operator.apply(step) + mismatch) for operator, curvature, mismatch in blocks]
        return step, [slope_step, *dual_steps]


def create_fold_system(risk: Risk, operators: Sequence[Operator]) -> NewtonSystem:
    """Return the fastest banded system that is accurate enough for a cross-validation fold."""
    if has_diagonal_gram(risk.design, risk.intercept):
        return create_banded_system(risk, operators)
    return _RotationSystem(risk, operators)
