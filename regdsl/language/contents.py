"""The statements of a spec and the read-only queries on them, which printing and comparison need."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from regdsl.language.nodes import Call, Named, Tune, find_unused_name, unwrap_value, walk_nodes
from regdsl.language.registry import ParameterType, get_definition, iter_arguments
from regdsl.language.rules import Rule
from regdsl.language.statements import (
    CODE,
    ENCODER,
    KERNEL,
    LOSS,
    OPTIONS,
    REQUIREMENT,
    TERM,
    Penalty,
)


@dataclass(frozen=True, eq=False)
class Hyperparameter:
    """A number that cross-validation chooses."""

    name: str
    tune: Tune
    # The indices of the penalties whose strength it multiplies.
    penalties: tuple[int, ...]
    # Whether its only use is as a factor of those strengths, once each.
    is_strength: bool


@dataclass(frozen=True, eq=False, repr=False)
class SpecContents:
    """The base of `Spec`, without its builder methods."""

    loss_call: Call | Named | None = None
    penalties: tuple[Penalty, ...] = ()
    requirements: tuple[Call | Named, ...] = ()
    kernel_call: Call | Named | None = None
    output_call: Call | Named | None = None
    rules: tuple[Rule, ...] = ()
    given_options: Mapping[str, object] = field(default_factory=dict)
    features: tuple[Call | Named, ...] = ()

    @cached_property
    def options(self) -> dict[str, Any]:
        """The value of every option, with defaults applied."""
        values = {name: unwrap_value(self.given_options.get(name, default)) for name, (_, default) in OPTIONS.items()}
        if self.loss_call is not None and get_definition(unwrap_value(self.loss_call), LOSS).is_shift_invariant:
            values["intercept"] = False
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in values.items()
        }

    def iter_calls(self) -> Iterator[tuple[Any, ParameterType]]:
        """Yield the call of each statement with its parameter type."""
        single = (self.loss_call, LOSS), (self.kernel_call, KERNEL), (self.output_call, CODE)
        yield from ((call, parameter_type) for call, parameter_type in single if call is not None)
        yield from ((penalty.term, TERM) for penalty in self.penalties)
        yield from ((requirement, REQUIREMENT) for requirement in self.requirements)
        yield from ((encoder, ENCODER) for encoder in self.features)

    def iter_nodes(self) -> Iterator[object]:
        """Yield every node and leaf of the spec."""
        factors = [factor for penalty in self.penalties for factor in penalty.factors]
        for root in (*(call for call, _ in self.iter_calls()), *factors, *self.given_options.values()):
            yield from walk_nodes(root)

    @cached_property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """The tuned numbers, each named by its definition, else its term, else `function.parameter`."""
        factor_uses = [
            (factor, penalty.call.name, index)
            for index, penalty in enumerate(self.penalties)
            for factor in penalty.factors
        ]
        argument_uses = [
            (value, name, None)
            for call, parameter_type in self.iter_calls()
            for value, name, _ in iter_arguments(call, parameter_type)
        ]
        option_uses = [(value, name, None) for name, value in self.given_options.items()]
        uses: dict[Tune, list[tuple[str, int | None]]] = {}
        for value, name, penalty in [*factor_uses, *argument_uses, *option_uses]:
            if isinstance(tune := unwrap_value(value), Tune):
                uses.setdefault(tune, []).append((value.name if isinstance(value, Named) else name, penalty))
        hyperparameters: dict[str, Hyperparameter] = {}
        for tune, occurrences in uses.items():
            name = find_unused_name(occurrences[0][0], hyperparameters)
            penalty_indices = tuple(index for _, index in occurrences if index is not None)
            is_strength = len(set(penalty_indices)) == len(occurrences)
            hyperparameters[name] = Hyperparameter(name, tune, penalty_indices, is_strength)
        return tuple(hyperparameters.values())

    @property
    def names(self) -> dict[str, Any]:
        """The values of the spec's definitions and named inputs, by name."""
        return {node.name: unwrap_value(node) for node in self.iter_nodes() if isinstance(node, Named)}
