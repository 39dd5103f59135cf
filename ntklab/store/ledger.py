"""Which files in a folder are ntklab's own, as it wrote them. All others are the user's.

A folder's `.written` lists the SHA-256 and the name of each plot, table and report that ntklab put
there. Lines are only added, so several processes can write at once. A folder of figures may have
been written before it had that list, or copied without it; the hashes in its `figures.json` count
too.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ntklab._util.checks import Refusal
from ntklab._util.user_files import digest

LIST, FIGURES = ".written", "figures.json"
REMEDY = "Move it, choose another --out, or add --overwrite"


def _entries(folder: Path) -> set[tuple[str, str]]:
    """The pair (name, hash) of every file that ntklab has written into this folder."""
    lines = (folder / LIST).read_text("utf-8").splitlines() if (folder / LIST).exists() else []
    entries = {(line[66:], line[:64]) for line in lines}
    with suppress(OSError, ValueError, AttributeError):  # it is absent, or is not ntklab's
        for figure in json.loads((folder / FIGURES).read_bytes()).values():
            entries |= set(figure.get("files", {}).items())
    return entries


def is_listed(path: Path) -> bool:
    """Whether ntklab has written a file of this name, whatever has become of it."""
    return any(name == path.name for name, _ in _entries(path.parent))


def is_ours(path: Path) -> bool:
    """Whether this file is there, just as ntklab wrote it."""
    return path.is_file() and (path.name, digest(path)) in _entries(path.parent)


def is_users_file(path: Path) -> bool:
    """Whether there is a file here that ntklab did not write, or that was edited since."""
    return path.exists() and not is_ours(path)


def our_files(folder: Path) -> list[Path]:
    """The files in this folder that are just as ntklab wrote them."""
    names = {name for name, _ in _entries(folder)}
    return [path for path in sorted(folder.glob("*")) if path.name in names and is_ours(path)]


def refuse_users_files(paths: Iterable[Path]) -> None:
    """Refuse to go on if any of these is a user's file."""
    for path in filter(is_users_file, paths):
        what = "was edited: it differs from its hash" if is_listed(path) else "is not ntklab's own"
        raise Refusal(f"{path} {what}; nothing was changed. {REMEDY}")


def enter(folder: Path, files: Iterable[Path]) -> None:
    """List these files as ntklab's in `folder`, where they are about to go under their names."""
    if new := sorted({(path.name, digest(path)) for path in files} - _entries(folder)):
        with (folder / LIST).open("a+b") as file:
            file.seek(0)
            is_cut = file.read()[-1:] not in (b"", b"\n")  # as by a full disk
            file.write(b"\n" * is_cut + "".join(f"{h}  {name}\n" for name, h in new).encode())
            file.flush()
            os.fsync(file.fileno())
