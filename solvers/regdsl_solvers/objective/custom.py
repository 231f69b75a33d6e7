"""The atom for a user's own penalty, which is known only by its value and its prox."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask, draw_signs
from regdsl_solvers.common.errors import Error
from regdsl_solvers.linalg.curvature import Curvature, ImplicitCurvature
from regdsl_solvers.objective.atoms import Atom

if TYPE_CHECKING:
    import cvxpy as cp

_PROBE_COUNT = 8
# Relative to the image's largest entry: the least assumed displacement of the prox, and the step that tests the domain.
_MIN_DISPLACEMENT = 1e-4
_DOMAIN_PERTURBATION = 1e-6


class UserPenalty(Protocol):
    """A convex function of one output's coefficients, or of all of W if it sets `joins_outputs = True`."""

    def value(self, w: Any, /) -> Any: ...

    def prox(self, w: Any, step: float, /) -> Any:
        """Return the u that minimizes step·value(u) + ½‖u − w‖²."""


@dataclass(frozen=True, eq=False)
class Custom(Atom):
    """strength·penalty. The penalty receives copies, so it may modify its argument. Its results are validated."""

    penalty: UserPenalty
    strength: float = 1.0
    certifiable = False

    @property
    def joins_outputs(self) -> bool:
        return bool(getattr(self.penalty, "joins_outputs", False))

    def _copy_arguments(self, image: Array) -> Array:
        return np.array(image[None] if self.joins_outputs else image, dtype=float)

    def value(self, image: Array) -> float:
        values = [np.asarray(self.penalty.value(argument)) for argument in self._copy_arguments(image)]
        for value in values:
            if value.size != 1 or value.dtype.kind not in "iuf" or not value > -np.inf:
                raise Error(f"{type(self.penalty).__name__}.value must return one number, got {value}")
        return self.strength * sum(float(value.item()) for value in values)

    def prox(self, image: Array, step: Array | float) -> Array:
        arguments = self._copy_arguments(image)
        name = type(self.penalty).__name__
        for argument in arguments:
            result = np.asarray(self.penalty.prox(argument, self.strength * float(step)))
            if result.shape != argument.shape or result.dtype.kind not in "iuf":
                raise Error(f"{name}.prox must return numbers in the shape of w, {argument.shape}; got {result.shape}")
            argument[...] = result
        if not np.isfinite(arguments).all():
            raise Error(f"{name}.prox returned NaN or infinity")
        return arguments.reshape(image.shape)

    def compute_envelope_hessian(self, image: Array, step: Array | float) -> Curvature:
        """Estimate the Jacobian by central differences of the prox."""
        size = np.abs(image).max() or 1.0
        rounding = np.finfo(float).eps * size
        # The prox's displacement approximates the distance between its breakpoints.
        displacement = np.abs(image - self.prox(image, step)).max() or size
        spacing = np.sqrt(rounding * max(displacement, _MIN_DISPLACEMENT * size))
        noise = 10 * rounding / spacing

        def apply_jacobian(change: Array) -> Array:
            """Return (I − J)·change, where J is the Jacobian of the prox."""
            length = spacing / (np.abs(change).max() or 1.0)
            difference = self.prox(image + length * change, step) - self.prox(image - length * change, step)
            return np.asarray(change - difference / (2 * length))

        # Hutchinson's estimator of the diagonal. If all probes agree, the Jacobian is diagonal.
        signs = draw_signs(_PROBE_COUNT, *image.shape)
        estimates = np.array([probe * apply_jacobian(probe) for probe in signs])
        diagonal = np.clip(estimates.mean(axis=0), 0, 1)
        if np.ptp(estimates, axis=0).max() <= noise:
            return Curvature(diagonal * (diagonal > noise) / step)
        # Adding noise·I keeps the operator positive definite, which conjugate gradients require.
        return ImplicitCurvature(
            (diagonal + noise) / step, lambda change: (apply_jacobian(change) + noise * change) / step
        )

    def find_active_entries(self, image: Array) -> Mask:
        """Return the zeros, or all entries if `image` is on the boundary of the penalty's domain."""
        perturbation = (
            _DOMAIN_PERTURBATION * (np.abs(image).max() or 1.0) * np.random.default_rng(0).standard_normal(image.shape)
        )
        is_on_boundary = self.value(image + perturbation) + self.value(image - perturbation) == np.inf
        return np.ones(image.shape, dtype=bool) if is_on_boundary else np.equal(image, 0)

    def conjugate(self, dual: Array) -> float:
        """The conjugate is unknown. Infinity is the only upper bound, and certifies nothing."""
        return np.inf

    def gauge(self, dual: Array) -> float:
        return 0.0

    def get_penalized_mask(self, width: int) -> Mask:
        return np.ones(width, dtype=bool)

    def with_strength(self, strength: float) -> Self:
        return replace(self, strength=strength * self.strength)

    def to_cvxpy(self, image: cp.Expression, unit: float) -> NoReturn:
        raise Error("a term of your own has no CVXPY form")
