"""Networks in training: several seeds of one width, advanced from checkpoint to checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab.model import network
from ntklab.model.mlp import MLP, count_parameters
from ntklab.model.network import Params
from ntklab.training import loop, probes
from ntklab.training.clock import CAPACITY, Clock
from ntklab.training.options import Training, batch_size

SEGMENT_FLOPS = {"cpu": 1e12}  # a few seconds of work, so that progress and Ctrl-C are prompt


@contextmanager
def numerics(training: Training) -> Iterator[None]:
    """Compute in the dtype and at the precision that `training` asks for."""
    with (
        jax.enable_x64(training.dtype == "float64"),
        jax.default_matmul_precision(training.precision),
    ):
        yield


def cell_key(base_seed: int, *coordinates: int) -> Array:
    """A key that depends on a cell's coordinates, and not on which other cells there are."""
    key = jax.random.key(np.uint32(base_seed))
    for coordinate in coordinates:
        key = jax.random.fold_in(key, np.uint32(coordinate))
    return key


def step_flops(net: MLP, dim: int, width: int, batch: int) -> float:
    """Operations in a step: three matrix products a layer. A small batch is no faster than 16."""
    return 6.0 * count_parameters(net, dim, width) * max(batch, 16)


def allowed_growth(training: Training, examples: int) -> float:
    """By what factor the loss may end above its first value before that counts as divergence.

    Stable gradient descent never ends above it. A few noisy or adaptive steps can.
    """
    steady = training.optimizer == "sgd" and batch_size(training, examples) == examples
    return 1.01 if steady else 3.0


def has_diverged(
    first_loss: float, last_loss: float, growth: float, peak_loss: float = 0.0
) -> bool:
    """Whether the loss ended above `growth` times its first value, or peaked at a million times.

    The peak counts because a ReLU network can blow up and then die, which brings its loss down.
    """
    reference = first_loss + 1e-12
    return not (last_loss <= growth * reference and peak_loss <= 1e6 * reference)


class Descent:
    """The model α (f(x; w) - f(x; w₀)) of each seed, where α includes muP's width^(-1/2).

    Build it and use it under `numerics(training)`.

    Args:
        net: The network f.
        training: How it trains.
        start: The w₀ of each seed, stacked along a leading axis.
        points: The P training inputs, and then any others at which the model is wanted.
        y: The P training labels.
        learning_rate: The step η, before its division by α².
        kernel_rows: At how many of the first points `first` holds the gradient's factors.
        ridge: Adds ½ ridge α² |w - w₀|² to the cost, which is kernel regression's ridge.
    """

    def __init__(
        self,
        net: MLP,
        training: Training,
        start: Params,
        points: Float[np.ndarray, "N dim"],
        y: Float[np.ndarray, "P C"],
        learning_rate: float,
        kernel_rows: int = 0,
        ridge: float = 0.0,
    ) -> None:
        seeds, dim, width = start[0].w.shape
        self.scale = training.output_scale
        if net.parameterization == "mup":
            net, self.scale = replace(net, parameterization="ntk"), self.scale * width**-0.5
        self.net, self.start, self.center = net, start, training.center
        self.batch_size, self.examples = batch_size(training, len(y)), len(y)
        self.flops = seeds * step_flops(net, dim, width, self.batch_size)
        self.losses: list[tuple[Array, int]] = []

        plain = training.optimizer == "sgd" and not training.momentum and not ridge
        hold = loop.steps_to_hold(net, width, self.batch_size) if plain else 0
        self.recipe = loop.Recipe(net, training.optimizer, training.momentum, hold)
        rate = learning_rate / (self.scale**2 if training.optimizer == "sgd" else 1)
        self.state = loop.at_rest(self.recipe, start)

        cast = np.dtype(training.dtype).type
        self.points = jax.device_put(points.astype(cast))
        self.first = self.snapshot(kernel_rows)
        first_output = np.asarray(self.first.output)
        self.offset = first_output if self.center else np.zeros_like(first_output)
        arrays = (self.offset[:, : len(y)], points[: len(y)], y, self.scale, rate)
        offset, x, labels, scale, rate = (jax.device_put(np.asarray(a, cast)) for a in arrays)
        share = self.batch_size / self.examples  # a batch carries its share of the penalty
        decay = jax.device_put(cast(share * ridge * self.scale**2)) if ridge else None
        self.problem = loop.Problem(start, offset, x, labels, scale, rate, decay)

    def clock(self, checkpoints: Sequence[int]) -> Clock:
        """The clock on which it, and its twins, reach these checkpoints."""
        (device,) = self.points.devices()
        longest = int(SEGMENT_FLOPS.get(device.platform, 3e13) / self.flops)
        unit = max(self.recipe.hold, 1)
        longest = min(max(longest // unit, 1), CAPACITY // unit) * unit
        return Clock(checkpoints, self.examples, self.batch_size, longest)

    def run(
        self,
        checkpoints: Sequence[int],
        batch_seeds: Sequence[Sequence[int]],
        on_steps: Callable[[int], None] = lambda steps: None,
    ) -> Iterator[int]:
        """Train, and pause at each checkpoint after step 0 to yield its step."""
        clock, now = self.clock(checkpoints), 0
        for segments in zip(*map(clock.segments, batch_seeds), strict=True):
            steps, batches, at_checkpoint = segments[0]
            if batches is not None:
                batches = np.stack([segment.batches for segment in segments])  # type: ignore[misc]
            self.state, losses = loop.advance(self.recipe, self.problem, self.state, batches, steps)
            self.losses.append((losses.block_until_ready(), steps))
            on_steps(steps)
            now += steps
            if at_checkpoint:
                yield now

    def snapshot(self, kernel_rows: int = 0) -> probes.Snapshot:
        """Measure the networks as they are now. The result stays on the device."""
        taken = probes.snapshot(self.net, self.start, self.state.change, self.points, kernel_rows)
        return jax.block_until_ready(taken)  # before the loop takes its memory

    def model(self, output: Float[Array, "seeds N C"]) -> Float[np.ndarray, "seeds N C"]:
        """The model's values, from a snapshot's `output`."""
        return self.scale * (np.asarray(output, np.float64) - self.offset)

    def step_losses(self) -> Float[np.ndarray, "seeds every_step"]:
        """The mean squared error on each step's batch, just before that step."""
        parts = [np.asarray(losses)[:, :steps] for losses, steps in self.losses]
        return np.concatenate(parts, axis=1).astype(np.float64)

    def params(self, seed: int = 0) -> Params:
        """The weights of one seed, as they are now."""
        return jax.tree.map(lambda w, change: w[seed] + change[seed], self.start, self.state.change)


def initial_weights(net: MLP, keys: Sequence[Array], dim: int, width: int) -> Params:
    """`init` for each key, stacked along a leading axis."""
    stacked = jax.random.wrap_key_data(
        jax.device_put(np.stack(list(map(jax.random.key_data, keys))))
    )
    return jax.block_until_ready(jax.vmap(lambda key: network.init(net, key, dim, width))(stacked))
