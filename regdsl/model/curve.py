"""The cross-validation scores of one hyperparameter."""

from dataclasses import dataclass

import numpy as np

from regdsl.common.records import stored
from regdsl_solvers.common.arrays import Array


@stored("curve")
@dataclass(frozen=True, eq=False)
class Curve:
    """The validation scores of one hyperparameter's values.

    Attributes
    ----------
    values : ndarray of shape (n_values,)
        The values that were tried.
    fold_scores : ndarray of shape (n_folds, n_values)
        One row per fold. Under a pooled metric these are jackknife pseudo-values, whose mean is the pooled score.
    metric : str
        The name of the metric.
    higher_is_better : bool
        Whether the best score is the highest.
    """

    values: np.ndarray
    fold_scores: Array
    metric: str
    higher_is_better: bool

    @property
    def scores(self) -> Array:
        """The score of each value."""
        return np.asarray(self.fold_scores.mean(axis=0))

    @property
    def errors(self) -> Array:
        """The standard error of each score."""
        return compute_standard_error(self.fold_scores)

    @property
    def best_index(self) -> int:
        """The index of the best score; of equal scores, the first."""
        return int(np.argmin(np.nan_to_num(-self.scores if self.higher_is_better else self.scores, nan=np.inf)))


def compute_standard_error(fold_scores: Array) -> Array:
    """Return the standard error of the mean over the first axis."""
    return np.asarray(fold_scores.std(axis=0) / np.sqrt(max(len(fold_scores) - 1, 1)))
