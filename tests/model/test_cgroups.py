"""Limits on memory and CPU, read from made-up trees of control groups."""

import os

import pytest

from dltensor import threads
from dltensor.memory import system
from dltensor.model import cgroups

V2 = "30 24 0:26 {} /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 24 0:27 {0} /cg/memory rw - cgroup cgroup rw,memory\n"
    "32 24 0:28 {0} /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
    "33 24 0:29 {0} /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)
HOST = (900 * 1024, 1000 * 1024, 64)


def v2(folder, limit="max", used=0, quota="max"):
    return {
        f"/cg{folder}/memory.max": f"{limit}\n",
        f"/cg{folder}/memory.current": f"{used}\n",
        f"/cg{folder}/memory.stat": "anon 7\ninactive_file 500\nactive_file 20\n",
        f"/cg{folder}/cpu.max": f"{quota} 100000\n",
    }


def v1(folder, limit=9223372036854771712, used=0, quota=-1):
    statistics = "inactive_file 1\nactive_file 2\ntotal_inactive_file 500\ntotal_active_file 20\n"
    return {
        f"/cg/memory{folder}/memory.limit_in_bytes": f"{limit}\n",
        f"/cg/memory{folder}/memory.usage_in_bytes": f"{used}\n",
        f"/cg/memory{folder}/memory.stat": statistics,
        f"/cg/cpu,cpuacct{folder}/cpu.cfs_quota_us": f"{quota}\n",
        f"/cg/cpu,cpuacct{folder}/cpu.cfs_period_us": "100000\n",
    }


@pytest.fixture(params=["v1", "v2"])
def group(request):
    return {"v1": v1, "v2": v2}[request.param]


@pytest.fixture
def limits(group, monkeypatch):
    """Gives the free bytes, total bytes and cores of a process in the group at `path`."""

    def limits(path, files, root="/"):
        own = f"4:memory:{path}\n3:cpu,cpuacct:{path}\n2:cpuset:/other\n0::/\n"
        files = files | {
            "/proc/meminfo": "MemTotal: 1000 kB\nMemAvailable: 900 kB\n",
            "/proc/self/cgroup": own if group is v1 else f"0::{path}\n",
            "/proc/self/mountinfo": (V1 if group is v1 else V2).format(root),
        }
        for module in (cgroups, system):
            monkeypatch.setattr(module, "read_text", lambda path: files.get(path, ""))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        forget()
        return (*system.host_capacity()[:2], threads.core_count())

    def forget():
        cgroups._groups.cache_clear()
        cgroups.core_limits.cache_clear()

    yield limits
    forget()


def test_a_containers_limit_counts(group, limits):
    assert limits("/", group("", 5000, 4000, 150000)) == (1520, 5000, 2)


def test_the_least_limit_up_the_path_counts(group, limits):
    files = group("") | group("/slurm", 9000, 8900, 50000) | group("/slurm/job", 5000, 10, 400000)
    files |= group("/slurm/job/task") | group("/other", 1, 1, 1)
    assert limits("/slurm/job/task", files) == (620, 5000, 1)


def test_a_mount_may_start_below_the_root(group, limits):
    files = group("", 9000, 0, 400000) | group("/job", 5000, 4000, 300000)
    assert limits(r"/pod\x2d1/job", files, root=r"/pod\134x2d1") == (1520, 5000, 3)


@pytest.mark.parametrize(("path", "root"), [("/../job", "/"), ("/pod12", "/pod1")])
def test_the_limit_of_a_group_that_we_are_outside_does_not_count(path, root, group, limits):
    assert limits(path, group("", 5000, 4000, 100000), root) == HOST


def test_with_no_limit_the_machine_counts(group, limits):
    assert limits("/job", group("") | group("/job")) == limits("/job", {}) == HOST
