"""Learns the digits from 500 yes/no questions, starting with no labels, and compares two query strategies."""

import networkx as nx
import numpy as np
from sklearn.datasets import load_digits

import regdsl as rd

X, digit = load_digits(return_X_y=True)
X = X / 16
truth = np.eye(10)[digit]
pool, test = slice(1200), slice(1200, None)
spec = rd.parse("loss logistic\npenalty 0.01 * l2")
graph = nx.DiGraph(one_of=[range(10)])

for strategy in "auto", "random":
    learner = rd.ActiveLearner(spec, X[pool], np.full((1200, 10), np.nan), graph, strategy)
    for _ in range(50):
        for row, label in learner.ask(10):
            learner.tell(row, label, truth[row, label])
    known_count = np.isfinite(learner.Y).sum()
    accuracy = learner.fit().score(X[test], truth[test])
    print(f"{strategy}: {known_count} labels known, accuracy {accuracy:.3f}")
