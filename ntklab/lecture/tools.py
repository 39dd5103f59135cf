"""What several of the figures share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab.config import RunConfig, SweepConfig
from ntklab.notes import Note
from ntklab.plots import style
from ntklab.runs.progress import Progress
from ntklab.studies import driver

T = TypeVar("T")
Parts = Iterator[tuple[pd.DataFrame, float]]
"""A slow figure's table, piece by piece, each with its share of the time."""


@dataclass(frozen=True)
class FigureOptions:
    """What the lecturer asks of the figures: rough versions, or other widths or seeds."""

    quick: bool = False
    widths: tuple[int, ...] | None = None
    seeds: int | None = None

    def pick(self, usual: T, rough: T) -> T:
        """The value for a rough version if `quick` is set, and otherwise the usual one."""
        return rough if self.quick else usual

    def widths_or(self, usual: tuple[int, ...], rough: tuple[int, ...] = ()) -> tuple[int, ...]:
        """The lecturer's widths, or else the figure's own."""
        return self.widths or self.pick(usual, rough or usual)

    def seeds_or(self, usual: int, rough: int) -> int:
        """The lecturer's number of seeds, or else the figure's own."""
        return self.seeds or self.pick(usual, rough)

    def sized(
        self, config: SweepConfig, widths: tuple[int, ...] = (), seeds: int = 1
    ) -> SweepConfig:
        """`config` with the lecturer's widths and seeds, or else, if `quick`, the arguments."""
        widths, seeds = self.widths_or(config.widths, widths), self.seeds_or(config.seeds, seeds)
        return replace(config, widths=widths, seeds=seeds)


class _GalleryProgress(Progress):
    """Drops the warnings that do not bear on a figure, or that the gallery's text already gives."""

    def note(self, note: Note) -> None:
        if note.kind not in ("not_sgd", "formula_range"):
            super().note(note)


def run_once(config: RunConfig) -> xr.Dataset:
    """The results of a run for a figure. Its folder is not kept."""
    return driver.run_without_folder(config, _GalleryProgress())


def quartiles(draws: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Group the rows `by` some columns, and summarize each other column.

    NAME becomes its median, NAME_low and NAME_high its quartiles, and `draws` counts the rows.
    """
    groups = draws.groupby(by)
    low, high = groups.quantile(0.25).add_suffix("_low"), groups.quantile(0.75).add_suffix("_high")
    columns = [groups.median(), low, high, groups.size().rename("draws")]
    return pd.concat(columns, axis=1).reset_index()


def quartile_points(axes: Axes, table: pd.DataFrame, x: str, y: str, **keywords: Any) -> None:
    """Draw the column `y` of a table of `quartiles` against its column `x`."""
    bars = [table[y] - table[f"{y}_low"], table[f"{y}_high"] - table[y]]
    keywords = {"color": style.BLUE, "joined": ":"} | keywords
    style.points(axes, table[x], table[y], bars, **keywords)


def quartile_note(figure: Figure, table: pd.DataFrame, drawn: str, more: str = "") -> None:
    """Add a footnote that explains `quartile_points`. `drawn` names one draw, such as "seed"."""
    count = int(table.draws.max())
    text = f"Points: median over {count} {drawn}s. Bars: quartiles."
    style.footnote(figure, f"{f'One {drawn}.' if count == 1 else text} {more}".strip())
