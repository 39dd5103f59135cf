"""The one place where a batch of a model's inputs is counted, sliced and cast.

A batch is an array, or a tree of arrays, with one example for each index of the first axis.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ntklab.data import trees

Inputs = Any


def flattened(x: Any) -> tuple[list[Any], Any]:
    """The arrays of a batch of inputs, and its structure.

    Numbers in nested lists or tuples are one array, and so is a list of examples of one shape. A
    mapping that JAX does not know, such as a tokenizer's batch, becomes a dict.
    """
    shapes = {getattr(row, "shape", None) for row in x} if isinstance(x, list) else {None}
    is_rows = len(shapes) == 1 and None not in shapes

    def is_array(part: Any) -> bool:
        return is_rows or (isinstance(part, list | tuple) and not trees.holds_arrays(part))

    def plain(part: Any) -> Any:
        is_mapping = isinstance(part, Mapping)
        return jax.tree.map(plain, dict(part), is_leaf=is_array) if is_mapping else part

    return jax.tree.flatten(jax.tree.map(plain, x, is_leaf=is_array), is_array)


def count(x: Inputs) -> int:
    """The number of examples."""
    return len(jax.tree.leaves(x)[0])


def take(x: Inputs, rows: Any) -> Inputs:
    """The examples that an array of indices, or a slice, picks."""
    return jax.tree.map(lambda array: array[rows], x)


def first(x: Inputs, size: int) -> Inputs:
    """The first `size` examples, or all if there are fewer."""
    return take(x, slice(size))


def block(x: Inputs, start: int, size: int) -> Inputs:
    """Exactly `size` examples from `start` on. If the batch ends before that, they repeat.

    Blocks of one size can share one compiled program.
    """
    if count(part := take(x, slice(start, start + size))) == size:
        return jax.tree.map(np.asarray, part)
    return jax.tree.map(lambda array: np.resize(array, (size, *array.shape[1:])), part)


def cast(x: Inputs, dtype: Any) -> Inputs:
    """The batch with its floats in this dtype. Whole numbers, such as tokens, stay as they are."""
    others = {np.dtype(np.float32), np.dtype(np.float64)} - {np.dtype(dtype)}
    return jax.tree.map(lambda array: array.astype(dtype) if array.dtype in others else array, x)


def shapes(x: Inputs, size: int) -> Inputs:
    """The shapes and types of a batch of `size` examples like these."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype), x)
