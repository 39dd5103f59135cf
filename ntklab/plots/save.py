"""Which plots a run has, and writing figures to files."""

import io
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.analysis.exports import export
from ntklab.config.kinds import kind_of
from ntklab.plots.style import Style, styled
from ntklab.store.csv_files import write_table
from ntklab.store.folder import RunFolder, open_run
from ntklab.store.ledger import is_ours
from ntklab.store.outputs import NewOutputs, replacing

Writer = Callable[[], object]
FORMATS = ("png", "pdf", "svg")
SAVE_OPTIONS: dict[str, Any] = {  # without dates, so that the same plot is the same file
    ".pdf": {"metadata": {"CreationDate": None}},
    ".svg": {"metadata": {"Date": None}},
    ".png": {"pil_kwargs": {"compress_level": 3}},
}


def plots_of(run: xr.Dataset) -> dict[str, Callable[[xr.Dataset], Figure]]:
    """The functions that draw this run, by the name of their file."""
    if not run.finished.any():
        raise Refusal("this run has no finished cell yet; repeat its command to go on")
    return kind_of(run).load("plots")(run)


def save_figure(figure: Figure, path: Path) -> Path:
    """Write a figure in the format that the suffix names. Call it under `styled`."""
    figure.savefig(path, **SAVE_OPTIONS.get(path.suffix, {}))
    return path


def save_with_table(
    figure: Figure, table: pd.DataFrame, picture: Path, overwrite: bool = False
) -> None:
    """Replace a picture, and the CSV file of its numbers beside it. Call it under `styled`."""
    with replacing(picture.parent, overwrite=overwrite) as new:
        write_table(table, new.path / picture.with_suffix(".csv").name)
        save_figure(figure, new.path / picture.name)


def _draw(run: xr.Dataset, name: str, path: Path, style: Style, dpi: float | None) -> None:
    with styled(style, dpi):
        save_figure(plots_of(run)[name](run), path)


def draw_run(
    run: xr.Dataset,
    folder: Path,
    format: str = "png",
    style: Style = None,
    dpi: float | None = None,
    only: Collection[str] | None = None,
) -> list[Path]:
    """Draw a run's plots into `folder`: all, or `only` those named."""
    checks.choice("format", format, FORMATS)
    names = [name for name in plots_of(run) if only is None or name in only]
    with replacing(folder) as new:
        for name in names:
            _draw(run, name, new.path / f"{name}.{format}", style, dpi)
    return [folder / f"{name}.{format}" for name in names]


def writers_of(
    run: xr.Dataset, new: NewOutputs, style: Style = None, dpi: float | None = None
) -> list[Writer]:
    """A function to write each file of a finished run. They can be called in any order.

    Its plots are PNG, and also in any format that is already there: a PDF drawn earlier would
    otherwise go on showing old numbers.
    """
    names, folder = list(plots_of(run)), new.path.parent
    drawn_before = [f for f in FORMATS if any(is_ours(folder / f"{n}.{f}") for n in names)]
    paths = [new.path / f"{n}.{f}" for f in dict.fromkeys(["png", *drawn_before]) for n in names]
    return [
        *(partial(_draw, run, path.stem, path, style, dpi) for path in paths),
        partial(export, run, new.path),
    ]


def warm_up() -> None:
    """Draw and export something tiny, so that the fonts and the libraries for that are loaded."""
    with styled():
        figure = Figure((2, 1))
        figure.subplots().set(yscale="log", title="m")
        figure.savefig(io.BytesIO())
    xr.Dataset(coords={"step": [0]}).merge({"a": 1}).to_netcdf(engine="h5netcdf")


def plot_run(
    path: str | os.PathLike[str],
    format: str = "png",
    *,
    style: Style = None,
    dpi: float | None = None,
) -> list[Path]:
    """Draw the plots of a stored run into its folder, as png, pdf or svg. Nothing is trained.

    `style` is paper, slides, dark or the path of a .mplstyle file.
    """
    return draw_run(open_run(path), RunFolder(path).path, format, style, dpi)
