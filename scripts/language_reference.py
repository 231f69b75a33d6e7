"""Rewrites the word tables of docs/language.md from the vocabulary. Run it after adding or changing a word."""

import inspect
import re
from pathlib import Path

import regdsl  # noqa: F401  (importing it fills the table)
from regdsl.language.registry import REGISTRY, FunctionDefinition

PAGE = Path(__file__).parents[1] / "docs" / "language.md"
_TABLES = re.compile(r"(<!-- words: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def regenerated(page: str) -> str:
    """The page with a fresh table between each pair of marks."""
    if missing := {category for category in REGISTRY if REGISTRY[category]} - {
        mark[1] for mark in _TABLES.findall(page)
    }:
        raise ValueError(f"{PAGE.name} needs a place for the words of: {', '.join(sorted(missing))}")
    return _TABLES.sub(lambda marks: f"{marks[1]}{_table(marks[2])}\n{marks[3]}", page)


def _table(category: str) -> str:
    words = [word for word in REGISTRY[category].values() if not word.is_plugin]
    columns = {
        "word": [f"`{word.usage}`" for word in words],
        "value": [_formula(word) for word in words],
        "meaning": [" ".join((inspect.getdoc(word.function) or "").split()) for word in words],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def _formula(word: FunctionDefinition) -> str:
    return word.formula.format_map({name: name for name in word.signature.parameters})


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
