"""The active learning loop: ask, tell, fit."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from regdsl.api.active.batch import EXCLUDED, select_batch
from regdsl.api.active.scoring import STRATEGIES
from regdsl.api.active.view import View
from regdsl.api.evaluation.nested import FitOptions, evaluate_candidates
from regdsl.api.evaluation.results import Evaluation
from regdsl.api.results import Fit
from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.data.frames import split_labels
from regdsl.data.frames.dataframes import get_series_name
from regdsl.data.target import Target, is_unknown
from regdsl.labels.class_column import ClassColumn
from regdsl.labels.literals import find_overlaps
from regdsl.labels.rule_set import RuleSet
from regdsl.language.nodes import unwrap_value
from regdsl.language.parameter_types import is_integer
from regdsl.language.rules import Rule
from regdsl.language.spec import Spec
from regdsl.training.binding import bind_features, get_loss_name
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import Array, iter_chunks

if TYPE_CHECKING:
    import networkx as nx

# Scoring holds about this many temporaries per (row, label). Chunks are sized so that they stay in the CPU cache.
_TEMPORARIES_PER_SCORE = 16


class ActiveLearner:
    """Pool-based active learning: chooses which labels of which rows, or which rows' classes, to ask for.

    Parameters
    ----------
    spec : Spec or sequence of Spec
        A spec with a two-class loss or, for a column of classes, `multinomial`. For co-testing, one spec per view.
    X : array, sparse matrix or data frame, or a sequence of them
        The pool of rows. For co-testing, one matrix per view, or one for all.
    Y : array or data frame of shape (n_rows, n_labels) or (n_rows,)
        1, 0, or NaN for unknown. Or a column of classes, with None or NaN for unknown. Every entry may be unknown.
    constraints : networkx.DiGraph, optional
        Rules between labels, in addition to those of the spec. For a column of classes they are its taxonomy.
    strategy : {"auto", "voi", "voi_zero_one", "entropy", "least_confidence", "random"}
        How queries are scored.
    task, sample_weight, groups : array-like of shape (n_rows,), optional
        As in `fit`.
    classes : sequence, optional
        Declares `Y` a column of these classes. It is needed if neither `Y` nor the taxonomy has them all.

    Attributes
    ----------
    labels : tuple
        The column names of `Y`, or else its column indices. For a column of classes: the classes, then their ancestors.
    class_column : ClassColumn or None
        For a column of classes, its `name` and its `classes`. The name is that of the series `Y`, or else "class".
    """

    def __init__(
        self, spec: Spec | Sequence[Spec], X: Any, Y: Any, constraints: nx.DiGraph[Any] | None = None,
        strategy: str = "auto", *, task: Any = None, sample_weight: Any = None, groups: Any = None,
        classes: Iterable[Hashable] | ClassColumn | None = None,
    ) -> None:  # fmt: skip
        if not isinstance(strategy, str) or strategy not in STRATEGIES:
            hint = did_you_mean(str(strategy), STRATEGIES) or f"; use {', '.join(STRATEGIES)}"
            raise Error(f"unknown strategy {strategy!r}{hint}")
        self._strategy = STRATEGIES[strategy]
        self._is_co_testing = isinstance(spec, list | tuple)
        view_inputs = _pair_specs_with_features(spec, X)
        rules = tuple(dict.fromkeys(rule for view_spec, _ in view_inputs for rule in view_spec.rules))
        rules += () if constraints is None else Spec().constraint(constraints).rules

        values, names = split_labels(Y)
        self.class_column = (
            classes if isinstance(classes, ClassColumn) else _find_class_column(Y, values, rules, classes)
        )
        if (column := self.class_column) is not None:
            values = values if column is classes else column.encode(values.ravel())
        signs = convert_to_signs(values)
        self._shape = values.shape
        self.labels: tuple[Hashable, ...] = (
            column.labels if column else (values.ndim == 2 and names) or tuple(range(signs.shape[1]))
        )
        self._rule_set = RuleSet(column.rules if column else rules, self.labels)
        self._signs = self._rule_set.fill_implied(signs)

        if column is not None:
            target = Target("multiclass", column.classes, classes=np.array(column.classes))
        else:
            target = Target("multilabel" if values.ndim == 2 else "binary", self.labels, values.ndim == 2, np.arange(2))
        self._views = []
        for view_spec, features in view_inputs:
            # y is a placeholder, because `Dataset.from_inputs` rejects labels that do not have both classes yet.
            pool = Dataset.from_inputs(
                bind_features(view_spec, features), np.zeros(len(signs)), classifies=False, task=task,
                sample_weight=sample_weight, groups=groups, allows_missing=bool(view_spec.features),
            )  # fmt: skip
            pool = replace(pool, target=replace(target, tasks=pool.target.tasks))
            self._views.append(View(replace(view_spec, rules=() if column else rules), pool))
        self._asked = np.zeros(signs.shape, dtype=bool)
        self._pending = np.zeros(signs.shape, dtype=bool)
        self._rng = np.random.default_rng(view_inputs[0][0].options["seed"])
        self._needs_refit = True

    @property
    def Y(self) -> Array:
        """A copy of the known labels and all that they imply: 1, 0, or NaN for unknown."""
        return np.where(self._signs, self._signs > 0, np.nan).reshape(self._shape)

    def ask(self, count: int = 1) -> list[tuple[int, Hashable]]:
        """Select the next queries. None is known or was asked before, and no answer among them can imply another.

        Parameters
        ----------
        count : int
            The maximum number of queries.

        Returns
        -------
        list of (row, label)
            Empty when no query is left. For a column of classes, the label is that column's name.
        """
        if isinstance(count, bool) or not is_integer(unwrap_value(count), 0):
            raise Error(f"count, the number of questions, must be an integer of at least 0, got {count!r}")
        scores = self._compute_scores()
        if self.class_column is not None:
            return [(row, self.class_column.name) for row in self._select_rows(scores, count)]
        related = self._rule_set.dependency_mask
        query_counts = self._asked.sum(axis=0)
        # A query that a pending answer may imply is selected only when no other is left.
        rows = np.flatnonzero(self._pending.any(axis=1))
        is_deferred = find_overlaps(related, (self._pending[rows] & (self._signs[rows] == 0)).T)
        original_scores = scores[:, rows]
        scores[:, rows] = np.where(is_deferred, EXCLUDED, original_scores)
        if not (batch := select_batch(scores, count, query_counts, related, self._rng)):
            scores[:, rows] = original_scores
            batch = select_batch(scores, count, query_counts, related, self._rng)
        for index in batch:
            self._asked[index] = self._pending[index] = True
        return [(row, self.labels[column]) for row, column in batch]

    def tell(self, row: int, label: Hashable, value: object) -> None:
        """Record an answer, whether or not it was asked for, and all labels that it implies.

        Parameters
        ----------
        row : int
            The row's index in `X`.
        label : hashable
            One of `labels`, or the name of the column of classes.
        value : object
            The answer: 1, 0, True or False, or for the column of classes a class or an ancestor. None skips the query
            permanently.

        Raises
        ------
        Error
            If the answer contradicts the known labels. The learner is then unchanged.
        """
        index = self._validate_index(row, label)
        row, column = index
        if np.ndim(value) or not is_unknown(np.array(value)):  # type: ignore[arg-type]
            self._record_answer(row, *self._parse_answer(column, value))
        self._asked[index] = True
        self._pending[index] = False

    def expect(self, row: int, label: Hashable) -> None:
        """Mark a query as pending, as if `ask` had returned it.

        Parameters
        ----------
        row, label
            As in `tell`.
        """
        index = self._validate_index(row, label)
        self._asked[index] = self._pending[index] = True

    def scores(self) -> Array:
        """Return the strategy's score of each query, or NaN if it is known or asked.

        The shape is that of `Y` or, for a column of classes, (n_rows,).
        """
        scores = self._compute_scores()
        scores = scores.max(axis=0) if self.class_column else scores.T.reshape(self._shape)
        return np.where(scores > EXCLUDED, scores, np.nan)

    def evaluate(self, metric: str | None = None, cv: Any = 5, *, baselines: bool = False) -> Evaluation:
        """Score the spec on the labeled rows, by nested cross-validation.

        The queries are not a random sample of the pool, so the score on new rows may be higher or lower.

        Parameters
        ----------
        metric, cv, baselines
            As in `regdsl.evaluate`.

        Returns
        -------
        Evaluation
            Of "spec" or, under co-testing, of "view 1", "view 2" and so on.
        """
        candidates = {
            f"view {number}" if self._is_co_testing else "spec": view.create_candidate(self._signs)
            for number, view in enumerate(self._views, 1)
        }
        return evaluate_candidates(candidates, metric, cv, FitOptions(), baselines=baselines)

    def fit(self, solver: str = "auto", tol: float = 1e-6) -> Fit | list[Fit]:
        """Tune and fit the spec on the labeled rows.

        Parameters
        ----------
        solver, tol
            As in `regdsl.fit`.

        Returns
        -------
        Fit or list of Fit
            Under co-testing, one per view. For a column of classes it predicts the class.
        """
        fits = [view.fit(self._signs, solver, tol) for view in self._views]
        return fits if self._is_co_testing else fits[0]

    def _compute_scores(self) -> Array:
        """Return the scores of shape (labels, rows), with `EXCLUDED` for known and asked labels."""
        if self._needs_refit and self._strategy.reward is not None:
            for view in self._views:
                view.refit(self._signs)
            self._needs_refit = False
        row_count, label_count = self._signs.shape
        scores = np.zeros((label_count, row_count), dtype=np.float32)
        if self._strategy.reward is not None:
            for rows in iter_chunks(row_count, _TEMPORARIES_PER_SCORE * label_count):
                scores[:, rows] = self._score_classes(rows) if self.class_column else self._score_labels(rows)
        is_closed = (self._signs != 0) | self._asked
        if self.class_column is not None:
            has_class = (self._signs[:, : len(self.class_column.classes)] > 0).any(axis=1)
            is_closed = (has_class | self._asked.all(axis=1))[:, None]
        np.copyto(scores.T, EXCLUDED, where=is_closed)
        return scores

    def _score_labels(self, rows: slice) -> Array:
        margin_scales = self._strategy.get_margin_scales(self._rule_set)
        probabilities = [view.compute_probabilities(rows, margin_scales) for view in self._views]
        return self._strategy.compute_scores(probabilities, self._signs[rows], self._rule_set).T

    def _score_classes(self, rows: slice) -> Array:
        """Return each row's score under its most probable class, and `EXCLUDED` under the other labels."""
        assert self.class_column is not None
        is_possible = self._signs[rows, : len(self.class_column.classes)] >= 0
        probabilities = [view.compute_class_probabilities(rows, is_possible) for view in self._views]
        is_predicted = np.arange(len(self.labels))[:, None] == np.sum(probabilities, axis=0).argmax(axis=1)
        return np.where(is_predicted, self._strategy.score_rows(probabilities), EXCLUDED)

    def _select_rows(self, scores: Array, count: int) -> list[int]:
        """Select rows whose class to ask for, round-robin over their predicted classes."""
        label_count = len(self.labels)
        related = np.ones((label_count, label_count), dtype=bool)
        rows = [row for row, _ in select_batch(scores, count, np.zeros(label_count, np.intp), related, self._rng)]
        self._asked[rows] = self._pending[rows] = True
        return rows

    def _validate_index(self, row: int, label: Hashable) -> tuple[int, int | slice]:
        """Return the index of a query in `_signs`. A query for the class covers its whole row."""
        if not isinstance(row, int | np.integer) or not 0 <= row < len(self._signs):
            raise Error(f"row must be an index from 0 to {len(self._signs) - 1}, got {row!r}")
        asks_class = self.class_column is not None and label == self.class_column.name
        return int(row), slice(None) if asks_class else self._rule_set.get_label_index(label)

    def _parse_answer(self, column: int | slice, value: Any) -> tuple[int, int]:
        """Return the label that an answer settles, and its sign."""
        if isinstance(column, slice):
            assert self.class_column is not None
            return self.class_column.get_label_index(value), 1
        if np.ndim(value) or value not in (0, 1):
            raise Error(f"value must be 1, 0, True or False, or None to skip, got {value!r}")
        return column, 1 if value else -1

    def _record_answer(self, row: int, column: int, sign: int) -> None:
        signs = self._signs[row : row + 1].copy()
        if (previous_sign := signs[0, column]) == sign:
            return
        signs[0, column] = sign
        answer = f"the answer {'yes' if sign > 0 else 'no'} for {self.labels[column]!r} in row {row}"
        # A violated rule is reported first, because it explains why the label was known.
        propagated = self._rule_set.fill_implied(signs, lambda _: f"{answer} contradicts earlier ones, as it")
        if previous_sign:
            raise Error(f"{answer} contradicts the earlier {'no' if sign > 0 else 'yes'}")
        self._signs[row] = propagated[0]
        self._needs_refit = True


