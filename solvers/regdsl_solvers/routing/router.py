"""Chooses the routes for a problem: which rewrites, and which solver."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product

from regdsl_solvers.common.costs import estimate_pass_seconds
from regdsl_solvers.common.errors import Error, describe_memory_shortfall
from regdsl_solvers.methods import SOLVERS, Conic, Estimate, Solver
from regdsl_solvers.problem import Problem
from regdsl_solvers.routing.rewrites import (
    ChangeOfVariables,
    Elimination,
    Form,
    PrincipalAxes,
    Rewrite,
    RowSpace,
    Whitening,
)
from regdsl_solvers.routing.rules import RULES

DEFAULT_CVXPY_SOLVER = "cvxpy_clarabel"
# A single fit goes to CVXPY up to this estimated time, which avoids compiling Numba kernels.
CVXPY_THRESHOLD_SECONDS = 0.1
# CVXPY is the fallback of the native solvers up to this estimated time.
_MAX_FALLBACK_SECONDS = 120


@dataclass(frozen=True, eq=False)
class Route:
    solver: Solver
    rewrites: tuple[Rewrite, ...]
    estimate: Estimate
    # Why the route was chosen, as a clause that follows "because".
    reason: str = "it was asked for"


class Router:
    """Lists the routes for `problem`, which will be solved with `repeats` different strengths."""

    def __init__(self, problem: Problem, repeats: int = 1) -> None:
        self.problem = problem
        self.repeats = repeats
        self._first_routes: dict[str, Route] = {}

    @cached_property
    def _base_form(self) -> Form:
        """The form that every route starts from. No solver converges on columns that need whitening."""
        form = Form(self.problem)
        return form.rewrite(Whitening, self.repeats) or form

    @cached_property
    def _forms(self) -> list[Form]:
        """The problem after each further rewrite, in order of preference. Ties go to the most rewritten."""
        forms = [self._base_form]
        for rewrite_type in Elimination, RowSpace, ChangeOfVariables, PrincipalAxes:
            if form := forms[0].rewrite(rewrite_type, self.repeats):
                forms.insert(0, form)
        return sorted(forms, key=lambda form: (form.loses_precision, form.needs_joint_gram, form.relative_cost))

    def find_routes(self, solver: Solver) -> list[Route] | str:
        """Return the routes through `solver` in order of preference, or the reason that there are none."""
        forms = [self._base_form] if isinstance(solver, Conic) else self._forms
        routes = [_find_route(solver, form) for form in forms]
        reasons = [route for route in routes if isinstance(route, str)]
        return [route for route in routes if isinstance(route, Route)] or reasons[0]

    def iter_routes(self, name: str) -> Iterator[Route]:
        """Yield the routes to try, in order, for "auto", "native", "cvxpy" or a solver's name."""
        if name not in self._first_routes:  # it nearly always suffices
            self._first_routes[name] = next(self._iter_all_routes(name))
        yield self._first_routes[name]
        yield from islice(self._iter_all_routes(name), 1, None)

    def _iter_all_routes(self, name: str) -> Iterator[Route]:
        if name not in ("auto", "native"):
            yield from self._find_named_routes(name)
            return
        conic = _find_route(SOLVERS[DEFAULT_CVXPY_SOLVER], self._base_form) if name == "auto" else None
        is_small = isinstance(conic, Route) and self.repeats == 1 and conic.estimate.seconds <= CVXPY_THRESHOLD_SECONDS
        if isinstance(conic, Route) and is_small:
            yield replace(conic, reason="the problem is small and is solved once")
        has_native_route = False
        for route in self._iter_native_routes():
            has_native_route = True
            yield route
        if isinstance(conic, Route):
            if not is_small and (not has_native_route or conic.estimate.seconds <= _MAX_FALLBACK_SECONDS):
                yield replace(conic, reason="no native solver accepts the problem")
        elif not has_native_route:
            native = [solver for solver in SOLVERS.values() if not isinstance(solver, Conic)]
            reasons = "; ".join(f"{solver.name}: {self.find_routes(solver)}" for solver in native)
            raise Error(f"no solver can take this problem: {reasons}")

    def _find_named_routes(self, name: str) -> list[Route]:
        if (solver := SOLVERS.get(DEFAULT_CVXPY_SOLVER if name == "cvxpy" else name)) is None:
            raise Error(f"solver must be one of {', '.join(['auto', 'native', 'cvxpy', *SOLVERS])}; got {name!r}")
        if isinstance(routes := self.find_routes(solver), str):
            raise Error(f"solver {name!r} cannot take this problem: {routes}")
        return routes

    def _iter_native_routes(self) -> Iterator[Route]:
        """Yield the table's routes. A user's solver precedes the first of them that it is estimated to beat."""
        user_routes = self._find_user_routes()
        visited = set()
        for rule, form in sorted(product(RULES, self._forms), key=lambda entry: entry[1].loses_precision):
            if (rule.solver, form) in visited or not rule.condition(form):
                continue
            visited.add((rule.solver, form))
            if isinstance(route := _find_route(SOLVERS[rule.solver], form), Route):
                seconds = rule.pass_count * estimate_pass_seconds(form.problem.risk)
                while user_routes and user_routes[0].estimate.seconds < seconds:
                    yield user_routes.pop(0)
                yield replace(route, reason=rule.reason)
        yield from user_routes

    def _find_user_routes(self) -> list[Route]:
        """Return the routes through solvers that have no row in the table, fastest first."""
        listed = {rule.solver for rule in RULES}
        routes = []
        for name, solver in SOLVERS.items():
            if name not in listed and not isinstance(solver, Conic):
                found = self.find_routes(solver)
                routes += [] if isinstance(found, str) else found
        routes.sort(key=lambda route: (any(each.loses_precision for each in route.rewrites), route.estimate.seconds))
        return [replace(route, reason="it has the lowest estimated time") for route in routes]


def _find_route(solver: Solver, form: Form) -> Route | str:
    """Return the route, or the reason that the solver rejects the form."""
    if isinstance(estimate := solver.estimate(form.problem), str):
        return estimate
    if shortfall := describe_memory_shortfall(estimate.bytes):
        return f"it {shortfall}"
    return Route(solver, form.rewrites, estimate)
