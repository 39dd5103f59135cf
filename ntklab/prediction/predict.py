"""The public `predict`: what a sweep would give, at every setting of its grid.

A sweep trains a model at several widths. Its *grid* varies other keys of the config, and a
*setting* is one combination of their values. The linear twin is a network's linearization, trained
by itself.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace

import jax
import xarray as xr

from ntklab._util import checks, references
from ntklab._util.checks import Refusal
from ntklab._util.notes import Setting, setting_words
from ntklab.analysis.claims.settings import best_settings
from ntklab.config import Data, SweepConfig, grid, variables
from ntklab.data.population import Population
from ntklab.data.sources import GivenData, population_of, with_given
from ntklab.execution.devices import find_devices, find_hardware
from ntklab.execution.progress import Progress, ProgressByParts
from ntklab.prediction.routes.costs import MINUTE
from ntklab.prediction.setting import Predicted, Prediction

TEXTS = ("route", "samples_needed_route")  # the variables that name a route


def _joined(parts: list[xr.Dataset], axes: dict[str, grid.Axis]) -> xr.Dataset:
    """The settings' datasets as one, with a dimension for each axis of the grid.

    A setting has NaN at the widths, numbers of examples and steps that only others have.
    """
    for name, axis in reversed(axes.items()):
        along, count = xr.DataArray(list(axis.values), dims=name, name=name), len(axis.values)
        rows = [parts[first : first + count] for first in range(0, len(parts), count)]
        blank = {"simulated": False} | dict.fromkeys(TEXTS, "none")
        parts = [xr.concat(row, along, "all", join="outer", fill_value=blank) for row in rows]
    return parts[0]


def _with_setting(text: str, setting: Setting, lacking: list[Setting]) -> str:
    """Prefix `text` with the fewest values of `setting` that no setting in `lacking` matches."""
    for count in range(len(setting) + 1):
        for names in itertools.combinations(setting, count):
            if not any(all(other[name] == setting[name] for name in names) for other in lacking):
                where = setting_words({name: setting[name] for name in names})
                return f"With {where}. {text}" if names else text
    raise AssertionError("two settings of a grid are the same")


def _placed(texts: list[list[str]], settings: list[Setting]) -> list[str]:
    """Merge the settings' sentences. A sentence that is not common to all names its settings."""
    pairs, placed = list(zip(settings, texts, strict=True)), []
    for setting, own in pairs:
        for text in own:
            lacking = [other for other, theirs in pairs if text not in theirs]
            placed.append(_with_setting(text, setting, lacking))
    return list(dict.fromkeys(placed))


