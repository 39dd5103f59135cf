"""The kernel learner's mean errors over training sets, and how they check a formula."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ntklab.forecasts.fits import Fit
from ntklab.forecasts.learner import TEST_SETS, KernelLearner, Trial

AGREEMENT = 0.10  # a formula is accepted if it is within this share of the simulation's mean
# A closer agreement is needed where the answer is the number of examples P that reach an error.
# Errors often fall as slowly as P^(-0.3), and then this share of the error is a tenth of P.
CLOSE_AGREEMENT = 0.03
# Standard errors, as shares of the mean. A simulation aims at PRECISE, or at ROUGH for a number of
# examples other than the run's own. A test error whose standard error exceeds USABLE becomes NaN.
PRECISE, ROUGH, USABLE = 0.025, 0.04, 0.10
BUDGET = 6e10  # operations for one simulation: about a second
FEWEST_DRAWS, MOST_DRAWS = 3, 400
MOST_DIVERGED = 0.1  # the share of training sets that may diverge, and be left out as in a sweep
TEST_ERROR, TRAIN_LOSS, ACCURACY = range(3)  # the scores, in their order along an axis "score"


class Estimate(NamedTuple):
    """A mean over training sets, for each of some steps or sizes. NaN where there is none."""

    mean: Float[np.ndarray, "*score n"]
    standard_error: Float[np.ndarray, "*score n"]

    def of(self, score: int) -> "Estimate":
        """The part of an estimate of all scores that is for one, such as TEST_ERROR."""
        return Estimate(self.mean[score], self.standard_error[score])

    def is_usable(self, floor: float, share: float = USABLE) -> Bool[np.ndarray, " n"]:
        """Where the standard error is at most this `share` of the mean, or at most `floor`."""
        return self.standard_error <= np.maximum(share * self.mean, floor)

    def checked(
        self,
        formula: np.ndarray,
        floor: float,
        share: float = USABLE,
        agreement: float = AGREEMENT,
    ) -> tuple[Float[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
        """Check a `formula`'s values. Return the answers, and a mask of the simulated ones.

        An answer is the formula's value where that is within the share `agreement` of the mean, or
        two standard errors, or the `floor`. Elsewhere it is the mean. It is NaN where the standard
        error is above this `share` of the mean.
        """
        allowed = np.maximum(agreement * self.mean, 2 * self.standard_error)
        agrees = abs(formula - self.mean) <= np.maximum(allowed, floor)
        usable = self.is_usable(floor, share)
        values = np.where(agrees, formula, self.mean)
        return np.where(usable, values, np.nan), usable & ~agrees


class Drawn(NamedTuple):
    """The results of one draw, on those of its training sets that did not diverge."""

    scores: Float[np.ndarray, "set score t"]
    test_variance: Float[np.ndarray, "set t"]
    """The variance of each test error that comes from the choice of its test points."""
    tests: int
    """The number of those test points."""
    diverged: int


@dataclass(frozen=True, eq=False)
class Draws:
    """A learner's results on its draws 0, 1, 2, … Each is computed when it is first asked for.

    Attributes:
        learner: Draws the trials.
        samples: P, the size of each training set.
        fit: The errors of a draw's trials; None for one that diverges.
        fit_work: The operations that `fit` takes beyond those that `KernelLearner.work` counts.
    """

    learner: KernelLearner
    samples: int
    fit: Callable[[list[Trial], int], list[Fit | None]]
    fit_work: float = 0.0
    _known: dict[int, Drawn] = field(default_factory=dict, init=False)
    _lock: Any = field(default_factory=threading.Lock, init=False)

    def __getitem__(self, draw: int) -> Drawn:
        with self._lock:  # two widths that are computed at once share the limit's draws
            if draw not in self._known:
                self._known[draw] = self._drawn(draw)
        return self._known[draw]

    def _drawn(self, draw: int) -> Drawn:
        trials = self.learner.trials(self.samples, draw)
        fits = [each for each in self.fit(trials, draw) if each is not None]
        scores = np.array([(f.test_error, f.train_loss, f.test_accuracy) for f in fits])
        variances, tests = np.array([f.test_variance for f in fits]), len(trials[0].task.y_test)
        return Drawn(scores, variances, tests, len(trials) - len(fits))

    @property
    def work(self) -> float:
        """The operations that one draw takes."""
        return self.learner.work(self.samples) + self.fit_work


class Simulated(NamedTuple):
    """The mean scores that a simulation found, over the training sets that did not diverge."""

    scores: Estimate
    draws: dict[int, Drawn]
    """The draws that those means are over, by their numbers."""
    diverged: float
    """The share of training sets on which descent diverges."""

    def spread(self, tests: int) -> Float[np.ndarray, " t"]:
        """The test error's standard deviation between training sets, each with `tests` points."""
        draws = self.draws.values()
        errors = np.concatenate([each.scores[:, TEST_ERROR] for each in draws])
        to_resize = np.concatenate(
            [each.test_variance * (each.tests / tests - 1) for each in draws]
        )
        return np.sqrt(np.maximum(errors.var(axis=0, ddof=1) + to_resize.mean(axis=0), 0))


