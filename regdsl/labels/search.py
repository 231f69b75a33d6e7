"""Finds an assignment of one row that satisfies the rules, or an unsatisfiable core."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from regdsl.common.errors import Error
from regdsl_solvers.common.arrays import Array, Index

# Overlapping `one_of` sets can encode exact cover, which is NP-complete, so the search is bounded.
_MAX_BRANCHES = 20_000
# Maps each true literal to the rule and the antecedent that imply it; (None, None) for an assumption.
_Reasons = dict[int, tuple[int | None, int | None]]


@dataclass(frozen=True)
class UnsatisfiableCore:
    """Literals that cannot all hold, and the rules that prove it, in the order of the derivation."""

    premises: tuple[int, ...]
    rules: tuple[int, ...]


class BacktrackingSearch:
    """Backtracking over the members of the `one_of` sets. The other rules need only unit propagation."""

    def __init__(self, implications: Index, sets: Mapping[int, Index], costs: Array | None = None) -> None:
        """`sets` maps the index of each `one_of` rule to its members. Members of low cost are tried first."""
        self._implications = implications
        self._branch_count = 0
        self._sets: dict[int, list[int]] = {
            rule: (members if costs is None else members[np.argsort(costs[members])]).tolist()
            for rule, members in sets.items()
        }

    def run(self, assumptions: Iterable[int]) -> list[int] | UnsatisfiableCore:
        """Return literals that include `assumptions`, their consequences and a member of each set, or else a core."""
        return self._extend({}, list(assumptions))

    def _negate(self, literal: int) -> int:
        return (literal + len(self._implications) // 2) % len(self._implications)

    def _extend(self, prior_reasons: _Reasons, assumptions: Sequence[int]) -> list[int] | UnsatisfiableCore:
        reasons = prior_reasons | dict.fromkeys(assumptions, (None, None))
        queue = deque(assumptions)
        while queue:
            if self._negate(literal := queue.popleft()) in reasons:
                chains = _trace_reasons(reasons, literal), _trace_reasons(reasons, self._negate(literal))
                shorter, longer = sorted(chains, key=lambda chain: len(chain.rules))
                return _merge_cores([longer, UnsatisfiableCore(shorter.premises, shorter.rules[::-1])])
            for consequent in np.flatnonzero(self._implications[literal] >= 0).tolist():
                if consequent not in reasons:
                    reasons[consequent] = int(self._implications[literal, consequent]), literal
                    queue.append(consequent)
        if not (unsatisfied := [rule for rule, members in self._sets.items() if reasons.keys().isdisjoint(members)]):
            return list(reasons)
        most_constrained = min(
            unsatisfied, key=lambda rule: sum(self._negate(m) not in reasons for m in self._sets[rule])
        )
        return self._branch(reasons, most_constrained)

    def _branch(self, reasons: _Reasons, rule: int) -> list[int] | UnsatisfiableCore:
        failures = []
        for member in self._sets[rule]:
            if self._negate(member) not in reasons:
                self._branch_count += 1
            if self._branch_count > _MAX_BRANCHES:
                raise Error(f"the one_of rules are too entangled to solve within {_MAX_BRANCHES:,} branches")
            outcome = self._extend(reasons, [member])
            if not isinstance(outcome, UnsatisfiableCore) or member not in outcome.premises:
                return outcome  # a core without this member rules out the other members too
            failures.append(
                UnsatisfiableCore(tuple(other for other in outcome.premises if other != member), outcome.rules)
            )
        return _merge_cores([*failures, UnsatisfiableCore((), (rule,))])


def _trace_reasons(reasons: _Reasons, literal: int) -> UnsatisfiableCore:
    rules: list[int] = []
    while True:
        rule, antecedent = reasons[literal]
        if rule is None or antecedent is None:
            return UnsatisfiableCore((literal,), tuple(reversed(rules)))
        rules.append(rule)
        literal = antecedent


def _merge_cores(parts: Sequence[UnsatisfiableCore]) -> UnsatisfiableCore:
    premises = dict.fromkeys(premise for part in parts for premise in part.premises)
    return UnsatisfiableCore(tuple(premises), tuple(dict.fromkeys(rule for part in parts for rule in part.rules)))
