"""The public `sweep` and `curve`: compute a run, store it, draw it and return it.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
"""

import os

import xarray as xr

from ntklab._util import checks
from ntklab.analysis.exports import export, finishing
from ntklab.config import CurveConfig, RunConfig, SweepConfig
from ntklab.data.sources import GivenData
from ntklab.execution.progress import Progress
from ntklab.plots.save import write_outputs
from ntklab.plots.style import Style, style_settings
from ntklab.studies import driver


def _study(
    config: RunConfig,
    out: str | os.PathLike[str],
    data: GivenData | None,
    progress: Progress | None,
    style: Style,
    dpi: float | None,
    plots: bool,
) -> xr.Dataset:
    checks.flag("plots", plots)
    style_settings(style, dpi)  # a bad style is refused now, and not after the training
    with driver.completed(config, out, data, progress or Progress()) as folder:
        run, _ = folder.assemble()
        with finishing(folder.path) as new:
            if plots:
                write_outputs(run, new, style, dpi)
            else:
                export(run, new.path)
    return run


def sweep(
    config: SweepConfig,
    out: str | os.PathLike[str],
    *,
    data: GivenData | None = None,
    progress: Progress | None = None,
    style: Style = None,
    dpi: float | None = None,
    plots: bool = True,
) -> xr.Dataset:
    """Train across widths or output scales, store the run in the folder `out`, and return it.

    Cells that `out` already holds are not computed again. `data` takes the place of
    `config.data.source`: arrays (x, y) are split and standardized as a file would be, and a `Task`
    is used as it is. `style` and `dpi` are as for `plot_run`. With `plots=False` it stores the
    numbers alone, and `plot_run` can draw them later.

    >>> import tempfile
    >>> config = SweepConfig(widths=(8, 16), seeds=2, training={"steps": 20})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sweep(config, folder).kernel_drift.dims
    ('width', 'seed', 'step')
    """
    return _study(
        checks.instance("config", config, SweepConfig), out, data, progress, style, dpi, plots
    )


def curve(
    config: CurveConfig,
    out: str | os.PathLike[str],
    *,
    data: GivenData | None = None,
    progress: Progress | None = None,
    style: Style = None,
    dpi: float | None = None,
    plots: bool = True,
) -> xr.Dataset:
    """Measure a learning curve beside its theory, store it in the folder `out`, and return it.

    Cells that `out` already holds are not computed again. The other arguments are as for `sweep`.
    """
    return _study(
        checks.instance("config", config, CurveConfig), out, data, progress, style, dpi, plots
    )
