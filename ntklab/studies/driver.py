"""The life of a run of any kind: check it, resume it, compute what is missing, and store that.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
A `Study` is a sweep's or a learning curve's config with its data and code loaded; it lists the
cells and computes them. The manifest is the run folder's run.json.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.notes import Note
from ntklab.config import RunConfig, Slurm, paths
from ntklab.config.command import to_command
from ntklab.config.descriptions.parameterizations import SCALING_RULE
from ntklab.config.manifest import Manifest
from ntklab.data.sources import GivenData, with_given
from ntklab.execution import devices, executors, processes, slurm
from ntklab.execution.devices import Hardware
from ntklab.execution.progress import Progress
from ntklab.store.folder import Cell, RunFolder, cell_names, cells_of
from ntklab.store.outputs import replacing
from ntklab.store.resume import Resumed, check_same_inputs, identity, resume
from ntklab.studies.curve import Curve
from ntklab.studies.study import Common, Study
from ntklab.studies.sweep import Sweep

if TYPE_CHECKING:
    import xarray as xr

T = TypeVar("T")
STUDIES: dict[str, Callable[..., Study]] = {"sweep": Sweep, "curve": Curve}


def _prepare(
    config: RunConfig, hardware: Hardware, function: Callable[..., T], *arguments: Any
) -> T:
    """Call a function that prepares a run, on the run's device if this process computes the cells.

    If workers compute them, it is called on the CPU. JAX opens every GPU when it starts, so where
    there are GPUs that happens in a separate process, which cannot see them.
    """
    computes_here = config.executor == "local" and hardware.workers == 1

    def call() -> T:
        with jax.default_device(devices.find_devices(config.device if computes_here else "cpu")[0]):
            return function(*arguments)

    cpu_only = {"JAX_PLATFORMS": "cpu"}
    return processes.in_new_process(cpu_only, call) if hardware.is_elsewhere else call()


class Settled(NamedTuple):
    """A run's config, reconciled with what its folder holds, and the study built from it."""

    resumed: Resumed
    study: Study


def settle(
    config: RunConfig, folder: RunFolder | None, given: GivenData | None, hardware: Hardware
) -> Settled:
    """Decide what a run is. Refuse a config, data or code that is wrong, or that does not fit."""
    resumed = Resumed(config) if folder is None else resume(config, folder)
    effective, kind = resumed.effective, STUDIES[config.command]
    study = _prepare(config, hardware, kind, effective, given, hardware)
    if folder:
        check_same_inputs(resumed, study.inputs, folder)
    return Settled(resumed, study)


def _introduce(study: Study, hardware: Hardware, progress: Progress) -> None:
    at_once = f", {hardware.workers} at a time" if hardware.workers > 1 else ""
    spread = f", each network on {hardware.devices} devices" if hardware.devices > 1 else ""
    progress.say(f"Device: {hardware.description}{at_once}{spread}")
    progress.say(f"Data: {study.description}")


def dry_run(
    config: RunConfig, out: str | None, progress: Progress
) -> Iterator[tuple[Cell, float, bool]]:
    """Yield (cell, estimated peak bytes, whether `out` holds it) for each cell, computing none."""
    folder = None if out is None else RunFolder(out)
    resumed, study = settle(config, folder, None, hardware := devices.find_hardware(config))
    _introduce(study, hardware, progress)
    for group in study.groups(cells_of(study.axes())):
        for cell in group.cells:
            is_stored = folder and not resumed.is_longer and folder.read_cell(cell)
            yield cell, group.memory, bool(is_stored)


def _manifest(
    study: Study, notes: list[Note], resumed: Resumed, folder: RunFolder, out: str
) -> Manifest:
    """The contents of run.json. `out` is the folder as the user gave it, and names a new run."""
    config, stored = resumed.config, resumed.stored or {}
    title = config.name or stored.get("title")
    is_plain = not (Path(out).expanduser().is_absolute() or ".." in Path(out).parts)
    record = paths.with_paths(config.record(), partial(paths.relative_path, folder=folder.path))
    return identity(resumed, study.inputs) | {
        "kind": study.kind,
        "name": config.name or stored.get("name") or (out if is_plain else folder.path.name),
        "title": title,
        "command": to_command(replace(config, name=title).with_values(record), "."),
        "config": record,
        "keep_state": config.keep_state,
        "axes": study.axes(),
        "data": study.description,
        "data_hash": next(iter(study.inputs.data_hashes.values())),
        "data_hashes": study.inputs.data_hashes,
        "data_forms": study.inputs.data_forms,
        "scaling_rule": SCALING_RULE,
        "code": study.inputs.code.files,
        "programs": stored.get("programs", {}) | study.inputs.code.programs,
        "environments": stored.get("environments", []),
        "notes": [each.text for each in notes if each.is_warning],
        "left_out": [each.text for each in notes if not each.is_warning],
    }


