"""What stands out in a stored sweep: divergence, rounding, and doubts about its theory.

A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
uses the infinite-width NTK. GAPS names the distances from the network's outputs to each twin's, and
DRIFTS the relative changes of its features and its kernel. The theory's line, `theory_test_error`,
predicts the linear twins' test error, so it describes the networks only where the two agree.
"""

import json
from collections.abc import Iterator
from functools import partial

import xarray as xr

from ntklab._util.notes import Note, note
from ntklab.analysis import rounding
from ntklab.analysis.coordinates import coordinate_notes, coordinate_notes_along
from ntklab.analysis.datasets import (
    ROUNDED_ERROR,
    axis_of,
    mean_and_spread,
    numeric_dims,
    places_of,
    slices,
)
from ntklab.analysis.divergence import divergence_notes, why_diverged
from ntklab.analysis.extrapolation import mup_limit
from ntklab.analysis.formats import UNCHECKED, format_notes
from ntklab.config.variables import DRIFTS, GAPS
from ntklab.theory.rules import AGREEMENT, errors_agree


def twin_holds(run: xr.Dataset) -> xr.DataArray:
    """At which sizes and steps the linear twins' mean test error holds for the networks.

    It does not hold if only the twins diverged. Where the networks have no error to compare, as
    after they diverged, nothing contradicts it.
    """
    twins = run.get("linear_test_error", run.test_error)
    both = run.test_error.where(twins.notnull()), twins.where(run.test_error.notnull())
    network, twin = (mean_and_spread(errors, "seed")[0] for errors in both)
    return errors_agree(twin, network, ROUNDED_ERROR) | run.test_error.isnull().all("seed")


def _on_theory(run: xr.Dataset) -> Iterator[Note]:
    """A note if one setting has a theory line that does not describe its networks."""
    if "theory_test_error" not in run:
        return
    if (misses := ~twin_holds(run) & run.theory_test_error.notnull()).any():
        wording = (
            "At {sizes} the linear twins' test error is over {share:.0%} from the networks' at "
            "some steps. The theory is that of the twins, so there it does not describe those "
            "networks, and its line is dotted."
        )
        sizes = places_of(misses, axis_of(run))
        yield note("twin_misses", wording, sizes=sizes, share=AGREEMENT)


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
        on_part += [*coordinate_notes(part), *_on_theory(part)]
        notes += [each.at(setting) for each in on_part]
    notes += [each for axis in numeric_dims(run) for each in coordinate_notes_along(run, axis)]
    if (limit := mup_limit(run)) is not None:
        notes += [Note("limit", text) for text in json.loads(limit.attrs["theory_notes"])]
    notes += [Note("theory", text) for text in json.loads(run.attrs.get("theory_notes", "[]"))]
    if "theory_test_error" in run and run.attrs.get("first_format", 1) < 3:
        notes.append(UNCHECKED)
    return notes
