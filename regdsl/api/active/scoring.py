"""Query strategies: the cross-task value of information of Zhang (2010), and its special cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from regdsl.labels.rule_set import MIN_PROBABILITY, RuleSet
from regdsl_solvers.common.arrays import Array

# A penalty shrinks the margins toward their mean, and the intercepts reflect the queries more than the class priors.
# Where rules make labels compete, the intercepts would then dominate. Of 1, 2 and 4, 2 was best on the benchmark.
_CONDITIONED_MARGIN_SCALE = 2


def compute_surprisal(probabilities: Array) -> Array:
    """Return the information content of each outcome, in bits."""
    return np.asarray(-np.log2(np.maximum(probabilities, MIN_PROBABILITY)))


def compute_zero_one_loss(probabilities: Array) -> Array:
    """Return 1 for an outcome of probability below ½, 0 above ½, and ½ at ½."""
    return np.asarray((1 - np.sign(probabilities - 0.5)) / 2)


def compute_class_entropy(view_probabilities: Sequence[Array]) -> Array:
    """Return the entropy of each row's class or, between several views, their mean cross entropy."""
    surprisals = _average_views(list(map(compute_surprisal, view_probabilities)))
    return np.asarray(np.sum(_average_views(view_probabilities) * surprisals, axis=1))


def compute_class_error(view_probabilities: Sequence[Array]) -> Array:
    """Return the probability that each row's most probable class is wrong."""
    return np.asarray(1 - _average_views(view_probabilities).max(axis=1))


def compute_class_ambiguity(view_probabilities: Sequence[Array]) -> Array:
    """Return 1 minus the margin between the probabilities of each row's two most probable classes."""
    second, first = np.partition(_average_views(view_probabilities), -2, axis=1)[:, -2:].T
    return np.asarray(1 - (first - second))


@dataclass(frozen=True)
class Strategy:
    # The reward for observing an outcome, from its probability. If None, all queries have the same score.
    reward: Callable[[Array], Array] | None
    # The score of asking for each row's class, from each view's probabilities of shape (rows, classes).
    score_rows: Callable[[Sequence[Array]], Array] = compute_class_entropy
    # Whether an answer also earns the rewards of the outcomes that it implies.
    rewards_implications: bool = False
    # Whether the probabilities are first conditioned on the rules.
    conditions_on_rules: bool = False

    def get_margin_scales(self, rule_set: RuleSet) -> Array:
        """Return the factor by which each label's margins are scaled around their mean."""
        is_conditioned = rule_set.marginalizable_mask & self.conditions_on_rules
        return np.where(is_conditioned, _CONDITIONED_MARGIN_SCALE, 1).astype(np.float32)

    def compute_scores(self, view_probabilities: Sequence[Array], signs: np.ndarray, rule_set: RuleSet) -> Array:
        """Return the expected reward of each query, from each view's P(label = 1), all of shape (rows, labels).

        The views must agree, so rewards are averaged over them, and their mean is the probability of the answer.
        """
        assert self.reward is not None
        if self.conditions_on_rules:
            view_probabilities = [rule_set.compute_marginals(p, signs) for p in view_probabilities]
        probability = _average_views(view_probabilities)
        positive_reward = _average_views([self.reward(p) for p in view_probabilities])
        negative_reward = _average_views([self.reward(1 - p) for p in view_probabilities])
        if self.rewards_implications:
            is_unknown = signs == 0
            rewards = np.hstack([positive_reward * is_unknown, negative_reward * is_unknown])
            positive_reward, negative_reward = np.hsplit(rewards @ rule_set.implication_probabilities.T, 2)
        return np.asarray(probability * positive_reward + (1 - probability) * negative_reward)


def _average_views(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.asarray(np.mean(arrays, axis=0))


STRATEGIES = {
    "auto": Strategy(compute_surprisal, compute_class_ambiguity, conditions_on_rules=True),
    "voi": Strategy(compute_surprisal, rewards_implications=True),
    "voi_zero_one": Strategy(compute_zero_one_loss, compute_class_error, rewards_implications=True),
    "entropy": Strategy(compute_surprisal),
    "least_confidence": Strategy(compute_zero_one_loss, compute_class_error),
    "random": Strategy(None),
}
