"""Solver adapters. Each takes a workload, and returns a function from a tolerance to (strengths, coefs, intercepts).

Only that function is timed. Before it, each peer gets the data in its preferred layout.
"""

import numpy as np
import scipy.sparse as sp


def prepare_regdsl(workload):
    import regdsl as rd

    if len(workload.strengths) > 1:
        spec = rd.parse(f"loss {workload.loss}\npenalty {workload.term}")

        def run_path(tol):
            path = rd.path(spec, workload.X, workload.y, workload.strengths, tol=tol)
            return path.strengths, path.coefs, path.intercepts

        return run_path
    spec = rd.parse(f"loss {workload.loss}\npenalty lam * {workload.term}", lam=workload.strengths[0])

    def run(tol):
        fit = rd.fit(spec, workload.X, workload.y, tol=tol)
        return workload.strengths, [fit.coef], [fit.intercept]

    return run


def convert_to_lasso(workload):
    """Return column-major X·P⁻¹, and the function that maps its coefficients back."""
    if workload.operator is None:
        return sp.csc_array(workload.X) if sp.issparse(workload.X) else np.asfortranarray(workload.X), lambda coef: coef
    inverse = np.linalg.inv(workload.operator.toarray() if sp.issparse(workload.operator) else workload.operator)
    return np.asfortranarray(workload.X @ inverse), lambda coef: inverse @ coef


def _wrap_estimator(workload, create_model, X, map_back=lambda coef: coef):
    def run(tol):
        model = create_model(tol).fit(X, workload.y)
        return workload.strengths, [map_back(np.squeeze(model.coef_))], [np.squeeze(model.intercept_)]

    return run


def prepare_liblinear(workload):
    from liblinear import liblinearutil
    from sklearn.svm import LinearSVC

    X, map_back = convert_to_lasso(workload)
    cost = 1 / (len(workload.y) * workload.strengths[0])
    # LIBLINEAR penalizes the intercept, which a large bias feature makes negligible.
    if workload.loss == "hinge":  # only scikit-learn's binding can raise the iteration limit
        settings = {"loss": "hinge", "C": cost, "intercept_scaling": 30, "max_iter": 10**5}
        X = X.tocsr() if sp.issparse(X) else np.ascontiguousarray(X)
        return _wrap_estimator(workload, lambda tol: LinearSVC(tol=tol, **settings), X)
    bias = 1e4
    # LIBLINEAR's own binding accepts only spmatrix.
    problem = liblinearutil.problem(np.where(workload.y > 0, 1.0, -1.0), sp.csr_matrix(X), bias)

    def run(tol):
        parameters = liblinearutil.parameter(f"-q -s 6 -B {bias} -c {cost} -e {tol}")
        model = liblinearutil.train(problem, parameters)
        coef, intercept = model.get_decfun(model.get_labels().index(1))
        return workload.strengths, [map_back(np.array(coef))], [intercept]

    return run


def prepare_libsvm(workload):
    from sklearn.svm import SVC

    return _wrap_estimator(
        workload,
        lambda tol: SVC(kernel="linear", C=1 / (len(workload.y) * workload.strengths[0]), tol=tol, cache_size=2000),
        workload.X,
    )


def prepare_skglm(workload):
    import skglm

    model = skglm.MultiTaskLasso if workload.norm == "l21" else skglm.SparseLogisticRegression
    return _wrap_estimator(
        workload, lambda tol: model(workload.strengths[0], tol=tol, max_iter=200), *convert_to_lasso(workload)
    )


def prepare_scikit_learn(workload, solver="lbfgs"):
    from sklearn import linear_model as lm

    X, y = workload.X, workload.y
    strengths = workload.strengths
    if workload.loss == "multinomial":
        settings = {"alpha": len(y) * strengths[0], "solver": solver, "max_iter": 10**4}
        return _wrap_estimator(workload, lambda tol: lm.LogisticRegression(tol=tol, **settings), X)
    X = np.asfortranarray(X)
    if workload.norm == "l21":
        return _wrap_estimator(workload, lambda tol: lm.MultiTaskLasso(strengths[0], tol=tol, max_iter=10**5), X)
    mean = X.mean(axis=0)
    X = X - mean

    def run(tol):
        coefs = lm.lasso_path(X, y - y.mean(), alphas=strengths, tol=tol, max_iter=10**5, copy_X=False)[1].T
        return strengths, coefs, y.mean() - coefs @ mean

    return run


