"""Learning curves of the strategies on two taxonomies; with --speed, the cost of scoring a large pool."""

import itertools
import time
import tracemalloc
from pathlib import Path

import networkx as nx
import numpy as np
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.preprocessing import normalize

import regdsl as rd
from datasets import argument_parser, load, newsgroups
from regdsl.api.active.scoring import STRATEGIES

SPEC = rd.parse("loss logistic\npenalty 0.003 * l2")
POOL_SIZE = 3000


def build_taxonomy(classes, families):
    """Return the classes of each label, and the rules: a class implies its family, and siblings exclude each other."""
    members = [[k] for k in classes] + families
    graph = nx.DiGraph()
    for a, b in itertools.combinations(range(len(members)), 2):
        graph.add_edge(a, b, kind="implies" if members[a][0] in members[b] else "excludes")
    return members, graph


def split_pool_and_test(X, y, is_train, members):
    Y = np.column_stack([np.isin(y, label_classes) for label_classes in members]).astype(float)
    is_labeled = Y.any(axis=1)
    pool = np.random.default_rng(0).permutation(np.flatnonzero(is_labeled & is_train))[:POOL_SIZE]
    test = is_labeled & ~is_train
    return X[pool], Y[pool], X[test], Y[test]


def load_newsgroups_task(data_directory):
    X, y, is_train, _, names = newsgroups(data_directory)
    # The first singular direction is the mean of all posts, and carries little about their topics.
    X = normalize(TruncatedSVD(101, random_state=0).fit(X[is_train]).transform(X)[:, 1:])
    families = [
        np.flatnonzero(np.char.startswith(names, prefix)).tolist() for prefix in ("comp.", "rec.", "sci.", "talk.")
    ]
    members, graph = build_taxonomy(itertools.chain(*families), families)
    return *split_pool_and_test(X, y, is_train, members), graph


def load_digits_task(data_directory):
    data = load(data_directory, "usps")
    is_train = data["is_train"] > 0
    X = normalize(PCA(50, random_state=0).fit(data["X"][is_train]).transform(data["X"]))
    members, graph = build_taxonomy(range(10), [[0, 6, 8, 9], [1, 4, 7], [2, 3, 5]])  # looped, straight and curved
    graph.graph["one_of"] = [range(10)]
    return *split_pool_and_test(X, data["y"], is_train, members), graph


def measure_speed(rows=100_000, classes=180, features=50):
    rng = np.random.default_rng(0)
    members, graph = build_taxonomy(range(classes), np.arange(classes).reshape(20, -1).tolist())
    y = rng.integers(classes, size=rows)
    X = rng.standard_normal((classes, features))[y] + 2 * rng.standard_normal((rows, features))
    Y = np.full((rows, len(members)), np.nan)
    Y[:1000] = np.column_stack([np.isin(y[:1000], label_classes) for label_classes in members])
    print(f"| {rows:,} rows x {len(members)} labels | ask(100), s | peak memory, MB |\n| --- | --- | --- |")
    for strategy in "auto", "voi", "entropy":
        learner = rd.ActiveLearner(SPEC, X, Y, graph, strategy)
        learner.ask(1)  # fits the models, so that the timed call only scores and selects
        start = time.perf_counter()
        learner.ask(100)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        learner.ask(100)
        print(f"| {strategy} | {seconds:.2f} | {tracemalloc.get_traced_memory()[1] / 1e6:.0f} |")
        tracemalloc.stop()


def measure_accuracy(data_directory, runs, plot_directory):
    for name, load_task in {"news": load_newsgroups_task, "digits": load_digits_task}.items():
        curves = rd.learning_curves(
            SPEC, *load_task(data_directory), strategies=list(STRATEGIES), questions=400, points=4, runs=runs
        )
        gains = curves.auc["auto"][:, -1] - curves.auc["entropy"][:, -1]
        print(f"{name}\n\n{curves}\n")
        print(f"auto - entropy at the end: {gains.mean():.3f} ± {gains.std(ddof=1) / np.sqrt(runs):.3f}\n")
        if plot_directory:
            curves.plot().savefig(plot_directory / f"{name}.png")


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--plots", type=Path, help="a directory for the plots of the curves")
    arguments = parser.parse_args()
    if arguments.speed:
        measure_speed()
    else:
        measure_accuracy(arguments.data, arguments.runs, arguments.plots)
