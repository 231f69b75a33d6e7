"""Steps common to all reductions: selecting and scaling the rows, checking arguments and reporting features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from zlib import crc32

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset, hash_rows
from regdsl.data.standardization import compute_column_scales
from regdsl.data.survival import compute_numeric_targets
from regdsl.language.parameter_types import is_integer
from regdsl.model.terms import FeatureMap, Nonlinear, Subspace
from regdsl.structure.reductions.kernels import KernelFeatures
from regdsl.structure.reductions.nonlinear import Rescaled
from regdsl.structure.reductions.weighted_design import WeightedDesign
from regdsl.vocabulary.context import BuildContext
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, divide_safely, to_dense
from regdsl_solvers.common.errors import require_memory

_LISTED_FEATURE_COUNT = 10
# Rows whose hashes differ by less than this fraction of the hashes' range are duplicates.
_DUPLICATE_TOLERANCE = 1e-11


def get_seed(context: BuildContext) -> int:
    return int(context.spec.options["seed"]) % 2**32


def select_weighted_rows(context: BuildContext) -> Dataset:
    """Return the training rows of positive weight, each with the total weight of its known targets."""
    data = replace(context.data, weights=context.data.row_weights)
    return data if data.weights.all() else data.take(np.flatnonzero(data.weights))


def impute_targets(data: Dataset) -> Array:
    """Return Y with each NaN replaced by its column's mean."""
    Y = compute_numeric_targets(data)
    return np.where(np.isnan(Y), _compute_known_mean(Y, data.weights), Y)


def create_output_targets(context: BuildContext) -> WeightedDesign:
    """Return the targets of supervised reductions: one column per output, known in the rows of its task."""
    data = select_weighted_rows(context)
    output_count = len(data.target.outputs)
    require_memory(32.0 * len(data.Y) * output_count, f"the targets of {output_count:,} outputs")
    Y = compute_numeric_targets(data)
    if data.task is not None:
        in_task = data.task[:, None] == np.arange(data.target.task_count)
        Y = np.where(in_task[:, None], Y[:, :, None], np.nan).reshape(len(Y), output_count)
    # A row's weight is the sum over its known targets, so divide it among them.
    known_counts = np.count_nonzero(~np.isnan(Y), axis=1)
    mean = _compute_known_mean(Y, data.weights / known_counts)
    return WeightedDesign.from_rows(np.nan_to_num(Y - mean) / known_counts[:, None], data.weights)


def _compute_known_mean(Y: Array, weights: Array) -> Array:
    return divide_safely(weights @ np.nan_to_num(Y), weights @ ~np.isnan(Y))


def check_original_columns(context: BuildContext) -> None:
    """Raise if a nonlinear kernel has replaced X's columns."""
    if isinstance(context.kernel, KernelFeatures):
        raise Error("this reduction reads X's columns, which a kernel replaces; use pca, pls, discriminant or lpp")


def check_dimension(context: BuildContext, count: int) -> None:
    if count > context.size and not isinstance(context.kernel, KernelFeatures):
        raise Error(f"{context.size:,} features cannot be reduced to {count:,}")


def check_unlabeled_width(context: BuildContext, U: AnyMatrix) -> None:
    width = len(context.kernel.kernel.spread) if isinstance(context.kernel, KernelFeatures) else context.size
    if U.shape[1] != width:
        raise Error(f"the unlabelled rows have {U.shape[1]:,} features, but the data has {width:,}")


def resolve_views(context: BuildContext, views: Sequence[Any]) -> list[Index]:
    """Return the column indices of each view, from column counts or from lists of features."""
    if all(np.ndim(view) == 1 for view in views):
        indices = [context.resolve_columns(view) for view in views]
        if len(np.unique(all_indices := np.concatenate(indices))) < len(all_indices):
            raise Error("a feature may be in one view only, and only once")
        return indices
    context.check_width(int(sum(views)), "the sum of the views")
    return np.split(np.arange(context.size), np.cumsum(views, dtype=int)[:-1])


def is_views(value: Any) -> bool:
    def is_view(view: Any) -> bool:
        return isinstance(view, tuple) and len(view) > 0

    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = tuple(value.tolist())
    if not isinstance(value, tuple) or len(value) < 2:
        return False
    return all(is_integer(view, 1) for view in value) or all(map(is_view, value))


