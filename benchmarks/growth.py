"""Time and memory at two data sizes a factor of 10 apart, and on large images. Each case runs in its own process."""

import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import regdsl as rd

RNG = np.random.default_rng(0)
MAX_REPEATS = 3
REPEAT_BUDGET_SECONDS = 10


def generate_classes(rows, columns, nonzeros_per_row=None, outputs=(), tasks=None):
    if nonzeros_per_row is None:
        X = RNG.standard_normal((rows, columns))
    else:
        offsets = RNG.integers(columns // nonzeros_per_row, size=(rows, nonzeros_per_row)) * nonzeros_per_row
        indices = np.sort(offsets + np.arange(nonzeros_per_row), axis=1).ravel().astype(np.int32)
        indptr = np.arange(0, indices.size + 1, nonzeros_per_row, dtype=np.int32)
        X = sp.csr_array((RNG.standard_normal(indices.size), indices, indptr), (rows, columns))
    y = X[:, :20] @ RNG.standard_normal((20, *outputs)) + 0.3 * RNG.standard_normal((rows, *outputs)) > 0
    return X, y, {} if tasks is None else {"task": np.arange(rows) * tasks // rows}


def generate_signal(size):
    steps = np.repeat(RNG.integers(-2, 3, size // 1000) * RNG.integers(0, 2, size // 1000), 1000)
    return sp.eye_array(size, format="csr"), steps + RNG.standard_normal(size), {}


def generate_images(rows, side):
    truth = np.zeros((side, side))
    truth[side // 4 : side // 2, side // 3 : 3 * side // 4] = 1
    truth[2 * side // 3 :, : side // 4] = -1
    X = RNG.standard_normal((rows, side * side))
    return X, X @ truth.ravel() / np.linalg.norm(truth) + 0.1 * RNG.standard_normal(rows), {}


LASSO = "loss logistic\npenalty 0.02 * l1"
CASES = {
    "dense rows": (LASSO, lambda k: generate_classes(10_000 * k, 500)),
    "dense columns": (LASSO.replace("0.02", "0.05"), lambda k: generate_classes(1000, 5000 * k)),
    "sparse nonzeros": (
        LASSO.replace("0.02", "0.001"),
        lambda k: generate_classes(20_000 * k, 10_000, nonzeros_per_row=100),
    ),
    "dense rows, l2": ("loss logistic\npenalty 0.01 * l2", lambda k: generate_classes(10_000 * k, 500)),
    "tasks": (
        "loss logistic\npenalty 0.1 * pooled + 0.01 * l2",
        lambda k: generate_classes(4000 * k, 500, tasks=40 * k),
    ),
    "labels": (LASSO, lambda k: generate_classes(2000, 2500, outputs=(10 * k,))),
    "fused lasso on a signal": (None, lambda k: generate_signal(100_000 * k)),
}


def measure_case(name, factor):
    if name == "images":
        text = "loss squared\npenalty 0.01 * compress(grid(256, 256), l1)"
        X, y, options = generate_images(500, 256)
    else:
        text, generate = CASES[name]
        X, y, options = generate(factor)
        text = text or f"loss squared\npenalty {0.2 / len(y)} * l1 + {20 / len(y)} * compress(diff, l1)"
    spec = rd.parse(text)
    times = []
    while len(times) < MAX_REPEATS and sum(times) < REPEAT_BUDGET_SECONDS:
        start = time.perf_counter()
        fit = rd.fit(spec, X, y, **options)
        times.append(time.perf_counter() - start)
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        fit.save(Path(directory) / "model")
        rd.load(Path(directory) / "model").predict(X, **options)
        round_trip_seconds = time.perf_counter() - start
    tracemalloc.start()
    rd.fit(spec, X, y, **options)
    data_bytes = sum(part.nbytes for part in (X.data, X.indices, X.indptr)) if sp.issparse(X) else X.nbytes
    return {
        "shape": X.shape,
        "seconds": min(times),
        "data": data_bytes,
        "peak": data_bytes + tracemalloc.get_traced_memory()[1],
        "solver": fit.solver,
        "round_trip_seconds": round_trip_seconds,
    }


def main():
    print("| what grows | X | solver | fit | growth | data | peak, data included | save, load, predict |")
    print("| --- " * 8 + "|")
    for name in sys.argv[1:] or [*CASES, "images"]:
        previous_seconds = None
        for factor in (1,) if name == "images" else (1, 10):
            run = json.loads(subprocess.check_output([sys.executable, __file__, "--measure", name, str(factor)]))
            growth = f"{run['seconds'] / previous_seconds:.1f}x" if previous_seconds else ""
            previous_seconds = run["seconds"]
            cells = [name, "{:,} x {:,}".format(*run["shape"]), run["solver"], f"{run['seconds']:.3g} s", growth]
            cells += [
                f"{run['data'] / 1e6:,.0f} MB",
                f"{run['peak'] / 1e6:,.0f} MB",
                f"{run['round_trip_seconds']:.2g} s",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure_case(sys.argv[2], int(sys.argv[3]))))
    else:
        main()
