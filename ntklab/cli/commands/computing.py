"""What `sweep` and `curve` share: compute a run, write its files, and print its results.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.

A sweep trains networks across widths or output scales, and a curve measures the error against the
number of examples. Only a sweep `has_verdict`: `ntklab verify` judges whether it is lazy.
`finisher` runs `_warm_up` and `_finish` in a second process, so that its imports overlap the
training.
"""

import shlex
from functools import partial
from typing import Any

from ntklab._util.checks import Refusal
from ntklab._util.notes import value_words
from ntklab.cli.finisher import can_fork, finisher
from ntklab.cli.terminal import TerminalProgress, say, show
from ntklab.config import RunConfig
from ntklab.config.kinds import KINDS, kind_of


def _list_cells(config: RunConfig, out: str | None) -> None:
    from ntklab._util.machine import gigabytes
    from ntklab.report.tables import Table
    from ntklab.studies import driver

    cells = list(driver.dry_run(config, out, TerminalProgress()))
    rows = [
        [*map(value_words, cell.values()), gigabytes(peak), "yes" if is_stored else "no"]
        for cell, peak, is_stored in cells
    ]
    show(Table(f"{len(cells)} cells", [*cells[0][0], "memory", "stored"], rows))


def _warm_up(config: RunConfig, plots: bool) -> None:
    """Load what `_finish` will need."""
    import xarray as xr

    from ntklab.report import by_kind  # noqa: F401

    xr.Dataset(coords={"step": [0]}).merge({"a": 1}).to_netcdf(engine="h5netcdf")
    if plots:
        from ntklab.plots import save

        save.warm_up()
    if plots and not KINDS[config.command].has_verdict:
        import scipy.special  # noqa: F401

        from ntklab.report import page  # noqa: F401


def _finish(out: str, target_error: float | None, plots: bool, style: Any, dpi: Any) -> None:
    """Write the files of a run whose cells are all stored, and print its results."""
    from ntklab.analysis.exports import export, finishing
    from ntklab.report.by_kind import answer_to, notes_on, tables_of
    from ntklab.store.folder import RunFolder

    run, _ = (folder := RunFolder(out)).assemble()
    where = f"Results and plots are in {out}. To judge them: ntklab verify {shlex.quote(out)}"
    with finishing(folder.path) as new:
        if not plots:
            export(run, new.path)
            where = f"Results are in {out}. To draw them: ntklab plot {shlex.quote(out)}"
        else:
            from ntklab.plots.save import write_outputs

            write_outputs(run, new, style, dpi, may_fork=can_fork())
        if plots and not kind_of(run).has_verdict:  # otherwise `ntklab verify` writes the report
            from ntklab.report.page import report_on

            report_on(run, new, target_error, style)
            where = f"Results and plots are in {out}. The report is {folder.report_path}"
    show(*tables_of(run))
    for each in notes_on(run):
        say(f"Note: {each}")
    if answer := answer_to(run, target_error):
        say(answer)
    say(where)


def compute(
    config: RunConfig,
    out: str | None,
    dry_run: bool,
    target_error: float | None,
    plots: bool,
    style: str | None,
    dpi: int | None,
) -> int:
    """Carry out `sweep` or `curve`."""
    if dry_run:
        _list_cells(config, out)
        return 0
    if not out:
        raise Refusal("say where the run goes, with --out FOLDER")
    warm_up = partial(_warm_up, config, plots)
    with finisher(warm_up, partial(_finish, out, target_error, plots, style, dpi)) as finish:
        from ntklab.studies.driver import completed

        if style is not None or dpi is not None:  # a bad one is refused now, before the training
            from ntklab.plots.style import style_settings

            style_settings(style, dpi)
        with completed(config, out, None, TerminalProgress()):
            finish()
    return 0
