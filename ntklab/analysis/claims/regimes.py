"""How large the changes are, and which regime a network is in.

A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
uses the infinite-width NTK. `linear_gap` is the RMS distance from the network's test outputs to the
linear twin's. `is_lazy` asks that the kernel's relative drift is at most MOST_DRIFT (20%), and that
this gap is at most MOST_GAP (10%) of the function's change.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ntklab._util.notes import percent
from ntklab.analysis.datasets import axis_of, by_setting, final, is_compared, moments
from ntklab.analysis.rounding import is_rounding
from ntklab.theory.rules import MOST_DRIFT, MOST_GAP, is_lazy


@dataclass(frozen=True)
class Largest:
    """The means over seeds at a sweep's largest width or scale."""

    axis: str
    size: float
    kernel_drift: float
    linear_gap: float | None
    relative_gap: float | None
    """`linear_gap` as a share of how far the network's function moved in training."""
    near_twin: bool
    """Whether this network is itself close to linear, whatever the trend is."""

    def sentence(self, verdict: str) -> str:
        """The drift and the gap in a sentence. It begins with "But" if they oppose `verdict`."""
        against, gap = verdict == ("not lazy" if self.near_twin else "lazy"), ""
        if self.linear_gap is not None:
            gap = f", and the gap to the linear twin is {self.linear_gap:.2g}"
        limits = percent(MOST_DRIFT)
        if self.relative_gap is not None:
            gap += f" ({percent(self.relative_gap)} of the function's change)"
            limits += f" and {percent(MOST_GAP)}"
        near = "near its twin" if self.near_twin else f"not near its twin (tolerated: {limits})"
        return (
            f"{'But at' if against else 'At'} {self.axis} {self.size:g} the kernel moves by "
            f"{percent(self.kernel_drift)} on average{gap}: that network is {near}."
        )


def relative_gap(run: xr.Dataset) -> xr.DataArray:
    """Each network's last `linear_gap`, as a share of how far its function moved.

    It is 0 where the gap is down at rounding level, or if the run has no linear twin.
    """
    if "linear_gap" not in run:
        return xr.zeros_like(run.finished, float)
    # Runs stored in format 1 lack output_change. A function that fits has moved by about its
    # initial RMS error, so that error takes its place.
    first_error = run.test_error.isel(step=0, drop=True) ** 0.5
    moved = final(run, "output_change") if "output_change" in run else first_error
    gap = final(run, "linear_gap")
    return (gap / moved).where((gap != 0) & ~is_rounding(run, "linear_gap"), 0)


def at_largest(run: xr.Dataset) -> Largest | None:
    """How large the changes are at the largest size; None if no kernel's drift is known there."""
    axis = axis_of(run)

    def mean(values: xr.DataArray) -> float | None:
        value = float(moments(values.isel({axis: -1}).values)[0])
        return value if np.isfinite(value) else None

    if not is_compared(run) or (drift := mean(final(run, "kernel_drift"))) is None:
        return None
    gap = mean(final(run, "linear_gap")) if "linear_gap" in run else None
    share = mean(relative_gap(run))
    is_near = share is not None and is_lazy(drift, share)
    return Largest(axis, run[axis].values[-1].item(), drift, gap, gap and share, is_near)


def _median(values: xr.DataArray) -> xr.DataArray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NaN if none has one
        return values.median("seed")


def typical_final(run: xr.Dataset, name: str) -> xr.DataArray:
    """A variable's median over seeds at each setting's own last step, by setting and size."""
    return _median(by_setting(run, name))


def typical_gap(run: xr.Dataset) -> xr.DataArray:
    """The same for `relative_gap`. It is NaN at a setting that was not compared with its twins."""
    return _median(by_setting(run, "kernel_drift", relative_gap))


def regimes(run: xr.Dataset) -> xr.DataArray:
    """What most seeds do, at each setting and size: lazy, rich, catapult, diverged or missing.

    Rich means that the median final drift and gap are not lazy, by `rules.is_lazy`. A catapult is
    a network that converges although its linear twin diverges. Missing includes cells that were
    not compared with a twin, and those whose training followed rounding noise.
    """
    count, drift = run.finished.sum("seed"), typical_final(run, "kernel_drift")
    gap = typical_gap(run)
    regime = xr.where(is_lazy(drift.fillna(0), gap), "lazy", "rich")  # rounding blanks a drift
    is_measured = run.train_loss.isel(step=0, drop=True).notnull().any("seed")
    regime = xr.where(is_measured & (drift.notnull() | gap.notnull()), regime, "missing")
    if "linear_diverged" in run:
        catapults = (run.linear_diverged & ~run.diverged).sum("seed")
        regime = xr.where(2 * catapults > count, "catapult", regime)
    regime = xr.where(run.diverged.sum("seed") * 2 >= count, "diverged", regime)
    return xr.where(count == 0, "missing", regime).transpose(*drift.dims)
