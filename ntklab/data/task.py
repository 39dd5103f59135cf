"""`Task`, which holds training and test examples; and helpers for errors, hashes and seeds.

In shapes, P counts training examples, T test examples, and C outputs.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.data import trees


class Image(NamedTuple):
    """How to turn examples that are held flat back into images."""

    shape: tuple[int, ...]
    """Height, width and channels."""
    kept: Bool[np.ndarray, " pixel"] | None = None
    """Which pixels the flat examples hold, if not all. The others are constant, and so 0."""
    is_declared: bool = False
    """Whether `data.image_shape` gave the shape, so that it is in no doubt."""

    @property
    def may_be_channels_first(self) -> bool:
        """Whether the shape looks like PyTorch's (channels, height, width), such as (3, 8, 8)."""
        return not self.is_declared and self.shape[0] <= 4 < min(self.shape[1:])

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Image | None":
        """The `Image` for examples of this shape; None if they are flat. Grey gets one channel."""
        return cls((*shape, 1) if len(shape) == 2 else tuple(shape)) if len(shape) > 1 else None


@dataclass(frozen=True)
class Form:
    """The types and shapes of one example, in a `Task` with `as_is`, which is not flattened.

    Attributes:
        inputs: The types and shapes of its inputs, in words.
        label_shape: The shape of its labels.
        label_range: The lowest and the highest label, if they are whole numbers.
        are_signs: Whether each label is -1 or 1.
        has_classes: Whether the labels were declared to be classes.
        empty: A batch of no inputs, which has their structure, types and shapes.
    """

    inputs: str
    label_shape: tuple[int, ...]
    label_range: tuple[int, int] | None
    are_signs: bool
    has_classes: bool
    empty: trees.Tree = field(compare=False, repr=False)

    @classmethod
    def of(cls, x: trees.Tree, y: np.ndarray, classes: int = 0) -> "Form":
        """The form of these inputs and labels. `classes` is their number, if that was declared."""
        is_whole = y.dtype.kind in "iu"
        label_range = (int(y.min()), max(int(y.max()), classes - 1)) if is_whole else None
        empty = trees.mapped(lambda array: np.zeros((0, *array.shape[1:]), array.dtype), x)
        are_signs = label_range == (-1, 1) and bool(y.all())
        return cls(trees.words(x), y.shape[1:], label_range, are_signs, classes > 0, empty)


class TaskSizes(NamedTuple):
    """How large a task is: its numbers of training and test examples, features and outputs."""

    train: int
    test: int
    dim: int
    outputs: int = 1
    image_shape: tuple[int, ...] | None = None
    form: Form | None = None
    """For examples that are used as they are. `outputs` then counts one example's labels."""

    def words(self) -> str:
        """The part of a task's description that gives its two sets."""
        return f" Using {self.train} examples for training and {self.test} for testing"


