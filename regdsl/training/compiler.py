"""Compiles a spec on some rows: builds its terms and its risk, and converts solutions back to the user's units.

The variables of one output are the p coefficients, then each term's own variables, then the intercept.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from regdsl.common.errors import create_spec_error
from regdsl.data.dataset import Dataset
from regdsl.data.observations import Observations
from regdsl.data.scaling import create_centered_design
from regdsl.data.standardization import compute_column_scales
from regdsl.language.memo import compute_fingerprint
from regdsl.language.nodes import Call, find_unused_name, unwrap_value
from regdsl.language.registry import get_definition, iter_arguments
from regdsl.language.spec import Spec
from regdsl.language.statements import CODE, KERNEL, LOSS, REQUIREMENT, TERM
from regdsl.model.predictor import Predictor
from regdsl.model.terms import FeatureMap, Term
from regdsl.training.encoding import depends_on_rows, encode_dataset
from regdsl.vocabulary.context import BuildContext
from regdsl_solvers.common.arrays import Array, Index, Mask, divide_safely, to_dense
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.objective.folds import Holdout, share_design
from regdsl_solvers.objective.losses import Loss
from regdsl_solvers.objective.risk import MIN_COLUMN_NORM
from regdsl_solvers.problem import Pair, Problem
from regdsl_solvers.routing.pipeline import Pipeline

_RIDGE_TOLERANCE = 1e-8


class CompiledSpec:
    """A spec on some rows. Only strengths may still be open.

    Parameters
    ----------
    spec : Spec
    inputs : Dataset
        The rows before the spec's encoders. The attribute `data` has them as features.
    previous : CompiledSpec, optional
        The same rows under other hyperparameters. Its features, kernel and reductions are reused if unchanged.
    """

    def __init__(self, spec: Spec, inputs: Dataset, previous: CompiledSpec | None = None) -> None:
        self.spec = spec
        self.inputs = inputs
        self._encoding_key = compute_fingerprint(spec.features)
        if previous is not None and previous._encoding_key == self._encoding_key:
            self.data: Dataset = previous.data
        else:
            self.data = encode_dataset(spec, inputs)
        data = self.data
        self._feature_key = self._encoding_key, compute_fingerprint((spec.kernel_call, spec.options["standardize"]))
        if previous is not None and previous._feature_key == self._feature_key:
            self.context: BuildContext = replace(previous.context, spec=spec)
        else:
            self.context = _create_context(spec, data)
        context = replace(self.context, fit_ridge=cache(partial(_fit_ridge, spec, data)))
        self.feature_count = context.size
        self.scale = np.ones(self.feature_count) if context.scale is None else context.scale
        self._loss: Loss = context.build(spec.loss_call, LOSS)
        if spec.output_call is not None:  # an invalid code is rejected before tuning
            BuildContext(spec, data, data.X.shape[1]).build(spec.output_call, CODE)
        self.terms: list[Term] = [context.build(penalty.term, TERM) for penalty in spec.penalties]
        self.terms += [context.build(requirement, REQUIREMENT) for requirement in spec.requirements]

        has_intercept = spec.options["intercept"]
        self._couples_intercept = has_intercept and any(term.couples_intercept for term in self.terms)
        # A penalized intercept shrinks toward 0, so y is centered like X.
        self._target_mean = _compute_mean(data) if self._couples_intercept and self._loss.has_target_units else 0.0
        is_known = data.row_weights > 0
        # Rows without a known target leave here, so that they cost the solvers nothing.
        self._known_rows: Index | slice = slice(None) if is_known.all() else np.flatnonzero(is_known)
        self._known_data = context.data if is_known.all() else context.data.take(np.flatnonzero(is_known))
        self.observations = self._create_observations(self._known_data)

        blocks = [
            np.zeros((len(data.Y), term.latent_count)) if term.features is None else to_dense(term.features(data.X))
            for term in self.terms
        ]
        border = np.hstack([*blocks, np.ones((len(data.Y), 1 if has_intercept else 0))])[self._known_rows]
        self.variable_count = self.feature_count + border.shape[1]
        ends = self.feature_count + np.cumsum([block.shape[1] for block in blocks], dtype=int)
        self._own_variables = [np.arange(end - block.shape[1], end) for block, end in zip(blocks, ends, strict=True)]
        sort = self.observations.sort_by_task
        design, self.center = create_centered_design(
            sort(self._known_data.X),
            sort(self._known_data.row_weights),
            context.data.column_moments[0],
            self.scale,
            sort(border),
            center=has_intercept or self._loss.is_survival,
            center_sparse=self._couples_intercept,
        )
        self.risk = self.observations.create_risk(design, self.variable_count - 1 if has_intercept else None)
        self._supply_column_norms(border)
        # In a least-squares fold on a shared design, the rows that it leaves out.
        self.holdout: Holdout | None = None

    def _supply_column_norms(self, border: Array) -> None:
        """Derive the design's column norms from the moments of X, if the risk weights its rows as those do."""
        data = self._known_data
        is_complete = not (np.isnan(data.Y).any() or self.observations.constant_outputs)
        if is_complete and data.task is None and self.spec.options["class_weight"] != "balanced":
            means, deviations = self.context.data.column_moments
            norms = np.hypot(deviations, means - self.center) / self.scale
            norms = np.append(norms, np.sqrt(data.weights @ border**2 / data.weights.sum()))
            self.risk.set_cached(exact_column_norms=np.where(norms > MIN_COLUMN_NORM, norms, 0.0))

    def _create_observations(self, data: Dataset) -> Observations:
        if self._target_mean:
            data = replace(data, Y=data.Y - self._target_mean)
        free_intercepts = self.spec.options["intercept"] and not self._couples_intercept
        return create_observations(self.spec, data, self._loss, free_intercepts=free_intercepts)

    @property
    def is_learned(self) -> bool:
        """Whether a term learns its structure from the coefficients."""
        return any(term.refine is not None for term in self.terms)

    @property
    def absorbs_constants(self) -> bool:
        """Whether a constant in the predictions is free: the intercept is unpenalized, or the loss ignores it."""
        return self._loss.is_survival or (self.spec.options["intercept"] and not self._couples_intercept)

    @property
    def can_share_design(self) -> bool:
        """Whether the terms would be the same on any subset of the rows, so that `create_folds` leaks nothing."""
        if self.is_learned or self.context.kernel is not None or self.spec.output_call is not None:
            return False
        if self.context.scale is not None and self.spec.requirements:
            return False
        if any(term.depends_on_rows for term in self.terms) or depends_on_rows(self.spec, self.data):
            return False
        for call, parameter_type in self.spec.iter_calls():
            for value, _, argument_type in iter_arguments(call, parameter_type):
                if argument_type.category != "reduction":
                    continue
                reduction = unwrap_value(value)
                if self.context.scale is not None or hasattr(reduction, "fit"):
                    return False
                if isinstance(reduction, Call) and get_definition(reduction, argument_type).needs_training_rows(
                    reduction
                ):
                    return False
        return True

    def create_folds(self, training_masks: Sequence[Mask]) -> list[CompiledSpec] | None:
        """Return the spec on each subset of the rows. The other rows get the weight 0, so X is not copied.

        Return None if a subset must be centered on its own rows.
        """
        masks = [mask[self._known_rows] for mask in training_masks]
        scales = compute_column_scales(self._known_data, self.spec.options["standardize"], np.array(masks))
        folds = []
        for index, mask in enumerate(masks):
            fold = copy(self)
            fold_data = replace(self._known_data, weights=self._known_data.weights * mask)
            fold.observations = self._create_observations(fold_data)
            fold.risk = fold.observations.create_risk(self.risk.design, self.risk.intercept)
            if scales is not None:
                fold.scale = scales[index]
            folds.append(fold)
        if self.absorbs_constants and any(fold.risk.has_offset_column for fold in folds):
            return None
        extra_variables = np.ones(self.variable_count - self.feature_count)
        shared = share_design(
            self.risk,
            [fold.risk for fold in folds],
            [self.observations.sort_by_task(mask) for mask in masks],
            [np.r_[self.scale / fold.scale, extra_variables] for fold in folds],
        )
        is_enforced = any(term.enforce is not None for term in self.terms)
        for fold, (risk, holdout) in zip(folds, shared, strict=True):
            fold.risk = risk
            fold.holdout = None if is_enforced else holdout
        return folds

    def get_variable_indices(self, term_index: int, term: Term) -> Index:
        """Return the variables that a term's operators read."""
        intercept = [self.risk.intercept] if term.couples_intercept and self.risk.intercept is not None else []
        parts = np.arange(self.feature_count), self._own_variables[term_index], np.array(intercept, dtype=np.intp)
        return np.concatenate(parts)

    def convert_to_user_units(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the features' coefficients and the intercepts. Leading axes of `coefficients` are a batch."""
        coef: Array = coefficients[..., : self.feature_count] / self.scale
        for term in self.terms:
            if term.enforce is not None:
                coef = term.enforce(coef.reshape(-1, self.feature_count)).reshape(coef.shape)
        intercept = np.full(coef.shape[:-1], self._target_mean)
        if self.risk.intercept is not None:
            intercept += coefficients[..., self.risk.intercept] - coef @ self.center
        if self._loss.couples_outputs:  # only the differences between the classes are determined
            by_class = intercept.reshape(*coef.shape[:-2], self._loss.class_count, -1)
            by_class -= by_class.mean(axis=-2, keepdims=True)
        for output, constant in self.observations.constant_outputs.items():
            if not self.spec.requirements:
                coef[..., output, :] = 0
            intercept[..., output] = constant - coef[..., output, :] @ self.center
        return coef, intercept

    def create_predictor(self, coefficients: Array) -> Predictor:
        coef, intercept = self.convert_to_user_units(coefficients)
        extras = [
            (term.features, coefficients[:, variables])
            for term, variables in zip(self.terms, self._own_variables, strict=True)
            if term.features is not None
        ]
        for _, extra_coef in extras:
            extra_coef[list(self.observations.constant_outputs)] = 0
        return Predictor(
            self.data.target,
            self._loss.name,
            coef + 0.0,  # without negative zeros
            intercept,
            self.context.kernel,
            tuple(extras),
            empty_outputs=self.observations.empty_outputs,
            loss_parameters=self._loss.parameters,
            encoding=self.data.encoding,
        )

    def extract_structure(self, terms: Sequence[Term], coefficients: Array) -> dict[str, Any]:
        """Return the entries of `Fit.structure`. A name that several terms use gets a suffix."""
        structure: dict[str, Any] = {}
        for index, term in enumerate(terms):
            if term.structure is not None:
                for name, value in term.structure(coefficients[:, self.get_variable_indices(index, term)]).items():
                    structure[find_unused_name(name, structure)] = value
        return structure


def create_observations(spec: Spec, data: Dataset, loss: Loss, *, free_intercepts: bool) -> Observations:
    """Return the cells of `data`, weighted as the spec's options say."""
    task_weight = spec.options["task_weight"]
    class_weight = spec.options["class_weight"]
    return Observations(data, loss, task_weight, free_intercepts=free_intercepts, class_weight=class_weight)


def _compute_mean(data: Dataset) -> float:
    """Return the weighted mean of the known values of Y, less the offset."""
    values = data.Y if data.offset is None else data.Y - data.offset
    return float(divide_safely(np.sum(data.weights @ np.nan_to_num(values)), np.sum(data.weights @ ~np.isnan(values))))


def _fit_ridge(spec: Spec, data: Dataset) -> Array:
    """Return the coefficients under a Gaussian prior in which the signal is as large as the noise.

    That is the strength features / rows, on variables of unit variance. It needs no tuning.
    """
    compiled = CompiledSpec(Spec(loss_call=spec.loss_call, given_options=spec.given_options), data)
    count = compiled.feature_count
    risk = compiled.risk
    curvatures = np.array(risk.column_norms**2 if risk.loss.is_quadratic else risk.curvature_scale)[:count]
    for variable in data.compound_variables:
        if not variable.has_units and compiled.spec.options["standardize"] is not True:
            curvatures[variable.value_features] = curvatures[variable.value_features].sum()
    strength = count * risk.output_count / np.count_nonzero(risk.weights)
    ridge = Pair(Quadratic(strength * curvatures), Select(np.arange(count), compiled.variable_count))
    return Pipeline(Problem(risk, (ridge,)), "native", _RIDGE_TOLERANCE, 1).solve().solution.coefficients[:, :count]


def _create_context(spec: Spec, data: Dataset) -> BuildContext:
    """Return the context in which terms are built: the rows in the kernel's features, or else with their scales."""
    if spec.kernel_call is None:
        return BuildContext(spec, data, data.X.shape[1], compute_column_scales(data, spec.options["standardize"]))
    for statement, parameter_type in spec.iter_calls():
        call = unwrap_value(statement)
        if parameter_type in (TERM, REQUIREMENT) and not get_definition(call, parameter_type).allowed_with_kernel(call):
            cause = f"a kernel's features have no order or names, so it takes plain l2 and project only, not {call!r}"
            raise create_spec_error(cause, call.span)
    kernel: FeatureMap = BuildContext(spec, data, data.X.shape[1]).build(spec.kernel_call, KERNEL)
    mapped = replace(data, X=kernel(data.X), columns=None, given_variables=None)
    return BuildContext(spec, mapped, mapped.X.shape[1], kernel=kernel, kernel_columns=data.columns)
