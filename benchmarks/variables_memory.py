"""Measures the peak memory of tuned fits on a generated table of 20 numeric and categorical variables.

Each spec runs in a process of its own. The peak includes the table and the interpreter.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import regdsl as rd

SPECS = {
    "additive": "feature impute(all_numeric), spline(all_numeric)\nloss squared\npenalty l2 + roughness",
    "fused": "feature impute(all_numeric), bins(all_numeric)\nloss squared\npenalty fused",
    "group": "feature impute(all_numeric), spline(all_numeric)\nloss squared\npenalty group",
}
VARIABLE_COUNT = 20
LEVELS = list("abcdefghij")
TEST_ROW_COUNT = 20_000


def generate_table(row_count, numeric_count, seed):
    rng = np.random.default_rng(seed)
    y = rng.standard_normal(row_count)
    columns = {}
    for index in range(numeric_count):
        numbers = rng.standard_normal(row_count)
        y += np.sin(2 * numbers) / (1 + index)
        columns[f"number{index}"] = np.where(rng.random(row_count) < 0.01, np.nan, numbers)
    for index in range(VARIABLE_COUNT - numeric_count):
        codes = rng.integers(len(LEVELS), size=row_count)
        y += codes // 4 / (1 + index)
        columns[f"category{index}"] = pd.Categorical.from_codes(codes, LEVELS)
    return pd.DataFrame(columns), y


def measure_fit(name, row_count, numeric_count):
    X, y = generate_table(row_count, numeric_count, seed=0)
    started = time.perf_counter()
    fit = rd.fit(rd.parse(SPECS[name]), X, y)
    seconds = time.perf_counter() - started
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    score = fit.score(*generate_table(TEST_ROW_COUNT, numeric_count, seed=1))
    return f"| {name} | {fit.shape[1]} | {score:.4f} | {fit.gap:.0e} | {seconds:.1f} | {gigabytes:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--numeric", type=int, default=10, help="how many of the variables are numeric")
    parser.add_argument("--specs", nargs="+", choices=SPECS, default=list(SPECS))
    arguments = parser.parse_args()
    print("| spec | features | test R² | gap | seconds | peak GB |\n| --- | --- | --- | --- | --- | --- |")
    for spec_name in arguments.specs:
        with ProcessPoolExecutor(1) as pool:
            print(pool.submit(measure_fit, spec_name, arguments.rows, arguments.numeric).result(), flush=True)
