"""Which cells of a stored run diverged, why, and what to change."""

import numpy as np
import xarray as xr

from ntklab.experiments.summary import axis_of, settings_of, where

SUBJECTS = {
    "diverged": "networks",
    "linear_diverged": "linear twins",
    "limit_diverged": "limit twins",
}


def batch_share(run: xr.Dataset) -> float:
    """B / P. It is NaN if the run does not say how many examples it trained on."""
    config = settings_of(run)
    if not config.training.batch_size:
        return 1.0
    examples = run.get("examples", config.data.train or np.nan)
    return float(config.training.batch_size / np.asarray(examples).item())


def why_diverged(run: xr.Dataset, flags: xr.DataArray, of_twins: bool = False) -> str:
    """Why these cells of one setting of a sweep diverged, and what to change."""
    training = settings_of(run).training
    key = "training.relative_rate" if training.relative_rate else "training.learning_rate"
    rate = training.learning_rate or float(run.learning_rate.where(flags).max())
    if not np.isfinite(rate):
        return "Lower the optimizer's step."
    top = float(run.top_eigenvalue.where(flags).max()) if "top_eigenvalue" in run else np.nan
    if np.isnan(top) or training.loss != "squared" or training.is_scheduled or training.decay:
        return f"The step is {rate:.3g}; lower {key}."
    if batch_share(run) != 1:
        return (
            f"The step, {rate:.3g}, is too large for batches of {training.batch_size}; lower {key}."
        )
    if rate >= (limit := 2 * (1 + training.momentum) / top):
        return (
            f"The step is {rate:.3g}, and the kernel's stability limit is {limit:.3g}; lower {key}."
        )
    stable = f"The step, {rate:.3g}, is stable for the kernel that it was set by"
    twins = run.get("linear_diverged", xr.zeros_like(flags))
    if of_twins or twins.where(flags).mean() > 0.5:
        return f"{stable}, but not for these narrow networks' own kernels; lower {key}."
    return (
        f"{stable}, but these networks are far from lazy, and leave that kernel. Raise the output "
        f"scale or the width, or lower {key}."
    )


def notes_on(run: xr.Dataset) -> list[str]:
    """A sentence for the networks and for each twin, if any diverged, at one setting."""
    notes, finished = [], int(run.finished.sum())
    for name, subject in SUBJECTS.items():
        if name not in run or not (count := int(run[name].sum())):
            continue
        remedy = "Lower training.learning_rate."
        if run.attrs["kind"] != "curve":
            remedy = why_diverged(run, run[name], of_twins=name != "diverged")
        if count < finished:
            notes.append(
                f"{count} of the {subject} diverged ({where(run[name], axis_of(run))}). No average "
                f"includes them. {remedy}"
            )
        else:
            notes.append(f"All {count} of the {subject} diverged. {remedy}")
            if name == "diverged":
                break
    return notes
