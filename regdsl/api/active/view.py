"""A view in active learning: one spec on one feature matrix, refitted as answers arrive."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from regdsl.api.evaluation.candidates import Candidate
from regdsl.api.fitting import fit_data
from regdsl.api.results import Fit
from regdsl.common.errors import Error, warn
from regdsl.data.dataset import Dataset
from regdsl.language.spec import Assignment, Spec
from regdsl.model.predictor import Predictor
from regdsl.training.binding import get_loss_name
from regdsl.training.trainer import Settings, Trainer
from regdsl.training.tuning import guess_hyperparameters, tune_hyperparameters
from regdsl_solvers.common.arrays import Array, Mask
from regdsl_solvers.objective.losses import get_loss_type, sigmoid

# There is one fit per batch. Announcing this many solves makes the router choose a specialized solver.
_EXPECTED_SOLVE_COUNT = 12
# Ranking the queries needs few digits.
_RANKING_TOLERANCE = 1e-4
# Cross-validation is uninformative until some label has this many rows of each class.
_MIN_MINORITY_COUNT = 5
# The hyperparameters are tuned again when the number of known labels has grown by this factor.
_RETUNE_GROWTH_FACTOR = 1.5
_MEAN_MARGIN_SAMPLE_SIZE = 4000
# Beyond this margin a float32 probability is 0 or 1, and exp would overflow.
_MAX_MARGIN = 40.0


class View:
    """The models of `spec` on `pool`, which holds every row and the target. Its `Y` is ignored.

    The methods take the known labels as `signs`: 1, −1, or 0 for unknown, of shape (rows, labels).
    """

    def __init__(self, spec: Spec, pool: Dataset) -> None:
        loss_type = get_loss_type(get_loss_name(spec))
        if not loss_type.classifies or (loss_type.couples_outputs and pool.target.kind != "multiclass"):
            raise Error(f"active learning predicts yes/no labels; use a loss such as logistic, not {loss_type.name}")
        self._spec = spec
        self._pool = pool
        self._predictor: Predictor | None = None
        self._warm_start: Array | None = None
        self._mean_margins: Array = np.zeros(0)
        self._chosen: Assignment = {}
        self._known_count_at_tuning = 0

    def refit(self, signs: np.ndarray) -> None:
        """Update the per-label classifiers that rank the queries, from a warm start."""
        data = self._select_labeled_rows(signs)
        if not (minority_count := _count_minority_rows(data)):
            return
        # An output code only decodes predictions, and the ranking does not use it.
        spec = replace(self._spec, output_call=None)
        trainer = Trainer(spec, data, Settings(tol=_RANKING_TOLERANCE, repeats=_EXPECTED_SOLVE_COUNT), self._warm_start)
        known_count = int(np.count_nonzero(signs))
        if minority_count < _MIN_MINORITY_COUNT:
            self._chosen = guess_hyperparameters(trainer)
        elif known_count >= _RETUNE_GROWTH_FACTOR * self._known_count_at_tuning:
            self._chosen = tune_hyperparameters(trainer, None).chosen
            self._known_count_at_tuning = known_count
        trainer.check_solvable(self._chosen)
        trained = trainer.fit(self._chosen)
        self._predictor = trained.linear_predictor
        self._warm_start = trained.result.solution.coefficients
        stride = len(signs) // _MEAN_MARGIN_SAMPLE_SIZE + 1
        self._mean_margins = self._compute_margins(slice(None, None, stride)).mean(axis=0)

    def compute_probabilities(self, rows: slice, margin_scales: Array) -> Array:
        """Return P(label = 1) for `rows`. It is ½ until some label has both classes."""
        X = self._pool.X[rows]
        if self._predictor is None:
            return np.full((X.shape[0], len(self._pool.target.columns)), 0.5, dtype=np.float32)
        margins = self._compute_margins(rows) * margin_scales - (margin_scales - 1) * self._mean_margins
        margins.clip(-_MAX_MARGIN, _MAX_MARGIN, out=margins)
        if self._predictor.has_probabilities:
            return self._predictor.compute_probabilities(X, margins)
        return sigmoid(2 * margins)

    def compute_class_probabilities(self, rows: slice, is_possible: Mask) -> Array:
        """Return each class's probability for `rows`, given that exactly one of the possible ones holds."""
        log_odds = np.zeros(is_possible.shape)
        if self._predictor is not None:
            log_odds += (1 if self._predictor.has_probabilities else 2) * self._compute_margins(rows)
        return np.asarray(softmax(np.where(is_possible, log_odds, -np.inf), axis=1))

    def create_candidate(self, signs: np.ndarray) -> Candidate:
        """Return the spec and the labeled rows, to cross-validate."""
        data = self._select_labeled_rows(signs)
        if _count_minority_rows(data) < _MIN_MINORITY_COUNT:
            raise Error(f"cross-validation needs a label with {_MIN_MINORITY_COUNT} rows of yes and as many of no")
        return Candidate(self._spec, data)

    def fit(self, signs: np.ndarray, solver: str, tol: float) -> Fit:
        """Return the full model of the labeled rows."""
        data = self._select_labeled_rows(signs)
        if not ((data.Y > 0).any() and (data.Y < 0).any()):
            raise Error("a classifier needs two classes; continue until the answers include both a yes and a no")
        spec = self._spec
        settings = Settings(solver, tol, _EXPECTED_SOLVE_COUNT)
        if spec.hyperparameters and _count_minority_rows(data) < _MIN_MINORITY_COUNT:
            warn(f"no label has {_MIN_MINORITY_COUNT} rows of each class yet: too few to tune by cross-validation")
            spec = spec.with_chosen(guess_hyperparameters(Trainer(spec, data, settings)))
        return fit_data(spec, data, settings)

    def _select_labeled_rows(self, signs: np.ndarray) -> Dataset:
        signs = signs[:, : len(self._pool.target.columns)]  # without the ancestors of a column of classes
        is_known = signs > 0 if self._pool.target.kind == "multiclass" else signs != 0
        rows = np.flatnonzero(is_known.any(axis=1) & (self._pool.weights > 0))
        return replace(self._pool.take_training_rows(rows), Y=np.where(signs[rows], signs[rows], np.nan))

    def _compute_margins(self, rows: slice) -> Array:
        assert self._predictor is not None
        task = None if self._pool.task is None else self._pool.task[rows]
        return self._predictor.compute_margins(self._pool.X[rows], task).astype(np.float32)


def _count_minority_rows(data: Dataset) -> int:
    """Return the size of the minority class, for the label where it is largest."""
    return int(np.minimum((data.Y > 0).sum(axis=0), (data.Y < 0).sum(axis=0)).max())
