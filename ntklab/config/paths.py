"""The paths of the files that a config names: its data, and the user's code.

A run stores them relative to its own folder. So it can move together with those files, and does
not give away where its maker keeps things. A "record" here is a config as nested tables.

Code is named as "file.py:name". A record's "grid" maps dotted keys to the lists of values that a
sweep runs through, and those values label the axes of its results.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

from ntklab.config.data import is_file
from ntklab.config.training import MAY_BE_CODE

DATA_KEYS = ("data.source", "data.test_source")
CODE_KEYS = ("model.source", *(f"training.{name}" for name in (*MAY_BE_CODE, "probes")))


def _changed(key: str, value: Any, change: Callable[[str], Any]) -> Any:
    """The value of a key, with `change` applied to the path of each file in it."""
    if isinstance(value, list | tuple):
        return [_changed(key, each, change) for each in value]
    if isinstance(value, str) and key in DATA_KEYS and is_file(value):
        return change(value)
    if isinstance(value, str) and key in CODE_KEYS and value.rpartition(":")[0].endswith(".py"):
        path, _, name = value.rpartition(":")
        return f"{change(path)}:{name}"
    return value


def with_paths(record: Mapping[str, Any], change: Callable[[str], Any]) -> dict[str, Any]:
    """A record with `change` applied to each path. Those in its grid are coordinates, and stay."""
    changed = deepcopy(dict(record))
    for key in DATA_KEYS + CODE_KEYS:
        section, name = key.split(".")
        if name in changed.get(section, {}):
            changed[section][name] = _changed(key, changed[section][name], change)
    return changed


def without_home(path: str) -> str:
    """Write an absolute path in the home folder from `~`. Any other path stays as it is."""
    is_in_home = Path(path).is_relative_to(Path.home()) and Path.home().parent != Path.home()
    return ("~" / Path(path).relative_to(Path.home())).as_posix() if is_in_home else path


def grid_without_home(grid: Mapping[str, list], stored: Mapping[str, list]) -> dict[str, list]:
    """Apply `without_home` to the paths in a grid, except those that the `stored` grid has."""
    return {
        key: [v if v in stored.get(key, ()) else _changed(key, v, without_home) for v in values]
        for key, values in grid.items()
    }


def relative_path(path: str, folder: Path) -> str:
    """A path relative to `folder`; or to `~`, if it would otherwise show the home folder's name."""
    given, start, home = Path(path).expanduser().absolute(), folder.resolve(), Path.home().resolve()
    whole = given.parent.resolve() / given.name
    if whole.is_relative_to(home) and not start.is_relative_to(home):
        return ("~" / whole.relative_to(home)).as_posix()
    return Path(os.path.relpath(whole, start)).as_posix() if whole.drive == start.drive else path


def with_base_names(text: str, record: Mapping[str, Any]) -> str:
    """`text`, with each path that the record names cut down to its file's name."""
    named: list[str] = []
    with_paths(record, named.append)
    for path in sorted({*named, *map(os.path.expanduser, named)}, key=len, reverse=True):
        text = text.replace(path, PurePath(path).name)
    return text


def code_in(record: Mapping[str, Any]) -> Iterator[tuple[str, list]]:
    """Each key of a record that names the user's code, with its values.

    An axis of its grid has the key `grid.KEY`.
    """
    for key in CODE_KEYS:
        section, name = key.split(".")
        places = {key: record[section][name], f"grid.{key}": record.get("grid", {}).get(key, [])}
        for place, value in places.items():
            if ":" in str(value):
                yield place, list(value) if isinstance(value, list | tuple) else [value]


def strings_in(values: Any) -> list[str]:
    """Every string in a value, however deep in lists and tables it lies."""
    if isinstance(values, dict | list | tuple):
        parts = values.values() if isinstance(values, dict) else values
        return [name for part in parts for name in strings_in(part)]
    return [values] if isinstance(values, str) else []
