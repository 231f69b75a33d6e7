"""Eliminates a homogeneous equality constraint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from regdsl_solvers.common.arrays import find_index
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.operators import Basis, Inverse, Matrix, Select
from regdsl_solvers.objective.atoms import Box
from regdsl_solvers.problem import Pair, Problem, Solution
from regdsl_solvers.routing.rewrites.base import Rewrite

# The most entries of a dense matrix that a rewrite may form.
_MAX_DENSE_ENTRIES = 16_000_000


class Elimination(Rewrite):
    """Where a requirement confines the coefficients to a small subspace, takes its coordinates as the variables."""

    description = "solve within the subspace that a requirement leaves"

    def __init__(self, problem: Problem, pair_index: int, basis: Basis) -> None:
        risk = problem.risk
        self._original = problem
        self._pair_index = pair_index
        self._basis = basis
        self._free = Select(np.setdiff1d(np.arange(problem.shape[1]), basis.columns), problem.shape[1])
        self._embedding = Matrix(Inverse(basis.completion).get_dense_columns(self._free.indices))
        intercept = find_index(risk.find_intercept_after(basis.completion.transformed_mask), self._free.indices)
        self.risk = risk.with_design(ExplicitDesign(risk.design.apply(self._embedding.matrix.T).T), intercept)
        self.operators = [
            Matrix(pair.operator.apply(self._embedding.matrix.T).T) for pair in self._drop_requirement(problem.pairs)
        ]

    @classmethod
    def find(cls, problem: Problem, repeats: int) -> Self | None:
        """Applies to a single requirement A·z = 0. After `invert`, a second one would hold only to rounding."""
        constraint_indices = [index for index, atom in enumerate(problem.atoms) if atom.is_constraint]
        if len(constraint_indices) != 1:
            return None
        pair_index = constraint_indices[0]
        box = problem.atoms[pair_index]
        operator = problem.pairs[pair_index].operator
        height, width = operator.shape
        if not isinstance(box, Box) or box.low.any() or box.high.any() or isinstance(operator, Select):
            return None
        is_small = width - height <= min(width / 2, _MAX_DENSE_ENTRIES / max(width, problem.risk.design.shape[0]))
        if is_small and (basis := operator.basis) is not None and len(basis.rows) == height:
            return cls(problem, pair_index, basis)
        return None

    def _drop_requirement[T](self, by_pair: Sequence[T]) -> tuple[T, ...]:
        return (*by_pair[: self._pair_index], *by_pair[self._pair_index + 1 :])

    def apply(self, problem: Problem) -> Problem:
        return Problem(self.risk, tuple(map(Pair, self._drop_requirement(problem.atoms), self.operators, strict=False)))

    def transform_start(self, solution: Solution) -> Solution:
        point = self._free.apply(self._basis.completion.apply(solution.coefficients))
        return replace(solution, coefficients=point, duals=self._drop_requirement(solution.duals))

    def invert(self, solutions: Sequence[Solution]) -> list[Solution]:
        return [self._invert_solution(solution) for solution in solutions]

    def _invert_solution(self, solution: Solution) -> Solution:
        """The requirement's dual follows from stationarity."""
        slopes = solution.slopes
        slopes = self.risk.slopes(self.risk.predict(solution.coefficients)) if slopes is None else slopes
        gradient = self._original.risk.correlate(slopes)
        duals = list(solution.duals)
        for pair, dual in zip(self._drop_requirement(self._original.pairs), duals, strict=True):
            gradient += pair.operator.adjoint(dual)
        columns = self._basis.columns[np.argsort(self._basis.rows)]
        duals.insert(self._pair_index, -self._basis.completion.solve_adjoint(gradient)[:, columns])
        return replace(solution, coefficients=self._embedding.apply(solution.coefficients), duals=tuple(duals))
