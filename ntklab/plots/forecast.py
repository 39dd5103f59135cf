"""The plot of a prediction."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ntklab.experiments.summary import settings_of
from ntklab.plots import style
from ntklab.plots.curve import SAMPLES
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.sweep import AXIS_LABELS
from ntklab.plots.words import title_of


def prediction(run: xr.Dataset, ax: Ax = None) -> Figure:
    """What `ntklab.predict` returned: the test error by step, by examples and by width."""
    train, steps, widths = run.attrs["train"], settings_of(run).training.steps, run.width.values
    error, finite = run.test_error.where(run.test_error > 0), np.isfinite(widths)
    colours = [*style.ordered_colours(finite.sum()), style.ink()]
    note = "Means over training sets, by formula or by simulation. Rings: the best time to stop."
    with panels(ax, 3, f"Predicted: {title_of(run)}", note) as grid:
        for width, colour in zip(widths, colours, strict=False):
            own, label = error.sel(width=width), f"m = {width:g}".replace("inf", "∞")
            grid[0].plot(run.step[1:], own.sel(samples=train)[1:], color=colour, label=label)
            best = run.sel(width=width, samples=train)
            style.points(
                grid[0],
                max(best.best_step.item(), 1),
                best.best_error,
                color=colour,
                fillstyle="none",
                markersize=style.big(1.6),
            )
            for axes in grid[1:2]:
                axes.plot(run.samples, own.sel(step=steps), color=colour, label=label)
        for axes in grid[2:]:
            now = error.sel(samples=train, step=steps).values
            axes.plot(widths[finite], now[finite], "o-", color=style.BLUE)
            for limit in now[~finite]:
                axes.axhline(limit, color=style.ink())
        titles = (
            f"With {train} examples",
            f"After {steps} steps",
            f"{train} examples, {steps} steps",
        )
        for axes, title, label in zip(
            grid, titles, ("Step", SAMPLES, AXIS_LABELS["width"]), strict=False
        ):
            axes.set(title=title, xlabel=label, ylabel="Test error (mean squared)")
            style.log_scale(axes, "x")
            style.log_scale(axes, "y")
    return figure_of(grid)