def predict(
    config: SweepConfig,
    target_error: float | None = None,
    *,
    samples: Sequence[int] | None = None,
    data: GivenData | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """The mean errors over training sets of a sweep's networks, from narrower networks.

    Each number is about the network itself, lazy or rich, and real networks have checked it. Its
    `route` says how:

    - "formula" or "kernel": the linear twin's error, from the theory or from a simulation of its
      kernel. Narrow networks, the pilots, have confirmed that the network follows its twin.
    - "pilots": the law a + b / width, fitted to narrower networks.
    - "trained": the mean over networks of the width itself.
    - "none": nothing could be confirmed, and the number is NaN. The attribute `theory_notes` says
      what would give one.

    The twin's own forecast, which nothing need have confirmed, has names that begin with `linear_`.
    It exists for sgd outside muP, and can look further ahead than the networks were trained.

    A `Pretrained` is predicted on the config's own training and test sets, as far as real steps can
    be afforded. Its dimension `width` has one entry, which means nothing.

    Args:
        config: The sweep. The axes of its grid become dimensions of the result.
        target_error: Also find how many examples and steps each width needs for this test error.
        samples: Numbers of training examples to predict at, besides the config's own.
        data: Arrays (x, y), or a `Task`, in place of `config.data.source`.
        progress: It is told what the data is and whether the work is long, and is then advanced.

    Returns:
        `test_error`, `train_loss` and, for classes, `test_accuracy`, by width, samples and step.
        Each has a standard error, such as `test_error_se`. Width ∞ is the limit, and `examples` is
        the config's own number of samples. `widest_pilot` is the widest network that was trained
        for a number. `best_error` and `best_step` are for a stop at the best time. With a
        `target_error` also `samples_needed` and `steps_needed` by width, and the attribute
        `answer`. With a grid, the attribute `best_setting` says which setting has the lowest error,
        or that this cannot be told.

    >>> config = SweepConfig(widths=(16,), training={"optimizer": "adam", "steps": 10})
    >>> end = predict(config).sel(width=16, samples=16, step=10)
    >>> end.route.item(), round(end.test_error.item(), 1)
    ('trained', 0.8)
    """
    target = checks.optional(checks.positive)("target_error", target_error)
    asked = checks.axis(checks.whole, least=0)("samples", () if samples is None else samples)
    config, progress = checks.instance("config", config, SweepConfig), progress or Progress()
    if config.scales:
        raise Refusal("predict takes no scales; give it a grid over training.output_scale instead")
    if config.executor != "local":
        progress.say("predict trains its pilots on this machine, whatever the executor is.")
    config = replace(config, data=with_given(config.data, data), workers=1, executor="local")
    grid.check_axes(config, has_given_data=data is not None)
    with jax.default_device(find_devices(config.device, config.devices_per_cell)[0]):
        settings, predictions = _prepared(config, asked, data, parts := ProgressByParts(progress))
        description = _introduce(settings, predictions, target, parts)
        results = [each.predicted(target) for each in predictions]
    parts.next_part()
    _check_has_answer(results, settings)

    result = _joined([each.numbers for each in results], grid.axes_of(config))
    result.attrs = {
        "kind": "fine-tuning prediction" if predictions[0].is_fine_tuning else "prediction",
        "data": description,
        "config": json.dumps(config.record()),
        "theory_notes": json.dumps(_placed([each.notes for each in results], settings)),
    }
    if target:
        answers = [[each.answer or ""] for each in results]
        result.attrs["answer"] = "\n".join(_placed(answers, settings))
    if sentences := best_settings(result):
        result.attrs["best_setting"] = "\n".join(sentences)
    return variables.describe(result)


def _prepared(
    config: SweepConfig, samples: Sequence[int], given: GivenData | None, parts: ProgressByParts
) -> tuple[list[Setting], list[Prediction]]:
    """The settings of the grid, and the checked prediction of each. Nothing is trained yet."""
    hardware, loader, opened = find_hardware(config), references.Loader(), dict[Data, Population]()
    settings, predictions = [], []
    for setting, plain in grid.settings(config):
        with grid.refusals_at(setting):
            if plain.data not in opened:
                opened[plain.data] = population_of(plain.data, 0, given)
            population = replace(opened[plain.data], base_seed=plain.base_seed)
            plain = plain.loaded(loader)
            predictions.append(Prediction(plain, population, samples, hardware, parts))
        settings.append(setting)
    if len({each.is_fine_tuning for each in predictions}) > 1:
        raise Refusal("some of these models are pretrained, and some not; predict them apart")
    return settings, predictions


def _introduce(
    settings: list[Setting],
    predictions: list[Prediction],
    target: float | None,
    parts: ProgressByParts,
) -> str:
    """Say what the data is, and whether the work is long. Return that description of the data."""
    description = " ".join(_placed([[each.description] for each in predictions], settings))
    parts.say(f"Data: {description}")
    for text in dict.fromkeys(n.text for each in predictions for n in each.population.notes):
        checks.warn(text)
    work = [part for each in predictions for part in each.parts(target)]
    if (minutes := sum(work) / MINUTE) > 1.5:
        parts.say(f"This is some {minutes:.0f} minutes of work for two CPU cores.")
    parts.begin(work)
    return description


def _check_has_answer(results: list[Predicted], settings: list[Setting]) -> None:
    """Refuse a config of which no setting has any number, for the network or for its twin."""
    errors = (each.numbers[["test_error", "linear_test_error"]] for each in results)
    if not any(each.isel(step=slice(1, None)).to_array().notnull().any() for each in errors):
        reasons = _placed([each.notes for each in results], settings)
        raise Refusal(f"ntklab cannot predict this run. {' '.join(reasons)}")
