"""Decide whether a table's first row is a header or an example. In doubt, ask for `data.header`."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float

from ntklab._util.checks import Refusal, listed
from ntklab.data.formats.tables.cells import NUMBER_LIKE
from ntklab.data.formats.tables.columns import IDENTIFIER, TARGET_NAME, counts_rows
from ntklab.data.labels import MISSING

NUMBER = r"[-+]?[\d.,]*\d[.,]?(?:e[-+]?\d+)?"  # with either decimal mark


def header_names(head: pd.DataFrame, separator: str) -> dict[int, str]:
    """The names in the first row of `head`, by the number of the column that each belongs to.

    NumPy puts a lone # before the names, and R omits the name of its column of row numbers. Either
    shifts the names by one column.
    """
    first, below = head.iloc[0], head.iloc[1:]
    lacks_last = first.isna().iloc[-1] and first.iloc[:-1].notna().all()
    if separator == "space" and first.iloc[0] == "#" and below.iloc[:, -1].isna().all():
        first = first.shift(-1)
    elif lacks_last and below.iloc[:, -1].notna().all() and counts_rows(below.iloc[:, 0]):
        first = first if re.fullmatch(IDENTIFIER, first.iloc[0]) else first.shift(1)
    return first.dropna().to_dict()


def _check_no_title(source: str, head: pd.DataFrame) -> None:
    """Refuse a first row that has far fewer cells than the others."""
    filled = head.notna().sum(axis=1)
    if filled.iloc[0] < (usual := filled.median()) - 1 or filled.iloc[0] == 1 < usual:
        header = filled.index[filled >= max(usual - 1, 2)][0]
        raise Refusal(
            f"{source}: row {head.index[0]} ({listed(head.iloc[0].dropna(), 3)}) looks like a "
            f"title; if row {header} names the columns, set data.header to {header}. If none does, "
            "list the title's rows in data.skip_rows. If the cells are divided wrongly, set "
            "data.separator"
        )


def _look_like_names(numbers: Float[np.ndarray, "row column"]) -> tuple[bool, bool, bool]:
    """Three signs that the numbers in the first row are names, such as wavelengths.

    Returns:
        Whether most numbers in that row are unlike those below; whether they are whole and evenly
        spaced; and whether they rise, except perhaps for the last, which may stand over the target.
    """
    top, below, gaps = numbers[0], pd.DataFrame(numbers[1:]), np.diff(numbers[0])
    is_far = (top - below.mean()).abs() > 2 * (below.max() - below.min())
    is_whole_over_fractions = (top % 1 == 0) & ((below % 1 > 0).mean() > 0.8)
    are_spaced = (top % 1 == 0).all() and len(set(gaps)) == 1 and gaps[0] > 0
    rise = len(top) > 6 and (gaps[:-1] > 0).all()
    return bool((is_far | is_whole_over_fractions).mean() > 0.5), bool(are_spaced), bool(rise)


def has_header(source: str, head: pd.DataFrame, target_column: str | None) -> bool:
    """Whether the first of these rows, which are read as text, names the columns.

    A word in the first row that recurs lower in its column is a label, so the row is an example.
    A word that does not recur, and stands above numbers, is a name, so the row is a header. A row
    that could be either is refused.
    """
    _check_no_title(source, head)
    row, first, below = head.index[0], head.iloc[0], head.iloc[1:]
    cells, text = pd.Series(head.to_numpy().ravel(), dtype=object).str, first.str
    numbers = cells.fullmatch(NUMBER, case=False, na=False).to_numpy().reshape(head.shape)
    is_number, is_over_numbers = numbers[0], numbers[1:].mean(axis=0) > 0.5
    is_word = ~is_number & first.notna() & ~text.fullmatch(MISSING, case=False, na=False)
    recurs = (below == first).any()
    is_name, has_label = is_word & ~recurs, (is_word & recurs).any()
    if not is_number.any() and ((is_name & is_over_numbers).any() or not has_label):
        return True
    # One word above numbers may be a bad cell, so it takes two such words to show a header.
    names_over_numbers = (is_name & is_over_numbers & ~text.match(NUMBER_LIKE, na=False)).sum()
    if (names_over_numbers > 1 and not has_label) or target_column in set(first[is_name]):
        return True

    # The words have not decided. Weigh the signs that the row's numbers are themselves names.
    values = pd.to_numeric(cells.replace(",", "."), errors="coerce").to_numpy(float)
    are_unlike, are_spaced, rise = _look_like_names(values.reshape(head.shape)[:, is_number])
    has_blank_corner = pd.isna(first.iloc[0])  # as above an index
    is_over_classes = (is_word & (below.nunique() <= len(below) / 2)).any()
    names_target = (is_name & text.fullmatch(TARGET_NAME, case=False, na=False)).any()
    signs = sum(map(bool, [are_unlike, is_number.sum() > 3, is_over_classes, has_blank_corner]))
    stands_out = names_over_numbers and (names_target or are_unlike or are_spaced or rise)
    are_names = stands_out or (are_spaced and (names_target or signs > 1))
    if are_names and not has_label:
        return True
    is_odd = are_spaced or are_unlike or has_blank_corner or rise
    if are_names or is_name.any() or (is_odd and not has_label):
        raise Refusal(
            f"{source}: row {row} ({listed(first.dropna(), 4)}) may be the header or an example; "
            f"set data.header to {row} if it names the columns, or to 0 if the file has no header"
        )
    return False
