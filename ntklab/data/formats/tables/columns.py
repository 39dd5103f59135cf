"""Which columns of a table are features, which is the target, and which are left out.

`rows_of` is the entry point, and `data` is the user's [data] section of the config. In recordings
of neurons, the column `data.stimulus` marks which rows are repeated trials of one stimulus; the
value EACH_ROW says that none are.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd

from ntklab._util.checks import Refusal, listed
from ntklab.config import Data
from ntklab.data.examples import FEWEST_ROWS, RawRows, joined
from ntklab.data.formats.tables.cells import Column, are_numbers, features_in, holds_text, labels_in
from ntklab.data.repeats import EACH_ROW

# Patterns for the names of columns, and for the name of a row of totals.
UNNAMED = r"Unnamed: \d+(?:\.\d+)?|\.\.\.\d+"  # as pandas and R write a blank name again
IDENTIFIER = (
    r"(?i:(?:.*[ _.-])?id|idx|index|row(?:[ _.]?(?:id|index|names?|num(?:ber)?))?|nr\.?|#)"
    r"|[Nn]o\.?|.*[a-z]I[dD]"
)
TARGET_NAME = r"labels?|targets?|y|class|digit|outcome|response"
PERHAPS_ID = r"(?i:sample|subject|patient|participant|case|record|obs(?:ervation)?|trial|item)s?"
TOTAL = r"(?i:(?:grand |sub)?totals?|sums?|all|overall|mean|average|avg|median|std|count):?"

SHORT_TABLE = 20  # with no more rows than this, fewer signs of an ID column are heeded
MOST_GUESSED_CLASSES = 30  # a first column of up to so many whole values may hold the labels


class Sheet(NamedTuple):
    """A table: its source's name, its cells by row and column number, and any column names."""

    source: str
    cells: pd.DataFrame
    names: dict[int, str]
    categories: tuple[str, ...] = ()
    """The columns that the file itself declares to hold categories."""

    @classmethod
    def of(cls, source: str, frame: pd.DataFrame) -> "Sheet":
        """A sheet from a frame with named columns. Columns that are not numeric become text."""
        names = {number: str(name).strip() for number, name in enumerate(frame, start=1)}
        frame = frame.set_axis(list(names), axis=1).set_axis(range(1, len(frame) + 1))

        def plain(column: pd.Series) -> pd.Series:
            if column.dtype == np.float32:  # 0.1 is then 0.1, as it would be in a text file
                return pd.Series(column.to_numpy().astype(str).astype(float), rows)
            if column.dtype.kind in "iuf":  # pandas' own types mark a missing number as <NA>
                return (
                    column.astype(float) if column.hasnans else pd.Series(column.to_numpy(), rows)
                )
            text = column.astype(object).map(lambda cell: str(cell).strip(), na_action="ignore")
            return text.astype(object).where(text.notna() & (text != ""), np.nan)

        rows = frame.index
        return cls(source, pd.DataFrame({number: plain(frame[number]) for number in names}), names)

    def named(self) -> pd.DataFrame:
        """The columns that have a value or a name, by name. Without a header they are numbered."""
        filled = self.cells.notna().any()
        kept = [number for number in self.cells if filled[number] or number in self.names]
        names = pd.Index(
            self.names.get(n, f"Unnamed: {n - 1}") if self.names else str(n) for n in kept
        )
        if names.has_duplicates:
            twice = names[names.duplicated()][0]
            raise Refusal(
                f"{self.source}: two columns are named {twice!r}; rename one. If the first row is "
                "misread, set data.header or data.separator"
            )
        return self.cells[kept].set_axis(names, axis=1)


def counts_rows(column: pd.Series) -> bool:
    """Whether the column counts up from 0 or 1."""
    values = np.asarray(pd.to_numeric(column.to_numpy(), errors="coerce"), float)
    return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())


def _could_be_ids(column: pd.Series, share: float = 1.0) -> bool:
    """Whether the cells are words or whole numbers, and at least this `share` of them distinct."""
    text = holds_text(column)
    numbers = pd.to_numeric(column.str.replace(",", "."), errors="coerce") if text else column
    return not (numbers % 1 > 0).any() and column.nunique() >= share * len(column)


def _not_features(sheet: Sheet, frame: pd.DataFrame, data: Data) -> dict[str, str]:
    """The columns to leave out, each with the reason."""
    reasons, last = dict.fromkeys(data.drop, "by data.drop"), frame.shape[1] - 1
    for place, (name, column) in enumerate(frame.items()):
        if name in (*data.drop, *data.keep, *data.categorical, data.target_column):
            continue
        blank = re.fullmatch(UNNAMED, name)
        named_as_id = (blank and place < last) or re.fullmatch(IDENTIFIER, name)
        if not column.count():
            reasons[name] = "because empty"
        elif named_as_id and _could_be_ids(column):
            reasons[name] = "as row numbers or IDs"
        elif blank:
            row = column.first_valid_index()
            raise Refusal(
                f"{sheet.source}: column {place + 1} has no name in the header, but row {row} "
                f"holds {str(column[row])!r} there. Correct that row, name the column, or list "
                f"{name!r} in data.drop. If there is a title above the header, set data.header; "
                "if the cells are divided wrongly, set data.separator"
            )
    return reasons


