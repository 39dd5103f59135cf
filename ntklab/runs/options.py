"""Where cells are computed. None of this changes a result."""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal, get_args

from ntklab import checks

Device = Literal["auto", "cpu", "gpu", "tpu"]
Executor = Literal["local", "slurm"]


@dataclass(frozen=True)
class Slurm:
    """What each task of the job array asks for."""

    partition: str | None = None
    """Omitted: the cluster's default."""
    account: str | None = None
    """Omitted: your default."""
    minutes: int = 60
    """The time limit."""
    memory_gb: float = 8.0
    """Host memory."""
    cpus: int = 1
    """CPU cores."""
    gpus: int = 0
    """GPUs. A task uses one at most."""
    gpu_type: str | None = None
    """Such as a100. Omitted: any."""

    def __post_init__(self) -> None:
        checks.check_fields(
            self,
            "slurm.",
            partition=checks.optional(checks.text),
            account=checks.optional(checks.text),
            minutes=checks.whole,
            memory_gb=checks.positive,
            cpus=checks.whole,
            gpus=partial(checks.whole, least=0),
            gpu_type=checks.optional(checks.text),
        )


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The keys that say where the work is done."""

    device: Device = "auto"
    """With auto, a GPU or TPU if JAX has one, else the CPU."""
    executor: Executor = "local"
    """This machine, or a Slurm job array."""
    workers: int | None = None
    """Processes at work at once. Omitted: one for each GPU, or 256 tasks on Slurm."""
    slurm: Slurm = field(default_factory=Slurm)

    def __post_init__(self) -> None:
        checks.check_fields(
            self,
            "",
            device=partial(checks.choice, options=get_args(Device)),
            executor=partial(checks.choice, options=get_args(Executor)),
            workers=checks.optional(checks.whole),
        )
