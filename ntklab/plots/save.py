"""Which plots a run has, and writing figures to files."""

import io
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.config.kinds import kind_of
from ntklab.plots.style import Style, styled
from ntklab.results.exports import export
from ntklab.runs.folder import RunFolder, open_run
from ntklab.runs.written import write_result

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


def save_figure(figure: Figure, path: Path, write: Callable[..., None] = write_result) -> Path:
    """Write a figure in the format that the suffix names. Call it under `styled`.

    `write` puts the file in place. By default it sets a user's file of that name aside.
    """
    write(path, lambda file: figure.savefig(file, **SAVE_OPTIONS.get(path.suffix, {})))
    return path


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
    chosen = {name: draw for name, draw in plots_of(run).items() if only is None or name in only}
    with styled(style, dpi):
        return [save_figure(draw(run), folder / f"{n}.{format}") for n, draw in chosen.items()]


def writers_of(
    run: xr.Dataset, folder: Path, style: Style = None, dpi: float | None = None
) -> list[Callable[[], object]]:
    """A function to write each file of a finished run. They can be called in any order.

    Its plots are PNG, and also in any format that is already there: a PDF drawn earlier would
    otherwise go on showing old numbers.
    """
    names = list(plots_of(run))
    drawn_before = [f for f in FORMATS if any((folder / f"{name}.{f}").exists() for name in names)]
    formats = dict.fromkeys(["png", *drawn_before])
    plots = [partial(draw_run, run, folder, f, style, dpi, [n]) for f in formats for n in names]
    return [*plots, partial(export, run, folder)]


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
