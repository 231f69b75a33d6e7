"""Rewrites: equivalent forms of a problem that are faster to solve."""

from regdsl_solvers.routing.rewrites.base import Form, Rewrite
from regdsl_solvers.routing.rewrites.change_of_variables import ChangeOfVariables
from regdsl_solvers.routing.rewrites.compression import LeastSquaresCompression
from regdsl_solvers.routing.rewrites.elimination import Elimination
from regdsl_solvers.routing.rewrites.principal_axes import PrincipalAxes
from regdsl_solvers.routing.rewrites.row_space import RowSpace
from regdsl_solvers.routing.rewrites.whitening import Whitening

__all__ = [
    "ChangeOfVariables",
    "Elimination",
    "Form",
    "LeastSquaresCompression",
    "PrincipalAxes",
    "Rewrite",
    "RowSpace",
    "Whitening",
]
