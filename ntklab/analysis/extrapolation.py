"""A stored sweep's mean scores at wider widths, and at infinity.

The "law" is e(m) = a + b / m in the width m, fitted by `width_law`. A network's linear twin is its
linearization, trained beside it. The twins show whether wider networks would be lazier, and so
leave the law. `scaling.learns_features` is true under muP.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.notes import Note, note
from ntklab.analysis.datasets import (
    ROUNDED_ERROR,
    Run,
    check_has_results,
    config_of,
    grid_dims,
    moments,
    opened,
    slices,
)
from ntklab.analysis.width_law import (
    MOST_UNCERTAIN,
    ROUGHEST_LOSS,
    change_of_regime,
    fit_width_law,
    why_law_fails,
    why_no_limit,
    widened_for_few,
)
from ntklab.config import variables
from ntklab.config.kinds import kind_of
from ntklab.theory.rules import FEWEST_SEEDS, LEAST_SPAN, MOST_DIVERGED

SCORES = ("test_error", "train_loss", "test_accuracy", "train_accuracy")
# The law is fitted to the widest FITTED widths, or to more if those span less than LEAST_SPAN.
FITTED = 4

TOO_FEW = (
    f"it takes three widths that span a factor of {LEAST_SPAN}, each with at least {FEWEST_SEEDS} "
    "finished seeds of which at most a tenth diverged; add widths or seeds"
)
NO_TWINS = (
    "outside muP, only the twins show whether wider networks would be lazier than these; sweep "
    "without training.compare = false"
)
NO_LAW = "There is no number at width {width:g}{where}: {why}. Add wider networks to the sweep."


def _width(name: str, value: Any) -> float:
    return math.inf if value == math.inf else float(checks.whole(name, value))


def fitted_widths(run: xr.Dataset) -> np.ndarray | None:
    """The widths of one setting that the law is fitted to; None if there are too few."""
    kept = (run.finished & ~run.diverged).sum("seed")
    has_enough_seeds = (kept >= FEWEST_SEEDS) & (
        kept >= (1 - MOST_DIVERGED) * run.finished.sum("seed")
    )
    widths = run.width.values[has_enough_seeds.values]
    if len(widths) < 3 or widths[-1] < LEAST_SPAN * widths[0]:
        return None
    last_with_span = np.flatnonzero(LEAST_SPAN * widths <= widths[-1])[-1]
    return widths[min(last_with_span, max(len(widths) - FITTED, 0)) :]


def _means_and_noise(values: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds by width and step, and the noise that each seed brings to it.

    The noise's norm over the seeds is the mean's standard error, widened if the seeds are few.
    """
    array = values.transpose("seed", "width", "step").values
    mean, count = moments(array, 0)[0], np.maximum(np.isfinite(array).sum(axis=0), 2)
    noise = np.nan_to_num(array - mean) / np.sqrt(count * (count - 1))
    return mean, widened_for_few(noise, int(count.min()))


def _mean_and_error(values: xr.DataArray) -> Float[np.ndarray, "2 width step"]:
    """The mean over seeds, stacked on its standard error."""
    mean, noise = _means_and_noise(values)
    return np.array([mean, np.linalg.norm(noise, axis=0)])


def _change_of_regime(run: xr.Dataset) -> Float[np.ndarray, " step"] | float:
    """By what share the error may be off because wider networks are lazier than those fitted.

    `run` holds the fitted widths. If networks become lazy, the ratio of their test error to their
    twins' goes to 1, and this is by how much the law of that ratio misses 1. Under muP it is 0.
    """
    if config_of(run).model.scaling.learns_features:
        return 0.0
    twin_errors = run.linear_test_error.where(~run.linear_diverged.any("seed"))
    twin_mean = abs(twin_errors.mean("seed")) + ROUNDED_ERROR
    ratios, noise = _means_and_noise(1 + (run.test_error - twin_errors) / twin_mean)
    drifts, twin_losses = _mean_and_error(run.kernel_drift)[..., -1], run.linear_train_loss
    progress = _mean_and_error(1 - twin_losses / twin_losses.isel(step=0, drop=True))
    return change_of_regime(run.width.values, ratios, noise, drifts, progress)


@np.errstate(invalid="ignore")
def _at_width(run: xr.Dataset, width: float) -> tuple[dict[str, np.ndarray], Note | None]:
    """The scores by step at one width, from a run's fitted widths; and why any are missing."""
    widths, scores = run.width.values.astype(float), {}
    laws = {
        name: fit_width_law(widths, *_means_and_noise(run[name].where(~run.diverged)), width)
        for name in SCORES
        if name in run
    }
    test_law = laws["test_error"]
    # The doubt about the law has two parts: the terms that it leaves out, `of_law`, and a change of
    # regime beyond the fitted widths. It `passes` where the narrower widths predict the widest.
    of_regime = _change_of_regime(run) * abs(test_law.mean) * (width > widths[-1])
    doubt, floor = np.hypot(test_law.of_law, of_regime), 1e-8 * abs(test_law.mean[0])
    # MOST_UNCERTAIN bounds that doubt, and ROUGHEST_LOSS the training loss's standard error, each
    # as a share of the value.
    is_given = test_law.passes & (doubt <= MOST_UNCERTAIN * abs(test_law.mean) + floor)
    laws["test_error"] = test_law._replace(
        standard_error=np.hypot(test_law.standard_error, of_regime)
    )
    for name, (mean, standard_error, *_) in laws.items():
        is_usable = name != "train_loss" or standard_error <= ROUGHEST_LOSS * abs(mean)
        mean_and_se = mean.clip(0, 1) if name.endswith("accuracy") else mean, standard_error
        scores[name], scores[f"{name}_se"] = np.where(is_given & is_usable, mean_and_se, np.nan)
    if is_given.all():
        return scores, None
    why = why_law_fails(test_law.passes, of_regime > test_law.of_law, is_given)
    where = " at some steps" if is_given[1:].any() else ""
    return scores, note("no_law", NO_LAW, width=width, where=where, why=why)


