"""Does this machine's accelerator give the numbers that its CPU gives, and how fast?

A *trial* is a small piece of each kind of ntklab's work. It gives some named numbers.
"""

import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntklab.autodiff.jax_tools import select_seed
from ntklab.config import Data, SweepConfig, Training
from ntklab.config.descriptions.mlp import MLP
from ntklab.data.sources import load_task
from ntklab.execution.devices import find_devices
from ntklab.networks.empirical import empirical_ntk
from ntklab.prediction.predict import predict
from ntklab.studies import driver
from ntklab.studies.watch.watch import Watch
from ntklab.training.descent import Descent
from ntklab.training.setup import Setup, numerics

# erf is smooth, while rounding can flip a ReLU unit.
CONFIG = SweepConfig(
    widths=(64, 512), seeds=2, model=MLP(activation="erf"), training=Training(steps=50), workers=1
)
# Tolerances on a difference from the CPU. float32 rounding stays well inside them, and matrix
# products at reduced precision do not.
RELATIVE, ABSOLUTE = 1e-4, 5e-6


Numbers = dict[str, np.ndarray]


def _floats_in(run: Any) -> Numbers:
    return {str(name): v.values for name, v in run.data_vars.items() if v.dtype.kind == "f"}


def _sweep(device: Any) -> Numbers:
    return _floats_in(driver.run_without_folder(replace(CONFIG, device=device)))


def _prediction(device: Any) -> Numbers:
    found = _floats_in(predict(replace(CONFIG, widths=(512,), device=device)))
    return {name: found[name] for name in found if "test_error" in name}


def _sequence_model(params: list[Array], x: Array) -> Array:
    """Residual blocks that act on each position of a sequence, as a transformer's do."""
    for first, second in zip(params[::2], params[1::2], strict=True):
        x = x + jnp.tanh(x @ first) @ second
    return x.mean(axis=1)[:, :2]


def _sequences(count: int, length: int, width: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Weights for `_sequence_model`, and so many inputs."""
    rng, shapes = np.random.default_rng(0), [(width, 4 * width), (4 * width, width)] * 2
    weights = [rng.standard_normal(shape, "f") / shape[0] ** 0.5 for shape in shapes]
    return weights, rng.standard_normal((count, length, width), "f")


def _watch(device: str) -> Numbers:
    weights, x = _sequences(32, 16, 64)
    watch = Watch(_sequence_model, weights, x, np.ones((len(x), 2)), probes=["sharpness"])
    row = watch([1.1 * each for each in weights])
    return {name: np.array(value) for name, value in row.items()}


def _large_kernel(device: str) -> Numbers:
    kernel = empirical_ntk(_sequence_model, *_sequences(256, 64, 384))
    return {"kernel": kernel / kernel.diagonal().mean()}


TRIALS: dict[str, Callable[[str], Numbers]] = {
    "A watch's first row, with the sharpness": _watch,
    "A sweep of 4 networks": _sweep,
    "A prediction": _prediction,
    "The kernel of 256 sequences, for 2.4 million weights": _large_kernel,
}


class Compared(NamedTuple):
    """A trial on the device, beside the same on the CPU. The times include compiling.

    Attributes:
        work: What was done.
        seconds: The time on the device.
        on_cpu: The time on the CPU.
        peak: The most bytes that the device has held so far; None if it does not say.
        worst: The name of the number that differs most.
        share: Its difference from the CPU's, over the tolerance. Above 1 it is a failure.
    """

    work: str
    seconds: float
    on_cpu: float
    peak: float | None
    worst: str
    share: float


def shares_of_tolerance(found: Numbers, expected: Numbers) -> dict[str, float]:
    """Each number's largest difference, over ABSOLUTE + RELATIVE · |the expected value|.

    A mean over random draws may end after other draws, so its standard error is tolerated too.
    """
    shares = {}
    for name in (name for name in expected if not name.endswith("_se")):
        ours, theirs = found[name], expected[name]
        noise = np.nan_to_num(expected.get(f"{name}_se", 0))
        share = abs(ours - theirs) / (ABSOLUTE + RELATIVE * abs(theirs) + noise)
        are_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        shares[name] = float(np.where(are_same, 0, np.nan_to_num(share, nan=np.inf)).max())
    return shares


def compare_with_cpu(device: str) -> list[Compared]:
    """Run each of the TRIALS on `device`, and then on the CPU."""

    def run(trial: Callable[[str], Numbers], device: str) -> tuple[Numbers, float]:
        begun = time.perf_counter()
        with jax.default_device(find_devices(device)[0]):
            return trial(device), time.perf_counter() - begun

    compared = []
    for work, trial in TRIALS.items():
        (found, seconds), (expected, on_cpu) = run(trial, device), run(trial, "cpu")
        peak = (find_devices(device)[0].memory_stats() or {}).get("peak_bytes_in_use")
        shares = shares_of_tolerance(found, expected)
        worst = max(shares, key=shares.__getitem__)
        compared.append(Compared(work, seconds, on_cpu, peak, worst, shares[worst]))
    return compared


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
