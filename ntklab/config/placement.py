"""The keys that say where a run's cells are computed. None of them changes a result.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ntklab._util import checks
from ntklab._util.checks import Refusal, key

Device = Literal["auto", "cpu", "gpu", "tpu"]
Executor = Literal["local", "slurm"]
# ntklab sets these options of sbatch itself.
RESERVED_OPTIONS = ("job-name", "array", "output", "error", "signal", "wrap", "wait")
NO_CPU = (
    "this needs JAX's CPU backend too, which has not started; add cpu to JAX_PLATFORMS, as in "
    "JAX_PLATFORMS=cuda,cpu or tpu,cpu."
)


@dataclass(frozen=True)
class Slurm:
    """What each task of the job array asks for.

    Attributes:
        partition: The partition to run in. Omitted: the cluster's default.
        account: The account to charge. Omitted: your default.
        minutes: The time limit.
        memory_gb: The host memory. If `options` asks for memory, cells are only checked against it.
        cpus: The number of CPU cores.
        gpus: The number of GPUs, of which a task uses devices_per_cell.
        gpu_type: The kind of GPU, such as a100. Omitted: any.
        qos: The quality of service.
        constraint: The features that a node must have.
        options: Any other options of sbatch, by their long names.
    """

    partition: str | None = key(None, checks.text)
    account: str | None = key(None, checks.text)
    minutes: int = key(60, checks.whole)
    memory_gb: float = key(8.0, checks.positive)
    cpus: int = key(1, checks.whole)
    gpus: int = key(0, checks.whole, least=0)
    gpu_type: str | None = key(None, checks.text)
    qos: str | None = key(None, checks.text)
    constraint: str | None = key(None, checks.text)
    options: dict[str, Any] = key(dict, checks.table)

    def __post_init__(self) -> None:
        checks.check_keys(self, "slurm.")
        for name, value in [*vars(self).items(), *self.options.items()]:
            is_one_line = not isinstance(value, str) or value.isprintable()
            if not (re.fullmatch(r"[a-z][a-z_-]*", name) and is_one_line):
                raise Refusal(
                    f"slurm: {name!r} = {value!r} must be an option of sbatch, on one line"
                )
            if (option := name.replace("_", "-")) in RESERVED_OPTIONS:
                raise Refusal(f"slurm.options cannot set {option}, which ntklab needs for itself")


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The keys that say where the work is done. `RunConfig` inherits them, and checks them.

    Attributes:
        device: cpu, gpu or tpu; or auto, for a GPU or TPU if JAX has one, and else the CPU.
        executor: local for this machine, or slurm for a job array.
        workers: Processes at work at once. Omitted: one for each GPU, or 256 tasks on Slurm.
        devices_per_cell: Over how many devices each network is spread.
        save_every: The seconds after which a cell in progress is stored, to go on from there.
        keep_state: Keep each cell's last state, so that a sweep can be trained for more steps.
    """

    device: Device = key("auto", checks.choice, options=get_args(Device))
    executor: Executor = key("local", checks.choice, options=get_args(Executor))
    workers: int | None = key(None, checks.whole, most=10_000)
    devices_per_cell: int = key(1, checks.whole, most=1024)
    save_every: float = key(300.0, checks.non_negative)
    keep_state: bool = key(False, checks.flag)
    slurm: Slurm = field(default_factory=Slurm)
