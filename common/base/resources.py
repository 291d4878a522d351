"""The memory and CPU limits of this job. cgroups or Slurm often allow far less than the host total that psutil sees."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit() -> int:
    """Return the lowest memory limit, in bytes."""
    limits = [psutil.virtual_memory().total]
    for group in _iterate_cgroups("memory"):
        limits += _read_limits(group / "memory.max") + _read_limits(group / "memory.limit_in_bytes")
    mebibytes = _get_slurm_limit("MEM_PER_NODE") or _get_slurm_limit("MEM_PER_CPU") * _get_slurm_limit("CPUS_ON_NODE")
    return min(filter(None, [*limits, mebibytes << 20]))


def get_cpu_count() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _iterate_cgroups("cpu"):
        match _read_limits(group / "cpu.max") or _read_limits(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(filter(None, [*limits, _get_slurm_limit("CPUS_PER_TASK")]))


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups (version 1 or 2) for `controller`, and their ancestors."""
    for line in PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / group for group in (cgroup, *cgroup.parents))


def _read_limits(*files: Path) -> list[int]:
    """Return the integers in `files`. An unset limit is written as max or -1, and is omitted."""
    with suppress(OSError):
        return [int(token) for file in files for token in file.read_text().split() if token.isdigit()]
    return []


def _get_slurm_limit(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0
