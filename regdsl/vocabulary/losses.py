"""The losses. Below, f is the prediction, r = y − f, and classes are y = ±1."""

from typing import Annotated

from regdsl.language.nodes import is_number
from regdsl.language.parameter_types import Fraction, Positive, create_choice_type
from regdsl.language.registry import REGISTRY, ParameterType, register_function
from regdsl.vocabulary.context import BuildContext
from regdsl_solvers.objective import losses

_TWEEDIE_POWER = ParameterType(
    "a number between 1 and 2 (for 1 use poisson, and for 2 gamma)", lambda value: is_number(value) and 1 < value < 2
)


@register_function("loss", formula="½(y − f)²")
def squared(context: BuildContext) -> losses.Loss:
    """Least squares."""
    return losses.Squared()


@register_function("loss", formula="huber(y − f; {delta})")
def huber(context: BuildContext, delta: Positive = 1.0) -> losses.Loss:
    """Robust regression: ½r² while abs(r) ≤ delta, and linear beyond.

    Parameters
    ----------
    delta : float, default 1.0
        The residual at which the loss becomes linear, in the units of y.
    """
    return losses.Huber(delta)


@register_function("loss", formula="max({tau}·(y − f), ({tau} − 1)·(y − f))")
def quantile(context: BuildContext, tau: Fraction = 0.5) -> losses.Loss:
    """Quantile regression (the pinball loss): predicts the tau quantile of y.

    Parameters
    ----------
    tau : float, default 0.5
        The quantile, strictly between 0 and 1.
    """
    return losses.Quantile(tau)


@register_function("loss", formula="exp(f) − y·f")
def poisson(context: BuildContext) -> losses.Loss:
    """Poisson regression for counts. The prediction is exp(f)."""
    return losses.Poisson()


@register_function("loss", formula="y·exp(−f) + f")
def gamma(context: BuildContext) -> losses.Loss:
    """Gamma regression for positive amounts, such as claim sizes. The prediction is exp(f)."""
    return losses.Gamma()


@register_function("loss", formula="y·exp((1 − {power})·f)/({power} − 1) + exp((2 − {power})·f)/(2 − {power})")
def tweedie(context: BuildContext, power: Annotated[float, _TWEEDIE_POWER] = 1.5) -> losses.Loss:
    """Tweedie regression for amounts with exact zeros, such as a policy's total claims. The prediction is exp(f).

    Parameters
    ----------
    power : float, default 1.5
        The variance is proportional to the mean to this power, strictly between 1 (`poisson`) and 2 (`gamma`).
    """
    return losses.Tweedie(power)


@register_function("loss", formula="(y + {theta})·log(exp(f) + {theta}) − y·f")
def negative_binomial(context: BuildContext, theta: Positive = 1) -> losses.Loss:
    """Regression for overdispersed counts. The prediction is exp(f).

    Parameters
    ----------
    theta : float, default 1
        The variance is mean + mean²/theta, so a large theta approaches `poisson`.
    """
    return losses.NegativeBinomial(theta)


@register_function("loss", formula="log(1 + exp(f)) − y·f")
def binomial(context: BuildContext) -> losses.Loss:
    """Logistic regression for a proportion y, with the number of trials as the sample weight. The prediction is the
    probability."""
    return losses.Binomial()


@register_function("loss", formula="event·(log Σ over the rows j at risk of exp(fⱼ) − f)", is_shift_invariant=True)
def cox(context: BuildContext, ties: Annotated[str, create_choice_type("efron", "breslow")] = "efron") -> losses.Loss:
    """The Cox proportional hazards model. y has the columns time and event, and there is no intercept. The prediction
    is the relative hazard exp(f).

    Parameters
    ----------
    ties : {efron, breslow}, default efron
        The approximation for events at equal times.
    """
    return losses.Cox(ties)


@register_function("loss", formula="log(1 + exp(−y·f))")
def logistic(context: BuildContext) -> losses.Loss:
    """Logistic regression, with class probabilities."""
    return losses.Logistic()


@register_function("loss", formula="max(0, 1 − y·f)")
def hinge(context: BuildContext) -> losses.Loss:
    """The loss of the support vector machine. It gives no probabilities."""
    return losses.Hinge()


@register_function("loss", formula="max(0, 1 − y·f)²")
def squared_hinge(context: BuildContext) -> losses.Loss:
    """A smooth variant of the hinge loss."""
    return losses.SquaredHinge()


@register_function("loss", formula="max(0, 1 − y·f)² if y·f ≥ −1, else −4·y·f")
def modified_huber(context: BuildContext) -> losses.Loss:
    """A smooth variant of the hinge loss that is less sensitive to mislabelled rows."""
    return losses.ModifiedHuber()


@register_function("loss", formula="log Σₖ exp(fₖ) − f_y")
def multinomial(context: BuildContext) -> losses.Loss:
    """Softmax cross-entropy, with one row of W per class."""
    return losses.Multinomial(len(context.data.target.columns))


# The names of the losses that take class labels.
CLASSIFICATION_LOSSES = frozenset(name for name in REGISTRY["loss"] if losses.get_loss_type(name).classifies)
