"""The public functions of a network: its weights, its output and its analytic kernels.

A network is described without its width: by an `MLP`, or by a `Model`, which wraps a function that
builds any JAX model. A `Limit` computes its NTK and NNGP kernel at infinite width.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from ntklab._util import checks, references, tensors
from ntklab._util.checks import Refusal
from ntklab.autodiff.jax_tools import full_precision, is_traced, is_tracing
from ntklab.config.descriptions.architecture import Architecture, check_model, kernel_width
from ntklab.config.descriptions.custom import Model
from ntklab.config.descriptions.mlp import MLP
from ntklab.kernels.analytic import Limit, StaxLimit
from ntklab.networks.adapters.building import builder_of
from ntklab.networks.mlp import Layer, Layers, MLPNetwork, as_layers
from ntklab.networks.network import NetworkSpec
from ntklab.networks.registry import network_of

NO_LIMIT = (
    "this model has no infinite-width kernel: only an MLP or a network of stax layers has one. For "
    "its own kernel at given weights, call empirical_ntk(model, params, x); kernel_regression "
    "takes that, and with k_self gives a variance too"
)


def init(net: MLP, key: Array, input_dim: int, width: int) -> Layers:
    """Draw the initial weights: one `Layer(w, b)` per layer, with `w` of shape (fan_in, fan_out).

    The dtype is JAX's default float. The draw is the same in float32 and in float64. With
    `b_std = 0` the biases start at zero.

    >>> [layer.w.shape for layer in init(MLP(depth=1), jax.random.key(0), 8, 64)]
    [(8, 64), (64, 1)]
    """
    input_dim, width = checks.whole("input_dim", input_dim), checks.whole("width", width)
    is_array = isinstance(key, Array | np.ndarray)
    if not is_array or (key.ndim == 0 and jnp.issubdtype(key.dtype, np.number)):
        raise Refusal(f"key must be a random key, such as jax.random.key(0), not {key!r}")
    checks.instance("net", net, MLP)
    network = MLPNetwork.of(net, NetworkSpec(width, (input_dim,), net.outputs))
    drawers = network.row_drawers(key, jnp if is_tracing() else np)
    return as_layers([jax.device_put(draw(slice(None))) for draw in drawers])


def is_an_mlp(net: Any) -> bool:
    """Whether the network that a public function is given is an MLP, and not a function."""
    return isinstance(net, MLP)


def is_stax(net: Any) -> bool:
    """Whether this is a bare network of stax layers: its functions init, apply and kernel."""
    return isinstance(net, tuple) and len(net) == 3 and all(map(callable, net))


def mlp_with(
    net: MLP, params: Sequence[Any], x_shape: tuple[int, ...], wrt: Any = None
) -> tuple[MLPNetwork, Layers]:
    """The network that these (w, b) pairs belong to, and the pairs as layers.

    muP's factor on the output, width ** `output_power`, goes into the readout's `gains`, the
    constants that multiply a layer's weights and biases. (Training applies that factor elsewhere.)
    `x_shape` is checked too. `wrt` names the layers that have gradients, if not all do.
    """
    checks.not_torch("params", *jax.tree.leaves(params))
    layers = tuple(Layer(jnp.asarray(w), jnp.ravel(jnp.asarray(b))) for w, b in params)
    dim, width = layers[0].w.shape
    trained = None if wrt is None else checks.names("wrt", wrt)
    network = MLPNetwork.of(net, NetworkSpec(width, (dim,), layers[-1].w.shape[1], trained))
    shapes = [layer.w.shape for layer in layers]
    if shapes != (expected := [leaf.shape for leaf in network.layout.leaves[::2]]):
        raise Refusal(
            f"params has weights of shapes {shapes}, but this MLP needs {expected}; "
            "make them with ntklab.init and the same MLP"
        )
    if len(x_shape) != 2 or x_shape[1] != dim:
        raise Refusal(f"the inputs must have shape (examples, {dim}), not {x_shape}")
    gains = np.array(network.gains)
    gains[-1] *= width**net.scaling.output_power
    return replace(network, gains=gains), layers


def apply(net: MLP, params: Sequence[Any], x: ArrayLike) -> Float[Array, "P outputs"]:
    """The network's output f(x; w), for `x` of shape (P, input_dim). It can be differentiated.

    This is not what `train` fits, which by default is f(x; w) - f(x; w₀): use `Trained.predict`.

    >>> params = init(MLP(), jax.random.key(0), 8, 64)
    >>> apply(MLP(), params, np.ones((5, 8))).shape
    (5, 1)
    """
    x = jnp.asarray(tensors.as_numpy(x) if tensors.is_tensor(x) else x)
    network, layers = mlp_with(checks.instance("net", net, MLP), params, x.shape)
    with full_precision():
        return network.apply(layers, x)


def kernel_inputs(x1: Any, x2: Any, flat: bool, name: str = "x1") -> tuple[Any, Any]:
    """Check and return a kernel's two sets of inputs, which must be matrices if `flat`.

    If `x2` is None, the second set is the first. `name` is what messages call the first.
    """

    def checked(name: str, x: Any) -> Any:
        if is_traced(x):
            return jnp.asarray(x)
        return checks.matrix(name, x) if flat else checks.finite(name, x)  # tokens keep their type

    rows = checked(name, x1)
    columns = rows if x2 is None else checked("x2", x2)
    if not (rows.ndim and rows.size and columns.size) or (flat and rows.ndim != 2):
        raise Refusal(f"the inputs must have one row per example, not the shape {rows.shape}")
    if rows.shape[1:] != columns.shape[1:]:
        one, two = (" × ".join(map(str, x.shape[1:])) for x in (rows, columns))
        raise Refusal(f"x1 has {one} features and x2 has {two}")
    return rows, columns


def _limit_of(
    net: Any, kind: str, shape: tuple[int, ...], width: int | None
) -> tuple[Limit, float]:
    """A model's kernels at infinite width, for inputs of this shape; and the factor on them."""
    if is_stax(net):
        return StaxLimit(partial(net[2])), 1.0
    net = net.loaded(references.Loader())
    if (
        isinstance(net, Model)
        and not builder_of(net)(width or net.traits.default_widths[0], 1).kernel
    ):
        raise Refusal(NO_LIMIT)
    width = kernel_width(net, width, kind)
    network = network_of(net, NetworkSpec(width, shape, 1))
    if (limit := network.limit) is None:
        raise Refusal(f"this model has no infinite-width kernel: {network.why_no_limit}")
    return limit, width ** (2 * net.scaling.output_power)


