"""The plots of a stored sweep."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab.experiments.summary import axis_of, final
from ntklab.plots import style

AXIS_LABELS = {"width": "Width m", "scale": "Output scale α"}
SYMBOLS = {"width": "m", "scale": "α"}
WEIGHT_CHANGE = "‖w − w₀‖ / ‖w₀‖"
QUANTITIES = {  # title, and label of the vertical axis
    "weight_change": ("Weight change", WEIGHT_CHANGE),
    "layer_weight_change": ("Weight change", WEIGHT_CHANGE),
    "feature_change": ("Feature change", "‖z − z₀‖ / ‖z₀‖"),
    "kernel_error": ("Initial kernel error", "‖K₀ − K∞‖ / ‖K∞‖"),
    "kernel_drift": ("Kernel drift", "‖K − K₀‖ / ‖K₀‖"),
    "linear_gap": ("Gap to the linear twin", "RMS difference"),
    "limit_gap": ("Gap to the limit", "RMS difference"),
}
SPREAD = "Points: geometric mean over seeds. Bars: one standard deviation."


def _footnote(figure: Figure, run: xr.Dataset) -> None:
    diverged = int(run.diverged.sum())
    left_out = f" {diverged} diverged seeds are left out." if diverged else ""
    style.footnote(figure, SPREAD + left_out)


def _over_steps(axes: Axes, run: xr.Dataset, name: str, label: str) -> None:
    """The network as points, and its twins, if the variable has them, as lines."""
    axis, run = axis_of(run), run.isel(step=slice(1, None))
    steps = run.step.values
    for size, colour in zip(run[axis].values, style.ordered_colours(run.sizes[axis]), strict=True):
        typical = style.typical(run[name].sel({axis: size}))
        style.points(axes, steps, *typical, color=colour, label=f"{SYMBOLS[axis]} = {size:g}")
        if f"linear_{name}" in run:
            twin, _ = style.typical(run[f"linear_{name}"].sel({axis: size}))
            axes.plot(steps, twin, "--", color=colour, linewidth=1.5)
    if f"limit_{name}" in run:
        axes.plot([], [], "--", color=style.GREY, linewidth=1.5, label="Linear twins")
        limit, _ = style.typical(run[f"limit_{name}"].isel({axis: -1}))
        axes.plot(steps, limit, color=style.BLACK, label="Infinite width")
    axes.set(xlabel="Step", ylabel=label)
    style.log_scale(axes, "x")
    style.log_scale(axes, "y")


def against_size(axes: Axes, values: xr.DataArray, name: str, **look: object) -> None:
    """Final values by seed, against the width or the scale. Follow it with `size_axes`."""
    axis = "scale" if "scale" in values.dims else "width"
    style.points(axes, values[axis].values, *style.typical(values), **{"color": style.BLUE} | look)
    axes.set(title=QUANTITIES[name][0], ylabel=QUANTITIES[name][1], xlabel=AXIS_LABELS[axis])


def size_axes(axes: Axes, sizes: np.ndarray) -> None:
    """Logarithmic axes, marked at the sizes that were run."""
    style.log_scale(axes, "x", list(sizes))
    style.log_scale(axes, "y")


def loss(run: xr.Dataset) -> Figure:
    """The training loss and the test error of the networks and of their twins."""
    figure, (train, test) = style.new_figure(1, 2, (14, 6), run.attrs["name"])
    _over_steps(train, run, "train_loss", "Training loss")
    _over_steps(test, run, "test_error", "Test error")
    style.legend(figure)
    _footnote(figure, run)
    return figure


def weight_movement(run: xr.Dataset) -> Figure:
    """How far the weights move: during training, and in the end by layer."""
    figure, (during, by_layer) = style.new_figure(1, 2, (14, 6), run.attrs["name"])
    _over_steps(during, run, "weight_change", WEIGHT_CHANGE)
    for index, layer in enumerate(run.layer.values):
        label = "Readout" if layer == run.layer[-1] else f"Layer {layer}"
        values = final(run, "layer_weight_change", layer)
        against_size(by_layer, values, "layer_weight_change", label=label, **style.series(index))
    size_axes(by_layer, run[axis_of(run)].values)
    during.set_title("All weights, during training")
    by_layer.set_title("Each layer, at the end")
    style.legend(figure)
    _footnote(figure, run)
    return figure


def scaling(run: xr.Dataset) -> Figure:
    """Each quantity's final value against the width or the scale."""
    names = [name for name in QUANTITIES if name in run and name != "layer_weight_change"]
    figure, grid = style.new_figure(2, len(names) // 2, (16, 9), run.attrs["name"])
    for axes, name in zip(grid, names, strict=True):
        against_size(axes, final(run, name), name)
        size_axes(axes, run[axis_of(run)].values)
    _footnote(figure, run)
    return figure
