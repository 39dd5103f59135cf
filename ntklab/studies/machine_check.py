"""Does this machine's accelerator give the numbers that its CPU gives, and how fast?"""

import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ntklab.autodiff.jax_tools import select_seed
from ntklab.config import Data, SweepConfig, Training
from ntklab.config.descriptions.mlp import MLP
from ntklab.data.sources import load_task
from ntklab.execution.devices import find_devices
from ntklab.networks.empirical import empirical_ntk
from ntklab.studies import driver
from ntklab.training.descent import Descent
from ntklab.training.setup import Setup, numerics

# erf is smooth, while rounding can flip a ReLU unit.
CONFIG = SweepConfig(
    widths=(64, 512), seeds=2, model=MLP(activation="erf"), training=Training(steps=50), workers=1
)
# Tolerances on a difference from the CPU. float32 rounding stays well inside them, and matrix
# products at reduced precision do not.
RELATIVE, ABSOLUTE = 1e-4, 5e-6


def compare_with_cpu(device: Any, config: SweepConfig = CONFIG) -> dict[str, float]:
    """Run `config` on `device` and CONFIG on the CPU, and compare their float variables.

    Return each variable's largest difference, divided by the tolerance ABSOLUTE + RELATIVE · |the
    CPU's value|. So a result above 1 is a failure.
    """
    on_device = driver.run_without_folder(replace(config, device=device))
    on_cpu = driver.run_without_folder(replace(CONFIG, device="cpu"))
    floats = {str(name): v.values for name, v in on_cpu.data_vars.items() if v.dtype.kind == "f"}
    allowed = {name: ABSOLUTE + RELATIVE * abs(values) for name, values in floats.items()}
    return {n: float(np.max(abs(on_device[n].values - floats[n]) / allowed[n])) for n in floats}


class Speed(NamedTuple):
    """A timing: what `work` was done, its shortest time, and its `rate` in operations a second."""

    work: str
    seconds: float
    rate: float


def _timed(work: str, flops: float, call: Callable[[], object], count: int = 1) -> Speed:
    """Time one piece of `work` of `flops` operations. Each `call` does `count` such pieces."""
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=4)) / count
    return Speed(work, seconds, flops / seconds)


def speeds(device: Any, width: int | None = None) -> list[Speed]:
    """Time a large matrix product, a training step and the empirical NTK, and name their dtypes."""
    chosen, net, dim, steps = find_devices(device)[0], MLP(), 16, 4
    width = width or (2048 if chosen.platform == "cpu" else 16384)
    training = Training(steps=100, checkpoints=tuple(range(0, 100, steps)), learning_rate=1e-4)
    task = load_task(Data(dim=dim, train=(batch := width // 8)))
    with jax.default_device(chosen), numerics(training):
        descent = Descent(Setup.of(net, task, training, width, is_tested=False), [(0, width, 0)])
        params, segments = select_seed(descent.start, 0), descent.run()

        def train() -> None:
            until = descent.step + steps
            while descent.step < until:
                next(segments)

        network, square = descent.setup.network, partial(jax.jit(lambda w: w @ w), params[1].w)
        pairs = sum(2 * (shape.fan_in + shape.fan_out) for shape in network.factor_shapes(False))
        kernel_flops = 2 * batch * network.layout.flops + 0.75 * batch**2 * pairs  # K is symmetric
        step_flops = network.layout.step_flops(batch)
        kernel = partial(empirical_ntk, net, params, task.x)
        where = "on the host and " if chosen.platform == "tpu" else ""
        return [
            _timed(
                f"A product of two {width} × {width} matrices, in float32", 2 * width**3, square
            ),
            _timed(f"A step at width {width}, batch {batch}, in float32", step_flops, train, steps),
            _timed(
                f"The empirical NTK of {batch} points, {where}summed in float64",
                kernel_flops,
                kernel,
            ),
        ]
