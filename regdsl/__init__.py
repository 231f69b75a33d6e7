"""Structured regularization: write down a loss and what you know, and get the certified optimum.

Every function of the spec language is an attribute too: `regdsl.compress(P, regdsl.l1)`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from regdsl import vocabulary
from regdsl.api.denoising import denoise
from regdsl.api.fitting import fit, path
from regdsl.api.inspection import explain, to_cvxpy
from regdsl.api.results import Fit, Path, load
from regdsl.common.errors import ConvergenceWarning, DataWarning, Error
from regdsl.language.builder import create_builder_function
from regdsl.language.nodes import tune
from regdsl.language.parser import parse, read
from regdsl.language.registry import get_function_names
from regdsl.language.spec import Spec
from regdsl_grammar import did_you_mean

if TYPE_CHECKING:
    # A generated stub that declares the names which `__getattr__` provides.
    from regdsl._dynamic_names import *  # noqa: F403

# The module of each name that is imported on first access, because it loads scikit-learn or another slow library.
_LAZY_MODULES = {
    "ActiveLearner": "regdsl.api.active.learner",
    "Classifier": "regdsl.api.estimators",
    "Regressor": "regdsl.api.estimators",
    "check_penalty": "regdsl.extensions",
    "compare": "regdsl.api.comparison",
    "evaluate": "regdsl.api.evaluation.nested",
    "graphical_lasso": "regdsl_solvers.methods.graphical_lasso",
    "learning_curves": "regdsl.api.active.simulation",
    "register": "regdsl.extensions",
    "stability_selection": "regdsl.api.evaluation.stability",
}

__all__ = [
    "ConvergenceWarning",
    "DataWarning",
    "Error",
    "Fit",
    "Path",
    "Spec",
    "denoise",
    "explain",
    "fit",
    "load",
    "parse",
    "path",
    "read",
    "to_cvxpy",
    "tune",
    "vocabulary",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(import_module(_LAZY_MODULES[name]), name)
    if name in get_function_names():
        return create_builder_function(name)
    raise AttributeError(f"module 'regdsl' has no attribute {name!r}{did_you_mean(name, __dir__())}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, *get_function_names()})
