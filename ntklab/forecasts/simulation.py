"""The kernel learner's mean errors over training sets, and how they check a formula."""

from collections.abc import Callable
from typing import NamedTuple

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


class Estimate(NamedTuple):
    """A mean over training sets, for each of some steps or sizes. NaN where there is none."""

    mean: Float[np.ndarray, " n"]
    standard_error: Float[np.ndarray, " n"]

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


class Simulated(NamedTuple):
    """The mean errors that a simulation found, over the training sets that did not diverge."""

    test_error: Estimate
    train_loss: Estimate
    diverged: float
    """The share of training sets on which descent diverges."""


def _estimate(draws: list[np.ndarray], variances: list[np.ndarray] | None = None) -> Estimate:
    """The mean of some draws, with its standard error.

    A few draws can agree by chance. So their variance is taken to be at least the mean of
    `variances`, which is what the choice of test points alone would give.
    """
    variance = np.var(draws, axis=0, ddof=1)
    if variances:
        variance = np.maximum(variance, np.mean(variances, axis=0))
    return Estimate(np.mean(draws, axis=0), np.sqrt(variance / len(draws)))


def _is_settled(
    estimate: Estimate, formula: np.ndarray, floor: float, precision: float, agreement: float
) -> bool:
    """Whether each mean has the relative standard error `precision`, or confirms the formula."""
    gap, (mean, error) = abs(formula - estimate.mean), estimate
    confirms = (gap <= agreement * mean) & (gap + 2 * error <= 1.5 * agreement * mean)
    return bool((confirms | estimate.is_usable(floor, precision)).all())


def simulate(
    learner: KernelLearner,
    samples: int,
    fit: Callable[[Trial], Fit | None],
    formula: Float[np.ndarray, " t"],
    floor: float,
    precision: float = PRECISE,
    agreement: float = AGREEMENT,
) -> Simulated:
    """Fit new training sets until the test error is known well enough, or the budget is spent.

    Args:
        learner: Draws the trials.
        samples: P, the size of each training set.
        fit: A trial's errors, or None if it diverges.
        formula: The test errors that are to be checked; NaN where there are none.
        floor: Errors below this count as zero.
        precision: The standard error to aim at, as a share of the mean.
        agreement: How far the formula may be off, as a share of the mean.
    """
    most = int(np.clip(BUDGET // learner.work(samples), FEWEST_DRAWS, MOST_DRAWS))
    least = min(most, 6 if learner.population.is_sphere else 20)  # rare outliers need more draws
    errors, variances, losses = list[np.ndarray](), list[np.ndarray](), list[np.ndarray]()
    tried = diverged = 0
    for draw in range(MOST_DRAWS):
        fits = [fit(trial) for trial in learner.trials(samples, draw)]
        tried, diverged = tried + len(fits), diverged + fits.count(None)
        if stable := [each for each in fits if each is not None]:
            errors.append(np.mean([each.test_error for each in stable], axis=0))
            variance = np.mean([each.test_variance for each in stable], axis=0)
            variances.append(variance / min(len(stable), TEST_SETS))
            losses.append(np.mean([each.train_loss for each in stable], axis=0))
        if diverged > max(1, 2 * MOST_DIVERGED * tried):
            break
        if len(errors) >= least:
            estimate = _estimate(errors, variances)
            is_spent = len(errors) >= (most if estimate.is_usable(floor).all() else 3 * most)
            if is_spent or _is_settled(estimate, formula, floor, precision, agreement):
                break
    if diverged > MOST_DIVERGED * tried:
        nothing = Estimate(*np.full((2, len(formula)), np.nan))
        return Simulated(nothing, nothing, diverged / tried)
    return Simulated(_estimate(errors, variances), _estimate(losses), diverged / tried)
