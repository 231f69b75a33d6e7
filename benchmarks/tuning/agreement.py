"""Compares regdsl's coefficients and survival curves with those of R's glmnet and survival packages."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import regdsl as rd
from datasets import load_table, zscores

# agreement.R has the same constants.
STRENGTH = 0.02
SURVIVAL_TIMES = [2, 5, 10]
TOLERANCE = 1e-10


def print_agreement(data_directory, rscript):
    """Print the largest difference from R for each model, on the Rotterdam data with tied times."""
    table = load_table(data_directory, "rotterdam")
    X = zscores(table[["age", "meno", "grade", "nodes", "pgr", "er", "hormon", "chemo"]].to_numpy(float))
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.5, 2, len(X))
    offset = rng.normal(0, 0.2, len(X))
    years = np.ceil(table["dtime"].to_numpy() / 365)
    survival = np.column_stack([years, table["death"]])
    proportions = (table["rtime"] / table["dtime"]).clip(upper=1).to_numpy()
    # glmnet's Gaussian elastic net depends on the scale of y, unless that is 1.
    standardized = (years - years.mean()) / years.std()
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory, "rows"), np.column_stack([survival, weights, offset, proportions, standardized, X]))
        command = [rscript, Path(__file__).with_name("agreement.R"), Path(directory, "rows")]
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    expected = {name: np.array(values, dtype=float) for name, *values in map(str.split, lines)}

    def fit_model(loss, term, y, **per_row):
        penalty = f"penalty {STRENGTH} * {term}" if term else ""
        return rd.fit(rd.parse(f"loss {loss}\n{penalty}"), X, y, tol=TOLERANCE, **per_row)

    per_row = {"sample_weight": weights, "offset": offset}
    curves = fit_model("cox", None, survival, sample_weight=weights).predict_survival(X[:5], SURVIVAL_TIMES)
    actual = {
        "coxph_efron": fit_model("cox(efron)", None, survival, **per_row).coef,
        "coxph_breslow": fit_model("cox(breslow)", None, survival, **per_row).coef,
        "survfit": curves.ravel(),
        "glmnet_cox": fit_model("cox(breslow)", "l1", survival, **per_row).coef,
        "glmnet_elastic_net": fit_model("squared", "elastic_net(0.3)", standardized).coef,
        "glmnet_gamma": fit_model("gamma", "l1", years, **per_row).coef,
        "glmnet_tweedie": fit_model("tweedie(1.5)", "l1", years - 1, **per_row).coef,
        "glmnet_negative_binomial": fit_model("negative_binomial(3)", "l1", years, **per_row).coef,
        "glmnet_binomial": fit_model("binomial", "l1", proportions, **per_row).coef,
    }
    for name, values in actual.items():
        difference = np.abs(values - expected[name]).max()
        print(f"{name} | largest difference {difference:.1e} | largest value {np.abs(values).max():.2f}", flush=True)
