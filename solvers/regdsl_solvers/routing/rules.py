"""The routing table: which solver is preferred for which problem, and why."""

from collections.abc import Callable
from dataclasses import dataclass

from regdsl_solvers.linalg.operators import is_coordinate_selection
from regdsl_solvers.linalg.sparsity import estimate_dense_block_size, has_diagonal_gram
from regdsl_solvers.methods.separable import is_separable
from regdsl_solvers.routing.rewrites import Form

# Up to this many flops for a Gram matrix, factorizing the whole problem is cheaper than managing a working set.
_MAX_SMALL_GRAM_FLOPS = 4e6
# Up to this length, the working set solves a least-squares trend filter faster than the banded solver.
_MAX_SHORT_SIGNAL_LENGTH = 1000
# A graph with this many edges a node has a small diameter.
_MIN_MESH_EDGE_RATIO = 1.5
# Up to this bandwidth, ADMM factorizes a graph's Laplacian. It and cut pursuit then need fewer passes over the data.
_MAX_NARROW_MESH_BANDWIDTH = 260
# Up to this many rows, a factorization over them in each step costs less than ADMM's iterations.
_MAX_FEW_ROWS = 200
# Up to this many columns, a dense factorization over them takes about a second, so each step may have one.
_MAX_FEW_COLUMNS = 3000
# A sparse design with at most this many entries a row and a column is treated as diagonal.
_MAX_DIAGONAL_ENTRY_RATIO = 2.5
# Dual coordinate ascent needs this many rows and columns to beat a factorization, and is slow on taller data.
_MIN_DUAL_COORDINATE_SIZE = 500
_MAX_ROWS_PER_COLUMN = 10


@dataclass(frozen=True)
class Rule:
    """A row of the table. It matches if `condition` holds, the solver accepts the form, and memory suffices."""

    condition: Callable[[Form], bool]
    solver: str
    # The order of magnitude of the solver's work, in passes over the data. It only ranks users' solvers in the table.
    pass_count: int
    reason: str


def _is_any(form: Form) -> bool:
    return True


def _is_large_and_wide(form: Form) -> bool:
    row_count, width = form.problem.risk.design.shape
    return min(row_count, width) >= _MIN_DUAL_COORDINATE_SIZE and row_count <= _MAX_ROWS_PER_COLUMN * width


def _is_denoising(form: Form) -> bool:
    design = form.problem.risk.design
    is_diagonal = design.is_sparse and design.entry_count <= _MAX_DIAGONAL_ENTRY_RATIO * min(design.shape)
    return is_diagonal and not all(pair.smooth or is_coordinate_selection(pair.operator) for pair in form.problem.pairs)


def _is_long_signal(form: Form) -> bool:
    risk = form.problem.risk
    return _is_signal(form) and (risk.shape[1] > _MAX_SHORT_SIGNAL_LENGTH or not risk.loss.is_quadratic)


def _is_large_image(form: Form) -> bool:
    risk = form.problem.risk
    return _is_signal(form) and risk.shape[1] > _MAX_SHORT_SIGNAL_LENGTH and risk.loss.smooth


def _is_large_mesh(form: Form) -> bool:
    """A first-order method propagates one edge an iteration, so it suits images and volumes but not chains."""
    width = form.problem.shape[1]
    operators = [pair.operator for pair in form.problem.pairs if pair.operator.is_sparse]
    meshes = [operator.matrix for operator in operators if operator.shape[0] >= _MIN_MESH_EDGE_RATIO * width]
    if not meshes or width <= _MAX_SHORT_SIGNAL_LENGTH:
        return False
    return _is_signal(form) or estimate_dense_block_size(meshes) > _MAX_NARROW_MESH_BANDWIDTH


def _is_signal(form: Form) -> bool:
    return has_diagonal_gram(form.problem.risk.design, form.problem.risk.intercept)


def _has_quadratic_terms_only(form: Form) -> bool:
    return all(pair.smooth for pair in form.problem.pairs)


def _is_small_cone_program(form: Form) -> bool:
    problem = form.problem
    row_count, width = problem.risk.design.shape
    is_small = row_count * width * min(row_count, width) <= _MAX_SMALL_GRAM_FLOPS
    return is_small and not problem.joins_outputs and not any(pair.smooth for pair in problem.pairs)


def _has_smooth_loss(form: Form) -> bool:
    return form.problem.risk.loss.smooth and not form.needs_joint_gram


