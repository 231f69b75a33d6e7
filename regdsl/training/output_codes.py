"""Learns an output code: its directions, the ridge model of their variates, and the weight of that model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.parallel import map_parallel
from regdsl.data.dataset import Dataset
from regdsl.data.folds import Fold, make_folds
from regdsl.data.metrics import LOSS_MULTIPLES, METRICS
from regdsl.data.standardization import compute_column_scales
from regdsl.data.target import Target
from regdsl.language.nodes import Call
from regdsl.language.spec import CODE, Spec
from regdsl.model.predictor import Predictor
from regdsl.model.terms import Structure
from regdsl.structure.codes.decoder import CodeDecoder, DistinctLabels
from regdsl.structure.codes.directions import LabelRegression, OutputCode, compute_residual_directions
from regdsl.structure.codes.inference import MAX_AUTO_EXACT_LABELS, MAX_EXACT_LABELS, JointModel
from regdsl.training.binding import get_loss_name
from regdsl.training.calibration import fit_decoder_calibration, fit_platt_scaling
from regdsl.training.trainer import Settings, Trainer
from regdsl.training.tuning import tune_hyperparameters
from regdsl.vocabulary.context import BuildContext
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.objective.losses import get_loss_type

_CANDIDATE_WEIGHTS = np.r_[0, 2.0 ** np.arange(-4, 3)]
# Accuracies are noisy, so each candidate's score is averaged with its neighbors'.
_SMOOTHING_KERNEL = (0.25, 0.5, 0.25)
# The fractions of the way from ½ to a label's frequency at which its threshold may lie. A ridge model rarely predicts a
# rare label above ½, so without a shift the variates only remove such labels.
_CANDIDATE_SHIFTS = (0.0, 0.25, 0.5)
# They are tried if the median label is rarer than this.
_RARE_FREQUENCY = 0.1
# If at most this fraction of the training rows have no label, the decoder may exclude the empty set.
_EMPTY_FRACTION = 0.01
# Each row counts once per label, within these limits.
_HELD_OUT_ENTRIES = 300_000
_MIN_HELD_OUT_ROWS = 1500
_MAX_HELD_OUT_ROWS = 5000


@dataclass(frozen=True)
class _Decoding:
    """The decoder's settings that held-out rows choose."""

    weight: float
    shift: float = 0.0
    allow_empty: bool = True

    def compute_thresholds(self, regression: LabelRegression) -> Array:
        return 0.5 + self.shift * (regression.means - 0.5)


