"""The parser and the builder produce equal specs, which print, compare and pickle consistently."""

import copy
import pickle

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import regdsl as rd

EEG = "P = blocks(28, smooth(50))  # Kanäle\nloss logistic\npenalty 0.01 * compress(P, l1)\noption standardize=true\n"
INPUTS = {"M": np.arange(12.0).reshape(3, 4), "S": sp.eye_array(4, format="csr"), "G": nx.path_graph(4)}


def parse_with_loss(lines, **inputs):
    return rd.parse(f"loss squared\n{lines}", **inputs)


# Each strategy draws one value in two forms: as text, and as the builder's.
def calls(name, *arguments, **named):
    def combine(values, settings):
        parts = [*(text for text, _ in values), *(f"{key}={text}" for key, (text, _) in settings.items())]
        built = getattr(rd, name)(*(value for _, value in values), **{k: value for k, (_, value) in settings.items()})
        return f"{name}({', '.join(parts)})" if parts else name, built

    return st.builds(combine, st.tuples(*arguments), st.fixed_dictionaries({}, optional=named))


def literals(values):
    return values.map(lambda value: (repr(value), value))


def named_inputs(*names):
    return st.sampled_from([(name, INPUTS[name]) for name in names])


counts, positive = literals(st.integers(1, 9)), literals(st.floats(1e-9, 1e9))
tuned = calls("tune", positive, positive)
operators = st.recursive(
    named_inputs("M", "S")
    | calls("diff", p=counts, order=counts | calls("tune", counts, counts))
    | calls("dct", counts, counts)
    | calls("wavelet", literals(st.just("haar")), counts)
    | calls("graph", named_inputs("G")),
    lambda inner: calls("blocks", counts, inner) | calls("stack", inner, inner),
    max_leaves=3,
)
lists = literals(st.lists(st.lists(st.integers(0, 3) | st.sampled_from(["a b", "#"]), min_size=1), min_size=1))
norms = calls("l1", weights=literals(st.just([0, 1.5]))) | calls("l2") | calls("group", counts | lists)
terms = norms | calls("compress", operators, norm=norms) | calls("nuclear") | calls("prior", named_inputs("M"))
scaled = terms | st.builds(lambda a, b: (f"{a[0]} * {b[0]}", a[1] * b[1]), positive | counts | tuned, terms)
STATEMENTS = {
    "loss": calls("logistic") | calls("huber", delta=positive | tuned),
    "penalty": scaled | st.builds(lambda a, b: (f"{a[0]} + {b[0]}", a[1] + b[1]), scaled, scaled),
    "require": calls("nonneg") | calls("bounds", lo=literals(st.floats(allow_nan=False)), hi=positive),
    "constraint": st.sampled_from(["a -> b", "0 <-> 1 @ 0.5", 'one_of(a, "b c")']).map(lambda rule: (rule, rule)),
}


@settings(max_examples=80)
@given(st.fixed_dictionaries(STATEMENTS), st.booleans())
def test_builder_and_parser_agree_and_round_trip(statements, intercept):
    built = rd.Spec().option(intercept=intercept)
    lines = [f"option intercept={intercept}"]
    for keyword, (text, value) in statements.items():
        built = getattr(built, keyword)(value)
        lines.append(f"{keyword} {text}")
    parsed = rd.parse("\n".join(lines), **INPUTS)
    assert parsed == built
    assert hash(parsed) == hash(built)
    assert rd.parse(str(parsed), **INPUTS) == parsed
    assert rd.parse(str(built), **built.inputs) == built
    assert str(rd.parse(str(built), **built.inputs)) == str(built)
    assert pickle.loads(pickle.dumps(parsed)) == parsed


@pytest.mark.parametrize(
    ("lines", "inputs"),
    [
        ("lam = tune\npenalty lam * l1 + 2 * lam * l2", {}),
        ("both = l1 + 2 * l2\npenalty 0.5 * both", {}),
        ("diff = 3\npenalty diff * compress(diff())", {}),
        ("rows = 3\npenalty rows * l1\noption task_weight='rows'", {}),
        ("a = 2\nb = a\npenalty b * group(a)", {}),
        ("penalty loss * l1", {"loss": 0.5}),
        ("penalty lam * compress(P)", {"lam": rd.tune(1, 2), "P": rd.stack(np.eye(2), np.ones((1, 2)))}),
        ("require bounds(lo)", {"lo": [0.0, -np.inf]}),
        ('constraint "two\\u{a}lines" -> "inf"', {}),
    ],
)
def test_edge_case_specs_round_trip(lines, inputs):
    spec = parse_with_loss(lines, **inputs)
    assert rd.parse(str(spec), **spec.inputs) == spec


def test_two_long_lists_stay_two_inputs():
    spec = rd.Spec().loss(rd.squared).penalty(rd.l1([1] * 3000), rd.l2([2] * 3000))
    assert len(spec.inputs) == 2
    assert rd.parse(str(spec), **spec.inputs) == spec


