import itertools
from types import SimpleNamespace

import psutil
import pytest

from tests.helpers import write_text
from yolo4 import system
from yolo4.system import map_in_threads

GIB = 1 << 30


@pytest.mark.parametrize("count", [0, 1, 2, 97])
def test_map_in_threads_matches_map(count):
    assert list(map_in_threads(str, range(count), 8)) == list(map(str, range(count)))


def test_map_in_threads_consumes_one_chunk_at_a_time():
    numbers = itertools.count()
    assert next(map_in_threads(str, numbers, chunk_size=4)) == "0"
    assert next(numbers) == 4


def test_map_in_threads_raises_after_yielding_earlier_results():
    results = map_in_threads(lambda x: 1 / x, [1, 2, 0, 4], 4)
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)


def write_cgroup(directory, version, limit, usage, page_cache=0):
    limit_file, usage_file, prefix = {
        1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        2: ("memory.max", "memory.current", ""),
    }[version]
    write_text(directory / limit_file, f"{limit}\n")
    write_text(directory / usage_file, f"{usage}\n")
    write_text(directory / "memory.stat", f"anon 1\n{prefix}inactive_file {page_cache}\n")


@pytest.fixture
def cgroup_root(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    return tmp_path


def test_available_memory_follows_the_tightest_nested_v2_cgroup(cgroup_root):
    write_text(cgroup_root / "membership", "0::/slurm/job_7/step_0\n")
    write_cgroup(cgroup_root / "slurm", 2, 100 * GIB, 20 * GIB)
    write_cgroup(cgroup_root / "slurm/job_7", 2, 8 * GIB, 5 * GIB, page_cache=2 * GIB)
    write_cgroup(cgroup_root / "slurm/job_7/step_0", 2, "max", GIB)
    assert system.get_available_memory() == 5 * GIB


@pytest.mark.parametrize("mounted_path", ["memory/docker/abc", "memory"])
def test_available_memory_follows_a_v1_cgroup(cgroup_root, mounted_path):
    write_text(cgroup_root / "membership", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n")
    write_cgroup(cgroup_root / "memory/other", 1, GIB, GIB)
    write_cgroup(cgroup_root / mounted_path, 1, 4 * GIB, 2 * GIB, page_cache=GIB)
    assert system.get_available_memory() == 3 * GIB


def test_available_memory_without_cgroups_is_the_hosts(cgroup_root):
    assert system.get_available_memory() == 500 * GIB
