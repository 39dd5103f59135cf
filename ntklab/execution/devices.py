"""Which device computes, and how much memory it has.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed. A
worker is a process that computes cells. A `Placement` holds the user's choice of device, number of
workers, devices for each cell, and executor (this machine or Slurm).
"""

import math
import os
import platform
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from itertools import chain, repeat
from typing import Any, NamedTuple

import jax

from ntklab._util.checks import Refusal
from ntklab._util.machine import host_memory
from ntklab.config.placement import NO_CPU, Placement
from ntklab.execution.processes import in_new_process, usable_cores

LIBRARIES = ("ntklab", "jax", "jaxlib", "optax", "neural-tangents", "numpy", "scipy")
NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
SLURM_TASKS_AT_ONCE = 256  # unless the user sets `workers`


@dataclass(frozen=True)
class Hardware:
    """What each worker has to work with.

    Attributes:
        description: Its kind of device, for messages and for run.json.
        memory: The bytes that it can have on each device; infinite if that is not known yet.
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
    """The devices that JAX finds: their platform, model (`kind`), and the free bytes of each."""

    platform: str
    kind: str
    memory: list[float]


def find_devices(kind: str, least: int = 1) -> list[Any]:
    """JAX's devices of a kind ("auto": its default). Refuse if there are fewer than `least`."""
    if least > max(jax.config.values["jax_num_cpu_devices"], 1):
        with suppress(RuntimeError):  # once JAX has started, the CPU cannot be split
            jax.config.update("jax_num_cpu_devices", least)
    try:
        devices = jax.local_devices(backend=None if kind == "auto" else kind)
    except RuntimeError as error:
        if kind == "cpu":
            raise Refusal(f"{NO_CPU} JAX says: {error}") from None
        if kind == "auto":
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


def _free_on_gpus() -> list[float]:
    """The bytes that no process holds on each visible GPU; empty if nvidia-smi cannot say."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
        cards = [line.split(", ") for line in listing.stdout.splitlines()]
        visible = visible_gpus() or [index for index, *_ in cards]
        return [
            float(mebibytes) * 2**20
            for name in visible
            for index, uuid, mebibytes in cards
            if name == index or uuid.startswith(name)
        ]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def visible_gpus() -> list[str]:
    """The numbers or UUIDs in CUDA_VISIBLE_DEVICES; empty if that is not set."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()


def survey(kind: str, least: int) -> Survey:
    """Start JAX, and describe the devices that `find_devices` returns.

    JAX's `bytes_limit` is a fixed share of a card, whatever other processes hold. So a device's
    memory is the smaller of that limit and (free bytes + bytes that this process's allocator has
    reserved), less this process's own arrays.
    """
    devices, memory = find_devices(kind, least), []
    if devices[0].platform == "tpu":
        find_devices("cpu")  # which does the float64 algebra
    free = _free_on_gpus() if devices[0].platform == "gpu" else []
    for device, unheld in zip(devices, chain(free, repeat(math.inf)), strict=False):
        stats = device.memory_stats() or {}
        most = min(stats.get("bytes_limit", math.inf), unheld + stats.get("pool_bytes", 0))
        memory.append(most - stats.get("bytes_in_use", 0))
    return Survey(devices[0].platform, devices[0].device_kind, memory)


def find_hardware(placement: Placement) -> Hardware:
    """Describe each worker's hardware: this machine's, or what the Slurm tasks will ask for."""
    per_cell, may_open_gpu = placement.devices_per_cell, has_gpu_plugin()
    if placement.executor == "slurm":
        slurm = placement.slurm
        if (placement.device == "gpu" or slurm.gpus) and slurm.gpus < per_cell:
            raise Refusal(
                f"the Slurm tasks ask for {slurm.gpus} GPUs; set slurm.gpus to {per_cell}"
            )
        host, workers = slurm.memory_gb * 2**30, placement.workers or SLURM_TASKS_AT_ONCE
        hardware = partial(
            Hardware, workers=workers, host_memory=host, devices=per_cell, is_elsewhere=may_open_gpu
        )
        if slurm.gpus and placement.device != "cpu":
            return hardware("Slurm tasks (GPU)", memory=math.inf, platform="gpu")
        return hardware("Slurm tasks (CPU)", memory=host, platform="cpu")
    # Workers need this process to leave the GPUs alone, so another one counts them.
    may_have_workers = placement.workers != 1 and (placement.workers or placement.device != "cpu")
    take_survey = partial(survey, placement.device, per_cell)
    in_other_process = may_open_gpu and may_have_workers
    seen = in_new_process(NO_PREALLOCATION, take_survey) if in_other_process else take_survey()
    # Each worker needs GPUs of its own. A TPU host has one worker; a CPU has one by default.
    most_workers = len(seen.memory) // per_cell if seen.platform == "gpu" else 1
    workers = placement.workers or most_workers
    if in_other_process and workers == 1:
        seen = take_survey()  # measure again here: this process can reuse the memory that it holds
    host, is_elsewhere = host_memory(workers), may_open_gpu and workers > 1
    hardware = partial(
        Hardware, workers=workers, host_memory=host, devices=per_cell, is_elsewhere=is_elsewhere
    )
    if seen.platform == "cpu":
        description = f"CPU ({platform.machine()}, {usable_cores()} cores)"
        return hardware(description, memory=host, platform="cpu")
    if workers > most_workers:
        raise Refusal(
            f"workers is {workers}, but each needs its own device; set it to {most_workers}"
        )
    description = f"{seen.platform.upper()} ({seen.kind})"
    memory = min(seen.memory[: workers * per_cell])  # any worker may get the widest cell
    return hardware(description, memory=memory, platform=seen.platform)


def environment(device: str) -> dict[str, str]:
    """A description of the `device`, and the library versions, as run.json stores them."""
    versions = {name: metadata.version(name) for name in LIBRARIES}
    return {"device": device, "python": platform.python_version(), **versions}
