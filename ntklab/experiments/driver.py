"""The life of a run, for sweeps and curves alike: check, resume, compute what is missing, store."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import jax

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.data.sources import Given, source_name
from ntklab.experiments import paths, resume
from ntklab.experiments.code_record import CodeRecord
from ntklab.experiments.command import to_command
from ntklab.experiments.config import RunConfig, to_record, with_values
from ntklab.runs import devices, executors, slurm
from ntklab.runs.devices import Hardware
from ntklab.runs.folder import Axes, Cell, RunFolder, cells_of, name_some
from ntklab.runs.group import Group, Job
from ntklab.runs.options import Slurm
from ntklab.runs.progress import Progress
from ntklab.runs.written import set_aside
from ntklab.variables import Table

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Common(NamedTuple):
    """What belongs to no one cell."""

    table: Table
    cautions: list[str]
    """What the user must know before trusting the numbers."""
    left_out: list[str]
    """What this run cannot give, and why."""


class Experiment(Job, Protocol):
    """A config with its data loaded. Building one refuses what is wrong or cannot fit."""

    kind: str
    description: str
    data_hashes: dict[str, str]
    """By the setting of the grid that they belong to."""
    data_forms: dict[str, str]
    """The same for what the numbers are taken for: classes or not, and images or not."""
    code: CodeRecord
    preamble: str
    """What to tell the user before `common`, if that takes a while."""

    def __init__(self, config: Any, given: Given | None, hardware: Hardware) -> None: ...

    def axes(self) -> Axes:
        """The coordinates of the cells."""

    def groups(self, cells: list[Cell]) -> list[Group]:
        """These cells, in the groups in which they are computed."""

    def common(self) -> Common: ...


Build = Callable[..., Experiment]
T = TypeVar("T")


def _on_default_device(
    config: RunConfig, hardware: Hardware, function: Any, *arguments: Any
) -> Any:
    is_alone = config.executor == "local" and hardware.workers == 1
    with jax.default_device(devices.find_devices(config.device if is_alone else "cpu")[0]):
        return function(*arguments)


def _prepare(
    config: RunConfig, hardware: Hardware, function: Callable[..., T], *arguments: Any
) -> T:
    """Call a function that prepares a run.

    JAX opens every GPU when it starts. So if others compute, it starts only in a CPU process.
    """
    call = partial(_on_default_device, config, hardware, function, *arguments)
    return (
        devices.in_new_process({"JAX_PLATFORMS": "cpu"}, call) if hardware.is_elsewhere else call()
    )


def _introduce(experiment: Experiment, hardware: Hardware, progress: Progress) -> None:
    at_once = f", {hardware.workers} at a time" if hardware.workers > 1 else ""
    spread = f", each network on {hardware.devices} devices" if hardware.devices > 1 else ""
    progress.say(f"Device: {hardware.description}{at_once}{spread}")
    progress.say(f"Data: {experiment.description}")


def dry_run(
    build: Build, config: RunConfig, out: str | os.PathLike[str] | None, progress: Progress
) -> "pd.DataFrame":
    """Every cell, the peak memory while it is computed, and whether it is already stored."""
    import pandas as pd

    folder = None if out is None else RunFolder(out)
    now = resume.Resumed(config) if folder is None else resume.resumed(config, folder)
    hardware = devices.find_hardware(config)
    experiment = _prepare(config, hardware, build, now.effective, None, hardware)
    _introduce(experiment, hardware, progress)
    if folder:
        _check_same(experiment, now, folder)
    return pd.DataFrame(
        {
            **cell,
            "memory": group.memory,
            "stored": bool(folder and not now.is_longer and folder.read_cell(cell)),
        }
        for group in experiment.groups(cells_of(experiment.axes()))
        for cell in group.cells
    )


def _check_same(experiment: Experiment, now: resume.Resumed, folder: RunFolder) -> None:
    """Refuse data or code that is not what the stored cells were computed from."""
    if now.stored:
        resume.check_same_data(now.stored, folder, experiment.data_hashes, experiment.data_forms)
        experiment.code.check_same(now.stored, folder.path)


def _common(
    experiment: Experiment,
    now: resume.Resumed,
    folder: RunFolder,
    hardware: Hardware,
    progress: Progress,
) -> Common:
    _check_same(experiment, now, folder)
    if experiment.preamble:
        progress.say(experiment.preamble)
    return _prepare(now.config, hardware, experiment.common)


def _begin(
    experiment: Experiment, common: Common, now: resume.Resumed, work: executors.Work, out: str
) -> list[Cell]:
    """Write the manifest, and return the cells that the folder lacks."""
    (config, stored, is_longer, _), folder, say = now, work.folder, work.progress.say
    hashes, code = experiment.data_hashes, experiment.code
    identity = resume.identity(now, folder, [hashes, code.files, code.programs])
    folder.run_id, cells = identity["run_id"], cells_of(experiment.axes())
    missing = [cell for cell in cells if folder.read_cell(cell) is None]
    if missing and "variables" in identity and resume.has_wrong_rates(config):
        raise Refusal(
            f"the cells in {folder.path} were trained under mup with rates that are wrong for "
            f"{config.training.optimizer}, so new ones would not match them. The run still opens; "
            "choose another folder to train it again"
        )
    if is_longer:
        say(f"Training the stored cells further, to step {config.training.steps}.")
    elif stored:
        if damaged := [
            c for c in missing if folder.cell_path(c).exists() and not folder.state_path(c).exists()
        ]:
            say(f"Damaged or foreign, so computed again: {name_some(damaged, len(damaged))}")
        say(f"Resuming: {len(cells) - len(missing)} of {len(cells)} cells are stored.")
    environments = stored["environments"] if stored else []
    if missing and (here := devices.environment(work.hardware)) not in environments:
        environments.append(here)
    title = config.name or (stored or {}).get("title")
    record = paths.with_paths(to_record(config), paths.relative_to(folder.path))
    as_stored = with_values(replace(config, name=title), record)
    is_plain = not (Path(out).expanduser().is_absolute() or ".." in Path(out).parts)
    folder.write_manifest(
        {
            **identity,
            "kind": experiment.kind,
            "name": config.name
            or (stored["name"] if stored else out if is_plain else folder.path.name),
            "title": title,
            "command": to_command(as_stored, "."),
            "config": record,
            "keep_state": config.keep_state,
            "axes": experiment.axes(),
            "data": experiment.description,
            "data_hash": next(iter(hashes.values())),
            "data_hashes": hashes,
            "data_forms": experiment.data_forms,
            "code": code.files,
            "programs": (stored or {}).get("programs", {}) | code.programs,
            "environments": environments,
            "notes": common.cautions,
            "left_out": common.left_out,
        }
    )
    folder.write_common(common.table)
    if missing and stored and folder.report_path.exists():
        set_aside(folder.report_path)
        folder.report_path.unlink(missing_ok=True)
        say(f"Removed {folder.report_path}, which the new cells make out of date.")
    return missing


@contextmanager
def completed(
    build: Build,
    config: RunConfig,
    out: str | os.PathLike[str],
    given: Given | None,
    progress: Progress,
) -> Iterator[RunFolder]:
    """Compute the cells that the folder `out` lacks. Inside this, it is whole and still locked."""
    if given is not None:
        config = replace(config, data=replace(config.data, source=source_name(given)))
    if config.executor == "slurm":
        slurm.check_slurm()
    elif config.slurm != Slurm():
        checks.caution("this runs on this machine: the slurm keys apply only with executor slurm")
    folder = RunFolder(out)
    now, hardware = resume.resumed(config, folder), devices.find_hardware(config)
    planned = now.effective
    experiment = _prepare(config, hardware, build, planned, given, hardware)
    _introduce(experiment, hardware, progress)  # all before anything is written
    common = _common(experiment, now, folder, hardware, progress)
    with folder.locked(progress.say):
        now = resume.resumed(config, folder)
        if now.effective != planned:  # another process added cells while this one waited
            experiment = _prepare(config, hardware, build, now.effective, given, hardware)
            common = _common(experiment, now, folder, hardware, progress)
        _check_same(experiment, now, folder)
        for note in common.cautions:
            checks.caution(note)
        for note in common.left_out:
            progress.say(f"Note: {note}")
        work = executors.Work(experiment, folder, now.config, hardware, progress)
        if missing := _begin(experiment, common, now, work, os.fspath(out)):
            executors.execute(work, experiment.groups(missing))
        yield folder


def run(
    build: Build,
    config: RunConfig,
    out: str | os.PathLike[str],
    given: Given | None,
    progress: Progress,
) -> "xr.Dataset":
    """Complete the run in the folder `out`, export it, and return it."""
    with completed(build, config, out, given, progress) as folder:
        from ntklab.experiments.exports import export  # pandas need not delay the first cell

        results, _ = folder.assemble()
        export(results, folder.path)
    return results
