"""Training and test rows for survival, insurance, elastic net and imaging fits."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.ndimage import gaussian_filter

from datasets import load_table, zscores
from tuning.workloads import generate_regression, split_rows

IMAGE_TEST_ROW_COUNT = 100


def encode_table(table):
    """Return the standardized numeric columns and indicators."""
    import pandas as pd

    return zscores(pd.get_dummies(table).to_numpy(float))


def load_nki70(directory):
    table = load_table(directory, "nki70")
    X = encode_table(table.drop(columns=["time", "event"]))
    return split_rows("survival", "l1", X, table[["time", "event"]].to_numpy(float), 120, 0)


def generate_survival(row_count, column_count, directory):
    """Return exponential times, with a standard deviation of 1 in the log hazard and about a third censored."""
    base = generate_regression("l1", row_count, column_count, 10, 0.5, 0.0, 0, directory)
    rng = np.random.default_rng(0)

    def draw_targets(signal):
        times = rng.exponential(np.exp(-signal / base.y.std()))
        censoring_times = rng.exponential(2, len(signal))
        return np.column_stack([np.minimum(times, censoring_times), times < censoring_times])

    return replace(base, kind="survival", y=draw_targets(base.y), y_test=draw_targets(base.y_test))


def load_claims(kind, train_count, directory):
    """Return the claim costs in thousands: of all policies, or under the gamma loss of those with a claim."""
    table = load_table(directory, "car_claims")
    table = table[table["claimcst0"] > 0] if kind == "gamma" else table
    features = table[["veh_value", "veh_body", "veh_age", "gender", "area", "agecat"]]
    features = features.astype({"veh_age": str, "agecat": str}).assign(log_exposure=np.log(table["exposure"]))
    return split_rows(kind, "l1", encode_table(features), table["claimcst0"].to_numpy() / 1000, train_count, 0)


def generate_volumes(radius, row_count, _directory):
    """Return smooth random volumes inside a ball. The coefficients are constant on two smaller balls."""
    rng = np.random.default_rng(0)
    coordinates = np.indices((2 * radius + 1,) * 3).T.astype(float) / radius - 1
    mask = np.linalg.norm(coordinates, axis=-1) <= 1
    positive, negative = (np.linalg.norm(coordinates - center, axis=-1)[mask] < 0.3 for center in (0.3, -0.3))
    volumes = (gaussian_filter(rng.standard_normal(mask.shape), 2) for _ in range(row_count + IMAGE_TEST_ROW_COUNT))
    X = zscores(np.array([volume[mask] for volume in volumes]))
    signal = X @ (1.0 * positive - negative)
    y = signal / signal.std() + 0.3 * rng.standard_normal(len(X))
    return replace(split_rows("regression", "total_variation + l1", X, y, row_count, 0), mask=mask)


# By workload and instance, a function of the data directory.
WORKLOADS = {
    "cox": {
        "nki70": load_nki70,
        "500 x 200": partial(generate_survival, 500, 200),
        "300 x 2000": partial(generate_survival, 300, 2000),
    },
    "elastic_net": {
        "300 x 6000": partial(generate_regression, "elastic_net", 300, 6000, 20, 0.5, 0.5, 0),
        "5000 x 500": partial(generate_regression, "elastic_net", 5000, 500, 50, 0.9, 0.5, 1),
    },
    "gamma": {f"car_claims, {rows} rows": partial(load_claims, "gamma", rows) for rows in (1500, 3600)},
    "tweedie": {f"car_claims, {rows} rows": partial(load_claims, "tweedie", rows) for rows in (15_000, 54_000)},
    "total_variation": {
        "20479 voxels": partial(generate_volumes, 17, 100),
        "33401 voxels": partial(generate_volumes, 20, 150),
    },
}
