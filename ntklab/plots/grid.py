"""The plots of a whole grid, and which plots a sweep gets.

A sweep is a dataset of networks trained at several widths or output scales; `axis_of` says which. A
grid repeats it over further options, such as the learning rate, and a setting is one choice of
those. The linear twin is a network's linearization, trained beside it, and the kernel drift is
‖K - K₀‖ / ‖K₀‖. A run has both only if it `is_compared`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.notes import Setting, setting_words, value_words
from ntklab.analysis.claims.rates import comparable_finals, contenders
from ntklab.analysis.claims.regimes import regimes, typical_final
from ntklab.analysis.datasets import (
    RATES,
    Run,
    all_settings,
    axis_of,
    grid_dims,
    is_compared,
    median_interval,
    opened,
)
from ntklab.analysis.extrapolation import mup_limit
from ntklab.config.variables import label_of
from ntklab.plots import losses, style, sweep
from ntklab.plots.coordinates import coordinate_check
from ntklab.plots.extrapolate import extrapolation
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.words import title_of
from ntklab.theory.rules import MOST_DRIFT, MOST_GAP

MOST_PANELS, MOST_TICKS = 12, 12
MOST_NAMED = 8  # a regime map with more columns than this names each regime by a letter
LETTERS = "L: lazy, R: rich, C: catapult, D: diverged, M: missing."


def _opened_grid(run: Run) -> xr.Dataset:
    """Open a run, and refuse it unless it has a grid."""
    if not grid_dims(run := opened(run)):
        raise Refusal("this run has no grid; draw it with ntklab.plots.scaling")
    return run


def _main_dim(run: xr.Dataset) -> str:
    """The grid's main axis: the learning rate if varied, or else the longest, numeric first."""
    return max(grid_dims(run), key=lambda d: (d in RATES, run[d].dtype.kind in "if", run.sizes[d]))


def _panel_settings(run: xr.Dataset, dims: Sequence[str]) -> tuple[list[Setting], str]:
    """The settings of these dimensions that get a panel each, and a sentence if some do not."""
    if len(every := all_settings(run, dims)) <= MOST_PANELS:
        return every, ""
    note = f" Only {MOST_PANELS} of {len(every)} settings are shown; select others with run.sel."
    return every[:MOST_PANELS], note


def _heading(setting: Setting) -> str:
    return style.wrapped(setting_words(setting), mpl.rcParams["font.size"] / 4)


def _ticks(axes: Axes, which: str, run: xr.Dataset, dim: str) -> None:
    """Label the positions 0, 1, … of the "x" or "y" axis with a dimension's coordinates."""
    values = run[dim].values.tolist()
    short = [f"{v:.3g}" if isinstance(v, float) else value_words(v) for v in values]
    are_distinct = len(set(short)) == len(values)
    labels = style.labels_of(short if are_distinct else list(map(value_words, values)), 18)
    is_crowded = which == "x" and len(labels) * max(map(len, labels)) > 22
    turned = {"rotation": 45, "ha": "right"} if is_crowded else {}
    stride, axis = math.ceil(len(labels) / MOST_TICKS), getattr(axes, f"{which}axis")
    axis.set_ticks(range(0, len(labels), stride), labels[::stride], parse_math=False, **turned)
    axis.set_label_text(sweep.AXIS_LABELS.get(dim, dim))


def regime_map(run: Run, ax: Ax = None) -> Figure:
    """Kernel drift over two axes of a grid, with the lazy, rich, catapult and diverged regions."""
    y_dim, size_dim = _main_dim(run := _opened_grid(run)), axis_of(run)
    sweep.check_is_compared(run)
    rest = [dim for dim in grid_dims(run) if dim != y_dim]
    has_several_sizes = run.sizes[size_dim] > 1  # several widths, or several output scales
    x_dim = size_dim if has_several_sizes or not rest else max(rest, key=run.sizes.__getitem__)
    settings, note = _panel_settings(run, [dim for dim in (*rest, size_dim) if dim != x_dim])
    drift, regime = typical_final(run, "kernel_drift"), regimes(run)
    has_letters = run.sizes[x_dim] > (MOST_NAMED if len(settings) == 1 else 3)
    note = (
        f"Rich: the kernel moves by over {MOST_DRIFT:.0%}, or the linear twin misses over "
        f"{MOST_GAP:.0%} of the function's change. Catapult: the network converges, and its linear "
        f"twin diverges. {LETTERS if has_letters else ''}{note}"
    )
    shades = mpl.colormaps["coolwarm"].with_extremes(bad="#555555")
    norm = LogNorm(MOST_DRIFT / 30, MOST_DRIFT * 30)  # the palest shade is the largest lazy drift
    with panels(ax, len(settings), title_of(run), note) as drawn:
        for axes, setting in zip(drawn, settings, strict=False):
            values, names = (a.sel(setting).transpose(y_dim, x_dim).values for a in (drift, regime))
            values = np.where(names == "diverged", np.nan, np.maximum(values, 1e-30))
            image = axes.imshow(values, shades, norm, aspect="auto", origin="lower")
            font_size = mpl.rcParams["font.size"] * min(0.8, 11 / max(names.shape))
            write = partial(axes.text, ha="center", va="center", fontsize=font_size)
            for (row, column), name in np.ndenumerate(names):
                is_pale = 1 / 12 < values[row, column] / MOST_DRIFT < 12
                colour = "black" if is_pale else "white"
                weight = "bold" if name == "catapult" else None
                text = name[0].upper() if has_letters else name
                write(column, row, text, c=colour, weight=weight)
            _ticks(axes, "x", run, x_dim)
            _ticks(axes, "y", run, y_dim)
            axes.set_title(_heading(setting))
        bar = figure_of(drawn).colorbar(image, ax=drawn, label="Kernel drift", extend="both")
        ticks = [0.01, 0.05, MOST_DRIFT, 1, 5]
        bar.set_ticks(ticks, labels=[f"{tick:g}" for tick in ticks])
        bar.minorticks_off()
    return figure_of(drawn)


