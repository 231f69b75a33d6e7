"""Accuracy of projecting onto a reduction, beside reducing to it and ignoring it. Prints Markdown tables.

Every strength is tuned by cross-validation on the training rows. Each score is a mean over random draws of them.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

import regdsl as rd
from datasets import argument_parser, load, newsgroups, zscores


@dataclass
class Draws:
    """Random training sets from the pool (X, y). Each is scored on `test`, or else on the rest of the pool."""

    X: object
    y: np.ndarray
    label_count: int
    repeats: int
    test: tuple | None = None

    def __iter__(self):
        rng = np.random.default_rng(0)
        for _ in range(self.repeats):
            rows, rest = np.split(rng.permutation(len(self.y)), [self.label_count])
            yield (self.X[rows], self.y[rows]), self.test or (self.X[rest], self.y[rest])

    def transform(self, reduce):
        return replace(self, X=reduce(self.X), test=self.test and (reduce(self.test[0]), self.test[1]))

    def score(self, text, **inputs):
        return self.score_spec(rd.parse(text, **inputs))

    def score_spec(self, spec):
        """Return the mean R² under the squared loss, otherwise the mean accuracy."""
        return np.mean([rd.fit(spec, *training).score(*rest) for training, rest in self])


def print_row(*cells):
    texts = [f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_comparison(title, draws, preamble, reductions, **inputs):
    print_header(title, "no reduction", "reduce only", "project")
    plain = draws.score(f"{preamble}\npenalty l2")
    for reduction in reductions:
        projection = f"{preamble}\npenalty project({reduction})"
        used_inputs = inputs if "U" in reduction else {}
        if used_inputs:  # the reduction is the same in every draw, so the rows are reduced once
            R = rd.fit(rd.parse(projection, **used_inputs), *next(iter(draws))[0]).structure["reduction"]
            reduced = draws.transform(lambda X, R=R: X @ R.T).score(f"{preamble}\npenalty l2")
        else:
            reduced = draws.score(f"{preamble}\npenalty l2\nrequire within({reduction})")
        print_row(f"`{reduction}`", plain, reduced, draws.score(projection, **used_inputs))


def evaluate_housing(data_directory):
    data = load(data_directory, "ames")
    X = zscores(data["X"])
    draws = Draws(X, np.log(data["y"]), 100, 10)
    print_comparison("ames, 100 labels, R²", draws, "loss squared", ["pca(10)", "pca(10, on=U)", "pls(3)"], U=X)


def evaluate_faces(data_directory):
    data = load(data_directory, "yale")
    draws = Draws(data["X"] / 255, data["y"], 90, 10)
    reductions = ["pca(20)", "discriminant(14)", "lpp(20, orthogonal=true)"]
    print_comparison("yale, 90 labels, rbf kernel", draws, "loss squared_hinge\nkernel rbf", reductions)


def evaluate_views(data_directory):
    for name, label_count, d in ("mfeat", 50, 15), ("webkb", 20, 5):
        data = load(data_directory, name)
        X = data["X"] if sp.issparse(data["X"]) else zscores(data["X"])
        reductions = [f"cca({data['views'].tolist()}, {d}, on=U)", f"pca({d}, on=U)"]
        print_comparison(
            f"{name}, {label_count} labels", Draws(X, data["y"], label_count, 10), "loss squared_hinge", reductions, U=X
        )


def evaluate_topics(data_directory):
    from regdsl.structure.reductions.topic_models import learn_topics

    X, y, is_train, *_ = newsgroups(data_directory)
    U = X[is_train]
    test = (X[~is_train], y[~is_train])
    draws = Draws(U, y[is_train], 100, 2, test)
    loss = "loss modified_huber"
    # `within` takes no nonlinear reduction, so the rows are reduced here, by the same topics.
    psi = learn_topics(U, np.ones(U.shape[0]), 50, "nmf", np.random.default_rng(0))
    reduced = draws.transform(psi).score(f"{loss}\npenalty l2")
    projected = draws.score(f"{loss}\npenalty project(topics(50, on=U))", U=U)
    print_header("20 Newsgroups, 100 labels", "no reduction", "reduce only", "project")
    print_row("`topics(50, on=U)`", draws.score(f"{loss}\npenalty l2"), reduced, projected)


def print_unlabeled_comparison(title, U, y, test, sizes, h, *more_terms):
    """Compare terms that learn h directions from U, beside a linear SVM on the normalized truncated SVD."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.preprocessing import normalize
    from sklearn.svm import LinearSVC

    svd = TruncatedSVD(h, random_state=0).fit(U)
    all_draws = [Draws(U, y, label_count, repeats, test) for label_count, repeats in sizes.items()]
    print_header(title, *(f"{label_count} labels" for label_count in sizes))
    reduced = [draws.transform(lambda X: normalize(svd.transform(X))) for draws in all_draws]
    scores = [np.mean([LinearSVC().fit(*training).score(*rest) for training, rest in draws]) for draws in reduced]
    print_row("normalised truncated SVD, `LinearSVC`", *scores)
    rows = {"plain `l2`": ("l2", {}), "`project` on the truncated SVD": ("project(R)", {"R": svd.components_})}
    for term in f"project(aso(U, {h}, neighbours=0))", f"project(aso(U, {h}))", *more_terms:
        rows[f"`{term}`"] = term, {"U": U}
    for name, (term, inputs) in rows.items():
        spec = rd.parse(f"loss modified_huber\npenalty {term}", **inputs)
        print_row(name, *(draws.score_spec(spec) for draws in all_draws))


