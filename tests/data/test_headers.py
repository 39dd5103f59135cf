"""Whether a table's first row names its columns."""

import numpy as np
import pandas as pd
import pytest
from data.samples import BARE, LABELS, NUMERIC, X, assert_pets, each_line, labels_of, table
from helpers import normal

from ntklab._util.checks import Refusal

WIDE = normal(30, 3).round(2)
KINDS = ["cat", "dog", "eel"] * 10
PETS = [[*x, kind] for x, kind in zip(WIDE, KINDS, strict=True)]
NUMBERS = normal(30, 4).round(2)
COUNTS = np.random.default_rng(0).integers(0, 5, (30, 3))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pets.csv", BARE),
        ("pets.data", BARE + "\n"),
        ("pets.data", BARE.replace("\n", ",\n")),
        ("pets.txt", BARE.replace(",", "\t")),
        ("pets.txt", each_line(BARE, lambda line: "".join(f"{c:>9}" for c in line.split(",")))),
    ],
    ids=["commas", "blank last line", "trailing commas", "tabs", "aligned"],
)
def test_without_a_header_the_columns_go_by_number(read, name, text):
    assert_pets(examples := read(text, name))
    assert "2 input dimensions (1, 2), target '3'" in examples.description
    assert "no header" in examples.description


@pytest.mark.parametrize("rows", [NUMBERS, np.c_[COUNTS * 25, COUNTS[:, 0]]])
def test_a_table_of_numbers_alone_keeps_its_first_row(read, rows):
    examples = read(table(rows, separator="  "), "numbers.data")
    np.testing.assert_array_equal(np.c_[examples.x, examples.y], rows)


@pytest.mark.parametrize("labels", [KINDS, [1, 2, 3] * 10], ids=["letters", "numbers"])
def test_a_label_that_comes_first_is_asked_for(read, labels):
    text = table([label, *x] for label, x in zip(labels, WIDE, strict=True))
    with pytest.raises(Refusal, match=r"column '1'.*data\.target_column"):
        read(text)
    examples = read(text, target_column=1, classes=True)
    np.testing.assert_array_equal(examples.x, WIDE)
    assert labels_of(examples) == list(map(str, labels))


def test_a_first_column_of_case_numbers_is_refused(read):
    text = table([84000 + i * i, kind, *x] for i, (*x, kind) in enumerate(PETS))
    with pytest.raises(Refusal, match="'1' looks like row numbers or IDs"):
        read(text, target_column=2)
    np.testing.assert_array_equal(read(text, target_column=2, drop=[1]).x, WIDE)


def test_a_first_column_of_names_takes_two_keys(read):
    text = table(([f"P{i}_PET", *row] for i, row in enumerate(PETS)), separator="  ")
    with pytest.raises(Refusal, match=r"data\.header to 1 .* or to 0"):
        read(text)
    with pytest.raises(Refusal, match=r"column '1'.*data\.drop"):
        read(text, header=0)
    np.testing.assert_array_equal(read(text, header=0, drop=[1]).x, WIDE)


@pytest.mark.parametrize("header", [None, "size,coat,kind"])
def test_a_table_of_words_alone(read, header):
    rows = [[["big", "small"][i % 2], "fur" if i < 9 else "none", KINDS[i]] for i in range(30)]
    examples = read(table(rows, header), categorical="*")
    assert examples.x.shape == (30, 4) and labels_of(examples) == KINDS


@pytest.mark.parametrize(
    ("header", "rows", "keys"),
    [
        ("400,410,420,species", PETS, {"target_column": "species"}),
        ("400,415,420,species", PETS, {"target_column": "species"}),
        ("400,410,420,species", PETS, {}),
        ("400.5,412.3,420.1,fat", NUMBERS, {}),
        ("0,1,label", [row[1:] for row in PETS], {}),
        ("0,1,label", [[*x[:2], kind] for x, kind in zip(COUNTS, KINDS, strict=True)], {}),
        ("0,1,2,3", NUMBERS, {}),
    ],
)
def test_numbers_may_be_names(read, header, rows, keys):
    examples = read(table(rows, header), **keys)
    np.testing.assert_array_equal(examples.x, [row[:-1] for row in rows])
    assert f"target {header.split(',')[-1]!r}" in examples.description


@pytest.mark.parametrize(
    ("first", "rows"),
    [
        ("2001,2005,2010,2020", NUMBERS),
        ("400,415,420,species", PETS),
        ("400,410,420,cat", PETS),
        ("1.5,0.5,0.25,fox", PETS),
        ("0,1,2", COUNTS),
    ],
)
def test_a_first_row_that_may_be_either_is_asked_about(read, first, rows):
    with pytest.raises(Refusal, match=r"row 1.*set data\.header to 1 .* or to 0"):
        read(text := table(rows, first))
    assert len(read(text, header=1).x) == 30
    assert len(read(text, header=0, target_column=len(rows[0])).x) == 31


@pytest.mark.parametrize("first", ["1.5x,0.5,2.5", "about 1,0.5,2.5", "inf,0.5,2.5", ",0.5,2.5"])
def test_a_faulty_first_example_is_not_taken_for_a_header(read, first):
    with pytest.raises(Refusal, match="row 1"):
        read(NUMERIC.replace("a,b,kind", first))


def test_a_title_as_wide_as_the_table_is_not_taken_for_a_header(read):
    text = "Pets, 2024\n" + table([row[2:] for row in PETS], "400,species")
    with pytest.raises(Refusal, match=r"row 1.*data\.header"):
        read(text)
    assert labels_of(read(text, header=2)) == KINDS


FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": LABELS})
INDEXED = {
    "to_csv": FRAME.to_csv(),
    "tabs": FRAME.to_csv(sep="\t"),
    "numbers as names": FRAME.set_axis(range(3), axis=1).to_csv(),
    "filtered": FRAME.set_axis(np.arange(12)[::-1] * 3).to_csv(),
    "saved twice": FRAME.reset_index(names="Unnamed: 0.1").to_csv(),
    "Unnamed: 0": FRAME.to_csv(index_label="Unnamed: 0"),
    "id": FRAME.to_csv(index_label="id"),
    "id last": FRAME.assign(id=range(12)).to_csv(index=False),
    "names": FRAME.set_axis([f"p{i}" for i in range(12)]).to_csv(index_label="PetId"),
    "R's write.table": FRAME.to_csv(sep=" ", index_label=False),
}


@pytest.mark.parametrize("form", INDEXED)
def test_an_index_is_left_out_and_named(read, form):
    assert_pets(examples := read(INDEXED[form]))
    assert "Left out as row numbers or IDs: " in examples.description
    assert "(a, b), target 'kind'" in examples.description or form == "numbers as names"


def test_a_space_in_a_name_does_not_move_the_names_of_a_table_with_tabs(read):
    assert_pets(read(FRAME.rename(columns={"a": "a cm"}).to_csv(sep="\t")))


def test_an_index_that_repeats_is_asked_about(read):
    text = FRAME.set_axis([*range(6)] * 2).to_csv()
    with pytest.raises(Refusal, match=r"column 1 has no name.*'Unnamed: 0' in data\.drop"):
        read(text)
    assert_pets(read(text, drop=["Unnamed: 0"]))


def test_names_stay_over_their_columns_when_the_last_is_missing(read):
    text = FRAME.assign(remark="seen").to_csv(index_label="id").replace(",remark", "")
    with pytest.raises(Refusal, match="column 5 has no name"):
        read(text)
    assert_pets(read(text, drop=["Unnamed: 4"]))
