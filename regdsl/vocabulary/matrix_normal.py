"""The matrix-normal prior as a term that learns its covariances (Zhang 2011, §5)."""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.linalg

from regdsl.model.terms import Covariance, Structure, Term
from regdsl.structure.covariances import CovarianceEstimator, Estimate, decorrelate_tasks
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.terms import create_gaussian_pairs
from regdsl_solvers.common.arrays import Array, create_unit_rows
from regdsl_solvers.linalg.operators import Invertible, InvertibleProduct, Select, SpectralScaling
from regdsl_solvers.objective.atoms import Coupling, Quadratic
from regdsl_solvers.problem import Pair

# None is the identity.
Side = Covariance | CovarianceEstimator | None


def create_matrix_normal_term(
    context: BuildContext, tasks: Side, features: Side, correlation: float, intercept_scale: float
) -> Term:
    """Return the prior of the initial fit. One refinement estimates the learned covariances from that fit."""
    is_learned = isinstance(tasks, CovarianceEstimator) or isinstance(features, CovarianceEstimator)
    # A small task may contain a single class; its intercept is then finite only if the prior covers it.
    couples_intercept = is_learned and bool(context.spec.options["intercept"])
    width = context.size + 1 if couples_intercept else context.size
    atom = Quadratic()
    if isinstance(tasks, Covariance):
        atom = Quadratic(coupling=Coupling(1 / tasks.variances, tasks.directions.T))
    elif isinstance(tasks, CovarianceEstimator):
        equicorrelation = correlation + (1 - correlation) * np.eye(len(context.data.target.outputs))
        atom = Quadratic(coupling=Coupling.from_precision(np.linalg.inv(equicorrelation)))
    # Divides the intercept by its scale.
    rescaling: Invertible | None = None
    if couples_intercept and intercept_scale != 1:
        rescaling = SpectralScaling(create_unit_rows(np.array([context.size]), width), np.array([1 / intercept_scale]))
    if isinstance(features, Covariance):
        covariance = _append_intercept(features, intercept_scale) if couples_intercept else features
        pairs = create_gaussian_pairs(covariance, atom)
    else:
        pairs = (Pair(atom, rescaling or Select.all(width)),)
    term = Term(pairs, couples_intercept=couples_intercept)
    return (
        replace(term, refine=partial(_refine_term, context, term, tasks, features, rescaling)) if is_learned else term
    )


def _append_intercept(covariance: Covariance, scale: float) -> Covariance:
    """Append an independent variable whose variance is scale² times the mean of the others."""
    rank, size = covariance.directions.shape
    mean = (covariance.variances.sum() + covariance.rest * (size - rank)) / size
    directions = scipy.linalg.block_diag(covariance.directions, 1.0)
    return replace(covariance, directions=directions, variances=np.append(covariance.variances, scale**2 * mean))


def _refine_term(
    context: BuildContext, initial_term: Term, tasks: Side, features: Side, rescaling: Invertible | None, W: Array
) -> Term:
    """Estimate Σ and then Ω, each from W whitened by the other."""
    prior, *constraints = initial_term.pairs
    atom, whitener = prior.atom, prior.operator
    estimates: dict[str, Estimate] = {}
    if isinstance(features, CovarianceEstimator):
        samples = _whiten_tasks(W if rescaling is None else rescaling.apply(W), tasks)
        estimate = estimates["feature"] = features.estimate(samples, adaptive_shrinkage=True)
        whitener = estimate.whitener if rescaling is None else InvertibleProduct(estimate.whitener, rescaling)
    if isinstance(tasks, CovarianceEstimator):
        estimates["task"] = tasks.estimate(whitener.apply(W).T, adaptive_shrinkage=False)
        atom = Quadratic(coupling=Coupling.from_precision(estimates["task"].precision))
    return replace(
        initial_term,
        pairs=(Pair(atom, whitener), *constraints),
        structure=lambda _: _describe_estimates(context, estimates),
    )


def _whiten_tasks(W: Array, tasks: Side) -> Array:
    """Return W whitened by the given task covariance, or by an initial estimate of it."""
    if isinstance(tasks, Covariance):
        return tasks.directions @ W / np.sqrt(tasks.variances)[:, None]
    return W if tasks is None else decorrelate_tasks(W)


def _describe_estimates(context: BuildContext, estimates: dict[str, Estimate]) -> Structure:
    structure: dict[str, object] = {}
    outputs = context.data.target.outputs
    if "task" in estimates:
        structure |= estimates["task"].describe("task", outputs, np.ones(len(outputs)))
    if "feature" in estimates:
        scales = np.ones(context.size) if context.scale is None else context.scale
        structure |= estimates["feature"].describe("feature", context.data.feature_names or range(context.size), scales)
    return structure
