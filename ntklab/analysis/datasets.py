"""Read a run's dataset: its config, the settings of its grid, and statistics over its seeds.

A grid lists values for some config keys. Each key is a dimension of the dataset, and a setting is
one combination of values. A cell is one unit of a run's work, such as one seed at one width. A
network's twins are its linearization and its infinite-width limit, trained beside it.
"""

import itertools
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from ntklab._util.checks import Refusal
from ntklab._util.notes import Setting, value_words
from ntklab.config import grid
from ntklab.config.kinds import KINDS, kind_of
from ntklab.config.manifest import kind_name
from ntklab.config.variables import TWINS
from ntklab.store.folder import open_run

RATES = ("learning_rate", "relative_rate")  # the dimensions of a grid that set the learning rate
ROUNDED_ERROR = 1e-16  # a squared error below this is rounding, and has no ratio to another
Run = xr.Dataset | str | os.PathLike[str]
"""A run's dataset, or its folder."""


def opened(run: Run) -> xr.Dataset:
    """Return a run's dataset, opening it first if `run` is a folder."""
    if not isinstance(run, xr.Dataset | str | os.PathLike):
        raise Refusal(f"this needs a run, as its dataset or its folder, not a {type(run).__name__}")
    return run if isinstance(run, xr.Dataset) else open_run(run)


def check_has_results(run: xr.Dataset) -> None:
    """Refuse a stored run of which no cell is finished."""
    if not run.finished.any():
        raise Refusal("this run has no finished cell yet; repeat its command to go on")


@lru_cache(maxsize=256)
def _parsed(kind: str, text: str, fixed: tuple[tuple[str, Any], ...] = ()) -> Any:
    """The config in this JSON text, with the `fixed` dimensions of its grid put in."""
    config = KINDS[kind].config_from(json.loads(text))
    return grid.narrowed(config, dict(fixed)) if fixed else config


def _whole_grid(run: xr.Dataset) -> dict[str, list]:
    """The grid that the run was computed on, whatever has been selected from it since."""
    return _parsed(kind_name(run), run.attrs["config"]).grid if kind_of(run).config else {}


def config_of(run: xr.Dataset) -> Any:
    """The run's config. Where one value of a grid's axis is selected, the config has that value."""
    names = list(map(grid.dimension, _whole_grid(run)))
    for name in (name for name in names if name not in run.coords):
        raise Refusal(f"this run no longer says which {name} it has; select without drop=True")
    fixed = tuple((name, run[name].item()) for name in names if name not in run.dims)
    return _parsed(kind_name(run), run.attrs["config"], fixed)


def is_compared(run: xr.Dataset) -> bool:
    """Whether the run has twins and kernels, which `training.compare = false` leaves out."""
    return "kernel_drift" in run


def grid_dims(run: xr.Dataset) -> list[str]:
    """The dimensions of the run's grid, apart from those of which one value is selected."""
    return list(map(grid.dimension, config_of(run).grid)) if _whole_grid(run) else []


def numeric_dims(run: xr.Dataset) -> list[str]:
    """The dimensions of the run's grid that have several numbers, other than its rates."""
    dims = [dim for dim in grid_dims(run) if dim not in RATES]
    return [dim for dim in dims if run[dim].dtype.kind in "iuf" and run.sizes[dim] > 1]


def trimmed(run: xr.Dataset) -> xr.Dataset:
    """One setting of a grid, without the steps, layers and variables that only others have.

    Any other run comes back as it is.
    """
    if grid_dims(run) or not _whole_grid(run):
        return run
    if {"training.steps", "training.checkpoints"} & set(_whole_grid(run)):
        steps = config_of(run).training.checkpoint_steps()
        run = run.isel(step=np.isin(run.step, steps), missing_dims="ignore")
    is_measured = run.train_loss.isel(step=0).notnull() & ~run.diverged
    if not is_measured.any():  # then nothing shows what this setting has
        return run
    blank = [str(n) for n, v in run.data_vars.items() if v.dtype.kind == "f" and v.isnull().all()]
    # A twin's variables may be blank because it diverged, and `learning_rate` because the
    # user's optimizer sets its own.
    kept = [f"{twin}_" for twin in TWINS if np.any(run.get(f"{twin}_diverged", False))]
    unused = [n for n in blank if n != "learning_rate" and not n.startswith(tuple(kept))]
    run = run.drop_vars(unused)
    others = [dim for dim in run.layer_distance.dims if dim != "layer"]
    return run.isel(layer=run.layer_distance.notnull().any(others).values)


