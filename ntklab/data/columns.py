"""From a table's columns to features and labels: which is which, and what each cell means."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd

from ntklab.checks import Refusal, listed
from ntklab.data.examples import FEWEST_ROWS, Rows, joined
from ntklab.data.labels import marks_of_missing
from ntklab.data.options import Data

DECIMAL_COMMA = r"[-+]?[\d.]*,\d[\d,.]*(?:e[-+]?\d+)?"
NUMBER_LIKE = r"[-+−(<>$€£']*\s*[.,]?\d"  # how prices, dates and measurements begin
UNNAMED = r"Unnamed: \d+(?:\.\d+)?|\.\.\.\d+"  # as pandas and R write a blank name again
IDENTIFIER = (
    r"(?i:(?:.*[ _.-])?id|idx|index|row(?:[ _.]?(?:id|index|names?|num(?:ber)?))?|nr\.?|#)"
    r"|[Nn]o\.?|.*[a-z]I[dD]"
)
SURELY_TARGET, PERHAPS_TARGET = r"labels?|targets?", r"y|class|digit|outcome|response"
PERHAPS_ID = r"(?i:sample|subject|patient|participant|case|record|obs(?:ervation)?|trial|item)s?"
TOTAL = r"(?i:(?:grand |sub)?totals?|sums?|all|overall|mean|average|avg|median|std|count):?"
MOST_CATEGORIES = 1000


class Table(NamedTuple):
    """Cells by row number and column number, and the names of the columns that have one."""

    source: str
    cells: pd.DataFrame
    names: dict[int, str]

    def named(self) -> pd.DataFrame:
        """The columns that hold or are called anything. Without a header, they go by number."""
        filled = self.cells.notna().any()
        kept = [number for number in self.cells if filled[number] or number in self.names]
        names = pd.Index(
            [self.names.get(n, f"Unnamed: {n - 1}") if self.names else str(n) for n in kept]
        )
        if names.has_duplicates:
            twice = names[names.duplicated()][0]
            raise Refusal(
                f"{self.source}: two columns are named {twice!r}; rename one. If the first row is "
                "misread, set data.header or data.separator"
            )
        return self.cells[kept].set_axis(names, axis=1)


def _is_text(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column)


def _is_number(column: pd.Series) -> pd.Series:
    index, found = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(pd.to_numeric(found, errors="coerce").notna()[index], column.index)


def counts_rows(column: pd.Series) -> bool:
    """Whether the column counts up from 0 or 1."""
    values = np.asarray(pd.to_numeric(column.to_numpy(), errors="coerce"), float)
    return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())


def _identifies(column: pd.Series, share: float = 1.0) -> bool:
    """Whether the column holds words or whole numbers, of which this share is different."""
    text = _is_text(column)
    numbers = pd.to_numeric(column.str.replace(",", "."), errors="coerce") if text else column
    return not (numbers % 1 > 0).any() and column.nunique() >= share * len(column)


def _not_features(table: Table, frame: pd.DataFrame, data: Data) -> dict[str, str]:
    """The columns to leave out, each with the reason."""
    reasons, last = dict.fromkeys(data.drop, "by data.drop"), frame.shape[1] - 1
    for place, (name, column) in enumerate(frame.items()):
        if name in (*data.drop, *data.keep, *data.categorical, data.target_column):
            continue
        blank = re.fullmatch(UNNAMED, name)
        named_as_id = (blank and place < last) or re.fullmatch(IDENTIFIER, name)
        if not column.count():
            reasons[name] = "because empty"
        elif named_as_id and _identifies(column):
            reasons[name] = "as row numbers or IDs"
        elif blank:
            row = column.first_valid_index()
            raise Refusal(
                f"{table.source}: column {place + 1} has no name in the header, but row {row} "
                f"holds {str(column[row])!r} there. Correct that row, name the column, or list "
                f"{name!r} in data.drop. If there is a title above the header, set data.header; "
                "if the cells are divided wrongly, set data.separator"
            )
    return reasons


def _check_last_is_target(table: Table, frame: pd.DataFrame, data: Data) -> None:
    """Refuse to take the last column for the target if another looks more like it."""
    *others, last = frame.columns
    if re.fullmatch(f"{SURELY_TARGET}|{PERHAPS_TARGET}", last, re.IGNORECASE):
        return
    likely = [
        name
        for place, name in enumerate(others)
        if re.fullmatch(f"{SURELY_TARGET}|{PERHAPS_TARGET}", name, re.IGNORECASE)
        and name not in data.categorical
        and (place == 0 or name.lower() != "y")  # after an x it is a coordinate
    ]
    stems = [re.sub(r"\d+", "0", name) for name in frame.columns]
    in_series = (
        bool(table.names) and len(others) > 1 and "0" in stems[-1] and stems[-1] == stems[-2]
    )
    if in_series and stems[0] not in stems[1:] and len(set(stems)) == 2:
        likely.append(others[0])
    if not table.names and _is_number(frame[last]).all():
        first = pd.to_numeric(frame[others[0]], errors="coerce")
        if (first % 1 == 0).all() and 1 < first.nunique() <= min(30, frame[last].nunique() / 2):
            likely.append(others[0])
    if likely:
        raise Refusal(
            f"{table.source}: column {likely[0]!r} looks like the target, but {last!r} is last; "
            "set data.target_column to the one that you mean"
        )


def _check_no_totals(table: Table, frame: pd.DataFrame, left_out: Collection[str]) -> None:
    """Refuse a row that sums up the others: by its name in an ID column, or by its numbers."""
    for name in (name for name in left_out if name in frame and _is_text(frame[name])):
        is_total = frame[name].str.fullmatch(TOTAL)
        if is_total.any() and frame[name].nunique() > len(frame) / 2:
            _refuse_total(table, is_total.idxmax())
    numbers = frame.drop(columns=list(left_out), errors="ignore").select_dtypes("number")
    if len(numbers) > FEWEST_ROWS:
        values = numbers.to_numpy(float)
        for row in 0, -1:
            is_sum = np.isclose(2 * values[row], values.sum(axis=0), rtol=1e-3, atol=0)
            is_telling = (np.count_nonzero(values, axis=0) > FEWEST_ROWS) & (values[row] != 0)
            if is_telling.sum() > 1 and is_sum[is_telling].all():
                _refuse_total(table, frame.index[row])


def _refuse_total(table: Table, row: int) -> NoReturn:
    raise Refusal(
        f"{table.source}: row {row} looks like a row of totals or averages, and not an example; "
        "list it in data.skip_rows"
    )


class Cells(NamedTuple):
    """One column of one file."""

    source: str
    column: pd.Series
    decimal: str | None

    def place(self, row: int) -> str:
        return f"{self.source}, row {row}, column {self.column.name!r}"

    def refuse(self, bad: pd.Series, problem: str) -> None:
        """Raise for the first row that `bad` marks, if there is one."""
        if bad.any():
            row, others = bad.idxmax(), int(bad.sum()) - 1
            cell = "" if pd.isna(self.column[row]) else str(self.column[row])
            more = f" ({others} more in this column)" if others else ""
            raise Refusal(f"{self.place(row)}: {cell!r} {problem}{more}")

    def complete(self) -> pd.Series:
        missing = self.column.isna()
        if _is_text(self.column):
            missing |= self.column.isin(marks_of_missing(self.column.dropna().unique()))
        remedy = "fill it in, or list its row in data.skip_rows or its column in data.drop"
        self.refuse(missing, f"is a missing value; {remedy}")
        return self.column

    def plain(self) -> pd.Series:
        """The text with a decimal point, and without the marks that group thousands."""
        if self.decimal is None or not _is_text(self.column):
            return self.column
        group = r"[.' \xa0\u202f]" if self.decimal == "," else r"[,' \xa0\u202f]"
        pattern = rf"[-+]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:\{self.decimal}\d*)?"
        grouped = self.column.str.fullmatch(pattern)
        text = self.column.mask(grouped, self.column.str.replace(group, "", regex=True))
        return text.str.translate(str.maketrans(",.", ".,")) if self.decimal == "," else text

    def numbers(self, remedy: str) -> np.ndarray:
        if not _is_text(self.column) and np.isfinite(values := self.column.to_numpy(float)).all():
            return values
        column = self.complete()
        if _is_text(column) and not (number := _is_number(column := self.plain())).all():
            self.refuse(
                column.str.fullmatch(DECIMAL_COMMA, case=False),
                f"is not a number with the decimal mark {self.decimal!r}; correct it"
                if self.decimal
                else "has a decimal comma or a thousands separator; set data.decimal to the mark "
                "that comes before fractions, ',' or '.'",
            )
            if number.mean() > 0.5:
                remedy = "correct it, or list its row in data.skip_rows"
                if not number.iloc[0]:
                    remedy += f". If this row is the header, set data.header to {column.index[0]}"
            if column[~number].str.contains(r"\d[\s|;']").any():
                remedy += ". For several cells set data.separator; for thousands, data.decimal"
            self.refuse(~number, f"is not a number; {remedy}")
        column = column.astype(float)
        self.refuse(~np.isfinite(column), "is not finite; correct it or remove the row")
        return column.to_numpy()

    def labels(self, as_classes: bool) -> np.ndarray:
        """Numbers if all are numbers; otherwise text, unless it may be misspelt numbers."""
        if not _is_text(self.complete()):
            return self.numbers("")
        distinct = self._replace(column=self.column.drop_duplicates())
        number, alike = _is_number(distinct.plain()), distinct.column.str.match(NUMBER_LIKE)
        if number.all() or (not as_classes and (number.any() or alike.all())):
            try:
                return self.numbers("write numbers like 1234.5")
            except Refusal as error:
                raise Refusal(f"{error}. If these labels are classes, set data.classes") from None
        return self.column.to_numpy(dtype=str)


def _are_codes(parts: list[Cells]) -> bool:
    """Whether two of these cells are different categories that would be one number, as 1.1 and 1.10
    or 01 and 1 would. 1 and 1.0 are one category, since programs write whole numbers both ways."""
    written = pd.concat([part.plain().dropna().astype("str") for part in parts]).drop_duplicates()
    spellings = written.str.replace(r"^\+|(?<=\d)\.0*$", "", regex=True).drop_duplicates()
    return bool(_is_number(spellings).all() and spellings.astype(float).duplicated().any())


def _labels(parts: list[Cells], as_classes: bool) -> list[np.ndarray]:
    """The labels of each file."""
    if as_classes and _are_codes(parts):
        return [part.complete().to_numpy(dtype=str) for part in parts]
    return [part.labels(as_classes) for part in parts]


def _one_hot(parts: list[Cells]) -> tuple[np.ndarray, list[str]]:
    """A column for each value in any of the files, and their names."""
    name, values = parts[0].column.name, pd.concat([part.complete() for part in parts])
    if all(_is_number(part.plain()).all() for part in parts) and not _are_codes(parts):
        values = np.concatenate([part.numbers("") for part in parts])
    else:
        values = values.astype("str").str.normalize("NFC").str.split().str.join(" ")
    index, found = pd.factorize(values, sort=True)
    if len(found) > MOST_CATEGORIES:
        raise Refusal(
            f"{parts[0].source}: column {name!r} has {len(found)} different values, and the limit "
            f"for data.categorical is {MOST_CATEGORIES}; list it in data.drop"
        )
    shown = [value if isinstance(value, str) else f"{value:.15g}" for value in found]
    return np.eye(len(found))[index], [f"{name}={value}" for value in shown]


def _feature(parts: list[Cells], data: Data) -> tuple[np.ndarray, list[str]]:
    """The columns that a table's column becomes, and their names."""
    name = parts[0].column.name
    if name in data.categorical or (
        "*" in data.categorical and _is_number(parts[0].plain()).mean() <= 0.5
    ):
        return _one_hot(parts)
    remedy = (
        "list the column in data.categorical or data.drop, or if it holds the labels, set "
        "data.target_column"
    )
    return np.concatenate([part.numbers(remedy) for part in parts])[:, None], [name]


