"""Enforces the rules between labels on training data and on predictions."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from regdsl.common.errors import create_spec_error
from regdsl.common.records import stored
from regdsl.data.dataset import Dataset
from regdsl.data.target import Target
from regdsl.labels.rule_set import RuleSet
from regdsl.language.rules import Rule
from regdsl_solvers.common.arrays import Array, Mask


@stored("rules")
@dataclass(frozen=True, eq=False)
class Enforcer:
    labels: tuple[Hashable, ...]
    # The relation and the labels of each hard rule.
    rules: tuple[tuple[str, tuple[str | int, ...]], ...]

    @cached_property
    def _rule_set(self) -> RuleSet:
        return RuleSet([Rule(*rule) for rule in self.rules], self.labels)

    def decide(self, log_odds: Array) -> Mask:
        """Return labels that satisfy every hard rule, from one column of log-odds or margins per label."""
        return self._rule_set.decide(log_odds)


def create_enforcer(rules: Sequence[Rule], target: Target) -> Enforcer:
    return Enforcer(target.columns, tuple((rule.relation, rule.statement.labels) for rule in rules if rule.is_hard))


def fill_implied(rules: Sequence[Rule], data: Dataset) -> Dataset:
    """Return `data` with every label that the hard rules imply. Raise an error if a row violates one."""
    if data.target.kind != "multilabel":
        reason = "the loss is for numbers" if data.target.classes is None else "y is a single column of classes"
        raise create_spec_error(
            f"a constraint needs a matrix of yes/no labels, one column a label, but {reason}", rules[0].span
        )
    return replace(data, Y=RuleSet(rules, data.target.columns).fill_implied(data.Y))
