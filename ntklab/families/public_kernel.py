"""The public function `empirical_ntk`: the tangent kernel of an MLP or of any JAX function."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab import checks
from ntklab.autodiff import inputs, room
from ntklab.autodiff.backward import Backward
from ntklab.autodiff.factors import Factor, TangentKernel, kernel_of_factors, most_rows
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import coupled_kernel
from ntklab.autodiff.jax_tools import float64, full_precision, is_traced, is_tracing, with_floats_in
from ntklab.checks import Refusal
from ntklab.data import trees
from ntklab.families import trials, vetting
from ntklab.families.flat import FlatFunction, dtype_of
from ntklab.families.mlp import Layers, MLPNetwork
from ntklab.families.public import is_an_mlp, kernel_inputs, mlp_with
from ntklab.model.mlp import MLP


def _flattened(x: Any) -> tuple[list[Any], Any]:
    """The arrays of a batch of inputs, and its structure.

    Numbers in nested lists or tuples are one array, and so is a list of examples of one shape.
    """
    shapes = {getattr(row, "shape", None) for row in x} if isinstance(x, list) else {None}
    is_rows = len(shapes) == 1 and None not in shapes
    return jax.tree.flatten(
        x, lambda part: is_rows or (isinstance(part, list | tuple) and not trees.holds_arrays(part))
    )


def tree_inputs(x1: Any, x2: Any = None, name: str = "x1") -> tuple[Inputs, Inputs]:
    """Like `kernel_inputs`, for inputs that may be trees of arrays."""
    (ones, structure), (twos, other) = _flattened(x1), _flattened(x2)
    if x2 is not None and other != structure:
        raise Refusal(f"x1 and x2 must be trees of one structure, not {structure} and {other}")
    pairs = [kernel_inputs(*pair, flat=False, name=name) for pair in zip_longest(ones, twos)]
    if len({(len(rows), len(columns)) for rows, columns in pairs}) != 1:
        shapes = checks.listed(array.shape for array in jax.tree.leaves(pairs))
        raise Refusal(f"each array of the inputs needs a row for each example, not shapes {shapes}")
    rows, columns = (jax.tree.unflatten(structure, arrays) for arrays in zip(*pairs, strict=True))
    return rows, rows if x2 is None else columns


def _matrix(tangent: TangentKernel, rows: Inputs, columns: Inputs) -> np.ndarray:
    (kernel,) = tangent.matrix(rows, columns)
    return kernel.swapaxes(1, 2) if tangent.full else kernel[:, 0, :, 0]


@partial(jax.jit, static_argnames="full")
def _mlp_factors(network: MLPNetwork, params: Layers, x: Array, full: bool) -> list[Factor]:
    return jax.tree.map(lambda leaf: leaf[None], network.factors(params, x, full))


@partial(jax.jit, static_argnames="full")
def _mlp_kernel(network: MLPNetwork, params: Layers, x1: Array, x2: Any, full: bool) -> Any:
    """An MLP's kernel as one program. Beside blocks in NumPy, that saves a fifth of the time."""

    def factors_at(x: Array) -> list[Factor]:
        return with_floats_in(float, network.factors(params, x, full))

    right = None if x2 is None else factors_at(x2)
    return kernel_of_factors(factors_at(x1), right, network.layout.outputs, full, may_split=True)


def _kernel_of_mlp(net: MLP, params: Any, x1: Any, x2: Any, full: bool, wrt: Any) -> Any:
    """The kernel from the MLP's own backward pass. `x2` is `x1` itself if it is symmetric."""
    network, layers = mlp_with(net, params, x1.shape, wrt)
    at_once = partial(_mlp_kernel, network, layers, x1, None if x2 is x1 else x2, full)
    if is_traced(params, x1, x2):
        return at_once()
    shapes, outputs = network.factor_shapes(full), network.layout.outputs
    room.check_kernel_fits(len(x1), len(x2), outputs if full else 1)
    if max(len(x1), len(x2)) <= most_rows(shapes, full):
        return np.array(at_once())
    factors_at = partial(_mlp_factors, network, layers, full=full)
    return _matrix(TangentKernel(factors_at, shapes, outputs, full, shows_progress=True), x1, x2)


def _traced_backward(flat: FlatFunction, arrays: list[Any], x: Inputs, full: bool) -> Backward:
    backward = Backward(flat, arrays, x, flat.chosen)
    room.check_example_fits(backward, full)
    return backward


