"""The plots of a stored learning curve."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ntklab.experiments.summary import mean_and_error
from ntklab.plots import style

SAMPLES = "Training examples P"
ERROR_BARS = "Points: mean over trials. Bars: one standard error."


def learner_name(width: float) -> str:
    """What trains in the cells of this width."""
    return "Kernel regression" if np.isinf(width) else f"Network, m = {width:.0f}"


def _measured(axes: Axes, values: xr.DataArray, least: float, **look: Any) -> None:
    """The means that are more than `least` standard errors above zero."""
    mean, error = (part.fillna(0) for part in mean_and_error(values))
    style.points(axes, values.samples.values, mean.where(mean > least * error), error, **look)


def _log_axes(axes: Axes, label: str) -> None:
    axes.set(xlabel=SAMPLES, ylabel=label)
    style.log_scale(axes, "x")
    style.log_scale(axes, "y")


def learning_curve(run: xr.Dataset) -> Figure:
    """The theory beside kernel regression and the trained networks."""
    figure, (axes,) = style.new_figure(title=run.attrs["name"])
    axes.plot(run.fine_samples, run.fine_theory_error, color=style.BLACK, label="Theory")
    for index, width in enumerate(run.width.values[::-1]):
        look = style.series(index) | {
            "label": learner_name(width),
            "markersize": 7 if index else 10,
        }
        _measured(axes, run.test_error.sel(width=width), 0, **look)
    _log_axes(axes, "Generalization error")
    style.legend(figure)
    style.footnote(figure, ERROR_BARS)
    return figure


def error_by_degree(run: xr.Dataset) -> Figure:
    """The error measured in each degree that ever holds 2% of it, for each learner."""
    widths = run.width.values[::-1][:3]
    size = (max(12, 3 + 5 * len(widths)), 6)
    figure, grid = style.new_figure(1, len(widths), size, run.attrs["name"], sharey=True)
    share = (run.theory_error_in_degree / run.theory_error).fillna(0)
    for axes, width in zip(grid, widths, strict=True):
        for index, k in enumerate(run.degree.values[(share.max("samples") >= 0.02).values]):
            look, theory = style.series(index), run.fine_theory_error_in_degree.sel(degree=k)
            axes.plot(run.fine_samples, theory.where(theory > 0), color=look["color"])
            _measured(
                axes, run.error_in_degree.sel(width=width, degree=k), 2, label=f"k = {k}", **look
            )
        axes.set_title(learner_name(width))
    for axes in grid:
        _log_axes(axes, "Error in degree k" if axes is grid[0] else "")
    style.legend(figure)
    style.footnote(figure, f"Lines: theory. {ERROR_BARS} Points within two of zero are not shown.")
    return figure


def spectrum(run: xr.Dataset) -> Figure:
    """The kernel's eigenvalues, and how much of the target lies in the leading ones."""
    figure, (left, right) = style.new_figure(1, 2, (13, 5.5), run.attrs["name"])
    on_sphere = "degree" in run.dims
    shown = run.isel(level=slice(max(13, run.sizes["degree"]))) if on_sphere else run
    level, values = shown.level.values + (not on_sphere), np.exp(shown.log_eigenvalue)
    marker = "o" if on_sphere else ""
    left.plot(level, values.where(values > 0), color=style.BLUE, marker=marker)  # type: ignore[attr-defined]
    style.log_scale(left, "y")
    cumulative = shown.target_power.cumsum() / run.target_power.sum()
    right.plot(level, cumulative, color=style.RED, marker=marker)
    left.set(title="Spectrum of the NTK", ylabel="Eigenvalue λ")
    right.set(title="The target's power", ylabel="Cumulative share", ylim=(-0.03, 1.05))
    for axes in left, right:
        axes.set_xlabel("Degree k" if on_sphere else "Mode ρ")
        if on_sphere:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        else:
            style.log_scale(axes, "x")
    return figure
