"""Terms on coefficients that are the pixels of an image with any number of axes."""

from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.language.parameter_types import Count, Flag, is_array
from regdsl.language.registry import ParameterType, register_function
from regdsl.model.terms import Term
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.operators import resolve_shape
from regdsl_solvers.common.arrays import Index, Mask
from regdsl_solvers.linalg.operators import create_edge_differences
from regdsl_solvers.objective.atoms import L1, Groups
from regdsl_solvers.problem import Pair

_MAX_MASK_AXES = 8


def _is_mask(value: Any) -> bool:
    return any(is_array(value, ndim) for ndim in range(1, _MAX_MASK_AXES + 1))


def _convert_mask(value: Any) -> Mask:
    values = value.toarray() if sp.issparse(value) else np.asarray(value)
    if (is_invalid := ~np.isin(values, (0, 1))).any():
        raise Error(f"mask must hold true and false, or 1 and 0, got the value {values[is_invalid][0]}")
    return values.astype(bool)


_MASK = ParameterType("a Boolean array", _is_mask, _convert_mask, symbol="M")


def _find_forward_neighbors(mask: Mask) -> tuple[Index, Index]:
    """Return each pair of a true pixel and its true successor along an axis, as indices among the true pixels."""
    indices = np.where(mask, np.cumsum(mask).reshape(mask.shape) - 1, -1)
    pixels = np.concatenate([np.delete(indices, -1, axis).ravel() for axis in range(mask.ndim)])
    successors = np.concatenate([np.delete(indices, 0, axis).ravel() for axis in range(mask.ndim)])
    edges = np.flatnonzero((pixels >= 0) & (successors >= 0))
    edges = edges[np.argsort(pixels[edges], kind="stable")]
    return pixels[edges], successors[edges]


@register_function("term", formula="Σ over pixels of ‖∇w‖", layout="axes", relates_features=True)
def total_variation(
    context: BuildContext, *sizes: Count, mask: Annotated[Mask, _MASK] | None = None, isotropic: Flag = False
) -> Term:
    """Total variation, for an image of constant regions: the 1-norm, or if `isotropic` the 2-norm, of each pixel's
    forward differences ∇w to the neighbours that exist.

    Parameters
    ----------
    *sizes : int
        The shape of the row-major image. By default it is that of `mask`, or of the array that `denoise` is given, or
        else one axis of all coefficients.
    mask : Boolean array, optional
        The features are its true pixels, in row-major order.
    isotropic : bool, default false
        Whether an edge costs the same in every direction. Otherwise edges along the axes are preferred.
    """
    structure = {} if mask is None else {"mask": mask}
    if mask is None:
        pixel_mask = np.ones(resolve_shape(context, sizes), dtype=bool)
    elif sizes and sizes != mask.shape:
        raise Error(f"mask has the shape {mask.shape}, but the sizes are {sizes}")
    else:
        context.check_width(int(np.count_nonzero(mask)), "the true part of the mask")
        pixel_mask = mask
    pixels, successors = _find_forward_neighbors(pixel_mask)
    differences = create_edge_differences(successors, pixels, np.ones(len(pixels)), context.size)
    group_pixels, group_ids = np.unique(pixels, return_inverse=True)
    has_groups = isotropic and len(group_pixels) < len(pixels)
    atom = Groups(group_ids, np.ones(len(group_pixels))) if has_groups else L1()
    return Term((Pair(atom, differences),) if len(pixels) else (), structure=lambda W: structure)