def all_settings(run: xr.Dataset, dims: Sequence[str]) -> list[Setting]:
    """Every combination of the run's coordinates along these dimensions."""
    combinations = itertools.product(*(run[dim].values.tolist() for dim in dims))
    return [dict(zip(dims, values, strict=True)) for values in combinations]


def slices(run: xr.Dataset) -> Iterator[tuple[Setting, xr.Dataset]]:
    """Yield (setting, the run at that setting) over the grid. Without a grid, yield ({}, run)."""
    for setting in all_settings(run, grid_dims(run)):
        yield setting, trimmed(run.sel(setting))


def axis_of(run: xr.Dataset) -> str:
    """What a sweep varies: "width" or "scale"."""
    return "scale" if "scale" in run.dims else "width"


def places_of(flags: xr.DataArray, axis: str) -> str:
    """The values along an axis at which any flag is set, in words: `width 32, 64`."""
    values = flags[axis][flags.any([dim for dim in flags.dims if dim != axis])].values.tolist()
    return f"{axis} " + ", ".join(map(value_words, values))


def final(run: xr.Dataset, name: str, layer: int | str | None = None) -> xr.DataArray:
    """A sweep's variable at the last step, by width (or scale) and seed."""
    values = run[name].isel(step=-1, missing_dims="ignore", drop=True)
    if layer is not None:  # a grid that mixes numbered and named layers holds all as text
        values = values.sel(layer=str(layer) if run.layer.dtype.kind in "UO" else layer, drop=True)
    return values


def predicted_end(run: xr.Dataset) -> xr.Dataset:
    """One setting of a prediction, by width, at its config's own examples and last step."""
    return run.sel(samples=int(run.examples), step=config_of(run).training.steps)


def by_setting(
    run: xr.Dataset, name: str, values_of: Callable[[xr.Dataset], xr.DataArray] | None = None
) -> xr.DataArray:
    """A variable at each setting's own last step, by the grid, width (or scale) and seed.

    If given, `values_of` computes one setting's values from its dataset, in place of `final`.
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
    """Return (median, low, high): the median along the last axis, and its confidence interval.

    The ends are the k-th lowest and the k-th highest value, which hold the true median with a
    chance of 95% for any distribution. With fewer than nine values they are the lowest and the
    highest.
    """
    count, ordered = values.shape[-1], np.sort(values, axis=-1)
    below = itertools.accumulate(math.comb(count, k) for k in range(count // 2))
    # Each end may miss the true median with a chance of 1 in 40, which is half of 5%.
    skipped = max(sum(40 * ways <= 2**count for ways in below) - 1, 0)
    return np.median(values, axis=-1), ordered[..., skipped], ordered[..., -1 - skipped]


def moments(values: np.ndarray, axis: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of the values that are not NaN."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # one value has no deviation: NaN says so
        return np.nanmean(values, axis), np.nanstd(values, axis, ddof=1)


def mean_and_spread(values: xr.DataArray, over: str) -> tuple[xr.DataArray, ...]:
    """The mean, the standard deviation and the count, over a dimension, of what is not NaN."""
    count = values.count(over)
    mean, deviation = moments(values.values, values.dims.index(over))
    return count.copy(data=mean), count.copy(data=deviation), count


def mean_and_error(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The mean over trials, and its standard error."""
    mean, deviation, count = mean_and_spread(values, "trial")
    return mean, deviation / np.sqrt(count)
