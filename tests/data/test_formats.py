"""A table gives the same task from CSV, Parquet and Excel."""

import sys

import numpy as np
import pandas as pd
import pytest
from helpers import normal

from ntklab import Data, Refusal, load_task

TABLE = pd.DataFrame(
    {
        "id": np.arange(100, 124),
        "size, in mm": normal(24).round(9),
        "count": np.random.default_rng(1).integers(0, 9, 24),
        "site": ["north", " south", "NA east"] * 8,
        "is wet": [True, False] * 12,
        "kind": ["1.10", "1.1", "x"] * 8,
    }
)
KEYS = {"categorical": "*", "train": 18, "classes": True}


def written(folder, suffix, table=TABLE, above=0):
    """The table as a file. `above` rows come before its header, of which the first is a title."""
    path, title = folder / f"table.{suffix}", pd.DataFrame([["Field data, 2026"]] * bool(above))
    if suffix == "csv":
        path.write_text(
            '"Field data, 2026"' * bool(above) + "\n" * above + table.to_csv(index=False)
        )
    elif suffix == "xlsx":
        with pd.ExcelWriter(path) as book:
            title.to_excel(book, header=False, index=False)
            table.to_excel(book, index=False, startrow=above)
    else:
        table.to_parquet(path)
    return path


def assert_same_task(path, expected, **keys):
    task = load_task(Data(path, **KEYS, **keys))
    for name in "x", "y", "x_test", "y_test", "classes":
        np.testing.assert_array_equal(getattr(task, name), getattr(expected, name))


@pytest.fixture
def clean(tmp_path):
    return load_task(Data(written(tmp_path, "csv"), **KEYS))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_each_format_gives_the_same_task_with_empty_rows_too(tmp_path, clean, suffix):
    assert clean.x.shape == (18, 7) and clean.classes == ("1.1", "1.10", "x")
    assert_same_task(written(tmp_path, suffix), clean)
    with_gaps = TABLE.convert_dtypes().reindex([*range(5), -1, -2, *range(5, 24), -3])
    assert_same_task(written(tmp_path, suffix, with_gaps), clean)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_title_is_named_and_then_passed_over(tmp_path, clean, suffix):
    path = written(tmp_path, suffix, above=2)
    with pytest.raises(Refusal, match=r"row 1 .* looks like a title.* set data.header to 3"):
        load_task(Data(path, **KEYS))
    assert_same_task(path, clean, header=3)


def test_parquets_own_types_and_a_named_index_change_nothing(tmp_path, clean):
    typed = TABLE.astype({"site": "category", "count": "uint8"}).set_index(["id", "size, in mm"])
    assert_same_task(written(tmp_path, "parquet", typed), clean)
    single = TABLE.astype({"size, in mm": "float32"})
    from_text = load_task(Data(written(tmp_path, "csv", single), **KEYS))
    assert_same_task(written(tmp_path, "parquet", single), from_text)


@pytest.mark.parametrize(("suffix", "row"), [("xlsx", 5), ("parquet", 4)])
def test_a_missing_value_is_refused_by_its_row(tmp_path, suffix, row):
    path = written(tmp_path, suffix, TABLE.assign(count=TABLE["count"].where(TABLE.index != 3)))
    with pytest.raises(Refusal, match=f"row {row}, column 'count'.* missing"):
        load_task(Data(path, **KEYS))
    assert "23 rows" in load_task(Data(path, **KEYS, skip_rows=[row])).description


def test_several_sheets_of_data_need_a_choice_and_a_sheet_of_notes_does_not(tmp_path, clean):
    path = written(tmp_path, "xlsx")

    def add(name, table):
        with pd.ExcelWriter(path, mode="a") as book:
            table.to_excel(book, sheet_name=name, index=False)

    add("About", pd.DataFrame({"Notes": list("abcdefg")}))
    add("Empty", pd.DataFrame())
    assert_same_task(path, clean)
    add("Autumn", TABLE[::-1])
    with pytest.raises(Refusal, match=r"several sheets of data: Sheet1, Autumn; set data.sheet"):
        load_task(Data(path, **KEYS))
    with pytest.raises(Refusal, match="no sheet 'Spring'"):
        load_task(Data(path, sheet="Spring"))
    assert_same_task(path, clean, sheet="Sheet1")


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_a_missing_extra_and_a_damaged_file_are_named(tmp_path, monkeypatch, suffix):
    path = written(tmp_path, suffix)
    with monkeypatch.context() as patch:
        for name in "pyarrow.parquet", "openpyxl":
            patch.setitem(sys.modules, name, None)
        with pytest.raises(Refusal, match=r"needs ntklab's extra \[tables\]"):
            load_task(Data(path, **KEYS))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Refusal, match="cannot be read as"):
        load_task(Data(path, **KEYS))


@pytest.mark.parametrize(
    ("spelling", "message"), [("{},5", "set data.decimal"), ("${}.50", "is not a number")]
)
def test_numbers_in_another_spelling_do_not_become_categories(tmp_path, spelling, message):
    table = TABLE.assign(price=TABLE["id"].map(spelling.format), band=["1-5", "6-9"] * 12)
    path = written(tmp_path, "csv", table)
    with pytest.raises(Refusal, match=f"'price'.*{message}"):
        load_task(Data(path, **KEYS, target_column="kind"))
    assert load_task(Data(path, **KEYS, target_column="kind", drop="price")).x.shape == (18, 9)