@pytest.mark.parametrize(
    ("left", "right", "equal"),
    [
        ("penalty 1 * l1 + 2 * l2", "penalty 1.0 * l1\npenalty l2 * 2", True),
        ("penalty 2 * (l1 + 3 * l2)", "penalty 2 * l1 + 6 * l2", True),
        ("penalty compress(diff(4, 1))", "D = diff(p=4)\npenalty tune * compress(P=D)", True),
        ("option folds=5", "", True),
        ("penalty 1 * l1", "penalty l1", False),
        ("penalty 1 * l1", "penalty 2 * l1", False),
        ("penalty compress(diff(4))", "penalty compress(diff(4, 2))", False),
        ("a = tune(1, 2)\npenalty a * l1 + a * l2", "penalty tune(1, 2) * l1 + tune(1, 2) * l2", False),
        ("constraint a -> b", "constraint b -> a", False),
    ],
)
def test_equality_is_semantic(left, right, equal):
    assert (parse_with_loss(left) == parse_with_loss(right)) is equal


def test_inputs_compare_by_value():
    def parse_with_operator(P):
        return parse_with_loss("penalty compress(P)", P=P)

    assert (
        parse_with_operator(np.eye(2))
        == parse_with_operator(np.eye(2))
        == parse_with_operator([[1, 0], [0, 1]])
        != parse_with_operator(2 * np.eye(2))
    )


@pytest.mark.parametrize(
    "content",
    [
        EEG.encode("utf-8-sig"),
        EEG.replace("\n", "\r\n").encode("utf-8-sig"),
        EEG.replace("\n", "\r").encode(),
        EEG.upper().encode(),
        EEG.title().rstrip().encode(),
        EEG.replace(" ", "\u00a0").encode(),
        ("\n \n" + EEG.replace("\n", " \t\n\n\t")).encode(),
    ],
)
def test_read_accepts_bom_line_endings_case_and_whitespace(content, tmp_path):
    (tmp_path / "eeg.reg").write_bytes(content)
    assert rd.read(tmp_path / "eeg.reg") == rd.parse(EEG)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_rejected(encoding, tmp_path):
    (tmp_path / "eeg.reg").write_text(EEG, encoding=encoding)
    with pytest.raises(rd.Error, match="save it as UTF-8"):
        rd.read(tmp_path / "eeg.reg")


def test_file_paths_are_relative_to_the_spec(tmp_path):
    np.save(tmp_path / "P.npy", INPUTS["M"])
    (tmp_path / "s.reg").write_text('P = file("P.npy")\nloss squared\npenalty compress(P) + prior(file("P.npy"))')
    spec = rd.read(tmp_path / "s.reg")
    assert spec == parse_with_loss("penalty compress(M) + prior(M)", **INPUTS) == rd.parse(str(spec))


def test_input_replaces_a_definition_without_evaluating_it():
    assert parse_with_loss('P = file("absent.npy")\npenalty compress(P)', P=np.eye(2)).names["P"].shape == (2, 2)


def test_hyperparameters_are_named_and_can_be_fixed():
    spec = rd.parse("a = tune(1, 2)\nloss huber(tune(3, 4))\npenalty a * l2 + l1 + l1")
    assert [hyperparameter.name for hyperparameter in spec.hyperparameters] == ["a", "l1", "l1_2", "huber.delta"]
    fixed = spec.with_chosen({"a": 2, "l1": 5, "l1_2": 6, "huber.delta": 3})
    assert fixed == rd.parse("loss huber(3)\npenalty 2 * l2 + 5 * l1 + 6 * l1")


def test_named_values_can_be_changed_and_are_checked():
    spec = parse_with_loss("k = 2\npenalty k * group(k)")
    assert spec.with_values(k=3) == parse_with_loss("penalty 3 * group(3)")
    with pytest.raises(rd.Error, match="group size"):
        spec.with_values(k=0.5)


def test_spec_is_immutable():
    weights = [1, 2]
    base = rd.Spec().loss(rd.squared)
    spec = base.penalty(np.float32(0.5) * rd.l1(weights))
    weights[0] = 7
    assert str(base) == "loss squared\n"
    assert str(copy.deepcopy(spec)) == "loss squared\npenalty 0.5 * l1([1, 2])\n"


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (0.5 * (rd.l1((1, 2)) + rd.l2), "0.5 * (l1([1, 2]) + l2)"),
        (rd.tune(1, 2) * rd.compress(rd.wavelet("db2"), norm=rd.l2), 'tune(1, 2) * compress(wavelet("db2"), norm=l2)'),
        (rd.stack(INPUTS["M"], INPUTS["S"], INPUTS["M"]), "stack(X, X_2, X)"),
    ],
)
def test_node_repr_uses_spec_syntax(node, expected):
    assert repr(node) == expected


def test_own_names_and_inputs_shadow_functions():
    expected = rd.Spec().loss(rd.squared).penalty(0.1 * rd.l2).kernel(rd.rbf(gamma=0.1))
    text = "loss squared\npenalty gamma * l2\nkernel rbf(gamma=gamma)"
    for spec in rd.parse(f"gamma = 0.1\n{text}"), rd.parse(text, gamma=0.1):
        assert spec == expected
        assert rd.parse(str(spec), **spec.inputs) == expected


def test_shadowed_function_is_reached_with_brackets():
    spec = rd.parse("gamma = 0.1\nloss gamma()\npenalty gamma * l2")
    assert spec == rd.Spec().loss(rd.gamma).penalty(0.1 * rd.l2)
    assert rd.parse(str(spec), **spec.inputs) == spec
