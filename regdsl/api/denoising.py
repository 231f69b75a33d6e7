"""Fits a spec to a signal or an image itself, with one coefficient per point."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.api.fitting import fit
from regdsl.api.results import Fit
from regdsl.common.errors import Error
from regdsl.common.predicates import check_in_memory
from regdsl.data.target import convert_to_float
from regdsl.language.shapes import with_default_shape
from regdsl.language.spec import Spec
from regdsl.training.binding import get_loss_name
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.objective.losses import get_loss_type


def denoise(spec: Spec, y: Any, *, sample_weight: Any = None, offset: Any = None, **arguments: Any) -> Fit:
    """Fit a spec with the identity matrix as X and no intercept, so that each point of `y` has its own coefficient.

    Cross-validation leaves points out, and the penalty fills them in, as it does unknown points. An operator or term
    without sizes, such as `total_variation` or `dct`, takes the shape of `y`.

    Parameters
    ----------
    spec : Spec
        Its loss must take numbers.
    y : array-like of any shape
        The noisy values. NaN is unknown.
    sample_weight, offset : array-like, optional
        They broadcast to the shape of `y`.
    **arguments
        `cv`, `solver`, `tol`, `n_jobs` or `time_limit`, as in `fit`. `cv` indexes the points in row-major order.

    Returns
    -------
    Fit
        `structure["denoised"]` has the fitted values in the shape and on the scale of `y`, and `coef` has the linear
        predictor in row-major order. `plot()` draws the data and the fit.
    """
    loss_name = get_loss_name(spec)
    loss_type = get_loss_type(loss_name)
    if loss_type.classifies or loss_type.is_survival:
        raise Error(f"denoise takes a loss of numbers, such as squared or binomial, got the {loss_name} loss")
    if spec.options["intercept"] and "intercept" in spec.given_options:
        raise Error("denoise fits no intercept; remove 'option intercept=true'")
    check_in_memory(y, sample_weight, offset)
    observed = convert_to_float(y, "y").copy()
    if observed.ndim == 0 or observed.size == 0:
        raise Error(f"y must be an array with at least one value, got the shape {observed.shape}")
    weights = _flatten(sample_weight, observed.shape, "sample_weight")
    offset = _flatten(offset, observed.shape, "offset")
    spec = spec.option(intercept=False)
    if observed.ndim > 1:
        spec = with_default_shape(spec, observed.shape)
    identity = sp.eye_array(observed.size, format="csr")
    model = fit(spec, identity, observed.ravel(), sample_weight=weights, offset=offset, **arguments)
    denoised = model.predict(identity, offset=offset).reshape(observed.shape)
    return replace(model, structure={**model.structure, "observed": observed, "denoised": denoised})


def _flatten(values: Any, shape: tuple[int, ...], name: str) -> Array | None:
    if values is None:
        return None
    array = convert_to_float(values, name)
    try:
        return np.broadcast_to(array, shape).ravel()
    except ValueError:
        raise Error(f"{name} must broadcast to the shape of y, {shape}, got the shape {array.shape}") from None
