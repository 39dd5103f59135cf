"""The [data] section of a config: where the examples come from, and how many are used.

The source `sphere` is synthetic: inputs on a sphere, and a target whose mean square in the
spherical harmonics of degree k is `powers[k]`. `key(default, check)` declares a field with its
validator.
"""

import os
import string
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ntklab._util import checks
from ntklab._util.checks import Refusal, key

Scaling = Literal["feature", "shared", "none"]
MOST_EXAMPLES, MOST_DIMENSIONS, HIGHEST_DEGREE = 10**7, 10**6, 1000
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", ".tab", ".test")
PARQUET_SUFFIXES, EXCEL_SUFFIXES = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls")
ARRAY_SUFFIXES = (".npz", ".mat")
FILE_SUFFIXES = (*ARRAY_SUFFIXES, *TABLE_SUFFIXES, *PARQUET_SUFFIXES, *EXCEL_SUFFIXES)


def is_file(source: str) -> bool:
    """Whether this `data.source` is the path of a file."""
    return source.lower().endswith(FILE_SUFFIXES) and not source.startswith("openml:")


def _path(name: str, value: Any) -> str:
    return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _separator(name: str, value: Any) -> str:
    value = {"\t": "tab", "\\t": "tab", " ": "space"}.get(checks.text(name, value), value)
    if value not in ("tab", "space", *string.punctuation.replace('"', "")):
        raise Refusal(f"{name} must be one sign, such as |, or tab or space, not {value!r}")
    return value


def _encoding(name: str, value: Any) -> str:
    try:
        "".encode(checks.text(name, value))
    except LookupError:
        raise Refusal(f"{name} must be an encoding, such as cp1252, not {value!r}") from None
    return value


@dataclass(frozen=True)
class Data:
    """The source of the examples, and how many are used.

    Attributes:
        source: sphere, digits, openml:NAME, or the path of a table or of an .npz or .mat file.
        train: Training examples. Omitted: 16 on the sphere, 64 digits, and up to 256 of a file.
        test: Test examples. Omitted: all of your own test set; otherwise up to 128 in a sweep,
            and 2000 in a learning curve on the sphere.
        dim: Sphere: the dimension of the inputs.
        powers: Sphere: the target's mean square in degrees 0, 1, 2, ...
        noise_var: The variance of the Gaussian noise that is added to each training label.
        target_column: Tables: the name of the target. Omitted: the last column.
        classes: The labels are classes, although they are numbers. Text labels always are.
        scaling: "feature" standardizes each feature by itself, "shared" divides all by one factor
            (for images), and "none" leaves them as they are.
            Omitted: "shared" for digits and MNIST, and "feature" for files.
        flip: Classes: the chance that a training label is changed to another class.
        test_source: A second file, of the same form, that holds the test examples.
        header: Tables: the row that names the columns, from 1; or 0 if none does.
        separator: Tables: one sign, such as a semicolon, or the word tab or space.
        decimal: Tables: the decimal mark, a point or a comma. The other may group thousands.
        encoding: Tables: such as cp1252 or utf-16. Omitted: UTF-8.
        drop: Tables: the columns to leave out.
        skip_rows: Tables: the rows to leave out, such as units or totals, counted from 1.
        categorical: Tables: the features to turn into one-hot columns; "*" for all that hold text.
        image_shape: Flat examples are images of this height, width and number of channels.
        keep: Tables: the columns that are features, although they look like row numbers or IDs.
        resample: In a sweep, each seed draws its own training and test sets, so that the mean over
            seeds is what the theory predicts.
        as_is: Arrays: inputs and labels reach your model with their types and shapes, as tokens
            and sequences must. Nothing is flattened or standardized.
        sheet: Excel: the name of the sheet to read. Omitted: the only one that holds a table.
        stimulus: The column or the array that names each row's stimulus. The rows of one stimulus
            are averaged into one example. The word row says that no rows are repeats.

    >>> Data("digits", train=200).train
    200
    """

    source: str = key("sphere", _path)
    train: int | None = key(None, checks.whole, most=MOST_EXAMPLES)
    test: int | None = key(None, checks.whole, most=MOST_EXAMPLES)
    dim: int = key(8, checks.whole, least=2, most=MOST_DIMENSIONS)
    powers: tuple[float, ...] = key((0.0, 0.5, 0.5), checks.each(checks.non_negative))
    noise_var: float = key(0.0, checks.non_negative)
    target_column: str | None = key(None, checks.single_name)
    classes: bool = key(False, checks.flag)
    scaling: Scaling | None = key(None, checks.choice, options=get_args(Scaling))
    flip: float = key(0.0, checks.fraction)
    test_source: str | None = key(None, _path)
    header: int | None = key(None, checks.whole, least=0)
    separator: str | None = key(None, _separator)
    decimal: Literal[".", ","] | None = key(None, checks.choice, options=(".", ","))
    encoding: str | None = key(None, _encoding)
    drop: tuple[str, ...] = key((), checks.names)
    skip_rows: tuple[int, ...] = key((), checks.axis(checks.whole, least=0))
    categorical: tuple[str, ...] = key((), checks.names)
    image_shape: tuple[int, ...] = key((), checks.each(checks.whole, least=0))
    keep: tuple[str, ...] = key((), checks.names)
    resample: bool = key(False, checks.flag)
    as_is: bool = key(False, checks.flag)
    sheet: str | None = key(None, checks.single_name)
    stimulus: str | None = key(None, checks.single_name)

    def __post_init__(self) -> None:
        checks.check_keys(self, "data.")
        if not any(self.powers):
            raise Refusal("data.powers must hold a power above 0")
        checks.whole("the last degree in data.powers", len(self.powers) - 1, 0, HIGHEST_DEGREE)
        if len(self.image_shape) not in (0, 2, 3):
            raise Refusal("data.image_shape must be a height, a width and perhaps the channels")
        if both := set(self.drop) & set(self.keep):
            raise Refusal(f"the column {min(both)!r} is in data.drop and in data.keep; choose one")
        if self.as_is and (self.image_shape or self.scaling not in (None, "none")):
            raise Refusal(
                "data.as_is leaves the inputs as they are; remove data.scaling and data.image_shape"
            )
        if self.stimulus not in (None, "row") and (self.as_is or self.test_source):
            raise Refusal(
                "data.stimulus does not go with data.as_is or data.test_source; average the trials "
                "of each stimulus yourself"
            )
        if self.flip and self.noise_var:
            raise Refusal("data.flip and data.noise_var are two kinds of label noise; choose one")
