"""The protocol of a rewrite, and a problem together with the rewrites that led to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from regdsl_solvers.common.costs import estimate_pass_seconds
from regdsl_solvers.linalg.operators import Operator, is_coordinate_selection
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem, Solution

# How many times more passes a solver needs if an operator is not a selection of coordinates.
_OPERATOR_PASS_RATIO = 100 / 15


class Rewrite(ABC):
    """A reduction in CVXPY's sense: it maps a problem to an equivalent one, and solutions back.

    Contract: `find(problem, repeats)` returns a rewrite or None. The rewrite replaces the risk and the operators and
    keeps the atoms, so it serves every problem P that differs from `problem` only in its strengths. If a solution is
    optimal for `apply(P)`, its `invert` is optimal for P, duals included, and has the same objective.
    """

    description: str
    risk: Risk
    operators: list[Operator]
    # Whether it mixes columns of very different norms, which rounds the small ones away.
    loses_precision = False
    # Whether it makes the columns of coupled outputs collinear, so that solvers need a Gram matrix over all outputs.
    needs_joint_gram = False

    @classmethod
    @abstractmethod
    def find(cls, problem: Problem, repeats: int) -> Self | None:
        """Return the rewrite if it is valid for `problem` and worth its cost over `repeats` solves."""

    def apply(self, problem: Problem) -> Problem:
        return Problem(self.risk, tuple(map(Pair, problem.atoms, self.operators, strict=False)))

    @abstractmethod
    def transform_start(self, solution: Solution) -> Solution:
        """Map a warm start to the rewritten problem. It need not be exact."""

    @abstractmethod
    def invert(self, solutions: Sequence[Solution]) -> list[Solution]:
        """Map solutions of rewritten problems back."""


@dataclass(frozen=True, eq=False)
class Form:
    """A problem, with the rewrites that produced it from the original."""

    problem: Problem
    rewrites: tuple[Rewrite, ...] = ()

    def rewrite(self, rewrite_type: type[Rewrite], repeats: int) -> Form | None:
        rewrite = rewrite_type.find(self.problem, repeats)
        return None if rewrite is None else Form(rewrite.apply(self.problem), (*self.rewrites, rewrite))

    @property
    def loses_precision(self) -> bool:
        return any(rewrite.loses_precision for rewrite in self.rewrites)

    @property
    def needs_joint_gram(self) -> bool:
        return any(rewrite.needs_joint_gram for rewrite in self.rewrites)

    @property
    def relative_cost(self) -> float:
        """The cost of a solve, comparable between forms of one problem."""
        has_operators = not all(is_coordinate_selection(pair.operator) for pair in self.problem.pairs)
        return estimate_pass_seconds(self.problem.risk) * (_OPERATOR_PASS_RATIO if has_operators else 1)
