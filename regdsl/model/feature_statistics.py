"""What a fit keeps about its training features, so that reports can rank and draw variables without the data."""

from contextlib import suppress
from dataclasses import dataclass, field
from heapq import nlargest

import numpy as np

from regdsl.common.records import stored
from regdsl.data.dataset import Dataset
from regdsl.data.moments import compute_column_moments
from regdsl.data.variables import Variable
from regdsl_solvers.common.arrays import Array, Index, iter_chunks, to_dense

# The number of variables whose effects are drawn by default.
MAX_EFFECT_COUNT = 24
_HISTOGRAM_BIN_COUNT = 40
_MAX_SAMPLE_SIZE = 10_000
# A table with more columns than this gets histograms of its spline variables only.
_MAX_HISTOGRAM_COLUMNS = 200


@stored("feature_statistics")
@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    # The weighted moments of each feature over the rows with a known target.
    means: Array
    deviations: Array
    # The number of those rows in which a feature is not 0, or all of them for a plain number. None if distributed.
    row_counts: Index | None
    # For each variable of several features, the standard deviation of its contribution to each output.
    importances: dict[str, Array] = field(default_factory=dict)
    # For spline variables and a table's most important numeric ones, the counts and the edges of a histogram.
    histograms: dict[str, tuple[Index, Array]] = field(default_factory=dict)

    @classmethod
    def from_rows(cls, inputs: Dataset, data: Dataset, coef: Array) -> FeatureStatistics:
        """Describe `data`, which holds the features of `inputs`, under `coef`."""
        weights = data.row_weights
        rows = np.flatnonzero(weights)
        means, deviations = data.column_moments
        row_counts = np.full(len(means), len(rows))
        importances = {}
        for variable in data.compound_variables:
            block = data.X[:, variable.features]
            nonzero_counts = (weights > 0).astype(np.intp) @ (block != 0)
            is_number = np.isin(np.arange(block.shape[1]), 0 if variable.kind == "numeric" else ())
            row_counts[variable.features] = np.where(is_number, len(rows), nonzero_counts)
            own_coef = coef[:, variable.features]
            effects = (block @ own_coef[chunk].T for chunk in iter_chunks(len(coef), len(weights)))
            importances[variable.name] = np.concatenate([compute_column_moments(each, weights)[1] for each in effects])
        histograms = _compute_histograms(inputs, data, rows, np.linalg.norm(coef, axis=0) * deviations)
        return cls(means, deviations, row_counts, importances, histograms)

    @classmethod
    def from_moments(cls, data: Dataset, coef: Array) -> FeatureStatistics:
        """Describe rows of which `data` has only the means and variances. Array entries count as uncorrelated."""
        means, deviations = data.column_moments
        importances = {}
        for variable in data.compound_variables:
            own_coef = coef[:, variable.features]
            if variable.levels:  # the indicators are exclusive
                variances = own_coef**2 @ means[variable.features] - (own_coef @ means[variable.features]) ** 2
            else:
                variances = own_coef**2 @ deviations[variable.features] ** 2
            importances[variable.name] = np.sqrt(np.maximum(variances, 0))
        return cls(means, deviations, None, importances)

    def compute_importances(self, variables: tuple[Variable, ...], coef: Array) -> Array:
        """Return the standard deviation of each variable's contribution, in the shape (outputs, variables)."""
        starts = np.minimum([variable.start for variable in variables], len(self.means) - 1)
        importances = np.abs(coef[:, starts]) * self.deviations[starts]
        for index, variable in enumerate(variables):
            if variable.name in self.importances:
                importances[:, index] = self.importances[variable.name]
        return np.asarray(importances)


def _compute_histograms(inputs: Dataset, data: Dataset, rows: Index, sizes: Array) -> dict[str, tuple[Index, Array]]:
    """Describe every spline variable and, from a sample of `rows`, a table's numeric variables of largest `sizes`."""
    samples = [(variable, rows) for variable in data.compound_variables if variable.kind == "spline"]
    if inputs.columns is not None and len(inputs.columns.names) <= _MAX_HISTOGRAM_COLUMNS:
        numeric = [variable for variable in data.variables if variable.kind == "numeric"]
        sample = np.random.default_rng(0).choice(rows, min(len(rows), _MAX_SAMPLE_SIZE), replace=False)
        samples += [(each, sample) for each in nlargest(MAX_EFFECT_COUNT, numeric, key=lambda each: sizes[each.start])]
    histograms: dict[str, tuple[Index, Array]] = {}
    for variable, own_rows in samples:
        source = variable.start if data.encoding is None else data.encoding.sources[variable.name]
        X = inputs.X
        values = X[own_rows, source] if isinstance(X, np.ndarray) else to_dense(X[:, [source]])[own_rows]
        with suppress(ValueError):  # the values differ by rounding only
            known = values[~np.isnan(values)]
            limits = None if variable.kind == "spline" else _round_range(known)  # a spline's knots hold them anyway
            histograms[variable.name] = np.histogram(known, _HISTOGRAM_BIN_COUNT, limits)
    return histograms


def _round_range(values: Array) -> tuple[float, float]:
    """Return limits around `values` at two digits of their span, so that the model does not hold the extreme rows."""
    step = 10 ** (np.floor(np.log10(np.ptp(values) or 1.0)) - 1)
    low = min(np.floor(values.min() / step) * step, values.min())
    return float(low), float(max(np.ceil(values.max() / step) * step, values.max()))
