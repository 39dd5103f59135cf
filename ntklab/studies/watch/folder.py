"""Turn the history of a `Watch` into an xarray dataset, or save it as a run folder.

A `Watch` records how far the weights and the NTK move in a user's own training loop. A run folder
has a manifest, run.json, and a file of arrays for each unit of work, or cell. A watch is one cell.
"""

import itertools
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.notes import Note
from ntklab.autodiff.jax_tools import current_device
from ntklab.config.manifest import FORMAT, Manifest
from ntklab.config.variables import NamedArrays, describe
from ntklab.data.task import hash_arrays
from ntklab.execution import devices
from ntklab.store import ledger
from ntklab.store.folder import RunFolder, attributes_of
from ntklab.store.outputs import NewOutputs, replacing
from ntklab.store.stack import stacked


class WatchRecord(NamedTuple):
    """All that is stored of a watch.

    Attributes:
        run_id: Tells this watch from any other.
        name: The user's title for it, if any.
        keys: What was watched, and how. It stands where another run has its config.
        examples: The arrays of the inputs and of any labels.
        notes: What a reader should know.
        variables: Its history.
    """

    run_id: str
    name: str | None
    keys: dict[str, Any]
    examples: list[np.ndarray]
    notes: list[Note]
    variables: NamedArrays


def _manifest(record: WatchRecord, name: str) -> Manifest:
    keys = record.keys
    data = (
        f"It follows {keys['weights']:,} weights. All is measured on the same {keys['examples']:,} "
        f"examples, with {keys['outputs']:,} output{'s' if keys['outputs'] > 1 else ''} each."
    )
    return {
        "format_version": FORMAT,
        "run_id": record.run_id,
        "first_format": FORMAT,
        "kind": "watch",
        "name": record.name or name,
        "title": record.name,
        "command": "",
        "config": keys,
        "axes": {},
        "data": data,
        "data_hash": hash_arrays(*(array.astype(float) for array in record.examples)),
        "environments": [devices.environment(current_device().device_kind)],
        "notes": [],
        "left_out": [each.text for each in record.notes],
    }


def dataset_of(record: WatchRecord) -> xr.Dataset:
    """The dataset that `open_run` would give for this watch."""
    run = stacked({}, [record.variables], {})
    run.attrs |= attributes_of(_manifest(record, "watch"), [])
    return describe(run)  # type: ignore[no-any-return]


def _copy_earlier_watch(folder: Path, new: NewOutputs) -> Path:
    """Add the watch that a folder holds to its `new` files, under kept/. Return its place there."""
    names = (Path("kept", f"watch-{number}") for number in itertools.count(1))
    place = next(name for name in names if not (folder / name).exists())
    outputs = ledger.our_files(folder)
    records = [folder / name for name in ("run.json", "common.npz", "cells/all.npz", ledger.LIST)]
    (new.path / place / "cells").mkdir(parents=True)
    for path in filter(Path.exists, [*records, *outputs]):
        shutil.copy2(path, new.path / place / path.relative_to(folder))
    new.outdated |= {path.name for path in outputs}
    return folder / place


def save(record: WatchRecord, path: str | os.PathLike[str]) -> Path:
    """Write a watch into a folder that is new or empty, or that holds a watch."""
    from ntklab.plots.save import write_outputs  # a loop that never saves need not load matplotlib

    with (folder := RunFolder(path)).locked(checks.warn):
        stored = folder.read_manifest() if folder.manifest_path.exists() else None
        if stored and stored["kind"] != "watch":
            raise Refusal(
                f"{folder.path} holds a {stored['kind']}; nothing was changed. Save the watch in "
                "another folder"
            )
        # An earlier report would go on showing the earlier rows.
        with replacing(folder.path, outdated=[folder.report_path.name]) as new:
            is_another = stored and stored["run_id"] != record.run_id
            kept = _copy_earlier_watch(folder.path, new) if is_another else None
            (new.path / "cells").mkdir()
            (staged := RunFolder(new.path)).write_record(_manifest(record, folder.path.name), {})
            staged.write_cell({}, record.variables)
            write_outputs(staged.assemble()[0], new)
    if kept:
        checks.warn(f"{folder.path} held another watch, which is kept as {kept}")
    return folder.path
