"""Reads Weka's ARFF, dense or sparse, with the labels that MEKA's `-C` or Mulan's XML file declares."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error, warn
from regdsl.data.frames.table import Table, check_distinct
from regdsl.io.content import Content, open_text
from regdsl_solvers.common.arrays import to_dense

# A comment, a quoted string, a brace or a word. Commas and whitespace separate tokens.
_TOKEN = re.compile(r"""%.*|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[{}]|[^\s,{}%]+""")
_ESCAPE = re.compile(r"\\(.)")
_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
_MEKA_LABEL_COUNT = re.compile(r"(?:^|[\s:])-C\s+(-?\d+)")
_NUMERIC_TYPES = ("numeric", "real", "integer")
_TEXT_TYPES = ("string", "date")
_WEIGHT_NAME = "instance_weight"

# The 1-based number of a line, and its tokens.
type _Line = tuple[int, list[str]]


@dataclass(frozen=True)
class _Attribute:
    name: str
    # "numeric", "nominal" or "text".
    kind: str
    # The code of each nominal level, or of each string that was read so far.
    codes: dict[str, int] = field(default_factory=dict)

    def encode(self, token: str) -> float:
        """Return a value as a number. A string's code starts at 1, because a sparse row omits a missing one."""
        if token == "?":
            return np.nan
        value = _unquote(token)
        if self.kind == "text":
            return self.codes.setdefault(value, len(self.codes) + 1)
        try:
            return float(value) if self.kind == "numeric" else self.codes[value]
        except ValueError, KeyError:
            expected = "a number" if self.kind == "numeric" else "one of its declared values"
            raise ValueError(f"{value!r} of attribute {self.name!r} is not {expected}") from None

    def decode(self, codes: np.ndarray) -> np.ndarray:
        values = [None, *self.codes, None] if self.kind == "text" else [*self.codes, None]
        indices: np.ndarray = np.nan_to_num(codes, nan=-1).astype(np.intp)
        return np.asarray(np.array(values, dtype=object)[indices])

    @property
    def is_numeric(self) -> bool:
        return self.kind == "numeric" or (self.kind == "nominal" and list(self.codes) == ["0", "1"])


def read_arff(content: Content, path: Path) -> Table:
    """A sparse file stays sparse. A nominal attribute {0,1} is a number, and any other is categorical."""
    with open_text(content) as file:
        lines = _tokenize(unicodedata.normalize("NFC", file.read()))
    relation, attributes = _parse_header(lines)
    names = check_distinct([attribute.name for attribute in attributes], str(path))
    numbers, weights, line_numbers = _parse_rows(lines, attributes)
    cells = {
        attribute.name: attribute.decode(to_dense(numbers[:, [index]]).ravel())
        for index, attribute in enumerate(attributes)
        if not attribute.is_numeric
    }
    column_indices = {name: index for index, name in enumerate(names) if name not in cells}
    levels = {each.name: tuple(each.codes) for each in attributes if each.kind == "nominal" and not each.is_numeric}
    if (weights != 1).any():
        warn(f"{path} has instance weights, which count only under --weight {_WEIGHT_NAME}")
        cells[_WEIGHT_NAME] = weights
    return Table(
        str(path),
        names,
        numbers,
        column_indices,
        cells,
        levels,
        target_names=_find_labels(relation, names, path),
        get_line_numbers=lambda: line_numbers,
    )


def _tokenize(text: str) -> Iterator[_Line]:
    for number, line in enumerate(text.split("\n"), 1):
        tokens = _TOKEN.findall(line)
        if tokens and tokens[-1].startswith("%"):
            tokens.pop()
        if tokens:
            yield number, tokens


