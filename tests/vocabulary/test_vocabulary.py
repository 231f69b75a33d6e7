"""Contract tests over every registered function. A new function is covered automatically."""

import inspect
import pickle
import pydoc
import re
import runpy
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import regdsl as rd
from regdsl.data.metrics import METRICS
from regdsl.language.registry import REGISTRY, ParameterType
from regdsl.language.statements import OPTIONS
from regdsl_grammar import is_free_name
from regdsl_solvers.objective.losses import get_loss_type, sigmoid

DEFINITIONS = [definition for definitions in REGISTRY.values() for definition in definitions.values()]
for_each_definition = pytest.mark.parametrize(
    "definition", DEFINITIONS, ids=[f"{definition.category}-{definition.name}" for definition in DEFINITIONS]
)

rng = np.random.default_rng(0)
X, U = rng.poisson(1.5, (2, 30, 8)).astype(float)
SCORES = X[:, :3] - X[:, 3:6] + rng.standard_normal((30, 3))
INPUTS = {"U": U, "G": nx.path_graph(8), "C": np.eye(8) + 0.3, "A": np.ones((1, 8))}
# A spec template for each category, and a value for each required parameter.
TEMPLATES = {
    "encoder": "feature {}",
    "selector": "penalty 0.1 * l1(columns={})",
    "loss": "penalty 0.1 * l2\nloss {}",
    "term": "penalty 0.1 * {}",
    "operator": "penalty 0.1 * compress({}, l1)",
    "requirement": "require {}",
    "reduction": "penalty 0.1 * project({})",
    "auxiliary": "penalty 0.1 * project(aso(U, 2, aux={}))",
    "covariance": "penalty 0.1 * prior({})",
    "kernel": "kernel {}",
    "output": "output {}",
    "code": "output ecoc({}, 2)",
}
REQUIRED_ARGUMENTS = {
    "P": "diff",
    "R": "pca(2)",
    "parts": "identity(8)",
    "sizes": "2, 4",
    "features": "[0, 2]",
    "views": "[4, 4]",
    "a": "1",
    "term": "l1",
}
# The statements that a function needs.
PREREQUISITES = {"fused": "feature bins(0, 3), categorical(1)", "roughness": "feature spline(0)"}
FAST_ARGUMENTS = {"rounds": 2, "topics": 2}


def with_documents(rows):
    return [{"a": row[0], "b": row[1], "title": " ".join(f"w{count:g}" for count in row[2:])} for row in rows]


def create_example(definition):
    arguments = [
        REQUIRED_ARGUMENTS.get(name, name if name in INPUTS else "2")
        for name, parameter in definition.signature.parameters.items()
        if parameter.default is parameter.empty
        and not (parameter.kind == parameter.VAR_POSITIONAL and definition.name == "wavelet")
    ]
    arguments += [
        f"{name}={value}" for name, value in FAST_ARGUMENTS.items() if name in definition.signature.parameters
    ]
    text = TEMPLATES[definition.category].format(f"{definition.name}({', '.join(arguments)})")
    if definition.category == "loss":
        loss_type = get_loss_type(definition.name)
        if loss_type.is_survival:
            return text, np.column_stack([np.abs(SCORES[:, 0]), SCORES[:, 1] > 0])
        return text, SCORES.argmax(axis=1) if loss_type.classifies else sigmoid(SCORES)
    text = f"{PREREQUISITES.get(definition.name, '')}\n{text}"
    is_multilabel = definition.category in ("output", "code")
    return f"loss logistic\npenalty 0.05 * l2\n{text}", SCORES > 0 if is_multilabel else SCORES.argmax(axis=1)


@for_each_definition
def test_definition_is_consistent(definition):
    assert is_free_name(definition.name)
    assert getattr(rd, definition.name).name == definition.name, "a module or function of regdsl shadows this function"
    assert definition.summary.endswith((".", ")"))
    assert bool(definition.formula) or definition.category not in ("loss", "term")
    definition.formula.format(**dict.fromkeys(definition.signature.parameters))
    for name, parameter in definition.signature.parameters.items():
        parameter_type = definition.get_parameter_type(name)
        default = parameter.default
        assert isinstance(parameter_type, ParameterType)
        assert parameter_type.category is None or parameter_type.functions
        assert default in (None, parameter.empty, *parameter_type.choices) or parameter_type.accepts(default)


