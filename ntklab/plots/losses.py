"""A sweep's training loss and test error, beside those of its twins and of the theory.

A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
descends under the infinite-width NTK. A sweep is a dataset of such runs by seed, step, and width m
or output scale α. "The theory" (`theory_*`) is the linear twin's predicted mean over training sets.
Under muP, `mup_*` is the networks' own mean, extrapolated to infinite width.
"""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab.analysis.datasets import Run, axis_of, config_of, mean_and_spread
from ntklab.analysis.extrapolation import mup_limit
from ntklab.analysis.sweep_notes import twin_holds
from ntklab.config.variables import label_of
from ntklab.plots import style, theory
from ntklab.plots.layout import Ax, figure_of
from ntklab.plots.sweep import (
    AXIS_LABELS,
    SYMBOLS,
    axis_label,
    is_signed,
    limit_label,
    one_sweep,
    size_axes,
    sweep_panels,
    theory_parts,
    why_empty,
)
from ntklab.theory.descent import TrainingCurve

NAMES = "train_loss", "test_error"
# The theory is a mean, so the points are too.
POINTS = "Points: mean over seeds. Bars: standard error."
# Where each panel stands in a figure of its own. A row has one of NAMES, and the sizes rise to the
# right. The first panels are those of the largest size, since a caller may give only a few axes.
PLACES = 1, 4, 0, 3, 2, 5


