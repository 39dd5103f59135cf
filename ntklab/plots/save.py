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
from ntklab.analysis.datasets import check_has_results
from ntklab.analysis.exports import PLOT_FORMATS, export
from ntklab.config.kinds import for_kind_of
from ntklab.execution.processes import call_in_forks
from ntklab.plots.curve import curve_plots
from ntklab.plots.grid import sweep_plots
from ntklab.plots.networks import network_plots
from ntklab.plots.style import Style, styled
from ntklab.store.csv_files import write_table
from ntklab.store.folder import RunFolder, open_run
from ntklab.store.ledger import is_ours
from ntklab.store.outputs import NewOutputs, replacing

PLOTS = {
    "sweep": sweep_plots,
    "curve": curve_plots,
    "fine-tuning": network_plots,
    "watch": network_plots,
}
SAVE_OPTIONS: dict[str, Any] = {  # without dates, so that the same plot is the same file
    ".pdf": {"metadata": {"CreationDate": None}},
    ".svg": {"metadata": {"Date": None}},
    ".png": {"pil_kwargs": {"compress_level": 3}},
}


def plots_of(run: xr.Dataset) -> dict[str, Callable[[xr.Dataset], Figure]]:
    """The functions that draw this run, by the name of their file."""
    check_has_results(run)
    return for_kind_of(run, PLOTS, "plots")(run)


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


def draw_run(
    run: xr.Dataset,
    folder: Path,
    format: str = "png",
    style: Style = None,
    dpi: float | None = None,
    only: Collection[str] | None = None,
) -> list[Path]:
    """Draw a run's plots into `folder`: all, or `only` those named."""
    checks.choice("format", format, PLOT_FORMATS)
    plots = {name: draw for name, draw in plots_of(run).items() if only is None or name in only}
    with styled(style, dpi), replacing(folder) as new:
        for name, draw in plots.items():
            save_figure(draw(run), new.path / f"{name}.{format}")
    return [folder / f"{name}.{format}" for name in plots]


def _write_plot(run: xr.Dataset, path: Path, style: Style, dpi: float | None) -> None:
    with styled(style, dpi):
        save_figure(plots_of(run)[path.stem](run), path)


def write_outputs(
    run: xr.Dataset,
    new: NewOutputs,
    style: Style = None,
    dpi: float | None = None,
    may_fork: bool = False,
) -> None:
    """Write the plots and the tables of a finished run, as its folder's `new` outputs.

    Its plots are PNG, and also in any format that is already there: a PDF drawn earlier would
    otherwise go on showing old numbers. If this process `may_fork`, they are drawn on all cores.
    Without that, the benchmark's short sweeps take a tenth to a fifth longer on two cores.
    """
    names, folder = plots_of(run), new.path.parent
    drawn_before = [f for f in PLOT_FORMATS if any(is_ours(folder / f"{n}.{f}") for n in names)]
    paths = [new.path / f"{n}.{f}" for n in names for f in dict.fromkeys(["png", *drawn_before])]
    jobs = [partial(_write_plot, run, path, style, dpi) for path in paths]
    jobs.append(partial(export, run, new.path))
    if may_fork:
        call_in_forks(jobs)
    else:
        for job in jobs:
            job()


def warm_up() -> None:
    """Draw something tiny, so that the fonts and the libraries for that are loaded."""
    with styled():
        figure = Figure((2, 1))
        figure.subplots().set(yscale="log", title="m")
        figure.savefig(io.BytesIO())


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
