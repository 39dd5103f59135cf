"""The run folder. docs/run-format.md describes it.

The cells' files are the primary data. Every other file of results is rebuilt from them.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
"""

import errno
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import filelock
import numpy as np

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.config.manifest import FORMAT, Manifest, first_format, read_manifest
from ntklab.config.variables import NamedArrays, describe
from ntklab.store import files, ledger
from ntklab.store.files import PARTIAL, UNREADABLE
from ntklab.store.leaks import leak_in
from ntklab.store.outputs import finish_swaps

if TYPE_CHECKING:
    import xarray as xr

Cell = dict[str, Any]
"""The coordinates of one unit of a run: {"width": 64, "seed": 3}."""
CellAxes = dict[str, list]
"""The coordinates along each axis. A run has a cell for every combination."""
# A folder counts as empty if the names of all its files begin like one of these.
HARMLESS = (".lock", ".DS_Store", PARTIAL, ledger.LIST, "prediction.")
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def cells_of(axes: CellAxes) -> list[Cell]:
    """Every combination of the axes' values."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def cell_name(cell: Cell) -> str:
    """The name of a cell and of its file, such as `width=64,seed=3`. A long one ends in a hash."""
    cell = {axis: str(v).lower() if isinstance(v, bool) else v for axis, v in cell.items()}
    name = ",".join(f"{quote(axis, '')}={quote(str(value), '+')}" for axis, value in cell.items())
    digest = hashlib.sha256(name.encode()).hexdigest()
    return (name or "all") if len(name) < 200 else f"{name[:160]}~{digest[:24]}"


def cell_names(cells: list[Cell], most: int = 6) -> str:
    """The names of the first few cells, for a message."""
    more = f" and {len(cells) - most} more" if len(cells) > most else ""
    return "; ".join(map(cell_name, cells[:most])) + more


class RunFolder:
    """A folder that holds one run, or is about to.

    Attributes:
        run_id: The run's hash. Every cell holds it too, so that no other run's cell counts.
        state_id: The hash that every saved training state holds. Unlike `run_id`, it stays the
            same when a run is trained further.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest_path, self.report_path = self.path / "run.json", self.path / "report.html"
        self.run_id = self.state_id = ""

    @contextmanager
    def locked(self, say: Callable[[str], None]) -> Iterator[None]:
        """Become the folder's one writer. If another process has the lock, `say` so and wait."""
        self.check_is_ours()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", fallback_to_soft=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            say(f"Another process is working in {self.path}; waiting for it to finish.")
            lock.acquire()
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            checks.warn(
                f"the file system of {self.path} has no locks, as is common on Lustre without its "
                "flock option. Nothing stops a second ntklab from writing there, so start none"
            )
        try:
            yield
        finally:
            lock.release()

    def check_is_ours(self) -> None:
        """Refuse a file, or a folder that holds anything but a run."""
        if self.path.is_file():
            raise Refusal(f"{self.path} is a file; choose a new or empty folder")
        finish_swaps(self.path)
        names = sorted(entry.name for entry in self.path.glob("*"))
        others = [name for name in names if not name.startswith(HARMLESS)]
        if self.manifest_path.name in names:
            self.read_manifest()
        elif others:
            raise Refusal(
                f"{self.path} is not empty, and is not a run (it holds {others[0]}); nothing was "
                "changed. Choose a new or empty folder"
            )

    def read_manifest(self) -> Manifest:
        """The contents of run.json. From now on, only the cells of that run count."""
        finish_swaps(self.path)
        self._adopt(manifest := read_manifest(self.path))
        return manifest

    def _adopt(self, manifest: Manifest) -> None:
        self.run_id = manifest["run_id"]
        self.state_id = manifest.get("state_id") or self.run_id

    def write_record(self, manifest: Manifest, common: NamedArrays) -> None:
        """Store run.json, and the variables that belong to no one cell, such as a theory curve."""
        axes = {
            axis: ["inf" if value == math.inf else value for value in values]  # JSON has no inf
            for axis, values in manifest["axes"].items()
        }
        text = json.dumps({"format_version": FORMAT, **manifest, "axes": axes}, indent=2)
        files.write_whole(self.manifest_path, text + "\n")
        files.save_named_arrays(self.path / "common.npz", common)
        self._adopt(manifest)

    def cell_path(self, cell: Cell) -> Path:
        return self.path / "cells" / f"{cell_name(cell)}.npz"

    def write_cell(self, cell: Cell, arrays: NamedArrays) -> None:
        """Store a cell's arrays. Names that begin with an underscore are metadata."""
        stamp: NamedArrays = {"_run_id": ((), np.array(self.run_id))}
        files.save_named_arrays(self.cell_path(cell), arrays | stamp)

    def read_cell(self, cell: Cell) -> NamedArrays | None:
        """The cell's variables; None if it is missing, damaged or another run's."""
        try:
            stored = files.load_named_arrays(self.cell_path(cell))
            return stored if stored.pop("_run_id")[1] == self.run_id else None
        except UNREADABLE:
            return None

    def state_path(self, cell: Cell) -> Path:
        return self.path / "state" / f"{cell_name(cell)}.npz"

    def write_state(self, cell: Cell, state: dict[str, np.ndarray]) -> None:
        """Store a cell in mid-training."""
        self.state_path(cell).parent.mkdir(exist_ok=True)
        files.save_arrays(self.state_path(cell), state | {"_state_id": self.state_id})

    def read_state(self, cell: Cell) -> files.StoredArrays | None:
        """What `write_state` stored; None if it is missing, damaged or another run's."""
        try:
            state = files.StoredArrays(self.state_path(cell))
            return state if state["_state_id"] == self.state_id else None
        except UNREADABLE:
            return None

    def begun(self, manifest: Manifest) -> list[Cell]:
        """The cells that are stored, finished or in mid-training."""
        names = {path.stem for part in ("cells", "state") for path in self.path.glob(f"{part}/*")}
        return [cell for cell in cells_of(manifest["axes"]) if cell_name(cell) in names]

    def assemble(self) -> tuple["xr.Dataset", list[Cell]]:
        """The run as one dataset, and the cells that it lacks, which are NaN in it."""
        from ntklab.store.stack import stacked  # xarray is slow to import, and workers need none

        manifest = self.read_manifest()
        cells = cells_of(manifest["axes"])
        stored = list(map(self.read_cell, cells))
        missing = [cell for cell, arrays in zip(cells, stored, strict=True) if arrays is None]
        try:
            common = files.load_named_arrays(self.path / "common.npz")
        except UNREADABLE:
            if any(stored):
                raise Refusal(
                    f"{self.path / 'common.npz'} is missing or damaged; the run's command, "
                    f"given in its folder, rebuilds it without training: {manifest['command']}"
                ) from None
            common = {}
        run = stacked(manifest["axes"], stored, common)
        run.attrs |= attributes_of(manifest, missing)
        run.encoding["source"] = str(self.path / "results.nc")  # where xarray keeps a file's path
        return describe(run), missing


def attributes_of(manifest: Manifest, missing: list[Cell]) -> dict[str, Any]:
    """The attributes of a run's dataset, from its manifest and the cells that it lacks."""
    as_they_are = ("format_version", "kind", "name", "command", "data", "data_hash")
    return {
        **{key: manifest[key] for key in as_they_are},
        **{key: json.dumps(manifest[key]) for key in ("config", "environments", "notes")},
        "title": manifest.get("title") or "",
        "left_out": json.dumps(manifest.get("left_out", [])),
        "first_format": first_format(manifest),
        "scaling_rule": manifest.get("scaling_rule", 1),
        "leak": leak_in(manifest),
        "missing": " ".join(map(cell_name, missing)),
    }


def open_run(path: str | os.PathLike[str]) -> "xr.Dataset":
    """The results in a run folder, with a warning if it is incomplete or has a leak."""
    run, missing = RunFolder(path).assemble()
    if run.attrs["leak"]:
        checks.warn(run.attrs["leak"])
    if missing:
        checks.warn(
            f"this run is incomplete: {len(missing)} of {run.finished.size} cells are missing or "
            f"damaged ({cell_names(missing)}). Run its command again to compute them"
        )
    return run
