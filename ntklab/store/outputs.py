"""The one way to replace a folder's outputs: write all the new ones first, and swap them in after.

The new files go into a hidden folder inside it. Until they are all there, the earlier ones are
untouched, so a full disk or a kill leaves those whole. Then the marker file MARK is written, and
the files are renamed into place. If the process is killed during that instant, whichever command
next opens the folder finishes the swap.
"""

import itertools
import json
import os
import platform
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ntklab._util import checks
from ntklab.store import ledger
from ntklab.store.files import PARTIAL, write_whole

MARK = ".ready"  # in the hidden folder: all is written. It lists the files that are to go
# Metadata files. Unlike outputs (plots, tables, reports), they are replaced without asking the
# `ledger` of hashes whether the user edited them: the caller has checked the earlier ones.
RECORDS = ("run.json", "common.npz", "report.json", ledger.FIGURES)


def _is_output(relative: Path) -> bool:
    return len(relative.parts) == 1 and relative.name not in RECORDS


def _staged(stage: Path) -> list[Path]:
    """The new files, relative to the hidden folder. The records come last."""
    paths = [path.relative_to(stage) for path in stage.rglob("*") if path.is_file()]
    return sorted((p for p in paths if p.name != MARK), key=lambda p: (str(p) in RECORDS, p))


def _set_aside(path: Path) -> str | None:
    """Move a user's file into `kept/`. Return a warning, unless ntklab never wrote such a file."""
    (folder := path.parent / "kept").mkdir(exist_ok=True)
    names = (folder / f"{path.stem}-{number}{path.suffix}" for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    return f"{path} was edited, so it is kept as {kept}" if ledger.is_listed(path) else None


def _swap(stage: Path, overwrite: bool = False) -> list[str]:
    """Move the files of a marked hidden folder into place, and return any warnings.

    It can be repeated after any part of it.
    """
    folder, warnings = stage.parent, []
    for path in (folder / name for name in json.loads((stage / MARK).read_bytes())):
        if ledger.is_users_file(path):  # it may be a report from before there was a ledger
            warnings.append(_set_aside(path))
        path.unlink(missing_ok=True)
    for relative in _staged(stage):
        target = folder / relative
        if _is_output(relative) and not overwrite and ledger.is_users_file(target):
            warnings.append(_set_aside(target))
        target.parent.mkdir(parents=True, exist_ok=True)
        (stage / relative).replace(target)
    shutil.rmtree(stage)
    return list(filter(None, warnings))


def _owner() -> str:
    """How the names of this machine's hidden folders begin. A process's number follows."""
    return f"{PARTIAL}{uuid.uuid5(uuid.NAMESPACE_DNS, platform.node()).hex[:8]}-"


def finish_swaps(folder: Path) -> None:
    """Finish any swap whose process was killed, and remove what others left half written."""
    for stage in filter(Path.is_dir, folder.glob(f"{PARTIAL}*")):
        number = stage.name.removeprefix(_owner()).partition("-")[0]
        is_ours = stage.name.startswith(_owner()) and number.isdecimal()
        if is_ours and psutil.pid_exists(int(number)):
            continue
        with suppress(FileNotFoundError):  # another process is doing the same
            if (stage / MARK).exists():
                _swap(stage)
            elif is_ours:
                shutil.rmtree(stage, ignore_errors=True)


class NewOutputs:
    """The files that are to replace a folder's outputs.

    Attributes:
        path: The hidden folder to write them into, under their own names.
        outdated: The names of earlier outputs that must go, although no new file replaces them.
            They are deleted if they are just as ntklab wrote them, and otherwise move to `kept/`.
    """

    def __init__(self, path: Path, outdated: Iterable[str]) -> None:
        self.path, self.outdated = path, set(outdated)


@contextmanager
def replacing(
    folder: Path, outdated: Iterable[str] = (), overwrite: bool = False
) -> Iterator[NewOutputs]:
    """Swap the files that the block writes into `folder`, if the block ends without an error.

    A user's file that has the name of a new one moves to `kept/`; or with `overwrite` is replaced.
    """
    folder.mkdir(parents=True, exist_ok=True)
    finish_swaps(folder)
    stage, warnings = folder / f"{_owner()}{os.getpid()}-{uuid.uuid4().hex[:8]}", []
    try:
        stage.mkdir()
        yield (new := NewOutputs(stage, outdated))
        for relative in (staged := _staged(stage)):
            with (stage / relative).open("rb+") as file:
                os.fsync(file.fileno())
        ledger.enter(folder, [stage / relative for relative in filter(_is_output, staged)])
        gone = new.outdated - set(map(str, staged))
        write_whole(stage / MARK, json.dumps(sorted(gone)))
        warnings = _swap(stage, overwrite)
    except OSError as error:
        if error.filename and not Path(error.filename).is_relative_to(stage):
            raise
        reason = error.strerror or error
        raise OSError(error.errno, f"could not write into {folder}: {reason}") from error
    finally:
        if (stage / MARK).exists():  # the swap was interrupted, as by Ctrl-C
            _swap(stage, overwrite)
        shutil.rmtree(stage, ignore_errors=True)
    for text in warnings:
        checks.warn(text)
