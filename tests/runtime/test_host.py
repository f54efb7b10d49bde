"""A container's limits, on cgroup files as the kernel writes them."""

from types import SimpleNamespace

import pytest

from moeforge.runtime import host

GB = 10**9
V1 = "4:memory:/pods/a\n2:cpu,cpuacct:/pods/a\n1:name=systemd:/\n0::/\n"
CASES = {
    "v2, in its own namespace": (
        "0::/\n",
        {
            "cpu.max": "250000 100000",
            "memory.max": 4 * GB,
            "memory.current": 3 * GB,
            "memory.stat": f"anon 5\nactive_file {GB // 2}\ninactive_file {GB // 2}",
        },
        (2, 2 * GB),
    ),
    "v2, limited by a parent": (
        "0::/pods/a\n",
        {
            "pods/a/cpu.max": "max 100000",
            "pods/cpu.max": "50000 100000",
            "pods/a/memory.max": "max",
            "pods/a/memory.current": 1,
            "pods/memory.max": 8 * GB,
            "pods/memory.current": 5 * GB,
        },
        (1, 3 * GB),
    ),
    "v1, with its own group mounted as the root": (
        V1,
        {
            "cpu/cpu.cfs_quota_us": 400000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 4 * GB,
            "memory/memory.usage_in_bytes": 4 * GB,
            "memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GB}",
        },
        (4, GB),
    ),
    "v1, with no limits": (
        V1,
        {
            "cpu/pods/a/cpu.cfs_quota_us": -1,
            "cpu/pods/a/cpu.cfs_period_us": 100000,
            "memory/pods/a/memory.limit_in_bytes": 9223372036854771712,
            "memory/pods/a/memory.usage_in_bytes": GB,
        },
        (32, 100 * GB),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_threads_and_rows_stay_within_a_containers_limits(case, tmp_path, monkeypatch):
    groups, files, (threads, memory) = CASES[case]
    for name, content in {"own": groups.strip(), **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    assert (host.default_threads(), host.free_memory()) == (threads, memory)
    assert host.rows_that_fit(1024, GB // 10) == 8 * memory // GB
