"""The run folder. docs/run-format.md describes it.

The cells are the record. Everything else that holds results is rebuilt from them.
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

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.runs import files, written
from ntklab.runs.files import PARTIAL, UNREADABLE, write_atomically
from ntklab.runs.leaks import leak_in
from ntklab.variables import Table

if TYPE_CHECKING:
    import xarray as xr

FORMAT = 3
Cell = dict[str, Any]
Axes = dict[str, list]
Manifest = dict[str, Any]
HARMLESS = (
    ".lock",
    ".DS_Store",
    PARTIAL,
    written.LIST,
    "prediction.",
)  # in a folder that is otherwise empty
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def cells_of(axes: Axes) -> list[Cell]:
    """Every combination of the axes' values."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def cell_name(cell: Cell) -> str:
    """Such as `width=64,seed=3`."""
    cell = {axis: str(v).lower() if isinstance(v, bool) else v for axis, v in cell.items()}
    name = ",".join(f"{quote(axis, '')}={quote(str(value), '+')}" for axis, value in cell.items())
    return (
        name
        if len(name) < 200
        else f"{name[:160]}~{hashlib.sha256(name.encode()).hexdigest()[:24]}"
    )


def name_some(cells: list[Cell], most: int = 6) -> str:
    """The names of the first few cells, for a message."""
    more = f" and {len(cells) - most} more" if len(cells) > most else ""
    return "; ".join(map(cell_name, cells[:most])) + more


def first_format(manifest: Manifest) -> int:
    """The format in which a run began. Format 2 marked one from format 1 by its `variables`."""
    first = 1 if "variables" in manifest else manifest["format_version"]
    return int(manifest.get("first_format") or first)


