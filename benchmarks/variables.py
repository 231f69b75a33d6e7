"""Compares specs on raw tables with glmnet, mgcv, smurf and gradient boosting, for held-out accuracy and time.

The data directory holds tables/ames.csv, tables/munich_rent.csv and tables/credit.csv. Every contender runs on one
thread and tunes on the training rows, which are a random three quarters. A time covers fitting and predicting.
"""

import subprocess
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import regdsl as rd
from datasets import argument_parser

SPLINES = "feature impute(all_numeric), spline(all_numeric)"
LEVELS = 'feature ordinal(["year", "size", "rooms"])'
TABLE_NAMES = ("ames", "munich_rent", "credit")
WARM_UP_ROW_COUNT = 300
PREDICTION_COUNT = 1000


def load_table(data_directory, name):
    """Return the variables and the target. `munich_fused` has decades and bands of size."""
    file_name = "munich_rent" if name == "munich_fused" else name
    table = pd.read_csv(data_directory / "tables" / f"{file_name}.csv")
    if name == "ames":
        y = np.log(table.pop("Sale_Price"))
    elif name == "credit":
        y = table.pop("Status") == "bad"
    else:
        y = table.pop("rentm")
        table = table.drop(columns="rent").assign(area=table["area"].map("district {}".format))
    if name == "munich_fused":
        table = table.assign(year=table["year"] // 10 * 10, size=(table["size"] // 10 * 10).clip(20, 140))
    text_names = table.select_dtypes(exclude="number").columns
    table[text_names] = table[text_names].fillna("unknown").astype("category")
    return table, y


def time_call(function):
    """Return the elapsed seconds, the CPU seconds and the result."""
    started = time.perf_counter()
    cpu_started = time.process_time()
    result = function()
    return time.perf_counter() - started, time.process_time() - cpu_started, result


def fit_spec(features, penalty, X, y):
    spec = rd.parse(f"{features}\nloss {'logistic' if y.dtype == bool else 'squared'}\npenalty {penalty}")
    return rd.fit(spec, X, y, n_jobs=1)


def run_regdsl(features, penalty, X, y, X_test):
    fit_spec(features, penalty, X[:WARM_UP_ROW_COUNT], y[:WARM_UP_ROW_COUNT])  # loads the kernels
    return time_call(lambda: fit_spec(features, penalty, X, y).decision_function(X_test))


def run_boosting(X, y, X_test):
    if y.dtype == bool:
        return time_call(lambda: HistGradientBoostingClassifier(random_state=0).fit(X, y).decision_function(X_test))
    return time_call(lambda: HistGradientBoostingRegressor(random_state=0).fit(X, y).predict(X_test))


def run_r(rscript, peer, timeout, X, y, X_test):
    """R's packages take no missing numbers, so they get the medians and indicators that `impute` gives."""
    incomplete_names = X.columns[X.isna().any()]
    medians = X.median(numeric_only=True)
    with tempfile.TemporaryDirectory() as directory:
        for name, rows, targets in ("train", X, y.astype(float)), ("test", X_test, 0.0):
            indicators = rows[incomplete_names].isna().astype(int).add_suffix("_missing")
            rows.fillna(medians).join(indicators).assign(y=targets).to_csv(f"{directory}/{name}.csv", index=False)
        family = "binomial" if y.dtype == bool else "gaussian"
        script = Path(__file__).with_suffix(".R")
        subprocess.run([rscript, script, directory, peer, family], check=True, timeout=timeout)
        elapsed, cpu_seconds, *predictions = np.fromfile(f"{directory}/result")
    return elapsed, cpu_seconds, predictions


def list_contenders(table_name, arguments):
    run_peer = partial(run_r, arguments.rscript)
    if table_name == "munich_fused":
        contenders = {f"`{term}`": partial(run_regdsl, LEVELS, term) for term in ("fused", "adaptive(fused)")}
        peers = {"smurf": partial(run_peer, "smurf", arguments.timeout)}
    else:
        contenders = {f"`{term}`": partial(run_regdsl, SPLINES, term) for term in ("l2 + roughness", "group")}
        contenders["gradient boosting"] = run_boosting
        peers = {peer: partial(run_peer, peer, arguments.timeout) for peer in ("glmnet", "mgcv")}
    return contenders | peers if arguments.rscript else contenders


def print_comparison(table_name, arguments):
    X, y = load_table(arguments.data, table_name)
    metric_name, metric = ("AUC", roc_auc_score) if y.dtype == bool else ("R²", r2_score)
    for name, run in list_contenders(table_name, arguments).items():
        results = []
        try:
            for seed in range(arguments.splits):
                X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=seed)
                elapsed, cpu_seconds, predictions = run(X_train, y_train, X_test)
                results.append((metric(y_test, predictions), elapsed, cpu_seconds))
        except subprocess.TimeoutExpired:
            print(f"| {table_name} | {name} | | over {arguments.timeout:g} | |", flush=True)
        else:
            score, elapsed, cpu_seconds = np.mean(results, axis=0)
            print(
                f"| {table_name} | {name} | {metric_name} {score:.3f} | {elapsed:.2f} | {cpu_seconds:.2f} |", flush=True
            )


def print_latency(data_directory):
    X, y = load_table(data_directory, "ames")
    elapsed, _, fit = time_call(lambda: fit_spec(SPLINES, "l2 + roughness", X, y))
    print(f"\nTuned `l2 + roughness` on all {len(X):,} rows of ames: {elapsed:.2f} s.")
    record = X.iloc[0].to_dict()
    elapsed = time_call(lambda: [fit.predict(record) for _ in range(PREDICTION_COUNT)])[0]
    print(f"Predicting from one dict of {len(record)} raw values: {1000 * elapsed / PREDICTION_COUNT:.2f} ms.")


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=[*TABLE_NAMES, "munich_fused"], default=TABLE_NAMES)
    parser.add_argument("--rscript", help="an Rscript that has glmnet and mgcv or, for munich_fused, smurf")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=60, help="the seconds that one fit in R may take")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", rd.DataWarning)
    print("| table | contender | held-out score | seconds | CPU seconds |\n| --- | --- | --- | --- | --- |")
    with threadpool_limits(1):
        for table_name in arguments.tables:
            print_comparison(table_name, arguments)
        if "ames" in arguments.tables:
            print_latency(arguments.data)
