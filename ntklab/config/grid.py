"""A sweep's grid: its axes, and the plain config at each combination of their values.

A sweep trains networks across widths or output scales. Its grid adds axes, as lists of values for
config keys: {"model.depth": [1, 2]}. Each axis becomes a dimension of the results' xarray dataset.
A `Setting` picks a coordinate on some of them: {"depth": 2}. A plain config has no grid.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ntklab._util.checks import Refusal
from ntklab._util.notes import Setting, as_text, setting_words
from ntklab.config.runs import SweepConfig
from ntklab.config.toml import flatten, nested
from ntklab.config.variables import name_problem

# A run already stores learning_rate and weight_decay as variables. An axis may still have these
# keys, and its coordinate then replaces the variable.
SAME_AS_KEYS = ("training.learning_rate", "training.weight_decay")


class Axis(NamedTuple):
    """One key of a grid, with its values."""

    key: str
    values: dict[Any, Any]
    """Each value by its coordinate. Coordinates are numbers or truth values if all the values are,
    and otherwise text."""


def dimension(key: str) -> str:
    """The name of the dataset's dimension for a grid's key: depth for model.depth."""
    return key.rpartition(".")[2]


@contextmanager
def refusals_at(setting: Setting) -> Iterator[None]:
    """Make a refusal within the block name this setting of the grid, if there is a grid."""
    try:
        yield
    except Refusal as error:
        if not setting:
            raise
        raise Refusal(f"in the grid, at {setting_words(setting)}: {error}") from None


def _with_grid_values(config: SweepConfig, values: dict[str, Any]) -> SweepConfig:
    """The config without its grid, and with these values of its dotted keys."""
    with refusals_at(values):
        return replace(config, grid={}).with_values(nested(values) | {"widths": config.widths})


def _unset_if_none(key: str, value: Any) -> Any:
    """TOML has no null, so "none" leaves a key unset, except where it may be a real value."""
    return None if value == "none" and key != "data.scaling" and ".options." not in key else value


def axes_of(config: Any) -> dict[str, Axis]:
    """The axes of a config's grid, by the names of their dimensions. Every value is checked."""
    grid = {key: [_unset_if_none(key, v) for v in values] for key, values in config.grid.items()}
    firsts = {key: values[0] for key, values in grid.items()}

    def checked(key: str, value: Any) -> Any:
        """The value as a config holds it, such as 1.0 for a rate of 1."""
        record = flatten(_with_grid_values(config, firsts | {key: value}).record())
        return None if value is None else record.get(key, value)

    axes: dict[str, Axis] = {}
    for key, given in grid.items():
        name = dimension(key)
        if name in axes:
            raise Refusal(
                f"the grid's {key} and {axes[name].key} would both be named {name}; vary only one "
                "of them"
            )
        if key in SAME_AS_KEYS and None in given:
            raise Refusal(f"each value of the grid's {key} must be a number, and not none")
        values = [checked(key, value) for value in given]
        types = set(map(type, values))
        if types <= {int, float} or types == {bool}:
            axes[name] = Axis(key, {value: value for value in sorted(values)})
        else:
            axes[name] = Axis(key, {as_text(value): value for value in values})
    return axes


def check_axes(config: SweepConfig, has_given_data: bool) -> None:
    """Refuse axes that contradict each other or the data from Python, or that cannot be stored."""
    sets_scale = config.training.output_scale != 1 or "training.output_scale" in config.grid
    if config.scales and len(config.widths) > 1:
        raise Refusal("scales are swept at a single width; give widths one value, such as 128")
    if config.scales and sets_scale:
        raise Refusal("scales replaces training.output_scale; remove one of them")
    if has_given_data and "data.source" in config.grid:
        raise Refusal("the data are passed from Python, so a grid cannot vary data.source")
    for key in config.grid:
        if key not in SAME_AS_KEYS and (problem := name_problem(name := dimension(key))):
            raise Refusal(
                f"the grid's {key} would be an axis named {name!r}, but {problem}; rename it"
            )


def settings(config: SweepConfig) -> Iterator[tuple[Setting, SweepConfig]]:
    """Each combination of the grid's values, with its plain sweep. Without a grid there is one."""
    axes = axes_of(config)
    for coordinates in itertools.product(*(axis.values for axis in axes.values())):
        setting = dict(zip(axes, coordinates, strict=True))
        values = {axis.key: axis.values[setting[name]] for name, axis in axes.items()}
        yield setting, _with_grid_values(config, values)


def narrowed(config: SweepConfig, setting: Setting) -> SweepConfig:
    """The config with the dimensions in `setting` fixed, and the rest of its grid left."""
    axes = axes_of(config)
    fixed = {axes[name].key: axes[name].values[value] for name, value in setting.items()}
    rest = {key: values for key, values in config.grid.items() if key not in fixed}
    return replace(_with_grid_values(config, fixed), grid=rest)
