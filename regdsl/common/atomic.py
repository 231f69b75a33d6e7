"""Atomic file replacement."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from regdsl.common.errors import Error


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. On any failure, `path` is unchanged."""
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.tmp{target.suffix}")
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or a device must not be replaced
            yield Path(path)
            return
        try:
            temporary_path.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield temporary_path
            with temporary_path.open("ab") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open for writing a temporary file that replaces `path` if the block succeeds."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        yield file
