"""Divide training into segments, with the batches and step factors that network and twins share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ntklab.config import Training
from ntklab.training.schedules import step_factors

CAPACITY = 1024  # the most steps in one call of a compiled loop


class Segment(NamedTuple):
    """A stretch of steps that one call of a compiled loop takes. Arrays are padded to CAPACITY."""

    steps: int
    batches: Int[np.ndarray, "seeds capacity B"] | None
    """The examples of each step; None for the whole training set."""
    factors: Float[np.ndarray, " capacity"] | None
    """The schedule's factor on η at each step; None without a schedule."""


class Shuffler:
    """Batches taken in turn from one random order of the examples after another."""

    def __init__(self, seed: Sequence[int], examples: int, size: int) -> None:
        self.rng, self.examples, self.size = np.random.default_rng(seed), examples, size
        self.waiting = np.empty(0, np.int32)

    def take(self, steps: int) -> Int[np.ndarray, "capacity B"]:
        """The next `steps` batches, padded to CAPACITY."""
        needed = steps * self.size
        epochs = math.ceil(max(needed - len(self.waiting), 0) / self.examples)
        orders = np.tile(np.arange(self.examples, dtype=np.int32), (epochs, 1))
        stream = np.concatenate([self.waiting, self.rng.permuted(orders, axis=1).ravel()])
        self.waiting = stream[needed:]
        return np.pad(stream[:needed].reshape(steps, -1), ((0, CAPACITY - steps), (0, 0)))


@dataclass(frozen=True)
class Clock:
    """Gives each step its batch and its factor on η. The same seeds give the same batches."""

    training: Training
    examples: int
    seeds: Sequence[Sequence[int]]
    longest: int = CAPACITY
    """The most steps in a segment. It does not change the batches."""

    def segments(self, now: int = 0) -> Iterator[Segment]:
        """Yield the segments from step `now` on. Every checkpoint is the end of a segment."""
        training, size = self.training, self.training.batch(self.examples)
        shufflers = [Shuffler(s, self.examples, size) for s in self.seeds if size < self.examples]
        for shuffler in shufflers:  # skip the batches of the steps that were already taken
            for first in range(0, now, CAPACITY):
                shuffler.take(min(now - first, CAPACITY))
        for checkpoint in training.checkpoint_steps():
            while now < checkpoint:
                steps, batches, factors = int(min(checkpoint - now, self.longest)), None, None
                if shufflers:
                    batches = np.stack([shuffler.take(steps) for shuffler in shufflers])
                if training.is_scheduled:
                    factors = step_factors(training, now, now + steps)
                    factors = np.pad(factors, (0, CAPACITY - steps))
                yield Segment(steps, batches, factors)
                now += steps
