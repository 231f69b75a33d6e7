"""The trainer and the cross-validator for rows that stay on the workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from regdsl.common.errors import Error, create_spec_error
from regdsl.distributed.compilation import compute_null_expansion, create_block_risk, create_compiler_input
from regdsl.distributed.dataset import DistributedDataset
from regdsl.distributed.folds import assign_folds
from regdsl.distributed.statistics import compute_statistics
from regdsl.language.nodes import Call, unwrap_value
from regdsl.language.registry import REGISTRY, iter_arguments
from regdsl.language.spec import Assignment, Spec
from regdsl.language.statements import OPTIONS
from regdsl.model.feature_statistics import FeatureStatistics
from regdsl.model.predictor import Predictor
from regdsl.training.binding import get_loss_name
from regdsl.training.compiler import CompiledSpec
from regdsl.training.fold import FoldEvaluator, FoldOutcome
from regdsl.training.template import ProblemTemplate
from regdsl.training.trainer import Settings, TrainedModel, Trainer
from regdsl.training.validation import CrossValidator
from regdsl_solvers.common.arrays import Array, divide_safely
from regdsl_solvers.deadline import check_deadline
from regdsl_solvers.distributed.block_sums import Sums, sum_by_output, sum_losses
from regdsl_solvers.distributed.expansion import Expansion
from regdsl_solvers.distributed.newton import BlockNewton, SeparationError
from regdsl_solvers.distributed.risk import BlockRisk
from regdsl_solvers.duality.diagnosis import check_feasible, isolate_term
from regdsl_solvers.duality.identifiability import compute_prediction_moments
from regdsl_solvers.objective.losses import Loss, get_loss_type
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem

# Relative to the columns' scale. A variance above it is far from rounding error, however the loss weights the rows.
_MIN_EVIDENT_VARIANCE = 1e-3
_UNDISTRIBUTABLE_OPTIONS = {
    "split": "the folds are assigned within each block, which does not know the order of all rows",
    "relax": "each refit would take as many passes as a fit",
    "class_weight": "a block does not know the classes' totals; pass the weights as sample_weight",
}


def check_distributable(spec: Spec) -> None:
    """Raise an error if `spec` needs all rows in one process. No row is read."""

    def create_error(call: Any, reason: str) -> Error:
        call = unwrap_value(call)
        return create_spec_error(f"'{call.name}' cannot run on distributed rows: {reason}", call.span)

    loss_type = get_loss_type(get_loss_name(spec))
    if not loss_type.smooth:
        advice = f"; '{loss_type.smooth_alternative}' takes tens" if loss_type.smooth_alternative else ""
        raise create_error(spec.loss_call, f"a nonsmooth loss takes thousands of passes{advice}")
    if loss_type.couples_rows:
        raise create_error(spec.loss_call, "its risk sets order all the rows by time, so it is not a sum over blocks")
    if not loss_type.has_conjugate:
        raise create_error(spec.loss_call, "the gap of a distributed fit needs the conjugate, which is unknown")
    for name, reason in _UNDISTRIBUTABLE_OPTIONS.items():
        if spec.options[name] != OPTIONS[name][1]:
            raise Error(f"the option '{name}' cannot run on distributed rows: {reason}")
    for encoder in spec.features:
        advice = "encode the column in the Dask frame, or give it a categorical dtype"
        raise create_error(encoder, f"encoders are learned from each fold's rows in one process; {advice}")
    if spec.kernel_call is not None:
        raise create_error(spec.kernel_call, "a kernel compares every row with every other")
    if spec.output_call is not None:
        raise create_error(spec.output_call, "an output code is learned from all the rows at once")
    for penalty in spec.penalties:
        if REGISTRY["term"][penalty.call.name].fits_rows:
            raise create_error(penalty.call, "its weights come from a ridge fit to the rows in one process")
    for statement, statement_type in spec.iter_calls():
        for value, _, parameter_type in iter_arguments(statement, statement_type):
            if parameter_type.category != "reduction":
                continue
            reduction = unwrap_value(value)
            if hasattr(reduction, "transform"):
                raise create_error(statement, "a transformer needs the training rows in one process; give a matrix")
            if isinstance(reduction, Call) and REGISTRY["reduction"][reduction.name].needs_training_rows(reduction):
                raise create_error(
                    reduction, "it needs the training rows in one process; give a matrix, or a sample as on="
                )


@dataclass(frozen=True, eq=False)
class _CompiledRisk:
    compiled: CompiledSpec
    risk: BlockRisk
    null_expansion: Expansion


class ClusterTrainer(Trainer):
    """Compiles the spec from column statistics, and solves it on the workers' rows with `BlockNewton`."""

    def __init__(self, spec: Spec, dataset: DistributedDataset, settings: Settings) -> None:
        self.dataset = dataset
        self.statistics = compute_statistics(
            dataset,
            is_quadratic=get_loss_type(get_loss_name(spec)).is_quadratic,
            has_intercept=spec.options["intercept"],
        )
        self._compiled_risk: _CompiledRisk | None = None
        super().__init__(spec, create_compiler_input(dataset, self.statistics), settings)

    @classmethod
    def from_collections(cls, spec: Spec, X: Any, y: Any, settings: Settings, **per_row: Any) -> ClusterTrainer:
        check_distributable(spec)
        return cls(spec, DistributedDataset.from_collections(spec, X, y, **per_row), settings)

    @property
    def shape(self) -> tuple[int, int]:
        return self.statistics.row_count, len(self.statistics.means)

    @property
    def labeled_row_count(self) -> int:
        return self.statistics.labeled_row_count

    @property
    def has_offset(self) -> bool:
        return self.statistics.has_offset

    @property
    def saturated_loss(self) -> float:
        assert self._compiled_risk is not None
        return self._compiled_risk.null_expansion.saturated_loss

    def compute_moments(self, compiled: CompiledSpec, directions: Array) -> Array:
        """Take a pass, unless the null model's Hessian already shows that the rows vary along every direction."""
        cached = self._get_compiled_risk(compiled)
        width = compiled.variable_count
        if compiled.risk.intercept is not None and len(cached.null_expansion.columns):
            basis = np.vstack([directions, np.arange(width) == compiled.risk.intercept])
            moments = basis @ cached.null_expansion.hessians.sum(axis=0)[:width, :width] @ basis.T
            if np.linalg.eigvalsh(moments)[0] > _MIN_EVIDENT_VARIANCE * moments[-1, -1]:
                return np.asarray(moments)
        coefficients = directions[:, : compiled.feature_count] / compiled.scale
        intercepts = coefficients @ (self.dataset.feature_shift - compiled.center)
        return cached.risk.run_pass(partial(_sum_prediction_moments, np.column_stack([coefficients, intercepts])))[0]

    def describe_features(self, model: TrainedModel) -> FeatureStatistics:
        return FeatureStatistics.from_moments(self.data, model.linear_predictor.coef)

    def fix_directions(self, template: ProblemTemplate, directions: Array) -> None:
        template.constrain(directions)

    def create_pipeline(self, compiled: CompiledSpec, problem: Problem, repeats: int) -> BlockNewton:
        cached = self._get_compiled_risk(compiled)
        settings = self.settings
        return BlockNewton(cached.risk, cached.null_expansion, problem, settings.solver, settings.tol, repeats)

    def _get_compiled_risk(self, compiled: CompiledSpec) -> _CompiledRisk:
        if self._compiled_risk is None or self._compiled_risk.compiled is not compiled:
            if any(term.features is not None for term in compiled.terms):
                raise Error(
                    "a nonlinear reduction cannot run on distributed rows: it is learned from all of them at once"
                )
            risk = create_block_risk(self.dataset, self.statistics, compiled)
            self._compiled_risk = _CompiledRisk(compiled, risk, compute_null_expansion(risk, self.statistics, compiled))
        return self._compiled_risk

    def estimate_lambda_max(self, compiled: CompiledSpec, problem: Problem, term: Sequence[int]) -> float:
        return self.create_pipeline(compiled, isolate_term(problem, term), repeats=2).compute_lambda_max()

    def check_solvable(self, chosen: Assignment) -> None:
        """Check feasibility only. `BlockNewton` detects separation during the fit."""
        check_feasible(self.get_pipeline(self.compile(chosen), self.get_strengths(chosen))[1].problem)


