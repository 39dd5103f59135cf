"""From the forecasts of one setting to the dataset and the notes that `predict` returns.

A setting is one choice of model, data and training. A `Forecast` holds the expected test error,
training loss and accuracy by step, for one width and number of examples; `best` indexes the step of
lowest test error. The linear twin is a network's linearization, trained by itself. A route says
what gave a number: "formula", a "kernel" simulation, the "trained" network, or "pilots", which are
real networks, usually narrower, that are trained for the prediction.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Int

from ntklab._util.notes import Note, merged_over_widths, note
from ntklab.prediction.simulation import ACCURACY, TEST_ERROR, TRAIN_LOSS
from ntklab.prediction.twin.forecaster import Forecast

SETTLED = 0.03  # an error that fell by less than this share in the later half of training
STILL_FALLING = (
    "The network's error on {samples} examples is still falling at step {step:,}, so it has no "
    "best_error. To find that, raise training.steps. linear_best_error is its twin's, which no "
    "network has checked."
)


@dataclass(frozen=True)
class Forecasts:
    """The forecasts of the networks and of their linear twins, by (width, number of examples).

    Attributes:
        widths: Those widths.
        sizes: Those numbers of examples.
        steps: The twins' steps. A network has only those up to the end of its training.
        has_classes: Whether there is an accuracy.
    """

    widths: list[float]
    sizes: list[int]
    steps: Int[np.ndarray, " t"]
    has_classes: bool
    networks: dict[tuple[float, int], Forecast] = field(default_factory=dict)
    twins: dict[tuple[float, int], Forecast] = field(default_factory=dict)

    def _has_best(self, network: Forecast) -> bool:
        """Whether the network's best step is known: it lies in no gap, nor beyond the training."""
        errors, steps = network.test_error, self.steps[: len(network.test_error)]
        if np.isnan(errors[max(network.best - 1, 1) :]).any() or np.isnan(errors[1:]).all():
            return False
        if len(steps) == len(self.steps):  # nothing looks further than the training
            return True
        earlier = np.nanmin(errors[steps <= steps[-1] / 2], initial=np.inf)
        return bool(errors[network.best] >= (1 - SETTLED) * earlier)

    def _variables(self, forecast: Forecast, has_best: bool) -> dict[str, Any]:
        """The variables that a network and a twin both have."""
        (mean, error), best = forecast.padded(len(self.steps)).scores, forecast.best
        scores = {"test_error": TEST_ERROR, "train_loss": TRAIN_LOSS}
        scores |= {"test_accuracy": ACCURACY} if self.has_classes else {}
        values: dict[str, Any] = {}
        for name, score in scores.items():
            values |= {name: mean[score], f"{name}_se": error[score]}
        at_best = mean[TEST_ERROR, best], error[TEST_ERROR, best], self.steps[best]
        names = "best_error", "best_error_se", "best_step"
        return values | dict(zip(names, np.where(has_best, at_best, np.nan), strict=True))

    def dataset(self) -> xr.Dataset:
        """The numbers by width, samples and step."""
        columns = defaultdict[str, list](list)
        for place in product(self.widths, self.sizes):
            network, twin = self.networks[place], self.twins[place]
            values = self._variables(network, self._has_best(network))
            values["route"] = network.padded(len(self.steps)).routes.astype("U7")
            values["widest_pilot"] = network.widest_pilot
            of_twin = self._variables(twin, has_best=not np.isnan(twin.test_error[1:]).all())
            values |= {f"linear_{name}": value for name, value in of_twin.items()}
            values["simulated"] = twin.routes == "kernel"
            for name, value in values.items():
                columns[name].append(value)
        axes, arrays = {"width": self.widths, "samples": self.sizes, "step": self.steps}, {}
        for name, column in columns.items():
            array = np.reshape(column, (len(self.widths), len(self.sizes), *np.shape(column[0])))
            arrays[name] = list(axes)[: array.ndim], array
        return xr.Dataset(arrays, axes)

    def notes(self, has_width: bool) -> list[str]:
        """One sentence for each kind of note at each number of examples."""
        by_size = defaultdict[int, list[Note]](list)
        for (width, samples), network in self.networks.items():
            notes = [*network.notes, *self.twins[width, samples].notes]
            if not (np.isnan(network.test_error).any() or self._has_best(network)):
                last = self.steps[len(network.test_error) - 1]
                notes.append(note("still_falling", STILL_FALLING, samples=samples, step=last))
            by_size[samples] += [each.at({"width": width}) for each in notes]
        texts = []
        for notes in by_size.values():
            texts += merged_over_widths(notes) if has_width else [each.text for each in notes]
        return list(dict.fromkeys(texts))
