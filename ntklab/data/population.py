"""Where examples are drawn from. Sweeps, curves, predictions and simulations all draw them here."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.data import labels, sources, splitting
from ntklab.data.examples import Examples
from ntklab.data.options import Data
from ntklab.data.sphere_task import SphereTarget
from ntklab.data.task import Task, random_stream

# Independent streams of random numbers.
TARGET, SAMPLE, INITIAL_FUNCTION, NOISE, THEORY, TEST_ORDER = range(6)


class Draw(NamedTuple):
    """One training set, with its test set."""

    task: Task
    unit: float = 1.0
    """What its labels were divided by."""


@dataclass(frozen=True)
class Population(ABC):
    """The examples that a `Data` section describes. Draws depend only on `base_seed` and their own
    coordinates."""

    data: Data
    base_seed: int

    @abstractmethod
    def draw(self, train: int, test: int, *coordinates: int) -> Draw:
        """So many examples to train on, with the label noise; and up to `test` others."""

    def draw_in_turn(self, train: int, test: int, turn: int) -> Draw:
        """Number `turn` of a series of draws, from which a mean error is to be taken."""
        return self.draw(train, test, 0, train, turn)

    @abstractmethod
    def pool(self, size: int, *coordinates: int) -> Draw:
        """Up to `size` examples without label noise, as the training set of a task. A formula takes
        their kernel and their labels for those of the whole population."""

    @abstractmethod
    def sweep_task(self) -> Task:
        """The one task of a sweep, with its description."""

    @property
    @abstractmethod
    def most_trained(self) -> float:
        """The largest training set that can be drawn."""

    @property
    def most_to_try(self) -> float:
        """The largest training set that is tried unasked. It leaves enough rows to test on."""
        has_own_test = isinstance(self, Finite) and self.examples.own_test > 0
        return self.most_trained if has_own_test else max(0.75 * self.most_trained, 1)

    @property
    def is_sphere(self) -> bool:
        """Whether each example is drawn afresh, and is used as it is."""
        return isinstance(self, Sphere)


@dataclass(frozen=True)
class Sphere(Population):
    """Uniform points on a sphere, and one random target."""

    most_trained = float("inf")

    @cached_property
    def target(self) -> SphereTarget:
        return SphereTarget(random_stream(self.base_seed, TARGET), self.data.dim, self.data.powers)

    def draw(self, train: int, test: int, *coordinates: int) -> Draw:
        rng = random_stream(self.base_seed, SAMPLE, *coordinates)
        return Draw(self.target.task(rng, train, test, self.data.noise_var))

    def pool(self, size: int, *coordinates: int) -> Draw:
        rng = random_stream(self.base_seed, *coordinates or [SAMPLE])
        return Draw(self.target.task(rng, size, 1))

    def sweep_task(self) -> Task:
        task = self.draw(*sources.sizes(self.data, None)).task
        return replace(task, description=f"{task.description}{_using(task)}, drawn at random.")


@dataclass(frozen=True)
class Finite(Population):
    """The rows of a file, a data set or some arrays.

    Each draw is standardized by its own training rows, and identical rows stay on one side. If the
    user has a test set of their own, every draw trains on their training rows and tests on that.
    """

    examples: Examples

    @property
    def most_trained(self) -> int:
        examples = self.examples
        return examples.pool if examples.own_test else splitting.most_to_train_on(examples.groups)

    def _rows(self, train: int, test: int, *coordinates: int) -> tuple[np.ndarray, np.ndarray]:
        examples, rng = self.examples, random_stream(self.base_seed, SAMPLE, *coordinates)
        if not examples.own_test:
            chosen, rest = splitting.divide(examples.groups, rng, train)
            return chosen, rest[:test]
        chosen = rng.permutation(examples.pool)[:train]
        return chosen, examples.pool + np.sort(rng.permutation(examples.own_test)[:test])

    def _scaled(self, train: np.ndarray, test: np.ndarray) -> Draw:
        examples, scaling, unit = self.examples, sources.scaling(self.data), 1.0
        x, y, x_test, y_test = (v[rows] for rows in (train, test) for v in (examples.x, examples.y))
        if scaling != "none":
            scale = splitting.Scale.of(x, shared=scaling == "shared")
            x, x_test = scale(x), scale(x_test)
            if not examples.classes:
                scale = splitting.Scale.of(y, shared=True)
                y, y_test, unit = scale(y), scale(y_test), scale.deviation.item()
        return Draw(Task(x, y, x_test, y_test, examples.classes, image=examples.image), unit)

    def _noisy(self, draw: Draw, *coordinates: int) -> Draw:
        if not (self.data.noise_var or self.data.flip):
            return draw
        rng = random_stream(self.base_seed, NOISE, *coordinates)
        y = labels.with_noise(draw.task.y, rng, self.data.noise_var, self.data.flip)
        return draw._replace(task=replace(draw.task, y=y))

    def draw(self, train: int, test: int, *coordinates: int) -> Draw:
        return self._noisy(self._scaled(*self._rows(train, test, *coordinates)), *coordinates)

    def draw_in_turn(self, train: int, test: int, turn: int) -> Draw:
        """The draws go round the test rows, so that each is tested about equally often. A few
        outlying rows can carry much of the error, and random test sets would often miss them."""
        coordinates, count = (0, train, turn), self.examples.own_test or self.examples.pool
        chosen, others = self._rows(train, count, *coordinates)
        places = random_stream(self.base_seed, TEST_ORDER).permutation(count)
        first_row = self.examples.pool if self.examples.own_test else 0
        waits = (places[others - first_row] - turn * test) % count
        return self._noisy(self._scaled(chosen, others[np.argsort(waits)[:test]]), *coordinates)

    def pool(self, size: int, *coordinates: int) -> Draw:
        rng = random_stream(self.base_seed, *coordinates or [SAMPLE])
        rows = splitting.shuffled(self.examples.groups, rng)[:size]
        return self._scaled(rows, rows[:1])

    def _check_sizes(self, train: int, test: int) -> None:
        pool, own = self.examples.pool, self.examples.own_test
        if train > pool or test > (own or pool - train):
            raise Refusal(
                f"there are too few rows: data.train and data.test ask for {train} + {test}, and "
                f"the data has {f'{pool} + {own}' if own else pool}; lower them"
            )

    def restricted(self, rows: int, test_rows: int) -> "Finite":
        """The same on a random choice of so many rows, and of the user's own test rows."""
        self._check_sizes(rows, test_rows)
        chosen, test = self._rows(rows, test_rows)
        kept = np.r_[np.sort(chosen) if test_rows else chosen, test]
        x, y = self.examples.x[kept], self.examples.y[kept]
        return replace(self, examples=replace(self.examples, x=x, y=y, own_test=test_rows))

    def sweep_task(self) -> Task:
        examples, (train, test) = self.examples, sources.sizes(self.data, self.examples)
        self._check_sizes(train, test)
        if train > self.most_trained:
            raise Refusal(
                f"identical rows stay on one side of a split, so data.train = {train} could leave "
                f"none to test on; lower it to {self.most_trained}"
            )
        rows, test_rows = self._rows(train, test)
        rows = np.sort(rows) if examples.own_test else rows  # the user's own sets keep their order
        draw, raw = self._scaled(rows, test_rows), examples.x[rows]
        said, scaling = examples.description, sources.scaling(self.data)
        if scaling != "none":
            if not (draw.task.x.any() and draw.task.y.any()):
                raise Refusal(
                    f"the {train} training rows do not vary, so they cannot be standardized; "
                    "raise data.train, or set data.scaling to none"
                )
            said += self._scaling_words(raw, draw.unit)
        said += _using(draw.task)
        said += ", from your own two sets." if examples.own_test else ", drawn at random."
        return replace(self._noisy(draw).task, description=said + self.noise_words())

    @property
    def how_scaled(self) -> str:
        """How the features are standardized, in words."""
        return "by one shared factor" if sources.scaling(self.data) == "shared" else "one by one"

    def _scaling_words(self, raw: np.ndarray, unit: float) -> str:
        """Sentences on how these inputs, and their target, are standardized."""
        typical = np.linalg.norm(raw) / raw.size**0.5
        said = f" The inputs' scale was {typical:.3g};"
        said += f" the features are standardized {self.how_scaled}."
        if not self.examples.classes:
            said += f" The target is centred and divided by {unit:.6g}."
        return said

    def noise_words(self) -> str:
        """A sentence on the label noise, if there is any."""
        flip, variance = self.data.flip, self.data.noise_var
        if flip:
            return f" Each training label is changed to another class with the chance {flip:g}."
        return f" The training labels get noise of variance {variance:g}." if variance else ""


def _using(task: Task) -> str:
    return f" Using {len(task.x)} examples for training and {len(task.x_test)} for testing"


def population_of(data: Data, examples: Examples | None, base_seed: int) -> Population:
    """For the rows that `sources.read_examples` gave; None stands for the sphere."""
    return Sphere(data, base_seed) if examples is None else Finite(data, base_seed, examples)


def load_task(data: Data, base_seed: int = 0) -> Task:
    """The task that a sweep with this `data` and `base_seed` trains on.

    >>> load_task(Data("digits")).y.shape
    (64, 10)
    """
    examples = sources.read_examples(checks.instance("data", data, Data))
    task = population_of(data, examples, checks.seed("base_seed", base_seed)).sweep_task()
    for note in examples.notes if examples else ():
        checks.caution(note)
    return task
