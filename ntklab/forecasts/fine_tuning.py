"""The errors of a pretrained model's fine-tuning by sgd, from its own kernel and initial function.

The kernel is computed once, on the run's own training and test sets, and the descent is simulated
under it. That describes the network only while it is lazy, which is checked in two ways: by a few
real steps, and at the weights that the simulated descent reaches.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ntklab.data.population import ORDER
from ntklab.data.task import Task, random_stream
from ntklab.forecasts.answers import DIVERGES
from ntklab.forecasts.descent import why_not_by_sgd
from ntklab.forecasts.fits import Fit
from ntklab.forecasts.forecaster import Forecast, Forecaster
from ntklab.forecasts.learner import MOST_ROWS, Trial
from ntklab.forecasts.simulation import AGREEMENT
from ntklab.forecasts.stepping import KernelDescent
from ntklab.notes import Note, note, percent
from ntklab.rules import lazy_limits
from ntklab.training import measure, products
from ntklab.training.descent import Descent
from ntklab.training.loop import Change
from ntklab.training.plan import MOST_LIMIT_ENTRIES, Plan
from ntklab.training.setup import Setup, numerics

REAL_STEPS = (
    5  # with momentum β it is 2 / (1 - β), if that is more: the first swings are the widest
)
DRAWS = 16  # the means are over so many orders of the batches, and parts of the training set

SIZES = (
    "its kernel has moved by {}, and its linearization misses {} of its change "
    "(tolerated: {} and {})"
)
REMEDY = "Lower the rate, train fewer weights or for fewer steps, or run the sweep."
AT_ONCE = f"The fine-tuning is not lazy: at its real step {{step}}, {{sizes}}. {REMEDY}"
LATER = (
    f"The fine-tuning on {{samples}} examples is not lazy from about step {{step}} on, so there is "
    f"no prediction from there: at the weights that its linear twin then has, {{sizes}}. {REMEDY}"
)


ROUGH = (
    "The predicted test error is so small that what the linearization misses, about {missed:.2g} "
    "in the outputs, can change it by over a tenth."
)


def _why_not_lazy(sizes: tuple[float, float], wording: str, **values: int) -> Note | None:
    """A note if a kernel drift and a linearization error are beyond the tolerances of `verify`."""
    most = lazy_limits()
    if all(size <= tolerance for size, tolerance in zip(sizes, most, strict=True)):
        return None
    words = SIZES.format(*map(percent, sizes, most), *map(percent, most))
    return note("not_lazy", wording, sizes=words, **values)


@dataclass(frozen=True, eq=False)
class FineTuningForecaster(Forecaster):
    """Predicts sgd from given weights, on the run's own test set."""

    takes_pretrained = True

    @staticmethod
    def why_not(plan: Plan) -> str | None:
        form, rows = plan.sizes.form, plan.examples * plan.outputs
        if plan.network.layout.positions:
            return "it does not take outputs at several positions"
        lowest = form.label_range[0] if form and form.label_range else 0
        if lowest < 0 and plan.objective.class_shape is not None:
            return "it does not take labels of -1; leave those examples out"
        if rows > MOST_ROWS or rows * plan.point_count * plan.outputs > MOST_LIMIT_ENTRIES:
            return (
                f"the kernel of {plan.outputs:,} outputs on {plan.examples:,} training and "
                f"{plan.sizes.test:,} test examples is too large; lower data.train or data.test"
            )
        return why_not_by_sgd(plan)

    @property
    def _setup(self) -> Setup:
        return self.learner.setup

    @property
    def most_examples(self) -> float:
        return self._setup.examples

    @property
    def label_power(self) -> float:
        return float(np.mean(np.sum(self._setup.y**2, axis=1)))

    @cached_property
    def _whole(self) -> Trial:
        """The run's own training and test sets as a linear problem. Its task has no inputs."""
        setup, start, count = self._setup, self.learner.first_start, self._setup.examples
        points, rows = setup.first_points(setup.point_count), count * setup.outputs
        with numerics(setup.training):
            tangent = measure.tangent_kernel(setup.network, start, None, full=True)
            tangent = replace(tangent, shows_progress=True)
            kernel = tangent.matrix(points, setup.first_points(count)).reshape(-1, rows)
            (first,) = np.asarray(measure.outputs(setup.network, start, None, points), float)
        labels = (np.r_[setup.y, setup.y_test] - first).reshape(-1, 1)
        classes = tuple(map(str, range(setup.outputs))) if setup.has_classes else ()
        task = Task(setup.y[:, :1], setup.y, setup.y_test[:, :1], setup.y_test, classes)
        return Trial(kernel[:rows], kernel[rows:], labels[:rows], labels[rows:], task, 1.0)

    def _chosen(self, samples: int, draw: int) -> Int[np.ndarray, " samples"]:
        """The numbers of a random part of the training set."""
        rng = random_stream(self.learner.population.base_seed, ORDER, 0, samples, draw)
        return np.sort(rng.permutation(self._setup.examples)[:samples])

    def _trial(self, chosen: Int[np.ndarray, " samples"]) -> Trial:
        whole, outputs = self._whole, self._setup.outputs
        rows = (outputs * chosen[:, None] + np.arange(outputs)[None]).ravel()
        task = replace(whole.task, x=whole.task.x[chosen], y=whole.task.y[chosen])
        kernels = whole.train[np.ix_(rows, rows)], whole.test[:, rows]
        return Trial(*kernels, whole.y[rows], whole.y_test, task, 1.0)

    @cached_property
    def _twin(self) -> KernelDescent:
        return KernelDescent(self.learner, self._whole.task, None, self.step, self.cache)

    @cached_property
    def _network(self) -> Descent:
        """The real network without any twins, at the step η that a sweep would take."""
        setup, population = self._setup, self.learner.population
        rate = self.step or self._twin.step_on(self._whole)
        last = min(max(REAL_STEPS, round(2 / (1 - setup.training.momentum))), setup.training.steps)
        checked = np.geomspace(1, last, 1 + round(3 * np.log(last))).round().astype(int)
        steps = {"checkpoints": tuple(checked.tolist()), "relative_rate": None}
        training = replace(setup.training, learning_rate=rate, **steps)  # type: ignore[arg-type]
        alone = replace(setup, training=training, is_tested=False)
        with numerics(training):
            return Descent(
                alone, [(population.base_seed, setup.width, 0)], self.learner.first_start
            )

    @cached_property
    def _first_kernel(self) -> Float[np.ndarray, "n n"]:
        count, outputs = self._setup.compared_count, self._setup.outputs
        corner = self._whole.train[: count * outputs, : count * outputs]
        return corner.reshape(count, outputs, count, outputs).trace(axis1=1, axis2=3) / outputs

    def _sizes(self, change: Change) -> tuple[float, float]:
        """The kernel's drift and the linearization error of the network at w₀ + `change`."""
        kernel = self._network.kernel(change, self._setup.compared_count)[0]
        (error,) = self._network.linearization_errors(change)
        return measure.relative_distance(kernel, self._first_kernel), error

    @cached_property
    def _after_real_steps(self) -> Note | None:
        descent, why = self._network, None
        checked: Any = descent.setup.training.checkpoints
        with numerics(self._setup.training):
            for _ in descent.run():
                if descent.step in checked:
                    why = _why_not_lazy(self._sizes(descent.change), AT_ONCE, step=descent.step)
                if why or descent.step >= checked[-1]:
                    break
        return why

    def laziness(self, samples: int, step: int) -> Note | None:
        return self._after_real_steps

    def _lazy_steps(
        self, chosen: np.ndarray, steps: np.ndarray, fit: Fit
    ) -> tuple[int, tuple[Note, ...]]:
        """For how many of the rising `steps` the network is lazy, and any note on that.

        At each of them its linear twin has the weights w₀ + Jᵀ a / α, for the coefficients a of its
        `fit` on the `chosen` examples. On the whole training set every step is checked. On a part,
        the last one decides.
        """
        setup, descent, last = self._setup, self._network, len(steps) - 1

        @cache
        def sizes_at(index: int) -> tuple[float, float]:
            v = np.zeros(setup.y.shape, descent.dtype)
            v[chosen] = fit.coefficients[index].reshape(len(chosen), -1) / setup.scale
            zero = measure.zero_change(setup.network, descent.start)
            return self._sizes(products.transpose_times(descent.autodiff, zero, v))

        def why(index: int) -> Note | None:
            return _why_not_lazy(
                sizes_at(index), LATER, step=int(steps[index]), samples=len(chosen)
            )

        with numerics(setup.training):
            if len(chosen) == setup.examples:
                count = next(filter(why, range(len(steps))), len(steps))
            else:
                count = (
                    bisect_left(range(last), True, key=lambda i: bool(why(i)))
                    if why(last)
                    else len(steps)
                )
            if count < len(steps):
                return count, (why(count),)  # type: ignore[return-value]
            change = self._trial(chosen).train @ fit.coefficients[last]
            missed = sizes_at(last)[1] * np.linalg.norm(change) / len(chosen) ** 0.5
        is_rough = setup.objective.loss.is_squared_error and missed**2 > fit.test_error[last] / 10
        return count, (note("rough", ROUGH, missed=missed),) if is_rough else ()

    def predict(self, samples: int, steps: np.ndarray, agreement: float = AGREEMENT) -> Forecast:
        """The mean errors on the run's own test set. They are NaN where the network is not lazy."""
        setup, training = self._setup, self._setup.training
        is_random = samples < setup.examples or setup.batch < samples
        parts = [self._chosen(samples, draw) for draw in range(DRAWS if is_random else 1)]
        every = [self._twin.fit([self._trial(p)], draw, steps)[0] for draw, p in enumerate(parts)]
        if len(fits := [fit for fit in every if fit is not None]) < len(every):
            key = "relative_rate" if training.relative_rate else "learning_rate"
            why = note("diverges", DIVERGES, samples=samples, key=key, tails="")
            return Forecast.nothing(steps, why)
        count, notes = self._lazy_steps(parts[0], steps, fits[0])
        scores = np.array([(fit.test_error, fit.train_loss, fit.test_accuracy) for fit in fits])
        scores[:, :, count:] = np.nan
        (error, loss, accuracy), spread = scores.mean(axis=0), scores.std(axis=0, ddof=is_random)
        of_error, _, of_accuracy = spread / len(fits) ** 0.5
        step, lowest = (steps[np.nanargmin(error)], np.nanmin(error)) if count else (np.nan, np.nan)
        rest = of_error, spread[0], accuracy, of_accuracy
        return Forecast(error, loss, ~np.isnan(error), step, lowest, notes, *rest)
