"""A command's output files: checked before the work, and replaced together after it."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from regdsl.common.atomic import replace_atomically
from regdsl.common.errors import Error
from regdsl.io.tables import list_source_files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_IMAGE_DPI = 150


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Reject, before the work, an output that cannot be written or that is an input under any name."""
    roles = {get_file_identity(file): "an input" for path in filter(None, inputs) for file in list_source_files(path)}
    for path in filter(None, outputs):
        if path.is_dir():
            raise Error(f"cannot write {path}: it is a directory")
        if path.exists() and not path.is_file():
            continue
        identity = get_file_identity(path)
        if identity in roles:
            raise Error(f"cannot write {path}: it is also {roles[identity]} of this command")
        directory = path.resolve().parent
        if not os.access(directory, os.W_OK):
            cause = "is read-only" if directory.exists() else "does not exist"
            raise Error(f"cannot write {path}: its directory {cause}")
        roles[identity] = "another output"


def get_file_identity(path: Path) -> Hashable:
    """Return a value that all names of a file share, through links and on case-insensitive file systems."""
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def write_outputs(writers: Mapping[Path | None, Callable[[Path], None]]) -> None:
    """Call the writer of each path that is not None. No file changes unless every writer succeeds."""
    with ExitStack() as stack:
        for path, write in writers.items():
            if path is not None:
                write(stack.enter_context(replace_atomically(path)))


def check_image_path(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise Error(f"--plot takes a name that ends in {' or '.join(_IMAGE_SUFFIXES)}, got {path}")


def write_image(draw_plot: Callable[[], Figure], path: Path) -> None:
    draw_plot().savefig(path, dpi=_IMAGE_DPI)
