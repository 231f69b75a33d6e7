"""Draws learned relations between pairs of tasks or features: covariances and graphs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from regdsl.reporting import canvas
from regdsl.reporting.canvas import NEGATIVE_COLOR, PLAIN_TEXT, POSITIVE_COLOR, Plot
from regdsl.reporting.names import find_heaviest_edges, find_largest_indices, format_label
from regdsl_solvers.common.arrays import Array, Index, divide_safely

if TYPE_CHECKING:
    import networkx as nx

_MAX_EDGES = 150
_MAX_NODES = 60
_MAX_NODE_LABEL_LENGTH = 18
_MAX_COVARIANCE_SIZE = 300
_MAX_UNCLUSTERED_SIZE = 10


def draw_matrix(values: Array, row_names: Sequence[str] | None, column_names: Sequence[str] | None) -> Plot:
    is_square = len(values) == values.shape[1]
    plot = Plot(height=5.8 if is_square else 4)
    (panel,) = plot.add_panels()
    plot.colorbar(canvas.draw_heatmap(panel, values, square=is_square))
    canvas.set_tick_labels(panel, "y", row_names)
    canvas.set_tick_labels(panel, "x", column_names)
    return plot


def draw_covariance(covariance: Any, names: Sequence[str] | None, *, clusters: bool = False) -> Plot:
    """Draw a dense or factored covariance. Of a large one, form and draw only the block of the largest variances.

    Under `clusters`, a matrix of many rows is ordered so that correlated ones are adjacent.
    """
    size = covariance.shape[0]
    remarks = []
    if size <= _MAX_COVARIANCE_SIZE:
        block = np.asarray(covariance)
    else:
        indices = sorted(find_largest_indices(covariance.diagonal(), canvas.MAX_TICK_LABELS))
        block = (
            covariance[np.ix_(indices, indices)] if isinstance(covariance, np.ndarray) else covariance.among(indices)
        )
        names = [names[j] if names else str(j) for j in indices]
        remarks.append(f"the {len(indices)} of {size:,} with the largest variance")
    if clusters and names and len(block) > _MAX_UNCLUSTERED_SIZE:
        order = _order_by_cluster(block)
        block = block[np.ix_(order, order)]
        names = [names[j] for j in order]
        remarks.append("ordered by hierarchical clustering")
    plot = draw_matrix(block, names, names)
    if remarks:
        plot.suptitle(", ".join(remarks), fontsize="medium")
    return plot


def _order_by_cluster(covariance: Array) -> Index:
    """Return the leaves of an average-linkage tree on the distance 1 − correlation."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    deviations = np.sqrt(covariance.diagonal().clip(min=0))
    distances = 1 - divide_safely(covariance, np.outer(deviations, deviations))[np.triu_indices(len(covariance), 1)]
    return np.asarray(leaves_list(linkage(distances.clip(min=0), "average", optimal_ordering=True)))


def draw_graph(graph: nx.Graph[Any]) -> Plot:
    """Draw the heaviest edges. The nodes lie on a circle, so that labels cannot overlap, ordered by component."""
    import networkx as nx

    subgraph: nx.Graph[Any] = nx.Graph()
    subgraph.add_nodes_from(graph if len(graph) <= _MAX_NODES else ())
    for tail, head, weight in find_heaviest_edges(graph, _MAX_EDGES):
        if len({*subgraph, tail, head}) <= _MAX_NODES:
            subgraph.add_edge(tail, head, weight=weight)
    order = list(nx.dfs_preorder_nodes(subgraph))
    angles = np.linspace(0, 2 * np.pi, len(order), endpoint=False)
    positions = dict(zip(order, np.c_[np.cos(angles), np.sin(angles)], strict=True))

    plot = Plot(height=6)
    (panel,) = plot.add_panels()
    weights = np.array([subgraph.edges[edge]["weight"] for edge in subgraph.edges])
    segments = [np.array([positions[tail], positions[head]]) for tail, head in subgraph.edges]
    widths = 0.4 + 3 * np.abs(weights) / (np.abs(weights).max(initial=0) or 1)
    colors = [POSITIVE_COLOR if weight > 0 else NEGATIVE_COLOR for weight in weights]
    panel.add_collection(LineCollection(segments, linewidths=widths, colors=colors, alpha=0.7))
    panel.scatter(np.cos(angles), np.sin(angles), s=25, color="black", zorder=3)
    for (node, (x, y)), angle in zip(positions.items(), np.degrees(angles), strict=True):
        # Labels on the left half are flipped, so that they read left to right.
        style: dict[str, Any] = {"rotation": angle + 180, "ha": "right"} if x < 0 else {"rotation": angle, "ha": "left"}
        style |= {"rotation_mode": "anchor", "va": "center", "fontsize": "small", **PLAIN_TEXT}
        panel.text(1.05 * x, 1.05 * y, format_label(node, _MAX_NODE_LABEL_LENGTH), **style)
    handles = [Line2D([], [], color=color) for color in (POSITIVE_COLOR, NEGATIVE_COLOR)]
    canvas.add_legend(panel, handles, ["positive", "negative"])
    panel.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), aspect="equal")
    panel.set_axis_off()
    if not (edge_count := graph.number_of_edges()):
        plot.suptitle("no edges", fontsize="medium")
    elif len(segments) < edge_count:
        plot.suptitle(f"the strongest {len(segments)} of {edge_count:,} edges", fontsize="medium")
    return plot
