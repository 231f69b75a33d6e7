"""A corrupt or stale Numba cache is rebuilt."""

import numba
import pytest

from regdsl_solvers.kernels import jit


def add_one(value):
    return value + 1


def count_cache_hits():
    kernel = jit.compile_kernel(add_one)
    assert kernel(1) == 2
    return sum(kernel.stats.cache_hits.values())


@pytest.fixture(autouse=True)
def _filled_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept_byte_count", [0, 40])
def test_a_corrupt_cache_is_rebuilt(tmp_path, pattern, kept_byte_count):
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:kept_byte_count])
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_a_change_to_any_kernel_source_invalidates_the_cache(monkeypatch):
    monkeypatch.setattr(jit, "_hash_kernel_sources", lambda: 0)
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
