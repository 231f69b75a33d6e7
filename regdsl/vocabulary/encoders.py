"""The encoders of the `feature` statement, which turn variables into features."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product
from typing import Annotated, Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.encoding import SPLINE_ORDER, Imputer, Products, SplineBasis, TfIdf
from regdsl.data.encoding_builder import Draft, EncodingBuilder, concatenate_columns
from regdsl.data.frames.documents import compute_idf
from regdsl.data.frames.levels import LevelIndex
from regdsl.data.frames.text_column import format_value
from regdsl.data.variables import LEVEL_KINDS, Variable
from regdsl.language.parameter_types import ColumnList, Count, Flag, is_array, is_integer, to_finite_array
from regdsl.language.registry import ParameterType, is_list, register_function
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import Array, Index

_MIN_SPLINE_DISTINCT_VALUES = 10
_MAX_KNOTS = 1000
_MAX_INTERACTION_FEATURES = 1_000_000
_OTHER_LEVEL = "(other)"
_BIN_LABEL_DIGITS = (4, 8, 17)
_NUMERIC_ADVICE = "; if it should be, correct its values, or move this encoder before the one that changes it"


def _spell_values(values: Any) -> tuple[str, ...]:
    return tuple(str(format_value(value)) for value in values)


_SIZE = ParameterType(
    f"an integer from 2 to {_MAX_KNOTS:,}", lambda value: is_integer(value, 2) and value <= _MAX_KNOTS, int
)
_LEVELS = ParameterType("a list of levels", is_list, _spell_values, symbol="levels")
_EDGES = ParameterType("a list of numbers", lambda value: is_array(value, 1), to_finite_array, symbol="edges")
_STOP_WORDS = ParameterType("english or a list of words", is_list, _spell_values, choices=("english",), symbol="words")


@register_function("encoder", reads="levels", needs_training_rows=lambda call: len(call.get_children()) > 1)
def categorical(builder: EncodingBuilder, columns: ColumnList, min_count: Count = 1) -> None:
    """One indicator for each level. Text is categorical anyway, so this is for numeric codes and rare levels.

    Parameters
    ----------
    columns : name, number, list or selector
        The variables.
    min_count : int, default 1
        Levels with fewer training rows share the level `(other)`.
    """
    drafts = builder.convert_to_levels(builder.select(columns, ("numeric", *LEVEL_KINDS)))
    if min_count > 1:
        builder.recode(drafts, "categorical", [_merge_rare_levels(draft, min_count) for draft in drafts])
    else:
        for draft in drafts:
            builder.update(replace(draft, variable=replace(draft.variable, kind="categorical")))


def _merge_rare_levels(draft: Draft, min_count: int) -> tuple[Sequence[str], Index]:
    assert draft.level_counts is not None
    is_kept = (draft.level_counts[0] >= min_count) & np.not_equal(draft.variable.levels, _OTHER_LEVEL)
    levels = [level for level, kept in zip(draft.variable.levels, is_kept, strict=True) if kept]
    return levels if is_kept.all() else [*levels, _OTHER_LEVEL], np.where(is_kept, np.cumsum(is_kept) - 1, len(levels))


@register_function("encoder", reads="levels", needs_training_rows=lambda call: False)
def ordinal(
    builder: EncodingBuilder, columns: ColumnList, levels: Annotated[tuple[str, ...], _LEVELS] | None = None
) -> None:
    """One indicator for each level, in order, so that `fused` merges neighbours and `increasing` applies.

    Parameters
    ----------
    columns : name, number, list or selector
        The variables.
    levels : list, optional
        The levels in order; any other value in the training data is an error. By default they are in the order of the
        column's categorical dtype, or else sorted by value.
    """
    drafts = builder.select(columns, ("numeric", *LEVEL_KINDS))
    if levels is None:
        for draft in builder.convert_to_levels(drafts):
            builder.update(replace(draft, variable=replace(draft.variable, kind="ordinal")))
        return
    if len(set(levels)) < len(levels):
        raise Error(f"levels lists {next(level for level in levels if levels.count(level) > 1)!r} more than once")
    drafts = builder.convert_to_levels(drafts, _parse_numbers(levels))
    builder.recode(drafts, "ordinal", [(levels, _match_levels(draft, levels)) for draft in drafts])


def _parse_numbers(texts: Sequence[str]) -> list[float]:
    numbers = []
    for text in texts:
        with suppress(ValueError):
            numbers.append(float(text))
    return numbers


def _match_levels(draft: Draft, levels: Sequence[str]) -> Index:
    assert draft.level_counts is not None
    indices = np.array(list(map(LevelIndex(levels).find_index, draft.variable.levels)), dtype=np.intp)
    for index in np.flatnonzero((indices < 0) & (draft.level_counts[1] > 0)):
        level = draft.variable.levels[index]
        hint = did_you_mean(level, levels) or "; add it to levels, or correct the data"
        raise Error(f"the variable {draft.name!r} has the level {level!r}, which is not in levels{hint}")
    return indices


@register_function("encoder", reads="numbers", is_nonlinear=True)
def bins(
    builder: EncodingBuilder, columns: ColumnList, count: Annotated[int, _SIZE] = 10,
    edges: Annotated[Array, _EDGES] | None = None,
) -> None:  # fmt: skip
    """An ordinal variable of `count` bins at the quantiles, or of the bins that `edges` separate.

    Parameters
    ----------
    columns : name, number, list or selector
        The numeric variables.
    count : int, default 10
        The number of bins. Tied values may leave fewer.
    edges : list of float, optional
        The increasing boundaries between bins. A boundary belongs to the bin above it, and the outer bins are open.
    """
    if edges is not None and (np.diff(edges) <= 0).any():
        raise Error(f"edges must be increasing, got {edges.tolist()}")
    drafts = builder.select(columns, ["numeric"], _NUMERIC_ADVICE)
    thresholds = []
    for draft in drafts:
        builder.require_complete(draft)
        thresholds.append(np.r_[-np.inf, _find_edges(builder, draft, count) if edges is None else edges])
    builder.discretize(drafts, "ordinal", thresholds, list(map(_format_intervals, thresholds)), is_exact=False)


def _find_edges(builder: EncodingBuilder, draft: Draft, count: int) -> Array:
    """Return the distinct quantiles. One at the minimum moves to the next value, so that no bin is empty."""
    values = builder.get_values(draft)[0]
    quantiles = builder.compute_quantiles(values, np.arange(1, count) / count, interpolates=False)
    above_minimum = values[values > values.min()]
    return np.unique(np.maximum(quantiles, above_minimum.min())) if len(above_minimum) else above_minimum


def _format_intervals(thresholds: Array) -> list[str]:
    for digits in _BIN_LABEL_DIGITS:
        bounds = [np.format_float_positional(value, digits, fractional=False, trim="-") for value in thresholds]
        if len(set(bounds)) == len(bounds):
            break
    return [f"[{low}, {high})" for low, high in pairwise([*bounds, "inf"])]


@register_function("encoder", is_nonlinear=True)
def spline(builder: EncodingBuilder, columns: ColumnList, knots: Annotated[int, _SIZE] = 6) -> None:
    """A cubic B-spline basis of `knots` + 2 features, which is constant beyond the training range. A variable with
    fewer than 10 distinct values stays linear.

    Parameters
    ----------
    columns : name, number, list or selector
        The numeric variables.
    knots : int, default 6
        The number of knots, including the two ends. They are at the quantiles of the values or, if ties make two of
        those equal, of the distinct values.
    """
    curved = []
    positions = []
    for draft in builder.select(columns, ["numeric"], _NUMERIC_ADVICE):
        builder.require_complete(draft)
        values, all_values = builder.get_values(draft)
        if len(np.unique(all_values)) < _MIN_SPLINE_DISTINCT_VALUES or not np.ptp(values):
            builder.update(replace(draft, variable=replace(draft.variable, is_smooth=True)))
        else:
            curved.append(draft)
            positions.append(_find_knots(builder, values, knots))
    if not curved:
        return
    size = knots + SPLINE_ORDER - 2
    parts = builder.add_step(SplineBasis(concatenate_columns(curved), np.array(positions)), [size] * len(curved))
    for draft, part in zip(curved, parts, strict=True):
        variable = Variable(draft.name, "spline", tuple(f"{draft.name}[{k}]" for k in range(size)), is_smooth=True)
        builder.update(replace(draft, variable=variable, columns=part, entry_count=SPLINE_ORDER))


def _find_knots(builder: EncodingBuilder, values: Array, count: int) -> Array:
    ranks = np.linspace(0, 1, count)
    if np.diff(knots := builder.compute_quantiles(values, ranks)).all():
        return knots
    if np.diff(knots := np.quantile(np.unique(values), ranks)).all():
        return knots
    raise Error(f"the values from {values.min()!s} to {values.max()!s} are too close together for {count} knots")


@register_function("encoder", reads="numbers", needs_training_rows=lambda call: False, is_nonlinear=True)
def interaction(builder: EncodingBuilder, a: ColumnList, b: ColumnList) -> None:
    """Adds the variable `a:b`, whose features are the products of those of `a` and `b`.

    Parameters
    ----------
    a : name, number, list or selector
        The first variable.
    b : name, number, list or selector
        The second. If `a` or `b` selects several, there is one interaction for each pair of different variables.
    """
    kinds = ("numeric", "spline", *LEVEL_KINDS, "text", "array", "interaction")
    pairs: dict[frozenset[str], tuple[Draft, Draft]] = {}
    for left, right in product(builder.select(a, kinds), builder.select(b, kinds)):
        if left is not right:
            pairs.setdefault(frozenset([left.name, right.name]), (left, right))
    if not pairs and a.is_explicit and b.is_explicit:
        raise Error("a and b are the same variable; for a curve, use spline")
    widths = [len(left.all_columns) * len(right.all_columns) for left, right in pairs.values()]
    if sum(widths) > _MAX_INTERACTION_FEATURES:
        raise Error(f"it would have {sum(widths):,} features, and the limit is {_MAX_INTERACTION_FEATURES:,}")
    if not pairs:
        return
    step = Products(
        np.concatenate([np.repeat(left.all_columns, len(right.all_columns)) for left, right in pairs.values()]),
        np.concatenate([np.tile(right.all_columns, len(left.all_columns)) for left, right in pairs.values()]),
    )
    for (left, right), part in zip(pairs.values(), builder.add_step(step, widths), strict=True):
        builder.require_complete(left)
        builder.require_complete(right)
        if (name := f"{left.name}:{right.name}") in builder.drafts:
            raise Error(f"there is a variable {name!r} already")
        feature_names = tuple(map(":".join, product(left.feature_names, right.feature_names)))
        has_units = left.variable.has_units or right.variable.has_units
        factor_names = tuple(dict.fromkeys([*left.variable.source_names, *right.variable.source_names]))
        variable = Variable(name, "interaction", feature_names, has_units=has_units, factor_names=factor_names)
        builder.update(Draft(variable, part, left.entry_count * right.entry_count))


@register_function("encoder", reads="words")
def text(
    builder: EncodingBuilder, columns: ColumnList, ngrams: Count = 1, min_count: Count = 1,
    stop_words: Annotated[Any, _STOP_WORDS] | None = None, sublinear: Flag = False,
) -> None:  # fmt: skip
    """The tf-idf of the words, as scikit-learn's `TfidfVectorizer` computes it. `--text` is this with its defaults.

    Parameters
    ----------
    columns : name, number, list or selector
        The columns of documents.
    ngrams : int, default 1
        Runs of up to this many words are features too.
    min_count : int, default 1
        A word must occur in this many training documents.
    stop_words : "english" or list of str, optional
        The words to ignore.
    sublinear : bool, default false
        Whether a word that occurs n times counts 1 + log(n) times.
    """
    for draft in builder.select(columns, ["document"], "; text takes a column of strings in a table"):
        counts, all_counts = (
            np.asarray((X[:, draft.columns] > 0).sum(axis=0)) for X in (builder.training_inputs, builder.all_inputs)
        )
        # A word that only held-out rows make frequent enough keeps its feature, which is 0.
        is_held_out = (counts < min_count) & (all_counts >= min_count)
        idf = np.where(is_held_out, 0.0, compute_idf(counts, builder.training_inputs.shape[0]))
        (part,) = builder.add_step(TfIdf(draft.columns, idf, sublinear), [len(idf)])
        builder.update(Draft(replace(draft.variable, kind="text"), part))


@register_function("encoder")
def impute(builder: EncodingBuilder, columns: ColumnList) -> None:
    """The median in place of a missing number, and the indicator `name[missing]` if the training data has any.

    Parameters
    ----------
    columns : name, number, list or selector
        The numeric variables. Without `impute`, a missing number is an error.
    """
    drafts = [draft for draft in builder.select(columns, ["numeric"], _NUMERIC_ADVICE) if draft.median is None]
    if not drafts:
        return
    medians = np.zeros(len(drafts))
    has_indicator = np.zeros(len(drafts), dtype=bool)
    for index, draft in enumerate(drafts):
        values, all_values = builder.get_values(draft)
        if not np.isnan(values).all():
            (medians[index],) = builder.compute_quantiles(values, np.array([0.5]))
        has_indicator[index] = np.isnan(all_values).any()
    step = Imputer(concatenate_columns(drafts), medians, has_indicator)
    filled, indicators = builder.add_step(step, [len(drafts), int(has_indicator.sum())])
    indicator_columns = iter(indicators.tolist())
    for index, draft in enumerate(drafts):
        indicator = next(indicator_columns) if has_indicator[index] else None
        builder.update(replace(draft, columns=filled[[index]], median=medians[index], indicator_column=indicator))


@register_function("encoder", reads="nothing", needs_training_rows=lambda call: False)
def drop(builder: EncodingBuilder, columns: ColumnList) -> None:
    """No features. New rows need not have the column, unless an earlier encoder reads it.

    Parameters
    ----------
    columns : name, number, list or selector
        The variables.
    """
    for draft in builder.select(columns):
        del builder.drafts[draft.name]
