"""Anderson acceleration of a fixed-point iteration."""

import numpy as np
from scipy.linalg.lapack import dposv

from regdsl_solvers.common.arrays import Array, dot

_MEMORY = 10
# Relative to the diagonal of the least-squares problem's Gram matrix.
_REGULARIZATION = 1e-8
# An extrapolated point is rejected if its squared residual exceeds the previous one by this factor.
_MAX_RESIDUAL_GROWTH = 2.0


class AndersonAcceleration:
    """Type-II Anderson acceleration of x ← F(x), which takes the plain step if an extrapolation raises the residual.

    Reference: Walker and Ni (2011), Anderson acceleration for fixed-point iterations.
    """

    def __init__(self, state_size: int, residual_size: int) -> None:
        self._state_changes = np.empty((_MEMORY, state_size))
        self._residual_changes = np.empty((_MEMORY, residual_size))
        self._gram = np.empty((_MEMORY, _MEMORY))
        self._products = np.zeros(_MEMORY)
        self.reset()

    def reset(self) -> None:
        """Discard the history. It is invalid once F changes."""
        self._count = 0
        self._previous: tuple[Array, Array, float] | None = None

    def extrapolate(self, mapped: Array, residual: Array) -> Array:
        """Return the next x, given `mapped` = F(x) and a `residual` that is linear in F(x) − x."""
        squared_norm = dot(residual, residual)
        previous = self._previous
        self._previous = mapped, residual, squared_norm
        if previous is None:
            return mapped
        previous_mapped, previous_residual, previous_squared_norm = previous
        if self._count and not squared_norm <= _MAX_RESIDUAL_GROWTH * previous_squared_norm:
            self.reset()
            return previous_mapped
        slot = self._count % _MEMORY
        self._count += 1
        size = min(self._count, _MEMORY)
        np.subtract(mapped, previous_mapped, out=self._state_changes[slot])
        change = np.subtract(residual, previous_residual, out=self._residual_changes[slot])
        row = self._residual_changes[:size] @ change
        self._products[:size] += row
        self._products[slot] = dot(change, residual)
        row[slot] *= 1 + _REGULARIZATION
        self._gram[slot, :size] = self._gram[:size, slot] = row
        _, weights, status = dposv(self._gram[:size, :size], self._products[:size])
        if status:
            self._count = 0
            return mapped
        return np.asarray(mapped - weights @ self._state_changes[:size])
