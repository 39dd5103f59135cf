"""The interface of a source of examples, from which training and test sets are drawn.

A sweep trains networks of several widths and seeds on a task of one size; each width and seed is a
cell. A learning curve measures the test error against the number of training examples, in several
random trials of each size. Theoretical predictions draw their examples here too.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ntklab._util.notes import Note
from ntklab.config import Data
from ntklab.data.task import Task, TaskSizes

# The first coordinate of a `random_stream`, so that each purpose has numbers of its own.
TARGET, SAMPLE, INITIAL_FUNCTION, NOISE, THEORY, TEST_ORDER, ORDER = range(7)
MOST_POOLED = 2000  # the most examples on which a prediction measures the kernel


class DrawnTask(NamedTuple):
    """One training set, with its test set."""

    task: Task
    unit: float = 1.0
    """What the labels were divided by, to standardize them."""


class CurveFacts(NamedTuple):
    """The description, unit of error and notes that a learning curve reports on its data."""

    description: str
    unit: float
    """The curve's errors are measured on the target after it is divided by this number."""
    notes: list[Note]


@dataclass(frozen=True)
class Population(ABC):
    """The examples that a `Data` section describes: a sphere, or a finite set of rows.

    A draw depends only on `base_seed` and on the coordinates that it is given, such as the number
    of a trial. So it is the same whichever other draws are made.
    """

    data: Data
    base_seed: int
    notes: tuple[Note, ...] = field(default=(), kw_only=True)
    """What the user should know about these examples."""
    is_sphere: ClassVar[bool] = False
    """Whether each example is drawn afresh from a sphere, and is used without any scaling."""

    @abstractmethod
    def draw(self, train: int, test: int, *coordinates: int) -> DrawnTask:
        """`train` examples with the label noise, and up to `test` others without it."""

    def draw_in_turn(self, train: int, test: int, turn: int) -> DrawnTask:
        """Draw number `turn` of a series, over which a mean error is to be taken."""
        return self.draw(train, test, 0, train, turn)

    @abstractmethod
    def pool(self, size: int, *coordinates: int) -> DrawnTask:
        """Up to `size` examples without label noise, as the training set of a task.

        A prediction of the test error lets this sample stand in for the whole population.
        """

    @abstractmethod
    def sweep_sizes(self) -> TaskSizes:
        """The sizes of `sweep_task`, which are known without drawing it."""

    @abstractmethod
    def sweep_task(self, seed: int = 0) -> Task:
        """The task that a sweep's cells of this seed train on, with its description.

        It is the same for all seeds unless `data.resample` is set, and for seed 0 in either case.
        """

    def _coordinates_of(self, seed: int) -> tuple[int, ...]:
        """The coordinates of a `sweep_task`'s draw. No other draw begins with two zeros."""
        return (0, 0, seed) if seed and self.data.resample else ()

    @property
    def _resampling_words(self) -> str:
        return " Each seed draws its own." if self.data.resample else ""

    def for_curve(self, most_samples: int) -> "Population":
        """The examples that a learning curve uses, if its training sets go up to `most_samples`."""
        return self

    @abstractmethod
    def curve_sizes(self, samples: int) -> TaskSizes:
        """The sizes of a learning curve's trial with `samples` training examples."""

    @abstractmethod
    def curve_facts(self) -> CurveFacts:
        """The description, unit and notes that a learning curve reports on these examples."""

    @abstractmethod
    def fingerprint(self, sweep_task: Task | None = None) -> str:
        """A hash of the data, by which a stored run recognizes them. A sweep passes its task."""

    @property
    def most_trained(self) -> float:
        """The largest training set that can be drawn."""
        return math.inf

    def most_tested(self, train: int) -> float:
        """How many test examples every draw of `train` training examples can have."""
        return math.inf

    @property
    def most_to_try(self) -> float:
        """The largest training set that ntklab chooses by itself. It leaves rows to test on."""
        return self.most_trained
