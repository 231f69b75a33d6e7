"""The inner loop of mean-field decoding, in its own module so that Numba is imported only when needed."""

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.kernels.jit import compile_kernel

# The predictions of saved models depend on these constants.
_MAX_SWEEPS = 200
# An update that would change no other label's log-odds by this much is skipped.
_TOLERANCE = 1e-3
# Early sweeps are damped. Otherwise the order of the labels would decide between modes of similar probability.
_INITIAL_MAX_STEP = 0.03
_MAX_STEP_GROWTH = 1.4


@compile_kernel
def update_marginals(log_odds: Array, probabilities: Array, coupling: Array, max_coupling: Array) -> None:
    """Minimize KL(Q‖P) for each row by coordinate descent, in place.

    `log_odds` must equal fields + probabilities·coupling. `max_coupling` is each label's largest absolute coupling.
    """
    label_count = len(coupling)
    for row in range(len(log_odds)):
        row_log_odds, row_probabilities = log_odds[row], probabilities[row]
        max_step = _INITIAL_MAX_STEP
        for _ in range(_MAX_SWEEPS):
            has_changed = False
            for j in range(label_count):
                step = 1 / (1 + np.exp(-row_log_odds[j])) - row_probabilities[j]
                if abs(step) * max_coupling[j] > _TOLERANCE:
                    has_changed = True
                    step = min(max(step, -max_step), max_step)
                    row_probabilities[j] += step
                    for k in range(label_count):
                        row_log_odds[k] += step * coupling[j, k]
            if not has_changed:
                break
            max_step *= _MAX_STEP_GROWTH
