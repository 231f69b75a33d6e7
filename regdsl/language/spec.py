"""The immutable `Spec` and its builder methods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from regdsl.common.errors import Error, create_spec_error
from regdsl.common.predicates import is_graph
from regdsl.language.checking import check_value
from regdsl.language.contents import Hyperparameter, SpecContents
from regdsl.language.equality import are_equivalent
from regdsl.language.memo import Memo
from regdsl.language.nodes import Call, Named, Product, Tune, find_unused_name, substitute, unwrap_value
from regdsl.language.printer import Printer
from regdsl.language.registry import ParameterType, get_definition, iter_arguments
from regdsl.language.resolver import parse_rule
from regdsl.language.rules import Rule, from_graph, to_graph
from regdsl.language.statements import (
    CODE,
    ENCODER,
    KERNEL,
    LOSS,
    OPTIONS,
    RELAX,
    RELAX_CANDIDATES,
    REQUIREMENT,
    STANDARDIZE,
    TERM,
    Penalty,
    iter_penalties,
)
from regdsl_grammar import Span, did_you_mean

if TYPE_CHECKING:
    import networkx as nx

__all__ = [
    "CODE",
    "KERNEL",
    "LOSS",
    "OPTIONS",
    "RELAX",
    "REQUIREMENT",
    "STANDARDIZE",
    "TERM",
    "Assignment",
    "Hyperparameter",
    "Penalty",
    "Spec",
    "find_unused_name",
    "iter_arguments",
]


# A value for each hyperparameter, by name, and for the option `standardize` if cross-validation chooses it.
type Assignment = Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Spec(SpecContents):
    """An immutable model specification: encoders, a loss, penalties, requirements, rules between labels and options.

    Build one with `Spec().loss(logistic).penalty(0.01 * l1)`, or from text with `parse`. Each builder method returns
    a new spec, and raises `Error` for an invalid argument. Specs compare equal if they define the same model.
    """

    memo: Memo = field(default_factory=Memo)

    def feature(self, *encoders: object, span: Span | None = None) -> Spec:
        """Add encoders, which turn variables into features. They apply in order.

        Parameters
        ----------
        *encoders : Call
            Encoders such as `spline("age")` or `impute(all_numeric)`.
        span : Span, optional
            The source location for error messages; the parser sets it.

        Returns
        -------
        Spec
            A new spec.
        """
        checked = [check_value(encoder, ENCODER, "what follows 'feature'", span) for encoder in encoders]
        return replace(self, features=(*self.features, *checked))

    def loss(self, loss: object, *, span: Span | None = None) -> Spec:
        """Set the loss. A spec has exactly one.

        Parameters
        ----------
        loss : Call
            A loss function, such as `logistic` or `huber(delta=2)`.
        span : Span, optional
            The source location for error messages; the parser sets it.

        Returns
        -------
        Spec
            A new spec.
        """
        return replace(self, loss_call=_check_single_statement(self.loss_call, "loss", loss, LOSS, span))

    def penalty(self, *terms: object, span: Span | None = None) -> Spec:
        """Add penalty terms.

        Parameters
        ----------
        *terms : Node
            Expressions such as `0.1 * l1 + l2`. The strength (λ) of a term without one is tuned.
        span : Span, optional
            The source location for error messages; the parser sets it.

        Returns
        -------
        Spec
            A new spec.
        """
        added = [penalty for term in terms for penalty in iter_penalties(term, span)]
        return replace(self, penalties=(*self.penalties, *added))

    def require(self, *requirements: object, span: Span | None = None) -> Spec:
        """Add constraints on the coefficients.

        Parameters
        ----------
        *requirements : Call
            Requirements such as `nonneg` or `bounds(0, 1)`.
        span : Span, optional
            The source location for error messages; the parser sets it.

        Returns
        -------
        Spec
            A new spec.
        """
        checked = [
            check_value(requirement, REQUIREMENT, "what follows 'require'", span) for requirement in requirements
        ]
        return replace(self, requirements=(*self.requirements, *checked))

    def kernel(self, kernel: object, *, span: Span | None = None) -> Spec:
        """Fit in a kernel's feature space. A spec has at most one kernel.

        Parameters
        ----------
        kernel : Call
            A kernel, such as `rbf(gamma=0.1)`.
        span : Span, optional
            The source location for error messages; the parser sets it.

        Returns
        -------
        Spec
            A new spec.
        """
        return replace(self, kernel_call=_check_single_statement(self.kernel_call, "kernel", kernel, KERNEL, span))

    def output(self, code: object, *, span: Span | None = None) -> Spec:
        """Set the output code for multilabel targets. A spec has at most one.

        Parameters
        ----------
        code : Call
            An output code, such as `ecoc(cca)`.
        span : Span, optional
            The source location for error messages; the parser sets it.

        Returns
        -------
        Spec
            A new spec.
        """
        return replace(self, output_call=_check_single_statement(self.output_call, "output", code, CODE, span))

    def constraint(self, rules: Rule | str | nx.DiGraph[Any]) -> Spec:
        """Add rules between labels.

        Parameters
        ----------
        rules : str, Rule or networkx.DiGraph
            One rule, such as "politician -> person", or a graph in the form of `Spec.graph`.

        Returns
        -------
        Spec
            A new spec.
        """
        if isinstance(rules, str | Rule):
            return replace(self, rules=(*self.rules, parse_rule(rules) if isinstance(rules, str) else rules))
        if not is_graph(rules):
            raise Error(f"a constraint is a rule as text or a networkx.DiGraph, got a {type(rules).__name__}")
        return replace(self, rules=(*self.rules, *from_graph(rules)))

    def option(self, span: Span | None = None, /, **options: object) -> Spec:
        """Set options, replacing earlier values.

        Parameters
        ----------
        span : Span, optional
            The source location for error messages; the parser sets it.
        **options
            Values for `intercept`, `standardize`, `folds`, `split`, `metric`, `selection`, `relax`, `class_weight`,
            `task_weight` or `seed`.

        Returns
        -------
        Spec
            A new spec.
        """
        for name in options.keys() - OPTIONS.keys():
            hint = did_you_mean(name, OPTIONS) or f"; use {', '.join(OPTIONS)}"
            raise create_spec_error(f"unknown option '{name}'{hint}", span)
        if any(isinstance(unwrap_value(value), Tune) for value in options.values()):
            raise create_spec_error("an option cannot be tuned", span)
        checked = {
            name: check_value(value, OPTIONS[name][0], f"option '{name}'", span) for name, value in options.items()
        }
        return replace(self, given_options={**self.given_options, **checked})

    @property
    def graph(self) -> nx.DiGraph[Any]:
        """The rules between labels, as a `networkx.DiGraph`."""
        return to_graph(self.rules)

    def _substitute(self, transform: Callable[[Any], Any]) -> Spec:
        penalties = tuple(
            Penalty(
                tuple(substitute(factor, transform) for factor in penalty.factors), substitute(penalty.term, transform)
            )
            for penalty in self.penalties
        )
        return replace(
            self,
            features=tuple(substitute(encoder, transform) for encoder in self.features),
            loss_call=substitute(self.loss_call, transform),
            penalties=penalties,
            requirements=tuple(substitute(requirement, transform) for requirement in self.requirements),
            kernel_call=substitute(self.kernel_call, transform),
            output_call=substitute(self.output_call, transform),
            given_options={name: substitute(value, transform) for name, value in self.given_options.items()},
        )

    def with_chosen(self, chosen: Assignment) -> Spec:
        """Fix hyperparameters at given values.

        Parameters
        ----------
        chosen : mapping
            Values by hyperparameter name, as in `Fit.chosen`. Other hyperparameters remain tuned.

        Returns
        -------
        Spec
            A new spec.
        """
        values = {
            hyperparameter.tune: chosen[hyperparameter.name]
            for hyperparameter in self.hyperparameters
            if hyperparameter.name in chosen
        }
        spec = (
            self._substitute(lambda node: values.get(node, node) if isinstance(node, Tune) else node)
            if values
            else self
        )
        is_option = STANDARDIZE in chosen and STANDARDIZE not in self.names
        return spec.option(standardize=chosen[STANDARDIZE]) if is_option else spec

    def with_implicit_tuning(self) -> Spec:
        """Return the spec as `fit` tunes it, with candidates for omitted arguments such as `shrink` of `project`."""
        loss = "" if self.loss_call is None else unwrap_value(self.loss_call).name
        spec = replace(self, penalties=tuple(penalty.with_implicit_tuning(loss) for penalty in self.penalties))
        if self.options[RELAX] is not True:
            return spec
        return replace(spec, given_options={**self.given_options, RELAX: Tune(RELAX_CANDIDATES)})

    @property
    def relates_features(self) -> bool:
        """Whether a term relates features to each other in their own units. A user's own term may."""
        return any(
            get_definition(penalty.call, TERM).relates_features
            or any(
                parameter_type.relates_features and not isinstance(unwrap_value(value), str)
                for value, _, parameter_type in iter_arguments(penalty.term, TERM)
            )
            for penalty in self.penalties
        )

    def with_values(self, /, **values: object) -> Spec:
        """Replace named values.

        Parameters
        ----------
        **values
            New values for some of `Spec.names`.

        Returns
        -------
        Spec
            A new spec.
        """
        for name in values.keys() - self.names.keys():
            raise Error(f"the spec has no name '{name}'{did_you_mean(name, self.names)}")

        def replace_named_value(node: Any) -> object:
            is_given = isinstance(node, Named) and node.name in values
            return Named(node.name, values[node.name], is_input=True) if is_given else node

        changed = self._substitute(replace_named_value)
        spec = Spec(rules=self.rules, memo=self.memo).option(**changed.given_options).require(*changed.requirements)
        spec = spec.feature(*changed.features)
        for penalty in changed.penalties:
            spec = spec.penalty(Product((*penalty.factors, penalty.term)))
        for add_statement, call in (
            (Spec.loss, changed.loss_call),
            (Spec.kernel, changed.kernel_call),
            (Spec.output, changed.output_call),
        ):
            spec = spec if call is None else add_statement(spec, call)
        return spec

    @property
    def inputs(self) -> dict[str, object]:
        """The inputs for which `parse(str(spec), **spec.inputs)` equals the spec."""
        return Printer(self).inputs

    def __str__(self) -> str:
        return Printer(self).text

    def __repr__(self) -> str:
        return f"regdsl.parse({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return are_equivalent(self, other)

    def __hash__(self) -> int:
        return hash((self.rules, tuple(unwrap_value(call).name for call, _ in self.iter_calls())))

    def __deepcopy__(self, memo: object) -> Spec:
        return self


def _check_single_statement(
    existing: object, keyword: str, value: object, parameter_type: ParameterType, span: Span | None
) -> Call | Named:
    if existing is not None:
        raise create_spec_error(f"a spec takes one '{keyword}' statement, and this is the second", span)
    checked: Call | Named = check_value(value, parameter_type, f"what follows '{keyword}'", span)
    return checked
