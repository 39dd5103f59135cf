"""Does this machine's accelerator give the numbers that its CPU gives, and how fast?"""

import tempfile
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from ntklab.data.options import Data
from ntklab.data.population import load_task
from ntklab.experiments import driver
from ntklab.experiments.config import SweepConfig
from ntklab.experiments.sweep import Sweep
from ntklab.families.public import empirical_ntk
from ntklab.kernels.precision import seed_of
from ntklab.model.mlp import MLP
from ntklab.runs.devices import find_devices
from ntklab.runs.options import Device
from ntklab.runs.progress import Progress
from ntklab.training.descent import Descent
from ntklab.training.options import Training
from ntklab.training.setup import Setup, numerics

# Smooth, because rounding can flip a ReLU unit. The wider width also holds updates back.
CONFIG = SweepConfig(
    widths=(64, 512), seeds=2, model=MLP(activation="erf"), training=Training(steps=50), workers=1
)
# float32 rounding stays well inside this, and products at reduced precision do not.
RELATIVE, ABSOLUTE = 1e-4, 5e-6


def compare_with_cpu(device: Device, config: SweepConfig = CONFIG) -> dict[str, float]:
    """Each variable's largest difference between the devices, where 1 is the most allowed."""
    with tempfile.TemporaryDirectory() as folder:
        there = driver.run(
            Sweep, replace(config, device=device), Path(folder, "a"), None, Progress()
        )
        here = driver.run(Sweep, replace(CONFIG, device="cpu"), Path(folder, "b"), None, Progress())
    return {
        str(name): float(
            np.max(abs(there[name].values - v.values) / (ABSOLUTE + RELATIVE * abs(v.values)))
        )
        for name, v in here.data_vars.items()
        if v.dtype.kind == "f"
    }


class Speed(NamedTuple):
    """Some work, its shortest time, and its operations a second."""

    work: str
    seconds: float
    rate: float


def _timed(work: str, flops: float, call: Callable[[], object], count: int = 1) -> Speed:
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=4)) / count
    return Speed(work, seconds, flops / seconds)


def speeds(device: Device, width: int | None = None) -> list[Speed]:
    """One large matrix product, a training step and the empirical NTK, all in float32."""
    chosen, net, dim, steps = find_devices(device)[0], MLP(), 16, 4
    width = width or (2048 if chosen.platform == "cpu" else 16384)
    batch, training = (
        width // 8,
        Training(steps=100, checkpoints=tuple(range(0, 100, steps)), learning_rate=1e-4),
    )
    task = load_task(Data(dim=dim, train=batch))
    with jax.default_device(chosen), numerics(training):
        descent = Descent(Setup(net, task, training, width, compared=False), [(0, width, 0)])
        params, segments, square = (
            seed_of(descent.start, 0),
            descent.run(),
            jax.jit(lambda w: w @ w),
        )

        def train() -> None:
            until = descent.step + steps
            while descent.step < until:
                next(segments)

        layout, matrix = descent.setup.network.layout, params[1].w
        pairs = sum(2 * (s.fan_in + s.fan_out) for s in descent.setup.network.factor_shapes(False))
        kernel = 2 * batch * layout.flops + 0.75 * batch**2 * pairs  # it is symmetric
        return [
            _timed(
                f"A product of two {width} × {width} matrices", 2 * width**3, lambda: square(matrix)
            ),
            _timed(
                f"A step at width {width}, batch {batch}", layout.step_flops(batch), train, steps
            ),
            _timed(
                f"The empirical NTK of {batch} points",
                kernel,
                lambda: empirical_ntk(net, params, task.x),
            ),
        ]
