"""Nested cross-validation of several specs on shared folds."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, product
from typing import Any

import numpy as np

from regdsl.api.evaluation.candidates import Candidate, check_same_target, create_baselines, select_metric
from regdsl.api.evaluation.jobs import run_jobs
from regdsl.api.evaluation.results import Evaluation
from regdsl.api.evaluation.subsets import hide_labels, order_labeled_rows, select_label_counts
from regdsl.api.fitting import fit_data, limit_resources
from regdsl.common.errors import Error, collect_warnings, ignore_data_warnings, warn
from regdsl.data.dataset import Dataset
from regdsl.data.folds import Fold, make_folds
from regdsl.data.frames.dataframes import get_series_name
from regdsl.data.metrics import Metric, pool_scores
from regdsl.language.spec import Spec
from regdsl.model.evaluation import LearningCurve
from regdsl.model.held_out import HeldOut
from regdsl.training.binding import bind_data, get_loss_name
from regdsl.training.trainer import Settings
from regdsl_solvers.common.arrays import Array, Index

# A metric such as r2 is too erratic on a fold with fewer rows than this, and is pooled over the folds.
_MIN_UNPOOLED_ROW_COUNT = 10


def evaluate(
    specs: Spec | Mapping[str, Spec], X: Any, y: Any, metric: str | None = None, cv: Any = 5, *, task: Any = None,
    sample_weight: Any = None, offset: Any = None, groups: Any = None, learning_curve: bool | Sequence[int] = False,
    baselines: bool = True, solver: str = "auto", tol: float = 1e-6, n_jobs: int | None = None,
    time_limit: float | None = None,
) -> Evaluation:  # fmt: skip
    """Estimate how well each spec predicts new rows, by nested cross-validation on shared folds.

    Each spec is tuned and fitted on the training rows of each fold, and scored on that fold's held-out rows. The first
    spec supplies the options `seed` and `split` of the folds, and the loss and options of the baselines.

    Parameters
    ----------
    specs : Spec or mapping of str to Spec
        The specs to compare, by name.
    X, y, task, sample_weight, offset, groups, solver, tol
        As in `fit`, but in memory. The weights apply to the scores too.
    metric : str, optional
        A value of the option `metric`. By default the first spec's, or else that of `Fit.score`.
    cv : int, splitter or iterable of (training rows, held-out rows)
        The outer folds. The inner ones follow each spec's options.
    learning_curve : bool or sequence of int
        Whether to repeat the evaluation with fewer labeled training rows, or with how many. By default their number is
        halved up to five times.
    baselines : bool
        Whether to evaluate the null model and a tuned `l2` as well.
    n_jobs : int, optional
        The number of fits to run at a time; by default one per core. Inside `joblib.parallel_config(backend="dask")`
        they run on the cluster.
    time_limit : float, optional
        The limit of each fit, in seconds.

    Returns
    -------
    Evaluation
    """
    named = {"spec": specs} if isinstance(specs, Spec) else specs
    if not isinstance(named, Mapping) or not named or not all(isinstance(name, str) for name in named):
        raise Error(f"specs must be a Spec, or a nonempty dict of them by name, got a {type(specs).__name__}")
    for spec in named.values():
        get_loss_name(spec)  # raises unless it is a complete spec
    per_row = {"task": task, "sample_weight": sample_weight, "offset": offset, "groups": groups}
    candidates = {name: Candidate(spec, bind_data(spec, X, y, **per_row)) for name, spec in named.items()}
    with limit_resources(n_jobs, None):
        options = FitOptions(solver, tol, time_limit)
        evaluation = evaluate_candidates(candidates, metric, cv, options, learning_curve, baselines=baselines)
    return replace(evaluation, target_name=get_series_name(y) or "y")


@dataclass(frozen=True)
class FitOptions:
    solver: str = "auto"
    tol: float = 1e-6
    time_limit: float | None = None


@dataclass(frozen=True, eq=False)
class _FoldResult:
    held_out: HeldOut
    chosen: dict[str, float | str]


def evaluate_candidates(
    candidates: Mapping[str, Candidate], metric_name: str | None, cv: Any, options: FitOptions,
    learning_curve: bool | Sequence[int] = False, *, baselines: bool = True,
) -> Evaluation:  # fmt: skip
    """`evaluate`, for specs that are already bound to the same rows."""
    check_same_target(candidates)
    metric_name, metric = select_metric(metric_name, candidates)
    first = next(iter(candidates.values()))
    baseline_models = create_baselines(first) if baselines else {}
    if reserved := baseline_models.keys() & candidates:
        raise Error(f"{min(reserved)!r} is the name of a baseline; give the spec another")
    models = {**candidates, **baseline_models}
    folds = _create_outer_folds(first, cv)
    rng = np.random.default_rng(first.spec.options["seed"])
    labeled_rows = [order_labeled_rows(first.data, training_rows, rng) for training_rows, _ in folds]
    label_counts = select_label_counts(learning_curve, first.data, min(map(len, labeled_rows)))

    # The fits on all labels come first, so that a spec that cannot be fitted fails early.
    cases = list(product([None, *label_counts], models))
    jobs = [
        partial(_fit_fold, name, models[name], fold, options, None if count is None else rows[count:])
        for count, name in cases
        for fold, rows in zip(folds, labeled_rows, strict=True)
    ]
    scores = {}
    chosen = {}
    held_out = {}
    results = batched(run_jobs("evaluating", jobs), len(folds), strict=True)
    for (count, name), fold_results in zip(cases, results, strict=True):
        if None in fold_results:
            scores[count, name] = np.full(len(folds), np.nan)
            continue
        fitted = list(filter(None, fold_results))
        parts = [
            _share_truth(result.held_out, first.data, rows) for result, (_, rows) in zip(fitted, folds, strict=True)
        ]
        parts = parts if metric.needs_loss else [part.to_binary() for part in parts]
        scores[count, name] = _score_folds(metric, parts)
        if count is None:
            chosen[name] = [result.chosen for result in fitted]
            held_out[name] = HeldOut.concatenate(parts)
    if np.isnan(scores[cases[0]]).all():
        raise Error(f"no fold has held-out rows on which the metric {metric_name!r} is defined")
    curve = LearningCurve(
        np.array([*label_counts, round(np.mean([len(rows) for rows in labeled_rows]))]),
        {name: np.column_stack([scores[count, name] for count in (*label_counts, None)]) for name in models},
        metric.higher_is_better,
    )
    return Evaluation(
        metric=metric_name,
        higher_is_better=metric.higher_is_better,
        scores={name: scores[None, name] for name in candidates},
        baselines={name: scores[None, name] for name in baseline_models},
        chosen=chosen,
        folds=folds,
        learning_curve=curve if label_counts else None,
        held_out=held_out,
    )


def _create_outer_folds(first: Candidate, cv: Any) -> list[Fold]:
    options = first.spec.options
    folds = make_folds(first.data, options["folds"], options["seed"], cv, options["split"], "to evaluate")
    for index, (training_rows, held_out_rows) in enumerate(folds):
        if len(shared_rows := np.intersect1d(training_rows, held_out_rows)):
            raise Error(f"cv must not train on held-out rows, but split {index} has row {shared_rows[0]} in both parts")
    return folds


def _fit_fold(
    name: str, candidate: Candidate, fold: Fold, options: FitOptions, hidden_rows: Index | None
) -> _FoldResult | None:
    """Fit one fold, without the labels of `hidden_rows`. Return None if that leaves too few labels for the spec."""
    training_rows, held_out_rows = fold
    data = candidate.data if hidden_rows is None else hide_labels(candidate.data, hidden_rows)
    settings = Settings.for_fit(candidate.spec, options.solver, options.tol)
    with limit_resources(None, options.time_limit):
        try:
            # A small sample is expected to lack some classes.
            with collect_warnings() as records, nullcontext() if hidden_rows is None else ignore_data_warnings():
                fit = fit_data(candidate.spec, data.take_training_rows(training_rows), settings)
                held_out = HeldOut.from_predictor(fit.predictor, candidate.data.take(held_out_rows))
        except Error as error:
            if hidden_rows is None:
                raise Error(f"cannot fit {name!r} on a fold of {len(training_rows):,} rows: {error}") from None
            label_count = np.count_nonzero(data.row_weights[training_rows])
            warn(f"the learning curve of {name!r} has no point at {label_count:,} labels: {error}")
            return None
    for message, category in records:
        warn(f"{name}: {message}", category)
    return _FoldResult(held_out, fit.chosen)


def _share_truth(held_out: HeldOut, reference: Dataset, rows: Index) -> HeldOut:
    """Score a label matrix on the same entries for every spec, although each spec's rules imply other ones."""
    return replace(held_out, Y=reference.Y[rows]) if reference.target.kind == "multilabel" else held_out


def _score_folds(metric: Metric, parts: Sequence[HeldOut]) -> Array:
    scores = np.array([part.compute_score(metric) for part in parts])
    is_erratic = np.isnan(scores).any() or min(len(part.Y) for part in parts) < _MIN_UNPOOLED_ROW_COUNT
    if not (metric.pooled and is_erratic):
        return scores
    pooled = HeldOut.concatenate(parts)
    return pool_scores(metric, pooled.Y, [part.get_predicted(metric) for part in parts], pooled.weights)
