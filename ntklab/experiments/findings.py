"""What stands out in a stored run: divergence, doubts about its theory, and departures from it."""

import json
import re
from collections import defaultdict

import numpy as np
import xarray as xr

from ntklab.experiments import divergence, grid, rounding
from ntklab.experiments.resume import has_wrong_rates
from ntklab.experiments.summary import (
    ROUNDED_ERROR,
    axis_of,
    final,
    mean_and_spread,
    settings_of,
    slices,
    where,
)
from ntklab.variables import NEAR_DRIFT, RICH

NOTABLE_GAP = 0.1
FALSE_ALARMS = 0.02  # the chance of a note where there is no gap, over all the sizes of a curve
PAIRED = 0.05  # the same for each size of a network, which always has some gap


def _of_rounding(run: xr.Dataset) -> list[str]:
    """For one setting of a sweep."""
    names = ("train_loss", "test_error", *rounding.RELATIVE, *rounding.DISTANCES)
    blanks = {name: rounding.is_blank(run, name) for name in names if name in run}
    places = [f"{n} at {where(flags, axis_of(run))}" for n, flags in blanks.items() if flags.any()]
    if not places:
        return []
    return [
        f"What rounding could have decided is blank: {'; '.join(places)}. {rounding.remedy(run)}"
    ]


def findings(run: xr.Dataset) -> list[str]:
    """What went wrong in the cells, setting by setting, and where they depart from the theory."""
    notes, is_curve = list(filter(None, [run.attrs.get("leak")])), run.attrs["kind"] == "curve"
    for setting, part in slices(run):
        found = divergence.notes_on(part) + ([] if is_curve else _of_rounding(part))
        notes += [f"At {grid.words(setting)}: {note}" if setting else note for note in found]
    if run.attrs.get("first_format", 1) == 1 and has_wrong_rates(settings_of(run)):
        notes.append(WRONG_RATES)
    return notes + (_of_curve(run) if is_curve else theory_notes(run))


WRONG_RATES = (
    "This run was trained under mup with rates that are wrong for an adaptive optimizer, so its "
    "features move more as the width grows. Train it again in a new folder."
)
UNCHECKED = (
    "An earlier release began this run, and checked none of its theory against a simulation. On "
    "narrow networks or skewed data those values can be far off."
)


def is_rich(run: xr.Dataset) -> xr.DataArray:
    """Where the kernel has moved too far for the theory, by width or scale."""
    return mean_and_spread(final(run, "kernel_drift"), "seed")[0] > RICH


def theory_notes(run: xr.Dataset) -> list[str]:
    """One note of each kind, though its numbers differ from width to width."""
    by_kind = defaultdict[str, dict[str, str]](dict)
    for width, _, note in (
        n.partition(": ") for n in json.loads(run.attrs.get("theory_notes", "[]"))
    ):
        by_kind[re.split(r"\d", note)[0]].setdefault(width, note)
    notes = []
    for by_width in by_kind.values():
        width, note = next(iter(by_width.items()))
        differ = len(set(by_width.values())) > 1
        figures = f" (Those figures are for width {width}.)" if differ else ""
        notes.append(f"At width {', '.join(sorted(by_width, key=float))}: {note}{figures}")
    if "theory_test_error" in run:
        if run.attrs.get("first_format", 1) < 3:
            notes.append(UNCHECKED)
        rich = is_rich(run) & final(run, "theory_test_error").notnull()
        if rich.any():
            notes.append(
                f"The kernel moved by more than {RICH:.0%} at {where(rich, axis_of(run))}. The "
                "theory takes it for fixed, so it does not describe those networks."
            )
    return notes


def _departure(errors: xr.DataArray, reference: xr.DataArray, chance: float) -> str:
    """The gaps that are large, and that the trials can show, by t-tests at this level."""
    from scipy.special import stdtrit

    gap, deviation, count = mean_and_spread(errors - reference, "trial")
    relative = gap / (mean_and_spread(errors, "trial")[0] - gap)
    enough = stdtrit(count - 1, 1 - chance / 2)
    notable = (abs(relative) > NOTABLE_GAP) & (abs(gap) > enough * deviation / np.sqrt(count))
    notable &= (abs(gap) > ROUNDED_ERROR) & np.isfinite(relative)
    return ", ".join(
        f"{gap_words(1 + float(r))} at {int(r.samples)} samples" for r in relative[notable.values]
    )


