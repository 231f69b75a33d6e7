"""Rules bound to the columns of a label matrix."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error, create_spec_error
from regdsl.labels.component import RuleComponent
from regdsl.labels.literals import IndexedRule, build_implication_graph, encode_literals, find_contradictions
from regdsl.labels.search import UnsatisfiableCore
from regdsl.language.rules import Rule
from regdsl_grammar import Span, did_you_mean
from regdsl_solvers.common.arrays import Array, Index, Mask, iter_chunks
from regdsl_solvers.common.errors import require_memory

# A lower bound on probabilities, which keeps their logarithms finite.
MIN_PROBABILITY = 1e-7
# The memory use of all-pairs shortest paths.
_BYTES_PER_LABEL_PAIR = 100.0
# The minimum row width assumed when rows are split into chunks, which allows for the case tables.
_MIN_CHUNK_WIDTH = 256


class RuleSet:
    """Inference under a set of rules. `signs` are positive for true, negative for false, and 0 or NaN for unknown."""

    def __init__(self, rules: Sequence[Rule], names: Sequence[Hashable]) -> None:
        """Raise an error if a rule names an unknown label, or if the rules contradict each other."""
        self.names = names
        self._index_by_name = {str(name): index for index, name in enumerate(names)}
        self._rules = [(rule, self._resolve_labels(rule)) for rule in rules]
        self.components = _find_components(
            [indexed_rule for indexed_rule in self._rules if indexed_rule[0].is_hard], len(names)
        )
        for component in self.components:
            self._check_satisfiable(component)

    def get_label_index(self, label: Hashable, span: Span | None = None) -> int:
        """Return the column index of `label`, which is matched as a name first and then as an index."""
        if str(label) in self._index_by_name:
            return self._index_by_name[str(label)]
        if isinstance(label, int | np.integer) and 0 <= label < len(self.names):
            return int(label)
        hint = (
            did_you_mean(str(label), self._index_by_name)
            or f"; the labels are {_format_list(list(map(repr, self.names)))}"
        )
        if isinstance(label, str) and not isinstance(self.names[0], str):
            hint = f"; Y's columns have no names, so use their numbers, 0 to {len(self.names) - 1}, or a data frame"
        raise create_spec_error(f"there is no label {label!r}{hint}", span)

    def _resolve_labels(self, rule: Rule) -> Index:
        indices = [self.get_label_index(label, rule.span) for label in rule.labels]
        if len(set(indices)) < len(indices):
            raise create_spec_error(f"the rule {rule} names one label twice", rule.span)
        return np.array(indices)

    def _check_satisfiable(self, component: RuleComponent) -> None:
        label_count = len(component.labels)
        candidates = find_contradictions(component.consequences[:label_count]) | (not component.is_complete)
        for label in np.flatnonzero(candidates):
            if isinstance(core := component.search(np.arange(2 * label_count) == label), UnsatisfiableCore):
                chain = [component.rules[rule_index] for rule_index in core.rules]
                consequence = (
                    f"{self.names[component.labels[label]]!r} can never be yes" if core.premises else "no row can obey"
                )
                cause = f"the rules contradict each other, so that {consequence}: {'; '.join(map(str, chain))}"
                raise create_spec_error(cause, chain[-1].span)

    def fill_implied(self, signs: np.ndarray, describe: Callable[[int], str] = "row {}".format) -> np.ndarray:
        """Return `signs` with the labels that hard rules imply. `describe` names a violating row in the error."""
        filled = signs.copy()
        for component in self.components:
            label_count = len(component.labels)
            for chunk in iter_chunks(len(signs), max(2 * label_count, _MIN_CHUNK_WIDTH)):
                given = encode_literals(signs[chunk, component.labels])
                # Most rows of a pool have no known label, so propagate those only once.
                rows = np.flatnonzero(given.any(axis=1))
                known = np.repeat(component.propagate(np.zeros_like(given[:1])), len(given), axis=0)
                known[rows] = component.propagate(given[rows])
                for row in rows[find_contradictions(known[rows]) | (not component.is_complete)]:
                    if isinstance(core := component.search(given[row]), UnsatisfiableCore):
                        raise Error(f"{describe(chunk.start + row)} {self._describe_violation(component, core)}")
                block = filled[chunk, component.labels]
                block[known[:, :label_count]] = 1
                block[known[:, label_count:]] = -1
                filled[chunk, component.labels] = block
        return filled

    def _describe_violation(self, component: RuleComponent, core: UnsatisfiableCore) -> str:
        premises = [divmod(literal, len(component.labels)) for literal in sorted(core.premises)]
        facts = [
            f"{self.names[component.labels[label]]!r} is {'no' if is_negated else 'yes'}"
            for is_negated, label in premises
        ]
        chain = "; ".join(str(component.rules[rule_index]) for rule_index in core.rules)
        return f"breaks the rule{'s' if len(core.rules) > 1 else ''} {chain}: {_format_list(facts)}"

    def decide(self, log_odds: Array) -> Mask:
        """Return labels that satisfy every hard rule. A component whose signs already do is left unchanged."""
        decided = log_odds > 0
        for component in self.components:
            for chunk in iter_chunks(len(log_odds), max(2 * len(component.labels), _MIN_CHUNK_WIDTH)):
                decided[chunk, component.labels] = component.decide(log_odds[chunk, component.labels])
        return decided

    @cached_property
    def marginalizable_mask(self) -> Mask:
        """The labels whose probabilities conditioning can change."""
        mask = np.zeros(len(self.names), dtype=bool)
        for component in self.components:
            mask[component.labels] = component.can_marginalize
        return mask

    def compute_marginals(self, probabilities: Array, signs: np.ndarray) -> Array:
        """Return the marginals of independent `probabilities`, conditional on the hard rules and the known `signs`."""
        if not self.marginalizable_mask.any():
            return probabilities
        marginals = probabilities.T.copy()
        rows = np.flatnonzero(signs.any(axis=1))
        signs = signs[rows]
        log_odds = np.log((marginals + MIN_PROBABILITY) / (1 - marginals + MIN_PROBABILITY))
        for component in (component for component in self.components if component.can_marginalize):
            labels = component.labels
            marginals[labels] = component.compute_marginals(log_odds[labels], rows, signs[:, labels])
        return marginals.T

    @cached_property
    def implication_probabilities(self) -> Array:
        """For each pair of literals, the probability that the first implies the second.

        That is 1 by hard rules, and otherwise the product of the probabilities along the most probable chain.
        """
        from scipy.sparse.csgraph import csgraph_from_dense, shortest_path

        label_count = len(self.names)
        require_memory(_BYTES_PER_LABEL_PAIR * label_count**2, f"following rules among {label_count:,} labels")
        reach = np.eye(2 * label_count, dtype=np.float32)
        for component in self.components:
            literals = np.r_[component.labels, label_count + component.labels]
            reach[np.ix_(literals, literals)] = component.consequences
        if not (soft_rules := [indexed_rule for indexed_rule in self._rules if not indexed_rule[0].is_hard]):
            return reach
        probabilities = np.array([*(rule.probability for rule, _ in soft_rules), 0.0])[
            build_implication_graph(soft_rules, label_count)
        ]
        with np.errstate(divide="ignore"):
            lengths = -np.log(np.maximum(reach, probabilities))
        return np.asarray(np.exp(-shortest_path(csgraph_from_dense(lengths, null_value=np.inf))), dtype=np.float32)

    @cached_property
    def dependency_mask(self) -> Mask:
        """For each pair of labels, whether one's value can determine the other's. True on the diagonal."""
        label_count = len(self.names)
        return np.asarray(
            (self.implication_probabilities == 1).reshape(2, label_count, 2, label_count).any(axis=(0, 2))
        )


def _find_components(rules: Sequence[IndexedRule], label_count: int) -> list[RuleComponent]:
    from scipy.sparse.csgraph import connected_components

    if not rules:
        return []
    heads = np.concatenate([labels[:-1] for _, labels in rules])
    tails = np.concatenate([labels[1:] for _, labels in rules])
    adjacency = sp.csr_array((np.ones(len(heads)), (heads, tails)), shape=(label_count, label_count))
    _, component_of_label = connected_components(adjacency, directed=False)
    largest = np.bincount(component_of_label).max()
    require_memory(_BYTES_PER_LABEL_PAIR * largest**2, f"following rules among {largest:,} connected labels")
    grouped = defaultdict(list)
    for rule, labels in rules:
        grouped[component_of_label[labels[0]]].append((rule, labels))
    return [RuleComponent(np.flatnonzero(component_of_label == key), members) for key, members in grouped.items()]


def _format_list(items: Sequence[str], max_items: int = 12) -> str:
    *others, last = items if len(items) <= max_items else [*items[:max_items], f"{len(items) - max_items} more"]
    return f"{', '.join(others)} and {last}" if others else last
