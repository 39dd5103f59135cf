"""The plots of a whole grid, and of several runs together."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.claims.rates import RATES, contenders, resolved
from ntklab.claims.regimes import regimes, typical_final
from ntklab.experiments import grid
from ntklab.experiments.summary import Run, axis_of, grid_dims, median_interval, opened, slices
from ntklab.plots import style
from ntklab.plots.curve import log_axes, measured
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.sweep import AXIS_LABELS, SPREAD, against_size, axis_label, size_axes
from ntklab.plots.words import title_of
from ntklab.variables import RICH, label_of

MOST_PANELS, MOST_NAMED = 12, 8  # and the most cells in a row of the map that carry a whole word
LETTERS = "L: lazy, R: rich, C: catapult, D: diverged, M: missing."


def _a_grid(run: Run) -> xr.Dataset:
    if not grid_dims(run := opened(run)):
        raise Refusal("this run has no grid; draw it with ntklab.plots.scaling")
    return run


def _main_dim(run: xr.Dataset) -> str:
    """The rate if it is varied, or else the longest axis of numbers, or else the longest."""
    return max(grid_dims(run), key=lambda d: (d in RATES, run[d].dtype.kind in "if", run.sizes[d]))


def _others(run: xr.Dataset, dims: Sequence[str]) -> tuple[list[grid.Setting], str]:
    """The settings that get a panel each, and a note if some do not."""
    every = [
        dict(zip(dims, v, strict=True))
        for v in itertools.product(*(run[d].values.tolist() for d in dims))
    ]
    note = f" Only {MOST_PANELS} of {len(every)} settings are shown; select others with run.sel."
    return every[:MOST_PANELS], note * (len(every) > MOST_PANELS)


def _ticks(axes: Axes, which: str, run: xr.Dataset, dim: str) -> None:
    values = run[dim].values.tolist()
    labels = [f"{v:.3g}" if isinstance(v, float) else grid.shown(v) for v in values]
    labels = style.labels_of(
        labels if len(set(labels)) == len(values) else list(map(grid.shown, values)), 18
    )
    turned = (
        {"rotation": 45, "ha": "right"}
        if which == "x" and len(labels) * max(map(len, labels)) > 22
        else {}
    )
    every = -(-len(labels) // 12)
    getattr(axes, f"set_{which}ticks")(
        range(0, len(labels), every), labels[::every], parse_math=False, **turned
    )
    axes.set(**{f"{which}label": AXIS_LABELS.get(dim, dim)})


def regime_map(run: Run, ax: Ax = None) -> Figure:
    """Kernel drift over two axes of a grid, with the lazy, rich, catapult and diverged regions."""
    run = _a_grid(run)
    up, axis = _main_dim(run), axis_of(run)
    rest = [dim for dim in grid_dims(run) if dim != up]
    along = axis if run.sizes[axis] > 1 or not rest else max(rest, key=run.sizes.__getitem__)
    settings, note = _others(run, [dim for dim in (*rest, axis) if dim != along])
    drift, found = typical_final(run, "kernel_drift"), regimes(run)
    is_short = run.sizes[along] > (MOST_NAMED if len(settings) == 1 else 3)
    note = (
        f"Rich: the kernel moves by more than {RICH:.0%}. Catapult: the network converges, and its "
        f"linear twin diverges. {LETTERS * is_short}{note}"
    )
    shades = mpl.colormaps["coolwarm"].with_extremes(bad="#555555")
    with panels(ax, len(settings), title_of(run), note, False) as drawn:
        for axes, setting in zip(drawn, settings, strict=False):
            values, names = (
                each.sel(setting).transpose(up, along).values for each in (drift, found)
            )
            values = np.where(names == "diverged", np.nan, np.maximum(values, 1e-30))
            image = axes.imshow(
                values, shades, LogNorm(RICH / 30, RICH * 30), aspect="auto", origin="lower"
            )
            size = mpl.rcParams["font.size"] * min(0.8, 11 / max(names.shape))
            for (row, column), name in np.ndenumerate(names):
                colour = "black" if RICH / 12 < values[row, column] < RICH * 12 else "white"
                word = name[0].upper() if is_short else name
                axes.text(
                    column,
                    row,
                    word,
                    ha="center",
                    va="center",
                    color=colour,
                    fontsize=size,
                    weight="bold" if name == "catapult" else None,
                )
            _ticks(axes, "x", run, along)
            _ticks(axes, "y", run, up)
            axes.set_title(style.wrapped(grid.words(setting), mpl.rcParams["font.size"] / 4))
        bar = figure_of(drawn).colorbar(image, ax=drawn, label="Kernel drift", extend="both")
        bar.set_ticks([0.03, 0.1, RICH, 2, 10], labels=["0.03", "0.1", f"{RICH:g}", "2", "10"])
        bar.minorticks_off()
    return figure_of(drawn)


def with_intervals(
    axes: Axes, x: np.ndarray, medians: Sequence[np.ndarray], ringed: np.ndarray, **look: Any
) -> None:
    """Medians with the low and high ends of their intervals, and a ring around those `ringed`."""
    median, low, high = medians
    median = np.where(median > 0, median, np.nan)
    bars = [median - np.where(low > 0, low, median / 1e3), high - median]
    style.points(axes, x, median, bars, linestyle="-", linewidth=style.thick(0.4), **look)
    if ringed.any():
        big = {"markersize": style.big(2.3), "fillstyle": "none"}
        style.points(axes, x[ringed], median[ringed], color=look["color"], **big)


def across_grid(run: Run, ax: Ax = None, name: str = "test_error") -> Figure:
    """A variable's final value along a grid's main axis, such as the rate, for each width."""
    run = _a_grid(run)
    along, axis = _main_dim(run), axis_of(run)
    settings, note = _others(run, [dim for dim in grid_dims(run) if dim != along])
    values = resolved(run, checks.choice("name", name, list(map(str, run.data_vars))))
    x, seeds = run[along].values, run.sizes["seed"]
    is_log = x.dtype.kind in "if" and x.min() > 0
    spread = "Bars: their range." if seeds < 9 else "Bars: its 95% interval."
    said = f"Median over seeds. {spread} Ring: the lowest, if its bar is clear of the others."
    blank = "a seed diverged" + ", or most are at rounding level" * bool((values == 0).any())
    note = f"{said if seeds > 1 else 'One seed.'} No point: {blank}.{note}"
    with panels(ax, len(settings), title_of(run), note, False, sharey=True) as drawn:
        for axes, setting in zip(drawn, settings, strict=False):
            table = values.sel(setting).transpose(axis, along, "seed").values
            places, colours = x if is_log else np.arange(len(x)), style.ordered_colours(len(table))
            for size, row, colour in zip(run[axis].values, table, colours, strict=True):
                lowest = contenders(row)
                ring = lowest & (lowest.sum() == 1 < seeds)
                with_intervals(
                    axes, places, median_interval(row), ring, color=colour, label=f"{axis} {size:g}"
                )
            heading = style.wrapped(grid.words(setting), mpl.rcParams["font.size"] / 4)
            axes.set(
                title=f"{label_of(name)}\n{heading}".strip(),
                xlabel=along,
                ylabel=axis_label(run, name),
            )
            if not (np.median(table, axis=2) > 0).any():
                axes.text(0.5, 0.5, "Nothing to show", ha="center", transform=axes.transAxes)
            elif is_log:
                axes.update_datalim([(place, 1) for place in x], updatey=False)
                style.log_scale(axes, "x")
            else:
                _ticks(axes, "x", run, along)
        for axes in drawn:
            style.log_scale(axes, "y")
    return figure_of(drawn)


def _parts(runs: Mapping[str, Run] | Sequence[Run]) -> Iterator[tuple[str, xr.Dataset]]:
    named: Any = (
        runs.items()
        if isinstance(runs, Mapping) and not isinstance(runs, xr.Dataset)
        else ((None, run) for run in ([runs] if isinstance(runs, xr.Dataset | str) else runs))
    )
    for name, run in named:
        run = opened(run)
        for setting, part in slices(run):
            yield ": ".join(filter(None, [name or run.attrs["name"], grid.words(setting)])), part


def compare(
    runs: Mapping[str, Run] | Sequence[Run],
    ax: Ax = None,
    names: str | Sequence[str] = ("test_error", "kernel_drift"),
) -> Figure:
    """Several sweeps' final values, or several learning curves, on one plot.

    `runs` is a list, or a dict by the labels to show. Each setting of a grid counts as a run.
    """
    parts, seen = [], Counter[str]()
    for label, run in _parts(runs):
        seen[label] += 1
        unique = label if seen[label] == 1 else f"{label} ({seen[label]})"
        parts.append((style.wrapped(f" {unique}", mpl.rcParams["font.size"] / 4.5), run))
    if len(kinds := {run.attrs["kind"] for _, run in parts}) != 1:
        raise Refusal(
            f"runs on one plot must be of one kind, and these are: {checks.listed(sorted(kinds))}"
        )
    chosen = ("test_error",) if kinds == {"curve"} else checks.names("names", names)
    for name in (name for name in chosen if not any(name in run for _, run in parts)):
        raise Refusal(f"none of these runs has a variable {name}")
    with panels(ax, len(chosen), "", "" if kinds == {"curve"} else SPREAD) as drawn:
        for axes, name in zip(drawn, chosen, strict=False):
            if kinds == {"curve"}:
                learners = [
                    (label, run, width) for label, run in parts for width in run.width.values
                ]
                for index, (label, run, width) in enumerate(learners):
                    measured(
                        axes,
                        run.test_error.sel(width=width),
                        label=f"{label}, m = {width:g}",
                        linestyle=":",
                        **style.series(index),
                    )
                log_axes(axes, "Test error")
                continue
            for index, (label, run) in enumerate(parts):
                if name in run:
                    against_size(
                        axes,
                        run,
                        name,
                        label=label,
                        linestyle=":",
                        linewidth=style.thick(0.4),
                        **style.series(index),
                    )
            if len({axis_label(run, name) for _, run in parts}) > 1:
                axes.set_ylabel("Each run's own mean loss")
            size_axes(axes, np.unique(np.concatenate([run[axis_of(run)] for _, run in parts])))
    return figure_of(drawn)