def gap_words(ratio: float) -> str:
    """Such as `+12%`, or `× 40` for a large ratio."""
    return f"{ratio - 1:+z.0%}" if ratio < 10 else f"× {ratio:.2g}"


def _of_drift(run: xr.Dataset, width: float) -> list[str]:
    """Whether a curve's networks of this width are too far from lazy for the theory."""
    if "kernel_drift" not in run or settings_of(run).model.scaling.learns_features:
        return []
    own = run.sel(width=width, drop=True)
    drift, gaps = mean_and_spread(own.kernel_drift, "trial")[0], ""
    if "width_theory_error" in own:
        gaps = _departure(own.test_error, own.width_theory_error, PAIRED / run.sizes["samples"])
    departs = f" It departs from the theory at that width: {gaps}." if gaps else ""
    if (moves := drift > NEAR_DRIFT).any():
        return [
            f"Width {width:.0f} is not lazy at {where(moves, 'samples')}: its kernel drifts by up "
            f"to {float(drift.max()):.0%}, and the theory takes it for fixed.{departs} Raise the "
            "width or training.output_scale."
        ]
    if gaps and drift.notnull().any():
        return [
            f"The kernel at width {width:.0f} drifts by up to {float(drift.max()):.0%}.{departs}"
        ]
    return []


def _of_formula(run: xr.Dataset) -> list[str]:
    """Where a curve's formula was not borne out by simulation, and what stands in its place."""
    notes = []
    if "width_theory_simulated" in run and (simulated := run.width_theory_simulated).any():
        notes.append(
            f"The theory at {where(simulated, 'width')} is in part a simulation of kernel "
            f"regression ({where(simulated, 'samples')}), since the formula is off there."
        )
    if "formula_holds" not in run:
        return notes + [UNCHECKED] * ("level" in run.dims and "degree" not in run.dims)
    fails, is_blank = ~run.formula_holds, run.theory_error.isnull()
    is_reached, on_sphere = run.samples <= run.most_simulated, "degree" in run.dims
    cases = {
        "A simulation does not confirm the theory's formula at {}.": fails & is_reached & on_sphere,
        "The formula is off at {}, so there the theory is a simulation of kernel regression.": (
            fails & ~is_blank & (not on_sphere)
        ),
        "There is no theory at {}: the error varies too much between training sets.": (
            is_blank & is_reached
        ),
        "There is no theory at {}: that is too large to simulate.": is_blank & ~is_reached,
    }
    return notes + [text.format(where(at, "samples")) for text, at in cases.items() if at.any()]


def _of_curve(run: xr.Dataset) -> list[str]:
    notes = _of_formula(run)
    if run.ill_conditioned.any():
        notes.append(
            "The kernel matrix was singular or ill-conditioned at "
            f"{where(run.ill_conditioned, 'samples')}; those fits are least squares of smallest "
            "norm. A ridge would steady them."
        )
    unconverged = run.finished & ~run.converged & ~run.diverged
    for width in run.width.values:
        learner, errors = f"Width {width:.0f}", run.test_error.sel(width=width, drop=True)
        if (late := unconverged.sel(width=width)).any():
            notes.append(
                f"{learner} had not converged in {int(late.sum())} trials "
                f"({where(late, 'samples')}), which are averaged in as they stood. "
                "Raise training.steps."
            )
        if np.isinf(width):
            if gaps := _departure(errors, run.theory_error, FALSE_ALARMS / run.sizes["samples"]):
                notes.append(f"Kernel regression departs from the theory: {gaps}.")
        elif np.inf in run.width and (
            gaps := _departure(errors, run.test_error.sel(width=np.inf, drop=True), PAIRED)
        ):
            notes.append(f"{learner} departs from kernel regression on the same examples: {gaps}.")
        if np.isfinite(width):
            notes += _of_drift(run, width)
    return notes
