"""The errors of full-batch descent at one width, step by step, for sweeps and `predict`."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool, Float

from ntklab import references
from ntklab.checks import Refusal
from ntklab.data.sources import fingerprint
from ntklab.data.task import Task
from ntklab.forecasts import fits, formulas
from ntklab.forecasts.learner import KernelLearner, Rate
from ntklab.forecasts.simulation import (
    AGREEMENT,
    BUDGET,
    MOST_DIVERGED,
    PRECISE,
    ROUGH,
    Simulated,
    simulate,
)
from ntklab.kernels.analytic import Limit
from ntklab.kernels.regression import top_eigenvalue
from ntklab.model.custom import AnyModel
from ntklab.theory.contour import Dynamics
from ntklab.theory.descent import RESOLUTION, TrainingCurve, training_curve
from ntklab.theory.pool import Pool
from ntklab.theory.spectrum import Spectrum
from ntklab.training.limit import Curvature
from ntklab.training.options import Training
from ntklab.variables import NEAR_DRIFT, RICH

ANCHOR = 1000  # a formula is trusted beyond the simulation's reach only if it is right at this size
WIDEST = 8192  # a wider hidden layer on the sphere is checked at this width, and is never built
LOSS_PRECISION = 0.5  # of a training loss, which falls by decades and varies as much between sets
OUTLIER = 10  # in deviations: a value so far out shows heavy tails


def obstacle(model: AnyModel, training: Training, examples: int) -> str | None:
    """Why the theory does not describe this training on so many examples, if it does not."""
    optimizer = references.short_name(training.optimizer)
    reasons = {
        f"it describes sgd, and not {optimizer}": not training.is_sgd,
        f"it describes squared error, and not {training.loss}": training.loss != "squared",
        "it has no term for the noise of minibatches": training.batch(examples) < examples,
        "it describes a constant step": training.is_scheduled,
        "it has no term for weight decay": training.decay,
        "muP networks learn features at any width": model.scaling.learns_features,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def heavy_tails(points: Task) -> str:
    """A sentence if these standardized examples have outliers, and otherwise nothing."""
    for name, values in ("an input", points.x), ("a label", points.y):
        spread = values - values.mean(axis=0)
        if (distance := abs(spread).max() / np.sqrt(np.mean(spread**2) + 1e-300)) > OUTLIER:
            if name == "a label" and points.classes:
                break
            return (
                f" The data have heavy tails: {name} lies {distance:.0f} deviations from the mean. "
                "Take logarithms or ranks of such columns, or clip them."
            )
    return ""


@dataclass(frozen=True, eq=False)
class Forecast:
    """The mean errors over training sets of one size. They are NaN where there is no answer."""

    test_error: Float[np.ndarray, " t"]
    train_loss: Float[np.ndarray, " t"]
    is_simulated: Bool[np.ndarray, " t"]
    """Where the test error is the simulation's, and not the formula's."""
    best_step: float = np.nan
    best_error: float = np.nan
    notes: tuple[str, ...] = ()
    diverges: bool = False
    is_lazy: bool = True

    @classmethod
    def nothing(cls, steps: np.ndarray, why: str, **flags: bool) -> "Forecast":
        """No answer, for this reason."""
        blank = np.full(len(steps), np.nan)
        return cls(blank, blank, np.zeros(len(steps), bool), notes=(why,), **flags)


@dataclass(frozen=True, eq=False)
class Forecaster:
    """One learner's forecasts, for any number of examples.

    Attributes:
        learner: The network's kernel learner, or its limit's.
        points: Examples on which a formula may measure the kernel, as a task's training set.
        step: The step η, if every training set has the same. Otherwise each has its own, from its
            kernel, as in a sweep.
        tops: The analytic kernel's top eigenvalue on each training set so far. Widths share it.
    """

    learner: KernelLearner
    points: Task
    step: float | None = None
    tops: dict[tuple[Limit, str], float] = field(default_factory=dict)

    @cached_property
    def spectra(self) -> tuple[Spectrum, Spectrum | None] | None:
        """Of the kernel and of the initial function, if the formula needs no measured kernel."""
        learner, setup, data = self.learner, self.learner.setup, self.learner.population.data
        if not formulas.has_spectrum(setup.model, setup.training, data, learner.is_infinite):
            return None
        if learner.is_infinite:
            return formulas.limit_spectra(setup.model, setup.training, data, learner.limit)
        return formulas.spectrum_at(setup.model, data.dim, len(data.powers), setup.width), None

    @cached_property
    def pool(self) -> Pool:
        return formulas.pool_on(self.learner, self.points)

    def forget(self) -> None:
        """Free the kernels that are kept."""
        self.learner.forget()
        for name in "pool", "_narrower":
            vars(self).pop(name, None)

    @property
    def most_examples(self) -> float:
        """The largest training set for which there may be an answer."""
        trusted = formulas.gaussian_range(self.learner.population.data.dim) if self.spectra else 0
        return max(self.learner.most_examples, trusted)

    @cached_property
    def _narrower(self) -> "Forecaster | None":
        """What is simulated in place of a hidden layer that is too wide to build."""
        learner, setup = self.learner, self.learner.setup
        if learner.is_infinite or setup.width <= WIDEST or not self.spectra:
            return None
        scale = setup.training.output_scale * (setup.width / WIDEST) ** 0.5  # to be as lazy
        setup = replace(setup, width=WIDEST, training=replace(setup.training, output_scale=scale))
        data = learner.population.data
        narrow = formulas.spectrum_at(setup.model, data.dim, len(data.powers), WIDEST)
        step = self.step and self.step * self.spectra[0].trace / narrow.trace
        return Forecaster(KernelLearner(setup, learner.population), self.points, step)

    def _step_for(self, top: float) -> float:
        return self.step or self.learner.setup.step_size(Curvature(top, top))

    def _analytic_top(self, x: Float[np.ndarray, "P dim"]) -> float:
        if (key := (self.learner.limit, fingerprint(x))) not in self.tops:
            self.tops[key] = top_eigenvalue(self.learner.analytic(x, len(x)).dot, len(x), 1e-6)
        return self.tops[key]

    def _top(self, samples: int) -> float:
        """The top eigenvalue from which a sweep on so many examples would take its step."""
        setup = self.learner.setup
        if self.spectra:
            spectrum = self.spectra[0]
            rest = np.maximum(spectrum.mass - spectrum.eigenvalues, 0)
            root = np.sqrt(samples * spectrum.eigenvalues) + np.sqrt(rest)
            return float((root**2 - spectrum.mass).max() + spectrum.trace)
        if setup.limit:
            return self._analytic_top(self.points.x[:samples])
        gram = self.pool.gram[:samples, :samples]
        return top_eigenvalue(gram.dot, len(gram))

    def _typical_step(self, samples: int) -> float:
        """The step of the formula: the sweep's own, or the one for a typical training set."""
        setup = self.learner.setup
        if self.step:
            return self.step
        is_own = samples == setup.examples and setup.model.scaling.unit_weights
        return self._step_for(
            setup.limit.curvature.top if is_own and setup.limit else self._top(samples)
        )

    def _rate(self, samples: int) -> Rate:
        """The step that a sweep would take on each trial."""
        setup = self.learner.setup
        if not setup.limit:  # each network's own kernel sets its step
            return lambda trial, top: self._step_for(top)
        if self.step or self.learner.population.is_sphere:
            step = self._typical_step(samples)  # on the sphere it hardly varies
            return lambda trial, top: step
        return lambda trial, top: self._step_for(self._analytic_top(trial.task.x))

    def _formula(self, samples: int, steps: np.ndarray) -> TrainingCurve | None:
        """None if no formula applies, or if it fails."""
        data, momentum = self.learner.population.data, self.learner.setup.training.momentum
        if not self.spectra and 2 * samples > len(self.points.x):
            return None
        dynamics = Dynamics(steps.astype(float), self._typical_step(samples), momentum)
        try:
            if self.spectra:
                spectrum, initial = self.spectra
                curve = training_curve(
                    spectrum, data.powers, samples, *dynamics, data.noise_var, initial=initial
                )
            else:
                curve = self.pool.training_curve(samples, dynamics)
        except Refusal:  # it finds the step too large; the simulation will say whether it is
            return None
        return curve if curve.converged else None

    @cached_property
    def floor(self) -> float:
        """Errors below this count as zero."""
        return RESOLUTION * float(np.mean(np.sum(self.points.y**2, axis=1)))

    def _fit(self, samples: int, steps: np.ndarray) -> "partial[fits.Fit | None]":
        momentum = self.learner.setup.training.momentum
        return partial(fits.after_steps, steps=steps, rate=self._rate(samples), momentum=momentum)

    def _notes(self, samples: int, simulated: Simulated, error: np.ndarray) -> list[str]:
        notes = []
        if simulated.diverged:
            notes.append(
                f"Descent diverges on {simulated.diverged:.0%} of the training sets of {samples} "
                "examples. The errors are those of the rest."
            )
        if np.isnan(error).any():
            notes.append(
                f"The error varies so much between training sets of {samples} examples that no "
                f"mean can be given{'' if np.isnan(error).all() else ' at some steps'}."
                + heavy_tails(self.points)
            )
        return notes

    def _checked(
        self, samples: int, steps: np.ndarray, agreement: float, by_step: bool = False
    ) -> Forecast:
        curve = self._formula(samples, steps)
        formula = np.array(
            [curve.error, curve.train_loss] if curve else np.full((2, len(steps)), np.nan)
        )
        is_rough = samples != self.learner.setup.examples and agreement == AGREEMENT
        precision = ROUGH if is_rough else PRECISE
        fit = self._fit(samples, steps)
        simulated = simulate(
            self.learner, samples, fit, formula[0], self.floor, precision, agreement
        )
        if simulated.diverged > MOST_DIVERGED:
            training = self.learner.setup.training
            key = "relative_rate" if training.relative_rate else "learning_rate"
            why = (
                f"Descent diverges at this step on too many training sets of {samples} examples; "
                f"lower training.{key}."
            )
            return Forecast.nothing(steps, why + heavy_tails(self.points), diverges=True)
        error, is_simulated = simulated.test_error.checked(
            formula[0], self.floor, agreement=agreement
        )
        if is_simulated.any() and not by_step:
            error, is_simulated = simulated.test_error.checked(formula[0] * np.nan, self.floor)
        loss, _ = simulated.train_loss.checked(
            formula[1], fits.LOSS_FLOOR / RESOLUTION * self.floor, LOSS_PRECISION
        )
        error, loss = (np.where(values < self.floor, 0, values) for values in (error, loss))
        notes = self._notes(samples, simulated, error)
        if is_simulated.any():
            worst = np.argmax(np.where(is_simulated, abs(formula[0] / (error + self.floor) - 1), 0))
            notes.append(
                "The formula is over a tenth off, so a simulation of the kernel learner takes its "
                f"place: {error[worst]:.3g} at step {steps[worst]:.0f} on {samples} "
                f"examples, for the formula's {formula[0, worst]:.3g}."
                if curve
                else "Where no formula applies, the error is a simulation's of the kernel learner."
            )
        if curve and not (is_simulated | np.isnan(error)).any():
            best = float(curve.best_step), curve.best_error
        elif np.isnan(error[steps > 0]).all():
            best = np.nan, np.nan
        else:
            mean = np.where(np.isnan(error), np.inf, simulated.test_error.mean)
            index = np.argmax(mean <= (1 + 1e-4) * mean.min() + self.floor)
            best = float(steps[index]), float(np.nanmin(error))
        return Forecast(
            error, np.where(np.isnan(error), np.nan, loss), is_simulated, *best, tuple(notes)
        )

    def _by_formula(
        self, samples: int, steps: np.ndarray, anchor: Forecast, where: str
    ) -> Forecast:
        """The formula alone, at those steps at which a simulation confirmed it for the `anchor`."""
        if anchor.diverges or (curve := self._formula(samples, steps)) is None:
            why = f"Descent diverges at this step on {samples} examples; lower the rate."
            return Forecast.nothing(steps, why, diverges=True)
        holds = ~anchor.is_simulated & ~np.isnan(anchor.test_error)
        error, loss = (
            np.where(holds, values, np.nan) for values in (curve.error, curve.train_loss)
        )
        best = (float(curve.best_step), curve.best_error) if holds.all() else (np.nan, np.nan)
        note = (
            f"What is too large to simulate is the formula's, if a simulation confirms it {where}."
        )
        return Forecast(error, loss, np.zeros(len(steps), bool), *best, (note,))

    def forecast(
        self,
        samples: int,
        steps: Float[np.ndarray, " t"],
        agreement: float = AGREEMENT,
        by_step: bool = False,
    ) -> Forecast:
        """The errors after these `steps` on so many examples.

        The formula stands where it is within the share `agreement` of the simulation. Unless
        it is checked `by_step`, it stands at all steps or at none: a jump from one source to the
        other would look like a rise of the error, with a false minimum before it.
        """
        if samples > self.most_examples:
            return Forecast.nothing(
                steps, f"Nothing can check the formula beyond {self.most_examples:,.0f} examples."
            )
        if self._narrower:
            anchor = self._narrower.forecast(samples, steps, by_step=True)
            return self._by_formula(samples, steps, anchor, f"at width {WIDEST}")
        if samples > self.learner.most_examples:
            # The anchor takes the same step relative to its stability limit.
            step = self._typical_step(samples) * self._top(samples) / self._top(ANCHOR)
            smaller = replace(self, step=step)
            vars(smaller)["spectra"] = self.spectra
            anchor = smaller._checked(ANCHOR, steps, AGREEMENT, by_step=True)
            return self._by_formula(samples, steps, anchor, f"on {ANCHOR} examples")
        return self._checked(samples, steps, agreement, by_step)

    def drift(self, samples: int, step: int) -> float:
        """How far the network's kernel would have to move, for it to get where its twin gets.

        It is the median of up to three draws, and 0 if descent diverges on them all.
        """
        if self._narrower:
            return self._narrower.drift(samples, step)
        learner, found = self.learner, []
        samples = min(samples, learner.most_examples)
        fit_of = self._fit(samples, np.array([float(step)]))
        for draw in range(3 if learner.work(samples) < BUDGET else 1):
            trial = learner.trials(samples, draw)[0]
            if (fit := fit_of(trial)) is not None:
                a = fit.coefficients[0].reshape(trial.task.y.shape)
                found.append(learner.drift_at(draw, trial.task, a))
                if found[0] < NEAR_DRIFT / 2:  # so far from any threshold, one draw will do
                    break
        return float(np.median(np.nan_to_num(found or [0], nan=np.inf)))

    def laziness(self, samples: int, step: int) -> tuple[bool, str]:
        """Whether a fixed kernel describes the network up to this step; and a sentence, unless the
        network stays near its twin."""
        if self.learner.is_infinite or (drift := self.drift(samples, step)) <= NEAR_DRIFT:
            return True, ""
        moves = (
            f"at the weights that its linear twin has after {step:,} steps on {samples} examples, "
            f"its kernel has changed by {f'{drift:.0%}' if drift < 10 else 'over 1000%'}"
        )
        if drift <= RICH:
            return (
                True,
                f"These are the linear twin's errors, and the network's may differ: {moves}.",
            )
        return False, (
            f"The network is not lazy: {moves}. Raise training.output_scale or the width, or run "
            "the sweep."
        )
