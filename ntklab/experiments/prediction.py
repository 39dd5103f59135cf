"""What a sweep would give, from the theory and a simulation of the kernel learner."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ntklab import checks, variables
from ntklab.checks import Refusal
from ntklab.data import sources
from ntklab.experiments import curve_theory
from ntklab.experiments.config import SweepConfig, to_record
from ntklab.experiments.sweep import Sweep
from ntklab.forecasts import formulas, needs, training
from ntklab.forecasts.learner import MOST_EXAMPLES, KernelLearner
from ntklab.forecasts.needs import LONGEST
from ntklab.forecasts.training import Forecast, Forecaster
from ntklab.runs.devices import find_hardware
from ntklab.runs.progress import Progress
from ntklab.training.setup import Setup

POOL = 750  # points on which a formula measures a kernel, and the most examples that are tried
MOST_ROWS = 2600  # P · C, of a network's kernel at sizes other than the config's


class Prediction:
    """One config's forecasters, by width. Width ∞ is the limit."""

    def __init__(self, config: SweepConfig, given: sources.Given | None) -> None:
        if config.grid or config.scales:
            raise Refusal(
                "predict takes one setting, and no grid or scales; predict each by itself"
            )
        self.config = config
        built = replace(config, seeds=1, workers=1, executor="local")
        is_exact = formulas.has_spectrum(config.model, config.training, config.data)
        if is_exact:  # nothing larger than this is built, however large the config is
            self.train, _ = sources.sizes(config.data, None)
            self._check_describes()
            built = replace(
                built,
                widths=(min(config.widths[-1], training.WIDEST),),
                data=replace(config.data, train=min(self.train, formulas.MOST_POOLED)),
                training=replace(config.training, batch_size=None),
            )
        (plain,) = Sweep(built, given, find_hardware(built)).plains.values()
        self.train = self.train if is_exact else len(plain.drawn.task.x)
        self._check_describes()
        first, population = plain.setup(config.widths[0]), plain.drawn.population
        self.description = first.task.description
        self.cautions = plain.drawn.notes
        points = population.pool(min(max(POOL, 3 * self.train), formulas.MOST_POOLED)).task
        tops: dict[Any, float] = {}

        def forecaster(setup: Setup, is_infinite: bool) -> Forecaster:
            learner = KernelLearner(setup, population, is_infinite, shared_points=POOL)
            return Forecaster(learner, points, config.training.learning_rate, tops)

        self.forecasters = {float(w): forecaster(plain.setup(w), False) for w in config.widths}
        if config.model.scaling.unit_weights and not curve_theory.missing_limit(first):
            self.forecasters[np.inf] = forecaster(first, True)
        most = max(each.most_examples for each in self.forecasters.values())
        if self.train > most:
            raise Refusal(
                f"the theory cannot predict this run: nothing can check it beyond {most:,.0f} "
                "examples; lower data.train"
            )
        usual = min(POOL, population.most_to_try)
        if is_exact and most > MOST_EXAMPLES:
            usual = max(100 * self.train, 10_000)
        self.most = max(int(min(usual, most)), self.train)

    def _check_describes(self) -> None:
        config = self.config
        if reason := training.obstacle(config.model, config.training, self.train):
            raise Refusal(f"the theory cannot predict this run: {reason}")

    def sizes(self) -> list[int]:
        """The config's number of examples, and others around it."""
        train = self.train
        sizes = np.geomspace(min(train, max(train // 8, 10)), self.most, 7).round().astype(int)
        return np.unique(np.r_[train, sizes[abs(np.log(sizes / train)) > 0.2]]).tolist()

    def most_at(self, width: float) -> int:
        """The largest size that is tried at this width."""
        coupled = self.forecasters[width].learner.coupled
        return self.most if coupled == 1 else max(min(self.most, MOST_ROWS // coupled), self.train)

    def at(self, width: float, samples: int, steps: np.ndarray) -> Forecast:
        if samples > (most := self.most_at(width)):
            why = f"The kernel across outputs is too large to simulate beyond {most} examples."
            return Forecast.nothing(steps, why)
        return self.forecasters[width].forecast(samples, steps)


def _dataset(
    prediction: Prediction, found: dict[float, dict[int, Forecast]], steps: np.ndarray
) -> xr.Dataset:
    def array(name: str) -> np.ndarray:
        return np.array([[getattr(each, name) for each in row.values()] for row in found.values()])

    dims = ("width", "samples", "step")
    # Of each kind of note, the one for the config's own size comes first, and is the one shown.
    notes = [
        f"{width:g}: {note}"
        for is_own in (True, False)
        for width, row in found.items()
        for samples, each in row.items()
        for note in each.notes
        if (samples == prediction.train) == is_own
    ]
    return xr.Dataset(
        {
            "test_error": (dims, array("test_error")),
            "train_loss": (dims, array("train_loss")),
            "simulated": (dims, array("is_simulated")),
            "best_error": (dims[:2], array("best_error")),
            "best_step": (dims[:2], array("best_step")),
        },
        {"width": list(found), "samples": prediction.sizes(), "step": steps.astype(int)},
        {
            "kind": "prediction",
            "train": prediction.train,
            "data": prediction.description,
            "config": json.dumps(to_record(prediction.config)),
            "theory_notes": json.dumps(list(dict.fromkeys(notes))),
        },
    )


def _at_width(
    prediction: Prediction, width: float, steps: np.ndarray, progress: Progress
) -> dict[int, Forecast]:
    """The forecasts by size. They are blank if the network is not lazy in the config's run."""
    forecaster, total, found = prediction.forecasters[width], prediction.config.training.steps, {}
    is_lazy, doubt = forecaster.laziness(prediction.train, total)
    for samples in prediction.sizes():
        if is_lazy:
            each = prediction.at(width, samples, steps)
            found[samples] = replace(each, notes=(*each.notes, *filter(None, [doubt])))
        else:
            found[samples] = Forecast.nothing(steps, doubt, is_lazy=False)
        progress.advance(1, 1)
    return found


def _check_has_answer(own: dict[float, Forecast], is_last_step: np.ndarray) -> None:
    """Refuse a config for which no width has a forecast, or no network is lazy."""
    networks = [each for width, each in own.items() if np.isfinite(width)]
    is_blank = all(np.isnan(each.test_error[is_last_step]).all() for each in own.values())
    if is_blank or not any(each.is_lazy for each in networks):
        raise Refusal(f"the theory cannot predict this run. {' '.join(networks[-1].notes)}")


def predict(
    config: SweepConfig,
    target_error: float | None = None,
    *,
    data: sources.Given | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """The mean errors over training sets of a sweep's linear twins, without training a network.

    Each number is the theory's formula where a simulation of the kernel learner agrees with it, and
    the simulation's where it does not. It is NaN where neither can be had, as where the step
    diverges or the network is not lazy; the attribute `theory_notes` then says why.

    Args:
        config: The sweep.
        target_error: Also find how many examples and steps each width needs to reach this.
        data: Arrays (x, y), or a `Task`, in place of `config.data.source`.
        progress: Hears of each width and size as it is done.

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
    if data is not None:
        config = replace(config, data=replace(config.data, source=sources.source_name(data)))
    prediction, total = Prediction(config, data), config.training.steps
    for note in prediction.cautions:
        checks.caution(note)
    widths, sizes = list(prediction.forecasters), prediction.sizes()
    steps = np.unique(
        np.r_[config.training.checkpoint_steps(), np.geomspace(1, max(LONGEST, total), 43).round()]
    )
    parts = len(widths) * (len(sizes) + bool(error))
    progress.begin(parts, parts)
    found, needed = {}, {}
    for width, forecaster in prediction.forecasters.items():
        found[width] = _at_width(prediction, width, steps, progress)
        if error is not None:
            needed[width] = needs.to_reach(
                error, forecaster, found[width], prediction.most_at(width)
            )
            progress.advance(1, 1)
        forecaster.forget()
    _check_has_answer({w: row[prediction.train] for w, row in found.items()}, steps == total)
    forecast = _dataset(prediction, found, steps)
    if error is not None:
        forecast["samples_needed"] = "width", [each.samples for each in needed.values()]
        forecast["steps_needed"] = "width", [each.steps for each in needed.values()]
        forecast.attrs["answer"] = needs.statement(error, needed)
    return variables.describe(forecast)  # type: ignore[no-any-return]