def learn_decoder(spec: Spec, data: Dataset, settings: Settings, cv: Any) -> tuple[CodeDecoder, Structure]:
    """Learn the output code of `spec`, whose hyperparameters are all set. Return it and its `Fit.structure` entries."""
    output_code: OutputCode = BuildContext(spec, data, data.X.shape[1]).build(spec.output_call, CODE)
    folds = _create_folds(spec, data, cv)
    data = data if data.weights.all() else data.take(np.flatnonzero(data.weights))
    labels = DistinctLabels.from_labels(data.Y)
    if not (label_count := len(labels.columns)):
        raise Error("an output code needs a label that takes both values, but every label is constant")
    exact = _use_exact_decoding(output_code.decode, label_count)
    Y = data.Y[:, labels.columns]

    indicators = replace(data, Y=(Y + 1) / 2, target=_create_regression_target(label_count), offset=None)
    ridge, regression = _regress_labels(spec, indicators, folds)
    directions = output_code.compute_directions(regression, output_code.direction_count or label_count)
    code = np.vstack([directions, compute_residual_directions(regression)])
    variances = regression.compute_error_variances(code)

    rows = np.unique(np.concatenate([held_out for _, held_out in folds]))
    rows = np.random.default_rng(spec.options["seed"]).permutation(rows)[:_MAX_HELD_OUT_ROWS]
    Y, weights = Y[rows], data.weights[rows]
    fold_settings = replace(settings.for_folds(), repeats=2)
    margins = _predict_out_of_fold(lambda part: Trainer(spec, part, fold_settings).fit().linear_predictor, data, folds)
    margins = margins[rows][:, labels.columns]
    identity_scaling = np.ones(label_count), np.zeros(label_count)
    slopes, shifts = identity_scaling if _has_logit_link(spec) else fit_platt_scaling(margins, Y, weights)
    log_odds = margins * slopes + shifts
    variates = regression.held_out[rows] @ code.T

    def create_joint(decoding: _Decoding) -> JointModel:
        thresholds = decoding.compute_thresholds(regression)
        return JointModel.from_predictions(log_odds, variates, code, decoding.weight / variances, thresholds)

    def score(decoding: _Decoding) -> float:
        return _score_joint(spec, create_joint(decoding), Y, weights, exact=exact, allow_empty=decoding.allow_empty)

    if output_code.weight is None:
        # A code with more directions than labels is redundant, and needs proportionally less weight.
        decoding = _choose_decoding(score, regression, _CANDIDATE_WEIGHTS * label_count / max(len(code), label_count))
    else:
        decoding = _Decoding(output_code.weight)
    calibration = np.array([1.0, 0.0])
    if decoding.weight:
        calibration = fit_decoder_calibration(create_joint(decoding).compute_log_odds(exact=exact), Y, weights)

    target = _create_regression_target(len(code))
    variate_model = replace(ridge, target=target, coef=code @ ridge.coef, intercept=code @ ridge.intercept)
    decoder = CodeDecoder(
        labels, slopes, shifts, code, variate_model, decoding.weight / variances, exact, calibration,
        decoding.compute_thresholds(regression), decoding.allow_empty,
    )  # fmt: skip
    return decoder, {
        # Duplicates of a label split its entry equally.
        "code": labels.expand_columns(directions / np.bincount(labels.source, np.abs(labels.sign))),
        "code_variances": variances[: len(directions)],
        "code_weight": decoding.weight,
    }


def _choose_decoding(score: Callable[[_Decoding], float], regression: LabelRegression, weights: Array) -> _Decoding:
    """Return the settings with the best held-out `score`, among `weights` and what the training labels suggest."""
    # A row with an unknown label may be empty too.
    empty_fraction = np.average(~(regression.labels > 0).any(axis=1), weights=regression.weights)
    has_rare_labels = np.median(np.minimum(regression.means, 1 - regression.means)) < _RARE_FREQUENCY
    smoothed_scores: dict[_Decoding, float] = {}
    for shift in _CANDIDATE_SHIFTS if has_rare_labels else (0.0,):
        line = [_Decoding(weight, shift, bool(empty_fraction > _EMPTY_FRACTION)) for weight in weights.tolist()]
        scores = np.pad(np.nan_to_num(list(map(score, line))), 1, mode="edge")
        smoothed_scores.update(zip(line, np.convolve(scores, _SMOOTHING_KERNEL, mode="valid"), strict=True))
    best = max(smoothed_scores, key=smoothed_scores.__getitem__)
    return best if best.allow_empty else max(best, replace(best, allow_empty=True), key=score)


def _has_logit_link(spec: Spec) -> bool:
    """Return whether the margins under the spec's loss are log-odds."""
    loss = get_loss_type(get_loss_name(spec))
    margins = np.array([[-2.0], [1.0]])
    return loss.has_probabilities and np.allclose(loss.compute_probabilities(margins), 1 / (1 + np.exp(-margins)))


def _use_exact_decoding(decode: str, label_count: int) -> bool:
    if decode == "exact" and label_count > MAX_EXACT_LABELS:
        raise Error(
            f"decode=exact enumerates every label set, so it takes at most {MAX_EXACT_LABELS} labels, "
            f"got {label_count:,} distinct labels; use decode=mean_field"
        )
    return decode == "exact" or (decode == "auto" and label_count <= MAX_AUTO_EXACT_LABELS)


