"""From a `Data` config to examples."""

import hashlib
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ntklab import checks
from ntklab.data.examples import Examples, from_arrays, listed, split
from ntklab.data.options import Data
from ntklab.data.sphere_task import SphereTarget
from ntklab.data.tables import read_table
from ntklab.data.task import Task, random_stream

Arrays = tuple[Any, Any]
ARRAYS = "arrays"  # the source that a run records for data passed in from Python
TARGET, SAMPLE = 0, 1  # independent streams of random numbers


def read_examples(data: Data, arrays: Arrays | None = None) -> Examples | None:
    """All rows of the source, or of `arrays` = (x, y) if given. None for the sphere."""
    suffix = Path(data.source).suffix.lower()
    is_table = arrays is None and suffix in (".csv", ".tsv")
    is_sphere = arrays is None and data.source == "sphere"
    unused = ["scaling", "classes"] if is_sphere else ["noise_var", "powers"]
    for key in unused + ([] if is_table else ["target_column"]):
        if getattr(data, key) != getattr(Data, key):
            raise ValueError(f"data.{key} does not apply to this source ({data.source}); remove it")
    options: dict[str, Any] = {"as_classes": data.classes, "keep_constant": data.scaling == "none"}
    if arrays is not None:
        return from_arrays(*arrays, "the arrays", **options)
    if is_sphere:
        return None
    if data.source == "digits":
        from sklearn.datasets import load_digits  # a second to import

        x, y = load_digits(return_X_y=True)
        return from_arrays(x, y, "scikit-learn's digits", True, True, target="digit")
    if data.source == ARRAYS:
        raise ValueError("this run's data are arrays; pass them from Python, as data=(x, y)")
    path = Path(data.source).expanduser()
    if not is_table and suffix != ".npz":
        raise ValueError(
            "data.source must be sphere, digits, or the path of a .csv, .tsv or .npz file, "
            f"not {data.source!r}"
        )
    if not path.is_file():
        raise ValueError(f"data.source: there is no file {path}")
    if is_table:
        x, y, names, target = read_table(path, data.target_column, data.classes)
        return from_arrays(x, y, str(path), names=names, target=target, **options)
    return from_arrays(*_read_npz(path), str(path), **options)


def _read_npz(path: Path) -> Arrays:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an NPZ file; write it with numpy.savez(path, x=x, y=y)")
    with np.load(path, allow_pickle=False) as file:
        if not {"x", "y"} <= set(file.files):
            raise ValueError(f"{path} must hold arrays named x and y, but has {listed(file.files)}")
        try:
            return file["x"], file["y"]
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged ({error}); write it again") from None
        except ValueError:
            raise ValueError(
                f"{path} holds pickled Python objects, which are never loaded; save x and y as "
                "arrays of numbers, or y as strings (y.astype(str))"
            ) from None


def sizes(data: Data, examples: Examples | None) -> tuple[int, int]:
    """The numbers of training and test examples, with the defaults that suit the source."""
    if examples is None:
        return data.train or 16, data.test or 128
    rows = len(examples.x)
    test = data.test or min(128, max(rows - data.train if data.train else rows // 5, 1))
    return data.train or min(64 if data.source == "digits" else 256, max(rows - test, 1)), test


def scaling(data: Data) -> str:
    """How the features of a finite source are standardized."""
    return data.scaling or ("shared" if data.source == "digits" else "feature")


def sphere_target(data: Data, base_seed: int) -> SphereTarget:
    """The one target function of a run on the sphere."""
    return SphereTarget(random_stream(base_seed, TARGET), data.dim, data.powers)


def make_task(data: Data, examples: Examples | None, base_seed: int) -> Task:
    """Draw or split the examples of a sweep."""
    rng, (train, test) = random_stream(base_seed, SAMPLE), sizes(data, examples)
    if examples is None:
        task = sphere_target(data, base_seed).task(rng, train, test, data.noise_var)
    else:
        task = split(examples, rng, train, test, scaling(data))
    used = f" Using {train} examples for training and {test} for testing, drawn at random."
    return replace(task, description=task.description + used)


def load_task(data: Data, base_seed: int = 0) -> Task:
    """The task that a sweep with this `data` and `base_seed` trains on."""
    data = checks.instance("data", data, Data)
    return make_task(data, read_examples(data), checks.seed("base_seed", base_seed))


def fingerprint(*arrays: np.ndarray) -> str:
    """A SHA-256 hash of the arrays' shapes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
