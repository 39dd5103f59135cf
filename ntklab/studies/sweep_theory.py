"""The theory line that a sweep stores beside its measurements, for each width."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ntklab.config import Training
from ntklab.data.population import MOST_POOLED, Population
from ntklab.families.network import Params
from ntklab.forecasts.forecaster import Forecaster
from ntklab.forecasts.learner import KernelLearner
from ntklab.forecasts.registry import forecaster_for, why_no_forecast
from ntklab.training.descent import Descent
from ntklab.training.setup import Setup, numerics
from ntklab.variables import NamedArrays

# A sweep's variables, with the attribute of a `Forecast` that each one holds.
STORED = {
    "theory_test_error": "test_error",
    "theory_test_error_std": "spread",
    "theory_train_loss": "train_loss",
    "theory_simulated": "is_simulated",
}


@dataclass
class SweepTheory:
    """Predicts the sweeps on one population.

    Attributes:
        population: What their training sets are drawn from.
        lines: The results of `line`, by (model, width, training).
        caches: The `Forecaster.cache` that the widths share, for the last training that was asked.
    """

    population: Population
    lines: dict[Any, NamedArrays] = field(default_factory=dict)
    caches: dict[Training, dict[Any, Any]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Workers compute the kernels again, rather than each get a copy through the disk."""
        return vars(self) | {"caches": {}}

    def _forecaster(
        self, setup: Setup, start: Params, step: float | None, cache: Any
    ) -> Forecaster:
        """A cell's forecaster. Its pool has N or 3 P points, if that is more, up to MOST_POOLED."""
        size = min(max(setup.point_count, 3 * setup.examples), MOST_POOLED)
        learner = KernelLearner(setup, self.population, known_start=start)
        return forecaster_for(setup)(learner, self.population.pool(size), step, cache)

    def why_none(self, setup: Setup) -> str | None:
        """Why the cells of this setup get no theory line, as the end of a sentence; or None."""
        if reason := why_no_forecast(setup):
            return reason
        if setup.examples > (most := self._forecaster(setup, None, None, {}).most_examples):
            return f"it can be checked by simulation on at most {most:,.0f} examples"
        return None

    def line(self, descent: Descent) -> NamedArrays:
        """The predicted scores at a descent's width and checkpoints. Its first seed must be 0."""
        setup, training = descent.setup, descent.setup.training
        if training.center:  # then the theory is the same at any α
            training = replace(training, output_scale=1)
        if (key := (setup.model, setup.width, training)) not in self.lines:
            self.caches = {training: self.caches.get(training, {})}
            self.lines[key] = self._predicted(descent, self.caches[training])
        return self.lines[key]

    def _predicted(self, descent: Descent, cache: dict[Any, Any]) -> NamedArrays:
        setup, start = descent.setup, descent.start
        if len(descent.seeds) > 1:
            with numerics(setup.training):
                start = jax.tree.map(lambda leaf: leaf[:1], start)
        # Otherwise each network, or each training set, has a step of its own.
        is_shared = setup.limit and not self.population.data.resample
        step = float(descent.step_sizes[0]) if is_shared or setup.training.learning_rate else None
        steps = setup.training.checkpoint_steps().astype(float)
        forecast = self._forecaster(setup, start, step, cache).predict(setup.examples, steps)
        stored = STORED | ({"theory_test_accuracy": "test_accuracy"} if setup.task.classes else {})
        arrays: NamedArrays = {n: (("step",), forecast.by_step(part)) for n, part in stored.items()}
        notes = [asdict(each.at({"width": setup.width})) for each in forecast.notes]
        return arrays | {"_theory_notes": ((), np.array(json.dumps(notes, default=float)))}
