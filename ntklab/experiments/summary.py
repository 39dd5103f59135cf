"""A stored run, cut into the settings of its grid and reduced over its seeds or trials."""

import itertools
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ntklab.checks import Refusal
from ntklab.experiments import grid
from ntklab.experiments.config import CurveConfig, SweepConfig, to_record, with_values
from ntklab.runs.folder import open_run

ROUNDED_ERROR = 1e-16  # a squared error below this is rounding, and has no ratio to another
Run = xr.Dataset | str | os.PathLike[str]
"""A run's dataset, or its folder."""


def opened(run: Run) -> xr.Dataset:
    """The dataset of a run."""
    return run if isinstance(run, xr.Dataset) else open_run(run)


@lru_cache(maxsize=256)
def _parsed(is_curve: bool, text: str, fixed: tuple[tuple[str, Any], ...]) -> Any:
    config = with_values(CurveConfig() if is_curve else SweepConfig(), json.loads(text))
    return (
        grid.narrowed(config, dict(fixed)) if isinstance(config, SweepConfig) and fixed else config
    )


def settings_of(run: xr.Dataset) -> Any:
    """The run's config. Where a value of its grid is selected, that value stands in it."""
    is_curve, text = run.attrs["kind"] == "curve", run.attrs["config"]
    names = list(map(grid.dimension, getattr(_parsed(is_curve, text, ()), "grid", ())))
    for name in (name for name in names if name not in run.coords):
        raise Refusal(f"this run no longer says which {name} it has; select without drop=True")
    fixed = tuple(
        (name, run[name].item()) for name in names if name in run.coords and name not in run.dims
    )
    return _parsed(is_curve, text, fixed)


def config_of(run: xr.Dataset) -> dict[str, Any]:
    """The same, nested as in a config file."""
    return to_record(settings_of(run))


def grid_dims(run: xr.Dataset) -> list[str]:
    """The dimensions of a sweep's grid."""
    return [
        name
        for name in map(grid.dimension, getattr(settings_of(run), "grid", ()))
        if name in run.dims
    ]


def trimmed(run: xr.Dataset) -> xr.Dataset:
    """One setting of a grid, without the steps, layers and variables that only others have."""
    if (
        run.attrs["kind"] == "curve"
        or grid_dims(run)
        or not json.loads(run.attrs["config"]).get("grid")
    ):
        return run
    if {"training.steps", "training.checkpoints"} & set(json.loads(run.attrs["config"])["grid"]):
        own = settings_of(run).training.checkpoint_steps()
        run = run.isel(step=np.isin(run.step, own), missing_dims="ignore")
    if (run.finished & ~run.diverged).any():
        absent = [n for n, v in run.data_vars.items() if v.dtype.kind == "f" and v.isnull().all()]
        twins = [
            t for t in ("linear", "limit") if f"{t}_diverged" in run and run[f"{t}_diverged"].any()
        ]
        run = run.drop_vars(
            [n for n in absent if n != "learning_rate" and str(n).partition("_")[0] not in twins]
        )
        others = [dim for dim in run.layer_distance.dims if dim != "layer"]
        run = run.isel(layer=run.layer_distance.notnull().any(others).values)
    return run


def slices(run: xr.Dataset) -> Iterator[tuple[grid.Setting, xr.Dataset]]:
    """Each setting of the grid, with its plain sweep. Without a grid there is one."""
    dims = grid_dims(run)
    for values in itertools.product(*(run[dim].values.tolist() for dim in dims)):
        setting = dict(zip(dims, values, strict=True))
        yield setting, trimmed(run.sel(setting))


def axis_of(run: xr.Dataset) -> str:
    """What a sweep varies: "width" or "scale"."""
    return "scale" if "scale" in run.dims else "width"


def where(flags: xr.DataArray, axis: str) -> str:
    """Such as `width 32, 64`: the values along an axis at which any flag is set."""
    values = flags[axis][flags.any([dim for dim in flags.dims if dim != axis])].values.tolist()
    return f"{axis} " + ", ".join(map(grid.shown, values))


def final(run: xr.Dataset, name: str, layer: int | str | None = None) -> xr.DataArray:
    """A sweep's variable at the last step, by width (or scale) and seed."""
    values = run[name].isel(step=-1, missing_dims="ignore", drop=True)
    if layer is not None:  # a grid that mixes numbered and named layers holds all as text
        values = values.sel(layer=str(layer) if run.layer.dtype.kind in "UO" else layer, drop=True)
    return values


