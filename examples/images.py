"""Finds the two patches of a 16 × 16 image that drive a response, from fewer simulated images than there are pixels.

Total variation makes neighboring weights equal. Writes images.png.
"""

import numpy as np

import regdsl as rd

rng = np.random.default_rng(0)
truth = np.zeros((16, 16))
truth[2:7, 3:9] = 1
truth[10:14, 8:14] = -1
X = rng.standard_normal((600, truth.size))
y = X @ truth.ravel() + rng.standard_normal(600)

for term in "l1", "tune(0.01, 0.03, 0.1) * total_variation(16, 16)":
    fit = rd.fit(rd.parse(f"loss squared\npenalty {term}"), X[:100], y[:100])
    print(f"{term:52} held-out R² {fit.score(X[100:], y[100:]):.3f}")
fit.plot().savefig("images.png")
