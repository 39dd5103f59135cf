"""Compiled measurements of networks: their outputs, hidden layers and gradients.

The weights are given as `start`, which is w₀, and `change`, which is w - w₀ or None for no change.
Both have a leading axis of seeds, and so do the results.

A `Factor` holds a weight matrix's gradient as the layer's inputs and the derivatives of f in its
outputs, from which the NTK is built without a Jacobian. A `leaf` of `network.layout` describes one
parameter array; the weights that it stands for are `leaf.gain` times that array.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.factors import Factor, contracted
from ntklab.autodiff.function import Params, add_change, trained_part
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import by_seed, over_seeds, with_floats_in
from ntklab.autodiff.kernel import tangent_kernel
from ntklab.autodiff.products import numbers_of_pass
from ntklab.autodiff.sites import Sites
from ntklab.networks.network import Network
from ntklab.training.loop import Change


class NetworkMeasurement(NamedTuple):
    """What is measured of the networks at one step."""

    output: Float[Array, "*seeds N C"]
    """f(x; w) at every point."""
    hidden: list[Float[Array, "*seeds rows _width"]]
    """Each hidden layer's pre-activations at the first points, if the network gives them."""
    factors: list[Factor]
    """The gradients at the first points, for the mean kernel; if they were asked for."""
    squared_change: Float[Array, "*seeds layer"]
    """|w - w₀|² of each layer."""
    squared_start: Float[Array, "*seeds layer"]
    """|w₀|² of each layer."""


def _squares_by_layer(network: Network, tree: Any, trained_only: bool) -> Float[Array, " layer"]:
    layout, totals = network.layout, [0.0] * len(network.layout.layers)
    leaves = [leaf for leaf in layout.leaves if leaf.trained or not trained_only]
    for leaf, array in zip(leaves, jax.tree.leaves(tree), strict=True):
        if leaf.layer is not None:
            rows = jnp.atleast_1d(array)  # on a CPU, JAX 0.7 would store all of `array**2`
            squares = jnp.einsum("...i,...i", rows, rows).sum()
            totals[leaf.layer] += squares if leaf.gain == 1 else leaf.gain**2 * squares  # type: ignore[call-overload]
    return jnp.array(totals)


@brief_jit(numbers_of_pass, static_argnames=("rows", "factor_rows"))
def measure(
    network: Network, start: Params, change: Change, points: Inputs, rows: int, factor_rows: int
) -> NetworkMeasurement:
    """Measure the networks' outputs at all `points`, and how far their weights have moved.

    The hidden layers are measured at the first `rows` points. The gradients' factors, from which
    the NTK is built, are measured at the first `factor_rows`, which is 0, `rows` or all points.
    """

    def of_seed(start: Params, change: Change) -> NetworkMeasurement:
        params = add_change(start, change)
        # Where they can be, all passes are over the same points, so that XLA makes one of them.
        few = points if factor_rows == inputs.count(points) else inputs.first(points, rows)
        return NetworkMeasurement(
            network.at_points(partial(network.apply, params), points),
            [z[:rows] for z in network.preactivations(params, few)[:-1]] if rows else [],
            network.factors(params, few, False) if factor_rows else [],
            _squares_by_layer(network, change, trained_only=True),
            _squares_by_layer(network, start, trained_only=False),
        )

    return over_seeds(of_seed, start, change)


@brief_jit(numbers_of_pass)
def site_changes(
    network: Network, start: Params, change: Change, x: Inputs
) -> Float[Array, "seeds layer"]:
    """By layer, the mean square on x of how training changed the values at its weights' sites.

    A site is the operation in which a weight acts: a product, an embedding's lookup, or a sum.
    """
    layers = [leaf.layer for leaf in network.layout.leaves]
    is_weight = [layer is not None for layer in layers]
    in_order = np.array([layers.index(layer) for layer in range(len(network.layout.layers))])

    def of_seed(start: Params, change: Change) -> Array:
        first, now = map(jax.tree.leaves, (start, add_change(start, change)))

        def apply(arrays: list[Array], x: Inputs) -> Array:
            return network.apply(jax.tree.unflatten(jax.tree.structure(start), arrays), x)

        def of_batch(x: Inputs) -> Array:
            squares = Sites(apply, first, x, is_weight).squared_changes(first, now, x)
            return jnp.broadcast_to(squares[in_order], (inputs.count(x), len(in_order)))

        return network.at_points(of_batch, x).mean(axis=0)

    return over_seeds(of_seed, start, change)


def zero_change(network: Network, start: Params) -> Change:
    """w - w₀ at step 0: zeros for each trained array, on the devices that hold that array."""

    def zeros(w: Any) -> Array:
        is_spread = isinstance(w, Array) and len(w.devices()) > 1
        return jax.device_put(np.zeros(w.shape, w.dtype), w.sharding if is_spread else None)

    return jax.tree.map(zeros, trained_part(network.layout, start))


def kernel_drift(
    network: Network, start: Params, weights: Params, change: Change, x: Inputs, chunk: int
) -> float:
    """‖K - K₀‖ / ‖K₀‖ of one seed, on the first `chunk` inputs.

    K₀ is the kernel at `start`, and K is that at `weights` + `change`.
    """
    x = inputs.first(x, chunk)
    now = tangent_kernel(network, weights, change, False, chunk).matrix(x, x)
    return relative_distance(now, tangent_kernel(network, start, None, False, chunk).matrix(x, x))


def relative_distance(a: np.ndarray, b: np.ndarray) -> float:
    """‖a - b‖ / ‖b‖, in the Frobenius norm."""
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def _from_factors(factors: list[Factor], rows: int, columns: int, outputs: int) -> Any:
    others = None if columns == rows else inputs.first(factors, columns)
    return contracted(inputs.first(factors, rows), others, outputs, False, np.float64)[..., 0, 0]


def kernel_from(
    factors: list[Factor], rows: int, columns: int, outputs: int
) -> Float[np.ndarray, "seeds rows columns"]:
    """The NTK, averaged over the outputs, from the `factors` of a `NetworkMeasurement`.

    It is taken between the first `rows` points and the first `columns` points.
    """
    return np.array(by_seed(_from_factors, factors, rows=rows, columns=columns, outputs=outputs))


def _hidden_change(now: list[Any], first: list[Any]) -> Any:
    pairs = zip(*with_floats_in(np.float64, (now, first)), strict=True)
    squares = [(((z - z0) ** 2).mean(), (z0**2).mean()) for z, z0 in pairs]
    return now[0].__array_namespace__().asarray(squares)


def hidden_change(
    now: NetworkMeasurement, first: NetworkMeasurement
) -> Float[np.ndarray, "seeds layer 2"]:
    """The mean squares of z - z₀ and of z₀, for the pre-activations z of each hidden layer."""
    return np.array(by_seed(_hidden_change, now.hidden, first.hidden))
