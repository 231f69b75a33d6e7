"""Random specs, with the same objectives written independently in CVXPY."""

import inspect
import warnings
from dataclasses import dataclass, field

import cvxpy as cp
import networkx as nx
import numpy as np
import scipy.fft
import scipy.linalg
import scipy.sparse as sp
from scipy.special import xlogy

import regdsl as rd

GRID_ROWS, GRID_COLUMNS = 3, 4
FEATURE_COUNT = GRID_ROWS * GRID_COLUMNS


def compute_hinge(y, f):
    return cp.pos(1 - cp.multiply(y, f))


REGRESSION = {
    "squared": lambda y, f: 0.5 * (f - y) ** 2,
    "huber(0.7)": lambda y, f: 0.5 * cp.huber(f - y, 0.7),
    "quantile(0.3)": lambda y, f: 0.3 * cp.pos(y - f) + 0.7 * cp.pos(f - y),
}
CLASSIFICATION = {
    "logistic": lambda y, f: cp.logistic(cp.multiply(-y, f)),
    "hinge": compute_hinge,
    "squared_hinge": lambda y, f: compute_hinge(y, f) ** 2,
    "modified_huber": lambda y, f: cp.huber(compute_hinge(y, f), 2),
}
LIKELIHOODS = {
    "poisson": lambda y, f: cp.exp(f) - cp.multiply(y, f),
    "gamma": lambda y, f: cp.multiply(y, cp.exp(-f)) + f,
    "tweedie(1.4)": lambda y, f: cp.multiply(y, cp.exp(-0.4 * f)) / 0.4 + cp.exp(0.6 * f) / 0.6,
    "negative_binomial(2)": lambda y, f: cp.multiply(y + 2, cp.logistic(f - np.log(2)) + np.log(2)) - cp.multiply(y, f),
    "binomial": lambda y, f: cp.logistic(f) - cp.multiply(y, f),
}
# The infimum of each likelihood over f.
SATURATED_LOSSES = {
    "poisson": lambda y: y - xlogy(y, y),
    "gamma": lambda y: 1 + np.log(y),
    "tweedie(1.4)": lambda y: y**0.6 / 0.24,
    "negative_binomial(2)": lambda y: xlogy(y + 2, y + 2) - xlogy(y, y),
    "binomial": lambda y: -xlogy(y, y) - xlogy(1 - y, 1 - y),
}
SURVIVAL = ("cox", "cox(breslow)")
LOSSES = {**REGRESSION, **CLASSIFICATION, **LIKELIHOODS, "multinomial": None, **dict.fromkeys(SURVIVAL)}


def iter_cox_terms(times, events, weights, is_efron):
    """Yield, for each logarithm of the partial likelihood, its weight and each row's weight inside it."""
    is_event = (events > 0) & (weights > 0)
    for time in np.unique(times[is_event]):
        is_tied = is_event & (times == time)
        for rank in range(is_tied.sum()):
            yield weights[is_tied].mean(), weights * ((times >= time) - is_efron * rank / is_tied.sum() * is_tied)


def build_cox_loss(f, times, events, weights, is_efron):
    """Return the negative log partial likelihood over the total weight, from its definition."""
    logarithms = sum(
        weight * cp.log_sum_exp(f[inner > 0] + np.log(inner[inner > 0]))
        for weight, inner in iter_cox_terms(times, events, weights, is_efron)
    )
    return (logarithms - (weights * events) @ f) / weights.sum()


def compute_total_variation(W, mask, norm):
    """Return the sum over the pixels of `mask` of a norm of the differences to their successors."""
    index_by_pixel = {pixel: index for index, pixel in enumerate(map(tuple, np.argwhere(mask)))}
    total = 0
    for pixel, index in index_by_pixel.items():
        successors = [tuple(pixel + step) for step in np.identity(mask.ndim, dtype=int)]
        differences = [W[:, index_by_pixel[each]] - W[:, index] for each in successors if each in index_by_pixel]
        total += cp.sum(cp.norm(cp.vstack(differences), norm, axis=0)) if differences else 0
    return total


def build_difference_matrix(size, order=1):
    return np.diff(np.identity(size), n=order, axis=0)


def build_smoothing_matrix(size, order):
    means = [build_difference_matrix(size, k).mean(axis=0) for k in range(order)]
    return np.vstack([*means, build_difference_matrix(size, order)])


