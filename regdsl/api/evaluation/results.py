"""The result of `evaluate`."""

import json
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

from regdsl.common.errors import Error
from regdsl.model.evaluation import EvaluationRecord
from regdsl.reporting.tables import convert_to_json, tabulate_evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(EvaluationRecord):
    """The held-out scores of several specs on shared folds. `evaluate` returns it, and it prints as a table.

    Attributes
    ----------
    metric : str
        The name of the metric.
    higher_is_better : bool
        Whether the best score is the highest.
    scores : dict of str to ndarray of shape (n_folds,)
        Each spec's score on each fold. Where the folds are too small for a metric such as r2 or auc, these are
        jackknife pseudo-values, whose mean is the score of all held-out predictions together.
    baselines : dict of str to ndarray of shape (n_folds,)
        The same for "plain l2" and "null model".
    chosen : dict of str to list of dict
        The hyperparameter values that each model chose in each fold.
    folds : list of (ndarray, ndarray)
        The training rows and the held-out rows of each fold.
    learning_curve : LearningCurve or None
        The scores with fewer labels, if they were requested.
    """

    def table(self) -> str:
        """Return the mean scores, best first, and their paired differences from plain `l2` and from the best."""
        return str(tabulate_evaluation(self))

    def to_json(self) -> str:
        """Return one JSON object with the attributes but `folds`, and the means and differences. NaN is null."""
        names = self.ranking
        curve = self.learning_curve
        fields = {
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "scores": self.scores,
            "baselines": self.baselines,
            "ranking": names,
            "summary": {name: self.get_score(name)._asdict() for name in names},
            "difference_from_best": {name: self.get_difference(name, names[0])._asdict() for name in names},
            "difference_from_l2": {name: self.get_difference(name)._asdict() for name in names if self.baselines},
            "chosen": self.chosen,
            "learning_curve": curve and {"label_counts": curve.label_counts, "scores": curve.scores},
            "labels_needed": self.labels_needed,
        }
        return json.dumps(convert_to_json(fields))

    def plot(self, what: str | None = None) -> Figure:
        """Return a matplotlib figure, without using pyplot.

        Parameters
        ----------
        what : {"scores", "learning_curve"}, optional
            By default the learning curve if there is one, and otherwise the scores.
        """
        from regdsl.reporting.evaluation import collect_evaluation_plotters

        plotters = collect_evaluation_plotters(self)
        if what is not None and what not in plotters:
            raise Error(f"this evaluation has no plot {what!r}; available plots: {', '.join(plotters)}")
        return plotters[what or list(plotters)[-1]]()

    def report(self, path: str | PathLike[str]) -> None:
        """Write the table, the plots and each spec's held-out diagnostics as one HTML page without scripts.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.
        """
        from regdsl.reporting.report import write_evaluation_report

        write_evaluation_report(self, path)

    def __repr__(self) -> str:
        return self.table()
