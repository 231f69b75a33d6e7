"""Searches a geometric grid of strengths for the least validation cost."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil, log, nan

from regdsl.data.metrics import LOSS_MULTIPLES
from regdsl.training.strength_range import StrengthRange
from regdsl.training.validation import Trial


@dataclass(frozen=True)
class _Spacing:
    # The ratio of consecutive grid values.
    ratio: float
    first_batch_size: int
    batch_size: int
    # The grid steps between probes of a flat stretch.
    stride: int
    # A rising cost does not fall again once the training objective is this fraction of the validation loss.
    overfit_fraction: float


_NONSMOOTH_SPACING = _Spacing(ratio=10**-0.125, first_batch_size=9, batch_size=5, stride=4, overfit_fraction=0.25)
_QUADRATIC_SPACING = _Spacing(ratio=10**-0.4, first_batch_size=7, batch_size=3, stride=2, overfit_fraction=0.1)
NONSMOOTH_GRID_RATIO = _NONSMOOTH_SPACING.ratio

# Costs are flat if they differ by this fraction of the least cost, or of the costs' range if that is less.
_FLAT_TOLERANCE = 2e-3
# Smaller relative differences between costs are errors of the folds' solvers.
_SOLVER_NOISE = 5e-5
# A cost has clearly risen at one standard error above the least, clipped to these fractions of the least.
_MIN_RISE = 0.05
_MAX_RISE = 0.25
# A useless coefficient raises the loss by about 1/n of itself, so on many rows this many are a clear rise too.
_USELESS_COEFFICIENT_COUNT = 25
_MIN_RISE_ON_MANY_ROWS = 0.01
# The model interpolates once its training objective is this fraction of the null model's.
_INTERPOLATION_FRACTION = 1e-3
# Above this ratio of training objective to validation loss, a finer scale may lower a cost that has clearly risen.
_UNDERFIT_FRACTION = 0.5
# While the cost keeps falling, the grid may pass either end of the strength's range by this factor.
_MAX_OVERSHOOT = 1e6
_GALLOP_STRIDE = 3
# A cost below this fraction of the costs' range is perfect.
_PERFECT_FRACTION = 1e-6
_ASYMPTOTIC_PERFECT_FRACTION = 1e-3
# At this fraction of the training objective at the top, classes are separated and weaker strengths only rescale.
_SEPARATION_FRACTION = 1e-5


def compute_clear_rise(best: Trial, row_count: float = 1) -> float:
    """Return the cost above which a trial is clearly worse than `best`."""
    rise = min(max(best.standard_error, _MIN_RISE * best.cost), _MAX_RISE * best.cost)
    if best.metric == "loss":
        rise = min(rise, max(_USELESS_COEFFICIENT_COUNT / row_count, _MIN_RISE_ON_MANY_ROWS) * best.cost)
    return best.cost + rise


def _compute_fit_ratio(trial: Trial, null: Trial) -> float:
    """Return the training objective over the validation loss, each relative to that of `null`, or NaN if unknown."""
    divisor = trial.cost * null.training_objective
    return trial.training_objective * null.cost / divisor if trial.metric in LOSS_MULTIPLES and divisor else nan


class LineSearch:
    """The grid `strengths.top`·ratioᵏ and its trials, by the index k.

    Parameters
    ----------
    strengths : StrengthRange
    evaluate : callable
        Maps decreasing strengths to their trials.
    row_count : int
        The number of labeled rows.
    is_asymptotic : bool
        Whether the loss falls forever on separable classes.
    is_multiscale : bool
        Whether the model's directions may differ greatly in scale, as under an operator. They then enter one scale
        after another, and the cost may fall again after it has risen.
    """

    def __init__(
        self,
        strengths: StrengthRange,
        evaluate: Callable[[Sequence[float]], list[Trial]],
        row_count: int,
        *,
        is_asymptotic: bool,
        is_multiscale: bool,
    ) -> None:
        # A quadratic path is cheap to the end, and fits its weak directions last.
        self._row_count = row_count if strengths.has_nonsmooth else 1
        self._top = strengths.top
        self._evaluate_strengths = evaluate
        self._is_asymptotic = is_asymptotic
        self._is_multiscale = is_multiscale
        self._spacing = _NONSMOOTH_SPACING if strengths.has_nonsmooth else _QUADRATIC_SPACING
        self._bottom_index = self._find_index(strengths.bottom)
        # A quadratic term never reaches the null model, so stronger values may still be better.
        self._min_index = self._find_index(strengths.top * _MAX_OVERSHOOT) if strengths.has_quadratic else 0
        self._max_index = self._find_index(strengths.bottom / _MAX_OVERSHOOT)
        self._trials: dict[int, Trial] = {}
        self._is_scanned = False

    @property
    def trials(self) -> list[Trial]:
        """From the strongest value to the weakest."""
        return [self._trials[index] for index in sorted(self._trials)]

    def is_null_model(self, trial: Trial) -> bool:
        """Under a quadratic term the top of the range is not yet null, so the cost must be flat from there on."""
        index = next(index for index, each in self._trials.items() if each is trial)
        return index <= 0 and self._is_flat([index, min(self._trials)])

    def scan(self) -> None:
        """Descend from the top until the cost has clearly risen or the model has saturated.

        A flat stretch is crossed in long strides. If the cost stays flat to the end, those probes are discarded.
        """
        if self._is_scanned:
            return
        self._is_scanned = True
        spacing = self._spacing
        visited = self._evaluate(range(spacing.first_batch_size))
        probes: list[int] = []
        while not self._is_finished(visited):
            is_flat = self._is_flat(visited[-len(probes) - 3 :])
            step = spacing.stride if is_flat or self._has_clearly_risen(visited) else 1
            size = spacing.batch_size if is_flat else self._predict_batch_size(visited)
            batch = self._evaluate(visited[-1] + step * count for count in range(1, size + 1))
            probes = probes + batch if is_flat else []
            visited += batch
        if self._is_flat(visited[-len(probes) - 1 :]):
            for index in probes:
                del self._trials[index]
        self._descend()

    def search_near(self, strength: float) -> None:
        """Find the local minimum next to `strength`, or scan the whole range if the cost is constant there."""
        center = min(max(self._find_index(strength), self._min_index + 1), self._max_index)
        costs = [self._trials[index].cost for index in self._evaluate(range(center - 1, center + 2))]
        if max(costs) - min(costs) <= _SOLVER_NOISE * min(costs) and center < self._bottom_index:
            self.scan()
        else:
            self._gallop(center)

    def _gallop(self, center: int) -> None:
        """Move downhill from `center` in strides, until the cost rises or its remaining decrease is negligible."""
        stronger, middle, weaker = (self._trials[center + offset].cost for offset in (-1, 0, 1))
        # The parabola through these three costs has its minimum |slope| / curvature steps from the center.
        is_far = abs(weaker - stronger) / 2 > _GALLOP_STRIDE * (stronger - 2 * middle + weaker)
        direction = self._best_index - center if is_far else 0
        visited = [center, center + direction]
        while direction and self._min_index <= (index := visited[-1] + _GALLOP_STRIDE * direction) <= self._max_index:
            visited += self._evaluate([index])
            earlier, previous, latest = (self._trials[each].cost for each in visited[-3:])
            if latest >= previous:
                break
            if previous - latest < min(earlier - previous, _FLAT_TOLERANCE * latest):
                return
        self._descend(_FLAT_TOLERANCE * self._trials[self._best_index].cost)

    def _predict_batch_size(self, visited: Sequence[int]) -> int:
        """Return the steps until a parabola through the last three costs has clearly risen."""
        costs = [self._trials[index].cost for index in visited[-3:]]
        slope = costs[2] - costs[1]
        curvature = max(slope - (costs[1] - costs[0]), 0.0)
        limit = compute_clear_rise(
            min((self._trials[index] for index in visited), key=lambda trial: trial.cost), self._row_count
        )
        sizes = range(1, self._spacing.batch_size)
        has_risen = (size for size in sizes if costs[2] + size * (slope + (size + 1) / 2 * curvature) > limit)
        return next(has_risen, self._spacing.batch_size)

    def _descend(self, min_gain: float = 0.0) -> None:
        """Evaluate the neighbors of the best value until it is a local minimum or lies on a flat stretch.

        With `min_gain`, also stop once a step decreases the cost by less.
        """
        while True:
            best = self._best_index
            neighbors = [index for index in (best - 1, best + 1) if self._min_index <= index <= self._max_index]
            missing = [index for index in neighbors if index not in self._trials]
            known = [index for index in neighbors if index in self._trials]
            if not missing or (known and self._is_flat([best, *known])):
                return
            self._evaluate(missing)
            if self._trials[best].cost - self._trials[self._best_index].cost < min_gain:
                return

    def _evaluate(self, indices: Iterable[int]) -> list[int]:
        indices = list(indices)
        if missing := [index for index in indices if index not in self._trials]:
            trials = self._evaluate_strengths([self._top * self._spacing.ratio**index for index in missing])
            self._trials.update(zip(missing, trials, strict=True))
            if self._is_asymptotic and 0 in self._trials:
                limit = _SEPARATION_FRACTION * self._trials[0].training_objective
                separated = [index for index in missing if self._trials[index].training_objective < limit]
                self._max_index = min([self._max_index, *separated])
        return indices

    def _find_index(self, strength: float) -> int:
        return ceil(log(strength / self._top, self._spacing.ratio) - 0.5)

    @property
    def _best_index(self) -> int:
        return min(sorted(self._trials), key=lambda index: self._trials[index].cost)

    @property
    def _flat_margin(self) -> float:
        costs = [trial.cost for trial in self._trials.values()]
        least = min(costs)
        cost_range = max(costs) - least
        perfect_fraction = _ASYMPTOTIC_PERFECT_FRACTION if self._is_asymptotic else _PERFECT_FRACTION
        scale = min(max(least, perfect_fraction * cost_range), cost_range)
        return max(_FLAT_TOLERANCE * scale, _SOLVER_NOISE * least)

    def _is_flat(self, indices: Sequence[int]) -> bool:
        costs = [self._trials[index].cost for index in indices]
        return max(costs) - min(costs) <= self._flat_margin

    def _has_clearly_risen(self, visited: Sequence[int]) -> bool:
        *_, previous, latest = trials = [self._trials[index] for index in visited]
        best = min(trials, key=lambda trial: trial.cost)
        return latest.cost > compute_clear_rise(best, self._row_count) and latest.cost >= previous.cost > best.cost

    def _is_finished(self, visited: Sequence[int]) -> bool:
        trials = [self._trials[index] for index in visited]
        best = min(trials, key=lambda trial: trial.cost)
        if visited[-1] >= self._max_index:
            return True
        fit_ratio = _compute_fit_ratio(trials[-1], trials[0])
        may_fall_again = self._is_multiscale and fit_ratio > _UNDERFIT_FRACTION
        if self._has_clearly_risen(visited) and not may_fall_again:
            return True
        is_rising = trials[-1].cost > trials[-2].cost > trials[-3].cost > best.cost
        if is_rising and fit_ratio <= self._spacing.overfit_fraction:
            return True
        interpolates = trials[-1].training_objective <= _INTERPOLATION_FRACTION * trials[0].training_objective
        is_improving = trials[-3].cost - trials[-1].cost > self._flat_margin
        return (interpolates or visited[-1] >= self._bottom_index) and not is_improving
