"""The baseline hazard of a survival model."""

from dataclasses import dataclass

import numpy as np

from regdsl.common.records import stored
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.objective.losses.numerics import clipped_exp

RISK_QUANTILES = (0.1, 0.5, 0.9)


@stored("baseline_hazard")
@dataclass(frozen=True, eq=False)
class BaselineHazard:
    """The cumulative hazard at the linear predictor 0: a step function that rises at each of the increasing `times`."""

    times: Array
    log_cumulative_hazards: Array
    # The training rows' linear predictors at `RISK_QUANTILES`.
    margin_quantiles: Array

    @property
    def survival(self) -> Array:
        """The baseline survival probability at each of `times`."""
        return np.asarray(self.compute_survival(np.zeros(1), self.times)[0])

    def compute_survival(self, margins: Array, times: Array) -> Array:
        """Return the probability of no event up to and including each time, in the shape (margins, times)."""
        log_hazards = np.r_[-np.inf, self.log_cumulative_hazards][np.searchsorted(self.times, times, side="right")]
        return np.exp(-clipped_exp(margins[:, None] + log_hazards))
