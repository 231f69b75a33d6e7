"""The matrix Xᵀ·D·X + Σ Aᵀ·J·A + diag(damping) of a Newton step: its products, preconditioners and factorizations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, draw_signs, iter_chunks, to_dense
from regdsl_solvers.common.costs import (
    CALL_SECONDS,
    DENSE_ENTRY_SECONDS,
    FLOP_SECONDS,
    SPARSE_ENTRY_SECONDS,
    SPARSE_FACTOR_ENTRY_SECONDS,
    estimate_pass_seconds,
)
from regdsl_solvers.common.errors import describe_memory_shortfall
from regdsl_solvers.linalg.block_inverse import BlockInverse, find_lower_eigenvalues, invert_coupled_blocks
from regdsl_solvers.linalg.curvature import CoupledCurvature, Curvature, GroupCurvature, ImplicitCurvature
from regdsl_solvers.linalg.design import Design
from regdsl_solvers.linalg.factors import (
    GroupedInverse,
    Preconditioner,
    SparseInverse,
    invert_by_woodbury,
    invert_dense,
)
from regdsl_solvers.linalg.operators import Operator, Select, is_coordinate_selection
from regdsl_solvers.objective.risk import LossHessian, Risk

# The maximum size of a matrix that is factorized over all coupled outputs at once.
MAX_JOINT_SIZE = 3000
# Up to this width, the tasks' Gram matrices are factorized as one batch.
_MAX_TASK_BLOCK_WIDTH = 100
# The maximum size of an `ImplicitCurvature` that is formed from its products.
_MAX_IMPLICIT_SIZE = 4000
# The Woodbury identity inverts the penalty's Hessian, so that is bounded below by this fraction of the data's.
_MIN_WOODBURY_CURVATURE = 1e-8
# Over this many columns, up to this many operator rows are left out of a factorization.
_MIN_COLUMNS_TO_OMIT_ROWS = 500
_MAX_OMITTED_ROWS = 6
# A sparse Gram matrix is factorized only if the design has at most this many nonzeros per row.
_MAX_SPARSE_ROW_ENTRIES = 4
# Rows of nonzero curvature are copied out if they are less than this fraction of an output's rows.
_MAX_COPIED_ROW_FRACTION = 0.4
# Below this `_relative_product_cost`, a product runs output by output over those rows.
_MAX_PER_OUTPUT_COST = 0.8
_MIN_RELATIVE_PRODUCT_COST = 0.02
_PROBE_COUNT = 16
_TASK_GRAMS_KEY = "task grams"


@dataclass(frozen=True)
class FactorizationPlan:
    """One way to factorize a Hessian, with its estimated cost."""

    seconds: float
    build: Callable[[], Preconditioner]
    # The number of entries that one solve reads.
    entry_count: float
    # Whether the factorization includes the coupling between outputs.
    is_joint: bool = False

    @property
    def solve_seconds(self) -> float:
        return CALL_SECONDS + self.entry_count * DENSE_ENTRY_SECONDS


class Hessian:
    """Xᵀ·D·X + Σ Aᵀ·J·A + diag(damping), for D = `loss_hessian` and the pairs (A, J) in `terms`."""

    def __init__(
        self, risk: Risk, loss_hessian: LossHessian, terms: Sequence[tuple[Operator, Curvature]], damping: Array
    ) -> None:
        self.risk = risk
        self.loss_hessian = loss_hessian
        self.terms = terms
        self.damping = damping

    @cached_property
    def _weighted_designs(self) -> list[tuple[Design, Array]]:
        """Each output's design and diagonal of D, without the rows of zero curvature if those are many."""
        result = []
        for design, cells in zip(self.risk.output_designs, self.risk.output_slices, strict=True):
            weights = self.loss_hessian.exact_diagonal[cells]
            active = np.flatnonzero(weights)
            should_copy = len(active) < _MAX_COPIED_ROW_FRACTION * len(weights)
            result.append((design.select_rows(active), weights[active]) if should_copy else (design, weights))
        return result

    @cached_property
    def _relative_product_cost(self) -> float:
        """The cost of a product over each output's rows of nonzero curvature, relative to one over the design."""
        ratio = float(np.count_nonzero(self.loss_hessian.diagonal) / self.risk.design.shape[0])
        return min(ratio, 1.0) if self.loss_hessian.coupling is None else 1.0

    @cached_property
    def _data_diagonal(self) -> Array:
        """An estimate of the diagonal of Xᵀ·D·X."""
        totals = [self.loss_hessian.exact_diagonal[cells].sum() for cells in self.risk.output_slices]
        return np.outer(totals, self.risk.column_norms**2)

    def apply(self, direction: Array) -> Array:
        is_per_output = self.risk.output_count == 1 or self._relative_product_cost < _MAX_PER_OUTPUT_COST
        if is_per_output and not (self.loss_hessian.couples_rows or self.risk.has_small_tasks):
            outputs = zip(self._weighted_designs, direction[:, None], strict=True)
            result = np.vstack([design.adjoint(design.apply(row) * weights) for (design, weights), row in outputs])
        else:
            result = self.risk.correlate(self.loss_hessian.apply(self.risk.predict(direction)))
        result += self.damping * direction
        for operator, curvature in self.terms:
            result += operator.adjoint(curvature.apply(operator.apply(direction)))
        return result

    def create_jacobi_preconditioner(self) -> Preconditioner:
        """Return a diagonal preconditioner, in the eigenbasis of the coupling between outputs if there is one."""
        diagonal = self._data_diagonal + self.damping
        coupled = None
        for operator, curvature in self.terms:
            if coupled is None and isinstance(curvature, CoupledCurvature):
                coupled = operator, curvature
            else:
                diagonal += compute_penalty_diagonal(operator, curvature.diagonal)
        if coupled is None:
            return lambda residual: residual / diagonal
        operator, coupling = coupled
        rotated = diagonal.mean(axis=0) + compute_penalty_diagonal(operator, coupling.spectrum)
        return lambda residual: coupling.eigenvectors @ (coupling.eigenvectors.T @ residual / rotated)

    # The cost model. Its multipliers of the unit costs are fitted to timings.

    @property
    def product_seconds(self) -> float:
        """The estimated time of `apply`."""
        data = 2 * max(_MIN_RELATIVE_PRODUCT_COST, self._relative_product_cost) * estimate_pass_seconds(self.risk)
        penalties = sum(
            CALL_SECONDS + 2 * operator.product_cost * self.risk.output_count * SPARSE_ENTRY_SECONDS
            for operator, _ in self.terms
        )
        return float(2 * CALL_SECONDS + data + penalties + 5 * self.damping.size * SPARSE_ENTRY_SECONDS)

    def plan_factorization(self) -> FactorizationPlan | None:
        """Return the fastest factorization that fits in memory, or None.

        A joint factorization is preferred. Otherwise each output has its own, which ignores their coupling.
        """
        output_count, width = self.risk.shape
        operators = self._general_operators
        operator_row_count = output_count * sum(operator.shape[0] for operator in operators)
        if width >= _MIN_COLUMNS_TO_OMIT_ROWS and 0 < operator_row_count <= _MAX_OMITTED_ROWS:
            # A dense row, such as a sum constraint, would fill the factor. Omitting it costs one CG iteration.
            selections = [term for term in self.terms if is_coordinate_selection(term[0])]
            return Hessian(self.risk, self.loss_hessian, selections, self.damping).plan_factorization()
        if any(describe_memory_shortfall(30.0 * operator.entry_count) for operator in operators):
            return None
        if (task_plan := self._plan_task_blocks()) is not None:
            return task_plan
        plans = list(self._iter_joint_plans())
        if not plans or (output_count == 1 and not self._implicit_seconds):
            plans += self._iter_per_output_plans()
        return min((plan for plan in plans if plan.seconds < inf), key=lambda plan: plan.seconds, default=None)

    @cached_property
    def _general_operators(self) -> list[Operator]:
        """The operators that do more than select coordinates."""
        return [operator for operator, _ in self.terms if not is_coordinate_selection(operator)]

    @cached_property
    def _nondiagonal_types(self) -> list[type[Curvature]]:
        return [type(curvature) for _, curvature in self.terms if type(curvature) is not Curvature]

    @cached_property
    def _active_row_count(self) -> float:
        """The mean number of rows of nonzero curvature per output."""
        return float(np.count_nonzero(self.loss_hessian.diagonal) / self.risk.output_count)

    @cached_property
    def _assembly_seconds(self) -> float:
        """The time to form Σ Aᵀ·J·A for one output."""
        operators = self._general_operators
        is_sparse = all(operator.is_sparse for operator in operators)
        entry_seconds = 30 * SPARSE_ENTRY_SECONDS if is_sparse else 2 * self.risk.shape[1] * FLOP_SECONDS
        return 15 * CALL_SECONDS * len(operators) + sum(operator.entry_count for operator in operators) * entry_seconds

    @property
    def _gram_seconds(self) -> float:
        """The time to form the dense Hessian of one output."""
        width = self.risk.shape[1]
        return (
            5 * CALL_SECONDS
            + self._active_row_count * width * (width * FLOP_SECONDS + 8 * DENSE_ENTRY_SECONDS)
            + self._assembly_seconds
        )

    @property
    def _implicit_seconds(self) -> float:
        """The time to form every `ImplicitCurvature`."""
        sizes = [curvature.diagonal.size for _, curvature in self.terms if isinstance(curvature, ImplicitCurvature)]
        return sum(
            size * (3 * CALL_SECONDS + size * 20 * SPARSE_ENTRY_SECONDS) if size <= _MAX_IMPLICIT_SIZE else inf
            for size in sizes
        )

    def _plan_task_blocks(self) -> FactorizationPlan | None:
        """Return the batched factorization of many small tasks, if at most one penalty couples them, at low rank."""
        output_count, width = self.risk.shape
        loss_couples = self.loss_hessian.coupling is not None or self.loss_hessian.couples_rows
        if not self.risk.has_small_tasks or loss_couples or self._general_operators:
            return None
        if width > _MAX_TASK_BLOCK_WIDTH or self._nondiagonal_types not in ([], [CoupledCurvature]):
            return None
        capacitance_size = sum(
            int(np.count_nonzero(find_lower_eigenvalues(curvature))) * operator.shape[0]
            for operator, curvature in self.terms
            if isinstance(curvature, CoupledCurvature)
        )
        if capacitance_size > MAX_JOINT_SIZE:
            return None
        block_seconds = CALL_SECONDS + _estimate_cholesky_seconds(width) + 2 * capacitance_size**2 * FLOP_SECONDS
        seconds = output_count * block_seconds + _estimate_cholesky_seconds(capacitance_size)
        entry_count = 4 * output_count * width**2 + capacitance_size**2
        return FactorizationPlan(seconds, self._factorize_task_blocks, entry_count, is_joint=True)

    def _iter_joint_plans(self) -> Iterator[FactorizationPlan]:
        output_count, width = self.risk.shape
        loss_couples = self.loss_hessian.coupling is not None
        size = output_count * width
        is_coupled = output_count > 1 and (loss_couples or bool(self._nondiagonal_types))
        if (is_coupled and size <= MAX_JOINT_SIZE) or (output_count == 1 and self._implicit_seconds):
            gram_seconds = output_count * self._gram_seconds * (output_count if loss_couples else 1)
            seconds = gram_seconds + _estimate_cholesky_seconds(size) + self._implicit_seconds
            yield FactorizationPlan(seconds, self._factorize_joint, size**2, is_joint=True)

        row_count = self._active_row_count
        cell_count = output_count * row_count
        only_groups_couple = self._nondiagonal_types == [GroupCurvature] and not loss_couples
        if only_groups_couple and not self._general_operators and (output_count == 1 or cell_count <= MAX_JOINT_SIZE):
            kernel_seconds = (
                cell_count * width * (16 * DENSE_ENTRY_SECONDS + (row_count + cell_count / 2) * FLOP_SECONDS)
            )
            seconds = 15 * CALL_SECONDS + kernel_seconds + _estimate_cholesky_seconds(cell_count)
            yield FactorizationPlan(seconds, self._factorize_groups, cell_count * (cell_count + width), is_joint=True)

    def _iter_per_output_plans(self) -> Iterator[FactorizationPlan]:
        output_count, width = self.risk.shape
        design = self.risk.design
        row_count = self._active_row_count
        operators = self._general_operators
        is_penalty_sparse = all(operator.is_sparse for operator in operators)
        is_penalty_diagonal = not operators and not (output_count == 1 and self._nondiagonal_types)
        penalty_seconds = 0.0
        if not is_penalty_diagonal:
            entry_count = sum(operator.entry_count for operator in operators)
            penalty_seconds = (
                self._assembly_seconds + 40 * CALL_SECONDS + (entry_count + width) * SPARSE_FACTOR_ENTRY_SECONDS
            )

        def create_plan(seconds: float, factorize: Callable[[int], Preconditioner], size: float) -> FactorizationPlan:
            build = partial(self._factorize_each_output, factorize)
            return FactorizationPlan(output_count * seconds, build, output_count * size)

        if not describe_memory_shortfall(8.0 * output_count * min(row_count, width) ** 2):
            yield create_plan(self._gram_seconds + _estimate_cholesky_seconds(width), self._factorize_primal, width**2)
            if is_penalty_sparse and (is_penalty_diagonal or not describe_memory_shortfall(24.0 * row_count * width)):
                entry_seconds = (8 if is_penalty_diagonal else 40) * DENSE_ENTRY_SECONDS + row_count * FLOP_SECONDS
                kernel_seconds = row_count * width * entry_seconds
                seconds = 8 * CALL_SECONDS + penalty_seconds + kernel_seconds + _estimate_cholesky_seconds(row_count)
                yield create_plan(seconds, self._factorize_dual, row_count * (row_count + width))
        if is_penalty_sparse and design.is_sparse and design.entry_count <= _MAX_SPARSE_ROW_ENTRIES * design.shape[0]:
            seconds = penalty_seconds + 40 * CALL_SECONDS + design.entry_count * SPARSE_FACTOR_ENTRY_SECONDS
            yield create_plan(seconds, self._factorize_sparse, 20 * width)

    # The factorizations.

    def _factorize_joint(self) -> Preconditioner:
        """Dense Cholesky over the coefficients of all outputs."""
        matrix = compute_joint_gram(self.risk, self.loss_hessian)
        for operator, curvature in self.terms:
            matrix += compute_penalty_hessian(operator.matrix, curvature)
        solve = invert_dense(matrix, np.tile(self.damping, self.risk.output_count))
        return lambda residual: solve(residual.ravel()).reshape(residual.shape)

    def _factorize_groups(self) -> Preconditioner:
        """Woodbury over the rows of all outputs, for a penalty that is diagonal apart from one `GroupCurvature`."""
        diagonal = self.damping + np.zeros(self.risk.shape)
        for operator, curvature in self.terms:
            if isinstance(curvature, GroupCurvature):
                scale = operator.adjoint(curvature.scale)
                radial = operator.adjoint(curvature.radial)
                labels = operator.adjoint(curvature.groups.astype(float)).astype(np.intp)
            else:
                diagonal += operator.adjoint(curvature.diagonal)
        diagonal = scale + np.maximum(diagonal, _MIN_WOODBURY_CURVATURE * self._data_diagonal)
        inverse = GroupedInverse(diagonal, radial, labels)
        designs, weights = zip(*map(self._select_active_rows, range(self.risk.output_count)), strict=True)
        return invert_by_woodbury(designs, np.concatenate(weights), inverse, inverse.compute_kernel(designs))

    def _factorize_task_blocks(self) -> Preconditioner:
        """Batched Cholesky over each task's columns, and Woodbury over the coupling between the tasks."""
        diagonal = self.damping + np.zeros(self.risk.shape)
        coupled = None
        for operator, curvature in self.terms:
            if isinstance(curvature, CoupledCurvature) and isinstance(operator, Select):
                coupled = curvature, operator.indices
            else:
                diagonal += operator.adjoint(curvature.diagonal)
        grams = self._compute_task_grams()
        return BlockInverse(grams, diagonal) if coupled is None else invert_coupled_blocks(grams, diagonal, *coupled)

    def _compute_task_grams(self) -> Array:
        """Return Xᵀ·D·X for each output. Under the squared loss they are the same for all steps and strengths."""
        risk = self.risk
        is_constant = np.array_equal(self.loss_hessian.diagonal, risk.weights)
        grams: Array | None = risk.cache.get(_TASK_GRAMS_KEY) if is_constant else None
        if grams is None:
            outputs = zip(risk.output_designs, risk.output_slices, strict=True)
            grams = np.array([design.compute_gram(self.loss_hessian.diagonal[cells]) for design, cells in outputs])
            if is_constant:
                risk.cache[_TASK_GRAMS_KEY] = grams
        return grams

    def _factorize_each_output(self, factorize: Callable[[int], Preconditioner]) -> Preconditioner:
        inverses = [factorize(output) for output in range(self.risk.output_count)]
        return lambda residual: np.array([inverse(row) for inverse, row in zip(inverses, residual, strict=True)])

    def _factorize_primal(self, output: int) -> Preconditioner:
        """Dense Cholesky over the columns."""
        design, weights = self._weighted_designs[output]
        diagonal, matrices = self._assemble_penalty(output)
        return invert_dense(sum(map(to_dense, matrices), design.compute_gram(weights)), diagonal)

    def _factorize_sparse(self, output: int) -> Preconditioner:
        """Sparse LDLᵀ over the columns."""
        design, weights = self._weighted_designs[output]
        diagonal, matrices = self._assemble_penalty(output)
        return SparseInverse(sum(matrices, design.matrix.T @ (sp.diags_array(weights) @ design.matrix)), diagonal)

    def _factorize_dual(self, output: int) -> Preconditioner:
        """Woodbury over the rows."""
        design, weights = self._select_active_rows(output)
        diagonal, matrices = self._assemble_penalty(output)
        diagonal = np.maximum(diagonal, _MIN_WOODBURY_CURVATURE * self._data_diagonal[output])
        if matrices:
            inverse = SparseInverse(sum(matrices[1:], matrices[0]), diagonal)
            kernel = inverse.compute_kernel(design)
            solve = invert_by_woodbury([design], weights, lambda residual: inverse(residual[0])[None], kernel)
        else:
            kernel = design.compute_kernel(1 / diagonal)
            solve = invert_by_woodbury([design], weights, partial(np.multiply, 1 / diagonal), kernel)
        return lambda residual: solve(residual[None])[0]

    def _select_active_rows(self, output: int) -> tuple[Design, Array]:
        """Return the output's design and diagonal of D, without any row of zero curvature."""
        design, weights = self._weighted_designs[output]
        if weights.all():
            return design, weights
        return design.select_rows(np.flatnonzero(weights)), weights[weights > 0]

    def _assemble_penalty(self, output: int) -> tuple[Array, list[AnyMatrix]]:
        """Return the output's Σ Aᵀ·J·A + diag(damping) as a diagonal and a list of matrices to add to it."""
        diagonal = self.damping.copy()
        matrices = []
        for operator, curvature in self.terms:
            weights = curvature.diagonal[output]
            is_grouped = self.risk.output_count == 1 and isinstance(curvature, GroupCurvature)
            if is_coordinate_selection(operator) and not is_grouped:
                diagonal += operator.adjoint(weights[None])[0]
            elif is_grouped or operator.is_sparse:
                middle = curvature.to_matrix() if is_grouped else sp.diags_array(weights, format="csr")
                matrices.append(operator.matrix.T @ (middle @ operator.matrix))
            else:
                active = np.flatnonzero(weights > 0)
                root = operator.matrix[active] * np.sqrt(weights[active, None])
                matrices.append(root.T @ root)
        return diagonal, matrices


