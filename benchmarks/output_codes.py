"""Output codes on six Mulan sets, beside independent classifiers and classifier chains; and the speed of decoding."""

import time
import warnings

import numpy as np
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score, hamming_loss
from sklearn.multioutput import ClassifierChain

import regdsl as rd
from datasets import argument_parser, load, zscores

DATA_SETS = ("emotions", "scene", "yeast", "medical", "enron", "bibtex")
CODES = ("cca", "pls", "sparse_cca", "predictable")


def time_call(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def predict_with_spec(spec, X, Y, X_test):
    return rd.fit(spec, X, Y).predict(X_test)


def predict_at_least_one(spec, X, Y, X_test):
    """Predict the labels with a positive margin, or else the one with the largest."""
    margins = rd.fit(spec, X, Y).decision_function(X_test)
    return (margins > 0) | (margins == margins.max(axis=1, keepdims=True))


def predict_with_chain(strength, X, Y, X_test):
    """Fit the same logistic objective for each link. Constant labels are omitted, since scikit-learn rejects them."""
    varies = np.ptp(Y, axis=0) > 0
    predicted = np.tile(Y[0], (X_test.shape[0], 1))
    chain = ClassifierChain(LogisticRegression(alpha=strength * len(Y), max_iter=1000))
    predicted[:, varies] = chain.fit(X, Y[:, varies]).predict(X_test)
    return predicted


def compare_methods(data_directory, name):
    """Every method gets the strength that cross-validation chooses for the independent classifiers."""
    data = load(data_directory, name)
    X, Y = data["X"], data["Y"]
    train = data["is_train"] > 0
    X = X if sp.issparse(X) else zscores(X, X[train])
    strength = rd.fit(rd.parse("loss logistic\npenalty l2"), X[train], Y[train]).chosen["l2"]
    spec = rd.Spec().loss(rd.logistic).penalty(strength * rd.l2)
    methods = {"independent": (predict_with_spec, spec), "classifier chain": (predict_with_chain, strength)}
    methods["independent, at least one"] = predict_at_least_one, spec
    methods |= {code: (predict_with_spec, spec.output(rd.ecoc(getattr(rd, code)))) for code in CODES}
    for method, (predict, setting) in methods.items():
        predicted, seconds = time_call(predict, setting, X[train], Y[train], X[~train])
        pair = Y[~train], predicted
        scores = f"{accuracy_score(*pair):.3f} | {f1_score(*pair, average='micro'):.3f} | {hamming_loss(*pair):.4f}"
        print(f"| {name} | {method} | {scores} | {seconds:.2f} |", flush=True)


def time_decoding(rows=100_000, labels=100, features=120, train=3000):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((train + rows, 20))
    X = factors @ rng.standard_normal((20, features)) + 6 * rng.standard_normal((len(factors), features))
    Y = factors @ rng.standard_normal((20, labels)) + rng.standard_normal((len(factors), labels)) > 5
    fit = rd.fit(rd.parse("loss logistic\npenalty 0.1 * l2\noutput ecoc(cca, weight=1)"), X[:train], Y[:train])
    print(f"| {rows:,} rows x {labels} labels | seconds |\n| --- | --- |")
    for method in fit.predict, fit.predict_proba:
        print(f"| `{method.__name__}` | {time_call(method, X[train:])[1]:.2f} |")


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=[*DATA_SETS, "decoding"], default=[*DATA_SETS, "decoding"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", rd.DataWarning)  # some labels have no positive training row
    if names := [name for name in DATA_SETS if name in arguments.only]:
        print("| data | method | subset accuracy | micro-F1 | Hamming loss | seconds |\n" + "| --- " * 6 + "|")
        for name in names:
            compare_methods(arguments.data, name)
        print()
    if "decoding" in arguments.only:
        time_decoding()
