"""Which cells of a stored run diverged, why, and what to change.

A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
uses the infinite-width NTK. A cell is one network of the run, such as one seed at one width.
"""

from collections.abc import Callable

import numpy as np
import xarray as xr

from ntklab._util.notes import Note, note
from ntklab.analysis.datasets import axis_of, config_of, places_of
from ntklab.config.variables import TWINS

SUBJECTS = {"diverged": "networks"} | {f"{twin}_diverged": f"{twin} twins" for twin in TWINS}


def batch_share(run: xr.Dataset) -> float:
    """The batch size over the number P of training examples. NaN if the run does not record P."""
    config = config_of(run)
    if not config.training.batch_size:
        return 1.0
    examples = run.get("examples", config.data.train or np.nan)
    return float(config.training.batch_size / np.asarray(examples).item())


def rate_key(run: xr.Dataset) -> str:
    """The config key that sets this run's learning rate."""
    is_relative = config_of(run).training.relative_rate
    return "training.relative_rate" if is_relative else "training.learning_rate"


def why_diverged(run: xr.Dataset, flags: xr.DataArray, of_twins: bool = False) -> str:
    """Why the cells with these `flags` diverged, in one setting of a sweep, and what to change."""
    training, key = config_of(run).training, rate_key(run)
    rate = training.learning_rate or float(run.learning_rate.where(flags).max())
    if not np.isfinite(rate):
        return "Lower the optimizer's learning rate."
    top = float(run.top_eigenvalue.where(flags).max()) if "top_eigenvalue" in run else np.nan
    is_plain = not (training.is_scheduled or training.decay)
    if np.isnan(top) or not (is_plain and training.loss_function.is_squared_error):
        return f"The learning rate is {rate:.3g}; lower {key}."
    if batch_share(run) != 1:
        size = training.batch_size
        return f"The learning rate, {rate:.3g}, is too large for batches of {size}; lower {key}."
    if rate >= (limit := 2 * (1 + training.momentum) / top):
        stable = f"the kernel's stability limit is {limit:.3g}"
        return f"The learning rate is {rate:.3g}, and {stable}; lower {key}."
    stable = f"The learning rate, {rate:.3g}, is stable for the kernel that it was set by"
    twins = run.get("linear_diverged", xr.zeros_like(flags))
    if of_twins or twins.where(flags).mean() > 0.5:
        return f"{stable}, but not for these narrow networks' own kernels; lower {key}."
    return (
        f"{stable}, but these networks are far from lazy, and leave that kernel. Raise the output "
        f"scale or the width, or lower {key}."
    )


def divergence_notes(run: xr.Dataset, why: Callable[[xr.DataArray, bool], str]) -> list[Note]:
    """A note for the networks of one setting, and for each kind of twin, if any diverged.

    `why(flags, of_twins)` gives the cause and the remedy as text. `flags` marks the cells that
    diverged, and `of_twins` says whether it was their twins that did.
    """
    notes, finished = [], int(run.finished.sum())
    for name, subject in SUBJECTS.items():
        if name not in run or not (count := int(run[name].sum())):
            continue
        wording = "{count} of the {subject} diverged ({sizes}). No average includes them. {why}"
        if count >= finished:
            wording = "All {count} of the {subject} diverged. {why}"
        sizes, cause = places_of(run[name], axis_of(run)), why(run[name], name != "diverged")
        notes.append(note(name, wording, count=count, subject=subject, sizes=sizes, why=cause))
        if name == "diverged" and count >= finished:  # then the twins add nothing
            break
    return notes
