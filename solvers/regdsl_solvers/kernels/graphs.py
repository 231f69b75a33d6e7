"""Kernels over the edges of a graph: its components, sums over them, and minimum cuts."""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def label_components(heads: Index, tails: Index, joined: Mask, labels: Index) -> int:
    """Label the components of the `joined` edges in the order of their first nodes, and return their count."""
    for node in range(len(labels)):
        labels[node] = node
    for edge in range(len(heads)):
        if joined[edge]:
            a, b = heads[edge], tails[edge]
            while labels[a] != labels[b]:  # Rem's union: every node points to an earlier one
                if labels[a] < labels[b]:
                    a, b = b, a
                parent = labels[a]
                labels[a] = labels[b]
                a = parent
    count = 0
    for node in range(len(labels)):
        if labels[node] == node:
            labels[node] = count
            count += 1
        else:
            labels[node] = labels[labels[node]]
    return count


@compile_kernel
def sum_columns(matrix: Array, run_starts: Index, run_labels: Index, weights: Array, sums: Array) -> None:
    """Add each weighted run of neighboring columns to the column of `sums` that is its label."""
    for i in range(len(matrix)):
        for run in range(len(run_labels)):
            entries = matrix[i, run_starts[run] : run_starts[run + 1]]
            factors = weights[run_starts[run] :]
            total = 0.0
            for j in range(len(entries)):
                total += entries[j] * factors[j]
            sums[i, run_labels[run]] += total


@compile_kernel
def compute_minimum_cut(
    starts: Index, arcs: Index, neighbors: Index, capacities: Array, excess: Array, tolerance: float, side: Index
) -> None:
    """Push a maximum flow from excess to deficit nodes, and set `side` to 1 on the source side of the minimum cut.

    Node v has the arcs `arcs[starts[v]:starts[v + 1]]`. Arc a has the residual capacity `capacities[a]`, and a ^ 1 is
    its reverse. Phases alternate: one pushes excess along a breadth-first search from the deficits, and the next does
    the reverse. A node that a search does not reach has its final side. Amounts up to `tolerance` count as 0.
    """
    size = len(excess)
    workspace = np.zeros((3, size), dtype=np.int64)
    undecided, queue, depth = workspace[0], workspace[1], workspace[2]
    for node in range(size):
        undecided[node] = node
    count = size
    phase = 0
    while count > 0:
        sign = 1.0 - 2.0 * phase
        queue_length = 0
        for node in undecided[:count]:
            depth[node] = size
            side[node] = 1 - phase
            if sign * excess[node] < -tolerance:
                depth[node] = 0
                queue[queue_length] = node
                queue_length += 1
        index = 0
        while index < queue_length:
            node = queue[index]
            index += 1
            for k in range(starts[node], starts[node + 1]):
                if depth[neighbors[k]] == size and capacities[arcs[k] ^ 1 ^ phase] > tolerance:
                    depth[neighbors[k]] = depth[node] + 1
                    queue[queue_length] = neighbors[k]
                    queue_length += 1
        for node in undecided[:count]:
            if depth[node] == size:
                depth[node] = size + 1
        for index in range(queue_length - 1, -1, -1):
            node = queue[index]
            for k in range(starts[node], starts[node + 1]):
                if sign * excess[node] <= 0:
                    break
                if depth[neighbors[k]] < depth[node]:
                    arc = arcs[k] ^ phase
                    amount = min(sign * excess[node], capacities[arc])
                    capacities[arc] -= amount
                    capacities[arc ^ 1] += amount
                    excess[node] -= sign * amount
                    excess[neighbors[k]] += sign * amount
        undecided, queue = queue, undecided
        count = queue_length
        phase = 1 - phase
