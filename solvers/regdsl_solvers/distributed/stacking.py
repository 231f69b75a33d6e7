"""Rewrites a problem whose loss couples the classes as one with a single output that holds class after class."""

from collections.abc import Iterable

import numpy as np

from regdsl_solvers.common.errors import Error
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.operators import Blocks, Operator, Select
from regdsl_solvers.objective.atoms import Atom
from regdsl_solvers.objective.losses import Squared
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem


def stack_problem(problem: Problem, class_count: int) -> Problem:
    """Return the stacked problem. Its risk only defines the shape, and its atoms must be set from `stack_atoms`."""
    if class_count == 1:
        return problem
    design = ExplicitDesign(np.zeros((1, class_count * problem.shape[1])))
    risk = Risk(design, Squared(), np.zeros(1), np.ones(1), np.zeros(1))
    return Problem(risk, tuple(Pair(pair.atom, _stack_operator(pair.operator, class_count)) for pair in problem.pairs))


def stack_atoms(atoms: Iterable[Atom], class_count: int) -> list[Atom]:
    return [atom if class_count == 1 else _stack_atom(atom, class_count) for atom in atoms]


def _stack_operator(operator: Operator, class_count: int) -> Operator:
    if not isinstance(operator, Select):
        return Blocks([operator], class_count)
    width = operator.shape[1]
    return Select(np.add.outer(width * np.arange(class_count), operator.indices).ravel(), class_count * width)


def _stack_atom(atom: Atom, class_count: int) -> Atom:
    if (stacked := atom.repeat(class_count)) is None:
        raise Error(
            "on distributed rows the multinomial loss takes only terms that are sums over classes or features; "
            "use 'loss logistic', which fits one class against the rest"
        )
    return stacked
