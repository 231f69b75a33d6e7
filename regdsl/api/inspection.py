"""Inspects a spec's problem without solving it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.folds import make_folds
from regdsl.language.spec import STANDARDIZE, Spec
from regdsl.training.binding import bind_data
from regdsl.training.template import ProblemTemplate
from regdsl.training.trainer import Settings, Trainer
from regdsl.training.tuning import get_middle_candidates, needs_standardize_choice
from regdsl_solvers.common.errors import require_memory
from regdsl_solvers.methods import SOLVERS, Conic
from regdsl_solvers.routing.router import DEFAULT_CVXPY_SOLVER

if TYPE_CHECKING:
    import cvxpy as cp

_CVXPY_BYTES_PER_ENTRY = 50.0


class Explanation(str):
    """The text that `explain` returns, with the chosen `solver` and its `rewrites` as attributes."""

    solver: str
    rewrites: list[str]

    def __repr__(self) -> str:
        return str(self)


def explain(
    spec: Spec,
    X: Any,
    y: Any,
    solver: str = "auto",
    *,
    cv: Any = None,
    tol: float = 1e-6,
    n_jobs: int | None = None,
    time_limit: float | None = None,
    **per_row: Any,
) -> Explanation:
    """Describe the rewrites and the solver that `fit` would use, and why, without solving.

    Parameters
    ----------
    spec, X, y, solver, cv, tol, n_jobs, time_limit, **per_row
        As in `fit`. `n_jobs` and `time_limit` do not affect the result.

    Returns
    -------
    Explanation
        A string with the attributes `solver` and `rewrites`.
    """
    data = bind_data(spec, X, y, **per_row)
    spec = spec.with_implicit_tuning()
    trainer = Trainer(spec, data, Settings.for_fit(spec, solver, tol))
    chosen = dict.fromkeys(
        (hyperparameter.name for hyperparameter in spec.hyperparameters), 1.0
    ) | get_middle_candidates(spec)
    compiled = trainer.compile(chosen)
    pipeline = trainer.get_memory_pipeline(chosen)
    route = pipeline.find_first_route()
    rewrites = [rewrite.description for rewrite in (pipeline.compression, *route.rewrites) if rewrite]
    rows, features = compiled.data.X.shape
    outputs = compiled.risk.output_count
    storage = "sparse" if sp.issparse(compiled.data.X) else "dense"
    lines = [f"data: {rows:,} rows x {features:,} {storage} features, {outputs:,} output{'s' * (outputs > 1)}"]
    if spec.hyperparameters:
        folds = spec.options["folds"] if cv is None else len(make_folds(trainer.data, 0, 0, cv))
        names = [hyperparameter.name for hyperparameter in spec.hyperparameters] + [
            STANDARDIZE
        ] * needs_standardize_choice(spec, compiled.data)
        lines.append(f"tuning: {', '.join(names)}, by {folds}-fold cross-validation")
    if any(term.refine for term in compiled.terms):
        lines.append("learning: structure and coefficients alternate; what follows is the first convex step")
    lines += [
        *(f"rewrite: {rewrite}" for rewrite in rewrites),
        f"solver: {route.solver.name}, because {route.reason}",
        "others:",
    ]
    for other in SOLVERS.values():
        if other is not route.solver and (other.name == DEFAULT_CVXPY_SOLVER or not isinstance(other, Conic)):
            routes = pipeline.router.find_routes(other)
            status = f"no, {routes}" if isinstance(routes, str) else "accepts the problem too"
            lines.append(f"  {other.name}: {status}")
    explanation = Explanation("\n".join(lines))
    explanation.solver = route.solver.name
    explanation.rewrites = rewrites
    return explanation


def to_cvxpy(spec: Spec, X: Any, y: Any, **per_row: Any) -> cp.Problem:
    """Return the spec's problem as a CVXPY problem, to extend by hand.

    Parameters
    ----------
    spec : Spec
        A convex spec in which every hyperparameter has a value.
    X, y, **per_row
        As in `fit`.

    Returns
    -------
    cvxpy.Problem
        Its `var_dict` has "coef" and "intercept", with the shapes and units of a fit's.
    """
    import cvxpy as cp

    from regdsl_solvers.methods.lowering import lower_to_cvxpy

    trainer = Trainer(spec, bind_data(spec, X, y, **per_row), Settings())
    if spec.hyperparameters:
        names = ", ".join(hyperparameter.name for hyperparameter in spec.hyperparameters)
        raise Error(f"a CVXPY problem needs every number; give a value to {names}")
    compiled = trainer.compile({})
    strengths = trainer.get_strengths({})
    if any(term.refine for term in compiled.terms):
        raise Error("learned structure is not one convex problem; give the term its matrices")
    template = ProblemTemplate(compiled, compiled.terms, strengths)
    if len(unidentified := trainer.get_template(compiled, strengths).unidentified):
        template.constrain(unidentified)
    problem = template.create_problem(strengths)
    require_memory(_CVXPY_BYTES_PER_ENTRY * problem.risk.product_cost, "the CVXPY form")
    outputs = problem.shape[0]
    output_shape = () if trainer.data.target.is_single else (outputs,)
    coef = cp.reshape(
        cp.Variable((*output_shape, compiled.feature_count), name="coef"), (outputs, compiled.feature_count), order="C"
    )
    parts = [coef @ sp.diags_array(compiled.scale)]
    definitions = []
    intercept_count = 0 if compiled.risk.intercept is None else 1
    if latent_count := compiled.variable_count - compiled.feature_count - intercept_count:
        parts.append(cp.Variable((outputs, latent_count), name="latent"))
    if intercept_count:
        intercept = cp.reshape(cp.Variable(output_shape, name="intercept"), (outputs, 1), order="C")
        parts.append(cp.Variable((outputs, 1), name="centred_intercept"))
        definitions.append(parts[-1] == intercept + coef @ np.reshape(compiled.center, (-1, 1)))
    lowered = lower_to_cvxpy(problem, cp.hstack(parts))
    return cp.Problem(lowered.objective, [*lowered.constraints, *definitions])
