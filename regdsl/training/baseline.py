"""Estimates the baseline hazards of a fitted Cox model."""

import numpy as np

from regdsl.data.survival import MIN_TIME
from regdsl.model.baseline import RISK_QUANTILES, BaselineHazard
from regdsl.model.predictor import Predictor
from regdsl.training.compiler import CompiledSpec
from regdsl_solvers.objective.losses.cox import WeightedCoxLoss


def estimate_baselines(compiled: CompiledSpec, predictor: Predictor) -> tuple[BaselineHazard, ...]:
    """Return each output's Breslow estimator, with Efron's correction if the loss has it. It is 0 without events."""
    data = compiled.inputs
    margins = predictor.compute_margins(data.X, data.task)[data.row_weights > 0]
    loss = compiled.observations.weighted_loss
    assert isinstance(loss, WeightedCoxLoss)
    baselines = [BaselineHazard(np.zeros(0), np.zeros(0), np.zeros(len(RISK_QUANTILES)))] * len(predictor.coef)
    predictions = compiled.observations.arrange_cells(margins)
    for output, cells, likelihood in loss.iter_likelihoods(predictions):
        times = likelihood.sets.event_times[::-1]
        times = np.where(times > MIN_TIME, times, 0.0)
        quantiles = np.quantile(predictions[cells], RISK_QUANTILES)
        baselines[output] = BaselineHazard(times, likelihood.compute_log_cumulative_hazards(), quantiles)
    return tuple(baselines)
