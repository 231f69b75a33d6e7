"""Applies a spec's `feature` statements: first to the types of a table's columns, then to the rows of each fit."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset, validate_features
from regdsl.data.encoding_builder import EncodingBuilder
from regdsl.data.frames import Columns, Table
from regdsl.data.frames.documents import Tokenizer
from regdsl.data.frames.levels import LevelIndex
from regdsl.data.variables import Kind, Selection
from regdsl.language.nodes import Call, Tune, unwrap_value
from regdsl.language.registry import ParameterType, get_definition
from regdsl.language.spec import Spec
from regdsl.language.statements import ENCODER
from regdsl.vocabulary.context import locate_errors

# With more rows, the folds share the quantiles of all of them, and so one design. Quantiles do not depend on y.
_MAX_RELEARNED_ROWS = 200_000


def learn_columns(
    features: Sequence[object], table: Table, names: Sequence[str] | None = None, *, required: Collection[str] = (),
    documents: Collection[str] = (), unlabeled: Sequence[Table] = (),
) -> Columns:  # fmt: skip
    """`Columns.learn`, with the columns that the encoders `features` name read as those encoders require."""
    names = tuple(table.names if names is None else names)
    kinds = {name: _get_kind(table, name) for name in (names if features else ())}
    required = set(required)
    tokenizers: dict[str, Tokenizer] = {}
    extra_levels: dict[str, Sequence[str]] = {}
    read_names: set[str] = set()
    for call in map(unwrap_value, features):
        reads = get_definition(call, ENCODER).reads
        with locate_errors(call):
            arguments = _evaluate_arguments(call, ENCODER)
            selections = [value for value in arguments.values() if isinstance(value, Selection)]
            selected = [name for selection in selections for name in selection.select_names(kinds, names)]
            if all(selection.is_explicit for selection in selections):
                required.update(selected)
                if reads == "levels":
                    table = table.declare_categorical(name for name in selected if name in table.cells)
            if reads == "levels":
                extra_levels |= dict.fromkeys(selected, arguments.get("levels") or ())
            elif reads == "words":
                tokenizers |= dict.fromkeys(selected, _create_tokenizer(arguments))
            elif reads == "nothing":
                kinds = {name: kind for name, kind in kinds.items() if name in read_names or name not in selected}
            read_names.update(selected if reads else ())
    kept_names = list(kinds) if features else names
    if features and not kept_names:
        raise Error("the 'feature' statements drop every column")
    columns = Columns.learn(
        table,
        kept_names,
        required=required,
        documents={name: tokenizers.get(name) for name in [*documents, *tokenizers] if name in kept_names},
        unlabeled=unlabeled,
    )
    levels = {name: _add_levels(known, extra_levels.get(name, ())) for name, known in columns.levels.items()}
    return replace(columns, levels=levels, source_names=() if names == columns.names else names)


def _get_kind(table: Table, name: str) -> Kind:
    if table.get_array_width(name) is not None:
        return "array"
    return "numeric" if name in table.column_indices and name not in table.declared_levels else "categorical"


def _create_tokenizer(arguments: dict[str, Any]) -> Tokenizer:
    if any(isinstance(value, Tune) for value in arguments.values()):
        raise Error("its arguments decide how the table is read, so they cannot be tuned; compare specs with evaluate")
    stop_words = arguments["stop_words"] or ()
    if stop_words == "english":
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        stop_words = ENGLISH_STOP_WORDS
    return Tokenizer(arguments["ngrams"], tuple(sorted(map(str.lower, stop_words))), arguments["min_count"])


def _add_levels(levels: tuple[str, ...], extra_levels: Sequence[str]) -> tuple[str, ...]:
    """Append the levels that the data lacks, so that new rows may have them."""
    index = LevelIndex(levels)
    return (*levels, *(level for level in dict.fromkeys(extra_levels) if index.find_index(level) < 0))


def encode_dataset(spec: Spec, inputs: Dataset) -> Dataset:
    """Learn the encoders of `spec` from `inputs`, and return those rows as features."""
    if not spec.features:
        return inputs
    builder = EncodingBuilder(inputs)
    for call in map(unwrap_value, spec.features):
        with locate_errors(call):
            get_definition(call, ENCODER).function(builder, **_evaluate_arguments(call, ENCODER))
    encoding = builder.build()
    all_inputs = inputs.X if inputs.all_inputs is None else inputs.all_inputs
    validate_features(all_inputs, inputs.columns, optional=encoding.optional_mask)
    if inputs.all_inputs is None:
        encoding.warn_of_unknown_levels(inputs.X)
    X = validate_features(encoding(inputs.X), encoding.variables, "the encoded X")
    return replace(inputs, X=X, encoding=encoding, given_variables=encoding.variables, all_inputs=None)


def depends_on_rows(spec: Spec, data: Dataset) -> bool:
    """Return whether each fold must learn the encoders that gave `data` from its own training rows."""
    for call in map(unwrap_value, spec.features):
        definition = get_definition(call, ENCODER)
        learns_quantiles = definition.reads not in ("levels", "words")
        if definition.needs_training_rows(call) and not (learns_quantiles and len(data.Y) > _MAX_RELEARNED_ROWS):
            return True
    return False


def _evaluate_arguments(call: Call, parameter_type: ParameterType) -> dict[str, Any]:
    """Return the converted arguments of an encoder or a selector, which do not depend on the data."""
    definition = get_definition(call, parameter_type)
    arguments = {name: unwrap_value(value) for name, value in definition.bind(call).items()}
    for name, value in arguments.items():
        argument_type = definition.get_parameter_type(name)
        if isinstance(value, Call):
            function = get_definition(value, argument_type).function
            arguments[name] = function(None, **_evaluate_arguments(value, argument_type))
        elif argument_type.convert is not None and not isinstance(value, Tune | None) and argument_type.accepts(value):
            arguments[name] = argument_type.convert(value)
    return arguments
