"""The files that hold a finished run for other programs: results.nc and summary.csv."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from ntklab.results.summary import summarize
from ntklab.runs.written import write_result


def export(run: xr.Dataset, folder: Path) -> None:
    """Write results.nc and summary.csv into the run's folder."""
    # In memory first, because HDF5 does not survive a full disk.
    netcdf = run.to_netcdf(engine="h5netcdf")
    write_result(folder / "results.nc", lambda file: file.write_bytes(netcdf))
    write_result(folder / "summary.csv", partial(write_table, summarize(run)))


def write_table(table: pd.DataFrame, file: Path) -> None:
    """Write a table without its index as CSV, in which text stays text."""
    table.map(_as_text).rename(columns=_as_text).to_csv(file, index=False)


def _as_text(value: Any) -> Any:
    """Put a quote before text that begins like a formula, which a spreadsheet would run."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
