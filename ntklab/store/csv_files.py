"""Write and read CSV files, escaping text that a spreadsheet would run as a formula."""

from pathlib import Path
from typing import Any

import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _quoted(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def _unquoted(value: Any) -> Any:
    is_quoted = isinstance(value, str) and value[:1] == "'" and value[1:2] in FORMULA_STARTS
    return value[1:] if is_quoted else value


def _with_text_mapped(table: pd.DataFrame, change: Any) -> pd.DataFrame:
    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(change)
    return table.rename(columns=change)


def write_table(table: pd.DataFrame, file: Path, digits: int | None = None) -> None:
    """Write a table without its index, with floats to `digits` significant digits, or in full.

    Text that begins like a formula gets a quote before it.
    """
    float_format = f"%.{digits}g" if digits else None
    _with_text_mapped(table, _quoted).to_csv(file, index=False, float_format=float_format)


def read_table(file: Path) -> pd.DataFrame:
    """Read what `write_table` wrote."""
    return _with_text_mapped(pd.read_csv(file), _unquoted)
