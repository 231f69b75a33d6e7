"""The metric of ADMM's update of the coefficients: Xᵀ·W·X + Σ ρₖ·AₖᵀAₖ, or an upper bound on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, divide_safely, to_dense
from regdsl_solvers.linalg.design import Design
from regdsl_solvers.linalg.operators import Operator, Select
from regdsl_solvers.methods.admm.gram_bound import GramBound
from regdsl_solvers.methods.admm.linear_system import LinearSystem, LowRankUpdate, create_linear_system
from regdsl_solvers.objective.risk import Risk

# Makes Σ ρₖ·AₖᵀAₖ definite. It is relative to that matrix's mean diagonal entry.
_DAMPING = 1e-6
_MAX_LOW_RANK = 20
# A penalty parameter changes only if its target differs by more than this factor.
_MAX_SCALE_MISMATCH = 2.0
# The same for the ratio of two penalty parameters, whose change is costlier.
_MAX_RATIO_MISMATCH = 3.0
# Rows of weight 0 are removed from a design up to this size.
_MAX_COPY_ENTRIES = 8_000_000
# The least curvature of a row, relative to the mean.
_MIN_RELATIVE_CURVATURE = 0.02
# The relative curvature of a row of weight 0 that stays in the design.
_NEGLIGIBLE_CURVATURE = 1e-9


@dataclass(frozen=True, eq=False)
class _OutputBlock:
    """Outputs that share a design, and so a factor. `cells` has one row per output."""

    outputs: slice
    cells: Index
    design: Design


class Metric:
    """The penalty parameters ρₖ, the curvature W of each cell, and the factors for them."""

    def __init__(self, risk: Risk, operators: Sequence[Operator]) -> None:
        self._risk = risk
        is_low_rank = [
            operator.shape[0] <= _MAX_LOW_RANK and not isinstance(operator, Select) for operator in operators
        ]
        # The operators of few rows would fill the factor, so they update it instead. The factor needs at least one.
        self._low_rank = {
            k: to_dense(operators[k].matrix) for k in np.flatnonzero(is_low_rank).tolist() if not all(is_low_rank)
        }
        self._bounds = {
            k: GramBound.from_operator(operator) for k, operator in enumerate(operators) if k not in self._low_rank
        }
        self._blocks = _find_output_blocks(risk)
        self._systems: list[LinearSystem] = []
        self._unit_parameters: Array = np.ones(len(operators))
        self._scale = 1.0
        diagonals = {k: bound.matrix.diagonal() for k, bound in self._bounds.items()}
        diagonals |= {k: np.sum(rows**2, axis=0) for k, rows in self._low_rank.items()}
        self._diagonals = np.array([diagonals[k] for k in range(len(operators))])
        self.curvatures: Array = np.zeros(len(risk.y))
        # The penalty parameters at which each AᵀA is as large as the risk's typical curvature.
        curvatures = (self._diagonals > 0) @ risk.curvature_scale
        self.reference_parameters = divide_safely(curvatures, self._diagonals.sum(axis=1), 1.0)

    @property
    def is_factorized(self) -> bool:
        return bool(self._systems)

    @property
    def penalty_parameters(self) -> Array:
        return self._scale * self._unit_parameters

    @property
    def proximal_weights(self) -> Array:
        """The diagonal of the part of the metric that only bounds its ρₖ·AₖᵀAₖ."""
        inexact = [k for k, bound in self._bounds.items() if not bound.is_exact]
        return np.asarray(self.penalty_parameters[inexact] @ self._diagonals[inexact])

    def update(self, penalty_parameters: Array, curvatures: Array | None) -> bool:
        """Adopt any new `curvatures`, and `penalty_parameters` if they differ enough. Return whether it did."""
        log_ratios = np.log(penalty_parameters / self.penalty_parameters)
        if not self._systems or np.ptp(log_ratios) > np.log(_MAX_RATIO_MISMATCH):
            self._unit_parameters = penalty_parameters
            self._scale = 1.0
            self._systems = self._create_systems()
        elif curvatures is not None or abs(log_ratios.mean()) > np.log(_MAX_SCALE_MISMATCH):
            self._scale *= float(np.exp(log_ratios.mean()))
        else:
            return False
        if curvatures is not None:
            self.curvatures = self.bound_curvatures(curvatures)
        for block, system in zip(self._blocks, self._systems, strict=True):
            system.factorize(self.curvatures[block.cells[0]], self._scale)
        return True

    def bound_curvatures(self, curvatures: Array) -> Array:
        """Return an upper bound on `curvatures` that is positive, and equal across the outputs of a block."""
        result = np.zeros(len(curvatures))
        weights = self._risk.weights
        floors = (_MIN_RELATIVE_CURVATURE * weights + _NEGLIGIBLE_CURVATURE * weights.mean()) * (
            curvatures.sum() / weights.sum() or _MIN_RELATIVE_CURVATURE
        )
        curvatures = np.maximum(curvatures, floors)
        for block in self._blocks:
            result[block.cells] = curvatures[block.cells].max(axis=0)
        return result

    def solve(self, slopes: Array, gradient: Array) -> tuple[Array, Array]:
        """Return d = metric⁻¹·(Xᵀ·slopes + gradient), and X·d on the cells that have a curvature."""
        step = np.empty(gradient.shape)
        prediction_step = np.zeros(len(slopes))
        for block, system in zip(self._blocks, self._systems, strict=True):
            step[block.outputs], prediction_step[block.cells] = system.solve(
                slopes[block.cells], gradient[block.outputs]
            )
        return step, prediction_step

    def _create_systems(self) -> list[LinearSystem]:
        penalty = self._assemble_penalty()
        systems = [create_linear_system(block.design, penalty) for block in self._blocks]
        if not self._low_rank:
            return systems
        rows = np.vstack([np.sqrt(self._unit_parameters[k]) * rows for k, rows in self._low_rank.items()])
        return [LowRankUpdate(system, rows) for system in systems]

    def _assemble_penalty(self) -> AnyMatrix:
        matrices = [self._unit_parameters[k] * bound.matrix for k, bound in self._bounds.items()]
        scales = self._risk.curvature_scale / np.median(self._risk.curvature_scale)
        damping = _DAMPING * (sum(matrix.diagonal().mean() for matrix in matrices) or 1.0) * scales
        if all(map(sp.issparse, matrices)):
            return sum(matrices, sp.diags_array(damping, format="csr"))
        return sum(map(to_dense, matrices), np.diag(damping))


def _find_output_blocks(risk: Risk) -> list[_OutputBlock]:
    all_cells = np.arange(len(risk.y))
    if risk.row_spans is None:
        parts = [(slice(None), all_cells.reshape(risk.output_count, -1), risk.design)]
    else:
        outputs = enumerate(zip(risk.output_slices, risk.output_designs, strict=True))
        parts = [(slice(output, output + 1), all_cells[None, cells], design) for output, (cells, design) in outputs]
    blocks = []
    for output_slice, cells, design in parts:
        rows = np.flatnonzero(risk.weights[cells].any(axis=0))
        if 0 < len(rows) < design.shape[0] and design.product_cost <= _MAX_COPY_ENTRIES:
            blocks.append(_OutputBlock(output_slice, cells[:, rows], design.select_rows(rows)))
        else:
            blocks.append(_OutputBlock(output_slice, cells, design))
    return blocks
