"""Chooses and maintains the quadratic model of the risk on a working set."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.common.costs import CALL_SECONDS, DENSE_ENTRY_SECONDS, FLOP_SECONDS, SPARSE_ENTRY_SECONDS
from regdsl_solvers.methods.separable import SeparablePenalty
from regdsl_solvers.methods.working_set.active_set_qp import ActiveSetQP
from regdsl_solvers.methods.working_set.coordinate_descent import BlockCoordinateDescent, create_partition
from regdsl_solvers.methods.working_set.group_qp import GroupQP
from regdsl_solvers.methods.working_set.tolerance import Tolerance
from regdsl_solvers.newton.hessian import MAX_JOINT_SIZE, compute_joint_gram, compute_penalty_hessian
from regdsl_solvers.objective.packed_columns import PackedColumns
from regdsl_solvers.objective.risk import LossHessian, Risk
from regdsl_solvers.problem import Pair

if TYPE_CHECKING:
    from regdsl_solvers.kernels.blocks import Partition

_MAX_GRAM_SIZE = 6000
# A Gram matrix is preferred if it costs fewer sweeps than this, or than the second if it serves several steps.
_MAX_GRAM_SWEEPS = 8
_MAX_REUSED_GRAM_SWEEPS = 60
# Coordinate descent gives up after this multiple of a Gram matrix's cost, or after this many sweeps.
_SWEEP_BUDGET_FACTOR = 4
_MAX_SWEEPS = 600
# Columns are collinear if most of a sample have a near duplicate.
_COLLINEARITY_SAMPLE_SIZE = 100
_DUPLICATE_CORRELATION = 0.99


class QuadraticModel(Protocol):
    def minimize(
        self, penalty: SeparablePenalty, point: Array, gradient: Array, tolerance: Tolerance
    ) -> tuple[Array, bool]:
        """Return the minimizer of the model plus `penalty`, and whether it was found in reasonable time.

        The model has `gradient` at `point`. A model on a Gram matrix updates it to that at the minimizer.
        """


class ModelBuilder:
    """Builds models on a Gram matrix or on the columns, and reuses one while the loss's Hessian changes little.

    With a `sweep_limit`, every model is on the columns.
    """

    def __init__(
        self,
        risk: Risk,
        penalty: SeparablePenalty,
        *,
        has_coupled_penalty: bool = False,
        sweep_limit: int | None = None,
    ) -> None:
        self._sweep_limit = sweep_limit
        self._risk = risk
        self._has_groups = penalty.groups is not None
        self._has_ridge = penalty.has_ridge
        self._has_coupled_penalty = has_coupled_penalty
        self._model: QuadraticModel | None = None
        self._model_hessian: LossHessian | None = None
        # Whether the working set has changed since the model was last used, and in which slots.
        self._is_model_stale = False
        self._stale_slots: Index = np.zeros(0, dtype=np.intp)
        self._packed: PackedColumns | None = None
        self._partition: Partition | None = None
        # Judged on the first Gram matrix. Inexact sweeps over such columns leave a support many times too large.
        self.is_collinear: bool | None = None
        self.has_stalled = False

    def set_risk(self, risk: Risk, changed_slots: Index) -> None:
        """Move to another working set. A Gram matrix is updated if most of its columns are the same."""
        self._risk = risk
        self._packed = self._partition = None
        changed_slots = np.union1d(self._stale_slots[self._stale_slots < risk.shape[1]], changed_slots)
        is_mostly_same = 2 * len(changed_slots) < risk.shape[1]
        is_updatable = risk.output_count == 1 and not self._has_coupled_penalty and self.uses_gram
        if not (isinstance(self._model, ActiveSetQP) and is_mostly_same and is_updatable):
            self._model = None
        self._stale_slots = changed_slots
        self._is_model_stale = True

    def discard_model(self) -> None:
        self._model = None

    @property
    def packed_columns(self) -> PackedColumns:
        self._packed = self._packed or PackedColumns(self._risk)
        return self._packed

    @property
    def is_ill_conditioned(self) -> bool:
        return self.has_stalled or bool(self.is_collinear)

    @property
    def may_be_exact(self) -> bool:
        """Whether, on a working set of moderate size, the model is the risk itself and is held as a Gram matrix."""
        risk = self._risk
        return risk.loss.is_quadratic and risk.output_count == 1 and not (self._has_coupled_penalty or self.has_stalled)

    @property
    def uses_gram(self) -> bool:
        risk = self._risk
        if self._sweep_limit is not None:
            return False
        is_reusable = risk.output_count == 1 and not risk.design.is_sparse
        if risk.is_cached("gram") and self.may_be_exact:
            return True
        if self.is_ill_conditioned or self._has_coupled_penalty:
            return self._gram_cost_in_sweeps < np.inf
        if self.may_be_exact and is_reusable and not (self._has_groups or self._has_ridge):
            return self._gram_cost_in_sweeps < np.inf  # one factor then serves the whole path
        return self._gram_cost_in_sweeps < (_MAX_REUSED_GRAM_SWEEPS if is_reusable else _MAX_GRAM_SWEEPS)

    @property
    def _gram_cost_in_sweeps(self) -> float:
        risk = self._risk
        size = risk.output_count * risk.shape[1]
        max_size = _MAX_GRAM_SIZE if risk.output_count == 1 or self.is_collinear else MAX_JOINT_SIZE
        if size > max_size or (self._has_groups and risk.output_count > 1):
            return np.inf
        is_sparse = risk.design.is_sparse
        sweep_seconds = risk.product_cost * (2 * SPARSE_ENTRY_SECONDS if is_sparse else DENSE_ENTRY_SECONDS)
        entry_seconds = size * FLOP_SECONDS + (40 if is_sparse else 4) * DENSE_ENTRY_SECONDS
        gram_seconds = (len(risk.y) / risk.output_count + size) * size * entry_seconds / 2
        return gram_seconds / (sweep_seconds + 3 * CALL_SECONDS)

    def get_model(
        self, penalty: SeparablePenalty, coupled_pairs: Sequence[Pair], loss_hessian: LossHessian, max_drift: float
    ) -> tuple[QuadraticModel, float]:
        """Return a model, and its Hessian's relative distance from `loss_hessian`, which is at most `max_drift`."""
        is_stale = self._is_model_stale
        stale_slots = self._stale_slots
        self._is_model_stale = False
        self._stale_slots = stale_slots[:0]
        if self._model is not None and self._model_hessian is not None:
            is_cheap = isinstance(self._model, BlockCoordinateDescent)
            # Without groups, a model on the columns costs no more to rebuild than its drift does to measure.
            is_outdated = is_cheap and not self._has_groups and self._model_hessian is not loss_hessian
            drift = np.inf if is_outdated else _compute_drift(self._model_hessian, loss_hessian)
            if drift <= (max_drift / 3 if is_cheap else max_drift):
                if is_stale and isinstance(self._model, ActiveSetQP):
                    design = self._risk.design
                    rows = design.adjoint(self._model_hessian.apply_each(design.get_dense_columns(stale_slots).T))
                    self._model.replace_variables(stale_slots, rows, self._risk.curvature_scale)
                return self._model, drift
        self._model_hessian = loss_hessian
        if self.uses_gram:
            self._model = self._build_gram_model(penalty, coupled_pairs, loss_hessian)
        else:
            self._model = self._build_column_model(penalty, loss_hessian)
        return self._model, 0.0

    def _build_column_model(self, penalty: SeparablePenalty, loss_hessian: LossHessian) -> QuadraticModel:
        risk = self._risk
        self._partition = self._partition or create_partition(penalty)
        max_sweeps = self._sweep_limit or int(min(_SWEEP_BUDGET_FACTOR * self._gram_cost_in_sweeps, _MAX_SWEEPS))
        free_intercept = risk.intercept if risk.intercept is not None and penalty.is_free(risk.intercept) else None
        return BlockCoordinateDescent(
            risk, self.packed_columns, self._partition, loss_hessian, max_sweeps, free_intercept
        )

    def _build_gram_model(
        self, penalty: SeparablePenalty, coupled_pairs: Sequence[Pair], loss_hessian: LossHessian
    ) -> QuadraticModel:
        risk = self._risk
        is_constant = risk.loss.is_quadratic and risk.output_count == 1
        hessian = risk.gram.copy() if is_constant else compute_joint_gram(risk, loss_hessian)
        if self.is_collinear is None:
            self.is_collinear = _is_collinear(hessian[: risk.shape[1], : risk.shape[1]])
        for pair in coupled_pairs:
            curvature = pair.atom.compute_envelope_hessian(np.zeros((risk.output_count, pair.operator.shape[0])), 0.0)
            hessian += compute_penalty_hessian(pair.operator.matrix, curvature)
        if self._has_groups:
            return GroupQP(hessian, risk.curvature_scale, penalty)
        return ActiveSetQP(hessian, np.tile(risk.curvature_scale, risk.output_count))


def _compute_drift(old: LossHessian, new: LossHessian) -> float:
    if old is new:
        return 0.0
    return float(np.abs(old.exact_diagonal - new.exact_diagonal).sum() / (new.exact_diagonal.sum() or 1e-300))


def _is_collinear(gram: Array) -> bool:
    sample = gram[:_COLLINEARITY_SAMPLE_SIZE, :_COLLINEARITY_SAMPLE_SIZE]
    norms = np.sqrt(np.abs(sample.diagonal()))
    is_duplicate = np.abs(sample) > _DUPLICATE_CORRELATION * np.outer(norms, norms)
    return bool(2 * np.count_nonzero(is_duplicate.sum(axis=1) > 1) > len(sample))