def convert_to_signs(values: np.ndarray) -> np.ndarray:
    """Convert labels of 1, 0 and NaN to an int8 matrix of 1, −1 and 0."""
    if values.ndim not in (1, 2) or not values.size:
        raise Error(f"Y must have one row per row of X and one column per label, got the shape {values.shape}")
    values = values.reshape(len(values), -1)
    is_positive = values == 1
    is_negative = values == 0
    if not (is_valid := is_positive | is_negative | is_unknown(values)).all():
        row, column = np.argwhere(~is_valid)[0]
        entry = f"row {row}, column {column} has {values[row].tolist()[column]!r}"
        raise Error(f"Y must hold 1, 0, or NaN for unknown, but {entry}; classes go in a single column")
    return np.asarray(is_positive.astype(np.int8) - is_negative.astype(np.int8))


def _find_class_column(
    Y: Any, values: np.ndarray, rules: Sequence[Rule], classes: Iterable[Hashable] | None
) -> ClassColumn | None:
    """Return `Y` as a column of classes, unless it holds yes/no labels."""
    if classes is not None and (isinstance(classes, str) or not isinstance(classes, Iterable)):
        raise Error(f"classes must be a list of classes, got {classes!r}")
    if values.shape[1:] not in ((), (1,)) or not values.ndim:
        if classes is not None:
            raise Error(f"with classes, Y must be a single column, got the shape {values.shape}")
        return None
    known = values[~is_unknown(values)]
    if known.dtype.kind == "f" and (known != np.rint(known)).any():
        return None  # `convert_to_signs` reports the row
    if classes is None and (categories := getattr(getattr(Y, "dtype", None), "categories", None)) is not None:
        classes = None if set(categories) <= {0, 1} else list(categories)
    if classes is None and not rules and ((known == 0) | (known == 1)).all():
        return None
    name = (split_labels(Y)[1] or [get_series_name(Y)])[0]
    listed = None if classes is None else [unwrap_value(label) for label in classes]
    return ClassColumn.learn(name or "class", values.ravel(), rules, listed)


def _pair_specs_with_features(spec: Any, X: Any) -> list[tuple[Spec, Any]]:
    specs = list(spec) if isinstance(spec, list | tuple) else [spec]
    for view_spec in specs or [spec]:
        get_loss_name(view_spec)  # raises unless it is a complete spec
    is_list_of_matrices = isinstance(X, list | tuple) and all(len(getattr(part, "shape", ())) == 2 for part in X)
    matrices = list(X) if is_list_of_matrices else [X] * len(specs)
    if len(matrices) != len(specs):
        raise Error(f"co-testing takes one spec for each matrix of X, got {len(specs)} and {len(matrices)}")
    return list(zip(specs, matrices, strict=True))
