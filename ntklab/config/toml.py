"""Config files, and their two forms in memory: nested tables, and dotted keys."""

import os
import tomllib
from pathlib import Path
from typing import Any

from ntklab._util.checks import Refusal


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The nested tables of a config file."""
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Refusal(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"{path} is not valid TOML: {error}") from None


def flatten(values: dict[str, Any]) -> dict[str, Any]:
    """Turn {"model": {"depth": 2}} into {"model.depth": 2}. Tuples become lists, as in JSON."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat[key] = list(value) if isinstance(value, tuple) else value
    return flat


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Turn {"model.depth": 2} into {"model": {"depth": 2}}."""
    values: dict[str, Any] = {}
    for key, value in flat.items():
        *tables, name = key.split(".")
        place = values
        for table in tables:
            if not isinstance(place := place.setdefault(table, {}), dict):
                raise Refusal(f"{key} is a part of another key that is set; keep one")
        place[name] = value
    return values
