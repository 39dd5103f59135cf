"""Kernel regression's error against the number of examples: a formula, checked by simulation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ntklab.forecasts import fits, formulas
from ntklab.forecasts.forecaster import Forecast, Forecaster
from ntklab.forecasts.learner import Trial
from ntklab.forecasts.simulation import (
    AGREEMENT,
    CLOSE_AGREEMENT,
    TEST_ERROR,
    Draws,
    Estimate,
    simulate,
)
from ntklab.notes import note
from ntklab.theory.curves import learning_curve
from ntklab.theory.pool import held_out_curve
from ntklab.training.plan import Plan

FLOOR = 1e-16  # errors below this share of the labels' mean square are rounding
# Besides the sizes that are asked for, a curve simulates training sets of up to REACH examples,
# where one draw takes at most MOST_WORK operations.
REACH = 1000
MOST_WORK = 1e11
MOST_NETWORK_ROWS = 4000  # the most rows, P · C, of a finite network's kernel

Formula = Callable[[Float[np.ndarray, " P"]], Float[np.ndarray, " P"]]
"""The error at each number of examples; NaN where the formula does not apply."""


class CheckedErrors(NamedTuple):
    """The error at some numbers of examples. `holds` is True where it is the formula's value."""

    error: Float[np.ndarray, " P"]
    holds: Bool[np.ndarray, " P"]


class CheckedCurve(NamedTuple):
    """A formula for the error, checked by simulation at some `sizes` of the training set."""

    formula: Formula
    sizes: Float[np.ndarray, " size"]
    values: Float[np.ndarray, " size"]
    """The formula's error if confirmed, and else the simulation's; NaN if that is too noisy."""
    holds: Bool[np.ndarray, " size"]
    """Where the simulation confirmed the formula."""
    trusted: float
    """If the formula holds at the last of `sizes`, it is used up to this many examples."""

    def at(self, samples: np.ndarray) -> CheckedErrors:
        """The error at any numbers of examples, and where it comes from the formula.

        The formula is used if it holds at the nearest simulated sizes below and above. Otherwise a
        power law interpolates their errors. Beyond the last size the error is NaN, unless `trusted`
        extends the formula.
        """
        samples, last = samples.astype(float), len(self.sizes) - 1
        below = np.clip(np.searchsorted(self.sizes, samples, side="right") - 1, 0, last)
        above = np.minimum(np.searchsorted(self.sizes, samples), last)
        is_inside = samples <= self.sizes[last]
        holds = self.holds[below] & self.holds[above] & (is_inside | (samples <= self.trusted))
        logs = np.log(np.maximum(self.values, 1e-300))
        span = np.log(self.sizes[above] / self.sizes[below])
        share = np.log(samples / self.sizes[below]) / np.where(span > 0, span, np.inf)
        between = np.exp((1 - share) * logs[below] + share * logs[above])
        values = np.where(is_inside, between, np.nan)
        if holds.any():
            values[holds] = self.formula(samples[holds])
        return CheckedErrors(values, holds)


class RegressionForecaster(Forecaster):
    """Predicts where training ends: at kernel regression with the learner's initial kernel."""

    predicts_convergence = True

    @staticmethod
    def why_not(plan: Plan) -> str | None:
        if plan.model.scaling.learns_features:
            return "muP networks learn features"
        return None if plan.training.is_sgd else "only sgd ends at kernel regression"

    @property
    def floor(self) -> float:
        """Errors below this count as zero."""
        return FLOOR * self.label_power

    def pool_formula(self, samples: Float[np.ndarray, " P"]) -> Float[np.ndarray, " P"]:
        """The `Formula` for the kernel that is measured on `points`."""
        errors, applies = np.full(len(samples), np.nan), samples < len(self.points.task.x)
        if applies.any():
            ridge = self.learner.setup.ridge
            errors[applies] = held_out_curve(self.pool.modes, samples[applies], ridge).error
        return errors

    def _simulated(self, samples: int, formula: float) -> Estimate:
        """The mean error on `samples` examples, closely enough to check this `formula` value."""

        def fit_of(trial: Trial) -> fits.Fit:
            # Each training set standardizes its own labels. Convert its error to the scale of the
            # labels in `points`.
            end = fits.at_the_end(trial, self.learner.setup.ridge)
            factor = (trial.unit / self.points.unit) ** 2
            error, variance = factor * end.test_error, factor**2 * end.test_variance
            return end._replace(test_error=error, test_variance=variance)

        draws = Draws(self.learner, samples, lambda trials, _: list(map(fit_of, trials)))
        return simulate(draws, np.array([formula]), self.floor).scores.of(TEST_ERROR)

    def predict(self, samples: int, steps: np.ndarray, agreement: float = AGREEMENT) -> Forecast:
        """The test error of a finite network at the end of training, for `steps` = [∞].

        For one hidden layer on the sphere, the error comes from the finite-width spectrum, with no
        simulation. Otherwise it comes from the formula for a measured kernel, checked by
        simulation.
        """
        learner, data, blank = self.learner, self.learner.population.data, np.full(1, np.nan)
        if formulas.has_spectrum(learner.setup, data):
            spectrum, ridge = formulas.spectra_of(learner)[0], learner.setup.ridge
            curve = learning_curve(spectrum, data.powers, [samples], ridge, data.noise_var)
            return Forecast(curve.error if curve.converged else blank, blank, np.zeros(1, bool))
        if samples > min(learner.most_examples, MOST_NETWORK_ROWS // learner.coupled):
            return Forecast.nothing(steps, note("too_large", "That is too large to simulate."))
        formula = self.pool_formula(np.array([float(samples)]))
        estimate = self._simulated(samples, formula.item())
        error, is_simulated = estimate.checked(formula, self.floor, agreement=agreement)
        return Forecast(error, blank, is_simulated)

    def _sizes_to_simulate(self, asked: Sequence[int]) -> np.ndarray:
        """The sizes `asked` for, and others from 1 to REACH in steps of about √2, if affordable."""
        learner = self.learner
        most = int(min(REACH, learner.most_examples, learner.population.most_to_try))
        ladder = np.r_[2 ** np.arange(0, np.log2(most), 0.5), most].round().astype(int).tolist()
        known = np.array([size for size in asked if size <= learner.most_examples], int)
        new = [size for size in ladder if not (abs(np.log(known / size)) < 0.1).any()]
        return np.unique([*known, *(size for size in new if learner.work(size) <= MOST_WORK)])

    def checked_curves(
        self, formula: Formula, asked: Sequence[int], trusted: float
    ) -> tuple[CheckedCurve, CheckedCurve]:
        """Check a formula by simulation, at the sizes `asked` for and at a ladder of others.

        If the formula holds at the largest simulated size, it is used up to `trusted` examples.

        Returns:
            The curve checked to AGREEMENT, from which to read the error at a size; and the curve
            checked to CLOSE_AGREEMENT, from which to read the size that reaches an error.
        """
        sizes = self._sizes_to_simulate(asked)
        expected = formula(sizes.astype(float))
        estimates = list(map(self._simulated, sizes.tolist(), expected))
        estimate = Estimate(*np.concatenate(estimates, axis=1))

        def curve(agreement: float) -> CheckedCurve:
            values, is_simulated = estimate.checked(expected, self.floor, agreement=agreement)
            return CheckedCurve(formula, sizes, values, ~is_simulated & ~np.isnan(values), trusted)

        return curve(AGREEMENT), curve(CLOSE_AGREEMENT)
