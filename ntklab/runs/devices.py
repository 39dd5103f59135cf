"""Which device computes, and how much memory it has."""

import math
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import psutil

from ntklab.checks import Refusal
from ntklab.config import Placement

T = TypeVar("T")
LIBRARIES = ("ntklab", "jax", "jaxlib", "optax", "neural-tangents", "numpy", "scipy")
OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hardware:
    """What each worker has to work with.

    Attributes:
        description: Its kind of device, for messages and for run.json.
        memory: The memory of one device, in bytes; infinite where it cannot be known in advance.
        platform: "cpu", "gpu" or "tpu".
        workers: How many workers there are.
        host_memory: The worker's share of the host's memory, in bytes.
        devices: How many devices each worker has.
        is_elsewhere: Whether other processes compute the cells, so that this one must open no GPU.
    """

    description: str
    memory: float
    platform: str
    workers: int
    host_memory: float = float("inf")
    devices: int = 1
    is_elsewhere: bool = False

    @property
    def accelerated(self) -> bool:
        return self.platform != "cpu"


class Survey(NamedTuple):
    """The devices that JAX finds: their platform, model (`kind`), number, and the bytes of one."""

    platform: str
    kind: str
    number: int
    memory: float


def find_devices(kind: str, least: int = 1) -> list[Any]:
    """JAX's devices of a kind ("auto": its default). Refuse if there are fewer than `least`."""
    if least > max(jax.config.values["jax_num_cpu_devices"], 1):
        with suppress(RuntimeError):  # once JAX has started, the CPU cannot be split
            jax.config.update("jax_num_cpu_devices", least)
    try:
        devices = jax.local_devices(backend=None if kind == "auto" else kind)
    except RuntimeError as error:
        if kind in ("auto", "cpu"):
            raise Refusal(
                f"JAX could not start its {kind} backend; check JAX_PLATFORMS, or use --device "
                f"cpu. JAX says: {error}"
            ) from None
        raise Refusal(
            f"device is {kind}, but JAX finds no {kind.upper()} here; use --device cpu, or install "
            f"ntklab with its [{'tpu' if kind == 'tpu' else 'cuda'}] extra on a machine that has "
            f"one. JAX says: {error}"
        ) from None
    if len(devices) < least:
        is_cpu = devices[0].platform == "cpu"
        split = f", or set JAX_NUM_CPU_DEVICES={least} before JAX starts" if is_cpu else ""
        raise Refusal(f"devices_per_cell is {least}, but JAX finds {len(devices)}; lower it{split}")
    return devices


def has_gpu_plugin() -> bool:
    """Whether starting JAX here could open a GPU."""
    plugins = [entry.name for entry in metadata.entry_points(group="jax_plugins")]
    return os.environ.get("JAX_PLATFORMS") != "cpu" and any("tpu" not in name for name in plugins)


def in_new_process(environment: dict[str, str], function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a process that ends afterwards, and so gives its devices back."""
    import loky  # unlike multiprocessing, it does not run the user's script again

    with loky.ProcessPoolExecutor(1, env=environment) as pool:
        return pool.submit(function, *arguments).result()  # type: ignore[no-any-return]


def survey(kind: str, least: int) -> Survey:
    """Start JAX, and describe the devices that `find_devices` returns."""
    first, *others = find_devices(kind, least)
    memory = (first.memory_stats() or {}).get("bytes_limit", float("inf"))
    return Survey(first.platform, first.device_kind, 1 + len(others), memory)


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


def host_memory() -> float:
    """The machine's memory in bytes, or the lower limit that a cgroup or `ulimit -v` sets."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return float(min(limit for limit in limits if limit > 0))


def find_hardware(placement: Placement) -> Hardware:
    """Describe each worker's hardware: this machine's, or what the Slurm tasks will ask for."""
    per_cell, has_gpus = placement.devices_per_cell, has_gpu_plugin()
    if placement.executor == "slurm":
        slurm = placement.slurm
        if (placement.device == "gpu" or slurm.gpus) and slurm.gpus < per_cell:
            raise Refusal(
                f"the Slurm tasks ask for {slurm.gpus} GPUs; set slurm.gpus to {per_cell}"
            )
        host, workers = slurm.memory_gb * 2**30, placement.workers or 256
        if slurm.gpus and placement.device != "cpu":
            return Hardware("Slurm tasks (GPU)", math.inf, "gpu", workers, host, per_cell, has_gpus)
        return Hardware("Slurm tasks (CPU)", host, "cpu", workers, host, per_cell, has_gpus)
    if has_gpus and placement.workers != 1:
        no_preallocation = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        seen = in_new_process(no_preallocation, survey, placement.device, per_cell)
    else:
        seen = survey(placement.device, per_cell)
    most = seen.number // per_cell if seen.platform == "gpu" else 1  # one process owns a TPU host
    workers = placement.workers or most
    host, is_elsewhere = host_memory() / workers, has_gpus and workers > 1
    if seen.platform == "cpu":
        description = f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
        return Hardware(description, host, "cpu", workers, host, per_cell, is_elsewhere)
    if workers > most:
        raise Refusal(f"workers is {workers}, but each needs its own device; set it to {most}")
    description = f"{seen.platform.upper()} ({seen.kind})"
    return Hardware(description, seen.memory, seen.platform, workers, host, per_cell, is_elsewhere)


def environment(hardware: Hardware) -> dict[str, str]:
    """The device and the library versions, as run.json stores them."""
    versions = {name: metadata.version(name) for name in LIBRARIES}
    return {"device": hardware.description, "python": platform.python_version(), **versions}
