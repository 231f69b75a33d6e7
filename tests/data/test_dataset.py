import numpy as np
import pandas as pd
import pytest

import regdsl as rd
from regdsl.data.dataset import Dataset

X = np.random.default_rng(0).standard_normal((12, 3))
y = X[:, 0]
classes = np.where(y > 0, "a", "b")
RIDGE, LOGISTIC = (rd.parse(f"loss {loss}\npenalty 0.1 * l2") for loss in ("squared", "logistic"))
unknown_mask = np.arange(12) % 4 == 1


def fit_model(spec=RIDGE, X=X, y=y, **per_row):
    return rd.fit(spec, X, y, solver="native", **per_row)


def replace_masked(values, missing):
    values = values.astype(object)
    values[unknown_mask] = missing
    return values


@pytest.mark.parametrize(("spec", "values"), [(RIDGE, y), (LOGISTIC, classes), (LOGISTIC, y > 0)])
@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, "masked"], ids=str)
def test_an_unknown_y_equals_omitting_the_row(spec, values, missing):
    given = np.ma.array(values, mask=unknown_mask) if isinstance(missing, str) else replace_masked(values, missing)
    np.testing.assert_allclose(
        fit_model(spec, y=given).coef, fit_model(spec, X[~unknown_mask], values[~unknown_mask]).coef, atol=1e-5
    )


def test_labels_may_be_positive_only_if_rules_will_supply_the_rest():
    positives = np.where(np.c_[unknown_mask, ~unknown_mask], 1, np.nan)
    np.testing.assert_array_equal(Dataset.from_inputs(X, positives, classifies=True, assume_classes=True).Y, positives)
    with pytest.raises(rd.Error, match="only one class"):
        Dataset.from_inputs(X, positives, classifies=True)


def test_a_class_that_training_did_not_see_is_never_correct():
    assert fit_model(LOGISTIC, y=classes).score(X, ["z"] * 12) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"X": np.ma.array(X, mask=np.outer(unknown_mask, [0, 0, 1]))}, "NaN in row 1, column 2"),
        ({"X": [[{}, 1]] * 12}, "X must hold numbers"),
        ({"X": ["a long document " * 50] * 12}, "numbers: .{100}; for text or categories, pass a data frame"),
        ({"X": [[10**400, 1]] * 12}, "X must hold numbers"),
        ({"y": [[1], [1, 2]] * 6}, "y is not an array"),
        ({"y": y + 1j}, "real numbers"),
        ({"y": np.full(12, "NaT", "datetime64[D]")}, "real numbers"),
        ({"y": np.where(unknown_mask, 1e200, y)}, "too large in row 1"),
        ({"sample_weight": np.where(unknown_mask, -1, 1)}, "negative.*row 1"),
        ({"sample_weight": np.full(12, 1e308)}, "huge.*row 0"),
        ({"offset": np.where(unknown_mask, 1e200, 0)}, "too large a number in row 1"),
        ({"task": np.array(["2020-01-01", "NaT"] * 6, "datetime64[D]")}, "task is missing in row 1"),
    ],
)
def test_bad_values_are_rejected_with_their_location(arguments, cause):
    with pytest.raises(rd.Error, match=cause):
        fit_model(**arguments)


def test_stack_of_images_raises_an_error_that_gives_the_flat_shape():
    with pytest.raises(rd.Error, match=r"reshape it to \(5, -1\)"):
        rd.fit(rd.parse("loss squared\npenalty l2"), np.ones((5, 2, 2)), np.arange(5))