class RunFolder:
    """A folder that holds one run, or is about to."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest_path = self.path / "run.json"
        self.run_id = ""  # in the manifest and in every cell, so that no other run's cell counts
        self.state_id = ""  # the same for states. It stays when the run is trained further
        self.variables: list[str] | None = (
            None  # all that its cells may hold, if it began in format 1
        )

    @contextmanager
    def locked(self, say: Callable[[str], None]) -> Iterator[None]:
        """Become the folder's one writer, waiting for any other. Refuse others' files."""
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
            checks.caution(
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
        """The contents of run.json, if this release can read its format."""
        if not self.manifest_path.is_file():
            raise Refusal(f"{self.path} is not a run folder: it has no run.json")
        try:
            manifest = json.loads(self.manifest_path.read_text(encoding="utf-8"))
            newer = manifest["format_version"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise Refusal(
                f"{self.manifest_path} is damaged, or is not ntklab's; restore it, or choose "
                "another folder"
            ) from None
        if newer:
            raise Refusal(
                f"{self.path} has run format {manifest['format_version']}, which is newer than "
                f"this ntklab's ({FORMAT}); upgrade ntklab to open it"
            )
        if "width" in manifest["axes"]:
            manifest["axes"]["width"] = [
                math.inf if w == "inf" else w for w in manifest["axes"]["width"]
            ]
        self._adopt(manifest)
        return manifest

    def _adopt(self, manifest: Manifest) -> None:
        self.run_id, self.variables = manifest["run_id"], manifest.get("variables")
        self.state_id = str(manifest.get("state_id", self.run_id))

    def write_manifest(self, manifest: Manifest) -> None:
        axes = {
            axis: ["inf" if value == math.inf else value for value in values]  # JSON has no inf
            for axis, values in manifest["axes"].items()
        }
        text = json.dumps({"format_version": FORMAT, **manifest, "axes": axes}, indent=2)
        write_atomically(self.manifest_path, lambda file: file.write_text(text + "\n"))
        self._adopt(manifest)
        (self.path / "cells").mkdir(exist_ok=True)

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    def cell_path(self, cell: Cell) -> Path:
        return self.path / "cells" / f"{cell_name(cell)}.npz"

    def write_cell(self, cell: Cell, table: Table) -> None:
        """Store a cell. Names that begin with an underscore are about it, and are no variables."""
        if self.variables is not None:
            table = {k: v for k, v in table.items() if k in self.variables or k == "_device"}
        files.save_table(self.cell_path(cell), table | {"_run_id": ((), np.array(self.run_id))})

    def read_cell(self, cell: Cell) -> Table | None:
        """The cell's variables; None if it is missing, damaged or another run's."""
        try:
            stored = files.load_table(self.cell_path(cell))
            return stored if stored.pop("_run_id")[1] == self.run_id else None
        except UNREADABLE:
            return None

    def state_path(self, cell: Cell) -> Path:
        return self.path / "state" / f"{cell_name(cell)}.npz"

    def write_state(self, cell: Cell, state: dict[str, np.ndarray]) -> None:
        """Store a cell in mid-training."""
        self.state_path(cell).parent.mkdir(exist_ok=True)
        files.save_arrays(self.state_path(cell), state | {"_state_id": self.state_id})

    def read_state(self, cell: Cell) -> dict[str, np.ndarray] | None:
        """What `write_state` stored; None if it is missing, damaged or another run's."""
        try:
            state = files.load_arrays(self.state_path(cell))
            return state if state.pop("_state_id") == self.state_id else None
        except UNREADABLE:
            return None

    def begun(self, manifest: Manifest) -> list[Cell]:
        """The cells of which anything is stored."""
        names = {path.stem for part in ("cells", "state") for path in self.path.glob(f"{part}/*")}
        return [cell for cell in cells_of(manifest["axes"]) if cell_name(cell) in names]

    def write_common(self, table: Table) -> None:
        """Store the variables that belong to no one cell, such as a theory curve."""
        files.save_table(self.path / "common.npz", table)

    def assemble(self) -> tuple["xr.Dataset", list[Cell]]:
        """The run as one dataset, and the cells that it lacks, which are NaN in it."""
        from ntklab.runs.stack import stacked  # xarray is slow to import, and workers need none

        manifest = self.read_manifest()
        cells = cells_of(manifest["axes"])
        tables = list(map(self.read_cell, cells))
        missing = [cell for cell, table in zip(cells, tables, strict=True) if table is None]
        try:
            common = files.load_table(self.path / "common.npz")
        except UNREADABLE:
            if any(tables):
                raise Refusal(
                    f"{self.path / 'common.npz'} is missing or damaged; the run's command, "
                    f"given in its folder, rebuilds it without training: {manifest['command']}"
                ) from None
            common = {}
        run = stacked(manifest["axes"], tables, common)
        run.attrs |= {key: manifest[key] for key in ("format_version", "kind", "name", "command")}
        run.attrs |= {key: manifest[key] for key in ("data", "data_hash")}
        run.attrs |= {key: json.dumps(manifest[key]) for key in ("config", "environments", "notes")}
        run.attrs["title"] = manifest.get("title") or ""
        run.attrs["left_out"] = json.dumps(manifest.get("left_out", []))
        run.attrs["first_format"] = first_format(manifest)
        run.attrs["leak"] = leak_in(manifest)
        run.encoding["source"] = str(self.path / "results.nc")  # xarray's place for this
        run.attrs["missing"] = " ".join(map(cell_name, missing))
        return run, missing


def open_run(path: str | os.PathLike[str]) -> "xr.Dataset":
    """The results in a run folder.

    An incomplete run opens too, with a warning. Its missing cells are NaN, are False in
    `finished`, and are named in the attribute `missing`. A run that an earlier release stored with
    a leak opens with a warning too, which is in the attribute `leak`.
    """
    run, missing = RunFolder(path).assemble()
    if run.attrs["leak"]:
        checks.caution(run.attrs["leak"])
    if missing:
        checks.caution(
            f"this run is incomplete: {len(missing)} of {run.finished.size} cells are missing or "
            f"damaged ({name_some(missing)}). Run its command again to compute them"
        )
    return run
