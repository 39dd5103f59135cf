"""Values as the words of a command line, and a config as the command that makes it."""

import ast
import json
import re
import shlex
from contextlib import suppress
from typing import Any

from ntklab.config.runs import RunConfig
from ntklab.config.toml import flatten

WORDS = {"true": True, "false": False, "null": None}


def value_of(text: str) -> Any:
    """Read a word of unknown type: a number, true, false, null, a [list], or else text."""
    if text.strip().lower() in WORDS:
        return WORDS[text.strip().lower()]
    for read in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError):
            return read(text.strip())
    return text.strip()


def values_of(text: str) -> list[Any]:
    """Read a word that holds several values of unknown type, divided by commas."""
    whole = value_of(f"[{text}]")
    return whole if isinstance(whole, list) else list(map(value_of, text.split(",")))


def negated(flag: str) -> str:
    """The flag that switches this one off: --training.no-center for --training.center."""
    return re.sub(r"^(--(?:.*\.)?)", r"\1no-", flag)


def _value_word(value: Any) -> str:
    """A word that `value_of` reads as this value."""
    is_plain = isinstance(value, str) and value_of(value) == value and "," not in value
    return value if is_plain else json.dumps(value, separators=(",", ":"))


def _list_word(values: list[Any]) -> str:
    """A word that `values_of` reads as these values."""
    plain = ",".join(map(_value_word, values))
    return plain if values_of(plain) == values else _value_word(values)[1:-1]


def _dotted_keys(config: RunConfig) -> dict[str, Any]:
    """The keys that a command repeats: all that decide the results, the name, and how it runs."""
    placed = {key: getattr(config, key) for key in ("executor", "devices_per_cell", "keep_state")}
    if config.executor == "slurm":
        placed |= {"slurm": vars(config.slurm), "workers": config.workers}
    return flatten(config.record() | placed | {"name": config.name})


def flag_of(key: str, value: Any) -> list[str]:
    """The words of a command line that give a dotted key this value."""
    flag = "--" + key.replace("_", "-")
    if key.startswith("grid."):
        return ["--grid", f"{key.removeprefix('grid.')}={_list_word(value)}"]
    if ".options." in key:
        return [f"--{key}={_value_word(value)}"]
    if isinstance(value, bool):
        return [flag if value else negated(flag)]
    if isinstance(value, list):
        if key == "training.checkpoints":  # one number alone would be a count of checkpoints
            value = [0, *value]
        return [flag, *map(str, value)]
    return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


def to_command(config: RunConfig, out: str) -> str:
    """The shell command that makes this run in the folder `out`. It leaves out the defaults."""
    defaults = _dotted_keys(type(config)(executor="slurm")) | {"executor": "local"}
    defaults["widths"] = _dotted_keys(type(config)(model=config.model))["widths"]
    words = ["ntklab", config.command]
    for key, value in (_dotted_keys(config) | {"out": out}).items():
        if value != defaults.get(key, ...) and value != {}:
            words += flag_of(key, value)
    return shlex.join(words)