def _is_numbering(column: pd.Series) -> bool:
    """Whether the column holds a run of consecutive whole numbers, in any order."""
    values = np.asarray(pd.to_numeric(column.to_numpy(), errors="coerce"), float)
    is_whole = np.isfinite(values).all() and (values % 1 == 0).all()
    return bool(is_whole and (np.diff(np.sort(values)) == 1).all())


def _check_no_ids(table: Table, features: pd.DataFrame, data: Data) -> None:
    """Refuse a feature that may be an ID. If the rows were sorted, it gives their labels away.

    It may as well be a time, without which nothing can be learned. So the user has to choose.
    """
    for name, column in features.items():
        if name in (*data.keep, *data.categorical):
            continue
        is_long, is_first = len(column) > 20, name == "1" and not table.names
        if (
            (is_first and features.shape[1] > 1 and counts_rows(column))
            or (is_first and is_long and _identifies(column, 0.9))
            or (is_long and _is_numbering(column))
            or (is_long and re.fullmatch(IDENTIFIER, name) and _identifies(column, 0))
            or (re.fullmatch(PERHAPS_ID, name) and _identifies(column))
        ):
            raise Refusal(
                f"{table.source}: column {name!r} looks like row numbers or IDs, from which a "
                "network could read the labels. List it in data.drop if it is, or in data.keep if "
                "it is a real feature, such as a time"
            )


