"""Formats syntax trees as text in the canonical style."""

import re
from collections.abc import Iterable

from regdsl_grammar import tree
from regdsl_grammar.parser import NAME

_MAX_LINE_WIDTH = 100


def format_lines(lines: Iterable[tree.Line]) -> str:
    """Return the text of a spec. Comments and number literals are preserved, and blank lines are collapsed."""
    output_lines: list[str] = []
    for line in lines:
        if line.verbatim is not None:  # reformatting would detach the inner comments from their lines
            output_lines += [row.rstrip() for row in line.verbatim.lstrip().split("\n")]
        else:
            statement = "" if line.statement is None else _format_statement(line.statement)
            output_lines.append(f"{statement}  {line.comment}".strip())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(output_lines)).strip("\n") + "\n"


def format_expression(node: tree.Expression | tree.Setting) -> str:
    match node:
        case tree.Literal(bool(value)):
            return str(value).lower()
        case tree.Literal(str(value)):
            return _quote_string(value)
        case tree.Literal(value):
            return node.span.source.lower() if node.span else repr(value)
        case tree.Name(name):
            return name
        case tree.Setting(name, assigned):
            return f"{name}={format_expression(assigned)}"
        case tree.Call(name, arguments, settings):
            return f"{name}({_join_expressions([*arguments, *settings])})"
        case tree.Items(items):
            return f"[{_join_expressions(items)}]"
        case tree.Product(factors):
            return " * ".join(_format_operand(factor, tree.Sum, tree.Product) for factor in factors)
        case tree.Sum(terms):
            return " + ".join(_format_operand(term, tree.Sum) for term in terms)


def _format_statement(node: tree.Statement) -> str:
    match node:
        case tree.Definition(name, tree.Items(items) as value) if len(format_expression(value)) > _MAX_LINE_WIDTH:
            return f"{name} = [\n{_wrap_items(items)}\n]"
        case tree.Definition(name, value):
            return f"{name} = {format_expression(value)}"
        case tree.Directive(keyword, values):
            return f"{keyword} {_join_expressions(values)}"
        case tree.Options(settings):
            return "option " + ", ".join(
                f"{setting.name}={_format_operand(setting.value, tree.Sum, tree.Product)}" for setting in settings
            )
        case tree.Constraint(relation, labels, probability):
            names = [_format_label(label) for label in labels]
            rule = f" {relation} ".join(names) if relation.endswith("->") else f"{relation}({', '.join(names)})"
            suffix = "" if probability is None else f" @ {_format_operand(probability, tree.Sum, tree.Product)}"
            return f"constraint {rule}{suffix}"


def _wrap_items(items: Iterable[tree.Expression]) -> str:
    rows = ["   "]
    for text in map(format_expression, items):
        if rows[-1].strip() and len(rows[-1]) + len(text) + 2 > _MAX_LINE_WIDTH:
            rows.append("   ")
        rows[-1] += f" {text},"
    return "\n".join(rows)


def _join_expressions(nodes: Iterable[tree.Expression | tree.Setting]) -> str:
    return ", ".join(map(format_expression, nodes))


def _format_operand(node: tree.Expression, *lower_precedence_types: type) -> str:
    return f"({format_expression(node)})" if isinstance(node, lower_precedence_types) else format_expression(node)


def _format_label(label: str | int) -> str:
    return str(label) if isinstance(label, int) or re.fullmatch(f"(?!(?i:inf)$){NAME}", label) else _quote_string(label)


def _quote_string(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: f"\\u{{{ord(match[0]):x}}}", escaped) + '"'
