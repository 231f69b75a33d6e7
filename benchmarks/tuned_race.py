"""Races regdsl's default, cross-validated fit against glmnet, grpreg, adelie and scikit-learn.

Each contender runs warm in a process of its own. Its time is the least of up to five fits.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from datasets import argument_parser
from tuning import contenders
from tuning.workloads import WORKLOADS

MAX_REPEATS = 5
# A first fit that takes longer is not dominated by loading, and is not repeated.
COLD_START_SECONDS = 8
# No further fit starts after this many seconds.
REPEAT_SECONDS = 1.5
PEER_ENVIRONMENT_CONTENDERS = ("adelie", "glum", "nilearn")


def measure(name, workload_path, rscript):
    """Print the seconds and the test score of one contender as JSON, or null if it does not apply."""
    warnings.simplefilter("ignore")
    workload = pickle.loads(Path(workload_path).read_bytes())
    if name == "R":
        run = contenders.create_r_run(workload, rscript)
    else:
        run = getattr(contenders, f"create_{name}_run")(workload)
    if run is None:
        return print("null")
    results = [run()]
    if name != "R" and results[0][0] < COLD_START_SECONDS:  # the first fit loads kernels or starts worker processes
        results = [run()]
    while name != "R" and len(results) < MAX_REPEATS and sum(seconds for seconds, _ in results) < REPEAT_SECONDS:
        results.append(run())
    return print(json.dumps([min(seconds for seconds, _ in results), workload.compute_score(results[0][1]())]))


def run_contender(name, workload_path, arguments):
    """Return (seconds, score), or None if the contender does not apply. A timeout or an error scores NaN."""
    python = arguments.peers if name in PEER_ENVIRONMENT_CONTENDERS else sys.executable
    command = ["timeout", str(arguments.timeout), python, __file__, "--measure", name, workload_path, arguments.rscript]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if process.returncode == 124:
        return arguments.timeout, float("nan")
    if process.returncode and name != "regdsl":  # scikit-learn raises an error where it does not converge
        return float("inf"), float("nan")
    process.check_returncode()
    return json.loads(process.stdout.splitlines()[-1])


def create_parser(description, workloads, contender_names, timeout):
    parser = argument_parser(description)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the packages of peers.txt")
    parser.add_argument("--rscript", default="Rscript", help="an Rscript that has glmnet and grpreg")
    parser.add_argument("--only", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--contenders", nargs="+", default=contender_names)
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds for each contender's process")
    return parser


def run_races(workloads, arguments):
    for workload_name in arguments.only:
        for instance_name, create_workload in workloads[workload_name].items():
            with tempfile.NamedTemporaryFile() as file:
                pickle.dump(create_workload(arguments.data), file, protocol=4)  # adelie has NumPy 1
                file.flush()
                own_seconds, own_score = run_contender("regdsl", file.name, arguments)
                peers = {name: run_contender(name, file.name, arguments) for name in arguments.contenders}
            peers = {name: result for name, result in peers.items() if result is not None}
            cells = [f"{name} {seconds:.3f} s ({score:.3f})" for name, (seconds, score) in peers.items()]
            ratio = min((seconds for seconds, _ in peers.values()), default=float("nan")) / own_seconds
            own = f"regdsl {own_seconds:.3f} s ({own_score:.3f})"
            print(workload_name, instance_name, own, *cells, f"{ratio:.1f}x", sep=" | ", flush=True)


def main():
    run_races(WORKLOADS, create_parser(__doc__, WORKLOADS, ["R", "adelie", "sklearn"], timeout=40).parse_args())


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main()
