"""The prediction for one setting of a grid, at each width, number of examples and step.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes. The
linear twin is a network's linearization, trained by itself. Pilots are real networks that are
trained for a prediction, usually narrower than the one that is asked about. The twin's errors come
from a formula of the spectral theory, or from simulating descent under its kernel.

A *setting* is one combination of the config values that a sweep's grid varies. The *limit* is the
network at infinite width. A *target* is a test error for which the examples and steps are sought.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Int

from ntklab._util.checks import Refusal
from ntklab.config import SweepConfig
from ntklab.data.population import Population
from ntklab.data.sources import for_fine_tuning
from ntklab.execution import memory
from ntklab.execution.devices import Hardware
from ntklab.execution.progress import ProgressByParts
from ntklab.prediction import needed
from ntklab.prediction.dataset import Forecasts
from ntklab.prediction.needed import Requirement
from ntklab.prediction.routes import choice, costs
from ntklab.prediction.routes.pilots import Pilots
from ntklab.prediction.twin.forecaster import Forecast, Forecaster
from ntklab.prediction.twin.registry import forecaster_for, why_no_forecast
from ntklab.training.plan import MOST_SIMULATED, Plan
from ntklab.training.setup import Setup

STEPS_IN_A_DECADE = 7  # steps to predict at, evenly spaced on a log scale
LEAST_LOG_GAP = 0.3  # one of those is dropped if its logarithm is so near to that of a checkpoint
CHEAP_WIDTH = 256  # a wider model is tried for mistakes at the width of one of its pilots
MOST_SEARCHED = 750  # the search for a target goes up to so many examples,
TIMES_SEARCHED = 4  # or to so many times the config's own, if that is more
MOST_SEARCHED_ROWS = 2600  # a simulated twin's search stops at so many examples times outputs
SEARCHED_BY_FORMULA = 10_000  # a formula's goes this far, or to 100 times the config's own examples
# A GPU diagonalizes a kernel and descends under it, so it gets so many times the examples. The host
# still holds that kernel and scores the fits, which is what keeps the factor small.
GPU_REACH = 2
LONGER = 10  # for a target, pilots may train up to so many times training.steps
# A search ends once its two sizes are within these factors. Pilots are costly, and compile for each
# size, so theirs are only halved and doubled.
CLOSE_FOR_TWIN, CLOSE_FOR_NETWORK = 1.25, 2.2
WORK_OF_A_SEARCH = 6  # the progress expects so many times the work at the config's own size


class Predicted(NamedTuple):
    """The results at one setting."""

    numbers: xr.Dataset
    notes: list[str]
    answer: str | None
    """What the target error takes, if there is one."""


def _steps(own: Int[np.ndarray, " checkpoint"], last: int) -> Int[np.ndarray, " t"]:
    """The config's `own` checkpoints, the powers of ten up to `last`, and others in their gaps."""
    powers = np.arange(STEPS_IN_A_DECADE * np.log10(last)) / STEPS_IN_A_DECADE
    fixed, others = np.r_[own, 10 ** powers[::STEPS_IN_A_DECADE], last], (10**powers).round()
    gaps = abs(np.log(np.divide.outer(others, fixed[1:]))).min(axis=1)
    return np.unique(np.r_[fixed, others[gaps > LEAST_LOG_GAP]].round()).astype(int)


