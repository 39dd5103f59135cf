"""The prediction for one setting of a grid, at each width, number of examples and step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ntklab.checks import Refusal
from ntklab.config import Data, SweepConfig
from ntklab.data.population import MOST_POOLED, Population
from ntklab.data.sources import GivenData
from ntklab.data.sphere_task import Sphere
from ntklab.forecasts import formulas, requirements
from ntklab.forecasts.descent import WIDEST_BUILT
from ntklab.forecasts.forecaster import Forecast, Forecaster
from ntklab.forecasts.learner import MOST_SIMULATED, KernelLearner
from ntklab.forecasts.registry import forecaster_for
from ntklab.notes import merged_over_widths, note
from ntklab.runs.devices import find_hardware
from ntklab.runs.progress import Progress
from ntklab.studies.sweep import Sweep
from ntklab.training.plan import Plan

POOL = 750  # the points on which a formula measures a kernel, and the most examples that are tried
MOST_OTHER_ROWS = 2600  # the most rows, P · C, of a kernel of several outputs, unless P is `train`
STEPS_IN_A_DECADE = 7

# The variables by width, samples and step, with the attribute of a `Forecast` that each one holds.
BY_STEP = {
    "test_error": "test_error",
    "test_error_se": "standard_error",
    "train_loss": "train_loss",
    "simulated": "is_simulated",
}
FOR_CLASSES = {"test_accuracy": "test_accuracy", "test_accuracy_se": "accuracy_error"}


class Predicted(NamedTuple):
    """The results at one setting."""

    numbers: xr.Dataset
    notes: list[str]
    answer: str | None
    """What the target error takes, if there is one."""
    why_none: str | None
    """Why no network has a forecast for the config's own run; None if one has."""


