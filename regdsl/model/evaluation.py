"""The fields of an evaluation, and the statistics that follow from them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.folds import Fold
from regdsl.model.curve import compute_standard_error
from regdsl.model.held_out import HeldOut
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import Array, Index

NULL_MODEL = "null model"
PLAIN_L2 = "plain l2"


class Estimate(NamedTuple):
    """A mean over the folds, and its standard error."""

    mean: float
    standard_error: float

    @classmethod
    def from_folds(cls, scores: Array) -> Estimate:
        """Leave out the folds whose score is NaN. A single fold has no standard error."""
        defined = scores[~np.isnan(scores)]
        mean = float(defined.mean()) if len(defined) else np.nan
        is_measurable = len(defined) > 1 and np.isfinite(mean)
        return cls(mean, float(compute_standard_error(defined)) if is_measurable else np.nan)


@dataclass(frozen=True, eq=False)
class LearningCurve:
    """The held-out scores as the number of labeled training rows grows.

    Attributes
    ----------
    label_counts : ndarray of shape (n_points,)
        The numbers of labeled training rows. The last is all of them, on average over the folds.
    scores : dict of str to ndarray of shape (n_folds, n_points)
        The scores of each spec and baseline. They are NaN where a spec cannot be fitted on so few labels.
    higher_is_better : bool
        Whether the best score is the highest.
    """

    label_counts: Index
    scores: dict[str, Array]
    higher_is_better: bool

    def find_label_count(self, name: str, score: float) -> int | None:
        """Return the number of labels from which on the mean score of `name` is at least as good as `score`.

        It is interpolated in the logarithm of the count. It is the first of `label_counts` if every point is as good,
        and None if the last is not.
        """
        means = np.array([Estimate.from_folds(column).mean for column in self.scores[name].T])
        leads = means - score if self.higher_is_better else score - means
        if not leads[-1] >= 0:
            return None
        first = int(np.flatnonzero(~(leads >= 0)).max(initial=-1)) + 1
        if first == 0 or not np.isfinite(leads[first - 1]):
            return int(self.label_counts[first])
        segment = slice(first - 1, first + 1)
        return round(float(np.exp(np.interp(0, leads[segment], np.log(self.label_counts[segment])))))


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationRecord:
    """`regdsl.api.evaluation.results.Evaluation` extends and documents these fields."""

    metric: str
    higher_is_better: bool
    scores: dict[str, Array]
    baselines: dict[str, Array]
    chosen: dict[str, list[dict[str, float | str]]]
    folds: list[Fold]
    learning_curve: LearningCurve | None
    held_out: dict[str, HeldOut]
    target_name: str = "y"

    @property
    def ranking(self) -> list[str]:
        """The names of the specs and the baselines, from the best mean score to the worst."""
        sign = -1 if self.higher_is_better else 1
        return sorted(self.scores | self.baselines, key=lambda name: sign * self.get_score(name).mean)

    @property
    def labels_needed(self) -> dict[str, int | None]:
        """With how many labels each spec scores as well as plain `l2` with all of them, or None if it never does.

        It is empty without a learning curve and baselines.
        """
        if self.learning_curve is None or not self.baselines:
            return {}
        score = self.get_score(PLAIN_L2).mean
        return {name: self.learning_curve.find_label_count(name, score) for name in self.scores}

    def get_score(self, name: str) -> Estimate:
        """Return the named tuple (mean, standard_error) of the scores of a spec or baseline."""
        return Estimate.from_folds(self._get_fold_scores(name))

    def get_difference(self, name: str, other: str = PLAIN_L2) -> Estimate:
        """Return the named tuple (mean, standard_error) of the scores of `name` minus those of `other`, by fold."""
        with np.errstate(invalid="ignore"):  # two infinite losses
            return Estimate.from_folds(self._get_fold_scores(name) - self._get_fold_scores(other))

    def _get_fold_scores(self, name: str) -> Array:
        if name not in (scores := self.scores | self.baselines):
            hint = did_you_mean(str(name), scores) or f"; the names are {', '.join(map(repr, scores))}"
            raise Error(f"the evaluation has no model {name!r}{hint}")
        return scores[name]
