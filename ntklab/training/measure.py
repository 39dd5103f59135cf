"""The compiled measurements of networks in training. Every array has a leading axis of seeds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from ntklab.families.network import Network, Params, moved, trained_part
from ntklab.kernels.blocks import WORKING_NUMBERS, even_block, in_blocks
from ntklab.kernels.compiling import brief_jit, numbers_in, quick_jit
from ntklab.kernels.empirical import Factor, full_kernel, mean_kernel, most_rows
from ntklab.kernels.precision import by_seed, over_seeds, seed_of
from ntklab.training.autodiff import Autodiff, at_points
from ntklab.training.loop import Change
from ntklab.training.losses import LOSSES


class Look(NamedTuple):
    """The networks at one moment."""

    output: Float[Array, "*seeds N C"]
    """f(x; w) at every point."""
    hidden: list[Float[Array, "*seeds rows _width"]]
    """Each hidden layer's pre-activations at the first points, if the family knows them."""
    factors: list[Factor]
    """For `mean_kernel`, at the first points; if they were asked for."""
    moved: Float[Array, "*seeds layer"]
    """|w - w₀|²"""
    size: Float[Array, "*seeds layer"]
    """|w₀|²"""


def _squares(network: Network, tree: Any, trained_only: bool) -> Float[Array, " layer"]:
    layout, totals = network.layout, [0.0] * len(network.layout.layers)
    leaves = [leaf for leaf in layout.leaves if leaf.trained or not trained_only]
    for leaf, array in zip(leaves, jax.tree.leaves(tree), strict=True):
        if leaf.layer is not None:
            totals[leaf.layer] += jnp.sum(array**2)  # type: ignore[call-overload]
    return jnp.array(totals)


def numbers_of_pass(
    network: Network, start: Params, change: Change, x: Any, *more: Any, **named: Any
) -> float:
    """The weights and the activations of a pass over x."""
    layout = network.layout
    return numbers_in(start) * (1 + len(x) * layout.activations / layout.count())


@brief_jit(numbers_of_pass, static_argnames=("rows", "factor_rows"))
def look(
    network: Network,
    start: Params,
    change: Change,
    points: Float[Array, "N ..."],
    rows: int,
    factor_rows: int,
) -> Look:
    """Measure at `points`, with hidden layers at the first `rows`, and factors at `factor_rows`."""

    def of_seed(start: Params, change: Change) -> Look:
        params = moved(start, change)
        # Where they can be, all passes are over the same points, so that XLA makes one of them.
        few = points if factor_rows == len(points) else points[:rows]
        return Look(
            at_points(network, partial(network.apply, params), points),
            [z[:rows] for z in network.preactivations(params, few)[:-1]] if rows else [],
            network.factors(params, few, False) if factor_rows else [],
            _squares(network, change, True),
            _squares(network, start, False),
        )

    return over_seeds(of_seed, start, change)


def _factors_of(
    network: Network, start: Params, change: Change, x: Array, full: bool
) -> list[Factor]:
    return over_seeds(lambda *both: network.factors(moved(*both), x, full), start, change)


_factors = brief_jit(numbers_of_pass, static_argnames="full")(_factors_of)
_chunk_factors = quick_jit(_factors_of, static_argnames="full")  # it is called hundreds of times


def _between(left: list[Factor], right: list[Factor], outputs: int, full: bool) -> Any:
    return full_kernel(left, right) if full else mean_kernel(left, right, outputs)


