"""The MLP's own engine: a backward pass by hand, laid out for speed. It equals `Autodiff`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ntklab.families.mlp import Affine, Layer, MLPNetwork
from ntklab.kernels.precision import jit_argument, static
from ntklab.training.autodiff import Autodiff
from ntklab.training.clock import CAPACITY
from ntklab.training.loop import Change, Problem, Rows, State
from ntklab.training.square import Held, Square, padded


class Gradient(NamedTuple):
    """A layer's gradient: uᵀv for its weights, and b for its biases."""

    u: Float[Array, "B fan_in"]
    v: Float[Array, "B fan_out"]
    b: Float[Array, " fan_out"]


def _product(
    u: Float[Array, "rank fan_in"], v: Float[Array, "rank fan_out"]
) -> Float[Array, "fan_in fan_out"]:
    """uᵀv. Left to itself, XLA folds the transpose into a CPU product that is ten times slower."""
    if v.shape[1] < u.shape[1]:  # a transpose is slow too, so it falls to the smaller
        return lax.optimization_barrier(_product(v, u)).T
    return lax.optimization_barrier(u.T) @ v


@jit_argument
@dataclass(frozen=True)
class Tuned(Autodiff):
    """For an MLP in which every layer trains."""

    network: MLPNetwork
    hold: int = static(default=0)
    """For how many steps the updates of the hidden-to-hidden weights are held back; 0 for none."""

    @property
    def squares(self) -> range:
        return range(1, len(self.own.params) - 1)

    def _passes(
        self, layers: Sequence[Affine], rows: Rows
    ) -> tuple[Array, Callable[[Array], list[Gradient]]]:
        seen = self.network.forward(layers, self.points[rows])

        def gradients(cotangent: Array) -> list[Gradient]:
            deltas = self.network.backward(layers, seen, self.scale * cotangent)
            gains = self.network.gains.astype(cotangent.dtype)
            found = []
            for (a, c), h, delta in zip(gains, seen.inputs, deltas, strict=True):
                u, v = (a * h, delta) if h.size < delta.size else (h, a * delta)
                found.append(Gradient(jnp.asarray(u), jnp.asarray(v), c * delta.sum(axis=0)))
            return found

        return self.scale * (seen.output - self.own.offset[rows]), gradients

    def pull(self, change: Change, rows: Rows) -> tuple[Float[Array, "B C"], Callable[..., Any]]:
        size = rows.stop if isinstance(rows, slice) else len(rows)
        layers: list[Any] = [
            Square(padded(w, size), b) if i in self.squares else Layer(w, b)
            for i, (w, b) in enumerate(self.weights(change))
        ]
        values, gradients = self._passes(layers, rows)
        return values, lambda r: [tuple(Layer(_product(g.u, g.v), g.b) for g in gradients(r))]

    def descend(self, problem: Problem, state: State) -> tuple[State, Float[Array, " capacity"]]:
        """With `hold`, plain SGD in blocks of steps that rewrite the square matrices only once."""
        if not self.hold:
            return super().descend(problem, state)
        hold, start, squares = self.hold, self.own.params, self.squares
        steps, size = problem.segment.steps, len(problem.y[problem.rows(0)])

        def block(index: Array, carry: tuple[Change, Array]) -> tuple[Change, Array]:
            change, losses = carry
            frozen = {i: padded(start[i].w + change[i].w, size) for i in squares}

            def step(j: Array, carry: tuple[list[Any], Array]) -> tuple[list[Any], Array]:
                moved, losses = carry  # by layer: its change, which is `Held` if it is square
                held, t = {i: moved[i].through(j - 1) for i in squares}, index * hold + j
                layers: list[Any] = [
                    Square(frozen[i], start[i].b + part.b, held[i])
                    if i in squares
                    else Layer(start[i].w + part.w, start[i].b + part.b)
                    for i, part in enumerate(moved)
                ]
                values, gradients = self._passes(layers, problem.rows(t))
                cotangent, loss = problem.cotangent(values, problem.rows(t))
                updates = gradients(-problem.rates.step * problem.factor(t) * cotangent)
                moved = [
                    Held(held[i], (new.u, new.v), part.b + new.b)
                    if i in squares
                    else Layer(part.w + _product(new.u, new.v), part.b + new.b)
                    for i, (part, new) in enumerate(zip(moved, updates, strict=True))
                ]
                return moved, losses.at[t].set(loss)

            moved = [
                Held.none(hold, size, c.b) if i in squares else c for i, c in enumerate(change)
            ]
            count = jnp.minimum(hold, steps - index * hold)
            moved, losses = lax.fori_loop(0, count, step, (moved, losses))
            change = tuple(
                Layer(change[i].w + _product(*part.through(count - 1)), part.b)
                if i in squares
                else part
                for i, part in enumerate(moved)
            )
            return change, losses

        carry = (state.change, jnp.zeros(CAPACITY, problem.y.dtype))
        change, losses = lax.fori_loop(0, (steps + hold - 1) // hold, block, carry)
        return state._replace(change=change), losses
