"""Fuzz test: any text either fits or raises `rd.Error`. Run this file with a number of seconds to fuzz for longer."""

import random
import sys
import time
import traceback
import warnings
from collections import Counter

import networkx as nx
import numpy as np
import pytest

import regdsl as rd
from regdsl.language.checking import freeze_value
from regdsl.language.registry import get_function_names
from regdsl.language.statements import CODE, KERNEL, LOSS, OPTIONS, REQUIREMENT, TERM
from regdsl_grammar import format_lines, parse

rng = np.random.default_rng(0)
X = rng.poisson(2.0, (12, 4)).astype(float)
TARGETS = (X[:, 0] + rng.random(12), np.arange(12) % 2, np.arange(12) % 3, X[:, :3] > 1)
INPUTS = {"U": X[::-1], "G": nx.path_graph(4), "C": np.eye(4) + 1, "Z": np.zeros((4, 4))}
NUMBERS = [0, 1, 2, 3, 4, 5, -1, 0.5, 2.0, 1e-9, 1e9, 1e300, np.inf, -np.inf, 99999999999, True, False]
LISTS = [
    [], [[]], [0], [2, 2], [0, 1, 1, 3], [1, 2, 3], [0, 0, 0, 0], [np.inf, 1, 1, 1], [[0, 1], [1, 2]], [[1, 0, 0, 0]],
    [[0], 1], [[[0]]], ["a"], [True, False, True, True], [[0.5]], [0, "a", 1, 2], [[0, [1]]], [[], []], [-1, 9],
]  # fmt: skip
# Argument values, keyed by their text in a spec.
VALUES = (
    {repr(item): freeze_value(item, None) for item in [*NUMBERS, *LISTS, "", "haar", "db2"]}
    | INPUTS
    | {"tune(1, 2)": 1}
)
MUTATION_TOKENS = [*"()[],=*+@#\"'\\\n\r\t\0 -.e1é", "->", "\ufeff", "loss ", "penalty ", "file(", "constraint "]


def generate_argument(generator, parameter_type, depth=0):
    """Return the text of a random argument, usually of `parameter_type` so that many specs reach the solver."""
    if generator.random() < 0.05:
        return generator.choice([*VALUES, *sorted(get_function_names())])
    literals = [text for text, item in VALUES.items() if parameter_type.accepts(item)] + list(parameter_type.choices)
    if not parameter_type.functions or depth > 3 or (literals and generator.random() < 0.3):
        return generator.choice(literals or list(VALUES))
    definition = generator.choice(list(parameter_type.functions.values()))
    arguments = []
    for name, parameter in definition.signature.parameters.items():
        if parameter.kind == parameter.VAR_POSITIONAL:
            arguments += [
                generate_argument(generator, definition.get_parameter_type(name), depth + 1)
                for _ in range(generator.randrange(3))
            ]
        elif parameter.default is parameter.empty or generator.random() < 0.4:
            arguments.append(f"{name}={generate_argument(generator, definition.get_parameter_type(name), depth + 1)}")
    return f"{definition.name}({', '.join(arguments)})"


def generate_spec_text(seed):
    generator = random.Random(seed)
    option = generator.choice(list(OPTIONS))
    optional = [
        f"penalty {generator.choice(['0.1 * ', '1 * ', '0 * ', 'tune(1, 2) * '])}{generate_argument(generator, TERM)}",
        f"require {generate_argument(generator, REQUIREMENT)}",
        f"kernel {generate_argument(generator, KERNEL)}",
        f"output {generate_argument(generator, CODE)}",
        f"option {option}={generate_argument(generator, OPTIONS[option][0])}",
        f"constraint {generator.choice(['0 -> 1', 'one_of(0, 1)', '0 <-> 7', 'a -> b', 'exclusive(1, 2) @ 0.5'])}",
    ]
    lines = [
        f"loss {generate_argument(generator, LOSS)}",
        "penalty 0.1 * l2",
        *generator.choices(optional, [10, 3, 1, 1, 2, 1], k=2),
    ]
    text = "\n".join(lines)
    for _ in range(generator.choice([0, 0, 1, 3])):
        index = generator.randrange(len(text))
        text = text[:index] + generator.choice(MUTATION_TOKENS) + text[index + generator.randrange(3) :]
    return text


def run_spec(text, y):
    """Parse and fit `text`, and return the outcome: "parse_error", "fit_error" or "fitted"."""
    try:
        spec = rd.parse(text, **INPUTS)
    except rd.Error:
        return "parse_error"
    assert rd.parse(str(spec), **INPUTS) == spec == rd.parse(format_lines(parse(text)), **INPUTS)
    with warnings.catch_warnings(action="ignore"):
        try:
            fit = rd.fit(spec, X, y, solver="native")
        except rd.Error:
            return "fit_error"
        assert np.isfinite(fit.decision_function(X)).all()
    return "fitted"


def test_random_specs_fit_or_raise_error():
    outcomes = Counter(run_spec(generate_spec_text(seed), TARGETS[seed % 4]) for seed in range(120))
    assert min(outcomes[outcome] for outcome in ("parse_error", "fit_error", "fitted")) >= 6, outcomes


@pytest.mark.parametrize("term", ["group([[0, [1]]])", "group([[[0], [1, 2]]])"])
def test_irregular_group_lists_raise_error(term):
    with pytest.raises(rd.Error):
        rd.fit(rd.parse(f"loss squared\npenalty 1 * {term}"), X, TARGETS[0])


if __name__ == "__main__":
    seed = 1000
    while time.process_time() < float(sys.argv[1]):
        try:
            run_spec(generate_spec_text(seed := seed + 1), TARGETS[seed % 4])
        except Exception:
            print(repr(generate_spec_text(seed)), f"on target {seed % 4}", traceback.format_exc(limit=-2), sep="\n")
    print(f"tried {seed - 1000} specs")
