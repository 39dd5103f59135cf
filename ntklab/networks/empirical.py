"""The public functions of any model's Jacobian: `empirical_ntk`, `ntk_operator` and `linearize`."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.sparse.linalg import LinearOperator

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs, parameters, products, room, trials
from ntklab.autodiff.factors import most_rows
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import linearized
from ntklab.autodiff.jax_tools import float64, full_precision, is_traced, is_tracing, replaced
from ntklab.autodiff.kernel import Kernel, kernel_on, traced_kernel
from ntklab.networks.as_function import (
    AnyModel,
    dtype_of,
    function_of,
    kept,
    split_model,
    tree_inputs,
)
from ntklab.networks.evaluate import is_an_mlp, kernel_inputs, mlp_with

# An MLP's whole kernel as one compiled program, which takes a fifth less time than block by block.
_mlp_kernel = jax.jit(partial(traced_kernel, dtype=float, may_split=True), static_argnames="full")


def _kernel_of_mlp(net: Any, params: Any, x1: Any, x2: Any, full: bool, wrt: Any) -> Kernel:
    """The kernel from the MLP's own backward pass."""
    network, layers = mlp_with(net, params, x1.shape, wrt)
    counts = len(x1), len(x1 if x2 is None else x2)
    if is_traced(params, x1, x2) or max(counts) <= most_rows(network.factor_shapes(full), full):
        return _mlp_kernel(network, layers, x1, x2, full=full)
    room.check_kernel_fits(*counts, network.layout.outputs if full else 1)
    return kernel_on(network, layers, None, x1, x2, full, dtype=np.float64, shows_progress=True)[0]


def _kernel_of_function(
    net: AnyModel,
    params: Any,
    x1: Any,
    x2: Any,
    full: bool,
    wrt: Any,
    coupled: bool,
    directions: int,
) -> Kernel:
    """Trace the backward pass of f. Nothing is kept, since f may have changed by the next call."""
    function, arrays = function_of("net", net, params, x1, wrt, coupled)
    function.directions, arrays = directions, list(map(jnp.asarray, arrays))
    if not coupled:
        if x2 is not None and len({len(array) for array in jax.tree.leaves(x2)}) > 1:
            raise Refusal("each array of x2 needs a row for each example, as those of x1 have")
        counts = inputs.count(x1), inputs.count(x1 if x2 is None else x2)
        room.check_kernel_fits(*counts, function.layout.outputs if full else 1)
        room.check_example_fits(function.backward, full)
    if is_tracing():
        return traced_kernel(function, arrays, x1, x2, full)
    if x2 is not None:
        trials.check_lookups(function, lambda: arrays, x2)
    return kernel_on(function, arrays, None, x1, x2, full, dtype=None, shows_progress=True)[0]


