"""The operation counts and termination reason of a fit."""

from dataclasses import dataclass

from regdsl.common.records import stored


@stored("stats")
@dataclass(frozen=True)
class Stats:
    """The work of a whole fit, tuning included.

    Attributes
    ----------
    passes : int
        Passes over the data, or over a working set of its columns.
    factorizations : int
        Cholesky, LU and eigenvalue decompositions.
    solves : int
        Convex problems solved.
    termination : str
        "converged", or why the fit stopped short, such as "time_limit".
    """

    passes: int
    factorizations: int
    solves: int
    termination: str

    def __str__(self) -> str:
        counts = f"passes={self.passes:,}, factorizations={self.factorizations:,}, solves={self.solves:,}"
        return f"{counts}, termination={self.termination}"
