"""The discrete clock that a network and its twins share: step size, batches and checkpoints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from ntklab.kernels.dynamics import Segment
from ntklab.kernels.regression import top_eigenvalue
from ntklab.model.mlp import MLP
from ntklab.training.options import Training, batch_size

CAPACITY = 1024  # the most steps in one call of a compiled loop


def choose_learning_rate(net: MLP, training: Training, gram: Float[np.ndarray, "P P"]) -> float:
    """The user's step, or a quarter of the largest stable one under the kernel `gram`:

        η = 0.5 / ( s λ_max + (1 - s) max_μ K_μμ / (1 - β) ),    s = (B - 1) / (P - 1)

    The denominator is the curvature that a batch of B out of P examples sees. It runs from one
    example's at B = 1 to the whole set's at B = P. Momentum β amplifies the first, noisy part.
    The margin is for narrow networks, whose own kernels can be several times larger.
    """
    if training.learning_rate is not None:
        return training.learning_rate
    if training.optimizer != "sgd":  # adaptive steps are in units of the weights, not the kernel
        return 1e-3 if net.parameterization == "standard" else 1e-2
    examples, largest_entry = len(gram), gram.diagonal().max()
    if largest_entry <= 0:
        raise ValueError("the kernel is zero on the training inputs; set model.b_std above 0")
    share = (batch_size(training, examples) - 1) / max(examples - 1, 1)
    noisy = (1 - share) * largest_entry / (1 - training.momentum)
    return float(0.5 / (share * top_eigenvalue(gram.dot, examples) + noisy))


def checkpoint_steps(training: Training) -> Int[np.ndarray, " checkpoint"]:
    """Step 0, then log-spaced steps up to and including the last."""
    spaced = np.geomspace(training.steps, 1, min(training.checkpoints, 100 * training.steps))
    return np.unique(np.r_[0, spaced.round().astype(int)])


class Shuffler:
    """Batches taken in turn from one random order of the examples after another."""

    def __init__(self, seed: Sequence[int], examples: int, size: int) -> None:
        self.rng, self.examples, self.size = np.random.default_rng(seed), examples, size
        self.waiting = np.empty(0, np.int32)

    def take(self, steps: int) -> Int[np.ndarray, "capacity B"]:
        """The next `steps` batches, padded to CAPACITY."""
        needed = steps * self.size
        epochs = -(-max(needed - len(self.waiting), 0) // self.examples)
        orders = np.tile(np.arange(self.examples, dtype=np.int32), (epochs, 1))
        stream = np.concatenate([self.waiting, self.rng.permuted(orders, axis=1).ravel()])
        self.waiting = stream[needed:]
        return np.pad(stream[:needed].reshape(steps, -1), ((0, CAPACITY - steps), (0, 0)))


@dataclass(frozen=True)
class Clock:
    """Where the checkpoints are, and which examples each step sees."""

    checkpoints: Sequence[int]
    """Ascending, from 0."""
    examples: int
    batch_size: int
    longest: int = CAPACITY
    """The most steps in a segment. It does not change the batches."""

    def segments(self, seed: Sequence[int]) -> Iterator[Segment]:
        """The whole of training. The same seed gives the same batches."""
        shuffler, now = Shuffler(seed, self.examples, self.batch_size), 0
        for checkpoint in self.checkpoints[1:]:
            while now < checkpoint:
                steps = int(min(checkpoint - now, self.longest))
                now += steps
                batches = shuffler.take(steps) if self.batch_size < self.examples else None
                yield Segment(steps, batches, bool(now == checkpoint))
