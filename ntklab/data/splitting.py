"""The one way in which rows are divided into a training and a test set, and standardized."""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ntklab.data import trees


def groups_of(x: trees.Tree) -> Int[np.ndarray, " M"]:
    """A number for each example, which identical ones share: 0, 1, … in order of appearance."""
    numbers: dict[bytes, int] = {}

    def digest(*parts: np.ndarray) -> bytes:
        # Adding zero turns -0.0 into 0.0. A digest keeps no second copy of the data.
        return blake2b(b"".join((part + 0.0).tobytes() for part in parts), digest_size=16).digest()

    digests = map(digest, *trees.leaves(x))
    return np.fromiter((numbers.setdefault(key, len(numbers)) for key in digests), int)


def most_to_train_on(groups: Int[np.ndarray, " M"]) -> int:
    """The largest training set that is sure to leave a whole group of rows to test on."""
    return len(groups) - int(np.bincount(groups).max())


def shuffled(groups: Int[np.ndarray, " M"], rng: np.random.Generator) -> Int[np.ndarray, " M"]:
    """The rows in a random order, in which each is followed by its copies."""
    place_of_group = np.argsort(rng.permutation(groups.max() + 1))
    return np.argsort(place_of_group[groups], kind="stable")


def divide(
    groups: Int[np.ndarray, " M"], rng: np.random.Generator, train: int
) -> tuple[Int[np.ndarray, " P"], Int[np.ndarray, " T"]]:
    """Split the rows at random, and return the indices (training rows, remaining rows).

    There are `train` training rows. The remaining rows are in a random order, and leave out any
    copy of a training row. `groups` is what `groups_of` gives.
    """
    chosen, rest = np.split(shuffled(groups, rng), [train])
    return chosen, rest[~np.isin(groups[rest], groups[chosen[-1:]])]


class Standardization(NamedTuple):
    """A standardization, (values - mean) / deviation, that was fitted to some training rows."""

    mean: Float[np.ndarray, " column"]
    deviation: Float[np.ndarray, " #column"]
    """The standard deviation of each column, or one for all. It is infinite for a column that is
    constant on those rows, so that the column becomes zero: they say nothing about its effect."""

    @classmethod
    def of(cls, rows: Float[np.ndarray, "P column"], shared: bool) -> "Standardization":
        """Fit to these rows: a deviation for each column, or one that is `shared` by all."""
        varies, variance = (rows != rows[0]).any(axis=0), rows.var(axis=0)
        if shared:
            deviation = np.sqrt(variance.mean(keepdims=True)) if varies.any() else np.ones(1)
        else:
            deviation = np.where(varies, np.sqrt(variance), np.inf)
        return cls(rows.mean(axis=0), deviation)

    def __call__(self, values: Float[np.ndarray, "N column"]) -> Float[np.ndarray, "N column"]:
        centred = values - self.mean
        centred /= self.deviation
        return centred
