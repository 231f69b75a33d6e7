"""Compiles Numba kernels, caches them on disk, and prints a notice at the first compilation."""

import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching, event

# Sums may be reordered, so that they vectorize; infinities keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_kernels: list[Any] = []


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, rebuilt if it is corrupt or if any kernel's source has changed.

    Numba itself checks only the file that defines a kernel, and not those of the kernels that it calls.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = (self._impl.locator.get_source_stamp(), _hash_kernel_sources())
        self._cache_file = caching.IndexDataCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a corrupt file can raise any exception
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # the disk is full, or a corrupt index could not be replaced
            super().save_overload(signature, result)


@cache
def _hash_kernel_sources() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def compile_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # neither the installation nor the user's cache directory is writable
        compiled._cache = _KernelCache(function)
    _kernels.append(compiled)
    return cast("Callable[P, R]", compiled)


def inline_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function into the kernels that call it. It must not allocate arrays.

    Numba would otherwise count references to each array argument, which costs more than a short loop.
    """
    return cast(
        "Callable[P, R]",
        numba.njit(**_OPTIONS, forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function),
    )


class _CompilationNotice(event.Listener):  # type: ignore[misc]
    announced = False

    def on_start(self, compilation: Any) -> None:
        if not self.announced and compilation.data["dispatcher"] in _kernels:
            self.announced = True
            print("regdsl: compiling a solver for this machine; this happens once", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
