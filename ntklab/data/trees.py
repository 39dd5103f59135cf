"""Tools for inputs that are an array, or a tree of dicts, tuples and lists of arrays.

Every array has one example for each index of its first axis. JAX has the same tools for trees, but
reading data does not import JAX.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ntklab._util import checks
from ntklab._util.checks import Refusal

Tree = Any


def _rebuilt(like: Any, parts: list[Any]) -> Any:
    """A list, a tuple or a named tuple of the same class as `like`."""
    return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)


def mapped(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply a function to each array of a tree, and to the matching arrays of the `others`."""
    if isinstance(tree, dict):
        return {key: mapped(function, tree[key], *(each[key] for each in others)) for key in tree}
    if isinstance(tree, tuple | list):
        return _rebuilt(tree, [mapped(function, *each) for each in zip(tree, *others, strict=True)])
    return function(tree, *others)


def leaves(tree: Tree) -> list[np.ndarray]:
    """The arrays of a tree, in order."""
    found: list[np.ndarray] = []
    mapped(found.append, tree)
    return found


def count(tree: Tree) -> int:
    """The number of examples."""
    return len(leaves(tree)[0])


def size_of_example(tree: Tree) -> int:
    """How many numbers one example has."""
    return sum(math.prod(array.shape[1:]) for array in leaves(tree))


def take(tree: Tree, rows: Any) -> Tree:
    """The examples that an array of indices, or a slice, picks."""
    return mapped(lambda array: array[rows], tree)


def concatenated(*trees: Tree) -> Tree:
    """The examples of several trees of the same form, one after another."""
    return mapped(lambda *arrays: np.concatenate(arrays), *trees)


def words(tree: Tree) -> str:
    """The types and shapes of one example, such as `{'tokens': int[16], 'weights': float[16]}`."""

    class Unquoted(str):
        __repr__ = str.__str__

    def of_array(array: np.ndarray) -> str:
        kind = {"b": "bool", "i": "int", "u": "int"}.get(array.dtype.kind, "float")
        return Unquoted(f"{kind}{list(array.shape[1:])}")

    return repr(mapped(of_array, tree))


def holds_arrays(x: Any) -> bool:
    """Whether x is an array or a tree of arrays, and not plain numbers in lists or tuples."""
    if isinstance(x, tuple | list):
        return any(map(holds_arrays, x))
    return isinstance(x, Mapping) or bool(getattr(x, "shape", ()))


def _checked_array(name: str, value: Any) -> np.ndarray:
    try:
        array = checks.unmasked(name, value)
    except ValueError as error:
        if isinstance(error, Refusal):
            raise
        raise Refusal(f"{name} has rows of different lengths; pad them to one length") from None
    if array.dtype.kind not in "biu":
        checks.finite_array(name, array)
    elif array.dtype.itemsize > 4 and array.size and max(array.max(), -int(array.min())) >= 2**31:
        raise Refusal(f"{name} holds whole numbers beyond 32 bits, which JAX cuts; renumber them")
    return array


def _checked_parts(name: str, x: Any) -> Tree:
    if isinstance(x, Mapping):
        return {key: _checked_parts(f"{name}[{key!r}]", x[key]) for key in sorted(x)}
    if isinstance(x, tuple | list) and holds_arrays(x):
        return _rebuilt(x, [_checked_parts(f"{name}[{i}]", part) for i, part in enumerate(x)])
    return _checked_array(name, x)


def checked(name: str, x: Any) -> Tree:
    """`x` as a tree of finite NumPy arrays, which all have the same number of examples."""
    tree = _checked_parts(name, x)
    shapes = [array.shape for array in leaves(tree)]
    if len({shape[:1] for shape in shapes}) != 1 or not (shapes[0] and all(map(all, shapes))):
        raise Refusal(
            f"every array in {name} must have a row for each example, but their shapes are "
            f"{checks.listed(shapes, 5) or 'none'}; stack the examples along the first axis, "
            "padded to one length"
        )
    return tree
