"""Fits a spec to data."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from math import inf, prod
from typing import Any

import numpy as np

from regdsl.api.results import Fit, Path
from regdsl.common.errors import ConvergenceWarning, Error, warn
from regdsl.common.predicates import is_distributed
from regdsl.data.dataset import Dataset
from regdsl.data.target import convert_to_float
from regdsl.language.nodes import is_number, unwrap_value, walk_nodes
from regdsl.language.spec import RELAX, Spec
from regdsl.model.stats import Stats
from regdsl.training.binding import bind_data, get_loss_name
from regdsl.training.output_codes import learn_decoder
from regdsl.training.strength_range import find_strength_range
from regdsl.training.trainer import Settings, TrainedModel, Trainer, check_bounded
from regdsl.training.tuning import TuningResult, tune_hyperparameters
from regdsl.training.validation import CrossValidator
from regdsl_solvers import deadline
from regdsl_solvers.common.counters import Operation, count_operations
from regdsl_solvers.common.termination import Termination
from regdsl_solvers.threads import limit_jobs, use_one_blas_thread

_PATH_LENGTH = 100
# The factor within which a path's first strength brackets λ_max.
_PATH_PRECISION = 1.03
# Tuning may use this fraction of `time_limit`, which leaves time to fit the values that it chose.
_TUNING_TIME_FRACTION = 0.75
# A search is short up to this size of X, and of a kernel matrix or an input of the spec, which may be decomposed.
_MAX_SHORT_SEARCH_ENTRIES = 5_000_000
_MAX_DECOMPOSED_ENTRIES = 500_000

_logger = logging.getLogger("regdsl")


def fit(
    spec: Spec, X: Any, y: Any, task: Any = None, sample_weight: Any = None, offset: Any = None, groups: Any = None,
    cv: Any = None, solver: str = "auto", tol: float = 1e-6, n_jobs: int | None = None, time_limit: float | None = None,
) -> Fit:  # fmt: skip
    """Tune the hyperparameters that the spec leaves open by cross-validation, and solve its problem.

    Parameters
    ----------
    spec : Spec
    X : array_like, sparse matrix or frame of shape (rows, variables)
        A frame's categories are one-hot coded, and its names are kept. X is never changed. The rows of a Dask
        collection stay on its workers.
    y : array_like of shape (rows,) or (rows, outputs)
        Numbers or classes, with one column per output or label; for `cox`, times and events. NaN is unknown.
    task : array_like of shape (rows,), optional
        Each row's task. Each task gets its own row of coefficients.
    sample_weight : array_like of shape (rows,), optional
        Weights, which act like repeated rows.
    offset : array_like of shape (rows,), optional
        Added to the linear predictor, without a coefficient. The model then requires one at prediction.
    groups : array_like of shape (rows,), optional
        Rows with the same value share a fold.
    cv : int, scikit-learn splitter or iterable, optional
        Replaces the folds: their number, a splitter, or pairs of training and validation row indices.
    solver : str, default "auto"
        "auto", "native" (specialized solvers only), "cvxpy" or one solver's name. If a solver fails, "auto" and
        "native" fall back on the next, and `Fit.notes` says so. Of those two, only "auto" may use CVXPY.
    tol : float, default 1e-6
        The relative duality gap to reach. A `ConvergenceWarning` names the cause of a larger one.
    n_jobs : int, optional
        The number of folds to fit in parallel, by default one per core. It does not change the result.
    time_limit : float, optional
        Seconds, of which tuning may use three quarters. At the limit the result is the best point so far, with
        `converged=False` and a `ConvergenceWarning`.

    Returns
    -------
    Fit
    """
    get_loss_name(spec)  # refuses what is not a whole spec
    settings = Settings.for_fit(spec, solver, tol)
    per_row = {"task": task, "sample_weight": sample_weight, "offset": offset, "groups": groups}
    with limit_resources(n_jobs, time_limit), count_operations() as counts:
        spec = spec.with_implicit_tuning()
        with use_one_blas_thread() if spec.hyperparameters and not is_distributed(X) else nullcontext():
            trainer, validator_type = _prepare(spec, X, y, settings, per_row)
        with use_one_blas_thread() if _is_short_search(trainer) else nullcontext():
            return _fit(trainer, validator_type, cv, counts)


def fit_data(spec: Spec, data: Dataset, settings: Settings) -> Fit:
    with count_operations() as counts:
        return _fit(Trainer(spec.with_implicit_tuning(), data, settings), CrossValidator, None, counts)


@contextmanager
def limit_resources(n_jobs: int | None, time_limit: float | None) -> Iterator[None]:
    """Validate `n_jobs` and `time_limit`, and apply them inside the block."""
    n_jobs = unwrap_value(n_jobs)
    seconds = inf if time_limit is None else unwrap_value(time_limit)
    if n_jobs is not None and (type(n_jobs) is not int or n_jobs == 0):
        raise Error(f"n_jobs must be None or a nonzero integer, got {n_jobs!r}")
    if not (is_number(seconds) and seconds > 0):
        raise Error(f"time_limit must be None or a number of seconds above 0, got {time_limit!r}")
    with limit_jobs(n_jobs), deadline.time_limit(seconds):
        yield


def _prepare(
    spec: Spec, X: Any, y: Any, settings: Settings, per_row: Mapping[str, Any]
) -> tuple[Trainer, type[CrossValidator]]:
    """Return the trainer and the type of cross-validator for rows in memory or on a cluster."""
    if not is_distributed(X):
        return Trainer(spec, bind_data(spec, X, y, **per_row), settings), CrossValidator
    from regdsl.distributed.training import ClusterTrainer, ClusterValidator

    return ClusterTrainer.from_collections(spec, X, y, settings, **per_row), ClusterValidator


def _is_short_search(trainer: Trainer) -> bool:
    """Return whether the spec is tuned, and the work outside its folds is too small to gain from threaded BLAS."""
    spec = trainer.spec
    X = trainer.data.X
    if not spec.hyperparameters or X.size > _MAX_SHORT_SEARCH_ENTRIES:
        return False
    sizes = [prod(node.shape) for call, _ in spec.iter_calls() for node in walk_nodes(call) if hasattr(node, "shape")]
    kernel_size = 0 if spec.kernel_call is None else X.shape[0] ** 2
    return bool(max([kernel_size, *sizes]) <= _MAX_DECOMPOSED_ENTRIES)


def _tune(trainer: Trainer, validator_type: type[CrossValidator], cv: Any, *, may_standardize: bool) -> TuningResult:
    with deadline.time_limit(_TUNING_TIME_FRACTION * deadline.get_remaining_seconds()):
        tuning = tune_hyperparameters(trainer, cv, validator_type, may_standardize=may_standardize)
    if tuning.chosen:
        _logger.info("tuning chose %s", tuning.chosen)
    return tuning


def _fit(trainer: Trainer, validator_type: type[CrossValidator], cv: Any, counts: Counter[Operation]) -> Fit:
    cv = list(cv) if isinstance(cv, Iterator) else cv  # tuning and an output code both read it
    trainer.settings = replace(trainer.settings, learn_decoder=learn_decoder)
    tuning = _tune(trainer, validator_type, cv, may_standardize=True)
    trainer.start_from(tuning.start)
    trainer.check_solvable(tuning.chosen)
    trained = trainer.fit(tuning.chosen)
    check_bounded(trained)
    spec = trainer.spec.with_chosen(tuning.chosen)
    predictor, code_structure = trained.complete_predictor(spec, trainer.settings, cv)
    timed_out = tuning.timed_out or (predictor.decoder is not None and deadline.is_past_deadline())
    stats = _report(trainer, [trained], counts, timed_out=timed_out)
    result = trained.result
    return Fit(
        predictor=predictor,
        spec=str(spec),
        solver=result.solver,
        objective=result.objective,
        gap=result.gap,
        converged=stats.termination == Termination.CONVERGED,
        iterations=result.solution.iterations,
        shape=trainer.shape,
        learned=trained.compiled.is_learned,
        chosen=tuning.chosen,
        cv=tuning.curves,
        structure={**trained.extract_structure(), **code_structure},
        notes=(*result.failed_attempts, *_describe_special_cases(tuning, trained)),
        columns=trainer.data.columns,
        stats=stats,
        labeled_row_count=trainer.labeled_row_count,
        has_offset=trainer.has_offset,
        saturated_loss=float(trainer.saturated_loss),
        feature_statistics=trainer.describe_features(trained),
    )


def _describe_special_cases(tuning: TuningResult, trained: TrainedModel) -> Iterator[str]:
    if tuning.null_strength_name is not None:
        margin = "" if trained.compiled.spec.options["selection"] == "best" else "one standard error "
        yield (
            f"cross-validation chose the null model for what {tuning.null_strength_name} penalizes: no weaker strength "
            f"predicted the held-out rows {margin}better"
        )
    if trained.refit_share is None:
        yield "relax has no effect, because no finite optimum was found without the nonsmooth terms"
    elif trained.refit_share:
        yield (
            f"the coefficients are {trained.refit_share:.0%} those of a refit without the nonsmooth terms; the "
            "objective and gap refer to the penalized fit"
        )
    if count := trained.unidentified_count:
        subject = "1 unidentified direction is" if count == 1 else f"{count:,} unidentified directions are"
        yield f"{subject} fixed at 0: no term penalizes it, and the rows vary along it by rounding only"


def path(
    spec: Spec, X: Any, y: Any, strengths: Any = None, task: Any = None, sample_weight: Any = None, offset: Any = None,
    groups: Any = None, cv: Any = None, solver: str = "auto", tol: float = 1e-6, n_jobs: int | None = None,
    time_limit: float | None = None,
) -> Path:  # fmt: skip
    """Fit a regularization path over the strength of the one term that has none.

    Hyperparameters in `tune(...)` are chosen first. `standardize=auto` means `false` here, and `shrink` is not tuned.

    Parameters
    ----------
    spec : Spec
        Exactly one of its terms must have no strength.
    strengths : array_like, optional
        By default 100 values, which fall geometrically from λ_max.
    X, y, task, sample_weight, offset, groups, cv, solver, tol, n_jobs, time_limit
        As in `fit`.

    Returns
    -------
    Path
    """
    get_loss_name(spec)  # refuses what is not a whole spec
    open_strengths = [hyperparameter for hyperparameter in spec.hyperparameters if not hyperparameter.tune.candidates]
    if len(open_strengths) != 1:
        raise Error(f"a path needs exactly one term without a strength, and the spec has {len(open_strengths)}")
    (hyperparameter,) = open_strengths
    if spec.options[RELAX] is True:
        raise Error("a path does not tune the option relax; give the refit's share, such as relax=1")
    if strengths is not None:
        strengths = np.atleast_1d(convert_to_float(strengths, "strengths"))
        if strengths.ndim != 1 or not len(strengths) or not ((strengths >= 0) & (strengths < np.inf)).all():
            raise Error("strengths must be a list of finite numbers of at least 0")
    settings = Settings(solver, tol, _PATH_LENGTH if strengths is None else max(len(strengths), 2))
    per_row = {"task": task, "sample_weight": sample_weight, "offset": offset, "groups": groups}
    with limit_resources(n_jobs, time_limit), count_operations() as counts:
        trainer, validator_type = _prepare(spec, X, y, settings, per_row)
        tuning = (
            _tune(trainer, validator_type, cv, may_standardize=False)
            if len(spec.hyperparameters) > 1
            else TuningResult()
        )
        if strengths is None:
            useful = find_strength_range(trainer, hyperparameter, tuning.chosen, _PATH_PRECISION)
            depth = 1e-6 if not useful.has_nonsmooth else 1e-2 if trainer.shape[0] < trainer.shape[1] else 1e-3
            strengths = np.geomspace(useful.top, useful.top * depth, _PATH_LENGTH)
        order = np.argsort(-strengths, kind="stable")
        choices = [{**tuning.chosen, hyperparameter.name: strength} for strength in strengths[order].tolist()]
        trainer.check_solvable(choices[-1])
        descending = trainer.fit_path(choices)
    fits = [descending[k] for k in np.argsort(order)]
    stats = _report(trainer, fits, counts, timed_out=tuning.timed_out)
    outputs = 0 if trainer.data.target.is_single else slice(None)
    return Path(
        strengths=np.array(strengths),
        coefs=np.array([trained.linear_predictor.coef[outputs] for trained in fits]),
        intercepts=np.array([trained.linear_predictor.intercept[outputs] for trained in fits]),
        objectives=np.array([trained.result.objective for trained in fits]),
        gaps=np.array([trained.result.gap for trained in fits], dtype=float),
        converged=stats.termination == Termination.CONVERGED,
        solver=descending[-1].result.solver,
        stats=stats,
        feature_names=trainer.encoded_data.feature_names,
    )


def _report(trainer: Trainer, fits: Sequence[TrainedModel], counts: Counter[Operation], *, timed_out: bool) -> Stats:
    """Warn of degenerate outputs and of unconverged solves, then log and return the statistics."""
    observations = fits[0].compiled.observations
    outputs = trainer.data.target.outputs
    if empty := observations.empty_outputs:
        warn(f"{len(empty)} of the outputs have no known value to learn from: {[outputs[t] for t in empty][:10]}")
    if constant := [t for t in observations.constant_outputs if t not in empty]:
        cause = "one class only" if trainer.data.target.classes is not None else "no count above zero"
        warn(f"{len(constant)} of the outputs hold {cause}, and get a constant: {[outputs[t] for t in constant][:10]}")
    worst = max((trained.result for trained in fits), key=lambda result: (not result.converged, result.gap or 0.0))
    termination = Termination.TIME_LIMIT if timed_out else worst.termination
    if not worst.converged:
        gap = "" if worst.gap is None else f" (the gap is {worst.gap:.1e})"
        message = f"{worst.solver} did not reach the tolerance {trainer.settings.tol:g}{gap}"
        warn(f"{message}: {termination.explanation}", ConvergenceWarning)
    elif timed_out:
        warn(f"tuning stopped early: {termination.explanation}", ConvergenceWarning)
    stats = Stats(counts["passes"], counts["factorizations"], counts["solves"], termination.value)
    _logger.info("%s finished: %s", worst.solver, stats)
    return stats