def kernel_in_blocks(
    network: Network,
    start: Params,
    change: Change,
    x: Float[np.ndarray, "N ..."],
    columns: int,
    full: bool,
) -> Float[np.ndarray, "seeds N K P K"]:
    """The empirical NTK from every point to the first `columns`. K is C if `full`, or else 1."""
    seeds, outputs = len(jax.tree.leaves(start)[0]), network.layout.outputs
    full = full and outputs > 1
    coupled, most = (
        outputs if full else 1,
        max(most_rows(network.factor_shapes(full), full) // seeds, 1),
    )
    kernel = np.empty((seeds, len(x), coupled, columns, coupled))

    def between(left: list[Factor], right: list[Factor]) -> np.ndarray:
        # Only a twin uses the full kernel, and it takes no small differences of it.
        dtype = None if full else np.float64
        blocks = by_seed(_between, left, right, on_host=dtype, outputs=outputs, full=full)
        blocks = [block if full else block[..., None, None] for block in blocks]
        return np.stack(blocks, axis=2) if seeds > 1 else blocks[0][:, :, None]

    side = even_block(columns, most) if len(x) <= 12 * columns else even_block(len(x), most)
    factors, others = (
        partial(_factors, network, start, change, full=full),
        x if columns == len(x) else x[:columns],
    )
    in_blocks(kernel.transpose(1, 3, 0, 2, 4), between, x, others, (side, side), factors)
    return kernel


def at_rest(network: Network, start: Params) -> Change:
    """No change of the weights, placed as they are."""

    def zeros(w: Any) -> Array:
        is_spread = len(getattr(w, "devices", tuple)()) > 1
        return jax.device_put(np.zeros(w.shape, w.dtype), w.sharding if is_spread else None)

    return jax.tree.map(zeros, trained_part(network.layout, start))


def _in_chunks(function: Callable[[Any], Any], x: np.ndarray, chunk: int) -> Any:
    """A function of a batch, whose results have the axes (seeds, examples, ...), on the host.

    It sees batches of one size, so that one compiled program serves any number of examples.
    """
    parts = [
        jax.device_get(function(np.resize(x[first : first + chunk], (chunk, *x.shape[1:]))))
        for first in range(0, len(x), chunk)
    ]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1)[:, : len(x)], *parts)


def kernel_in_chunks(
    network: Network,
    start: Params,
    change: Change | None,
    x: Float[np.ndarray, "N ..."],
    columns: int,
    full: bool,
    exact: bool,
    chunk: int,
) -> Float[np.ndarray, "N K P K"]:
    """One seed's `kernel_in_blocks`, from a program that is the same for any N and any `columns`.

    A `change` of None stands for the initial weights. If `exact`, the sums are in float64.
    """
    outputs = network.layout.outputs
    full = full and outputs > 1
    coupled, most = outputs if full else 1, most_rows(network.factor_shapes(full), full)
    dtype = np.float64 if exact else x.dtype

    def factors(rows: np.ndarray) -> list[Factor]:
        at = partial(_chunk_factors, network, start, change, full=full)
        found = seed_of(_in_chunks(at, rows, min(chunk, most)), 0)
        return jax.tree.map(lambda array: array.astype(dtype, copy=False), found)

    def between(left: list[Factor], right: list[Factor]) -> np.ndarray:
        block = _between(left, right, outputs, full)
        return block if full else block[..., None, None]

    if len(x) <= most:  # one block, whose columns' factors are among its rows'
        rows = factors(x)
        return between(rows, jax.tree.map(lambda array: array[:columns], rows)).swapaxes(1, 2)
    kernel = np.empty((len(x), coupled, columns, coupled), dtype)
    side = min(most, 4 * chunk)
    block = even_block(len(x), side), even_block(columns, side)
    others = x if columns == len(x) else x[:columns]
    in_blocks(kernel.swapaxes(1, 2), between, x, others, block, factors, held=4)
    return kernel


@brief_jit(numbers_of_pass)
def _output(network: Network, start: Params, change: Change | None, x: Array) -> Array:
    return over_seeds(lambda *both: network.apply(moved(*both), x), start, change)


def output_in_chunks(
    network: Network,
    start: Params,
    change: Change | None,
    x: Float[np.ndarray, "N ..."],
    chunk: int,
) -> Float[np.ndarray, "N C"]:
    """One seed's f(x; w), in the same way."""
    return _in_chunks(partial(_output, network, start, change), x, chunk)[0].astype(float)