def mean_of(draws: dict[int, Drawn]) -> Estimate:
    """The mean scores of some draws, with their standard errors.

    A few draws can agree by chance. So the variance of their test errors is taken to be at least
    what the choice of test points alone would give.
    """
    means = np.array([each.scores.mean(axis=0) for each in draws.values()])
    variances = [each.test_variance for each in draws.values()]
    least = np.mean([v.mean(axis=0) / min(len(v), TEST_SETS) for v in variances], axis=0)
    variance = means.var(axis=0, ddof=1)
    variance[TEST_ERROR] = np.maximum(variance[TEST_ERROR], least)
    return Estimate(means.mean(axis=0), np.sqrt(variance / len(means)))


def draw_until(
    draws: Draws,
    fewest: int,
    estimate_of: Callable[[dict[int, Drawn]], Estimate],
    is_enough: Callable[[Estimate], bool],
    floor: float,
) -> Simulated:
    """Take draws until their test error `is_enough`, or the budget is spent.

    It takes at least `fewest` if the budget allows, and spends three budgets on an estimate that is
    not usable after one. `estimate_of` gives the scores from the draws so far, and errors below
    `floor` count as zero. If too many training sets diverge, the scores are empty.
    """
    most = int(np.clip(BUDGET // draws.work, FEWEST_DRAWS, MOST_DRAWS))
    taken, tried, diverged = dict[int, Drawn](), 0, 0
    for number in range(MOST_DRAWS):
        draw = draws[number]
        tried, diverged = tried + len(draw.scores) + draw.diverged, diverged + draw.diverged
        if len(draw.scores):
            taken[number] = draw
        if diverged > max(1, 2 * MOST_DIVERGED * tried):
            break
        if len(taken) >= min(most, fewest):
            error = estimate_of(taken).of(TEST_ERROR)
            allowed = most if error.is_usable(floor).all() else 3 * most
            if len(taken) >= allowed or is_enough(error):
                break
    if diverged > MOST_DIVERGED * tried:
        return Simulated(Estimate(*np.empty((2, 3, 0))), {}, diverged / tried)
    return Simulated(estimate_of(taken), taken, diverged / tried)


def simulate(
    draws: Draws,
    formula: Float[np.ndarray, " t"],
    floor: float,
    precision: float = PRECISE,
    agreement: float = AGREEMENT,
) -> Simulated:
    """Fit new training sets until the test error is precise, or clearly confirms the formula.

    Args:
        draws: The learner's results.
        formula: The test errors that are to be checked; NaN where there are none.
        floor: Errors below this count as zero.
        precision: The standard error to aim at, as a share of the mean.
        agreement: How far the formula may be off, as a share of the mean.
    """

    def is_enough(estimate: Estimate) -> bool:
        gap, (mean, error) = abs(formula - estimate.mean), estimate
        confirms = (gap <= agreement * mean) & (gap + 2 * error <= 1.5 * agreement * mean)
        return bool((confirms | estimate.is_usable(floor, precision)).all())

    fewest = 6 if draws.learner.population.is_sphere else 20  # rare outliers need more draws
    return draw_until(draws, fewest, mean_of, is_enough, floor)
