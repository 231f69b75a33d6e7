"""Weights that give every class the same total."""

import numpy as np

from regdsl.data.dataset import Dataset
from regdsl_solvers.common.arrays import Array, Index, divide_safely, sum_by_label


def compute_balanced_weights(data: Dataset) -> Array:
    """Return the sample weights in the shape of Y, with the classes balanced within each task and each label.

    As in scikit-learn, a row is multiplied by the total weight over the number of classes times its class's weight.
    """
    weights = data.weights[:, None] * ~np.isnan(data.Y)
    task = np.zeros(len(data.Y), dtype=np.intp) if data.task is None else data.task

    def balance(classes: Index, class_count: int, row_weights: Array) -> Array:
        totals = sum_by_label(task * class_count + classes, row_weights, data.target.task_count * class_count)
        totals = totals.reshape(-1, class_count)
        present_counts = np.count_nonzero(totals, axis=1, keepdims=True)
        factors = divide_safely(totals.sum(axis=1, keepdims=True), present_counts * totals)
        return np.asarray(row_weights * factors[task, classes])

    if data.target.kind == "multiclass":
        balanced = balance(np.argmax(data.Y > 0, axis=1), data.Y.shape[1], weights.max(axis=1))
        return np.asarray(balanced[:, None] * (weights > 0))
    columns = zip((data.Y.T > 0).astype(np.intp), weights.T, strict=True)
    return np.column_stack([balance(classes, 2, row_weights) for classes, row_weights in columns])
