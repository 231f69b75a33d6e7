"""Training and test rows for each cross-validated fit. Each workload has instances of several shapes and seeds."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from datasets import load, newsgroups, zscores

TWEEDIE_POWERS = {"gamma": 2, "tweedie": 1.5}


@dataclass
class Workload:
    # "regression", "binary", "multiclass", "multilabel", "survival", "gamma" or "tweedie".
    kind: str
    penalty: str
    X: object
    y: np.ndarray
    X_test: object
    y_test: np.ndarray
    # The group of each column, under the group lasso.
    groups: np.ndarray | None = None
    # The voxels that the columns stand for, under total variation.
    mask: np.ndarray | None = None

    def compute_score(self, predictions):
        """Return the test R², accuracy, micro-averaged F1, concordance or D²."""
        if self.kind == "survival":
            times, events = self.y_test.T
            is_comparable = (times[:, None] < times) & (events[:, None] > 0)
            return np.mean((1 + np.sign(predictions[:, None] - predictions)[is_comparable]) / 2)
        if self.kind in TWEEDIE_POWERS:
            from sklearn.metrics import d2_tweedie_score

            return d2_tweedie_score(self.y_test, predictions, power=TWEEDIE_POWERS[self.kind])
        predictions = np.reshape(predictions, self.y_test.shape)
        if self.kind == "regression":
            return 1 - np.mean((predictions - self.y_test) ** 2) / self.y_test.var()
        if self.kind == "multilabel":
            return 2 * np.sum(predictions * self.y_test) / (predictions.sum() + self.y_test.sum())
        return np.mean(predictions == self.y_test)


def split_rows(kind, penalty, X, y, train_count, seed, groups=None):
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [train_count])
    return Workload(kind, penalty, X[train], y[train], X[test], y[test], groups)


def generate_regression(penalty, row_count, column_count, support_size, correlation, noise_ratio, seed, _directory):
    """Return Gaussian columns with AR(1) `correlation`, and noise of `noise_ratio` times the signal's deviation."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((column_count, row_count + 2000))
    for column in range(1, column_count):
        X[column] = correlation * X[column - 1] + np.sqrt(1 - correlation**2) * X[column]
    signal = rng.standard_normal(support_size) @ X[rng.choice(column_count, support_size, replace=False)]
    y = signal + noise_ratio * signal.std() * rng.standard_normal(len(signal))
    return split_rows("regression", penalty, np.ascontiguousarray(X.T), y, row_count, seed)


def load_ames(train_count, seed, directory):
    data = load(directory, "ames")
    order = np.argsort(data["feature_group"], kind="stable")
    X = np.ascontiguousarray(zscores(data["X"])[:, order])
    return split_rows("regression", "group", X, np.log(data["y"]), train_count, seed, data["feature_group"][order])


def load_digits(positive_digits, train_count, seed, directory):
    data = load(directory, "mnist10k")
    return split_rows("binary", "l1", data["X"] / 255, np.isin(data["y"], positive_digits) * 1, train_count, seed)


def load_usps(train_count, seed, directory):
    data = load(directory, "usps")
    return split_rows("multiclass", "l1", data["X"], data["y"].astype(int), train_count, seed)


def load_text(prefix, train_count, seed, directory):
    X, y, _, _, names = newsgroups(directory)
    return split_rows("binary", "l1", X, np.char.startswith(names, prefix)[y] * 1, train_count, seed)


def load_multilabel(name, train_count, seed, directory):
    data = load(directory, name)
    workload = split_rows("multilabel", "l2", data["X"], data["Y"], train_count, seed)
    # The peers need both classes of every label in every fold.
    labels = workload.y.sum(axis=0) >= 5
    workload.y, workload.y_test = workload.y[:, labels], workload.y_test[:, labels]
    return workload


def load_faces(name, train_count, seed, directory):
    data = load(directory, name)
    rows = data["y"] < 15
    return split_rows("multiclass", "kernel", data["X"][rows] / 255, data["y"][rows].astype(int), train_count, seed)


def _list_generated(penalty, *instances):
    return {
        f"{rows} x {columns}, correlation {correlation}": partial(
            generate_regression, penalty, rows, columns, support, correlation, noise, seed
        )
        for seed, (rows, columns, support, correlation, noise) in enumerate(instances)
    }


_WIDE = (300, 6000, 10, 0.0, 0.5), (250, 7000, 20, 0.5, 0.3), (400, 5000, 30, 0.9, 0.5)
# By workload and instance, a function of the data directory.
WORKLOADS = {
    "wide lasso": _list_generated("l1", *_WIDE),
    "tall lasso": _list_generated(
        "l1", (7000, 350, 20, 0.0, 0.5), (8000, 300, 60, 0.5, 1.0), (6000, 400, 30, 0.9, 0.5)
    ),
    "elastic net": _list_generated("l1 + l2", *_WIDE),
    "ridge": _list_generated("l2", (400, 1500, 1500, 0.5, 0.3), (350, 1800, 100, 0.9, 0.5), (500, 1200, 50, 0.95, 1.0)),
    "group lasso": {f"ames, {rows} rows": partial(load_ames, rows, rows) for rows in (2000, 1000)},
    "logistic lasso": {
        "odd digits, 3000 rows": partial(load_digits, (1, 3, 5, 7, 9), 3000, 0),
        "digit 8, 1500 rows": partial(load_digits, (8,), 1500, 1),
    },
    "multinomial lasso": {f"USPS, {rows} rows": partial(load_usps, rows, rows) for rows in (2000, 1000)},
    "sparse logistic lasso": {
        "comp, 11000 posts": partial(load_text, "comp", 11000, 0),
        "sci, 4000 posts": partial(load_text, "sci", 4000, 1),
    },
    "multi-label ridge": {
        "enron": partial(load_multilabel, "enron", 1123, 0),
        "medical": partial(load_multilabel, "medical", 600, 1),
    },
    "kernel": {"Yale": partial(load_faces, "yale", 120, 0), "Olivetti": partial(load_faces, "olivetti", 105, 1)},
}