@dataclass(frozen=True, eq=False, repr=False)
class Task(checks.BriefRepr):
    """Training and test examples, used exactly as given.

    Flat labels become one column. Images, of shape (P, height, width) or with channels last, are
    held flat in `x`, and get their shape back for the models that want it.

    With `as_is`, x is any array, or a tree of dicts, tuples and lists of arrays, and reaches the
    model with its types and shapes. The model gives outputs of shape (P, ..., C), and labels that
    are floats have that shape. Labels that are whole numbers are class numbers of shape (P, ...),
    where -1 is ignored; but under squared error only if `classes` names them.

    Attributes:
        x: The training inputs.
        y: Their labels: numbers, or one-hot rows.
        x_test: The test inputs.
        y_test: Their labels.
        classes: The name of each output, if the labels are one-hot classes.
        description: What was read, and what was done to it.
        as_is: Whether inputs and labels keep their types and shapes.

    >>> Task(np.ones((6, 4, 4)), np.arange(6), np.ones((2, 4, 4)), [0, 1]).x.shape
    (6, 16)
    >>> tokens = np.array([[3, 1, 4], [1, 5, 9]])
    >>> Task(tokens, [[1, 4, -1], [5, 9, -1]], tokens, tokens, as_is=True).x.dtype.kind
    'i'
    """

    x: Float[np.ndarray, "P dim"] | trees.Tree
    y: Shaped[np.ndarray, "P ..."]
    x_test: Float[np.ndarray, "T dim"] | trees.Tree
    y_test: Shaped[np.ndarray, "T ..."]
    classes: tuple[str, ...] = ()
    description: str = ""
    image: Image | None = field(default=None, repr=False)
    as_is: bool = False
    form: Form | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if checks.flag("as_is", self.as_is):
            self._check_as_is()
        else:
            self._flatten()

    def _check_as_is(self) -> None:
        """Check the examples, and set `form`.

        A `form` that was passed in describes the whole data set from which this task was drawn, so
        the new range of labels is widened to include its range.
        """
        x, y = checked_pair(self.x, self.y)
        x_test, y_test = checked_pair(self.x_test, self.y_test, "_test")
        check_same_form("the task", (x, y), (x_test, y_test))
        form = Form.of(x, np.concatenate([y, y_test]), len(self.classes))
        if form.label_range and self.form and self.form.label_range:
            both = *form.label_range, *self.form.label_range
            form = replace(form, label_range=(min(both), max(both)), are_signs=self.form.are_signs)
        count = form.label_range[1] + 1 if form.label_range else y.shape[-1]
        if self.classes and len(self.classes) != count:
            raise Refusal(f"the task names {len(self.classes)} classes, but y has {count}")
        vars(self).update(x=x, y=y, x_test=x_test, y_test=y_test, image=None, form=form)

    def _flatten(self) -> None:
        """Check the examples, and make them matrices of floats."""
        for name in "x", "x_test":
            check_is_no_tree(name, getattr(self, name), "pass as_is=True")
        for name in "y", "y_test":
            if np.ndim(getattr(self, name)) > 2:
                raise Refusal(f"{name} has labels at several positions; pass as_is=True")
        object.__setattr__(self, "form", None)
        image, test_image = (Image.of(np.shape(x)[1:]) for x in (self.x, self.x_test))
        if image and test_image and image != test_image:
            raise Refusal(f"x holds images of {image.shape}, but x_test of {test_image.shape}")
        x, x_test = _flat("x", self.x), _flat("x_test", self.x_test)
        y = checks.labels("y", self.y, len(x))
        y_test = checks.labels("y_test", self.y_test, len(x_test))
        vars(self).update(x=x, y=y, x_test=x_test, y_test=y_test, image=image or self.image)
        for name, train, test in ("x", self.x, self.x_test), ("y", self.y, self.y_test):
            if train.shape[1] != test.shape[1]:
                raise Refusal(
                    f"{name} has {train.shape[1]} columns, but {name}_test has {test.shape[1]}"
                )
        if self.classes and len(self.classes) != self.y.shape[1]:
            raise Refusal(
                f"with {len(self.classes)} classes, y must be one-hot rows of that length, not of "
                f"{self.y.shape[1]}"
            )
        if self.image and self.x.shape[1] != np.sum(self._kept):  # x was replaced by other features
            object.__setattr__(self, "image", None)

    @property
    def _kept(self) -> Bool[np.ndarray, " pixel"]:
        """Which pixels of a whole image are among the features."""
        assert self.image
        shape, kept, _ = self.image
        return np.ones(math.prod(shape), bool) if kept is None else kept

    @property
    def sizes(self) -> TaskSizes:
        sizes = len(self.y), len(self.y_test), trees.size_of_example(self.x), self.y[0].size
        return TaskSizes(*sizes, self.image and self.image.shape, self.form)

    @property
    def points(self) -> Float[np.ndarray, "P+T dim"] | trees.Tree:
        """The training inputs, and then the test inputs."""
        return trees.concatenated(self.x, self.x_test)

    def shaped(self, x: Any, as_images: bool) -> Float[np.ndarray, "N ..."] | trees.Tree:
        """Give inputs like this task's the shape that a model takes: flat, or `as_images`."""
        if self.form:
            if trees.words(x := trees.checked("x", x)) != self.form.inputs:
                raise Refusal(f"each input must be {self.form.inputs}, not {trees.words(x)}")
            return trees.mapped(lambda a: a.astype(float) if a.dtype == np.float32 else a, x)
        x = _flat("x", x)
        if self.image and x.shape[1] == len(self._kept) != self.x.shape[1]:
            x = x[:, self._kept]
        if x.shape[1] != self.x.shape[1]:
            raise Refusal(f"the inputs must have {self.x.shape[1]} features, not {x.shape[1]}")
        if not (as_images and self.image):
            return x
        if self.image.kept is not None:
            x, held = np.zeros((len(x), len(self._kept))), x
            x[:, self._kept] = held
        return x.reshape(-1, *self.image.shape)


