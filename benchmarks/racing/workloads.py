"""The benchmark problems. Only NumPy and SciPy are used here, so that the peers' environment can load them."""

from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.sparse as sp
from scipy.special import logsumexp

from datasets import load, newsgroups, zscores


@dataclass
class Workload:
    title: str
    variant: str
    X: np.ndarray
    y: np.ndarray
    loss: str
    # The term as regdsl writes it, and its norm for the peers: l1, l2, group, l21 or grid.
    term: str
    norm: str
    strengths: np.ndarray
    peers: list
    # For a change of variables: P. The lasso solvers get X·P⁻¹, untimed.
    operator: sp.csr_array | np.ndarray | None = None
    group_size: int = 1
    optimum: np.ndarray | None = None

    def compute_objective(self, strength, coef, intercept):
        f = self.X @ coef.T + intercept
        if self.loss == "multinomial":
            losses = logsumexp(f, axis=1) - f[np.arange(len(f)), self.y]
        elif self.loss == "squared":
            losses = (f - self.y) ** 2 / 2
        else:
            losses = np.logaddexp(0, -self.y * f) if self.loss == "logistic" else np.maximum(1 - self.y * f, 0)
        transformed = coef if self.operator is None else self.operator @ coef
        if self.norm == "group":
            penalty = self.group_size**0.5 * np.linalg.norm(transformed.reshape(-1, self.group_size), axis=1).sum()
        elif self.norm == "l21":
            penalty = np.linalg.norm(transformed, axis=0).sum()
        else:
            penalty = np.sum(transformed**2) / 2 if self.norm == "l2" else np.abs(transformed).sum()
        return losses.sum() / len(f) + strength * penalty


def convert_to_signs(condition):
    return np.where(condition, 1.0, -1.0)


def correlated(rng, rows, columns, correlation, support, outputs=()):
    """Return X with AR(1) columns, and targets with a signal-to-noise ratio of 3."""
    X = rng.standard_normal((columns, rows))
    for j in range(1, columns):
        X[j] = correlation * X[j - 1] + np.sqrt(1 - correlation**2) * X[j]
    signal = X[support].T @ rng.standard_normal((len(support), *outputs))
    return np.ascontiguousarray(X.T), signal + rng.normal(0, signal.std() / np.sqrt(3), signal.shape)


def compute_lambda_max(X, y, group_size=1):
    gradient = (X.T @ (y - y.mean(axis=0)) / len(y)).reshape(X.shape[1] // group_size, -1)
    return np.linalg.norm(gradient, axis=1).max() / np.sqrt(group_size)


def create_differences(size):
    return sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(size - 1, size))


L1_PEERS = ["liblinear", "skglm", "adelie"]


def generate_eeg(data_directory, rng):
    data = load(data_directory, "bci2_iv")
    train = data["is_train"] > 0
    X = data["X"][train].reshape(train.sum(), -1)
    X = (X - X.mean(axis=0)) / X.std()
    y = convert_to_signs(data["y"][train])
    P = sp.kron(sp.eye_array(28), sp.vstack([np.full((1, 50), 1 / 50), create_differences(50)])).tocsr()
    term = "compress(blocks(28, smooth(50)), l1)"
    for strength in 0.01, 0.03, 0.004:
        yield Workload("EEG, smooth", f"strength {strength}", X, y, "logistic", term, "l1", [strength], L1_PEERS, P)


def generate_digits(data_directory, rng):
    data = load(data_directory, "mnist10k")
    dct = scipy.fft.dct(np.eye(28), norm="ortho", axis=0)
    P = np.kron(dct, dct)
    term = "compress(dct(28, 28), l1)"
    instances = ("odd", (1, 3, 5, 7, 9), 0.003), ("5 to 9", (5, 6, 7, 8, 9), 0.001), ("8", (8,), 0.005)
    for name, positive_digits, strength in instances:
        rows = rng.choice(10_000, 3000, replace=False)
        X = data["X"][rows] / 255
        y = convert_to_signs(np.isin(data["y"][rows], positive_digits))
        yield Workload("MNIST, dct", f"{name}, {strength}", X, y, "logistic", term, "l1", [strength], L1_PEERS, P)


