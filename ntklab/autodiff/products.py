"""Products of a `Function`'s tangent kernel and Hessian with vectors, without either matrix.

The weights are given as `start`, which is w₀, and `change`, which is w - w₀ or None for no change.
If they have a leading axis of seeds, `seed` picks one network, and otherwise it is None.

A `Function` wraps f(params, x), and its `layout` holds its sizes. `quick_jit` and `brief_jit` are
`jax.jit` with less effort spent on compiling.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ntklab._util import checks
from ntklab.autodiff import inputs, lanczos
from ntklab.autodiff.blocks import rows_in_blocks
from ntklab.autodiff.compiling import brief_jit, numbers_in, quick_jit
from ntklab.autodiff.convolutions import with_fast_convolutions
from ntklab.autodiff.function import Function, Params, Weights, add_change, trained_part
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import linearized
from ntklab.autodiff.jax_tools import placed_like, select_seed
from ntklab.theory.lanczos import top_eigenvalue

Rows = Int[Array, " B"]
Costs = Callable[[Float[Array, "B C"], Rows], Float[Array, " B"]]
"""Each example's cost, from its outputs and its index in x. It is passed to `jax.jit` as a tree."""

TOLERANCE = 1e-4  # of the sharpness: its eigenvector's residual, as a share of it
NO_HESSIAN = (
    "There is no sharpness: the backward pass of this function's custom_vjp cannot itself be "
    "differentiated, as one with a while_loop cannot."
)


def numbers_of_pass(
    function: Function, start: Params, change: Weights, x: Inputs, *_: Any, **__: Any
) -> float:
    """How many weights and activations a pass over x works on. It sets `brief_jit`'s effort."""
    layout = function.layout
    return numbers_in(start) * (1 + inputs.count(x) * layout.activations / layout.count())


@brief_jit(numbers_of_pass)
def outputs(
    function: Function, start: Params, change: Weights, x: Inputs
) -> Float[Array, "seeds N C"]:
    """The outputs f(x; w) of each seed."""

    def of_seed(start: Params, change: Weights) -> Array:
        return function.at_points(partial(function.apply, add_change(start, change)), x)

    return function.for_each_seed(of_seed, start, change)


def _params(start: Params, change: Weights, seed: Any) -> Params:
    return add_change(*((start, change) if seed is None else select_seed((start, change), seed)))


def _over_examples(
    function: Function, x: Inputs, count: int, compute: Callable[[Inputs, Rows, Array], Any]
) -> Any:
    """The sum of `compute(batch, rows, is_new)` over equal blocks of the `count` examples in x.

    `rows` are a block's indices. `is_new` is False for each that only fills the last block up.
    """
    if (size := function.block_size(count)) >= count:
        return compute(x, jnp.arange(count), jnp.ones(count, bool))
    rows = rows_in_blocks(count, size)
    is_new = np.arange(rows.size).reshape(rows.shape) < count

    def add(total: Any, block: tuple[Any, Any]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, compute(inputs.take(x, block[0]), *block)), None

    first = compute(inputs.take(x, rows[0]), jnp.asarray(rows[0]), jnp.asarray(is_new[0]))
    return with_fast_convolutions(lambda: lax.scan(add, first, (rows[1:], is_new[1:]))[0])


def _pulled_back(function: Function, params: Params, x: Inputs, u: Float[Array, "P C"]) -> Weights:
    """Jᵀ u, where J is the Jacobian of the outputs on x."""

    def of_block(batch: Inputs, rows: Rows, is_new: Array) -> Weights:
        weights = trained_part(function.layout, params)
        values, pull_back = jax.vjp(function.of_weights(params, batch), weights)
        return pull_back(placed_like(values, is_new[:, None] * u[rows]))[0]

    return _over_examples(function, x, len(u), of_block)


