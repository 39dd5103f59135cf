"""Tell the files that ntklab wrote from those that a user made or edited, so that none is lost.

A folder's `.written` lists the SHA-256 and the name of each plot, table and report that ntklab put
there. Lines are only added, so several processes can write at once.
"""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.runs.files import write_atomically
from ntklab.user_files import digest

LIST = ".written"


def _line(path: Path, contents: Path) -> str:
    """A line of `.written`: the hash of the file `contents`, and the name of the file `path`."""
    return f"{digest(contents)}  {path.name}\n"


def _listed(folder: Path) -> str:
    return (folder / LIST).read_text("utf-8") if (folder / LIST).exists() else ""


def is_users_file(path: Path) -> bool:
    """Whether there is a file here that ntklab did not write, or that was edited since."""
    return path.exists() and _line(path, path) not in _listed(path.parent)


def refuse_users_files(paths: Iterable[Path]) -> None:
    """Refuse to go on if any of these would replace a user's file."""
    for path in filter(is_users_file, paths):
        raise Refusal(
            f"{path} is not ntklab's own, or was edited; nothing was changed. Move it, choose "
            "another --out, or add --overwrite"
        )


def _enter(path: Path, contents: Path) -> None:
    if (line := _line(path, contents)) not in _listed(path.parent):
        with (path.parent / LIST).open("a", encoding="utf-8") as file:
            file.write(line)


def set_aside(path: Path) -> None:
    """Move a user's file into `kept/`, so that `path` can be written or removed.

    A run of an earlier format has no `.written`, so any file of it is moved, without a warning.
    """
    if not is_users_file(path):
        return
    (folder := path.parent / "kept").mkdir(exist_ok=True)
    names = (folder / f"{path.stem}-{number}{path.suffix}" for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    if f"  {path.name}\n" in _listed(path.parent):
        checks.warn(f"{path} was edited, so it is kept as {kept}")


def write_listed(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a file that takes the place of `path`, and list it as ntklab's."""

    def write_and_list(partial: Path) -> None:
        write(partial)
        _enter(path, partial)

    write_atomically(path, write_and_list)


def write_result(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file in a run's folder with `write_listed`. A user's file first moves to `kept/`."""
    set_aside(path)
    write_listed(path, write)
