"""The time and memory of `aso` and `semantic` as the unlabeled rows grow. Prints a Markdown table."""

import time
import tracemalloc

import regdsl as rd
from datasets import argument_parser, newsgroups


def fit_once(term, U, X, y):
    """Parse a new spec for each fit, because a spec caches what it has learned from U."""
    rd.fit(rd.parse(f"loss squared_hinge\npenalty 0.01 * {term}", U=U), X, y)


def main(data_directory):
    X, y, is_train, *_ = newsgroups(data_directory)
    U = X[is_train]
    labeled = (X[is_train][::500], y[is_train][::500] % 2)
    terms = "project(aso(U, 50))", "prior(semantic(U))"
    print(f"| term | unlabeled rows of {U.shape[1]:,} words | seconds | peak MB |\n| --- | --- | --- | --- |")
    for term in terms:
        fit_once(term, U[:100], *labeled)  # imports and compiles
        for step in 4, 2, 1:
            tracemalloc.start()
            start = time.perf_counter()
            fit_once(term, U[::step], *labeled)
            seconds = time.perf_counter() - start
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"| `{term}` | {U[::step].shape[0]:,} | {seconds:.1f} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main(argument_parser(__doc__).parse_args().data)
