"""The default number of threads."""

import ctypes
import os
import shutil
import subprocess

import pytest

from buildtool.compiler import runtime

CORES = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def system(toy_builder, tmp_path_factory):
    """The pool alone, and the folder that it takes for the root of the file system."""
    folder = tmp_path_factory.mktemp("cores")
    flags = ["-shared", "-Wl,-z,defs", "-fvisibility=default", f'-DBT_SYSTEM_ROOT="{folder / "root"}"']
    subprocess.run([*toy_builder.command, *flags, *runtime.POOL_SOURCES, "-o", folder / "pool.so"], check=True)
    return ctypes.CDLL(str(folder / "pool.so")), folder / "root"


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("", {}, CORES),
        ("0::/\n", {"cpu.max": "max 100000"}, CORES),
        ("0::/\n", {"cpu.max": "150000 100000"}, 1),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "20000 100000"}, 1),
        ("0::/a\n", {"a/cpu.max": "200000 100000", "b/cpu.max": "100000 100000"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1\n", {"cpu/cpu.cfs_quota_us": "1000", "cpu/cpu.cfs_period_us": "1000"}, 1),
        ("2:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, CORES),
    ],
)
def test_the_tightest_cgroup_quota_counts(system, groups, files, quota):
    pool, root = system
    shutil.rmtree(root, ignore_errors=True)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    assert pool.bt_usable_cores() == min(quota, CORES)


def test_affinity_counts(system):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert system[0].bt_usable_cores() == 1
    finally:
        os.sched_setaffinity(0, before)
