"""The CPU cores and host memory available to this process, within its cgroup limits and ulimits."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from mjx_rwtq.errors import InputError

_CGROUP_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By cgroup version: the limit file, the usage file, and the prefix of the totals in `memory.stat`.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
_THREAD_RESERVE_BYTES = 600_000_000  # Address space for the stacks and heaps of threads that start later.


class MemoryCapacity(NamedTuple):
    available_bytes: int
    limit_name: str = ""  # For messages. It is empty if the limit is the physical memory.


def require_posix() -> None:
    """Raise `InputError` on Windows. Checkpoints, signal handling and the kernels assume POSIX."""
    if sys.platform == "win32":
        raise InputError("mjx-rwtq does not run natively on Windows; install it in WSL 2 (`wsl --install`)")


def get_core_count() -> int:
    """Return how many threads can run concurrently without being throttled."""
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([affinity_count, *_read_cpu_quotas()])


def limit_xla_threads() -> None:
    """Size XLA's thread pools to the CPU quota, unless the user set `NPROC`. Call it before JAX starts."""
    if any(_read_cpu_quotas()) and "NPROC" not in os.environ:
        os.environ.setdefault("PJRT_NPROC", str(get_core_count()))


def get_available_memory() -> MemoryCapacity:
    physical = MemoryCapacity(psutil.virtual_memory().available)
    return min([physical, *_read_cgroup_capacities(), *_read_ulimit_capacities()])


def _read_cpu_quotas() -> Iterator[int]:
    for version, group in _find_cgroups("cpu"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            quota, period = " ".join((group / name).read_text() for name in _QUOTA_FILES[version]).split()
            if quota.isdecimal():  # Unlimited is "max" or -1.
                yield math.ceil(int(quota) / int(period))


def _read_cgroup_capacities() -> Iterator[MemoryCapacity]:
    for version, group in _find_cgroups("memory"):
        *names, prefix = _MEMORY_FILES[version]
        with contextlib.suppress(FileNotFoundError, PermissionError):
            limit, usage = ((group / name).read_text().strip() for name in names)
            if limit.isdecimal():
                available_bytes = int(limit) - int(usage) + _read_page_cache_bytes(group, prefix)
                yield MemoryCapacity(max(available_bytes, 0), "the cgroup's limit")


def _read_page_cache_bytes(group: Path, prefix: str) -> int:
    """Return the size of the page cache, which counts as usage but is reclaimable."""
    with contextlib.suppress(FileNotFoundError):
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return sum(int(stats.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return 0


def _read_ulimit_capacities() -> Iterator[MemoryCapacity]:
    import resource  # Missing on Windows, where importing this module must succeed for `require_posix`.

    usage = psutil.Process().memory_info()
    for flag, resource_id, field in ("-v", resource.RLIMIT_AS, "vms"), ("-d", resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(resource_id)[0]) != resource.RLIM_INFINITY:
            available_bytes = limit - getattr(usage, field, 0) - _THREAD_RESERVE_BYTES
            yield MemoryCapacity(max(available_bytes, 0), f"ulimit {flag}")


def _find_cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """Yield (version, directory) for this process's cgroup and each ancestor. A container has only a root."""
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if _CGROUP_MEMBERSHIP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, root = (1, _CGROUP_ROOT / controller) if controllers else (2, _CGROUP_ROOT)
            leaf = PurePosixPath(path).relative_to("/")
            yield from ((version, root / group) for group in (leaf, *leaf.parents))
