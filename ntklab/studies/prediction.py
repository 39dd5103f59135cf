"""What a sweep would give, from the theory and a simulation of the kernel learner."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ntklab import checks, variables
from ntklab.checks import Refusal
from ntklab.config import SweepConfig
from ntklab.data.population import MOST_POOLED
from ntklab.data.sources import GivenData, with_given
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


class Prediction:
    """One config, with its data and the way to predict it.

    Attributes:
        sweep: The sweep that is predicted. It may be a smaller one, if the formula needs no kernel.
        train: The config's number of training examples.
        widths: The config's widths; and ∞, if the model has a limit.
        most: The largest number of examples that is tried.
    """

    def __init__(self, config: SweepConfig, given: GivenData | None) -> None:
        if config.grid or config.scales:
            raise Refusal(
                "predict takes one setting, and no grid or scales; predict each by itself"
            )
        self.config, built = config, replace(config, seeds=1, workers=1, executor="local")
        sizes = Sphere(config.data, 0).sweep_sizes()
        plan = Plan(config.model, config.training, config.widths[0], sizes)
        if has_spectrum := formulas.has_spectrum(plan, config.data):
            # Nothing larger than this is built, however large the config is.
            config.training.check_batch(plan.examples)
            widths, train = [min(config.widths[-1], WIDEST_BUILT)], min(plan.examples, MOST_POOLED)
            smaller = {"widths": widths, "data": {"train": train}, "training": {"batch_size": None}}
            built = built.with_values(smaller)
        (self.sweep,) = Sweep(built, given, find_hardware(built)).plains.values()
        first, population = self.sweep.setup(config.widths[0]), self.sweep.data.population
        plan = plan if has_spectrum else first
        self.forecaster_class, self.train = forecaster_for(plan), plan.examples
        self.points = population.pool(min(max(POOL, 3 * self.train), MOST_POOLED))
        self.cache: dict[Any, float] = {}

        self.widths = list(map(float, config.widths))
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
            yield samples, replace(forecast, notes=(*forecast.notes, doubt)) if doubt else forecast


def _dataset(
    prediction: Prediction, forecasts: dict[float, dict[int, Forecast]], steps: np.ndarray
) -> xr.Dataset:
    """The result of `predict`, from the forecasts by width and by number of examples."""

    def array(name: str) -> np.ndarray:
        return np.array([[getattr(f, name) for f in row.values()] for row in forecasts.values()])

    # Of each kind of note, the one at the config's P comes first, so its numbers are quoted.
    notes = [
        each.at({"width": width})
        for samples in sorted(prediction.sizes(), key=lambda size: size != prediction.train)
        for width, row in forecasts.items()
        for each in row[samples].notes
    ]
    dims = ("width", "samples", "step")
    return xr.Dataset(
        {
            "test_error": (dims, array("test_error")),
            "train_loss": (dims, array("train_loss")),
            "simulated": (dims, array("is_simulated")),
            "best_error": (dims[:2], array("best_error")),
            "best_step": (dims[:2], array("best_step")),
        },
        {"width": list(forecasts), "samples": prediction.sizes(), "step": steps.astype(int)},
        {
            "kind": "prediction",
            "train": prediction.train,
            "data": prediction.sweep.data.task.description,
            "config": json.dumps(prediction.config.record()),
            "theory_notes": json.dumps(merged_over_widths(notes)),
        },
    )


def _check_has_answer(by_width: dict[float, Forecast], is_last_step: np.ndarray) -> None:
    """Refuse a config for which no width has a forecast, or no network is lazy."""
    networks = [each for width, each in by_width.items() if np.isfinite(width)]
    is_blank = all(np.isnan(each.test_error[is_last_step]).all() for each in by_width.values())
    if is_blank or all(each.has_note("not_lazy") for each in networks):
        reasons = " ".join(map(str, networks[-1].notes))
        raise Refusal(f"the theory cannot predict this run. {reasons}")


def predict(
    config: SweepConfig,
    target_error: float | None = None,
    *,
    data: GivenData | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """The mean errors over training sets of a sweep's linear twins, without training a network.

    Each number is the theory's formula where a simulation of the kernel learner agrees with it, and
    the simulation's where it does not. It is NaN where neither can be had, as where the step
    diverges or the network is not lazy; the attribute `theory_notes` then says why.

    Args:
        config: The sweep.
        target_error: Also find how many examples and steps each width needs for this test error.
        data: Arrays (x, y), or a `Task`, in place of `config.data.source`.
        progress: Its `advance` is called after each width and number of examples.

    Returns:
        `test_error`, `train_loss` and `simulated` by width, samples and step, where width ∞ is the
        limit; and `best_error` and `best_step`, for a stop at the best time within a million steps.
        With a `target_error` also `samples_needed` and `steps_needed` by width, and the attribute
        `answer`.

    >>> forecast = predict(SweepConfig(widths=(32,), data={"dim": 20}, model={"depth": 1}))
    >>> round(forecast.test_error.sel(width=np.inf, samples=16, step=300).item(), 1)
    0.9
    """
    error = checks.optional(checks.positive)("target_error", target_error)
    config, progress = checks.instance("config", config, SweepConfig), progress or Progress()
    prediction = Prediction(replace(config, data=with_given(config.data, data)), data)
    for each in prediction.sweep.data.population.notes:
        checks.warn(each.text)
    total = config.training.steps
    log_spaced = np.geomspace(1, max(10**6, total), 43).round()
    steps = np.unique(np.r_[config.training.checkpoint_steps(), log_spaced])
    parts = len(prediction.widths) * (len(prediction.sizes()) + (1 if error else 0))
    progress.begin(parts, parts)
    forecasts, required = defaultdict[float, dict[int, Forecast]](dict), {}
    for width in prediction.widths:
        forecaster = prediction.forecasters.pop(width)  # so that its kernels are freed after use
        for samples, forecast in prediction.by_size(forecaster, steps):
            forecasts[width][samples] = forecast
            progress.advance(1, 1)
        if error is not None:
            most = prediction.most_for(forecaster)
            required[width] = requirements.to_reach(error, forecaster, forecasts[width], most)
            progress.advance(1, 1)
    _check_has_answer({w: row[prediction.train] for w, row in forecasts.items()}, steps == total)
    result = _dataset(prediction, forecasts, steps)
    if error is not None:
        result["samples_needed"] = "width", [each.samples for each in required.values()]
        result["steps_needed"] = "width", [each.steps for each in required.values()]
        result.attrs["answer"] = requirements.statement(error, required, 1)
    return variables.describe(result)
