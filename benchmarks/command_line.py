"""Times whole processes, from a CSV file to a fitted model: `regdsl fit` beside a pandas and scikit-learn script."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from datasets import argument_parser, load
from regdsl.io.tables import read_table

SPEC = "P = blocks(28, smooth(50))\nloss logistic\npenalty 0.01 * compress(P, l1)\n"
# The same problem as a lasso on X·P⁻¹.
PEER_SCRIPT = """
import json, sys
import numpy as np, pandas as pd
from sklearn.linear_model import LogisticRegression
frame = pd.read_csv("eeg.csv")
y = frame.pop("y").to_numpy()
P = np.vstack([np.full(50, 1 / 50), -np.diff(np.eye(50), axis=0)])
Z = (frame.to_numpy().reshape(-1, 28, 50) @ np.linalg.inv(P)).reshape(len(y), -1)
model = LogisticRegression(l1_ratio=1, alpha=0.01 * len(y), solver="newton-cd", tol=float(sys.argv[1]),
                           max_iter=10_000, random_state=0).fit(Z, y)
loss = np.logaddexp(0, -np.where(y == y.max(), 1, -1) * model.decision_function(Z)).mean()
print(json.dumps({"objective": loss + 0.01 * np.abs(model.coef_).sum()}))
"""


def time_process(arguments, work_directory, repeats):
    """Return the minimum wall-clock time of a Python process, and the objective that it prints."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.run([sys.executable, *arguments], cwd=work_directory, capture_output=True, check=True)
        seconds.append(time.perf_counter() - start)
    return min(seconds), json.loads(process.stdout)["objective"]


def time_fits(data_directory, work_directory, repeats):
    eeg = load(data_directory, "bci2_iv")
    train = eeg["is_train"] > 0
    X = eeg["X"][train].reshape(train.sum(), -1)
    frame = pd.DataFrame((X - X.mean(axis=0)) / X.std()).add_prefix("x")
    frame.assign(y=eeg["y"][train]).to_csv(work_directory / "eeg.csv", index=False)
    (work_directory / "eeg.reg").write_text(SPEC)
    programs = {
        "regdsl fit": ["-m", "regdsl", "fit", "eeg.reg", "eeg.csv", "--target", "y", "--json"],
        "pandas and scikit-learn, default tolerance": ["-c", PEER_SCRIPT, "1e-4"],
        "pandas and scikit-learn, tolerance 1e-6": ["-c", PEER_SCRIPT, "1e-6"],
    }
    results = {name: time_process(arguments, work_directory, repeats) for name, arguments in programs.items()}
    print("| 316 × 1,400 EEG trials | seconds | times regdsl's | objective |\n| --- | --- | --- | --- |")
    for name, (seconds, objective) in results.items():
        print(f"| {name} | {seconds:.2f} | {seconds / results['regdsl fit'][0]:.1f} | {objective:.7f} |")


def time_wide_reads(work_directory):
    rows = np.random.default_rng(0).normal(size=(400, 20_000))
    header = ",".join(f"x{k}" for k in range(rows.shape[1]))
    np.savetxt(path := work_directory / "wide.csv", rows, fmt="%.8g", delimiter=",", header=header, comments="")
    print("\n| reading a 400 × 20,000 CSV file | seconds |\n| --- | --- |")
    for name, read in {"regdsl": read_table, "pandas": pd.read_csv}.items():
        start = time.perf_counter()
        read(path)
        print(f"| {name} | {time.perf_counter() - start:.2f} |")


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each program; the first may compile kernels")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        time_fits(options.data, Path(temporary_directory), options.repeats)
        time_wide_reads(Path(temporary_directory))