def _sum_prediction_moments(directions: Array, block: Risk) -> Sums:
    return (compute_prediction_moments(block, directions),)


@dataclass(eq=False)
class _DistributedFold:
    spec: Spec
    training: DistributedDataset
    held_out: DistributedDataset
    settings: Settings
    loss: Loss
    # Set once a fit finds that the training rows are separable. Such a fold cannot rank the assignments.
    separation_error: SeparationError | None = None

    @cached_property
    def _trainer(self) -> ClusterTrainer:
        return ClusterTrainer(self.spec, self.training, self.settings)

    def evaluate(self, assignments: Sequence[Assignment], metric: str) -> list[FoldOutcome]:
        """Fit each assignment, then compute all their held-out losses in one pass."""
        check_deadline()
        try:
            fits = [] if self.separation_error else self._trainer.fit_path(assignments)
        except SeparationError as error:
            self.separation_error = error
        if self.separation_error:
            return [FoldOutcome(np.nan, 0.0)] * len(assignments)
        points = np.array([self._compute_block_coefficients(trained.linear_predictor) for trained in fits])
        losses, weights = self.held_out.sum_risks(self.loss, partial(_sum_held_out_losses, points))
        is_equal = self.spec.options["task_weight"] == "equal"
        output_weights = divide_safely(1.0, weights) if is_equal else np.ones(len(weights))
        scores = divide_safely(self.loss.class_count * losses @ output_weights, weights @ output_weights, np.nan)
        return [
            FoldOutcome(score, trained.result.objective - self._trainer.saturated_loss)
            for score, trained in zip(scores, fits, strict=True)
        ]

    def _compute_block_coefficients(self, model: Predictor) -> Array:
        """Return the model's coefficients on the blocks' columns. A task without training rows gets the mean model."""
        point = np.column_stack([model.coef, model.intercept + model.coef @ self.held_out.feature_shift])
        by_task = [model.get_task_coefficients(point, task) for task in range(model.target.task_count)]
        return np.stack(by_task, axis=1).reshape(point.shape)


