"""How much memory this process can have on its host."""

import math
import os
import sys
from pathlib import Path

import psutil

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's cgroups, such as a Slurm job's, and of their parents."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    paths = [
        CGROUP_ROOT / tree / group / name
        for group in {Path(), *groups, *(parent for group in groups for parent in group.parents)}
        for tree, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes"))
    ]
    stated = [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
    return [int(limit) for limit in stated if limit.isdigit()]


def host_memory(processes: int = 1) -> float:
    """The bytes that each of so many `processes` can have.

    They share the machine's memory, or a cgroup's. The limit of `ulimit -v` is for each by itself.
    """
    shared = min(limit for limit in (psutil.virtual_memory().total, *_cgroup_limits()) if limit > 0)
    own = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if sys.platform == "linux" else 0
    return float(min(shared / processes, own if own > 0 else math.inf))


def gigabytes(size: float) -> str:
    """A number of bytes as text, such as `1.2 GB`."""
    return f"{size / 1e9:,.1f} GB"