def with_intervals(
    axes: Axes, x: np.ndarray, medians: Sequence[Any], ringed: np.ndarray, colour: Any, label: str
) -> None:
    """Draw `medians`, a triple (median, low, high), as points with bars. Circle those `ringed`."""
    median, low, high = medians
    # A logarithmic axis has no 0. Such a median is left out, and such a bar ends 3 decades down.
    median = np.where(median != 0, median, np.nan)
    bars = [median - np.where(low != 0, low, median / 1e3), high - median]
    style.points(axes, x, median, bars, joined="-", color=colour, label=label)
    if ringed.any():
        style.points(axes, x[ringed], median[ringed], size=2.3, color=colour, fillstyle="none")


def across_grid(run: Run, ax: Ax = None, name: str = "test_error") -> Figure:
    """A variable's final value along a grid's main axis, such as the learning rate, by width."""
    x_dim, size_dim = _main_dim(run := _opened_grid(run)), axis_of(run)
    settings, note = _panel_settings(run, [dim for dim in grid_dims(run) if dim != x_dim])
    values = comparable_finals(run, checks.choice("name", name, list(map(str, run.data_vars))))
    x, seeds = run[x_dim].values, run.sizes["seed"]
    is_log = x.dtype.kind in "if" and x.min() > 0
    spread = "Bars: their range." if seeds < 9 else "Bars: its 95% interval."
    key = f"Median over seeds. {spread} Ring: the lowest, if its bar is clear of the others."
    rounded = ", or most are at rounding level" if (values == 0).any() else ""
    note = f"{key if seeds > 1 else 'One seed.'} No point: a seed diverged{rounded}.{note}"
    with panels(ax, len(settings), title_of(run), note, sharey=True) as drawn:
        for axes, setting in zip(drawn, settings, strict=False):
            table = values.sel(setting).transpose(size_dim, x_dim, "seed").values
            places, colours = x if is_log else np.arange(len(x)), style.ordered_colours(len(table))
            for size, row, colour in zip(run[size_dim].values, table, colours, strict=True):
                may_be_lowest = contenders(row)
                ringed = may_be_lowest & (may_be_lowest.sum() == 1 and seeds > 1)
                label = f"{size_dim} {size:g}"
                with_intervals(axes, places, median_interval(row), ringed, colour, label)
            title = f"{label_of(name)}\n{_heading(setting)}".strip()
            axes.set(title=title, xlabel=x_dim, ylabel=sweep.axis_label(run, name))
            if not (abs(np.median(table, axis=2)) > 0).any():
                axes.text(0.5, 0.5, "Nothing to show", ha="center", transform=axes.transAxes)
            elif is_log:
                axes.update_datalim([(place, 1) for place in x], updatey=False)
                style.log_scale(axes, "x")
            else:
                _ticks(axes, "x", run, x_dim)
        for axes in () if sweep.is_signed(run, name) else drawn:
            style.log_scale(axes, "y")
    return figure_of(drawn)


def sweep_plots(run: xr.Dataset) -> dict[str, Callable[[xr.Dataset], Figure]]:
    """The functions that draw this sweep, by the name of their file."""
    if grid_dims(run):
        names = "train_loss", "test_error"
        across = {f"{name}_across_grid": partial(across_grid, name=name) for name in names}
        return {"regime_map": regime_map, **across} if is_compared(run) else {**across}
    functions: list[Any] = [sweep.scaling, losses.loss, sweep.weight_movement]
    if any(name in run for name in sweep.IN_TIME):
        functions.append(sweep.over_time)
    if "preactivation_change" in run:
        functions.append(coordinate_check)
    if sweep.probed(run) or "kernel_eigenvalue" in run:
        functions.append(sweep.probes)
    plots = {function.__name__: function for function in functions}
    if mup_limit(run) is not None:
        plots["mup_limit"] = partial(extrapolation, widths=[math.inf])
    return plots
