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
from ntklab.kernels.precision import AnyArray, current_device, float64
from ntklab.model import network
from ntklab.model.mlp import MLP


class Factor(NamedTuple):
    """One layer's input h and its δ for every output. Their outer product is the gradient."""

    h: Float[AnyArray, "*seeds P fan_in"]
    delta: Float[AnyArray, "*seeds P outputs fan_out"]


def gradient_factors(net: MLP, params: network.Params, seen: network.Pass) -> list[Factor]:
    """The factors of every layer at the inputs of the forward pass `seen`."""

    def deltas_of(output: Float[Array, " outputs"]) -> list[Array]:
        return network.backward(net, params, seen, jnp.broadcast_to(output, seen.output.shape))

    deltas = jax.vmap(deltas_of, out_axes=1)(jnp.eye(net.outputs, dtype=seen.output.dtype))
    return [Factor(h, delta) for h, delta in zip(seen.inputs, deltas, strict=True)]


def input_grams(
    net: MLP, left: list[Factor], right: list[Factor]
) -> list[Float[AnyArray, "P1 P2"]]:
    """a² h · h' + c² for each layer, from float64 factors."""
    grams = []
    for index, (one, two) in enumerate(zip(left, right, strict=True)):
        a, c = network.gains(net, index, one.h.shape[1])
        grams.append(a**2 * (one.h @ two.h.T) + c**2)
    return grams


def mean_kernel(net: MLP, left: list[Factor], right: list[Factor]) -> Float[AnyArray, "P1 P2"]:
    """The kernel between two sets of float64 factors, averaged over the outputs."""
    kernel: Any = 0.0
    for gram, one, two in zip(input_grams(net, left, right), left, right, strict=True):
        gram *= one.delta.reshape(len(one.h), -1) @ two.delta.reshape(len(two.h), -1).T
        kernel += gram
    return kernel / net.outputs


def full_kernel(net: MLP, left: list[Factor], right: list[Factor]) -> Float[AnyArray, "P1 C P2 C"]:
    """The same for every pair of outputs."""
    kernel: Any = 0.0
    for gram, one, two in zip(input_grams(net, left, right), left, right, strict=True):
        units = one.delta.shape[2]
        overlap = one.delta.reshape(-1, units) @ two.delta.reshape(-1, units).T
        overlap = overlap.reshape(len(gram), net.outputs, -1, net.outputs)
        overlap *= gram[:, None, :, None]
        kernel += overlap
    return kernel


def _factors_at(
    net: MLP, params: network.Params, x: Float[Array, "P dim"], full: bool
) -> list[Factor]:
    """The factors at x. Unless `full`, they serve only for `mean_kernel`."""
    seen = network.forward(net, params, x)
    factors = gradient_factors(net, params, seen)
    if not full and net.outputs > 1:
        # In the last hidden layer δ is φ'(z) times a readout weight. Summed over the outputs,
        # δ · δ' is therefore that of one output whose weights are the norms of the readout's rows.
        norms = jnp.linalg.norm(params[-1].w, axis=1, keepdims=True)
        merged = (*params[:-1], params[-1]._replace(w=norms))
        delta = network.backward(net, merged, seen, jnp.ones((len(x), 1), x.dtype))[-2]
        factors[-2] = factors[-2]._replace(delta=delta[:, None])
    return factors


@partial(jax.jit, static_argnames=("net", "full"))
def _kernel(
    net: MLP,
    params: network.Params,
    x1: Float[Array, "P1 dim"],
    x2: Float[Array, "P2 dim"] | None,
    full: bool,
) -> Array:
    """Compiled, unlike a sweep's many small kernels: a large one gains from XLA's own threads."""

    def part(factors: list[Factor], rows: slice = slice(None)) -> list[Factor]:
        return jax.tree.map(lambda leaf: leaf[rows].astype(float), factors)

    left = _factors_at(net, params, x1, full)
    right = left if x2 is None else _factors_at(net, params, x2, full)
    if full:
        return jnp.transpose(full_kernel(net, part(left), part(right)), (0, 2, 1, 3))
    if x2 is not None or len(x1) < 256:
        return jnp.asarray(mean_kernel(net, part(left), part(right)))
    half = len(x1) // 2  # the matrix is symmetric, so three of its quarters will do
    top, bottom = part(left, slice(half)), part(left, slice(half, None))
    corner = mean_kernel(net, top, bottom)
    return jnp.block(
        [[mean_kernel(net, top, top), corner], [corner.T, mean_kernel(net, bottom, bottom)]]
    )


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
    rows, columns = checks.kernel_inputs(x1, x2)
    points = rows.astype(dtype), None if x2 is None else columns.astype(dtype)
    with float64():
        layers = network.as_layers(net, params, rows.shape)
        inputs = jax.device_put((layers, *points), current_device())
        return np.array(_kernel(net, *inputs, full))
