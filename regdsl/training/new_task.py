"""Fits one more task under the prior that a multi-task model implies."""

from dataclasses import replace

import numpy as np

from regdsl.common.errors import ConvergenceWarning, warn
from regdsl.data.dataset import Dataset
from regdsl.language.nodes import Call
from regdsl.language.spec import Spec
from regdsl.model.predictor import Predictor
from regdsl.structure.task_prior import TaskPrior
from regdsl.training.trainer import Settings, Trainer
from regdsl_solvers.common.arrays import to_dense
from regdsl_solvers.common.errors import require_memory

_BYTES_PER_ENTRY = 48.0
# Relative to the rows' mean squared norm. It keeps the solution unique if the known tasks were fitted exactly.
_MIN_PRECISION = 1e-10


def fit_new_task(spec: Spec, predictor: Predictor, data: Dataset, precision: float) -> Predictor:
    """Return the posterior mode for the rows `data`, as a model without tasks.

    `spec` has the loss, and neither a penalty nor an intercept. `precision` multiplies the prior's negative logarithm.
    """
    row_count = len(data.Y)
    blocks = [predictor.coef, *(coef for _, coef in predictor.extras)]
    W = np.hstack(blocks)
    require_memory(_BYTES_PER_ENTRY * row_count * W.shape[1], f"a new task of {row_count:,} rows")
    encoded = predictor.encode(data.X)
    mapped = encoded if predictor.kernel is None else predictor.kernel(encoded)
    features = np.hstack([to_dense(mapped), *(to_dense(feature_map(encoded)) for feature_map, _ in predictor.extras)])
    # An intercept is taken at the mean of the new rows, so that the prior does not depend on the features' origin.
    center = np.average(features, axis=0, weights=data.weights) * predictor.intercept.any()
    features = np.column_stack([features - center, np.ones(row_count)])
    W = np.column_stack([W, predictor.intercept + W @ center])
    prior = TaskPrior.from_tasks(W.reshape(*predictor.trained_mask.shape, -1), predictor.trained_mask)

    target = replace(data.target, tasks=None)
    offset = features @ prior.means.T + (0.0 if data.offset is None else data.offset)
    Z = prior.transform_rows(features)
    precision = max(precision, _MIN_PRECISION * float(np.sum(Z**2)) / row_count) or 1.0
    spec = spec.penalty(precision / row_count * Call("l2"))
    settings = Settings("native")
    trained = Trainer(spec, replace(data, X=Z, target=target, offset=offset), settings).fit()
    if not trained.result.converged:
        warn(f"the fit of a new task did not converge: {trained.result.termination.explanation}", ConvergenceWarning)
    whitened, _ = trained.complete_predictor(spec, settings)
    solution = prior.means + prior.expand(whitened.coef)
    coef, *extra_coefs, intercept = np.hsplit(solution, np.cumsum([block.shape[1] for block in blocks]))
    return replace(
        predictor,
        target=target,
        coef=coef,
        intercept=intercept[:, 0] - solution[:, :-1] @ center,
        extras=tuple((feature_map, each) for (feature_map, _), each in zip(predictor.extras, extra_coefs, strict=True)),
        empty_outputs=(),
        baselines=whitened.baselines,
    )
