"""Compute the gradients of any network, or of its linearization, with JAX's own derivatives.

Both are a `Learner`, which the training loop steps by updating a `Change`, here w - w₀. The
linearization at w₀, trained as a model of its own, is called the linear twin. In shapes, N counts
all points, B those of a batch, and C the outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.convolutions import with_fast_convolutions
from ntklab.autodiff.function import Params, add_change
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import jit_argument
from ntklab.networks.network import Network
from ntklab.training.loop import BatchRows, Change, Learner, Problem, State


class Start(NamedTuple):
    """One seed's initial weights w₀, and the offset that centres its output."""

    params: Params
    offset: Float[Array, "*seeds N C"]
    """What is subtracted from f: f(x; w₀) if the output is centred; see `Plan.subtracted`."""


@jit_argument
@dataclass(frozen=True)
class Autodiff(Learner):
    """The model α (f(x; w) - offset), with JAX's derivatives. Its change is w - w₀."""

    per_seed: Start
    network: Network
    points: Inputs
    """The P training inputs, and then any others at which the model is wanted."""
    scale: Float[Array, ""]
    """α, which includes muP's factor."""

    def f(self, change: Change, x: Inputs) -> Float[Array, "B C"]:
        return self.network.apply(add_change(self.per_seed.params, change), x)

    def vjp(
        self, change: Change, rows: BatchRows
    ) -> tuple[Float[Array, "B C"], Callable[..., Any]]:
        x, offset = inputs.take(self.points, rows), self.per_seed.offset[rows]
        return jax.vjp(lambda change: self.scale * (self.f(change, x) - offset), change)

    def descend(self, problem: Problem, state: State) -> tuple[State, Float[Array, " capacity"]]:
        steps = partial(super().descend, problem, state)
        return with_fast_convolutions(steps) if self.network.layout.has_convolutions else steps()

    def weights(self, change: Change) -> Change:
        return jax.tree.map(lambda w, c: None if c is None else w + c, self.per_seed.params, change)


@jit_argument
@dataclass(frozen=True)
class Linearized(Autodiff):
    """The linear twin in weight space: α (f(x; w₀) - offset + ∇f(x; w₀) · (w - w₀)).

    Its `offset` already has f(x; w₀) taken off, so that nothing large cancels.
    """

    def f(self, change: Change, x: Inputs) -> Float[Array, "B C"]:
        return self.network.jvp(self.per_seed.params, x, change)[1]

    def values_everywhere(self, change: Change) -> Float[Array, "N C"]:
        values = self.network.at_points(lambda x: self.f(change, x), self.points)
        return self.scale * (values - self.per_seed.offset)
