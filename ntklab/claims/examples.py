"""How many examples are enough? The answer is read off a stored learning curve."""

import math

import numpy as np
import xarray as xr

from ntklab import checks
from ntklab.theory.sample_size import SampleSize


def _source(run: xr.Dataset, index: int) -> str:
    """A sentence on where the `expected_error` at this index comes from."""
    if not run.expected_formula_holds[index]:
        return "That is from a simulation of kernel regression, since the formula is off there."
    if run.expected_samples[index] <= (most := int(run.most_simulated)):
        return "That is the formula's, which a simulation of kernel regression confirms."
    return f"That is the formula's, which a simulation confirms at {most:,} examples."


def examples_needed(run: xr.Dataset, error: float) -> SampleSize:
    """The fewest examples with which kernel regression's mean error is at most `error`."""
    error = checks.positive("the target error", error)
    if "expected_error" not in run:
        why = "its model has no kernel at infinite width"
        if "level" in run.dims:
            why = "an earlier release stored it without a simulation. Make it again in a new folder"
        return SampleSize(None, f"This run cannot say how many examples reach an error: {why}.")
    sizes, errors = run.expected_samples.values, run.expected_error.values
    known, reached = np.flatnonzero(~np.isnan(errors)), errors <= error
    too_varied = "the error varies too much between training sets for a mean to be given"
    if not len(known):
        return SampleSize(None, f"How many examples it takes cannot be told: {too_varied}.")
    if not reached.any():
        gaps = f" At some smaller sizes {too_varied}." if len(known) <= known[-1] - known[0] else ""
        return SampleSize(
            None,
            f"No number of examples up to {sizes[known[-1]]:,.0f} reaches an error of {error:g}; "
            f"the lowest is {np.nanmin(errors):.3g}.{gaps} Larger numbers could not be checked; "
            "add them to samples to measure them.",
        )
    index = int(np.argmax(reached))
    needed = int(sizes[index])
    if index and np.isnan(errors[index - 1]):
        unknown = f"The fewest examples that reach an error of {error:g} cannot be told"
        return SampleSize(None, f"{unknown}: below {needed:,}, which are enough, {too_varied}.")
    if index:  # interpolate along the power law between this size and the one before
        logs = np.log(np.maximum(errors[[index, index - 1]], 1e-300))
        between = np.exp(np.interp(np.log(error), logs, np.log(sizes[[index, index - 1]])))
        needed = min(math.ceil(between), needed)
    source = _source(run, index)
    text = f"The theory reaches an error of {error:g} with {needed:,} examples. {source}"
    if len(again := sizes[index:][errors[index:] > 1.1 * error]):
        text += f" It is above that again between about {again[0]:,.0f} and {again[-1]:,.0f}."
    return SampleSize(needed, text)
