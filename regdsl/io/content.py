"""A file's bytes, and one error for whatever prevents reading them."""

import codecs
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import BinaryIO, TextIO

from regdsl.common.errors import Error

# The standard library's module for each suffix.
COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}

# UTF-8 text: a regular file, which a library may map into memory, or the bytes themselves.
type Content = Path | bytes


def load_content(path: Path, encoding: str) -> Content:
    """Return a text file, decompressed and as UTF-8. A plain UTF-8 file is not read into memory."""
    is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    module_name = COMPRESSION_MODULES.get(path.suffix.lower())
    if is_utf8 and module_name is None and path.is_file():
        return path
    data: bytes = path.read_bytes() if module_name is None else import_module(module_name).decompress(path.read_bytes())
    return data if is_utf8 else data.decode(encoding).encode()


def open_bytes(content: Content) -> BinaryIO:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def open_text(content: Content) -> TextIO:
    """Open `content` without its byte-order mark, and with every line ending as a line feed."""
    return io.TextIOWrapper(open_bytes(content), encoding="utf-8-sig")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert what a library raises for a missing or damaged file to an `Error` that names the file."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeError:
        raise Error(
            f"cannot decode {path}; save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16"
        ) from None
    except (ValueError, LookupError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise Error(f"cannot read {path}: {error}") from None
