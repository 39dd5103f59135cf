"""A whole study in one call: compute the run, store it and draw it."""

import os
from collections.abc import Callable

import xarray as xr

from ntklab import checks
from ntklab.data.sources import Arrays
from ntklab.experiments import driver
from ntklab.experiments.config import CurveConfig, RunConfig, SweepConfig
from ntklab.experiments.curve import Curve
from ntklab.experiments.sweep import Sweep
from ntklab.plots.save import FORMATS, draw_run, plots_of
from ntklab.runs.folder import RunFolder
from ntklab.runs.progress import Progress


def _run(
    build: Callable[..., driver.Experiment],
    config: RunConfig,
    out: str | os.PathLike[str],
    data: Arrays | None,
    progress: Progress | None,
) -> xr.Dataset:
    run = driver.run(build, config, out, data, progress or Progress())
    folder = RunFolder(out).path
    for format in FORMATS:  # a PDF drawn earlier must not outlive its numbers
        if format == "png" or any((folder / f"{name}.{format}").exists() for name in plots_of(run)):
            draw_run(run, folder, format)
    return run


def sweep(
    config: SweepConfig,
    out: str | os.PathLike[str],
    *,
    data: Arrays | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Train across widths or output scales, store the run in the folder `out`, and return it.

    Cells that `out` already holds are not computed again. `data` = (x, y) takes the place of
    `config.data.source`, and is split and standardized as a file would be.
    """
    return _run(Sweep, checks.instance("config", config, SweepConfig), out, data, progress)


def curve(
    config: CurveConfig,
    out: str | os.PathLike[str],
    *,
    data: Arrays | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Measure a learning curve beside its theory, store it in the folder `out`, and return it.

    It resumes, and takes `data`, as `sweep` does.
    """
    return _run(Curve, checks.instance("config", config, CurveConfig), out, data, progress)
