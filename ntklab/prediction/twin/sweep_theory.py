"""The theory's forecast that a sweep stores beside its measurements, for each width.

The forecast is the predicted errors, by step, of a network's linear twin: its linearization,
trained by itself. A `Setup` is one network's model, width and training settings, with its data. A
`Plan` is the same with only the data's sizes.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ntklab.config import Training
from ntklab.config.variables import NamedArrays
from ntklab.data.population import Population
from ntklab.prediction.simulation import ACCURACY, TRAIN_LOSS
from ntklab.prediction.twin.registry import forecaster_for, why_no_forecast
from ntklab.training.plan import Plan
from ntklab.training.setup import Setup


@dataclass
class SweepTheory:
    """Predicts the linear twins of the sweeps on one population.

    Attributes:
        population: What their training sets are drawn from.
        forecasts: The results of `forecast`, by all that decides them.
        caches: The `Forecaster.cache` that the widths share, for the last training that was asked.
    """

    population: Population
    forecasts: dict[Any, NamedArrays] = field(default_factory=dict)
    caches: dict[Training, dict[Any, Any]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Workers compute the kernels again, rather than each get a copy through the disk."""
        return vars(self) | {"caches": {}}

    def why_none(self, plan: Plan) -> str | None:
        """Why this plan gets no forecast, as the end of a sentence; or None."""
        if reason := why_no_forecast(plan):
            return reason
        if plan.examples > (most := forecaster_for(plan)(plan, self.population).most_examples):
            return f"it can be checked by simulation on at most {most:,.0f} examples"
        return None

    def forecast(self, setup: Setup, rate: float) -> NamedArrays:
        """The predicted scores at the setup's width and checkpoints, for the learning rate η."""
        kind = forecaster_for(setup)
        training = kind.deciding_training(setup.training)
        # Otherwise each network, or each training set, has a learning rate of its own.
        is_shared = setup.network.limit and not self.population.data.resample
        rate_of_all = rate if is_shared or training.learning_rate else None
        if (key := (setup.model, setup.width, training, rate_of_all)) in self.forecasts:
            return self.forecasts[key]
        self.caches = caches = {training: self.caches.get(training, {})}
        forecaster = kind(setup, self.population, learning_rate=rate_of_all, cache=caches[training])
        forecast = forecaster.predict(setup.examples, training.checkpoint_steps().astype(float))
        by_step = {
            "theory_test_error": forecast.test_error,
            "theory_test_error_std": forecast.spread + 0 * forecast.test_error,
            "theory_train_loss": forecast.scores.mean[TRAIN_LOSS],
            "theory_simulated": forecast.routes == "kernel",
        }
        if setup.task.classes:
            by_step["theory_test_accuracy"] = forecast.scores.mean[ACCURACY]
        notes = [asdict(each.at({"width": setup.width})) for each in forecast.notes]
        arrays: NamedArrays = {name: (("step",), values) for name, values in by_step.items()}
        arrays["_theory_notes"] = (), np.array(json.dumps(notes, default=float))
        return self.forecasts.setdefault(key, arrays)
