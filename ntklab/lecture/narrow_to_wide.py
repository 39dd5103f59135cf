"""A wide network's error from narrow ones, in the lazy and in the rich regime.

The "law" is e(m) = a + b / m, which `extrapolate` fits to the narrow networks' mean test errors at
their widths m. It holds if it is within 10% of the error of trained wide networks (`errors_agree`).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ntklab._util.checks import Refusal
from ntklab.analysis.claims.settings import INTERVAL
from ntklab.analysis.datasets import final, mean_and_spread
from ntklab.analysis.extrapolation import extrapolate
from ntklab.config import Data, SweepConfig, Training
from ntklab.config.descriptions.mlp import MLP
from ntklab.config.runs import check_width
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    depth_setting,
    seeds_setting,
    setting,
    several,
    steps_setting,
    whole,
    widths_setting,
)
from ntklab.lecture.tools import run_once
from ntklab.plots import style
from ntklab.theory.rules import FEWEST_SEEDS, errors_agree

DATA = Data(dim=12, train=96, test=512)
# Each regime's title, with its parameterization and its output scale.
REGIMES = {"Lazy: NTK scaling, α = 30": ("ntk", 30.0), "Rich: muP": ("mup", 1.0)}
WIDE_SEEDS = 4


@dataclass(frozen=True, kw_only=True)
class NarrowToWide(LectureFigure):
    """Narrow networks predict a wide one, lazy or rich."""

    seconds = 60
    depth: int = depth_setting(2)
    widths: tuple[int, ...] = widths_setting(
        (64, 128, 256), check=several(check_width, 3, 4), rough=(32, 64, 128)
    )
    wide: int = setting(2048, check_width, "The width that is predicted.", rough=512)
    steps: int = steps_setting(400, rough=200)
    seeds: int = seeds_setting(32, check=whole(FEWEST_SEEDS, 1000), rough=12)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 2, (15, 6.6), legend_columns=3)

    def compute(self) -> pd.DataFrame:
        """The last test error of the narrow networks, of the law through them, and of wide ones."""
        if self.wide <= self.widths[-1]:
            raise Refusal(f"wide must be above the widest of widths, {self.widths[-1]}")
        parts = []
        for regime, (parameterization, scale) in REGIMES.items():
            training = Training(self.steps, 32, output_scale=scale, checkpoints=4)
            model = MLP(self.depth, parameterization=parameterization)
            narrow = SweepConfig(
                widths=self.widths, seeds=self.seeds, model=model, data=DATA, training=training
            )
            runs = {"narrow": run_once(narrow)}
            wide = {"widths": [self.wide], "seeds": WIDE_SEEDS, "training": {"compare": False}}
            runs["wide"] = run_once(narrow.with_values(wide))
            law = extrapolate(runs["narrow"], [self.widths[0], self.wide]).isel(step=-1)
            found = {"law": (law.test_error, law.test_error_se)}
            for name, run in runs.items():
                mean, deviation, count = mean_and_spread(final(run, "test_error"), "seed")
                found[name] = mean, deviation / np.sqrt(count)
            for name, (mean, error) in found.items():
                place = {"regime": regime, "source": name, "width": mean.width.values}
                parts.append(pd.DataFrame(place | {"test_error": mean, "test_error_se": error}))
        return pd.concat(parts)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        holds = []
        for axes, (regime, rows) in zip(panels, table.groupby("regime"), strict=True):
            narrow, law, wide = (rows[rows.source == name] for name in ("narrow", "law", "wide"))
            style.line(axes, 1 / law.width, law.test_error, color=style.GREEN)
            looks: dict[str, Any] = {
                "Narrow networks": (narrow, {"color": style.BLUE}),
                "Predicted by a + b / m": (law[-1:], {"color": style.GREEN, "marker": "D"}),
                "Wide networks": (wide, {"color": style.RED, "marker": "x", "size": 1.5}),
            }
            for label, (part, look) in looks.items():
                bars = INTERVAL * part.test_error_se.to_numpy()
                style.points(axes, 1 / part.width, part.test_error, bars, label=label, **look)
            widths = [*narrow.width, *wide.width]
            axes.set_xticks([1 / width for width in widths], [f"{width:.0f}" for width in widths])
            if np.isnan(law.test_error.iloc[-1]):
                regime = f"{regime} (too narrow to predict)"
            axes.set(title=regime, xlabel="Width m, on the scale of 1 / m", ylabel="Test error")
            holds.append(errors_agree(law.test_error.iloc[-1], wide.test_error.iloc[0]))
        title = "Narrow networks predict a wide one, lazy or rich"
        title = title if all(holds) else "Narrow networks beside a wide one"
        key = (
            f"Means over seeds, with ±{INTERVAL} standard errors. Depth {self.depth}, one training "
            f"set of {DATA.train} examples, {self.steps:,} steps."
        )
        return Caption(title, legend_title=key)
