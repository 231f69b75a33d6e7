"""Arranges a compiled spec's terms as a `Problem` in which only the strengths remain to be set."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from regdsl.common.errors import Error
from regdsl.model.terms import Term
from regdsl.training.compiler import CompiledSpec
from regdsl.training.reference_levels import ReferenceLevels, center_over_classes, find_unpenalized_columns
from regdsl.vocabulary.terms import create_zero_constraint
from regdsl_solvers.common.arrays import Array, Mask
from regdsl_solvers.duality.identifiability import find_intercept_shifts, project_design
from regdsl_solvers.linalg.operators import Matrix, Select, embed_operator
from regdsl_solvers.objective.atoms import Atom, Box
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem
from regdsl_solvers.routing.pipeline import Result


class ProblemTemplate:
    """The pairs of the requirements and of the terms with a positive strength, over all the variables.

    Attributes
    ----------
    unit_problem : Problem
        With every strength at 1.
    owners : list of int
        The index of each pair's term.
    unidentified : ndarray
        Orthonormal rows along which the coefficients are fixed at 0.
    anchor_indices : list of int
        The pairs that fix them, and the reference levels.
    """

    def __init__(self, compiled: CompiledSpec, terms: Sequence[Term], strengths: Sequence[float]) -> None:
        width = compiled.variable_count
        self._terms = terms
        self._is_active = [strength > 0 for strength in strengths]
        self.unidentified: Array = np.zeros((0, width))
        self._intercept_shifts: Array | None = None
        self.anchor_indices: list[int] = []
        self.owners: list[int] = []
        pairs = []
        # All bounds on single variables merge into one box.
        low = np.full(width, -np.inf)
        high = np.full(width, np.inf)
        for index, term in enumerate(terms):
            if index < len(strengths) and not self._is_active[index]:
                continue
            for pair in term.pairs:
                operator = embed_operator(pair.operator, compiled.get_variable_indices(index, term), width)
                if isinstance(pair.atom, Box) and isinstance(operator, Select):
                    np.maximum.at(low, operator.indices, pair.atom.low)
                    np.minimum.at(high, operator.indices, pair.atom.high)
                elif operator.shape[0]:
                    pairs.append(Pair(pair.atom, operator))
                    self.owners.append(index)
        if (low > high).any():
            raise Error("no coefficients meet all the 'require' statements at once")
        if len(bounded := np.flatnonzero(np.isfinite(low) | np.isfinite(high))):
            pairs.append(Pair(Box(low[bounded], high[bounded]), Select(bounded, width)))
            self.owners.append(len(terms))
        self.unit_problem = Problem(compiled.risk, tuple(pairs))
        self._reference_levels = ReferenceLevels.find(compiled, pairs)
        if self._reference_levels is not None and (anchor := self._reference_levels.create_anchor(compiled)):
            self._set_anchored_problem(Problem(compiled.risk, (*pairs, anchor)))

    def matches(self, terms: Sequence[Term], strengths: Sequence[float]) -> bool:
        return terms is self._terms and [strength > 0 for strength in strengths] == self._is_active

    def with_risk(self, risk: Risk) -> ProblemTemplate:
        """Return the template on other rows. It shares the operators, and so their factorizations."""
        template = copy(self)
        template.unit_problem = replace(self.unit_problem, risk=risk)
        template._reference_levels = None  # the shifts depend on the scales, and scores do not depend on them
        return template

    def scale_atoms(self, strengths: Sequence[float]) -> list[Atom]:
        return [
            atom.with_strength(strengths[owner]) if owner < len(strengths) else atom
            for atom, owner in zip(self.unit_problem.atoms, self.owners, strict=True)
        ]

    def create_problem(self, strengths: Sequence[float]) -> Problem:
        return self.unit_problem.with_atoms(self.scale_atoms(strengths))

    def project_out(self, directions: Array) -> None:
        """Fix `directions` at 0 by removing them from the design, and later from each result."""
        self.unidentified = directions
        self._intercept_shifts = find_intercept_shifts(self.unit_problem.risk, directions)
        if self._intercept_shifts is None:
            self._set_anchored_problem(project_design(self.unit_problem, directions))

    def constrain(self, directions: Array) -> None:
        """Fix `directions` at 0 by an equality constraint."""
        self.unidentified = directions
        constraint = create_zero_constraint(Matrix(directions))
        self._set_anchored_problem(replace(self.unit_problem, pairs=(*self.unit_problem.pairs, constraint)))

    def _set_anchored_problem(self, problem: Problem) -> None:
        self.unit_problem = problem
        self.anchor_indices.append(len(self.owners))
        self.owners.append(len(self._terms))

    @cached_property
    def _unpenalized_mask(self) -> Mask:
        return find_unpenalized_columns(self.unit_problem)

    def remove_unidentified(self, result: Result) -> Result:
        coefficients = result.solution.coefficients
        if len(self.unidentified):
            components = coefficients @ self.unidentified.T
            coefficients = coefficients - components @ self.unidentified
            if self._intercept_shifts is not None:
                coefficients[:, self.unit_problem.risk.intercept] += components @ self._intercept_shifts
        if self._reference_levels is not None:
            coefficients = self._reference_levels.apply(coefficients)
        if (loss := self.unit_problem.risk.loss).couples_outputs:
            coefficients = center_over_classes(loss, coefficients, self._unpenalized_mask)
        if coefficients is result.solution.coefficients:
            return result
        return replace(result, solution=replace(result.solution, coefficients=coefficients))
