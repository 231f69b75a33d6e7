"""Sums of Euclidean norms of differences, as a graph whose edges are in groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, sum_by_label
from regdsl_solvers.linalg.operators import Edges
from regdsl_solvers.objective.atoms import L1, Groups
from regdsl_solvers.problem import Pair


def find_group_weights(pair: Pair) -> tuple[Index, Array] | None:
    """Return the group of each row and the weight of each group, or None unless the atom is a sum of norms."""
    if isinstance(pair.atom, Groups):
        return pair.atom.ids, pair.atom.weights
    if isinstance(pair.atom, L1):
        return np.arange(pair.operator.shape[0]), np.broadcast_to(pair.atom.weights, pair.operator.shape[0])
    return None


@dataclass(frozen=True, eq=False)
class GroupedGraph:
    """Σ radii[k]·‖gain·(z[head] − z[tail]) over the edges of group k‖₂. The node `width` is the ground, at 0."""

    # The rows are the heads, the tails and the groups.
    indices: Index
    gains: Array
    radii: Array
    width: int

    @classmethod
    def from_pairs(cls, pairs: Sequence[Pair]) -> GroupedGraph:
        """The edges are the rows of the pairs, in order."""
        indices = []
        gains = []
        radii: list[Array] = []
        for pair, (groups, weights) in zip(pairs, filter(None, map(find_group_weights, pairs)), strict=True):
            edges = Edges.from_matrix(pair.operator.matrix)
            indices.append([edges.heads, edges.tails, groups + sum(map(len, radii))])
            gains.append(edges.weights)
            radii.append(weights)
        return cls(np.hstack(indices), np.concatenate(gains), np.concatenate(radii), edges.width)

    def with_strengths(self, pairs: Sequence[Pair]) -> GroupedGraph:
        """Return the graph of pairs that differ from this graph's only in their strengths."""
        return replace(self, radii=np.concatenate([each[1] for each in filter(None, map(find_group_weights, pairs))]))

    def compute_divergence(self, duals: Array) -> Array:
        heads, tails, _ = self.indices
        flows = self.gains * duals
        return sum_by_label(heads, flows, self.width + 1) - sum_by_label(tails, flows, self.width + 1)

    def compute_norms(self, point: Array) -> Array:
        """Return the norm of each group's differences."""
        heads, tails, groups = self.indices
        nodes = np.append(point, 0.0)
        return np.sqrt(sum_by_label(groups, (self.gains * (nodes[heads] - nodes[tails])) ** 2, len(self.radii)))

    def compute_degrees(self, edge_weights: Array) -> Array:
        """Return a diagonal upper bound on the weighted Laplacian, by Gershgorin's theorem."""
        heads, tails, _ = self.indices
        row_sums = edge_weights * self.gains**2 * np.where(np.maximum(heads, tails) < self.width, 2, 1)
        return (sum_by_label(heads, row_sums, self.width + 1) + sum_by_label(tails, row_sums, self.width + 1))[:-1]

    def select_nodes(self, nodes: Index) -> tuple[GroupedGraph, Index]:
        """Return the graph with all other nodes grounded, and its edges: those of each group that touches `nodes`."""
        heads, tails, groups = self.indices
        labels = np.full(self.width + 1, len(nodes))
        labels[nodes] = np.arange(len(nodes))
        is_selected = labels < len(nodes)
        is_kept = np.zeros(len(self.radii), dtype=bool)
        is_kept[groups[is_selected[heads] | is_selected[tails]]] = True
        is_kept &= self.radii > 0
        edges = np.flatnonzero(is_kept[groups])
        indices = np.array([labels[heads[edges]], labels[tails[edges]], (np.cumsum(is_kept) - 1)[groups[edges]]])
        return GroupedGraph(indices, self.gains[edges], self.radii[is_kept], len(nodes)), edges
