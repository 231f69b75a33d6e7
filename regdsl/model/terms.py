"""The values that the functions of the language build: terms, reductions and covariances."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from regdsl.common.records import stored
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index
from regdsl_solvers.linalg.operators import embed_operator
from regdsl_solvers.problem import Pair

_ORTHONORMALITY_TOLERANCE = 1e-12
# Singular values below this fraction of the largest count as zero.
_RANK_TOLERANCE = 1e-12

Structure = Mapping[str, object]


class FeatureMap(Protocol):
    """Maps rows to features. It must be a `stored` dataclass for the model to be saved."""

    def __call__(self, X: AnyMatrix) -> AnyMatrix: ...


@stored("column_subset")
@dataclass(frozen=True, eq=False)
class ColumnSubset:
    """A feature map of some of X's columns."""

    indices: Index
    features: FeatureMap

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        return self.features(X[:, self.indices])


@dataclass(frozen=True, eq=False)
class Term:
    """A penalty term at strength 1, or a requirement, as (atom, operator) pairs.

    The operators' input is the concatenation of the p coefficients, the term's own variables and, if
    `couples_intercept`, the intercept. `structure` and `refine` take that input, with one row per output.
    """

    pairs: tuple[Pair, ...]
    # The number of the term's own variables, if they multiply no feature.
    latent_count: int = 0
    # Alternatively, extra features computed from the user's X, each with a variable of the term's own.
    features: FeatureMap | None = None
    couples_intercept: bool = False
    # Returns the term's entries of `Fit.structure`.
    structure: Callable[[Array], Structure] | None = None
    # For learned structure: returns the term to fit next, or None once it has converged.
    refine: Callable[[Array], Term | None] | None = None
    # For requirements: returns the coefficients, in the user's units, with rounding-level violations removed.
    enforce: Callable[[Array], Array] | None = None
    # Whether the pairs are computed from the training rows or their scales, so that each fold needs its own.
    depends_on_rows: bool = False

    def embed(self, indices: Index, width: int) -> Term:
        """Return the term on `width` coefficients, of which it reads only those at `indices`."""

        def extend_indices(extra_count: int) -> Index:
            return np.concatenate([indices, np.arange(width, width + extra_count)])

        def embed_pair(pair: Pair) -> Pair:
            extra_count = pair.operator.shape[1] - len(indices)
            return Pair(pair.atom, embed_operator(pair.operator, extend_indices(extra_count), width + extra_count))

        def embed_structure(W: Array) -> Structure:
            assert self.structure is not None
            return self.structure(W[:, extend_indices(W.shape[1] - width)])

        def embed_refine(W: Array) -> Term | None:
            assert self.refine is not None
            refined = self.refine(W[:, extend_indices(W.shape[1] - width)])
            return refined and refined.embed(indices, width)

        def embed_enforce(coef: Array) -> Array:
            assert self.enforce is not None
            enforced = coef.copy()
            enforced[:, indices] = self.enforce(coef[:, indices])
            return enforced

        return replace(
            self,
            pairs=tuple(map(embed_pair, self.pairs)),
            features=self.features and ColumnSubset(indices, self.features),
            structure=self.structure and embed_structure,
            refine=self.refine and embed_refine,
            enforce=self.enforce and embed_enforce,
        )


@dataclass(frozen=True, eq=False)
class Subspace:
    """A linear reduction: orthonormal rows, in the user's units."""

    directions: Array
    structure: Structure = field(default_factory=dict)

    @classmethod
    def spanned_by(cls, rows: Array, structure: Structure | None = None) -> Subspace:
        """Return the span of `rows`, which are orthonormalized unless they are orthonormal already."""
        gram = rows @ rows.T
        if np.abs(gram - np.eye(len(rows))).max() > _ORTHONORMALITY_TOLERANCE:
            norms = np.sqrt(gram.diagonal())
            basis, singular_values, _ = np.linalg.svd(rows.T / np.where(norms > 0, norms, 1), full_matrices=False)
            rows = basis.T[singular_values > _RANK_TOLERANCE * singular_values[0]]
        return cls(np.ascontiguousarray(rows), structure or {})


@dataclass(frozen=True, eq=False)
class Nonlinear:
    """A nonlinear reduction ψ, already scaled to X's mean squared row norm."""

    features: FeatureMap
    structure: Structure = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Covariance:
    """A covariance with `variances` along the orthonormal rows of `directions`, and `rest` in their complement."""

    directions: Array
    variances: Array
    rest: float = 0.0
    structure: Structure = field(default_factory=dict)
