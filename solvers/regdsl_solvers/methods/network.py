"""Penalties on differences between coordinates, as a graph whose edges carry the duals as flows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask, sum_by_label
from regdsl_solvers.linalg.operators import Edges
from regdsl_solvers.objective.atoms import IntervalSupport, find_interval_supports
from regdsl_solvers.problem import Pair


def _tile_edges(edges: Edges, outputs: int) -> Edges:
    """Repeat the edges for each output, over the concatenated coefficients. All outputs share the ground node."""
    shifts = edges.width * np.arange(outputs)[:, None]
    width = outputs * edges.width
    tails = np.where(edges.tails == edges.width, width, edges.tails + shifts).ravel()
    return Edges(np.arange(len(tails)), (edges.heads + shifts).ravel(), tails, np.tile(edges.weights, outputs), width)


def find_edges(pair: Pair) -> Edges | None:
    """Return the pair's rows as edges, or None unless the pair is a flow network on differences and coordinates."""
    operator = pair.operator
    if not operator.is_sparse or operator.entry_count > 2 * operator.shape[0]:
        return None
    if (supports := find_interval_supports(pair.atom, (1, operator.shape[0]))) is None:
        return None
    edges = Edges.from_matrix(operator.matrix)
    if len(edges.rows) < operator.shape[0]:
        return None
    is_difference = edges.tails < edges.width
    return None if any(support.offsets[:, is_difference].any() for support in supports) else edges


class NetworkLayout:
    """The graph of nonsmooth pairs that `find_edges` accepts. It does not depend on their strengths.

    The nodes are the concatenated coefficients of all outputs, followed by one fixed node for each distinct offset,
    such as 0 or a bound. Each interval support of an atom has one edge per entry of its image.
    """

    def __init__(self, pairs: Sequence[Pair], output_count: int) -> None:
        self._shapes = [(output_count, pair.operator.shape[0]) for pair in pairs]
        self._pair_indices: list[int] = []
        edge_sets = []
        offsets = []
        for index, pair in enumerate(pairs):
            edges = _tile_edges(Edges.from_matrix(pair.operator.matrix), output_count)
            for support in self._describe_supports(index, pair):
                self._pair_indices.append(index)
                edge_sets.append(edges)
                offsets.append(support.offsets.ravel())
        self._boundaries = np.cumsum([len(edges.rows) for edges in edge_sets[:-1]], dtype=int)
        self._gains = np.concatenate([edges.weights for edges in edge_sets])
        self.fixed_values, fixed_indices = np.unique(np.concatenate(offsets) / self._gains, return_inverse=True)
        ground = edge_sets[0].width
        tails = np.concatenate([edges.tails for edges in edge_sets])
        heads = np.concatenate([edges.heads for edges in edge_sets])
        tails = np.where(tails == ground, ground + fixed_indices, tails)
        zeros = np.zeros(len(heads))
        self._graph = Network(heads, tails, zeros, zeros, ground + len(self.fixed_values))

    def _describe_supports(self, index: int, pair: Pair) -> list[IntervalSupport]:
        return find_interval_supports(pair.atom, self._shapes[index]) or []

    def create_network(self, pairs: Sequence[Pair]) -> Network:
        """Return the network for pairs that differ from the layout's only in their strengths."""
        supports = [support for index, pair in enumerate(pairs) for support in self._describe_supports(index, pair)]
        low = np.concatenate([support.low.ravel() for support in supports]) * self._gains
        high = np.concatenate([support.high.ravel() for support in supports]) * self._gains
        return self._graph.with_bounds(np.minimum(low, high), np.maximum(low, high))

    def convert_to_flows(self, duals: Sequence[Array]) -> Array:
        """Return flows that give the pairs' `duals` once they are clipped to the network's bounds."""
        return np.concatenate([duals[index].ravel() for index in self._pair_indices]) * self._gains

    def convert_to_duals(self, flows: Array) -> list[Array]:
        duals: list[Array] = [np.zeros(shape) for shape in self._shapes]
        for index, part in zip(self._pair_indices, np.split(flows / self._gains, self._boundaries), strict=True):
            duals[index] += part.reshape(self._shapes[index])
        return duals


@dataclass(frozen=True, eq=False)
class Network:
    """Σ over edges of the largest flow·(z[head] − z[tail]) with low ≤ flow ≤ high."""

    heads: Index
    tails: Index
    low: Array
    high: Array
    node_count: int

    def with_bounds(self, low: Array, high: Array) -> Network:
        """Return the network with other bounds on its flows. It shares the adjacency lists."""
        network = replace(self, low=low, high=high)
        vars(network)["_adjacency"] = self._adjacency
        return network

    def compute_differences(self, node_values: Array) -> Array:
        return node_values[self.heads] - node_values[self.tails]

    def value(self, node_values: Array) -> float:
        differences = self.compute_differences(node_values)
        return float(differences @ np.where(differences > 0, self.high, np.where(differences < 0, self.low, 0)))

    def compute_divergence(self, flows: Array) -> Array:
        return sum_by_label(self.heads, flows, self.node_count) - sum_by_label(self.tails, flows, self.node_count)

    def find_components(self, joined: Mask) -> tuple[Index, int]:
        from regdsl_solvers.kernels.graphs import label_components

        labels = np.empty(self.node_count, dtype=np.intp)
        return labels, label_components(self.heads, self.tails, joined, labels)

    @cached_property
    def _adjacency(self) -> tuple[Index, Index, Index]:
        """Arc 2e leaves the head of edge e, and arc 2e + 1 its tail."""
        origins = np.column_stack([self.heads, self.tails]).ravel()
        arcs = np.argsort(origins, kind="stable")
        return np.r_[0, np.cumsum(np.bincount(origins, minlength=self.node_count))], arcs, origins[arcs ^ 1]

    def find_minimum_cut(self, flows: Array, free: Mask, excess: Array, tolerance: float) -> Mask:
        """Route `excess` along the `free` edges, updating `flows` in place. Return the source side of a minimum cut."""
        from regdsl_solvers.kernels.graphs import compute_minimum_cut

        # The total excess bounds every flow, and makes infinite capacities finite.
        capacities = (
            np.minimum(np.column_stack([flows - self.low, self.high - flows]), np.abs(excess).sum()) * free[:, None]
        )
        initial_capacities = capacities[:, 0].copy()
        side = np.zeros(self.node_count, dtype=np.intp)
        compute_minimum_cut(*self._adjacency, capacities.ravel(), excess, tolerance, side)
        np.clip(flows + (capacities[:, 0] - initial_capacities), self.low, self.high, out=flows)
        return side > 0

    def contract(self, labels: Index, count: int, is_increasing: Mask) -> tuple[Network, Array]:
        """Return the network between components, and its flows: `high` where `is_increasing`, else `low`."""
        between = np.flatnonzero(labels[self.heads] != labels[self.tails])
        heads, tails = labels[self.heads[between]], labels[self.tails[between]]
        low, high = self.low[between], self.high[between]
        is_reversed = heads < tails
        pairs, first, merged_index = np.unique(
            np.maximum(heads, tails) * count + np.minimum(heads, tails), return_index=True, return_inverse=True
        )
        low, high = (
            sum_by_label(merged_index, np.where(is_reversed, -a, b), len(pairs)) for a, b in ((high, low), (low, high))
        )
        flows = np.where((is_increasing[between] != is_reversed)[first], high, low)
        return Network(pairs // count, pairs % count, low, high, count), flows
