"""Read a table of any format as a sheet of cells: text, Parquet or Excel."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ntklab._util.checks import Refusal, listed
from ntklab.config import Data
from ntklab.config.data import EXCEL_SUFFIXES, PARQUET_SUFFIXES
from ntklab.data.examples import FEWEST_ROWS
from ntklab.data.formats.tables.columns import Sheet
from ntklab.data.formats.tables.text import parse_table, read_table


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    """Turn the errors of a library that reads this kind of file into refusals."""
    try:
        yield
    except ImportError:
        raise Refusal(
            f"{path}: reading {kind} needs ntklab's extra [tables]; in its clone, run "
            'pip install ".[tables]", or save the table as CSV'
        ) from None
    except Exception as error:  # each library has its own, and some are as plain as KeyError
        raise Refusal(
            f"{path} cannot be read as {kind} ({error}); save it again without a password, or as "
            "CSV"
        ) from None


def _parquet(path: Path, data: Data) -> Sheet:
    with _reading(path, "Parquet"):
        from pyarrow import parquet

        frame, schema = pd.read_parquet(path), parquet.read_schema(path)
    # pandas reads categories that are numbers as plain numbers, although it has declared them.
    columns = (schema.pandas_metadata or {}).get("columns", [])
    declared = {str(each["name"]) for each in columns if each["pandas_type"] == "categorical"}
    declared |= set(map(str, frame.select_dtypes("category")))
    # A named index is a column that pandas has set aside, and would be one in a CSV file too.
    frame = frame.reset_index(drop=not all(frame.index.names), allow_duplicates=True)
    sheet = Sheet.of(str(path), frame)
    cells = sheet.cells.dropna(how="all").drop(index=list(data.skip_rows), errors="ignore")
    if len(cells) < 2:
        raise Refusal(f"{path} has too few rows: {len(cells)}")
    return sheet._replace(cells=cells, categories=tuple(sorted(map(str.strip, declared))))


def _chosen_sheet(path: Path, book: dict[str, pd.DataFrame], wanted: str | None) -> str:
    """The name of the sheet that is `wanted`, or else of the only one that holds a table."""
    if wanted is not None:
        if wanted not in book:
            raise Refusal(
                f"{path} has no sheet {wanted!r}; set data.sheet to one of {listed(book)}"
            )
        return wanted
    long_rows = {name: ((cells != "").sum(axis=1) > 1).sum() for name, cells in book.items()}
    tables = [name for name, count in long_rows.items() if count >= FEWEST_ROWS]
    if len(tables) > 1:
        raise Refusal(
            f"{path} has several sheets of data: {listed(tables)}; set data.sheet to one of them"
        )
    return max(long_rows, key=long_rows.__getitem__)


def _excel(path: Path, data: Data) -> Sheet:
    """Read one sheet of a workbook by turning it into CSV text, so that CSV's checks apply."""
    with _reading(path, "an Excel workbook"):
        book = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False)
    name, mark = _chosen_sheet(path, book, data.sheet), data.decimal or "."

    def as_text(cell: Any) -> str:
        if isinstance(cell, float):  # pandas gives NaN for an error such as #DIV/0!
            return "#N/A" if pd.isna(cell) else repr(cell).replace(".", mark)
        return " ".join(str(cell).splitlines())

    text = book[name].map(as_text).to_csv(header=False, index=False, lineterminator="\n")
    source = f"{path} (sheet {name})" if len(book) > 1 else str(path)
    return parse_table(source, text, partial(io.StringIO, text), replace(data, separator=","))


def read_sheet(path: Path, data: Data) -> Sheet:
    """The cells of a table, in the format that its suffix names."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _parquet(path, data)
    return _excel(path, data) if path.suffix.lower() in EXCEL_SUFFIXES else read_table(path, data)
