"""Rules between labels, and their conversion to and from a graph."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, Any

from regdsl.common.errors import Error, create_spec_error
from regdsl.language.nodes import is_number, unwrap_value
from regdsl_grammar import Span, did_you_mean, format_lines, tree

if TYPE_CHECKING:
    import networkx as nx

_EDGE_KINDS = {"->": "implies", "<->": "agrees", "exclusive": "excludes"}
_RELATIONS = {kind: relation for relation, kind in _EDGE_KINDS.items()}


@dataclass(frozen=True)
class Rule:
    """A rule between labels. `relation` is "->", "<->", "exclusive" or "one_of"; probability 1 makes it hard."""

    relation: str
    labels: tuple[Hashable, ...]
    probability: float = 1.0
    span: Span | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.relation not in (*_EDGE_KINDS, "one_of"):
            hint = did_you_mean(self.relation, ("exclusive", "one_of")) or "; use ->, <->, exclusive or one_of"
            raise create_spec_error(f"unknown rule '{self.relation}'{hint}", self.span)
        if len(self.labels) < 2 or len(set(self.labels)) < len(self.labels):
            raise create_spec_error("a rule needs two or more different labels", self.span)
        if not (is_number(self.probability) and 0 < self.probability <= 1):
            raise create_spec_error(
                f"a rule's probability must be above 0 and at most 1, got {self.probability!r}", self.span
            )
        if self.relation == "one_of" and self.probability < 1:
            raise create_spec_error("one_of always holds, and takes no probability", self.span)

    @property
    def is_hard(self) -> bool:
        return self.probability == 1

    @property
    def statement(self) -> tree.Constraint:
        labels = tuple(label if isinstance(label, int) else str(label) for label in self.labels)
        return tree.Constraint(self.relation, labels, None if self.is_hard else tree.Literal(self.probability))

    def __str__(self) -> str:
        return format_lines([tree.Line(self.statement)]).removeprefix("constraint").strip()


def to_graph(rules: Iterable[Rule]) -> nx.DiGraph[Any]:
    """Return the rules as a graph. An edge has its most probable rule's attributes, and the others under "also"."""
    import networkx as nx

    graph: nx.DiGraph[Any] = nx.DiGraph(one_of=[])
    for rule in sorted(rules, key=lambda rule: -rule.probability):
        graph.add_nodes_from(rule.labels)
        if rule.relation == "one_of":
            graph.graph["one_of"].append(list(rule.labels))
            continue
        edge = {"kind": _EDGE_KINDS[rule.relation], **({} if rule.is_hard else {"probability": rule.probability})}
        for pair in combinations(rule.labels, 2):
            if not graph.has_edge(*pair):
                graph.add_edge(*pair, **edge)
            elif edge not in _get_edge_rules(graph.edges[pair]):
                graph.edges[pair].setdefault("also", []).append(dict(edge))
    return graph


def from_graph(graph: nx.DiGraph[Any]) -> tuple[Rule, ...]:
    rules = []
    for source, target, attributes in graph.edges(data=True):
        for edge in _get_edge_rules(attributes):
            kind = edge.get("kind", "implies")
            if kind == "implies" and not graph.is_directed():
                raise Error(f"the edge {source!r} - {target!r} has no direction to imply in; use a networkx.DiGraph")
            if source != target or kind not in ("implies", "agrees"):  # skip tautological self-loops
                rules.append(
                    create_edge_rule(
                        unwrap_value(source), unwrap_value(target), kind, unwrap_value(edge.get("probability", 1.0))
                    )
                )
    label_sets = graph.graph.get("one_of", ())
    if any(isinstance(labels, str) or not isinstance(labels, Iterable) for labels in label_sets):
        raise Error(
            f'graph.graph["one_of"] must be a list of sets of labels, such as [["a", "b", "c"]], got {label_sets!r}'
        )
    return (*rules, *(Rule("one_of", tuple(map(unwrap_value, labels))) for labels in label_sets))


def create_edge_rule(source: Hashable, target: Hashable, kind: str, probability: float) -> Rule:
    try:
        if kind not in _EDGE_KINDS.values():
            raise Error(f"the kind is {kind!r}; use {', '.join(_RELATIONS)}")
        return Rule(_RELATIONS[kind], (source, target), probability)
    except Error as error:
        raise Error(f"in the edge {source!r} -> {target!r}, {error}") from None


def _get_edge_rules(attributes: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the attributes of each rule on one edge."""
    return [{key: value for key, value in attributes.items() if key != "also"}, *attributes.get("also", ())]
