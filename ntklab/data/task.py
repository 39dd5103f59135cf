"""Examples to train on and to test on."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ntklab import checks
from ntklab.checks import Refusal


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


class TaskSizes(NamedTuple):
    """How large a task is: its numbers of training and test examples, features and outputs."""

    train: int
    test: int
    dim: int
    outputs: int = 1
    image_shape: tuple[int, ...] | None = None

    def words(self) -> str:
        """The part of a task's description that gives its two sets."""
        return f" Using {self.train} examples for training and {self.test} for testing"


@dataclass(frozen=True, eq=False, repr=False)
class Task(checks.BriefRepr):
    """Training and test examples, used exactly as given.

    Flat labels become one column. Images, of shape (P, height, width) or with channels last, are
    held flat in `x`, and get their shape back for the models that want it.

    Attributes:
        x: The training inputs.
        y: Their labels: numbers, or one-hot rows.
        x_test: The test inputs.
        y_test: Their labels.
        classes: The name of each output, if the labels are one-hot classes.
        description: What was read, and what was done to it.

    >>> Task(np.ones((6, 4, 4)), np.arange(6), np.ones((2, 4, 4)), [0, 1]).x.shape
    (6, 16)
    """

    x: Float[np.ndarray, "P dim"]
    y: Float[np.ndarray, "P outputs"]
    x_test: Float[np.ndarray, "T dim"]
    y_test: Float[np.ndarray, "T outputs"]
    classes: tuple[str, ...] = ()
    description: str = ""
    image: Image | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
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
        image_shape = self.image and self.image.shape
        train, dim = self.x.shape
        return TaskSizes(train, len(self.x_test), dim, self.y.shape[1], image_shape)

    @property
    def points(self) -> Float[np.ndarray, "P+T dim"]:
        """The training inputs, and then the test inputs."""
        return np.concatenate([self.x, self.x_test])

    def shaped(self, x: Any, as_images: bool) -> Float[np.ndarray, "N ..."]:
        """Give inputs like this task's the shape that a model takes: flat, or `as_images`."""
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
