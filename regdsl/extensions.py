"""Registration, checking and entry-point discovery of user-defined penalties, losses and solvers."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from itertools import product
from typing import Annotated, Any

import numpy as np

import regdsl
from regdsl.common.errors import Error, warn
from regdsl.language.checking import to_snake_case
from regdsl.language.parameter_types import is_array
from regdsl.language.registry import REGISTRY, FunctionDefinition, ParameterType, get_function_names
from regdsl.model.terms import Term
from regdsl.vocabulary.context import BuildContext
from regdsl.vocabulary.terms import create_coefficient_term
from regdsl_grammar import is_free_name
from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.methods import SOLVERS, Estimate, Solver
from regdsl_solvers.objective.custom import Custom, UserPenalty
from regdsl_solvers.objective.losses import Loss, add_loss_alias, get_custom_loss_type
from regdsl_solvers.problem import Problem, Solution

PLUGIN_GROUP = "regdsl.plugins"

# Functions that were added after the first release. Users' penalties of these names keep working, and hide such a term.
_SHADOWABLE_NAMES = frozenset(
    {
        *REGISTRY["encoder"], *REGISTRY["selector"], "adaptive", "elastic_net", "fused", "pooled_intercept",
        "roughness", "total_variation", "binomial", "cox", "gamma", "negative_binomial", "tweedie",
    }
)  # fmt: skip

_ARGUMENT = ParameterType(
    "a number, a string, a list or an input",
    lambda value: True,
    lambda value: np.array(value) if isinstance(value, tuple) and (is_array(value, 1) or is_array(value, 2)) else value,
)
# A solver that gives no estimate comes after all the others.
_UNKNOWN_COST = Estimate(seconds=1e6)

# The sample on which `check_penalty` tests a penalty.
_RELATIVE_TOLERANCE = 1e-7
_TEST_OUTPUT_COUNT = 3
_TEST_SCALES = (0.01, 1, 30)
_TEST_STEPS = (0.003, 0.4, 1, 20)
_STEP_FACTORS = (0.25, 0.5, 0.9, 1.1, 2, 4)
_COORDINATE_DIRECTION_COUNT = 8
_PERTURBATION_LENGTHS = (1, 0.03, 1e-3)


def register[T](extension: T, name: str | None = None) -> T:
    """Register a penalty or a loss as a function of the language, or a solver as a value of `solver=`.

    It may be used as a class decorator. Registration lasts for the current process.

    Parameters
    ----------
    extension : class or instance
        A penalty has `value(w)` and `prox(w, step)`. A smooth loss has `value(y, f)` and `derivative(y, f)`, and
        optionally `second_derivative(y, f)`, `link` and `classifies`. The parameters of the constructor become those of
        the function. A solver has `solve(problem, tol, start)`, and optionally `estimate(problem)`.
    name : str, optional
        By default the attribute `name` of `extension`, or else its class name in snake case.

    Returns
    -------
    class or instance
        `extension`, unchanged.

    Raises
    ------
    Error
        If a method is missing, or the name is invalid or built in.
    """
    cls = extension if isinstance(extension, type) else type(extension)
    name = name or getattr(extension, "name", None) or to_snake_case(cls.__name__)
    if not isinstance(name, str) or not is_free_name(name):
        raise Error(f"{name!r} cannot be a name in a spec; pass another as name=")
    if hasattr(extension, "solve") and not hasattr(extension, "prox"):
        _register_solver(_instantiate(extension), name)
    elif hasattr(extension, "derivative") and not hasattr(extension, "prox"):
        _register_loss(extension, name)
    else:
        _register_penalty(extension, name)
    return extension


@cache
def load_plugins() -> None:
    """Register the classes, and import the modules, in the entry-point group "regdsl.plugins"."""
    for entry in entry_points(group=PLUGIN_GROUP):
        try:
            if not inspect.ismodule(extension := entry.load()):
                register(extension, entry.name)
        except Exception as error:  # one broken package must not stop every command
            warn(f"the plug-in {entry.name!r} ({entry.value}) did not load: {error}", UserWarning)


def _instantiate(extension: Any, /, *arguments: object, **settings: object) -> Any:
    try:
        return extension(*arguments, **settings) if isinstance(extension, type) else extension
    except (TypeError, ValueError) as error:
        raise Error(f"cannot instantiate {extension.__name__}: {error}") from error


def _check_penalty_methods(penalty: object) -> None:
    if missing := [method for method in ("value", "prox") if not callable(getattr(penalty, method, None))]:
        name = getattr(penalty, "__name__", type(penalty).__name__)
        raise Error(f"a penalty needs the methods value(w) and prox(w, step), and {name} has no {' or '.join(missing)}")


def _register_penalty(penalty: Any, name: str) -> None:
    _check_penalty_methods(penalty)

    def build(context: BuildContext, /, *arguments: object, **settings: object) -> Term:
        return create_coefficient_term(context, Custom(_instantiate(penalty, *arguments, **settings)))

    definition = FunctionDefinition("term", name, build, f"{name}(w)", is_plugin=True, relates_features=True)
    _register_function(definition, penalty)


def _register_loss(loss: Any, name: str) -> None:
    if not callable(getattr(loss, "value", None)):
        raise Error(f"a loss needs the methods value(y, f) and derivative(y, f), and {name} has no value")
    loss_type = get_custom_loss_type(loss)

    def build(context: BuildContext, /, *arguments: object, **settings: object) -> Loss:
        custom = loss_type(_instantiate(loss, *arguments, **settings))
        known = context.data.Y[context.data.weights > 0]
        custom.check_derivatives(known[~np.isnan(known)])
        return custom

    _register_function(FunctionDefinition("loss", name, build, f"{name}(y, f)", is_plugin=True), loss)
    add_loss_alias(name, loss_type)


def _register_function(definition: FunctionDefinition, extension: Any) -> None:
    """Add `definition` to the registry, with the constructor's parameters and the docstring of `extension`."""
    name = definition.name
    existing = REGISTRY[definition.category].get(name)
    replaces_plugin = existing is not None and existing.is_plugin
    is_shadowing = definition.category == "term" and name in _SHADOWABLE_NAMES
    if not (replaces_plugin or is_shadowing) and name in {*get_function_names(), *dir(regdsl), *vars(regdsl), "file"}:
        raise Error(f"'{name}' is one of regdsl's own names; pass another as name=")
    declared = inspect.signature(extension).parameters.values() if isinstance(extension, type) else ()
    parameters = [
        parameter.replace(annotation=Annotated[Any, _ARGUMENT])
        for parameter in declared
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    context = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    vars(definition.function)["__signature__"] = inspect.Signature([context, *parameters])
    definition.function.__doc__ = inspect.getdoc(extension)
    REGISTRY[definition.category][name] = definition


@dataclass
class _PluginSolver(Solver):
    """Adapts a user's solver, supplying a default estimate, and duals if it returns only coefficients."""

    name: str
    solver: Any

    def estimate(self, problem: Problem) -> Estimate | str:
        estimate = self.solver.estimate(problem) if hasattr(self.solver, "estimate") else _UNKNOWN_COST
        return estimate if isinstance(estimate, Estimate | str) else Estimate(float(estimate))

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        result = self.solver.solve(problem, tol, start)
        coefficients = np.atleast_2d(result.coefficients if isinstance(result, Solution) else np.asarray(result, float))
        if coefficients.shape != problem.shape or not np.isfinite(coefficients).all():
            raise Error(f"solve must return finite coefficients in the problem's shape, {problem.shape}")
        if isinstance(result, Solution):
            return replace(result, coefficients=coefficients)
        return Solution.from_coefficients(problem, coefficients)


def _register_solver(solver: object, name: str) -> None:
    is_built_in = name in SOLVERS and not isinstance(SOLVERS[name], _PluginSolver)
    if is_built_in or re.fullmatch("auto|native|cvxpy.*", name):
        raise Error(f"'{name}' is one of regdsl's own solver names; pass another as name=")
    SOLVERS[name] = _PluginSolver(name, solver)


def check_penalty(penalty: UserPenalty | Callable[[], UserPenalty], size: int = 60) -> None:
    """Test at random points that the `value` of a penalty is convex and that `prox` is its proximal operator.

    Parameters
    ----------
    penalty : class or instance
        An object with `value(w)` and `prox(w, step)`. A class is instantiated without arguments.
    size : int, default 60
        The number of coefficients in each test point.

    Raises
    ------
    Error
        If a test fails.
    """
    _check_penalty_methods(penalty)
    atom = Custom(_instantiate(penalty))
    rng = np.random.default_rng(0)
    name = type(atom.penalty).__name__
    shape = (_TEST_OUTPUT_COUNT if atom.joins_outputs else 1, size)
    trials = [(scale * rng.standard_normal(shape), step) for scale, step in product(_TEST_SCALES, _TEST_STEPS)]
    try:
        images = [atom.prox(point, step) for point, step in trials]
        if not all(np.isfinite(atom.value(image)) for image in images):
            raise Error(f"{name}.prox returned a point where value is infinite; let value allow for rounding")
        _check_convex(atom, name, [*images, *(point for point, _ in trials)])
        for (point, step), image in zip(trials, images, strict=True):
            _check_prox(atom, name, point, step, image, _iter_nearby_points(atom, point, step, image, rng))
    except Error:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise Error(f"{name} failed on {size} coefficients (size= sets another number): {error}") from error


def _check_convex(atom: Custom, name: str, points: list[Array]) -> None:
    for left, right in product(points, [*points, 0 * points[0]]):
        chord_value = (atom.value(left) + atom.value(right)) / 2
        midpoint_value = atom.value((left + right) / 2)
        if midpoint_value > chord_value + _RELATIVE_TOLERANCE * abs(chord_value):
            raise Error(
                f"{name}.value is not convex: at the midpoint of two points it is {midpoint_value:.6g}, "
                f"above their mean {chord_value:.6g}"
            )


def _iter_nearby_points(
    atom: Custom, point: Array, step: float, image: Array, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield points near the prox `image`, along the directions that expose common implementation errors."""
    yield from (atom.prox(point, factor * step) for factor in _STEP_FACTORS)
    first_axis = np.abs(point).max() * np.eye(1, point.size)[0]
    coordinate_directions = [
        rng.permutation(first_axis).reshape(point.shape) for _ in range(_COORDINATE_DIRECTION_COUNT)
    ]
    for direction, length in product(
        [image, point - image, np.sign(image) * first_axis[0], *coordinate_directions], _PERTURBATION_LENGTHS
    ):
        yield from (image + length * direction, image - length * direction)


def _check_prox(
    atom: Custom, name: str, point: Array, step: float, image: Array, nearby_points: Iterator[Array]
) -> None:
    def compute_objective(u: Array) -> float:
        return step * atom.value(u) + dot(u - point, u - point) / 2

    prox_objective = compute_objective(image)
    best_objective = min(map(compute_objective, nearby_points))
    if best_objective < prox_objective - _RELATIVE_TOLERANCE * max(
        abs(prox_objective), _RELATIVE_TOLERANCE * dot(point, point)
    ):
        raise Error(
            f"{name}.prox does not minimize step·value(u) + ½‖u − w‖²: at step={step:g} "
            f"it reaches {prox_objective:.8g}, but a nearby point reaches {best_objective:.8g}"
        )
