import numpy as np
import pytest
from helpers import normal

import ntklab
from ntklab import Data
from ntklab.data.sources import read_examples

X = normal(12, 2).round(3)
LABELS = ["cat"] * 6 + ["dog"] * 6
ROWS = [f"{a},{b},{label}" for (a, b), label in zip(X, LABELS, strict=True)]
CLEAN = "\n".join(["a,b,kind", *ROWS]) + "\n"
NUMERIC = CLEAN.replace("cat", "1.5").replace("dog", "2.5")


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


@pytest.fixture
def read(tmp_path):
    def call(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(Data(tmp_path / name, **options))

    return call


FORMS = {
    "clean": CLEAN,
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": "\n\n" + CLEAN.replace("dog\n", "dog\n\n,,\n  \n"),
    "no last newline": CLEAN.strip(),
    "quotes": each_line(CLEAN, lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "trailing commas": each_line(CLEAN, lambda line: line + ",,"),
    "constant column": each_line(CLEAN, lambda line: "7," + line).replace("7,a", "c,a"),
    "commas in a name": CLEAN.replace(",", ";").replace("a;b", "a, in cm;b, in kg"),
    "semicolon in a name": CLEAN.replace("a,b", "a;cm,b"),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_read_as_the_clean_file(read, form):
    examples = read(FORMS[form])
    np.testing.assert_array_equal(examples.x, X)
    assert [examples.classes[i] for i in examples.y.argmax(1)] == LABELS
    assert "12 rows, 2 features" in examples.description and "'kind'" in examples.description


REFUSED = {
    "empty cell": (CLEAN.replace(f"{X[2, 1]},", ","), "row 4, column 'b'.*missing"),
    "after a blank row": ("\n" + CLEAN.replace(f"{X[2, 1]},", "NA,"), "row 5, column 'b'.*missing"),
    "missing label": (CLEAN.replace("dog", "?", 1), "row 8, column 'kind'.*missing"),
    "short row": (CLEAN.replace(",dog", "", 1), "row 8, column 'kind'.*missing"),
    "long row": (CLEAN.replace(",dog", ",dog,3", 1), "column 4 has no name.*row 8"),
    "word": (CLEAN.replace(f"{X[0, 0]},", "tall,"), "row 2, column 'a'.*not a number"),
    "infinity": (CLEAN.replace(f"{X[0, 0]},", "inf,"), "row 2, column 'a'.*not finite"),
    "typo in a target": (
        NUMERIC.replace("2.5\n", "2.5x\n", 1),
        "row 8, column 'kind'.*not a number",
    ),
    "title": ("Pets, 2024\n" + CLEAN, "title|no header"),
    "one-word title": ("Pets\n\n" + CLEAN, "row 1.*title"),
    "padded title": ("Pets,,\n" + CLEAN, "row 1.*title"),
    "units row": (CLEAN.replace("kind\n", "kind\ncm,kg,name\n"), "row 2, column 'a'"),
    "totals row": (NUMERIC + "Total,3,4\n", "row 14, column 'a'"),
    "decimal commas": (
        NUMERIC.replace(",", ";").replace(".", ","),
        "row 2, column 'a'.*decimal comma",
    ),
    "decimal commas in the target": (
        CLEAN.replace("cat", '"1,5"').replace("dog", '"2,5"'),
        "decimal comma",
    ),
    "prices": (CLEAN.replace("cat", "$1").replace("dog", "$2"), "row 2, column 'kind'"),
    "no header": ("\n".join(ROWS), "no header"),
    "no header, all numbers": (NUMERIC.partition("\n")[2], "no header"),
    "row numbers": (each_line(CLEAN, lambda line: "1," + line)[1:], "column 1 has no name"),
    "repeated name": (CLEAN.replace("a,b", "a,a"), "named 'a'"),
    "capitals": (CLEAN.replace("dog", "Cat", 1), "row 8.*capitals"),
    "few rows": ("\n".join(CLEAN.splitlines()[:3]), "too few rows"),
    "empty": ("", "too few rows"),
    "spaces only": (CLEAN.replace(",", " "), "single column"),
    "open quote": (CLEAN.replace("cat", '"cat', 1), "quotes"),
    "UTF-16": (CLEAN.encode("utf-16"), "UTF-8"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_what_is_ambiguous_is_refused_with_its_cause(read, form):
    content, message = REFUSED[form]
    with pytest.raises(ValueError, match=message):
        read(content)


def test_labels_that_look_the_same_are_one_class(read):
    text = CLEAN.replace("dog", "bichon\u00a0frise\u0301", 2).replace("dog", "bichon  frisé", 1)
    assert read(text.replace("dog", "bichon frisé")).classes == ("bichon frisé", "cat")


def test_the_target_is_picked_by_name(read):
    with pytest.raises(ValueError, match=r"column 'kind'.*set data\.target_column"):
        read(CLEAN, target_column="a")
    examples = read("\ufeff" + NUMERIC, target_column="a")
    np.testing.assert_array_equal(examples.y[:, 0], X[:, 0])
    with pytest.raises(ValueError, match="one of a, b, kind"):
        read(NUMERIC, target_column="y")


def test_whole_numbers_are_classes_only_when_declared(read):
    text = CLEAN.replace("cat", "10").replace("dog", "2")
    assert "set data.classes" in read(text).description and not read(text).classes
    assert read(text, classes=True).classes == ("2", "10")


def test_npz_images_are_flattened_and_pickles_refused(tmp_path):
    path, images = tmp_path / "data.npz", (normal(12, 3, 2) * 20 + 100).astype(np.uint8)
    np.savez(path, x=images, y=LABELS)
    np.testing.assert_array_equal(read_examples(Data(path)).x, images.reshape(12, 6))
    bad = {"pickled": {"x": images, "y": np.array(LABELS, object)}, "named x and y": {"a": images}}
    bad |= {
        r"nan at index \(0, 0\)": {"x": X * np.nan, "y": LABELS},
        "same number": {"x": X, "y": [1]},
    }
    for message, arrays in bad.items():
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            read_examples(Data(path))


def test_the_split_is_shuffled_and_standardized_on_the_training_rows(tmp_path):
    np.savez(tmp_path / "sorted.npz", x=5 + 3 * normal(200, 4), y=np.repeat(["a", "b"], 100))
    task = ntklab.load_task(Data(tmp_path / "sorted.npz", train=100, test=100))
    assert 0.35 < task.y[:, 0].mean() < 0.65 and len(np.unique(task.points, axis=0)) == 200
    np.testing.assert_allclose([task.x.mean(0), task.x.std(0) - 1], 0, atol=1e-12)
    assert abs(task.x_test.mean(0)).min() > 1e-4


def test_digits_and_the_sphere():
    digits = ntklab.load_task(Data("digits"))
    assert digits.y.shape == (64, 10) and (digits.y.sum(1) == 1).all()
    np.testing.assert_allclose([abs(digits.x.mean(0)).max(), digits.x.var()], [0, 1], atol=1e-12)
    clean, noisy = (ntklab.load_task(Data(train=4000, noise_var=v)) for v in (0, 0.25))
    np.testing.assert_allclose(np.sum(clean.points**2, axis=1), 8)
    assert np.var(noisy.y - clean.y) == pytest.approx(0.25, rel=0.1)
    np.testing.assert_array_equal(noisy.y_test, clean.y_test)
