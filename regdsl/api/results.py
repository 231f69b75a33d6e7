"""The results of `fit` and `path`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from regdsl.api.model_check import check_fit
from regdsl.common.errors import Error
from regdsl.common.predicates import check_in_memory, is_distributed
from regdsl.common.records import stored
from regdsl.data.frames.dataframes import get_series_name
from regdsl.data.target import convert_to_float
from regdsl.io.model_file import read_model, write_model
from regdsl.model.baseline import BaselineHazard
from regdsl.model.held_out import HeldOut
from regdsl.model.records import FitRecord, PathRecord
from regdsl_solvers.common.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FRAME_BACKENDS = ("pandas", "polars", "pyarrow")
# The directory of a POSIX or Windows absolute path in `file("...")`.
_ABSOLUTE_DIRECTORY = re.compile(r'(?<=file\(")(?=[/\\]|[A-Za-z]:)(?:[^"\\]|\\.)*(?:/|\\\\)')


def _support_dask[Method: Callable[..., np.ndarray]](method: Method) -> Method:
    """Let a prediction method accept a Dask collection, for which it returns a lazy Dask array."""

    @wraps(method)
    def predict(fit: Fit, X: Any, task: Any = None, offset: Any = None) -> Any:
        if not is_distributed(X):
            return method(fit, X, task, offset)
        from regdsl.api.distributed_prediction import predict_lazily

        return predict_lazily(fit, predict, X, task, offset)

    return cast(Method, predict)


@stored("fit")
@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitRecord):
    """A fitted model with its optimality certificate. `fit` and `load` return it.

    Attributes
    ----------
    spec : str
        The spec's text, with the chosen hyperparameter values in place.
    solver : str
        The name of the solver that produced the solution.
    objective : float
        The objective value at the solution.
    gap : float or None
        The relative duality gap: an upper bound on the objective's relative distance from the optimum. None only under
        a custom term.
    converged : bool
        Whether the fit reached `tol`.
    iterations : int
        The iteration count, in the solver's own unit.
    shape : tuple of int
        The numbers of training rows and of features.
    learned : bool
        Whether structure and coefficients were learned alternately. `gap` then refers to the last convex step.
    chosen : dict of str to float or str
        The value that cross-validation chose for each hyperparameter.
    cv : dict of str to Curve
        The validation curve of each hyperparameter.
    structure : dict of str to object
        What the terms produced, such as "Pw", "task_covariance", "task_graph", "shared_directions", "reduction" or
        "code".
    notes : tuple of str
        The solvers that failed before `solver`, and whether the model is null or has unidentified directions.
    stats : Stats or None
        Operation counts and the termination reason. None for a model file of format 1.
    labeled_row_count : int or None
        The number of training rows with a known target. None for a model file of format 1.
    has_offset : bool
        Whether the model was fitted with an offset, and so requires one to predict.
    """

    @_support_dask
    def decision_function(self, X: Any, task: Any = None, offset: Any = None) -> Array:
        """Return the linear predictor. Under an output code, return each label's log-odds.

        Parameters
        ----------
        X, task, offset
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_columns)
            One column per class, label or output, if there are several.
        """
        return self._restore_target_shape(self.predictor.compute_scores(*self._compute_margins(X, task, offset)))

    @_support_dask
    def predict(self, X: Any, task: Any = None, offset: Any = None) -> np.ndarray:
        """Predict numbers, classes or labels.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_rows, n_columns)
            A frame's columns are matched by name, as are the keys of a list of dicts, one dict or a dict of columns.
        task : array-like of shape (n_rows,) or scalar, optional
            Required if the model was fitted with tasks. An unseen task gets the mean of all tasks' models, with a
            `DataWarning`.
        offset : array-like or float, optional
            Added to the linear predictor. Required if the model was fitted with an offset.

        Returns
        -------
        ndarray
            Predictions in the form of the training `y`. For a Dask `X`, a lazy Dask array.
        """
        target = self.predictor.target
        predictions = self.predictor.compute_predictions(*self._compute_margins(X, task, offset))
        if target.classes is None:
            return self._restore_target_shape(predictions)
        if target.kind == "multiclass":
            return np.asarray(target.classes[predictions.argmax(axis=1)])
        return np.asarray(target.classes[self._restore_target_shape(predictions > 0).astype(np.intp)])

    @_support_dask
    def predict_proba(self, X: Any, task: Any = None, offset: Any = None) -> Array:
        """Predict class probabilities. The hinge loss has none without an output code.

        Parameters
        ----------
        X, task, offset
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes) or (n_rows, n_labels)
            One column per class in sort order, or the probability of each label of a multi-label model.
        """
        probabilities = self.predictor.compute_probabilities(*self._compute_margins(X, task, offset))
        is_binary = self.predictor.target.kind == "binary"
        return np.hstack([1 - probabilities, probabilities]) if is_binary else probabilities

    @property
    def baseline_hazards(self) -> tuple[BaselineHazard, ...]:
        """Under `loss cox`, each task's `times`, `survival` and `log_cumulative_hazards` at the linear predictor 0."""
        return self.predictor.baselines

    def predict_survival(self, X: Any, times: Any, task: Any = None, offset: Any = None) -> Array:
        """Predict survival curves under `loss cox`.

        Parameters
        ----------
        X, task, offset
            As in `predict`, but in memory. Each task has its own baseline hazard.
        times : array-like of shape (n_times,)
            The curves are constant after the last event in the training rows.

        Returns
        -------
        ndarray of shape (n_rows, n_times)
            The probability of no event up to and including each time.
        """
        if not self.predictor.baselines:
            raise Error(f"the {self.predictor.loss} loss gives no survival curves; use 'loss cox'")
        check_in_memory(X, times)
        times = np.atleast_1d(convert_to_float(times, "times"))
        if times.ndim != 1 or np.isnan(times).any():
            raise Error("times must be a list of numbers without NaN")
        X, task_indices, offset = self._encode_rows(X, task, offset)
        margins = self.predictor.compute_margins(X, task_indices, offset)
        return self.predictor.compute_survival(margins, task_indices, times)

    def score(
        self, X: Any, y: Any, task: Any = None, sample_weight: Any = None, offset: Any = None, metric: str | None = None
    ) -> float:
        """Return a metric of the predictions for `X`.

        Parameters
        ----------
        X, task, offset
            As in `predict`.
        y : array-like
            The true targets, in the form of the training `y`. Unknown (NaN) entries are ignored.
        sample_weight : array-like of shape (n_rows,), optional
            The weight of each row.
        metric : str, optional
            A value of the option `metric`. The default is accuracy for classes, subset accuracy for multi-label
            targets, concordance under `cox`, the explained fraction of the deviance (D²) under `gamma`, `tweedie`,
            `negative_binomial` and `binomial`, and otherwise R².
        """
        if not is_distributed(X):
            measure = self.get_metric(metric)
            return measure(*self.predict_with_truth(X, y, task, sample_weight, offset, measure))
        from regdsl.api.distributed_prediction import score

        return score(self, X, y, task, sample_weight, offset, self.metric_name if metric is None else metric)

    def add_task(
        self, X: Any, y: Any, task: Any, sample_weight: Any = None, offset: Any = None, strength: float = 1.0
    ) -> Fit:
        """Return this multi-task model with further tasks, each fitted under the prior that the known tasks imply.

        The known tasks' rows are not needed, and their coefficients do not change.

        Parameters
        ----------
        X, y, sample_weight, offset
            The rows of the new tasks, as in `score`.
        task : scalar or array-like of shape (n_rows,)
            The name of the new task, or that of each row's.
        strength : float, default 1.0
            Multiplies the prior's precision. Above 1, a new task stays closer to the mean of the known tasks.

        Raises
        ------
        Error
            If the model has fewer than two tasks, already has one of these, or has a `require` statement.
        """
        from regdsl.api.new_tasks import add_tasks

        return add_tasks(self, X, y, task, sample_weight, offset, strength)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model atomically, as a zip archive of JSON and plain arrays that `load` reads.

        The file holds column names, levels and vocabularies, and for a kernel model training rows. An absolute path in
        the spec's `file(...)` is reduced to its file name.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.
        """
        write_model(replace(self, spec=_ABSOLUTE_DIRECTORY.sub("", self.spec)), path, check_fit)

    def coef_table(self, backend: str | None = None) -> Any:
        """Return a data frame with a row for each feature, and a last one for the intercept.

        The columns are `feature`, `coef`, `variable`, `row_count` (the labeled rows that have the level, word or basis
        function), `importance` (as in `importances`, so the same for all features of a variable) and, under a log link,
        `exp_coef`. With several outputs the rows repeat for each, which a first column `output` names.

        Parameters
        ----------
        backend : {"pandas", "polars", "pyarrow"}, optional
            The library of the frame; by default pandas if it is installed, and otherwise polars.
        """
        import narwhals as nw

        from regdsl.reporting.contributions import create_coefficient_columns

        available = [name for name in _FRAME_BACKENDS if find_spec(name)]
        if backend not in (None, *available):
            raise Error(f"backend must be None or one of the installed {', '.join(available)}, got {backend!r}")
        columns = {name: values.tolist() for name, values in create_coefficient_columns(self).items()}
        return nw.from_dict(columns, backend=cast(Any, backend or available[0])).to_native()

    def summary(self) -> str:
        """Return the objective, certificate, hyperparameters and most important variables, as `print` shows them."""
        from regdsl.reporting.summary import format_summary

        return format_summary(self)

    def plot(self, what: str = "coef", shape: Any = None, variables: Sequence[str] | None = None) -> Figure:
        """Return a matplotlib figure, without using pyplot.

        Parameters
        ----------
        what : str
            "coef" for the coefficients, or after `denoise` the data and the fit; "cv" for the validation curves;
            "importance" for the variables' contributions; "effects" for a panel of each variable's effect;
            "survival" for survival curves; or the key of a matrix or graph in `structure`.
        shape : tuple of int or Boolean array, optional
            The row-major shape in which to draw the coefficients, or a mask whose true pixels they are. By default it
            is inferred from the spec.
        variables : sequence of str, optional
            The variables of "effects"; by default the most important ones.
        """
        from regdsl.reporting.plots import plot_fit

        return plot_fit(self, what, shape, variables)

    def report(
        self, path: str | PathLike[str], X: Any = None, y: Any = None, task: Any = None, sample_weight: Any = None,
        offset: Any = None,
    ) -> None:  # fmt: skip
        """Write the summary, the plots and the coefficient table as one self-contained HTML page without scripts.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.
        X, y, task, sample_weight, offset : optional
            Held-out rows, as in `score` but in memory. With them the page has scores and diagnostics too.
        """
        from regdsl.reporting.report import write_report

        if (X is None) != (y is None):
            raise Error("the diagnostics of a report need both X and y of the held-out rows")
        check_in_memory(X)
        data = None if X is None else self.bind_rows(X, y, task, sample_weight, offset)
        held_out = None if data is None else HeldOut.from_predictor(self.predictor, data)
        write_report(self, path, held_out, get_series_name(y) or "y")

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from regdsl.reporting.report import render_html_summary

        return render_html_summary(self)

    def _restore_target_shape(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0] if values.shape[1] == 1 and not self.predictor.target.is_matrix else values


def load(path: str | PathLike[str]) -> Fit:
    """Read a model file. Loading runs no code from the file.

    Parameters
    ----------
    path : str or path-like
        A file that `Fit.save` wrote.

    Returns
    -------
    Fit
        A model that predicts, prints and plots without the spec's inputs.

    Raises
    ------
    Error
        If the file is missing or damaged, or has a newer format.
    """
    if not isinstance(model := read_model(path, check_fit), Fit):
        raise Error(f"{path} is not a regdsl model file")
    return model


@dataclass(frozen=True, eq=False)
class Path(PathRecord):
    """A regularization path: one fit per strength λ of a term. `path` returns it.

    Attributes
    ----------
    strengths : ndarray of shape (n_strengths,)
        The values of λ.
    coefs : ndarray of shape (n_strengths, n_features) or (n_strengths, n_outputs, n_features)
        The coefficients of each fit.
    intercepts : ndarray of shape (n_strengths,) or (n_strengths, n_outputs)
        The intercepts of each fit.
    objectives, gaps : ndarray of shape (n_strengths,)
        The objective value and the relative duality gap of each fit.
    converged : bool
        Whether every fit reached `tol`.
    solver : str
        The name of the solver at the smallest strength.
    stats : Stats
        Operation counts and the termination reason of the whole path.
    feature_names : tuple of str or None
        The name of each feature, if X had column names.
    """

    def plot(self) -> Figure:
        """Return a matplotlib figure of each coefficient against the strength."""
        from regdsl.reporting.plots import plot_path

        return plot_path(self)
