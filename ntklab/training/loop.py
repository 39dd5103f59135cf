"""The compiled training loop.

The state is the change w - w₀, apart from w₀. Added to float32 weights of order 1, the small
updates of a wide network would be rounded away; added to their own sum, they are not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from ntklab.model import network
from ntklab.model.mlp import MLP
from ntklab.model.network import Layer, Params
from ntklab.training.clock import CAPACITY
from ntklab.training.square import Held, Square, padded


@dataclass(frozen=True)
class Recipe:
    """What the compiled program depends on, besides the shapes."""

    net: MLP
    optimizer: str
    momentum: float
    hold: int
    """For how many steps the updates of the hidden-to-hidden weights are held back; 0 for none."""

    def make_optimizer(self, rate: Any) -> optax.GradientTransformation:
        if self.optimizer == "sgd":
            return optax.sgd(rate, self.momentum or None)
        return getattr(optax, self.optimizer)(rate)


class Problem(NamedTuple):
    """The cost ½ Σ (scale·(f(x) - offset) - y)² + ½ decay·|w - w₀|², and the step size."""

    start: Params
    offset: Float[Array, "*seeds P C"]
    x: Float[Array, "P dim"]
    y: Float[Array, "P C"]
    scale: Float[Array, ""]
    rate: Float[Array, ""]
    decay: Float[Array, ""] | None


class State(NamedTuple):
    """w - w₀, and the optimizer's memory."""

    change: Params
    memory: Any


def steps_to_hold(net: MLP, width: int, batch: int) -> int:
    """How long to hold updates back: 0 unless a step's time would go on rewriting the weights.

    A step of B examples changes a weight matrix by rank B. Holding k steps rewrites the matrix k
    times less often, and adds work in proportion to k·B / width.
    """
    steps = min(width // (8 * batch), 32)
    return steps if net.depth > 1 and width >= 512 and steps >= 8 else 0


def _factors(
    net: MLP, problem: Problem, layers: Any, rows: Any
) -> tuple[Float[Array, ""], list[tuple[Array, Array, Array]]]:
    """The batch's mean squared error, and each layer's (u, v, ∇b), where ∇W = uᵀv."""
    seen = network.forward(net, layers, problem.x[rows])
    residual = problem.scale * (seen.output - problem.offset[rows]) - problem.y[rows]
    deltas = network.backward(net, layers, seen, problem.scale * residual)
    factors = []
    for index, (h, delta) in enumerate(zip(seen.inputs, deltas, strict=True)):
        a, c = network.gains(net, index, h.shape[1])
        factors.append((h, a * delta, c * delta.sum(axis=0)))
    return jnp.sum(residual**2) / len(residual), factors


def _gradient(
    u: Float[Array, "rank fan_in"], v: Float[Array, "rank fan_out"]
) -> Float[Array, "fan_in fan_out"]:
    """uᵀv. Left to itself, XLA folds the transpose into a CPU product that is ten times slower."""
    return lax.optimization_barrier(u.T) @ v


def _advance_one(
    recipe: Recipe,
    problem: Problem,
    state: State,
    batches: Int[Array, "capacity B"] | None,
    steps: Int[Array, ""],
) -> tuple[State, Float[Array, " capacity"]]:
    net, hold, start = recipe.net, recipe.hold, problem.start
    optimizer = recipe.make_optimizer(problem.rate)
    square = range(1, net.depth)
    size = len(problem.x) if batches is None else batches.shape[1]

    def rows(t: Array) -> Any:
        return slice(None) if batches is None else batches[t]

    def plain_step(t: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        (change, memory), losses = carry
        weights = optax.apply_updates(start, change)
        layers = [
            Square(padded(w, size), b) if i in square else Layer(w, b)
            for i, (w, b) in enumerate(weights)
        ]
        loss, factors = _factors(net, problem, layers, rows(t))
        grads = tuple(Layer(_gradient(u, v), b) for u, v, b in factors)
        if problem.decay is not None:
            grads = jax.tree.map(lambda g, c: g + problem.decay * c, grads, change)
        updates, memory = optimizer.update(grads, memory, weights)
        return State(optax.apply_updates(change, updates), memory), losses.at[t].set(loss)

    def held_block(block: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        """Up to `hold` steps of plain SGD, which rewrite the square matrices only at the end."""
        (change, memory), losses = carry
        frozen = {i: padded(start[i].w + change[i].w, size) for i in square}

        def step(j: Array, carry: tuple[list[Any], Array]) -> tuple[list[Any], Array]:
            moved, losses = carry  # by layer: its change, which is `Held` if it is square
            held = {i: moved[i].through(j - 1) for i in square}
            layers = [
                Square(frozen[i], start[i].b + part.b, held[i])
                if i in square
                else optax.apply_updates(start[i], part)
                for i, part in enumerate(moved)
            ]
            t = block * hold + j
            loss, factors = _factors(net, problem, layers, rows(t))
            grads = [
                Layer(v if i in square else _gradient(u, v), b)
                for i, (u, v, b) in enumerate(factors)
            ]
            updates, _ = optimizer.update(grads, memory)
            moved = [
                Held(held[i], (factors[i][0], update.w), part.b + update.b)
                if i in square
                else optax.apply_updates(part, update)
                for i, (part, update) in enumerate(zip(moved, updates, strict=True))
            ]
            return moved, losses.at[t].set(loss)

        moved = [Held.none(hold, size, c.b) if i in square else c for i, c in enumerate(change)]
        count = jnp.minimum(hold, steps - block * hold)
        moved, losses = lax.fori_loop(0, count, step, (moved, losses))
        change = tuple(
            Layer(change[i].w + _gradient(*part.through(count - 1)), part.b)
            if i in square
            else part
            for i, part in enumerate(moved)
        )
        return State(change, memory), losses

    carry = (state, jnp.zeros(CAPACITY, problem.x.dtype))
    if hold:
        return lax.fori_loop(0, (steps + hold - 1) // hold, held_block, carry)
    return lax.fori_loop(0, steps, plain_step, carry)


def over_seeds(function: Callable[..., Any], *stacked: Any) -> Any:
    """`jax.vmap(function)(*stacked)`. A single seed goes without vmap, which compiles worse."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(*stacked)
    result = function(*jax.tree.map(lambda leaf: leaf[0], stacked))
    return jax.tree.map(lambda leaf: leaf[None], result)


@partial(jax.jit, static_argnames="recipe", donate_argnames="state")
def advance(
    recipe: Recipe,
    problem: Problem,
    state: State,
    batches: Int[Array, "seeds capacity B"] | None,
    steps: Int[Array, ""],
) -> tuple[State, Float[Array, "seeds capacity"]]:
    """Take `steps` steps. Return the new state, and the loss of each step's batch before it.

    The count is not part of the program, so one program serves every stretch between checkpoints.
    The seeds, stacked along the leading axis, train together.
    """

    def of_seed(start: Params, offset: Array, state: State, batches: Any) -> tuple[State, Array]:
        return _advance_one(
            recipe, problem._replace(start=start, offset=offset), state, batches, steps
        )

    return over_seeds(of_seed, problem.start, problem.offset, state, batches)


@partial(jax.jit, static_argnames="recipe")
def at_rest(recipe: Recipe, start: Params) -> State:
    """The state of the stacked seeds before the first step."""
    memory = jax.vmap(recipe.make_optimizer(1.0).init)(start)
    return State(jax.tree.map(jnp.zeros_like, start), memory)
