"""The text of a table: its ordinary forms, the keys that parse it, and what is refused."""

import numpy as np
import pytest
from data.samples import BARE, CLEAN, LABELS, NUMERIC, X, assert_pets, each_line, table

from ntklab import Data
from ntklab._util.checks import Refusal
from ntklab.data.sources import population_of, read_examples

SEMICOLONS = CLEAN.replace(",", ";")
FORMS = {
    "clean": CLEAN,
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "blanks": CLEAN.replace(",", "   "),
    "tabs that align": CLEAN.replace(",", "\t").replace("\tdog", "\t\tdog"),
    "spaces around cells": CLEAN.replace(",", " , "),
    "blank rows": "\n\n" + CLEAN.replace("dog\n", "dog\n\n,,\n  \n"),
    "no last newline": CLEAN.strip(),
    "quotes": each_line(CLEAN, lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "trailing commas": each_line(CLEAN, lambda line: line + ",,"),
    "trailing commas, saved again by pandas": "a,b,kind,Unnamed: 3\n" + BARE.replace("\n", ",\n"),
    "constant column": each_line(CLEAN, lambda line: "7," + line).replace("7,a", "c,a"),
    "commas in a name": SEMICOLONS.replace("a;b", "a, in cm;b, in kg"),
    "semicolon in a name": CLEAN.replace("a,b", "a;cm,b"),
    "a name of two lines": CLEAN.replace("a,b", '"a\n(cm)",b'),
    "numpy.savetxt": "# " + CLEAN.replace(",", " "),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_read_as_the_clean_file(read, form):
    assert_pets(examples := read(FORMS[form]))
    assert (
        "12 rows, 2 input dimensions (a" in examples.description
        and "'kind'" in examples.description
    )
    assert not examples.notes


WITH_A_KEY = {
    "title": ("Pets, 2024\n" + CLEAN, "data.header", {"header": 2}),
    "one-word title": ("Pets\n\n" + CLEAN, "row 1.*title.*data.header to 3", {"header": 3}),
    "padded title": ("Pets,,\n" + CLEAN, "row 1.*title.*data.header to 2", {"header": 2}),
    "title, no header": ("Pets\n" + BARE, "title.*data.skip_rows", {"skip_rows": [1]}),
    "units": (CLEAN.replace("kind\n", "kind\ncm,kg,\n"), "row 2.*skip_rows", {"skip_rows": [2]}),
    "totals": (CLEAN + "Total,3,\n", "row 14, column 'a'.*skip_rows", {"skip_rows": [14]}),
    "decimal commas": (SEMICOLONS.replace(".", ","), "row 2.*data.decimal", {"decimal": ","}),
    "quoted decimal commas": (
        each_line(SEMICOLONS.replace(".", ","), lambda line: f'"{line}"'.replace(";", '","')),
        "row 2.*data.decimal",
        {"decimal": ","},
    ),
    "bars": (CLEAN.replace(",", "|"), "single column.*data.separator", {"separator": "|"}),
    "blanks, then a tab": (
        each_line(CLEAN, lambda line: line.replace(",", "  ", 1).replace(",", "\t")),
        "row 2.*data.separator",
        {"separator": "space"},
    ),
    "UTF-16": (CLEAN.encode("utf-16"), "data.encoding", {"encoding": "utf-16"}),
    "Windows": (CLEAN.replace("b,", "µ,").encode("cp1252"), "encoding", {"encoding": "cp1252"}),
}


@pytest.mark.parametrize("form", WITH_A_KEY)
def test_a_refusal_names_the_key_that_gives_the_clean_numbers(read, form):
    content, message, keys = WITH_A_KEY[form]
    with pytest.raises(Refusal, match=message):
        read(content)
    assert_pets(read(content, **keys))


def test_a_spreadsheets_export_is_read_after_both_of_its_keys(read):
    text = "Pets, by weight;;\r\n;;\r\n" + SEMICOLONS.replace(".", ",").replace("\n", "\r\n")
    with pytest.raises(Refusal, match=r"set data\.header to 3"):
        read(text)
    with pytest.raises(Refusal, match=r"row 4.*set data\.decimal"):
        read(text, header=3)
    assert_pets(read(text, header=3, decimal=","))


REFUSED = {
    "empty cell": (CLEAN.replace(f"{X[2, 1]},", ","), "row 4, column 'b'.*missing"),
    "after a blank row": ("\n" + CLEAN.replace(f"{X[2, 1]},", "NA,"), "row 5, column 'b'.*missing"),
    "short row": (CLEAN.replace(",dog", "", 1), "row 8, column 'kind'.*missing"),
    "long row": (CLEAN.replace(",dog", ",dog,3", 1), "column 4 has no name.*row 8"),
    "word": (CLEAN.replace(f"{X[0, 0]},", "tall,"), "row 2, column 'a'.*not a number"),
    "infinity": (CLEAN.replace(f"{X[0, 0]},", "inf,"), "row 2, column 'a'.*not finite"),
    "typo in a target": (NUMERIC.replace("2.5\n", "2.5x\n", 1), "row 8, column 'kind'.*not a num"),
    "decimal commas in the target": (
        CLEAN.replace("cat", '"1,5"').replace("dog", '"2,5"'),
        "decimal comma",
    ),
    "prices": (CLEAN.replace("cat", "$1").replace("dog", "$2"), "row 2, column 'kind'"),
    "repeated name": (CLEAN.replace("a,b", "a,a"), "named 'a'"),
    "two files in one": (CLEAN + CLEAN, "'a' is not a number"),
    "few rows": ("\n".join(CLEAN.splitlines()[:3]), "too few rows"),
    "empty": ("", "too few rows"),
    "a quote that never ends": (CLEAN.replace("dog", '"dog', 1), "quote in row 8"),
    "a quote that ends below": (
        CLEAN.replace("cat", '"cat', 1).replace("dog", '"dog"', 1),
        "quote in row 2",
    ),
    "a quote in the header": (
        CLEAN.replace("kind", '"kind').replace("cat", '"cat"', 1),
        "quote in row 1",
    ),
}


@pytest.mark.parametrize("form", REFUSED)
def test_what_is_wrong_is_refused_with_its_place(read, form):
    content, message = REFUSED[form]
    with pytest.raises(Refusal, match=message):
        read(content)


def test_a_stray_quote_in_a_skipped_row_does_not_swallow_the_next(read):
    with pytest.raises(Refusal, match="quote in row 2"):
        read(CLEAN.replace("cat", '"cat', 2), skip_rows=[2])


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize("row", [0, 350])
def test_a_point_that_may_group_thousands_is_ambiguous(read, separator, row):
    rows = [["1.234" if i == row else 987 - i, i % 7, LABELS[i % 12]] for i in range(360)]
    text = table(rows, separator.join(["n", "m", "kind"]), separator)
    with pytest.raises(Refusal, match=rf"row {row + 2}, column 'n'.*ambiguous; set data\.decimal"):
        read(text)
    assert read(text, decimal=",").x[row, 0] == 1234
    assert read(text, decimal=".").x[row, 0] == 1.234


def test_thousands_beside_decimal_commas(read):
    text = table([["1.234", "0,5", "cat"], ["987", "1.000,25", "dog"]] * 3, "n;m;kind", ";")
    with pytest.raises(Refusal, match=r"data\.decimal"):
        read(text)
    np.testing.assert_array_equal(read(text, decimal=",").x[:2], [[1234, 0.5], [987, 1000.25]])
    with pytest.raises(Refusal, match=r"'9\.87' is not a number with the decimal mark ','"):
        read(text.replace("987", "9.87"), decimal=",")


def test_text_far_down_a_long_column_changes_no_number_above_it(read):
    rows = [["1,234", "2", "cat"], ["5,5", "3", "dog"]] * 8500 + [["1.000,5", "4", "dog"]]
    x = read(table(rows, "n;m;kind" + ";" * 30, ";"), decimal=",").x  # pandas reads it in chunks
    assert set(x[:-1, 0]) == {1.234, 5.5} and x[-1, 0] == 1000.5


def test_commas_group_thousands_once_the_decimal_mark_is_a_point(read):
    text = table([['"1,234"', "cat"], ['"1,000,000.5"', "dog"]] * 3, "n,kind")
    with pytest.raises(Refusal, match=r"data\.decimal"):
        read(text)
    assert list(read(text, decimal=".").x[:2, 0]) == [1234, 1000000.5]


@pytest.mark.parametrize(
    "keys",
    [
        *({"separator": mark} for mark in ("\n", '"', "§", ";;", "5")),
        *({"encoding": name} for name in ("latin-99", "hex")),
        {"decimal": ";"},
        {"header": -1},
        {"skip_rows": [0]},
    ],
)
def test_a_bad_value_of_a_key_is_refused_by_name(keys):
    with pytest.raises(Refusal, match=f"data.{next(iter(keys))}"):
        Data("data.csv", **keys)


def test_a_key_that_does_nothing_is_refused_or_said_to_be_ignored(save):
    assert "data.dim is ignored" in population_of(Data(save(CLEAN), dim=5), 0).notes[0].text
    with pytest.raises(Refusal, match=r"data\.header does not apply"):
        population_of(Data(save({"x": X, "y": LABELS}), header=1), 0)


def test_an_unknown_source_is_refused(tmp_path):
    with pytest.raises(Refusal, match="there is no file"):
        read_examples(Data(tmp_path / "absent.csv"))
    with pytest.raises(Refusal, match=r"\.data.*openml:NAME"):
        read_examples(Data("book.json"))
