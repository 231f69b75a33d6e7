"""Fits a spec on some rows, at one or many values of its hyperparameters."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from numbers import Real
from typing import Any, Protocol, Self

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.labels.enforcement import create_enforcer
from regdsl.language.spec import RELAX, Assignment, Spec
from regdsl.model.feature_statistics import FeatureStatistics
from regdsl.model.predictor import Decoder, Predictor
from regdsl.model.terms import Structure, Term
from regdsl.training.baseline import estimate_baselines
from regdsl.training.compiler import CompiledSpec
from regdsl.training.relaxation import refit_structure, selects_structure
from regdsl.training.template import ProblemTemplate
from regdsl_solvers.common.arrays import Array, Mask
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.diagnosis import (
    SEPARABLE_MESSAGE,
    check_feasible,
    check_not_separable,
    compute_lambda_max,
    isolate_term,
)
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.duality.identifiability import compute_prediction_moments, find_unidentified_directions
from regdsl_solvers.objective.atoms import Atom
from regdsl_solvers.problem import SCALE_FLOOR, Problem
from regdsl_solvers.routing.pipeline import Pipeline, Result
from regdsl_solvers.routing.rewrites import LeastSquaresCompression

# About how often tuning solves a problem at different strengths.
_TUNING_REPEATS = 12
# Validation scores need fewer digits than the final fit.
_FOLD_TOLERANCE = 1e-4
# A scan of a grid on large data needs fewer still, since neighboring strengths differ by about 1e-2.
_SCAN_TOLERANCE = 3e-4

type DecoderLearner = Callable[[Spec, Dataset, Settings, Any], tuple[Decoder, Structure]]


@dataclass(frozen=True)
class Settings:
    solver: str = "auto"
    tol: float = 1e-6
    # How many fits like this one there are. A single small fit goes to CVXPY, and many repay a decomposition.
    repeats: int = 1
    # Whether the fits only rank hyperparameters, and so need no certificate.
    provisional: bool = False
    # Learns the spec's output code. That fits further specs, so it is passed in from above.
    learn_decoder: DecoderLearner | None = None

    @classmethod
    def for_fit(cls, spec: Spec, solver: str, tol: float) -> Settings:
        return cls(solver, tol, _TUNING_REPEATS if spec.hyperparameters else 1)

    def for_folds(self, *, is_large_scan: bool = False) -> Settings:
        tol = _SCAN_TOLERANCE if is_large_scan else _FOLD_TOLERANCE
        return replace(self, tol=max(self.tol, tol), provisional=True)

    def __post_init__(self) -> None:
        if not isinstance(self.tol, Real) or not 0 < float(self.tol) < 1:
            raise Error(f"tol must be a number between 0 and 1, got {self.tol!r}")
        if not isinstance(self.solver, str):
            raise Error(f"solver must be a name, got {self.solver!r}")


class PathSolver(Protocol):
    """Solves `problem` under other atoms, each time starting from the previous solution."""

    @property
    def problem(self) -> Problem: ...
    def start_from(self, coefficients: Array) -> None: ...
    def solve(self) -> Result: ...
    def path(self, atom_sets: Sequence[Sequence[Atom]]) -> list[Result]: ...


@dataclass(frozen=True, eq=False)
class TrainedModel:
    compiled: CompiledSpec
    # The terms of the last convex step.
    terms: Sequence[Term]
    result: Result
    unidentified_count: int
    # The share of the refit in the coefficients of a relaxed model, or None if that refit failed.
    refit_share: float | None = 0.0

    @cached_property
    def linear_predictor(self) -> Predictor:
        """The model without its output code and rules."""
        return self.compiled.create_predictor(self.result.solution.coefficients)

    def extract_structure(self) -> dict[str, Any]:
        return self.compiled.extract_structure(self.terms, self.result.solution.coefficients)

    def complete_predictor(self, spec: Spec, settings: Settings, cv: Any = None) -> tuple[Predictor, Structure]:
        """Return the model with its output code and rules, and the code's structure. `spec` has no open values."""
        predictor = self.linear_predictor
        if self.compiled.risk.loss.is_survival:
            predictor = replace(predictor, baselines=estimate_baselines(self.compiled, predictor))
        structure: Structure = {}
        if spec.output_call is not None:
            assert settings.learn_decoder is not None
            decoder, structure = settings.learn_decoder(spec, self.compiled.inputs, settings, cv)
            predictor = replace(predictor, decoder=decoder)
        if spec.rules:
            predictor = replace(predictor, rules=create_enforcer(spec.rules, predictor.target))
        return predictor, structure


