"""What several of the figures share."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ntklab.experiments import driver
from ntklab.experiments.config import RunConfig
from ntklab.plots import style
from ntklab.runs.progress import Progress

Parts = Iterator[tuple[pd.DataFrame, float]]
"""A slow figure's table, piece by piece, each with its share of the time."""


def run_once(build: Callable[..., driver.Experiment], config: RunConfig) -> xr.Dataset:
    """The results of a run whose folder is not kept."""
    with tempfile.TemporaryDirectory() as folder:
        return driver.run(build, config, folder, None, Progress())


def quartiles(draws: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Each other column's median, and its quartiles as NAME_low and NAME_high."""
    groups = draws.groupby(by)
    low, high = groups.quantile(0.25).add_suffix("_low"), groups.quantile(0.75).add_suffix("_high")
    return pd.concat([groups.median(), low, high], axis=1).reset_index()


def quartile_points(axes: Axes, table: pd.DataFrame, x: str, y: str, **look: Any) -> None:
    """Draw a column of `quartiles`."""
    bars = [table[y] - table[f"{y}_low"], table[f"{y}_high"] - table[y]]
    style.points(
        axes,
        table[x],
        table[y],
        bars,
        **{"color": style.BLUE, "linestyle": ":", "linewidth": 1} | look,
    )
