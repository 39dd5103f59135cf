"""What every way to predict the linear twin has to provide. `twin.registry` lists them.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes.

The linear twin is a network's linearization, trained by itself. A `Forecast` can also be of the
network itself: the route "pilots" extrapolates from narrower networks, and "trained" averages
networks of the width itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Shaped

from ntklab._util.notes import Note
from ntklab.config import Training
from ntklab.data.population import Population
from ntklab.prediction.simulation import TEST_ERROR, Estimate
from ntklab.training.plan import Plan


@dataclass(frozen=True, eq=False)
class Forecast:
    """The mean scores of a network or its twin over training sets of one size, at some steps.

    Attributes:
        scores: The test error, the training loss and the test accuracy, by step. They are NaN where
            there is no answer. A formula's standard error includes its distance to the simulation.
        route: What gave them: "formula", or a simulation of the "kernel"; for a network also
            "pilots" or "trained". It may differ between the steps.
        notes: Doubts about these numbers, or why there are none.
        spread: The test error's standard deviation between sweeps with one training set each.
        widest_pilot: The width of the widest network that was trained for them, if any was.
    """

    scores: Estimate
    route: Shaped[np.ndarray, " t"] | str
    notes: tuple[Note, ...] = ()
    spread: Float[np.ndarray, " t"] | float = np.nan
    widest_pilot: float = np.nan

    @classmethod
    def nothing(cls, steps: np.ndarray, *why: Note) -> "Forecast":
        """A forecast without an answer at any of these steps."""
        return cls(Estimate(*np.full((2, 3, len(steps)), np.nan)), "none", why)

    @property
    def test_error(self) -> Float[np.ndarray, " t"]:
        return self.scores.mean[TEST_ERROR]

    @property
    def routes(self) -> Shaped[np.ndarray, " t"]:
        """The route at each step, which is "none" where there is no test error."""
        return np.where(np.isnan(self.test_error), "none", self.route)

    @property
    def best(self) -> int:
        """The index of the first step at which the test error is at its lowest, to four digits."""
        errors = np.nan_to_num(self.test_error, nan=np.inf, posinf=np.inf)
        return int(np.argmax(errors <= errors.min() + 1e-4 * abs(errors.min())))

    def until(self, count: int) -> "Forecast":
        """The forecast at its first `count` steps."""
        scores = Estimate(*(part[:, :count] for part in self.scores))
        return replace(self, scores=scores, route=self.routes[:count], spread=np.nan)

    def padded(self, count: int) -> "Forecast":
        """The forecast with further steps, at which it has no answer, up to `count` in all."""
        more = count - len(self.test_error)
        scores = np.pad(self.scores, ((0, 0), (0, 0), (0, more)), constant_values=np.nan)
        route = np.r_[self.routes, np.full(more, "none")]
        return replace(self, scores=Estimate(*scores), route=route, spread=np.nan)

    def has_note(self, kind: str) -> bool:
        return any(each.kind == kind for each in self.notes)


@dataclass(frozen=True, eq=False)
class Forecaster(ABC):
    """Base class for a way to predict the errors of one width's linear twin.

    Attributes:
        plan: The model, its width and its training.
        population: What the training and test sets are drawn from.
        is_infinite: Whether the width is infinite, and not `plan.width`.
        learning_rate: The rate η, if every training set has the same. If None, each training set
            takes its rate from its own kernel, as in a sweep.
        cache: Results that the forecasters of several widths can share. They must have the same
            population, and the same `deciding_training`.
        can_build: Whether the network of a plan fits in memory.
    """

    plan: Plan
    population: Population
    is_infinite: bool = False
    learning_rate: float | None = None
    cache: dict[Any, Any] = field(default_factory=dict)
    can_build: Callable[[Plan], bool] = lambda plan: True

    predicts_convergence: ClassVar[bool] = False
    """Whether it predicts where training ends, as a learning curve needs, and not each step."""
    takes_pretrained: ClassVar[bool] = False
    """Whether it is for pretrained models, and not for those that are drawn at a width."""

    @staticmethod
    @abstractmethod
    def why_not(plan: Plan) -> str | None:
        """Why this does not predict the plan's twin, as the end of a sentence; None if it does."""

    @abstractmethod
    def predict(self, samples: int, steps: np.ndarray, is_strict: bool = False) -> Forecast:
        """The scores after each of these `steps`, on training sets of `samples` examples.

        A formula's value may be returned where a simulation `Estimate.confirms` it, with this
        `is_strict`.
        """

    @staticmethod
    def deciding_training(training: Training) -> Training:
        """The training with any keys reset that make no difference to the forecast."""
        return training

    @property
    def most_examples(self) -> float:
        """The largest training set for which there may be an answer."""
        return self.population.most_trained

    @property
    def last_step(self) -> int:
        """The last step that can be predicted. It may lie beyond the end of the training."""
        return self.plan.training.steps