def _mean(part: xr.Dataset, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the seeds that did not diverge, and its standard error. Zero becomes NaN."""
    mean, deviation, count = mean_and_spread(part[name].where(~part.diverged), "seed")
    return mean.where(mean != 0).values, (deviation / np.sqrt(count)).values


def _theory(axes: Axes, part: xr.Dataset, name: str, dim: str) -> None:
    """Draw the theory along `dim`, with any band of its spread."""
    x, values = part[dim].values, part[f"theory_{name}"].where(lambda v: v > 0).values
    # The line is solid where the linear twins' error is like the networks', and dotted elsewhere.
    for line, look in theory_parts(values, twin_holds(part).values):
        axes.plot(x, line, color=style.GREEN, **look)
    # With `resample`, each seed has its own training set, and so there is no band for a single one.
    if f"theory_{name}_std" in part and not config_of(part).data.resample:
        spread = part[f"theory_{name}_std"].values
        low, high = np.maximum(values - spread, values / 10), values + spread
        axes.fill_between(x, low, high, color=style.GREEN, alpha=0.18, linewidth=0)


def _compare(axes: Axes, part: xr.Dataset, name: str, dim: str) -> None:
    """Draw the networks, their twins and the theory along the one dimension `dim` of `part`."""
    x = part[dim].values
    style.points(axes, x, *_mean(part, name), color=style.BLUE, label="Networks")
    if f"theory_{name}" in part:
        _theory(axes, part, name, dim)
    twins: dict[str, Any] = {
        "linear": {"color": style.ORANGE, "linestyle": "--", "label": "Linear twins"},
        "limit": {"color": style.text_colour(), "thickness": 0.4, "label": limit_label(part)},
    }
    for twin, look in twins.items():
        if (key := f"{twin}_{name}") in part and np.isfinite(mean := _mean(part, key)[0]).any():
            style.line(axes, x, mean, **look)
    if (key := f"mup_{name}") in part and part[key].notnull().any():
        limit = np.broadcast_to(part[key].where(part[key] != 0), x.shape)
        style.line(axes, x, limit, color=style.RED, label="muP's limit,\nextrapolated")
    axes.set(ylabel=axis_label(part, name))


def _has_values(axes: Axes, run: xr.Dataset, name: str) -> bool:
    """Whether a panel shows anything. If it does not, the reason is written across it."""
    if not (has_values := any(np.isfinite(line.get_ydata()).any() for line in axes.lines)):
        style.say_why_empty(axes, why_empty(run, name))
    return has_values


def _by_step(axes: Axes, run: xr.Dataset, name: str, index: int) -> None:
    """Draw a variable against the step, at the width or the scale with this `index`."""
    axis = axis_of(run)
    part = run.isel({axis: index, "step": slice(1, None)})
    _compare(axes, part, name, "step")
    if name == "train_loss" and part.diverged.any():
        first_diverged_seed = part.diverged.values.argmax()
        losses = part.step_loss.values[first_diverged_seed, 1:]
        steps, label = np.arange(len(losses)) + 1, "A diverged seed"
        style.line(axes, steps, losses, "x:", color=style.RED, markevery=0.1, label=label)
    axes.set(title=f"{label_of(name)}, {SYMBOLS[axis]} = {part[axis].item():g}", xlabel="Step")
    if _has_values(axes, run.isel({axis: [index]}), name):
        for which in "x" if is_signed(run, name) else "xy":
            style.log_scale(axes, which)


def _at_the_end(axes: Axes, run: xr.Dataset, name: str) -> None:
    """Draw a variable's last value against the width or the scale."""
    axis = axis_of(run)
    # A predicted loss that has fallen by decades is too rough to compare between widths.
    end = run.isel(step=-1).drop_vars("theory_train_loss", errors="ignore")
    _compare(axes, end, name, axis)
    axes.set(title=f"{label_of(name)}, step {run.step.values[-1]}", xlabel=AXIS_LABELS[axis])
    if _has_values(axes, run, name):
        size_axes(axes, run[axis].values.astype(float), not is_signed(run, name))


def _share_range(pair: tuple[Axes, Axes]) -> None:
    """Give two panels the same vertical range, unless one is empty."""
    if all(axes.get_yscale() == "log" for axes in pair):
        lows, highs = zip(*(axes.get_ylim() for axes in pair), strict=True)
        for axes in pair:
            axes.set_ylim(min(lows), max(highs))
            style.log_scale(axes, "y")


def _on_the_theory(run: xr.Dataset) -> str:
    """The caption's sentences on what the theory is a mean of, and how far a sweep may be off."""
    if "theory_test_error" not in run or run.theory_test_error.isnull().all():
        return ""
    if config_of(run).data.resample:
        return " The theory is a mean over training sets, and each seed has its own."
    text = " The theory is a mean over training sets, and this sweep has one."
    end = run.isel(step=-1)
    share = end.get("theory_test_error_std", np.nan) / end.theory_test_error.where(lambda e: e > 0)
    if not (known := share.dropna(axis := axis_of(run))).size:
        return text
    return (
        f"{text} Band: their standard deviation, which ends at {known[-1].item():.0%} of the test "
        f"error for {SYMBOLS[axis]} = {known[axis][-1].item():g}."
    )


def loss(run: Run | TrainingCurve, ax: Ax = None, *, label: str | None = None) -> Figure:
    """The training loss and the test error of the networks, their twins and the theory.

    The panels show both by step at the largest width or scale, then at the smallest, and then
    their last values at every one. A `TrainingCurve` has the first two, with `label` in the legend.
    """
    if isinstance(run, TrainingCurve):
        return theory.training_curve(run, ax, label)
    has_one_size = (run := one_sweep(run)).sizes[axis_of(run)] == 1
    if (limit := mup_limit(run)) is not None:
        run = run.assign({f"mup_{name}": limit[name].isel(width=0, drop=True) for name in NAMES})
    at_largest, at_smallest = partial(_by_step, index=-1), partial(_by_step, index=0)
    columns = [at_largest] if has_one_size else [at_largest, at_smallest, partial(_at_the_end)]
    drawers = [partial(draw, name=name) for draw in columns for name in NAMES]
    with sweep_panels(run, ax, len(drawers), _on_the_theory(run), POINTS) as drawn:
        in_order = drawn if has_one_size or ax is not None else [drawn[place] for place in PLACES]
        for axes, draw in zip(in_order, drawers, strict=False):
            draw(axes, run)
        if len(drawn) == len(PLACES):
            for pair in zip(in_order[:2], in_order[2:4], strict=True):  # largest and smallest
                _share_range(pair)
    return figure_of(drawn)
