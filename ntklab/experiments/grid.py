"""Which settings a sweep's grid has, and the config of each."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ntklab.checks import Refusal
from ntklab.experiments.config import SweepConfig, flatten, nested, to_record, with_values
from ntklab.variables import name_problem

Setting = dict[str, Any]
"""A coordinate for each dimension of a grid."""
# Variables of these names hold the key's own value, so the coordinate takes their place.
SAME_AS_KEYS = ("training.learning_rate", "training.weight_decay")


class Axis(NamedTuple):
    """One key of a grid."""

    key: str
    values: dict[Any, Any]
    """By their coordinates: numbers or truth values if all are, and otherwise text."""


def dimension(key: str) -> str:
    """The last part of a key."""
    return key.rpartition(".")[2]


def _at(config: SweepConfig, values: dict[str, Any]) -> SweepConfig:
    try:
        return with_values(replace(config, grid={}), nested(values) | {"widths": config.widths})
    except Refusal as error:
        raise Refusal(f"in the grid, at {words(values)}: {error}") from None


def _text(value: Any) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def axes_of(config: SweepConfig) -> dict[str, Axis]:
    """The grid's axes by the names of their dimensions, with each value as the config holds it."""
    axes: dict[str, Axis] = {}
    # TOML has no word for an omitted key.
    grid = {
        key: [
            None if v == "none" and key != "data.scaling" and ".options." not in key else v
            for v in values
        ]
        for key, values in config.grid.items()
    }
    firsts = {key: values[0] for key, values in grid.items()}
    for key, given in grid.items():
        name = dimension(key)
        if name in axes:
            raise Refusal(
                f"the grid's {key} and {axes[name].key} would both be named {name}; vary only one "
                "of them"
            )
        if key in SAME_AS_KEYS and None in given:
            raise Refusal(f"each value of the grid's {key} must be a number, and not none")
        held = (flatten(to_record(_at(config, firsts | {key: v}))).get(key, v) for v in given)
        values: list[Any] = [None if v is None else new for v, new in zip(given, held, strict=True)]
        kinds = set(map(type, values))
        if kinds <= {int, float} or kinds == {bool}:
            axes[name] = Axis(key, {value: value for value in sorted(values)})
        else:
            axes[name] = Axis(key, {_text(value): value for value in values})
    return axes


def check_names(config: SweepConfig) -> None:
    """Refuse an axis whose name a run's dataset or files could not hold."""
    for key in config.grid:
        if key not in SAME_AS_KEYS and (problem := name_problem(name := dimension(key))):
            raise Refusal(
                f"the grid's {key} would be an axis named {name!r}, but {problem}; rename it"
            )


def settings(config: SweepConfig) -> Iterator[tuple[Setting, SweepConfig]]:
    """Each combination of the grid's values, with its plain sweep. Without a grid there is one."""
    axes = axes_of(config)
    for coordinates in itertools.product(*(axis.values for axis in axes.values())):
        values = {a.key: a.values[c] for a, c in zip(axes.values(), coordinates, strict=True)}
        yield dict(zip(axes, coordinates, strict=True)), _at(config, values)


def narrowed(config: SweepConfig, setting: Setting) -> SweepConfig:
    """The config with some of its grid's dimensions fixed."""
    fixed = {
        a.key: a.values[setting[name]] for name, a in axes_of(config).items() if name in setting
    }
    rest = {key: values for key, values in config.grid.items() if key not in fixed}
    return replace(_at(config, fixed), grid=rest)


def words(setting: Setting) -> str:
    """Such as `depth = 2, relative_rate = 0.5`."""
    return ", ".join(f"{name} = {shown(value)}" for name, value in setting.items())


def shown(value: Any) -> str:
    """A coordinate as text."""
    return f"{value:.10g}" if isinstance(value, float) else _text(value)
