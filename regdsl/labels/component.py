"""A connected component of labels under the hard rules, with inference vectorized over rows."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from regdsl.labels.literals import (
    IndexedRule,
    build_implication_graph,
    encode_literals,
    find_contradictions,
    find_overlaps,
    negate_literals,
)
from regdsl.labels.search import BacktrackingSearch, UnsatisfiableCore
from regdsl_solvers.common.arrays import Array, Index, Mask, iter_chunks

# Smaller weights would be subnormal in float32, and slow to multiply.
_MIN_EXPONENT = -60.0
_MAX_CASES = 1024
_MAX_ASSIGNMENTS_PER_LABEL = 4
# Keeps the sums of costs finite when log-odds are infinite.
_MAX_COST = 1e12


class RuleComponent:
    """The hard rules of one component. Literals are indexed within it.

    Every rule but the "at least one" of `one_of` is a binary implication, and one transitive closure covers those.
    The rest is handled by case tables: each row is a set of literals, and at least one row must hold.
    """

    def __init__(self, labels: Index, rules: Sequence[IndexedRule]) -> None:
        from scipy.sparse.csgraph import shortest_path

        self.labels = labels
        self.rules = [rule for rule, _ in rules]
        local_rules = [(rule, np.searchsorted(labels, indices)) for rule, indices in rules]
        self._implications = build_implication_graph(local_rules, len(labels))
        self._closure: Mask = np.isfinite(shortest_path(self._implications >= 0, method="D", unweighted=True))
        self._sets = {
            rule_index: members for rule_index, (rule, members) in enumerate(local_rules) if rule.relation == "one_of"
        }
        joint = self._enumerate_cases(self._sets.values())
        # With one table per set, `propagate` is sound but misses the consequences of several sets jointly.
        self.is_complete = joint is not None
        separate = [self._closure[members] for members in self._sets.values()]
        self._tables = [joint] if joint is not None and separate else separate

    def _enumerate_cases(self, alternatives: Iterable[Index]) -> Mask | None:
        """Return every consistent choice of one literal per alternative, with its consequences; None if too many."""
        cases = np.zeros((1, len(self._closure)), dtype=bool)
        for literals in alternatives:
            case, choice = np.nonzero(~negate_literals(cases)[:, literals])
            if len(case) > max(_MAX_CASES, len(literals)):
                return None
            cases = cases[case] | self._closure[literals[choice]]
            cases = cases[~find_contradictions(cases)]
        return cases

    @cached_property
    def assignments(self) -> Mask | None:
        """All complete assignments that satisfy the rules, or None if there are too many."""
        literal_pairs = np.arange(len(self._closure)).reshape(2, -1).T
        return self._enumerate_cases([*self._sets.values(), *literal_pairs])

    @cached_property
    def consequences(self) -> Mask:
        """One row per literal: the literals that it implies."""
        return self.propagate(np.eye(len(self._closure), dtype=bool))

    def propagate(self, known: Mask) -> Mask:
        """Return `known` with its consequences. A row that violates a rule gets a literal and its negation."""
        known = find_overlaps(known, self._closure)
        while self._tables:
            known_count = np.count_nonzero(known)
            for cases in self._tables:
                known |= ~find_overlaps(_find_consistent_cases(known, cases), ~cases)  # true in all remaining cases
            if self.is_complete or np.count_nonzero(known) == known_count:
                break
        return known

    def search(self, known: Mask, costs: Array | None = None) -> list[int] | UnsatisfiableCore:
        return BacktrackingSearch(self._implications, self._sets, costs).run(np.flatnonzero(known).tolist())

    def decide(self, log_odds: Array) -> Mask:
        """Return labels that satisfy the rules: the most probable if `assignments` is available, else greedy ones."""
        decided = log_odds > 0
        violating_rows = np.flatnonzero(find_contradictions(self.propagate(np.hstack([decided, ~decided]))))
        for chunk in iter_chunks(len(violating_rows), max(_MAX_CASES, len(self._closure))):
            decided[violating_rows[chunk]] = self._repair(log_odds[violating_rows[chunk]])[:, : len(self.labels)]
        return decided

    def _repair(self, log_odds: Array) -> Mask:
        costs = np.hstack([-log_odds, log_odds]).clip(0, _MAX_COST)
        known = np.zeros(costs.shape, dtype=bool)
        for cases in self._tables if self.assignments is None else [self.assignments]:
            known |= cases[np.where(_find_consistent_cases(known, cases), costs @ cases.T, np.inf).argmin(axis=1)]
        for row in np.flatnonzero(find_contradictions(known)):  # possible only with separate tables
            solution = self.search(np.zeros_like(known[row]), costs[row])
            assert not isinstance(solution, UnsatisfiableCore)
            known[row] = np.isin(np.arange(len(self._closure)), solution)
        # Assign the remaining labels by the sign of their log-odds, in decreasing order of confidence.
        rows = np.arange(len(known))
        label_count = len(self.labels)
        for label in np.argsort(-np.abs(log_odds), axis=1).T if self.assignments is None else ():
            unassigned = rows[~(known[rows, label] | known[rows, label_count + label])]
            literal = np.where(log_odds[rows, label] <= 0, label_count + label, label)
            known[unassigned] |= self._closure[literal[unassigned]]
        return known

    @property
    def can_marginalize(self) -> bool:
        """Whether there are so few assignments that `compute_marginals` costs about as much as `propagate`."""
        return self.assignments is not None and len(self.assignments) <= _MAX_ASSIGNMENTS_PER_LABEL * len(self.labels)

    def compute_marginals(self, log_odds: Array, rows: Index, signs: np.ndarray) -> Array:
        """Return each label's probability, conditional on the rules and on the known `signs` of `rows`.

        `log_odds` and the result have one row per label, which makes the reductions faster.
        """
        assert self.assignments is not None
        label_values = self.assignments[:, : len(self.labels)].astype(log_odds.dtype)
        weights = label_values @ log_odds
        if len(rows):
            weights[:, rows] += np.where(_find_consistent_cases(encode_literals(signs), self.assignments).T, 0, -np.inf)
        weights -= weights.max(axis=0)
        np.exp(np.maximum(weights, _MIN_EXPONENT, out=weights), out=weights)
        return np.asarray(label_values.T @ weights / weights.sum(axis=0))


def _find_consistent_cases(known: Mask, cases: Mask) -> Mask:
    """Return, for each row of `known`, which cases it does not contradict."""
    return ~find_overlaps(known, negate_literals(cases).T)