class Prediction:
    """One config without a grid, with its data and the ways to predict it.

    The constructor refuses a config that a sweep would refuse for anything but its size.

    Args:
        config: The sweep, with its code loaded.
        population: What its examples are drawn from.
        samples: The numbers of examples to predict at, besides the config's own.
        hardware: What the pilots are trained on.
        progress: The bar. It is told when each of the `parts` of the work begins.

    Attributes:
        plan: The config's run, at its first width.
        description: What the data is.
        sizes: The numbers of examples to predict at. The config's own is `plan.examples`.
        is_fine_tuning: Whether the model is pretrained.
        most_examples: The largest training set that the data allow.
        widths: The config's widths; and ∞, if the model is known to have a limit.
        why_no_twin: Why the linear twin has no forecast, as the end of a sentence; or None.
        forecasters: What predicts the linear twin at each width. Empty if nothing does.
        steps: The steps to predict at. The twin's may go beyond the training's.
    """

    def __init__(
        self,
        config: SweepConfig,
        population: Population,
        samples: Sequence[int],
        hardware: Hardware,
        progress: ProgressByParts,
    ) -> None:
        sizes, training = population.sweep_sizes(), replace(config.training, compare=True)
        training.check_batch(sizes.train)
        reach = GPU_REACH if hardware.platform == "gpu" else 1
        plan = Plan(
            config.model,
            training,
            config.widths[0],
            sizes,
            devices=config.devices_per_cell,
            reach=reach,
        )
        self.plan = plan
        self.is_fine_tuning = plan.network.is_pretrained
        if self.is_fine_tuning:
            config, population = for_fine_tuning(config, population)
            if config.data.resample:
                raise Refusal("a fine-tuning is predicted on one training set; omit data.resample")
        self.population, self.hardware, self.progress = population, hardware, progress
        self._pilots: dict[tuple[int, int], Pilots] = {}

        setup = self._setup_to_check()
        setup.check(config.widths[-1] if len(config.widths) > 1 else None)
        self.description = setup.task.description.replace(setup.sizes.words(), sizes.words())
        self.has_classes, self.sizes = setup.has_classes, sorted({plan.examples, *samples})
        self.most_examples = plan.examples if self.is_fine_tuning else population.most_trained
        if (most := self.most_examples) < self.sizes[-1]:
            raise Refusal(f"samples goes up to {self.sizes[-1]}; these data allow at most {most}")
        self.widths = [*map(float, config.widths), *[math.inf] * self._has_limit(setup)]

        left_out = None if config.training.compare else "training.compare is false"
        self.why_no_twin, cache = left_out or why_no_forecast(plan), dict[Any, Any]()
        # At infinite width the twin needs an analytic kernel, `network.limit`. A user's model that
        # ntklab has rescaled to muP or NTK scaling has none.
        with_twin = (
            []
            if self.why_no_twin
            else [w for w in self.widths if plan.network.limit or w < math.inf]
        )
        self.forecasters = {width: self._forecaster(width, cache) for width in with_twin}
        last = min((each.last_step for each in self.forecasters.values()), default=training.steps)
        self.steps = _steps(training.checkpoint_steps(), last)

    def _setup_to_check(self) -> Setup:
        """The run's setup; or a narrower and smaller one, if that one would be costly to check."""
        population, plan = self.population, self.plan
        if population.is_sphere and not self.is_fine_tuning:
            most = max(MOST_SIMULATED, plan.training.batch_size or 0)
            train, test = (min(count, most) for count in (plan.sizes.train, plan.sizes.test))
            population = replace(population, data=replace(population.data, train=train, test=test))
        task = population.sweep_task()
        if plan.width > CHEAP_WIDTH and not self.is_fine_tuning:
            samples, steps = 1, np.arange(2)  # these pilots only list widths, and are never trained
            pilots = Pilots(plan, population, samples, steps, self.hardware, self.progress)
            plan = replace(plan, width=max(pilots.widths_below(CHEAP_WIDTH), default=plan.width))
        return Setup.from_plan(plan, task)

    def _has_limit(self, setup: Setup) -> bool:
        """Whether the model is known to have a limit in its width, under this optimizer."""
        scaling = self.plan.model.scaling
        if scaling.is_rescaled or scaling.learns_features:  # a user's model that ntklab scales; muP
            return True
        # In the NTK parameterization, gradient descent tends to descent under the analytic kernel.
        has_kernel = scaling.unit_weights and not setup.why_no_common_limit()
        return has_kernel and self.plan.training.is_sgd

    def _forecaster(self, width: float, cache: dict[Any, Any]) -> Forecaster:
        def can_build(plan: Plan) -> bool:
            return memory.sweep_peak(plan, self.population.is_sphere).fits(self.hardware)

        plan = self.plan if math.isinf(width) else replace(self.plan, width=int(width))
        return forecaster_for(plan)(
            plan,
            self.population,
            is_infinite=math.isinf(width),
            learning_rate=plan.training.learning_rate,
            cache=cache,
            can_build=can_build,
        )

    def pilots(self, samples: int, last_step: int) -> Pilots:
        """The pilots on so many examples that stop at this step. All widths share them."""
        if (samples, last_step) not in self._pilots:
            self._pilots[samples, last_step] = Pilots(
                self.plan,
                self.population,
                samples,
                self.steps[self.steps <= last_step],
                self.hardware,
                self.progress,
            )
        return self._pilots[samples, last_step]

    def _options(self, pilots: Pilots, width: float) -> costs.Options:
        """Which pilots may be trained for an answer at this width, and at what cost."""
        if math.isinf(width):
            return costs.options_for_limit(pilots, widest=int(self.widths[-2]))
        return costs.options_for(pilots, int(width))

    def twin(self, width: float, samples: int, is_strict: bool = False) -> Forecast:
        """The linear twin's forecast at all `steps`.

        A formula's value is used if it is within 10% of a simulation; or with `is_strict`, only if
        it is within the simulation's noise.
        """
        if width not in self.forecasters:
            return Forecast.nothing(self.steps)
        return self.forecasters[width].predict(samples, self.steps.astype(float), is_strict)

    def network(self, width: float, samples: int, last_step: int, twin: Forecast) -> Forecast:
        """The network's forecast at the `steps` up to `last_step`, given its `twin`'s."""
        options = self._options(pilots := self.pilots(samples, last_step), width)
        return choice.network_forecast(pilots, width, options, twin.until(len(pilots.steps)))

    def parts(self, target: float | None) -> list[float]:
        """The expected operations in each part of `predicted`: a size and width, or a search."""
        by_size = {}
        for samples in self.sizes:
            pilots, begun, work = self.pilots(samples, self.plan.training.steps), set(), []
            for options in (self._options(pilots, width) for width in self.widths):
                # Widths whose first attempt takes the same pilots train them only once.
                is_new = (first := options.candidates[:1]) not in begun
                work.append(costs.SECOND + is_new * options.expected_work)
                begun.add(first)
            by_size[samples] = work
        # A search tries a few sizes, which tend to be larger than the config's.
        searches = [WORK_OF_A_SEARCH * work for work in by_size[self.plan.examples] if target]
        return [work for each in by_size.values() for work in each] + searches

    @property
    def _most_searched(self) -> int:
        """The largest training set that the search for a target usually tries.

        The population's `most_to_try` is the largest that leaves it enough rows to test on.
        """
        usual = max(MOST_SEARCHED, TIMES_SEARCHED * self.plan.examples)
        return int(max(min(usual, self.population.most_to_try, self.most_examples), *self.sizes))

    def _twin_needs(self, width: float, target: float) -> Requirement:
        """What the linear twin of this width needs, to reach the `target` error."""
        if (forecaster := self.forecasters.get(width)) is None:
            return Requirement()
        own, most = self.plan.examples, self._most_searched
        # Only a formula serves more examples than can be simulated.
        if forecaster.most_examples > max(self.plan.reach * MOST_SIMULATED, own):
            most = int(min(max(100 * own, SEARCHED_BY_FORMULA), forecaster.most_examples))
        elif math.isfinite(width):
            most = min(most, max(MOST_SEARCHED_ROWS // self.plan.outputs, own))
        twin = partial(self.twin, width, is_strict=True)
        return needed.requirement(twin, self.steps, target, own, most, CLOSE_FOR_TWIN)

    def _network_needs(
        self, width: float, target: float, twin: Requirement, last_step: int
    ) -> Requirement:
        """What the network needs within so many steps. The search begins near its `twin`'s need."""
        self.progress.next_part()
        own, guess = self.plan.examples, np.nan_to_num(twin.samples, nan=self.plan.examples)
        beyond_twin = min(2 * guess, self.population.most_to_try, self.most_examples)
        most = int(max(self._most_searched, beyond_twin))
        # The sizes are the config's own times powers of two, so that widths share their pilots.
        first = int(np.clip(round(own * 2.0 ** round(math.log2(guess / own))), 1, most))

        def network(samples: int) -> Forecast:
            of_twin = self.twin(width, samples, is_strict=True)
            return self.network(width, samples, last_step, of_twin)

        steps = self.steps[self.steps <= last_step]
        return needed.requirement(network, steps, target, first, most, CLOSE_FOR_NETWORK)

    def _for_target(self, target: float) -> tuple[dict[str, Any], str]:
        """The variables that say what the `target` error takes, and a sentence that says so."""
        steps = self.plan.training.steps
        twins = {w: self._twin_needs(w, target) for w in self.widths}
        # The networks get twice the steps of the slowest twin, between `steps` and LONGER times it.
        wanted = 2 * np.nanmax([0, *(each.steps for each in twins.values())])
        last = int(self.steps[self.steps <= np.clip(wanted, steps, LONGER * steps)][-1])
        networks = {w: self._network_needs(w, target, twins[w], last) for w in self.widths}
        sentence = needed.statement(
            target, networks, twins, last, has_width=not self.is_fine_tuning
        )
        return needed.variables_of(networks, twins), sentence

    def predicted(self, target: float | None) -> Predicted:
        """Make all forecasts, and find what the `target` error takes. It can be called once."""
        training = self.plan.training
        found = Forecasts(self.widths, self.sizes, self.steps, self.has_classes)
        for samples in self.sizes:
            for width in self.widths:
                self.progress.next_part()
                twin = found.twins[width, samples] = self.twin(width, samples)
                found.networks[width, samples] = self.network(width, samples, training.steps, twin)
        numbers, answer = found.dataset().assign(examples=self.plan.examples), None
        if target:
            variables, answer = self._for_target(target)
            numbers = numbers.assign(variables)
        notes = found.notes(has_width=not self.is_fine_tuning)
        if self.why_no_twin:
            notes.append(f"The linear twin has no forecast: {self.why_no_twin}.")
        for pilots in self._pilots.values():
            pilots.forget()
        self.forecasters, self._pilots = {}, {}  # to free their kernels
        return Predicted(numbers, notes, answer)
