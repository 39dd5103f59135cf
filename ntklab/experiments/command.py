"""A config as the command line that makes it, and the words of a flag as values."""

import ast
import json
import shlex
from typing import Any

from ntklab.experiments.config import RunConfig, flatten, to_record

WORDS = {"true": True, "false": False, "null": None}


def value_of(text: str) -> Any:
    """A number, true, false, null, a list in square brackets, or else the text itself."""
    if text.strip().lower() in WORDS:
        return WORDS[text.strip().lower()]
    for read in json.loads, ast.literal_eval:
        try:
            return read(text.strip())
        except (ValueError, SyntaxError):
            pass
    return text.strip()


def values_of(text: str) -> list[Any]:
    """The same for values that commas divide."""
    whole = value_of(f"[{text}]")
    return whole if isinstance(whole, list) else list(map(value_of, text.split(",")))


def _word(value: Any) -> str:
    is_plain = isinstance(value, str) and value_of(value) == value and "," not in value
    return value if is_plain else json.dumps(value, separators=(",", ":"))


def _list(values: list[Any]) -> str:
    plain = ",".join(map(_word, values))
    return plain if values_of(plain) == values else json.dumps(values, separators=(",", ":"))[1:-1]


def _keys(config: RunConfig) -> dict[str, Any]:
    placed = {key: getattr(config, key) for key in ("executor", "devices_per_cell", "keep_state")}
    if config.executor == "slurm":
        placed |= {"slurm": vars(config.slurm), "workers": config.workers}
    return flatten(to_record(config) | placed | {"name": config.name})


def flag_of(key: str, value: Any) -> list[str]:
    """The words of a command line that give a key this value."""
    flag, (table, _, name) = "--" + key.replace("_", "-"), key.partition(".options.")
    if key.startswith("grid."):
        return ["--grid", f"{key.removeprefix('grid.')}={_list(value)}"]
    if name:
        return [f"--{table}.options.{name}={_word(value)}"]
    if isinstance(value, bool):
        return [flag if value else flag.replace(".", ".no-")]
    if isinstance(value, list):  # one number alone would be a count of checkpoints
        return [flag, *["0"] * (key == "training.checkpoints"), *map(str, value)]
    return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


def to_command(config: RunConfig, out: str) -> str:
    """The shell command that makes this run."""
    defaults, words = _keys(type(config)(executor="slurm")), ["ntklab", config.command]
    defaults["executor"] = "local"
    if config.command == "sweep":
        defaults["widths"] = list(config.model.default_widths)
    values: dict[str, Any] = _keys(config) | {"out": out}
    for key, value in values.items():
        if not ((key in defaults and value == defaults[key]) or value == {}):
            words += flag_of(key, value)
    return shlex.join(words)
