"""Stored runs hash their data, so a file that was read before must give the same bits."""

import numpy as np
import pytest
from data.samples import CLEAN, table

import ntklab
from ntklab import Data
from ntklab.data.sources import read_examples
from ntklab.data.task import hash_arrays

RNG = np.random.default_rng(0)
FLOATS = RNG.uniform(-1, 1, (40, 4)) * [1, 1e-9, 1e12, 3]
IMAGES = RNG.integers(0, 256, (40, 3, 2), np.uint8) * np.array([1, 0], np.uint8)
FILES = {
    "text labels": (CLEAN, {}),
    "many digits": (table([[f"{v:.22e}" for v in x] for x in FLOATS], "a;b;c;y", ";"), {}),
    "minus zero": (
        table([[f"{v:.0f}" for v in x] for x in FLOATS], "a,b,c,y"),
        {"scaling": "none"},
    ),
    "numbers as names": (table(FLOATS, "y\t400\t415\t420", "\t"), {"target_column": "y"}),
    "images": ({"x": IMAGES, "y": np.arange(40) % 3}, {"classes": True, "scaling": "shared"}),
    "float32": ({"x": FLOATS[:, :2].astype(np.float32), "y": FLOATS[:, 2:]}, {}),
}
HASHES = {
    "text labels": ("3d888eb8f293", "6d4d18d3a18b"),
    "many digits": ("aedd1f330d8b", "4a89d5337f1d"),
    "minus zero": ("c8f0f4f978dd", "cfc8eeea093a"),
    "numbers as names": ("b30bb5134d2c", "8af55afa04b4"),
    "images": ("f748bbc7b41c", "c12530761567"),
    "float32": ("fb71a1b83259", "3bda3ccbb5f1"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_examples_and_the_task_are_those_of_the_first_release(save, name):
    content, keys = FILES[name]
    data = Data(save(content), **keys)
    examples, task = read_examples(data), ntklab.load_task(data, base_seed=3)
    hashes = hash_arrays(examples.x, examples.y), hash_arrays(task.points, task.y, task.y_test)
    assert tuple(digest[:12] for digest in hashes) == HASHES[name]
