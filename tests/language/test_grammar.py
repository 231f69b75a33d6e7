"""Parsing and formatting of syntax trees."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regdsl_grammar import ParseError, format_lines, parse
from regdsl_grammar.tree import (
    Call,
    Constraint,
    Definition,
    Directive,
    Items,
    Line,
    Literal,
    Name,
    Options,
    Product,
    Setting,
    Sum,
)

a, b, c = map(Name, "abc")

TREES = {
    "x = 1": Definition("x", Literal(1)),
    "x = -.5e1": Definition("x", Literal(-5.0)),
    "x = -Inf": Definition("x", Literal(float("-inf"))),
    "x = TRUE": Definition("x", Literal(True)),
    "x = 'it\\'s # no comment'": Definition("x", Literal("it's # no comment")),
    r'x = "C:\new\P.npy"': Definition("x", Literal("C:\\new\\P.npy")),
    r'x = "a\u{a}b"': Definition("x", Literal("a\nb")),
    "x = [[1],\n [],\n]": Definition("x", Items((Items((Literal(1),)), Items(())))),
    "λ = info": Definition("λ", Name("info")),
    "losses = a": Definition("losses", a),
    "optional = a": Definition("optional", a),
    "constraints = a": Definition("constraints", a),
    "Loss f(a, k=b,)": Directive("loss", (Call("f", (a,), (Setting("k", b),)),)),
    "penalty a*b+c": Directive("penalty", (Sum((Product((a, b)), c)),)),
    "penalty a +2*b": Directive("penalty", (Sum((a, Product((Literal(2), b)))),)),
    "penalty a * (b + c)": Directive("penalty", (Product((a, Sum((b, c)))),)),
    "require a, b": Directive("require", (a, b)),
    "OPTION x=1, y=a z=b": Options((Setting("x", Literal(1)), Setting("y", a), Setting("z", b))),
    "constraint a->b": Constraint("->", ("a", "b")),
    'constraint 0 <-> "a b" @ 0.9': Constraint("<->", (0, "a b"), Literal(0.9)),
    "constraint One_Of(loss, true, 'inf')": Constraint("one_of", ("loss", "true", "inf")),
}

FORMATTED = {
    "LOSS   huber( delta = 1 )": "loss huber(delta=1)\n",
    "\n\na=1#one\n\n\n\n  # alone  \nb=True\n\n": "a = 1  #one\n\n# alone\nb = true\n",
    "penalty 1E-3*(a+b)+((1e6)*c)": "penalty 1e-3 * (a + b) + 1e6 * c\n",
    "x = f(1,\n   2)  # two": "x = f(1, 2)  # two\n",
    "g = [\n  [0, 1],  # left \n  [2],     # right\n]": "g = [\n  [0, 1],  # left\n  [2],     # right\n]\n",
    "constraint 'a'->'b c'@.9": 'constraint a -> "b c" @ .9\n',
    "\ufeffoption a=1 b=2\r\n": "option a=1, b=2\n",
}


@pytest.mark.parametrize(("text", "tree"), TREES.items(), ids=list(TREES))
def test_statement_parses_and_round_trips(text, tree):
    assert parse(text) == [Line(tree)]
    assert parse(format_lines(parse(text)))[0] == Line(tree)


@pytest.mark.parametrize(("text", "formatted"), FORMATTED.items(), ids=list(FORMATTED))
def test_formatter_produces_canonical_style(text, formatted):
    assert format_lines(parse(text)) == formatted
    assert format_lines(parse(formatted)) == formatted


def test_long_list_is_wrapped():
    lines = parse(f"x = {list(range(200))}")
    formatted = format_lines(lines)
    assert max(map(len, formatted.splitlines())) <= 100
    assert parse(formatted)[:1] == lines


def test_parse_error_pickles_with_its_span():
    with pytest.raises(ParseError) as exc_info:
        parse("a = 1\nb = ?", "f.reg")
    copy = pickle.loads(pickle.dumps(exc_info.value))
    assert (copy.span.line, copy.span.column, str(copy)) == (2, 5, str(exc_info.value))


names = st.sampled_from(["a", "P", "l1", "loss", "inf_", "é"])
leaves = st.floats(allow_nan=False) | st.integers(-(10**17), 10**17) | st.booleans() | st.text(max_size=6)
expressions = st.recursive(
    leaves.map(Literal) | names.map(Name),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(tuple).map(Items),
        st.lists(inner, min_size=2, max_size=3).map(tuple).map(Product),
        st.lists(inner, min_size=2, max_size=3).map(tuple).map(Sum),
        st.builds(Call, names, st.tuples(inner), st.tuples(st.builds(Setting, names, inner))),
    ),
    max_leaves=6,
)
labels = st.text(max_size=4) | st.integers(0, 9) | st.sampled_from(["INF", "1"])
statements = st.one_of(
    st.builds(Definition, st.just("x"), expressions),
    st.builds(Directive, st.just("penalty"), st.tuples(expressions)),
    st.builds(Options, st.tuples(st.builds(Setting, names, expressions))),
    st.builds(Constraint, st.sampled_from(["->", "exclusive"]), st.tuples(labels, labels), st.none() | expressions),
)


@settings(max_examples=100)
@given(st.lists(st.builds(Line, statements, st.sampled_from(["", "# it's (a note"])), min_size=1, max_size=2))
def test_any_tree_round_trips_and_formatting_is_idempotent(lines):
    text = format_lines(lines)
    assert parse(text)[:-1] == lines
    assert format_lines(parse(text)) == text
