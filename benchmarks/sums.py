"""Times sums of terms and requirements: fixed ones beside hand-written CVXPY, tuned ones beside their first term."""

import resource
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.sparse as sp

import regdsl as rd
from datasets import argument_parser, load, zscores
from racing.workloads import correlated

SECTIONS = ["growth", "fixed", "tuned"]
TREND_FILTER = "loss squared\noption intercept=false\npenalty 1 * compress(diff(order=2), l1)"
SIGNAL_LENGTHS = [10_000, 100_000, 1_000_000]
KNOT_COUNT = 12
NOISE_SCALE = 0.3
EEG_BOUND = 0.03
MAX_REPEATS = 3
REPEAT_SECONDS = 1.5
CVXPY_TIME_LIMIT_SECONDS = 120
KILOBYTES_PER_GIGABYTE = 1e6


@dataclass(frozen=True)
class FixedCase:
    name: str
    spec: str
    X: np.ndarray | sp.csr_array
    y: np.ndarray
    # Maps the cvxpy module, the coefficients and the products X·w to the objective and the constraints.
    build_model: Callable


def generate_signal(length):
    rng = np.random.default_rng(0)
    trend = np.interp(np.linspace(0, 1, length), np.linspace(0, 1, KNOT_COUNT), rng.standard_normal(KNOT_COUNT))
    return sp.eye_array(length, format="csr"), trend + NOISE_SCALE * rng.standard_normal(length)


def load_genes(data_directory, name):
    data = load(data_directory, name)
    return zscores(data["X"]), data["y"]


def load_eeg(data_directory):
    data = load(data_directory, "bci2_iv")
    is_train = data["is_train"] > 0
    X = data["X"][is_train].reshape(is_train.sum(), -1)
    return (X - X.mean(axis=0)) / X.std(), np.where(data["y"][is_train] > 0, 1.0, -1.0)


def create_fixed_cases(data_directory):
    identity, signal = generate_signal(30_000)
    X, y = correlated(np.random.default_rng(0), 250, 1200, 0.6, np.arange(20, 60))
    y /= y.std()
    dct = scipy.fft.dct(np.eye(X.shape[1]), norm="ortho", axis=0)
    genes, production = load_genes(data_directory, "riboflavin")
    trials, labels = load_eeg(data_directory)

    def build_trend_filter(cp, w, products):
        return cp.sum_squares(products - signal) / (2 * len(signal)) + cp.norm1(cp.diff(w, 2)), []

    def build_two_bases(cp, w, products):
        loss = cp.sum_squares(products + cp.Variable() - y) / (2 * len(y))
        return loss + 0.02 * cp.norm1(w) + 0.02 * cp.norm1(dct @ w), []

    def build_zero_sum(cp, w, products):
        loss = cp.sum_squares(products + cp.Variable() - production) / (2 * len(production))
        return loss + 0.05 * cp.norm1(w), [cp.sum(w) == 0]

    def build_bounded_fusion(cp, w, products):
        loss = cp.sum(cp.logistic(cp.multiply(-labels, products + cp.Variable()))) / len(labels)
        return loss + 0.02 * cp.tv(w) + 0.002 * cp.norm1(w), [w >= -EEG_BOUND, w <= EEG_BOUND]

    two_bases = "loss squared\npenalty 0.02 * l1 + 0.02 * compress(dct, l1)"
    zero_sum = "loss squared\npenalty 0.05 * l1\nrequire sum_to(0)"
    bounded_fusion = (
        f"loss logistic\npenalty 0.02 * compress(diff, l1) + 0.002 * l1\nrequire bounds({-EEG_BOUND}, {EEG_BOUND})"
    )
    return [
        FixedCase("trend filter, 30,000 points", TREND_FILTER, identity, signal, build_trend_filter),
        FixedCase("l1 + DCT, 250 × 1,200", two_bases, X, y, build_two_bases),
        FixedCase("l1 with sum_to, riboflavin", zero_sum, genes, production, build_zero_sum),
        FixedCase("sparse fused lasso with bounds, EEG", bounded_fusion, trials, labels, build_bounded_fusion),
    ]


