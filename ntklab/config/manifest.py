"""A run's manifest, the file run.json, from which a config can be read again."""

import json
import math
import os
from pathlib import Path
from typing import Any

from ntklab._util.checks import Refusal
from ntklab.config.paths import with_paths

FORMAT = 3  # the version of the run folder's layout that this release writes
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


def manifest_of(run: Any) -> tuple[Manifest, Path | None]:
    """The manifest of a run that is given as its folder or its dataset; and any folder."""
    if not hasattr(run, "attrs"):
        return read_manifest(folder := Path(run).expanduser().absolute()), folder
    manifest = {**run.attrs, "config": json.loads(run.attrs["config"])}
    return manifest, Path(run.encoding["source"]).parent if "source" in run.encoding else None


def kind_name(run: Any) -> str:
    """A run's kind, such as "sweep", given its dataset or its manifest.

    What a run stores as its kind may begin with its axis, as "width sweep" and "scale sweep" do.
    """
    if "kind" not in (entries := getattr(run, "attrs", run)):
        raise Refusal(
            "this dataset is no run; pass what sweep or open_run returns, or a watch's history"
        )
    return entries["kind"].split()[-1]  # type: ignore[no-any-return]


def config_record(manifest: Manifest, folder: Path | None) -> dict[str, Any]:
    """The nested keys of a manifest's config.

    Its paths lead from any working directory to the files, if the run's `folder` is known. Formats
    1 and 2 hold paths as they were typed, and those are left as they are.
    """
    record: dict[str, Any] = manifest["config"]
    if folder is None or manifest["format_version"] < 3:
        return record
    start = folder.resolve()
    return with_paths(record, lambda path: os.path.normpath(start / Path(path).expanduser()))  # type: ignore[no-any-return]
