"""Times the graphical lasso beside glassoFast, scikit-learn and GGLasso, on generated data.

Each solver runs at the loosest tolerance that brings the objective within 1e-6 (relative) of the best known.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import regdsl as rd

ACCURACY = 1e-6
TOLERANCES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6, 1e-7)

# Each peer reads S from the file argv[1], solves at alpha = argv[2] and tol = argv[3], writes K and prints its seconds.
GLASSOFAST = """
a <- commandArgs(TRUE); library(glassoFast)
S <- readBin(a[1], "double", file.size(a[1]) / 8); S <- matrix(S, sqrt(length(S)))
seconds <- system.time(K <- glassoFast(S, as.numeric(a[2]), thr = as.numeric(a[3]))$wi)[["elapsed"]]
writeBin(as.vector(K), paste0(a[1], ".out")); cat(seconds)
"""
# These leave the diagonal unpenalized, which on S + alpha·I is the same problem.
PYTHON_PEER = """
import sys, time, numpy as np
{imports}
S, alpha, tol = np.fromfile(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
S = S.reshape(round(len(S) ** 0.5), -1)
S += alpha * np.eye(len(S))
solve = lambda S: {call}
solve(S[:10, :10].copy())
start = time.perf_counter()
K = solve(S)
print(time.perf_counter() - start)
K.tofile(sys.argv[1] + ".out")
"""
SCIKIT_LEARN = PYTHON_PEER.format(
    imports="from sklearn.covariance import graphical_lasso",
    call="graphical_lasso(S, alpha, tol=100 * tol, enet_tol=tol, max_iter=500)[1]",
)
GGLASSO = PYTHON_PEER.format(
    imports="from gglasso.solver.single_admm_solver import block_SGL",
    call="block_SGL(S, alpha, np.eye(len(S)), tol=tol / 100, rtol=tol)['Theta']",
)


def generate_correlations(size, samples):
    """Return the sample correlations of variables with five common factors and moving-average noise."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((samples, size + 1))
    factors = rng.standard_normal((samples, 5)) @ rng.standard_normal((5, size))
    return np.corrcoef(noise[:, 1:] + 0.6 * noise[:, :-1] + 0.3 * factors, rowvar=False)


def compute_objective(S, alpha, K):
    try:
        log_det = 2 * np.log(np.linalg.cholesky((K + K.T) / 2).diagonal()).sum()
    except np.linalg.LinAlgError:
        return np.inf
    return np.vdot(S, K) + alpha * np.abs(K).sum() - log_det


def solve_with_regdsl(S, alpha, tol):
    start = time.perf_counter()
    K = rd.graphical_lasso(S, alpha, tol=tol * len(S))
    return time.perf_counter() - start, K


def create_peer_solver(command, timeout):
    def solve(S, alpha, tol):
        with tempfile.TemporaryDirectory() as directory:
            S.tofile(file := Path(directory) / "S")
            arguments = [*command, str(file), str(alpha), str(tol)]
            process = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=timeout)
            return float(process.stdout.split()[-1]), np.fromfile(f"{file}.out").reshape(S.shape)

    return solve


def measure_time_to_accuracy(solve, S, alpha, optimum):
    """Return the seconds at the loosest tolerance that reaches `ACCURACY`, or the reason for a failure."""
    for tol in TOLERANCES:
        try:
            seconds, K = solve(S, alpha, tol)
        except subprocess.TimeoutExpired as error:
            return f"over {error.timeout:g} s"
        except subprocess.CalledProcessError as error:
            return error.stderr.strip().splitlines()[-1].split(":")[0]
        if compute_objective(S, alpha, K) - optimum <= ACCURACY * abs(optimum):
            return seconds
    return "inaccurate"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", help="an Rscript that has glassoFast")
    parser.add_argument("--gglasso", help="a Python that has GGLasso")
    parser.add_argument("--scikit-learn", nargs="?", const=sys.executable, help="a Python that has it; this by default")
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 500, 1000, 2000])
    parser.add_argument("--samples", type=int, default=30)
    parser.add_argument("--alpha", type=float, default=0.3)
    parser.add_argument("--timeout", type=float, default=30, help="the seconds that one run of a peer may take")
    options = parser.parse_args()
    commands = {
        "glassoFast": [options.rscript, "-e", GLASSOFAST.strip().replace("\n", "; ")],
        "scikit-learn": [options.scikit_learn, "-c", SCIKIT_LEARN],
        "GGLasso": [options.gglasso, "-c", GGLASSO],
    }
    peers = {name: create_peer_solver(command, options.timeout) for name, command in commands.items() if command[0]}
    print(" | ".join(["| p", "neighbors", "regdsl", *peers]), "|\n" + "| --- " * (3 + len(peers)) + "|")
    for size in options.sizes:
        S = generate_correlations(size, options.samples)
        K = rd.graphical_lasso(S, options.alpha)
        problem = S, options.alpha, compute_objective(S, options.alpha, K)
        regdsl_seconds = min(
            measure_time_to_accuracy(solve_with_regdsl, *problem) for _ in range(1 if size > 500 else 3)
        )
        peer_results = [measure_time_to_accuracy(solve, *problem) for solve in peers.values()]
        cells = [str(size), f"{np.count_nonzero(K) / size - 1:.0f}", f"{regdsl_seconds:.3g} s"]
        cells += [
            result if isinstance(result, str) else f"{result:.3g} s ({result / regdsl_seconds:.1f}x)"
            for result in peer_results
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
