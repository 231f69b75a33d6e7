"""Times losses with terms, pairs of terms or requirements: the router's choice beside the best solver and CVXPY."""

import argparse
import re
import time
import warnings
from itertools import combinations, product

import numpy as np

import regdsl as rd
from racing.workloads import correlated
from regdsl_solvers.deadline import time_limit
from regdsl_solvers.methods import SOLVERS, Conic

NATIVE_SOLVERS = [name for name, solver in SOLVERS.items() if not isinstance(solver, Conic)]
LOSSES = [
    "squared",
    "huber(0.5)",
    "quantile(0.7)",
    "poisson",
    "logistic",
    "hinge",
    "squared_hinge",
    "modified_huber",
    "multinomial",
]
TERMS = [
    "0.03 * l1",
    "0.1 * l2",
    "0.03 * group(5)",
    "0.03 * group(overlap)",
    "0.1 * compress(diff, l1)",
    "0.03 * compress(dct, l1)",
    "0.03 * compress(grid(20, side), l1)",
    "0.02 * l1 + 0.05 * compress(diff, l1)",
    "0.1 * prior(C)",
    "0.1 * project(R)",
    "0.03 * project(R, l1)",
    "0.06 * l21",
    "0.2 * nuclear",
    "0.1 * pooled + 0.03 * l2",
    "0.1 * l2\nrequire nonneg",
    "0.1 * l2\nrequire increasing",
]
SINGLE_TERMS = [term for term in TERMS if "+" not in term and "require" not in term] + [
    "10 * compress(diff(order=2), l2)",
    "0.1 * compress(diff(order=2), l1)",
]
REQUIREMENTS = ["nonneg", "bounds(-0.05, 0.05)", "increasing", "sum_to(1)", "nonneg, sum_to(1)", "linear(R, -0.5)"]
# Each penalty, with the terms that it is compared with.
SUITES = {
    "terms": {term: [] for term in TERMS},
    "pairs": {" + ".join(pair): list(pair) for pair in combinations(SINGLE_TERMS, 2)},
    "requirements": {f"{term}\nrequire {line}": [term] for term, line in product(SINGLE_TERMS, REQUIREMENTS)},
}
SIZES = {"tiny": (120, 60), "small": (200, 100), "wide": (400, 2000), "tall": (5000, 300)}
MULTI_OUTPUT_TERMS = ("l21", "nuclear", "pooled")
MAX_REPEATS = 3
REPEAT_SECONDS = 1.5
TIME_LIMIT_SECONDS = 30
# CVXPY is stopped at this multiple of the router's time, or of MAX_COMPARED_SECONDS if that is less.
CVXPY_TIME_RATIO = 10
MAX_COMPARED_SECONDS = 3


def create_case(loss, term, row_count, column_count):
    """Return the spec, X and y."""
    rng = np.random.default_rng(0)
    X, Y = correlated(rng, row_count, column_count, 0.6, np.arange(20, 60), (4,))
    Y /= Y.std()
    y = Y if any(name in term for name in MULTI_OUTPUT_TERMS) else Y[:, 0]
    if loss == "multinomial":
        y = Y.argmax(axis=1)
    elif loss == "poisson":
        y = rng.poisson(np.exp(y / 2))
    elif loss == "logistic" or "hinge" in loss or loss == "modified_huber":
        y = y > 0
    inputs = {
        "side": column_count // 20,
        "overlap": [range(start, start + 10) for start in range(0, column_count - 5, 5)],
        "C": 0.8 ** np.abs(np.subtract.outer(np.arange(column_count), np.arange(column_count))),
        "R": rng.standard_normal((10, column_count)),
    }
    return rd.parse(f"loss {loss}\npenalty {term}", **inputs), X, y


def remove_strengths(penalty):
    return re.sub(r"[\d.]+ \* ", "", penalty)


def measure_seconds(spec, X, y, solver, limit):
    """Return the shortest time of a few converged fits, or infinity."""
    times = []
    while len(times) < MAX_REPEATS and sum(times) < REPEAT_SECONDS:
        start_time = time.perf_counter()
        try:
            with time_limit(limit):
                converged = rd.fit(spec, X, y, solver=solver).converged
        except rd.Error:
            return np.inf
        times.append(time.perf_counter() - start_time if converged else np.inf)
    return min(times)


def measure_row(size, loss, penalty, parts, arguments):
    """Return the table's cells for one penalty. `parts` are the terms that it is compared with."""
    spec, X, y = create_case(loss, penalty, *SIZES[size])
    chosen = rd.explain(spec, X, y, solver="native").solver
    seconds = measure_seconds(spec, X, y, "native", TIME_LIMIT_SECONDS)
    limit = min(seconds, TIME_LIMIT_SECONDS)
    times = {name: measure_seconds(spec, X, y, name, limit) for name in NATIVE_SOLVERS if name != chosen}
    times[chosen] = seconds
    best = min(times, key=times.get)
    slowdown = f"{seconds / times[best]:.1f}" + ("" if best == chosen else f" ({best})")
    part_specs = [create_case(loss, part, *SIZES[size])[0] for part in parts]
    part_seconds = sum(measure_seconds(part, X, y, "native", TIME_LIMIT_SECONDS) for part in part_specs)
    cvxpy_ratio = ""
    if arguments.cvxpy:
        cvxpy_seconds = measure_seconds(spec, X, y, "cvxpy", CVXPY_TIME_RATIO * min(seconds, MAX_COMPARED_SECONDS))
        cvxpy_ratio = f"{cvxpy_seconds / seconds:.0f}" if np.isfinite(cvxpy_seconds) else f"over {CVXPY_TIME_RATIO}"
    part_ratio = f"{seconds / part_seconds:.1f}" if parts else ""
    return [size, loss, penalty.replace("\n", "; "), chosen, f"{seconds:.3f}", slowdown, part_ratio, cvxpy_ratio]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="terms")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "wide", "tall"])
    parser.add_argument("--losses", nargs="+", default=LOSSES)
    parser.add_argument("--terms", nargs="+", default=[""], help="only the terms that contain one of these")
    parser.add_argument("--tuned", action="store_true", help="tune every strength")
    parser.add_argument("--cvxpy", action="store_true", help="also run CVXPY, until it has taken ten times as long")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| size | loss | term | solver | seconds | over the best | over its parts | CVXPY over it |")
    print("| --- " * 8 + "|")
    convert = remove_strengths if arguments.tuned else str
    for size, (penalty, parts), loss in product(arguments.sizes, SUITES[arguments.suite].items(), arguments.losses):
        if any(text in penalty for text in arguments.terms):
            cells = measure_row(size, loss, convert(penalty), list(map(convert, parts)), arguments)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
