"""The refit of a relaxed model: the same problem on the selected structure, without the terms that selected it."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from regdsl.training.reference_levels import center_over_classes, find_unpenalized_columns
from regdsl_solvers.common.arrays import Array, Index, draw_signs
from regdsl_solvers.common.errors import Error
from regdsl_solvers.duality.diagnosis import check_not_separable
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.operators import Matrix, Select, create_operator, label_components
from regdsl_solvers.objective.atoms import Box
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem
from regdsl_solvers.routing.pipeline import Result

# An entry of an operator's image counts as 0 below this fraction of the terms that cancel in it.
_ZERO_TOLERANCE = 1e-9

# Solves a problem from a starting point.
type Solve = Callable[[Problem, Array], Result]


def selects_structure(pair: Pair) -> bool:
    """Return whether the pair is a sum of norms, which sets entries or groups of its image to 0."""
    atom = pair.atom
    return not (atom.smooth or atom.is_constraint) and atom.describe_cones((1, pair.operator.shape[0])) is not None


def refit_structure(problem: Problem, coefficients: Array, solve: Solve) -> Array | None:
    """Return the optimum with the zeros that the selecting pairs have at `coefficients` fixed, and those pairs removed.

    Outputs that must be solved together share their zeros. Return None if no finite optimum is found.
    """
    if problem.joins_outputs or len(coefficients) == 1:
        return _refit_outputs(problem, coefficients, solve)
    refitted = np.empty(coefficients.shape)
    for output, row in enumerate(coefficients):
        result = _refit_outputs(Problem(problem.risk.select_output(output), problem.pairs), row[None], solve)
        if result is None:
            return None
        refitted[output] = result[0]
    return refitted


def _refit_outputs(problem: Problem, coefficients: Array, solve: Solve) -> Array | None:
    """Fix zeros by removing variables, equalities by merging them, and any other zero of an image by a constraint."""
    pairs = [pair for pair in problem.pairs if not selects_structure(pair)]
    selecting = (pair for pair in problem.pairs if selects_structure(pair))
    width = problem.shape[1]
    blocks = [sp.csr_array(pair.operator.matrix[_find_zero_rows(pair, coefficients)]) for pair in selecting]
    equations = sp.csr_array(sp.vstack([sp.csr_array((0, width)), *blocks]))
    equations.eliminate_zeros()
    entry_counts = np.diff(equations.indptr)
    is_equality = (entry_counts == 2) & (equations.sum(axis=1) == 0)
    basis = _create_basis(equations[entry_counts == 1].indices, equations[is_equality].indices.reshape(-1, 2), width)
    if not basis.shape[1] or not problem.risk.weights.any():
        return coefficients
    if len(rows := np.flatnonzero((entry_counts > 1) & ~is_equality)):
        zeros = np.zeros(len(rows))
        pairs.append(Pair(Box(zeros, zeros), create_operator(equations[rows])))
    restricted = (_restrict_pair(pair, basis) for pair in pairs)
    reduced = Problem(_restrict_risk(problem.risk, basis), tuple(pair for pair in restricted if pair.operator.shape[0]))
    try:
        check_not_separable(reduced)
    except Error:
        return None
    result = solve(reduced, coefficients @ basis / basis.sum(axis=0))
    if not result.converged:
        return None
    refit = result.solution.coefficients
    if reduced.risk.loss.couples_outputs:
        refit = center_over_classes(reduced.risk.loss, refit, find_unpenalized_columns(reduced))
    return np.asarray(refit @ basis.T)


def _create_basis(zeros: Index, edges: Index, width: int) -> sp.csr_array:
    """Return an indicator column for each set of variables that `edges` connect and that has none of `zeros`."""
    labels = label_components(edges[:, 0], edges[:, 1], width)
    variables = np.flatnonzero(~np.isin(labels, labels[zeros]))
    first_members = variables[np.unique(labels[variables], return_index=True)[1]]
    columns = np.zeros(width, dtype=np.intp)
    columns[labels[np.sort(first_members)]] = np.arange(len(first_members))
    entries = np.ones(len(variables)), (variables, columns[labels[variables]])
    return sp.csr_array(entries, shape=(width, len(first_members)))


def _find_variables(basis: sp.csr_array) -> Index:
    return np.flatnonzero(np.diff(basis.indptr))


def _restrict_risk(risk: Risk, basis: sp.csr_array) -> Risk:
    variables = _find_variables(basis)
    risk = risk.select_columns(variables) if len(variables) < basis.shape[0] else risk
    if len(variables) == basis.shape[1]:
        return risk
    intercept = None if risk.intercept is None else int(basis.indices[risk.intercept])
    if risk.design.is_sparse:
        return risk.with_design(ExplicitDesign(sp.csr_array(risk.design.matrix @ basis[variables])), intercept)
    return risk.with_design(risk.design.merge_columns(basis.indices, basis.shape[1]), intercept)


def _find_zero_rows(pair: Pair, coefficients: Array) -> Index:
    """Return the rows of the pair's operator that its atom holds at 0 in every output."""
    image = pair.operator.apply(coefficients)
    if not isinstance(pair.operator, Select):
        term_size = np.abs(pair.operator.apply(coefficients * draw_signs(*coefficients.shape))).max()
        image = np.where(np.abs(image) <= _ZERO_TOLERANCE * term_size, 0.0, image)
    return np.flatnonzero(pair.atom.find_active_entries(image).all(axis=0))


def _restrict_pair(pair: Pair, basis: sp.csr_array) -> Pair:
    """Return the pair as a function of the coordinates in `basis`."""
    if basis.shape[0] == basis.shape[1]:
        return pair
    operator = pair.operator
    variables = _find_variables(basis)
    if isinstance(operator, Select) and pair.atom.is_separable and len(variables) == basis.shape[1]:
        rows = np.flatnonzero(np.isin(operator.indices, variables))
        selection = Select(np.searchsorted(variables, operator.indices[rows]), len(variables))
        return Pair(pair.atom.select_columns(rows), selection)
    matrix = operator.matrix @ basis if operator.is_sparse else operator.apply(basis.T.toarray()).T
    if not (pair.atom.is_constraint and pair.atom.is_separable):
        return Pair(pair.atom, Matrix(matrix))
    rows = np.flatnonzero(abs(matrix).sum(axis=1))
    return Pair(pair.atom.select_columns(rows), Matrix(matrix[rows]))
