"""How many examples kernel regression needs: by the formula, or by a stored learning curve.

The formula is `learning_curve`, which predicts the test error from the kernel's spectrum (Bordelon,
Canatar and Pehlevan, 2020). A learning-curve run stores `expected_error`: the formula's value where
a simulation confirms it, and else the simulation's.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab.prediction.search import SampleSize, fewest_examples
from ntklab.theory.curves import LearningCurve, learning_curve, tail_is_learned
from ntklab.theory.rules import AGREEMENT
from ntklab.theory.spectrum import Spectrum, non_negative_vector

MOST_SAMPLES = 10**15
TOO_VARIED = "the error varies too much between training sets for a mean to be given"


def _grid(most: int) -> np.ndarray:
    return np.unique(np.r_[0, np.geomspace(1, max(most, 1), 1500).round()].clip(max=most))


def samples_needed(
    spectrum: Spectrum,
    target_power: ArrayLike,
    error: float,
    ridge: float = 0.0,
    noise_var: float = 0.0,
    *,
    initial: Spectrum | None = None,
) -> SampleSize:
    """The smallest P at which `learning_curve`, with the same arguments, is at most `error`."""

    def curve_at(samples: ArrayLike) -> LearningCurve:
        return learning_curve(spectrum, target_power, samples, ridge, noise_var, initial=initial)

    checks.instance("spectrum", spectrum, Spectrum)
    power = non_negative_vector("target_power", target_power)[: spectrum.max_degree + 1]
    unlearnable = power[np.isinf(spectrum.log_eigenvalues[: len(power)])].sum()
    if unlearnable > (error := checks.positive("the target error", error)):
        return SampleSize(
            None,
            f"No number of examples reaches an error of {error:g}: the target has a power of "
            f"{unlearnable:.3g} in modes that this kernel cannot learn.",
        )
    grid, most, beyond = _grid(MOST_SAMPLES), MOST_SAMPLES, ""
    if (late := tail_is_learned(spectrum, grid, curve_at(grid).kappa)).any():
        most = int(grid[np.argmax(late) - 1])
        beyond = f" To look further, the spectrum needs degrees beyond {spectrum.max_degree}."
    search = fewest_examples(lambda sizes: curve_at(sizes).error, error, _grid(most))
    if (count := search.samples) is None:
        return SampleSize(
            None,
            f"No number of examples up to {most:,} reaches an error of {error:g}; the lowest "
            f"is {search.lowest:.3g}.{beyond}",
        )
    text = f"The theory reaches an error of {error:g} with {count:,} examples."
    return SampleSize(count, " ".join([text + search.rises_again(), *curve_at([count]).notes]))


def _source(run: Any, size: int) -> str:
    """A sentence on where a stored curve's `expected_error` at this size comes from."""
    if not run.expected_formula_holds.sel(expected_samples=size):
        return "That is from a simulation of kernel regression, which the formula misses there."
    if size <= (most := int(run.most_simulated)):
        return "That is the formula's, which a simulation of kernel regression confirms."
    return f"That is the formula's, which a simulation confirms at {most:,} examples."


def examples_needed(run: Any, error: float) -> SampleSize:
    """The fewest examples with which kernel regression reaches `error`, by a curve's dataset."""
    error = checks.positive("the target error", error)
    if "expected_error" not in run:
        why = "its model has no kernel at infinite width"
        if "level" in run.dims:
            why = "an earlier release stored it without a simulation. Make it again in a new folder"
        return SampleSize(None, f"This run cannot say how many examples reach an error: {why}.")
    stored, sizes = run.expected_error.to_series(), run.expected_samples.values
    search = fewest_examples(lambda at: stored.reindex(at).values, error, sizes, closeness=math.inf)
    if not (known := search.answered):
        return SampleSize(None, f"How many examples it takes cannot be told: {TOO_VARIED}.")
    if (enough := search.enough) is None:
        has_gaps = stored.loc[known[0] : known[-1]].isna().any()
        gaps = f" At some smaller sizes {TOO_VARIED}." if has_gaps else ""
        return SampleSize(
            None,
            f"No number of examples up to {known[-1]:,} reaches an error of {error:g}; the lowest "
            f"is {search.lowest:.3g}.{gaps} Larger numbers could not be checked; add them to "
            "samples to measure them.",
        )
    if not search.is_bounded_below:
        unknown = f"The fewest examples that reach an error of {error:g} cannot be told"
        return SampleSize(None, f"{unknown}: below {enough:,}, which are enough, {TOO_VARIED}.")
    text = f"The theory reaches an error of {error:g} with {search.samples:,} examples."
    text += f" {_source(run, enough)}{search.rises_again(AGREEMENT)}"
    return SampleSize(search.samples, text)
