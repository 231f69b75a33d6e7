"""The stored form of a fitted output code, which decodes margins into label predictions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from regdsl.common.records import stored
from regdsl.model.predictor import Predictor
from regdsl.structure.codes.inference import JointModel
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, iter_chunks

# Added to the count of each value of a constant label (the Jeffreys prior).
_PSEUDOCOUNT = 0.5


@stored("distinct_labels")
@dataclass(frozen=True, eq=False)
class DistinctLabels:
    """The labels that vary in training, without those that duplicate or negate an earlier one."""

    columns: Index
    # Per label: the index in `columns` of its representative.
    source: Index
    # Per label: +1 if it equals its representative, −1 if it negates it, 0 if it is constant.
    sign: Array
    # Per label: the smoothed log-odds if it is constant, else 0.
    constants: Array

    @classmethod
    def from_labels(cls, Y: Array) -> DistinctLabels:
        signs = np.nan_to_num(Y).astype(np.int8).T
        first_known = signs[np.arange(len(signs)), np.abs(signs).argmax(axis=1)]
        source = np.zeros(len(signs), dtype=np.intp)
        sign = np.zeros(len(signs))
        columns: list[int] = []
        index_by_pattern: dict[bytes, int] = {}
        positives, negatives = np.count_nonzero(signs > 0, axis=1), np.count_nonzero(signs < 0, axis=1)
        for label in np.flatnonzero(positives * negatives).tolist():
            source[label] = index_by_pattern.setdefault((signs[label] * first_known[label]).tobytes(), len(columns))
            if source[label] == len(columns):
                columns.append(label)
            sign[label] = first_known[label] * first_known[columns[source[label]]]
        constants = np.where(sign == 0, np.log((positives + _PSEUDOCOUNT) / (negatives + _PSEUDOCOUNT)), 0.0)
        return cls(np.array(columns, dtype=np.intp), source, sign, constants)

    def expand_columns(self, values: Array) -> Array:
        """Map one column per distinct label to one per label, with zeros for constant labels."""
        return values[:, self.source] * self.sign


def compute_calibration_basis(log_odds: Array) -> Array:
    """Return two increasing, odd functions of `log_odds` along a new last axis: the identity and arcsinh."""
    return np.stack([log_odds, np.arcsinh(log_odds)], axis=-1)


@stored("code_decoder")
@dataclass(frozen=True, eq=False)
class CodeDecoder:
    """Combines the label classifiers with the predicted variates. The arrays index the distinct labels."""

    labels: DistinctLabels
    # A classifier's log-odds are slope·margin + shift.
    slopes: Array
    shifts: Array
    # One direction per row, and the model that predicts code·y.
    code: Array
    variates: Predictor
    # Per variate: the weight of the Gaussian potentials divided by its variance.
    precisions: Array
    exact: bool
    # The coefficients of `compute_calibration_basis` that calibrate the decoded log-odds.
    softening: Array
    # The arguments of `JointModel`. Model files of format 1 lack them.
    thresholds: Array | float = 0.5
    allow_empty: bool = True

    def compute_log_odds(self, X: AnyMatrix, margins: Array) -> Array:
        def infer(joint: JointModel) -> Array:
            return compute_calibration_basis(joint.compute_log_odds(exact=self.exact)) @ self.softening

        return self._decode(X, margins, infer)

    def compute_decisions(self, X: AnyMatrix, margins: Array) -> Array:
        return self._decode(
            X, margins, lambda joint: joint.compute_decisions(exact=self.exact, allow_empty=self.allow_empty)
        )

    def _decode(self, X: AnyMatrix, margins: Array, infer: Callable[[JointModel], Array]) -> Array:
        result = np.empty_like(margins)
        for chunk in iter_chunks(len(margins), max(margins.shape[1], len(self.code))):
            log_odds = margins[chunk, self.labels.columns] * self.slopes + self.shifts
            variates = self.variates.compute_margins(X[chunk])
            joint = JointModel.from_predictions(log_odds, variates, self.code, self.precisions, self.thresholds)
            result[chunk] = self.labels.expand_columns(infer(joint)) + self.labels.constants
        return result
