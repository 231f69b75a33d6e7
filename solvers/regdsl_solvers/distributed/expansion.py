"""The second-order expansion of a risk, and the small least-squares risk that equals it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, dot, find_index
from regdsl_solvers.common.counters import count_operations, record_operation
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.moments import SyntheticRows, compress_damped_moments, compress_moments
from regdsl_solvers.objective.losses import Squared
from regdsl_solvers.objective.risk import Risk


@dataclass(frozen=True, eq=False)
class Expansion:
    """The risk to second order around `point`."""

    point: Array
    # The risk above the saturated loss, for each row of `point`.
    values: Array
    saturated_loss: float
    gradient: Array
    # The Hessian is known on these columns only: one matrix for each row of `point`, or one for all.
    columns: Index
    hessians: Array

    @property
    def value(self) -> float:
        return float(self.values.sum())

    def apply_hessian(self, step: Array) -> Array:
        """Return the change in the gradient on `columns`, for a `step` that is 0 elsewhere."""
        change = np.zeros(step.shape)
        change[:, self.columns] = (self.hessians @ step[:, self.columns, None])[..., 0]
        return change

    def predict_change(self, point: Array) -> float:
        """Return the expansion's value at `point` minus its value at `self.point`."""
        step = point - self.point
        return dot(self.gradient + self.apply_hessian(step) / 2, step)

    def recenter(self, point: Array) -> Expansion:
        """Return the same quadratic, expanded around `point`."""
        step = point - self.point
        gradient_change = self.apply_hessian(step)
        values = self.values + np.sum((self.gradient + gradient_change / 2) * step, axis=1)
        return replace(self, point=point, values=np.maximum(values, 0), gradient=self.gradient + gradient_change)

    def create_exact_risk(self, intercept: int | None) -> Risk | None:
        """Return a least-squares risk on `columns` that equals the expansion, or None if it would lose digits."""
        intercept = find_index(intercept, self.columns)
        parts = []
        for gram, products, squares in self._iter_moments():
            if (rows := compress_moments(gram, products, squares, intercept)) is None:
                return None
            parts.append(rows)
        return self._create_risk(parts, intercept)

    def create_damped_risk(self, intercept: int | None, damping: Array) -> Risk:
        """Return a least-squares risk on `columns` with the expansion's gradient, and its Hessian + diag(damping)."""
        intercept = find_index(intercept, self.columns)
        parts = [
            compress_damped_moments(gram, damping[self.columns], products, squares, intercept)
            for gram, products, squares in self._iter_moments()
        ]
        return self._create_risk(parts, intercept)

    def _iter_moments(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield, for each Hessian, the moments of the least-squares problem whose variable is the step."""
        count = len(self.hessians)
        products = np.split(-self.gradient[:, self.columns], count)
        return zip(self.hessians, products, np.split(2 * self.values, count), strict=True)

    def _create_risk(self, parts: Sequence[SyntheticRows], intercept: int | None) -> Risk:
        points = np.split(self.point[:, self.columns], len(parts))
        y = np.concatenate(
            [(rows.targets + point @ rows.X.T).ravel() for rows, point in zip(parts, points, strict=True)]
        )
        weights = np.concatenate([np.full(rows.targets.size, rows.row_weight) for rows in parts])
        row_count = len(parts[0].X)
        row_spans = tuple(slice(index * row_count, (index + 1) * row_count) for index in range(len(parts)))
        design = ExplicitDesign(np.concatenate([rows.X for rows in parts]))
        offset = np.zeros(len(y))
        return Risk(design, Squared(), y, weights, offset, len(self.point), row_spans if parts[1:] else None, intercept)


@contextmanager
def count_factorizations_only() -> Iterator[None]:
    """Discard the passes and solves inside the block, which works on synthetic rows and not on the data."""
    with count_operations() as counts:
        yield
    record_operation("factorizations", counts["factorizations"])
