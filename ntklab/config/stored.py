"""A run's manifest, the file run.json, and the config that it holds."""

import json
import math
import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab.config.command import flag_of
from ntklab.config.kinds import kind_of
from ntklab.config.paths import code_in, strings_in, with_paths
from ntklab.config.runs import RunConfig

FORMAT = 3
Manifest = dict[str, Any]
"""The contents of run.json. docs/run-format.md lists its entries."""


def read_manifest(folder: Path) -> Manifest:
    """The manifest in a run's folder, if this release can read its format."""
    path = folder / "run.json"
    if not path.is_file():
        raise Refusal(f"{folder} is not a run folder: it has no run.json")
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        is_newer = manifest["format_version"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise Refusal(
            f"{path} is damaged, or is not ntklab's; restore it, or choose another folder"
        ) from None
    if is_newer:
        raise Refusal(
            f"{folder} has run format {manifest['format_version']}, which is newer than "
            f"this ntklab's ({FORMAT}); upgrade ntklab to open it"
        )
    if widths := manifest["axes"].get("width"):
        manifest["axes"]["width"] = [math.inf if width == "inf" else width for width in widths]
    return manifest


def first_format(manifest: Manifest) -> int:
    """The format in which a run began.

    Format 2 did not store that, but listed the `variables` of a run that began in format 1.
    """
    first = 1 if "variables" in manifest else manifest["format_version"]
    return int(manifest.get("first_format") or first)


def config_in(manifest: Manifest, folder: Path | None) -> Any:
    """The config of a manifest. Keys that are newer than the run have their defaults.

    Its paths lead from any working directory to the files, if the run's `folder` is known. Formats
    1 and 2 hold paths as they were typed, and those are left as they are.
    """
    record = manifest["config"]
    if folder is not None and manifest["format_version"] >= 3:
        start = folder.resolve()
        record = with_paths(record, lambda path: os.path.normpath(start / Path(path).expanduser()))
    return kind_of(manifest).config_from(record)


def config_of_run(run: Any, config_class: type[RunConfig]) -> Any:
    """The config of a run, given as its folder or its dataset. It must be of this class."""
    if hasattr(run, "attrs"):
        manifest = {**run.attrs, "config": json.loads(run.attrs["config"])}
        folder = Path(run.encoding["source"]).parent if "source" in run.encoding else None
    else:
        folder = Path(run).expanduser().absolute()
        manifest = read_manifest(folder)
    if kind_of(manifest).config is not config_class:
        raise Refusal(f"this run is a {manifest['kind']}, and has no {config_class.__name__}")
    return config_in(manifest, folder)


def check_code_is_named(config: RunConfig, named: Collection[str], out: object) -> None:
    """Refuse a config that has Python code from a stored run, which the user did not name.

    A run may be a colleague's, or a stranger's. Opening it must not run what it names.

    Args:
        config: The user's config, with what it has taken over from the run in the folder `out`.
        named: The references to code that the user gave.
        out: That folder, for the message.
    """
    flags = []
    for key, values in code_in(config.record()):
        if set(filter(references.is_code, strings_in(values))) - set(named):
            if references.FROM_PYTHON in str(values):
                raise Refusal(
                    f"the {key} of the run in {out} was given from Python, and a run stores only "
                    "its name; pass it again from Python"
                )
            flags.append(shlex.join(flag_of(key, values)))
    if flags:
        raise Refusal(
            f"the run in {out} uses Python code that this command does not name, so none of it was "
            f"run. If you trust it, add: {' '.join(flags)}"
        )
