"""The finite sources of examples. To add one, write its reader and add a row to SOURCES.

A reader turns `Data`, the [data] section of a config, into `RawRows`: inputs and labels that are
not yet checked or encoded. The one source that is not finite, the sphere, has no reader.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ntklab._util.checks import Refusal
from ntklab.config import Data
from ntklab.config.data import (
    ARRAY_SUFFIXES,
    EXCEL_SUFFIXES,
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    is_file,
)
from ntklab.data.examples import RawRows
from ntklab.data.formats.npz import read_npz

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
        if path.is_dir():
            raise Refusal(f"data.{key}: {path} is a folder; save its table as one file")
        if not path.is_file():
            raise Refusal(f"data.{key}: there is no file {path}")
    return list(paths.values())


def _table(data: Data) -> RawRows:
    from ntklab.data.formats.tables.columns import rows_of
    from ntklab.data.formats.tables.sheets import read_sheet

    return rows_of([read_sheet(path, data) for path in files_of(data)], data)


def _npz(data: Data) -> RawRows:
    return read_npz(files_of(data), data)


def _openml(data: Data) -> RawRows:
    import pandas as pd
    from sklearn import datasets

    from ntklab.data.formats.tables.columns import Sheet, rows_of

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
    sheet = Sheet.of(data.source, frame)
    nominal = data.target_column is None and not pd.api.types.is_numeric_dtype(target)
    column = data.target_column or str(frame.columns[-1])
    data = replace(data, target_column=column, classes=data.classes or nominal)
    rows = rows_of([sheet], data)
    shape = OPENML_IMAGES.get(data.source, (-1,))
    x = rows.x.reshape(len(rows.x), *shape) if rows.x.shape[1] == np.prod(shape) else rows.x
    return rows._replace(x=x, as_classes=nominal)


def _from_python(data: Data) -> RawRows:
    """Always refuse: data that were passed in from Python cannot be read from a config."""
    given = "(x, y)" if data.source == ARRAYS else "task"
    raise Refusal(
        f"this run's data were given as {data.source}; pass them from Python, as data={given}"
    )


def _ends_in(*suffixes: str) -> Callable[[str], bool]:
    return lambda name: name.lower().endswith(suffixes)


class Source(NamedTuple):
    """A kind of source that has a finite set of rows."""

    matches: Callable[[str], bool]
    """Whether a `data.source` is of this kind."""
    read: Callable[[Data], RawRows]
    keys: tuple[str, ...]
    """The keys of `Data` that apply to it, besides source, train, test and noise_var."""


ROW_KEYS = ("classes", "scaling", "flip", "image_shape")
COLUMN_KEYS = (*ROW_KEYS, "target_column", "drop", "keep", "categorical")
PARSING_KEYS = ("header", "separator", "decimal", "encoding", "skip_rows", "sheet")
TABLE_KEYS = (*COLUMN_KEYS, "decimal", "skip_rows", "test_source", "stimulus")
SOURCES = (
    Source(lambda name: name == "digits", _digits, ("classes", "scaling", "flip")),
    Source(lambda name: name.startswith("openml:") and name != "openml:", _openml, COLUMN_KEYS),
    Source(_ends_in(*ARRAY_SUFFIXES), _npz, (*ROW_KEYS, "test_source", "as_is", "stimulus")),
    Source(_ends_in(*TABLE_SUFFIXES), _table, (*TABLE_KEYS, "header", "separator", "encoding")),
    Source(_ends_in(*PARQUET_SUFFIXES), _table, TABLE_KEYS),
    Source(_ends_in(*EXCEL_SUFFIXES), _table, (*TABLE_KEYS, "header", "sheet")),
    Source(lambda name: name == ARRAYS, _from_python, (*ROW_KEYS, "as_is", "stimulus")),
    Source(lambda name: name == TASK, _from_python, ("flip",)),
)


def source_of(name: str) -> Source:
    """The kind of source that `data.source` names."""
    for source in SOURCES:
        if source.matches(name):
            return source
    raise Refusal(
        f"data.source must be sphere, digits, or the path of an .npz or .mat file or of a table "
        f"({', '.join(TABLE_SUFFIXES)}, .parquet, .xlsx), or openml:NAME, not {name!r}"
    )


def keys_of(name: str) -> tuple[str, ...]:
    """The keys of `Data` that apply to this source."""
    special = ("dim", "powers") if name == "sphere" else source_of(name).keys
    return ("source", "train", "test", "noise_var", "resample", *special)
