"""Coordinate ascent on the dual of a piecewise-linear loss under a ridge penalty."""

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def sweep_dual_coordinates(
    indptr: Index, indices: Index, data: Array, squared_norms: Array, targets: Array, lower: Array, upper: Array,
    orders: Index, strength: float, augmentation: float, slopes: Array, coefficients: Array, intercept: float,
) -> float:  # fmt: skip
    """Maximize over `slopes[row]` for the rows in each row of `orders`. Return the new intercept.

    It keeps `coefficients` equal to −Xᵀ·slopes / strength. The intercept is the multiplier of Σ slopes = 0 in an
    augmented Lagrangian, in which it acts as a column of squared value `augmentation`.
    """
    total = float(slopes.sum())
    for order in orders:
        intercept -= augmentation * total / strength
        for row in order:
            columns = indices[indptr[row] : indptr[row + 1]]
            values = data[indptr[row] : indptr[row + 1]]
            residual = intercept - targets[row]
            for entry in range(len(values)):
                residual += values[entry] * coefficients[columns[entry]]
            curvature = squared_norms[row] + augmentation
            if curvature > 0:
                slope = min(max(slopes[row] + strength * residual / curvature, lower[row]), upper[row])
            else:
                slope = upper[row] if residual > 0 else lower[row]
            if slope != slopes[row]:
                total += slope - slopes[row]
                step = (slope - slopes[row]) / strength
                slopes[row] = slope
                intercept -= augmentation * step
                for entry in range(len(values)):
                    coefficients[columns[entry]] -= step * values[entry]
    return intercept
