"""Kernels on matrices with one column per output. Their inner loops run along a row, so they vectorize."""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def multiply_sparse(indptr: Index, indices: Index, data: Array, dense: Array, product: Array) -> None:
    """Set `product` to CSR(indptr, indices, data)·dense."""
    total = np.empty(product.shape[1], product.dtype)
    for row in range(len(product)):
        total[:] = 0
        entry = np.intp(indptr[row])
        end = np.intp(indptr[row + 1])
        while entry + 4 <= end:  # four entries share each load and store of the total
            j0, j1, j2, j3 = indices[entry], indices[entry + 1], indices[entry + 2], indices[entry + 3]
            x0, x1, x2, x3 = data[entry], data[entry + 1], data[entry + 2], data[entry + 3]
            for k in range(len(total)):
                total[k] += x0 * dense[j0, k] + x1 * dense[j1, k] + x2 * dense[j2, k] + x3 * dense[j3, k]
            entry += 4
        for remaining in range(entry, end):
            j0 = indices[remaining]
            x0 = data[remaining]
            for k in range(len(total)):
                total[k] += x0 * dense[j0, k]
        for k in range(len(total)):
            product[row, k] = total[k]


@compile_kernel
def add_scaled_columns(total: Array, scales: Array, columns: Array) -> None:
    for row in range(len(total)):
        for k in range(len(scales)):
            total[row, k] += scales[k] * columns[row, k]


@compile_kernel
def sum_products(left: Array, right: Array, is_joint: bool) -> Array:
    """Return the inner product of each pair of columns or, if `is_joint`, their total in every entry."""
    sums = np.zeros(left.shape[1], left.dtype)
    for row in range(len(left)):
        for k in range(len(sums)):
            sums[k] += left[row, k] * right[row, k]
    if is_joint:
        sums[:] = sums.sum()
    return sums


@compile_kernel
def precondition(residual: Array, means: Array, reciprocals: Array, intercept: int, result: Array) -> None:
    """Set `result` to T·diag(reciprocals)·Tᵀ·residual, where T subtracts meansᵀ·w from the intercept, if it is ≥ 0."""
    intercept_residual = residual[intercept]
    shifts = np.zeros(result.shape[1], result.dtype)
    for row in range(len(result)):
        for k in range(len(shifts)):
            value = (residual[row, k] - means[row, k] * intercept_residual[k]) * reciprocals[row, k]
            result[row, k] = value
            shifts[k] += means[row, k] * value
    if intercept >= 0:
        for k in range(len(shifts)):
            result[intercept, k] -= shifts[k]


@compile_kernel
def _divide_positive(numerators: Array, denominators: Array) -> Array:
    quotients = np.zeros_like(numerators)
    for k in range(len(quotients)):
        if numerators[k] > 0 and denominators[k] > 0:
            quotients[k] = numerators[k] / denominators[k]
    return quotients


@compile_kernel
def advance_conjugate_gradients(
    solution: Array, residual: Array, direction: Array, squared_norms: Array, image: Array, penalty: Array,
    means: Array, reciprocals: Array, intercept: int, is_joint: bool,
) -> tuple[Array, float]:  # fmt: skip
    """Update the first four arguments by one iteration on (H + diag(penalty))·solution = rhs, for each column.

    `image` is H·direction, and is overwritten. Return the step lengths and the total decrease of the models.
    """
    row_count, output_count = solution.shape
    for row in range(row_count):
        strength = penalty[row]
        for k in range(output_count):
            image[row, k] += strength * direction[row, k]
    lengths = _divide_positive(squared_norms, sum_products(direction, image, is_joint))
    add_scaled_columns(solution, lengths, direction)
    add_scaled_columns(residual, -lengths, image)
    precondition(residual, means, reciprocals, intercept, image)
    new_norms = sum_products(residual, image, is_joint)
    ratios = _divide_positive(new_norms, squared_norms)
    for row in range(row_count):
        for k in range(output_count):
            direction[row, k] = image[row, k] + ratios[k] * direction[row, k]
    decrease = 0.0
    for k in range(1 if is_joint else output_count):
        decrease += lengths[k] * squared_norms[k] / 2
    for k in range(output_count):
        squared_norms[k] = new_norms[k]
    return lengths, decrease
