"""Whether a config may go on in a folder that holds a run, and what it then comes to."""

import hashlib
import json
import os
import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ntklab import references
from ntklab.checks import Refusal
from ntklab.data import sources
from ntklab.data.options import Data
from ntklab.data.readers import PARSING, TASK
from ntklab.experiments import grid, paths
from ntklab.experiments.command import flag_of, to_command
from ntklab.experiments.config import (
    CurveConfig,
    RunConfig,
    SweepConfig,
    flatten,
    to_record,
    with_values,
)
from ntklab.runs.folder import FORMAT, Cell, Manifest, RunFolder, first_format
from ntklab.runs.leaks import leak_in
from ntklab.training.schedules import step_factors

PLURALS = {"width": "widths", "scale": "scales", "samples": "samples"}
COUNTED = {"seed": "seeds", "trial": "trials"}


class Resumed(NamedTuple):
    """A config, grown to cover every cell that a folder holds."""

    config: RunConfig
    stored: Manifest | None = None
    """The folder's manifest, if there is anything to go on from."""
    is_longer: bool = False
    """Whether the stored cells are to be trained for more steps."""
    checkpoints: tuple[int, ...] | None = None
    """Of a run that is or was trained further: its earlier ones, and then the config's."""

    @property
    def effective(self) -> RunConfig:
        """The config that the cells are computed with."""
        own = self.config.training
        return replace(
            self.config, training=replace(own, checkpoints=self.checkpoints or own.checkpoints)
        )


def _is_scaled_alike(one: Data, other: Data) -> bool:
    """Whether these sources make the same task of the same rows."""
    has_own_sizes = {"sphere", "digits", TASK} & {one.source, other.source}
    return not has_own_sizes and sources.scaling(one) == sources.scaling(other)


def _differences(config: RunConfig, earlier: RunConfig) -> list[str]:
    """The keys that forbid resuming. A file may have moved: its contents are hashed instead."""
    before, now = (
        flatten(paths.with_paths(to_record(each), os.path.basename)) for each in (earlier, config)
    )
    free = {*config.growable, "data.keep", *(f"data.{key}" for key in PARSING)}
    free |= {key for key in ("data.target_column", "data.drop") if not before[key]}
    if before.get("scales") or now.get("scales"):
        free -= {"widths"} if before["scales"] and now["scales"] else {"scales"}
    if _is_scaled_alike(earlier.data, config.data):
        free |= {"data.source", "data.test_source"}
    free |= {key for key in before.keys() & now.keys() if key.startswith("grid.")} | {
        "model.options"
    }
    return [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in now | before
        if key not in free and before.get(key, ...) != now.get(key, ...)
    ]


def _longer_checkpoints(
    config: RunConfig, earlier: RunConfig, stored: Manifest
) -> tuple[int, ...] | None:
    """The stored ones and then the config's, if it asks for more steps and can have them."""
    old, new = earlier.training, config.training
    if not (isinstance(config, SweepConfig) and new.steps > old.steps and stored.get("keep_state")):
        return None
    if {"training.steps", "training.checkpoints"} & set(config.grid):
        return None
    for _, each in grid.settings(config):
        shorter, first = (
            replace(each.training, steps=old.steps, checkpoints=1),
            max(old.steps - 10**6, 0),
        )
        before, now = (step_factors(t, first, old.steps) for t in (shorter, each.training))
        if not np.array_equal(before, now):
            raise Refusal(
                "this run cannot be trained further: its schedule depends on training.steps, so "
                "the steps that it took would have been others. Choose another folder"
            )
    later = new.checkpoint_steps()
    return tuple(
        np.r_[
            stored.get("checkpoints") or old.checkpoint_steps(), later[later > old.steps]
        ].tolist()
    )


def _grown(config: RunConfig, earlier: RunConfig, begun: list[Cell]) -> RunConfig:
    grown: dict[str, Any] = {}
    for axis in begun[0].keys() & PLURALS.keys():
        sizes = {cell[axis] for cell in begun} - {float("inf")}
        grown[PLURALS[axis]] = [*sizes, *getattr(config, PLURALS[axis])]
    for axis in begun[0].keys() & COUNTED.keys():
        grown[COUNTED[axis]] = max(getattr(config, COUNTED[axis]), *(c[axis] + 1 for c in begun))
    if isinstance(earlier, SweepConfig) and isinstance(config, SweepConfig):
        grown["grid"] = {}
        for name, (key, values) in grid.axes_of(earlier).items():
            used = {cell[name] for cell in begun}
            kept = [value for coordinate, value in values.items() if coordinate in used]
            grown["grid"][key] = kept + [value for value in config.grid[key] if value not in kept]
    return replace(config, **grown)


