"""Spec errors report the file, line, column and cause, and suggest a similar name if there is one."""

import numpy as np
import pytest
import scipy.sparse as sp

import regdsl as rd

# Each text is appended to 'loss squared'. The marker ¦ is the expected position of the caret.
INVALID_SPECS = {
    "¦penalti l1": "did you mean 'penalty'?",
    "¦0.1 * l1": "unknown statement",
    "penalty l1\n  ¦+ l2": "only open brackets continue a line",
    "penalty ¦= l1": "takes no '='",
    "penalty 0.1 *¦": "the line ends too early",
    "penalty 0.1 ¦l1": "'*'",
    "penalty 0.1 ¦× l1": "multiply with '*'",
    "penalty l1 ¦- l2": "the only operators",
    "penalty compress¦(dct(8), l1": "never closed",
    "penalty group([1, 2¦)": "no matching '('",
    'x = ¦"open': "quote is never closed",
    "x = ¦“haar”": "plain quotes",
    "¦true = 1": "is a constant",
    "¦inf = 1": "is a constant",
    "penalty compress(norm=l1, ¦diff)": "cannot follow a named one",
    "penalty compress(P=diff, ¦P=dct)": "given twice",
    "penalty ¦compress(P=diff, p=dct)": "twice",
    "penalty 0.1 * ¦compres(diff, l1)": "did you mean 'compress'?",
    "penalty compress(\n\t¦smoth(3),\n\tl1)": "did you mean 'smooth'?",
    "penalty compress(diff(¦ordr=2))": "did you mean 'order'?",
    "penalty compress(diff(¦order=0))": "an integer of at least 1, got 0",
    "penalty compress(diff, ¦nuclear)": "must be l1, l2 or group",
    "penalty compress(diff, l1, ¦l2)": "too many arguments",
    "penalty ¦compress()": "missing",
    "penalty compress(¦Q)": "--set Q=",
    "penalty l1 * ¦strength": "unknown name 'strength'",
    "lambda = 0.1\npenalty ¦lamda * l1": "did you mean 'lambda'?",
    "P = ¦dtc(8)": "did you mean 'dct'?",
    "penalty ¦-1 * l1": "at least 0",
    "penalty 1e200 * 1e200 * ¦l1": "infinity",
    "penalty ¦nonneg": "must be a term",
    "penalty ¦tune(a, b) * l1": "tune takes numbers",
    "penalty compress(diff(¦order=tune))": "list the candidates",
    "penalty group([[¦age]])": "in quotes",
    "require ¦noneg": "did you mean 'nonneg'?",
    "loss ¦logistic": "this is the second",
    "a = 1\n¦a = 2": "defined twice",
    "a = b\nb = ¦a": "in terms of itself",
    'P = ¦file("absent.npy")': "absent.npy",
    "option ¦standardise=true": "did you mean 'standardize'?",
    "option ¦folds=1": "at least 2",
    "option ¦folds=tune(2, 3)": "cannot be tuned",
    "option metric=¦acuracy": "did you mean 'accuracy'?",
    "constraint ¦exclusiv(a, b)": "did you mean 'exclusive'?",
    "constraint ¦a -> b @ 2": "probability",
    "constraint a -> ¦1.5": "a label is",
    "penalty 1 * compress(¦dct(8, 8))": "64 wide, but the data has 3 features",
    "penalty 1 * compress(¦dct(100000, 100000))": "10,000,000,000 wide",
}


@pytest.mark.parametrize(("marked", "expected_message"), INVALID_SPECS.items(), ids=list(INVALID_SPECS))
def test_error_reports_location_and_cause(marked, expected_message, tmp_path):
    before, after = f"loss squared\n{marked}".split("¦")
    (file := tmp_path / "model.reg").write_text(before + after, encoding="utf-8")
    with pytest.raises(rd.Error) as exc_info:
        rd.fit(rd.read(file), np.eye(3), np.arange(3.0))
    line = before.count("\n") + 1
    column = len(before.rpartition("\n")[2]) + 1
    heading, excerpt, caret = str(exc_info.value).splitlines()
    assert heading.startswith(f"{file}:{line}:{column}: ")
    assert expected_message in heading
    assert excerpt == "    " + (before + after).splitlines()[line - 1].replace("\t", " ")
    assert caret.index("^") == 4 + column - 1


