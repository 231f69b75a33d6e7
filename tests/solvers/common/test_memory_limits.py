import pytest

from regdsl_solvers.common.errors import iter_cgroup_limits


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "2000"}, [2000]),
        ("0::/", {"memory.max": "max"}, []),
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": "3000"}, [3000]),
        ("5:cpu:/docker/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "4000"}, [4000]),
    ],
)
def test_cgroup_limits(tmp_path, membership, files, expected):
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(iter_cgroup_limits(tmp_path)) == expected


def test_no_limit_without_cgroups(tmp_path):
    assert list(iter_cgroup_limits(tmp_path)) == []