@brief_jit(numbers_of_pass)
def largest_gradient(
    function: Function, start: Params, change: Weights, x: Inputs, u: Float[Array, "P C"]
) -> Float[Array, ""]:
    """The largest entry of |Jᵀ u|, for one network. For a random u, it is 0 only if J is."""
    gradients = jax.tree.leaves(_pulled_back(function, add_change(start, change), x, u))
    return jnp.max(jnp.array([abs(each).max(initial=0).astype(u.dtype) for each in gradients]))


@quick_jit
def kernel_times(
    function: Function, start: Params, seed: Any, x: Inputs, v: Float[Array, "P C"]
) -> Float[Array, "P C"]:
    """K v = J Jᵀ v, where K is the NTK on x at w₀, over all pairs of outputs."""
    params = _params(start, None, seed)
    direction = _pulled_back(function, params, x, v)
    return function.at_points(lambda batch: function.jvp(params, batch, direction)[1], x)


def _hessian_times(
    function: Function, params: Params, x: Inputs, costs: Costs, count: int, v: Weights
) -> Weights:
    """H v, for the Hessian H of the summed `costs` of the `count` examples in x."""
    weights = trained_part(function.layout, params)

    def of_block(batch: Inputs, rows: Rows, is_new: Array) -> Weights:
        def cost(weights: Weights) -> Array:
            return jnp.sum(is_new * costs(function.of_weights(params, batch)(weights), rows))

        return linearized(jax.grad(cost), weights)[1](v)

    return _over_examples(function, x, count, of_block)


def _shaped_like_weights(function: Function, params: Params, v: Float[Array, " n"]) -> Weights:
    arrays, structure = jax.tree.flatten(trained_part(function.layout, params))
    parts = jnp.split(v, np.cumsum([w.size for w in arrays[:-1]]))
    return jax.tree.unflatten(structure, list(map(placed_like, arrays, parts)))


@partial(quick_jit, static_argnames="count")
def _by_lanczos(
    function: Function,
    start: Params,
    change: Weights,
    seed: Any,
    x: Inputs,
    costs: Costs,
    count: int,
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    params, size = _params(start, change, seed), function.layout.count(trained_only=True)
    first = _shaped_like_weights(function, params, jax.random.normal(jax.random.key(0), (size,)))
    times = partial(_hessian_times, function, params, x, costs, count)
    return with_fast_convolutions(lambda: lanczos.top_eigenvalue(times, first, TOLERANCE))  # type: ignore[no-any-return]


@partial(quick_jit, static_argnames="count")
def _flat_hessian_times(
    function: Function,
    start: Params,
    change: Weights,
    seed: Any,
    x: Inputs,
    costs: Costs,
    v: Float[Array, " n"],
    count: int,
) -> Weights:
    params = _params(start, change, seed)
    return _hessian_times(
        function, params, x, costs, count, _shaped_like_weights(function, params, v)
    )


def sharpness(
    function: Function,
    start: Params,
    change: Weights,
    seed: int | None,
    x: Inputs,
    costs: Costs,
    count: int,
) -> float:
    """The top eigenvalue of the Hessian of the summed `costs` of the `count` examples in x.

    It is NaN if that Hessian is not finite, or JAX cannot compute it.
    """
    layout, given = function.layout, (function, start, change, seed, jax.device_put(x), costs)
    if is_symmetric := not layout.has_own_backward_pass:
        top, has_converged = jax.device_get(_by_lanczos(*given, count=count))
        if has_converged:
            return float(top)

    # SciPy's methods run on the host. They restart until they converge, as is needed where many
    # eigenvalues crowd at the top. And Arnoldi's takes the derivative of a surrogate gradient, such
    # as a spiking neuron's, which need not be symmetric.
    def matvec(v: np.ndarray) -> np.ndarray:
        product = _flat_hessian_times(*given, v, count=count)
        return np.concatenate([np.asarray(a, float).ravel() for a in jax.tree.leaves(product)])

    try:
        trial = matvec(np.ones(size := layout.count(trained_only=True)))
    except Exception:
        checks.warn(NO_HESSIAN)
        return np.nan
    if not np.isfinite(trial.sum() ** 2):
        return np.nan
    return top_eigenvalue(matvec, size, TOLERANCE, is_symmetric)
