"""A whole study in one call: compute the run, store it and draw it."""

import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ntklab import checks
from ntklab.data.sources import Given
from ntklab.experiments import driver
from ntklab.experiments.config import CurveConfig, RunConfig, SweepConfig
from ntklab.experiments.curve import Curve
from ntklab.experiments.sweep import Sweep
from ntklab.runs.folder import RunFolder
from ntklab.runs.progress import Progress

if TYPE_CHECKING:
    import xarray as xr

    from ntklab.plots.style import Style


def completed(
    config: RunConfig,
    out: str | os.PathLike[str],
    data: Given | None,
    progress: Progress | None,
    look: dict[str, Any],
) -> AbstractContextManager[RunFolder]:
    """`driver.completed`, for a sweep or a curve that is to be drawn as `look` says."""
    if any(value is not None for value in look.values()):
        from ntklab.plots.style import settings

        settings(**look)  # refused now, and not after the training
    build = Sweep if config.command == "sweep" else Curve
    return driver.completed(build, config, out, data, progress or Progress())


def study(
    config: RunConfig,
    out: str | os.PathLike[str],
    data: Given | None,
    progress: Progress | None,
    look: dict[str, Any],
) -> "xr.Dataset":
    """A sweep or a curve, drawn with the style and the dpi in `look`."""
    with completed(config, out, data, progress, look) as folder:
        from ntklab.plots.save import files_of

        run, _ = folder.assemble()
        for write in files_of(run, folder.path, **look):
            write()
    return run


def sweep(
    config: SweepConfig,
    out: str | os.PathLike[str],
    *,
    data: Given | None = None,
    progress: Progress | None = None,
    style: "Style" = None,
    dpi: float | None = None,
) -> "xr.Dataset":
    """Train across widths or output scales, store the run in the folder `out`, and return it.

    Cells that `out` already holds are not computed again. `data` takes the place of
    `config.data.source`: arrays (x, y) are split and standardized as a file would be, and a `Task`
    is used as it is. `style` and `dpi` are as for `plot_run`.

    >>> import tempfile
    >>> config = SweepConfig(widths=(8, 16), seeds=2, training={"steps": 20})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sweep(config, folder).kernel_drift.dims
    ('width', 'seed', 'step')
    """
    return study(
        checks.instance("config", config, SweepConfig),
        out,
        data,
        progress,
        {"style": style, "dpi": dpi},
    )


def curve(
    config: CurveConfig,
    out: str | os.PathLike[str],
    *,
    data: Given | None = None,
    progress: Progress | None = None,
    style: "Style" = None,
    dpi: float | None = None,
) -> "xr.Dataset":
    """Measure a learning curve beside its theory, store it in the folder `out`, and return it.

    It resumes, and takes its other arguments, as `sweep` does.
    """
    return study(
        checks.instance("config", config, CurveConfig),
        out,
        data,
        progress,
        {"style": style, "dpi": dpi},
    )
