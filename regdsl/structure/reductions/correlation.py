"""The semantic correlation of words: the correlation of their weights across many topics (Zhang 2011, §4)."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.parallel import map_parallel
from regdsl.common.records import stored
from regdsl.language.nodes import unwrap_value
from regdsl.language.parameter_types import is_integer
from regdsl.structure.reductions.topic_models import learn_topics
from regdsl.structure.reductions.weighted_design import normalize_rows
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index
from regdsl_solvers.common.errors import require_memory


@stored("word_correlation")
@dataclass(frozen=True, eq=False, repr=False)
class WordCorrelation:
    """The correlation matrix F·Fᵀ, which is never formed."""

    # F: one row per word, of unit norm, or zero if the word is in no topic.
    factors: Array
    names: tuple[str, ...] | None = None

    def most_correlated(self, word: str | int, count: int = 10) -> list[tuple[str | int, float]]:
        """Return the words that correlate most with `word`.

        Parameters
        ----------
        word : str or int
            A column name or index.
        count : int
            The maximum number of words to return.

        Returns
        -------
        list of tuple
            (word, correlation) pairs in decreasing order of correlation.
        """
        if not is_integer(unwrap_value(count), 0):
            raise Error(f"count must be a whole number of at least 0, got {count!r}")
        index = self._get_word_index(unwrap_value(word))
        correlations = self.factors @ self.factors[index]
        order = np.argsort(-correlations, kind="stable")
        others = order[(order != index) & (correlations[order] != 0)][: int(count)]
        return [(self.names[k] if self.names else k, float(correlations[k])) for k in others.tolist()]

    def _get_word_index(self, word: str | int) -> int:
        if isinstance(word, str):
            if word not in (self.names or ()):
                hint = did_you_mean(word, self.names) if self.names else "; the data has no column names"
                raise Error(f"there is no word {word!r}{hint}")
            return (self.names or ()).index(word)
        if not is_integer(word, 0) or word >= len(self.factors):
            raise Error(f"{word!r} is not a column number from 0 to {len(self.factors) - 1}")
        return int(word)

    def __repr__(self) -> str:
        return f"the correlation of {len(self.factors):,} words over {self.factors.shape[1]:,} topics"


def compute_word_factors(U: AnyMatrix, topics: int, rounds: int, method: str, rng: np.random.Generator) -> Array:
    """Return each word's standardized weights in the topics of `rounds` bootstrap samples of the rows."""
    total_topics = topics * rounds
    require_memory(
        40.0 * total_topics * (U.shape[1] + total_topics),
        f"correlating {U.shape[1]:,} words over {total_topics:,} topics",
    )
    nonempty_rows = np.flatnonzero(abs(U).sum(axis=1))
    if not len(nonempty_rows):
        raise Error(f"all {U.shape[0]:,} unlabelled rows are empty")
    samples = list(map_parallel(partial(_learn_bootstrap_topics, U, nonempty_rows, topics, method), rng.spawn(rounds)))
    weights = np.vstack(samples) * (U.sum(axis=0) > 0)  # LDA smooths unseen words into every topic
    return normalize_rows((weights - weights.mean(axis=0)).T)


def _learn_bootstrap_topics(
    U: AnyMatrix, candidates: Index, count: int, method: str, rng: np.random.Generator
) -> Array:
    rows, multiplicities = np.unique(rng.choice(candidates, len(candidates)), return_counts=True)
    return learn_topics(U[rows], multiplicities.astype(float), count, method, rng).topics
