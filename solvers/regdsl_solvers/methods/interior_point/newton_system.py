"""The linear system of an interior-point step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.linalg.curvature import Curvature
from regdsl_solvers.linalg.operators import Operator
from regdsl_solvers.newton.damped_newton import run_conjugate_gradients
from regdsl_solvers.newton.hessian import Hessian
from regdsl_solvers.objective.risk import LossHessian, Risk

# Relative to the data's curvature.
DAMPING = 1e-12
_CG_TOLERANCE = 1e-7
_MAX_CG_ITERATIONS = 20


class NewtonSystem(ABC):
    """The equations Σ Aₖᵀ·Δuₖ = −gradient and Δuₖ = Jₖ·(Aₖ·Δz + mismatchₖ).

    A₀ is the design, and Aₖ is `operators[k − 1]`. The arrays of A₀ have one row, over the cells.
    """

    def __init__(self, risk: Risk, operators: Sequence[Operator]) -> None:
        self.risk = risk
        self.operators = operators

    @abstractmethod
    def factorize(self, curvatures: Sequence[Curvature]) -> None:
        """Set each Jₖ."""

    @abstractmethod
    def solve(self, gradient: Array, mismatches: Sequence[Array | float]) -> tuple[Array, list[Array]]:
        """Return Δz and each Δuₖ."""


class NormalEquations(NewtonSystem):
    """Eliminates every Δuₖ, and solves for Δz by preconditioned conjugate gradients."""

    def factorize(self, curvatures: Sequence[Curvature]) -> None:
        self._curvatures = curvatures
        terms = list(zip(self.operators, curvatures[1:], strict=True))
        loss_hessian = LossHessian(curvatures[0].diagonal[0])
        self._hessian = Hessian(self.risk, loss_hessian, terms, DAMPING * self.risk.curvature_scale)
        plan = self._hessian.plan_factorization()
        self._preconditioner = plan.build() if plan else self._hessian.create_jacobi_preconditioner()

    def solve(self, gradient: Array, mismatches: Sequence[Array | float]) -> tuple[Array, list[Array]]:
        offsets = [
            curvature.apply(mismatch + 0 * curvature.diagonal)
            for curvature, mismatch in zip(self._curvatures, mismatches, strict=True)
        ]
        rhs = -gradient - self.risk.correlate(offsets[0][0])
        for operator, offset in zip(self.operators, offsets[1:], strict=True):
            rhs -= operator.adjoint(offset)
        step, _ = run_conjugate_gradients(
            self._hessian.apply, self._preconditioner, rhs, _CG_TOLERANCE, _MAX_CG_ITERATIONS
        )
        changes = [self.risk.predict(step)[None], *(operator.apply(step) for operator in self.operators)]
        parts = zip(offsets, self._curvatures, changes, strict=True)
        return step, [offset + curvature.apply(change) for offset, curvature, change in parts]
