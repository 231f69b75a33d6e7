"""Runs Clarabel so that Ctrl-C and cancellation end it. Python handles no signal while native code runs."""

import threading
from concurrent.futures import Future
from typing import Any

import clarabel
import scipy.sparse as sp
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL, dims_to_solver_cones

from regdsl_solvers.deadline import SolverTimeoutError, create_deadline

_POLL_SECONDS = 0.1


def run_clarabel(data: dict[str, Any], options: dict[str, Any]) -> Any:
    """Return Clarabel's result for CVXPY's problem `data`, computed in a daemon thread.

    If the caller is interrupted or cancelled, it returns at once, and the thread ends after its current iteration.
    """
    deadline = create_deadline()
    result: Future[Any] = Future()

    def solve() -> None:
        try:
            size = len(data["c"])
            hessian = sp.triu(data.get("P", sp.csc_array((size, size)))).tocsc()
            settings = CLARABEL.parse_solver_opts(verbose=False, opts=options)
            cones = dims_to_solver_cones(data["dims"])
            solver = clarabel.DefaultSolver(hessian, data["c"], data["A"], data["b"], cones, settings)
            solver.set_termination_callback(lambda _: deadline.is_cancelled)
            result.set_result(solver.solve())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=solve, name="clarabel", daemon=True)
    try:
        thread.start()
        while thread.is_alive() and not deadline.is_cancelled:
            thread.join(_POLL_SECONDS)
        if deadline.is_cancelled:
            raise SolverTimeoutError("the fit was cancelled")
        return result.result()
    finally:
        deadline.cancel()
