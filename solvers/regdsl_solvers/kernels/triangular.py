"""Forward substitution through a sparse factor, for many right-hand sides at once."""

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def solve_unit_lower(starts: Index, rows: Index, entries: Array, rhs: Array) -> None:
    """Overwrite `rhs` with L⁻¹·rhs, for a unit lower triangular L in CSC format."""
    for j in range(len(rhs)):
        for k in range(starts[j], starts[j + 1]):
            if rows[k] > j:
                known = rhs[j]
                unknown = rhs[rows[k]]
                entry = entries[k]
                for i in range(len(known)):
                    unknown[i] -= entry * known[i]
