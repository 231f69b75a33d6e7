"""Arranges the known values of Y as the weighted cells of a risk."""

from functools import cached_property

import numpy as np

from regdsl.data.class_weights import compute_balanced_weights
from regdsl.data.dataset import Dataset
from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.linalg.design import Design
from regdsl_solvers.objective.losses import Cells, Loss, WeightedLoss
from regdsl_solvers.objective.risk import Risk


class Observations:
    """The targets, weights and offsets of all cells, with the rows sorted by task.

    Attributes
    ----------
    empty_outputs : tuple of int
        The outputs that have no known value.
    constant_outputs : dict
        Under `free_intercepts`, the outputs whose intercept would be unbounded, each with the constant it gets instead.
    """

    def __init__(
        self, data: Dataset, loss: Loss, task_weight: str, *, free_intercepts: bool, class_weight: str = "none"
    ) -> None:
        self._loss = loss
        self._row_order: Index | None = None
        self._row_spans: tuple[slice, ...] | None = None
        row_count, column_count = data.Y.shape
        task_sizes = np.array([row_count])
        if data.task is not None:
            if (np.diff(data.task) < 0).any():
                self._row_order = np.argsort(data.task, kind="stable")
            task_sizes = np.bincount(data.task, minlength=data.target.task_count)
            ends = np.cumsum(task_sizes).tolist()
            self._row_spans = tuple(map(slice, [0, *ends[:-1]], ends, strict=True)) * column_count
        self._output_count = column_count * len(task_sizes)
        output_of_cell = np.repeat(np.arange(self._output_count), np.tile(task_sizes, column_count))

        y = self.sort_by_task(data.Y).T.ravel()
        weights = np.where(np.isnan(y), 0.0, np.tile(self.sort_by_task(data.weights), column_count))
        if class_weight == "balanced":
            weights = self.sort_by_task(compute_balanced_weights(data)).T.ravel()
        self._y = np.where(weights > 0, y, 1.0 if loss.classifies else 0.0)
        self._offset = np.zeros(len(y)) if data.offset is None else self.sort_by_task(data.offset).T.ravel()

        def sum_by_output(values: Array) -> Array:
            return np.bincount(output_of_cell, values, self._output_count)

        totals = sum_by_output(weights)
        self.empty_outputs: tuple[int, ...] = tuple(np.flatnonzero(totals == 0).tolist())
        self.constant_outputs: dict[int, float] = {}
        if free_intercepts:
            has_positive = sum_by_output(weights * (self._y > 0)) > 0
            has_below_one = sum_by_output(weights * (self._y < 1)) > 0
            for output in np.flatnonzero(loss.has_unbounded_intercept(has_positive, has_below_one)).tolist():
                cells = output_of_cell == output
                count = max(float(totals[output]), int(np.count_nonzero(weights[cells])))
                self.constant_outputs[output] = loss.fit_smoothed_constant(count, has_positive[output])
                weights[cells] = 0
        if task_weight == "rows":
            totals = np.full(len(totals), totals.sum() / (np.count_nonzero(totals) or 1))
        self._weight_totals = np.where(totals > 0, totals, 1.0)
        self._weights: Array = weights / self._weight_totals[output_of_cell]
        self._total_weight = float(self._weights.sum())
        output_ends = np.cumsum(np.tile(task_sizes, column_count)).tolist()
        self._output_slices = tuple(map(slice, [0, *output_ends[:-1]], output_ends, strict=True))

    @cached_property
    def weighted_loss(self) -> WeightedLoss:
        return self._loss.bind(Cells(self._y, self._weights, self._output_slices, self._weight_totals))

    def arrange_cells(self, margins: Array) -> Array:
        """Return the cells' predictions with the offset. `margins` has the shape of Y and excludes the offset."""
        return np.asarray(self.sort_by_task(margins).T.ravel() + self._offset)

    def sort_by_task[Rows](self, rows: Rows) -> Rows:
        return rows if self._row_order is None else rows[self._row_order]  # type: ignore[index]

    def compute_mean_loss(self, margins: Array) -> float:
        """Return the half deviance of an average output. `margins` has the shape of Y and excludes the offset."""
        if not (self._total_weight and self.weighted_loss.is_informative):
            return np.nan
        total = self.weighted_loss.value(self.arrange_cells(margins))
        return total * self._loss.class_count / self._total_weight

    def create_risk(self, design: Design, intercept: int | None) -> Risk:
        cells = self._y, self._weights, self._offset
        return Risk(
            design,
            self._loss,
            *cells,
            self._output_count,
            self._row_spans,
            intercept,
            weight_totals=self._weight_totals,
        )