@for_each_definition
def test_function_prints_fits_pickles_and_saves(definition, tmp_path):
    text, y = create_example(definition)
    spec = rd.parse(text, **INPUTS)
    assert rd.parse(str(spec), **INPUTS) == spec
    rows, new_rows = map(with_documents, (X, U)) if definition.reads == "words" else (X, U)
    fit = rd.fit(spec, rows, y)
    assert fit.converged
    assert pickle.loads(pickle.dumps(spec)) == spec  # now with the values that the fit cached
    fit.save(tmp_path / "fit.model")
    loaded = rd.load(tmp_path / "fit.model")
    np.testing.assert_array_equal(loaded.decision_function(new_rows), fit.decision_function(new_rows))
    assert loaded.structure.keys() == fit.structure.keys()


@pytest.mark.parametrize(
    "definition",
    [definition for definition in DEFINITIONS if definition.takes_columns and definition.name not in PREREQUISITES],
    ids=lambda definition: definition.name,
)
def test_columns_restrict_a_function_to_those_features(definition, tmp_path):
    """Beside columns of zeros, and in any order, the selected columns get the model that they get alone."""
    text, y = create_example(definition)
    indices = [9, 1, 2, 3, 8, 5, 6, 0]
    wide = np.zeros((len(X), 10))
    wide[:, indices] = X
    selecting_text = f"{text[:-1]}{'' if text.endswith('()') else ', '}columns={indices})"
    fit = rd.fit(rd.parse(selecting_text.replace("0.05 * l2", f"0.05 * l2(columns={indices})"), **INPUTS), wide, y)
    fit.save(tmp_path / "fit.model")
    assert definition.name in rd.load(tmp_path / "fit.model").spec
    if definition.name != "adaptive":  # its ridge strength counts all the features
        assert fit.objective == pytest.approx(rd.fit(rd.parse(text, **INPUTS), X, y).objective, rel=1e-4)


@for_each_definition
def test_function_rejects_an_unknown_argument(definition):
    with pytest.raises(rd.Error, match="has no argument 'nonsense'"):
        rd.parse(TEMPLATES[definition.category].format(f"{definition.name}(nonsense=1)"), **INPUTS)


@for_each_definition
def test_docstring_documents_every_parameter(definition):
    documented = re.findall(r"^\*?(\w+) : ", definition.docstring, re.MULTILINE)
    assert documented == list(definition.signature.parameters)


@for_each_definition
def test_help_describes_the_function(definition):
    help_text = pydoc.plain(pydoc.render_doc(getattr(rd, definition.name)))
    assert definition.usage in help_text
    assert definition.docstring.splitlines()[0] in help_text


def test_signature_lists_the_language_parameters():
    assert str(inspect.signature(rd.compress)) == "(P, norm=None, *, columns=None)"
    assert str(inspect.signature(rd.linear)) == "(A, b, *, columns=None)"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "language_reference.py"))


def test_type_stub_is_current(script):
    stub = script["STUB"].read_text(encoding="utf-8")
    assert stub == script["generate_stub"](), "run: python scripts/language_reference.py"


def test_reference_page_is_current(script):
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["update_tables"](page), "run: python scripts/language_reference.py"
    assert all(f"`{name}`" in page for name in (*OPTIONS, *METRICS))


def test_unsized_block_gets_the_remaining_width():
    X = np.random.default_rng(0).normal(size=(30, 7))
    inferred, explicit = (
        rd.fit(rd.parse(f"loss squared\npenalty 0.1 * compress(blocks({first}, identity(3)), l1)"), X, X[:, 0])
        for first in ("diff", "diff(4)")
    )
    assert inferred.objective == pytest.approx(explicit.objective)
