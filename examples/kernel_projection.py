"""Classifies two interleaved moons from six labels, with a projection onto the kernel PCA of the unlabeled points."""

import numpy as np
from sklearn.datasets import make_moons

import regdsl as rd

X, y = make_moons(400, noise=0.06, random_state=0)
labeled = np.concatenate([np.flatnonzero(y == moon)[:3] for moon in (0, 1)])

spec = rd.Spec().loss(rd.logistic).kernel(rd.rbf(gamma=15))
for name, term in ("l2", rd.l2), ("project", rd.project(rd.pca(2, on=X))):
    fit = rd.fit(spec.penalty(0.01 * term), X[labeled], y[labeled])
    print(f"{name}: accuracy {np.mean(fit.predict(X) == y):.3f}")
