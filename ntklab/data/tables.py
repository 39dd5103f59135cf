"""CSV and TSV files. What is ambiguous is refused, with its row and column."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from ntklab.data.examples import listed

MISSING = r"|na|n/a|#n/a|<na>|nan|null|\?|-+|\.|#[a-z/0]+[!?]"
DECIMAL_COMMA = r"[-+]?[\d.]*,\d[\d,.]*(?:e[-+]?\d+)?"
NUMBER_LIKE = r"[-+−(<>$€£']*\s*[.,]?\d"  # how prices, dates and measurements begin


def read_table(
    path: Path, target: str | None, as_classes: bool
) -> tuple[np.ndarray, np.ndarray, list[str], str]:
    """Return the features, the labels, the features' names and the target's name."""
    cells = _cells(path)
    header_row, names = int(cells.index[0]), list(cells.iloc[0])
    _check_header(path, header_row, names, cells.iloc[1:])
    body = cells.iloc[1:].set_axis(names, axis=1)
    target = names[-1] if target is None else target.strip()
    if target not in names:
        raise ValueError(
            f"{path} has no column {target!r}; set data.target_column to one of {listed(names, 30)}"
        )
    features = [name for name in names if name != target]
    x = np.column_stack([_numbers(path, body[name]) for name in features])
    return x, _labels(path, body[target], as_classes), features, target


def _cells(path: Path) -> pd.DataFrame:
    """Every cell as text, indexed by row from 1, without the rows and columns that are blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    lines = [line for line in text.split("\n") if line.strip(" \t,;")]
    if len(lines) < 2:
        raise ValueError(f"{path} has too few rows: it needs a header, and examples below it")
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines[:50]]
    # The separator is the one that most lines hold. A comma comes last: it may be a decimal one.
    separator = max("\t;,", key=lambda mark: sum(mark in line for line in unquoted))
    if not any(separator in line for line in unquoted):
        raise ValueError(
            f"{path} has a single column; separate the features and the target by commas, "
            "semicolons or tabs"
        )
    try:
        cells = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            names=range(1 + max(line.count(separator) for line in lines)),
            index_col=False,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as a table; check its quotes ({error})") from None
    cells = cells.apply(lambda column: column.str.strip()).set_axis(cells.index + 1)
    filled = cells != ""
    return cells.loc[filled.any(axis=1), filled.any(axis=0)]


def _is_number(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells, errors="coerce").notna()


def _is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.fullmatch(MISSING, case=False)


def _check_header(path: Path, row: int, names: list[str], body: pd.DataFrame) -> None:
    header = pd.Series(names, body.columns)
    if len(names) < 2 or body.empty:
        raise ValueError(f"{path} needs a header, a feature, a target, and rows of examples")
    below = body.head(20)
    number = _is_number(header) | header.str.fullmatch(DECIMAL_COMMA)
    # Names may be numbers, such as wavelengths, if a word heads some column of numbers.
    word_over_numbers = ~number & ~_is_missing(header) & below.apply(_is_number).all()
    if number.any() and not word_over_numbers.any():
        raise ValueError(
            f"{path} seems to have no header: row {row} holds numbers ({listed(names, 4)}); "
            "add a first row that names the columns"
        )
    if (header != "").sum() == 1 and len(below) > 1 and not _is_number(below.iloc[0]).any():
        raise ValueError(
            f"{path}: row {row} ({max(names)!r}) looks like a title above the header; remove "
            "everything above the row that names the columns"
        )
    if "" in names:
        column = header.index[names.index("")]
        first = (body[column] != "").idxmax()
        raise ValueError(
            f"{path}: column {column + 1} has no name in the header (row {row}), but row {first} "
            f"holds {body.loc[first, column]!r} there. Remove a title above the header or a column "
            "of row numbers, write decimal commas as points, or name the column"
        )
    if header.duplicated().any():
        name = header[header.duplicated()].iloc[0]
        raise ValueError(f"{path}: two columns in row {row} are named {name!r}; rename one")


def _refuse(path: Path, column: pd.Series, bad: pd.Series, problem: str) -> None:
    """Raise for the first row that `bad` marks, if there is one."""
    if bad.any():
        row, others = bad.idxmax(), int(bad.sum()) - 1
        more = f" ({others} more in this column)" if others else ""
        raise ValueError(
            f"{path}, row {row}, column {column.name!r}: {column[row]!r} {problem}{more}"
        )


def _numbers(path: Path, column: pd.Series) -> np.ndarray:
    if not (number := _is_number(column)).all():
        _refuse(
            path, column, _is_missing(column), "is a missing value; fill it in or remove the row"
        )
        comma = column.str.fullmatch(DECIMAL_COMMA, case=False)
        problem = "has a decimal comma or a thousands separator; write numbers like 1234.5"
        _refuse(path, column, comma, problem)
        remedy = "correct it" if number.any() else "if it is a label, set data.target_column"
        _refuse(path, column, ~number, f"is not a number; {remedy}, or encode or remove the column")
    values = column.astype(float)
    _refuse(path, column, ~np.isfinite(values), "is not finite; correct it or remove the row")
    return values.to_numpy()


def _labels(path: Path, column: pd.Series, as_classes: bool) -> np.ndarray:
    """Numbers if all are numbers; otherwise text, unless it may be numbers that are misspelt."""
    _refuse(path, column, _is_missing(column), "is a missing value; fill it in or remove the row")
    number = _is_number(column)
    if number.all() or (not as_classes and (number.any() or column.str.match(NUMBER_LIKE).all())):
        try:
            return _numbers(path, column)
        except ValueError as error:
            raise ValueError(f"{error}. If these labels are classes, set data.classes") from None
    # Labels that look the same are the same, whatever kind of space or accent they were typed with.
    column = column.str.normalize("NFC").str.split().str.join(" ")
    spelling = column.groupby(column.str.casefold()).transform("first")
    problem = "differs from an earlier label only in capitals; spell each class one way"
    _refuse(path, column, column != spelling, problem)
    return column.to_numpy(dtype=str)
