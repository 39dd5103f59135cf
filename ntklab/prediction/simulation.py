"""Mean scores over random training sets, drawn until they are precise.

A *draw* is one independent repetition of an experiment, such as a network with its training set, or
one split of a Gram matrix. Draws are numbered from 0, and each depends only on its number. Its
*scores* lie along two axes: what is scored, with the test error first, and the steps or sizes.
In the shapes, n counts those steps or sizes, and "set" the training sets of one draw.

Two errors *agree* if they are within the share AGREEMENT, a tenth. A mean leaves out the training
sets that diverge, and is given only if they are at most the share MOST_DIVERGED of all.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ntklab.theory.rules import AGREEMENT, MOST_DIVERGED, errors_agree

# Standard errors, as shares of the mean. The simulation of a kernel aims at PRECISE, and gives no
# test error whose standard error exceeds USABLE.
PRECISE, USABLE = 0.025, 0.10
SHARE_OF_EXCESS = 1 / 6  # a ratio r far from 1 needs a standard error of this share of |r - 1|
BUDGET = 6e10  # operations for one such simulation: about a second
MOST_DRAWS = 400
# A score that is over so many times its reference's does not vary with it in proportion.
LARGEST_SLOPE = 2.0
TEST_ERROR, TRAIN_LOSS, ACCURACY = range(3)  # the scores of a training, along an axis "score"


class Estimate(NamedTuple):
    """A mean over training sets, for each of some steps or sizes. NaN where there is none."""

    mean: Float[np.ndarray, "*score n"]
    standard_error: Float[np.ndarray, "*score n"]

    def of(self, score: int | slice) -> "Estimate":
        """The part of an estimate of all scores that is for one, such as TEST_ERROR."""
        return Estimate(self.mean[score], self.standard_error[score])

    def is_precise(self, share: float, floor: float) -> Bool[np.ndarray, " n"]:
        """Where the standard error is at most this `share` of the mean, or at most `floor`."""
        return self.standard_error <= np.maximum(share * abs(self.mean), floor)

    def confirms(
        self, formula: Float[np.ndarray, " n"], floor: float, is_strict: bool = False
    ) -> Bool[np.ndarray, " n"]:
        """Where a `formula`'s values are within 10% of the means, or within two standard errors.

        With `is_strict` only the latter counts. That is for a value from which others are derived:
        an error often falls as slowly as P^-0.3, and then a tenth of it is a third of the examples.
        """
        slack = np.maximum(2 * self.standard_error, floor)
        if is_strict:
            return abs(formula - self.mean) <= slack
        return errors_agree(formula, self.mean, slack)


class DrawScores(NamedTuple):
    """The results of one draw, on those of its training sets that did not diverge."""

    scores: Float[np.ndarray, "set score n"]
    diverged: int = 0
    test_variance: Float[np.ndarray, "set n"] | None = None
    """The variance of each set's loss between single test points, if it is known."""
    tests: tuple[int, int] = (1, 1)
    """The number of test points that each set has, and of those that the whole draw has."""


ScoresByDraw = dict[int, DrawScores]
"""Some draws, by their numbers."""


