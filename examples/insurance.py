"""Prices simulated motor policies in two ways: claim frequency times severity, and one Tweedie model of the cost.

Most policies cost nothing. Each has an exposure, the fraction of the year for which it was in force.
"""

import numpy as np
import pandas as pd

import regdsl as rd

POLICY_COUNT = 12_000
rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "region": rng.choice(list("ABCDEFGH"), POLICY_COUNT),
        "is_young": rng.random(POLICY_COUNT) < 0.2,
        "log_value": rng.standard_normal(POLICY_COUNT),
    }
)
exposure = rng.uniform(0.1, 1, POLICY_COUNT)
frequency = (0.2 * np.exp(0.7 * X.is_young + 0.5 * (X.region == "B"))).to_numpy()
severity = 1500 * np.exp(0.3 * X.log_value.to_numpy())
claims = rng.poisson(exposure * frequency)
cost = rng.gamma(2 * claims, severity / 2)


def fit_lasso(loss, features, y, weights):
    return rd.fit(rd.parse(f"loss {loss}\npenalty l1"), features, y, sample_weight=weights)


has_claim = claims > 0
frequency_fit = fit_lasso("poisson", X, claims / exposure, exposure)
severity_fit = fit_lasso("gamma", X[has_claim], cost[has_claim] / claims[has_claim], claims[has_claim])
cost_fit = fit_lasso("tweedie(power=1.4)", X, cost / exposure, exposure)

premiums = {"poisson × gamma": frequency_fit.predict(X) * severity_fit.predict(X), "tweedie": cost_fit.predict(X)}
for name, premium in premiums.items():
    print(f"{name:16} mean error of the annual premium {np.mean(np.abs(premium / (frequency * severity) - 1)):.1%}")
relativities = pd.Series(np.exp(cost_fit.coef), cost_fit.feature_names)
print(relativities[cost_fit.coef != 0].round(2).to_string())
