"""What every way to predict a run has to provide. `forecasts.registry` lists those ways."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float

from ntklab.data.population import Draw
from ntklab.forecasts import formulas
from ntklab.forecasts.learner import KernelLearner
from ntklab.forecasts.simulation import AGREEMENT
from ntklab.notes import Note, note
from ntklab.theory.pool import Pool
from ntklab.training.plan import Plan


@dataclass(frozen=True, eq=False)
class Forecast:
    """The mean errors over training sets of one size, at each of some steps.

    Attributes:
        test_error: NaN where there is no answer.
        train_loss: NaN where there is no answer.
        is_simulated: Where the test error comes from a simulation, and not from a formula.
        best_step: The step with the lowest test error; NaN if it is not known.
        best_error: The test error at `best_step`.
        notes: Doubts about these numbers, or why there are none.
        standard_error: Of the test error. For a formula it includes the distance to the simulation.
        spread: The test error's standard deviation between sweeps with one training set each.
        test_accuracy: For classes, the share of test labels that are hit.
        accuracy_error: The standard error of `test_accuracy`.
    """

    test_error: Float[np.ndarray, " t"]
    train_loss: Float[np.ndarray, " t"]
    is_simulated: Bool[np.ndarray, " t"]
    best_step: float = np.nan
    best_error: float = np.nan
    notes: tuple[Note, ...] = ()
    standard_error: Float[np.ndarray, " t"] | float = np.nan
    spread: Float[np.ndarray, " t"] | float = np.nan
    test_accuracy: Float[np.ndarray, " t"] | float = np.nan
    accuracy_error: Float[np.ndarray, " t"] | float = np.nan

    @classmethod
    def nothing(cls, steps: np.ndarray, why: Note) -> "Forecast":
        """A forecast without an answer at any of these steps."""
        blank = np.full(len(steps), np.nan)
        return cls(blank, blank, np.zeros(len(steps), bool), notes=(why,))

    def by_step(self, name: str) -> Float[np.ndarray, " t"]:
        """One of the attributes, with a value for each step even if it was left out."""
        return np.broadcast_to(getattr(self, name), self.test_error.shape)

    def has_note(self, kind: str) -> bool:
        return any(each.kind == kind for each in self.notes)


@dataclass(frozen=True, eq=False)
class Forecaster(ABC):
    """Base class for a way to predict one learner's errors, for any number of examples.

    Attributes:
        learner: The setup of one width, and the population that its training sets come from.
        points: Examples on which a formula may measure the kernel, as a task's training set.
        step: The step η, if every training set has the same. If None, each training set takes its
            step from its own kernel, as in a sweep.
        cache: Results that the forecasters of several widths can share. They must have the same
            population, points and training.
    """

    learner: KernelLearner
    points: Draw
    step: float | None = None
    cache: dict[Any, Any] = field(default_factory=dict)

    predicts_convergence: ClassVar[bool] = False
    """Whether it predicts where training ends, as a learning curve needs, and not each step."""
    takes_pretrained: ClassVar[bool] = False
    """Whether it is for pretrained models, and not for those that are drawn at a width."""

    @staticmethod
    @abstractmethod
    def why_not(plan: Plan) -> str | None:
        """Why this does not predict the plan's run, as the end of a sentence; None if it does."""

    @abstractmethod
    def predict(self, samples: int, steps: np.ndarray, agreement: float = AGREEMENT) -> Forecast:
        """The errors after each of these `steps`, on training sets of `samples` examples.

        A formula's value may be returned where it differs from a simulation's mean by at most the
        share `agreement` of that mean.
        """

    def laziness(self, samples: int, step: int) -> Note | None:
        """A note if the network leaves its linear twin by this step; None if it stays near.

        A note of the kind "not_lazy" withholds the forecast.
        """
        return note("laziness_unknown", "Nothing has checked that the network stays lazy.")

    @property
    def most_examples(self) -> float:
        """The largest training set for which there may be an answer."""
        return self.learner.most_examples

    @property
    def last_step(self) -> int:
        """The last step that `predict` looks at. It may lie beyond the end of the training."""
        return self.learner.setup.training.steps

    @property
    def label_power(self) -> float:
        """The mean square of the labels, which is the error of predicting zero."""
        return float(np.mean(np.sum(self.points.task.y**2, axis=1)))

    @cached_property
    def pool(self) -> Pool:
        """The learner's Gram matrix on `points`, with the labels' power in each eigenvector."""
        return formulas.pool_on(self.learner, self.points.task)
