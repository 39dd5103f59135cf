"""The top eigenvalue of a symmetric operator on trees of arrays, as one loop of a compiled program.

The vectors may be as large as a network's weights. Only three are held, and none leaves the device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

FEWEST_STEPS, MOST_STEPS = 4, 128


class _State(NamedTuple):
    """After `steps` products: the last two basis vectors, and the tridiagonal matrix T so far."""

    steps: Array
    previous: Any
    vector: Any
    diagonal: Float[Array, " MOST_STEPS"]
    beside: Float[Array, " MOST_STEPS"]
    top: Float[Array, ""]
    has_converged: Array


def _inner(a: Any, b: Any, dtype: Any) -> Float[Array, ""]:
    products = jax.tree.map(lambda u, v: jnp.sum(u.astype(dtype) * v.astype(dtype)), a, b)
    return sum(jax.tree.leaves(products))  # type: ignore[return-value]


def _normalized(tree: Any, dtype: Any) -> tuple[Any, Float[Array, ""]]:
    """A vector over its norm, and that norm. The zero vector stays."""
    norm = jnp.sqrt(_inner(tree, tree, dtype))
    return jax.tree.map(lambda v: (v / jnp.where(norm > 0, norm, 1)).astype(v.dtype), tree), norm


def top_eigenvalue(
    times: Callable[[Any], Any], start: Any, tolerance: float
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The largest eigenvalue θ of A, given `times(v) = A v`, by Lanczos from the vector `start`.

    The second result says whether it converged within MOST_STEPS; if not, θ is too low. It has
    converged once the residual of T's top eigenvector is at most `tolerance` · |θ|, or is as small
    as the rounding of A. The basis is not kept orthogonal: that only makes copies of eigenvalues
    that have converged. If a product is not finite, θ is NaN, and counts as converged.
    """
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(start))

    def step(state: _State) -> _State:
        k, product = state.steps, times(state.vector)
        alpha, last_beta = _inner(state.vector, product, dtype), state.beside[k - 1] * (k > 0)

        def orthogonalized(w: Array, v: Array, u: Array) -> Array:
            return (w - alpha * v - last_beta * u).astype(v.dtype)

        rest = jax.tree.map(orthogonalized, product, state.vector, state.previous)
        following, beta = _normalized(rest, dtype)
        diagonal, beside = state.diagonal.at[k].set(alpha), state.beside.at[k].set(beta)
        # T has a fixed size. Its unused rows stand apart, with a value below its top eigenvalue.
        rows, low = jnp.arange(MOST_STEPS), diagonal[0] - abs(diagonal[0]) - beside[0]
        below = jnp.diag(jnp.where(rows < k, beside, 0)[:-1], -1)
        matrix = jnp.diag(jnp.where(rows <= k, diagonal, low)) + below + below.T
        values, vectors = jnp.linalg.eigh(matrix)
        top, residual = values[-1], beta * abs(vectors[k, -1])
        allowed = jnp.maximum(tolerance * abs(top), jnp.finfo(dtype).eps * abs(values).max())
        is_close, is_finite = (residual <= allowed) & (k + 1 >= FEWEST_STEPS), jnp.isfinite(beta)
        top, has_converged = jnp.where(is_finite, top, jnp.nan), is_close | (beta == 0) | ~is_finite
        return _State(k + 1, state.vector, following, diagonal, beside, top, has_converged)

    first, zeros = _normalized(start, dtype)[0], jnp.zeros(MOST_STEPS, dtype)
    state = _State(jnp.int32(0), first, first, zeros, zeros, zeros[0], jnp.bool(False))
    last = lax.while_loop(lambda now: ~now.has_converged & (now.steps < MOST_STEPS), step, state)
    return last.top, last.has_converged
