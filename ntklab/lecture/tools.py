"""Helpers of the lecture's figures: running a config, quartiles, footnotes and colour bars."""

from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from ntklab._util.notes import Note
from ntklab.config import RunConfig
from ntklab.execution.progress import Progress
from ntklab.plots import style
from ntklab.studies import driver
from ntklab.theory.curves import LOW_DIM


class _GalleryProgress(Progress):
    """Drops the warnings that do not bear on a figure, or that the gallery's text already gives."""

    def note(self, note: Note) -> None:
        if note.kind not in ("not_sgd", "formula_range"):  # on Adam; and on low dimensions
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


def quartile_note(table: pd.DataFrame, drawn: str, more: str = "") -> str:
    """A footnote that explains `quartile_points`. `drawn` names one draw, such as "seed"."""
    count = int(table.draws.max())
    text = f"Points: median over {count} {drawn}s. Bars: quartiles."
    return f"{f'One {drawn}.' if count == 1 else text} {more}".strip()


def range_note(dim: int) -> str:
    """A sentence to add to a footnote, if the learning-curve theory fails at so low a `dim`."""
    return f" At d = {dim} the theory is outside its range." if dim <= LOW_DIM else ""


def colour_bar(axes: Axes, image: AxesImage, **keywords: Any) -> None:
    """Put a colour bar beside these axes. It belongs to them, so that no others move."""
    inset = axes.inset_axes((1.04, 0.1, 0.3 / max(axes.bbox.width / axes.figure.dpi, 4), 0.8))
    axes.figure.colorbar(image, cax=inset, **keywords)