def _check_last_is_target(sheet: Sheet, frame: pd.DataFrame, data: Data) -> None:
    """Refuse to take the last column for the target if another looks more like it."""
    *others, last = frame.columns
    likely = [
        name
        for place, name in enumerate(others)
        if re.fullmatch(TARGET_NAME, name, re.IGNORECASE)
        and name not in data.categorical
        and (place == 0 or name.lower() != "y")  # after an x it is a coordinate
    ]
    # In label,pixel1,pixel2 the last column ends a series, and the first stands apart from it.
    patterns = [re.sub(r"\d+", "0", name) for name in frame.columns]
    continues_pattern = others[1:] and "0" in patterns[-1] and patterns[-1] == patterns[-2]
    ends_a_series = sheet.names and continues_pattern
    if ends_a_series and patterns[0] not in patterns[1:] and len(set(patterns)) == 2:
        likely.append(others[0])
    if not sheet.names and are_numbers(frame[last]).all():  # do a few classes come first?
        first = pd.to_numeric(frame[others[0]], errors="coerce")
        most_classes = min(MOST_GUESSED_CLASSES, frame[last].nunique() / 2)
        if (first % 1 == 0).all() and 1 < first.nunique() <= most_classes:
            likely.append(others[0])
    if likely:
        raise Refusal(
            f"{sheet.source}: column {likely[0]!r} looks like the target, but {last!r} is last; "
            "set data.target_column to the one that you mean"
        )


def _check_no_totals(sheet: Sheet, frame: pd.DataFrame, left_out: Collection[str]) -> None:
    """Refuse a row that sums up the others: by its name in an ID column, or by its numbers."""
    for name in (name for name in left_out if name in frame and holds_text(frame[name])):
        is_total = frame[name].str.fullmatch(TOTAL, na=False)
        if is_total.any() and frame[name].nunique() > len(frame) / 2:
            _refuse_total(sheet, is_total.idxmax())
    numbers = frame.drop(columns=list(left_out), errors="ignore").select_dtypes("number")
    if len(numbers) > FEWEST_ROWS:
        values = numbers.to_numpy(float)
        for row in 0, -1:
            # If the first or last row is the sum of the others, it is half the sum of all.
            is_sum = np.isclose(2 * values[row], values.sum(axis=0), rtol=1e-3, atol=0)
            is_telling = (np.count_nonzero(values, axis=0) > FEWEST_ROWS) & (values[row] != 0)
            if is_telling.sum() > 1 and is_sum[is_telling].all():
                _refuse_total(sheet, frame.index[row])


def _refuse_total(sheet: Sheet, row: int) -> NoReturn:
    raise Refusal(
        f"{sheet.source}: row {row} looks like a row of totals or averages, and not an example; "
        "list it in data.skip_rows"
    )


def _is_consecutive(column: pd.Series) -> bool:
    """Whether the column holds a run of consecutive whole numbers, in any order."""
    values = np.asarray(pd.to_numeric(column.to_numpy(), errors="coerce"), float)
    is_whole = np.isfinite(values).all() and (values % 1 == 0).all()
    return bool(is_whole and (np.diff(np.sort(values)) == 1).all())


def _check_no_ids(sheet: Sheet, features: pd.DataFrame, data: Data) -> None:
    """Refuse a feature that may be an ID, which gives the labels away if the rows were sorted.

    The same column could be a time, without which nothing can be learned. So the user has to
    choose, with `data.drop` or `data.keep`.
    """
    for name, column in features.items():
        if name in (*data.keep, *data.categorical):
            continue
        is_long = len(column) > SHORT_TABLE
        is_first = name == "1" and not sheet.names  # without a header, columns are numbered from 1
        if (
            (is_first and features.shape[1] > 1 and counts_rows(column))
            or (is_first and is_long and _could_be_ids(column, share=0.9))
            or (is_long and _is_consecutive(column))
            or (is_long and re.fullmatch(IDENTIFIER, name) and _could_be_ids(column, share=0))
            or (re.fullmatch(PERHAPS_ID, name) and _could_be_ids(column))
        ):
            raise Refusal(
                f"{sheet.source}: column {name!r} looks like row numbers or IDs, from which a "
                "network could read the labels. List it in data.drop if it is, or in data.keep if "
                "it is a real feature, such as a time"
            )


