"""Why a solve ended."""

from enum import StrEnum


class Termination(StrEnum):
    """The values are stored in model files."""

    CONVERGED = "converged"
    TIME_LIMIT = "time_limit"
    STALLED = "stalled"
    ILL_CONDITIONED = "ill_conditioned"

    @property
    def explanation(self) -> str:
        """The cause, and the remedy if the solve did not converge."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Termination.CONVERGED: "the gap is within tol",
    Termination.TIME_LIMIT: "time_limit was reached; raise time_limit",
    Termination.STALLED: "the solver stopped making progress; raise tol, raise the strengths or try another solver",
    Termination.ILL_CONDITIONED: (
        "the unpenalized columns are too nearly collinear for a certificate in float64; "
        "add a small l2 term, or center and rescale the columns"
    ),
}
