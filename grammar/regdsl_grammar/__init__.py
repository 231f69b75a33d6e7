"""The syntax of regdsl's spec language: text to tree and back, with source spans."""

from regdsl_grammar import tree
from regdsl_grammar.formatter import format_expression, format_lines
from regdsl_grammar.parser import KEYWORDS, MAX_DEPTH, is_free_name, parse
from regdsl_grammar.source import ParseError, Span, did_you_mean

__all__ = [
    "KEYWORDS",
    "MAX_DEPTH",
    "ParseError",
    "Span",
    "did_you_mean",
    "format_expression",
    "format_lines",
    "is_free_name",
    "parse",
    "tree",
]
