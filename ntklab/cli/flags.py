"""Read a config's keys from a command line. Each key's flag follows from its type and its docs.

A config is a dataclass whose `SECTIONS` (model, data, training, slurm) are dataclasses too. A key
is a field of one of them, and has a flag such as --training.steps. A grid lists several values for
some keys, and a sweep runs every combination.
"""

import argparse
import re
from dataclasses import fields
from typing import Any, get_args, get_origin

import docstring_parser

from ntklab._util.checks import Refusal
from ntklab.config.command import negated, value_of, values_of
from ntklab.config.data import Data
from ntklab.config.descriptions.custom import RESCALING_KEYS, Model
from ntklab.config.runs import SECTIONS, RunConfig
from ntklab.config.toml import nested

OPEN_FLAG = re.compile(r"--((?:model|slurm)\.options\.[^=]+)(?:=(.*))?", re.DOTALL)
SOURCE_HELP = "A built-in model, or your own as file.py:build, with --model.options.NAME keywords."
GRID_HELP = "KEY=VALUE,VALUE,... adds an axis; it can be repeated."
# The keys of `Data` that apply to the file of neural responses that `ntklab kernel` reads.
READING_KEYS = (
    *("target_column", "classes", "noise_var", "drop", "keep", "skip_rows"),
    *("header", "separator", "decimal", "encoding", "sheet"),
)
READING_HELP = {
    "target_column": "Tables: the name of the target. Omitted: a column named y, target or label; "
    "or the last, if all before it are the neurons."
}


def descriptions(docstring: str | None) -> dict[str, str]:
    """What the Args or Attributes section of a docstring says of each name."""
    entries = docstring_parser.parse(docstring or "", docstring_parser.Style.GOOGLE).params
    return {entry.arg_name: entry.description or "" for entry in entries}


def _types_in(annotation: Any) -> set[Any]:
    """Every type that an annotation mentions: tuple and int for tuple[int, ...]."""
    return {get_origin(annotation) or annotation}.union(*map(_types_in, get_args(annotation)))


def add_flag(parser: Any, name: str, annotation: Any, help: str, default: Any) -> None:
    """Add the flag for a value of this type to an argparse parser.

    A tuple takes several words, a list takes one each time that the flag is repeated, and a bool
    has a `negated` flag too. Where None is allowed, the word None gives it. A flag that is not on
    the command line is absent from what is parsed.
    """
    flag, types = "--" + name.replace("_", "-"), _types_in(annotation)
    help = help.replace("%", "%%") + ("" if default in (None, ()) else f" (default: {default})")
    if bool in types:
        parser.add_argument(flag, dest=name, action="store_true", help=help)
        parser.add_argument(negated(flag), dest=name, action="store_false", help=f"Undo {flag}.")
        return
    convert = next((each for each in (str, int, float) if each in types), str)

    def value(word: str) -> Any:
        return None if word == "None" and type(None) in types else convert(word)

    count = "*" if tuple in types else None
    metavar = value.__name__ = convert.__name__.upper()  # argparse's messages give that name
    action = "append" if list in types else "store"
    parser.add_argument(
        flag, dest=name, action=action, type=value, nargs=count, metavar=metavar, help=help
    )


def add_config_flags(parser: argparse.ArgumentParser, default: RunConfig) -> None:
    """Add a flag for each key of a config, in a group for each section."""
    known = default.key_names()
    for section in "", *SECTIONS:
        holder: Any = getattr(default, section) if section else default
        group = parser.add_argument_group(section or default.command)
        docs = {k: v for c in type(holder).__mro__ for k, v in descriptions(c.__doc__).items()}
        for key in fields(holder):
            name = f"{section}.{key.name}".lstrip(".")
            if name in known and name not in ("grid", "slurm.options"):
                add_flag(group, name, key.type, docs[key.name], getattr(holder, key.name))
        if section == "model":
            add_flag(group, "model.source", str, SOURCE_HELP, holder.source)
            for key in (key for key in fields(Model) if key.name in RESCALING_KEYS):
                help = descriptions(Model.__doc__)[key.name]
                add_flag(group, f"model.{key.name}", key.type, help, key.default)
        elif not section and "grid" in known:
            group.add_argument("--grid", action="append", metavar="AXIS", help=GRID_HELP)


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the READING_KEYS of `Data`."""
    group, docs = parser.add_argument_group("data"), descriptions(Data.__doc__) | READING_HELP
    for key in (key for key in fields(Data) if key.name in READING_KEYS):
        add_flag(group, f"data.{key.name}", key.type, docs[key.name], key.default)


def split_open_flags(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Take out the flags that the user names, --model.options.NAME and --slurm.options.NAME.

    Returns:
        Their values by dotted key; and the other arguments, with - for _ in the names of flags.
    """
    values, rest, words = {}, [], iter(arguments)
    for word in words:
        if match := OPEN_FLAG.fullmatch(word):
            if (text := next(words, None) if match[2] is None else match[2]) is None:
                raise Refusal(f"{word} needs a value")
            values[match[1].replace("-", "_")] = value_of(text)
        else:
            rest.append(re.sub(r"^--[\w.-]+", lambda flag: flag[0].replace("_", "-"), word))
    return values, rest


def config_values(parsed: dict[str, Any]) -> dict[str, Any]:
    """Turn the config's flags, as argparse gives them, into nested values for `with_values`."""
    values = dict(parsed)
    if len(values.get("training.checkpoints", ())) == 1:  # a count, and not a list of steps
        (values["training.checkpoints"],) = values["training.checkpoints"]
    if values.get("training.trainable") == [None]:
        values["training.trainable"] = None
    for axis in values.pop("grid", ()):
        key, _, text = axis.partition("=")
        if not text or (key := key.replace("-", "_")) in values.setdefault("grid", {}):
            raise Refusal(f"--grid takes each key once, as KEY=VALUE,VALUE,...; check {key!r}")
        values["grid"][key] = values_of(text)
    return nested(values)
