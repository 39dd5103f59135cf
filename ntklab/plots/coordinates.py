"""The coordinate check: each layer's size and change against the width.

It draws either a `CoordinateCheck`, which tests muP or NTK scaling by a few steps at a few widths,
or a sweep: a dataset of networks trained at several widths or output scales. A sweep's
`behind_bottlenecks` names any layers at or after a fixed-size one that lies between wide ones;
their change may fall with the width.
"""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab._util.checks import Refusal
from ntklab.analysis.datasets import Run, config_of
from ntklab.plots import style, sweep
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.theory.coordinates import CoordinateCheck

MOST_NAMED = 7


def _named_layers(check: CoordinateCheck) -> list[str]:
    """The layers that get a colour: any that breaks, the last, and the least flat."""
    exponents = check.exponents
    steepest = sorted(exponents, key=lambda name: -abs(exponents[name]))
    chosen = list(dict.fromkeys(filter(None, [check.first_broken, check.layers[-1], *steepest])))
    return [name for name in check.layers if name in chosen[:MOST_NAMED]]


def _draw_layers(axes: Axes, check: CoordinateCheck, values: np.ndarray) -> None:
    named = _named_layers(check)
    labels = dict(zip(named, style.labels_of(named, 34), strict=True))
    for name, by_width in zip(check.layers, values, strict=True):
        if not (by_width > 0).all():
            continue
        means, bars = style.geometric_mean(xr.DataArray(by_width, dims=("width", "seed")))
        if name in labels:
            label = labels[name] + " (breaks first)" * (name == check.first_broken)
            series = style.series(named.index(name))
            style.points(axes, check.widths, means, bars, joined=":", label=label, **series)
        else:
            style.line(axes, check.widths, means, color=style.GREY, alpha=0.4, thickness=0.3)
    sweep.size_axes(axes, np.array(check.widths))


def _of_check(check: CoordinateCheck, ax: Ax) -> Figure:
    title = f"The coordinate check {'holds' if check.holds else 'fails'} for {check.description}"
    note = f"{sweep.SPREAD} No line should rise."
    note += " Grey: the other layers." * (len(check.layers) > MOST_NAMED)
    parts = [("Change in the steps", "z − z₀", check.changes), ("Initial size", "z₀", check.sizes)]
    with panels(ax, 2, title, note) as drawn:
        for axes, (heading, symbol, values) in zip(drawn, parts, strict=False):
            _draw_layers(axes, check, values)
            axes.set(title=heading, xlabel=sweep.AXIS_LABELS["width"], ylabel=f"RMS of {symbol}")
    return figure_of(drawn)


def coordinate_check(run: Run | CoordinateCheck, ax: Ax = None) -> Figure:
    """Each layer's change against the width: of a sweep, or as `ntklab.coordinate_check` found."""
    if isinstance(run, CoordinateCheck):
        return _of_check(run, ax)
    if "preactivation_change" not in (run := sweep.one_sweep(run)):
        raise Refusal("this run has no preactivation_change; run its sweep again in a new folder")
    scaling, more = config_of(run).model.scaling, " Under muP every line should be flat."
    if scaling.is_rescaled and not scaling.learns_features:
        more = " Under NTK scaling the output's line should be flat, and the others fall as 1/√m."
    if "behind_bottlenecks" in run and run.behind_bottlenecks.item():
        more = " No line should rise."
    with sweep.sweep_panels(run, ax, 1, more) as (axes,):
        sweep.by_layer(axes, run, "preactivation_change", "Output")
        axes.set_title(f"Coordinate check: {axes.get_title().lower()}")
    return figure_of([axes])
