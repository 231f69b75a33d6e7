"""Predicts one compound's concentration from 30 simulated spectra, in which two others overlap it.

Neighboring wavelengths are highly correlated, so the weights should form a smooth curve. Writes spectra.html.
"""

import numpy as np

import regdsl as rd

rng = np.random.default_rng(0)
wavelengths = np.linspace(900, 1700, 200)
peaks = np.exp(-(((wavelengths - np.array([[1200], [1300], [1130]])) / 90) ** 2))
concentrations = rng.uniform(size=(530, 3))
X = concentrations @ peaks + 0.2 * rng.standard_normal((530, 200))
y = concentrations[:, 0]

for term in "l1", "l2", "compress(diff(order=2), l2)":
    fit = rd.fit(rd.parse(f"loss squared\npenalty {term}"), X[:30], y[:30])
    print(f"{term:28} held-out R² {fit.score(X[30:], y[30:]):.3f}")
fit.report("spectra.html")
