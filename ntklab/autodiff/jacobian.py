"""The product J v with the Jacobian of any function that JAX can differentiate in reverse mode."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntklab._util import checks
from ntklab.autodiff.jax_tools import placed_like
from ntklab.autodiff.jaxprs import uses

BY_ROWS = (
    "The backward pass of this function's custom_vjp cannot itself be differentiated, as one with "
    "a while_loop cannot. So each product with its Jacobian takes a backward pass for each output. "
    "The result is exact, but it takes longer."
)


def unit_like(values: Array, index: Array) -> Array:
    """Zeros like `values`, with a one at this flat index. It is 0 if the index lies outside."""
    return placed_like(values, jnp.arange(values.size) == index)


def _by_rows(value: Any, pull_back: Callable[[Any], Any], v: Any) -> Any:
    """J v, with each entry as the inner product of v and one output's gradient."""
    leaves, structure = jax.tree.flatten(value)
    firsts = np.cumsum([0, *(math.prod(leaf.shape) for leaf in leaves)]).tolist()

    @jax.checkpoint  # or the derivative in v would store the whole Jacobian
    def entry(index: Array) -> Array:
        units = [
            unit_like(leaf, index - first) for leaf, first in zip(leaves, firsts, strict=False)
        ]
        (gradient,) = pull_back(jax.tree.unflatten(structure, units))
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, v)))  # type: ignore[return-value]

    parts = jnp.split(lax.map(entry, jnp.arange(firsts[-1])), firsts[1:-1])
    shaped = [part.reshape(a.shape).astype(a.dtype) for part, a in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(structure, shaped)


def linearized(function: Callable[[Any], Any], at: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Like `jax.linearize`: the function's value, and the map v ↦ J v for its Jacobian there.

    A function with a `custom_vjp` has no forward mode. J v is then the transpose of its backward
    pass; or, if JAX cannot transpose that, it is put together from the rows of J.
    """
    if not uses(jax.make_jaxpr(lambda given: function(given))(at).jaxpr, "custom_vjp_call"):
        return jax.linearize(function, at)
    value, pull_back = jax.vjp(function, at)

    def jvp(v: Any) -> Any:
        try:
            return jax.vjp(pull_back, jax.tree.map(jnp.zeros_like, value))[1]((v,))[0]
        except Exception:  # each library has an error of its own; any other is raised again below
            product = _by_rows(value, pull_back, v)
            checks.warn(BY_ROWS)
            return product

    return value, jvp