def generate_faces(data_directory, rng):
    data = load(data_directory, "olivetti")
    X = (data["X"] - data["X"].mean(axis=0)) / data["X"].std()
    differences = create_differences(64)
    P = sp.vstack([sp.kron(differences, sp.eye_array(64)), sp.kron(sp.eye_array(64), differences)]).tocsr()
    term = "compress(grid(64, 64), l1)"
    for strength in 0.01, 0.003:
        y = convert_to_signs(rng.permutation(40)[data["y"]] < 20)
        yield Workload("faces, grid", f"strength {strength}", X, y, "logistic", term, "grid", [strength], ["proxtv"], P)


def generate_text(data_directory, rng):
    X, group, _, _, names = newsgroups(data_directory)
    for prefix, strength in ("comp", 2e-5), ("sci", 4e-5):
        y = convert_to_signs(np.char.startswith(names, prefix)[group])
        yield Workload("newsgroups, l1", f"{prefix}, {strength}", X, y, "logistic", "l1", "l1", [strength], L1_PEERS)


def _generate_paths(title, rng, shapes, min_ratio, peers, group_size=1):
    for rows, columns, correlation in shapes:
        active_groups = rng.choice(columns // group_size, 50 // group_size + 5, replace=False)
        support = np.add.outer(active_groups * group_size, np.arange(group_size)).ravel()
        X, y = correlated(rng, rows, columns, correlation, support)
        strengths = compute_lambda_max(X, y, group_size) * np.geomspace(1, min_ratio, 100)
        term, norm = ("l1", "l1") if group_size == 1 else (f"group({group_size})", "group")
        variant = f"{rows:,} x {columns:,}, correlation {correlation}"
        yield Workload(title, variant, X, y, "squared", term, norm, strengths, peers, group_size=group_size)


def generate_wide_path(data_directory, rng):
    yield from _generate_paths("lasso path, wide", rng, [(1000, 20_000, 0.5), (800, 24_000, 0.9)], 0.01, ["adelie"])


def generate_group_path(data_directory, rng):
    yield from _generate_paths("group-lasso path", rng, [(800, 12_000, 0.5)], 0.01, ["adelie"], group_size=10)
    yield from _generate_paths("group-lasso path", rng, [(900, 10_000, 0.8)], 0.05, ["adelie"], group_size=5)


def generate_tall_path(data_directory, rng):
    shapes = [(40_000, 600, 0.5), (50_000, 500, 0.9)]
    yield from _generate_paths("lasso path, tall", rng, shapes, 0.001, ["scikit-learn", "adelie"])


def generate_multinomial(data_directory, rng):
    usps = load(data_directory, "usps")
    mfeat = load(data_directory, "mfeat")
    peers = ["scikit-learn", "scikit-learn newton"]
    yield Workload("multinomial", "USPS, l2", usps["X"], usps["y"], "multinomial", "l2", "l2", [1e-3], peers)
    X = zscores(mfeat["X"])
    yield Workload("multinomial", "mfeat, l2", X, mfeat["y"], "multinomial", "l2", "l2", [1e-3], peers)
    yield Workload("multinomial", "mfeat, l21", X, mfeat["y"], "multinomial", "l21", "l21", [0.02], ["adelie"])


def generate_l21(data_directory, rng):
    for rows, columns, tasks, correlation in (500, 5000, 20, 0.5), (2000, 1000, 50, 0.9):
        X, Y = correlated(rng, rows, columns, correlation, rng.choice(columns, 40, replace=False), (tasks,))
        variant = f"{rows:,} x {columns:,}, {tasks} tasks"
        strengths = [0.1 * compute_lambda_max(X, Y)]
        yield Workload("l21", variant, X, Y, "squared", "l21", "l21", strengths, ["scikit-learn", "skglm", "adelie"])


def generate_hinge(data_directory, rng):
    usps = load(data_directory, "usps")
    generated, scores = correlated(rng, 3000, 300, 0.5, np.arange(0, 300, 6))
    for name, X, labels in ("USPS", usps["X"], usps["y"] % 2), ("3,000 x 300", generated, scores > 0):
        yield Workload("hinge", name, X, convert_to_signs(labels), "hinge", "l2", "l2", [0.01], ["libsvm", "liblinear"])


# The workload generators, by their names on the command line of race.py.
WORKLOADS = {
    "eeg": generate_eeg,
    "digits": generate_digits,
    "faces": generate_faces,
    "text": generate_text,
    "wide_path": generate_wide_path,
    "group_path": generate_group_path,
    "tall_path": generate_tall_path,
    "multinomial": generate_multinomial,
    "l21": generate_l21,
    "hinge": generate_hinge,
}