@pytest.mark.parametrize("text", ["", "# only a comment", "penalty l1"])
def test_missing_loss_is_rejected(text):
    with pytest.raises(rd.Error, match="<spec>:1:1: the spec has no loss"):
        rd.parse(text)


def test_long_line_is_truncated_around_the_caret():
    with pytest.raises(rd.Error) as exc_info:
        rd.parse(f"x = [{'1, ' * 500}?{', 1' * 500}]")
    _, excerpt, caret = str(exc_info.value).splitlines()
    assert len(excerpt) < 250
    assert excerpt[caret.index("^")] == "?"


def test_control_characters_are_removed_from_messages():
    with pytest.raises(rd.Error) as exc_info:
        rd.parse("loss \x1b[2Jsquared]")
    assert "\x1b" not in str(exc_info.value)


@pytest.mark.parametrize("array_type", [np.array, sp.csc_array])
def test_nan_in_input_is_reported_with_its_index(array_type):
    spec = rd.parse("loss squared\npenalty 1 * compress(P)", P=array_type([[1, 0, 0], [0, 1, np.nan]]))
    with pytest.raises(rd.Error, match=r"2:13: .*NaN or infinity at \[1, 2\]"):
        rd.fit(spec, np.eye(3), np.arange(3.0))


def create_exponential_spec(first, step):
    return "\n".join([f"a0 = {first}", *(f"a{k + 1} = " + step.replace("a", f"a{k}") for k in range(60))])


TOO_LARGE = {
    "brackets": "penalty " + "(" * 5000 + "l1" + ")" * 5000,
    "calls": "penalty compress(" + "blocks(1, " * 5000 + "diff" + ")" * 5001,
    "lists": "x = " + "[" * 100_000,
    "names": "\n".join(f"a{k} = a{k + 1}" for k in range(300)),
    "names defined first": "\n".join(f"a{k + 1} = blocks(1, a{k})" for k in range(300)),
    "doubling sums": create_exponential_spec("l1", "a + a"),
    "doubling lists": create_exponential_spec("[1]", "[a, a]"),
    "length": "#" * 2_000_000,
}


@pytest.mark.parametrize("text", TOO_LARGE.values(), ids=list(TOO_LARGE))
def test_oversized_spec_is_rejected(text):
    with pytest.raises(rd.Error, match=r"nested|at most"):
        rd.parse(f"loss squared\n{text}")


@pytest.mark.parametrize("wrap", [lambda inner: rd.blocks(1, inner), lambda inner: [inner]])
def test_builder_rejects_deep_nesting(wrap):
    def build_nested_spec():
        value = 1
        for _ in range(5000):
            value = wrap(value)
        return rd.Spec().penalty(rd.compress(value))

    with pytest.raises(rd.Error, match="nested"):
        build_nested_spec()


@pytest.mark.parametrize(
    ("build", "expected_message"),
    [
        (lambda: rd.Spec().loss(rd.l1), "must be a loss"),
        (lambda: rd.Spec().penalty(-1 * rd.l1), "at least 0"),
        (lambda: rd.Spec().penalty(10**400 * rd.l1), "at least 0"),
        (lambda: rd.Spec().penalty(float("nan") * rd.l1), "at least 0"),
        (lambda: rd.Spec().penalty(np.ones(2) + rd.l1), "an array of shape"),
        (lambda: rd.Spec().penalty(rd.compress(np.ones(3))), r"an array of shape \(3,\)"),
        (lambda: rd.Spec().option(sed=1), "did you mean 'seed'"),
        (lambda: rd.Spec().constraint(3), "networkx"),
        (lambda: rd.huber(1)(2), "already has its arguments"),
        (lambda: rd.parse(b"loss squared"), "text"),
        (lambda: rd.read(None), "path"),
        (lambda: rd.read("absent.reg"), "cannot read absent.reg"),
    ],
)
def test_invalid_python_call_is_rejected(build, expected_message):
    with pytest.raises(rd.Error, match=expected_message):
        build()


@pytest.mark.parametrize("innermost", [rd.diff, rd.diff(order=rd.tune(1, 2)), [[1, 0]]])
def test_deepest_accepted_spec_round_trips(innermost):
    def find_deepest_spec(operator, spec):
        try:
            deeper = rd.Spec().loss(rd.squared).penalty(rd.compress(operator))
        except rd.Error:
            return spec
        return find_deepest_spec(rd.stack(operator), deeper)

    deepest = find_deepest_spec(innermost, None)
    assert rd.parse(str(deepest)) == deepest
