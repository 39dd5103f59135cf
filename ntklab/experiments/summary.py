"""A stored run, reduced over its seeds or trials, and what stands out in it."""

import json
import os
import warnings
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ntklab.runs.folder import open_run

NOTABLE_GAP = 0.1
FEW_TRIALS = 5  # below it, a standard error is itself too uncertain to judge a gap by


def config_of(run: xr.Dataset) -> dict[str, Any]:
    """The run's config, nested as in a config file."""
    return json.loads(run.attrs["config"])


def axis_of(run: xr.Dataset) -> str:
    """What a sweep varies: "width" or "scale"."""
    return "scale" if "scale" in run.dims else "width"


def final(run: xr.Dataset, name: str, layer: int | None = None) -> xr.DataArray:
    """A sweep's variable at the last step, by width (or scale) and seed."""
    values = run[name].isel(step=-1, missing_dims="ignore", drop=True)
    return values if layer is None else values.sel(layer=layer, drop=True)


def mean_and_spread(values: xr.DataArray, over: str) -> tuple[xr.DataArray, ...]:
    """The mean, the standard deviation and the count of the values that are not NaN."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # one value has no deviation: NaN says so
        return values.mean(over), values.std(over, ddof=1), values.count(over)


def mean_and_error(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The mean over trials, and its standard error."""
    mean, deviation, count = mean_and_spread(values, "trial")
    return mean, deviation / np.sqrt(count)


def summarize(run: xr.Dataset | str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each width or scale of a sweep, or for each learner and size of a curve."""
    run = run if isinstance(run, xr.Dataset) else open_run(run)
    columns: dict[str, xr.DataArray] = {}
    if run.attrs["kind"] == "curve":
        mean, error = mean_and_error(run.test_error)
        columns = {"theory_error": run.theory_error, "test_error": mean, "test_error_sem": error}
        columns["ratio_to_theory"] = mean / run.theory_error
        if "test_accuracy" in run:
            columns["test_accuracy"] = mean_and_error(run.test_accuracy)[0]
        columns["trials"] = run.test_error.count("trial")
        columns["not_converged"] = (run.finished & ~run.converged & ~run.diverged).sum("trial")
        columns["diverged"] = run.diverged.sum("trial")
        return xr.Dataset(columns).to_dataframe(["width", "samples"]).reset_index()
    columns["seeds"] = (run.finished & ~run.diverged).sum("seed")
    for name, variable in run.data_vars.items():
        if variable.dtype == bool and name != "finished":
            columns[str(name)] = variable.sum("seed")
        elif variable.dtype != bool and "seed" in variable.dims and name != "step_loss":
            for layer in run.layer.values if "layer" in variable.dims else [None]:
                label = str(name) if layer is None else f"{name}_{layer}"
                mean, deviation, _ = mean_and_spread(final(run, str(name), layer), "seed")
                columns |= {label: mean, f"{label}_std": deviation}
    del columns["learning_rate_std"]
    return xr.Dataset(columns).to_dataframe().reset_index()


def findings(run: xr.Dataset) -> list[str]:
    """What went wrong in the cells, and where a learning curve departs from its theory."""
    notes = []
    subjects = {
        "diverged": "networks",
        "linear_diverged": "linear twins",
        "limit_diverged": "limit twins",
    }
    for name, subject in subjects.items():
        if name in run and (count := int(run[name].sum())):
            notes.append(
                f"{count} of the {subject} diverged ({_where(run[name], axis_of(run))}). "
                "No average includes them. Lower training.learning_rate."
            )
    return notes + (_curve_findings(run) if run.attrs["kind"] == "curve" else [])


def _where(flags: xr.DataArray, axis: str) -> str:
    values = flags[axis][flags.any([dim for dim in flags.dims if dim != axis])].values
    return f"{axis} " + ", ".join(f"{value:.10g}" for value in values)


def _curve_findings(run: xr.Dataset) -> list[str]:
    notes = []
    if run.ill_conditioned.any():
        notes.append(
            "The kernel matrix was singular or ill-conditioned at "
            f"{_where(run.ill_conditioned, 'samples')}; those fits are least squares of smallest "
            "norm. A ridge would steady them."
        )
    unconverged = run.finished & ~run.converged & ~run.diverged
    kernel = run.test_error.sel(width=np.inf, drop=True)
    for width in run.width.values:
        learner, errors = f"Width {width:.0f}", run.test_error.sel(width=width, drop=True)
        if (late := unconverged.sel(width=width)).any():
            notes.append(
                f"{learner} had not converged in {int(late.sum())} trials "
                f"({_where(late, 'samples')}), which are averaged in as they stood. "
                "Raise training.steps."
            )
        reference, against = (
            kernel.where(errors.notnull()),
            "kernel regression on the same examples",
        )
        if np.isinf(width):
            learner, reference, against = "Kernel regression", run.theory_error, "the theory"
        gap, error = mean_and_error(errors - reference)
        relative = gap / (mean_and_error(errors)[0] - gap)
        notable = (abs(relative) > NOTABLE_GAP) & ~(abs(gap) < 2 * error)
        if notable.any():
            gaps = ", ".join(
                f"{float(r):+.0%} at {int(r.samples)} samples" for r in relative[notable.values]
            )
            few = errors.count("trial")[notable.values].min() < FEW_TRIALS
            doubt = " With so few trials, that may be chance: raise trials." if few else ""
            notes.append(f"{learner} departs from {against}: {gaps}.{doubt}")
    return notes
