"""Times cross-validated fits that have no peer, and measures the peak memory of tuning relative to the data.

Each row is warm: a short first fit loads the compiled kernels and learns what depends on unlabeled rows only.
"""

import time
import tracemalloc
import warnings
from functools import partial

import numpy as np

import regdsl as rd
from datasets import argument_parser, load, newsgroups

WARM_UP_SECONDS = 2
TRAINING_FRACTION = 0.75
LABELED_ROW_COUNT = 20


def split_rows(*arrays):
    """Return the training and the test rows of each array."""
    is_train = np.random.default_rng(0).random(arrays[0].shape[0]) < TRAINING_FRACTION
    return [array[is_train] for array in arrays], [array[~is_train] for array in arrays]


def load_school(term, directory):
    data = load(directory, "school")
    return rd.parse(f"loss squared\npenalty {term}"), *split_rows(data["X"], data["y"].astype(float), data["task"])


def load_ames(loss, directory):
    data = load(directory, "ames")
    return rd.parse(f"loss {loss}\npenalty l1"), *split_rows(data["X"], data["y"].astype(float))


def load_bibtex(directory):
    data = load(directory, "bibtex")
    is_train = data["is_train"] > 0
    train, test = ((data["X"][rows], data["Y"][rows]) for rows in (is_train, ~is_train))
    return rd.parse("loss logistic\npenalty l2"), train, test


def load_newsgroups(loss, prefix, directory):
    """The target is whether the group's name starts with `prefix`, or the group if that is None."""
    X, y, is_train, _, names = newsgroups(directory)
    y = y if prefix is None else np.char.startswith(names, prefix)[y]
    return rd.parse(f"loss {loss}\npenalty l2"), (X[is_train], y[is_train]), (X[~is_train], y[~is_train])


def load_few_labels(term, directory):
    X, y, is_train, _, names = newsgroups(directory)
    is_sport = np.char.startswith(names, "rec.sport")[y]
    train = np.flatnonzero(is_sport & is_train)
    test = np.flatnonzero(is_sport & ~is_train)
    labeled = np.random.default_rng(0).choice(train, LABELED_ROW_COUNT, replace=False)
    return rd.parse(f"loss logistic\npenalty {term}", U=X[train]), (X[labeled], y[labeled]), (X[test], y[test])


FITS = {
    **{f"school, {term}": partial(load_school, term) for term in ("l2", "pooled", "matrix_normal", "l21")},
    **{f"ames, {loss} + l1": partial(load_ames, loss) for loss in ("squared", "huber")},
    "bibtex, logistic + l2": load_bibtex,
    "newsgroups, hinge + l2, comp": partial(load_newsgroups, "hinge", "comp"),
    "newsgroups, hinge + l2, 20 classes": partial(load_newsgroups, "hinge", None),
    "newsgroups, multinomial + l2": partial(load_newsgroups, "multinomial", None),
    "20 labels, semantic": partial(load_few_labels, "prior(semantic(U))"),
    "20 labels, project": partial(load_few_labels, "project(pca(20, on=U))"),
}
# The loss, the term, and the shape of X.
MEMORY_FITS = [
    ("squared", "l2", (50_000, 200)),
    ("squared", "l2", (500, 20_000)),
    ("squared", "l1", (50_000, 200)),
    ("squared", "l1", (500, 20_000)),
    ("logistic", "l1", (50_000, 200)),
    ("logistic", "l2", (50_000, 200)),
    ("logistic", "l2", (500, 20_000)),
    ("multinomial", "l2", (50_000, 200)),
]


def report_time(name, arguments):
    spec, train, test = FITS[name](arguments.data)
    with warnings.catch_warnings(action="ignore"):
        rd.fit(spec, *train, time_limit=WARM_UP_SECONDS)
    start_seconds = time.perf_counter()
    start_cpu_seconds = time.process_time()
    fit = rd.fit(spec, *train, n_jobs=arguments.n_jobs, time_limit=arguments.time_limit)
    seconds = time.perf_counter() - start_seconds
    cpu_seconds = time.process_time() - start_cpu_seconds
    cells = f"{seconds:.2f} s", f"{cpu_seconds:.2f} CPU s", f"score {fit.score(*test):.3f}", fit.stats.termination
    print(name, *cells, sep=" | ", flush=True)


def report_memory(loss, term, shape, arguments):
    """Print the peak of the memory that the fit allocates, which excludes X itself."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    scores = X[:, :3] + rng.standard_normal((len(X), 3))
    y = {"squared": scores[:, 0], "logistic": scores[:, 0] > 0, "multinomial": scores.argmax(axis=1)}[loss]
    run_fit = partial(rd.fit, rd.parse(f"loss {loss}\npenalty {term}"), n_jobs=arguments.n_jobs)
    run_fit(X[:200, :50], y[:200])
    tracemalloc.start()
    run_fit(X, y, time_limit=arguments.time_limit)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"memory, {loss} + {term}, {shape[0]} x {shape[1]} | {peak_bytes / X.nbytes:.2f} times X", flush=True)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", default="", help="run the rows whose names start with this text")
    parser.add_argument("--n-jobs", type=int, default=2)
    parser.add_argument("--time-limit", type=float, default=60, help="seconds for each fit")
    arguments = parser.parse_args()
    for name in FITS:
        if name.startswith(arguments.only):
            report_time(name, arguments)
    if "memory".startswith(arguments.only):
        for loss, term, shape in MEMORY_FITS:
            report_memory(loss, term, shape, arguments)


if __name__ == "__main__":
    main()
