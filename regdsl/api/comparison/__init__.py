"""Benchmarks all applicable solvers on one problem."""

from regdsl.api.comparison.outcome import Comparison, Run, Trial
from regdsl.api.comparison.runner import compare

__all__ = ["Comparison", "Run", "Trial", "compare"]
