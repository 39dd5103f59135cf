"""The public function `empirical_ntk`: the tangent kernel of an MLP or of any JAX function."""

import math
from collections.abc import Callable
from functools import partial
from itertools import compress, zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.data import trees
from ntklab.families import parameters, trials, vetting
from ntklab.families.mlp import Layers, MLPNetwork
from ntklab.families.public import kernel_inputs, mlp_with
from ntklab.kernels import inputs
from ntklab.kernels.empirical import Factor, TangentKernel, full_kernel, mean_kernel
from ntklab.kernels.inputs import Inputs
from ntklab.kernels.jacobian import coupled_kernel
from ntklab.kernels.jax_tools import (
    float64,
    full_precision,
    is_traced,
    is_tracing,
    replaced,
    select_seed,
)
from ntklab.kernels.tracing import Backward, BatchFunction
from ntklab.model.mlp import MLP


@partial(jax.jit, static_argnames="full")
def _mlp_factors(network: MLPNetwork, params: Layers, x: Array, full: bool) -> list[Factor]:
    return jax.tree.map(lambda leaf: leaf[None].astype(float), network.factors(params, x, full))


def _kernel_of_mlp(net: MLP, params: Any, x: Any, full: bool) -> TangentKernel:
    network, layers = mlp_with(net, params, x.shape)
    factors_at = partial(_mlp_factors, network, layers, full=full)
    shapes = network.factor_shapes(full)
    return TangentKernel(factors_at, shapes, network.layout.outputs, full, is_compiled=True)


def _flattened(x: Any) -> tuple[list[Any], Any]:
    """The arrays of a batch of inputs, and its structure.

    Numbers in nested lists or tuples are one array, and so is a list of examples of one shape.
    """
    shapes = {getattr(row, "shape", None) for row in x} if isinstance(x, list) else {None}
    is_rows = len(shapes) == 1 and None not in shapes
    return jax.tree.flatten(
        x, lambda part: is_rows or (isinstance(part, list | tuple) and not trees.holds_arrays(part))
    )


def _tree_inputs(x1: Any, x2: Any) -> tuple[Inputs, Inputs]:
    """Like `kernel_inputs`, for inputs that may be trees of arrays."""
    (ones, structure), (twos, other) = _flattened(x1), _flattened(x2)
    if x2 is not None and other != structure:
        raise Refusal(f"x1 and x2 must be trees of one structure, not {structure} and {other}")
    pairs = [kernel_inputs(*pair, flat=False) for pair in zip_longest(ones, twos)]
    if len({(len(rows), len(columns)) for rows, columns in pairs}) != 1:
        shapes = checks.listed(array.shape for array in jax.tree.leaves(pairs))
        raise Refusal(f"each array in x1 and x2 needs a row for each example, not shapes {shapes}")
    rows, columns = (jax.tree.unflatten(structure, arrays) for arrays in zip(*pairs, strict=True))
    return rows, rows if x2 is None else columns


def _of_arrays(f: Callable[..., Any], params: Any) -> tuple[BatchFunction, list[Array], Any]:
    """f as a function of a list of arrays, with flat outputs; those arrays; which are weights."""
    array_types = Array | np.ndarray | np.inexact
    weights_in = "params" if parameters.is_linen(f) else None
    tree, arrays = parameters.split(params, "net", weights_in, array_types)
    if not any(tree.is_weight):
        raise Refusal("params holds no arrays of floats, so there is nothing to differentiate")

    def of_arrays(arrays: list[Array], x: Inputs) -> Array:
        with jax.numpy_rank_promotion("allow"):
            output = f(tree.joined(arrays), x)
        if getattr(output, "shape", ())[:1] != (inputs.count(x),):
            found = f"the shape {output.shape}" if hasattr(output, "shape") else "several things"
            raise Refusal(f"net must give one array with a row for each example, not {found}")
        vetting.check_real("net", output)
        return output.reshape(len(output), -1)

    return of_arrays, [jnp.asarray(array) for array in arrays], tree.is_weight


def _kernel_of_batches(
    f: Callable[..., Any], params: Any, x1: Inputs, x2: Inputs, full: bool
) -> Array:
    """The kernel between two batches, of a function that may mix the examples in each."""
    of_arrays, arrays, is_weight = _of_arrays(f, params)

    @jax.jit
    def kernel(arrays: list[Array], x1: Inputs, x2: Inputs) -> Array:
        def on(x: Inputs, weights: list[Array]) -> Array:
            return of_arrays(replaced(arrays, is_weight, weights), x)

        weights = list(compress(arrays, is_weight))
        summed = coupled_kernel(partial(on, x1), partial(on, x2), weights, full)
        return summed if full else summed / jax.eval_shape(on, x1, weights).shape[1]

    with vetting.as_refusals("net"):
        return kernel(arrays, x1, x2)


