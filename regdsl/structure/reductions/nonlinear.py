"""The features ψ(x) of a nonlinear reduction: fitted by scikit-learn, and scaled to match the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.records import stored
from regdsl.data.dataset import Dataset, validate_features
from regdsl.data.survival import compute_numeric_targets
from regdsl_solvers.common.arrays import AnyMatrix, Array, to_dense


class Transformer(Protocol):
    def fit(self, X: AnyMatrix, y: np.ndarray) -> Any: ...

    def transform(self, X: AnyMatrix) -> Any: ...


@stored("rescaled_features")
@dataclass(frozen=True, eq=False)
class Rescaled:
    features: Callable[[AnyMatrix], AnyMatrix]
    scale: float

    def __call__(self, X: AnyMatrix) -> Array:
        return self.scale * to_dense(self.features(X))


@stored("transformer")
@dataclass(frozen=True, eq=False)
class TransformerFeatures:
    """A scikit-learn transformer's output. Saving it fails at the transformer, and the error names its type."""

    transformer: Transformer

    @classmethod
    def learn(cls, transformer: Transformer, data: Dataset, seed: int) -> TransformerFeatures:
        """Fit a clone on the rows of positive weight."""
        from sklearn.base import BaseEstimator, clone
        from sklearn.utils.validation import has_fit_parameter

        estimator = clone(transformer, safe=False)
        if isinstance(estimator, BaseEstimator) and estimator is not transformer:  # a frozen estimator is its own clone
            unseeded = [
                k for k, value in estimator.get_params().items() if k.endswith("random_state") and value is None
            ]
            estimator.set_params(**dict.fromkeys(unseeded, seed))
        data = data.take(np.flatnonzero(data.weights))  # a copy, which the transformer may overwrite
        is_weighted = np.ptp(data.weights) > 0 and has_fit_parameter(estimator, "sample_weight")
        try:
            estimator.fit(
                data.X, _convert_to_sklearn_labels(data), **({"sample_weight": data.weights} if is_weighted else {})
            )
        except (ValueError, TypeError) as error:
            raise Error(f"{type(estimator).__name__} could not be fitted: {error}") from error
        return cls(estimator)

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        name = type(self.transformer).__name__
        try:
            features = self.transformer.transform(X.copy())  # some transformers work in place
        except (ValueError, TypeError) as error:
            raise Error(f"{name} could not transform the rows: {error}") from error
        return validate_features(features, name=f"the output of {name}")


def _convert_to_sklearn_labels(data: Dataset) -> np.ndarray:
    """Return y in scikit-learn's format, with −1 for an unknown class."""
    if data.target.classes is None:
        return data.Y if data.target.is_matrix else compute_numeric_targets(data)[:, 0]
    labels = np.where(np.isnan(data.Y), -1, data.Y > 0)
    if data.target.kind == "multiclass":
        return np.where(labels.max(axis=1) > 0, labels.argmax(axis=1), -1)
    return labels if data.target.is_matrix else labels[:, 0]
