"""Checks of the values that users give.

Python, config files and flags all go through these checks, so a mistake gets one message. Each
check takes the name to use in that message, and returns the value in a plain type.
"""

import dataclasses
import difflib
import json
import math
import numbers
import reprlib
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from ntklab._util import tensors

T = TypeVar("T")
Check = Callable[[str, Any], Any]
"""Takes a value's name and the value. It returns the value in a plain type, or raises `Refusal`."""


class Refusal(ValueError):
    """ntklab will not do this, and says why. Any other error is a bug, or is in the user's code."""


class NTKLabWarning(UserWarning):
    """A result was computed, but it may not mean what it seems to."""


def warn(message: str) -> None:
    """Issue an `NTKLabWarning`, attributed to the caller of the function that calls this."""
    warnings.warn(message, NTKLabWarning, stacklevel=3)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Return `value` as an int, if it is a whole number from `least` to `most`. 32.0 counts."""
    if not (_is_number(value) and least <= value < math.inf and value == int(value)):
        raise Refusal(f"{name} must be a whole number of at least {least}, not {value!r}")
    if value > most:
        raise Refusal(f"{name} is {int(value):,}, and ntklab's limit is {most:,}; lower it")
    return int(value)


def seed(name: str, value: Any) -> int:
    """Return `value` as an int, if it fits in a random key's 32 bits."""
    if whole(name, value, 0) >= 2**32:
        raise Refusal(f"{name} must be below 2**32, not {value!r}")
    return int(value)


def _real(name: str, value: Any, allowed: Callable[[float], bool], kind: str) -> float:
    if not (_is_number(value) and abs(value) < math.inf and allowed(value)):
        raise Refusal(f"{name} must be {kind}, not {value!r}")
    if abs(value) > 1e100:  # its square must not overflow
        raise Refusal(f"{name} must be below 1e100, not {value!r}")
    return float(value)


positive = partial(_real, allowed=lambda v: v > 1e-100, kind="a finite number above 0")
non_negative = partial(_real, allowed=lambda v: v >= 0, kind="a finite number of at least 0")
fraction = partial(_real, allowed=lambda v: 0 <= v < 1, kind="a number from 0 to below 1")


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Return `value`, if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise Refusal(f"{name} must be one of {', '.join(options)}, not {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value`, if it is true or false."""
    if not isinstance(value, bool | np.bool_):
        raise Refusal(f"{name} must be true or false, not {value!r}")
    return bool(value)


def text(name: str, value: Any) -> str:
    """Return `value`, if it is a string that is not empty."""
    if not isinstance(value, str) or not value:
        raise Refusal(f"{name} must be text that is not empty, not {value!r}")
    return value


def not_torch(name: str, *values: Any) -> None:
    """Refuse PyTorch's modules and tensors, where a JAX function or its weights belong."""
    for value in values:
        if tensors.is_module(value) or tensors.is_tensor(value):
            found = "is a PyTorch module" if tensors.is_module(value) else "holds PyTorch tensors"
            raise Refusal(f"{name} {found}; {tensors.CONVERT}")


def instance(name: str, value: T, *kinds: type) -> T:
    """Return `value`, if it is an instance of one of `kinds`, which are public ntklab classes."""
    if not isinstance(value, kinds):
        not_torch(name, value)
        allowed = " or ".join(f"a ntklab.{kind.__name__}" for kind in kinds)
        raise Refusal(f"{name} must be {allowed}, not {reprlib.repr(value)}")
    return value


def table(name: str, value: Any) -> dict[str, Any]:
    """Return a dict as JSON would give it back, if it holds only what a config file can."""
    try:
        return dict(json.loads(json.dumps(value, allow_nan=False, default=_as_list)).items())
    except (AttributeError, TypeError, ValueError):
        raise Refusal(
            f"{name} must be a table of finite numbers, text, true, false and lists, since the "
            f"run stores it, not {reprlib.repr(value)}"
        ) from None


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, range) else value.tolist()


def names(name: str, value: Any) -> tuple[str, ...]:
    """Return one name or a list of names as a tuple. Whole numbers count as names."""
    values = [value] if isinstance(value, str | numbers.Integral) else value
    return each(single_name, least=0)(name, values)


def single_name(name: str, value: Any) -> str:
    """Return a name as text. A whole number counts as a name, as for a layer or a column."""
    is_whole = _is_number(value) and isinstance(value, numbers.Integral)
    return text(name, str(value) if is_whole else value)


def optional(check: Callable[[str, Any], T]) -> Callable[[str, Any], T | None]:
    """Make a check that accepts None, and passes anything else to `check`."""
    return lambda name, value: None if value is None else check(name, value)


