"""The solvers. `routing.rules` chooses among them."""

from regdsl_solvers.methods.admm.solver import Admm
from regdsl_solvers.methods.augmented_lagrangian import AugmentedLagrangian
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.methods.conic import Conic
from regdsl_solvers.methods.cut_pursuit import CutPursuit
from regdsl_solvers.methods.dual_coordinate import DualCoordinateAscent
from regdsl_solvers.methods.fista import Fista
from regdsl_solvers.methods.interior_point.banded import BandedInteriorPoint
from regdsl_solvers.methods.interior_point.solver import InteriorPoint
from regdsl_solvers.methods.linear_constraints import LinearConstraints
from regdsl_solvers.methods.newton import Newton
from regdsl_solvers.methods.primal_dual.solver import PrimalDual
from regdsl_solvers.methods.working_set.solver import WorkingSet

# Every solver by name. A plug-in adds its own here.
SOLVERS: dict[str, Solver] = {
    solver.name: solver
    for solver in (
        Newton(),
        DualCoordinateAscent(),
        WorkingSet(),
        LinearConstraints(),
        CutPursuit(),
        Fista(),
        Admm(),
        PrimalDual(),
        InteriorPoint(),
        BandedInteriorPoint(),
        AugmentedLagrangian(),
        Conic("CLARABEL"),
        Conic("SCS"),
        Conic("OSQP"),
    )
}

__all__ = ["SOLVERS", "Conic", "Estimate", "Solver"]
