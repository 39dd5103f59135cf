"""What is measured at a checkpoint. Every array has a leading axis of seeds."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ntklab.kernels.empirical import Factor, gradient_factors, mean_kernel
from ntklab.kernels.precision import AnyArray, float64, widened
from ntklab.model import network
from ntklab.model.mlp import MLP
from ntklab.model.network import Params
from ntklab.training.loop import over_seeds

KERNEL_POINTS = 256  # kernels and features are compared on at most so many training points


class Snapshot(NamedTuple):
    """The networks at one moment."""

    output: Float[Array, "*seeds N C"]
    """f(x; w) at every point."""
    features: Float[Array, "*seeds rows width"]
    """The last hidden layer's pre-activations, at the first points."""
    factors: list[Factor]
    """The gradient's factors, at the same points."""
    moved: Float[Array, "*seeds layer"]
    """|w - w₀|², weights and biases together."""
    size: Float[Array, "*seeds layer"]
    """|w₀|²."""


def _squares(layers: Params) -> Float[Array, " layer"]:
    return jnp.stack([jnp.sum(layer.w**2) + jnp.sum(layer.b**2) for layer in layers])


@partial(jax.jit, static_argnames=("net", "rows"))
def snapshot(
    net: MLP, start: Params, change: Params, points: Float[Array, "N dim"], rows: int
) -> Snapshot:
    """Measure at `points`, with features and factors at the first `rows` of them."""

    def of_seed(start: Params, change: Params) -> Snapshot:
        layers = jax.tree.map(jnp.add, start, change)
        seen = network.forward(net, layers, points)
        head = jax.tree.map(lambda leaf: leaf[:rows], seen)
        factors = gradient_factors(net, layers, head) if rows else []
        return Snapshot(
            seen.output, head.preactivations[-2], factors, _squares(change), _squares(start)
        )

    return over_seeds(of_seed, start, change)


def kernel_and_feature_change(
    net: MLP, now: Snapshot, first: Snapshot, rows: int
) -> list[tuple[Float[AnyArray, "rows rows"], Any]]:
    """For each seed, the empirical NTK and |z - z₀| / |z₀|, on the first `rows` points."""
    measured = []
    with float64():
        for seed in range(len(now.output)):
            factors, z, z0 = widened(
                (now.factors, now.features, first.features), (seed, slice(rows))
            )
            change = (((z - z0) ** 2).sum() / (z0**2).sum()) ** 0.5
            measured.append((mean_kernel(net, factors, factors), change))
    return measured


@partial(jax.jit, static_argnames="net")
def before_and_after(
    net: MLP, start: Params, change: Params, x: Float[Array, "T dim"]
) -> tuple[Float[Array, "seeds T C"], Float[Array, "seeds T C"]]:
    """f(x; w₀) and f(x; w)."""
    output = jax.vmap(lambda layers: network.forward(net, layers, x).output)
    return output(start), output(jax.tree.map(jnp.add, start, change))
