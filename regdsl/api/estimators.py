"""Specs as scikit-learn estimators."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from regdsl.api import fitting
from regdsl.api.results import Fit
from regdsl.common.errors import Error
from regdsl.data.frames import split_labels
from regdsl.data.frames.records import is_records
from regdsl.language.nodes import is_number
from regdsl.language.parser import parse
from regdsl.language.registry import get_definition
from regdsl.language.spec import TERM, Spec
from regdsl.training.binding import get_loss_name
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.objective.losses import Loss, get_loss_type

# A name in the spec may have this prefix, and must have it if the estimator has a parameter of the same name.
_SPEC_PREFIX = "spec__"
# A model with tasks or offsets cannot predict without them, so metadata routing passes them by default.
_DEFAULT_METADATA_REQUEST = {"task": True, "offset": True}


class _Estimator(BaseEstimator):  # type: ignore[misc]
    _classifies: ClassVar[bool]
    _default_spec: ClassVar[str]

    __metadata_request__fit = __metadata_request__score = __metadata_request__predict = _DEFAULT_METADATA_REQUEST

    def __init__(
        self, spec: Spec | str | None = None, *, cv: Any = None, solver: str = "auto", tol: float = 1e-6,
        n_jobs: int | None = None, time_limit: float | None = None, **values: Any,
    ) -> None:  # fmt: skip
        self.spec = spec
        self.cv = cv
        self.solver = solver
        self.tol = tol
        self.n_jobs = n_jobs
        self.time_limit = time_limit
        self._values = values

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the estimator's own parameters and the values that were given for the spec's names.

        Parameters
        ----------
        deep : bool
            Whether to include every named number that the spec defines.
        """
        names = (self._get_spec_names() or {}) if deep else {}
        numbers = {self._get_parameter_key(name): value for name, value in names.items() if is_number(value)}
        return {**numbers, **super().get_params(deep=False), **self._values}

    def set_params(self, **params: Any) -> Self:
        """Set parameters, and return the estimator.

        Parameters
        ----------
        **params
            Values for the estimator's own parameters or for the spec's names.
        """
        own_params = {key: params.pop(key) for key in self._get_param_names() if key in params}
        self.__dict__.update(own_params)
        if (names := self._get_spec_names()) is not None:
            known = [*self._get_param_names(), *names, *self._values]
            for name in {key.removeprefix(_SPEC_PREFIX) for key in params}.difference(known):
                raise Error(f"invalid parameter {name!r}{did_you_mean(name, known)}; use one of {', '.join(known)}")
        items = {**self._values, **params}.items()
        self._values = {self._get_parameter_key(key.removeprefix(_SPEC_PREFIX)): value for key, value in items}
        return self

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, task: Any = None, offset: Any = None, groups: Any = None
    ) -> Self:
        """Tune and fit the spec, store the `Fit` as `fit_`, and return the estimator.

        Parameters
        ----------
        X, y, sample_weight, task, offset, groups
            As in `regdsl.fit`.
        """
        self.__dict__.pop("fit_", None)  # so that the tags describe the current spec
        spec = self._bind_spec()
        X = self._validate_features(X, reset=True)
        is_multioutput = self.__sklearn_tags__().target_tags.multi_output
        if not is_multioutput and y is not None and (labels := split_labels(y)[0]).shape[1:] == (1,):
            y = column_or_1d(labels, warn=True)
        options = {name: getattr(self, name) for name in ("cv", "solver", "tol", "n_jobs", "time_limit")}
        self.fit_: Fit = fitting.fit(spec, X, y, task, sample_weight, offset, groups, **options)
        return self

    def predict(self, X: Any, task: Any = None, offset: Any = None) -> np.ndarray:
        """Return predictions in the form of the training `y`.

        Parameters
        ----------
        X, task, offset
            As in `Fit.predict`.
        """
        X = self._validate_features(X)
        return self.fit_.predict(X, task, offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, task: Any = None, offset: Any = None) -> float:
        """Return the default metric of `Fit.score`, such as accuracy or R², over the known values of `y`.

        Parameters
        ----------
        X, y, sample_weight, task, offset
            As in `Fit.score`.
        """
        X = self._validate_features(X)
        return self.fit_.score(X, y, task, sample_weight, offset)

    @property
    def feature_importances_(self) -> Array:
        """Each column's sum of absolute coefficients, over its features, its interactions and the outputs."""
        fit = self._get_linear_fit()
        sizes = np.abs(fit.predictor.coef).sum(axis=0)
        totals = dict.fromkeys(getattr(self, "feature_names_in_", fit.column_names), 0.0)
        for variable in fit.variables:
            for name in variable.source_names:
                totals[name] += sizes[variable.features].sum()
        return np.array(list(totals.values()))

    @property
    def penalty(self) -> str | None:
        """The string "l1" if a term selects features, so that `SelectFromModel` keeps the nonzeros, or None."""
        with suppress(Error):
            if any(get_definition(penalty.call, TERM).selects_features for penalty in self._bind_spec().penalties):
                return "l1"
        return None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        with suppress(Error):
            tags.input_tags.allow_nan = bool(self._bind_spec().features)
        return tags

    def _get_parameter_key(self, name: str) -> str:
        return _SPEC_PREFIX + name if name in self._get_param_names() else name

    def _get_spec_names(self) -> Mapping[str, object] | None:
        """Return the spec's named values, or None if its text does not parse without inputs."""
        if isinstance(self.spec, Spec):
            return self.spec.names
        return _parse_names(self.spec) if isinstance(self.spec, str) else {}

    def _bind_spec(self) -> Spec:
        """Return the spec with the values of the parameters in place."""
        spec = self._default_spec if self.spec is None else self.spec
        values = {key.removeprefix(_SPEC_PREFIX): value for key, value in self._values.items()}
        if isinstance(spec, str):
            spec = parse(spec, **values)
            values = {name: value for name, value in values.items() if name not in spec.names}
        loss_name = get_loss_name(spec)
        if get_loss_type(loss_name).classifies != self._classifies:
            other = "Regressor" if self._classifies else "Classifier"
            raise Error(f"{type(self).__name__} does not support the {loss_name} loss; change the loss, or use {other}")
        return spec.with_values(**values) if values else spec

    def _find_loss_type(self) -> type[Loss] | None:
        """Return None for an invalid spec, because scikit-learn reads the tags before `fit` can raise an error."""
        if hasattr(self, "fit_"):
            return get_loss_type(self.fit_.predictor.loss)
        with suppress(Error):
            return get_loss_type(get_loss_name(self._bind_spec()))
        return None

    def _validate_features(self, X: Any, *, reset: bool = False) -> Any:
        """A frame is returned unchanged, to keep its categories. NaN passes, so that regdsl reports its position."""
        if not reset:
            check_is_fitted(self, "fit_")
        if is_records(X):
            if reset:  # scikit-learn's attributes describe arrays and frames only
                self.__dict__.pop("n_features_in_", None)
                self.__dict__.pop("feature_names_in_", None)
            return X
        is_frame = nw.dependencies.is_into_dataframe(X)
        try:
            return validate_data(
                self, X, reset=reset, skip_check_array=is_frame, accept_sparse="csr", ensure_all_finite=False
            )
        except ValueError as error:
            raise Error(str(error)) from None

    def _get_linear_fit(self) -> Fit:
        check_is_fitted(self, "fit_")
        if self.fit_.predictor.kernel is not None:
            raise AttributeError("a kernel model has no coefficients over X's columns")
        return self.fit_

    def _get_aligned_fit(self) -> Fit:
        """Return the fit, unless `SelectFromModel` would mistake the features that the spec selects for X's columns."""
        fit = self._get_linear_fit()
        sources = [variable.source_names for variable in fit.variables for _ in variable.feature_names]
        if sources != [(name,) for name in fit.column_names] and self.penalty:
            raise AttributeError(
                f"the spec selects among {fit.shape[1]:,} features that are not X's {len(fit.column_names):,} columns, "
                "so there is no coef_; use fit_.coef with fit_.feature_names, or feature_importances_"
            )
        return fit


