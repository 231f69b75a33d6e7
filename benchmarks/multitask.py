"""Held-out accuracy of multi-task models on the landmine and school data. Strengths are tuned on training rows only."""

import warnings
from functools import partial

import numpy as np
from sklearn.metrics import r2_score, roc_auc_score

import regdsl as rd
from datasets import argument_parser, load, zscores

# Ten fields with foliage, and nine of bare earth.
FIELDS = [*range(10), *range(15, 24)]
TERMS = {
    "separate": "l2",
    "one model for all": "l2",
    "one indicator a task": "l2",
    "`pooled(intercept=true)`": "pooled(intercept=true)",
    "tasks only": "matrix_normal(features=identity)",
    "features only": "matrix_normal(tasks=identity)",
    "both": "matrix_normal",
    "both, sparse": "matrix_normal(sparse=true)",
}


def predict_test_rows(name, loss, data, train, test):
    """Fit the method `name` on the rows `train`, and return the decision values of the rows `test`."""
    X = zscores(data["X"], data["X"][train])
    if name == "one indicator a task":
        X = np.c_[X, data["task"][:, None] == np.unique(data["task"][train])]
    train_task, test_task = (None, None) if name.startswith("one ") else (data["task"][train], data["task"][test])
    fit = rd.fit(rd.parse(f"loss {loss}\npenalty {TERMS[name]}"), X[train], data["y"][train], task=train_task)
    return fit.decision_function(X[test], task=test_task)


def split_by_task(task, counts, rng):
    """Return the training and test rows, with counts[t] training rows of column task t."""
    rows = [np.split(rng.permutation(np.flatnonzero(task == t)), [count]) for t, count in counts.items()]
    return [np.concatenate(side) for side in zip(*rows, strict=True)]


def score_landmine(data, rows, rng):
    train, test = split_by_task(data["task"], dict.fromkeys(FIELDS, rows), rng)
    y = data["y"][test]
    fields = [data["task"][test] == field for field in FIELDS]
    values = [predict_test_rows(name, "logistic", data, train, test) for name in TERMS]
    return [np.mean([roc_auc_score(y[field], f[field]) for field in fields]) for f in values]


def score_school(data, train_fraction, rng):
    train, test = split_by_task(
        data["task"], dict(enumerate(np.round(train_fraction * np.bincount(data["task"])).astype(int))), rng
    )
    return [r2_score(data["y"][test], predict_test_rows(name, "squared", data, train, test)) for name in TERMS]


def score_added_tasks(data, loss, row_count, rng):
    """Hold out every fifth task, with `row_count` training rows each. Score each method on their other rows."""
    task, y = data["task"], data["y"]
    new_tasks = rng.permutation(np.unique(task))[::5]
    old = np.flatnonzero(~np.isin(task, new_tasks) & (rng.random(len(y)) < 0.2))
    new, test = split_by_task(task, dict.fromkeys(new_tasks, row_count), rng)
    X = zscores(data["X"], data["X"][old])

    def fit(term, rows):
        return rd.fit(rd.parse(f"loss {loss}\npenalty {term}"), X[rows], y[rows], task=task[rows])

    model = fit("matrix_normal", old)
    fits = fit("l2", new), model, model.add_task(X[new], y[new], task[new]), fit("matrix_normal", np.r_[old, new])
    metric = "r2" if loss == "squared" else "auc"
    return [each.score(X[test], y[test], task=task[test], metric=metric) for each in fits]


def print_table(methods, studies, repeats):
    print(" | ".join(["\n| mean ± standard error", *methods]), "|\n" + "| --- " * (1 + len(methods)) + "|")
    for title, score in studies.items():
        scores = np.array([score(np.random.default_rng(seed)) for seed in range(repeats)])
        cells = [f"{column.mean():.3f} ± {column.std(ddof=1) / np.sqrt(len(column)):.3f}" for column in scores.T]
        print(" | ".join([f"| {title}", *cells]), "|", flush=True)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", rd.DataWarning)  # some tasks have training rows of one class only, or none
    landmine = load(options.data, "landmine")
    school = load(options.data, "school")
    school["X"] = school["X"][:, :-1]  # the last column holds ones
    studies = {f"landmine AUC, {rows} rows a task": partial(score_landmine, landmine, rows) for rows in (30, 80, 160)}
    studies["school R², 20% of the rows"] = partial(score_school, school, 0.2)
    print_table(TERMS, studies, options.repeats)
    studies = {
        "school R², 5 rows a new task": partial(score_added_tasks, school, "squared", 5),
        "school R², 15 rows": partial(score_added_tasks, school, "squared", 15),
        "landmine AUC of all test rows, 40 rows": partial(score_added_tasks, landmine, "logistic", 40),
    }
    print_table(["separate", "mean model", "`add_task`", "refit on all rows"], studies, options.repeats)


if __name__ == "__main__":
    main()
