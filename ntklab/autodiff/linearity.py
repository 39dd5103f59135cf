"""How much of a function's change its linearization misses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

Outputs = Float[np.ndarray, "P C"]


def difference(array: Any, first: Any) -> Any:
    """array - first. It is 0 where they are equal, even if both are infinite, as in a mask."""
    return jnp.where(array == first, 0, array - first)


def nudge(weights: Any, epsilon: float) -> Any:
    """A change of a few rounding units in each weight, which floats can hold exactly."""
    return jax.tree.map(lambda w: difference(w * (1 + 4 * epsilon), w), weights)


def rounding_of(first: Outputs, nudged: Outputs, along_nudge: Outputs, epsilon: float) -> float:
    """The size of a difference of outputs that rounding could account for.

    After a `nudge` δ, all that the linearization misses is rounding. That shows it even where terms
    cancel, as in a function that subtracts its initial value.

    Args:
        first: f(w₀).
        nudged: f(w₀ + δ).
        along_nudge: J₀ δ.
        epsilon: The machine epsilon of the least precise floats in f.
    """
    measured = np.linalg.norm(nudged - first - along_nudge)
    return float(max(3 * measured, epsilon * np.linalg.norm(first)))


def linearization_error(change: Outputs, at_start: Outputs, at_end: Outputs, level: float) -> float:
    """‖f(w) - f(w₀) - J₀ Δ‖ / ‖f(w) - f(w₀)‖, for Δ = w - w₀. It is 0 if nothing moved.

    After a tiny move, rounding would decide that ratio. Then f(w) - f(w₀) is taken as
    (J₀ + J) Δ / 2, which is right to second order, and subtracts no nearly equal outputs.

    Args:
        change: f(w) - f(w₀).
        at_start: J₀ Δ, with the Jacobian at w₀.
        at_end: J Δ, with the Jacobian at w.
        level: The `rounding_of` the outputs.
    """
    if np.linalg.norm(change - at_start) <= level:
        change = (at_start + at_end) / 2
    missed, whole = np.linalg.norm(change - at_start), np.linalg.norm(change)
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(missed / whole) if missed else 0.0
