"""Find the values in a stored sweep that are as small as floating-point rounding error.

Two kinds of variable are at risk. DRIFTS are the relative changes of the features and the kernel,
and are rounding below EPSILONS (10) machine epsilons. GAPS are the RMS distances from a network's
outputs to those of its twins (its linearization and its infinite-width limit), and are rounding
below `output_level`. A cell is one seed at one width or output scale.
"""

import numpy as np
import xarray as xr

from ntklab.analysis.datasets import config_of, final
from ntklab.config.variables import DRIFTS, EPSILONS, GAPS

REDUCED = 1e-4  # the epsilon of products in TF32 or bfloat16, once many have been summed


def _epsilon(run: xr.Dataset) -> float:
    """The machine epsilon of the run's matrix products."""
    training = config_of(run).training
    is_reduced = training.precision != "highest" and training.dtype == "float32"
    return REDUCED if is_reduced else float(np.finfo(training.dtype).eps)


def output_level(run: xr.Dataset) -> xr.DataArray:
    """The RMS difference of outputs that rounding could account for, for each cell.

    It is the run's variable `rounding`, or more under reduced precision. For a run that lacks that
    variable, the network's initial output is taken to be of size 1.
    """
    config = config_of(run)
    scale = run["scale"] if "scale" in run.coords else config.training.output_scale
    width = run.width if "width" in run.coords else config.widths[0]
    usual = EPSILONS * _epsilon(run) * scale * config.model.scaling.output_factor(width)
    usual = usual * xr.ones_like(run.finished, float)
    if "rounding" not in run:
        return usual
    return np.fmax(run.rounding, usual) if _epsilon(run) == REDUCED else run.rounding.fillna(usual)  # type: ignore[return-value]


def is_blank(run: xr.Dataset, name: str) -> xr.DataArray:
    """In which cells a variable's last value is NaN because of rounding, and not of divergence."""
    twin = run.get(f"{name.removesuffix('_gap')}_diverged", np.False_)
    return final(run, name).isnull() & run.finished & ~run.diverged & ~twin


def is_rounding(run: xr.Dataset, name: str) -> xr.DataArray:
    """At which widths or scales a variable ends at rounding level in at least half the seeds.

    A value that was set to NaN for rounding counts too. Only DRIFTS and GAPS are ever flagged.
    """
    values = final(run, name)
    if name not in DRIFTS + GAPS or (values == 0).all():
        return xr.zeros_like(run.finished.any("seed"))
    level = output_level(run) if name in GAPS else EPSILONS * _epsilon(run)
    return (is_blank(run, name) | (values < level)).mean("seed") >= 0.5


def remedy(run: xr.Dataset) -> str:
    """A sentence on how to get this run above rounding level."""
    if config_of(run).training.dtype == "float32":
        return "Set training.dtype to float64."
    return "Train further, or at smaller sizes."
