"""The plot of a prediction.

`ntklab.predict` returns a dataset of a network's expected errors by width, number of examples
(`samples`) and step, with standard errors in `*_se`. The `linear_*` variables are those of the
linear twin: the network's linearization, trained by itself. `examples` is the size of the training
set that was asked for. A grid adds a dimension for each option that it varies, and a setting is one
choice of those. A fine-tuning, which trains a pretrained model, has no width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab._util.notes import setting_words
from ntklab.analysis.claims.settings import INTERVAL
from ntklab.analysis.datasets import all_settings, config_of, grid_dims, predicted_end
from ntklab.config.kinds import is_fine_tuning
from ntklab.plots import style
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.sweep import AXIS_LABELS, axis_label, is_signed
from ntklab.plots.theory import SAMPLES
from ntklab.plots.words import title_of

MOST_SETTINGS = len(style.COLOURS)
OVER_SETS = "Means over training sets."
ON_OWN_SETS = "On the run's own examples."
KEY = f" Solid: the network, with ±{INTERVAL} standard errors, and a ring at its best step."
TWIN = {"linestyle": ":", "thickness": 0.6}  # how the linear twin is drawn


class Series(NamedTuple):
    """A part of a prediction that gets one colour: a setting of its grid, or a width."""

    part: xr.Dataset
    colour: Any
    label: str | None


class _Panel(NamedTuple):
    """One panel: the function that draws each of its series, and the variable `name` to draw."""

    draw: Callable[[Axes, Series, str], None]
    series: list[Series]
    name: str
    title: str
    xlabel: str


def width_label(width: float) -> str:
    return f"m = {width:.0f}".replace("inf", "∞")


def _along(part: xr.Dataset, dim: str, name: str) -> xr.Dataset:
    """The coordinates along `dim` that a log axis can show, and at which `name` has a value."""
    return part.isel({dim: part[name].notnull() & (part[dim] > 0) & np.isfinite(part[dim])})


def with_band(
    axes: Axes, part: xr.Dataset, dim: str, name: str = "test_error", **keywords: Any
) -> None:
    """Draw a variable along its one dimension with its interval, and any linear twin's dotted."""
    known = _along(part, dim, name)
    mean, half_band = known[name].values, INTERVAL * known[f"{name}_se"].values
    axes.plot(known[dim], mean, **keywords)
    # Under a positive mean the band stops at a tenth of it, and so stays on a logarithmic axis.
    low = np.where(mean > 0, np.maximum(mean - half_band, mean / 10), mean - half_band)
    band = {"color": keywords["color"], "alpha": 0.18, "linewidth": 0}
    axes.fill_between(known[dim], low, mean + half_band, **band)
    if (twin := f"linear_{name}") in part and (known := _along(part, dim, twin)).sizes[dim]:
        marker = {"marker": "x"} if known.sizes[dim] == 1 else {}
        style.line(axes, known[dim], known[twin], color=keywords["color"], **TWIN, **marker)  # type: ignore[arg-type]
        style.line(axes, [], [], color=style.GREY, label="Linear twin", **TWIN)  # type: ignore[arg-type]


def _by_step(axes: Axes, series: Series, name: str) -> None:
    """Draw a variable against the step, at the number of examples that was asked for."""
    part, colour, label = series
    part = part.sel(samples=int(part.examples))
    with_band(axes, part, "step", name, color=colour, label=label)
    if name == "test_error":
        ring = {"size": 1.6, "color": colour, "fillstyle": "none"}
        style.points(axes, np.maximum(part.best_step, 1), part.best_error, **ring)  # type: ignore[arg-type]


def _by_samples(axes: Axes, series: Series, name: str) -> None:
    """Draw a variable at the last step against the number of examples."""
    end = series.part.sel(step=config_of(series.part).training.steps)
    with_band(axes, end, "samples", name, color=series.colour, marker="o", label=series.label)


def _by_width(axes: Axes, series: Series, name: str) -> None:
    """Draw a setting's final value against the width, and the limit's as a dashed level."""
    end = predicted_end(series.part)
    with_band(axes, end, "width", name, color=series.colour, marker="o", label=series.label)
    for limit in end[name].values[np.isinf(end.width.values) & end[name].notnull().values]:
        axes.axhline(limit, color=series.colour, linestyle="--", linewidth=1.2)
        style.line(axes, [], [], "--", color=style.GREY, label="Infinite width")


def _counts(values: list[int], noun: str) -> str:
    """The settings' numbers in words, such as `300 steps` or `50 or 100 examples`."""
    return f"{' or '.join(map(str, sorted(set(values))))} {noun}"


def prediction(run: xr.Dataset, ax: Ax = None) -> Figure:
    """What `ntklab.predict` returned: the test error by step, by examples and by width.

    A panel is left out if its axis has one value. Classes get a further one, for the accuracy.
    There is a line for each width, or for each setting of a grid. The linear twin's is dotted.
    """
    widths, grid_settings = run.width.values, all_settings(run, grid_dims(run))
    has_width = not is_fine_tuning(run)
    note = (OVER_SETS if has_width else ON_OWN_SETS) + KEY
    finite_widths = widths[np.isfinite(widths)]
    if run.linear_test_error.notnull().any():
        note += " Dotted: its linear twin, which says nothing of the network where it stands alone."
    # `settings` keep all their widths, for the panel by width. `lines` have one width each.
    if grid_dims(run):
        labels = style.labels_of([setting_words(each) for each in grid_settings], most=60)
        labels = [label.replace(", ", ",\n") for label in labels]
        settings = list(map(Series, map(run.sel, grid_settings), style.COLOURS, labels))
        lines = [each._replace(part=each.part.sel(width=finite_widths[-1])) for each in settings]
        note += (
            f" Where the width does not vary, it is {finite_widths[-1]:.0f}." if has_width else ""
        )
        if len(grid_settings) > MOST_SETTINGS:
            note += f" Only {MOST_SETTINGS} of {len(grid_settings)} settings are shown."
    else:
        settings = [Series(run, style.GREY, None)]
        colours = [*style.ordered_colours(len(finite_widths)), style.text_colour()]
        labels = [width_label(width) if has_width else "" for width in widths]
        lines = list(map(Series, (run.sel(width=width) for width in widths), colours, labels))
    examples = _counts([int(each.part.examples) for each in settings], "examples")
    steps = _counts([config_of(each.part).training.steps for each in settings], "steps")
    shown = [_Panel(_by_step, lines, "test_error", f"With {examples}", "Step")]
    if run.sizes["samples"] > len({int(each.part.examples) for each in settings}):
        shown.append(_Panel(_by_samples, lines, "test_error", f"After {steps}", SAMPLES))
    if len(finite_widths) > 1:
        title = f"{examples},\n{steps}"
        shown.append(_Panel(_by_width, settings, "test_error", title, AXIS_LABELS["width"]))
    if "test_accuracy" in run:
        shown.append(_Panel(_by_step, lines, "test_accuracy", f"With {examples}", "Step"))
    with panels(ax, len(shown), f"Predicted: {title_of(run)}", note) as drawn:
        for axes, (draw, series, name, title, xlabel) in zip(drawn, shown, strict=False):
            for each in series:
                draw(axes, each, name)
            axes.set(title=title, xlabel=xlabel, ylabel="Test accuracy")
            style.log_scale(axes, "x", list(finite_widths) if draw is _by_width else None)
            if name == "test_error":
                axes.set_ylabel(f"Test error ({axis_label(run, name).lower()})")
            if name == "test_error" and not is_signed(run, name):
                style.log_scale(axes, "y")
    return figure_of(drawn)
