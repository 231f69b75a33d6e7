"""Reads svmlight files. A feature's name is its index, so that two files match whichever indices each one uses."""

import io
import re
from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.frames.table import FileFormat, Table, cast_to_integers_if_exact
from regdsl.data.frames.text_column import format_value
from regdsl.io.content import Content, open_text
from regdsl.io.npz import BYTES_PER_COLUMN
from regdsl.io.options import ReadOptions
from regdsl_solvers.common.errors import require_memory

_FIRST_ROW = re.compile(r"(\s*#.*\n|\s*\n)*[-+\d.,e]*[ \t]+(qid:\d+[ \t]+)?\d+:[-+\d.]+(e[-+]?\d+)?(\s|$)")
_SAMPLE_SIZE = 1 << 14
_LABEL_NAME = re.compile(r"y-?\d+")


def is_svmlight(content: Content) -> bool:
    """Recognize the format by content, because its files have many suffixes or none."""
    with open_text(content) as file:
        return _FIRST_ROW.match(file.read(_SAMPLE_SIZE)) is not None


def read_svmlight(content: Content, source: str, options: ReadOptions) -> Table:
    from sklearn.datasets import load_svmlight_file

    with open_text(content) as file:
        data = io.BytesIO(file.read().encode())
    X, labels, query_ids = load_svmlight_file(data, zero_based=True, multilabel=True, query_id=True)
    require_memory(BYTES_PER_COLUMN * X.shape[1], f"{source}, with {X.shape[1]:,} features,")
    has_index_zero = X.nnz > 0 and X.indices.min() == 0
    if options.index_base == 1 and has_index_zero:
        raise Error(f"{source} has a feature with index 0, so it is zero-based, but --index-base is 1")
    base = options.index_base if options.index_base is not None else 0 if has_index_zero else 1
    targets = _create_targets(labels, options.label_columns)
    if 0 < len(query_ids) < len(labels):
        raise Error(f"{source} has a qid in only {len(query_ids):,} of its {len(labels):,} rows")
    cells = targets | ({"qid": query_ids} if len(query_ids) else {})
    names = list(map(str, range(base, max(X.shape[1], base + 1))))
    X = sp.csr_array(X)
    X.resize(X.shape[0], base + len(names))
    return Table.from_matrix(
        source, names, X[:, base:], cells=cells, target_names=tuple(targets), file_format=FileFormat(index_base=base)
    )


def _create_targets(labels: Sequence[tuple[float, ...]], expected: Collection[str]) -> dict[str, np.ndarray]:
    """Return the column `y`, or under several labels per row an indicator for each, those in `expected` included."""
    counts = np.fromiter(map(len, labels), dtype=np.intp)
    values = np.fromiter(chain.from_iterable(labels), dtype=float)
    expected_labels = [float(name[1:]) for name in expected if _LABEL_NAME.fullmatch(name)]
    if (counts == 1).all() and not expected_labels:
        return {"y": cast_to_integers_if_exact(values)}
    distinct_labels = np.union1d(values, expected_labels)
    require_memory(len(distinct_labels) * len(labels), f"a target of {len(distinct_labels):,} labels")
    Y = np.zeros((len(distinct_labels), len(labels)), dtype=np.int8)
    Y[np.searchsorted(distinct_labels, values), np.repeat(np.arange(len(labels)), counts)] = 1
    return {f"y{format_value(label)}": column for label, column in zip(distinct_labels, Y, strict=True)}
