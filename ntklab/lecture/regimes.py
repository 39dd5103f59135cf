"""Lazy beside muP: the features' movement tells them apart, and the weights' does not."""

import pandas as pd
from matplotlib.figure import Figure

from ntklab.checks import Refusal
from ntklab.claims.exponents import fit_variable
from ntklab.config import SweepConfig
from ntklab.lecture.tools import FigureOptions, run_once
from ntklab.model.mlp import MLP
from ntklab.plots import style
from ntklab.plots.sweep import AXIS_LABELS, SPREAD, size_axes
from ntklab.results.datasets import final
from ntklab.variables import VARIABLES

REGIMES = {"ntk": "NTK (lazy)", "mup": "muP (learns features)"}
SHOWN = ("weight_change", "feature_change", "kernel_drift")


def regimes(options: FigureOptions) -> pd.DataFrame:
    """The default sweep and its muP control: each quantity by width, with its power law."""
    parts = []
    for regime in REGIMES:
        config = SweepConfig(model=MLP(parameterization=regime))
        run = run_once(options.sized(config, (32, 128, 512), 4))
        for name in SHOWN:
            (value, (below, above)) = style.geometric_mean(final(run, name))
            fit = fit_variable(run, name)
            if fit is None:
                raise Refusal("a slope needs at least two widths")
            place = {"parameterization": regime, "quantity": name, "width": run.width.values}
            measured = {"value": value, "below": below, "above": above}
            fitted = {"exponent": fit.exponent, "fit": fit(run.width.values.astype(float))}
            parts.append(pd.DataFrame(place | measured | fitted))
    return pd.concat(parts)


def draw_regimes(table: pd.DataFrame) -> Figure:
    """Weight movement does not tell lazy from muP."""
    title = "The weights move less at large width, lazy or not. The features tell the two apart."
    figure, grid = style.new_figure(1, 3, (16, 6.2), title)
    for axes, name in zip(grid, SHOWN, strict=True):
        slopes = []
        for index, (regime, label) in zip((0, 3), REGIMES.items(), strict=True):
            part = table[(table.parameterization == regime) & (table.quantity == name)]
            series = style.series(index)
            bars = [part.below, part.above]
            style.points(axes, part.width, part.value, bars, label=label, **series)
            style.line(axes, part.width, part.fit, color=series["color"])
            slopes.append(f"{label[:3]} {part.exponent.iloc[0]:z.2f}".replace("-", "−"))
        heading = f"{VARIABLES[name].label}\nslopes: {', '.join(slopes)}"
        axes.set(title=heading, xlabel=AXIS_LABELS["width"], ylabel=VARIABLES[name].formula)
        size_axes(axes, table.width.unique())
    style.legend(figure, columns=2, title=f"Lines: fitted power laws. {SPREAD}")
    return figure
