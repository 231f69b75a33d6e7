"""The kernels: each learns a feature map from the training rows."""

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.standardization import compute_column_scales
from regdsl.language.labeled_inputs import UNLABELED
from regdsl.language.nodes import Call, unwrap_value, walk_nodes
from regdsl.language.parameter_types import Count, NonNegative, Positive
from regdsl.language.registry import REGISTRY, register_function
from regdsl.structure.reductions.kernels import Kernel, KernelFeatures, ScaledColumns
from regdsl.structure.reductions.weighted_design import WeightedDesign
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.reductions import learning
from regdsl_solvers.common.arrays import AnyMatrix, Array, to_dense
from regdsl_solvers.common.errors import require_memory

_MAX_LANDMARKS = 10_000


@register_function("kernel")
def linear(context: BuildContext) -> ScaledColumns:
    """x·z: the features themselves."""
    return ScaledColumns(_compute_scales(context))


@register_function("kernel")
def rbf(context: BuildContext, gamma: Positive | None = None, nystrom: Count | None = None) -> KernelFeatures:
    """The Gaussian kernel exp(−gamma·‖x − z‖²).

    Parameters
    ----------
    gamma : float, optional
        The inverse squared bandwidth; by default 1 / the total variance of the features.
    nystrom : int, optional
        The number of rows to sample for a Nyström approximation; by default all rows are used.
    """
    mean, scales, variance = _compute_moments(context)
    return _create_feature_map(context, Kernel(mean, scales, gamma or 1 / (variance or 1)), nystrom)


@register_function("kernel")
def poly(
    context: BuildContext,
    degree: Count = 3,
    gamma: Positive | None = None,
    coef0: NonNegative = 1,
    nystrom: Count | None = None,
) -> KernelFeatures:
    """The polynomial kernel (gamma·x·z + coef0)^degree.

    Parameters
    ----------
    degree : int
        The degree of the polynomial.
    gamma : float, optional
        The scale of the inner product; by default 1 / the mean of ‖x‖².
    coef0 : float
        The constant term.
    nystrom : int, optional
        The number of rows to sample for a Nyström approximation; by default all rows are used.
    """
    mean, scales, variance = _compute_moments(context)
    center = mean if context.spec.options["standardize"] in (True, "numeric") else np.zeros(context.size)
    squared_norm = variance + float((mean - center) @ (mean - center))
    return _create_feature_map(
        context, Kernel(center, scales, gamma or 1 / (squared_norm or 1), degree, coef0), nystrom
    )


def _compute_scales(context: BuildContext) -> Array:
    scales = compute_column_scales(context.data, context.spec.options["standardize"])
    return np.ones(context.size) if scales is None else scales


def _compute_moments(context: BuildContext) -> tuple[Array, Array, float]:
    """Return the column means, the column scales, and the total variance after scaling."""
    data = learning.select_weighted_rows(context)
    scales = _compute_scales(context)
    variance = float(WeightedDesign.from_rows(data.X, data.weights, scales).variances.sum())
    return np.asarray(data.weights / data.weights.sum() @ data.X), scales, variance


def _create_feature_map(context: BuildContext, kernel: Kernel, nystrom: int | None) -> KernelFeatures:
    """Return a feature map whose landmarks are the training rows and the unlabeled rows of the spec's reductions."""
    parts = [learning.select_weighted_rows(context).X, *_collect_unlabeled_rows(context)]
    row_count = sum(part.shape[0] for part in parts)
    landmark_count = min(nystrom or row_count, row_count)
    if landmark_count > _MAX_LANDMARKS:
        raise Error(
            f"a kernel keeps {_MAX_LANDMARKS:,} rows at most, not {landmark_count:,}; keep a sample with nystrom=1000"
        )
    require_memory(
        24.0 * landmark_count * (landmark_count + len(context.data.Y)),
        f"a kernel on {landmark_count:,} rows (nystrom= keeps fewer)",
    )
    if sp.issparse(context.data.X):
        rows = sp.vstack([sp.csr_array(part) for part in parts], format="csr")
    else:
        rows = np.vstack([to_dense(part) for part in parts])
    if landmark_count < row_count:
        rows = rows[np.random.default_rng(learning.get_seed(context)).choice(row_count, landmark_count, replace=False)]
    return KernelFeatures.from_landmarks(kernel, rows)


def _collect_unlabeled_rows(context: BuildContext) -> list[AnyMatrix]:
    """Return the distinct `on=` arguments of the spec's reductions."""
    rows_by_id = {}
    for statement in (*(penalty.term for penalty in context.spec.penalties), *context.spec.requirements):
        for call in walk_nodes(statement):
            if isinstance(call, Call) and call.name in REGISTRY["reduction"]:
                argument = unwrap_value(REGISTRY["reduction"][call.name].bind(call).get("on"))
                if argument is not None:
                    rows_by_id[id(argument)] = U = context.build(argument, UNLABELED)
                    learning.check_unlabeled_width(context, U)
    return list(rows_by_id.values())
