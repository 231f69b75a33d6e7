"""Documents as tf-idf rows, equal to those of scikit-learn's `TfidfVectorizer` at its defaults.

Polars tokenizes on all cores, and imports in a fraction of scikit-learn's time.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from regdsl.common.records import stored
from regdsl_solvers.common.arrays import Array

if TYPE_CHECKING:
    import polars as pl


@stored("tokenizer")
@dataclass(frozen=True)
class Tokenizer:
    """Splits documents into lowercase runs of two or more letters or digits, and their n-grams."""

    ngrams: int = 1
    stop_words: tuple[str, ...] = ()
    # The number of documents in which a word must occur to enter the vocabulary.
    min_count: int = 1

    def tokenize(self, documents: np.ndarray) -> pl.DataFrame:
        """Return the `row` and the `word` of each token."""
        import polars as pl

        words = pl.Series("word", documents.tolist(), dtype=pl.String).str.to_lowercase().str.extract_all(r"\w\w+")
        tokens = words.to_frame().with_row_index("row").explode("word").drop_nulls()
        if self.stop_words:
            tokens = tokens.filter(~pl.col("word").is_in(self.stop_words))
        parts = [tokens]
        for length in range(2, self.ngrams + 1):
            ngram = pl.concat_str([pl.col("word").shift(-offset) for offset in range(length)], separator=" ")
            is_in_one_row = pl.col("row") == pl.col("row").shift(1 - length)
            parts.append(tokens.select("row", word=pl.when(is_in_one_row).then(ngram)).drop_nulls())
            if parts[-1].is_empty():
                break
        return pl.concat(parts)


@stored("vocabulary", renamed={"rarity": "idf"})
@dataclass(frozen=True, eq=False)
class Vocabulary:
    words: tuple[str, ...]
    # Each word's inverse document frequency, or None if rows are word counts, for the encoder `text` to weight.
    idf: Array | None
    tokenizer: Tokenizer = Tokenizer()

    @classmethod
    def learn(cls, documents: np.ndarray, tokenizer: Tokenizer | None = None) -> Vocabulary:
        """Return a vocabulary that gives tf-idf or, with a `tokenizer`, word counts."""
        settings = tokenizer or Tokenizer()
        counts = settings.tokenize(documents).unique().group_by("word").len().sort("word")
        counts = counts.filter(counts["len"] >= settings.min_count)
        idf = None if tokenizer else compute_idf(counts["len"].to_numpy(), len(documents))
        return cls(tuple(counts["word"]), idf, settings)

    def encode(self, documents: np.ndarray) -> sp.csr_array:
        """Return tf-idf rows of unit norm, or word counts. Words outside the vocabulary are ignored."""
        import polars as pl

        word_indices = pl.DataFrame({"word": self.words}).with_row_index("column")
        tokens = self.tokenizer.tokenize(documents).join(word_indices, on="word")
        rows = tokens["row"].to_numpy()
        columns = tokens["column"].to_numpy()
        weights = np.ones(len(columns)) if self.idf is None else self.idf[columns]
        matrix = sp.csr_array((weights, (rows, columns)), shape=(len(documents), len(self.words)))
        return matrix if self.idf is None else normalize_rows(matrix)


def compute_idf(document_counts: np.ndarray, row_count: int) -> Array:
    return np.asarray(np.log((1 + row_count) / (1.0 + document_counts)) + 1)


def normalize_rows(matrix: sp.csr_array) -> sp.csr_array:
    """Scale each nonzero row to unit norm, in place."""
    matrix.eliminate_zeros()
    matrix.data /= np.repeat(np.sqrt(matrix.power(2).sum(axis=1)), np.diff(matrix.indptr))
    return matrix
