"""Write files so that they are whole or absent, and store arrays with checksums."""

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ntklab.config.variables import NamedArrays

PARTIAL = ".partial-"  # how the name of a file that is still being written begins
# What reading a missing or damaged file can raise, for `except`.
UNREADABLE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a temporary file, and rename that to `path`."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}")
    try:
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        reason = error.strerror or error
        raise OSError(error.errno, f"could not write {path}: {reason}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, contents: str | bytes) -> None:
    """Write text or bytes to `path`, atomically."""
    data = contents.encode() if isinstance(contents, str) else contents
    write_atomically(path, lambda file: file.write_bytes(data))


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Store named arrays as NPZ. Unlike `np.savez`, this takes any names, and never pickles."""

    def write(partial: Path) -> None:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, np.asarray(array), allow_pickle=False)

    write_atomically(path, write)


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read an NPZ file. A damaged one fails its CRC, with an UNREADABLE error."""
    with path.open("rb") as raw, np.load(raw, allow_pickle=False) as file:
        return dict(file)


class StoredArrays(Mapping[str, np.ndarray]):
    """The arrays of an NPZ file. Each is read when it is asked for, and is not kept.

    The constructor checks all the CRCs, and raises an UNREADABLE error if the file is damaged.
    """

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as file:
            if damaged := file.testzip():
                raise zipfile.BadZipFile(damaged)
            self.path, self.names = path, [name.removesuffix(".npy") for name in file.namelist()]

    def __getitem__(self, name: str) -> np.ndarray:
        with np.load(self.path, allow_pickle=False) as file:
            return file[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def save_named_arrays(path: Path, named: NamedArrays) -> None:
    """Like `save_arrays`, but also store the names of each array's dimensions, in `_dims`."""
    dims = json.dumps({name: dims for name, (dims, _) in named.items()})
    save_arrays(path, {"_dims": dims} | {name: array for name, (_, array) in named.items()})


def load_named_arrays(path: Path) -> NamedArrays:
    """Read what `save_named_arrays` wrote."""
    arrays = load_arrays(path)
    all_dims = json.loads(str(arrays["_dims"]))
    return {name: (tuple(dims), arrays[name]) for name, dims in all_dims.items()}