def by_setting(
    run: xr.Dataset, name: str, values_of: Callable[[xr.Dataset], xr.DataArray] | None = None
) -> xr.DataArray:
    """A variable at each setting's own last step, by the grid, the size and the seed.

    `values_of` gives them for one setting, in place of `final`.
    """
    dims, rows = (*grid_dims(run), axis_of(run), "seed"), []
    for _, part in slices(run):
        values = part.finished * np.nan
        if name in part:
            values = values_of(part) if values_of else final(part, name)
        rows.append(values.broadcast_like(part.finished).transpose(*dims[-2:]).values)
    shape = [run.sizes[dim] for dim in dims]
    return xr.DataArray(np.reshape(rows, shape), {dim: run[dim] for dim in dims})


def median_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The median along the last axis, and the two ends of its interval.

    They are the k-th lowest and the k-th highest value, which hold the true median with a chance of
    95% for any distribution. With fewer than nine values they are the lowest and the highest.
    """
    count, ordered = values.shape[-1], np.sort(values, axis=-1)
    below = itertools.accumulate(math.comb(count, k) for k in range(count // 2))
    skipped = max(sum(40 * ways <= 2**count for ways in below) - 1, 0)
    return np.median(values, axis=-1), ordered[..., skipped], ordered[..., -1 - skipped]


def moments(values: np.ndarray, axis: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of the values that are not NaN."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # one value has no deviation: NaN says so
        return np.nanmean(values, axis), np.nanstd(values, axis, ddof=1)


def mean_and_spread(values: xr.DataArray, over: str) -> tuple[xr.DataArray, ...]:
    """The same over a dimension, and the count of those values."""
    count = values.count(over)
    return *(
        count.copy(data=part) for part in moments(values.values, values.dims.index(over))
    ), count


def mean_and_error(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The mean over trials, and its standard error."""
    mean, deviation, count = mean_and_spread(values, "trial")
    return mean, deviation / np.sqrt(count)


def _of_curve(run: xr.Dataset) -> pd.DataFrame:
    mean, error = mean_and_error(run.test_error)
    columns = {"theory_error": run.theory_error, "test_error": mean, "test_error_sem": error}
    resolved = mean.where(mean > ROUNDED_ERROR)
    columns["ratio_to_theory"] = resolved / run.theory_error.where(run.theory_error > 0)
    if "width_theory_error" in run:
        columns["width_theory_error"] = run.width_theory_error
        columns["ratio_to_width_theory"] = resolved / run.width_theory_error.where(lambda e: e > 0)
    if "kernel_drift" in run:
        columns["kernel_drift"] = mean_and_error(run.kernel_drift)[0]
    if "test_accuracy" in run:
        columns["test_accuracy"] = mean_and_error(run.test_accuracy)[0]
    columns["trials"] = run.test_error.count("trial")
    columns["not_converged"] = (run.finished & ~run.converged & ~run.diverged).sum("trial")
    columns["diverged"] = run.diverged.sum("trial")
    return xr.Dataset(columns).to_dataframe(["width", "samples"]).reset_index()


def _of_sweep(run: xr.Dataset, setting: grid.Setting) -> pd.DataFrame:
    axis, end = axis_of(run), run.isel(step=-1, drop=True)
    columns: dict[str, Any] = {**setting, axis: run[axis].values}
    columns["seeds"] = (run.finished.values & ~run.diverged.values).sum(axis=1)
    for name, variable in end.data_vars.variables.items():
        if variable.dims == (axis,):
            columns[str(name)] = variable.values
        elif variable.dims == (axis, "seed") and variable.dtype == bool:
            columns |= {} if name == "finished" else {str(name): variable.values.sum(axis=1)}
        elif variable.dims in ((axis, "seed"), (axis, "seed", "layer")):
            mean, deviation = (part.reshape(len(part), -1) for part in moments(variable.values, 1))
            labels = [f"{name}_{n}" for n in run.layer.values] if variable.ndim > 2 else [str(name)]
            for index, label in enumerate(labels):
                columns |= {label: mean[:, index], f"{label}_std": deviation[:, index]}
    if "theory_test_error" in columns:
        theory = columns["theory_test_error"]
        columns["ratio_to_theory"] = columns["test_error"] / np.where(theory > 0, theory, np.nan)
    settings = [f"{name}_std" for name in ("learning_rate", "weight_decay")]
    return pd.DataFrame({name: column for name, column in columns.items() if name not in settings})


def summarize(run: Run) -> pd.DataFrame:
    """A row for each setting and size of a sweep, or each learner and size of a curve."""
    run = opened(run)
    if run.attrs["kind"] == "curve":
        return _of_curve(run)
    return pd.concat([_of_sweep(part, setting) for setting, part in slices(run)], ignore_index=True)
