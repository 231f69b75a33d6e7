"""Topic models of non-negative rows, as feature maps that a model file can hold."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.common.records import stored
from regdsl.structure.reductions.weighted_design import normalize_rows
from regdsl_solvers.common.arrays import AnyMatrix, Array, iter_chunks, to_dense
from regdsl_solvers.common.errors import require_memory

# Fixed, so that a row's features do not depend on the rest of its batch. Saved models' predictions depend on it.
_INFERENCE_STEPS = 30
# Passes over the rows while learning.
_NMF_SWEEPS = 30
_LDA_SWEEPS = 10
_MIN_WORD_PROBABILITY = 1e-100


def _check_nonnegative(X: AnyMatrix) -> None:
    if (minimum := X.min()) < 0:
        raise Error(
            f"a topic model takes counts or tf-idf, which are never negative, but the rows contain {minimum:.3g}"
        )


@stored("nmf_topics")
@dataclass(frozen=True, eq=False)
class FactorTopics:
    """Maps a row to its non-negative least-squares weights on the topics."""

    # One row of unit norm per topic.
    topics: Array

    def __call__(self, X: AnyMatrix) -> Array:
        gram = self.topics @ self.topics.T
        products = np.ascontiguousarray((X @ self.topics.T).T)
        weights = np.zeros_like(products)
        for _ in range(_INFERENCE_STEPS):
            _update_factor(weights, gram, products)
        return weights.T


@stored("lda_topics")
@dataclass(frozen=True, eq=False)
class DirichletTopics:
    """Maps a row to its topic proportions, by the variational inference of Blei, Ng and Jordan (2003)."""

    # exp E[log p(word | topic)], one row per topic.
    topics: Array

    def __call__(self, X: AnyMatrix) -> Array:
        _check_nonnegative(X)
        X = sp.csr_array(X)
        entries_per_row = len(self.topics) * (1 + X.nnz // X.shape[0])
        return np.vstack([self._infer_proportions(X[chunk]) for chunk in iter_chunks(X.shape[0], entries_per_row)])

    def _infer_proportions(self, X: sp.csr_array) -> Array:
        from scipy.special import digamma

        by_word = np.ascontiguousarray(self.topics.T)
        by_entry = by_word[X.indices]
        row_lengths = np.diff(X.indptr)
        concentrations = np.ones((X.shape[0], len(self.topics)))
        for _ in range(_INFERENCE_STEPS):
            topic_weights = np.exp(digamma(concentrations))
            word_probabilities = np.einsum("ik,ik->i", np.repeat(topic_weights, row_lengths, axis=0), by_entry)
            ratios = sp.csr_array(
                (X.data / (word_probabilities + _MIN_WORD_PROBABILITY), X.indices, X.indptr), shape=X.shape
            )
            concentrations = 1 / len(self.topics) + topic_weights * (ratios @ by_word)
        return np.asarray(concentrations / concentrations.sum(axis=1, keepdims=True))


def learn_topics(
    X: AnyMatrix, weights: Array, count: int, method: str, rng: np.random.Generator
) -> FactorTopics | DirichletTopics:
    """Learn `count` topics from weighted rows. `method` is "nmf" or "lda"."""
    require_memory(8.0 * count * (4 * sum(X.shape) + count), f"learning {count:,} topics")
    _check_nonnegative(X)
    if not X.max():
        raise Error("every row is empty, so there are no topics to learn")
    if method == "nmf":
        topics = _factorize_nmf(sp.diags_array(np.sqrt(weights)) @ X, count, rng)
        return FactorTopics(normalize_rows(topics))
    from sklearn.decomposition import LatentDirichletAllocation

    model = LatentDirichletAllocation(count, max_iter=_LDA_SWEEPS, max_doc_update_iter=_INFERENCE_STEPS)
    model.set_params(random_state=int(rng.integers(2**31))).fit(sp.diags_array(weights) @ X)
    return DirichletTopics(model.exp_dirichlet_component_)


def _factorize_nmf(X: AnyMatrix, count: int, rng: np.random.Generator) -> Array:
    """Return the topics of X ≈ weightsᵀ·topics, by hierarchical alternating least squares (Cichocki and Phan 2009)."""
    X = (X / X.max()).astype(np.float32)
    nonempty_rows = np.flatnonzero(X.sum(axis=1))
    # Initialize each topic to a random row plus positive noise, so that no entry starts at 0.
    topics = to_dense(X[rng.choice(nonempty_rows, count, replace=count > len(nonempty_rows))])
    topics += topics.mean() * rng.random(topics.shape, np.float32)
    weights = np.zeros((count, X.shape[0]), np.float32)
    for _ in range(_NMF_SWEEPS):
        _update_factor(weights, topics @ topics.T, np.ascontiguousarray((X @ topics.T).T))
        _update_factor(topics, weights @ weights.T, np.ascontiguousarray((X.T @ weights.T).T))
    return topics.astype(float)


def _update_factor(factor: Array, gram: Array, products: Array) -> None:
    """Run one sweep of coordinate descent on ½·tr(FᵀGF) − tr(PᵀF) over the rows of F ≥ 0, in place."""
    for k in np.flatnonzero(gram.diagonal()):
        np.maximum(factor[k] + (products[k] - gram[k] @ factor) / gram[k, k], 0, out=factor[k])
