"""How much of a function's change its linearization misses.

A `Function` wraps f(params, x), and J₀ and J are its Jacobians in the trained weights at w₀ and at
w. Arrays have the axes seeds (independent networks), P examples and C outputs. `brief_jit` is
`jax.jit` with less effort spent on compiling.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.function import Function, Params, Weights, add_change, trained_part
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.products import numbers_of_pass


def difference(array: Any, first: Any) -> Any:
    """array - first. It is 0 where they are equal, even if both are infinite, as in a mask."""
    return jnp.where(array == first, 0, array - first)


@brief_jit(numbers_of_pass)
def _jvp(function: Function, params: Params, v: Weights, x: Inputs) -> tuple[Array, Array]:
    """f(x; w) and J v, for each seed."""

    def of_seed(params: Params, v: Weights) -> Any:
        return function.at_points(lambda batch: function.jvp(params, batch, v), x)

    return function.for_each_seed(of_seed, params, v)


@brief_jit(static_argnums=2)
def _nudge(function: Function, start: Params, epsilon: float) -> Weights:
    """A change of a few rounding units in each weight, which floats can hold exactly."""
    weights = trained_part(function.layout, start)
    return jax.tree.map(lambda w: difference(w * (1 + 4 * epsilon), w), weights)


@brief_jit()
def moved(function: Function, start: Params, change: Weights) -> Params:
    """w₀ + change, as one compiled program. `function` is passed only to own that program."""
    return add_change(start, change)


class Missed(NamedTuple):
    """The squares, for each seed and example, that make up the linearization error."""

    missed: Float[np.ndarray, "seeds P"]
    """|f(w) - f(w₀) - J₀ (w - w₀)|²"""
    change: Float[np.ndarray, "seeds P"]
    """|f(w) - f(w₀)|²"""

    @property
    def errors(self) -> Float[np.ndarray, " seeds"]:
        """‖f(w) - f(w₀) - J₀ (w - w₀)‖ / ‖f(w) - f(w₀)‖ over the examples."""
        return root_of_ratio(self.missed.sum(axis=1), self.change.sum(axis=1))


@np.errstate(divide="ignore", invalid="ignore")
def root_of_ratio(part: Any, whole: Any) -> Any:
    """√(part / whole). It is 0 if the part is, as where nothing has moved."""
    return np.where(part == 0, 0, np.sqrt(part / whole))


class Expansion:
    """A function's first-order expansion at w₀, on fixed inputs x.

    Args:
        function: The function f.
        start: The parameters with w₀. They may have a leading axis of seeds.
        x: The inputs.

    Attributes:
        first: f(w₀) for each seed.
        rounding: For each seed, the size of a difference of outputs that rounding could account
            for. It is what the linearization misses after a change of a few rounding units. That
            shows it even where terms cancel, as in a function that subtracts its initial value.
    """

    def __init__(self, function: Function, start: Params, x: Inputs) -> None:
        self.function, self.start, self.x = function, start, x
        weights = jax.tree.leaves(trained_part(function.layout, start))
        epsilon = max(function.layout.epsilon, *(float(jnp.finfo(w.dtype).eps) for w in weights))
        nudge = _nudge(function, start, epsilon)
        self.first, along_nudge = self._jvp(start, nudge)
        nudged, _ = self._jvp(moved(function, start, nudge), nudge)
        measured = np.linalg.norm(nudged - self.first - along_nudge, axis=(1, 2))
        self.rounding = np.maximum(3 * measured, epsilon * np.linalg.norm(self.first, axis=(1, 2)))

    def _jvp(self, params: Params, v: Weights) -> Float[np.ndarray, "2 seeds P C"]:
        return np.array(_jvp(self.function, params, v, self.x), float)

    def against(
        self, change: Weights, params: Params | None = None
    ) -> tuple[Float[np.ndarray, "seeds P C"], Missed]:
        """The outputs f(w), and what the expansion misses of them.

        After a tiny move, rounding would decide f(w) - f(w₀). It is then taken as (J₀ + J) Δ / 2,
        which is right to second order, and subtracts no nearly equal outputs.

        Args:
            change: Δ = w - w₀.
            params: The parameters with w, if they are at hand. Their state may have changed too.
        """
        _, at_start = self._jvp(self.start, change)
        params = moved(self.function, self.start, change) if params is None else params
        values, at_end = self._jvp(params, change)
        actual = values - self.first
        is_tiny = np.linalg.norm(actual - at_start, axis=(1, 2)) <= self.rounding
        actual = np.where(is_tiny[:, None, None], (at_start + at_end) / 2, actual)
        return values, Missed(np.sum((actual - at_start) ** 2, axis=2), np.sum(actual**2, axis=2))
