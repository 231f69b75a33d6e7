"""Stability selection (Meinshausen and Bühlmann, 2010), on complementary halves (Shah and Samworth, 2013)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, islice
from math import floor, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from regdsl.api.evaluation.jobs import run_jobs
from regdsl.api.fitting import limit_resources
from regdsl.common.errors import ConvergenceWarning, Error, warn
from regdsl.data.dataset import Dataset
from regdsl.data.folds import make_folds
from regdsl.language.nodes import is_number, unwrap_value
from regdsl.language.parameter_types import is_integer
from regdsl.language.spec import RELAX, STANDARDIZE, Assignment, Spec
from regdsl.reporting.names import find_largest_indices, format_label
from regdsl.reporting.tables import TextTable
from regdsl.training.binding import bind_data
from regdsl.training.encoding import encode_dataset
from regdsl.training.strength_range import find_strength_range
from regdsl.training.trainer import Settings, TrainedModel, Trainer
from regdsl.training.tuning import get_middle_candidates, tune_hyperparameters
from regdsl_solvers.common.arrays import Array, Index, Mask, sum_by_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A path goes down from just above λ_max, and is solved in segments until it has selected enough variables.
_PATH_FACTORS = np.geomspace(1.1, 1e-3, 100)
_SEGMENT_LENGTH = 8
_PATH_PRECISION = 1.05
# A variable is in the model if it moves the predictions by more than this fraction of their scale.
_ZERO_TOLERANCE = 1e-8
_MAX_LISTED_VARIABLES = 30


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """How often each variable is selected. `stability_selection` returns it, and it prints as a table.

    Attributes
    ----------
    frequencies : dict of str to float
        The share of the resamples that select each variable, from the highest down.
    threshold : float
        The frequency from which a variable counts as stable.
    mean_selected_count : float
        How many variables a resample selects on average, without `forced`.
    forced : tuple of str
        The variables that are in the model at every strength, such as unpenalized ones.
    resamples : int
        The number of resamples.
    """

    frequencies: dict[str, float]
    threshold: float
    mean_selected_count: float
    forced: tuple[str, ...]
    resamples: int

    @property
    def selected(self) -> list[str]:
        """The stable variables."""
        return [name for name, frequency in self.frequencies.items() if frequency >= self.threshold]

    @property
    def false_selection_bound(self) -> float:
        """A bound on the expected number of irrelevant variables in `selected`, if those are exchangeable."""
        candidate_count = len(self.frequencies) - len(self.forced)
        return self.mean_selected_count**2 / ((2 * self.threshold - 1) * candidate_count)

    def plot(self) -> Figure:
        """Return a matplotlib figure of the highest frequencies, with the threshold."""
        from regdsl.reporting.evaluation import draw_frequencies

        return draw_frequencies(self.frequencies, self.threshold)

    def __repr__(self) -> str:
        statuses = dict.fromkeys(self.selected, "stable") | dict.fromkeys(self.forced, "forced")
        listed = islice(self.frequencies.items(), max(_MAX_LISTED_VARIABLES, len(statuses)))
        rows = [[format_label(name), statuses.get(name, ""), f"{value:.2f}"] for name, value in listed if value]
        caption = (
            f"{len(self.selected):,} of {len(self.frequencies):,} variables are selected in at least "
            f"{self.threshold:.0%} of {self.resamples:,} half-samples"
        )
        footnote = (
            f"A half-sample selects {self.mean_selected_count:.1f} variables on average, so the expected "
            f"number of false stable ones is at most {self.false_selection_bound:.2g}."
        )
        return str(TextTable(caption, ["variable", "", "frequency"], rows, footnote, 2))


def stability_selection(
    spec: Spec, X: Any, y: Any, resamples: int = 100, *, threshold: float = 0.75, max_selected: int | None = None,
    task: Any = None, sample_weight: Any = None, offset: Any = None, groups: Any = None, solver: str = "auto",
    tol: float = 1e-6, n_jobs: int | None = None,
) -> Stability:  # fmt: skip
    """Count how often a sparse model selects each variable on random halves of the rows.

    A variable is selected if any of its coefficients is nonzero. On each half, the first nonsmooth term without a
    strength is weakened from λ_max for as long as it has selected at most `max_selected` variables. Other
    hyperparameters are tuned once, on all rows. If no such term lacks a strength, each half gets one fit.
    With an open strength, `standardize=auto` means `true`, unless a term relates features to each other. Each word of
    a text counts as a variable.

    Parameters
    ----------
    spec : Spec
        A spec with a term that sets coefficients to zero, such as `l1`, `group` or `fused`.
    X, y, task, sample_weight, offset, groups, solver, tol, n_jobs
        As in `fit`, but in memory. The halves are stratified, and keep each group together.
    resamples : int
        The number of halves.
    threshold : float
        The frequency, above 0.5, from which a variable is stable.
    max_selected : int, optional
        By default √((2·threshold − 1)·n_variables), at which at most one false selection is expected.

    Returns
    -------
    Stability
    """
    if not is_integer(resamples := unwrap_value(resamples), 2):
        raise Error(f"resamples must be an integer of at least 2, got {resamples!r}")
    if not (is_number(threshold := unwrap_value(threshold)) and 0.5 < threshold <= 1):
        raise Error(f"threshold must be above 0.5 and at most 1, got {threshold!r}")
    if max_selected is not None and not is_integer(max_selected := unwrap_value(max_selected), 1):
        raise Error(f"max_selected must be None or an integer of at least 1, got {max_selected!r}")
    data = bind_data(spec, X, y, task=task, sample_weight=sample_weight, offset=offset, groups=groups)
    if spec.kernel_call is not None:
        raise Error("a kernel model has no coefficient for each variable, so it selects none")
    spec = replace(spec, output_call=None).option(**{RELAX: False})
    has_open_strength = any(not each.tune.candidates for each in spec.hyperparameters)
    if has_open_strength and spec.options[STANDARDIZE] == "auto" and not spec.relates_features:
        spec = spec.option(**{STANDARDIZE: True})  # the order in which variables enter must not depend on their units
    trainer = Trainer(spec, data, Settings(solver, tol, len(_PATH_FACTORS)))
    with limit_resources(n_jobs, None):
        spec = _fix_other_hyperparameters(trainer)
        if max_selected is not None and not spec.hyperparameters:
            raise Error("max_selected needs a nonsmooth term without a strength, such as 'penalty l1'")
        select = partial(_select_variables, spec, data, trainer.settings, threshold, max_selected)
        jobs = [partial(select, rows) for rows in islice(_iter_halves(spec, data), resamples)]
        is_selected, is_forced = map(np.array, zip(*run_jobs("resampling", jobs), strict=True))
    is_forced = is_forced.all(axis=0)
    if is_forced.all() or (is_selected.all() and not spec.hyperparameters):
        raise Error(
            "the spec keeps every variable; use a term that selects some, such as l1 or group, with no strength"
        )
    if not is_selected[:, ~is_forced].any():
        warn("no half-sample selected a variable; use a weaker term, or one such as l1 or group with no strength")
    names = np.array([name for name, _ in _list_candidates(encode_dataset(spec, data))], dtype=object)
    frequencies = dict(zip(names, is_selected.mean(axis=0).tolist(), strict=True))
    return Stability(
        dict(sorted(frequencies.items(), key=lambda item: -item[1])),
        threshold,
        float(is_selected[:, ~is_forced].sum(axis=1).mean()),
        tuple(names[is_forced]),
        resamples,
    )


def _list_candidates(encoded: Dataset) -> list[tuple[str, int]]:
    """Return the name and feature count of each variable. Each word of a text counts as a variable."""
    candidates = []
    for variable in encoded.variables:
        if variable.kind == "text":
            candidates += [(word, 1) for word in variable.feature_names]
        else:
            candidates.append((variable.name, len(variable.feature_names)))
    return candidates


def _iter_halves(spec: Spec, data: Dataset) -> Iterator[Index]:
    rng = np.random.default_rng(spec.options["seed"])
    while True:
        yield from (rows for rows, _ in make_folds(data, 2, int(rng.integers(2**32)), purpose="to split in halves"))


def _fix_other_hyperparameters(trainer: Trainer) -> Spec:
    """Return the spec with every hyperparameter tuned, except for the first open strength of a nonsmooth term."""
    spec = trainer.spec
    listed = get_middle_candidates(spec)
    open_strengths = (each for each in spec.hyperparameters if not each.tune.candidates)
    axis = next(
        (each.name for each in open_strengths if find_strength_range(trainer, each, listed).has_nonsmooth), None
    )
    if all(each.name == axis for each in spec.hyperparameters):
        return spec
    chosen = tune_hyperparameters(trainer, None, may_standardize=False).chosen
    return spec.with_chosen({name: value for name, value in chosen.items() if name != axis})


def _iter_path(trainer: Trainer) -> Iterator[TrainedModel]:
    """Yield the fits from the null model down, or the only fit if the spec has no open strength."""
    assignments: list[Assignment] = [{}]
    for strength in trainer.spec.hyperparameters:
        top = find_strength_range(trainer, strength, {}, _PATH_PRECISION).top
        assignments = [{strength.name: top * factor} for factor in _PATH_FACTORS.tolist()]
    trainer.check_solvable(assignments[0])
    for segment in batched(assignments, _SEGMENT_LENGTH, strict=False):
        yield from trainer.fit_path(segment)


def _select_variables(
    spec: Spec, data: Dataset, settings: Settings, threshold: float, max_selected: int | None, rows: Index
) -> tuple[Mask, Mask]:
    """Return which variables `rows` select, and which of those no strength removes."""
    trainer = Trainer(spec, data.take_training_rows(rows), settings)
    models = _iter_path(trainer)
    first = next(models)
    encoded = first.compiled.data
    deviations = encoded.column_moments[1]
    widths = [width for _, width in _list_candidates(encoded)]
    owners = np.repeat(np.arange(len(widths)), widths)

    def measure_variables(model: TrainedModel) -> Array:
        if not model.result.converged:
            warn(f"{model.result.solver} did not reach the tolerance {settings.tol:g} on some half", ConvergenceWarning)
        sizes = sum_by_label(owners, np.abs(model.linear_predictor.coef).max(axis=0) * deviations)
        return np.where(sizes > _ZERO_TOLERANCE * model.compiled.risk.target_scale, sizes, 0)

    is_selected = measure_variables(first) > 0
    is_forced = is_selected & bool(spec.hyperparameters)
    candidate_count = int(np.count_nonzero(~is_forced))
    free_count = min(max_selected or max(1, floor(sqrt((2 * threshold - 1) * candidate_count))), candidate_count)
    while free_count and (model := next(models, None)):
        # Of the variables that enter at one step, the largest count as first.
        entering = find_largest_indices(measure_variables(model) * ~is_selected, free_count)
        is_selected[entering] = True
        free_count -= len(entering)
    return is_selected, is_forced
