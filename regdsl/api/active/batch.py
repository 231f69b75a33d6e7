"""Selects a batch of queries from their scores."""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask

# The score of a query that must not be selected.
EXCLUDED = -np.inf


def select_batch(
    scores: Array, count: int, query_counts: Index, related: Mask, rng: np.random.Generator
) -> list[tuple[int, int]]:
    """Return up to `count` pairs (row, label), none of whose answers can imply another's.

    Labels are served round-robin, because the best queries overall would starve the rare labels: among the labels with
    the lowest `query_counts`, the one with the highest score is next. Ties are broken at random. `scores`, of shape
    (labels, rows), and `query_counts` are updated in place.
    """
    max_scores = scores.max(axis=1)
    batch: list[tuple[int, int]] = []
    while len(batch) < count and len(labels := np.flatnonzero(max_scores > EXCLUDED)):
        candidates = labels[query_counts[labels] == query_counts[labels].min()]
        label = int(rng.choice(candidates[max_scores[candidates] == max_scores[candidates].max()]))
        # `max_scores[label]` is stale if a query on a related label has excluded its row.
        if len(rows := np.flatnonzero(scores[label] == max_scores[label])):
            row = int(rng.choice(rows))
            batch.append((row, label))
            scores[related[label], row] = EXCLUDED
            query_counts[label] += 1
        max_scores[label] = scores[label].max()
    return batch
