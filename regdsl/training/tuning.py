"""Chooses a spec's hyperparameters by cross-validation.

The unit of work is a *line*: a path along which all the open strengths fall together, while everything else stays
fixed. The other hyperparameters, and the ratios between open strengths, are the *coordinates* of a line. They are
searched one at a time, and each of their values is judged by the best point on its line.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from regdsl.common.progress import Progress
from regdsl.data.dataset import Dataset
from regdsl.data.metrics import LOSS_MULTIPLES, get_metric
from regdsl.data.standardization import has_mixed_scales
from regdsl.language.nodes import walk_nodes
from regdsl.language.spec import RELAX, STANDARDIZE, Assignment, Hyperparameter, Spec
from regdsl.model.curve import Curve, compute_standard_error
from regdsl.training.line_search import NONSMOOTH_GRID_RATIO, LineSearch, compute_clear_rise
from regdsl.training.strength_range import StrengthRange, find_strength_range
from regdsl.training.trainer import Trainer
from regdsl.training.validation import CrossValidator, Trial
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.deadline import SolverTimeoutError

_MAX_ROUNDS = 2
# The coarse step in log10 of the ratio of two strengths, and the relative cost difference that warrants another step.
_RATIO_STEP = 1.5
_RATIO_GAIN = 0.02
_MAX_RATIO_STEPS = 8
# Beside a nonsmooth term a quadratic one starts weak, where the solutions are sparse and cheap.
_WEAK_QUADRATIC_RATIO = -2 * _RATIO_STEP
# A best strength has stayed the same if it changed by less than this factor.
_SAME_STRENGTH_FACTOR = 1.5
# A quadratic term's effect on the cost is linear at first, so this much shrinks to under 1% in one step.
_MAX_WEAK_EFFECT = 0.25
# A strength within this factor of the bottom of its range no longer affects the model.
_NEGLIGIBLE_FACTOR = 100
# From this size, the folds are solved less accurately.
_MIN_LARGE_ENTRIES = 200_000
_MIN_LARGE_ROWS = 200

type _Coordinates = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class TuningResult:
    chosen: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    # The strength, if any, that was chosen so high that its terms select nothing.
    null_strength_name: str | None = None
    timed_out: bool = False
    # The variables of a fold at the chosen values, if they are close to those of the final fit.
    start: Array | None = None


def tune_hyperparameters(
    trainer: Trainer, cv: Any, validator_type: type[CrossValidator] = CrossValidator, *, may_standardize: bool = True
) -> TuningResult:
    """Cross-validate the hyperparameters of `trainer.spec`. At the deadline, return the best values so far."""
    if not trainer.spec.hyperparameters:
        return TuningResult()
    return _Search(trainer, cv, validator_type, may_standardize=may_standardize).run()


def needs_standardize_choice(spec: Spec, data: Dataset) -> bool:
    """Return whether cross-validation should choose between `standardize=false` and `numeric`."""
    if spec.options[STANDARDIZE] != "auto" or STANDARDIZE in spec.names:
        return False
    has_open_strength = any(not each.tune.candidates for each in spec.hyperparameters)
    return has_open_strength and not spec.relates_features and has_mixed_scales(data)


def get_middle_candidates(spec: Spec) -> dict[str, float]:
    """Return the median candidate of each hyperparameter that lists some."""
    listed = [hyperparameter for hyperparameter in spec.hyperparameters if hyperparameter.tune.candidates]
    return {
        hyperparameter.name: sorted(hyperparameter.tune.candidates)[len(hyperparameter.tune.candidates) // 2]
        for hyperparameter in listed
    }


def guess_hyperparameters(trainer: Trainer) -> dict[str, float]:
    """Return a plausible value for every hyperparameter, without cross-validation."""
    listed = get_middle_candidates(trainer.spec)
    open_strengths = [
        hyperparameter for hyperparameter in trainer.spec.hyperparameters if not hyperparameter.tune.candidates
    ]
    return listed | {
        hyperparameter.name: find_strength_range(trainer, hyperparameter, listed).typical
        for hyperparameter in open_strengths
    }


@dataclass(eq=False)
class _Line:
    coordinates: _Coordinates
    # The ranges of the open strengths and the search along them, or else the trials of the listed candidates.
    ranges: Mapping[str, StrengthRange] = field(default_factory=dict)
    search: LineSearch | None = None
    listed_trials: Sequence[Trial] = ()

    @property
    def trials(self) -> Sequence[Trial]:
        return self.listed_trials if self.search is None else self.search.trials

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.cost)

    def find_null_strength(self, trial: Trial) -> str | None:
        """Return the strength that sets the top of the line, if `trial` is the null model there."""
        if self.search is None or not self.search.is_null_model(trial):
            return None
        keys = {name: (each.has_nonsmooth, trial.assignment[name] / each.top) for name, each in self.ranges.items()}
        return max(keys, key=keys.__getitem__)


class _Search:
    def __init__(
        self, trainer: Trainer, cv: Any, validator_type: type[CrossValidator], *, may_standardize: bool
    ) -> None:
        spec = trainer.spec
        self._trainer = trainer
        self._metric = spec.options["metric"]
        get_metric(self._metric, trainer.data.target)  # raises an error if it does not apply

        self._candidates: dict[str, Sequence[Any]] = {
            hyperparameter.name: sorted(set(hyperparameter.tune.candidates), reverse=hyperparameter.is_strength)
            for hyperparameter in spec.hyperparameters
            if hyperparameter.tune.candidates
        }
        self._start: dict[str, Any] = get_middle_candidates(spec)
        self._open_strengths = [
            hyperparameter for hyperparameter in spec.hyperparameters if not hyperparameter.tune.candidates
        ]
        data = trainer.compile(self._start).data if spec.features else trainer.data
        if may_standardize and needs_standardize_choice(spec, data):
            self._candidates = {STANDARDIZE: [False, "numeric"], **self._candidates}
            self._start[STANDARDIZE] = False
        self._ranges: dict[tuple[object, ...], dict[str, StrengthRange]] = {}
        self._guess = self._start | {name: each.typical for name, each in self._find_ranges(self._start).items()}
        trainer.check_solvable(self._guess)

        # The loss of the label classifiers does not depend on an output code, so a code is tuned last, on accuracy.
        code_parts = set(map(id, walk_nodes(spec.output_call))) if self._metric in LOSS_MULTIPLES else set()
        self._code_names = [
            hyperparameter.name for hyperparameter in spec.hyperparameters if id(hyperparameter.tune) in code_parts
        ]
        self._implicit_names = {
            hyperparameter.name for hyperparameter in spec.hyperparameters if hyperparameter.tune.is_implicit
        }
        self._axis = self._choose_axis(spec.hyperparameters)
        loss = trainer.compile(self._guess).risk.loss
        self._is_asymptotic = loss.asymptotic
        # A refit reads the exact zeros of a solution, which a provisional one may lack.
        is_large_scan = (
            bool(self._open_strengths) and data.X.size >= _MIN_LARGE_ENTRIES and len(data.Y) >= _MIN_LARGE_ROWS
        )
        fold_settings = replace(
            trainer.settings.for_folds(is_large_scan=is_large_scan), provisional=not spec.options[RELAX]
        )
        self._validator = validator_type(trainer, cv, fold_settings, loss)
        self._lines: dict[tuple[object, ...], _Line] = {}
        self._code_trials: dict[str, list[Trial]] = {}
        self._progress = Progress("tuning")

    def _choose_axis(self, hyperparameters: Sequence[Hyperparameter]) -> str | None:
        """Return the strength that varies along a line: an open one, nonsmooth if possible, or else a listed one."""
        if ranges := self._find_ranges(self._start):
            return max(ranges, key=lambda name: ranges[name].has_nonsmooth)
        return next((hyperparameter.name for hyperparameter in hyperparameters if hyperparameter.is_strength), None)

    def run(self) -> TuningResult:
        try:
            with self._progress:
                self._search_coordinates()
                self._search_code()
        except SolverTimeoutError:
            return self._summarize(timed_out=True)
        return self._summarize(timed_out=False)

    def _search_coordinates(self) -> None:
        ranges = self._find_ranges(self._start)
        has_nonsmooth = any(each.has_nonsmooth for each in ranges.values())
        ratios = {
            name: _WEAK_QUADRATIC_RATIO if has_nonsmooth and not each.has_nonsmooth else 0.0
            for name, each in ranges.items()
        }
        start = {name: value for name, value in (self._start | ratios).items() if name != self._axis}
        names = [name for name in {**self._candidates, **ratios} if name in start and name not in self._code_names]
        self._search_line(start)
        for name in names * (_MAX_ROUNDS if len(names) > 1 else 1):
            if name in ratios:
                self._search_ratio(name)
            else:
                self._search_candidates(name)
        if (search := self._best_line.search) is not None:
            search.scan()

    def _search_candidates(self, name: str) -> None:
        """Try the candidates outward from the current one. Neighbors of an implicit grid have similar strengths."""
        origin = self._best_line
        candidates = self._candidates[name]
        current = candidates.index(origin.coordinates[name])
        for side in candidates[current + 1 :], candidates[:current][::-1]:
            line = origin
            for value in side:
                neighbor = line if name in self._implicit_names else None
                line = self._search_line({**origin.coordinates, name: value}, neighbor)

    def _search_ratio(self, name: str) -> None:
        """Step the ratio of the strength `name` to the axis both ways, then bisect around the best."""

        def step_from(line: _Line, step: float) -> _Line:
            return self._search_line({**line.coordinates, name: line.coordinates[name] + step}, line)

        origin = self._best_line
        for step in _RATIO_STEP, -_RATIO_STEP:
            if step < 0 and self._is_weak_enough(origin, name):
                break
            previous = origin
            for _ in range(_MAX_RATIO_STEPS):
                line = step_from(previous, step)
                best = self._best_line.best
                is_improving = line.best.cost < (1 - _RATIO_GAIN) * previous.best.cost
                keeps_rising = line.best.cost > (1 + _RATIO_GAIN) * previous.best.cost > (1 + _RATIO_GAIN) * best.cost
                is_saturated = not is_improving and self._is_saturated(line, previous, name, step)
                if is_saturated or keeps_rising or _is_worse(line.best, best):
                    break
                previous = line
        for step in _RATIO_STEP, _RATIO_STEP / 2:
            center = self._best_line
            for sign in -1, 1:
                neighbor = self._lines.get(
                    _to_key({**center.coordinates, name: center.coordinates[name] + sign * step})
                )
                if neighbor is not None and neighbor.best.cost > (1 + _RATIO_GAIN) * center.best.cost:
                    step_from(center, sign * step / 2)

    def _is_weak_enough(self, line: _Line, name: str) -> bool:
        """Return whether a quadratic strength has so little effect one step above its start that it has none there."""
        assert self._axis is not None
        if line.coordinates[name] != _WEAK_QUADRATIC_RATIO:
            return False
        stronger = self._lines[_to_key({**line.coordinates, name: _WEAK_QUADRATIC_RATIO + _RATIO_STEP})].best
        change = line.best.assignment[self._axis] / stronger.assignment[self._axis]
        return bool(change < _SAME_STRENGTH_FACTOR and stronger.cost < (1 + _MAX_WEAK_EFFECT) * line.best.cost)

    def _is_saturated(self, line: _Line, previous: _Line, name: str, step: float) -> bool:
        """Return whether moving the ratio further by `step` would leave the best model on the line unchanged."""
        assert self._axis is not None
        strengths = line.best.assignment
        weakened, strengthened = (name, self._axis) if step < 0 else (self._axis, name)
        if strengths[weakened] <= _NEGLIGIBLE_FACTOR * line.ranges[weakened].bottom:
            return True
        if line.search is not None and line.search.is_null_model(line.best):
            return bool(step > 0 and strengths[name] >= _NEGLIGIBLE_FACTOR * line.ranges[name].top)
        # If the weakened term mattered, the other would have made up for it.
        return bool(strengths[strengthened] < _SAME_STRENGTH_FACTOR * previous.best.assignment[strengthened])

    def _search_code(self) -> None:
        assignment = self._best_line.best.assignment
        for name in self._code_names:
            assignments = [{**assignment, name: value} for value in self._candidates[name]]
            self._code_trials[name] = self._evaluate(assignments, "accuracy")
            assignment = min(self._code_trials[name], key=lambda trial: trial.cost).assignment

    def _search_line(self, coordinates: _Coordinates, neighbor: _Line | None = None) -> _Line:
        """Return the line at `coordinates`, searched near the best strength of `neighbor` or else throughout."""
        if (key := _to_key(coordinates)) in self._lines:
            return self._lines[key]
        line = self._lines[key] = _Line(coordinates)
        axis = self._axis
        if axis is None:
            line.listed_trials = self._evaluate([coordinates], self._metric)
        elif axis in self._candidates:
            assignments = [{**coordinates, axis: value} for value in self._candidates[axis]]
            line.listed_trials = self._evaluate(assignments, self._metric)
        else:
            line.ranges = self._find_ranges(coordinates)
            line.search = self._create_line_search(line, axis)
            if neighbor is None:
                line.search.scan()
            else:
                line.search.search_near(neighbor.best.assignment[axis])
        return line

    def _create_line_search(self, line: _Line, axis: str) -> LineSearch:
        # Each open strength is this multiple of the axis. At the coordinate 0 all are typical together.
        multiples = {
            name: each.typical / line.ranges[axis].typical * 10 ** line.coordinates.get(name, 0.0)
            for name, each in line.ranges.items()
        }

        def evaluate(strengths: Sequence[float]) -> list[Trial]:
            scaled = [{name: multiple * strength for name, multiple in multiples.items()} for strength in strengths]
            return self._evaluate([{**line.coordinates, **values} for values in scaled], self._metric)

        tops = [each.top / multiples[name] for name, each in line.ranges.items() if each.has_nonsmooth]
        joint_range = StrengthRange(
            top=min(tops, default=line.ranges[axis].top),
            bottom=min(each.bottom / multiples[name] for name, each in line.ranges.items()),
            has_nonsmooth=bool(tops),
            has_quadratic=len(multiples) > 1 or line.ranges[axis].has_quadratic,
        )
        spec = self._trainer.spec
        return LineSearch(
            joint_range,
            evaluate,
            self._trainer.labeled_row_count,
            is_asymptotic=self._is_asymptotic,
            is_multiscale=spec.relates_features or spec.options[STANDARDIZE] is False,
        )

    def _find_ranges(self, coordinates: _Coordinates) -> dict[str, StrengthRange]:
        listed = {name: value for name, value in coordinates.items() if name in self._candidates}
        if (key := _to_key(listed)) not in self._ranges:
            # With several open strengths, λ_max of each depends on the others, and an estimate serves.
            precision = 1 / NONSMOOTH_GRID_RATIO if len(self._open_strengths) == 1 else None
            find_range = partial(find_strength_range, self._trainer, others=listed, precision=precision)
            self._ranges[key] = {
                hyperparameter.name: find_range(hyperparameter) for hyperparameter in self._open_strengths
            }
        return self._ranges[key]

    def _evaluate(self, assignments: Sequence[Assignment], metric: str) -> list[Trial]:
        trials = self._validator.evaluate(assignments, metric)
        self._progress.advance(len(trials))
        return trials

    @property
    def _best_line(self) -> _Line:
        return min((line for line in self._lines.values() if line.trials), key=lambda line: line.best.cost)

    def _summarize(self, *, timed_out: bool) -> TuningResult:
        if not any(line.trials for line in self._lines.values()):
            return TuningResult(self._guess, timed_out=timed_out)
        best_line = self._best_line
        trials = {name: self._profile(best_line, name) for name in best_line.coordinates}
        if self._axis is not None:
            trials[self._axis] = list(best_line.trials)
        trials |= self._code_trials
        selected = self._select_trial(best_line)
        chosen = dict(selected.assignment)
        for name, code_trials in self._code_trials.items():
            chosen[name] = min(code_trials, key=lambda trial: trial.cost).assignment[name]
        names = [hyperparameter.name for hyperparameter in self._trainer.spec.hyperparameters] + [STANDARDIZE] * (
            STANDARDIZE in chosen
        )
        return TuningResult(
            chosen={name: chosen[name] for name in names},
            curves={name: _create_curve(name, trials[name]) for name in names},
            null_strength_name=best_line.find_null_strength(selected),
            timed_out=timed_out,
            start=self._validator.find_start(best_line.best),
        )

    def _select_trial(self, line: _Line) -> Trial:
        """Return the best trial or, under `selection=one_se`, the strongest within one standard error of it."""
        best = line.best
        if self._trainer.spec.options["selection"] == "best":
            return best
        return next(trial for trial in line.trials if trial.cost <= best.cost + best.standard_error)

    def _profile(self, center: _Line, name: str) -> list[Trial]:
        """Return the best trial of each line that differs from `center` in the coordinate `name` at most."""
        trials = [
            line.best
            for line in self._lines.values()
            if line.trials and {**line.coordinates, name: None} == {**center.coordinates, name: None}
        ]
        if name in self._candidates:
            return sorted(trials, key=lambda trial: self._candidates[name].index(trial.assignment[name]))
        return sorted(trials, key=lambda trial: -trial.assignment[name])


def _is_worse(trial: Trial, best: Trial) -> bool:
    """Return whether `trial` costs clearly more than `best`, or somewhat more by two paired standard errors."""
    differences = trial.fold_scores - best.fold_scores
    margin = max(2 * float(compute_standard_error(differences[~np.isnan(differences)])), _RATIO_GAIN * best.cost)
    return trial.cost > min(compute_clear_rise(best), best.cost + margin)


def _to_key(coordinates: _Coordinates) -> tuple[object, ...]:
    return tuple(sorted(coordinates.items()))


def _create_curve(name: str, trials: Sequence[Trial]) -> Curve:
    values = [trial.assignment[name] for trial in trials]
    if name == STANDARDIZE:
        values = [str(value).lower() for value in values]
    fold_scores = np.column_stack([trial.fold_scores for trial in trials])
    defined_folds = ~np.isnan(fold_scores).all(axis=1)
    return Curve(np.array(values), fold_scores[defined_folds], trials[0].metric, trials[0].higher_is_better)
