"""This machine's cores and memory, as the CPU backends use them. A container's limits count."""

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

CACHE_SHARE_OF_FREE_MEMORY = 0.8
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files of the limit and of the use, and what the keys in memory.stat begin with.
MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def default_threads() -> int:
    """One for each physical core that this process may use. Threads beyond a CPU quota would only be throttled."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed, *_cpu_quotas()))


def free_memory(*, swap: bool = False) -> int:
    """The bytes that this process can still take. The machine's swap does not raise a container's limit."""
    machine = psutil.virtual_memory().available + (psutil.swap_memory().free if swap else 0)
    return max(0, min([machine, *_memory_left_in_cgroups()]))


def rows_that_fit(max_rows: int, row_bytes: int) -> int:
    return max(1, min(max_rows, int(CACHE_SHARE_OF_FREE_MEMORY * free_memory() / row_bytes)))


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Takes memory only where it is written. np.zeros asks for huge pages, and one token would claim a whole row."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, dtype).reshape(shape)


def _cpu_quotas() -> Iterator[int]:
    """In whole cores."""
    for group in _cgroups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # no limit is "max" or -1
                yield int(quota) // int(period)


def _memory_left_in_cgroups() -> Iterator[int]:
    """Cached files count as free, since the kernel drops them before it kills a process."""
    for group in _cgroups("memory"):
        for limit_file, use_file, prefix in MEMORY_FILES:
            match _words(group / limit_file) + _words(group / use_file):
                case [limit, used] if limit.isdigit():
                    words = _words(group / "memory.stat")
                    statistics = dict(zip(words[::2], words[1::2], strict=True))
                    cached = sum(int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                    yield int(limit) - int(used) + cached


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, any of which may set the limit."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 names none
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / (controllers and controller) / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return _read(file).split()


def _read(file: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
