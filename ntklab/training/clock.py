"""Divide training into segments, with the batches and step factors that network and twins share.

A network's twins are its linearization and its infinite-width limit, which are trained beside it. A
step's factor is what the schedule multiplies the learning rate η by.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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
        batches = np.zeros((CAPACITY, self.size), np.int32)
        batches[:steps] = stream[:needed].reshape(steps, -1)
        return batches


def segments_until(
    checkpoints: Iterable[int],
    examples: int,
    batch: int,
    seeds: Sequence[Sequence[int]],
    schedule: Callable[[int, int], Float[np.ndarray, " step"]] | None,
    longest: int = CAPACITY,
    now: int = 0,
) -> Iterator[Segment]:
    """Yield the segments from step `now` on. Each of the rising `checkpoints` ends a segment.

    Args:
        checkpoints: The steps at which something is measured.
        examples: The number of training examples.
        batch: How many of them are in a step.
        seeds: For each learner, the numbers that seed its batches.
        schedule: Gives the factors on η from one step to before another, if η has a schedule.
        longest: The most steps in a segment. It does not change the batches.
        now: How many steps have been taken.
    """
    shufflers = [Shuffler(seed, examples, batch) for seed in seeds if batch < examples]
    for shuffler in shufflers:  # skip the batches of the steps that were already taken
        for first in range(0, now, CAPACITY):
            shuffler.take(min(now - first, CAPACITY))
    for checkpoint in checkpoints:
        while now < checkpoint:
            steps, batches, factors = int(min(checkpoint - now, longest)), None, None
            if shufflers:
                batches = np.stack([shuffler.take(steps) for shuffler in shufflers])
            if schedule:
                factors = np.pad(schedule(now, now + steps), (0, CAPACITY - steps))
            yield Segment(steps, batches, factors)
            now += steps


@dataclass(frozen=True)
class Clock:
    """Gives each step of a training its batch and its factor on η. See `segments_until`."""

    training: Training
    examples: int
    seeds: Sequence[Sequence[int]]
    longest: int = CAPACITY

    def segments(self, now: int = 0) -> Iterator[Segment]:
        """Yield the segments from step `now` on."""
        training, sizes = self.training, (self.examples, self.training.batch(self.examples))
        schedule = partial(step_factors, training) if training.is_scheduled else None
        checkpoints = training.checkpoint_steps()
        return segments_until(checkpoints, *sizes, self.seeds, schedule, self.longest, now)
