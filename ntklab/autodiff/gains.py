"""The weighting of a rescaled model's kernel, as a mark in its computation.

Under muP, SGD multiplies the rate of each array w by some g². That is plain SGD on u = w / g, so
the kernel that describes the training is the one in u. `rescale`'s apply marks each array with its
gain g. The mark changes no value and no gradient, and it is still in the jaxpr however the function
is wrapped.
"""

from typing import Any

from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from ntklab.autodiff.jaxprs import called_by

MARK = "ntklab gain "
# After these operations an array is still the same weights.
COPYING = ("convert_element_type", "copy", "device_put", "sharding_constraint", "reshard", "name")


def mark(array: Array, gain: float) -> None:
    """Write an array's gain into the jaxpr that is being traced, as an operation without a use."""
    checkpoint_name(array, f"{MARK}{gain!r}")


def _marks(jaxpr: core.Jaxpr, arguments: list[int | None]) -> dict[int, float]:
    """The gains in a jaxpr. `arguments` has the number of the array that each of its own is."""
    numbers: dict[Any, int | None] = dict(zip(jaxpr.invars[::-1], arguments[::-1], strict=False))
    gains = {}
    for eqn in jaxpr.eqns:
        given = [numbers.get(v) if isinstance(v, core.Var) else None for v in eqn.invars]
        if eqn.primitive.name in COPYING and given[0] is not None:
            numbers[eqn.outvars[0]] = given[0]
            if (name := eqn.params.get("name", "")).startswith(MARK):
                gains[given[0]] = float(name.removeprefix(MARK))
        for inner in called_by(eqn):  # it gets the last operands, as a loop's body does
            gains |= _marks(inner, given)
    return gains


def gains_in(jaxpr: core.Jaxpr, count: int) -> tuple[float, ...]:
    """The gain of each of a jaxpr's first `count` arguments; or () if none is marked."""
    gains = _marks(jaxpr, [*range(count), *[None] * (len(jaxpr.invars) - count)])
    return tuple(gains.get(n, 1.0) for n in range(count)) if set(gains.values()) - {1} else ()
