"""Converts syntax trees to spec nodes: resolves names and reads the files that they refer to."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from pathlib import Path

import regdsl_grammar
from regdsl.common.errors import Error, SpecError, create_spec_error
from regdsl.language.checking import MAX_ITEMS, match_spelling
from regdsl.language.nodes import Call, Named, Node, Product, Sum, is_number, tune, unwrap_value
from regdsl.language.registry import get_function_names
from regdsl.language.rules import Rule
from regdsl_grammar import MAX_DEPTH, Span, did_you_mean, tree

_MAX_EXPANDED_ITEMS = MAX_ITEMS // 10
# Counts references to definitions as well as brackets.
_MAX_RESOLUTION_DEPTH = 3 * MAX_DEPTH


def parse_syntax(text: str, filename: str = "<spec>") -> list[tree.Line]:
    try:
        return regdsl_grammar.parse(text, filename)
    except regdsl_grammar.ParseError as error:
        raise SpecError(str(error)) from None


def parse_rule(text: str) -> Rule:
    statement = parse_syntax(f"constraint {' '.join(text.splitlines())}")[0].statement
    assert isinstance(statement, tree.Constraint)
    return NameResolver([], Path(), {}).resolve_rule(statement)


class NameResolver:
    """Converts syntax trees to nodes, evaluating each definition once, at its first use."""

    def __init__(self, statements: list[tree.Statement], base_directory: Path, inputs: Mapping[str, object]) -> None:
        self._base_directory = base_directory
        self._values = {name: Named(name, value, is_input=True) for name, value in inputs.items()}
        self._definitions: dict[str, tree.Definition] = {}
        self._resolution_stack: list[str] = []
        self._depth = 0
        self._expanded_item_count = 0
        for statement in statements:
            if isinstance(statement, tree.Definition):
                if statement.name in self._definitions:
                    raise create_spec_error(f"'{statement.name}' is defined twice", statement.span)
                self._definitions[statement.name] = statement
        self._known_names = (*self._definitions, *inputs, "tune", "file")

    def resolve_rule(self, statement: tree.Constraint) -> Rule:
        probability = 1.0 if statement.probability is None else unwrap_value(self.resolve_value(statement.probability))
        return Rule(statement.relation, statement.labels, probability, statement.span)

    def resolve_name(self, name: str, reference: tree.Node) -> Named:
        if name not in self._values:
            if name in self._resolution_stack:
                raise create_spec_error(f"'{name}' is defined in terms of itself", reference.span)
            self._resolution_stack.append(name)
            value = self.resolve_value(self._definitions[name].value)
            self._resolution_stack.pop()
            if isinstance(value, Named) and value.name == "file" and value.file is not None:
                self._values[name] = replace(value, name=name)
            else:
                self._values[name] = Named(name, value, span=reference.span)
        return self._values[name]

    def resolve_value(self, node: tree.Expression) -> object:
        self._depth += 1
        if self._depth > _MAX_RESOLUTION_DEPTH:
            raise create_spec_error(f"values and names are nested more than {_MAX_RESOLUTION_DEPTH} deep", node.span)
        value = self._resolve_node(node)
        self._depth -= 1
        return value

    def _resolve_node(self, node: tree.Expression) -> object:
        match node:
            case tree.Literal(literal):
                return literal
            case tree.Name(name) if name in self._values or name in self._definitions:
                return self.resolve_name(name, node)
            case tree.Name(name):
                return self._resolve_call(tree.Call(name, span=node.span))
            case tree.Call():
                return self._resolve_call(node)
            case tree.Items(items):
                return tuple(self._resolve_list_item(item) for item in items)
            case tree.Product(factors):
                values = tuple(map(self.resolve_value, factors))
                is_constant = all(is_number(value) for value in values)
                return prod(map(float, map(unwrap_value, values))) if is_constant else Product(values, span=node.span)
            case tree.Sum(terms):
                return Sum(tuple(map(self.resolve_value, terms)), span=node.span)

    def _resolve_list_item(self, node: tree.Expression) -> object:
        item = unwrap_value(self.resolve_value(node))
        if isinstance(item, Node):
            hint = "; a column's name goes in quotes" if isinstance(node, tree.Name) else ""
            raise create_spec_error(f"a list may contain only numbers, strings and lists{hint}", node.span)
        pending = [(item, 1)] if isinstance(node, tree.Name) else []
        while pending:  # count a named list at each use, since nested definitions expand exponentially
            part, depth = pending.pop()
            self._expanded_item_count += 1
            if self._expanded_item_count > _MAX_EXPANDED_ITEMS or depth > MAX_DEPTH:
                raise create_spec_error(
                    "the lists of this spec are too large or too deeply nested; pass them in", node.span
                )
            pending += [(inner, depth + 1) for inner in part] if isinstance(part, tuple) else []
        return item

    def _resolve_call(self, node: tree.Call) -> object:
        arguments = tuple(map(self.resolve_value, node.arguments))
        if node.name.lower() in ("tune", "file"):
            try:
                if node.settings:
                    raise Error(f"{node.name} takes no named arguments")
                return tune(*arguments) if node.name.lower() == "tune" else self._read_file(*arguments)
            except Error as error:
                raise create_spec_error(str(error), node.span) from None
        if self._resolution_stack and node.arguments:  # an unused definition is never checked against a type
            names = get_function_names()
            if match_spelling(node.name, names) not in names:
                hint = did_you_mean(node.name, [*names, "tune", "file"])
                raise create_spec_error(f"unknown name '{node.name}'{hint}", node.span)
        settings = {setting.name: self.resolve_value(setting.value) for setting in node.settings}
        argument_spans: dict[int | str, Span | None] = {
            index: argument.span for index, argument in enumerate(node.arguments)
        }
        argument_spans |= {setting.name: setting.span for setting in node.settings}
        return Call(node.name, arguments, settings, argument_spans, self._known_names, span=node.span)

    def _read_file(self, *arguments: object) -> Named:
        from regdsl.io.inputs import read_input

        if len(arguments) != 1 or not isinstance(name := unwrap_value(arguments[0]), str):
            raise Error('file takes one path in quotes, as in file("P.npy")')
        return Named("file", read_input(self._base_directory / name), file=str(self._base_directory / name))
