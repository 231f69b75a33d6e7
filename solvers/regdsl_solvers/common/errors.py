"""Exception types and memory checks."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

# Smaller allocations are not checked against the budget.
_MIN_CHECKED_BYTES = 1e8
# By controller name, which is empty under cgroup v2.
_CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


class Error(ValueError):
    """Invalid input, or a problem that cannot be solved. The message names the cause."""


class ConvergenceWarning(UserWarning):
    """A solver stopped before reaching its tolerance."""


def iter_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's control groups and their ancestors, under cgroup v1 and v2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controller, group = membership.split(":", 2)
        if controller in _CGROUP_LIMIT_FILES:
            group_path = Path(group.lstrip("/"))
            for directory in (group_path, *group_path.parents):
                with suppress(OSError, ValueError):  # the file is absent, or holds "max"
                    yield int(
                        (root / "sys/fs/cgroup" / controller / directory / _CGROUP_LIMIT_FILES[controller]).read_text()
                    )


@cache
def _get_memory_info(pid: int) -> tuple[int, psutil.Process]:
    return min([psutil.virtual_memory().total, *iter_cgroup_limits()]), psutil.Process(pid)


def get_memory_budget() -> float:
    """Return the bytes that one step may allocate: half the least of RAM, a container's limit and RLIMIT_AS."""
    limit, process = _get_memory_info(os.getpid())
    if hasattr(psutil, "RLIMIT_AS") and (address_space_limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limit = min(limit, address_space_limit)
    return float(limit / 2)


def describe_memory_shortfall(byte_count: float) -> str | None:
    """Return a message if `byte_count` exceeds the memory budget, else None."""
    if byte_count < _MIN_CHECKED_BYTES or byte_count <= (budget := get_memory_budget()):
        return None
    return f"needs about {byte_count / 1e9:,.1f} GB of memory, and the limit here is {budget / 1e9:,.1f} GB"


def require_memory(byte_count: float, description: str) -> None:
    """Raise an `Error` that starts with `description` if `byte_count` exceeds the memory budget."""
    if shortfall := describe_memory_shortfall(byte_count):
        raise Error(f"{description} {shortfall}")