def rows_of(tables: Sequence[Table], data: Data) -> Rows:
    """The features and labels of a table, and of the table of test rows if one follows it."""
    table, frames = tables[0], [table.named() for table in tables]
    keys = {
        "target_column": set(filter(None, [data.target_column])),
        "drop": set(data.drop),
        "keep": set(data.keep),
        "categorical": set(data.categorical) - {"*"},
    }
    for key, wanted in keys.items():
        if unknown := wanted - set(frames[0]):
            raise Refusal(
                f"{table.source} has no column {min(unknown)!r}; set data.{key} to one of "
                f"{listed(frames[0], 30)}. If these are misread, set data.header or data.separator"
            )
    left_out = _not_features(table, frames[0], data)
    frame = frames[0].drop(columns=list(left_out))
    if frame.shape[1] < 2 or (target := data.target_column or frame.columns[-1]) in left_out:
        raise Refusal(
            f"{table.source} needs a feature and a target; check data.separator and data.drop"
            + (f", for these are left out: {listed(left_out)}" if left_out else "")
        )
    for other, each in zip(tables[1:], frames[1:], strict=True):
        by_place = not (table.names and other.names)
        if set(frame) - set(each) or (by_place and list(each) != list(frames[0])):
            raise Refusal(
                f"{other.source} has the columns {listed(each)}, but {table.source} has "
                f"{listed(frames[0])}; save both the same way"
            )

    def cells(name: str) -> list[Cells]:
        return [Cells(t.source, f[name], data.decimal) for t, f in zip(tables, frames, strict=True)]

    features = [_feature(cells(name), data) for name in frame.columns.drop(target)]
    x = np.concatenate([block.T for block, _ in features]).T  # by columns, which is faster
    _check_no_ids(table, frame.drop(columns=target), data)
    if data.target_column is None:
        _check_last_is_target(table, frame, data)
        last = frames[0].columns[-1]
        if left_out.get(last) == "because empty" and not re.fullmatch(UNNAMED, last):
            raise Refusal(
                f"{table.source}: the last column, {last!r}, is empty; set data.target_column to "
                "the one that holds the labels"
            )
    y = _labels(cells(target), data.classes)
    for each_table, each_frame in zip(tables, frames, strict=True):
        _check_no_totals(each_table, each_frame, left_out)
    said = "".join(
        f" Left out {why}: {listed(name for name in left_out if left_out[name] == why)}."
        for why in dict.fromkeys(left_out.values())
    )
    if data.skip_rows:
        of = " in each file" if len(tables) > 1 else ""
        said += f" Left out by data.skip_rows{of}: rows {listed(data.skip_rows)}."

    def where(index: int) -> str:
        part, index = (0, index) if index < len(frame) else (1, index - len(frame))
        return cells(target)[part].place(frames[part].index[index])

    return joined(table.source, *zip(np.split(x, [len(frame)]), y, strict=False))._replace(
        names=[name for _, names in features for name in names],
        target=target,
        left_out=said + ("" if table.names else " It has no header, so its columns are numbered."),
        where=where,
    )