@lru_cache(maxsize=64)
def _parse_names(text: str) -> dict[str, object] | None:
    """Cached, because scikit-learn expects identical objects from each `get_params`. Non-numbers map to None."""
    with suppress(Error):
        return {name: value if is_number(value) else None for name, value in parse(text).names.items()}
    return None


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn classifier that fits a spec to classes or to a multi-label matrix.

    Parameters
    ----------
    spec : Spec or str, optional
        A spec or its text. The default is logistic regression with a tuned `l2` penalty.
    cv, solver, tol, n_jobs, time_limit
        As in `regdsl.fit`.
    **values
        Values for the spec's names. Each name is a hyperparameter that `GridSearchCV` can search. Write `spec__tol`
        for a name, here `tol`, that the estimator also uses.

    Attributes
    ----------
    fit_ : Fit
        The fitted model.
    """

    _classifies = True
    _default_spec = "loss logistic\npenalty l2"
    score = _Estimator.score  # the mixin's `score` has no `task` parameter
    __metadata_request__predict_proba = __metadata_request__decision_function = _DEFAULT_METADATA_REQUEST

    @property
    def classes_(self) -> np.ndarray:
        """The classes in sort order. For a multi-label matrix, its column names or indices."""
        check_is_fitted(self, "fit_")
        target = self.fit_.predictor.target
        return np.asarray(target.columns if target.is_matrix else target.classes)

    @property
    def coef_(self) -> Array:
        """The (n_outputs, n_features) coefficients. Absent under a kernel, or if a term selects encoded features."""
        return self._get_aligned_fit().predictor.coef

    @property
    def intercept_(self) -> Array:
        """The intercepts, of shape (n_outputs,)."""
        return self._get_linear_fit().predictor.intercept

    def decision_function(self, X: Any, task: Any = None, offset: Any = None) -> Array:
        """Return the linear predictor: one value per row for two classes, otherwise one column per class or label.

        Parameters
        ----------
        X, task, offset
            As in `Fit.predict`.
        """
        X = self._validate_features(X)
        scores = self.fit_.decision_function(X, task, offset)
        # The multinomial loss fits one output per class, even if there are only two.
        is_two_class_softmax = self.fit_.predictor.target.kind == "multiclass" and scores.shape[1] == 2
        return scores[:, 1] - scores[:, 0] if is_two_class_softmax else scores

    def _has_probabilities(self) -> bool:
        if hasattr(self, "fit_"):
            return self.fit_.predictor.has_probabilities
        loss_type = self._find_loss_type()
        return loss_type is None or loss_type.has_probabilities or self._bind_spec().output_call is not None

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, task: Any = None, offset: Any = None) -> Array:
        """Return the probability of each class or label. Available if the loss or an output code defines it.

        Parameters
        ----------
        X, task, offset
            As in `Fit.predict`.
        """
        X = self._validate_features(X)
        return self.fit_.predict_proba(X, task, offset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        loss_type = self._find_loss_type()
        tags.classifier_tags.multi_label = loss_type is None or not loss_type.couples_outputs
        return tags


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn regressor that fits a spec.

    Parameters
    ----------
    spec : Spec or str, optional
        A spec or its text. The default is ridge regression: the squared loss with a tuned `l2` penalty.
    cv, solver, tol, n_jobs, time_limit, **values
        As in `Classifier`.

    Attributes
    ----------
    fit_ : Fit
        The fitted model.
    """

    _classifies = False
    _default_spec = "loss squared\npenalty l2"
    score = _Estimator.score  # the mixin's `score` has no `task` parameter

    @property
    def coef_(self) -> Array:
        """The ([n_outputs,] n_features) coefficients. Absent under a kernel, or if a term selects encoded features."""
        return self._get_aligned_fit().coef

    @property
    def intercept_(self) -> float | Array:
        """The intercept: a float, or shape (n_outputs,)."""
        return self._get_linear_fit().intercept

    def _has_survival_curves(self) -> bool:
        return (loss_type := self._find_loss_type()) is not None and loss_type.is_survival

    @available_if(_has_survival_curves)  # type: ignore[untyped-decorator]
    def predict_survival(self, X: Any, times: Any, task: Any = None, offset: Any = None) -> Array:
        """Return each row's probability of no event up to each time. Available under `loss cox`.

        Parameters
        ----------
        X, times, task, offset
            As in `Fit.predict_survival`.
        """
        X = self._validate_features(X)
        return self.fit_.predict_survival(X, times, task, offset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        loss_type = self._find_loss_type()
        rejects_negative = loss_type is not None and bool(loss_type.find_invalid_targets(np.array([-1.0])).any())
        tags.target_tags.positive_only = rejects_negative
        # Such a loss supports several outputs too, but scikit-learn's multi-output check uses negative targets.
        tags.target_tags.multi_output = not rejects_negative
        return tags
