"""Checks of users' values. One check serves Python, config files and flags, with one message."""

import math
import numbers
import reprlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

T = TypeVar("T")


class NTKLabWarning(UserWarning):
    """A result was computed, but it may not mean what it seems to."""


def caution(message: str) -> None:
    """Warn the caller of the public function that calls this."""
    warnings.warn(message, NTKLabWarning, stacklevel=3)


def whole(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def seed(name: str, value: Any) -> int:
    """Return `value` as an int, if it fits in a random key's 32 bits."""
    if whole(name, value, 0) >= 2**32:
        raise ValueError(f"{name} must be below 2**32, not {value!r}")
    return int(value)


def _real(name: str, value: Any, allowed: Callable[[float], bool], kind: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and allowed(value)):
        raise ValueError(f"{name} must be {kind}, not {value!r}")
    if abs(value) > 1e100:  # its square must not overflow
        raise ValueError(f"{name} must be below 1e100, not {value!r}")
    return float(value)


positive = partial(_real, allowed=lambda v: v > 1e-100, kind="a finite number above 0")
non_negative = partial(_real, allowed=lambda v: v >= 0, kind="a finite number of at least 0")
fraction = partial(_real, allowed=lambda v: 0 <= v < 1, kind="a number from 0 to below 1")


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    """Return `value`, if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, not {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value`, if it is true or false."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def text(name: str, value: Any) -> str:
    """Return `value`, if it is a string that is not empty."""
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be text that is not empty, not {value!r}")
    return value


def instance(name: str, value: Any, kind: type[T]) -> T:
    """Return `value`, if it is of ntklab's class `kind`."""
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a ntklab.{kind.__name__}, not {reprlib.repr(value)}")
    return value


def optional(check: Callable[[str, Any], T]) -> Callable[[str, Any], T | None]:
    """A check that also lets None through."""
    return lambda name, value: None if value is None else check(name, value)


def each(check: Callable[[str, Any], T], least: int = 1) -> Callable[[str, Any], tuple[T, ...]]:
    """A check of a list of at least `least` entries."""

    def check_each(name: str, values: Any) -> tuple[T, ...]:
        if isinstance(values, str | dict) or not isinstance(values, Iterable):
            raise ValueError(f"{name} must be a list, in square brackets, not {values!r}")
        checked = tuple(check(f"each of {name}", value) for value in values)
        if len(checked) < least:
            raise ValueError(f"{name} must hold at least {least} value")
        return checked

    return check_each


def axis(check: Callable[[str, Any], Any], least: int = 1) -> Callable[[str, Any], tuple]:
    """A check of a list of values to sweep over, which it sorts and rids of repeats."""
    return lambda name, values: tuple(sorted(set(each(check, least)(name, values))))


def check_fields(config: object, prefix: str, **checks: Callable[[str, Any], Any]) -> None:
    """Check the named fields of a frozen dataclass, and store them in their plain types."""
    for name, check in checks.items():
        object.__setattr__(config, name, check(prefix + name, getattr(config, name)))


def unmasked(name: str, value: Any) -> np.ndarray:
    """Return `value` as an array. NumPy would turn masked entries into ordinary ones."""
    if np.ma.isMaskedArray(value) and value.mask.any():
        raise ValueError(f"{name} has masked entries; fill them in or remove their rows")
    return np.asarray(value)


def finite_array(name: str, value: Any) -> Float[np.ndarray, "..."]:
    """Return `value` as a float64 array, if all its entries are finite real numbers."""
    array = unmasked(name, value)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not values of type {array.dtype}")
    if not np.isfinite(array).all():
        where = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        raise ValueError(f"{name} holds {array[where]} at index {where}; remove or replace it")
    return array.astype(np.float64, copy=False)


def matrix(name: str, value: Any) -> Float[np.ndarray, "rows columns"]:
    """Return `value` as a finite float64 matrix with a row for each example."""
    array = finite_array(name, value)
    if array.ndim != 2 or array.size == 0:
        raise ValueError(
            f"{name} must be a matrix with one row per example, not of shape {array.shape}; "
            "for a single column use .reshape(-1, 1)"
        )
    return array


def kernel_inputs(
    x1: Any, x2: Any
) -> tuple[Float[np.ndarray, "P1 dim"], Float[np.ndarray, "P2 dim"]]:
    """Return a kernel's two sets of inputs as matrices. With `x2` None, both are `x1`."""
    rows = matrix("x1", x1)
    columns = rows if x2 is None else matrix("x2", x2)
    if rows.shape[1] != columns.shape[1]:
        raise ValueError(f"x1 has {rows.shape[1]} features and x2 has {columns.shape[1]}")
    return rows, columns


def labels(name: str, value: Any, rows: int) -> Float[np.ndarray, "rows outputs"]:
    """Return labels of shape (rows,) or (rows, outputs) as a matrix."""
    array = finite_array(name, value)
    if array.ndim not in (1, 2) or len(array) != rows or array.size == 0:
        raise ValueError(
            f"{name} must have shape ({rows},) or ({rows}, outputs), not {array.shape}"
        )
    return array.reshape(rows, -1)
