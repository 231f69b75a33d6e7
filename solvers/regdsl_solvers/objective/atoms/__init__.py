"""Atoms: the convex functions of which terms and requirements consist. Each takes a matrix with one row an output."""

from regdsl_solvers.objective.atoms.base import Atom, BallSupport, IntervalSupport, find_interval_supports
from regdsl_solvers.objective.atoms.norms import Groups, Nuclear
from regdsl_solvers.objective.atoms.piecewise_linear import L1, Box
from regdsl_solvers.objective.atoms.quadratic import Coupling, Quadratic

__all__ = [
    "L1",
    "Atom",
    "BallSupport",
    "Box",
    "Coupling",
    "Groups",
    "IntervalSupport",
    "Nuclear",
    "Quadratic",
    "find_interval_supports",
]
