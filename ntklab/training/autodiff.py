"""The engine for every network: JAX's own derivatives. It also trains a linearization's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jaxtyping import Float

from ntklab.families.network import Network, Params, moved
from ntklab.kernels.blocks import WORKING_NUMBERS
from ntklab.kernels.precision import jit_argument
from ntklab.training.loop import Change, Learner, Rows


class Start(NamedTuple):
    """Where one seed's network began."""

    params: Params
    offset: Float[Array, "*seeds N C"]
    """What is subtracted from f: f(x; w₀) if it is centred, and otherwise 0."""


def at_points(
    network: Network, function: Callable[[Array], Array], points: Float[Array, "N ..."]
) -> Float[Array, "N C"]:
    """A function of a batch, in as many parts as the network's activations need."""
    most = max(WORKING_NUMBERS // max(network.layout.activations, 1), 1)
    if len(points) <= most:
        return function(points)
    return lax.map(lambda x: function(x[None])[0], points, batch_size=most)


@jit_argument
@dataclass(frozen=True)
class Autodiff(Learner):
    """The model α (f(x; w) - offset)."""

    own: Start
    network: Network
    points: Float[Array, "N ..."]
    """The P training inputs, and then any others at which the model is wanted."""
    scale: Float[Array, ""]
    """α, which includes muP's factor."""

    def f(self, change: Change, x: Float[Array, "B ..."]) -> Float[Array, "B C"]:
        return self.network.apply(moved(self.own.params, change), x)

    def pull(self, change: Change, rows: Rows) -> tuple[Float[Array, "B C"], Callable[..., Any]]:
        x, offset = self.points[rows], self.own.offset[rows]
        return jax.vjp(lambda change: self.scale * (self.f(change, x) - offset), change)

    def weights(self, change: Change) -> Change:
        return jax.tree.map(lambda w, c: c if c is None else w + c, self.own.params, change)


@jit_argument
@dataclass(frozen=True)
class Linearized(Autodiff):
    """The linear twin in weight space: α (f(x; w₀) - offset + ∇f(x; w₀) · (w - w₀)).

    Its `offset` already has f(x; w₀) taken off, so that nothing large cancels.
    """

    def f(self, change: Change, x: Float[Array, "B ..."]) -> Float[Array, "B C"]:
        start = self.own.params
        trained = jax.tree.map(lambda w, c: c if c is None else w, start, change)

        def output(weights: Change) -> Array:
            return self.network.apply(
                jax.tree.map(lambda w, new: w if new is None else new, start, weights), x
            )

        return jax.jvp(output, (trained,), (change,))[1]

    def everywhere(self, change: Change) -> Float[Array, "N C"]:
        values = at_points(self.network, lambda x: self.f(change, x), self.points)
        return self.scale * (values - self.own.offset)
