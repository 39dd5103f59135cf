"""The public functions of a network: its weights, its output and its kernels."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.families import parameters, vetting
from ntklab.families.mlp import Layer, Layers, MLPNetwork
from ntklab.families.registry import network_of
from ntklab.kernels.blocks import even_block, in_blocks
from ntklab.kernels.empirical import Factor, FactorShape, full_kernel, mean_kernel, most_rows
from ntklab.kernels.precision import current_device, float64, full_precision, is_traced, is_tracing
from ntklab.kernels.tracing import Backward
from ntklab.model.custom import AnyModel, Model
from ntklab.model.mlp import MLP, kernel_width


def init(net: MLP, key: Array, input_dim: int, width: int) -> Layers:
    """Draw the initial weights: one `Layer(w, b)` per layer, with `w` of shape (fan_in, fan_out).

    The dtype is JAX's default float. The draw is the same in float32 and in float64. With
    `b_std = 0` the biases start at zero.

    >>> [layer.w.shape for layer in init(MLP(depth=1), jax.random.key(0), 8, 64)]
    [(8, 64), (64, 1)]
    """
    input_dim, width = checks.whole("input_dim", input_dim), checks.whole("width", width)
    if not (
        isinstance(key, Array | np.ndarray)
        and (key.ndim or not jnp.issubdtype(key.dtype, np.number))
    ):
        raise Refusal(f"key must be a random key, such as jax.random.key(0), not {key!r}")
    network = MLPNetwork.of(checks.instance("net", net, MLP), width, (input_dim,), net.outputs)
    draws = network.drawn(key, jnp if is_tracing() else np)
    arrays = [jax.device_put(draw(slice(None))) for draw in draws]
    return tuple(map(Layer, arrays[::2], arrays[1::2]))


def _mlp_with(
    net: MLP, params: Sequence[Any], x_shape: tuple[int, ...]
) -> tuple[MLPNetwork, Layers]:
    """The network of these (w, b) pairs, with muP's factor in its readout, and they as layers."""
    layers = tuple(Layer(jnp.asarray(w), jnp.ravel(jnp.asarray(b))) for w, b in params)
    dim, width = layers[0].w.shape
    network = MLPNetwork.of(net, width, (dim,), layers[-1].w.shape[1])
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
    x = jnp.asarray(x)
    network, layers = _mlp_with(checks.instance("net", net, MLP), params, x.shape)
    with full_precision():
        return network.apply(layers, x)


def _inputs(x1: Any, x2: Any, flat: bool) -> tuple[Any, Any]:
    """A kernel's two sets of inputs, checked as far as they are known. `x2` defaults to `x1`."""

    def checked(name: str, x: Any) -> Any:
        if is_traced(x):
            return jnp.asarray(x)
        values = checks.matrix(name, x) if flat else checks.finite_array(name, x)
        given = np.asarray(x)  # tokens and half precision keep their type
        return values if flat or given.dtype in (np.float32, np.float64) else given

    rows = checked("x1", x1)
    columns = rows if x2 is None else checked("x2", x2)
    if not (rows.ndim and rows.size and columns.size) or (flat and rows.ndim != 2):
        raise Refusal(f"x1 and x2 must have one row per example, not the shape {rows.shape}")
    if rows.shape[1:] != columns.shape[1:]:
        one, two = (" × ".join(map(str, x.shape[1:])) for x in (rows, columns))
        raise Refusal(f"x1 has {one} features and x2 has {two}")
    return rows, columns


def _analytic(net: AnyModel, kind: str, x1: Any, x2: Any, width: int | None, block: int) -> Any:
    rows, columns = _inputs(x1, x2, flat=not checks.instance("net", net, MLP, Model).takes_images)
    shape = net if isinstance(net, MLP) else net.shape
    if shape is None and width is None:
        raise Refusal("the kernel of your own model may depend on its width; pass width=")
    width = kernel_width(shape or MLP(), width, kind)
    if isinstance(limit := network_of(net, width, rows.shape[1:], 1).limit(), str):
        raise Refusal(f"this model has no infinite-width kernel: {limit}")
    if is_traced(rows, columns):
        rows, columns = jnp.asarray(rows, float), jnp.asarray(columns, float)
        with full_precision():
            kernel = limit.mend(limit.between(rows, columns, kind), rows, columns, kind)
    else:
        rows = rows.astype(float, copy=False)
        columns = rows if x2 is None else columns.astype(float, copy=False)
        kernel = limit.matrix(rows, columns, kind, checks.whole("block_size", block))
    kernel *= width ** (2 * net.scaling.output_power)
    return kernel


