"""The values that `file("...")` and `--set NAME=FILE` read."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.frames.table import Table
from regdsl.io.content import translate_read_errors
from regdsl.io.npz import find_matrix
from regdsl.io.options import ReadOptions
from regdsl.io.tables import read_table
from regdsl_solvers.common.arrays import AnyMatrix


def read_input(path: Path, options: ReadOptions | None = None) -> AnyMatrix:
    """Return an array from .npy or .npz, a sparse matrix from SciPy's .npz or Matrix Market, or a table's numbers."""
    with translate_read_errors(path):
        match path.suffix.lower():
            case ".npy":
                return np.load(path, allow_pickle=False)
            case ".npz":
                return _read_archive(path)
            case ".mtx":
                from scipy.io import mmread

                return mmread(path, spmatrix=False)
    return convert_to_input(read_table(path, replace(options or ReadOptions(), may_lack_header=True)))


def is_array_file(path: Path) -> bool:
    """Return whether a file holds bare arrays, and so no named columns."""
    return path.suffix.lower() in (".npy", ".npz", ".mtx")


def convert_to_input(table: Table) -> AnyMatrix:
    """Return a table as a matrix, or as a vector if it has one column."""
    matrix = table.to_matrix([name for name in table.names if name not in table.index_names])
    return matrix.ravel() if matrix.shape[1] == 1 and not sp.issparse(matrix) else matrix


def _read_archive(path: Path) -> AnyMatrix:
    with np.load(path, allow_pickle=False) as archive:
        if "format" in archive:
            return sp.load_npz(path)
        if (X := find_matrix(archive, "X")) is not None:
            return X
        if len(archive) != 1:
            raise Error(f"{path} must hold one array, or one named 'X'; it has {', '.join(map(repr, archive))}")
        return archive[archive.files[0]]