def _estimate_cholesky_seconds(size: float) -> float:
    return (
        inf
        if describe_memory_shortfall(32.0 * size**2)
        else size**2 * (size * FLOP_SECONDS / 2 + 20 * DENSE_ENTRY_SECONDS)
    )


def compute_joint_gram(risk: Risk, loss_hessian: LossHessian, designs: Sequence[Design] | None = None) -> Array:
    """Return Xᵀ·D·X for X = block_diag(designs). `designs` defaults to `risk.output_designs`."""
    designs = risk.output_designs if designs is None else designs
    outputs = zip(designs, risk.output_slices, strict=True)
    grams = [loss_hessian.compute_gram(design, cells) for design, cells in outputs]
    if len(grams) == 1:
        return grams[0]
    matrix: Array = scipy.linalg.block_diag(*grams)
    if loss_hessian.coupling is None:
        return matrix
    # Outputs are ordered by class, then by task. The classes of one task share their rows.
    task_count = len(designs) // len(loss_hessian.coupling)
    starts = np.cumsum([0, *map(len, grams)])
    for task in range(task_count):
        coupling = loss_hessian.coupling[:, risk.output_slices[task], None]
        columns = np.concatenate([np.arange(*starts[t : t + 2]) for t in range(task, len(designs), task_count)])
        for chunk in iter_chunks(coupling.shape[1], len(columns)):
            classes = zip(designs[task::task_count], coupling, strict=True)
            root = np.hstack([scale[chunk] * to_dense(design.select_rows(chunk).matrix) for design, scale in classes])
            matrix[np.ix_(columns, columns) if task_count > 1 else ...] -= root.T @ root
    return matrix


def compute_penalty_hessian(matrix: AnyMatrix, curvature: Curvature) -> Array:
    """Return Aᵀ·J·A over the concatenated coefficients of all outputs, for A = `matrix` and J = `curvature`."""
    if (output_count := len(curvature.diagonal)) > 1:
        matrix = sp.kron(sp.eye_array(output_count), sp.csr_array(matrix), format="csr")
    return to_dense(matrix.T @ (curvature.to_matrix() @ matrix))


def compute_penalty_diagonal(operator: Operator, weights: Array) -> Array:
    """Return the diagonal of Aᵀ·diag(w)·A for each row w of `weights`. It is an estimate unless A is sparse."""
    if is_coordinate_selection(operator):
        return operator.adjoint(weights)
    if operator.is_sparse:
        return np.asarray(weights @ operator.matrix**2)
    signs = draw_signs(_PROBE_COUNT, operator.shape[0])
    return np.asarray(np.outer(weights.mean(axis=1), np.mean(operator.adjoint(signs) ** 2, axis=0)))