@brief_jit(lambda network, start, x, a: numbers_of_pass(network, start, None, x))
def moved_along(network: Network, start: Params, x: Array, a: Float[Array, "P C"]) -> Params:
    """w₀ + Jᵀ a, where J is the Jacobian of f(x; w) in the trained weights, at w₀."""

    def of_seed(start: Params) -> Params:
        zero = jax.tree.map(jnp.zeros_like, trained_part(network.layout, start))
        (change,) = jax.vjp(lambda change: network.apply(moved(start, change), x), zero)[1](a)
        return moved(start, change)

    return over_seeds(of_seed, start)


def _from_factors(factors: list[Factor], rows: int, columns: int, outputs: int) -> Any:
    left, right = (jax.tree.map(lambda leaf, n=n: leaf[:n], factors) for n in (rows, columns))
    return mean_kernel(left, right, outputs)


def kernel_from(
    factors: list[Factor], rows: int, columns: int, outputs: int
) -> Float[np.ndarray, "seeds rows columns"]:
    """The empirical NTK between the first points of a `Look`'s factors, averaged over outputs."""
    return np.stack(by_seed(_from_factors, factors, rows=rows, columns=columns, outputs=outputs))


def _hidden_change(now: list[Any], first: list[Any]) -> list[tuple[Any, Any]]:
    return [(((z - z0) ** 2).mean(), (z0**2).mean()) for z, z0 in zip(now, first, strict=True)]


def hidden_change(now: Look, first: Look) -> Float[np.ndarray, "seeds layer 2"]:
    """The mean squares of z - z₀ and of z₀, for each hidden layer."""
    return np.array(by_seed(_hidden_change, now.hidden, first.hidden))


def _over_examples(
    learner: Autodiff, examples: int, function: Callable[[Array, Array], Any]
) -> Any:
    """The sum of `function(rows, counts)` over blocks of the training set. Padding counts 0."""
    size = even_block(examples, WORKING_NUMBERS // 4 // max(learner.network.layout.activations, 1))
    rows = jnp.arange(-(-examples // size) * size).reshape(-1, size)
    counts, rows = (rows < examples).astype(learner.points.dtype), rows % examples
    total = function(rows[0], counts[0])
    if len(rows) == 1:
        return total
    return lax.scan(
        lambda sums, block: (jax.tree.map(jnp.add, sums, function(*block)), None),
        total,
        (rows[1:], counts[1:]),
    )[0]


def _of_seed(learner: Autodiff, change: Change, seed: Array) -> tuple[Autodiff, Change]:
    own, change = jax.tree.map(lambda leaf: leaf[seed], (learner.own, change))
    return Autodiff(own, learner.network, learner.points, learner.scale), change


@partial(quick_jit, static_argnames="loss")
def hessian_times(
    learner: Autodiff,
    change: Change,
    seed: Array,
    y: Float[Array, "P C"],
    v: Float[Array, " n"],
    loss: str,
) -> Float[Array, " n"]:
    """H v, for the Hessian of one seed's cost on the whole training set, over α²."""
    learner, change = _of_seed(learner, change, seed)

    def part(rows: Array, counts: Array) -> Array:
        def cost(change: Change) -> Array:
            return (
                LOSSES[loss].share
                * counts
                @ LOSSES[loss].each(learner.pull(change, rows)[0], y[rows])
            )

        return ravel_pytree(jax.jvp(jax.grad(cost), (change,), (ravel_pytree(change)[1](v),))[1])[0]

    return _over_examples(learner, len(y), part) / learner.scale**2  # type: ignore[no-any-return]


@quick_jit
def kernel_times(
    learner: Autodiff, change: Change, seed: Array, v: Float[Array, "P C"]
) -> Float[Array, "P C"]:
    """K v, for one seed's empirical NTK over all pairs of outputs, without forming it."""
    learner, change = _of_seed(replace(learner, scale=jnp.ones((), v.dtype)), change, seed)
    direction = _over_examples(
        learner,
        len(v),
        lambda rows, counts: learner.pull(change, rows)[1](counts[:, None] * v[rows])[0],
    )

    def along(x: Array) -> Array:
        return jax.jvp(lambda change: learner.f(change, x), (change,), (direction,))[1]

    return at_points(learner.network, along, learner.points[: len(v)])
