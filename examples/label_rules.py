"""Each digit has only its positive label. Rules imply the negative labels, and those for odd and even."""

import networkx as nx
import numpy as np
from sklearn.datasets import load_digits

import regdsl as rd

# Columns 0 to 9 are the digits.
EVEN = 10
ODD = 11

X, digit = load_digits(return_X_y=True)
X = X / 16
graph = nx.DiGraph([(k, ODD if k % 2 else EVEN) for k in range(10)], one_of=[range(10), [EVEN, ODD]])
truth = np.column_stack([*(digit == k for k in range(10)), digit % 2 == 0, digit % 2 == 1])

Y = np.full((300, 12), np.nan)
Y[np.arange(300), digit[:300]] = 1

fit = rd.fit(rd.parse("loss logistic\npenalty 0.003 * l2").constraint(graph), X[:300], Y)
independent_accuracy = ((fit.decision_function(X[300:]) > 0) == truth[300:]).all(axis=1).mean()
print(f"subset accuracy of the classifiers alone: {independent_accuracy:.3f}")
print(f"subset accuracy under the rules: {fit.score(X[300:], truth[300:]):.3f}")
