"""A text file as a table of named columns. pandas parses it; what is ambiguous is refused."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ntklab.checks import Refusal, listed
from ntklab.data.columns import (
    IDENTIFIER,
    NUMBER_LIKE,
    PERHAPS_TARGET,
    SURELY_TARGET,
    Table,
    counts_rows,
)
from ntklab.data.labels import MISSING
from ntklab.data.options import Data

HEAD = 300  # rows that are read as text, to see what the first one is
NUMBER = r"[-+]?[\d.,]*\d[.,]?(?:e[-+]?\d+)?"
THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+"
MINUS_ZERO = r"-0+(?![.\d])"
MARKS = {"tab": "\t", "space": r"\s+"}


def read_table(path: Path, data: Data) -> Table:
    """The rows below the header, and the header's names. Rows and columns are numbered from 1.

    A column holds numbers or text, which may yet be numbers; the target and the categorical
    features are always text. Blank cells are NaN.
    """
    lines, above = _lines(path, data), max(data.header or 0, 1) - 1
    separator, widths = _separator_and_widths(path, lines[above:], data)

    def rows(above: int, **options: Any) -> pd.DataFrame:
        return _rows(path, data, separator, widths, above, **options)

    def found(pattern: str) -> bool:
        return any(map(re.compile(pattern).search, lines))

    head = rows(above, dtype=object, nrows=HEAD).astype(object).dropna(axis=1, how="all")
    if len(head) < 2:
        raise Refusal(f"{path} has too few rows: it needs examples, below a header if it has one")
    has_header = _has_header(path, head, data) if data.header is None else data.header > 0
    names = _names(head, separator) if has_header else {}
    above = head.index[0] - 1 + has_header
    if data.decimal is None and separator != ",":
        unsure = not _shows_decimal_point(head.iloc[int(has_header) :])
        if unsure and found(r"\.\d{3}"):
            _check_points(Table(str(path), rows(above, dtype=object), names), separator, data)
    wanted = {data.target_column, *data.categorical}
    if data.classes and data.target_column is None:  # the target may stand before such columns
        called = [names.get(column, str(column)) for column in head]
        kept = [n for n in called if n not in data.drop and not re.fullmatch(IDENTIFIER, n)]
        wanted.update(kept[-1:])
    numbers = [
        column
        for column, cell in head.iloc[-1, :-1].dropna().items()
        if re.fullmatch(NUMBER, cell, re.I) and names.get(column, str(column)) not in wanted
    ]
    body = rows(above, dtype=dict.fromkeys(set(range(1, max(widths) + 1)) - set(numbers), object))
    values = body.select_dtypes("number")
    # The text says why a cell is no number. It also keeps the sign of -0, which stored runs hash.
    if len(values.columns) < len(numbers) or (not values.all(axis=None) and found(MINUS_ZERO)):
        body = rows(above, dtype=object)
    return Table(str(path), body, names)


def _lines(path: Path, data: Data) -> list[str]:
    try:
        with path.open(encoding=data.encoding or "utf-8-sig") as file:
            lines = file.readlines()
    except UnicodeError:
        lines = ["\0"]
    if "\0" in "".join(lines[:5]):
        raise Refusal(
            f"{path} is not {data.encoding or 'UTF-8'} text; save it as CSV UTF-8, or set "
            "data.encoding, as to cp1252 or utf-16"
        )
    return lines


def _separator_and_widths(path: Path, lines: list[str], data: Data) -> tuple[str, list[int]]:
    """The separator, by default the one that most lines hold; and each line's cells, at most."""
    if not (lines := [line for line in lines if not line.isspace()]):
        raise Refusal(f"{path} has too few rows: it needs examples, below a header if it has one")
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines[:50]]
    counts = {s: sum(MARKS.get(s, s) in line for line in unquoted) for s in ("tab", ";", ",")}
    if data.decimal == "," and not any('"' in line for line in lines[:50]):
        counts[","] = 0  # it could separate only numbers that are quoted
    found = max(counts, key=counts.__getitem__)
    top = [line.strip() for line in lines[:HEAD]]
    ragged = len({line.count("\t") for line in top}) > 1 and " " not in "".join(top)
    if found == "tab" and ragged and len({len(line.split()) for line in top}) == 1:
        found = "space"  # runs of tabs align the columns
    separator = data.separator or (found if 2 * max(counts.values()) >= len(unquoted) else "space")
    mark = MARKS.get(separator, separator)
    widths = [len(line.split()) if separator == "space" else line.count(mark) + 1 for line in lines]
    if max(widths) < 2:
        raise Refusal(f"{path} has a single column; set data.separator to what divides its cells")
    return separator, widths


