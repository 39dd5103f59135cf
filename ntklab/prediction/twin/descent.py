"""The linear twin's errors under sgd: with any batch size, momentum, schedule, decay or loss.

Under squared error a formula gives them from the kernel's spectrum, and a simulation of the kernel
checks it. Formulas exist at infinite width, and for one hidden layer on the sphere. Other widths
are simulated beside the limit (`prediction.twin.paired`), and other losses are simulated.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes. The
linear twin is a network's linearization, trained by itself.

The *limit* is the twin at infinite width, under the analytic kernel. *On the sphere* the inputs are
random points of a sphere, where the spectrum can be known exactly. Otherwise the formula takes it
from a *pool*: the Gram matrix and labels of a sample of points. A *draw* is one random repetition
of the simulation. `plan.sizes.form` is set if the examples are used as they are (`as_is`).

The `learner` computes the kernel on random training sets, and `descent` trains under it. P is the
number of training examples, m the width, α the output scale, η the rate and γ the weight decay.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab._util.notes import note
from ntklab.config import Training
from ntklab.data.population import MOST_POOLED
from ntklab.data.task import Task
from ntklab.prediction.simulation import (
    BUDGET,
    PRECISE,
    TEST_ERROR,
    Estimate,
    Experiment,
    MeanScores,
    simulate_precisely,
)
from ntklab.prediction.twin import formulas, learning_rates
from ntklab.prediction.twin.answers import (
    TWIN,
    answer,
    divergence_note,
    formula_scores,
    label_power,
)
from ntklab.prediction.twin.forecaster import Forecast, Forecaster
from ntklab.prediction.twin.learner import KernelLearner
from ntklab.prediction.twin.paired import NARROW_WIDTHS, simulate_beside, widened
from ntklab.theory.descent import RESOLUTION, TrainingCurve, spectrum_curve
from ntklab.theory.pool import Pool
from ntklab.theory.spectrum import Spectrum
from ntklab.training.plan import Plan

FEWEST_POOLED = 512  # a formula measures a kernel on so many points, or on 3 P if that is more
LONGEST = 10**6  # `predict` looks so many steps ahead, if it need not take them one by one
# For sizes too large to simulate, a formula is trusted only if it is right on this many examples.
ANCHOR = 1000
# A wider hidden layer on the sphere is checked at this width, and is never built.
WIDEST_BUILT = 8192
# The standard error of a width's ratio to the limit. Wide networks differ by about a percent.
FINE = 0.004

FORMULA_ALONE = (
    "The linear twin is too large to simulate. It gets the formula's value, at the steps at which "
    "a simulation confirms that {where}."
)
TOO_LARGE = "The linear twin cannot be simulated on more than {most:,.0f} examples."
TOO_WIDE = "The linear twin is far from its limit, and too wide to simulate in this memory."


def why_not_by_sgd(plan: Plan) -> str | None:
    """Why descent under a fixed kernel is not this training, as the end of a sentence; or None."""
    training, optimizer = plan.training, references.short_name(plan.training.optimizer)
    is_stepped = not learning_rates.has_closed_form(plan, plan.examples)
    cases = [
        (not training.is_sgd, f"it describes sgd, and not {optimizer}"),
        (plan.model.scaling.learns_features, "muP networks learn features at any width"),
        (
            plan.network.has_modes,
            "batch statistics and dropout change the kernel at each step; it describes a model "
            "without them",
        ),
        (
            training.shrinks,
            "a weight decay toward zero changes the kernel; it describes one with "
            "training.decay_toward set to initial",
        ),
        (
            is_stepped and training.steps > learning_rates.MOST_STEPS,
            "it follows minibatches, schedules and other losses step by step, for at most "
            f"{learning_rates.MOST_STEPS:,} steps",
        ),
    ]
    return next((reason for is_the_case, reason in cases if is_the_case), None)


class DescentForecaster(Forecaster):
    """Predicts sgd under a kernel that stays what it was at the start."""

    @staticmethod
    def why_not(plan: Plan) -> str | None:
        """Why this cannot predict the plan's twin, as the end of a sentence; None if it can."""
        as_is = "it takes examples as they are (as_is) only for a pretrained model"
        return why_not_by_sgd(plan) or (as_is if plan.sizes.form else None)

    @staticmethod
    def deciding_training(training: Training) -> Training:
        """The training with any keys reset that make no difference to the forecast.

        A centred linear model is the same at any output scale.
        """
        return replace(training, output_scale=1) if training.center else training

    @cached_property
    def learner(self) -> KernelLearner:
        return KernelLearner(self.plan, self.population, self.is_infinite)

    def points(self) -> Task:
        """Typical examples, on which a formula can measure the kernel."""
        size = min(max(3 * self.plan.examples, FEWEST_POOLED), MOST_POOLED)
        if (key := ("points", size)) not in self.cache:
            self.cache[key] = self.population.pool(size).task
        return self.cache[key]

    @cached_property
    def pool(self) -> Pool:
        """The Gram matrix on `points`, with the labels' power in each eigenvector."""
        return formulas.pool_on(self.learner, self.points())

    @cached_property
    def spectra(self) -> tuple[Spectrum, Spectrum | None] | None:
        """The spectra of the NTK and the initial function; None if the NTK must be measured."""
        is_known = formulas.has_spectrum(self.plan, self.population.data, self.is_infinite)
        return formulas.spectra_of(self.learner) if is_known else None

    @cached_property
    def descent(self) -> learning_rates.KernelDescent:
        """What chooses the learning rate and fits the trials. Any `_limit` takes the same steps."""
        spectra = (self._limit or self).spectra
        spectrum = spectra[0] if spectra else None
        return learning_rates.KernelDescent(
            self.learner, self.points, spectrum, self.learning_rate, self.cache
        )

    @cached_property
    def floor(self) -> float:
        """Errors below this count as zero."""
        return RESOLUTION * label_power(self.points())

    @property
    def most_examples(self) -> float:
        """The largest training set that can be simulated, or for which a formula is trusted."""
        trusted = formulas.gaussian_range(self.population.data.dim) if self.spectra else 0
        return max(self.descent.most_examples, trusted)

    @property
    def last_step(self) -> int:
        """The last step that can be predicted. A closed form can look beyond the training."""
        training = self.plan.training
        is_closed = not training.batch_size and learning_rates.has_closed_form(self.plan, samples=1)
        return max(LONGEST if is_closed else 0, training.steps)

    @cached_property
    def _narrower(self) -> "DescentForecaster | None":
        """For a hidden layer that is too wide to build: a narrower one to simulate in its place."""
        plan = self.plan
        if self.is_infinite or plan.width <= WIDEST_BUILT or not self.spectra:
            return None
        # Keep α √m fixed, so that the narrower network's initial kernel plays the same part.
        scale = plan.training.output_scale * (plan.width / WIDEST_BUILT) ** 0.5
        narrow = replace(plan, width=WIDEST_BUILT)
        # The kernel K may grow with the width, and η K and η γ must stay as they are.
        spectrum = formulas.spectra_of(KernelLearner(narrow, self.population))[0]
        factor = self.spectra[0].trace / spectrum.trace
        decay = plan.training.decay / factor
        training = replace(plan.training, output_scale=scale, weight_decay=decay)
        rate = self.learning_rate and self.learning_rate * factor
        return DescentForecaster(
            replace(narrow, training=training), self.population, learning_rate=rate
        )

    @cached_property
    def _limit(self) -> "DescentForecaster | None":
        """For a width that has no formula: the forecaster at infinite width, if there is one."""
        if self.is_infinite or self.spectra or self.plan.network.limit is None:
            return None
        return self.cache.setdefault(
            (self.learner.limit, self.learning_rate), replace(self, is_infinite=True)
        )

    def _formula(self, samples: int, steps: np.ndarray) -> TrainingCurve | None:
        """The formula's curve; None if no formula applies, or if it does not converge."""
        data, is_pool_large_enough = self.population.data, 2 * samples <= len(self.points().x)
        is_squared = self.plan.training.loss_function.is_squared_error
        if not (is_squared and (self.spectra or (self.is_infinite and is_pool_large_enough))):
            return None
        dynamics = self.descent.dynamics(
            samples, steps, self.descent.typical_learning_rate(samples)
        )
        try:
            if self.spectra:
                (spectrum, initial), noise = self.spectra, data.noise_var
                curve = spectrum_curve(spectrum, data.powers, samples, dynamics, noise, initial)
            else:
                curve = self.pool.training_curve(samples, dynamics)
        except Refusal:  # the formula finds η too large; the simulation will say whether it is
            return None
        return curve if curve.converged else None

    def _sources(self, samples: int, steps: np.ndarray) -> tuple[TrainingCurve | None, Experiment]:
        """The formula's curve and the simulation's draws. All widths can share them."""
        kernel = self.learner.limit if self.is_infinite else (self.plan.model, self.plan.width)
        if (key := (kernel, self.learning_rate, samples, steps.tobytes())) not in self.cache:
            sources = self._formula(samples, steps), self.descent.draws(samples, steps)
            self.cache.setdefault(key, sources)  # another thread may have been first
        return self.cache[key]

    def _simulated(
        self, samples: int, steps: np.ndarray
    ) -> tuple[TrainingCurve | None, MeanScores]:
        """The formula's curve, and a simulation to check it."""
        curve, draws = self._sources(samples, steps)
        return curve, simulate_precisely(draws, self.learner.fewest_draws, self.floor)

    def _beside(
        self, limit: "DescentForecaster", samples: int, steps: np.ndarray
    ) -> Forecast | None:
        """The forecast at this width from that of the `limit`; None if the limit's steps diverge.

        It comes from a narrower width that is near the limit, or else from this one's own kernel.
        """
        plan, (curve, of_limit) = self.plan, limit._simulated(samples, steps)
        if not of_limit.draws:
            return None
        # The limit's test errors become those that are reported for it, which may be the formula's.
        known = answer(plan, self.points(), samples, steps, of_limit, curve, is_strict=True).scores
        of_limit.scores.mean[TEST_ERROR] = known.mean[TEST_ERROR]
        of_limit.scores.standard_error[TEST_ERROR] = known.standard_error[TEST_ERROR]
        _, limit_draws = limit._sources(samples, steps)

        def simulated_at(width: int) -> MeanScores:
            """The scores at this width, by their ratio to the limit's on the same examples."""
            other = replace(self, plan=replace(plan, width=width))
            finest = min(FINE * plan.width / width, PRECISE)  # widening shrinks the error too
            _, draws = (self if width == plan.width else other)._sources(samples, steps)
            return simulate_beside(draws, limit_draws, of_limit.scores, self.floor, finest)

        takes_any_width = plan.model.traits.is_cheap_to_size and plan.model.scaling.unit_weights
        narrow = (n for n in NARROW_WIDTHS if takes_any_width and n < plan.width)
        # `widened` takes the scores at the width n to this width; it is None if n is not near the
        # limit. The first n that serves is used, and wider ones are not simulated.
        wide = (widened(simulated_at(n), of_limit, n / plan.width, self.floor) for n in narrow)
        if not (simulated := next(filter(None, wide), None)) and not self.can_build(plan):
            return Forecast.nothing(steps, note("too_wide", TOO_WIDE))
        return answer(plan, self.points(), samples, steps, simulated or simulated_at(plan.width))

    def _checked(
        self, samples: int, steps: np.ndarray, is_strict: bool = False, by_step: bool = False
    ) -> Forecast:
        """Simulate the twin, and give the formula's values if that confirms them.

        With `by_step` that is decided at each step, and not once for all. `is_strict` is as for
        `predict`. Neither applies to a width that is simulated beside its limit.
        """
        # An analytic kernel can cost far more than a network's, as it does for convolutions.
        limit = self._limit if self._limit and self._limit.learner.work(samples) <= BUDGET else None
        if limit and (paired := self._beside(limit, samples, steps)):
            return paired
        if not (self.is_infinite or self.can_build(self.plan)):
            return Forecast.nothing(steps, note("too_wide", TOO_WIDE))
        curve, simulated = self._simulated(samples, steps)
        return answer(
            self.plan,
            self.points(),
            samples,
            steps,
            simulated,
            curve,
            is_strict=is_strict,
            by_step=by_step,
        )

    def _by_formula(
        self, samples: int, steps: np.ndarray, anchor: Forecast, where: str
    ) -> Forecast:
        """The formula alone, at those steps at which a simulation confirmed it for the `anchor`.

        `anchor` is the checked forecast for fewer examples or a narrower network. `where` describes
        that case in the note, as in "at width 8192". The errors at the other steps are NaN.
        """
        if anchor.has_note("diverges") or (curve := self._formula(samples, steps)) is None:
            why = divergence_note("diverges", TWIN, self.plan.training, samples, tails="")
            return Forecast.nothing(steps, why)
        values = np.where(anchor.routes == "formula", formula_scores(curve), np.nan)
        error = values * anchor.scores.standard_error / (anchor.scores.mean + 1e-300)
        notes = (note("formula_alone", FORMULA_ALONE, where=where),)
        return Forecast(Estimate(values, error), "formula", notes)

    def predict(self, samples: int, steps: np.ndarray, is_strict: bool = False) -> Forecast:
        """The twin's mean scores after each of `steps`, on training sets of `samples` examples.

        A simulation confirms a formula's value within 10%; or with `is_strict`, only within its own
        noise. If the twin is too wide or has too many examples to simulate, the formula is checked
        on a smaller case, the anchor.
        """
        if samples > self.most_examples:
            return Forecast.nothing(steps, note("too_large", TOO_LARGE, most=self.most_examples))
        anchor = self._narrower or self
        where = [f"at width {WIDEST_BUILT}"] if self._narrower else []
        if samples <= (most_simulated := anchor.descent.most_examples):
            if anchor is self:
                return self._checked(samples, steps, is_strict)
            anchor_samples = samples
        else:
            anchor_samples = min(ANCHOR, most_simulated)
            where.append(f"on {anchor_samples} examples")
            spectra = anchor.spectra
            rate = anchor.descent.rate_with_equal_stability(samples, anchor_samples)
            anchor = replace(anchor, learning_rate=rate)
            vars(anchor)["spectra"] = spectra  # they need not be computed again
        checked = anchor._checked(anchor_samples, steps, by_step=True)
        return self._by_formula(samples, steps, checked, " ".join(where))
