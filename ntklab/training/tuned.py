"""The tuned engine: an MLP's backward pass, written out for speed. It agrees with `Autodiff`.

An *engine* computes a network's training steps; the general one, `Autodiff`, uses JAX's
derivatives. The model is α (f(x; w) - offset), with α = `scale`, and training updates the `Change`
w - w₀. A layer computes a h W + c b from its input h, and `network.gains` holds each layer's fixed
(a, c). A hidden-to-hidden layer is called *square*. Its updates may be *held*: kept as factors of
low rank for some steps, and then added to W at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.jax_tools import jit_argument, static
from ntklab.config import Training
from ntklab.networks.mlp import Affine, Layer, MLPNetwork
from ntklab.training.autodiff import Autodiff
from ntklab.training.clock import CAPACITY
from ntklab.training.loop import BatchRows, Change, Problem, State
from ntklab.training.square import Held, Square, padded

# The keys of `Training` that this engine obeys at any value. If any other key is away from its
# default, as one that is added later may be, the network goes to `Autodiff`.
FOLLOWED_KEYS = {
    *("steps", "batch_size", "learning_rate", "relative_rate", "momentum", "optimizer", "center"),
    *("output_scale", "checkpoints", "dtype", "precision", "loss", "schedule", "warmup_steps"),
    *("drop_steps", "drop_factor", "weight_decay", "decay_toward", "probes", "compare"),
}


def follows(training: Training) -> bool:
    """Whether this engine does all that `training` asks for."""
    changed = {key.name for key in fields(training) if getattr(training, key.name) != key.default}
    return changed <= FOLLOWED_KEYS


def steps_to_hold(width: int, batch: int) -> int:
    """How many steps' updates to gather before adding them to a weight matrix; 0 for none.

    A step of B = `batch` examples changes a weight matrix by rank B. Holding k steps rewrites the
    matrix k times less often, and adds work in proportion to k·B / width. That pays only where a
    step spends its time on rewriting weights.
    """
    steps = min(width // (6 * batch), 32)
    return steps if width >= 400 and steps >= 8 else 0


class Gradient(NamedTuple):
    """A layer's gradient: uᵀv for its weights, and b for its biases."""

    u: Float[Array, "B fan_in"]
    v: Float[Array, "B fan_out"]
    b: Float[Array, " fan_out"]


def _product(
    u: Float[Array, "rank fan_in"], v: Float[Array, "rank fan_out"]
) -> Float[Array, "fan_in fan_out"]:
    """uᵀv. Left to itself, XLA folds the transpose into a CPU product that is ten times slower."""
    if v.shape[1] < u.shape[1]:  # a transpose is slow too, so transpose the smaller factor
        return lax.optimization_barrier(_product(v, u)).T
    return lax.optimization_barrier(u.T) @ v


@jit_argument
@dataclass(frozen=True)
class Tuned(Autodiff):
    """The engine for an MLP in which every layer trains."""

    network: MLPNetwork
    hold: int = static(default=0)
    """For how many steps the updates of the hidden-to-hidden weights are held back; 0 for none."""

    @property
    def squares(self) -> range:
        """The indices of the hidden-to-hidden layers."""
        return range(1, len(self.per_seed.params) - 1)

    def _passes(
        self, layers: Sequence[Affine], rows: BatchRows
    ) -> tuple[Array, Callable[[Array], list[Gradient]]]:
        """The model's values on a batch, and a function from their cotangent to the gradients."""
        forward_pass = self.network.forward(layers, inputs.take(self.points, rows))

        def gradients(cotangent: Array) -> list[Gradient]:
            deltas = self.network.backward(layers, forward_pass, self.scale * cotangent)
            gains = self.network.gains.astype(cotangent.dtype)
            by_layer = []
            for (a, c), h, delta in zip(gains, forward_pass.inputs, deltas, strict=True):
                u, v = (a * h, delta) if h.size < delta.size else (h, a * delta)
                by_layer.append(Gradient(jnp.asarray(u), jnp.asarray(v), c * delta.sum(axis=0)))
            return by_layer

        return self.scale * (forward_pass.output - self.per_seed.offset[rows]), gradients

    def vjp(
        self, change: Change, rows: BatchRows
    ) -> tuple[Float[Array, "B C"], Callable[..., Any]]:
        size = rows.stop if isinstance(rows, slice) else len(rows)
        layers: list[Any] = [
            Square(padded(w, size), b) if i in self.squares else Layer(w, b)
            for i, (w, b) in enumerate(self.weights(change))
        ]
        values, gradients = self._passes(layers, rows)
        return values, lambda r: [tuple(Layer(_product(g.u, g.v), g.b) for g in gradients(r))]

    def descend(self, problem: Problem, state: State) -> tuple[State, Float[Array, " capacity"]]:
        """Take the segment's steps. If `hold` is not 0, take them in blocks of `hold` steps.

        Within a block, each square layer computes with W + UᵀV, where U and V gather the thin
        factors of its updates. W itself is rewritten only once, at the block's end.
        """
        if not self.hold:
            return super().descend(problem, state)
        hold, start, squares = self.hold, self.per_seed.params, self.squares
        steps, size = problem.segment.steps, len(problem.y[problem.rows(0)])

        def block(index: Array, carry: tuple[Change, Array]) -> tuple[Change, Array]:
            change, losses = carry
            frozen = {i: padded(start[i].w + change[i].w, size) for i in squares}

            def step(j: Array, carry: tuple[list[Any], Array]) -> tuple[list[Any], Array]:
                changes, losses = carry  # by layer: its change, which is `Held` if it is square
                held, t = {i: changes[i].through(j - 1) for i in squares}, index * hold + j
                layers: list[Any] = [
                    Square(frozen[i], start[i].b + part.b, held[i])
                    if i in squares
                    else Layer(start[i].w + part.w, start[i].b + part.b)
                    for i, part in enumerate(changes)
                ]
                values, gradients = self._passes(layers, problem.rows(t))
                cotangent, loss = problem.cotangent(values, problem.rows(t))
                updates = gradients(-problem.hyper.learning_rate * problem.factor(t) * cotangent)
                changes = [
                    Held(held[i], (new.u, new.v), part.b + new.b)
                    if i in squares
                    else Layer(part.w + _product(new.u, new.v), part.b + new.b)
                    for i, (part, new) in enumerate(zip(changes, updates, strict=True))
                ]
                return changes, losses.at[t].set(loss)

            changes = [
                Held.none(hold, size, c.b) if i in squares else c for i, c in enumerate(change)
            ]
            count = jnp.minimum(hold, steps - index * hold)
            changes, losses = lax.fori_loop(0, count, step, (changes, losses))
            change = tuple(
                Layer(change[i].w + _product(*part.through(count - 1)), part.b)
                if i in squares
                else part
                for i, part in enumerate(changes)
            )
            return change, losses

        carry = (state.change, jnp.zeros(CAPACITY, problem.y.dtype))
        change, losses = lax.fori_loop(0, (steps + hold - 1) // hold, block, carry)
        return state._replace(change=change), losses