def _kernel_of_function(f: Callable[..., Any], params: Any, x: Any, full: bool) -> TangentKernel:
    """Trace the backward pass of f. Nothing is kept, since f may have changed by the next call."""
    of_arrays, arrays, is_weight = _of_arrays(f, params)
    with vetting.as_refusals("net"):
        trials.check_examples_independent("net", of_arrays, arrays, x)
        backward = Backward(of_arrays, arrays, x, is_weight)

    @jax.jit
    def factors_at(weights: list[Array], x: Inputs) -> list[Factor]:
        return jax.tree.map(lambda leaf: leaf[None], backward.factors(weights, x, full))

    shapes = [cut.shape for cut in backward.cuts(full)]
    return TangentKernel(partial(factors_at, arrays), shapes, backward.outputs, full, dtype=None)


def empirical_ntk(
    net: MLP | Callable[[Any, Any], Any],
    params: Any,
    x1: Inputs,
    x2: Inputs = None,
    *,
    full: bool = False,
    coupled: bool = False,
) -> Float[np.ndarray, "P1 P2"] | Float[np.ndarray, "P1 P2 outputs outputs"]:
    """K(x, x') = ∇_w f(x; w) · ∇_w f(x'; w), averaged over the outputs. It is exact.

    The gradients have the dtype of `params`. They are multiplied and summed in float32 or better
    (an MLP's in float64), in blocks that fit in memory. Under `jax.jit`, `grad` or `vmap` the
    kernel is a JAX array, made in one block.

    A function is traced and compiled at each call, since it may have changed. To pay for that only
    once, wrap the call: `jax.jit(lambda params, x: empirical_ntk(f, params, x))`.

    Args:
        net: The network f: an MLP, or any JAX function `f(params, x)` that gives a row of outputs
            for each example in x. Any further axes, such as positions, count as outputs.
        params: The weights w: as `init` returns them, or any tree that `f` takes. Its arrays of
            floats are differentiated; a plain Python number in it is a constant. Of Flax's
            variables, only linen's "params" are differentiated, or each `nnx.Param` once.
        x1: The inputs x, one for each index of the first axis: an array of any type, or a tuple,
            a dict or another tree of such arrays. A list of arrays of one shape is one array.
        x2: The inputs x'; by default `x1`.
        full: Return K[p, q, i, j] = ∇f_i(x_p) · ∇f_j(x'_q) for every pair of outputs.
        coupled: Whether f mixes the examples of its batch, as batch statistics do, or draws masks
            from a fixed key. x1 and x2 are then each one batch, and the kernel is J₁ J₂ᵀ for the
            Jacobians of f(params, x1) and f(params, x2). It takes a pass through both batches for
            each example and output. Without this, such a function is refused.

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
    rows, columns = kernel_inputs(x1, x2, flat=True) if is_mlp else _tree_inputs(x1, x2)
    coupled = checks.flag("coupled", coupled) and not is_mlp
    is_float64 = any(getattr(leaf, "dtype", 0) == np.float64 for leaf in jax.tree.leaves(params))
    dtype = np.float64 if is_float64 else np.float32
    if is_traced(params, rows, columns) or (not is_mlp and is_tracing()):
        rows, columns = inputs.cast((rows, columns), jax.dtypes.canonicalize_dtype(dtype))
        with full_precision():
            if coupled:
                return _kernel_of_batches(net, params, rows, columns, full)  # type: ignore[arg-type, return-value]
            tangent = kernel_of(net, params, rows, full)
            left = select_seed(tangent.factors_at(rows), 0)
            right = left if x2 is None else select_seed(tangent.factors_at(columns), 0)
            return full_kernel(left, right) if full else mean_kernel(left, right, tangent.outputs)  # type: ignore[return-value]
    rows, most = inputs.cast(rows, dtype), math.inf
    columns = rows if x2 is None else inputs.cast(columns, dtype)
    if x2 is None and (count := inputs.count(rows)) >= (256 if is_mlp else 128):
        most = math.ceil(count / 2)  # the matrix is symmetric, so three quarters of it will do
    with float64() if is_mlp or is_float64 else full_precision(), jax.core.eval_context():
        if coupled:
            kernel: Any = np.array(_kernel_of_batches(net, params, rows, columns, full), np.float64)  # type: ignore[arg-type]
        else:
            (kernel,) = kernel_of(net, params, rows, full).matrix(rows, columns, most)
            kernel = kernel.swapaxes(1, 2) if full else kernel[:, 0, :, 0]
    if not (is_mlp or np.isfinite(kernel).all()):
        raise Refusal(
            "the gradients of net are not finite at these inputs; if it computes in half "
            "precision, scale the inputs down or use float32"
        )
    return kernel