def evaluate_text(data_directory):
    X, y, is_train, *_ = newsgroups(data_directory)
    pool, test = ((X[rows], y[rows]) for rows in (is_train, ~is_train))
    print_unlabeled_comparison("20 Newsgroups", *pool, test, {100: 3, 500: 1}, 50, "prior(semantic(U))")


def evaluate_digits(data_directory):
    data = load(data_directory, "usps")
    is_train = data["is_train"] > 0
    pool, test = ((data["X"][rows], data["y"][rows]) for rows in (is_train, ~is_train))
    print_unlabeled_comparison("USPS digits", *pool, test, {100: 5, 500: 2}, 20)


def evaluate_tagging(data_directory):
    """A token is three one-hot views: its word and each neighbor. Rare words share a column, rare tags a class."""
    data = load(data_directory, "brown_pos")
    word_count = 3000
    tag_count = 12
    word, tag = (
        np.minimum(np.argsort(np.argsort(-np.bincount(values), kind="stable"))[values], limit - 1)
        for values, limit in ((data["tokens"], word_count), (data["y"], tag_count))
    )
    columns = np.c_[word, np.roll(word, 1), np.roll(word, -1)] + word_count * np.arange(3)
    X = sp.csr_array((np.ones(columns.size), columns.ravel(), np.arange(0, columns.size + 1, 3)))
    is_train = np.repeat(data["is_train"] > 0, np.diff(data["sentence_offsets"]))
    rng = np.random.default_rng(0)
    pool = rng.choice(np.flatnonzero(is_train), 100_000)
    test = rng.choice(np.flatnonzero(~is_train), 20_000)
    draws = Draws(X[pool], tag[pool], 500, 2, (X[test], tag[test]))
    reductions = [f"aso(U, 50, aux=masked(900), views={[word_count] * 3})", "pca(50, on=U)"]
    print_comparison("Brown tags, 500 labels", draws, "loss modified_huber", reductions, U=X[pool])


STUDIES = {
    "housing": evaluate_housing,
    "faces": evaluate_faces,
    "views": evaluate_views,
    "topics": evaluate_topics,
    "text": evaluate_text,
    "digits": evaluate_digits,
    "tagging": evaluate_tagging,
}

if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    arguments = parser.parse_args()
    for name in arguments.only:
        STUDIES[name](arguments.data)