def _rows(
    path: Path, data: Data, separator: str, widths: list[int], above: int, **options: Any
) -> pd.DataFrame:
    """The rows that follow the first `above`, except for those that are blank or skipped."""
    mixed = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
    try:
        with mixed, path.open(encoding=data.encoding or "utf-8-sig") as file:
            cells = pd.read_csv(
                file,
                sep=MARKS.get(separator, separator),
                decimal=data.decimal or ".",
                names=range(1, max(widths) + 1),
                index_col=False,
                skiprows=above,
                na_values=[""],
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                **options,
            )
    except pd.errors.ParserError as error:
        row = re.search(r"starting at row (\d+)", str(error))
        cause = f"the quote in row {int(row[1]) + 1} never ends" if row else str(error).strip()
        raise Refusal(f"{path} cannot be read as a table; check its quotes: {cause}") from None
    cells.index += above + 1
    text = cells.select_dtypes(exclude="number")
    index, found = pd.factorize(text.to_numpy(object).ravel())  # blank cells get the index -1
    words, mark = [str(word).strip() for word in found], MARKS.get(separator, re.escape(separator))
    half_a_row = np.median(widths) // 2
    for code, word in enumerate(words):
        if "\n" in word and len(re.findall(mark, word)) >= half_a_row:
            at = text.index[np.argmax(index == code) // text.shape[1]]
            raise Refusal(f"{path}: a quote in row {at} runs on into the next row; remove it")
    clean = np.array([word or None for word in (*words, "")], object)[index].reshape(text.shape)
    text = pd.DataFrame(clean, text.index, text.columns, dtype="str")
    cells = pd.concat([cells.drop(columns=text.columns), text], axis=1)[cells.columns]
    kept = cells.notna().to_numpy().any(axis=1) & ~cells.index.isin(data.skip_rows)
    return cells if kept.all() else cells[kept]


def _names(head: pd.DataFrame, separator: str) -> dict[int, str]:
    """The header's names. NumPy puts a lone # before them, and R omits that of the row numbers."""
    first, below = head.iloc[0], head.iloc[1:]
    short = first.isna().iloc[-1] and first.iloc[:-1].notna().all()
    if separator == "space" and first.iloc[0] == "#" and below.iloc[:, -1].isna().all():
        first = first.shift(-1)
    elif short and below.iloc[:, -1].notna().all() and counts_rows(below.iloc[:, 0]):
        first = first if re.fullmatch(IDENTIFIER, first.iloc[0]) else first.shift(1)
    return first.dropna().to_dict()


def _has_header(path: Path, head: pd.DataFrame, data: Data) -> bool:
    """Whether the first row names the columns, or is an example. A doubt is refused."""
    row, first, below = head.index[0], head.iloc[0], head.iloc[1:]
    filled, corner = head.notna().sum(axis=1), pd.isna(first.iloc[0])  # blank, as over an index
    if filled.iloc[0] < (usual := filled.median()) - 1 or filled.iloc[0] == 1 < usual:
        header = filled.index[filled >= max(usual - 1, 2)][0]
        raise Refusal(
            f"{path}: row {row} ({listed(first.dropna(), 3)}) looks like a title; if row {header} "
            f"names the columns, set data.header to {header}. If none does, list the title's rows "
            "in data.skip_rows. If the cells are divided wrongly, set data.separator"
        )
    cells = pd.Series(head.to_numpy().ravel(), dtype="str").str
    is_number = cells.fullmatch(NUMBER, case=False).to_numpy().reshape(head.shape)
    number, numeric = is_number[0], is_number[1:].mean(axis=0) > 0.5
    text, recurs = first.astype("str").str, (below == first).any()
    word = ~number & first.notna() & ~text.fullmatch(MISSING, case=False)
    new, label = word & ~recurs, word & recurs
    over_numbers = (new & numeric & ~text.match(NUMBER_LIKE)).sum()  # one alone may be a bad cell
    if not number.any() and ((new & numeric).any() or not label.any()):
        return True
    if (over_numbers > 1 and not label.any()) or data.target_column in set(first[new]):
        return True
    # Numbers that are names rise, as wavelengths do, or are unlike the numbers below them.
    values = pd.to_numeric(cells.replace(",", "."), errors="coerce").to_numpy(float)
    values = values.reshape(head.shape)[:, number]
    top, rest = values[0], pd.DataFrame(values[1:])
    far = (top - rest.mean()).abs() > 2 * (rest.max() - rest.min())
    unlike = (far | (top % 1 == 0) & ((rest % 1 > 0).mean() > 0.8)).mean() > 0.5
    steps = np.diff(top)
    spaced = (top % 1 == 0).all() and len(set(steps)) == 1 and steps[0] > 0
    classes = (word & (below.nunique() <= len(below) / 2)).any()
    usual_name = (new & text.fullmatch(f"{SURELY_TARGET}|{PERHAPS_TARGET}", case=False)).any()
    rises = len(top) > 6 and (steps[:-1] > 0).all()  # the last may be the target's
    signs = sum(map(bool, [unlike, len(top) > 3, classes, corner]))
    named = (spaced and (usual_name or signs > 1)) or (
        over_numbers and (usual_name or unlike or spaced or rises)
    )
    if named and not label.any():
        return True
    odd = spaced or unlike or corner or rises
    if named or new.any() or (odd and not label.any()):
        raise Refusal(
            f"{path}: row {row} ({listed(first.dropna(), 4)}) may be the header or an example; set "
            f"data.header to {row} if it names the columns, or to 0 if the file has no header"
        )
    return False


def _shows_decimal_point(cells: pd.DataFrame) -> bool:
    """Whether some number, such as 0.5, has a point that cannot be there to group thousands."""
    decimal = re.compile(rf"(?!{THOUSANDS}$)[-+]?(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?")
    return any(decimal.fullmatch(str(cell)) for cell in pd.unique(cells.to_numpy().ravel()))


def _check_points(table: Table, separator: str, data: Data) -> None:
    """Where commas may be decimal, 1.234 may be a whole number."""
    if _shows_decimal_point(table.cells):
        return
    for name, column in table.named().drop(columns=list(data.drop), errors="ignore").items():
        dotted = column[column.str.fullmatch(THOUSANDS)]
        if len(dotted) and (separator == ";" or column.str.fullmatch(r"[-+]?\d{1,3}").any()):
            raise Refusal(
                f"{table.source}, row {dotted.index[0]}, column {name!r}: the point in "
                f"{dotted.iloc[0]!r} is ambiguous; set data.decimal to '.' if it is the decimal "
                "mark, or to ',' if it groups thousands"
            )
