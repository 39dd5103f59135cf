"""The plot of a sweep beside its extrapolation to wider widths.

A sweep is a dataset of networks trained at several widths m. At each step, `extrapolate` fits "the
law" a + b / m to their mean test error at the widest widths; `wide` is its result. A grid repeats
the sweep at several settings, such as learning rates. `test_error_se` is a standard error.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab._util.notes import setting_words
from ntklab.analysis.claims.settings import INTERVAL
from ntklab.analysis.datasets import Run, grid_dims, mean_and_spread, opened, slices
from ntklab.analysis.extrapolation import extrapolate, fitted_widths
from ntklab.plots import style
from ntklab.plots.forecast import width_label, with_band
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.sweep import axis_label, is_signed
from ntklab.plots.words import title_of

KEY = (
    f"Dots: the sweep's means over seeds. Diamonds and lines: the law a + b / m. Bars and bands: "
    f"±{INTERVAL} standard errors."
)


def _measured(run: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """The networks' mean test error by width and step, and the half-length of its interval."""
    mean, deviation, count = mean_and_spread(run.test_error, "seed")
    return mean, INTERVAL * deviation / np.sqrt(count)


def _by_width(axes: Axes, run: xr.Dataset, wide: xr.Dataset, **look: Any) -> None:
    """Draw one setting's last test error against 1 / m, on which the law is a straight line."""
    mean, bars = (part.isel(step=-1) for part in _measured(run))
    fitted = fitted_widths(run)  # the widths that the law is fitted to; None if they are too few
    predicted = wide.sel(step=run.step[-1])
    shown = run.width.values if fitted is None else fitted
    style.points(axes, 1 / shown, mean.sel(width=shown), bars.sel(width=shown).values, **look)
    if fitted is None or predicted.test_error.isnull().all():
        return
    widest = predicted.dropna("width", subset=["test_error"]).width.values[-1]
    line_ends = extrapolate(run, [fitted[0], widest]).test_error.isel(step=-1)
    style.line(axes, 1 / line_ends.width, line_ends, color=look["color"])
    marks = {"color": look["color"], "marker": "D", "fillstyle": "none", "size": 1.3}
    predicted_bars = INTERVAL * predicted.test_error_se.values
    style.points(axes, 1 / predicted.width, predicted.test_error, predicted_bars, **marks)


def _by_step(axes: Axes, run: xr.Dataset, wide: xr.Dataset) -> None:
    """Draw the test error by step: the sweep's widths as points, and the wider ones as lines."""
    mean, fitted = _measured(run)[0].isel(step=slice(1, None)), fitted_widths(run)
    shown = run.width.values if fitted is None else fitted
    for width, colour in zip(shown, style.ordered_colours(len(shown)), strict=True):
        look = {"color": colour, "label": width_label(width), "size": 0.8}
        style.points(axes, mean.step, mean.sel(width=width), **look)
    wide_colours = style.RED, style.ORANGE, style.PINK
    for index, width in enumerate(wide.width.values[::-1]):
        colour = style.text_colour() if math.isinf(width) else wide_colours[index % 3]
        with_band(axes, wide.sel(width=width), "step", color=colour, label=width_label(width))
    axes.set(title="During training", xlabel="Step", ylabel=axis_label(run, "test_error"))
    for which in "x" if is_signed(run, "test_error") else "xy":
        style.log_scale(axes, which)


def extrapolation(run: Run, ax: Ax = None, widths: Sequence[float] | None = None) -> Figure:
    """A sweep's test error beside what `ntklab.extrapolate` gives for these `widths`.

    The panels show it at the last step against 1 / m, and by step. A grid has only the first.
    """
    wide, settings = extrapolate(run := opened(run), widths), list(slices(run))
    note = KEY
    if wide.test_error.isnull().any():
        note += " Where the law gives no number, there is no line."
    if len(settings) > (most := len(style.COLOURS)):
        note += f" Only {most} of {len(settings)} settings are shown."
    with panels(ax, 1 if grid_dims(run) else 2, f"Extrapolated: {title_of(run)}", note) as drawn:
        for (setting, part), colour in zip(settings, style.COLOURS, strict=False):
            (label,) = style.labels_of([setting_words(setting)], most=60)
            _by_width(drawn[0], part, wide.sel(setting), color=colour, label=label or None)
        # A tick for ∞, and for each width on the axis that is over a twelfth of the axis from it.
        _, right_end = drawn[0].get_xlim()
        ticks = [math.inf, *(m for m in run.width.values if 1 / m < right_end < 12 / m)]
        tick_labels = [width_label(m).removeprefix("m = ") for m in ticks]
        drawn[0].set_xticks([1 / m for m in ticks], tick_labels)
        ylabel, xlabel = axis_label(run, "test_error"), "Width m, on the scale of 1 / m"
        drawn[0].set(title="Test error at the last step", xlabel=xlabel, ylabel=ylabel)
        for axes in drawn[1:]:
            _by_step(axes, run, wide)
    return figure_of(drawn)
