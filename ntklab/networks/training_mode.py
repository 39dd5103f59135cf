"""A network in training mode, where it is a function of its whole batch and of a random key.

Batch statistics and dropout make it so. To compare the network with itself at another step, or with
its linearization, all but the weights is held fixed: the batches, the key, and the initial state.
Of the `Network` attributes, `is_coupled` says that an example's outputs depend on its batch, and
`limit` holds the infinite-width kernels, which are unknown here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int

from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs, trials
from ntklab.autodiff.factors import Factor, FactorShape
from ntklab.autodiff.function import Layout, Params
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import jit_argument, replaced, static
from ntklab.networks.adapters import vetting
from ntklab.networks.function_network import FunctionNetwork
from ntklab.networks.network import ModelState, Network


def _batches(first: int, end: int, size: int) -> Int[np.ndarray, "batches size"]:
    """The rows from `first` up to `end`, in batches. The last is filled up with rows 0, 1, …"""
    return (np.arange(first, end + (first - end) % size) % end).reshape(-1, size)


@jit_argument
@dataclass(frozen=True)
class TrainingMode(Network):
    """The training mode of a network. Its `apply` is that on one batch, under one fixed key.

    Attributes:
        network: The same network in evaluation mode.
        batch: B, the number of examples in a batch.
        examples: P, the number of training examples.
    """

    network: FunctionNetwork
    batch: int = static()
    examples: int = static()

    has_modes, is_coupled, limit = True, True, None
    why_no_limit = "only a network of stax layers, without a training mode, has an analytic kernel"

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        return self.network.layout

    @property
    def shapes(self) -> Params:
        return self.network.shapes

    @property
    def evaluation(self) -> Network:
        return self.network

    def start(self, keys: Sequence[Array], x: Inputs, mesh: Mesh | None) -> Params:
        return self.network.start(keys, x, mesh)

    def as_given(self, params: Params) -> Any:
        return self.network.as_given(params)

    def with_state(self, params: Params, state: ModelState) -> Params:
        arrays, structure = jax.tree.flatten(params)
        is_state = [leaf.layer is None for leaf in self.layout.leaves]
        return jax.tree.unflatten(structure, replaced(arrays, is_state, state))

    def step(
        self, params: Params, state: ModelState, x: Inputs, key: Array
    ) -> tuple[Float[Array, "B outputs"], ModelState]:
        """The outputs of the weights in `params` on a batch, and the state that follows `state`."""
        return self.network.step(self.with_state(params, state), x, key)

    def apply(self, params: Params, x: Inputs) -> Float[Array, "B outputs"]:
        return self.network.step(params, x, jax.random.key(0))[0]

    def at_points(self, compute: Callable[[Inputs], Any], points: Inputs) -> Any:
        """Call a function of a batch on the fixed batches, and give its value at each point.

        The first P `points` are the training set, which is cut into batches of B in its own order.
        Any others are cut likewise.
        """
        count = inputs.count(points)
        train = min(count, self.examples)
        size = min(self.batch, train)
        of_train, of_others = _batches(0, train, size), _batches(train, count, size)
        if len(of_train) + len(of_others) == 1:
            return compute(points)
        values = lax.map(compute, inputs.take(points, np.concatenate([of_train, of_others])))
        places = np.r_[0:train, of_train.size : of_train.size + count - train]
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[places], values)

    def block_size(self, examples: int) -> int:
        return self.batch

    def factors(self, params: Params, x: Inputs, full: bool) -> list[Factor]:
        """No factors of per-example gradients: the batch couples the examples' outputs."""
        return []

    def factor_shapes(self, full: bool) -> list[FactorShape]:
        return []

    def check(self, x: Inputs, other: Network | None) -> None:
        network = self.network
        network.check(x, other)
        with vetting.as_refusals(network.name, network.spec):
            jax.eval_shape(partial(self.apply), self.shapes, network.spec.batch(max(self.batch, 2)))
        if self.batch > 1:
            return
        why = trials.why_coupled(network.name, self.apply, network.trial_weights(x), x)
        if why == trials.MIXES_EXAMPLES.format(network.name):
            raise Refusal(
                f"{network.name} uses statistics of its batch, as BatchNorm does, and a batch of "
                "one example has none; raise training.batch_size to 2 or more"
            )
