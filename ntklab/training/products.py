"""Products of a network's Jacobian, tangent kernel and Hessian with vectors, matrix-free."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.compiling import brief_jit, quick_jit
from ntklab.autodiff.convolutions import with_fast_convolutions
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import linearized
from ntklab.autodiff.jax_tools import over_seeds
from ntklab.autodiff.linearity import linearization_error, nudge, rounding_of
from ntklab.families.network import Network, Params, add_change, trained_part, with_trained
from ntklab.training.autodiff import Autodiff
from ntklab.training.loop import Change
from ntklab.training.measure import numbers_of_pass
from ntklab.training.objective import Objective


def _over_examples(
    learner: Autodiff, examples: int, function: Callable[[Array, Array], Any]
) -> Any:
    """The sum of `function(rows, counts)` over equal blocks of the training set.

    `rows` are a block's indices. `counts` is 1 for each of them, or 0 where it only pads the block.
    """
    size = learner.network.block_size(examples)
    rows = jnp.arange(math.ceil(examples / size) * size).reshape(-1, size)
    counts, rows = (rows < examples).astype(learner.scale.dtype), rows % examples

    def add(total: Any, block: tuple[Array, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*block)), None

    first = function(rows[0], counts[0])
    if len(rows) == 1:
        return first
    return with_fast_convolutions(lambda: lax.scan(add, first, (rows[1:], counts[1:]))[0])


def _of_seed(learner: Autodiff, change: Change, seed: Array | int) -> tuple[Autodiff, Change]:
    per_seed, change = jax.tree.map(lambda leaf: leaf[seed], (learner.per_seed, change))
    return replace(learner, per_seed=per_seed), change


@partial(quick_jit, static_argnames="objective")
def hessian_times(
    learner: Autodiff,
    change: Change,
    seed: Array,
    y: Array,
    v: Float[Array, " n"],
    objective: Objective,
) -> Float[Array, " n"]:
    """H v / α², where H is the Hessian of one seed's cost on the whole training set, with labels y.

    v and the result hold the trained weights, flattened.
    """
    learner, change = _of_seed(learner, change, seed)
    direction = ravel_pytree(change)[1](v)

    def of_block(rows: Array, counts: Array) -> Array:
        def cost(change: Change) -> Array:
            values = learner.vjp(change, rows)[0]
            return objective.loss.share * counts @ objective.per_example(values, y[rows])

        return ravel_pytree(linearized(jax.grad(cost), change)[1](direction))[0]

    return _over_examples(learner, len(y), of_block) / learner.scale**2


def _pulled_back(learner: Autodiff, change: Change, v: Float[Array, "P C"]) -> Change:
    def of_block(rows: Array, counts: Array) -> Change:
        return learner.vjp(change, rows)[1](counts[:, None] * v[rows])[0]

    return _over_examples(learner, len(v), of_block)


@quick_jit
def kernel_times(
    learner: Autodiff, change: Change, seed: Array, v: Float[Array, "P C"]
) -> Float[Array, "P C"]:
    """K v = J Jᵀ v, where K is one seed's NTK on the training set, over all pairs of outputs."""
    learner, change = _of_seed(replace(learner, scale=jnp.ones((), v.dtype)), change, seed)

    def along(x: Inputs) -> Array:
        return linearized(lambda change: learner.f(change, x), change)[1](direction)

    direction = _pulled_back(learner, change, v)
    return learner.network.at_points(along, inputs.first(learner.points, len(v)))


@brief_jit(numbers_of_pass)
def _along_change(network: Network, start: Params, change: Change, x: Inputs) -> Any:
    """f(w₀), f(w), J₀ Δ and J Δ on x for each seed, where Δ = w - w₀ is the `change`."""

    def of_seed(start: Params, change: Change) -> Array:
        def at(params: Params, x: Inputs) -> tuple[Array, Array]:
            weights = trained_part(network.layout, params)
            values, times = linearized(lambda w: network.apply(with_trained(params, w), x), weights)
            return values, times(change)

        def of_batch(x: Inputs) -> Array:
            (first, at_start), (now, at_end) = at(start, x), at(add_change(start, change), x)
            return jnp.stack([first, now, at_start, at_end], axis=1)

        return with_fast_convolutions(lambda: network.at_points(of_batch, x)).swapaxes(0, 1)

    return over_seeds(of_seed, start, change)


_nudge = brief_jit(static_argnums=1)(nudge)


def rounding_levels(network: Network, start: Params, x: Inputs, epsilon: float) -> list[float]:
    """The `rounding_of` each seed's outputs on x. `epsilon` is that of the network's floats."""
    change = _nudge(trained_part(network.layout, start), epsilon)
    measured = np.asarray(_along_change(network, start, change, x), float)
    return [rounding_of(first, now, at_start, epsilon) for first, now, at_start, _ in measured]


def linearization_errors(
    network: Network, start: Params, change: Change, x: Inputs, levels: Sequence[float]
) -> list[float]:
    """Each seed's `linearization_error` on x, given the `rounding_levels` there."""
    measured = np.asarray(_along_change(network, start, change, x), float)
    return [
        linearization_error(now - first, at_start, at_end, level)
        for (first, now, at_start, at_end), level in zip(measured, levels, strict=True)
    ]
