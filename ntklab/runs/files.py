"""Files that are whole or absent, and datasets stored with checksums."""

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xarray as xr

PARTIAL = ".partial-"  # how the name of a file that is still being written begins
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


def save_dataset(path: Path, dataset: xr.Dataset) -> None:
    """Store a dataset as NPZ: an array for each variable, and their dimensions in `_dims`."""
    arrays = {str(name): variable.values for name, variable in dataset.variables.items()}
    dims = json.dumps({name: variable.dims for name, variable in dataset.variables.items()})
    write_atomically(path, lambda file: np.savez(file, allow_pickle=False, _dims=dims, **arrays))


def load_dataset(path: Path) -> xr.Dataset:
    """Read what `save_dataset` wrote. A damaged file fails its CRC, with an UNREADABLE error."""
    with path.open("rb") as raw, np.load(raw, allow_pickle=False) as file:
        dims = json.loads(str(file["_dims"]))
        return xr.Dataset({name: (dims[name], file[name]) for name in dims})