@dataclass(frozen=True, eq=False)
class Experiment:
    """An experiment's results on its draws 0, 1, 2, … Each is computed when it is first asked for.

    Attributes:
        compute: Gives the results of the draw with this number.
        work: The operations that one draw takes.
    """

    compute: Callable[[int], DrawScores]
    work: float
    _known: ScoresByDraw = field(default_factory=dict, init=False)
    _lock: Any = field(default_factory=threading.Lock, init=False)

    def __getitem__(self, number: int) -> DrawScores:
        with self._lock:  # two widths that are computed at once share the limit's draws
            if number not in self._known:
                self._known[number] = self.compute(number)
        return self._known[number]

    def affordable(self, budget: float, least: int, most: int = MOST_DRAWS) -> int:
        """How many draws a `budget` of operations pays for, within these bounds."""
        return int(np.clip(budget // self.work, least, most))


class MeanScores(NamedTuple):
    """The mean scores that a simulation found, over the training sets that did not diverge."""

    scores: Estimate
    draws: ScoresByDraw
    """The draws that those means are over. It is empty if too many training sets diverge."""
    diverged: float
    """The share of training sets on which descent diverges."""

    def spread(self, tests: int) -> Float[np.ndarray, " n"]:
        """The test error's standard deviation between training sets, each with `tests` points."""
        draws = self.draws.values()
        errors = np.concatenate([each.scores[:, TEST_ERROR] for each in draws])
        # Replace the noise of each set's own test points, `d.tests[0]` of them, by that of `tests`.
        to_resize = [np.multiply(d.test_variance, 1 / tests - 1 / d.tests[0]) for d in draws]  # type: ignore[arg-type]
        variance = errors.var(axis=0, ddof=1) + np.concatenate(to_resize).mean(axis=0)
        return np.sqrt(np.maximum(variance, 0))


def mean_over(values: Float[np.ndarray, "draw ..."]) -> Estimate:
    """The mean along the first axis, with its standard error. That of a single value is 0."""
    deviation = values.std(axis=0, ddof=min(len(values) - 1, 1))
    return Estimate(values.mean(axis=0), deviation / len(values) ** 0.5)


def scores_of(taken: ScoresByDraw) -> Float[np.ndarray, "draw score n"]:
    """Each draw's mean over its training sets."""
    return np.array([each.scores.mean(axis=0) for each in taken.values()])


def mean_of(taken: ScoresByDraw) -> Estimate:
    """The mean scores of some draws, with their standard errors.

    A few draws can agree by chance. So the variance of their test errors is taken to be at least
    what the choice of test points alone would give, where that is known.
    """
    mean, error = mean_over(scores_of(taken))
    known = [d for d in taken.values() if d.test_variance is not None]
    # `d.tests[1]` counts the test points of a whole draw.
    least = sum(np.mean(d.test_variance, axis=0) / d.tests[1] for d in known)  # type: ignore[arg-type]
    error[TEST_ERROR] = np.maximum(error[TEST_ERROR], np.sqrt(least) / len(taken))
    return Estimate(mean, error)


def slope_between(mean: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """By how much a score goes up with its reference: the ratio of their means, within reason."""
    with np.errstate(all="ignore"):
        return np.clip(np.nan_to_num(mean / reference, nan=1), 0, LARGEST_SLOPE)


def mean_beside(reference: Experiment, known: Estimate, taken: ScoresByDraw) -> Estimate:
    """The mean scores of some draws, from those of a `reference` on the same training sets.

        E = E_ref · mean e_i / mean r_i

    e_i are the scores in `taken`, r_i those of the reference's draws with the same numbers, and
    E_ref is their mean, which is `known` from more draws. Errors differ between training sets far
    more than that ratio does, so a few draws give it. The standard error is that of the ratio
    alone, and leaves out that of E_ref. Where E_ref is NaN, the result is the plain mean.
    """
    own, sets = scores_of(taken), (reference[number].scores for number in taken)
    # The r_i. A draw in which the reference diverged gets E_ref, and so corrects nothing.
    paired = np.array([each.mean(axis=0) if len(each) else known.mean for each in sets])
    slope = slope_between(own.mean(axis=0), paired.mean(axis=0))
    return mean_over(own + np.nan_to_num(slope * (known.mean - paired)))


def draw_until(
    draws: Experiment,
    fewest: int,
    most: int,
    is_enough: Callable[[Estimate, int], bool],
    estimate_of: Callable[[ScoresByDraw], Estimate] = mean_of,
) -> MeanScores:
    """Take from `fewest` to `most` draws, until their test error `is_enough`.

    `estimate_of` gives the scores from the draws so far. `is_enough` gets their test error and
    their number, and is asked whenever that has grown by a tenth. If too many training sets
    diverge, the result has no draws and empty scores.
    """
    taken, next_check = dict[int, DrawScores](), min(fewest, most)
    tried = diverged = 0  # these count training sets, and not draws
    for number in range(2 * most):  # a draw in which all sets diverge is not taken
        draw = draws[number]
        tried, diverged = tried + len(draw.scores) + draw.diverged, diverged + draw.diverged
        if len(draw.scores):
            taken[number] = draw
        if diverged > max(2, 2 * MOST_DIVERGED * tried) or len(taken) >= most:
            break
        if len(taken) >= next_check and diverged <= MOST_DIVERGED * tried:
            if is_enough(estimate_of(taken).of(TEST_ERROR), len(taken)):
                break
            next_check = int(1.1 * len(taken)) + 1
    if diverged > MOST_DIVERGED * tried:
        no_scores = Estimate(np.empty((3, 0)), np.empty((3, 0)))
        return MeanScores(no_scores, draws={}, diverged=diverged / tried)
    return MeanScores(estimate_of(taken), taken, diverged / tried)


def simulate(
    draws: Experiment,
    fewest: int,
    floor: float,
    is_enough: Callable[[Estimate], Bool[np.ndarray, " n"]],
    estimate_of: Callable[[ScoresByDraw], Estimate] = mean_of,
) -> MeanScores:
    """`draw_until` the test error `is_enough` at every step, or until BUDGET is spent.

    It spends three budgets on a test error that is not USABLE after one. Errors below `floor` count
    as zero.
    """
    usual = draws.affordable(BUDGET, least=3)

    def may_stop(error: Estimate, count: int) -> bool:
        is_spent = count >= usual and error.is_precise(USABLE, floor).all()
        return bool(is_spent or is_enough(error).all())

    return draw_until(draws, min(fewest, usual), min(3 * usual, MOST_DRAWS), may_stop, estimate_of)


def simulate_precisely(
    draws: Experiment, fewest: int, floor: float, formula: Float[np.ndarray, " n"] | float = np.nan
) -> MeanScores:
    """`simulate` until the test error is PRECISE, or clearly confirms any values of a `formula`.

    Clearly: the two agree, and their gap plus two standard errors is at most 15% of the mean.
    """

    def is_enough(estimate: Estimate) -> Bool[np.ndarray, " n"]:
        gap, (mean, error) = abs(formula - estimate.mean), estimate
        is_clear = errors_agree(formula, mean) & (gap + 2 * error <= 1.5 * AGREEMENT * mean)
        return is_clear | estimate.is_precise(PRECISE, floor)

    return simulate(draws, fewest, floor, is_enough)