def compiled_kernel(
    flat: FlatFunction, arrays: list[Any], x: Inputs, full: bool = False, coupled: bool = False
) -> Callable[[list[Any], Inputs, Inputs], Any]:
    """A function from (arrays, x1, x2) to the kernel, which compiles only at its first call.

    `arrays` and `x` show the shapes that it will get. Unless it is `coupled`, f must treat each
    example by itself, and the kernel is made in blocks.
    """
    if coupled:

        @jax.jit
        def of_batches(arrays: list[Array], x1: Inputs, x2: Inputs) -> Array:
            left, right = (flat.of_weights(arrays, x) for x in (x1, x2))
            summed = coupled_kernel(left, right, flat.weights_in(arrays), full)
            return summed if full else summed / jax.eval_shape(flat, arrays, x1).shape[1]

        return of_batches
    backward = _traced_backward(flat, arrays, x, full)
    shapes = [cut.shape for cut in backward.cuts(full)]

    @jax.jit
    def factors_at(arrays: list[Array], x: Inputs) -> list[Factor]:
        return jax.tree.map(lambda leaf: leaf[None], backward.factors(arrays, x, full))

    def in_blocks(arrays: list[Array], x1: Inputs, x2: Inputs) -> np.ndarray:
        sizes = shapes, backward.outputs, full
        tangent = TangentKernel(partial(factors_at, arrays), *sizes, None, shows_progress=True)
        return _matrix(tangent, x1, x2)

    return in_blocks


def _kernel_of_function(
    flat: FlatFunction, arrays: list[Any], x1: Inputs, x2: Inputs, full: bool, coupled: bool
) -> Any:
    """Trace the backward pass of f. Nothing is kept, since f may have changed by the next call."""
    arrays = list(map(jnp.asarray, arrays))
    with vetting.as_refusals(flat.name):
        outputs = jax.eval_shape(flat, arrays, x1).shape[1]
        room.check_kernel_fits(inputs.count(x1), inputs.count(x2), outputs if full else 1)
        if not coupled:
            trials.check_examples_independent(flat.name, flat, arrays, x1)
        if coupled or not is_tracing():
            return compiled_kernel(flat, arrays, x1, full, coupled)(arrays, x1, x2)
        factors_at = partial(_traced_backward(flat, arrays, x1, full).factors, arrays, full=full)
    return kernel_of_factors(factors_at(x1), None if x2 is x1 else factors_at(x2), outputs, full)


def empirical_ntk(
    net: MLP | Callable[[Any, Any], Any],
    params: Any,
    x1: Inputs,
    x2: Inputs = None,
    *,
    full: bool = False,
    wrt: Any = None,
    coupled: bool = False,
    directions: int | None = None,
) -> Float[np.ndarray, "P1 P2"] | Float[np.ndarray, "P1 P2 outputs outputs"]:
    """K(x, x') = ∇_w f(x; w) · ∇_w f(x'; w), averaged over the outputs.

    The gradients have the dtype of `params`. They are multiplied and summed in float32 or better
    (an MLP's in float64), in blocks that fit in memory. A kernel that takes more than a few seconds
    shows its progress. Under `jax.jit`, `grad` or `vmap` it is a JAX array, made in one block.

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
        wrt: Differentiate only these weights, named as in `Training.trainable`: paths in the tree
            such as "head/kernel", the start of such a path, or patterns with *. An MLP's layers
            are 1, 2, … and "readout".
        coupled: Whether f mixes the examples of its batch, as batch statistics do, or draws masks
            from a fixed key. x1 and x2 are then each one batch, and the kernel is J₁ J₂ᵀ for the
            Jacobians of f(params, x1) and f(params, x2). It takes a pass through both batches for
            each example and output. Without this, such a function is refused.
        directions: Estimate the mean over the C outputs as that of ∇(v · f) · ∇(v · f′) / C, over
            so many vectors v of random signs. It takes a backward pass for each, and not for each
            output, and its error falls as 1 / √directions. Every call uses the same vectors.
            Without this, the kernel is exact.

    >>> empirical_ntk(lambda w, x: x @ w, np.zeros((2, 1)), [[1.0, 2.0], [0.0, 3.0]])
    array([[5., 6.],
           [6., 9.]])
    """
    full, coupled = checks.flag("full", full), checks.flag("coupled", coupled)
    if (directions := checks.optional(checks.whole)("directions", directions)) and full:
        raise Refusal("directions estimates the mean over the outputs, so it excludes full=True")
    is_mlp, dtype = is_an_mlp(net), dtype_of(params)
    rows, columns = kernel_inputs(x1, x2, flat=True) if is_mlp else tree_inputs(x1, x2)
    has_own_pass = is_mlp and not directions
    if wrt is not None or not has_own_pass:
        flat, arrays = FlatFunction.of("net", net, params, wrt)

    def kernel(dtype: Any) -> Any:
        left = inputs.cast(rows, dtype)
        right = left if x2 is None else inputs.cast(columns, dtype)
        if has_own_pass:
            return _kernel_of_mlp(net, params, left, right, full, wrt)  # type: ignore[arg-type]
        return _kernel_of_function(flat.along(directions), arrays, left, right, full, coupled)

    if is_traced(params, rows, columns) or (not is_mlp and is_tracing()):
        with full_precision():
            return kernel(jax.dtypes.canonicalize_dtype(dtype))
    with float64() if has_own_pass else flat.numerics(), jax.core.eval_context():
        result = np.require(kernel(dtype), np.float64, "W")
    if not (is_mlp or np.isfinite(result).all()):
        raise Refusal(
            "the gradients of net are not finite at these inputs; if it computes in half "
            "precision, scale the inputs down or use float32"
        )
    return result
