"""What stands out in a stored learning curve: doubts about its theory, and departures from it.

A curve holds test errors by width, number of training examples and trial. Width ∞ is kernel
regression. The "formula" predicts that error from the kernel's spectrum (Bordelon, Canatar and
Pehlevan, 2020), and the run has checked it against simulated regressions. `theory_error` is the
prediction at infinite width, and `width_theory_error` that for a finite network's tangent kernel.
"""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ntklab._util.notes import Note, note
from ntklab.analysis.datasets import ROUNDED_ERROR, config_of, mean_and_spread, places_of
from ntklab.analysis.divergence import divergence_notes, rate_key
from ntklab.analysis.formats import UNCHECKED, format_notes
from ntklab.theory.rules import errors_agree, is_lazy

FALSE_ALARMS = 0.02  # the chance of a note on kernel regression without a true gap, over all sizes
PAIRED = 0.05  # the significance level of the t-tests for a network, which always has some gap


def gap_words(ratio: float) -> str:
    """A ratio as a gap: `+12%`, or `× 40` or `÷ 40` if it is large."""
    if 0 < ratio < 0.1:
        return f"÷ {1 / ratio:.2g}"
    return f"{ratio - 1:+z.0%}" if ratio < 10 else f"× {ratio:.2g}"


def _departures(errors: xr.DataArray, reference: xr.DataArray, level: float) -> str:
    """List the gaps between `errors` and `reference` as text, such as `+12% at 50 samples`.

    A gap is listed if the two do not agree, and a two-sided t-test over the trials finds it at the
    significance `level`. The text is empty if there is none.
    """
    from scipy.special import stdtrit

    gap, deviation, count = mean_and_spread(errors - reference, "trial")
    mean = mean_and_spread(errors, "trial")[0]
    relative = gap / (mean - gap)
    critical_gap = stdtrit(count - 1, 1 - level / 2) * deviation / np.sqrt(count)
    notable = ~errors_agree(mean - gap, mean, np.maximum(critical_gap, ROUNDED_ERROR))
    notable &= np.isfinite(relative) & np.isfinite(critical_gap)
    gaps = relative[notable.values]
    parts = (f"{gap_words(1 + float(each))} at {int(each.samples)} samples" for each in gaps)
    return ", ".join(parts)


def _on_formula(run: xr.Dataset) -> Iterator[Note]:
    """Notes on where no simulation confirmed the theory's formula, and what is stored there."""
    if "width_theory_simulated" in run and (simulated := run.width_theory_simulated).any():
        widths, sizes = places_of(simulated, "width"), places_of(simulated, "samples")
        wording = (
            "The theory at {widths} is in part a simulation of kernel regression ({sizes}), "
            "since the formula is off there."
        )
        yield note("formula_off", wording, widths=widths, sizes=sizes)
    on_sphere = "degree" in run.dims  # the degrees of spherical harmonics
    # `formula_holds` says at which sizes a simulation confirms the formula. UNCHECKED says that an
    # earlier release began the run, and made no such check.
    if "formula_holds" not in run:
        if "level" in run.dims and not on_sphere:
            yield UNCHECKED
        return
    is_unconfirmed, is_blank = ~run.formula_holds, run.theory_error.isnull()
    is_simulated = run.samples <= run.most_simulated
    kind, flagged = "formula_off", is_unconfirmed & ~is_blank
    wording = "The formula is off at {sizes}, so the theory is a simulation of kernel regression."
    if on_sphere:
        kind, flagged = "unconfirmed", is_unconfirmed & is_simulated
        wording = "A simulation does not confirm the theory's formula at {sizes}."
    if flagged.any():
        yield note(kind, wording, sizes=places_of(flagged, "samples"))
    if (varied := is_blank & is_simulated).any():
        wording = "There is no theory at {sizes}: the error varies too much between training sets."
        yield note("too_varied", wording, sizes=places_of(varied, "samples"))
    if (beyond := is_blank & ~is_simulated).any():
        wording = "There is no theory at {sizes}: that is too large to simulate."
        yield note("too_large", wording, sizes=places_of(beyond, "samples"))


def _on_networks(run: xr.Dataset, width: float) -> Iterator[Note]:
    """Notes if this width's networks did not converge, miss their prediction, or are not lazy."""
    part = run.sel(width=width, drop=True)
    if (unconverged := part.finished & ~part.converged & ~part.diverged).any():
        wording = (
            "Width {width:.0f} had not converged in {count} trials ({sizes}), which are averaged "
            "in as they stood. Raise training.steps."
        )
        count, sizes = int(unconverged.sum()), places_of(unconverged, "samples")
        yield note("not_converged", wording, width=width, count=count, sizes=sizes)
    if np.inf in run.width:
        regression = run.test_error.sel(width=np.inf, drop=True)
        if gaps := _departures(part.test_error, regression, PAIRED):
            wording = "Width {width:.0f} departs from kernel regression on the same data: {gaps}."
            yield note("departs", wording, width=width, gaps=gaps)
    # `learns_features` is true under muP, where no network is expected to be lazy.
    if "kernel_drift" not in run or config_of(run).model.scaling.learns_features:
        return
    drift, gaps = mean_and_spread(part.kernel_drift, "trial")[0], ""
    # A run of an earlier release has only the drift.
    linearization_error = mean_and_spread(
        part.get("linearization_error", 0 * part.kernel_drift), "trial"
    )[0]
    if "width_theory_error" in part:
        gaps = _departures(part.test_error, part.width_theory_error, PAIRED / run.sizes["samples"])
    departs = f" It departs from the theory at that width: {gaps}." if gaps else ""
    values = {"width": width, "drift": float(drift.max()), "departs": departs}
    if (not_lazy := ~is_lazy(drift.fillna(0), linearization_error.fillna(0))).any():
        wording = (
            "Width {width:.0f} is not lazy at {sizes}: its kernel drifts by up to {drift:.0%}"
            "{misses}. The theory takes the kernel for fixed.{departs} Raise the width or "
            "training.output_scale."
        )
        words = ", and its linearization misses up to {:.0%} of its change"
        values["misses"] = (
            words.format(float(linearization_error.max()))
            if (linearization_error > 0).any()
            else ""
        )
        yield note("not_lazy", wording, sizes=places_of(not_lazy, "samples"), **values)
    elif gaps and drift.notnull().any():
        wording = "The kernel at width {width:.0f} drifts by up to {drift:.0%}.{departs}"
        yield note("departs", wording, **values)


def curve_notes(run: xr.Dataset) -> list[Note]:
    """All notes on a learning curve's results."""
    notes = divergence_notes(run, lambda *_: f"Lower {rate_key(run)}.")
    notes += [*format_notes(run), *_on_formula(run)]
    if run.ill_conditioned.any():
        wording = (
            "The kernel matrix was singular or ill-conditioned at {sizes}; those fits are least "
            "squares of smallest norm. A ridge would steady them."
        )
        sizes = places_of(run.ill_conditioned, "samples")
        notes.append(note("ill_conditioned", wording, sizes=sizes))
    for width in run.width.values[np.isfinite(run.width.values)]:
        notes += _on_networks(run, width)
    if np.inf in run.width:
        errors = run.test_error.sel(width=np.inf, drop=True)
        if gaps := _departures(errors, run.theory_error, FALSE_ALARMS / run.sizes["samples"]):
            wording = "Kernel regression departs from the theory: {gaps}."
            notes.append(note("departs", wording, gaps=gaps))
    return notes