def resumed(config: RunConfig, folder: RunFolder) -> Resumed:
    """Refuse a config that differs from the stored one in more than its cells."""
    folder.check_is_ours()
    stored = folder.read_manifest() if folder.manifest_path.exists() else {}
    if isinstance(config, SweepConfig):
        known = stored.get("config", {}).get("grid", {})
        config = replace(config, grid=paths.grid_without_home(config.grid, known))
    if not (stored and (begun := folder.begun(stored))):  # nothing would be lost
        return Resumed(config)
    if leak := leak_in(stored):
        raise Refusal(f"{folder.path} takes no new cells, though it still opens. {leak}")
    differences, advice, longer = [f"it is a {stored['kind']}"], "", None
    if (stored["kind"] == "curve") == (config.command == "curve"):
        asked = config.training
        while "shorter" in stored and asked.steps < stored["config"]["training"]["steps"]:
            if any(map(folder.read_cell, begun)):
                break
            stored = stored["shorter"]  # no cell got to the end, so the longer run can be undone
        # This fills in the keys that are newer than the run.
        earlier = with_values(type(config)(), paths.config_in(stored, folder.path))
        if longer := _longer_checkpoints(config, earlier, stored):
            earlier = replace(
                earlier,
                training=replace(
                    earlier.training, steps=asked.steps, checkpoints=asked.checkpoints
                ),
            )
        differences = _differences(config, earlier)
        if asked.steps > earlier.training.steps and config.command == "sweep":
            advice = " Only a run with keep_state, and one number of steps, can be trained further."
    if differences:
        kind = CurveConfig if stored["kind"] == "curve" else SweepConfig
        command = to_command(
            with_values(kind(), paths.config_in(stored, folder.path)), str(folder.path)
        )
        raise Refusal(
            f"{folder.path} holds a run with a different config: {'; '.join(differences)}.{advice} "
            f"Choose another folder, or go on with: {command}"
        )
    config = replace(config, keep_state=config.keep_state or stored.get("keep_state", False))
    grown = _grown(config, earlier, begun)
    named = [paths.names_in(values) for _, values in paths.code_in(to_record(config))]
    check_code_is_named(grown, [name for names in named for name in names], folder.path)
    return Resumed(grown, stored, bool(longer), longer or stored.get("checkpoints"))


def check_same_data(
    stored: Manifest, folder: RunFolder, hashes: dict[str, str], forms: dict[str, str]
) -> None:
    """Refuse data that is not what the stored cells were computed from."""
    before = stored.get("data_hashes", {"": stored["data_hash"]})
    if any(before.get(setting, found) != found for setting, found in hashes.items()):
        source = PurePath(stored["config"]["data"]["source"]).name
        split = ", or it has repeated rows, which an earlier release split differently"
        raise Refusal(
            f"the data has changed since the run in {folder.path} began: the contents of {source} "
            f"differ{split if stored['format_version'] < 3 else ''}. Restore it, or choose another "
            "folder"
        )
    for setting, form in forms.items():
        if (earlier := stored.get("data_forms", {}).get(setting, form)) != form:
            raise Refusal(
                f"the run in {folder.path} took its data for {earlier}, and these are {form}. "
                "Choose another folder"
            )


def check_code_is_named(config: RunConfig, named: Collection[str], out: object) -> None:
    """Refuse a config that has the user's code from a stored run, and not from the user.

    A run may be a colleague's, or a stranger's. Opening it must not run what it names.

    Args:
        config: With what it has taken over from the run in the folder `out`.
        named: The references that the user gave.
    """
    flags = []
    for key, values in paths.code_in(to_record(config)):
        if set(filter(references.is_code, paths.names_in(values))) - set(named):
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


def has_wrong_rates(config: RunConfig) -> bool:
    """Whether format 1 trained this config with the rates that muP has under sgd."""
    return config.model.scaling.learns_features and not config.training.is_sgd


def identity(now: Resumed, folder: RunFolder, fingerprints: list[dict[str, str]]) -> Manifest:
    """The manifest's entries that say which cells and states belong to the run."""

    def digest(*parts: Any) -> str:
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    config, stored = now.config, now.stored
    if stored is None:  # a hash of all that decides a cell's result, besides its coordinates
        record = {k: v for k, v in to_record(config).items() if k not in config.growable}
        fixed_width = getattr(config, "scales", ()) and getattr(config, "widths", ())
        record = paths.with_paths(record, os.path.basename)
        return {"run_id": digest(record, fixed_width, fingerprints), "first_format": FORMAT}
    entries: Manifest = {
        key: stored[key] for key in ("run_id", "state_id", "variables", "shorter") if key in stored
    }
    entries["first_format"] = first_format(stored)
    if stored["format_version"] == 1:  # new cells get the same variables as the old ones
        tables = filter(None, map(folder.read_cell, folder.begun(stored)))
        if table := next(tables, None):
            entries["variables"] = list(table)
    if now.is_longer:
        entries = {"state_id": stored["run_id"]} | entries | {"shorter": stored}
        entries["run_id"] = digest(stored["run_id"], config.training.steps)
    return entries | ({"checkpoints": now.checkpoints} if now.checkpoints else {})
