"""NPZ files, and the shape of images."""

import numpy as np
import pytest
from data.samples import CLEAN, LABELS, X, assert_pets, table
from helpers import normal

import ntklab
from ntklab import Data, Task
from ntklab._util.checks import Refusal

IMAGES = (normal(12, 3, 2) * 20 + 100).astype(np.uint8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": X, "y": np.array(LABELS, object)}, "pickled"),
        ({"a": X}, "named x and y"),
        ({"x_train": X, "y_train": LABELS, "x_test": X}, "named x and y"),
        ({"x": X * np.nan, "y": LABELS}, r"nan at index \(0, 0\)"),
        ({"x": X, "y": [1]}, "same number"),
        ({"x": X, "y": [b"\xe9", b"a"] * 6}, "not UTF-8"),
        (CLEAN, "not an NPZ file"),
    ],
)
def test_a_faulty_file_is_refused(read, content, message):
    with pytest.raises(Refusal, match=message):
        read(content, "data.npz")


def test_labels_may_be_bytes(read):
    assert read({"x": X, "y": ["thé".encode(), b"eau"] * 6}).classes == ("eau", "thé")


def test_capitals_do_not_matter_and_other_arrays_are_named(read):
    assert_pets(read({"X": X, "y": LABELS}))
    assert_pets(examples := read({"x": X, "X": -X, "y": LABELS, "x_val": X}))
    assert "the other arrays: X, x_val" in examples.description


@pytest.mark.parametrize("images", [IMAGES, normal(12, 3, 2, 3)], ids=["grey", "colour"])
def test_images_are_held_flat_and_get_their_shape_back(save, images):
    task = ntklab.load_task(Data(save({"x": images, "y": LABELS}), scaling="none"))
    pictures = task.shaped(task.points, as_images=True)
    assert task.x.ndim == 2 and pictures.shape == (12, 3, 2, images[0].size // 6)
    for picture in pictures:
        assert any(np.array_equal(picture.squeeze(), image) for image in images)


def test_a_constant_pixel_comes_back_as_zero_in_its_place(save):
    images = IMAGES.copy()
    images[:, 1, 0] = 9
    task = ntklab.load_task(Data(save({"x": images, "y": LABELS})))
    pictures = task.shaped(task.x, as_images=True)
    assert task.x.shape[1] == 5 and not pictures[:, 1, 0].any()
    np.testing.assert_array_equal(task.shaped(pictures, as_images=False), task.x)


def test_a_tables_rows_are_images_when_their_shape_is_given(read):
    text = table(np.c_[IMAGES.reshape(12, 6), np.arange(12) % 2], "a,b,c,d,e,f,y")
    assert read(text).image is None
    assert read(text, image_shape=[3, 2]).image.shape == (3, 2, 1)
    with pytest.raises(Refusal, match=r"data\.image_shape has 4 pixels.*6 features"):
        read(text, image_shape=[2, 2])


def test_a_task_refuses_parts_that_do_not_fit():
    y = np.arange(12) % 2
    with pytest.raises(Refusal, match=r"images of \(3, 2, 1\), but x_test of \(2, 3, 1\)"):
        Task(IMAGES, y, IMAGES.transpose(0, 2, 1), y)
    with pytest.raises(Refusal, match="one-hot"):
        Task(X, y, X, y, classes=("cat", "dog"))
