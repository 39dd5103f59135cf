"""The files that hold a finished run for other programs: results.nc and summary.csv."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xarray as xr

from ntklab.analysis.summary import summarize
from ntklab.store.csv_files import write_table
from ntklab.store.ledger import our_files
from ntklab.store.outputs import NewOutputs, replacing

SUMMARY = "summary.csv"
PLOT_FORMATS = ("png", "pdf", "svg")


def export(run: xr.Dataset, folder: Path) -> None:
    """Write results.nc and summary.csv into this folder."""
    # In memory first, because HDF5 does not survive a full disk.
    (folder / "results.nc").write_bytes(run.to_netcdf(engine="h5netcdf"))
    write_table(summarize(run), folder / SUMMARY)


def plots_in(folder: Path) -> list[str]:
    """The names of the plots that ntklab has drawn into this folder."""
    return [path.name for path in our_files(folder) if path.suffix[1:] in PLOT_FORMATS]


@contextmanager
def finishing(folder: Path) -> Iterator[NewOutputs]:
    """Yield a staging folder for a run's outputs, and swap them into `folder` on success.

    The block must write summary.csv. If that differs from the earlier one, the earlier report,
    extrapolation and plots are out of date, and those that the block does not replace are removed.
    """
    with replacing(folder) as new:
        yield new
        earlier = folder / SUMMARY
        if not (earlier.is_file() and earlier.read_bytes() == (new.path / SUMMARY).read_bytes()):
            new.outdated |= {"report.html", "extrapolation.csv", *plots_in(folder)}
