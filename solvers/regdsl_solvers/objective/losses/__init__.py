"""The losses. Importing a module makes its losses known to `get_loss_type`."""

from regdsl_solvers.objective.losses.base import Cells, Expansion, Loss, WeightedLoss, add_loss_alias, get_loss_type
from regdsl_solvers.objective.losses.binomial import Binomial, NegativeBinomial
from regdsl_solvers.objective.losses.cox import Cox
from regdsl_solvers.objective.losses.cross_entropy import Logistic, Multinomial
from regdsl_solvers.objective.losses.custom import CustomLoss, get_custom_loss_type
from regdsl_solvers.objective.losses.hessian import LossHessian
from regdsl_solvers.objective.losses.log_link import Gamma, Poisson, Tweedie
from regdsl_solvers.objective.losses.numerics import sigmoid
from regdsl_solvers.objective.losses.piecewise import (
    Hinge,
    Huber,
    Margin,
    ModifiedHuber,
    Quantile,
    Squared,
    SquaredHinge,
)

__all__ = [
    "Binomial",
    "Cells",
    "Cox",
    "CustomLoss",
    "Expansion",
    "Gamma",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "LossHessian",
    "Margin",
    "ModifiedHuber",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "Quantile",
    "Squared",
    "SquaredHinge",
    "Tweedie",
    "WeightedLoss",
    "add_loss_alias",
    "get_custom_loss_type",
    "get_loss_type",
    "sigmoid",
]
