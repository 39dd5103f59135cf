"""The infinite-width NTK and NNGP kernels, computed by neural-tangents."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab import checks
from ntklab.kernels import _neural_tangents
from ntklab.kernels.precision import float64
from ntklab.model.mlp import MLP, kernel_width, layer_shapes

# tanh has no closed form. Gauss-Hermite quadrature is good to about 1e-7 with 100 nodes up to a
# pre-activation variance of 2.5, and needs more nodes in proportion to the variance beyond that.
TANH_NODES, TANH_VARIANCE, MOST_TANH_NODES = 100, 2.5, 1600


def analytic_ntk(
    net: MLP,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    width: int | None = None,
    block_size: int = 1024,
) -> Float[np.ndarray, "P1 P2"]:
    """The limit of K(x, x') = ∇f(x) · ∇f(x') at infinite width, for one output, in float64.

    Args:
        net: The network. Its outputs are independent in the limit, and share this kernel.
        x1: The inputs x, of shape (P1, dim).
        x2: The inputs x', of shape (P2, dim); by default `x1`.
        width: Asks for the kernel that `empirical_ntk` scatters about at this width. "standard"
            needs it. "mup" gives the "ntk" kernel without it, and that kernel / width with it.
        block_size: The most rows and columns computed at once. It bounds the working memory.
    """
    return analytic_kernel(net, "ntk", x1, x2, width=width, block_size=block_size)


def analytic_nngp(
    net: MLP,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    width: int | None = None,
    block_size: int = 1024,
) -> Float[np.ndarray, "P1 P2"]:
    """The covariance E[f(x) f(x')] of the initial function. Arguments as for `analytic_ntk`."""
    return analytic_kernel(net, "nngp", x1, x2, width=width, block_size=block_size)


def stax_network(net: MLP, width: int, tanh_nodes: int = TANH_NODES) -> tuple[Callable, ...]:
    """neural-tangents' (init, apply, kernel) functions for `net`, without muP's output scale."""
    stax = _neural_tangents.load("stax")
    if net.activation == "tanh":
        with _neural_tangents.quietly():  # it warns of the accuracy, which _tanh_nodes sees to
            phi = stax.ElementwiseNumerical(jnp.tanh, tanh_nodes, lambda z: 1 - jnp.tanh(z) ** 2)
    else:
        phi = {"relu": stax.Relu, "erf": stax.Erf, "gelu": stax.Gelu}[net.activation]()
    # The quadrature divides by the variance, which is 0 for a zero input without a bias.
    b_std = net.b_std or (1e-14 if net.activation == "tanh" else 0.0)
    style = "standard" if net.parameterization == "standard" else "ntk"
    hidden = [stax.Dense(width, net.w_std, b_std, style), phi] * net.depth
    return stax.serial(*hidden, stax.Dense(net.outputs, net.w_std, b_std, style))


@lru_cache(maxsize=64)
def _compiled(net: MLP, kind: str, width: int, tanh_nodes: int) -> Callable[..., Any]:
    kernel = stax_network(net, width, tanh_nodes)[2]
    return jax.jit(lambda x1, x2: kernel(x1, x2, kind))


def analytic_kernel(
    net: MLP,
    kind: str,
    x1: ArrayLike,
    x2: ArrayLike | None,
    *,
    width: int | None = None,
    block_size: int = 1024,
    refinement: int = 1,
) -> Float[np.ndarray, "P1 P2"]:
    """The "ntk" or "nngp" kernel. `refinement` multiplies the nodes of tanh's quadrature."""
    width, block_size = kernel_width(net, width, kind), checks.whole("block_size", block_size)
    rows, columns = checks.kernel_inputs(x1, x2)
    nodes = 0
    if net.activation == "tanh":
        nodes = refinement * _tanh_nodes(net, np.concatenate([rows, columns]))
        block_size = min(block_size, max(1, 3200 // nodes))  # nodes² values stand behind an entry
    with float64(), jax.numpy_rank_promotion("allow"):
        block = _compiled(net, kind, width if net.parameterization == "standard" else 1, nodes)
        kernel = _in_blocks(block, rows, columns, block_size)
    if net.activation == "relu":
        _mend_coincident(kernel, rows, columns, _relu_diagonal(net, kind, width, rows))
    if not np.isfinite(kernel).all():
        raise ValueError("the kernel overflows float64; rescale the inputs, or lower model.w_std")
    if net.parameterization == "mup":
        kernel /= width
    return kernel


def _in_blocks(
    block: Callable[..., Any],
    x1: Float[np.ndarray, "P1 dim"],
    x2: Float[np.ndarray, "P2 dim"],
    most: int,
) -> Float[np.ndarray, "P1 P2"]:
    """Fill the matrix from blocks of one shape, so that one compiled program serves them all."""
    tall, wide = (min(most, 2 ** math.ceil(math.log2(len(x)))) for x in (x1, x2))
    kernel = np.empty((len(x1), len(x2)))
    for i in range(0, len(x1), tall):
        for j in range(i if x1 is x2 else 0, len(x2), wide):
            part = kernel[i : i + tall, j : j + wide]
            padded = (  # np.resize pads by repeating the rows
                np.resize(x1[i : i + tall], (tall, x1.shape[1])),
                np.resize(x2[j : j + wide], (wide, x2.shape[1])),
            )
            part[:] = np.asarray(block(*padded))[: part.shape[0], : part.shape[1]]
            if x1 is x2:
                kernel[j : j + wide, i : i + tall] = (part + part.T) / 2 if i == j else part.T
    return kernel


def _tanh_nodes(net: MLP, x: Float[np.ndarray, "P dim"]) -> int:
    first = net.w_std**2 * np.mean(x**2, axis=1).max()
    variance = max(first, net.w_std**2 if net.depth > 1 else 0) + net.b_std**2
    nodes = TANH_NODES * 2 ** math.ceil(math.log2(max(1, variance / TANH_VARIANCE)))
    if nodes > MOST_TANH_NODES:
        raise ValueError(
            f"the tanh kernel cannot be integrated accurately at a pre-activation variance of "
            f"{variance:.3g}, only up to {TANH_VARIANCE * MOST_TANH_NODES / TANH_NODES:g}; "
            "scale the inputs down, lower model.w_std, or use erf"
        )
    return nodes


def _relu_diagonal(
    net: MLP, kind: str, width: int, x: Float[np.ndarray, "P dim"]
) -> Float[np.ndarray, " P"]:
    """K(x, x), from E[φ(z)²] = E[z²] / 2 and E[φ'(z)²] = 1/2."""
    square, ntk = np.mean(x**2, axis=1), np.zeros(len(x))
    for fan_in, _ in layer_shapes(net, x.shape[1], width):
        nngp = net.w_std**2 * square + net.b_std**2
        own = fan_in * square + 1 if net.parameterization == "standard" else nngp
        square, ntk = nngp / 2, own + net.w_std**2 * ntk / 2
    return ntk if kind == "ntk" else nngp


def _mend_coincident(
    kernel: Float[np.ndarray, "P1 P2"],
    x1: Float[np.ndarray, "P1 dim"],
    x2: Float[np.ndarray, "P2 dim"],
    diagonal: Float[np.ndarray, " P1"],
) -> None:
    """Write the exact K(x, x) wherever the two inputs are the same point.

    There the ReLU recursion takes the square root of a rounding error and keeps only eight digits.
    That is enough to hide that repeated inputs make the matrix singular.
    """
    columns_of: dict[bytes, list[int]] = {}
    for j, point in enumerate(x2 + 0.0):  # adding zero turns -0.0 into 0.0
        columns_of.setdefault(point.tobytes(), []).append(j)
    for i, point in enumerate(x1 + 0.0):
        kernel[i, columns_of.get(point.tobytes(), [])] = diagonal[i]
