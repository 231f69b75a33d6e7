"""Time and peak memory of large matrix-normal fits, and one weight step beside CVXPY's."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import scipy.linalg

import regdsl as rd
from datasets import argument_parser, newsgroups


def generate_related_tasks(tasks, features, rows):
    """Return X, y and task, for tasks in ten clusters."""
    rng = np.random.default_rng(0)
    W = rng.standard_normal((10, features))[np.arange(tasks) % 10] + 0.5 * rng.standard_normal((tasks, features))
    X = rng.standard_normal((tasks, rows, features))
    y = np.einsum("tnp,tp->tn", X, W) / np.sqrt(features) + 0.3 * rng.standard_normal((tasks, rows))
    return X.reshape(-1, features), y.ravel(), np.repeat(np.arange(tasks), rows)


def time_fit(spec, *data, **options):
    """Return the seconds, the process's peak resident memory in GB (on Linux), and the gap."""
    start = time.perf_counter()
    fit = rd.fit(spec, *data, **options)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, fit.gap


def time_sparse_graphs():
    spec = rd.parse("loss squared\npenalty 0.1 * matrix_normal(sparse=true)")
    rd.fit(spec, *generate_related_tasks(10, 20, 20))
    return time_fit(spec, *generate_related_tasks(200, 2000, 50))


def time_newsgroups(data_directory):
    X, y, is_train, *_ = newsgroups(data_directory)
    return time_fit(rd.parse("loss logistic\npenalty 0.0001 * matrix_normal"), X[is_train], y[is_train])


def time_weight_step(solver):
    tasks, features = (scipy.linalg.toeplitz(0.7 ** np.arange(size)) for size in (20, 100))
    text = "loss logistic\npenalty 0.1 * matrix_normal(tasks=T, features=F)"
    X, y, task = generate_related_tasks(20, 100, 50)
    rd.fit(rd.parse("loss logistic\npenalty 0.1 * l2"), X[:50], y[:50] > 0, solver=solver)
    return time_fit(rd.parse(text, T=tasks, F=features), X, y > 0, task, solver=solver)


def main():
    jobs = {
        "200 tasks x 2,000 features x 50 rows, sparse=true": [time_sparse_graphs],
        "20 newsgroups, all training posts": [time_newsgroups, argument_parser(__doc__).parse_args().data],
        "weight step, 20 tasks x 100 features x 50 rows": [time_weight_step, "native"],
        "the same step in CVXPY": [time_weight_step, "cvxpy"],
    }
    print("| fit | seconds | peak GB | gap |\n| --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for title, job in jobs.items():
            seconds, memory, gap = executor.submit(*job).result()
            print(f"| {title} | {seconds:.3g} | {memory:.2f} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main()
