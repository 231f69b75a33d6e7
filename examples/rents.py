"""Takes a raw table of simulated rents, with text, numeric codes and missing values, to a report.

Writes rents.html, which has each variable's effect, and rents.csv, which has the coefficients.
"""

import numpy as np
import pandas as pd

import regdsl as rd

CONDITIONS = {"poor": -1.5, "fair": 0.0, "good": 0.0, "new": 1.0}
SPEC = f"""
feature drop("listed"), ordinal("condition", levels={list(CONDITIONS)}), categorical("district")
feature impute(all_numeric), spline(["area", "year"])
loss squared
penalty adaptive(fused) + roughness
require increasing(columns="condition")
option selection=one_se
"""

rng = np.random.default_rng(0)
row_count = 1500
table = pd.DataFrame(
    {
        "listed": pd.date_range("2020-01-01", periods=row_count),
        "area": rng.gamma(8, 9, row_count).round(),
        "year": rng.integers(1900, 2021, row_count),
        "district": rng.integers(1, 13, row_count),
        "condition": rng.choice(list(CONDITIONS), row_count),
        "balcony": rng.random(row_count) < 0.4,
    }
)
rent = (
    8
    + 150 / table["area"]
    + ((table["year"] - 1960) / 45) ** 2
    + table["district"] % 3
    + table["condition"].map(CONDITIONS)
    + 0.5 * table["balcony"]
    + rng.standard_normal(row_count)
)
table["year"] = table["year"].mask(rng.random(row_count) < 0.05)

fit = rd.fit(rd.parse(SPEC), table[:1000], rent[:1000])
print(fit)
print(f"\nheld-out R²: {fit.score(table[1000:], rent[1000:]):.3f}")
flat = {"area": 70, "year": None, "district": 5, "condition": "good", "balcony": True}
print(f"rent per m² of {flat}: {fit.predict(flat)[0]:.2f}")
fit.coef_table().to_csv("rents.csv", index=False)
fit.report("rents.html")
