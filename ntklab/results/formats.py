"""What is wrong with the numbers in runs that began in an earlier format."""

import xarray as xr

from ntklab.notes import Note, note
from ntklab.results.datasets import config_of

WRONG_RATES = note(
    "wrong_rates",
    "This run was trained under mup with rates that are wrong for an adaptive optimizer, so its "
    "features move more as the width grows. Train it again in a new folder.",
)
UNCHECKED = note(
    "unchecked_theory",
    "An earlier release began this run, and checked none of its theory against a simulation. On "
    "narrow networks or skewed data those values can be far off.",
)


def format_notes(run: xr.Dataset) -> list[Note]:
    """Notes if the run has format 1's wrong learning rates for muP, or leaked its test rows."""
    config, notes = config_of(run), []
    is_adaptive_mup = config.model.scaling.learns_features and not config.training.is_sgd
    if is_adaptive_mup and run.attrs.get("first_format", 1) == 1:
        notes.append(WRONG_RATES)
    if leak := run.attrs.get("leak"):
        notes.append(Note("leak", leak))
    return notes
