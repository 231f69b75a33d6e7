"""The models that an evaluation compares, and the metric that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.data.metrics import Metric, get_metric
from regdsl.language.nodes import Call, unwrap_value
from regdsl.language.registry import get_definition
from regdsl.language.spec import LOSS, RELAX, Spec
from regdsl.language.statements import ENCODER
from regdsl.model.evaluation import NULL_MODEL, PLAIN_L2
from regdsl.training.binding import get_loss_name
from regdsl.training.tuning import get_middle_candidates
from regdsl.vocabulary.context import BuildContext
from regdsl_solvers.objective.losses import Loss, get_loss_type


@dataclass(frozen=True, eq=False)
class Candidate:
    """A spec, and all the rows as it reads them."""

    spec: Spec
    data: Dataset

    @property
    def loss_type(self) -> type[Loss]:
        return get_loss_type(get_loss_name(self.spec))


def create_baselines(first: Candidate) -> dict[str, Candidate]:
    """Return the models that have the loss, the options and the columns of `first`, and none of its knowledge."""
    options = {name: value for name, value in first.spec.given_options.items() if name != RELAX}
    spec = Spec().loss(first.spec.loss_call).option(**options)
    encoders = [each for each in first.spec.features if not get_definition(unwrap_value(each), ENCODER).is_nonlinear]
    constant = replace(first.data, X=np.zeros((len(first.data.Y), 1)), columns=None)
    return {
        PLAIN_L2: Candidate(replace(spec, features=tuple(encoders)).penalty(Call("l2")), first.data),
        NULL_MODEL: Candidate(spec.penalty(1 * Call("l2")), constant),
    }


def check_same_target(candidates: Mapping[str, Candidate]) -> None:
    (first_name, first), *others = candidates.items()
    for name, other in others:
        if other.data.target.family != first.data.target.family:
            raise Error(
                f"the specs must all predict classes, numbers or survival times, but {first_name!r} has the "
                f"{first.loss_type.name} loss and {name!r} the {other.loss_type.name} loss"
            )


def select_metric(name: str | None, candidates: Mapping[str, Candidate]) -> tuple[str, Metric]:
    """Return the metric `name`, or by default that of the first spec. A metric of the loss uses the first spec's."""
    first = next(iter(candidates.values()))
    incomparable = [key for key, other in candidates.items() if not _has_same_link(first.loss_type, other.loss_type)]
    if name is None:
        default = "accuracy" if first.loss_type.classifies else "r2" if incomparable else first.loss_type.score_metric
        name = default if first.spec.options["metric"] == "loss" else str(first.spec.options["metric"])
    metric = get_metric(name, first.data.target)
    if not metric.needs_loss:
        return name, metric
    if incomparable:
        raise Error(
            f"the metric {name!r} takes the first spec's {first.loss_type.name} loss, which cannot score the "
            f"{candidates[incomparable[0]].loss_type.name} loss of {incomparable[0]!r}; choose another metric"
        )
    spec = first.spec.with_chosen(get_middle_candidates(first.spec))
    return name, metric.with_loss(BuildContext(spec, first.data, first.data.X.shape[1]).build(spec.loss_call, LOSS))


def _has_same_link(first: type[Loss], other: type[Loss]) -> bool:
    """Return whether the linear predictors of two losses are on one scale."""
    both_log = first.has_log_link and other.has_log_link
    return first is other or both_log or (first.has_target_units and other.has_target_units)
