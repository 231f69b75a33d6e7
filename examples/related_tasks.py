"""Twelve shops with 20 sales each. A multi-task model learns that they form two clusters, and predicts better."""

from pathlib import Path

import networkx as nx
import numpy as np

import regdsl as rd

rng = np.random.default_rng(0)
shops = np.array([f"{kind} {number}" for kind in ("city", "coast") for number in range(1, 7)])
effects = np.repeat(rng.standard_normal((2, 15)), 6, axis=0) + 0.2 * rng.standard_normal((12, 15))


def simulate_sales(count_per_shop):
    shop = np.repeat(np.arange(12), count_per_shop)
    X = rng.standard_normal((len(shop), 15))
    return X, np.sum(X * effects[shop], axis=1) + rng.standard_normal(len(shop)), shops[shop]


X, y, shop = simulate_sales(20)
X_new, y_new, shop_new = simulate_sales(200)

separate = rd.fit(rd.parse("loss squared\npenalty l2"), X, y, task=shop)
joint = rd.fit(rd.read(Path(__file__).with_suffix(".reg")), X, y, task=shop)
for name, fit in ("separate", separate), ("joint", joint):
    print(f"{name}: squared error {np.mean((fit.predict(X_new, task=shop_new) - y_new) ** 2):.2f} on new sales")

graph = joint.structure["task_graph"]
positive_graph = graph.edge_subgraph((a, b) for a, b, weight in graph.edges(data="weight") if weight > 0)
for cluster in nx.community.greedy_modularity_communities(positive_graph, weight="weight"):
    print("cluster:", ", ".join(sorted(cluster)))
