"""Loads the public data sets that the benchmarks use, from a directory of .npz files."""

import argparse
from pathlib import Path

import numpy as np
import scipy.sparse as sp

MIN_DOCUMENT_COUNT = 5


def argument_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that holds the data sets")
    return parser


def load(data_directory, name):
    """Return a data set's arrays by name. X is dense or CSR, and X and Y are floats."""
    with np.load(Path(data_directory) / f"{name}.npz") as archive:
        arrays = {key: archive[key] for key in archive.files}
    if "X_indptr" in arrays:
        csr_parts = [arrays.pop(f"X_{part}") for part in ("data", "indices", "indptr")]
        arrays["X"] = sp.csr_array(tuple(csr_parts), shape=tuple(arrays.pop("X_shape")))
    return {key: value.astype(float) if key in ("X", "Y") else value for key, value in arrays.items()}


def load_table(data_directory, name):
    import pandas as pd

    return pd.read_csv(Path(data_directory) / "tables" / f"{name}.csv")


def zscores(X, reference=None):
    """Standardize the columns of `X` with the means and deviations of `reference`, by default `X`."""
    reference = X if reference is None else reference
    deviation = reference.std(axis=0)
    deviation[deviation == 0] = 1
    return (X - reference.mean(axis=0)) / deviation


def newsgroups(data_directory):
    """Return X, y, is_train, words and group names. X is the tf-idf of the frequent words, without stop words."""
    from sklearn.feature_extraction import text

    data = load(data_directory, "20news")
    is_train = data["is_train"] > 0
    words = data["feature_names"]
    document_counts = np.bincount(data["X"][is_train].indices, minlength=len(words))
    is_stop_word = np.array([word in text.ENGLISH_STOP_WORDS for word in words])
    kept = np.flatnonzero((document_counts >= MIN_DOCUMENT_COUNT) & ~is_stop_word)
    counts = data["X"][:, kept]
    transformer = text.TfidfTransformer(sublinear_tf=True).fit(counts[is_train])
    return sp.csr_array(transformer.transform(counts)), data["y"], is_train, words[kept], data["label_names"]
