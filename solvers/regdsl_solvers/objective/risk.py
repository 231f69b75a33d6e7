"""The empirical risk: a weighted sum of losses over cells.

A cell is a (row, output) combination. Arrays over cells are flat, output after output. Coefficients have one row per
output.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask, divide_safely, dot, find_index, to_dense
from regdsl_solvers.linalg.design import Design, ProductDesign
from regdsl_solvers.objective.losses import Cells, Expansion, Loss, LossHessian, WeightedLoss

__all__ = ["MIN_COLUMN_NORM", "LossHessian", "Risk"]

# A column below this fraction of the typical norm may be only rounding error.
_MIN_RELATIVE_NORM = 1e-13
# Columns whose norms differ by more than this factor are ill-scaled.
_MAX_NORM_RATIO = 1e7
# A column whose range in this many rows is below this fraction of its values is nearly constant.
_SAMPLE_SIZE = 24
_MIN_RELATIVE_RANGE = 1e-3
# The squares of a smaller column underflow.
MIN_COLUMN_NORM = 1e-145
# From this many tasks, up to these entries per task and in all, one block-diagonal matrix serves all tasks.
_MIN_BATCHED_TASKS = 8
_MAX_SMALL_TASK_ENTRIES = 8000
_MAX_BLOCK_DIAGONAL_ENTRIES = 4_000_000


@dataclass(frozen=True, eq=False)
class Risk:
    """Σ weights·loss(y, predictions + offset). `y`, `weights` and `offset` have one entry per cell."""

    design: Design
    loss: Loss
    y: Array
    weights: Array
    offset: Array
    output_count: int = 1
    # Each output's rows of the design, or None if every output uses all rows.
    row_spans: tuple[slice, ...] | None = None
    # The index of the design's column of ones, if it has one.
    intercept: int | None = None
    # Whether the columns are combinations of the data's, so that a tiny one may be only rounding error.
    is_derived: bool = False
    # For each output, the sample weight that `weights` were divided by, or None for 1.
    weight_totals: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the coefficients."""
        return self.output_count, self.design.shape[1]

    @property
    def product_cost(self) -> float:
        """The approximate number of multiplications in one prediction."""
        return self.design.product_cost * len(self.y) / max(self.design.shape[0], 1)

    @cached_property
    def output_designs(self) -> list[Design]:
        """The design restricted to each output's rows."""
        if self.row_spans is None:
            return [self.design] * self.output_count
        return [self.design.select_rows(span) for span in self.row_spans]

    @cached_property
    def output_slices(self) -> list[slice]:
        """Each output's cells."""
        spans = self.row_spans or [slice(0, self.design.shape[0])] * self.output_count
        sizes = [span.stop - span.start for span in spans]
        return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]

    @cached_property
    def has_small_tasks(self) -> bool:
        """Whether the outputs have their own rows, and a call for each would cost more than its product."""
        if self.row_spans is None or self.output_count < _MIN_BATCHED_TASKS or isinstance(self.design, ProductDesign):
            return False
        entry_count = self.design.entry_count * len(self.y) / max(self.design.shape[0], 1)
        return entry_count <= min(_MAX_SMALL_TASK_ENTRIES * self.output_count, _MAX_BLOCK_DIAGONAL_ENTRIES)

    @cached_property
    def _block_design(self) -> Design:
        """The design of all outputs' concatenated coefficients."""
        assert self.row_spans is not None
        return self.design.arrange_diagonally(self.row_spans)

    @cached_property
    def _base_risk(self) -> Risk:
        """The risk over the base of a `ProductDesign`, so that its operator is applied once for all tasks."""
        assert isinstance(self.design, ProductDesign)
        return self.with_design(self.design.base)

    def predict(self, coefficients: Array) -> Array:
        """Return the cells' predictions without the offset. Leading axes of the coefficients are a batch."""
        batch = coefficients.shape[:-2]
        stack = coefficients.reshape(prod(batch), *self.shape)
        if self.row_spans is None:
            return self.design.apply(stack.reshape(len(stack) * self.output_count, self.shape[1])).reshape(*batch, -1)
        if self.has_small_tasks:
            return self._block_design.apply(stack.reshape(len(stack), prod(self.shape))).reshape(*batch, -1)
        if isinstance(self.design, ProductDesign):
            rows = self.design.operator.apply(stack.reshape(-1, self.shape[1]))
            return self._base_risk.predict(rows.reshape(*batch, self.output_count, -1))
        return np.hstack([design.apply(stack[:, output]) for output, design in enumerate(self.output_designs)]).reshape(
            *batch, -1
        )

    def correlate(self, slopes: Array) -> Array:
        """Apply the adjoint of `predict`."""
        batch = slopes.shape[:-1]
        if self.row_spans is None:
            return self.design.adjoint(slopes.reshape(-1, self.design.shape[0])).reshape(*batch, *self.shape)
        if self.has_small_tasks:
            return self._block_design.adjoint(slopes.reshape(-1, len(self.y))).reshape(*batch, *self.shape)
        if isinstance(self.design, ProductDesign):
            rows = self._base_risk.correlate(slopes).reshape(-1, self.design.base.shape[1])
            return self.design.operator.adjoint(rows).reshape(*batch, *self.shape)
        stack = slopes.reshape(-1, len(self.y))
        sums = [
            design.adjoint(stack[:, cells])
            for design, cells in zip(self.output_designs, self.output_slices, strict=True)
        ]
        return np.stack(sums, axis=1).reshape(*batch, *self.shape)

    @cached_property
    def weighted_loss(self) -> WeightedLoss:
        """The risk as a function of predictions + offset."""
        return self.loss.bind(Cells(self.y, self.weights, self.output_slices, self.weight_totals))

    def value(self, predictions: Array) -> float:
        """Return the risk minus `saturated_loss`."""
        return self.weighted_loss.value(predictions + self.offset)

    def slopes(self, predictions: Array) -> Array:
        """Return the gradient of `value` with respect to `predictions`."""
        return self.weighted_loss.gradient(predictions + self.offset)

    def compute_hessian(self, predictions: Array) -> LossHessian:
        return self.weighted_loss.compute_hessian(predictions + self.offset)

    def expand(self, predictions: Array) -> Expansion:
        """Return `value`, `slopes` and `compute_hessian` together."""
        return self.weighted_loss.expand(predictions + self.offset)

    @cached_property
    def slope_range(self) -> tuple[Array, Array]:
        lower, upper = (
            np.where(self.weights > 0, end, 0.0) * self.weights for end in self.loss.derivative_range(self.y)
        )
        return lower, upper

    def conjugate(self, slopes: Array) -> float:
        """Return the conjugate of `value`, for `slopes` within `slope_range`."""
        conjugates = self.loss.conjugate(self.y, divide_safely(slopes, self.weights))
        return dot(self.weights, conjugates) - dot(slopes, self.offset)

    def bound_conjugate(self, predictions: Array, shrink: float) -> float:
        """Return an upper bound on the conjugate at shrink·slopes(predictions), for 0 ≤ shrink ≤ 1.

        The Fenchel-Young equality gives the conjugate at the gradient. It is convex, and at most 0 at 0.
        """
        conjugate = dot(predictions, self.slopes(predictions)) - self.value(predictions)
        return shrink * conjugate if np.isfinite(conjugate) else np.inf

    @cached_property
    def saturated_loss(self) -> float:
        return self.weighted_loss.saturated_value

    @cached_property
    def null_intercepts(self) -> Array:
        """Each output's prediction in the intercept-only model."""
        constants = [
            self.loss.fit_constant(self.y[cells], self.weights[cells], self.offset[cells])
            if self.weights[cells].any()
            else 0.0
            for cells in self.output_slices
        ]
        return np.array(constants)

    @cached_property
    def null_predictions(self) -> Array:
        """The predictions of the intercept-only model."""
        return np.repeat(self.null_intercepts, [cells.stop - cells.start for cells in self.output_slices])

    @cached_property
    def null_loss(self) -> float:
        return self.value(self.null_predictions)

    @cached_property
    def rounding_loss(self) -> float:
        """The risk that rounding alone leaves in a perfect fit."""
        return self.loss.compute_rounding_loss(self.y, self.weights)

    @cached_property
    def target_scale(self) -> float:
        """The mean absolute residual of the null model, or 1 if predictions are not in the units of y."""
        if not self.loss.has_target_units or not self.weights.any():
            return 1.0
        residuals = self.y - self.offset - (self.null_predictions if self.intercept is not None else 0)
        return dot(self.weights, np.abs(residuals)) / float(self.weights.sum()) or float(np.abs(self.y).max()) or 1.0

    @cached_property
    def start_predictions(self) -> Array:
        """The predictions at `start()`, which is the intercept-only model only if there is an intercept."""
        return self.null_predictions if self.intercept is not None else np.zeros(len(self.y))

    @cached_property
    def null_value(self) -> float:
        """The risk at `start()`."""
        return self.null_loss if self.intercept is not None else self.value(self.start_predictions)

    @cached_property
    def null_gradient(self) -> Array:
        """The gradient at `start()`. It must not be modified."""
        return self.correlate(self.slopes(self.start_predictions))

    @cached_property
    def exact_column_norms(self) -> Array:
        """The root mean square of each column, or 0 if its squares underflow."""
        row_weights = self.weights.reshape(-1, self.design.shape[0]).sum(axis=0)
        norms = np.sqrt(self.design.compute_gram_diagonal(row_weights / (row_weights.sum() or 1.0)))
        return np.where(norms > MIN_COLUMN_NORM, norms, 0.0)

    @cached_property
    def is_ill_scaled(self) -> bool:
        """Whether rounding error in one feature's coefficient or gradient can outweigh another feature's."""
        norms = np.delete(self.column_norms, [] if self.intercept is None else self.intercept)
        return bool(norms.max(initial=0) > _MAX_NORM_RATIO * norms.min(initial=np.inf))

    @cached_property
    def has_offset_column(self) -> bool:
        """Whether a dense column is nearly a nonzero constant in a sample of the rows of positive weight.

        Rounding then hides its variation. In a fold that was centered on all the rows, a held-out outlier causes that.
        """
        design = self.design
        while isinstance(design, ProductDesign):
            design = design.base
        rows = np.flatnonzero(self.weights[: design.shape[0]])
        if design.is_sparse or not len(rows):
            return False
        sample = to_dense(design.select_rows(rows[:: len(rows) // _SAMPLE_SIZE + 1]).matrix)
        ranges = np.ptp(sample, axis=0)
        return bool(((ranges > 0) & (ranges < _MIN_RELATIVE_RANGE * np.abs(sample[0]))).any())

    @cached_property
    def column_norms(self) -> Array:
        """The root mean square of each column, or a typical one for a column that may be only rounding error."""
        norms = self.exact_column_norms
        features = np.sort(np.delete(norms, [] if self.intercept is None else self.intercept))
        features = features[features > 0]
        typical = features[3 * (len(features) - 1) // 4] if len(features) else 1.0  # the upper quartile
        is_significant = (norms > _MIN_RELATIVE_NORM * typical) | (
            (np.arange(len(norms)) == self.intercept) & (norms > 0)
        )
        return np.where(is_significant, norms, typical)

    @cached_property
    def curvature_scale(self) -> Array:
        """The typical curvature along each column, for one output."""
        return self.column_norms**2 * (self.null_value or 1.0) / self.target_scale**2 / self.output_count

    @cached_property
    def has_shared_gram(self) -> bool:
        """Whether the risk is quadratic with one Hessian, `gram`, for all outputs."""
        if not self.loss.is_quadratic or self.row_spans is not None:
            return False
        weights = self.weights.reshape(self.output_count, -1)
        return bool((weights == weights[0]).all())

    @cached_property
    def gram(self) -> Array:
        """Xᵀ·diag(weights)·X under the first output's weights. It must not be modified."""
        return self.output_designs[0].compute_gram(self.weights[self.output_slices[0]])

    def is_cached(self, name: str) -> bool:
        return name in vars(self)

    def set_cached(self, **values: object) -> None:
        """Supply the values of cached properties that are known more cheaply from elsewhere."""
        vars(self).update(values)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Results shared by all problems on this risk, such as those of a regularization path."""
        return {}

    def start(self) -> Array:
        """Return the coefficients of the intercept-only model."""
        coefficients = np.zeros(self.shape)
        if self.intercept is not None:
            coefficients[:, self.intercept] = self.null_intercepts
        return coefficients

    def with_design(self, design: Design, intercept: int | None = None, *, is_derived: bool = True) -> Risk:
        """Return this risk over `design`, keeping the cached properties that do not depend on the design."""
        risk = replace(self, design=design, intercept=intercept, is_derived=is_derived)
        shared_names = (
            "output_slices",
            "weighted_loss",
            "slope_range",
            "saturated_loss",
            "null_intercepts",
            "null_predictions",
            "null_loss",
            "rounding_loss",
        )
        risk.set_cached(**{name: getattr(self, name) for name in shared_names if self.is_cached(name)})
        return risk

    def select_columns(self, indices: Index) -> Risk:
        """Return the risk of the coefficients at the increasing `indices`, with the others at zero."""
        return self.with_design(
            self.design.select_columns(indices), find_index(self.intercept, indices), is_derived=self.is_derived
        )

    def find_intercept_after(self, transformed_mask: Mask) -> int | None:
        """Return the intercept's index after a change of variables, or None if that transforms it."""
        return None if self.intercept is None or transformed_mask[self.intercept] else self.intercept

    def select_output(self, output: int) -> Risk:
        cells = self.output_slices[output]
        y, weights, offset = (values[cells] for values in (self.y, self.weights, self.offset))
        risk = replace(
            self,
            design=self.output_designs[output],
            y=y,
            weights=weights,
            offset=offset,
            output_count=1,
            row_spans=None,
            weight_totals=None if self.weight_totals is None else self.weight_totals[output : output + 1],
        )
        if self.is_cached("gram") and self.has_shared_gram:
            risk.set_cached(gram=self.gram)
        if self.row_spans is None:
            risk.set_cached(exact_column_norms=self.exact_column_norms)
        return risk
