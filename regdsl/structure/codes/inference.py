"""Inference in the joint distribution of a row's labels (Zhang 2011, eq. 22 and 23)."""

from dataclasses import dataclass

import numpy as np

from regdsl_solvers.common.arrays import Array, iter_chunks

# Exact decoding enumerates 2^k assignments of k labels per row. These limit k for decode=auto and decode=exact.
MAX_AUTO_EXACT_LABELS = 14
MAX_EXACT_LABELS = 16
# exp underflows not far below this.
_MIN_EXPONENT = -700.0


@dataclass(frozen=True, eq=False)
class JointModel:
    """An Ising model per row: log P(y) = y·fields + ½·yᵀ·coupling·y + constant, for y in {0, 1}ᵏ."""

    fields: Array
    # Symmetric, with a zero diagonal.
    coupling: Array
    # The starting point of mean field: the classifiers' log-odds.
    initial_log_odds: Array

    @classmethod
    def from_predictions(
        cls, log_odds: Array, variates: Array, code: Array, precisions: Array, thresholds: Array | float = 0.5
    ) -> JointModel:
        """Multiply Bernoulli potentials with `log_odds` by Gaussian potentials on code·y with means `variates`.

        A Gaussian potential favors a label whose prediction exceeds ½. `thresholds` replaces that ½ for each label.
        """
        scaled_code = precisions[:, None] * code
        quadratic = code.T @ scaled_code
        diagonal = quadratic.diagonal()  # y² = y, so the diagonal is a linear term
        return cls(log_odds + variates @ scaled_code - diagonal * thresholds, np.diag(diagonal) - quadratic, log_odds)

    def compute_log_odds(self, *, exact: bool) -> Array:
        """Return each label's marginal log-odds."""
        if not exact:
            return self._run_mean_field()
        assignments, pairwise_scores = self._enumerate_assignments()
        indicators = np.hstack([assignments, 1 - assignments])
        log_odds = np.empty_like(self.fields)
        for chunk in iter_chunks(len(log_odds), len(assignments)):
            scores = self.fields[chunk] @ assignments.T
            scores += pairwise_scores
            scores -= scores.max(axis=1, keepdims=True)
            weights = np.exp(np.maximum(scores, _MIN_EXPONENT, out=scores), out=scores)
            log_odds[chunk] = np.subtract(*np.hsplit(np.log(weights @ indicators), 2))
        return log_odds

    def compute_decisions(self, *, exact: bool, allow_empty: bool = True) -> Array:
        """Return each label's log-odds given the other labels of the MAP assignment. Their signs are the assignment.

        Unless `allow_empty`, it has at least one label. A label that only this rule adds gets the opposite log-odds.
        """
        if exact:
            assignments, pairwise_scores = (
                values[0 if allow_empty else 1 :] for values in self._enumerate_assignments()
            )
            best = np.empty_like(self.fields)
            for chunk in iter_chunks(len(best), len(assignments)):
                scores = self.fields[chunk] @ assignments.T
                scores += pairwise_scores
                best[chunk] = assignments[scores.argmax(axis=1)]
            return np.asarray(np.copysign(self.fields + best @ self.coupling, best - 0.5))
        log_odds = self._run_mean_field()
        if not allow_empty:
            top = np.arange(len(log_odds)), log_odds.argmax(axis=1)
            log_odds[top] = np.abs(log_odds[top])
        return log_odds

    def _enumerate_assignments(self) -> tuple[Array, Array]:
        """Return every y in {0, 1}ᵏ, and ½·yᵀ·coupling·y for each."""
        label_count = len(self.coupling)
        assignments = (np.arange(2**label_count)[:, None] >> np.arange(label_count) & 1).astype(float)
        return assignments, np.sum(assignments @ self.coupling * assignments, axis=1) / 2

    def _run_mean_field(self) -> Array:
        from scipy.special import expit

        from regdsl.structure.codes.mean_field import update_marginals

        probabilities = np.ascontiguousarray(expit(self.initial_log_odds))
        log_odds = probabilities @ self.coupling
        log_odds += self.fields
        update_marginals(log_odds, probabilities, self.coupling, np.abs(self.coupling).max(axis=1, initial=0))
        return log_odds
