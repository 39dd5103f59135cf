"""What is said of each kind of result: its tables, its notes, and the answer to a target.

A *sweep* trains networks at several widths or output scales, and a *curve* on several numbers of
examples. A *watch* measures the user's own training loop. A *prediction* forecasts a sweep, and an
*extrapolation* takes a sweep's means to wider widths.
"""

from collections.abc import Callable
from typing import Any

import xarray as xr

from ntklab._util.notes import Note
from ntklab.analysis.claims.width import width_needed
from ntklab.analysis.curve_notes import curve_notes
from ntklab.analysis.sweep_notes import sweep_notes
from ntklab.config.kinds import for_kind_of
from ntklab.config.manifest import kind_name
from ntklab.prediction.sample_size import examples_needed
from ntklab.report import tables
from ntklab.report.forecast_tables import forecast_tables

TABLES = {
    "sweep": tables.sweep_tables,
    "fine-tuning": tables.sweep_tables,
    "curve": tables.curve_tables,
    "watch": tables.watch_tables,
    "prediction": forecast_tables,
    "extrapolation": tables.extrapolation_tables,
}
NOTES = {"sweep": sweep_notes, "fine-tuning": sweep_notes, "curve": curve_notes}
ANSWERS: dict[str, Callable[..., Any]] = {"sweep": width_needed, "curve": examples_needed}


def tables_of(run: xr.Dataset) -> list[tables.Table]:
    """The tables that a command prints, and that a report shows."""
    return for_kind_of(run, TABLES, "tables")(run)


def notes_on(run: xr.Dataset) -> list[Note]:
    """What stands out in a run's results."""
    return NOTES[kind_name(run)](run) if kind_name(run) in NOTES else []


def answer_to(run: xr.Dataset, target: float | None) -> str | None:
    """A sentence on the width or the examples that reach `target`; None for other kinds of run.

    For a sweep, `target` bounds the gap between the network's outputs and those under the analytic
    NTK. For a curve it is a test error.
    """
    has_answer = target is not None and kind_name(run) in ANSWERS
    return ANSWERS[kind_name(run)](run, target).statement if has_answer else None