def _sum_held_out_losses(points: Array, block: Risk) -> Sums:
    """Return the weighted loss by point and output, and the weight by output."""
    return np.array([sum_losses(block, block.predict(point)) for point in points]), sum_by_output(block, block.weights)


class ClusterValidator(CrossValidator):
    """Scores by the held-out loss. The folds run one after another, because each pass already uses every worker."""

    def create_folds(self, trainer: Trainer, cv: Any, settings: Settings, loss: Loss) -> Sequence[FoldEvaluator]:
        assert isinstance(trainer, ClusterTrainer)
        spec = trainer.spec
        dataset = trainer.dataset
        fold_count = spec.options["folds"] if cv is None else cv
        if not isinstance(fold_count, int | np.integer) or fold_count < 2:
            raise Error(
                f"on distributed rows cv must be a number of folds of at least 2, got {cv!r}; "
                "use groups= to keep rows together"
            )
        if (metric := spec.options["metric"]) != "loss":
            raise Error(
                f"on distributed rows tuning uses the held-out loss, which is a sum over blocks; remove metric={metric}"
            )
        functions, fold_count = assign_folds(trainer.statistics.unit_counts, dataset.block_count, int(fold_count))
        select_fold = partial(dataset.select_fold, functions)
        self._distributed_folds = [
            _DistributedFold(
                spec, select_fold(index, held_out=False), select_fold(index, held_out=True), settings, loss
            )
            for index in range(fold_count)
        ]
        return self._distributed_folds

    def _run_folds(self, assignments: Sequence[Assignment], metric: str) -> Iterator[list[FoldOutcome]]:
        yield from (fold.evaluate(assignments, metric) for fold in self._distributed_folds)
        errors = [fold.separation_error for fold in self._distributed_folds if fold.separation_error]
        if len(errors) == len(self._distributed_folds):
            raise errors[0]
