"""Formats a spec as text that parses to an equal spec."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from regdsl.language.contents import SpecContents
from regdsl.language.memo import compute_fingerprint
from regdsl.language.nodes import Call, Named, Product, Sum, Tune, find_unused_name, is_unprintable, unwrap_value
from regdsl.language.parameter_types import STRENGTH
from regdsl.language.registry import FunctionDefinition, ParameterType, get_function_names
from regdsl.language.rules import Rule
from regdsl.language.statements import CODE, ENCODER, KERNEL, LOSS, OPTIONS, REQUIREMENT, TERM, Penalty
from regdsl_grammar import format_lines, is_free_name, tree

_ANY = ParameterType("anything")


class _SyntaxBuilder:
    """Converts values to syntax trees, and collects the definitions and inputs that the trees refer to."""

    def __init__(self, reserved_names: dict[str, object], shared_tunes: frozenset[Tune]) -> None:
        self.definitions: list[tree.Statement] = []
        self.inputs: dict[str, object] = {}
        self._reserved_names = reserved_names
        self._shared_tunes = shared_tunes
        self._used_names: set[str] = set()
        self._assigned_names: dict[tuple[str | None, Hashable], str] = {}

    def convert(self, value: Any, parameter_type: ParameterType) -> tree.Expression:
        if isinstance(value, Named):
            return tree.Name(self._assign_name(value.name, value, parameter_type))
        if isinstance(value, Tune) and value in self._shared_tunes:
            return tree.Name(self._assign_name(None, Named("tuned", value), parameter_type))
        if is_unprintable(value):
            return tree.Name(
                self._assign_name(None, Named(parameter_type.symbol, value, is_input=True), parameter_type)
            )
        return self._convert_inline(value, parameter_type)

    def _convert_inline(self, value: Any, parameter_type: ParameterType) -> tree.Expression:
        match value:
            case Call(name=name):

                def convert_argument(key: int | str, argument: object) -> tree.Expression:
                    return self.convert(argument, _get_argument_type(parameter_type.functions.get(name), key))

                arguments = tuple(convert_argument(index, argument) for index, argument in enumerate(value.arguments))
                settings = tuple(
                    tree.Setting(key, convert_argument(key, setting)) for key, setting in value.settings.items()
                )
                # Parentheses distinguish a function from a definition of the same name.
                is_bare = not value.get_children() and name not in self._reserved_names
                return tree.Name(name) if is_bare else tree.Call(name, arguments, settings)
            case Tune(candidates=candidates):
                return tree.Call("tune", tuple(map(tree.Literal, candidates)))
            case Product(factors=factors):
                return tree.Product(tuple(self.convert(factor, parameter_type) for factor in factors))
            case Sum(terms=terms):
                return tree.Sum(tuple(self.convert(term, parameter_type) for term in terms))
            case tuple():
                return tree.Items(tuple(self._convert_inline(item, _ANY) for item in value))
            case str() if value in parameter_type.choices and value not in self._reserved_names:
                return tree.Name(value)
        return tree.Literal(value)

    def _assign_name(self, explicit_name: str | None, named: Named, parameter_type: ParameterType) -> str:
        value = unwrap_value(named)
        key = (explicit_name, compute_fingerprint(value))
        if key not in self._assigned_names:
            used_names = (
                self._used_names
                if explicit_name
                else self._used_names | set(self._reserved_names) | get_function_names()
            )
            name = self._assigned_names[key] = find_unused_name(
                named.name if is_free_name(named.name) else parameter_type.symbol, used_names
            )
            self._used_names.add(name)
            if named.file is not None:
                self.definitions.append(tree.Definition(name, tree.Call("file", (tree.Literal(named.file),))))
            elif named.is_input and (is_unprintable(value) or isinstance(value, tuple)):
                self.inputs[name] = value
            else:
                convert = self._convert_inline if isinstance(named.value, Tune) else self.convert
                self.definitions.append(tree.Definition(name, convert(named.value, parameter_type)))
        return self._assigned_names[key]


def _get_argument_type(definition: FunctionDefinition | None, key: int | str) -> ParameterType:
    """Return the type of the argument at the position or keyword `key`, or `_ANY` if it is unknown."""
    if definition is None:
        return _ANY
    parameter = definition.get_parameter_name(key) if isinstance(key, int) else key
    return (
        definition.get_parameter_type(parameter) if parameter and parameter in definition.signature.parameters else _ANY
    )


class Printer:
    """Computes a spec's `text`, and the `inputs` that parsing it requires."""

    def __init__(self, spec: SpecContents) -> None:
        uses = Counter(node for node in spec.iter_nodes() if isinstance(node, Tune))
        self._shared_tunes = frozenset(tune for tune, count in uses.items() if count > 1)
        self._builder = _SyntaxBuilder(spec.names, self._shared_tunes)
        statements = [
            *self._convert_directives("feature", ENCODER, *spec.features),
            *self._convert_directives("loss", LOSS, spec.loss_call),
            *self._convert_directives("kernel", KERNEL, spec.kernel_call),
            *map(self._convert_penalty, spec.penalties),
            *self._convert_directives("require", REQUIREMENT, *spec.requirements),
            *self._convert_directives("output", CODE, spec.output_call),
            *map(_convert_rule, spec.rules),
            *(self._convert_option(name, value) for name, value in spec.given_options.items()),
        ]
        self.text = format_lines(map(tree.Line, [*self._builder.definitions, *statements]))
        self.inputs = self._builder.inputs

    def _convert_directives(self, keyword: str, parameter_type: ParameterType, *calls: object) -> list[tree.Statement]:
        return [
            tree.Directive(keyword, (self._builder.convert(call, parameter_type),))
            for call in calls
            if call is not None
        ]

    def _convert_penalty(self, penalty: Penalty) -> tree.Statement:
        first, *others = penalty.factors
        is_strength_implicit = (
            not others and isinstance(first, Tune) and not first.candidates and first not in self._shared_tunes
        )
        factors = (
            [] if is_strength_implicit else [self._builder.convert(factor, STRENGTH) for factor in penalty.factors]
        )
        term = self._builder.convert(penalty.term, TERM)
        return tree.Directive("penalty", (tree.Product((*factors, term)) if factors else term,))

    def _convert_option(self, name: str, value: object) -> tree.Statement:
        return tree.Options((tree.Setting(name, self._builder.convert(value, OPTIONS[name][0])),))


def _convert_rule(rule: Rule) -> tree.Statement:
    labels = tuple(label if isinstance(label, int) and label >= 0 else str(label) for label in rule.labels)
    return tree.Constraint(rule.relation, labels, tree.Literal(rule.probability) if rule.probability < 1 else None)
