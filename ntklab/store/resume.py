"""Decide whether a config may resume the run in a folder, and which cells the run then has.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
The manifest is the folder's run.json. A config's `grid` maps config keys to values to try in every
combination, and its `growable` keys, such as widths and seeds, are those that only add cells.
"""

import hashlib
import json
import math
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ntklab._util.checks import Refusal
from ntklab._util.references import FROM_PYTHON
from ntklab.config import Data, RunConfig, grid, paths
from ntklab.config.command import to_command
from ntklab.config.kinds import kind_of
from ntklab.config.manifest import FORMAT, Manifest, first_format
from ntklab.config.toml import flatten
from ntklab.data.finite import scaling_of
from ntklab.data.readers import PARSING_KEYS, TASK
from ntklab.store.code_record import CodeRecord
from ntklab.store.folder import Cell, RunFolder
from ntklab.store.leaks import leak_in_curve
from ntklab.store.stored_config import check_code_is_named, config_in
from ntklab.training.schedules import step_factors

# The config key that lists a dimension's values, or that counts them.
LISTED_BY = {"width": "widths", "scale": "scales", "samples": "samples"}
COUNTED_BY = {"seed": "seeds", "trial": "trials"}


class RunInputs(NamedTuple):
    """What a run's cells are computed from, besides its config. New cells need the same.

    Attributes:
        data_hashes: The hash of each data set, keyed by its grid setting as text ("" if the data
            do not vary).
        data_forms: By the same keys: whether the data are classes or not, and images or not.
        code: The hashes of the user's code.
    """

    data_hashes: dict[str, str]
    data_forms: dict[str, str]
    code: CodeRecord


class Resumed(NamedTuple):
    """A user's config, reconciled with the run that its folder holds.

    Attributes:
        config: The config, grown to cover every cell that the folder holds.
        stored: The folder's run.json; None unless the folder holds a cell or a saved state.
        is_longer: Whether the stored cells are to be trained for more steps.
        checkpoints: For a run that is or was trained further: its earlier checkpoints, and then the
            config's later ones.
    """

    config: RunConfig
    stored: Manifest | None = None
    is_longer: bool = False
    checkpoints: tuple[int, ...] | None = None

    @property
    def effective(self) -> RunConfig:
        """The config that the cells are computed with: `config`, with any `checkpoints` put in."""
        checkpoints = self.checkpoints or self.config.training.checkpoints
        return self.config.with_values({"training": {"checkpoints": checkpoints}})


def _make_the_same_task(one: Data, other: Data) -> bool:
    """Whether these two sources would make the same task, if they held the same rows."""
    has_own_defaults = {"sphere", "digits", TASK} & {one.source, other.source}
    return not has_own_defaults and scaling_of(one) == scaling_of(other)


def _differences(config: RunConfig, earlier: RunConfig, axes: Collection[str]) -> list[str]:
    """Each key whose change forbids resuming, in words.

    Keys that only add cells may change. So may a file's path and the way that it is read, since the
    examples themselves are compared by their hash. `axes` are those of the stored cells.
    """
    before = flatten(paths.with_paths(earlier.record(), os.path.basename))
    now = flatten(paths.with_paths(config.record(), os.path.basename))
    free = {*config.growable, "model.options", "data.keep", *(f"data.{k}" for k in PARSING_KEYS)}
    free |= {key for key in ("data.target_column", "data.drop") if not before[key]}
    free |= {key for key in before.keys() & now.keys() if key.startswith("grid.")}
    if bool(before.get("scales")) != bool(now.get("scales")):
        free -= {"scales"}
    elif "width" not in axes:  # a sweep of scales keeps its one width
        free -= {"widths"}
    if _make_the_same_task(earlier.data, config.data):
        free |= {"data.source", "data.test_source"}
    return [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in now | before
        if key not in free and before.get(key, ...) != now.get(key, ...)
    ]


def _longer_checkpoints(
    config: Any, earlier: RunConfig, stored: Manifest
) -> tuple[int, ...] | None:
    """The checkpoints of the longer run, if the config asks for more steps and can have them."""
    old, new = earlier.training, config.training
    if not (config.can_train_further and new.steps > old.steps and stored.get("keep_state")):
        return None
    if {"training.steps", "training.checkpoints"} & set(config.grid):
        return None
    first = max(old.steps - 10**6, 0)  # the schedules are compared on the last million steps
    for _, each in grid.settings(config):
        shorter = replace(each.training, steps=old.steps, checkpoints=1)
        before, now = (step_factors(t, first, old.steps) for t in (shorter, each.training))
        if not np.array_equal(before, now):
            raise Refusal(
                "this run cannot be trained further: its schedule depends on training.steps, so "
                "the steps that it took would have been others. Choose another folder"
            )
    kept = stored.get("checkpoints") or old.checkpoint_steps().tolist()
    return (*kept, *(step for step in new.checkpoint_steps().tolist() if step > old.steps))