def learn_subspace(
    context: BuildContext,
    count: int,
    find_directions: Callable[[WeightedDesign], Array],
    on: AnyMatrix | None = None,
    views: Sequence[Index] = (),
    *,
    uses_labels: bool = False,
    merge_duplicates: bool = False,
) -> Subspace:
    """Return the span of `find_directions` on the unlabeled rows `on`, or else on the training rows.

    Under `standardize` it receives standardized columns, and its result is converted to the user's units.
    """
    check_dimension(context, count)
    standardize = context.scale is not None and context.spec.options["standardize"]

    def learn() -> tuple[Array, list[list[int]]]:
        if on is None:
            data = select_weighted_rows(context)
            X, weights = data.X, data.weights
            scales = context.scale
        else:
            require_memory(
                0 if context.kernel is None else 16.0 * on.shape[0] * context.size, "mapping the unlabelled rows"
            )
            X = on if context.kernel is None else context.kernel(on)
            weights = np.ones(on.shape[0])
            unlabeled = replace(context.data, X=X, Y=np.zeros((len(weights), 1)), weights=weights)
            scales = compute_column_scales(unlabeled, standardize)
        if merge_duplicates:
            X, weights = _merge_duplicate_rows(X, weights)
        directions = find_directions(WeightedDesign.from_rows(X, weights, scales))
        return _orthonormalize(directions if scales is None else directions / scales), find_strongest_columns(
            directions
        )

    if on is not None:
        check_unlabeled_width(context, on)
    if on is None or uses_labels or context.kernel is not None:
        directions, strongest = learn()
    else:  # views given by name may resolve to other columns in another fit
        directions, strongest = context.memoize(learn, standardize, *(crc32(view.tobytes()) for view in views))
    return Subspace(
        directions,
        {} if isinstance(context.kernel, KernelFeatures) else describe_strongest_features(context, strongest),
    )


def _merge_duplicate_rows(X: AnyMatrix, weights: Array) -> tuple[AnyMatrix, Array]:
    """Return the distinct rows and their total weights. A kernel's feature map may round duplicates differently."""
    hashes = hash_rows(X)
    order = np.argsort(hashes)
    starts = np.flatnonzero(np.diff(hashes[order], prepend=-np.inf) > _DUPLICATE_TOLERANCE * np.ptp(hashes))
    first = np.minimum.reduceat(order, starts)
    totals = np.add.reduceat(weights[order], starts)
    return X[np.sort(first)], totals[np.argsort(first)]


def _orthonormalize(directions: Array) -> Array:
    """Return orthonormal rows whose first k span the first k `directions`, for every k."""
    basis, triangle = np.linalg.qr(directions.T)
    return np.ascontiguousarray((basis * np.copysign(1, triangle.diagonal())).T)


def find_strongest_columns(directions: Array) -> list[list[int]]:
    """Return the indices of each direction's largest absolute weights, in decreasing order."""
    strongest = []
    for magnitudes in np.abs(directions):
        top = np.sort(
            np.argpartition(-magnitudes, min(_LISTED_FEATURE_COUNT, len(magnitudes)) - 1)[:_LISTED_FEATURE_COUNT]
        )
        top = top[np.argsort(-magnitudes[top], kind="stable")]
        strongest.append(top[magnitudes[top] > 0].tolist())
    return strongest


def describe_strongest_features(context: BuildContext, strongest: list[list[int]]) -> dict[str, object]:
    names = context.data.feature_names
    return {"strongest_features": [[names[k] if names else k for k in columns] for columns in strongest]}


def create_nonlinear_reduction(context: BuildContext, features: FeatureMap, structure: dict[str, object]) -> Nonlinear:
    """Scale `features` to the mean squared norm of the training rows, standardized if the spec says so."""
    data = select_weighted_rows(context)
    weights = data.weights / data.weights.sum()
    if context.scale is None:
        expected_norm = float(weights @ (data.X**2).sum(axis=1))
    else:
        expected_norm = float(WeightedDesign.from_rows(data.X, data.weights, context.scale).variances.sum())
    actual_norm = weights @ (to_dense(features(data.X)) ** 2).sum(axis=1)
    return Nonlinear(
        Rescaled(features, float(np.sqrt(divide_safely(expected_norm, actual_norm, otherwise=1.0)))), structure
    )


def check_no_kernel(context: BuildContext) -> None:
    if context.kernel is not None:
        raise Error("a nonlinear reduction does not combine with a kernel; use pca, pls, discriminant or lpp")
