"""The errors of full-batch descent on squared error, step by step.

A formula gives them from the kernel's spectrum, and a simulation of the kernel learner checks it.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from jaxtyping import Float

from ntklab import references
from ntklab.checks import Refusal
from ntklab.data.task import Task, hash_arrays
from ntklab.forecasts import fits, formulas
from ntklab.forecasts.forecaster import Forecast, Forecaster
from ntklab.forecasts.learner import KernelLearner, Rate
from ntklab.forecasts.simulation import AGREEMENT, BUDGET, MOST_DIVERGED, PRECISE, ROUGH, simulate
from ntklab.kernels.regression import top_eigenvalue
from ntklab.notes import Note, note
from ntklab.theory.contour import Dynamics
from ntklab.theory.descent import RESOLUTION, TrainingCurve, training_curve
from ntklab.theory.spectrum import Spectrum
from ntklab.training.limit import Curvature
from ntklab.training.plan import Plan
from ntklab.variables import NEAR_DRIFT, RICH

# For sizes too large to simulate, a formula is trusted only if it is right on this many examples.
ANCHOR = 1000
# A wider hidden layer on the sphere is checked at this width, and is never built.
WIDEST_BUILT = 8192
# The largest standard error, as a share of the mean, at which a training loss is reported. The loss
# falls by decades, and varies as much between training sets.
LOSS_PRECISION = 0.5
OUTLIER = 10  # a value this many standard deviations from the mean shows heavy tails

DIVERGES = (
    "Descent diverges at this step on too many training sets of {samples} examples; lower "
    "training.{key}.{tails}"
)
SOME_DIVERGE = (
    "Descent diverges on {share:.0%} of the training sets of {samples} examples. The errors are "
    "those of the rest."
)
TOO_VARIED = (
    "The error varies so much between training sets of {samples} examples that no mean can be "
    "given{where}.{tails}"
)
FORMULA_OFF = (
    "The formula is too far off, so a simulation of the kernel learner replaces it. At step "
    "{step:.0f} on {samples} examples, that gives {simulated:.3g} and the formula {formula:.3g}."
)
NO_FORMULA = "Where no formula applies, the error comes from a simulation of the kernel learner."
FORMULA_ALONE = "Sizes too large to simulate get the formula, if a simulation confirms it {where}."
MOVES = (
    "at the weights that its linear twin has after {step:,} steps on {samples} examples, its "
    "kernel has changed by {change}."
)
MAY_DIFFER = f"These are the linear twin's errors, and the network's may differ: {MOVES}"
NOT_LAZY = (
    f"The network is not lazy: {MOVES} Raise training.output_scale or the width, or run the sweep."
)


def heavy_tails(points: Task) -> str:
    """A sentence to add to a note if these standardized examples have outliers; or else ""."""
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


class FullBatchForecaster(Forecaster):
    """Predicts gradient descent with a constant step, and with or without momentum."""

    @staticmethod
    def why_not(plan: Plan) -> str | None:
        training, optimizer = plan.training, references.short_name(plan.training.optimizer)
        cases = [
            (not training.is_sgd, f"it describes sgd, and not {optimizer}"),
            (
                not training.loss_function.is_squared_error,
                f"it describes squared error, and not {training.loss}",
            ),
            (plan.batch < plan.examples, "it has no term for the noise of minibatches"),
            (training.is_scheduled, "it describes a constant step"),
            (training.decay > 0, "it has no term for weight decay"),
            (plan.model.scaling.learns_features, "muP networks learn features at any width"),
        ]
        return next((reason for is_the_case, reason in cases if is_the_case), None)

    @cached_property
    def spectra(self) -> tuple[Spectrum, Spectrum | None] | None:
        """The spectra of the NTK and the initial function; None if the NTK must be measured."""
        learner = self.learner
        is_known = formulas.has_spectrum(
            learner.setup, learner.population.data, learner.is_infinite
        )
        return formulas.spectra_of(learner) if is_known else None

    @property
    def floor(self) -> float:
        """Errors below this count as zero."""
        return RESOLUTION * self.label_power

    @property
    def most_examples(self) -> float:
        trusted = formulas.gaussian_range(self.learner.population.data.dim) if self.spectra else 0
        return max(self.learner.most_examples, trusted)

    @cached_property
    def _narrower(self) -> "FullBatchForecaster | None":
        """For a hidden layer that is too wide to build: a narrower one to simulate in its place."""
        learner, setup = self.learner, self.learner.setup
        if learner.is_infinite or setup.width <= WIDEST_BUILT or not self.spectra:
            return None
        # Keep α √m fixed, so that the narrower network is as lazy as the wide one.
        scale = setup.training.output_scale * (setup.width / WIDEST_BUILT) ** 0.5
        training = replace(setup.training, output_scale=scale)
        setup = replace(setup, width=WIDEST_BUILT, training=training)
        narrow = KernelLearner(setup, learner.population)
        if step := self.step:
            step = step * self.spectra[0].trace / formulas.spectra_of(narrow)[0].trace
        return FullBatchForecaster(narrow, self.points, step)

    def _step_for(self, top: float) -> float:
        """The step η on a training set whose kernel has this top eigenvalue."""
        return self.step or self.learner.setup.step_size(Curvature(top, top))

    def _analytic_top(self, x: Float[np.ndarray, "P dim"]) -> float:
        """The top eigenvalue of the analytic kernel on x, cached for the other widths."""
        if (key := (self.learner.limit, hash_arrays(x))) not in self.cache:
            self.cache[key] = top_eigenvalue(self.learner.analytic(x, len(x)).dot, len(x), 1e-6)
        return self.cache[key]

    def _top(self, samples: int) -> float:
        """The top eigenvalue from which a sweep on so many examples would take its step η."""
        setup = self.learner.setup
        if self.spectra:
            spectrum = self.spectra[0]  # the largest upper edge of a degree's band of eigenvalues
            rest = np.maximum(spectrum.mass - spectrum.eigenvalues, 0)
            root = np.sqrt(samples * spectrum.eigenvalues) + np.sqrt(rest)
            return float((root**2 - spectrum.mass).max() + spectrum.trace)
        if setup.limit:
            return self._analytic_top(self.points.task.x[:samples])
        gram = self.pool.gram[:samples, :samples]
        return top_eigenvalue(gram.dot, len(gram))

    def _typical_step(self, samples: int) -> float:
        """The step η that the formula uses: the sweep's own, or that of a typical training set."""
        setup = self.learner.setup
        if self.step:
            return self.step
        is_own = samples == setup.examples and setup.model.scaling.unit_weights
        top = setup.limit.curvature.top if is_own and setup.limit else self._top(samples)
        return self._step_for(top)

    def _rate(self, samples: int) -> Rate:
        """A function that gives the step η that a sweep would take on a trial."""
        setup = self.learner.setup
        if not setup.limit:  # each network's own kernel sets its step
            return lambda trial, top: self._step_for(top)
        if self.step or self.learner.population.is_sphere:
            step = self._typical_step(samples)  # on the sphere η hardly varies between sets
            return lambda trial, top: step
        return lambda trial, top: self._step_for(self._analytic_top(trial.task.x))

    def _formula(self, samples: int, steps: np.ndarray) -> TrainingCurve | None:
        """The formula's curve; None if no formula applies, or if it does not converge."""
        data, momentum = self.learner.population.data, self.learner.setup.training.momentum
        if not self.spectra and 2 * samples > len(self.points.task.x):
            return None
        dynamics = Dynamics(steps.astype(float), self._typical_step(samples), momentum)
        try:
            if self.spectra:
                (spectrum, initial), noise = self.spectra, data.noise_var
                curve = training_curve(
                    spectrum, data.powers, samples, *dynamics, noise, initial=initial
                )
            else:
                curve = self.pool.training_curve(samples, dynamics)
        except Refusal:  # the formula finds η too large; the simulation will say whether it is
            return None
        return curve if curve.converged else None

    def _fit(self, samples: int, steps: np.ndarray) -> "partial[fits.Fit | None]":
        momentum = self.learner.setup.training.momentum
        return partial(fits.after_steps, steps=steps, rate=self._rate(samples), momentum=momentum)

    def _checked(
        self, samples: int, steps: np.ndarray, agreement: float, by_step: bool
    ) -> Forecast:
        """Simulate the learner, and check the formula against that. Arguments as for `predict`."""
        curve, floor = self._formula(samples, steps), self.floor
        blank = np.full(len(steps), np.nan)
        formula, formula_loss = (curve.error, curve.train_loss) if curve else (blank, blank)
        is_rough = samples != self.learner.setup.examples and agreement == AGREEMENT
        precision, fit = ROUGH if is_rough else PRECISE, self._fit(samples, steps)
        simulated = simulate(self.learner, samples, fit, formula, floor, precision, agreement)
        if simulated.diverged > MOST_DIVERGED:
            key = "relative_rate" if self.learner.setup.training.relative_rate else "learning_rate"
            tails = heavy_tails(self.points.task)
            why = note("diverges", DIVERGES, samples=samples, key=key, tails=tails)
            return Forecast.nothing(steps, why)

        error, is_simulated = simulated.test_error.checked(formula, floor, agreement=agreement)
        if is_simulated.any() and not by_step:
            error, is_simulated = simulated.test_error.checked(blank, floor)
        loss_floor = fits.LOSS_FLOOR / RESOLUTION * floor
        loss, _ = simulated.train_loss.checked(formula_loss, loss_floor, LOSS_PRECISION)
        error, loss = (np.where(values < floor, 0, values) for values in (error, loss))
        is_blank, notes = np.isnan(error), []
        if simulated.diverged:
            share = simulated.diverged
            notes.append(note("some_diverge", SOME_DIVERGE, share=share, samples=samples))
        if is_blank.any():
            where, tails = "" if is_blank.all() else " at some steps", heavy_tails(self.points.task)
            notes.append(note("too_varied", TOO_VARIED, samples=samples, where=where, tails=tails))
        if is_simulated.any() and curve:
            worst = np.argmax(np.where(is_simulated, abs(formula / (error + floor) - 1), 0))
            values = {"step": steps[worst], "simulated": error[worst], "formula": formula[worst]}
            notes.append(note("formula_off", FORMULA_OFF, samples=samples, **values))
        elif is_simulated.any():
            notes.append(note("no_formula", NO_FORMULA))

        best = np.nan, np.nan
        if curve and not (is_simulated | is_blank).any():
            best = float(curve.best_step), curve.best_error
        elif not is_blank[steps > 0].all():
            mean = np.where(is_blank, np.inf, simulated.test_error.mean)
            first_at_best = np.argmax(mean <= (1 + 1e-4) * mean.min() + floor)
            best = float(steps[first_at_best]), float(np.nanmin(error))
        return Forecast(error, np.where(is_blank, np.nan, loss), is_simulated, *best, tuple(notes))

    def _by_formula(
        self, samples: int, steps: np.ndarray, anchor: Forecast, where: str
    ) -> Forecast:
        """The formula alone, at those steps at which a simulation confirmed it for the `anchor`.

        `anchor` is the checked forecast for fewer examples or a narrower network. `where` describes
        that case in the note, as in "at width 8192". The errors at the other steps are NaN.
        """
        if anchor.has_note("diverges") or (curve := self._formula(samples, steps)) is None:
            wording = "Descent or its formula diverges on {samples} examples; lower the rate."
            return Forecast.nothing(steps, note("diverges", wording, samples=samples))
        holds = ~anchor.is_simulated & ~np.isnan(anchor.test_error)
        error, loss = np.where(holds, [curve.error, curve.train_loss], np.nan)
        best = (float(curve.best_step), curve.best_error) if holds.all() else (np.nan, np.nan)
        notes = (note("formula_alone", FORMULA_ALONE, where=where),)
        return Forecast(error, loss, np.zeros(len(steps), bool), *best, notes)

    def predict(
        self, samples: int, steps: np.ndarray, agreement: float = AGREEMENT, by_step: bool = False
    ) -> Forecast:
        """The errors after each of these `steps`, on training sets of `samples` examples.

        The formula's value is returned where it is within the share `agreement` of the simulation's
        mean, and that mean elsewhere. Without `by_step`, the formula is used at all steps or at
        none: a jump from one source to the other would look like a rise of the error, with a false
        minimum before it.
        """
        if samples > self.most_examples:
            wording = "Nothing can check the formula beyond {most:,.0f} examples."
            return Forecast.nothing(steps, note("too_large", wording, most=self.most_examples))
        if self._narrower:
            anchor = self._narrower.predict(samples, steps, by_step=True)
            return self._by_formula(samples, steps, anchor, f"at width {WIDEST_BUILT}")
        if samples > self.learner.most_examples:
            # The anchor takes the same step relative to its stability limit.
            step = self._typical_step(samples) * self._top(samples) / self._top(ANCHOR)
            smaller = replace(self, step=step)
            vars(smaller)["spectra"] = self.spectra  # they need not be computed again
            anchor = smaller._checked(ANCHOR, steps, AGREEMENT, by_step=True)
            return self._by_formula(samples, steps, anchor, f"on {ANCHOR} examples")
        return self._checked(samples, steps, agreement, by_step)

    def drift(self, samples: int, step: int) -> float:
        """The kernel's change ‖K - K₀‖ / ‖K₀‖, at the linear twin's weights after `step` steps.

        The twin trains on `samples` examples, or on the most that can be simulated. The result is
        the median of up to three draws, and NaN if descent diverges on them all.
        """
        if self._narrower:
            return self._narrower.drift(samples, step)
        learner, drifts = self.learner, []
        samples = min(samples, learner.most_examples)
        fit_of = self._fit(samples, np.array([float(step)]))
        for draw in range(3 if learner.work(samples) < BUDGET else 1):
            trial = learner.trials(samples, draw)[0]
            if (fit := fit_of(trial)) is not None:
                a = fit.coefficients[0].reshape(trial.task.y.shape)
                drifts.append(learner.drift_at(draw, trial.task, a))
                if drifts[0] < NEAR_DRIFT / 2:  # so far from any threshold, one draw will do
                    break
        return float(np.median(np.nan_to_num(drifts, nan=np.inf))) if drifts else np.nan

    def laziness(self, samples: int, step: int) -> Note | None:
        if self.learner.is_infinite or (drift := self.drift(samples, step)) <= NEAR_DRIFT:
            return None
        if np.isnan(drift):
            return super().laziness(samples, step)
        kind, wording = ("not_lazy", NOT_LAZY) if drift > RICH else ("may_differ", MAY_DIFFER)
        change = f"{drift:.0%}" if drift < 10 else "over 1000%"
        return note(kind, wording, step=step, samples=samples, change=change)
