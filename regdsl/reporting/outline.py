"""Describes a spec from its syntax tree alone, because a loaded model does not have the spec's inputs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from regdsl.language.nodes import find_unused_name
from regdsl.language.registry import REGISTRY, FunctionDefinition
from regdsl_grammar import format_expression, format_lines, parse, tree
from regdsl_solvers.common.arrays import Array, Mask

_PLACEHOLDER_PATTERN = re.compile(r"\{(\w+)\}")
_NORM_CALL_PATTERN = re.compile(r"\{norm\}\(([^()]*)\)")
_COEFFICIENT_PATTERN = re.compile(r"(?<![A-Za-z])w(?![A-Za-z])")


@dataclass(frozen=True)
class Layout:
    """The row-major shape of one output's coefficients."""

    shape: tuple[int, ...]
    # Whether the first axis indexes separate signals, so that its order has no meaning.
    has_channels: bool = False
    # If not None, the coefficients are the true pixels of this array of `shape`.
    mask: Mask | None = field(default=None, compare=False)

    def arrange(self, W: Array) -> Array:
        """Return each row of `W` in `shape`, with NaN outside the mask."""
        if self.mask is None:
            return W.reshape(len(W), *self.shape)
        images = np.full((len(W), *self.shape), np.nan)
        images[:, self.mask] = W
        return images


class Compression(NamedTuple):
    """The operator of a term that stores its image of the coefficients in `Fit.structure`."""

    # As the spec writes it.
    text: str
    # Whether each entry of the image belongs to a run of neighboring features.
    is_local: bool