def prepare_adelie(workload):
    import adelie as ad

    X, map_back = convert_to_lasso(workload)
    y = workload.y
    if workload.loss == "multinomial":
        y = np.eye(y.max() + 1)[y]
    elif workload.loss == "logistic":
        y = (y > 0) * 1.0
    outputs = y.shape[1] if y.ndim == 2 else 1
    families = {"squared": ad.glm.gaussian if outputs == 1 else ad.glm.multigaussian, "logistic": ad.glm.binomial}
    family = families.get(workload.loss, ad.glm.multinomial)
    # adelie averages its loss over the outputs, weights a group by the square root of its size, and requires a path.
    strengths = np.asarray(workload.strengths) / outputs**1.5
    path = strengths if len(strengths) > 1 else strengths * np.geomspace(20, 1, 8)
    groups = {"groups": np.arange(0, X.shape[1], workload.group_size)} if workload.norm == "group" else {}

    def run(tol):
        settings = {"tol": tol, "irls_tol": tol, "early_exit": False, "progress_bar": False, "n_threads": 2}
        # adelie accepts only spmatrix.
        design = ad.matrix.sparse(sp.csc_matrix(X)) if sp.issparse(X) else X
        state = ad.grpnet(design, family(y), lmda_path=path, **settings, **groups)
        if len(strengths) > 1:
            return workload.strengths, state.betas.toarray(), state.intercepts
        coef = np.squeeze(state.betas[-1].toarray().reshape(-1, outputs).T)
        return workload.strengths, [map_back(coef)], [state.intercepts[-1]]

    return run


def prepare_proxtv(workload):
    """FISTA with restarts, a growing step, and proxTV's fastest prox. It stops at the known optimum."""
    import prox_tv
    from scipy.special import expit

    X = np.column_stack([workload.X, np.ones(len(workload.y))])
    y = workload.y
    strength = workload.strengths[0]
    initial_step = 4 * len(y) / np.linalg.norm(X, 2) ** 2

    def compute_loss(z):
        return np.logaddexp(0, -y * (X @ z)).mean()

    def run(tol):
        z = extrapolated = np.zeros(X.shape[1])
        momentum = 1.0
        step = initial_step
        for _ in range(20_000):
            margins = y * (X @ extrapolated)
            gradient = -X.T @ (y * expit(-margins)) / len(y)
            loss = np.logaddexp(0, -margins).mean()
            step *= 1.1
            while True:
                z_next = extrapolated - step * gradient
                z_next[:-1] = prox_tv.tv1_2d(z_next[:-1].reshape(64, 64), step * strength, method="dr").ravel()
                change = z_next - extrapolated
                if compute_loss(z_next) <= loss + gradient @ change + np.sum(change**2) / (2 * step) + 1e-15:
                    break
                step /= 2
            if workload.compute_objective(strength, z_next[:-1], z_next[-1]) <= (1 + 1e-6) * workload.optimum[0]:
                break
            previous_momentum = 1.0 if (extrapolated - z_next) @ (z_next - z) > 0 else momentum
            momentum = (1 + np.sqrt(1 + 4 * previous_momentum**2)) / 2
            extrapolated = z_next + (previous_momentum - 1) / momentum * (z_next - z)
            z = z_next
        return [strength], [z_next[:-1]], [z_next[-1]]

    return run


SOLVER_FACTORIES = {
    "regdsl": prepare_regdsl,
    "liblinear": prepare_liblinear,
    "libsvm": prepare_libsvm,
    "skglm": prepare_skglm,
    "adelie": prepare_adelie,
    "proxtv": prepare_proxtv,
    "scikit-learn": prepare_scikit_learn,
    "scikit-learn newton": lambda workload: prepare_scikit_learn(workload, "newton-cg"),
}
