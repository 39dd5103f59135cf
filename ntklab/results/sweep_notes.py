"""What stands out in a stored sweep: divergence, rounding, and doubts about its theory."""

import json
from collections.abc import Iterator
from functools import partial

import xarray as xr

from ntklab.notes import Note, note
from ntklab.results import rounding
from ntklab.results.coordinates import coordinate_notes
from ntklab.results.datasets import axis_of, final, mean_and_spread, places_of, slices
from ntklab.results.divergence import divergence_notes, why_diverged
from ntklab.results.formats import UNCHECKED, format_notes
from ntklab.variables import DRIFTS, GAPS, RICH


def is_rich(run: xr.Dataset) -> xr.DataArray:
    """At which widths or scales the kernel has moved too far for the theory."""
    return mean_and_spread(final(run, "kernel_drift"), "seed")[0] > RICH


def _on_rounding(run: xr.Dataset) -> Iterator[Note]:
    """A note on the values of one setting that are NaN because rounding could have decided them."""
    names = [name for name in ("train_loss", "test_error", *DRIFTS, *GAPS) if name in run]
    blanks = {name: rounding.is_blank(run, name) for name in names}
    if places := [f"{n} at {places_of(at, axis_of(run))}" for n, at in blanks.items() if at.any()]:
        wording = "What rounding could have decided is blank: {places}. {remedy}"
        yield note("rounding", wording, places="; ".join(places), remedy=rounding.remedy(run))


def sweep_notes(run: xr.Dataset) -> list[Note]:
    """All notes on a sweep's results. In a grid, each says at which setting it holds."""
    notes = format_notes(run)
    for setting, part in slices(run):
        on_part = [*divergence_notes(part, partial(why_diverged, part)), *_on_rounding(part)]
        on_part += coordinate_notes(part)
        notes += [each.at(setting) for each in on_part]
    notes += [Note("theory", text) for text in json.loads(run.attrs.get("theory_notes", "[]"))]
    if "theory_test_error" not in run:
        return notes
    if run.attrs.get("first_format", 1) < 3:
        notes.append(UNCHECKED)
    if (rich := is_rich(run) & final(run, "theory_test_error").notnull()).any():
        wording = (
            "The kernel moved by more than {share:.0%} at {sizes}. The theory takes it for "
            "fixed, so it does not describe those networks."
        )
        notes.append(note("not_lazy", wording, share=RICH, sizes=places_of(rich, axis_of(run))))
    return notes
