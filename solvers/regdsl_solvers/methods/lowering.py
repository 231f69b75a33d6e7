"""Problems as CVXPY expressions."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.errors import Error
from regdsl_solvers.linalg.design import Design, ProductDesign, StandardizedDesign
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem


def lower_to_cvxpy(problem: Problem, coefficients: cp.Expression) -> cp.Problem:
    """Return the unscaled CVXPY problem over `coefficients`."""
    if not problem.certifiable:
        raise Error("a term of your own has no CVXPY form")
    risk = problem.risk
    constraints: list[cp.Constraint] = []
    cost = risk.weighted_loss.to_cvxpy(
        lower_predictions(risk, coefficients, constraints) + risk.offset, 1.0, constraints
    )
    for pair in problem.pairs:
        term, atom_constraints = pair.atom.to_cvxpy(coefficients @ pair.operator.matrix.T, 1.0)
        cost = cost + term
        constraints += atom_constraints
    return cp.Problem(cp.Minimize(cost), constraints)


def lower_predictions(risk: Risk, coefficients: cp.Expression, constraints: list[cp.Constraint]) -> cp.Expression:
    """Return `risk.predict(coefficients)`. Appends the definitions of auxiliary variables to `constraints`."""
    if risk.row_spans is None:
        return cp.vec(_lower_product(risk.design, coefficients, constraints), order="C")
    images = [
        _lower_product(design, coefficients[output : output + 1], constraints)
        for output, design in enumerate(risk.output_designs)
        if design.shape[0]
    ]
    return cp.vec(cp.hstack(images), order="C")


def _lower_product(design: Design, rows: cp.Expression, constraints: list[cp.Constraint]) -> cp.Expression:
    """Return rows·Xᵀ. Auxiliary variables separate the factors of a lazy design, so that sparse data stays sparse."""

    def define_variable(expression: cp.Expression) -> cp.Variable:
        variable = cp.Variable(expression.shape)
        constraints.append(variable == expression)
        return variable

    if isinstance(design, ProductDesign):
        return _lower_product(design.base, define_variable(rows @ design.operator.matrix.T), constraints)
    if isinstance(design, StandardizedDesign) and design.core.is_sparse and not design.is_sparse:
        uncentered = StandardizedDesign(design.core, 0 * design.shift, design.scale, design.border)
        centering_offset = rows[:, : len(design.shift)] @ (design.shift * design.scale)[:, None]
        return rows @ uncentered.matrix.T - define_variable(centering_offset) @ sp.csr_array(
            np.ones((1, design.shape[0]))
        )
    return rows @ design.matrix.T