def _grown(config: RunConfig, earlier: RunConfig, begun: list[Cell]) -> RunConfig:
    """The config, with the coordinates of all cells that were `begun` under the `earlier` one."""
    grown: dict[str, Any] = {}
    for axis in begun[0]:
        used = {cell[axis] for cell in begun}
        if axis == "scale" and not earlier.record()["scales"]:  # a fine-tuning at its one scale
            continue
        if key := LISTED_BY.get(axis):
            grown[key] = [*used - {math.inf}, *getattr(config, key)]
        elif key := COUNTED_BY.get(axis):
            grown[key] = max(getattr(config, key), max(used) + 1)
        else:
            key, values = grid.axes_of(earlier)[axis]
            kept = [value for coordinate, value in values.items() if coordinate in used]
            added = [value for value in config.grid[key] if value not in kept]
            grown.setdefault("grid", {})[key] = kept + added
    return replace(config, **grown)


def _different_config(stored: Manifest, folder: RunFolder, difference: str) -> Refusal:
    if kind_of(stored).config is None:
        return Refusal(f"{folder.path} holds a {stored['kind']}; choose another folder")
    command = to_command(config_in(stored, folder.path), str(folder.path))
    # No command can name a model or data that were objects in a Python program.
    go_on = "go on with the earlier config" if FROM_PYTHON in command else f"go on with: {command}"
    return Refusal(
        f"{folder.path} holds a run with a different config: {difference}. Choose another folder, "
        f"or {go_on}"
    )


def resume(config: RunConfig, folder: RunFolder) -> Resumed:
    """Reconcile a config with the run in a folder. Refuse it if stored results would change."""
    folder.check_is_ours()
    stored = folder.read_manifest() if folder.manifest_path.exists() else {}
    if config.grid:
        stored_grid = stored.get("config", {}).get("grid", {})
        config = config.with_values({"grid": paths.grid_without_home(config.grid, stored_grid)})
    if not (stored and (begun := folder.begun(stored))):  # no cell is stored, so start afresh
        return Resumed(config)
    if leak := leak_in_curve(stored):
        raise Refusal(f"{folder.path} takes no new cells, though it still opens. {leak}")
    if kind_of(stored).config is not type(config):
        raise _different_config(stored, folder, f"it is a {stored['kind']}")

    steps = config.training.steps
    # "shorter" is the manifest from before the run was extended to more steps. Asking for fewer
    # steps goes back to it, unless a cell has already finished the extended run.
    while "shorter" in stored and steps < stored["config"]["training"]["steps"]:
        if any(map(folder.read_cell, begun)):
            break
        stored = stored["shorter"]
    earlier = config_in(stored, folder.path)
    if longer := _longer_checkpoints(config, earlier, stored):
        lengthened = {"steps": steps, "checkpoints": config.training.checkpoints}
        earlier = earlier.with_values({"training": lengthened})
    if differences := "; ".join(_differences(config, earlier, stored["axes"])):
        if config.can_train_further and steps > earlier.training.steps:
            differences += ". Training further needs keep_state, and one number of steps"
        raise _different_config(stored, folder, differences)

    config = replace(config, keep_state=config.keep_state or stored.get("keep_state", False))
    grown, named = _grown(config, earlier, begun), dict(paths.code_in(config.record()))
    check_code_is_named(grown, paths.strings_in(named), folder.path)
    return Resumed(grown, stored, bool(longer), longer or stored.get("checkpoints"))


def check_same_inputs(resumed: Resumed, inputs: RunInputs, folder: RunFolder) -> None:
    """Refuse data or code that is not what the stored cells were computed from."""
    if not (stored := resumed.stored):
        return
    hashes = stored.get("data_hashes", {"": stored["data_hash"]})
    if any(hashes.get(at, now) != now for at, now in inputs.data_hashes.items()):
        source = PurePath(stored["config"]["data"]["source"]).name
        split = ", or it has repeated rows, which an earlier release split differently"
        raise Refusal(
            f"the data has changed since the run in {folder.path} began: the contents of {source} "
            f"differ{split if stored['format_version'] < 3 else ''}. Restore it, or choose another "
            "folder"
        )
    for at, form in inputs.data_forms.items():
        if (earlier := stored.get("data_forms", {}).get(at, form)) != form:
            raise Refusal(
                f"the run in {folder.path} took its data for {earlier}, and these are {form}. "
                "Choose another folder"
            )
    inputs.code.check_same(stored, folder.path)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def identity(resumed: Resumed, inputs: RunInputs) -> Manifest:
    """The manifest's entries that say which cells and saved states belong to the run."""
    config, stored = resumed.config, resumed.stored
    if stored is None:  # hash all that decides a cell's result, besides its coordinates
        record = paths.with_paths(config.record(), os.path.basename)
        fixed_width = record.get("scales") and record["widths"]
        fixed = {key: value for key, value in record.items() if key not in config.growable}
        hashes = [inputs.data_hashes, inputs.code.files, inputs.code.programs]
        return {"run_id": _digest(fixed, fixed_width, hashes), "first_format": FORMAT}
    kept = "run_id", "state_id", "shorter"
    entries = {key: value for key, value in stored.items() if key in kept}
    entries["first_format"] = first_format(stored)
    if resumed.is_longer:  # a new run_id voids the finished cells; state_id keeps their states
        entries = {"state_id": stored["run_id"]} | entries | {"shorter": stored}
        entries["run_id"] = _digest(stored["run_id"], config.training.steps)
    return entries | ({"checkpoints": resumed.checkpoints} if resumed.checkpoints else {})
