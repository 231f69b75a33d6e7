"""Validates a model on saving and loading, so that a wrong field or shape is rejected there and not at a later use.

`check_fit` is the `validate` argument of `read_model` and `write_model`. Each check raises a `ValueError`.
"""

import numpy as np

from regdsl.data.target import Target
from regdsl.model.predictor import Predictor
from regdsl.model.records import FitRecord
from regdsl_grammar import parse
from regdsl_solvers.common.termination import Termination
from regdsl_solvers.objective.losses import get_loss_type

_TARGET_KINDS = ("regression", "binary", "multiclass", "multilabel", "survival")
_TRIAL_ROW_COUNT = 2


def check_fit(fit: FitRecord) -> None:
    """Check that the parts of a fit are consistent. Its `structure` has no fixed form, and no prediction reads it."""
    feature_count = fit.shape[1]
    _check_target(fit.predictor.target)
    _check_predictor(fit.predictor, feature_count)
    _require(fit.columns is None or fit.columns.feature_count == fit.input_count, "columns does not match shape")
    parse(fit.spec, "its spec")
    _require(fit.cv.keys() <= fit.chosen.keys(), "a tuning curve has no chosen value")
    _require(fit.stats is None or fit.stats.termination in Termination, "the termination reason is unknown")
    for curve in fit.cv.values():
        shapes_match = curve.values.ndim == 1 and curve.fold_scores.shape[1:] == curve.values.shape
        _require(shapes_match and curve.fold_scores.size > 0, "a tuning curve's scores do not match its values")
        _require(curve.fold_scores.dtype.kind == "f", "a tuning curve's scores are not numbers")
    _check_variables(fit)
    _check_trial_prediction(fit.predictor, fit.input_count)


def _check_variables(fit: FitRecord) -> None:
    feature_count = fit.shape[1]
    if (encoding := fit.predictor.encoding) is not None:
        stops = [0, *(variable.features.stop for variable in encoding.variables)]
        starts = [*(variable.start for variable in encoding.variables), feature_count]
        _require(starts == stops, "the variables do not match shape")
        _require(all(0 <= index < encoding.input_count for index in encoding.sources.values()), "an input is unknown")
        _require(encoding.known_values.keys() <= encoding.sources.keys(), "a variable with levels has no input")
    if (statistics := fit.feature_statistics) is not None:
        per_feature = statistics.means, statistics.deviations, statistics.row_counts
        is_matched = all(values is None or values.shape == (feature_count,) for values in per_feature)
        is_matched &= all(values.shape == fit.predictor.intercept.shape for values in statistics.importances.values())
        is_matched &= all(edges.shape == (len(counts) + 1,) for counts, edges in statistics.histograms.values())
        _require(is_matched, "the feature statistics do not match the coefficients")


def _check_target(target: Target) -> None:
    _require(target.kind in _TARGET_KINDS and target.columns, f"there is no target of the kind {target.kind!r}")
    classes_shape = {"regression": None, "survival": None, "multiclass": (len(target.columns),)}.get(target.kind, (2,))
    _require(getattr(target.classes, "shape", None) == classes_shape, "the classes do not match the target")
    has_one_column = target.kind != "multiclass" and not target.is_matrix
    _require(len(target.columns) == 1 or not has_one_column, "the columns do not match the target")
    _require(target.tasks is None or (target.tasks.ndim == 1 and len(target.tasks)), "the tasks are not a list")


def _check_predictor(predictor: Predictor, feature_count: int) -> None:
    is_survival = get_loss_type(predictor.loss).is_survival
    output_count = len(predictor.target.columns) * predictor.target.task_count
    _require(predictor.intercept.shape == (output_count,), f"expected {output_count} intercepts")
    _require(np.isfinite(predictor.intercept).all(), "an intercept is not finite")
    _require(is_survival == (predictor.target.kind == "survival"), "the loss does not match the target")
    _require(len(predictor.baselines) == (output_count if is_survival else 0), "the baselines do not match the outputs")
    for baseline in predictor.baselines:
        matches = baseline.times.ndim == 1 and baseline.log_cumulative_hazards.shape == baseline.times.shape
        _require(matches, "a baseline's hazards do not match its times")
    for coef in (predictor.coef, *(coef for _, coef in predictor.extras)):
        _require(coef.ndim == 2 and len(coef) == output_count, f"expected {output_count} rows of coefficients")
        _require(np.isfinite(coef).all(), "a coefficient is not finite")
    has_expected_width = predictor.kernel is not None or predictor.coef.shape[1] == feature_count
    _require(has_expected_width, f"expected {feature_count} coefficients per output")


def _check_trial_prediction(predictor: Predictor, feature_count: int) -> None:
    """Predict rows of zeros, which tests the shapes inside every feature map, decoder and rule set."""
    X = np.zeros((_TRIAL_ROW_COUNT, feature_count))
    task = None if predictor.target.tasks is None else np.zeros(_TRIAL_ROW_COUNT, dtype=np.intp)
    with np.errstate(all="ignore"):
        margins = predictor.compute_margins(X, task)
        results = [margins, predictor.compute_scores(X, margins), predictor.compute_predictions(X, margins)]
    for result in results:
        _require(result.shape == margins.shape and not np.isnan(result).any(), "it cannot predict")


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise ValueError(cause)
