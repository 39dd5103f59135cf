"""From a `Data` config to examples."""

import hashlib
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ntklab.checks import Refusal
from ntklab.data import readers, splitting
from ntklab.data.examples import Examples, from_rows, in_test_set, joined
from ntklab.data.options import Data
from ntklab.data.task import Task

Given = tuple[Any, Any] | Task
"""Data that is passed in from Python: arrays (x, y), or a task with its own test set."""

DEFAULT_DIMS = (Data.dim, 10)  # of a sweep and of a curve


def source_name(given: Any) -> str:
    """What a run records as the source of data that is passed in."""
    if not isinstance(given, Task) and not (isinstance(given, tuple | list) and len(given) == 2):
        raise Refusal("data must be a pair of arrays, (x, y), or a ntklab.Task")
    return readers.TASK if isinstance(given, Task) else readers.ARRAYS


def _of_task(task: Task) -> Examples:
    """A task is used exactly as it is given, even if it tests on some of its training rows."""
    x, y, tests = task.points, np.concatenate([task.y, task.y_test]), len(task.x_test)
    notes: tuple[str, ...] = ()
    if count := in_test_set(x, tests).sum():
        notes = (
            f"{count} training rows of this task are also test rows, so its test error is in part "
            "a training error.",
        )
    said = task.description or "A task from Python."
    return Examples(x, y, task.classes, said, task.image, tests, notes)


def _with_base_names(examples: Examples, data: Data) -> Examples:
    """A run stores the description and the notes, and its report shows them to others."""
    said = [examples.description, *examples.notes]
    for path in sorted(readers.files_of(data), key=lambda path: -len(str(path))):
        said = [text.replace(str(path), path.name) for text in said]
    return replace(examples, description=said[0], notes=tuple(said[1:]))


def read_examples(data: Data, given: Given | None = None) -> Examples | None:
    """All rows of the source, or of what is `given` in its place. None for the sphere."""
    name = data.source if given is None else source_name(given)
    for key in fields(Data):
        if (
            key.name not in (*readers.keys_of(name), "dim")
            and getattr(data, key.name) != key.default
        ):
            raise Refusal(f"data.{key.name} does not apply to this source ({name}); remove it")
    if isinstance(given, Task):
        examples = _of_task(given)
    elif given is not None:
        examples = from_rows(joined("the arrays", given), data)
    elif read := readers.source_of(name).read:
        examples = _with_base_names(from_rows(read(data), data), data)
    else:
        return None
    if data.flip and not examples.classes:
        raise Refusal("data.flip needs classes; for a regression target, use data.noise_var")
    if examples.repeats and not examples.own_test:
        said = (
            f" {examples.repeats} rows repeat another's features, and stay on its side of a split."
        )
        examples = replace(examples, description=examples.description + said)
    if data.dim not in DEFAULT_DIMS:
        ignored = "data.dim is ignored: it belongs to the sphere, and these data have their own."
        examples = replace(examples, notes=(*examples.notes, ignored))
    return examples


def sizes(data: Data, examples: Examples | None) -> tuple[int, int]:
    """The numbers of training and test examples, with the defaults that suit the source."""
    if examples is None:
        return data.train or 16, data.test or 128
    rows, usual = examples.pool, {"digits": 64, readers.TASK: examples.pool}.get(data.source, 256)
    if examples.own_test:
        return data.train or min(usual, rows), data.test or examples.own_test
    test = data.test or min(128, max(rows - data.train if data.train else rows // 5, 1))
    most = min(usual, rows - test, splitting.most_to_train_on(examples.groups))
    return data.train or max(most, 1), test


def scaling(data: Data) -> str:
    """How the features of a finite source are standardized."""
    usual = dict.fromkeys(["digits", *readers.OPENML_IMAGES], "shared") | {readers.TASK: "none"}
    return data.scaling or usual.get(data.source, "feature")


def fingerprint(*arrays: np.ndarray) -> str:
    """A SHA-256 hash of the arrays' shapes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
