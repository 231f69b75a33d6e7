"""Each contender cross-validates in five folds at its default grid and tolerance, and refits on all the rows.

A contender maps a workload to None if it does not apply, or else to a function that returns the seconds of one fit
and a function that gives its test predictions.
"""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from tuning.workloads import TWEEDIE_POWERS

FOLD_COUNT = 5
THREAD_COUNT = 2
ELASTIC_NET_RATIO = 0.5
LOSSES = {
    "regression": "squared",
    "binary": "logistic",
    "multilabel": "logistic",
    "multiclass": "multinomial",
    "survival": "cox",
    "gamma": "gamma",
    "tweedie": "tweedie",
}
GLMNET_FAMILIES = {"regression": "gaussian", "binary": "binomial", "multiclass": "multinomial", "survival": "cox"}


def time_fit(fit, predict):
    def run():
        start = time.perf_counter()
        model = fit()
        return time.perf_counter() - start, partial(predict, model)

    return run


def create_regdsl_run(workload):
    import regdsl as rd

    loss = LOSSES[workload.kind]
    text = f"loss {loss}\npenalty {workload.penalty.replace('group', 'group(g)')}"
    if workload.penalty == "kernel":
        text = "loss squared_hinge\nkernel rbf\npenalty l2"
    inputs = {} if workload.groups is None else {"g": workload.groups}
    if workload.mask is not None:
        text = f"loss {loss}\nstrength = tune\npenalty strength * (total_variation(mask=M, isotropic=true) + l1)"
        inputs = {"M": workload.mask}
    return time_fit(
        lambda: rd.fit(rd.parse(text, **inputs), workload.X, workload.y), lambda fit: fit.predict(workload.X_test)
    )


def create_sklearn_run(workload):
    from sklearn import linear_model, model_selection, multiclass, svm

    options = {"cv": FOLD_COUNT, "n_jobs": THREAD_COUNT}
    match workload.kind, workload.penalty:
        case "regression", "l1":
            model = linear_model.LassoCV(**options)
        case "regression", "l1 + l2":
            model = linear_model.ElasticNetCV(l1_ratio=ELASTIC_NET_RATIO, **options)
        case "regression", "l2":
            # Its default of three strengths does not reach a good model.
            model = linear_model.RidgeCV(np.logspace(-1, 5, 13))
        case "binary" | "multiclass", "l1":
            model = linear_model.LogisticRegressionCV(l1_ratios=(1.0,), scoring="neg_log_loss", **options)
        case "multilabel", "l2":
            classifier = linear_model.LogisticRegressionCV(cv=FOLD_COUNT, scoring="neg_log_loss")
            model = multiclass.OneVsRestClassifier(classifier, n_jobs=THREAD_COUNT)
        case _, "kernel":
            model = model_selection.GridSearchCV(svm.SVC(), {"C": np.logspace(-1, 3, 9)}, **options)
        case _:
            return None
    return time_fit(lambda: model.fit(workload.X, workload.y), lambda model: model.predict(workload.X_test))


def create_adelie_run(workload):
    import adelie

    if workload.penalty not in ("l1", "l1 + l2", "group"):
        return None
    options = {"n_threads": THREAD_COUNT, "progress_bar": False}
    if workload.penalty == "l1 + l2":
        options["alpha"] = ELASTIC_NET_RATIO
    if workload.groups is not None:
        options["groups"] = np.flatnonzero(np.diff(workload.groups, prepend=-1))
    if workload.kind == "multiclass":
        return None  # its multinomial penalty groups the classes, which is another model
    family = adelie.glm.gaussian if workload.kind == "regression" else adelie.glm.binomial
    glm = family(workload.y.astype(float))
    if sp.issparse(workload.X):
        X = adelie.matrix.sparse(sp.csc_matrix(workload.X), n_threads=THREAD_COUNT)
    else:
        X = adelie.matrix.dense(np.asfortranarray(workload.X), n_threads=THREAD_COUNT)

    def predict(state):
        margins = workload.X_test @ state.betas[-1].toarray().ravel() + state.intercepts[-1]
        return margins if workload.kind == "regression" else margins > 0

    return time_fit(
        lambda: adelie.cv_grpnet(X, glm, n_folds=FOLD_COUNT, seed=0, **options).fit(X, glm, **options), predict
    )


def create_glum_run(workload):
    if workload.kind not in TWEEDIE_POWERS:
        return None
    import glum

    family = glum.TweedieDistribution(TWEEDIE_POWERS[workload.kind])
    model = glum.GeneralizedLinearRegressorCV(family=family, link="log", l1_ratio=1, cv=FOLD_COUNT)
    return time_fit(lambda: model.fit(workload.X, workload.y), lambda model: model.predict(workload.X_test))


def create_nilearn_run(workload):
    """Return a run of SpaceNet. Without screening, its folds fit all the voxels, as regdsl's do."""
    if workload.mask is None:
        return None
    from nibabel import Nifti1Image
    from nilearn.decoding import SpaceNetRegressor
    from nilearn.masking import unmask

    mask = Nifti1Image(workload.mask.astype(np.uint8), np.identity(4))
    images, test_images = (unmask(X, mask) for X in (workload.X, workload.X_test))
    options = {"cv": FOLD_COUNT, "n_jobs": THREAD_COUNT, "standardize": False, "verbose": 0}
    model = SpaceNetRegressor(penalty="tv-l1", mask=mask, screening_percentile=100, **options)
    return time_fit(lambda: model.fit(images, workload.y), lambda model: model.predict(test_images))


def create_r_run(workload, rscript):
    """Return a run of glmnet, or of grpreg under the group lasso. R times the second of two fits itself."""
    if workload.kind not in GLMNET_FAMILIES or workload.penalty == "kernel" or workload.mask is not None:
        return None
    family = GLMNET_FAMILIES[workload.kind]
    alpha = {"l1 + l2": ELASTIC_NET_RATIO, "elastic_net": ELASTIC_NET_RATIO, "l2": 0}.get(workload.penalty, 1)

    def run():
        with tempfile.TemporaryDirectory() as directory:
            for name in "X", "X_test":
                entries = sp.coo_array(getattr(workload, name))
                np.r_[entries.shape, entries.row, entries.col, entries.data].tofile(Path(directory, name))
            workload.y.astype(float).tofile(Path(directory, "y"))
            if workload.groups is not None:
                workload.groups.astype(float).tofile(Path(directory, "groups"))
            arguments = [directory, family, str(alpha), str(sp.issparse(workload.X)), str(FOLD_COUNT)]
            subprocess.run([rscript, Path(__file__).with_name("peers.R"), *arguments], check=True)
            seconds, *predictions = np.fromfile(Path(directory, "result"))
        return seconds, partial(np.array, predictions)

    return run