def each(check: Callable[[str, Any], T], least: int = 1) -> Callable[[str, Any], tuple[T, ...]]:
    """Make a check for a list of at least `least` entries, each of which must pass `check`."""

    def check_each(name: str, values: Any) -> tuple[T, ...]:
        if isinstance(values, str | dict) or not isinstance(values, Iterable):
            raise Refusal(f"{name} must be a list, in square brackets, not {values!r}")
        checked = tuple(check(f"each of {name}", value) for value in values)
        if len(checked) < least:
            raise Refusal(f"{name} must hold at least {least} value")
        return checked

    return check_each


def axis(check: Check, least: int = 1) -> Callable[[str, Any], tuple]:
    """Make a check like `each`, for values to sweep over. It sorts them and drops repeats."""
    return lambda name, values: tuple(sorted(set(each(check, least)(name, values))))


def key(default: Any, check: Callable[..., Any], **limits: Any) -> Any:
    """Declare a field of a config dataclass, with its default and its check.

    `limits` are further keywords for `check`. A key whose default is None also accepts None. A
    default that is a function is called to make the value, as a mutable default needs.
    """
    checked: Check = partial(check, **limits)
    metadata = {"check": optional(checked) if default is None else checked}
    if callable(default):
        return dataclasses.field(default_factory=default, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def check_keys(config: Any, prefix: str = "") -> None:
    """Check every `key` of a frozen dataclass, and store its value in its plain type.

    Messages put `prefix`, such as "training.", before the key's name.
    """
    for field in dataclasses.fields(config):
        if check := field.metadata.get("check"):
            value = check(prefix + field.name, getattr(config, field.name))
            object.__setattr__(config, field.name, value)


def unmasked(name: str, value: Any) -> np.ndarray:
    """Return `value` as an array. Masked entries are refused, since NumPy would drop the mask."""
    if np.ma.isMaskedArray(value) and value.mask.any():
        raise Refusal(f"{name} has masked entries; fill them in or remove their rows")
    return tensors.as_numpy(value)


def finite(name: str, value: Any) -> np.ndarray:
    """Return `value` as an array of its own type, if all its entries are finite real numbers."""
    array = unmasked(name, value)
    if not np.can_cast(array.dtype, np.longdouble):  # bfloat16 can, though its kind is not "f"
        raise Refusal(f"{name} must hold real numbers, not values of type {array.dtype}")
    if not np.isfinite(array).all():
        where = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        raise Refusal(f"{name} holds {array[where]} at index {where}; remove or replace it")
    return array


def finite_array(name: str, value: Any) -> Float[np.ndarray, "..."]:
    """Like `finite`, but as a float64 array."""
    return finite(name, value).astype(np.float64, copy=False)


def matrix(name: str, value: Any) -> Float[np.ndarray, "rows columns"]:
    """Return `value` as a finite float64 matrix with a row for each example."""
    array = finite_array(name, value)
    if array.ndim != 2 or array.size == 0:
        raise Refusal(
            f"{name} must be a matrix with one row per example, not of shape {array.shape}; "
            "for a single column use .reshape(-1, 1)"
        )
    return array


def labels(name: str, value: Any, rows: int) -> Float[np.ndarray, "rows outputs"]:
    """Return labels of shape (rows,) or (rows, outputs) as a matrix."""
    array = finite_array(name, value)
    if array.ndim not in (1, 2) or len(array) != rows or array.size == 0:
        raise Refusal(f"{name} must have shape ({rows},) or ({rows}, outputs), not {array.shape}")
    return array.reshape(rows, -1)


def listed(names: Iterable[Any], most: int = 12) -> str:
    """Join names with commas for a message, and cut the list short after `most` of them."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (", ..." if len(words) > most else "")


def did_you_mean(name: str, known: Collection[str]) -> str:
    """The end of a message about an unknown `name`: the closest `known` one, or else all of them.

    Names may be dotted. One with the same last part, as training.steps has for steps, is closest.
    """
    same_ending = [other for other in known if other.split(".")[-1] == name.split(".")[-1]]
    close = same_ending or difflib.get_close_matches(name, known, 1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"


class BriefRepr:
    """A base class for dataclasses, whose repr shows each array's shape and not its entries."""

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            if hasattr(value, "data_vars"):
                return f"<dataset of {len(value.data_vars)} variables>"
            if getattr(value, "size", 0) > 4:
                return f"<array of shape {value.shape}>"
            return repr(value) if isinstance(value, np.ndarray) else reprlib.repr(value)

        keys = [key.name for key in dataclasses.fields(self) if key.repr]  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(f'{k}={shown(getattr(self, k))}' for k in keys)})"
