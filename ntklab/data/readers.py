"""The finite sources of examples. To add one, write its reader and add a row to SOURCES."""

import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.config import Data
from ntklab.config.data import TABLE_SUFFIXES, is_file
from ntklab.data.examples import RawRows, joined

ARRAYS, TASK = "arrays", "task"  # the sources that a run records for data passed in from Python
OPENML_IMAGES = {"openml:mnist_784": (28, 28), "openml:Fashion-MNIST": (28, 28)}


def _digits(data: Data) -> RawRows:
    """Read scikit-learn's digits straight from its data file.

    Importing `load_digits` would add 22% to a sweep's memory, and 1 s to its time.
    """
    path = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows, source = np.loadtxt(str(path), delimiter=","), "scikit-learn's digits"
    x, y = rows[:, :-1].reshape(-1, 8, 8), rows[:, -1].astype(int)
    return RawRows(x, y, source, target="digit", as_classes=True, keep_constant=True)


def files_of(data: Data) -> list[Path]:
    """The file of the examples, and that of the test set; none if the source is no file."""
    if not is_file(data.source):
        return []
    keys = {"source": data.source, "test_source": data.test_source}
    paths = {key: Path(name).expanduser() for key, name in keys.items() if name}
    for key, path in paths.items():
        if not path.is_file():
            raise Refusal(f"data.{key}: there is no file {path}")
    return list(paths.values())


def _table(data: Data) -> RawRows:
    from ntklab.data.columns import rows_of
    from ntklab.data.tables import read_table

    return rows_of([read_table(path, data) for path in files_of(data)], data)


def _arrays_in(path: Path) -> tuple[list[tuple[Any, Any]], list[str]]:
    """The arrays in an NPZ file.

    Returns:
        One pair (x, y), or a pair for training and a pair for testing; and the names of the other
        arrays in the file.
    """
    if not zipfile.is_zipfile(path):
        raise Refusal(f"{path} is not an NPZ file; write it with numpy.savez(path, x=x, y=y)")
    with np.load(path, allow_pickle=False) as file:
        names = {name.lower(): name for name in sorted(file.files)}  # x rather than X
        endings = [end for end in ("", "_train", "_test") if {f"x{end}", f"y{end}"} <= set(names)]
        lacks_half = any((f"x_{p}" in names) != (f"y_{p}" in names) for p in ("train", "test"))
        if not endings or (lacks_half and "" not in endings):
            raise Refusal(
                f"{path} must hold arrays named x and y, or x_train, y_train, x_test and y_test, "
                f"but has {checks.listed(file.files)}"
            )
        used = [""] if endings[0] == "" and endings != ["", "_test"] else endings
        pairs = [(names[f"x{end}"], names[f"y{end}"]) for end in used]
        others = [name for name in file.files if all(name not in pair for pair in pairs)]
        try:
            return [(file[x], file[y]) for x, y in pairs], others
        except (zipfile.BadZipFile, zlib.error) as error:
            raise Refusal(f"{path} is damaged ({error}); write it again") from None
        except ValueError:
            raise Refusal(
                f"{path} holds pickled Python objects, which are never loaded; save x and y as "
                "arrays of numbers, or y as strings (y.astype(str))"
            ) from None


def _npz(data: Data) -> RawRows:
    paths = files_of(data)
    contents = [_arrays_in(path) for path in paths]
    parts = [pair for pairs, _ in contents for pair in pairs]
    if len(parts) > 2:
        raise Refusal(
            f"{checks.listed(paths)}: there are two test sets, one of them by data.test_source; "
            "keep one"
        )
    others = checks.listed(dict.fromkeys(name for _, names in contents for name in names))
    text = f" Left out, the other arrays: {others}." if others else ""
    return joined(str(paths[0]), *parts)._replace(left_out=text)