def _create_folds(spec: Spec, data: Dataset, cv: Any) -> list[Fold]:
    """Return enough folds to hold out `_HELD_OUT_ENTRIES` labels, indexed among the rows of positive weight."""
    too_few_rows = Error("an output code learns from held-out rows, and there are too few rows or groups")
    try:
        folds = make_folds(data, spec.options["folds"], spec.options["seed"], cv, spec.options["split"])
    except Error as error:
        raise too_few_rows if cv is None else error from None
    is_kept = data.weights > 0
    index = np.cumsum(is_kept) - 1
    folds = [(index[train[is_kept[train]]], index[test[is_kept[test]]]) for train, test in folds if is_kept[test].any()]
    if not folds:
        raise too_few_rows
    row_count = min(max(_HELD_OUT_ENTRIES / data.Y.shape[1], _MIN_HELD_OUT_ROWS), _MAX_HELD_OUT_ROWS)
    return folds[: ceil(row_count / len(folds[0][1]))]


def _regress_labels(spec: Spec, data: Dataset, folds: Sequence[Fold]) -> tuple[Predictor, LabelRegression]:
    """Fit a tuned ridge model to the labels. It is linear in its targets, so it predicts the variates of any code."""
    standardize = spec.kernel_call is None and spec.options["standardize"]
    ridge_spec = Spec(features=spec.features, kernel_call=spec.kernel_call, memo=spec.memo)
    ridge_spec = ridge_spec.loss(Call("squared")).penalty(Call("l2"))
    ridge_spec = ridge_spec.option(standardize=standardize, seed=spec.options["seed"])
    settings = Settings("native", repeats=len(folds))
    trainer = Trainer(ridge_spec, data, settings)
    chosen = tune_hyperparameters(trainer, folds, may_standardize=False).chosen
    ridge = trainer.fit(chosen).linear_predictor
    held_out = _predict_out_of_fold(
        lambda part: Trainer(ridge_spec, part, settings).fit(chosen).linear_predictor, data, folds
    )
    encoded = trainer.encoded_data
    X = encoded.X if ridge.kernel is None else ridge.kernel(encoded.X)
    scales = compute_column_scales(encoded, standardize)
    scales = np.ones(X.shape[1]) if scales is None else scales
    return ridge, LabelRegression(X, scales, data.Y, data.weights, ridge.compute_margins(data.X), held_out)


def _score_joint(spec: Spec, joint: JointModel, Y: Array, weights: Array, *, exact: bool, allow_empty: bool) -> float:
    """Return the spec's metric, signed so that higher is better.

    The default is subset accuracy minus Hamming loss; the latter ranks the models when subset accuracy is near 0.
    """
    metric = None if (name := spec.options["metric"]) in LOSS_MULTIPLES else METRICS[name]
    if metric is not None and metric.takes_scores:
        return metric(Y, joint.compute_log_odds(exact=exact), weights)
    predictions = np.where(joint.compute_decisions(exact=exact, allow_empty=allow_empty) > 0, 1.0, -1.0)
    if metric is None:
        return METRICS["accuracy"](Y, predictions, weights) - METRICS["hamming"](Y, predictions, weights)
    return metric(Y, predictions, weights) * (1 if metric.higher_is_better else -1)


def _create_regression_target(column_count: int) -> Target:
    return Target("regression", tuple(range(column_count)), is_matrix=True)


def _predict_out_of_fold(fit: Callable[[Dataset], Predictor], data: Dataset, folds: Sequence[Fold]) -> Array:
    """Return each row's out-of-fold margins, or NaN if no fold holds it out."""

    def predict(fold: Fold) -> Array:
        training, validation = map(data.take, fold)
        return fit(training).compute_margins(validation.X, offset=validation.offset)

    margins = np.full(data.Y.shape, np.nan)
    for (_, rows), fold_margins in zip(folds, map_parallel(predict, folds), strict=True):
        margins[rows] = fold_margins
    return margins