def stimulus_column(sheet: Sheet, data: Data) -> np.ndarray | None:
    """The values of the column that `data.stimulus` names, if it names one."""
    if data.stimulus in (frame := sheet.named()):
        column = Column(sheet.source, frame[data.stimulus], data.decimal)
        return labels_in([column], as_classes=True)[0]
    if data.stimulus not in (None, EACH_ROW):
        raise Refusal(
            f"{sheet.source} has no column {data.stimulus!r} of stimuli, but {listed(frame, 30)}"
        )
    return None


def rows_of(sheets: Sequence[Sheet], data: Data, has_target: bool = True) -> RawRows:
    """The features and labels of a table, and of the table of test rows if one follows it.

    Unless it `has_target`, all columns are features, and the labels are zeros.
    """
    sheet, frames = sheets[0], [sheet.named() for sheet in sheets]
    stimulus = stimulus_column(sheet, data)
    if stimulus is not None and data.stimulus != data.target_column:
        frames = [frame.drop(columns=data.stimulus, errors="ignore") for frame in frames]
    named_by_key = {
        "target_column": set(filter(None, [data.target_column])),
        "drop": set(data.drop),
        "keep": set(data.keep),
        "categorical": set(data.categorical) - {"*"},
    }
    for key, wanted in named_by_key.items():
        if unknown := wanted - set(frames[0]):
            raise Refusal(
                f"{sheet.source} has no column {min(unknown)!r}; set data.{key} to one of "
                f"{listed(frames[0], 30)}. If these are misread, set data.header or data.separator"
            )
    left_out = _not_features(sheet, frames[0], data)
    frame = frames[0].drop(columns=list(left_out))
    target = (data.target_column or "".join(frame.columns[-1:])) if has_target else ""
    inputs = frame.drop(columns=target, errors="ignore")
    if not inputs.shape[1] or target in left_out:
        raise Refusal(
            f"{sheet.source} needs a feature and a target; check data.separator and data.drop"
            + (f", for these are left out: {listed(left_out)}" if left_out else "")
        )
    for test_sheet, test_frame in zip(sheets[1:], frames[1:], strict=True):
        by_place = not (sheet.names and test_sheet.names)  # one of them has no header
        if set(frame) - set(test_frame) or (by_place and list(test_frame) != list(frames[0])):
            raise Refusal(
                f"{test_sheet.source} has the columns {listed(test_frame)}, but {sheet.source} has "
                f"{listed(frames[0])}; save both the same way"
            )

    def in_each_file(name: str) -> list[Column]:
        pairs = zip(sheets, frames, strict=True)
        return [Column(each.source, table[name], data.decimal) for each, table in pairs]

    as_classes = target in sheet.categories
    data = replace(data, categorical=(*data.categorical, *set(sheet.categories) - {target}))
    features = [features_in(in_each_file(name), data) for name in inputs]
    x = np.concatenate([block.T for block, _ in features]).T  # by columns, which is faster
    _check_no_ids(sheet, inputs, data)
    takes_last = has_target and data.target_column is None
    is_guessed = takes_last and not re.fullmatch(TARGET_NAME, target, re.IGNORECASE)
    if is_guessed:
        _check_last_is_target(sheet, frame, data)
    if takes_last:
        last = frames[0].columns[-1]
        if left_out.get(last) == "because empty" and not re.fullmatch(UNNAMED, last):
            raise Refusal(
                f"{sheet.source}: the last column, {last!r}, is empty; set data.target_column to "
                "the one that holds the labels"
            )
    zeros = [np.zeros(len(each)) for each in frames]
    y = labels_in(in_each_file(target), data.classes or as_classes) if has_target else zeros
    for each_sheet, each_frame in zip(sheets, frames, strict=True):
        _check_no_totals(each_sheet, each_frame, left_out)
    text = "".join(
        f" Left out {why}: {listed(name for name in left_out if left_out[name] == why)}."
        for why in dict.fromkeys(left_out.values())
    )
    if is_guessed:
        text = f" The target is the last column; data.target_column names another.{text}"
    if data.skip_rows:
        of = " in each file" if len(sheets) > 1 else ""
        text += f" Left out by data.skip_rows{of}: rows {listed(data.skip_rows)}."

    def where(index: int) -> str:
        """The file, row and column of a label, in words. Test rows follow the training rows."""
        part, index = (0, index) if index < len(frame) else (1, index - len(frame))
        return in_each_file(target)[part].place(frames[part].index[index])

    train_and_test = zip(np.split(x, [len(frame)]), y, strict=False)  # a pair (x, y) for each file
    return joined(sheet.source, *train_and_test)._replace(
        names=[name for _, names in features for name in names],
        target=target,
        left_out=text + ("" if sheet.names else " It has no header, so its columns are numbered."),
        where=where,
        as_classes=as_classes,
        stimulus=stimulus,
    )
