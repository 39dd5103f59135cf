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
from ntklab.experiments.exports import export
from ntklab.experiments.summary import grid_dims
from ntklab.plots import curve, grid, sweep
from ntklab.plots.style import Style, styled
from ntklab.runs.folder import RunFolder, open_run
from ntklab.runs.written import write_result

FORMATS = ("png", "pdf", "svg")
OPTIONS: dict[str, Any] = {  # without dates, so that the same plot is the same file
    ".pdf": {"metadata": {"CreationDate": None}},
    ".svg": {"metadata": {"Date": None}},
    ".png": {"pil_kwargs": {"compress_level": 3}},
}


def plots_of(run: xr.Dataset) -> dict[str, Callable[[xr.Dataset], Figure]]:
    """The functions that draw this run, by the name of their file."""
    if not run.finished.any():
        raise Refusal("this run has no finished cell yet; repeat its command to go on")
    if grid_dims(run):
        by_name = {
            f"{name}_across_grid": partial(grid.across_grid, name=name)
            for name in ("train_loss", "test_error")
        }
        return {"regime_map": grid.regime_map, **by_name}
    drawn: dict[Any, Any] = dict.fromkeys(
        [sweep.scaling, sweep.loss, sweep.weight_movement, sweep.over_time], True
    )
    drawn |= {
        sweep.coordinate_check: "preactivation_change" in run,
        sweep.probes: sweep.probed(run) or "kernel_eigenvalue" in run,
    }
    if run.attrs["kind"] == "curve":
        drawn = {
            curve.learning_curve: True,
            curve.error_by_degree: "theory_error_in_degree" in run,
            curve.spectrum: "log_eigenvalue" in run,
        }
    return {function.__name__: function for function, applies in drawn.items() if applies}


def save_figure(figure: Figure, path: Path, write: Callable[..., None] = write_result) -> Path:
    """Write a figure in the format that the suffix names. Call it under `styled`.

    `write` puts the file in place. By default it sets a user's file of that name aside.
    """
    write(path, lambda file: figure.savefig(file, **OPTIONS.get(path.suffix, {})))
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
        return [
            save_figure(draw(run), folder / f"{name}.{format}") for name, draw in chosen.items()
        ]


def files_of(
    run: xr.Dataset, folder: Path, style: Style = None, dpi: float | None = None
) -> list[Callable[[], object]]:
    """A function to write each file of a finished run. They can be called in any order.

    Its plots are PNG, and also in any format that is already there: a PDF drawn earlier must not
    outlive its numbers.
    """
    names = list(plots_of(run))
    formats = [
        format
        for format in FORMATS
        if format == "png" or any((folder / f"{name}.{format}").exists() for name in names)
    ]
    plots = [partial(draw_run, run, folder, f, style, dpi, [n]) for f in formats for n in names]
    return [partial(export, run, folder), *plots]


def warm_up() -> None:
    """Load the fonts and the rest of what the first of those files waits for."""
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
