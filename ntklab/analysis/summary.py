"""A stored run as a table of means over its seeds or trials. It is stored as summary.csv."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ntklab._util.notes import Setting
from ntklab.analysis.datasets import (
    ROUNDED_ERROR,
    Run,
    axis_of,
    is_compared,
    mean_and_error,
    moments,
    opened,
    slices,
)
from ntklab.config.kinds import for_kind_of


def summarize_curve(run: xr.Dataset) -> pd.DataFrame:
    """A row for each width (∞ is kernel regression) and each number of examples."""
    mean, error = mean_and_error(run.test_error)
    columns = {"theory_error": run.theory_error, "test_error": mean, "test_error_sem": error}
    resolved = mean.where(mean > ROUNDED_ERROR)
    columns["ratio_to_theory"] = resolved / run.theory_error.where(run.theory_error > 0)
    if "width_theory_error" in run:
        columns["width_theory_error"] = run.width_theory_error
        columns["ratio_to_width_theory"] = resolved / run.width_theory_error.where(lambda e: e > 0)
    if is_compared(run):
        columns["kernel_drift"] = mean_and_error(run.kernel_drift)[0]
    if "test_accuracy" in run:
        columns["test_accuracy"] = mean_and_error(run.test_accuracy)[0]
    columns["trials"] = run.test_error.count("trial")
    columns["not_converged"] = (run.finished & ~run.converged & ~run.diverged).sum("trial")
    columns["diverged"] = run.diverged.sum("trial")
    return xr.Dataset(columns).to_dataframe(["width", "samples"]).reset_index()


def _of_setting(run: xr.Dataset, setting: Setting) -> pd.DataFrame:
    """A row for each width or scale: last-step means and deviations over seeds, and flag counts."""
    axis, end = axis_of(run), run.isel(step=-1, drop=True)
    columns: dict[str, Any] = {**setting, axis: run[axis].values}
    columns["seeds"] = (run.finished.values & ~run.diverged.values).sum(axis=1)
    for name, variable in end.data_vars.variables.items():
        if variable.dims == (axis,):
            columns[str(name)] = variable.values
        elif variable.dims == (axis, "seed") and variable.dtype == bool:
            columns[str(name)] = variable.values.sum(axis=1)
        elif variable.dims in ((axis, "seed"), (axis, "seed", "layer")):
            mean, deviation = (part.reshape(len(part), -1) for part in moments(variable.values, 1))
            labels = [f"{name}_{n}" for n in run.layer.values] if variable.ndim > 2 else [str(name)]
            for index, label in enumerate(labels):
                columns |= {label: mean[:, index], f"{label}_std": deviation[:, index]}
    if "theory_test_error" in columns:
        theory = columns["theory_test_error"]
        columns["ratio_to_theory"] = columns["test_error"] / np.where(theory > 0, theory, np.nan)
    unwanted = ["finished", "learning_rate_std", "weight_decay_std"]
    return pd.DataFrame(columns).drop(columns=unwanted, errors="ignore")


def summarize_sweep(run: xr.Dataset) -> pd.DataFrame:
    """A row for each setting of the grid, and each width or scale."""
    parts = [_of_setting(part, setting) for setting, part in slices(run)]
    return pd.concat(parts, ignore_index=True)


def summarize_watch(run: xr.Dataset) -> pd.DataFrame:
    """A row for each step, with each variable that is one number there."""
    names = [name for name, variable in run.data_vars.items() if variable.dims == ("step",)]
    return run[names].to_dataframe().reset_index()


SUMMARIES = {
    "sweep": summarize_sweep,
    "fine-tuning": summarize_sweep,
    "curve": summarize_curve,
    "watch": summarize_watch,
}


def summarize(run: Run) -> pd.DataFrame:
    """Summarize a run as a table of means over its seeds or trials.

    A sweep has a row for each setting and each width or scale. A learning curve has a row for each
    width and number of examples, where width ∞ is kernel regression.
    """
    return for_kind_of(run := opened(run), SUMMARIES, "summary")(run)
