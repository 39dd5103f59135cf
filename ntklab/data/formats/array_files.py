"""Open a file of named arrays: NumPy's NPZ or NPY, or MATLAB's MAT."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ntklab._util.checks import Refusal


def _matlab_arrays(path: Path) -> dict[str, Any]:
    """The variables of a MAT file. A row or a column of numbers has one axis."""
    from scipy.io import loadmat

    try:
        variables = loadmat(path, simplify_cells=True)
    except NotImplementedError:
        raise Refusal(
            f"{path} is in MATLAB's format 7.3, which SciPy does not read; save it again with "
            "save(name, 'x', 'y', '-v7')"
        ) from None
    except Exception as error:  # SciPy has several, and some are as plain as IndexError
        raise Refusal(f"{path} cannot be read as a MAT file ({error}); save it again") from None
    return {
        name: value.toarray() if hasattr(value, "toarray") else np.asarray(value)
        for name, value in variables.items()
        if not name.startswith("__")
    }


@contextmanager
def opened_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """The arrays of a file, by name; that of an NPY file is called x.

    An array that cannot be read within the block is refused.
    """
    if (suffix := path.suffix.lower()) == ".mat":
        yield _matlab_arrays(path)
        return
    with path.open("rb") as file:
        is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if not (is_npy if suffix == ".npy" else zipfile.is_zipfile(path)):
        how = "save(path, x)" if suffix == ".npy" else "savez(path, x=x, y=y)"
        raise Refusal(f"{path} is not an {suffix[1:].upper()} file; write it with numpy.{how}")
    try:
        with path.open("rb") as file:
            arrays = np.load(file, allow_pickle=False)
            yield {"x": arrays} if suffix == ".npy" else arrays
    except Refusal:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        if "pickle" not in str(error):
            raise Refusal(f"{path} is damaged ({error}); write it again") from None
        raise Refusal(
            f"{path} holds pickled Python objects, which are never loaded; save x and y as "
            "arrays of numbers, or y as strings (y.astype(str)). Save a dict of inputs as "
            "arrays named x.NAME"
        ) from None