class Outline:
    """The statements of the spec `text`, formatted for display."""

    def __init__(self, text: str) -> None:
        self._statements = [line.statement for line in parse(text)]
        self._definitions = {s.name: s.value for s in self._statements if isinstance(s, tree.Definition)}

    def format_directives(self, keyword: str) -> list[str]:
        """Return the expressions of the statements that start with `keyword`."""
        return [self._format_value(value) for value in self._iter_directives(keyword)]

    @property
    def options(self) -> dict[str, str]:
        settings = [s for line in self._statements if isinstance(line, tree.Options) for s in line.settings]
        return {setting.name: self._format_value(setting.value) for setting in settings}

    @property
    def definitions(self) -> list[str]:
        """All definitions except those of numbers, which the formulas show inline."""
        items = self._definitions.items()
        return [f"{name} = {self._format_value(value)}" for name, value in items if self._find_number(value) is None]

    @property
    def rules(self) -> list[str]:
        rules = [tree.Line(s) for s in self._statements if isinstance(s, tree.Constraint)]
        return [line.removeprefix("constraint ") for line in format_lines(rules).splitlines() if line]

    @property
    def loss(self) -> str:
        return self._format_formula("loss", self._resolve_call(next(self._iter_directives("loss"))))

    @property
    def loss_call(self) -> str:
        """The loss as it is written in a spec, without references to definitions."""
        return self._format_value(self._resolve_call(next(self._iter_directives("loss"))))

    @property
    def penalties(self) -> list[str]:
        """Each penalty as "strength · formula"."""
        return [
            " · ".join([*map(self._format_value, factors), self._format_formula("term", self._resolve_call(term))])
            for *factors, term in self._iter_penalty_factors()
        ]

    @property
    def compressions(self) -> dict[str, Compression]:
        """The operator behind each key "Pw", "Pw_2" and so on of `Fit.structure`."""
        compressions: dict[str, Compression] = {}
        for *_, term in self._iter_penalty_factors():
            call = self._resolve_call(term)
            if (definition := REGISTRY["term"].get(call.name)) is None or definition.layout != "operands":
                continue
            arguments = dict(_name_arguments(definition, call))
            operator = REGISTRY["operator"].get(self._resolve_call(arguments["P"]).name)
            is_local = operator is not None and operator.layout == "sequence" and "columns" not in arguments
            compressions[find_unused_name("Pw", compressions)] = Compression(
                self._format_value(arguments["P"]), is_local
            )
        return compressions

    def infer_layout(self, width: int) -> Layout | None:
        """Return how the spec arranges `width` coefficients, or None if it does not order them."""
        terms = [self._infer_layout("term", factors[-1], width) for factors in self._iter_penalty_factors()]
        requirements = [self._infer_layout("requirement", value, width) for value in self._iter_directives("require")]
        return _select_most_axes([*terms, *requirements])

    def _iter_directives(self, keyword: str) -> Iterator[tree.Expression]:
        for statement in self._statements:
            if isinstance(statement, tree.Directive) and statement.keyword == keyword:
                yield from statement.values

    def _iter_penalty_factors(self) -> Iterator[tuple[tree.Expression, ...]]:
        """Yield the factors of each penalty. The last factor is the term."""
        for penalty in self._iter_directives("penalty"):
            yield tuple(penalty.factors) if isinstance(penalty, tree.Product) else (penalty,)

    def _resolve(self, value: tree.Expression) -> tree.Expression:
        visited = set()  # a definition may shadow the function that it calls, as in `l1 = l1`
        while isinstance(value, tree.Name) and value.name in self._definitions and value.name not in visited:
            visited.add(value.name)
            value = self._definitions[value.name]
        return value

    def _resolve_call(self, value: tree.Expression) -> tree.Call:
        value = self._resolve(value)
        return value if isinstance(value, tree.Call) else tree.Call(format_expression(value))

    def _find_number(self, value: tree.Expression) -> float | None:
        value = self._resolve(value)
        return value.value if isinstance(value, tree.Literal) and not isinstance(value.value, str) else None

    def _format_value(self, value: tree.Expression) -> str:
        return format_expression(self._inline_numbers(value))

    def _inline_numbers(self, value: tree.Expression) -> tree.Expression:
        if (number := self._find_number(value)) is not None:
            return tree.Literal(float(f"{number:.4g}") if isinstance(number, float) else number)
        if not isinstance(value, tree.Call):
            return value
        settings = tuple(replace(setting, value=self._inline_numbers(setting.value)) for setting in value.settings)
        return tree.Call(value.name, tuple(map(self._inline_numbers, value.arguments)), settings)

    def _format_formula(self, category: str, call: tree.Call) -> str:
        definition = REGISTRY[category].get(call.name)
        if definition is None or not definition.formula:  # a user's own, which this process may not have registered
            operands = "y, f" if category == "loss" else "w"
            return self._format_value(call) if call.arguments or call.settings else f"{call.name}({operands})"
        named_values = _name_arguments(definition, call)
        arguments = dict(named_values)

        def format_values(parameter_name: str) -> str:
            """A variadic parameter has several values, which are sizes."""
            return " × ".join(self._format_value(value) for name, value in named_values if name == parameter_name)

        def format_norm(match: re.Match[str]) -> str:
            norm = self._resolve_call(arguments.get("norm", tree.Name(definition.default_norm or "norm")))
            formula = self._format_formula("term", norm)
            operand = f"({match[1]})" if "wₖ" in formula else match[1]
            return _COEFFICIENT_PATTERN.sub(lambda _: operand, formula, count=1)

        def format_argument(match: re.Match[str]) -> str:
            if match[1] in arguments:
                return format_values(match[1])
            parameter = definition.signature.parameters.get(match[1])
            return match[1] if parameter is None or parameter.default is None else str(parameter.default)

        formula = _PLACEHOLDER_PATTERN.sub(format_argument, _NORM_CALL_PATTERN.sub(format_norm, definition.formula))
        unused = [name for name in arguments if f"{{{name}}}" not in definition.formula]
        suffix = ", ".join(f"{name} = {format_values(name)}" for name in unused)
        return f"{formula}  with {suffix}" if unused else formula

    def _infer_layout(self, category: str, value: tree.Expression, width: int) -> Layout | None:
        call = self._resolve_call(value)
        if (definition := REGISTRY[category].get(call.name)) is None:
            return None
        if any(setting.name == "columns" for setting in call.settings):  # it arranges only some of the coefficients
            return None
        sizes = tuple(int(size) for size in map(self._find_number, call.arguments) if size is not None)
        match definition.layout:
            case None:
                return None
            case "axes" if sizes:
                return Layout(sizes)
            case "blocks" if sizes or len(set(call.arguments)) == 1:
                copy_count = sizes[0] if sizes else len(call.arguments)
                block_width = width // copy_count
                block = self._infer_layout("operator", call.arguments[-1], block_width) or Layout((block_width,))
                return Layout((copy_count, *block.shape), has_channels=True) if copy_count > 1 else block
            case "operands":
                return _select_most_axes(
                    self._infer_layout("operator", argument, width)
                    for name, argument in _name_arguments(definition, call)
                    if definition.get_parameter_type(name).category == "operator"
                )
        return Layout((width,))


def _select_most_axes(layouts: Iterable[Layout | None]) -> Layout | None:
    return max(filter(None, layouts), key=lambda layout: len(layout.shape), default=None)


def _name_arguments(definition: FunctionDefinition, call: tree.Call) -> list[tuple[str, tree.Expression]]:
    """Return (parameter name, value) for each argument of `call`."""
    positional = [(definition.get_parameter_name(k) or "", value) for k, value in enumerate(call.arguments)]
    return [*positional, *((setting.name, setting.value) for setting in call.settings)]