def check_is_no_tree(name: str, x: Any, remedy: str) -> None:
    """Refuse a dict or a tuple of arrays, where one array is needed."""
    if isinstance(x, Mapping | tuple) and trees.holds_arrays(x):
        raise Refusal(f"{name} is a {type(x).__name__} of arrays, and not one array; {remedy}")


def checked_pair(x: Any, y: Any, suffix: str = "") -> tuple[trees.Tree, np.ndarray]:
    """Inputs and labels that are to be used as they are. Messages add `suffix` to their names."""
    x, y = trees.checked(f"x{suffix}", x), trees.checked(f"y{suffix}", y)
    if not isinstance(y, np.ndarray):
        raise Refusal(f"y{suffix} must be one array, not a {type(y).__name__}; stack its parts")
    if len(y) != trees.count(x):
        raise Refusal(
            f"x{suffix} has {trees.count(x)} examples and y{suffix} has {len(y)}; every array "
            "needs a row for each example. A list of arrays is a tree, so stack any list of rows"
        )
    if y.dtype.kind in "iu":
        return x, y.astype(np.int64)
    return x, y.astype(float).reshape(len(y), *y.shape[1:] or [1])


def check_same_form(source: str, train: tuple[Any, Any], test: tuple[Any, Any]) -> None:
    """Refuse a pair (x, y) for testing whose examples are unlike those for training."""
    for name, one, two in zip("xy", map(trees.words, train), map(trees.words, test), strict=True):
        if one != two:
            raise Refusal(
                f"in {source}, each example of {name} is {one} for training, but {two} for "
                "testing; give both the same types, and pad them to one length"
            )


def _flat(name: str, x: Any) -> Float[np.ndarray, "P dim"]:
    x = checks.unmasked(name, x)
    return checks.matrix(name, x.reshape(len(x), -1) if x.ndim > 2 and x.size else x)


def squared_error(f: Float[np.ndarray, "... P C"], y: Float[np.ndarray, "... P C"]) -> Any:
    """The mean over examples of the squared error, summed over the outputs."""
    return np.mean(np.sum((f - y) ** 2, axis=-1), axis=-1)


def accuracy(f: Float[np.ndarray, "P C"], y: Float[np.ndarray, "P C"]) -> float:
    """The share of examples whose largest output is their class."""
    return float(np.mean(f.argmax(axis=1) == y.argmax(axis=1)))


def root_mean_square(values: np.ndarray) -> float:
    """The typical size of the entries of an array."""
    return float(np.linalg.norm(values) / values.size**0.5)


def hash_arrays(*arrays: np.ndarray) -> str:
    """A SHA-256 hash of the arrays' shapes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def random_stream(base_seed: int, *coordinates: int) -> np.random.Generator:
    """A generator that is independent of the one for any other coordinates."""
    return np.random.default_rng(np.random.SeedSequence(base_seed, spawn_key=coordinates))
