"""Reads a data file of any format."""

import os
from pathlib import Path

from regdsl.common.errors import Error
from regdsl.data.frames import Table, convert_frame
from regdsl.io.arff import find_label_file, read_arff
from regdsl.io.content import COMPRESSION_MODULES, load_content, translate_read_errors
from regdsl.io.dialect import EmptyFileError
from regdsl.io.npz import read_npz
from regdsl.io.options import ReadOptions
from regdsl.io.svmlight import is_svmlight, read_svmlight

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SVMLIGHT_SUFFIXES = (".svm", ".svmlight", ".libsvm")
_UNSUPPORTED_SUFFIXES = (".json", ".jsonl", ".feather", ".arrow", ".npy", ".mat", ".h5", ".pkl", ".numbers")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".7z", ".zst")


def read_table(path: str | os.PathLike[str], options: ReadOptions | None = None, *, allow_empty: bool = False) -> Table:
    """Return a file as a table, with its columns spelled as `options` spells them."""
    path = Path(path)
    options = options or ReadOptions()
    if path.is_dir():
        raise Error(f"{path} is a directory; only fit and predict take one, of Parquet files")
    with translate_read_errors(path):
        table = _read_format(path, options)
    if not len(table) and not allow_empty:
        raise EmptyFileError(f"{path} has no rows")
    return table.match_names(options.mentioned_names)


def list_parquet_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.suffix in PARQUET_SUFFIXES]


def list_source_files(path: Path) -> list[Path]:
    """Return every file that reading `path` as data opens."""
    if path.is_dir():
        return list_parquet_files(path)
    label_path = find_label_file(path) if ".arff" in path.name.lower() else None
    return [path] if label_path is None else [path, label_path]


def _read_format(path: Path, options: ReadOptions) -> Table:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return _read_parquet(path)
    if suffix == ".npz":
        return read_npz(path)
    if suffix in WORKBOOK_SUFFIXES:
        from regdsl.io.workbook import read_workbook

        return read_workbook(path, options)
    if suffix in COMPRESSION_MODULES:
        suffix = Path(path.stem).suffix.lower()
    if suffix in (*_ARCHIVE_SUFFIXES, *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, ".npz"):
        raise Error(f"{path} is an archive; unpack it first")
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise Error(f"{path} is in a format that regdsl does not read data from; save it as CSV, Parquet or npz")
    content = load_content(path, options.encoding)
    if suffix == ".arff":
        return read_arff(content, path)
    if suffix in _SVMLIGHT_SUFFIXES or is_svmlight(content):
        return read_svmlight(content, str(path), options)
    from regdsl.io.delimited import read_delimited

    return read_delimited(content, str(path), options)


def _read_parquet(path: Path) -> Table:
    """Read with pyarrow, because polars discards the order of a pandas categorical's levels."""
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as file:
        try:
            return convert_frame(ParquetFile(file).read(), str(path))
        except ArrowException as error:
            raise ValueError(str(error)) from None
