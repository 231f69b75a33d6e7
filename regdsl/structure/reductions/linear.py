"""Linear reductions of centered rows.

Each returns linearly independent directions as rows, the most important first: `count` of them, or fewer if the rank
of the data is lower.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from regdsl.structure.reductions.ridge import solve_ridge
from regdsl.structure.reductions.weighted_design import WeightedDesign, compute_leading_eigenvectors, normalize_rows
from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.common.errors import require_memory

# Methods that solve a dense eigenproblem work within this many principal axes, of the rows or of each view.
_MAX_AXES = 200
_RANK_TOLERANCE = 1e-10
# Features whose loadings agree to this many decimals are duplicates for k-means.
_DUPLICATE_DECIMALS = 6
_KMEANS_RESTARTS = 3


def compute_pls(rows: WeightedDesign, targets: WeightedDesign, count: int) -> Array:
    """PLS2: each direction has the largest covariance with the targets' residual after the earlier ones."""
    count = min(count, rows.shape[0], int(np.count_nonzero(rows.variances)))
    directions, scores = np.zeros((count, rows.shape[1])), np.zeros((count, rows.shape[0]))
    covariance = rows.adjoint(targets.design.matrix.T * targets.root_weights).T
    tolerance = _RANK_TOLERANCE * np.linalg.norm(covariance)
    for k in range(count):
        axes, singular_values, _ = np.linalg.svd(covariance, full_matrices=False)
        if singular_values[0] <= tolerance:
            return directions[:k]
        directions[k] = axes[:, 0]
        score = rows.apply(directions[[k]])[0]
        for _ in range(2):  # Gram-Schmidt with reorthogonalization
            score -= (scores @ score) @ scores
        scores[k] = score / np.linalg.norm(score)
        covariance -= np.outer(rows.adjoint(scores[[k]]), targets.adjoint(scores[[k]]))
    return directions


def compute_lda(rows: WeightedDesign, labels: WeightedDesign, count: int, ridge: float) -> Array:
    """Fisher's discriminant directions, from a ridge regression of the whitened class indicators on the rows."""
    variances, axes = labels.compute_principal_axes(labels.shape[1])
    whitened = labels.design.apply(axes / np.sqrt(variances)[:, None])
    coefficients = solve_ridge(rows, whitened.T, ridge / rows.shape[1]).T
    explained_covariance = (whitened * rows.root_weights) @ rows.apply(coefficients).T
    eigenvalues, eigenvectors = compute_leading_eigenvectors(explained_covariance, count)
    return np.asarray(eigenvectors[eigenvalues > _RANK_TOLERANCE] @ coefficients)


def compute_lpp(rows: WeightedDesign, count: int, neighbor_count: int, orthogonal: bool) -> Array:
    """Locality preserving projections (He and Niyogi 2003; if `orthogonal`, Cai et al. 2006)."""
    from scipy.linalg import eigh, null_space
    from sklearn.neighbors import kneighbors_graph

    # With as many axes as rows, any embedding could be interpolated and none would generalize.
    _, axes = rows.compute_principal_axes(max(count, min(rows.shape[0] // 2, _MAX_AXES)))
    if not len(axes):
        return axes
    points = np.ascontiguousarray(rows.design.apply(axes).T)
    adjacency = sp.csr_array(kneighbors_graph(points, min(neighbor_count, len(points) - 1)))
    adjacency = adjacency.maximum(adjacency.T) * rows.root_weights * rows.root_weights[:, None]
    degrees = adjacency.sum(axis=1)
    points -= degrees @ points / degrees.sum()
    scatter = points.T @ (degrees[:, None] * points)
    laplacian = scatter - points.T @ (adjacency @ points)
    if not orthogonal:
        return np.asarray(eigh(laplacian, scatter)[1].T[:count] @ axes)
    directions = []
    complement = np.eye(len(axes))
    for _ in range(min(count, len(axes))):
        restricted = (complement.T @ matrix @ complement for matrix in (laplacian, scatter))
        _, eigenvector = eigh(*restricted, subset_by_index=(0, 0))
        directions.append(complement @ eigenvector[:, 0])
        complement = complement @ null_space(eigenvector.T)
    return np.asarray(np.array(directions) @ axes)


def compute_multiview_cca(rows: WeightedDesign, views: Sequence[Index], count: int, ridge: float) -> Array:
    """Regularized CCA of any number of views. Each direction sums the views' canonical variates."""
    whiteners, view_scores = [], []
    for view in views:
        view_rows = rows.select_columns(view)
        variances, axes = view_rows.compute_principal_axes(max(count, _MAX_AXES))
        whiteners.append(axes / np.sqrt(variances + ridge * variances.sum() / max(len(axes), 1))[:, None])
        view_scores.append(view_rows.apply(whiteners[-1]))
    view_of_axis = np.repeat(np.arange(len(views)), [len(whitener) for whitener in whiteners])
    require_memory(32.0 * len(view_of_axis) ** 2, f"correlating {len(views):,} views")
    scores = np.vstack(view_scores)
    between_views = (scores @ scores.T) * (view_of_axis[:, None] != view_of_axis)
    eigenvalues, eigenvectors = compute_leading_eigenvectors(between_views, count)
    eigenvectors = eigenvectors[eigenvalues > _RANK_TOLERANCE]
    directions = np.zeros((len(eigenvectors), rows.shape[1]))
    for k, (view, whitener) in enumerate(zip(views, whiteners, strict=True)):
        directions[:, view] = eigenvectors[:, view_of_axis == k] @ whitener
    return directions


def cluster_features(rows: WeightedDesign, count: int, seed: int) -> Array:
    """Return the indicators of k-means clusters of correlated columns, largest first. Constant columns are in none."""
    from sklearn.cluster import KMeans

    variances, axes = rows.compute_principal_axes(_MAX_AXES)
    varying = np.flatnonzero(rows.variances > 0)
    if not len(axes):
        return axes
    loadings = normalize_rows(axes.T[varying] * np.sqrt(variances))
    count = min(count, len(np.unique(loadings.round(_DUPLICATE_DECIMALS), axis=0)))
    indicators = np.zeros((count, rows.shape[1]))
    indicators[KMeans(count, n_init=_KMEANS_RESTARTS, random_state=seed).fit_predict(loadings), varying] = 1
    return indicators[np.argsort(-indicators.sum(axis=1), kind="stable")]