def empirical_ntk(
    net: AnyModel,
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

    The gradients have the dtype of `params`, and products the highest precision. They are
    multiplied and summed in float32 or better (an MLP's in float64), in blocks that fit in memory.
    A kernel that takes more than a few seconds shows its progress. Under `jax.jit`, `grad` or
    `vmap` it is a JAX array, made in one block.

    A function is traced and compiled at each call, since it may have changed. To pay for that only
    once, wrap the call: `jax.jit(lambda params, x: empirical_ntk(f, params, x))`.

    Args:
        net: The network f: any JAX function `f(params, x)` that gives a row of outputs for each
            example in x. Any further axes, such as positions, count as outputs. Or an `MLP`, a
            `Model`, a `Pretrained`, a linen module or a network of stax layers.
        params: The weights w: as `init` returns them, or any tree that `f` takes. Its arrays of
            floats are differentiated; a plain Python number in it is a constant. So is a mapping
            that stands beside linen's "params", and any variable of NNX but an `nnx.Param`.
        x1: The inputs x, one for each index of the first axis: an array of any type, or a tuple,
            a mapping or another tree of such arrays. A list of arrays of one shape is one array.
        x2: The inputs x'; by default `x1`.
        full: Return K[p, q, i, j] = ∇f_i(x_p) · ∇f_j(x'_q) for every pair of outputs.
        wrt: Differentiate only these weights, named as in `Training.trainable`: paths in the tree
            such as "head/kernel", the start of such a path, or patterns with *. An MLP's layers
            are 1, 2, … and "readout". A filter of NNX, such as `nnx.LoRAParam`, works too.
        coupled: Whether f mixes the examples of its batch, as batch statistics do, or draws masks
            from a fixed key. x1 and x2 are then each one batch, and the kernel is J₁ J₂ᵀ for the
            Jacobians of f(params, x1) and f(params, x2). It takes a pass through both batches for
            each example and output. Without this, such a function is refused. With it, the arrays
            of the inputs need no row for each example, so they may be graphs that are joined.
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

    def kernel(dtype: Any) -> Any:
        both = inputs.cast(rows, dtype), None if x2 is None else inputs.cast(columns, dtype)
        if has_own_pass:
            return _kernel_of_mlp(net, params, *both, full, wrt)
        return _kernel_of_function(net, params, *both, full, wrt, coupled, directions or 0)

    if is_traced(params, rows, columns) or (not is_mlp and is_tracing()):
        with full_precision():
            return kernel(jax.dtypes.canonicalize_dtype(dtype))  # type: ignore[no-any-return]
    numerics = float64 if has_own_pass or dtype == np.float64 else full_precision
    with numerics(), jax.core.eval_context():
        result = np.require(kernel(dtype), np.float64, "W")
    if not (is_mlp or np.isfinite(result).all()):
        raise Refusal(
            "the gradients of net are not finite at these inputs; if it computes in half "
            "precision, scale the inputs down or use float32"
        )
    return result


def ntk_operator(f: AnyModel, params: Any, x: Inputs, *, wrt: Any = None) -> LinearOperator:
    """The empirical NTK on x as a SciPy `LinearOperator`, which never forms the matrix.

    It multiplies by K = J Jᵀ, where J is the Jacobian of f(params, x) in the weights. For P
    examples of C outputs it has P · C rows, and row p · C + i belongs to output i of example p. A
    product is one backward and one forward pass over x, in the dtype of `params`. If f mixes the
    examples of its batch, x is one batch.

    Args:
        f: Any JAX function `f(params, x)`, or a model as for `empirical_ntk`.
        params: Its weights w. The operator keeps a copy.
        x: The inputs, as for `empirical_ntk`.
        wrt: Differentiate only these weights, as for `empirical_ntk`.

    >>> from scipy.sparse.linalg import eigsh
    >>> kernel = ntk_operator(lambda w, x: x @ w, np.zeros((3, 1)), np.diag([1.0, 2.0, 3.0]))
    >>> eigsh(kernel, k=1)[0].round(6)
    array([9.])
    """
    if is_traced(params, x) or is_tracing():
        raise Refusal("ntk_operator is for SciPy, and cannot be made under jax.jit, grad or vmap")
    function, start, x, numerics = kept(f, params, x, wrt)

    def matvec(v: np.ndarray) -> np.ndarray:
        size = abs(v).max() or 1.0  # the products may be in half precision, whose range is small
        u = (np.asarray(v) / size).reshape(len(function.output), -1).astype(function.dtype)
        with numerics():
            return size * np.ravel(products.kernel_times(function, start, None, x, u)).astype(float)

    rows = function.output.size
    return LinearOperator((rows, rows), matvec, matvec, dtype=np.float64)


def linearize(f: AnyModel, params: Any, *, wrt: Any = None) -> Callable[..., Any]:
    """The first-order expansion of f in its weights, as a function that is called like f.

        g(w, x) = f(w₀, x) + ∇_w f(w₀, x) · (w - w₀)

    g works under `jax.jit`, `grad` and `vmap`, so it trains in your own loop. It passes any further
    arguments on to f. Whatever in the parameters is no weight, such as running statistics, stays as
    it is in `params`.

    Args:
        f: Any JAX function `f(params, ...)`, or a model as for `empirical_ntk`.
        params: The weights w₀. g keeps a copy.
        wrt: Expand only in these weights, as for `empirical_ntk`. The others stay at w₀.

    >>> g = linearize(lambda w, x: (w * x) ** 2, np.array(1.0, "f"))
    >>> float(g(np.array(2.0, "f"), 1.0))
    3.0
    """
    checks.not_torch("f", f)
    given, arrays = parameters.split(params, "f")
    with jax.core.eval_context():
        copies = [a if is_traced(a) else a.copy() for a in arrays]

    def linear(params: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # NumPy's arrays cannot be indexed by what is traced.
        arguments = tuple(jnp.asarray(a) if isinstance(a, np.ndarray) else a for a in arguments)
        x = next(iter([*arguments, *keywords.values()]), None)  # a `Model` needs it for its width
        function, tree, start, trained = split_model("f", f, given.joined(copies), x, wrt)

        def of_weights(weights: list[Array]) -> Any:
            whole = tree.joined(replaced(map(jnp.asarray, start), trained, weights))
            return function(whole, *arguments, **keywords)

        first = list(map(jnp.asarray, compress(start, trained)))
        now = compress(tree.arrays_like(params, start), trained)
        with full_precision():
            values, matvec = linearized(of_weights, first)
            change = matvec(
                [jnp.asarray(w, w0.dtype) - w0 for w, w0 in zip(now, first, strict=True)]
            )
        return jax.tree.map(_plus, values, change)

    return linear


def _plus(value: Array, change: Array) -> Array:
    """An output with its first-order change. One that is no float, such as a count, has none."""
    return value if change.dtype == jax.dtypes.float0 else value + change
