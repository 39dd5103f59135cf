"""What several of the figures share."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab.experiments import driver
from ntklab.experiments.config import RunConfig, SweepConfig
from ntklab.experiments.curve import Curve
from ntklab.experiments.sweep import Sweep
from ntklab.plots import style
from ntklab.runs.progress import Progress

T = TypeVar("T")
Parts = Iterator[tuple[pd.DataFrame, float]]
"""A slow figure's table, piece by piece, each with its share of the time."""


@dataclass(frozen=True)
class Options:
    """What the lecturer asks of the figures."""

    quick: bool = False
    widths: tuple[int, ...] | None = None
    seeds: int | None = None

    def pick(self, usual: T, rough: T) -> T:
        return rough if self.quick else usual

    def widths_or(self, usual: tuple[int, ...], rough: tuple[int, ...] = ()) -> tuple[int, ...]:
        return self.widths or self.pick(usual, rough or usual)

    def seeds_or(self, usual: int, rough: int) -> int:
        return self.seeds or self.pick(usual, rough)

    def sized(
        self, config: SweepConfig, widths: tuple[int, ...] = (), seeds: int = 1
    ) -> SweepConfig:
        """With the lecturer's widths and seeds; or with these, if it is to be rough."""
        return replace(
            config,
            widths=self.widths_or(config.widths, widths),
            seeds=self.seeds_or(config.seeds, seeds),
        )


def run_once(config: RunConfig) -> xr.Dataset:
    """The results of a run whose folder is not kept."""
    build = Sweep if config.command == "sweep" else Curve
    with (
        tempfile.TemporaryDirectory() as out,
        driver.completed(build, config, out, None, Progress()) as folder,
    ):
        return folder.assemble()[0]


def quartiles(draws: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Each other column's median, its quartiles as NAME_low and NAME_high, and their `draws`."""
    groups = draws.groupby(by)
    low, high = groups.quantile(0.25).add_suffix("_low"), groups.quantile(0.75).add_suffix("_high")
    return pd.concat(
        [groups.median(), low, high, groups.size().rename("draws")], axis=1
    ).reset_index()


def quartile_points(axes: Axes, table: pd.DataFrame, x: str, y: str, **look: Any) -> None:
    """Draw a column of `quartiles`."""
    bars = [table[y] - table[f"{y}_low"], table[f"{y}_high"] - table[y]]
    usual = {"color": style.BLUE, "linestyle": ":", "linewidth": style.thick(0.4)}
    style.points(axes, table[x], table[y], bars, **usual | look)


def quartile_note(figure: Figure, table: pd.DataFrame, drawn: str, more: str = "") -> None:
    """Say what those points are, for draws of this kind."""
    count = int(table.draws.max()) if "draws" in table else "the"
    said = f"Points: median over {count} {drawn}s. Bars: quartiles."
    style.footnote(figure, f"{f'One {drawn}.' if count == 1 else said} {more}".strip())
