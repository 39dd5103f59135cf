"""Kernel regression's error against the number of examples: a formula, checked by simulation.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes.

The formula predicts the error from the kernel's spectrum (`learning_curve`). That spectrum is exact
for some models with inputs on a sphere, and else comes from a *pool*: the Gram matrix and labels of
a sample of points. The *learner* regresses with a network's initial NTK, or the analytic one, on
random training sets (*trials*). That is where the *twin*, the network's linearization, converges. A
simulated mean is USABLE if its standard error is at most a tenth of it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ntklab._util.notes import note
from ntklab.data.population import MOST_POOLED, THEORY, DrawnTask
from ntklab.prediction.simulation import TEST_ERROR, USABLE, Estimate, simulate_precisely
from ntklab.prediction.twin import fits, formulas
from ntklab.prediction.twin.answers import label_power
from ntklab.prediction.twin.fits import KernelFit, KernelProblem
from ntklab.prediction.twin.forecaster import Forecast, Forecaster
from ntklab.prediction.twin.learner import KernelLearner
from ntklab.theory.curves import learning_curve
from ntklab.theory.pool import Pool, held_out_curve
from ntklab.training.plan import Plan

FLOOR = 1e-16  # errors below this share of the labels' mean square are rounding
# Besides the sizes that are asked for, a curve simulates training sets of up to REACH examples,
# where one draw takes at most MOST_WORK operations.
REACH = 1000
MOST_WORK = 1e11
SPHERE_POOL = 1000  # the points of a sphere on which a formula measures a network's kernel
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

    @cached_property
    def learner(self) -> KernelLearner:
        shared_points = REACH if self.is_infinite else 0
        return KernelLearner(self.plan, self.population, self.is_infinite, shared_points, True)

    @cached_property
    def points(self) -> DrawnTask:
        """The examples on which a formula measures the kernel.

        Each training set divides its labels by its own `DrawnTask.unit`. All errors are converted
        to the `unit` of this draw.
        """
        if self.population.is_sphere:
            return self.population.pool(SPHERE_POOL, THEORY)
        return self.population.pool(MOST_POOLED)

    @cached_property
    def pool(self) -> Pool:
        """The Gram matrix on `points`, with the labels' power in each eigenvector."""
        return formulas.pool_on(self.learner, self.points.task)

    @property
    def floor(self) -> float:
        """Errors below this count as zero."""
        return FLOOR * label_power(self.points.task)

    def pool_formula(self, samples: Float[np.ndarray, " P"]) -> Float[np.ndarray, " P"]:
        """The `Formula` for the kernel that is measured on `points`."""
        errors, applies = np.full(len(samples), np.nan), samples < len(self.points.task.x)
        if applies.any():
            ridge = self.plan.ridge
            errors[applies] = held_out_curve(self.pool.modes, samples[applies], ridge).error
        return errors

    def _simulated(self, samples: int, formula: float = np.nan) -> Estimate:
        """The mean error on `samples` examples: precisely, or enough to confirm this `formula`."""

        def fit_of(trial: KernelProblem) -> KernelFit:
            end = fits.at_the_end(trial, self.plan.ridge)
            factor = (trial.unit / self.points.unit) ** 2
            error, variance = factor * end.test_error, factor**2 * end.test_variance
            return end._replace(test_error=error, test_variance=variance)

        draws = self.learner.draws(samples, lambda trials, _: list(map(fit_of, trials)))
        simulated = simulate_precisely(draws, self.learner.fewest_draws, self.floor, formula)
        return simulated.scores.of(TEST_ERROR)

    def _checked(self, formula: np.ndarray, estimate: Estimate, is_strict: bool) -> CheckedErrors:
        """The `formula`'s values where the simulated `estimate` confirms them, and else its own."""
        is_usable = estimate.is_precise(USABLE, self.floor)
        holds = is_usable & estimate.confirms(formula, self.floor, is_strict)
        simulated = np.where(is_usable, estimate.mean, np.nan)
        return CheckedErrors(np.where(holds, formula, simulated), holds)

    def predict(self, samples: int, steps: np.ndarray, is_strict: bool = False) -> Forecast:
        """The test error of a finite network's twin at the end of training, for `steps` = [∞].

        For one hidden layer on the sphere, the error comes from the finite-width spectrum, with no
        simulation. Otherwise it comes from the formula for a measured kernel, checked by
        simulation.
        """
        learner, data, scores = self.learner, self.population.data, Forecast.nothing(steps).scores
        if formulas.has_spectrum(self.plan, data):
            spectrum, ridge = formulas.spectra_of(learner)[0], self.plan.ridge
            curve = learning_curve(spectrum, data.powers, [samples], ridge, data.noise_var)
            scores.mean[TEST_ERROR] = curve.error if curve.converged else np.nan
            return Forecast(scores, "formula")
        if samples > min(learner.most_examples, MOST_NETWORK_ROWS // learner.coupled):
            return Forecast.nothing(steps, note("too_large", "That is too large to simulate."))
        formula = self.pool_formula(np.array([float(samples)]))
        estimate = self._simulated(samples, formula.item())
        scores.mean[TEST_ERROR], holds = self._checked(formula, estimate, is_strict)
        return Forecast(scores, np.where(holds, "formula", "kernel"))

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
            The curve from which to read the error at a size; and the strict one, as in
            `Estimate.confirms`, from which to read the size that reaches an error.
        """
        sizes = self._sizes_to_simulate(asked)
        expected = formula(sizes.astype(float))
        estimates = list(map(self._simulated, sizes.tolist(), expected))
        estimate = Estimate(*np.concatenate(estimates, axis=1))

        def curve(is_strict: bool) -> CheckedCurve:
            values, holds = self._checked(expected, estimate, is_strict)
            return CheckedCurve(formula, sizes, values, holds, trusted)

        return curve(is_strict=False), curve(is_strict=True)
