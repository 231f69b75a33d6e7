"""The context in which the calls of a spec are built into terms, operators and reductions."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from regdsl.common.errors import Error, SpecError, create_spec_error
from regdsl.data.dataset import Dataset, validate_features
from regdsl.data.frames import Columns
from regdsl.data.frames.dataframes import is_frame
from regdsl.data.variables import Variables
from regdsl.language.labeled_inputs import encode_rows, get_labels, reorder_by_names
from regdsl.language.memo import Memo
from regdsl.language.nodes import Call, unwrap_value, walk_nodes
from regdsl.language.registry import COLUMNS, FunctionDefinition, ParameterType, get_definition
from regdsl.language.spec import Spec
from regdsl.model.terms import FeatureMap, Term
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index


@dataclass(frozen=True, eq=False)
class BuildContext:
    """The first argument of every function of the language: the spec, the data and the expected width."""

    spec: Spec
    # The training rows with all their features. Under a kernel, X holds their features in its space.
    all_data: Dataset
    # The length of the vector that the function applies to, or None if its arguments must give it.
    width: int | None
    # Terms apply to the user's coefficients multiplied by this.
    scale: Array | None = None
    # Under a kernel, the map from the user's rows to `data.X`.
    kernel: FeatureMap | None = None
    # Whether that vector is the features' coefficients, so that column names refer to its entries.
    on_features: bool = True
    call: Call | None = None
    # The columns of the user's rows, under a kernel.
    kernel_columns: Columns | None = None
    # The reductions learned from `data`, reused for every value of the other hyperparameters.
    reductions: Memo = field(default_factory=Memo)
    # Under `columns=`, the features that the function applies to.
    selected: Index | None = None
    # Whether `columns` names each of those, instead of selecting them by kind or by exclusion.
    is_selection_explicit: bool = False
    # Returns the coefficients of a ridge fit to `all_data`, multiplied by its scales, with one row per output.
    fit_ridge: Callable[[], Array] | None = None

    @cached_property
    def data(self) -> Dataset:
        """The training rows, with the features that the function applies to."""
        if self.selected is None:
            return self.all_data
        return replace(self.all_data, X=self.all_data.X[:, self.selected], given_variables=self.variables)

    @cached_property
    def variables(self) -> Variables:
        """The variables of `data`."""
        if not self.on_features:
            raise Error("it applies to transformed coefficients here, which belong to no variable")
        variables = self.all_data.variables
        return variables if self.selected is None else variables.take_features(self.selected)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the entries of the vector that the function applies to, if they have any."""
        if not self.on_features:
            return None
        if self.kernel_columns is not None:
            encoding = self.all_data.encoding
            return (encoding.variables if encoding else self.kernel_columns).feature_names
        return self.all_data.feature_names if self.selected is None else self.variables.feature_names

    @property
    def columns(self) -> Columns | None:
        return self.kernel_columns or self.all_data.columns

    def with_width(self, width: int | None) -> BuildContext:
        return replace(self, width=width, on_features=False)

    @property
    def size(self) -> int:
        if self.width is None:
            raise Error("cannot infer the size from the data; pass it as an argument, for example diff(p=50)")
        return self.width

    def build(self, value: object, parameter_type: ParameterType) -> Any:
        """Evaluate a checked value. An error is located at the innermost call that has a source span."""
        value = unwrap_value(value)
        if not isinstance(value, Call):
            return self._convert_value(value, parameter_type)
        if parameter_type.category == "reduction":
            return self.reductions.get(
                (value, self.width, self._selection_key), partial(self._build_call, value, parameter_type)
            )
        return self._build_call(value, parameter_type)

    def _build_call(self, value: Call, parameter_type: ParameterType) -> Any:
        definition = get_definition(value, parameter_type)
        context = replace(self, call=value)
        with locate_errors(value):
            if not definition.takes_columns or "columns" not in value.settings:
                return context._call_function(definition, value.arguments, value.settings)
            if self.kernel is not None:
                raise Error("a kernel's features belong to no variable, so columns cannot select among them")
            settings = dict(value.settings)
            selection = context.build(settings.pop("columns"), COLUMNS)
            if not len(indices := self.variables.select_features(selection)):
                return Term(())
            context = replace(context._select(indices), is_selection_explicit=selection.is_explicit)
            term: Term = context._call_function(definition, value.arguments, settings)
            return term.embed(indices, self.size)

    def _call_function(
        self, definition: FunctionDefinition, arguments: Sequence[object], settings: Mapping[str, object]
    ) -> Any:
        def build_argument(parameter: str | None, argument: object) -> Any:
            argument_type = definition.get_parameter_type(parameter or "")
            if argument_type.deferred:
                return partial(_build_deferred, argument, argument_type)
            return self.build(argument, argument_type)

        built = [build_argument(definition.get_parameter_name(index), each) for index, each in enumerate(arguments)]
        return definition.function(self, *built, **{key: build_argument(key, each) for key, each in settings.items()})

    def _select(self, indices: Index) -> BuildContext:
        """Return the context in which the data has only the features at `indices`."""
        return replace(
            self,
            width=len(indices),
            scale=None if self.scale is None else self.scale[indices],
            selected=indices if self.selected is None else self.selected[indices],
        )

    @property
    def _selection_key(self) -> str | None:
        return None if self.selected is None else self.selected.tobytes().hex()

    def _convert_value(self, value: object, parameter_type: ParameterType) -> Any:
        if value is None or (isinstance(value, str) and value in parameter_type.choices):
            return value
        names: Sequence[Hashable] = ()
        if parameter_type.labels and get_labels(value):
            names = self._get_label_names(parameter_type)
        if parameter_type.labels == "columns" and (self.all_data.encoding is not None or self.selected is not None):
            return self._encode_unlabeled_rows(value)

        def convert() -> Any:
            if parameter_type.labels == "columns" and is_frame(value):
                aligned = encode_rows(value, self.columns)
            elif names:
                aligned = reorder_by_names(value, names, square=parameter_type.category == "covariance")
            else:
                aligned = value
            return aligned if parameter_type.convert is None else parameter_type.convert(aligned)

        source = parameter_type.description, parameter_type.labels, value, repr(names)
        return convert() if parameter_type.convert is None else self.spec.memo.get(source, convert)

    def _get_label_names(self, parameter_type: ParameterType) -> Sequence[Hashable]:
        if parameter_type.labels == "outputs":
            return self.all_data.target.outputs
        if parameter_type.labels == "variables":
            return list(self.variables.by_name) if self.on_features else ()
        return self.feature_names or ()

    def _encode_unlabeled_rows(self, rows: Any) -> AnyMatrix:
        """Return rows in the form of the user's X as the features of `data`."""
        encoding = self.all_data.encoding
        name = "the unlabelled X"

        def encode() -> AnyMatrix:
            inputs = encode_rows(rows, self.columns) if is_frame(rows) else rows
            X = validate_features(inputs, name=name, optional=encoding.optional_mask if encoding else False)
            if X.shape[1] != (width := encoding.input_count if encoding else self.all_data.X.shape[1]):
                raise Error(f"the unlabelled rows have {X.shape[1]:,} features, but the data has {width:,}")
            X = X if encoding is None else encoding(X)
            return X if self.selected is None else X[:, self.selected]

        return self.reductions.get((name, rows, self._selection_key), encode)

    def memoize[T](self, compute: Callable[[], T], *dependencies: object) -> T:
        """Return `compute()`, cached across folds and fits by this call's arguments, the seed and `dependencies`."""
        # A frame's labels may refer to other column indices in another fit.
        names = repr(self.feature_names) if any(map(get_labels, walk_nodes(self.call))) else None
        key = self.call, self.width, names, self._selection_key, self.spec.options["seed"], *dependencies
        # Encoders differ between folds, and so does everything that is computed from their features.
        return (self.spec.memo if self.all_data.encoding is None else self.reductions).get(key, compute)

    def resolve_columns(self, features: Iterable[object]) -> Index:
        """Return the column indices of `features`, which are indices, or names of features or of variables."""
        has_names = self.kernel is None and self.feature_names is not None
        indices: list[int] = []
        for feature in map(unwrap_value, features):
            if isinstance(feature, str):
                if not has_names:
                    raise Error(f"there is no column {feature!r}; the data has no column names")
                indices += self.variables.find_features(feature)
            elif isinstance(feature, int) and 0 <= feature < self.size:
                indices.append(feature)
            else:
                is_name = str(feature) in (self.feature_names or ())
                hint = f'; for the column of that name, write "{feature}"' if is_name else ""
                raise Error(f"{feature!r} is not a column number from 0 to {self.size - 1}{hint}")
        return np.array(indices, dtype=np.intp)

    def check_width(self, size: int, description: str) -> None:
        if size != self.size:
            subject = "the data has" if self.selected is None else "columns selects"
            expected = subject + " {} features" if self.on_features else "it applies to {} values"
            raise Error(f"{description} is {size:,} wide, but {expected.format(format(self.size, ','))}")


@contextmanager
def locate_errors(call: Call) -> Iterator[None]:
    """Give an `Error` inside the block the name and the source location of `call`, unless it has a location."""
    try:
        yield
    except SpecError:
        raise
    except Error as error:
        raise create_spec_error(f"{call.name}: {error}", call.span) from None


def _build_deferred(value: object, parameter_type: ParameterType, context: BuildContext) -> Any:
    return context.build(value, parameter_type)
