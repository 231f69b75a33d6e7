"""Fits a Cox model to 150 simulated patients with 300 genes, of which three change the hazard.

It compares three ways to choose the lasso's model, and predicts survival. Writes survival.png.
"""

import numpy as np

import regdsl as rd

rng = np.random.default_rng(0)
X = rng.standard_normal((650, 300))
event_times = rng.exponential(8 * np.exp(-X[:, :3] @ [0.9, -0.7, 0.6]))
censoring_times = rng.uniform(2, 15, 650)
y = np.column_stack([np.minimum(event_times, censoring_times), event_times <= censoring_times])

for option in "selection=best", "selection=one_se", "relax=true":
    fit = rd.fit(rd.parse(f"loss cox\npenalty l1\noption {option}"), X[:150], y[:150])
    print(f"{option:18} {np.count_nonzero(fit.coef):2} genes, held-out concordance {fit.score(X[150:], y[150:]):.3f}")
print("survival of two patients at 1 and 5 years:", fit.predict_survival(X[150:152], [1, 5]).round(2).tolist())
fit.plot("survival").savefig("survival.png")