def analytic_ntk(
    net: AnyModel,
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
        net: An MLP, or a Model of stax layers. Its outputs are independent in the limit, and
            share this kernel.
        x1: The inputs x, of shape (P1, dim), or images for a Model.
        x2: The inputs x'; by default `x1`.
        width: Asks for the kernel that `empirical_ntk` scatters about at this width. "standard"
            needs it. "mup" gives the "ntk" kernel without it, and that kernel / width with it.
        block_size: The most rows and columns computed at once. It bounds the working memory.

    >>> analytic_ntk(MLP(depth=1, w_std=1.0, b_std=0.0), [[1.0], [-1.0]]).round(6)
    array([[1., 0.],
           [0., 1.]])
    """
    return _analytic(net, "ntk", x1, x2, width, block_size)


def analytic_nngp(
    net: AnyModel,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    width: int | None = None,
    block_size: int = 1024,
) -> Float[np.ndarray, "P1 P2"]:
    """The covariance E[f(x) f(x')] of the initial function. Arguments as for `analytic_ntk`."""
    return _analytic(net, "nngp", x1, x2, width, block_size)


class Gradients(NamedTuple):
    """How to get a function's gradients in factors."""

    at: Callable[[Any, Any], list[Factor]]
    shapes: list[FactorShape]
    outputs: int


@partial(jax.jit, static_argnames="full")
def _mlp_factors(network: MLPNetwork, params: Layers, x: Array, full: bool) -> list[Factor]:
    return jax.tree.map(lambda leaf: leaf.astype(float), network.factors(params, x, full))


@partial(jax.jit, static_argnames=("outputs", "full"))
def _contract(left: list[Factor], right: list[Factor], outputs: int, full: bool) -> Any:
    return full_kernel(left, right) if full else mean_kernel(left, right, outputs)


def _of_function(
    f: Callable[..., Any], params: Any, x: Any, full: bool
) -> tuple[Gradients, list[Any]]:
    """Trace the backward pass of f. Nothing is kept, since f may have changed by the next call."""
    tree, arrays = parameters.split(
        params, "net", parameters.is_linen(f), Array | np.ndarray | np.inexact
    )
    if not any(tree.is_weight):
        raise Refusal("params holds no arrays of floats, so there is nothing to differentiate")
    arrays = [jnp.asarray(array) for array in arrays]

    def of_weights(weights: list[Array], x: Array) -> Array:
        with jax.numpy_rank_promotion("allow"):
            output = f(tree.joined(weights), x)
        if jnp.shape(output)[:1] != x.shape[:1]:
            raise Refusal(
                f"net must give a row for each example, not the shape {jnp.shape(output)}"
            )
        vetting.check_real("net", output)
        return output.reshape(len(x), -1)

    with vetting.explained("net"):
        vetting.check_separate("net", of_weights, arrays, x)
        backward = Backward(of_weights, arrays, x, tree.is_weight)
    shapes = [cut.shape for cut in backward.cuts(full)]
    return Gradients(
        jax.jit(partial(backward.factors, full=full)), shapes, backward.outputs
    ), arrays


def empirical_ntk(
    net: MLP | Callable[[Any, Any], Any],
    params: Any,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    full: bool = False,
) -> Float[np.ndarray, "P1 P2"] | Float[np.ndarray, "P1 P2 outputs outputs"]:
    """K(x, x') = ∇_w f(x; w) · ∇_w f(x'; w), averaged over the outputs. It is exact.

    The gradients have the dtype of `params`. They are multiplied and summed in float32 or better
    (an MLP's in float64), in blocks that fit in memory. Under `jax.jit`, `grad` or `vmap` the
    kernel is a JAX array, made in one block.

    A function is traced and compiled at each call, since it may have changed. To pay for that only
    once, wrap the call: `jax.jit(lambda params, x: empirical_ntk(f, params, x))`.

    Args:
        net: The network f: an MLP, or any JAX function `f(params, x)` that gives a row of outputs
            for each example in x, and treats each example by itself.
        params: The weights w: as `init` returns them, or any tree that `f` takes. Its arrays of
            floats are differentiated; a plain Python number in it is a constant. Of Flax's
            variables only the parameters are: linen's "params", or each `nnx.Param` once.
        x1: The inputs x, one for each index of the first axis.
        x2: The inputs x'; by default `x1`.
        full: Return K[p, q, i, j] = ∇f_i(x_p) · ∇f_j(x'_q) for every pair of outputs.

    >>> empirical_ntk(lambda w, x: x @ w, np.zeros((2, 1)), [[1.0, 2.0], [0.0, 3.0]])
    array([[5., 6.],
           [6., 9.]])
    """
    if not (is_mlp := isinstance(net, MLP)) and not callable(net):
        raise Refusal(
            f"net must be an MLP or a function f(params, x), not {type(net).__name__}; for a "
            "Model, pass the apply function that its build returns"
        )
    rows, columns = _inputs(x1, x2, flat=is_mlp)
    floats = [
        leaf.dtype for leaf in jax.tree.leaves(params) if getattr(leaf, "dtype", 0) == np.float64
    ]
    dtype = np.result_type(np.float32, *floats)
    traced = is_traced(params, rows, columns) or (not is_mlp and is_tracing())
    if traced:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    if rows.dtype in (np.float32, np.float64):
        rows = rows.astype(dtype)
        columns = rows if x2 is None else columns.astype(dtype)
    precision = full_precision() if traced or not (is_mlp or floats) else float64()
    with precision, nullcontext() if traced else jax.core.eval_context():
        weights: Sequence[Any]
        if isinstance(net, MLP):
            network, weights = _mlp_with(net, params, rows.shape)
            at = partial(_mlp_factors, network, full=full)
            gradients = Gradients(at, network.factor_shapes(full), network.layout.outputs)
        else:
            gradients, weights = _of_function(net, params, rows, full)
        between = partial(_contract, outputs=gradients.outputs, full=full)
        if traced:
            left = gradients.at(weights, rows)
            return between(left, left if x2 is None else gradients.at(weights, columns))
        most = most_rows(gradients.shapes, full)
        if x2 is None and len(rows) >= (
            256 if is_mlp else 128
        ):  # the matrix is symmetric, so three quarters will do
            most = min(most, math.ceil(len(rows) / 2))
        kernel = np.empty((len(rows), len(columns), *[gradients.outputs] * (2 * full)))
        block = even_block(len(rows), most), even_block(len(columns), most)
        at = partial(gradients.at, jax.device_put(weights, current_device()))
        in_blocks(kernel, between, rows, columns, block, at, held=4)
    if not (is_mlp or np.isfinite(kernel).all()):
        raise Refusal(
            "the gradients of net are not finite at these inputs; if it computes in half "
            "precision, scale the inputs down or use float32"
        )
    return kernel
