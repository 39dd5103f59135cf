"""What `predict` returned, as tables of text with a column for each width.

The linear twin is a network's linearization, trained by itself. Its variables begin with `linear_`.
A number's *route* names its source, such as a formula or *pilots*, which are narrower real
networks. A *setting* is one combination of the values in the config's grid. The *target* is a test
error to reach.
"""

import numpy as np
import xarray as xr

from ntklab._util.notes import value_words
from ntklab.analysis.datasets import all_settings, config_of, grid_dims, predicted_end
from ntklab.config.kinds import is_fine_tuning
from ntklab.report.tables import Table, number, with_standard_errors

# The rows about the config's own run, with the format of their numbers. Each has a `linear_` twin.
AT_THE_END = {
    "test_error": ".3g",
    "test_error_se": ".2g",
    "test_accuracy": ".3f",
    "test_accuracy_se": ".3f",
    "train_loss": ".3g",
}
OVER_ALL_STEPS = {"best_error": ".3g", "best_step": ".0f"}
FOR_THE_TARGET = {"samples_needed": ".0f", "samples_needed_se": ".0f", "steps_needed": ".0f"}
TWIN = "The linear twin, from its kernel alone"


def _table(title: str, heading: str, rows: list[list[str]], run: xr.Dataset) -> Table:
    """A table with a column for each width, or with one column if the model has no width."""
    if is_fine_tuning(run):
        return Table(title, [heading, "predicted"], rows)
    widths = [f"{width:.10g}" for width in run.width.values]
    return Table(f"{title}, by width", [heading or "width", *widths], rows)


def _with_route(part: xr.Dataset, name: str = "test_error") -> list[str]:
    """A variable by width, with its standard error and its route: `0.12 ± 0.003 (pilots)`."""
    pairs = zip(with_standard_errors(part, name), part.route.values, strict=True)
    return [text if route == "none" else f"{text} ({route})" for text, route in pairs]


def _numbers(part: xr.Dataset, name: str) -> list[str]:
    form = (AT_THE_END | OVER_ALL_STEPS | FOR_THE_TARGET)[name.removeprefix("linear_")]
    return [number(value, form) for value in part[name].values]


def _of_grid(run: xr.Dataset, dims: list[str]) -> list[Table]:
    """A row for each setting, at its own number of examples and its last step."""
    ends = {
        ", ".join(map(value_words, setting.values())): predicted_end(run.sel(setting))
        for setting in all_settings(run, dims)
    }
    last = "± standard error at the last step"
    shown = {
        "test_error": (_with_route, f"test_error {last}"),
        "test_accuracy": (with_standard_errors, f"test_accuracy {last}"),
        "samples_needed": (_numbers, "samples_needed"),
        "steps_needed": (_numbers, "steps_needed"),
        "linear_test_error": (with_standard_errors, f"{TWIN}: linear_test_error {last}"),
    }
    return [
        _table(title, ", ".join(dims), [[at, *cells(end, name)] for at, end in ends.items()], run)  # type: ignore[operator]
        for name, (cells, title) in shown.items()
        if name in run and (name == "test_error" or run[name].notnull().any())
    ]


def _rows(end: xr.Dataset, prefix: str) -> list[list[str]]:
    """The rows about the config's own run: for the network, or with the prefix of its twin."""
    labels = {name: f"{name} at step {int(end.step)}" for name in AT_THE_END}
    labels |= {name: name for name in OVER_ALL_STEPS | FOR_THE_TARGET}
    shown = {prefix + name: prefix + label for name, label in labels.items()}
    return [[label, *_numbers(end, name)] for name, label in shown.items() if name in end]


def forecast_tables(run: xr.Dataset) -> list[Table]:
    """The test error by step and by examples, and the config's own run; or each setting's."""
    if dims := grid_dims(run):
        return _of_grid(run, dims)
    train, last, end = int(run.examples), config_of(run).training.steps, predicted_end(run)
    steps = [step for step in (*10 ** np.arange(10), last) if step <= last]
    errors = run.test_error.sel(samples=train)
    by_step = [[str(t), *map(number, errors.sel(step=t).values)] for t in dict.fromkeys(steps)]
    tables = [_table(f"The network's test error with {train} examples", "step", by_step, run)]
    if run.sizes["samples"] > 1:
        rows = [[str(p), *_with_route(run.sel(samples=p, step=last))] for p in run.samples.values]
        tables.append(_table(f"Its test error after {last} steps", "samples", rows, run))
    rows = [["route", *end.route.values], *_rows(end, "")]
    if not is_fine_tuning(run):
        rows.insert(1, ["widest_pilot", *(number(n, ".0f") for n in end.widest_pilot.values)])
    target = ", and what the target needs" if "samples_needed" in run else ""
    rows += [["samples_needed_route", *end.samples_needed_route.values]] if target else []
    tables.append(_table(f"The network with {train} examples{target}", "", rows, run))
    if run.linear_test_error.notnull().any():
        tables.append(_table(TWIN, "", _rows(end, "linear_"), run))
    return tables
