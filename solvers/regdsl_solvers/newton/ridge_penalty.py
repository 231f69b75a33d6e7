"""Recognizes penalties that are a multiple of the squared norm of some coefficients."""

import numpy as np

from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.problem import Problem


def find_common_selection(problem: Problem) -> Select | None:
    """Return the operator of the pairs if they all select the same distinct columns, else None."""
    block = problem.pairs[0].operator if problem.pairs else None
    if not isinstance(block, Select) or not block.is_distinct:
        return None
    for pair in problem.pairs[1:]:
        if not (isinstance(pair.operator, Select) and np.array_equal(pair.operator.indices, block.indices)):
            return None
    return block


def find_ridge_strength(problem: Problem) -> float | None:
    """Return λ if the penalty is λ/2·‖w‖², where w is every coefficient but the intercept. Otherwise return None."""
    block = find_common_selection(problem)
    intercept = problem.risk.intercept
    if block is None or block.shape[0] != problem.shape[1] - (intercept is not None):
        return None
    if intercept is not None and intercept in block.indices:
        return None
    strength = 0.0
    for atom in problem.atoms:
        if not isinstance(atom, Quadratic) or atom.coupling is not None or not atom.is_rotation_invariant:
            return None
        strength += float(atom.weights)
    return strength if strength > 0 else None
