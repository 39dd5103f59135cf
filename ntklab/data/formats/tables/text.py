"""Read a text file as a sheet of cells. pandas parses it, and what is ambiguous is refused."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from ntklab._util.checks import Refusal
from ntklab.config import Data
from ntklab.data.formats.tables.columns import IDENTIFIER, Sheet
from ntklab.data.formats.tables.header import NUMBER, has_header, header_names

HEAD = 300  # so many rows are first read as text, to judge the header and the decimal mark
THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+"
SEPARATORS = {"tab": "\t", "space": r"\s+"}  # those that `data.separator` gives as words
# Before 3.1 pandas gets a float's last digit wrong unless it is asked. Later ones warn if asked.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
EXACT_FLOATS: dict[str, Any] = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}


def read_table(path: Path, data: Data) -> Sheet:
    """The cells of a text file; see `parse_table`."""
    encoding = data.encoding or "utf-8-sig"
    try:
        text = path.read_text(encoding)
        if "\0" in text:  # as when UTF-16 is read as another encoding
            raise UnicodeError
    except UnicodeError:
        raise Refusal(
            f"{path} is not {data.encoding or 'UTF-8'} text; save it as CSV UTF-8, or set "
            "data.encoding, as to cp1252 or utf-16"
        ) from None
    return parse_table(str(path), text, partial(path.open, encoding=encoding), data)


def parse_table(source: str, text: str, open_text: Callable[[], IO[str]], data: Data) -> Sheet:
    """The rows below the header, and the header's names. Rows and columns are numbered from 1.

    Columns of numbers are parsed as such, for speed. Any other column is text, and so are the
    target and the categorical features. The module `columns` decides what text means.
    Blank cells are NaN.

    Args:
        source: What messages call the table.
        text: Its contents.
        open_text: Opens those contents as a file, for pandas.
        data: Says how to read them.
    """
    above = max(data.header or 0, 1) - 1
    lines = [line for line in text.split("\n")[above:] if line.strip()]
    too_few = f"{source} has too few rows: it needs examples, below a header if it has one"
    if not lines:
        raise Refusal(too_few)
    separator = data.separator or _usual_separator(lines[:HEAD], data)
    mark = SEPARATORS.get(separator, separator)
    widths = [len(line.split()) if separator == "space" else line.count(mark) + 1 for line in lines]
    if max(widths) < 2:
        raise Refusal(f"{source} has a single column; set data.separator to what divides its cells")
    read = partial(_read_rows, source, open_text, data, separator, widths)

    head = read(above, dtype=object, nrows=HEAD).astype(object).dropna(axis=1, how="all")
    if len(head) < 2:
        raise Refusal(too_few)
    is_named = (
        has_header(source, head, data.target_column) if data.header is None else data.header > 0
    )
    names = header_names(head, separator) if is_named else {}
    above = head.index[0] - 1 + is_named
    may_group_thousands = data.decimal is None and separator != "," and re.search(r"\.\d{3}", text)
    if may_group_thousands and not _shows_decimal_point(head.iloc[int(is_named) :]):
        _check_points(Sheet(source, read(above, dtype=object), names), separator, data)

    numeric = _numeric_columns(head, names, data)
    body = read(above, dtype=dict.fromkeys(set(range(1, max(widths) + 1)) - numeric, object))
    values = body.select_dtypes("number")
    # As text, a cell that is no number can be quoted in a message. And -0 keeps its sign, which
    # pandas drops from whole numbers, and which the hash of a stored run's data includes.
    has_minus_zero = not values.all(axis=None) and re.search(r"-0+(?![.\d])", text)
    if len(values.columns) < len(numeric) or has_minus_zero:
        body = read(above, dtype=object)
    return Sheet(source, body, names)


def _usual_separator(lines: list[str], data: Data) -> str:
    """Tab, semicolon or comma, whichever most of these lines hold; and otherwise "space"."""
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines[:50]]
    counts = {s: sum(SEPARATORS.get(s, s) in line for line in unquoted) for s in ("tab", ";", ",")}
    if data.decimal == "," and '"' not in "".join(lines[:50]):
        counts[","] = 0  # a comma could separate only numbers that are quoted
    best, rows = max(counts, key=counts.__getitem__), [line.strip() for line in lines]
    tabs_vary = len({row.count("\t") for row in rows}) > 1 and " " not in "".join(rows)
    words_agree = len({len(row.split()) for row in rows}) == 1
    tabs_align_columns = best == "tab" and tabs_vary and words_agree
    return "space" if tabs_align_columns or 2 * counts[best] < len(unquoted) else best


def _numeric_columns(head: pd.DataFrame, names: dict[int, str], data: Data) -> set[int]:
    """The columns that seem to hold numbers, and can be neither the target nor categories."""
    called = {column: names.get(column, str(column)) for column in head}
    as_text = {data.target_column, *data.categorical}
    if data.classes and data.target_column is None:  # the target is the last that is not left out
        kept = [n for n in called.values() if not (n in data.drop or re.fullmatch(IDENTIFIER, n))]
        as_text.update(kept[-1:])
    last_row = head.iloc[-1, :-1].dropna().items()
    numeric = {column for column, cell in last_row if re.fullmatch(NUMBER, cell, re.I)}
    return {column for column in numeric if called[column] not in as_text}


def _read_rows(
    source: str,
    open_text: Callable[[], IO[str]],
    data: Data,
    separator: str,
    widths: list[int],
    above: int,
    **options: Any,
) -> pd.DataFrame:
    """The rows that follow the first `above`, except those that are blank or in `data.skip_rows`.

    `widths` are the numbers of cells in the file's lines, and `options` go to `pandas.read_csv`.
    """
    mixed_columns = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
    try:
        with mixed_columns, open_text() as file:
            cells = pd.read_csv(
                file,
                sep=SEPARATORS.get(separator, separator),
                decimal=data.decimal or ".",
                names=range(1, max(widths) + 1),
                index_col=False,
                skiprows=above,
                na_values=[""],
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                **EXACT_FLOATS,
                **options,
            )
    except pd.errors.ParserError as error:
        row = re.search(r"starting at row (\d+)", str(error))
        cause = f"the quote in row {int(row[1]) + 1} never ends" if row else str(error).strip()
        raise Refusal(f"{source} cannot be read as a table; check its quotes: {cause}") from None
    cells.index += above + 1
    text = cells.select_dtypes(exclude="number")
    # Each distinct word is stripped once. A blank cell gets the index -1, and so the last word.
    index, distinct = pd.factorize(text.to_numpy(object).ravel())
    words = [*(str(word).strip() for word in distinct), ""]
    mark, half_a_row = SEPARATORS.get(separator, re.escape(separator)), np.median(widths) // 2
    for code, word in enumerate(words):
        if "\n" in word and len(re.findall(mark, word)) >= half_a_row:
            at = text.index[np.argmax(index == code) // text.shape[1]]
            raise Refusal(f"{source}: a quote in row {at} runs on into the next row; remove it")
    stripped = np.array([word or None for word in words], object)[index].reshape(text.shape)
    text = pd.DataFrame(stripped, text.index, text.columns, dtype=object)
    cells = pd.concat([cells.drop(columns=text.columns), text], axis=1)[cells.columns]
    kept = cells.notna().to_numpy().any(axis=1) & ~cells.index.isin(data.skip_rows)
    return cells if kept.all() else cells[kept]


def _shows_decimal_point(cells: pd.DataFrame) -> bool:
    """Whether some number, such as 0.5, has a point that cannot be there to group thousands."""
    decimal = re.compile(rf"(?!{THOUSANDS}$)[-+]?(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?")
    return any(decimal.fullmatch(str(cell)) for cell in pd.unique(cells.to_numpy().ravel()))


def _check_points(sheet: Sheet, separator: str, data: Data) -> None:
    """Refuse a cell such as 1.234 if it may be a whole number, whose point groups thousands."""
    if _shows_decimal_point(sheet.cells):
        return
    for name, column in sheet.named().drop(columns=list(data.drop), errors="ignore").items():
        dotted = column[column.str.fullmatch(THOUSANDS, na=False)]
        has_short = column.str.fullmatch(r"[-+]?\d{1,3}", na=False).any()
        if len(dotted) and (separator == ";" or has_short):
            raise Refusal(
                f"{sheet.source}, row {dotted.index[0]}, column {name!r}: the point in "
                f"{dotted.iloc[0]!r} is ambiguous; set data.decimal to '.' if it is the decimal "
                "mark, or to ',' if it groups thousands"
            )
