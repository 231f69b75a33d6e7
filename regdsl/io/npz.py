"""Reads NumPy's npz archives."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.frames.table import Table, generate_names
from regdsl_solvers.common.arrays import AnyMatrix
from regdsl_solvers.common.errors import require_memory

# The memory that a table takes for each column's name and index.
BYTES_PER_COLUMN = 300.0
_RESERVED_KEY = re.compile(r"X(_.*)?|(feature|label)_names")


def read_npz(path: Path) -> Table:
    """Return `X`, with `y` or `Y` and every other array of one value per row as further columns."""
    with np.load(path, allow_pickle=False) as archive:
        X = find_matrix(archive, "X")
        if X is None:
            raise Error(f"{path} has no array 'X'; it has {', '.join(map(repr, archive))}")
        row_count, width = X.shape
        require_memory(BYTES_PER_COLUMN * width, f"{path}, with {width:,} features,")
        others = {key: archive[key] for key in archive if not _RESERVED_KEY.fullmatch(key)}
        targets = _get_targets(archive, others, path, row_count)
        names = _get_names(archive, "feature_names", width)
    cells = {key: values for key, values in others.items() if values.shape == (row_count,)} | targets
    has_names = len(set(names) - set(cells)) == width
    names = names if has_names else generate_names(width)
    return Table.from_matrix(str(path), names, X, cells=cells, target_names=tuple(targets), has_names=has_names)


def _get_targets(
    archive: Mapping[str, np.ndarray], others: Mapping[str, np.ndarray], path: Path, row_count: int
) -> dict[str, np.ndarray]:
    key = "y" if "y" in others else "Y"
    if key not in others:
        return {}
    Y = others[key]
    if Y.shape[:1] != (row_count,):
        raise Error(f"{path}: X has {row_count:,} rows, but {key} has the shape {Y.shape}")
    if Y.ndim == 1:
        return {key: Y}
    Y = Y.reshape(row_count, -1)
    names = _get_names(archive, "label_names", Y.shape[1]) or [f"y{index}" for index in range(Y.shape[1])]
    return dict(zip(names, Y.T, strict=True))


def _get_names(archive: Mapping[str, np.ndarray], key: str, count: int) -> list[str]:
    return list(map(str, archive[key].tolist())) if key in archive and archive[key].shape == (count,) else []


def find_matrix(archive: Mapping[str, np.ndarray], key: str) -> AnyMatrix | None:
    """Return an array with its further axes flattened, or a CSR matrix from KEY_data, _indices, _indptr and _shape."""
    if key in archive:
        array = archive[key]
        if array.dtype.kind not in "biuf" or not array.size or not array.ndim:
            raise ValueError(f"{key} must hold rows of real numbers")
        return array.reshape(len(array), -1)
    if f"{key}_indptr" not in archive:
        return None
    data, indices, indptr, shape = (archive[f"{key}_{part}"] for part in ("data", "indices", "indptr", "shape"))
    matrix = sp.csr_array((data, indices, indptr), shape=tuple(shape))
    matrix.check_format(full_check=True)
    return matrix