def _analytic(net: Any, kind: str, x1: Any, x2: Any, width: int | None, block: int) -> Any:
    checks.not_torch("net", net)
    if callable(net):
        raise Refusal(NO_LIMIT)
    takes_images = is_stax(net) or check_model("net", net).traits.takes_images
    rows, columns = kernel_inputs(x1, x2, flat=not takes_images)
    limit, factor = _limit_of(
        net, kind, rows.shape[1:], checks.optional(checks.whole)("width", width)
    )
    kernel: Any
    if is_traced(rows, columns):
        rows, columns = jnp.asarray(rows, float), jnp.asarray(columns, float)
        with full_precision():
            kernel = limit.between(rows, columns, kind)
            kernel = limit.with_exact_diagonal(kernel, rows, columns, kind)
    else:
        rows = rows.astype(float, copy=False)
        columns = rows if x2 is None else columns.astype(float, copy=False)
        kernel = limit.matrix(rows, columns, kind, checks.whole("block_size", block))
    kernel *= factor
    return kernel


def analytic_ntk(
    net: Architecture,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    width: int | None = None,
    block_size: int = 1024,
) -> Float[np.ndarray, "P1 P2"]:
    """The limit of K(x, x') = ∇f(x) · ∇f(x') at infinite width, for one output, in float64.

    Under `jax.jit`, `grad` or `vmap` it is a JAX array in JAX's default float, made in one block.
    The kernel of relu, leaky_relu or abs has a cusp where x = x'; its derivative there is the mean
    of those on opposite sides.

    Args:
        net: An MLP, or a network of stax layers, bare or as a Model. Its outputs are independent in
            the limit, and share this kernel.
        x1: The inputs x, of shape (P1, dim), or images for a Model.
        x2: The inputs x'; by default `x1`.
        width: Asks for the kernel that `empirical_ntk` scatters about at this width. The "standard"
            parameterization needs a width. "mup" gives the kernel of the "ntk" parameterization
            without a width, and that kernel / width with one.
        block_size: The most rows and columns computed at once. It bounds the working memory.

    >>> analytic_ntk(MLP(depth=1, w_std=1.0, b_std=0.0), [[1.0], [-1.0]]).round(6)
    array([[1., 0.],
           [0., 1.]])
    """
    return _analytic(net, "ntk", x1, x2, width, block_size)


def analytic_nngp(
    net: Architecture,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    width: int | None = None,
    block_size: int = 1024,
) -> Float[np.ndarray, "P1 P2"]:
    """The covariance E[f(x) f(x')] of the initial function. Arguments as for `analytic_ntk`."""
    return _analytic(net, "nngp", x1, x2, width, block_size)