def _openml(data: Data) -> RawRows:
    import pandas as pd
    from sklearn import datasets

    from ntklab.data.columns import Sheet, rows_of

    name = data.source.partition(":")[2]
    which = {"data_id": int(name)} if name.isdecimal() else {"name": name}
    try:
        bunch = datasets.fetch_openml(**which)
    except OSError as error:
        raise Refusal(
            f"{data.source} could not be downloaded ({error}); it needs a network connection to "
            "openml.org the first time. Without one, give the data as a file"
        ) from None
    except ValueError as error:
        raise Refusal(f"OpenML cannot give {name!r}: {error}") from None
    if bunch.target is None or np.ndim(bunch.target) != 1 or hasattr(bunch.data, "tocsr"):
        raise Refusal(f"{data.source} is sparse, or has no single target; give it as a file")
    target = pd.Series(bunch.target)
    frame = pd.concat([pd.DataFrame(bunch.data), target.rename(target.name or "target")], axis=1)
    names = {number: str(name) for number, name in enumerate(frame, start=1)}
    for column in frame.select_dtypes(exclude="number"):
        frame[column] = frame[column].astype(object).map(str, na_action="ignore").astype(object)
    frame = frame.set_axis(list(names), axis=1).set_axis(range(1, len(frame) + 1))
    nominal = data.target_column is None and not pd.api.types.is_numeric_dtype(target)
    column = data.target_column or names[len(names)]
    data = replace(data, target_column=column, classes=data.classes or nominal)
    rows = rows_of([Sheet(data.source, frame, names)], data)
    shape = OPENML_IMAGES.get(data.source, (-1,))
    x = rows.x.reshape(len(rows.x), *shape) if rows.x.shape[1] == np.prod(shape) else rows.x
    return rows._replace(x=x, as_classes=nominal)


def _from_python(data: Data) -> RawRows:
    """Always refuse: data that were passed in from Python cannot be read from a config."""
    given = "(x, y)" if data.source == ARRAYS else "task"
    raise Refusal(
        f"this run's data were given as {data.source}; pass them from Python, as data={given}"
    )


class Source(NamedTuple):
    """A kind of source that has a finite set of rows."""

    matches: Callable[[str], bool]
    """Whether a `data.source` is of this kind."""
    read: Callable[[Data], RawRows]
    keys: tuple[str, ...]
    """The keys of `Data` that apply to it, besides source, train, test and noise_var."""


ROW_KEYS = ("classes", "scaling", "flip", "image_shape")
COLUMN_KEYS = (*ROW_KEYS, "target_column", "drop", "keep", "categorical")
PARSING_KEYS = ("header", "separator", "decimal", "encoding", "skip_rows")
TABLE_KEYS = (*COLUMN_KEYS, *PARSING_KEYS, "test_source")
SOURCES = (
    Source(lambda name: name == "digits", _digits, ("classes", "scaling", "flip")),
    Source(lambda name: name.startswith("openml:") and name != "openml:", _openml, COLUMN_KEYS),
    Source(lambda name: name.lower().endswith(".npz"), _npz, (*ROW_KEYS, "test_source")),
    Source(lambda name: name.lower().endswith(TABLE_SUFFIXES), _table, TABLE_KEYS),
    Source(lambda name: name == ARRAYS, _from_python, ROW_KEYS),
    Source(lambda name: name == TASK, _from_python, ("flip",)),
)


def source_of(name: str) -> Source:
    """The kind of source that `data.source` names."""
    for source in SOURCES:
        if source.matches(name):
            return source
    raise Refusal(
        f"data.source must be sphere, digits, or the path of an .npz file or of a table "
        f"({', '.join(TABLE_SUFFIXES)}), or openml:NAME, not {name!r}"
    )


def keys_of(name: str) -> tuple[str, ...]:
    """The keys of `Data` that apply to this source."""
    special = ("dim", "powers") if name == "sphere" else source_of(name).keys
    return ("source", "train", "test", "noise_var", "resample", *special)