def _say_what_is_stored(
    resumed: Resumed, folder: RunFolder, total: int, missing: list[Cell], progress: Progress
) -> None:
    if resumed.is_longer:
        progress.say(f"Training the stored cells further, to step {resumed.config.training.steps}.")
    elif resumed.stored:
        unreadable = [cell for cell in missing if folder.cell_path(cell).exists()]
        if damaged := [cell for cell in unreadable if not folder.state_path(cell).exists()]:
            names = cell_names(damaged, len(damaged))
            progress.say(f"Damaged or foreign, so computed again: {names}")
        progress.say(f"Resuming: {total - len(missing)} of {total} cells are stored.")


@contextmanager
def _locked_and_settled(
    config: RunConfig,
    folder: RunFolder,
    given: GivenData | None,
    hardware: Hardware,
    progress: Progress,
) -> Iterator[tuple[Settled, Common]]:
    """Lock the folder, and yield the settled run with the results that belong to no one cell.

    A new folder is made only once nothing can refuse the run. If another process has begun a run
    there in the meantime, this one is settled against that.
    """

    def prepared() -> tuple[Settled, Common]:
        _, study = run = settle(config, folder, given, hardware)
        _introduce(study, hardware, progress)
        if study.preamble:
            progress.say(study.preamble)
        return run, _prepare(config, hardware, study.common)

    folder.check_is_ours()
    new = None if folder.manifest_path.exists() else prepared()
    with folder.locked(progress.say):
        yield new if new and not folder.manifest_path.exists() else prepared()


@contextmanager
def completed(
    config: RunConfig, out: str | os.PathLike[str], given: GivenData | None, progress: Progress
) -> Iterator[RunFolder]:
    """Compute the cells that the folder `out` lacks, and yield the folder, complete and locked."""
    config = replace(config, data=with_given(config.data, given))
    if config.executor == "slurm":
        slurm.check_slurm()
    elif config.slurm != Slurm():
        checks.warn("this runs on this machine: the slurm keys apply only with executor slurm")
    folder, hardware = RunFolder(out), devices.find_hardware(config)
    with _locked_and_settled(config, folder, given, hardware, progress) as (run, common):
        resumed, study = run
        for each in common.notes:
            progress.note(each)

        manifest = _manifest(study, common.notes, resumed, folder, os.fspath(out))
        cells = cells_of(study.axes())
        folder.run_id = manifest["run_id"]
        missing = [cell for cell in cells if folder.read_cell(cell) is None]
        if missing and manifest["first_format"] == 1:
            raise Refusal(
                f"the run in {folder.path} began in format 1, so it takes no new cells. It still "
                "opens; to compute it again, give its flags and another folder"
            )
        here = devices.environment(hardware.description)
        if missing and here not in manifest["environments"]:
            manifest["environments"].append(here)
        with replacing(folder.path) as new:
            RunFolder(new.path).write_record(manifest, common.arrays)
        folder.read_manifest()
        (folder.path / "cells").mkdir(exist_ok=True)
        _say_what_is_stored(resumed, folder, len(cells), missing, progress)
        if missing:
            work = executors.Work(study, folder, resumed.config, hardware, progress)
            executors.execute(work, study.groups(missing))
        yield folder


def run_without_folder(config: RunConfig, progress: Progress | None = None) -> "xr.Dataset":
    """Compute a run in a temporary folder, and return its dataset."""
    with (
        tempfile.TemporaryDirectory() as out,
        completed(config, out, None, progress or Progress()) as folder,
    ):
        return folder.assemble()[0]