def _of_setting(run: xr.Dataset, widths: Sequence[float]) -> tuple[xr.Dataset, list[Note]]:
    """The extrapolation of a plain sweep, and notes on what it lacks."""
    axes = {"width": list(widths), "step": run.step.values}
    names = [name + end for name in SCORES if name in run for end in ("", "_se")]
    blank = xr.Dataset({name: xr.DataArray(np.nan, axes, list(axes)) for name in names}, axes)
    if (fitted := fitted_widths(run)) is None:
        return blank, [note("too_few", "Nothing can be extrapolated: {why}.", why=TOO_FEW)]
    if min(widths) < fitted[0]:
        raise Refusal(f"the law is fitted from width {fitted[0]} up; ask for no narrower width")
    run = run.sel(width=fitted)
    # `scaling_doubt` is the text of a mistake that an earlier release found in the model's scaling.
    why = str(run.scaling_doubt.item()).rstrip(".") if "scaling_doubt" in run else ""
    if "linear_test_error" not in run and not config_of(run).model.scaling.learns_features:
        why = NO_TWINS
    if "output_change" in run and not why:  # runs of format 1 lack it
        changes, standard_errors = _mean_and_error(run.output_change)
        why = why_no_limit(fitted, changes, standard_errors, config_of(run).model.scaling) or ""
    if why:
        return blank, [note("no_limit", "Nothing can be extrapolated: {why}.", why=why)]
    by_width, notes = zip(*(_at_width(run, width) for width in widths), strict=True)
    arrays = {name: (("width", "step"), [each[name] for each in by_width]) for name in names}
    return xr.Dataset(arrays, axes), list(filter(None, notes))


def extrapolate(run: Run, widths: Sequence[float] | None = None) -> xr.Dataset:
    """A stored sweep's mean errors at wider widths, and at infinity. Nothing is trained.

    At each step, the means over seeds at the sweep's widest widths m are fitted by

        e(m) = a + b / m

    which holds for any network that has a limit in its width, lazy or rich. So this gives muP's
    limit, which no kernel does. The values are for the sweep's own training set, or with
    `data.resample` for the mean over training sets.

    The narrower widths must predict the widest, and training must move the outputs at the same
    pace at every width. Outside muP the errors must also be on their way to the linear twins',
    unless the kernel drifts as far at every width. Otherwise the value is NaN, and the attribute
    `theory_notes` says why.

    Args:
        run: A sweep over widths, as its folder or its dataset. Each setting of a grid is fitted
            by itself.
        widths: The widths to give, of which one may be `math.inf`. Omitted: four times the sweep's
            widest, and infinity.

    Returns:
        `test_error`, `train_loss` and any accuracies, by width and step. Each has a standard error,
        such as `test_error_se`, which holds the noise of the seeds and what the law leaves out.
    """
    if kind_of(run := opened(run)).noun != "sweep" or "width" not in run.dims:
        raise Refusal(f"only a sweep over widths can be extrapolated, not a {run.attrs['kind']}")
    check_has_results(run)
    asked = (4 * int(run.width[-1]), math.inf) if widths is None else widths
    asked, parts, notes = checks.axis(_width)("widths", asked), [], []
    for setting, part in slices(run):
        numbers, setting_notes = _of_setting(part, asked)
        parts.append(numbers.expand_dims({dim: [value] for dim, value in setting.items()}))
        notes += [each.at(setting) for each in setting_notes]
    if len(notes) == len(parts) and all(each.kind == "too_few" for each in notes):
        raise Refusal(f"this sweep cannot be extrapolated: {TOO_FEW}")
    result = xr.merge(parts, join="outer", compat="no_conflicts")
    result = result.reindex({dim: run[dim] for dim in grid_dims(run)})
    result = result.assign_coords({name: at for name, at in run.coords.items() if not at.dims})
    result.attrs = {key: run.attrs[key] for key in ("config", "data") if key in run.attrs}
    result.attrs |= {"kind": "extrapolation", "theory_notes": json.dumps(list(map(str, notes)))}
    return variables.describe(result)  # type: ignore[no-any-return]


def mup_limit(run: xr.Dataset) -> xr.Dataset | None:
    """For a plain sweep of muP widths that allows it: its extrapolation to infinity."""
    if (
        "width" not in run.dims
        or grid_dims(run)
        or not config_of(run).model.scaling.learns_features
    ):
        return None
    if kind_of(run).noun != "sweep" or fitted_widths(run) is None:
        return None
    return extrapolate(run, [math.inf])
