"""The public functions of a network: its weights, its output and its kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.families import parameters, vetting
from ntklab.families.mlp import Layer, Layers, MLPNetwork, as_layers
from ntklab.families.network import NetworkSpec
from ntklab.families.registry import network_of
from ntklab.kernels import inputs
from ntklab.kernels.empirical import Factor, TangentKernel, full_kernel, mean_kernel
from ntklab.kernels.jax_tools import float64, full_precision, is_traced, is_tracing, select_seed
from ntklab.kernels.tracing import Backward
from ntklab.model.architecture import Architecture, check_model, kernel_width
from ntklab.model.mlp import MLP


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


def _mlp_with(
    net: MLP, params: Sequence[Any], x_shape: tuple[int, ...]
) -> tuple[MLPNetwork, Layers]:
    """The network that these (w, b) pairs belong to, and the pairs as layers.

    Unlike a network in training, it has muP's factor in its readout. `x_shape` is checked too.
    """
    layers = tuple(Layer(jnp.asarray(w), jnp.ravel(jnp.asarray(b))) for w, b in params)
    dim, width = layers[0].w.shape
    network = MLPNetwork.of(net, NetworkSpec(width, (dim,), layers[-1].w.shape[1]))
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
    """Check and return a kernel's two sets of inputs, which must be matrices if `flat`.

    If `x2` is None, the second set is the first.
    """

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


def _analytic(net: Architecture, kind: str, x1: Any, x2: Any, width: int | None, block: int) -> Any:
    rows, columns = _inputs(x1, x2, flat=not check_model("net", net).traits.takes_images)
    width = kernel_width(net, width, kind)
    network = network_of(net, NetworkSpec(width, rows.shape[1:], 1))
    if (limit := network.limit) is None:
        raise Refusal(f"this model has no infinite-width kernel: {network.why_no_limit}")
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
    kernel *= width ** (2 * net.scaling.output_power)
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
        net: An MLP, or a Model of stax layers. Its outputs are independent in the limit, and
            share this kernel.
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


@partial(jax.jit, static_argnames="full")
def _mlp_factors(network: MLPNetwork, params: Layers, x: Array, full: bool) -> list[Factor]:
    return jax.tree.map(lambda leaf: leaf[None].astype(float), network.factors(params, x, full))


def _kernel_of_mlp(net: MLP, params: Any, x: Any, full: bool) -> TangentKernel:
    network, layers = _mlp_with(net, params, x.shape)
    factors_at = partial(_mlp_factors, network, layers, full=full)
    shapes = network.factor_shapes(full)
    return TangentKernel(factors_at, shapes, network.layout.outputs, full, is_compiled=True)


def _kernel_of_function(f: Callable[..., Any], params: Any, x: Any, full: bool) -> TangentKernel:
    """Trace the backward pass of f. Nothing is kept, since f may have changed by the next call."""
    array_types = Array | np.ndarray | np.inexact
    tree, arrays = parameters.split(params, "net", parameters.is_linen(f), array_types)
    if not any(tree.is_weight):
        raise Refusal("params holds no arrays of floats, so there is nothing to differentiate")
    arrays = [jnp.asarray(array) for array in arrays]

    def of_weights(weights: list[Array], x: Array) -> Array:
        with jax.numpy_rank_promotion("allow"):
            output = f(tree.joined(weights), x)
        if (shape := jnp.shape(output))[:1] != x.shape[:1]:
            raise Refusal(f"net must give a row for each example, not the shape {shape}")
        vetting.check_real("net", output)
        return output.reshape(len(x), -1)

    with vetting.as_refusals("net"):
        vetting.check_examples_independent("net", of_weights, arrays, x)
        backward = Backward(of_weights, arrays, x, tree.is_weight)

    @jax.jit
    def factors_at(weights: list[Array], x: Array) -> list[Factor]:
        return jax.tree.map(lambda leaf: leaf[None], backward.factors(weights, x, full))

    shapes = [cut.shape for cut in backward.cuts(full)]
    return TangentKernel(partial(factors_at, arrays), shapes, backward.outputs, full, dtype=None)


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
            variables, only linen's "params" are differentiated, or each `nnx.Param` once.
        x1: The inputs x, one for each index of the first axis.
        x2: The inputs x'; by default `x1`.
        full: Return K[p, q, i, j] = ∇f_i(x_p) · ∇f_j(x'_q) for every pair of outputs.

    >>> empirical_ntk(lambda w, x: x @ w, np.zeros((2, 1)), [[1.0, 2.0], [0.0, 3.0]])
    array([[5., 6.],
           [6., 9.]])
    """
    is_mlp = isinstance(net, MLP)
    if not (is_mlp or callable(net)):
        raise Refusal(
            f"net must be an MLP or a function f(params, x), not {type(net).__name__}; for a "
            "Model, pass the apply function that its build returns"
        )
    kernel_of: Callable[..., TangentKernel] = _kernel_of_mlp if is_mlp else _kernel_of_function
    rows, columns = _inputs(x1, x2, flat=is_mlp)
    is_float64 = any(getattr(leaf, "dtype", 0) == np.float64 for leaf in jax.tree.leaves(params))
    dtype = np.float64 if is_float64 else np.float32
    if is_traced(params, rows, columns) or (not is_mlp and is_tracing()):
        rows, columns = inputs.cast((rows, columns), jax.dtypes.canonicalize_dtype(dtype))
        with full_precision():
            tangent = kernel_of(net, params, rows, full)
            left = select_seed(tangent.factors_at(rows), 0)
            right = left if x2 is None else select_seed(tangent.factors_at(columns), 0)
            return full_kernel(left, right) if full else mean_kernel(left, right, tangent.outputs)  # type: ignore[return-value]
    rows, most = inputs.cast(rows, dtype), math.inf
    columns = rows if x2 is None else inputs.cast(columns, dtype)
    if x2 is None and len(rows) >= (256 if is_mlp else 128):
        most = math.ceil(len(rows) / 2)  # the matrix is symmetric, so three quarters of it will do
    with float64() if is_mlp or is_float64 else full_precision(), jax.core.eval_context():
        (kernel,) = kernel_of(net, params, rows, full).matrix(rows, columns, most)
    kernel = kernel.swapaxes(1, 2) if full else kernel[:, 0, :, 0]
    if not (is_mlp or np.isfinite(kernel).all()):
        raise Refusal(
            "the gradients of net are not finite at these inputs; if it computes in half "
            "precision, scale the inputs down or use float32"
        )
    return kernel
