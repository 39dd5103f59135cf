"""Kernel regression's error against the number of examples: a formula, checked by simulation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ntklab.forecasts import fits
from ntklab.forecasts.learner import KernelLearner, Trial
from ntklab.forecasts.simulation import AGREEMENT, CLOSE_AGREEMENT, Estimate, simulate

FLOOR = 1e-16  # as a share of the target's power. Errors below it are rounding
REACH, MOST_WORK = 1000, 1e11  # the largest size that is simulated unasked, and its operations

Formula = Callable[[Float[np.ndarray, " P"]], Float[np.ndarray, " P"]]
"""The error at each number of examples; NaN where the formula does not apply."""


def simulated(
    learner: KernelLearner,
    samples: int,
    ridge: float,
    formula: float,
    unit: float,
    floor: float,
) -> Estimate:
    """The mean error on so many examples.

    Each training set standardizes its own target. The errors are all given in the one `unit`.
    """

    def fit(trial: Trial) -> fits.Fit:
        found, factor = fits.at_the_end(trial, ridge), (trial.unit / unit) ** 2
        return found._replace(
            test_error=factor * found.test_error, test_variance=factor**2 * found.test_variance
        )

    return simulate(learner, samples, fit, np.array([formula]), floor).test_error


def sizes_to_simulate(learner: KernelLearner, asked: Sequence[int]) -> np.ndarray:
    """Those `asked` for, and others from 1 to REACH, such that none is over √2 times the last."""
    most = int(min(REACH, learner.most_examples, learner.population.most_to_try))
    steps = np.r_[2 ** np.arange(0, np.log2(most), 0.5), most].round().astype(int)
    known = np.array([size for size in asked if size <= learner.most_examples], int)
    others = [
        size
        for size in steps.tolist()
        if learner.work(size) <= MOST_WORK and not (abs(np.log(known / size)) < 0.1).any()
    ]
    return np.unique(np.r_[known, others].astype(int))


class CheckedCurve(NamedTuple):
    """A formula, and its checked values at some sizes."""

    formula: Formula
    sizes: Float[np.ndarray, " size"]
    values: Float[np.ndarray, " size"]
    holds: Bool[np.ndarray, " size"]
    """Where the value is the formula's."""
    trusted: float
    """Up to how many examples the formula stands beyond the last size, if it holds there."""

    def at(
        self, samples: Float[np.ndarray, " P"]
    ) -> tuple[Float[np.ndarray, " P"], Bool[np.ndarray, " P"]]:
        """The error at any sizes, and where it is the formula's.

        It is the formula's if that holds at the simulated sizes on both sides. Otherwise it lies on
        the power law between their values.
        """
        last = len(self.sizes) - 1
        below = np.clip(np.searchsorted(self.sizes, samples, side="right") - 1, 0, last)
        above = np.minimum(np.searchsorted(self.sizes, samples), last)
        is_inside = samples <= self.sizes[last]
        holds = self.holds[below] & self.holds[above] & (is_inside | (samples <= self.trusted))
        logs = np.log(np.maximum(self.values, 1e-300))
        span = np.log(self.sizes[above] / self.sizes[below])
        share = np.log(samples / self.sizes[below]) / np.where(span > 0, span, np.inf)
        values = np.where(
            is_inside, np.exp((1 - share) * logs[below] + share * logs[above]), np.nan
        )
        if holds.any():
            values[holds] = self.formula(samples[holds])
        return values, holds


def checked_curves(
    learner: KernelLearner,
    formula: Formula,
    sizes: np.ndarray,
    ridge: float,
    unit: float,
    floor: float,
    trusted: float,
) -> tuple[CheckedCurve, CheckedCurve]:
    """Simulate the learner at these sizes, and check the formula in two ways.

    Returns:
        The curve from which to read the error at a size, and the one from which to read the size
        that reaches an error. For the second the formula must be closer.
    """
    expected = formula(sizes.astype(float))
    found = [
        simulated(learner, size, ridge, value, unit, floor)
        for size, value in zip(sizes.tolist(), expected, strict=True)
    ]
    estimate = Estimate(*np.concatenate(found, axis=1))

    def curve(agreement: float) -> CheckedCurve:
        values, is_simulated = estimate.checked(expected, floor, agreement=agreement)
        return CheckedCurve(formula, sizes, values, ~is_simulated & ~np.isnan(values), trusted)

    return curve(AGREEMENT), curve(CLOSE_AGREEMENT)