def _unquote(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return _ESCAPE.sub(lambda match: _ESCAPED_CHARACTERS.get(match[1], match[1]), token[1:-1])


def _parse_header(lines: Iterator[_Line]) -> tuple[str, list[_Attribute]]:
    """Consume the lines up to `@data`, and return the relation's name and the attributes."""
    relation = ""
    attributes: list[_Attribute] = []
    for number, (keyword, *tokens) in lines:
        match keyword.lower(), tokens:
            case "@relation", _:
                relation = " ".join(map(_unquote, tokens))
            case "@attribute", [name, "{", *levels, "}"]:
                codes = {level: code for code, level in enumerate(dict.fromkeys(map(_unquote, levels)))}
                attributes.append(_Attribute(_unquote(name), "nominal", codes))
            case "@attribute", [name, kind, *_] if kind.lower().partition("[")[0] in _NUMERIC_TYPES:
                attributes.append(_Attribute(_unquote(name), "numeric"))
            case "@attribute", [name, kind, *_] if kind.lower() in _TEXT_TYPES:
                attributes.append(_Attribute(_unquote(name), "text"))
            case "@data", _ if attributes:
                return relation, attributes
            case _:
                raise ValueError(
                    f"line {number}: expected @relation, a numeric, nominal, string or date @attribute, or @data"
                )
    raise ValueError("it has no @data line")


def _parse_rows(lines: Iterator[_Line], attributes: list[_Attribute]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the encoded values, which are sparse if any row is, each row's weight, and each row's line."""
    values = [np.empty(0)]
    indices = [np.empty(0, dtype=np.intp)]
    weights = []
    line_numbers = []
    is_sparse = False
    for number, tokens in lines:
        has_weight = len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}"
        try:
            weights.append(float(tokens[-2]) if has_weight else 1.0)
            row_indices, row_tokens = _split_row(tokens[:-3] if has_weight else tokens, len(attributes))
            values.append(
                np.array([attributes[k].encode(token) for k, token in zip(row_indices, row_tokens, strict=True)])
            )
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        indices.append(np.array(row_indices, dtype=np.intp))
        line_numbers.append(number)
        is_sparse |= tokens[0] == "{"
    parts = (np.concatenate(values), np.concatenate(indices), np.cumsum([len(row) for row in values]))
    matrix = sp.csr_array(parts, shape=(len(weights), len(attributes)))
    return matrix if is_sparse else matrix.toarray(), np.array(weights), np.array(line_numbers)


def _split_row(tokens: list[str], width: int) -> tuple[list[int], list[str]]:
    """Return the attribute indices of a row, and their values."""
    if tokens[0] != "{":
        if len(tokens) != width:
            raise ValueError(f"expected {width:,} values, got {len(tokens):,}")
        return list(range(width)), tokens
    if tokens[-1] != "}" or len(tokens) % 2:
        raise ValueError("expected pairs of an index and a value in braces")
    indices = list(map(int, tokens[1:-1:2]))
    if len(set(indices)) < len(indices) or not all(0 <= index < width for index in indices):
        raise ValueError(f"expected distinct indices from 0 to {width - 1}")
    return indices, tokens[2:-1:2]


def find_label_file(path: Path) -> Path | None:
    """Return Mulan's XML file for `path`: NAME.xml beside NAME.arff, NAME-train.arff or NAME-test.arff."""
    stem = path.name[: path.name.lower().rfind(".arff")]
    candidates = (path.with_name(f"{name}.xml") for name in (stem, re.sub(r"[-_.](train|test)$", "", stem)))
    return next(filter(Path.is_file, candidates), None)


def _find_labels(relation: str, names: tuple[str, ...], path: Path) -> tuple[str, ...]:
    if declaration := _MEKA_LABEL_COUNT.search(relation):
        count = int(declaration[1])
        return names[:count] if count >= 0 else names[count:]
    if (label_path := find_label_file(path)) is None:
        return ()
    try:
        labels = {element.get("name") for element in ElementTree.parse(label_path).iterfind(".//{*}label")}
    except ElementTree.ParseError as error:
        raise Error(f"cannot read {label_path}: {error}") from None
    return tuple(name for name in names if name in labels)
