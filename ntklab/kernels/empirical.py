"""The NTK of a finite network, summed layer by layer. No Jacobian is formed.

A layer z = a h W + c b adds (a² h · h' + c²)(δ · δ') to ∇f(x) · ∇f(x'), where δ = ∂f/∂z.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab import checks
from ntklab.kernels.precision import float64, here
from ntklab.model import network
from ntklab.model.mlp import MLP


class Factor(NamedTuple):
    """One layer's input h and its δ for every output. Their outer product is the gradient."""

    h: Float[Array, "*seeds P fan_in"]
    delta: Float[Array, "*seeds P outputs fan_out"]


def gradient_factors(net: MLP, params: network.Params, seen: network.Pass) -> list[Factor]:
    """The factors of every layer at the inputs of the forward pass `seen`."""

    def deltas_of(output: Float[Array, " outputs"]) -> list[Array]:
        return network.backward(net, params, seen, jnp.broadcast_to(output, seen.output.shape))

    deltas = jax.vmap(deltas_of, out_axes=1)(jnp.eye(net.outputs, dtype=seen.output.dtype))
    return [Factor(h, delta) for h, delta in zip(seen.inputs, deltas, strict=True)]


def input_grams(net: MLP, left: list[Factor], right: list[Factor]) -> list[Float[Array, "P1 P2"]]:
    """a² h · h' + c² for each layer. Call it under `float64()`."""
    grams = []
    for index, (one, two) in enumerate(zip(left, right, strict=True)):
        a, c = network.gains(net, index, one.h.shape[1])
        grams.append(a**2 * (one.h.astype(float) @ two.h.astype(float).T) + c**2)
    return grams


@partial(jax.jit, static_argnames=("net", "full"))
def contract(
    net: MLP, left: list[Factor], right: list[Factor], full: bool = False
) -> Float[Array, "P1 P2"] | Float[Array, "P1 outputs P2 outputs"]:
    """The kernel between two sets of factors. Call it under `float64()`."""
    kernel: Any = 0.0
    for gram, one, two in zip(input_grams(net, left, right), left, right, strict=True):
        rows = (lambda d: d.reshape(-1, d.shape[2])) if full else (lambda d: d.reshape(len(d), -1))
        overlap = rows(one.delta).astype(float) @ rows(two.delta).astype(float).T
        if full:
            kernel += gram[:, None, :, None] * overlap.reshape(
                len(gram), net.outputs, -1, net.outputs
            )
        else:
            kernel += gram * overlap / net.outputs
    return kernel


@partial(jax.jit, static_argnums=0)
def _factors_at(net: MLP, params: network.Params, x: Float[Array, "P dim"]) -> list[Factor]:
    return gradient_factors(net, params, network.forward(net, params, x))


def empirical_ntk(
    net: MLP,
    params: Sequence[Any],
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    full: bool = False,
) -> Float[np.ndarray, "P1 P2"] | Float[np.ndarray, "P1 P2 outputs outputs"]:
    """K(x, x') = ∇_w f(x; w) · ∇_w f(x'; w), averaged over the outputs.

    The passes run in the dtype of `params`, and the products and sums in float64.

    Args:
        net: The network f.
        params: The weights w, as `init` returns them.
        x1: The inputs x, of shape (P1, dim).
        x2: The inputs x', of shape (P2, dim); by default `x1`.
        full: Return K[p, q, i, j] = ∇f_i(x_p) · ∇f_j(x'_q) for every pair of outputs.
    """
    dtype = np.result_type(np.float32, *(leaf.dtype for leaf in jax.tree.leaves(params)))

    def factors(name: str, x: ArrayLike) -> list[Factor]:
        points = checks.matrix(name, x).astype(dtype)
        with jax.enable_x64(dtype == np.float64), network.full_precision():
            return _factors_at(net, network.as_layers(net, params, points.shape), points)

    left = factors("x1", x1)
    right = left if x2 is None else factors("x2", x2)
    with float64():
        kernel = np.array(contract(net, here(left), here(right), full))
    return kernel.transpose(0, 2, 1, 3) if full else kernel