class Prediction:
    """One config without a grid, with its data and the way to predict it.

    The constructor refuses a config that the theory does not describe. Its arguments are
    those of `Sweep`.

    Attributes:
        sweep: The sweep that is predicted. It may be a smaller one, if the formula needs no kernel.
        is_fine_tuning: Whether the model is pretrained. It then has one width, which means nothing.
        train: The config's number of training examples.
        widths: The config's widths; and ∞, if the model has a limit.
        most: The largest number of examples that is tried.
    """

    def __init__(
        self, config: SweepConfig, given: GivenData | None, opened: dict[Data, Population]
    ) -> None:
        self.config, built = config, replace(config, seeds=1, workers=1, executor="local")
        sizes = Sphere(config.data, 0).sweep_sizes()
        plan = Plan(config.model, config.training, config.widths[0], sizes)
        if has_spectrum := formulas.has_spectrum(plan, config.data):
            # Nothing larger than this is built, however large the config is.
            config.training.check_batch(plan.examples)
            widths, train = [min(config.widths[-1], WIDEST_BUILT)], min(plan.examples, MOST_POOLED)
            smaller = {"widths": widths, "data": {"train": train}, "training": {"batch_size": None}}
            built = built.with_values(smaller)
        (sweep,) = Sweep(built, given, find_hardware(built), opened).plains.values()
        batch = {"training": {"batch_size": config.training.batch_size}}
        self.sweep = sweep._replace(config=sweep.config.with_values(batch))
        first, population = self.sweep.setup(config.widths[0]), self.sweep.data.population
        plan = plan if has_spectrum else first
        self.forecaster_class, self.train = forecaster_for(plan), plan.examples
        self.points = population.pool(min(max(POOL, 3 * self.train), MOST_POOLED))
        self.cache: dict[Any, Any] = {}

        self.is_fine_tuning, self.has_classes = first.network.is_pretrained, first.has_classes
        if self.is_fine_tuning and config.data.resample:
            raise Refusal("a fine-tuning is predicted on one training set; leave out data.resample")
        self.widths = list(map(float, config.widths[: 1 if self.is_fine_tuning else None]))
        if config.model.scaling.unit_weights and not first.why_no_common_limit():
            self.widths.append(np.inf)
        self.forecasters = {width: self._forecaster(width) for width in self.widths}
        most = max(each.most_examples for each in self.forecasters.values())
        if self.train > most:
            raise Refusal(
                f"the theory cannot predict this run: nothing can check it beyond {most:,.0f} "
                "examples; lower data.train"
            )
        usual = min(POOL, population.most_to_try)
        if has_spectrum and most > MOST_SIMULATED:
            usual = max(100 * self.train, 10_000)
        self.most = max(int(min(usual, most)), self.train)
        self.last_step = min(each.last_step for each in self.forecasters.values())

    def _forecaster(self, width: float) -> Forecaster:
        is_infinite = bool(np.isinf(width))
        setup = self.sweep.setup(self.config.widths[0] if is_infinite else int(width))
        learner = KernelLearner(setup, self.sweep.data.population, is_infinite, shared_points=POOL)
        return self.forecaster_class(learner, self.points, setup.training.learning_rate, self.cache)

    def sizes(self) -> list[int]:
        """The numbers of examples to predict at: the config's, and log-spaced others around it."""
        train = self.train
        sizes = np.geomspace(min(train, max(train // 8, 10)), self.most, 7).round().astype(int)
        return np.unique(np.r_[train, sizes[abs(np.log(sizes / train)) > 0.2]]).tolist()

    def most_for(self, forecaster: Forecaster) -> int:
        """The largest number of examples that is tried at a forecaster's width."""
        if (coupled := forecaster.learner.coupled) == 1:
            return self.most
        return max(min(self.most, MOST_OTHER_ROWS // coupled), self.train)

    def by_size(self, forecaster: Forecaster, steps: np.ndarray) -> Iterator[tuple[int, Forecast]]:
        """Yield (number of examples, forecast) at one width, for each of `sizes`.

        Every forecast is NaN if the network is not lazy at the config's own number of examples.
        """
        doubt = forecaster.laziness(self.train, self.config.training.steps)
        most = self.most_for(forecaster)
        for samples in self.sizes():
            if doubt and doubt.kind == "not_lazy":
                yield samples, Forecast.nothing(steps, doubt)
                continue
            if samples > most:
                wording = "The kernel across outputs is too large to simulate past {most} examples."
                forecast = Forecast.nothing(steps, note("too_many_outputs", wording, most=most))
            else:
                forecast = forecaster.predict(samples, steps)
            if doubt and np.isfinite(forecast.test_error).any():
                forecast = replace(forecast, notes=(*forecast.notes, doubt))
            yield samples, forecast

    def steps(self) -> np.ndarray:
        """The steps to predict at: the config's checkpoints, and log-spaced others."""
        decades = np.arange(STEPS_IN_A_DECADE * np.log10(self.last_step)) / STEPS_IN_A_DECADE
        own = self.config.training.checkpoint_steps()
        return np.unique(np.r_[own, (10**decades).round(), self.last_step])

    def _dataset(self, forecasts: dict[float, dict[int, Forecast]]) -> xr.Dataset:
        """The numbers, from the forecasts by width and by number of examples."""
        rows, dims = [row.values() for row in forecasts.values()], ("width", "samples", "step")
        by_step = BY_STEP | (FOR_CLASSES if self.has_classes else {})
        arrays: dict[str, Any] = {
            name: (dims, [[each.by_step(part) for each in row] for row in rows])
            for name, part in by_step.items()
        }
        for name in "best_error", "best_step":
            arrays[name] = dims[:2], [[getattr(each, name) for each in row] for row in rows]
        axes = {"width": self.widths, "samples": self.sizes(), "step": self.steps().astype(int)}
        return xr.Dataset(arrays | {"examples": self.train}, axes)

    def _notes(self, forecasts: dict[float, dict[int, Forecast]]) -> list[str]:
        """One sentence for each kind of note. It quotes any numbers at the config's own P."""
        notes = [
            each.at({"width": width})
            for samples in sorted(self.sizes(), key=lambda size: size != self.train)
            for width, row in forecasts.items()
            for each in row[samples].notes
        ]
        if self.is_fine_tuning:
            return list({each.kind: each.text for each in reversed(notes)}.values())
        return merged_over_widths(notes)

    def _why_none(self, by_width: dict[float, Forecast]) -> str | None:
        """The reason, if no width has a forecast at the last step, or no network is lazy."""
        is_end = self.steps() == self.config.training.steps
        networks = [each for width, each in by_width.items() if np.isfinite(width)]
        is_blank = all(np.isnan(each.test_error[is_end]).all() for each in by_width.values())
        if is_blank or all(each.has_note("not_lazy") for each in networks):
            return " ".join(map(str, networks[-1].notes))
        return None

    def parts(self, target: float | None) -> int:
        """How often `predicted` advances its progress."""
        return len(self.widths) * (len(self.sizes()) + (1 if target else 0))

    def predicted(self, target: float | None, progress: Progress) -> Predicted:
        """Make all forecasts, and find what the `target` error takes. It can be called once."""
        forecasts, required = defaultdict[float, dict[int, Forecast]](dict), {}
        for width in self.widths:
            forecaster = self.forecasters.pop(width)  # so that its kernels are freed after use
            for samples, forecast in self.by_size(forecaster, self.steps()):
                forecasts[width][samples] = forecast
                progress.advance(1, 1)
            if target:
                most = self.most_for(forecaster)
                required[width] = requirements.to_reach(target, forecaster, forecasts[width], most)
                progress.advance(1, 1)
        self.cache.clear()
        numbers, answer = self._dataset(forecasts), None
        if target:
            numbers["samples_needed"] = "width", [each.samples for each in required.values()]
            numbers["steps_needed"] = "width", [each.steps for each in required.values()]
            answer = requirements.statement(
                target, required, self.last_step, not self.is_fine_tuning
            )
        why_none = self._why_none({width: row[self.train] for width, row in forecasts.items()})
        return Predicted(numbers, self._notes(forecasts), answer, why_none)
