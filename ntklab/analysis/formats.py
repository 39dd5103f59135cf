"""Warn of numbers that may be wrong in runs begun by an earlier release, and open a run.

Two attributes date a run. `first_format` is the version of the storage format in which it began.
`scaling_rule` says how a user's model was rescaled to muP or NTK scaling: rule 1 went by the
weights' shapes alone and checked nothing. That cannot matter at `base_width`, where all factors are
1, or if the run passes its coordinate check (each layer's change has the expected power of width).
"""

import os

import numpy as np
import xarray as xr

from ntklab._util import checks
from ntklab._util.notes import Note, note
from ntklab.analysis.coordinates import passes_coordinate_check
from ntklab.analysis.datasets import config_of, slices
from ntklab.config.kinds import kind_of
from ntklab.store import folder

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
BY_SHAPES = note(
    "scaled_by_shapes",
    "An earlier release rescaled this run's model by its shapes alone, and the run does not show "
    "that this was right. It was not if the model has a fixed-size layer between wide ones, a "
    "factor or a cap that depends on the width, heads that grow, or anything nonlinear or added "
    "after its readout. To find out, repeat the run's command: that trains nothing, and is refused "
    "for such a model.",
)


def scaling_notes(run: xr.Dataset) -> list[Note]:
    """A note for the first setting, if any, that scaling rule 1 may have got wrong."""
    if run.attrs.get("scaling_rule", 1) > 1 or not kind_of(run).config or "width" not in run.coords:
        return []

    def is_in_doubt(part: xr.Dataset) -> bool:
        base = config_of(part).model.scaling.base_width
        widths = part.width.values[np.isfinite(part.width.values)]
        return bool(base and (widths != base).any() and not passes_coordinate_check(part))

    return [BY_SHAPES.at(setting) for setting, part in slices(run) if is_in_doubt(part)][:1]


def open_run(path: str | os.PathLike[str]) -> xr.Dataset:
    """The results in a run folder.

    An incomplete run opens too, with a warning. Its missing cells are NaN, are False in
    `finished`, and are named in the attribute `missing`. A run from an earlier release opens with
    a warning if its model may have been rescaled wrongly; or if test rows may have reached its
    training, and that warning is in the attribute `leak`.
    """
    for each in scaling_notes(run := folder.open_run(path)):
        checks.warn(str(each))
    return run


def format_notes(run: xr.Dataset) -> list[Note]:
    """Notes if the run may have wrong learning rates for muP, or leaked its test rows."""
    config, notes = config_of(run), scaling_notes(run)
    is_adaptive_mup = config.model.scaling.learns_features and not config.training.is_sgd
    if is_adaptive_mup and run.attrs.get("first_format", 1) == 1:
        notes.append(WRONG_RATES)
    if leak := run.attrs.get("leak"):
        notes.append(Note("leak", leak))
    return notes
