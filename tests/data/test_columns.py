"""Which columns are features, which is the target, and what its labels mean."""

import unicodedata

import numpy as np
import pytest
from data.samples import BARE, CLEAN, LABELS, NUMERIC, X, assert_pets, labels_of, table

from ntklab._util.checks import Refusal

COATS = ["short", "long", "wiry"] * 4


def with_column(name, values):
    return table(zip(values, BARE.splitlines(), strict=True), f"{name},a,b,kind")


def test_the_target_is_picked_by_name(read):
    with pytest.raises(Refusal, match=r"column 'kind'.*set data\.target_column"):
        read(CLEAN, target_column="a")
    examples = read("\ufeff" + NUMERIC, target_column="a")
    np.testing.assert_array_equal(examples.y[:, 0], X[:, 0])


@pytest.mark.parametrize("key", ["target_column", "drop", "categorical"])
def test_an_unknown_column_is_refused_with_the_known_ones(read, key):
    with pytest.raises(Refusal, match=rf"no column 'y'; set data\.{key} to one of a, b, kind"):
        read(NUMERIC, **{key: "y"})


@pytest.mark.parametrize("name", ["label", "shown"])
def test_a_label_before_its_pixels_is_not_passed_over(read, name):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16))
    header = ",".join([name, *(f"pixel{i}" for i in range(1, 17))])
    text = table(np.c_[np.arange(12) % 3, pixels], header)
    with pytest.raises(Refusal, match=rf"'{name}' looks like the target.*data\.target_column"):
        read(text)
    np.testing.assert_array_equal(read(text, target_column=name).x, pixels)


def test_a_first_column_that_may_be_the_target_is_refused(read):
    with pytest.raises(Refusal, match="'y' looks like the target"):
        read(NUMERIC.replace("a,b", "y,b"))


def test_an_empty_last_column_leaves_the_target_to_the_user(read):
    text = "a,b,kind,remark\n" + BARE.replace("\n", ",\n")
    with pytest.raises(Refusal, match=r"'remark', is empty; set data\.target_column"):
        read(text)
    assert_pets(read(text, target_column="kind"))


@pytest.mark.parametrize("name", ["price_index", "NO", "grid"])
def test_whole_numbers_under_an_ordinary_name_are_a_feature(read, name):
    assert read(with_column(name, np.arange(12) ** 2)).x.shape == (12, 3)


@pytest.mark.parametrize(("name", "period"), [("case", 24), ("owner_id", 5)])
def test_a_feature_that_may_be_an_id_is_refused(read, name, period):
    rows = [[i % period, row] for i, row in enumerate(BARE.splitlines() * 2)]
    with pytest.raises(Refusal, match=f"'{name}' looks like row numbers"):
        read(table(rows, f"{name},a,b,kind"))


def test_the_description_counts_the_classes_and_names_what_was_left_out(read):
    rows = [[i, 7, "seen", row] for i, row in enumerate(BARE.splitlines())]
    said = read(table(rows, "id,legs,remark,a,b,kind"), drop=["remark"], skip_rows=[2]).description
    assert "11 rows, 2 input dimensions (a, b)" in said and "2 classes (cat: 5, dog: 6)" in said
    for part in ("data.drop: remark", "IDs: id", "constant: legs", "data.skip_rows: rows 2"):
        assert part in said


@pytest.mark.parametrize("asked", [["coat"], ["*"]])
def test_categories_become_one_hot_columns_when_asked(read, asked):
    with pytest.raises(Refusal, match=r"column 'coat'.*data\.categorical"):
        read(text := with_column("coat", COATS))
    examples = read(text, categorical=asked)
    np.testing.assert_array_equal(examples.x, np.c_[np.eye(3)[[1, 0, 2] * 4], X])
    assert "(coat=long, coat=short, coat=wiry, a, b)" in examples.description


def test_numbers_are_categories_only_by_name_and_however_they_are_written(read):
    text = with_column("ward", ["2", "10", "2.0"] * 4)
    assert read(text, categorical=["*"]).x.shape == (12, 3)
    assert "(ward=2, ward=10, a, b)" in read(text, categorical=["ward"]).description


def test_a_typo_does_not_make_a_column_of_numbers_categorical(read):
    with pytest.raises(Refusal, match=r"row 4, column 'b'.*not a number"):
        read(CLEAN.replace(f"{X[2, 1]},", "O.5,"), categorical=["*"])


def test_the_categories_have_a_limit(read):
    with pytest.raises(Refusal, match=r"1001 different values.*limit.*1000"):
        read(table([[f"w{i}", i % 2] for i in range(1001)], "word,y"), categorical=["word"])


def test_whole_numbers_are_classes_only_when_declared(read):
    text = CLEAN.replace("cat", "10").replace("dog", "2")
    assert "set data.classes" in read(text).description and not read(text).classes
    assert read(text, classes=True).classes == ("2", "10")


@pytest.mark.parametrize("mark", ["?", "-", "N.A.", r"\N", "#NV"])
def test_a_missing_label_is_refused(read, mark):
    with pytest.raises(Refusal, match=r"row 8, column 'kind'.*missing"):
        read(text := CLEAN.replace("dog", mark, 1))
    assert len(read(text, skip_rows=[8]).x) == 11


def test_a_label_that_may_be_missing_gets_a_note(read):
    assert "'None' is taken as a class" in read(CLEAN.replace("dog", "None", 1)).notes[0]


def test_a_missing_label_in_an_array_is_refused(read):
    with pytest.raises(Refusal, match=r"'N\.A\.' at index 0, which marks a missing value"):
        read({"x": X, "y": ["N.A.", *LABELS[1:]]})


def test_minus_beside_plus_is_a_class(read):
    examples = read(CLEAN.replace("cat", "+").replace("dog", "-"))
    assert examples.classes == ("+", "-") and not examples.notes


@pytest.mark.parametrize("twin", ["Cat", "cat.", "ｃａｔ"])
def test_a_second_spelling_of_a_label_is_refused(read, twin):
    with pytest.raises(Refusal, match=r"row 8.*spell each class one way"):
        read(CLEAN.replace("dog", twin, 1))


def test_labels_that_look_the_same_are_one_class(read):
    text = CLEAN.replace("dog", "bichon\u00a0frise\u0301", 2).replace("dog", "bichon  frisé", 1)
    assert read(text.replace("dog", "bichon frisé")).classes == ("bichon frisé", "cat")
    y = ["thé", unicodedata.normalize("NFD", "thé"), "eau"] * 4
    assert labels_of(read({"x": X, "y": y})) == ["thé", "thé", "eau"] * 4
