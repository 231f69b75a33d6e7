"""Estimates one side of a matrix-normal prior from samples of it: the rows, or the columns, of a whitened W.

Only Ω ⊗ Σ is identified, and from one W the likelihood has no maximum. So each scatter matrix is scaled to a mean
diagonal of 1 and shrunk towards the identity.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from regdsl.common.records import stored
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.linalg.operators import Factored, Invertible, SpectralScaling

if TYPE_CHECKING:
    import networkx as nx

_MIN_SHRINKAGE = 0.03
_MAX_SHRINKAGE = 0.95
_MIN_ALPHA = 0.03
# The tolerance of the graphical lasso's duality gap. A prior needs little accuracy.
_GAP_PER_VARIABLE = 1e-4
_MAX_DENSE_SIZE = 2000


@stored("factored_covariance")
@dataclass(frozen=True, eq=False)
class FactoredCovariance:
    """diag(noise) + factorsᵀ·factors, for a matrix too large to store. `numpy.asarray` forms it."""

    factors: Array
    noise: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.noise), len(self.noise)

    def diagonal(self) -> Array:
        return np.asarray(self.noise + np.sum(self.factors**2, axis=0))

    def among(self, positions: Any) -> Array:
        """Return the covariance of the variables at the distinct `positions`."""
        factors = self.factors[:, positions]
        return np.asarray(factors.T @ factors + np.diag(self.noise[positions]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.among(slice(None)), dtype=dtype)


@dataclass(frozen=True)
class CovarianceEstimator:
    """Learns a covariance. If `sparse`, `alpha` is the graphical lasso penalty; None derives it from the data."""

    sparse: bool
    alpha: float | None = None

    def estimate(self, samples: Array, *, adaptive_shrinkage: bool) -> Estimate:
        """With `adaptive_shrinkage`, regularize in proportion to the sampling noise; otherwise minimally."""
        count, size = samples.shape
        samples = _normalize_samples(samples)
        shrinkage = compute_oas_shrinkage(samples) if adaptive_shrinkage else 0.0
        if not self.sparse:
            return DenseEstimate(samples, shrinkage)
        # The expected maximum of one variable's sample correlations if all variables are independent.
        max_null_correlation = np.sqrt(2 * np.log(size) / count)
        return SparseEstimate(samples, self.alpha or max(shrinkage * max_null_correlation, _MIN_ALPHA))


def decorrelate_tasks(W: Array) -> Array:
    """Return W whitened by an initial shrinkage estimate of the covariance between its rows."""
    samples = _normalize_samples(W.T)
    shrinkage = compute_oas_shrinkage(samples)
    if len(W) > W.shape[1]:
        # With more tasks than features, either covariance could explain W. Attribute only the common mean to tasks.
        shrinkage = max(shrinkage, 1 - float(np.sum(samples.mean(axis=1) ** 2)))
    return DenseEstimate(samples, shrinkage).whitener.apply(W.T).T


def _normalize_samples(samples: Array) -> Array:
    """Scale `samples` so that their scatter matrix has a mean diagonal of 1, unless they are all zero."""
    samples = samples / (np.abs(samples).max() or 1.0)
    return np.asarray(samples * np.sqrt(samples.shape[1] / (np.sum(samples**2) or 1.0)))


def compute_oas_shrinkage(samples: Array) -> float:
    """Return the oracle-approximating shrinkage intensity of normalized `samples` (Chen et al. 2010)."""
    count, size = samples.shape
    squared_norm = np.sum((samples @ samples.T if count < size else samples.T @ samples) ** 2)
    noise = (squared_norm + size**2) / (count + 1)
    distance = squared_norm - size
    return float(noise / max(distance, noise))


class DenseEstimate:
    """shrinkage·I plus a multiple of the scatter matrix, whose rank is at most the number of samples."""

    def __init__(self, samples: Array, shrinkage: float) -> None:
        shrinkage = min(max(shrinkage, _MIN_SHRINKAGE), _MAX_SHRINKAGE)
        axes, singular_values, _ = np.linalg.svd(samples.T, full_matrices=False)
        self._directions = np.ascontiguousarray(axes.T)
        self._shrinkage = shrinkage
        self._standard_deviations = np.sqrt(1 - shrinkage) * singular_values
        self.whitener: Invertible = SpectralScaling(
            self._directions, (self._standard_deviations**2 + shrinkage) ** -0.5, shrinkage**-0.5
        )

    @property
    def precision(self) -> Array:
        return self.whitener.apply(self.whitener.apply(np.eye(self.whitener.shape[0])))

    def describe(self, side: str, names: Sequence[Hashable], scales: Array) -> dict[str, object]:
        """Return the covariance of the first len(names) variables, each divided by its scale."""
        factors = self._standard_deviations[:, None] * self._directions[:, : len(names)] / scales
        covariance = FactoredCovariance(factors, self._shrinkage / scales**2)
        return {f"{side}_covariance": np.asarray(covariance) if len(names) <= _MAX_DENSE_SIZE else covariance}


class SparseEstimate:
    """The graphical lasso's covariance, whose inverse is sparse."""

    def __init__(self, samples: Array, alpha: float) -> None:
        from regdsl_solvers.methods.graphical_lasso import graphical_lasso

        size = samples.shape[1]
        scatter = (1 - _MIN_SHRINKAGE) * (samples.T @ samples) + _MIN_SHRINKAGE * np.eye(size)
        self.precision = graphical_lasso(scatter, alpha, tol=_GAP_PER_VARIABLE * size)

    @cached_property
    def whitener(self) -> Invertible:
        return Factored(np.linalg.cholesky(self.precision).T)

    def describe(self, side: str, names: Sequence[Hashable], scales: Array) -> dict[str, object]:
        """Return the graph and the covariance of the first len(names) variables, conditional on the others."""
        precision = self.precision[: len(names), : len(names)]
        covariance = np.linalg.inv(precision) / np.outer(scales, scales)
        return {f"{side}_covariance": (covariance + covariance.T) / 2, f"{side}_graph": _create_graph(precision, names)}


Estimate = DenseEstimate | SparseEstimate


def _create_graph(precision: Array, names: Sequence[Hashable]) -> nx.Graph[Hashable]:
    """Return a graph with an edge per off-diagonal nonzero, weighted by the partial correlation."""
    import networkx as nx

    heads, tails = np.nonzero(np.triu(precision, 1))
    root_diagonal = np.sqrt(precision.diagonal())
    weights = -precision[heads, tails] / (root_diagonal[heads] * root_diagonal[tails])
    graph: nx.Graph[Hashable] = nx.empty_graph(list(names))
    ends = ([names[k] for k in end] for end in (heads.tolist(), tails.tolist()))
    graph.add_weighted_edges_from(zip(*ends, weights.tolist(), strict=True))
    return graph
