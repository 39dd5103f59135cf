"""The plot of a prediction."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ntklab.plots import style
from ntklab.plots.curve import SAMPLES
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.sweep import AXIS_LABELS
from ntklab.plots.words import title_of
from ntklab.results.datasets import config_of


def prediction(run: xr.Dataset, ax: Ax = None) -> Figure:
    """What `ntklab.predict` returned: the test error by step, by examples and by width."""
    train, steps, widths = run.attrs["train"], config_of(run).training.steps, run.width.values
    error, finite = run.test_error.where(run.test_error > 0), np.isfinite(widths)
    colours = [*style.ordered_colours(finite.sum()), style.text_colour()]
    note = "Means over training sets, by formula or by simulation. Rings: the best time to stop."
    with panels(ax, 3, f"Predicted: {title_of(run)}", note) as drawn:
        for width, colour in zip(widths, colours, strict=False):
            errors, label = error.sel(width=width), f"m = {width:g}".replace("inf", "∞")
            drawn[0].plot(run.step[1:], errors.sel(samples=train)[1:], color=colour, label=label)
            best = run.sel(width=width, samples=train)
            step = max(best.best_step.item(), 1)
            style.points(drawn[0], step, best.best_error, size=1.6, color=colour, fillstyle="none")
            for axes in drawn[1:2]:
                axes.plot(run.samples, errors.sel(step=steps), color=colour, label=label)
        for axes in drawn[2:]:
            by_width = error.sel(samples=train, step=steps).values
            axes.plot(widths[finite], by_width[finite], "o-", color=style.BLUE)
            for limit in by_width[~finite]:
                axes.axhline(limit, color=style.text_colour())
        titles = (
            f"With {train} examples",
            f"After {steps} steps",
            f"{train} examples, {steps} steps",
        )
        labels = "Step", SAMPLES, AXIS_LABELS["width"]
        for axes, title, label in zip(drawn, titles, labels, strict=False):
            style.log_log(axes, title=title, xlabel=label, ylabel="Test error (mean squared)")
    return figure_of(drawn)
