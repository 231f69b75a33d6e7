"""Fits on two Dask worker processes, on loopback. The data is generated.

python benchmarks/cluster.py traffic            passes and bytes moved as the rows grow tenfold
python benchmarks/cluster.py peer               time beside dask-glm, which must be installed
python benchmarks/cluster.py larger DIRECTORY   writes 2.5 GB of Parquet there, and fits it on 0.8 GB of workers
"""

import resource
import sys
import time
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

import regdsl as rd
from distributed import Client, wait
from regdsl.cli.cluster import create_local_cluster

WIDTH = 100
BLOCK_COUNT = 8
STRENGTH = 0.003
TRUE_COEFFICIENTS = np.repeat([0, 0.2, 0, -0.1, 0], WIDTH // 5)
FUSED = rd.parse(f"loss logistic\npenalty {STRENGTH} * compress(diff, l1)")
ACCURACY = 1e-6
PEER_TIMEOUT_SECONDS = 10
PEER_ROW_COUNT = 200_000
WORKER_MEMORY_BYTES = 400e6
FILE_COUNT = 125
ROWS_PER_FILE = 25_000


def start_cluster(memory_limit="auto"):
    return create_local_cluster(n_workers=2, threads_per_worker=1, memory_limit=memory_limit)


def generate_block(row_count, seed):
    """Features whose neighbors correlate at 0.5, then a class."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((row_count, WIDTH + 1))
    X = (noise[:, 1:] + noise[:, :-1]) / np.sqrt(2)
    return np.c_[X, X @ TRUE_COEFFICIENTS + rng.logistic(size=row_count) > 0]


def generate_on_workers(client, row_count):
    parts = [client.submit(generate_block, row_count // BLOCK_COUNT, seed) for seed in range(BLOCK_COUNT)]
    table = da.concatenate([da.from_delayed(part, (row_count // BLOCK_COUNT, WIDTH + 1), float) for part in parts])
    X, y = client.persist([table[:, :-1].map_blocks(np.ascontiguousarray), table[:, -1].map_blocks(np.copy)])
    wait([X, y])
    return X, y


def count_bytes_sent(client):
    """All the results that workers have sent to one another or to the client."""
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def measure_traffic():
    print("| fit | rows | data, MB | passes | moved, MB |\n| --- | --- | --- | --- | --- |")
    # Dask moves a block now and then to even out the load. That is turned off, so as to count what the fit moves.
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        start_cluster() as local,
        Client(local) as client,
    ):
        for row_count in 40_000, 400_000:
            X, y = generate_on_workers(client, row_count)
            for name, spec in ("lasso", rd.parse("loss squared\npenalty 0.003 * l1")), ("logistic fused lasso", FUSED):
                before = count_bytes_sent(client)
                passes = rd.fit(spec, X, y, solver="native").iterations
                moved = count_bytes_sent(client) - before
                print(f"| {name} | {row_count:,} | {X.nbytes / 1e6:.0f} | {passes} | {moved / 1e6:.1f} |")


def compare_with_dask_glm():
    """Each of dask-glm's l1 solvers gets the fewest iterations, in steps of a quarter, that reach the accuracy."""
    from dask_glm import algorithms

    spec = rd.parse(f"loss logistic\npenalty {STRENGTH} * l1\noption intercept=false")
    row_count = PEER_ROW_COUNT
    print("| solver | seconds | relative error | times regdsl's |\n| --- | --- | --- | --- |")
    with start_cluster() as local, Client(local) as client:
        X, y = generate_on_workers(client, row_count)
        optimum = rd.fit(spec, X, y, tol=1e-10).objective

        def time_solver(solve):
            start_time = time.perf_counter()
            coef = np.asarray(solve())
            seconds = time.perf_counter() - start_time
            loss = da.logaddexp(0, (1 - 2 * y) * (X @ coef)).mean().compute()
            return seconds, (loss + STRENGTH * np.abs(coef).sum()) / optimum - 1

        regdsl_seconds, error = time_solver(lambda: rd.fit(spec, X, y, tol=ACCURACY).coef)
        print(f"| regdsl | {regdsl_seconds:.2f} | {error:.0e} | 1 |")
        exhaustive = {
            "proximal_grad": {"tol": 0},
            "admm": {"abstol": 0, "reltol": 0, "rho": 0.02 * row_count / BLOCK_COUNT},
        }
        for name, options in exhaustive.items():
            options |= {"regularizer": "l1", "lamduh": STRENGTH * row_count}
            for iterations in np.geomspace(8, 800, 21).round().astype(int).tolist():
                seconds, error = time_solver(partial(getattr(algorithms, name), X, y, max_iter=iterations, **options))
                if error <= ACCURACY or seconds > PEER_TIMEOUT_SECONDS:
                    break
            ratio = seconds / regdsl_seconds
            print(f"| dask-glm {name}, {iterations} iterations | {seconds:.2f} | {error:.0e} | {ratio:.1f} |")


def fit_larger_than_memory(directory):
    directory = Path(directory)
    names = [f"x{k}" for k in range(WIDTH)]
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(FILE_COUNT):
        if not (file := directory / f"part.{seed}.parquet").exists():
            pd.DataFrame(generate_block(ROWS_PER_FILE, seed), columns=[*names, "y"]).to_parquet(
                file, use_dictionary=False
            )
    with start_cluster(WORKER_MEMORY_BYTES) as local, Client(local):
        frame = dd.read_parquet(directory)
        fit = rd.fit(FUSED, frame[names], frame.y)
    size = sum(file.stat().st_size for file in directory.iterdir())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print("| rows | Parquet, GB | workers' limit, GB | client's peak, GB | passes | gap |\n" + "| --- " * 6 + "|")
    cells = [
        f"{fit.shape[0]:,}",
        *(f"{bytes_ / 1e9:.2f}" for bytes_ in (size, 2 * WORKER_MEMORY_BYTES, peak)),
        fit.iterations,
    ]
    print("|", " | ".join(map(str, cells)), f"| {fit.gap:.0e} |")


if __name__ == "__main__":
    command, *arguments = sys.argv[1:] or [""]
    commands = {"traffic": measure_traffic, "peer": compare_with_dask_glm, "larger": fit_larger_than_memory}
    if command not in commands:
        sys.exit(__doc__)
    commands[command](*arguments)
