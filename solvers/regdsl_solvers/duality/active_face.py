"""Projects a point onto the active face of the nonsmooth penalties, so that zeros, ties and bounds are exact."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Index, Mask, Sparse, to_dense
from regdsl_solvers.linalg.operators import Edges, Select, label_components
from regdsl_solvers.problem import Problem

# The maximum cost of a least-squares correction for rows that are not constraints.
_MAX_OPTIONAL_FLOPS = 3e7
_RANK_TOLERANCE = 1e-12
# An equation holds if its residual is below this fraction of its terms.
_ROUNDING = 1e-15


def project_onto_active_face(
    problem: Problem, point: Array, targets: Sequence[Array], max_flops: float = _MAX_OPTIONAL_FLOPS
) -> Array:
    """Return a point near `point` whose k-th image equals `targets[k]` at the k-th atom's active entries.

    `targets[k]` is a result of that atom's prox. Coordinates and differences match exactly, other rows to rounding.
    A term's other rows are left out if they would cost more than `max_flops`.
    """
    active_masks = [atom.find_active_entries(target) for atom, target in zip(problem.atoms, targets, strict=True)]
    nonsmooth = [k for k, pair in enumerate(problem.pairs) if not pair.smooth]
    # On ill-scaled data, a change of basis and back would round away the tiny coefficient of a huge column.
    if len(nonsmooth) == 1 and not problem.risk.is_ill_scaled:
        (k,) = nonsmooth
        operator = problem.pairs[k].operator
        if not isinstance(operator, Select) and (basis := operator.basis) and len(basis.rows) == operator.shape[0]:
            variables = np.array(basis.completion.apply(point))
            current = variables[:, basis.columns]
            variables[:, basis.columns] = np.where(active_masks[k][:, basis.rows], targets[k][:, basis.rows], current)
            return basis.completion.solve(variables)
    point = np.array(
        [_project_output(problem, output, row, active_masks, targets, max_flops) for output, row in enumerate(point)]
    )
    for pair in problem.pairs:
        if pair.atom.is_constraint and isinstance(pair.operator, Select):
            point[:, pair.operator.indexer] = pair.atom.prox(pair.operator.apply(point), 1.0)
    return point


def _project_output(
    problem: Problem,
    output: int,
    coefficients: Array,
    active_masks: Sequence[Mask],
    targets: Sequence[Array],
    max_flops: float,
) -> Array:
    """Project one output's coefficients. Each active row fixes a coordinate, ties two, or is a general equation."""
    width = len(coefficients)
    fixed_values = np.full(width, np.nan)
    heads: list[Index] = []
    tails: list[Index] = []
    equations: list[tuple[Sparse, Array]] = []
    for pair, is_active, target in zip(problem.pairs, active_masks, targets, strict=True):
        rows = np.flatnonzero(is_active[output])
        values = target[output, rows]
        solves_equations = pair.atom.is_constraint or len(rows) * width * min(len(rows), width) <= max_flops
        if isinstance(pair.operator, Select):
            fixed_values[pair.operator.indices[rows]] = values
        elif len(rows) and (pair.operator.is_sparse or solves_equations):
            matrix = sp.csr_array(pair.operator.matrix[rows])
            edges = Edges.from_matrix(matrix)
            is_single = edges.tails == width
            is_tie = ~is_single & (values[edges.rows] == 0)
            fixed_values[edges.heads[is_single]] = values[edges.rows[is_single]] / edges.weights[is_single]
            heads.append(edges.heads[is_tie])
            tails.append(edges.tails[is_tie])
            general = np.setdiff1d(np.arange(len(rows)), edges.rows[is_single | is_tie], assume_unique=True)
            if solves_equations and len(general):
                equations.append((matrix[general], values[general]))

    # Tied coordinates form components. Each takes its fixed value, or else its weighted mean.
    labels = label_components(np.concatenate(heads), np.concatenate(tails), width) if heads else np.arange(width)
    weights = problem.risk.column_norms**2
    component_weights = np.bincount(labels, weights)
    component_values = np.bincount(labels, weights * coefficients) / component_weights
    fixed = np.flatnonzero(~np.isnan(fixed_values))
    component_values[labels[fixed]] = fixed_values[fixed]

    # The general equations are solved by the least weighted change to the components that are not fixed.
    if equations:
        matrix = sp.vstack([lhs for lhs, _ in equations])
        values = np.concatenate([rhs for _, rhs in equations])
        point = np.asarray(component_values[labels])
        if (np.abs(values - matrix @ point) <= _ROUNDING * (abs(matrix) @ np.abs(point))).all():
            return point
        scales = 1 / np.sqrt(component_weights)
        scales[labels[fixed]] = 0
        merged = to_dense(matrix @ Select(labels, len(component_values)).matrix)
        # Entries that cancel within a component leave rounding error, which must not become an equation.
        merged[np.abs(merged) <= _RANK_TOLERANCE * abs(matrix).max(axis=1).toarray().reshape(-1, 1)] = 0
        residual = values - merged @ component_values
        component_values += scales * np.linalg.lstsq(merged * scales, residual, rcond=_RANK_TOLERANCE)[0]
    return np.asarray(component_values[labels])