class Trainer:
    """Keeps what it has compiled and solved, so that a fit at other strengths starts from the previous one.

    `start` holds the variables of an earlier fit of the same spec, such as one on fewer rows.
    """

    def __init__(self, spec: Spec, data: Dataset, settings: Settings, start: Array | None = None) -> None:
        self.spec = spec
        self.data = data
        self.settings = settings
        self._start = start
        self._relax_name = next((each.name for each in spec.hyperparameters if each.tune is spec.options[RELAX]), "")
        # The hyperparameters that do not affect the compiled spec.
        self.strength_names = {
            each.name for each in spec.hyperparameters if each.is_strength or each.name == self._relax_name
        }
        # Under `relax`, the penalized models and their refits, by the values of the other hyperparameters.
        self._refits: dict[tuple[object, ...], tuple[TrainedModel, Array | None]] = {}
        # The latest compilations, each with the values that it has for all hyperparameters but the strengths.
        self._compilations: list[tuple[Assignment, CompiledSpec]] = []
        self._template: ProblemTemplate | None = None
        self._pipeline: tuple[ProblemTemplate, PathSolver] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and features."""
        return self.data.X.shape[0], self.encoded_data.X.shape[1]

    @property
    def encoded_data(self) -> Dataset:
        """The rows as the features that were compiled last."""
        return self._compilations[-1][1].data if self._compilations else self.data

    @property
    def labeled_row_count(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.data.Y).all(axis=1)))

    @property
    def has_offset(self) -> bool:
        return self.data.offset is not None

    @property
    def saturated_loss(self) -> float:
        """The least value of the loss that was compiled last."""
        return self._compilations[-1][1].risk.saturated_loss

    def with_settings(self, settings: Settings) -> Self:
        """Return a trainer that shares the compiled problem, but not the solver's state."""
        trainer = copy(self)
        trainer.settings = settings
        trainer._pipeline = None
        trainer._refits = {}
        return trainer

    def start_from(self, coefficients: Array | None) -> None:
        """Start the next fit from these variables, if they have the right shape."""
        self._start = coefficients

    def create_folds(self, assignment: Assignment, masks: Sequence[Mask], settings: Settings) -> list[Self] | None:
        """Return a trainer for each subset of the rows, for the strengths around `assignment`, on one shared design.

        Return None if the terms or the centering depend on the rows.
        """
        compiled = self.compile(assignment)
        if not compiled.can_share_design:
            return None
        template = self.get_template(compiled, self.get_strengths(assignment))
        if len(template.unidentified) or (folds := compiled.create_folds(masks)) is None:
            return None
        trainers = []
        for fold in folds:
            trainer = self.with_settings(settings)
            trainer._compilations = [(self._compilations[-1][0], fold)]
            trainer._template = template.with_risk(fold.risk)
            trainers.append(trainer)
        # The design caches what this computes, such as X·A⁻¹, and the folds then only read it.
        self.get_memory_pipeline(assignment).prepare()
        return trainers

    def compile(self, assignment: Assignment) -> CompiledSpec:
        values = {name: value for name, value in assignment.items() if name not in self.strength_names}
        if self._compilations and self._compilations[-1][0] == values:
            return self._compilations[-1][1]
        compiled = next((known for known_values, known in self._compilations if known_values == values), None)
        if compiled is None:
            previous = self._compilations[-1][1] if self._compilations else None
            compiled = CompiledSpec(self.spec.with_chosen(values), self.data, previous)
        # The one before stays for a return to it, unless it holds a kernel's features.
        kept = self._compilations[-1:] if self.spec.kernel_call is None else []
        self._compilations = [*kept, (values, compiled)]
        return compiled

    def get_strengths(self, assignment: Assignment) -> list[float]:
        strengths = [penalty.strength for penalty in self.spec.penalties]
        for hyperparameter in self.spec.hyperparameters:
            for index in hyperparameter.penalties:
                strengths[index] *= assignment[hyperparameter.name]
        return strengths

    def get_template(
        self, compiled: CompiledSpec, strengths: Sequence[float], terms: Sequence[Term] | None = None
    ) -> ProblemTemplate:
        """Return the template of the terms of positive strength, with the unidentified directions fixed at 0."""
        terms = compiled.terms if terms is None else terms
        if self._template is not None and self._template.matches(terms, strengths):
            return self._template
        template = ProblemTemplate(compiled, terms, strengths)
        directions = find_unidentified_directions(template.unit_problem, partial(self.compute_moments, compiled))
        if len(directions):
            self.fix_directions(template, directions)
        if terms is compiled.terms:
            self._template = template
        return template

    def get_pipeline(self, compiled: CompiledSpec, strengths: Sequence[float]) -> tuple[ProblemTemplate, PathSolver]:
        template = self.get_template(compiled, strengths)
        if self._pipeline is None or self._pipeline[0] is not template:
            repeats = max(self.settings.repeats, 2) if compiled.is_learned else self.settings.repeats
            pipeline = self.create_pipeline(compiled, template.create_problem(strengths), repeats)
            self._pipeline = template, pipeline
        return self._pipeline

    def get_memory_pipeline(self, assignment: Assignment) -> Pipeline:
        """Return the in-memory pipeline for `assignment`."""
        _, pipeline = self.get_pipeline(self.compile(assignment), self.get_strengths(assignment))
        assert isinstance(pipeline, Pipeline)
        return pipeline

    def create_pipeline(self, compiled: CompiledSpec, problem: Problem, repeats: int) -> PathSolver:
        settings = self.settings
        return Pipeline(problem, settings.solver, settings.tol, repeats, provisional=settings.provisional)

    def compute_moments(self, compiled: CompiledSpec, directions: Array) -> Array:
        return compute_prediction_moments(compiled.risk, directions)

    def fix_directions(self, template: ProblemTemplate, directions: Array) -> None:
        template.project_out(directions)

    def estimate_lambda_max(self, compiled: CompiledSpec, problem: Problem, pair_indices: Sequence[int]) -> float:
        # The fit of the unpenalized directions takes many passes, unless they are the intercept alone.
        has_free_fit = not FreeSubspace.from_problem(isolate_term(problem, pair_indices)).is_intercept_only
        if has_free_fit and (compression := LeastSquaresCompression.find_approximate(problem, self.settings.repeats)):
            problem = compression.apply(problem)
        return compute_lambda_max(problem, pair_indices)

    def describe_features(self, model: TrainedModel) -> FeatureStatistics | None:
        if model.compiled.context.kernel is not None:
            return None
        return FeatureStatistics.from_rows(self.data, model.compiled.data, model.linear_predictor.coef)

    def create_problem(self, assignment: Assignment) -> Problem:
        strengths = self.get_strengths(assignment)
        return self.get_template(self.compile(assignment), strengths).create_problem(strengths)

    def check_solvable(self, assignment: Assignment) -> None:
        """Raise an `Error` if the problem has no minimizer."""
        problem = self.create_problem(assignment)
        check_feasible(problem)
        check_not_separable(problem)

    def fit(self, assignment: Assignment | None = None) -> TrainedModel:
        return self.fit_path([assignment or {}])[0]

    def fit_path(self, assignments: Sequence[Assignment]) -> list[TrainedModel]:
        """Fit each assignment. Consecutive ones that differ only in positive strengths are solved as one path."""
        if not self.spec.options[RELAX]:
            return self._fit_penalized_path(assignments)
        keys = [tuple(sorted({**assignment, self._relax_name: 0}.items())) for assignment in assignments]
        missing = {
            key: assignment for key, assignment in zip(keys, assignments, strict=True) if key not in self._refits
        }
        refits = dict(self._refits)
        for key, model in zip(missing, self._fit_penalized_path(list(missing.values())), strict=True):
            refits[key] = model, self._refit(model, missing[key])
        # Only the refits of the latest compilation are kept, since each compilation may hold a copy of the rows.
        compiled = refits[keys[-1]][0].compiled
        self._refits = {key: refit for key, refit in refits.items() if refit[0].compiled is compiled}
        shares = [assignment.get(self._relax_name, self.spec.options[RELAX]) for assignment in assignments]
        return [_blend(*refits[key], share) for key, share in zip(keys, shares, strict=True)]

    def _refit(self, model: TrainedModel, assignment: Assignment) -> Array | None:
        strengths = self.get_strengths(assignment)
        template = self.get_template(model.compiled, strengths, model.terms)
        if min(strengths, default=1) > 0 and not any(map(selects_structure, template.unit_problem.pairs)):
            raise Error("relax needs a term that selects features or differences, such as l1, group or compress")

        def solve(problem: Problem, start: Array) -> Result:
            pipeline = self.create_pipeline(model.compiled, problem, max(self.settings.repeats, 2))
            pipeline.start_from(start)
            return pipeline.solve()

        refit = refit_structure(template.create_problem(strengths), model.result.solution.coefficients, solve)
        if refit is None:
            return None
        return template.remove_unidentified(_with_coefficients(model.result, refit)).solution.coefficients

    def _fit_penalized_path(self, assignments: Sequence[Assignment]) -> list[TrainedModel]:
        def get_problem_form(case: tuple[Assignment, list[float]]) -> tuple[CompiledSpec, list[bool]]:
            return self.compile(case[0]), [strength > 0 for strength in case[1]]

        models = []
        cases = [(assignment, self.get_strengths(assignment)) for assignment in assignments]
        for (compiled, _), run in groupby(cases, get_problem_form):
            strength_sets = [strengths for _, strengths in run]
            template, pipeline = self.get_pipeline(compiled, strength_sets[0])
            if self._start is not None and self._start.shape == compiled.risk.shape:
                pipeline.start_from(self._start)
            self._start = None
            results = pipeline.path([template.scale_atoms(strengths) for strengths in strength_sets])
            for strengths, result in zip(strength_sets, results, strict=True):
                models.append(self._learn_structure(compiled, template, strengths, result))
        return models

    def _learn_structure(
        self, compiled: CompiledSpec, template: ProblemTemplate, strengths: Sequence[float], result: Result
    ) -> TrainedModel:
        """Alternate between the terms' structure and the coefficients, until no term asks for another step."""
        terms = compiled.terms
        while True:
            result = template.remove_unidentified(result)
            coefficients = result.solution.coefficients
            refined = [
                term.refine and term.refine(coefficients[:, compiled.get_variable_indices(index, term)])
                for index, term in enumerate(terms)
            ]
            if not any(refined):
                return TrainedModel(compiled, terms, result, len(template.unidentified))
            terms = [new or replace(old, refine=None) for new, old in zip(refined, terms, strict=True)]
            if is_past_deadline():
                terms = [replace(term, refine=None) for term in terms]
            template = self.get_template(compiled, strengths, terms)
            pipeline = self.create_pipeline(compiled, template.create_problem(strengths), 2)
            pipeline.start_from(coefficients)
            result = pipeline.solve()


def _with_coefficients(result: Result, coefficients: Array) -> Result:
    return replace(result, solution=replace(result.solution, coefficients=coefficients))


def _blend(model: TrainedModel, refit: Array | None, share: float) -> TrainedModel:
    """Return `model` with this share of `refit` in its coefficients."""
    if not share:
        return model
    if refit is None:
        return replace(model, refit_share=None)
    coefficients = (1 - share) * model.result.solution.coefficients + share * refit
    return replace(model, result=_with_coefficients(model.result, coefficients), refit_share=float(share))


def check_bounded(model: TrainedModel) -> None:
    """Raise an `Error` for separable classes that a one-sided requirement hid from `check_solvable`."""
    risk = model.compiled.risk
    is_perfect = model.result.objective < SCALE_FLOOR * risk.null_loss
    if risk.loss.asymptotic and model.compiled.spec.requirements and is_perfect:
        raise Error(SEPARABLE_MESSAGE)
