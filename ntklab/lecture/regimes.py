"""The NTK parameterization beside muP: how far weights, features and kernel move, by width.

The weights' relative change falls with the width under both, but the features' change only under
the NTK parameterization. A quantity "falls" if its fitted exponent is below LAZY_BELOW, -1/4.
"""

from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes

from ntklab._util.checks import Refusal
from ntklab.analysis.claims.exponents import LAZY_BELOW, fit_variable
from ntklab.analysis.datasets import final
from ntklab.config import SweepConfig
from ntklab.config.descriptions.mlp import MLP
from ntklab.config.runs import check_width
from ntklab.config.variables import VARIABLES
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    activation_setting,
    depth_setting,
    seeds_setting,
    several,
    widths_setting,
)
from ntklab.lecture.tools import (
    run_once,
)
from ntklab.plots import style
from ntklab.plots.sweep import AXIS_LABELS, SPREAD, size_axes

REGIMES = {"ntk": "NTK (lazy)", "mup": "muP (learns features)"}
SHOWN = ("weight_change", "feature_change", "kernel_drift")
FINDING = "The weights move less at large width, lazy or not. The features tell the two apart."


@dataclass(frozen=True, kw_only=True)
class LazyAndMup(LectureFigure):
    """Weight movement does not tell lazy from muP."""

    seconds = 30
    depth: int = depth_setting(2)
    activation: str = activation_setting("relu")
    widths: tuple[int, ...] = widths_setting(
        SweepConfig().widths, check=several(check_width, 2, 20), rough=(32, 128, 512)
    )
    seeds: int = seeds_setting(8, rough=4)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 3, (16, 6.2), legend_columns=2)

    def compute(self) -> pd.DataFrame:
        """A sweep and its muP control: each quantity by width, with its power law."""
        parts = []
        for regime in REGIMES:
            model = MLP(self.depth, self.activation, parameterization=regime)
            run = run_once(SweepConfig(model=model, widths=self.widths, seeds=self.seeds))
            for name in SHOWN:
                (value, (below, above)) = style.geometric_mean(final(run, name))
                if (fit := fit_variable(run, name)) is None:
                    raise Refusal(f"{name} has a value at fewer than two widths; choose others")
                place = {"parameterization": regime, "quantity": name, "width": run.width.values}
                measured = {"value": value, "below": below, "above": above}
                fitted = {"exponent": fit.exponent, "fit": fit(run.width.values.astype(float))}
                parts.append(pd.DataFrame(place | measured | fitted))
        return pd.concat(parts)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        for axes, name in zip(panels, SHOWN, strict=True):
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
        falls = table.groupby(["parameterization", "quantity"]).exponent.first() < LAZY_BELOW
        is_shown = falls["ntk"].all() and falls["mup", SHOWN[0]] and not falls["mup", SHOWN[1]]
        title = FINDING if is_shown else "How far the weights, the features and the kernel move"
        spread = SPREAD if self.seeds > 1 else "One seed."
        key = f"Depth {self.depth}, {self.activation}. Lines: fitted power laws. {spread}"
        return Caption(title, legend_title=key)
