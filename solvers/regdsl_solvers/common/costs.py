"""Unit costs in seconds on one core, from which solvers estimate their run time. Only the ratios matter."""

from typing import Protocol

FLOP_SECONDS = 2.5e-11
# Reading one entry of a dense or a sparse matrix.
DENSE_ENTRY_SECONDS = 2.5e-10
SPARSE_ENTRY_SECONDS = 1e-9
# A sparse factorization, per nonzero of the matrix.
SPARSE_FACTOR_ENTRY_SECONDS = 3e-7
# The overhead of a few NumPy calls.
CALL_SECONDS = 2e-5


class _DesignSize(Protocol):
    @property
    def is_sparse(self) -> bool: ...
    @property
    def product_cost(self) -> float: ...


class _RiskSize(Protocol):
    """The attributes of a `Risk` that determine the cost of a prediction."""

    @property
    def design(self) -> _DesignSize: ...
    @property
    def product_cost(self) -> float: ...
    @property
    def output_count(self) -> int: ...
    @property
    def row_spans(self) -> tuple[slice, ...] | None: ...


def estimate_pass_seconds(risk: _RiskSize) -> float:
    """Return the estimated time of one `risk.predict`."""
    if risk.design.is_sparse:
        return CALL_SECONDS + risk.product_cost * SPARSE_ENTRY_SECONDS
    call_count = 1 if risk.row_spans is None else risk.output_count
    return call_count * CALL_SECONDS / 2 + max(
        risk.design.product_cost * DENSE_ENTRY_SECONDS, 2 * risk.product_cost * FLOP_SECONDS
    )
