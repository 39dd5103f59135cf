"""Read the cells of a table's column as numbers, categories or labels, and refuse a bad cell."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ntklab._util.checks import Refusal
from ntklab.config import Data
from ntklab.data.labels import marks_of_missing

DECIMAL_COMMA = r"[-+]?[\d.]*,\d[\d,.]*(?:e[-+]?\d+)?"
NUMBER_LIKE = r"[-+−(<>$€£']*\s*[.,]?\d"  # how prices, dates and measurements begin
MOST_CATEGORIES = 1000  # the limit on the number of distinct values in a categorical column


def holds_text(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column)


def are_numbers(column: pd.Series) -> pd.Series:
    """Which cells can be read as numbers."""
    index, distinct = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(pd.to_numeric(distinct, errors="coerce").notna()[index], column.index)


class Column(NamedTuple):
    """One column of one file, with the file's name and its `data.decimal`."""

    source: str
    column: pd.Series
    decimal: str | None

    def place(self, row: int) -> str:
        return f"{self.source}, row {row}, column {self.column.name!r}"

    def refuse(self, bad: pd.Series, problem: str) -> None:
        """Refuse the first cell that `bad` marks, if there is one. `problem` follows its text."""
        if bad.any():
            row, others = bad.idxmax(), int(bad.sum()) - 1
            cell = "" if pd.isna(self.column[row]) else str(self.column[row])
            more = f" ({others} more in this column)" if others else ""
            raise Refusal(f"{self.place(row)}: {cell!r} {problem}{more}")

    def without_missing(self) -> pd.Series:
        """Return the column as it is, but refuse it if any value is missing."""
        missing = self.column.isna()
        if holds_text(self.column):
            missing |= self.column.isin(marks_of_missing(self.column.dropna().unique()))
        remedy = "fill it in, or list its row in data.skip_rows or its column in data.drop"
        self.refuse(missing, f"is a missing value; {remedy}")
        return self.column

    def with_decimal_point(self) -> pd.Series:
        """The text with a decimal point, and without the marks that group thousands."""
        if self.decimal is None or not holds_text(self.column):
            return self.column
        group = r"[.' \xa0\u202f]" if self.decimal == "," else r"[,' \xa0\u202f]"
        pattern = rf"[-+]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:\{self.decimal}\d*)?"
        grouped = self.column.str.fullmatch(pattern, na=False)
        text = self.column.mask(grouped, self.column.str.replace(group, "", regex=True))
        return text.str.translate(str.maketrans(",.", ".,")) if self.decimal == "," else text

    def numbers(self, remedy: str) -> np.ndarray:
        """The column as finite floats. `remedy` says what to do if it mostly holds words."""
        if not holds_text(self.column) and np.isfinite(values := self.column.to_numpy(float)).all():
            return values
        self.without_missing()
        column = self.with_decimal_point()
        if holds_text(column) and not (number := are_numbers(column)).all():
            self.refuse(
                column.str.fullmatch(DECIMAL_COMMA, case=False, na=False),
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
        """The column as labels: numbers if all are, else text. Misspelt numbers are refused."""
        if not holds_text(self.without_missing()):
            return self.numbers("")
        distinct = self._replace(column=self.column.drop_duplicates())
        number = are_numbers(distinct.with_decimal_point())
        alike = distinct.column.str.match(NUMBER_LIKE)
        if number.all() or (not as_classes and (number.any() or alike.all())):
            try:
                return self.numbers("write numbers like 1234.5")
            except Refusal as error:
                raise Refusal(f"{error}. If these labels are classes, set data.classes") from None
        return self.column.to_numpy(dtype=str)


def _are_codes(parts: list[Column]) -> bool:
    """Whether the cells are codes, in which two spellings of one number are different categories.

    1.1 and 1.10 are two categories, and so are 01 and 1. But 1 and 1.0 are one category, since
    programs write whole numbers both ways.
    """
    texts = [part.with_decimal_point().dropna().astype("str") for part in parts]
    written = pd.concat(texts).drop_duplicates()
    spellings = written.str.replace(r"^\+|(?<=\d)\.0*$", "", regex=True).drop_duplicates()
    return bool(are_numbers(spellings).all() and spellings.astype(float).duplicated().any())


def labels_in(parts: list[Column], as_classes: bool) -> list[np.ndarray]:
    """The labels of each file. `parts` is the target's column in the training and the test file."""
    if as_classes and _are_codes(parts):
        return [part.without_missing().to_numpy(dtype=str) for part in parts]
    return [part.labels(as_classes) for part in parts]


def _one_hot(parts: list[Column]) -> tuple[np.ndarray, list[str]]:
    """One-hot features for the categories in any of the files, and the names of those features."""
    name, values = parts[0].column.name, pd.concat([part.without_missing() for part in parts])
    is_numeric = all(are_numbers(part.with_decimal_point()).all() for part in parts)
    if is_numeric and not _are_codes(parts):
        values = np.concatenate([part.numbers("") for part in parts])
    else:
        values = values.astype("str").str.normalize("NFC").str.split().str.join(" ")
    index, distinct = pd.factorize(values, sort=True)
    if len(distinct) > MOST_CATEGORIES:
        raise Refusal(
            f"{parts[0].source}: column {name!r} has {len(distinct)} different values, and the "
            f"limit for data.categorical is {MOST_CATEGORIES}; list it in data.drop"
        )
    shown = [value if isinstance(value, str) else f"{value:.15g}" for value in distinct]
    return np.eye(len(distinct))[index], [f"{name}={value}" for value in shown]


def _holds_words(part: Column) -> bool:
    """Whether a column is mostly text, and not numbers with commas, or prices or measurements."""
    column = part.with_decimal_point()
    if are_numbers(column).mean() > 0.5:
        return False
    if not holds_text(column):  # it is mostly blank
        return True
    has_commas = column.str.fullmatch(DECIMAL_COMMA, case=False, na=False) | are_numbers(column)
    is_measured = column.str.match(NUMBER_LIKE, na=False).mean() > 0.5
    return not (has_commas.mean() > 0.5 or (is_measured and column.nunique() > len(column) / 2))


def features_in(parts: list[Column], data: Data) -> tuple[np.ndarray, list[str]]:
    """The features that one column becomes, and their names. `parts` is the column in each file."""
    name = parts[0].column.name
    if name in data.categorical or ("*" in data.categorical and _holds_words(parts[0])):
        return _one_hot(parts)
    remedy = (
        "list the column in data.categorical or data.drop, or if it holds the labels, set "
        "data.target_column"
    )
    return np.concatenate([part.numbers(remedy) for part in parts])[:, None], [name]
