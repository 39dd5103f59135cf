"""The width at which a lazy network comes within a tolerance of its infinite-width limit.

It is read off a power law fitted to a sweep's `limit_gap`: the RMS distance, on the test inputs,
from the trained network to gradient descent under the analytic NTK (the "limit twin").
"""

import os
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ntklab._util import checks
from ntklab.analysis.claims.exponents import fit_variable
from ntklab.analysis.claims.verify import verify, with_verdict
from ntklab.analysis.datasets import grid_dims, trimmed
from ntklab.config.kinds import kind_of


@dataclass(frozen=True)
class WidthNeeded:
    """The width at which `limit_gap` falls to `tolerance`, as numbers and as a sentence."""

    tolerance: float
    statement: str
    width: float | None = None
    """None where the sweep supports no answer."""
    interval: tuple[float, float] | None = None
    """Its 95% interval, by bootstrap over the seeds. It assumes that the power law holds."""
    extrapolated: bool = False
    """Whether the width lies outside those that were run."""


def width_needed(run: xr.Dataset | str | os.PathLike[str], tolerance: float) -> WidthNeeded:
    """The width at which a typical seed's `limit_gap` falls to `tolerance`, by its power law."""
    tolerance, run = checks.positive("tolerance", tolerance), with_verdict(run)

    def unanswered(why: str) -> WidthNeeded:
        return WidthNeeded(tolerance, f"No width can be given for a gap of {tolerance:g}: {why}.")

    if (kind := kind_of(run)).is_judged_by_sizes:
        return unanswered(f"a {kind.noun} has no width")
    if grid_dims(run := trimmed(run)):
        return unanswered("select one setting of the grid first, as with run.sel(...) in Python")
    if "width" not in run.dims:
        return unanswered("that needs a sweep over widths")
    if "limit_gap" not in run:
        return unanswered(
            "that needs a limit twin, which only the built-in models and networks of stax layers "
            "can have. For another, read linear_gap by width"
        )
    if (verdict := verify(run).verdict) != "lazy":
        return unanswered(f"the verdict is '{verdict}'")
    fit = fit_variable(run, "limit_gap")
    if fit is None or fit.interval is None or fit.interval[1] > -0.1:
        return unanswered("the gap to the limit does not clearly fall with the width")
    log_width = (np.log(tolerance) - fit.intercept) / fit.exponent
    bounds = fit.around(log_width, (np.log(tolerance) - fit.resampled[1]) / fit.resampled[0])
    width, low, high = np.exp(np.clip([log_width, *(bounds or ())], 0, 700)).tolist()
    least, most = run.width.values[[0, -1]]
    extrapolated = not least <= width <= most
    answer = f"about width {_rounded(width)} (95% interval {_rounded(low)} to {_rounded(high)})"
    statement = f"The gap to the limit falls to {tolerance:g} at {answer}."
    if extrapolated:
        statement += f" This is an extrapolation: the sweep ran widths {least} to {most}."
    return WidthNeeded(tolerance, statement, width, (low, high), extrapolated)


def _rounded(width: float) -> str:
    return f"{float(f'{width:.3g}'):,.0f}" if width < 1e9 else f"{width:.2g}"
