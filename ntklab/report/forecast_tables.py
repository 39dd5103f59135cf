"""What `predict` returned, as tables of text with a column for each width."""

import numpy as np
import xarray as xr

from ntklab.config.kinds import is_fine_tuning
from ntklab.notes import value_words
from ntklab.report.tables import Table, number, starred
from ntklab.results.datasets import all_settings, config_of, grid_dims, predicted_end

# The rows of the last table, with the format of their numbers.
AT_THE_END = {
    "test_error": ".3g",
    "test_error_se": ".2g",
    "test_accuracy": ".3f",
    "test_accuracy_se": ".3f",
    "train_loss": ".3g",
}
OVER_ALL_STEPS = {"best_error": ".3g", "best_step": ".0f"}
FOR_THE_TARGET = {"samples_needed": ".0f", "steps_needed": ".0f"}


def _table(title: str, heading: str, rows: list[list[str]], run: xr.Dataset) -> Table:
    if is_fine_tuning(run):  # it has no widths, and all of it is simulated
        rows = [[cell.removesuffix("*") for cell in row] for row in rows]
        header = ["" if heading == "width" else heading, "predicted"]
        return Table(title.removesuffix(", by width"), header, rows)
    key = "; * simulated" if any(cell.endswith("*") for row in rows for cell in row[1:]) else ""
    return Table(title + key, [heading, *(f"{width:.10g}" for width in run.width.values)], rows)


def _errors(part: xr.Dataset) -> list[str]:
    """The test errors by width, with a star on those that no formula gave."""
    return list(map(starred, map(number, part.test_error.values), part.simulated.values))


def _with_se(part: xr.Dataset, name: str) -> list[str]:
    """A variable by width, with its standard error: `0.12 ± 0.003`."""
    pairs = zip(_numbers(part, name), part[f"{name}_se"].values, strict=True)
    return [text + ("" if np.isnan(se) else f" ± {se:.2g}") for text, se in pairs]


def _numbers(part: xr.Dataset, name: str) -> list[str]:
    form = (AT_THE_END | OVER_ALL_STEPS | FOR_THE_TARGET)[name]
    return [number(value, form) for value in part[name].values]


def _of_grid(run: xr.Dataset, dims: list[str]) -> list[Table]:
    """A row for each setting, at its own number of examples and its last step."""
    ends = {
        ", ".join(map(value_words, setting.values())): predicted_end(run.sel(setting))
        for setting in all_settings(run, dims)
    }
    tables, heading = [], ", ".join(dims)
    for name in (name for name in ("test_error", "test_accuracy") if name in run):
        rows = []
        for label, end in ends.items():
            stars = end.simulated.values & (name == "test_error")
            rows.append([label, *map(starred, _with_se(end, name), stars)])
        title = f"{name} ± standard error at the last step, by width"
        tables.append(_table(title, heading, rows, run))
    for name in (name for name in FOR_THE_TARGET if name in run):
        rows = [[label, *_numbers(end, name)] for label, end in ends.items()]
        tables.append(_table(f"{name}, by width", heading, rows, run))
    return tables


def forecast_tables(run: xr.Dataset) -> list[Table]:
    """The test error by step and by examples, and the config's own run; or each setting's."""
    if dims := grid_dims(run):
        return _of_grid(run, dims)
    train, last, end = int(run.examples), config_of(run).training.steps, predicted_end(run)
    steps = np.intersect1d([*10 ** np.arange(10), last], run.step)
    by_step = [[str(step), *_errors(run.sel(samples=train, step=step))] for step in steps]
    by_size = [[str(p), *_errors(run.sel(samples=p, step=last))] for p in run.samples.values]
    rows = [[f"{name} at step {last}", *_numbers(end, name)] for name in AT_THE_END if name in run]
    rows += [
        [name, *_numbers(end, name)] for name in OVER_ALL_STEPS | FOR_THE_TARGET if name in run
    ]
    target = ", and what the target needs" if "samples_needed" in run else ""
    return [
        _table(f"Test error with {train} examples, by width", "step", by_step, run),
        _table(f"Test error after {last} steps, by width", "samples", by_size, run),
        _table(f"With {train} examples{target}", "width", rows, run),
    ]
