"""The files that a config names. A run stores their paths relative to itself, so that it can move
with them, and so that it does not give away where its maker keeps things."""

import os
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

from ntklab.data.readers import is_file

DATA_KEYS = ("data.source", "data.test_source")
CODE_KEYS = ("model.source", "training.optimizer", "training.schedule", "training.probes")
Change = Callable[[str], str]


def _changed(key: str, value: Any, change: Change) -> Any:
    """The value of a key, with the path of each file in it changed."""
    if isinstance(value, list | tuple):
        return [_changed(key, each, change) for each in value]
    if isinstance(value, str) and key in DATA_KEYS and is_file(value):
        return change(value)
    if isinstance(value, str) and key in CODE_KEYS and value.rpartition(":")[0].endswith(".py"):
        path, _, name = value.rpartition(":")
        return f"{change(path)}:{name}"
    return value


def with_paths(record: Mapping[str, Any], change: Change) -> dict[str, Any]:
    """A stored config with its paths changed. Those in its grid are coordinates, and stay."""
    changed = deepcopy(dict(record))
    for key in DATA_KEYS + CODE_KEYS:
        section, name = key.split(".")
        if name in changed.get(section, {}):
            changed[section][name] = _changed(key, changed[section][name], change)
    return changed


def without_home(path: str) -> str:
    """An absolute path in the home folder, written from `~`."""
    is_in_home = Path(path).is_relative_to(Path.home()) and Path.home().parent != Path.home()
    return ("~" / Path(path).relative_to(Path.home())).as_posix() if is_in_home else path


def grid_without_home(grid: Mapping[str, list], stored: Mapping[str, list]) -> dict[str, list]:
    """The same for the paths in a grid, unless they are coordinates of the `stored` one."""
    return {
        key: [v if v in stored.get(key, ()) else _changed(key, v, without_home) for v in values]
        for key, values in grid.items()
    }


def relative_to(folder: Path) -> Change:
    """Make a path relative to this folder; or to `~`, if it would show the home folder's name."""

    def change(path: str) -> str:
        given = Path(path).expanduser().absolute()
        whole, start, home = (
            given.parent.resolve() / given.name,
            folder.resolve(),
            Path.home().resolve(),
        )
        if whole.is_relative_to(home) and not start.is_relative_to(home):
            return ("~" / whole.relative_to(home)).as_posix()
        return (
            Path(os.path.relpath(whole, start)).as_posix() if whole.drive == start.drive else path
        )

    return change


def config_in(stored: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """The config of a manifest, with paths that lead to its files from any working directory.

    Before format 3 they were stored as they were typed.
    """
    if folder is None or stored["format_version"] < 3:
        return dict(stored["config"])
    start = folder.resolve()
    return with_paths(
        stored["config"], lambda path: os.path.normpath(start / Path(path).expanduser())
    )


def with_base_names(text: str, record: Mapping[str, Any]) -> str:
    """A text without the folders of the files that this config names."""
    found: list[str] = []
    with_paths(record, lambda path: found.append(path) or path)  # type: ignore[func-returns-value]
    for path in sorted({*found, *map(os.path.expanduser, found)}, key=len, reverse=True):
        text = text.replace(path, PurePath(path).name)
    return text


def code_in(record: Mapping[str, Any]) -> Iterator[tuple[str, list]]:
    """Each key of a stored config that names the user's code, with its values. An axis of its grid
    has the key `grid.KEY`."""
    for key in CODE_KEYS:
        section, name = key.split(".")
        found = {key: record[section][name], f"grid.{key}": record.get("grid", {}).get(key, [])}
        for place, value in found.items():
            if ":" in str(value):
                yield place, list(value) if isinstance(value, list | tuple) else [value]


def names_in(values: Any) -> list[str]:
    """All the text in a value, or in nested lists or tables of them."""
    if isinstance(values, dict | list | tuple):
        parts = values.values() if isinstance(values, dict) else values
        return [name for part in parts for name in names_in(part)]
    return [values] if isinstance(values, str) else []
