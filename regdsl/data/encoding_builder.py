"""The state in which `feature` statements, one after another, learn an `Encoding` from the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.data.encoding import Discretizer, Encoding, Recoder, Step
from regdsl.data.frames.columns import prefers_sparse
from regdsl.data.frames.text_column import format_value
from regdsl.data.variables import Kind, Selection, Variable, Variables, create_unknown_column_error
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Mask, to_dense


@dataclass(frozen=True, eq=False)
class Draft:
    """A variable as the statements so far encode it."""

    variable: Variable
    # The columns of the working matrix that hold its features, apart from the missing-value indicator.
    columns: Index
    # The expected number of nonzero features in a row.
    entry_count: float = 1.0
    # If it is encoded from one number: the input column, and the median and the indicator's column once it is imputed.
    source: int | None = None
    median: float | None = None
    indicator_column: int | None = None
    # If it has levels: the number of training rows of each, and of all rows.
    level_counts: tuple[Array, Array] | None = None

    @property
    def name(self) -> str:
        return self.variable.name

    @property
    def all_columns(self) -> Index:
        return self.columns if self.indicator_column is None else np.append(self.columns, self.indicator_column)

    @property
    def feature_names(self) -> tuple[str, ...]:
        indicator_names = () if self.indicator_column is None else (f"{self.name}[missing]",)
        return self.variable.feature_names + indicator_names

    def with_levels(self, kind: Kind, levels: Sequence[str], columns: Index, counts: tuple[Array, Array]) -> Draft:
        feature_names = tuple(f"{self.name}={level}" for level in levels)
        variable = Variable(self.name, kind, feature_names, levels=tuple(levels))
        return replace(self, variable=variable, columns=columns, level_counts=counts)


class EncodingBuilder:
    """The first argument of every encoder of the language.

    Medians, knots, edges and frequencies come from the training rows of positive weight. In a cross-validation fold,
    `Dataset.all_inputs` only decides which features exist, so that they have the same names in every fold.
    """

    def __init__(self, data: Dataset) -> None:
        self.training_inputs = _to_columns(data.X if data.weights.all() else data.X[np.flatnonzero(data.weights)])
        self.all_inputs = self.training_inputs if data.all_inputs is None else _to_columns(data.all_inputs)
        self._weights = data.weights[data.weights > 0]
        self.drafts = {variable.name: self._create_draft(variable) for variable in data.variables}
        self._column_names = data.variables.column_names
        self._steps: list[Step] = []
        self._input_count = self._width = data.X.shape[1]
        self._known_values: dict[str, Array] = {}
        self._required_inputs: list[int] = []

    def _create_draft(self, variable: Variable) -> Draft:
        columns = variable.value_indices
        if variable.kind == "categorical":
            training_sums, all_sums = self._column_sums
            return Draft(variable, columns, level_counts=(training_sums[columns], all_sums[columns]))
        entry_count = len(columns) if variable.kind == "array" else 1
        return Draft(variable, columns, entry_count, source=variable.start if variable.kind == "numeric" else None)

    @cached_property
    def _column_sums(self) -> tuple[Array, Array]:
        return np.asarray(self.training_inputs.sum(axis=0)), np.asarray(self.all_inputs.sum(axis=0))

    def select(self, selection: Selection, kinds: Sequence[Kind] | None = None, advice: str = "") -> list[Draft]:
        """Return the selected variables of the given `kinds`. To name one of another kind is an error."""
        for name in selection.get_names(self._column_names):
            if name not in self.drafts and name not in self._column_names:
                raise create_unknown_column_error(name, [*self.drafts, *self._column_names])
            if kinds is None or not selection.is_explicit:
                continue
            if name not in self.drafts:
                raise Error(f"the column {name!r} is dropped or left out, so it cannot be encoded")
            if (kind := self.drafts[name].variable.kind) not in kinds:
                raise Error(f"the variable {name!r} is of the kind '{kind}', not {' or '.join(kinds)}{advice}")
        all_kinds = {name: draft.variable.kind for name, draft in self.drafts.items()}
        names = selection.select_names(all_kinds, self._column_names)
        return [self.drafts[name] for name in names if kinds is None or all_kinds[name] in kinds]

    def update(self, draft: Draft) -> None:
        self.drafts[draft.name] = draft

    def add_step(self, step: Step, widths: Sequence[int]) -> list[Index]:
        """Append `step`, and return the working columns of each part of its output, given the parts' `widths`."""
        self._steps.append(step)
        start = self._width
        self._width += sum(widths)
        return np.split(np.arange(start, self._width), np.cumsum(widths[:-1], dtype=int))

    def get_values(self, draft: Draft) -> tuple[Array, Array]:
        """Return a numeric variable's values in the training rows and in all rows, with NaN unless it is imputed."""

        def read(X: AnyMatrix) -> Array:
            assert draft.source is not None
            values = to_dense(X[:, draft.source : draft.source + 1]).ravel()
            return values if draft.median is None else np.where(np.isnan(values), draft.median, values)

        values = read(self.training_inputs)
        return values, values if self.all_inputs is self.training_inputs else read(self.all_inputs)

    def compute_quantiles(self, values: Array, ranks: Array, *, interpolates: bool = True) -> Array:
        """Return quantiles of the training rows' `values` without NaN, in which a weight acts like repeating its row.

        Between two values, a quantile is their linear interpolation, or else the higher one.
        """
        is_observed = ~np.isnan(values)
        values = values[is_observed]
        weights = self._weights[is_observed] / self._weights.min(initial=1.0)
        if (weights == 1).all():
            return np.quantile(values, ranks, method="linear" if interpolates else "higher")
        order = np.argsort(values)
        totals = np.cumsum(weights[order])
        positions = ranks * (totals[-1] - 1)
        lower, higher = (
            values[order[totals[:-1].searchsorted(rounded, "right")]]
            for rounded in (np.floor(positions), np.ceil(positions))
        )
        quantiles = lower + positions % 1 * (higher - lower) if interpolates else higher
        return np.select([ranks == 0, ranks == 1], [values.min(), values.max()], quantiles)

    def require_complete(self, draft: Draft) -> None:
        """Reject missing values of a variable, now and at prediction, unless it is imputed."""
        self._required_inputs += draft.columns[draft.columns < self._input_count].tolist()
        if draft.variable.kind == "numeric" and (count := np.count_nonzero(np.isnan(self.get_values(draft)[1]))):
            raise Error(
                f"the variable {draft.name!r} is missing (NaN) in {count:,} rows; "
                f'put impute("{draft.name}") or impute(all_numeric) before this'
            )

    def convert_to_levels(self, drafts: Sequence[Draft], extra_values: Sequence[float] = ()) -> list[Draft]:
        """Return `drafts`, after making each distinct value of the numeric ones a level, and `extra_values` too."""
        numeric = [draft for draft in drafts if draft.variable.kind == "numeric"]
        thresholds = []
        for draft in numeric:
            values = np.unique(np.r_[self.get_values(draft)[1], extra_values])
            thresholds.append(values[~np.isnan(values)])
            if not len(thresholds[-1]):
                raise Error(f"the variable {draft.name!r} is missing in every row; drop it")
            self._known_values[draft.name] = np.append(thresholds[-1], [] if draft.median is None else np.nan)
        levels = [[str(format_value(value)) for value in values.tolist()] for values in thresholds]
        self.discretize(numeric, "categorical", thresholds, levels, is_exact=True)
        return [self.drafts[draft.name] for draft in drafts]

    def discretize(
        self, drafts: Sequence[Draft], kind: Kind, thresholds: Sequence[Array], levels: Sequence[Sequence[str]], *,
        is_exact: bool,
    ) -> None:  # fmt: skip
        """Give numeric variables one level for each of their `thresholds`, as `Discretizer` does."""
        if not drafts:
            return
        step = Discretizer(concatenate_columns(drafts), tuple(thresholds), is_exact)
        parts = self.add_step(step, list(map(len, thresholds)))
        for draft, cuts, names, columns in zip(drafts, thresholds, levels, parts, strict=True):
            training_counts, all_counts = (_count_levels(values, cuts) for values in self.get_values(draft))
            self.update(draft.with_levels(kind, names, columns, (training_counts, all_counts)))

    def recode(self, drafts: Sequence[Draft], kind: Kind, codings: Sequence[tuple[Sequence[str], Index]]) -> None:
        """Give variables new levels. A coding has their names, and each old level's index among them, or -1."""
        if not drafts:
            return
        memberships = [
            sp.eye_array(len(levels) + 1, len(levels), format="csr")[indices].T for levels, indices in codings
        ]
        step = Recoder(concatenate_columns(drafts), sp.csr_array(sp.block_diag(memberships)))
        parts = self.add_step(step, [len(levels) for levels, _ in codings])
        for draft, (levels, _), membership, columns in zip(drafts, codings, memberships, parts, strict=True):
            assert draft.level_counts is not None
            training_counts, all_counts = (membership @ counts for counts in draft.level_counts)
            self.update(draft.with_levels(kind, levels, columns, (training_counts, all_counts)))

    def build(self) -> Encoding:
        drafts = self.drafts.values()
        if not drafts:
            raise Error("the 'feature' statements drop every column")
        variables = []
        start = 0
        for draft in drafts:
            has_indicator = draft.indicator_column is not None
            variables.append(
                replace(
                    draft.variable, feature_names=draft.feature_names, start=start, has_missing_indicator=has_indicator
                )
            )
            start = variables[-1].features.stop
        columns = np.concatenate([draft.all_columns for draft in drafts])
        optional_mask: Mask = ~np.isin(np.arange(self._input_count), np.r_[self._required_inputs, columns])
        entry_count = sum(draft.entry_count for draft in drafts)
        has_sparse_numbers = sp.issparse(self.all_inputs) and entry_count > _count_entries_per_row(self.all_inputs) * 2
        is_sparse = has_sparse_numbers or prefers_sparse(self.all_inputs.shape[0], len(columns), entry_count)
        return Encoding(
            tuple(self._steps),
            self._width,
            columns,
            Variables(tuple(variables), self._column_names),
            is_sparse,
            optional_mask,
            {draft.name: draft.source for draft in drafts if draft.source is not None},
            {name: values for name, values in self._known_values.items() if name in self.drafts},
        )


def concatenate_columns(drafts: Sequence[Draft]) -> Index:
    return np.concatenate([draft.columns for draft in drafts])


def _to_columns(X: AnyMatrix) -> AnyMatrix:
    """Return X in a format in which a column is cheap to read."""
    return sp.csc_array(X) if sp.issparse(X) else X


def _count_entries_per_row(X: AnyMatrix) -> float:
    return float(X.size / X.shape[0])


def _count_levels(values: Array, thresholds: Array) -> Array:
    indices = thresholds.searchsorted(values[~np.isnan(values)], "right") - 1
    return np.bincount(indices, minlength=len(thresholds)).astype(float)