def build_haar_matrix(size):
    if size % 2:
        return np.identity(size)
    sums, details = (np.kron(np.identity(size // 2), pair) / np.sqrt(2) for pair in ([1, 1], [1, -1]))
    return np.vstack([build_haar_matrix(size // 2) @ sums, details])


def compute_half_square(W):
    return 0.5 * cp.sum_squares(W)


def compute_l1_norm(W):
    return cp.sum(cp.abs(W))


def compute_group_norm(W, groups):
    return sum(len(group) ** 0.5 * cp.sum(cp.norm(W[:, list(group)], axis=1)) for group in groups)


def compute_projection_cost(W, R, norm, shrink):
    nearest = cp.Variable((W.shape[0], len(R))) @ R
    return norm(W - nearest) + shrink * compute_half_square(nearest)


def compute_inverse_root(covariance):
    values, vectors = np.linalg.eigh(covariance)
    return vectors / np.sqrt(values) @ vectors.T


def _generate_inputs():
    rng = np.random.default_rng(7)
    graph = nx.gnm_random_graph(FEATURE_COUNT, 16, seed=3)
    nx.set_edge_attributes(graph, {edge: rng.uniform(0.5, 2) for edge in graph.edges}, "weight")
    factor = rng.standard_normal((FEATURE_COUNT, FEATURE_COUNT))
    return {
        "c": np.r_[0, rng.uniform(0.3, 3, FEATURE_COUNT - 1)],
        "G": graph,
        "R": rng.standard_normal((3, FEATURE_COUNT)),
        "Tall": rng.standard_normal((15, FEATURE_COUNT)),
        "Wide": rng.standard_normal((9, FEATURE_COUNT)),
        "L": nx.laplacian_matrix(nx.cycle_graph(FEATURE_COUNT)),
        "C": factor @ factor.T / FEATURE_COUNT + 0.2 * np.identity(FEATURE_COUNT),
        "A": rng.standard_normal((4, FEATURE_COUNT)),
        "M": np.array([[[1, 1, 1], [1, 0, 1], [0, 1, 1]], [[1, 1, 0], [1, 0, 0], [0, 1, 1]]], dtype=bool),
        "overlap": [[0, 1, 2, 3], [2, 3, 4, 5, 6], [6, 7, 8], [8, 9, 10, 11, 0]],
    }


INPUTS = _generate_inputs()
OPERATORS = {
    "diff": build_difference_matrix(FEATURE_COUNT),
    "diff(order=2)": build_difference_matrix(FEATURE_COUNT, 2),
    "smooth": build_smoothing_matrix(FEATURE_COUNT, 1),
    "smooth(order=3)": build_smoothing_matrix(FEATURE_COUNT, 3),
    "dct(3, 4)": scipy.fft.dctn(np.identity(FEATURE_COUNT).reshape(-1, 3, 4), axes=(1, 2), norm="ortho")
    .reshape(12, 12)
    .T,
    'wavelet("haar")': build_haar_matrix(FEATURE_COUNT),
    "grid(3, 4)": np.vstack(
        [np.kron(build_difference_matrix(3), np.identity(4)), np.kron(np.identity(3), build_difference_matrix(4))]
    ),
    "graph(G)": nx.incidence_matrix(INPUTS["G"], oriented=True, weight="weight").toarray().T,
    "blocks(3, diff)": np.kron(np.identity(3), build_difference_matrix(4)),
    "blocks(identity(5), smooth(7))": scipy.linalg.block_diag(np.identity(5), build_smoothing_matrix(7, 1)),
    "stack(identity, diff)": np.vstack([np.identity(FEATURE_COUNT), build_difference_matrix(FEATURE_COUNT)]),
    "Tall": INPUTS["Tall"],
    "Wide": INPUTS["Wide"],
    "L": INPUTS["L"].toarray(),
}
TERMS = {
    "l1": compute_l1_norm,
    "l2": compute_half_square,
    "l1(weights=c)": lambda W: cp.sum(cp.abs(W) @ INPUTS["c"]),
    "l2(weights=c)": lambda W: 0.5 * cp.sum(W**2 @ INPUTS["c"]),
    "elastic_net(0.3)": lambda W: 0.3 * compute_l1_norm(W) + 0.7 * compute_half_square(W),
    "total_variation(3, 4)": lambda W: compute_total_variation(W, np.ones((3, 4)), 1),
    "total_variation(mask=M, isotropic=true)": lambda W: compute_total_variation(W, INPUTS["M"], 2),
    "group(3)": lambda W: compute_group_norm(W, np.arange(FEATURE_COUNT).reshape(-1, 3)),
    "group(overlap)": lambda W: compute_group_norm(W, INPUTS["overlap"]),
    "prior(C)": lambda W: compute_half_square(W @ compute_inverse_root(INPUTS["C"])),
    "l21": lambda W: cp.sum(cp.norm(W, axis=0)),
    "nuclear": cp.normNuc,
    "pooled": lambda W: compute_half_square((np.identity(W.shape[0]) - 1 / W.shape[0]) @ W),
    "compress(dct(3, 4), group(4))": lambda W: compute_group_norm(
        W @ OPERATORS["dct(3, 4)"].T, np.arange(12).reshape(-1, 4)
    ),
    **{f"compress({name}, l1)": lambda W, P=P: compute_l1_norm(W @ P.T) for name, P in OPERATORS.items()},
    **{
        f"compress({name}, l2)": lambda W, P=OPERATORS[name]: compute_half_square(W @ P.T)
        for name in ("diff(order=2)", "L")
    },
}
PROJECTIONS = {
    "project(R)": (compute_half_square, 0.05),
    "project(R, shrink=0)": (compute_half_square, 0),
    "project(R, l1, shrink=0.3)": (compute_l1_norm, 0.3),
}
REQUIREMENTS = {
    "nonneg": lambda W: [W >= 0],
    "bounds(-0.2, 0.3)": lambda W: [W >= -0.2, W <= 0.3],
    "increasing": lambda W: [cp.diff(W, axis=1) >= 0],
    "decreasing": lambda W: [cp.diff(W, axis=1) <= 0],
    "sum_to(1)": lambda W: [cp.sum(W, axis=1) == 1],
    "linear(A, 0.4)": lambda W: [W @ INPUTS["A"].T <= 0.4],
    "within(R)": lambda W: [W @ np.linalg.svd(INPUTS["R"])[2][3:].T == 0],
}
# The directions along which a feasible point stays feasible, where they differ from the requirement itself.
RECESSION_CONES = {
    "bounds(-0.2, 0.3)": lambda W: [W == 0],
    "sum_to(1)": lambda W: [cp.sum(W, axis=1) == 0],
    "linear(A, 0.4)": lambda W: [W @ INPUTS["A"].T <= 0],
}


def build_null_space_constraints(term, W, scale):
    """Returns linear constraints that hold exactly where `term` is zero at W·scale."""
    if term == "project(R, shrink=0)":
        return REQUIREMENTS["within(R)"](W)
    if term.startswith("total_variation"):  # both images are connected
        return [W @ scale @ OPERATORS["diff"].T == 0]
    if term == "pooled":
        return [(np.identity(W.shape[0]) - 1 / W.shape[0]) @ W == 0]
    if term.endswith("(weights=c)"):
        return [W[:, INPUTS["c"] > 0] == 0]
    for name, operator in OPERATORS.items():
        if term in (f"compress({name}, l1)", f"compress({name}, l2)"):
            return [W @ scale @ operator.T == 0]
    return [W == 0]


@dataclass
class Case:
    loss: str
    terms: dict
    requirements: tuple = ()
    rows: int = 60
    outputs: int = 1
    sparse: bool = False
    weighted: bool = False
    offset: bool = False
    intercept: bool = True
    standardize: bool = False
    seed: int = 0
    X: np.ndarray = field(init=False, repr=False)

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.outputs = 3 if self.loss == "multinomial" else 1 if self.loss in SURVIVAL else self.outputs
        self.intercept = self.intercept and self.loss not in SURVIVAL
        mixing = np.identity(FEATURE_COUNT) + 0.4 * rng.standard_normal((FEATURE_COUNT, FEATURE_COUNT))
        self.X = (rng.standard_normal((self.rows, FEATURE_COUNT)) @ mixing + 0.5) * (
            rng.random((self.rows, FEATURE_COUNT)) < 0.7
        )
        signal = self.X @ np.repeat(rng.normal(0, 0.2, (GRID_ROWS, self.outputs)), GRID_COLUMNS, axis=0)
        noisy = signal + rng.standard_normal(signal.shape)
        noisy[:3] = (20 * np.identity(3) - 10)[:, : self.outputs] if self.loss not in REGRESSION else noisy[:3]
        if self.loss == "multinomial":
            self.Y = np.identity(3)[noisy.argmax(axis=1)]
        elif self.loss in SURVIVAL:
            times = np.ceil(4 * rng.exponential(np.exp(-signal[:, 0])))
            self.Y = np.column_stack([times, noisy[:, 0] > -0.7])
        elif self.loss == "gamma":
            self.Y = rng.gamma(2, np.exp(np.clip(signal, -2, 2)))
        elif self.loss == "binomial":
            self.Y = np.clip(np.round(noisy + 2), 0, 4) / 4
        elif self.loss in LIKELIHOODS:
            self.Y = rng.poisson(np.exp(np.clip(signal, -2, 2))) + (noisy > 5.0) * 1.0
        else:
            self.Y = np.sign(noisy) if self.loss in CLASSIFICATION else noisy
        self.weights = np.r_[1, 1, 1, rng.integers(0, 4, self.rows - 3)] if self.weighted else np.ones(self.rows)
        self.offsets = rng.normal(0, 0.3, signal.shape) * self.offset

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        terms = rng.choice([*TERMS, *PROJECTIONS], rng.choice([1, 1, 2, 2, 3]), replace=False).tolist()
        requirements = rng.choice(list(REQUIREMENTS), rng.choice([0, 0, 0, 1, 1, 2]), replace=False).tolist()
        return cls(
            str(rng.choice(list(LOSSES))),
            {term: float(f"{10 ** rng.uniform(-2.5, -0.5):.2g}") for term in terms},
            tuple(requirements),
            rows=int(rng.choice([10, 60, 60, 200])),
            outputs=int(rng.choice([1, 1, 3])),
            seed=seed,
            **{flag: bool(rng.random() < 0.3) for flag in ("sparse", "weighted", "offset", "standardize")},
            intercept=bool(rng.random() < 0.8),
        )

    @property
    def spec(self):
        lines = [f"loss {self.loss}", f"option intercept={self.intercept}, standardize={self.standardize}"]
        lines += [f"penalty {strength} * {term}" for term, strength in self.terms.items()]
        return rd.parse("\n".join(lines + [f"require {name}" for name in self.requirements]), **INPUTS)

    @property
    def y(self):
        if self.loss == "multinomial":
            return self.Y.argmax(axis=1)
        return self.Y[:, 0] if self.Y.shape[1] == 1 else self.Y

    @property
    def options(self):
        return {"sample_weight": self.weights, "offset": self.offsets if self.offset else None}

    @property
    def scale(self):
        """The diagonal matrix from the coefficients to those that the terms see."""
        deviations = np.sqrt(np.cov(self.X, rowvar=False, aweights=self.weights, ddof=0).diagonal())
        return np.diag(np.where((deviations > 1e-12) & self.standardize, deviations, 1))

    def fit(self, solver, **options):
        X = sp.csr_array(self.X) if self.sparse else self.X
        return rd.fit(self.spec, X, self.y, solver=solver, **self.options, **options)

    def build_objective(self, W, b):
        normalized_weights = self.weights / self.weights.sum()
        F = self.X @ W.T + np.ones((self.rows, 1)) @ b + self.offsets
        if self.loss == "multinomial":
            risk = normalized_weights @ (cp.log_sum_exp(F, axis=1) - cp.sum(cp.multiply(self.Y, F), axis=1))
        elif self.loss in SURVIVAL:
            risk = build_cox_loss(F[:, 0], *self.Y.T, self.weights, is_efron=self.loss == "cox")
        else:
            risk = cp.sum(normalized_weights @ LOSSES[self.loss](self.Y, F))
        W = W @ self.scale
        R = INPUTS["R"] @ self.scale
        values = [
            TERMS[term](W) if term in TERMS else compute_projection_cost(W, R, *PROJECTIONS[term])
            for term in self.terms
        ]
        return risk + sum(strength * value for strength, value in zip(self.terms.values(), values, strict=True))

    def build_constraints(self, W):
        return [constraint for name in self.requirements for constraint in REQUIREMENTS[name](W)]

    def optimum(self):
        """Return the optimal objective, or infinity if the requirements are infeasible."""
        W = cp.Variable((self.outputs, FEATURE_COUNT))
        b = cp.Variable((1, self.outputs))
        return solve_minimum(
            self.build_objective(W, b if self.intercept else np.zeros(b.shape)), self.build_constraints(W)
        )

    def is_separable(self):
        """Decides by linear programming whether a feasible, unpenalized direction separates the classes.

        A loss that never reaches zero is unbounded as soon as one margin grows and none shrinks. The other losses
        count as separable only if all the margins of one output grow.
        """
        if self.loss in REGRESSION:
            return False
        W = cp.Variable((self.outputs, FEATURE_COUNT))
        intercepts = cp.Variable((1, self.outputs)) * float(self.intercept)
        X, Y = self.X[self.weights > 0], self.Y[self.weights > 0]
        scores = X @ W.T + np.ones((len(X), 1)) @ intercepts
        if self.loss == "multinomial":
            margins = cp.multiply(Y, scores) @ np.ones((self.outputs, self.outputs)) - scores
        else:
            margins = cp.multiply(Y, scores)
        constraints = []
        if self.loss in SURVIVAL:
            events, at_risk = np.nonzero((Y[:, 1, None] > 0) & (Y[:, 0] >= Y[:, 0, None]))
            margins = scores[events] - scores[at_risk]
        elif self.loss in LIKELIHOODS:
            signs = 1.0 * ((Y == 1) & (self.loss == "binomial")) - (Y == 0)
            margins = cp.multiply(signs, scores)
            constraints.append(cp.multiply(signs == 0, scores) == 0)
        constraints.append(margins >= 0)
        for term in self.terms:
            constraints += build_null_space_constraints(term, W, self.scale)
        for name in self.requirements:
            constraints += RECESSION_CONES.get(name, REQUIREMENTS[name])(W)
        if self.loss in ("logistic", "multinomial", *LIKELIHOODS, *SURVIVAL):
            growths = [cp.sum(margins)]
        else:
            growths = [cp.min(margins[:, output]) for output in range(self.outputs)]
        # The constraints define a cone, so each optimum is 0 or 1.
        programs = [cp.Problem(cp.Maximize(cp.minimum(growth, 1)), constraints) for growth in growths]
        return any(program.solve(solver="SCIPY", canon_backend="SCIPY") > 0.5 for program in programs)

    def value_at(self, coef, intercept):
        W = cp.Constant(np.reshape(coef, (self.outputs, FEATURE_COUNT)))
        assert all(np.max(constraint.violation()) < 1e-9 for constraint in self.build_constraints(W))
        objective = self.build_objective(W, cp.Constant(np.reshape(intercept, (1, -1))))
        return solve_minimum(objective) if objective.variables() else float(objective.value)

    def relative_error(self, value, optimum):
        normalized_weights = self.weights / self.weights.sum()
        saturated_loss = np.sum(normalized_weights @ SATURATED_LOSSES.get(self.loss, np.zeros_like)(self.Y))
        if self.loss in SURVIVAL:  # the infimum is approached where earlier times and then events dominate
            f = cp.Constant(50.0 * (self.Y[:, 1] - 2 * self.Y[:, 0]))
            saturated_loss = build_cox_loss(f, *self.Y.T, self.weights, is_efron=self.loss == "cox").value
        return (value - optimum) / max(value - saturated_loss, 1e-3)


def find_concrete_subclasses(base_class):
    """Returns the subclasses that regdsl's packages define and that have no abstract method."""
    found = set()
    for subclass in base_class.__subclasses__():
        found |= find_concrete_subclasses(subclass)
        if subclass.__module__.startswith("regdsl") and not inspect.isabstract(subclass):
            found.add(subclass)
    return found


def solve_minimum(objective, constraints=()):
    """Return the optimal value, at tolerances far below regdsl's."""
    with warnings.catch_warnings(action="ignore"):
        problem = cp.Problem(cp.Minimize(objective), list(constraints))
        tolerances = {"tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10, "accept_unknown": True}
        return problem.solve(solver="CLARABEL", canon_backend="SCIPY", **tolerances)
