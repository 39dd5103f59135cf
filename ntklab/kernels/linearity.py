"""How much of a function's change its linearization misses."""

import numpy as np
from jaxtyping import Float

from ntklab.variables import EPSILONS

Outputs = Float[np.ndarray, "P C"]


def rounding_of(first: Outputs, along_weights: Outputs, epsilon: float) -> float:
    """The size of a difference of outputs that rounding could account for.

    `first` is f(w₀), and `epsilon` that of its floats. `along_weights` is J₀ w₀, which shows how
    large the terms are if they cancel, as in a function that subtracts its initial value.
    """
    return float(EPSILONS * epsilon * (np.linalg.norm(first) + np.linalg.norm(along_weights)))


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
