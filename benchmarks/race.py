"""Benchmarks regdsl, through its public API, against the fastest specialized solvers.

Each solver runs warm in a process of its own, at the loosest tolerance that brings the objective within 1e-6 of the
optimum at every strength. The objective is computed outside the solver.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from datasets import argument_parser
from racing.contenders import SOLVER_FACTORIES, convert_to_lasso
from racing.workloads import WORKLOADS

ACCURACY = 1e-6
TOLERANCES = 10.0 ** -np.arange(1, 15)
FAST_RUN_SECONDS = 0.3
SLOW_RUN_SECONDS = 1.5


def compute_max_error(workload, strengths, coefs, intercepts):
    errors = []
    for strength, coef, intercept in zip(strengths, coefs, intercepts, strict=True):
        optimum = workload.optimum[np.argmin(np.abs(np.asarray(workload.strengths) - strength))]
        errors.append(workload.compute_objective(strength, coef, intercept) / optimum - 1)
    return max(errors)


def time_run(run, tol):
    start = time.perf_counter()
    solution = run(tol)
    return time.perf_counter() - start, solution


def choose_repeat_count(seconds, is_warm):
    """Repeat a slow run only if it may have included compilation."""
    if seconds > SLOW_RUN_SECONDS and is_warm:
        return 0
    return 2 if seconds > FAST_RUN_SECONDS else 7


def measure_solver(name, workload):
    """Print one JSON line per tolerance, so that the last line gives the solver's progress after a timeout."""
    warnings.simplefilter("ignore")
    run = SOLVER_FACTORIES[name](workload)
    for tol in TOLERANCES:
        seconds, solution = time_run(run, tol)
        if reached := len(solution[0]) == len(solution[1]) and compute_max_error(workload, *solution) <= ACCURACY:
            repeats = choose_repeat_count(seconds, is_warm=tol < TOLERANCES[0])
            seconds = min([seconds, *(time_run(run, tol)[0] for _ in range(repeats))])
        print(json.dumps({"seconds": seconds, "tol": tol, "reached": bool(reached)}), flush=True)
        if reached:
            return


def attach_optimum(workload):
    """Return `workload` with the objective values of solutions that regdsl has certified to 1e-9."""
    import regdsl as rd

    spec = rd.parse(f"loss {workload.loss}\npenalty {workload.term}")
    path = rd.path(spec, workload.X, workload.y, workload.strengths, tol=1e-9)
    assert path.converged
    values = [
        workload.compute_objective(*point) for point in zip(path.strengths, path.coefs, path.intercepts, strict=True)
    ]
    return replace(workload, optimum=np.array(values))


def measure_in_subprocess(python, name, file, timeout):
    try:
        output = subprocess.run(
            [python, __file__, "--measure", name, file], capture_output=True, timeout=timeout, check=True
        ).stdout
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
    except subprocess.CalledProcessError as error:
        print(f"{name}: {error.stderr.decode().strip().splitlines()[-1:]}", file=sys.stderr)
        output = error.stdout
    lines = [line for line in output.splitlines() if line.startswith(b"{")]
    return json.loads(lines[-1]) if lines else {"seconds": np.inf, "reached": False}


def format_result(result):
    return f"{result['seconds']:.3g} s" if result["reached"] else "not reached"


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("rows", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has benchmarks/peers.txt installed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=40, help="seconds for one solver's search for a tolerance")
    arguments = parser.parse_args()
    print("| workload | instance | regdsl | fastest peer | ratio | others |\n| --- | --- | --- | --- | --- | --- |")
    for group in arguments.rows:
        for workload in WORKLOADS[group](arguments.data, np.random.default_rng(arguments.seed)):
            with tempfile.TemporaryDirectory() as directory:
                file = Path(directory) / "workload"
                file.write_bytes(pickle.dumps(attach_optimum(workload), protocol=4))  # adelie has NumPy 1
                own_result = measure_in_subprocess(sys.executable, "regdsl", file, arguments.limit)
                results = {
                    name: measure_in_subprocess(arguments.peers, name, file, arguments.limit) for name in workload.peers
                }
            best, *others = sorted(results, key=lambda name: (not results[name]["reached"], results[name]["seconds"]))
            is_comparable = own_result["reached"] and results[best]["reached"]
            ratio = f"{results[best]['seconds'] / own_result['seconds']:.1f}x" if is_comparable else ""
            if is_comparable and workload.operator is not None and workload.norm == "l1":
                transform_seconds = min(timeit.repeat(partial(convert_to_lasso, workload), number=1, repeat=3))
                total_ratio = (results[best]["seconds"] + transform_seconds) / own_result["seconds"]
                ratio += f" ({total_ratio:.1f}x with the change of variables)"
            cells = [
                workload.title,
                workload.variant,
                format_result(own_result),
                f"{best} {format_result(results[best])}",
                ratio,
            ]
            cells.append(", ".join(f"{name} {format_result(results[name])}" for name in others))
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_solver(sys.argv[2], pickle.loads(Path(sys.argv[3]).read_bytes()))
    else:
        for variable in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # these would force an older BLAS kernel
            os.environ.pop(variable, None)
        main()
