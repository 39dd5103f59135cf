"""Products with a function's Jacobian J, and the kernel J Jᵀ that they give, column by column."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ntklab.autodiff.convolutions import with_fast_convolutions
from ntklab.autodiff.jaxprs import uses


def has_own_backward_pass(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether the function has a `jax.custom_vjp` in it, and so has no forward mode."""
    program = jax.make_jaxpr(lambda *given: function(*given))(*arguments)
    return uses(program.jaxpr, "custom_vjp_call")


def linearized(function: Callable[[Any], Any], at: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Like `jax.linearize`: the function's value, and the map v ↦ J v for its Jacobian there.

    It serves a function with a `custom_vjp` too. J v is then the transpose of the backward pass.
    """
    if not has_own_backward_pass(function, at):
        return jax.linearize(function, at)
    value, pull_back = jax.vjp(function, at)
    _, transposed = jax.vjp(pull_back, jax.tree.map(jnp.zeros_like, value))
    return value, lambda v: transposed((v,))[0]


def coupled_kernel(
    left: Callable[[Any], Float[Array, "P C"]],
    right: Callable[[Any], Float[Array, "Q C"]],
    weights: Any,
    full: bool = False,
) -> Float[Array, "P Q"] | Float[Array, "P Q C C"]:
    """J J′ᵀ, where J and J′ are the Jacobians of the functions `left` and `right` of the `weights`.

    Each gives the outputs of a whole batch, so any output may depend on any example. A column of
    the kernel is one backward and one forward pass, and no Jacobian is stored.

    If `full`, the result is K[p, q, i, j] = ∇left[p, i] · ∇right[q, j]. Otherwise it is the sum of
    K[p, q, i, i] over the outputs i.
    """
    _, push_forward = linearized(left, weights)
    values, pull_back = jax.vjp(right, weights)
    count, outputs = values.shape

    def column(index: Array) -> Array:
        unit = jax.nn.one_hot(index, math.prod(values.shape), dtype=values.dtype)
        entries = push_forward(*pull_back(unit.reshape(values.shape)))
        entries = entries.astype(jnp.promote_types(entries.dtype, jnp.float32))
        return entries if full else entries[:, index % outputs]

    columns = with_fast_convolutions(lambda: lax.map(column, jnp.arange(count * outputs)))
    columns = columns.reshape(count, outputs, *columns.shape[1:])
    return columns.transpose(2, 0, 3, 1) if full else columns.sum(axis=1).T