def _has_sparse_operators(form: Form) -> bool:
    return all(pair.operator.is_sparse for pair in form.problem.pairs)


def _avoids_joint_gram(form: Form) -> bool:
    return not form.needs_joint_gram


def _has_cheap_subproblems(form: Form) -> bool:
    """On wide data or coupled outputs, a nonseparable quadratic needs a smooth loss and no groups to stay cheap."""
    problem = form.problem
    row_count, width = problem.risk.design.shape
    is_entrywise = all(atom.entrywise or atom.smooth for atom in problem.atoms)
    is_narrow = row_count >= width and (is_entrywise or not problem.joins_outputs)
    is_cheap = (problem.risk.loss.smooth and is_entrywise) or is_narrow or all(map(is_separable, problem.pairs))
    return is_cheap and not form.needs_joint_gram


def _has_few_rows(form: Form) -> bool:
    row_count, width = form.problem.risk.design.shape
    return row_count <= min(_MAX_FEW_ROWS, width / 2)


def _has_few_columns(form: Form) -> bool:
    return form.problem.shape[1] <= _MAX_FEW_COLUMNS


def _has_wide_support(form: Form) -> bool:
    """Without a term that makes zeros, most coefficients are free, and a working set holds nearly all columns."""
    return _has_few_rows(form) and all(
        pair.smooth or (pair.atom.is_constraint and is_coordinate_selection(pair.operator))
        for pair in form.problem.pairs
    )


def _is_wide_cone_program(form: Form) -> bool:
    row_count, width = form.problem.risk.design.shape
    return not form.problem.risk.loss.smooth and row_count <= width / 2


# In order of preference. Later matches are the fallbacks, so each solver also has an unconditional row.
RULES = (
    Rule(_is_any, "newton", 20, "the objective is smooth"),
    Rule(_is_large_and_wide, "dual_coordinate", 200, "the loss is piecewise linear and the rows are sparse"),
    Rule(_is_denoising, "fista", 20, "the design is nearly diagonal, so a few proximal steps suffice"),
    Rule(_is_long_signal, "banded", 100, "the design is diagonal and the operators are banded"),
    Rule(_has_quadratic_terms_only, "multipliers", 1000, "every term is quadratic"),
    Rule(_is_wide_cone_program, "banded", 1000, "the loss is nonsmooth and the operators are banded"),
    Rule(_has_wide_support, "banded", 1000, "the rows are few, the operators are banded and no term makes zeros"),
    Rule(_is_small_cone_program, "interior_point", 1000, "the problem is a small linear or cone program"),
    Rule(_has_cheap_subproblems, "working_set", 50, "the nonsmooth terms separate over coefficients or groups"),
    Rule(_is_signal, "banded", 100, "the design is diagonal and the operators are banded"),
    Rule(_is_any, "linear_constraints", 100, "a few linear constraints are all that keeps the terms from separating"),
    Rule(_is_large_mesh, "primal_dual", 1000, "the terms are norms of differences on a large image or graph"),
    Rule(_is_large_image, "admm", 1000, "the design is diagonal, so that there may be many fused components"),
    Rule(_is_any, "cut_pursuit", 100, "the nonsmooth terms are differences along the edges of a graph"),
    Rule(_avoids_joint_gram, "fista", 1000, "the sum of the terms has a cheap prox"),
    Rule(_has_few_rows, "banded", 1000, "the rows are few and the operators are banded"),
    Rule(_has_smooth_loss, "admm", 1000, "each term has a cheap prox, and one factorization serves them all"),
    Rule(_has_sparse_operators, "interior_point", 5000, "the loss is nonsmooth and the operators are sparse"),
    Rule(_has_few_columns, "interior_point", 5000, "the loss and the terms are both nonsmooth"),
    Rule(_is_any, "admm", 5000, "each term has a cheap prox, and one factorization serves them all"),
    Rule(_is_any, "interior_point", 5000, "the loss and the terms are both nonsmooth"),
    Rule(_is_any, "working_set", 5000, "the nonsmooth terms separate over coefficients or groups"),
    Rule(_is_any, "fista", 5000, "the sum of the terms has a cheap prox"),
    Rule(_is_any, "primal_dual", 5000, "the terms are norms of differences on a graph"),
    Rule(_is_any, "banded", 5000, "the operators are banded"),
    Rule(_is_any, "multipliers", 10_000, "no more specialized solver accepts the problem"),
)