def measure_call(function, clock):
    """Return the shortest time of a few calls, and the last result. The first call may load or compile kernels."""
    times = []
    while len(times) < 2 or (len(times) < MAX_REPEATS and sum(times) < REPEAT_SECONDS):
        start_time = clock()
        result = function()
        times.append(clock() - start_time)
    return min(times), result


def measure_fit(text, X, y, clock, n_jobs):
    return measure_call(lambda: rd.fit(rd.parse(text), X, y, n_jobs=n_jobs), clock)


def measure_cvxpy(case, clock):
    import cvxpy as cp

    start_time = clock()
    w = cp.Variable(case.X.shape[1])
    objective, constraints = case.build_model(cp, w, case.X @ w)
    value = cp.Problem(cp.Minimize(objective), constraints).solve("CLARABEL", time_limit=CVXPY_TIME_LIMIT_SECONDS)
    return clock() - start_time, value


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def report_growth(clock, n_jobs):
    """It runs before the other sections, since the peak memory is that of the process."""
    print_header("trend filter, points", "seconds", "gap", "peak, GB")
    rd.fit(rd.parse(TREND_FILTER), *generate_signal(SIGNAL_LENGTHS[0]))
    for length in SIGNAL_LENGTHS:
        X, y = generate_signal(length)
        start_time = clock()
        gap = rd.fit(rd.parse(TREND_FILTER), X, y, n_jobs=n_jobs).gap
        seconds = clock() - start_time
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / KILOBYTES_PER_GIGABYTE
        print_row(f"{length:,}", f"{seconds:.2f}", f"{gap:.0e}", f"{peak:.2f}")


def report_fixed(cases, clock, n_jobs):
    print_header("problem", "solver", "seconds", "CVXPY", "speedup", "objective over CVXPY's, less 1")
    for case in cases:
        seconds, fit = measure_fit(case.spec, case.X, case.y, clock, n_jobs)
        cvxpy_seconds, value = measure_cvxpy(case, clock)
        speedup = f"{cvxpy_seconds / seconds:.0f}x"
        excess = f"{fit.objective / value - 1:.0e}"
        print_row(case.name, fit.solver, f"{seconds:.3f}", f"{cvxpy_seconds:.2f}", speedup, excess)


def report_tuned(data_directory, clock, n_jobs):
    eeg = load_eeg(data_directory)
    cases = [
        ("leukemia", load_genes(data_directory, "leukemia"), "logistic", "l1", "require sum_to(0)"),
        (
            "riboflavin",
            load_genes(data_directory, "riboflavin"),
            "squared",
            "compress(diff(order=2), l2)",
            "require nonneg",
        ),
        ("EEG", eeg, "logistic", "compress(diff, l1)", f"require bounds({-EEG_BOUND}, {EEG_BOUND})"),
        ("EEG", eeg, "logistic", "compress(blocks(28, diff), l1)", "penalty group(50)"),
    ]
    print_header("data", "term", "seconds", "added line", "solver", "seconds", "ratio")
    for name, (X, y), loss, term, added_line in cases:
        text = f"loss {loss}\npenalty {term}"
        base_seconds, _ = measure_fit(text, X, y, clock, n_jobs)
        seconds, fit = measure_fit(f"{text}\n{added_line}", X, y, clock, n_jobs)
        ratio = f"{seconds / base_seconds:.1f}"
        print_row(name, f"`{term}`", f"{base_seconds:.2f}", f"`{added_line}`", fit.solver, f"{seconds:.2f}", ratio)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--problems", nargs="+", default=[""], help="only the fixed problems that contain one of these")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, with n_jobs=1")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu else time.perf_counter
    n_jobs = 1 if arguments.cpu else None
    if "growth" in arguments.sections:
        report_growth(clock, n_jobs)
    if "fixed" in arguments.sections:
        cases = create_fixed_cases(arguments.data)
        report_fixed([case for case in cases if any(part in case.name for part in arguments.problems)], clock, n_jobs)
    if "tuned" in arguments.sections:
        report_tuned(arguments.data, clock, n_jobs)


if __name__ == "__main__":
    main()
