"""Literals: statements that a label is true, or that it is false.

Of k labels, literal j says that label j is true, and literal k + j that it is false. A partial assignment is a mask
over the 2k literals, so that unit propagation on many rows at once is a matrix product.
"""

from collections.abc import Sequence

import numpy as np

from regdsl.language.rules import Rule
from regdsl_solvers.common.arrays import Index, Mask

# A rule, with the indices of its labels.
IndexedRule = tuple[Rule, Index]


def encode_literals(signs: np.ndarray) -> Mask:
    """Return the mask of known literals. `signs` is positive for true, negative for false, and 0 or NaN for unknown."""
    return np.concatenate([signs > 0, signs < 0], axis=-1)


def negate_literals(known: Mask) -> Mask:
    return np.roll(known, known.shape[-1] // 2, axis=-1)


def find_contradictions(known: Mask) -> Mask:
    yes, no = np.split(known, 2, axis=-1)
    return np.asarray((yes & no).any(axis=-1))


def find_overlaps(left: Mask, right: Mask) -> Mask:
    """Return the Boolean matrix product, computed by BLAS."""
    return np.asarray(left.astype(np.float32) @ right.astype(np.float32) > 0)


def build_implication_graph(rules: Sequence[IndexedRule], label_count: int) -> Index:
    """Return the index of the most probable rule by which literal i directly implies literal j, or −1."""
    implications = np.full((2 * label_count, 2 * label_count), -1, dtype=np.int32)
    for rule_index in sorted(range(len(rules)), key=lambda rule_index: rules[rule_index][0].probability):
        rule, labels = rules[rule_index]
        if rule.relation in ("exclusive", "one_of"):
            implications[labels[:, None], label_count + labels] = rule_index
            implications[labels, label_count + labels] = -1
        else:
            for antecedent, consequent in [labels] if rule.relation == "->" else [labels, labels[::-1]]:
                implications[antecedent, consequent] = implications[
                    label_count + consequent, label_count + antecedent
                ] = rule_index
    return implications
