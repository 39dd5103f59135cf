"""The linear twin of a fine-tuning by sgd, from the pretrained model's kernel and initial function.

The kernel is computed once, on the run's own training and test sets. Fewer examples are random
parts of that training set.

A `Setup` is one network's model, width and training settings, with its data. The linear twin is a
network's linearization, trained by itself.

A `Plan` is a `Setup` with only the data's sizes. A *draw* is one random choice of the training
examples and of the order of their batches. `plan.sizes.form` describes examples that are used as
they are (`as_is`), including the range of their labels.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int

from ntklab._util.notes import note
from ntklab.autodiff import products
from ntklab.autodiff.kernel import tangent_kernel
from ntklab.data.population import ORDER, Population
from ntklab.data.task import random_stream
from ntklab.prediction.simulation import TEST_ERROR, DrawScores, Experiment, draw_until, scores_of
from ntklab.prediction.twin import fits
from ntklab.prediction.twin.answers import TWIN, divergence_note
from ntklab.prediction.twin.descent import TOO_LARGE, why_not_by_sgd
from ntklab.prediction.twin.fits import KernelProblem
from ntklab.prediction.twin.forecaster import Forecast, Forecaster
from ntklab.prediction.twin.learner import KernelLearner
from ntklab.prediction.twin.learning_rates import KernelDescent
from ntklab.training.plan import MOST_LIMIT_ENTRIES, MOST_SIMULATED_ROWS, Plan
from ntklab.training.setup import Setup, numerics

DRAWS = 16  # the means are over so many orders of the batches, and parts of the training set


def random_part(population: Population, samples: int, draw: int) -> Int[np.ndarray, " samples"]:
    """The numbers of those of a fine-tuning's training examples that one draw trains on."""
    rng = random_stream(population.base_seed, ORDER, 0, samples, draw)
    return np.sort(rng.permutation(population.sweep_sizes().train)[:samples])


def is_repeatable(plan: Plan, population: Population, samples: int) -> bool:
    """Whether every draw is the same: a fine-tuning on all its examples, in one batch."""
    is_whole = plan.training.batch(samples) == population.sweep_sizes().train
    return plan.network.is_pretrained and is_whole


@dataclass(frozen=True, eq=False)
class FineTuningForecaster(Forecaster):
    """Predicts sgd under the kernel of the given weights, on the run's own test set."""

    takes_pretrained = True

    @staticmethod
    def why_not(plan: Plan) -> str | None:
        form, rows = plan.sizes.form, plan.examples * plan.outputs
        if plan.network.layout.positions:
            return "it does not take outputs at several positions"
        lowest = form.label_range[0] if form and form.label_range else 0
        if lowest < 0 and plan.objective.class_shape is not None:
            return "it does not take labels of -1; leave those examples out"
        entries = rows * (plan.examples + plan.sizes.test) * plan.outputs
        if rows > plan.reach * MOST_SIMULATED_ROWS or entries > plan.reach**2 * MOST_LIMIT_ENTRIES:
            return (
                f"the kernel of {plan.outputs:,} outputs on {plan.examples:,} training and "
                f"{plan.sizes.test:,} test examples is too large; lower data.train or data.test"
            )
        return why_not_by_sgd(plan)

    @property
    def most_examples(self) -> float:
        return self.plan.examples

    @cached_property
    def _descent(self) -> KernelDescent:
        learner = KernelLearner(self.plan, self.population)
        return KernelDescent(
            learner, self.population.sweep_task, None, self.learning_rate, self.cache
        )

    @cached_property
    def _whole(self) -> KernelProblem:
        """The run's own training and test sets as a linear problem."""
        setup = Setup.from_plan(self.plan, self.population.sweep_task())
        start, count = self._descent.learner.first_start, setup.examples
        points, rows = setup.first_points(setup.point_count), count * setup.outputs
        with numerics(setup.training):
            tangent = tangent_kernel(setup.network, start, None, full=True)
            tangent = replace(tangent, shows_progress=True)
            kernel = tangent.matrix(points, setup.first_points(count)).reshape(-1, rows)
            (first,) = np.asarray(products.outputs(setup.network, start, None, points), float)
        return KernelProblem(
            kernel[:rows], kernel[rows:], setup.y, setup.y_test, first, setup.has_classes
        )

    def _drawn(self, samples: int, draw: int, steps: np.ndarray) -> DrawScores:
        rows, tests = random_part(self.population, samples, draw), np.arange(self.plan.sizes.test)
        seeds = [(self.population.base_seed, ORDER, samples, draw)]
        return fits.drawn_of(self._descent.fit([self._whole.part(rows, tests)], steps, seeds))

    def predict(self, samples: int, steps: np.ndarray, is_strict: bool = False) -> Forecast:
        if samples > self.most_examples:
            return Forecast.nothing(steps, note("too_large", TOO_LARGE, most=self.most_examples))
        count = 1 if is_repeatable(self.plan, self.population, samples) else DRAWS
        draws = Experiment(lambda draw: self._drawn(samples, draw, steps), work=1)
        scores, taken, _ = draw_until(draws, count, count, lambda *_: True)
        if not taken:
            why = divergence_note("diverges", TWIN, self.plan.training, samples, "")
            return Forecast.nothing(steps, why)
        return Forecast(scores, "kernel", spread=scores_of(taken)[:, TEST_ERROR].std(axis=0))
