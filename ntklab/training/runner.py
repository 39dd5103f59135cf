"""One learner on its way through training: the network or a twin, and its state.

A `Setup` is one network's model, width and training settings, with its data. A network's twins are
trained beside it: the linear twin is its linearization, and the limit twin uses the infinite-width
NTK. A network that `has_modes` has a training mode, for dropout or batch statistics. The "tuned"
engine is a backward pass written by hand for the MLP, which may apply the updates of `held_steps`
steps at once. A `Segment` is the steps of one call of the compiled loop.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab.autodiff.jax_tools import is_key
from ntklab.training import loop
from ntklab.training.autodiff import Autodiff, Linearized
from ntklab.training.clock import Segment
from ntklab.training.loop import Learner, State
from ntklab.training.optimizers import Hyperparameters, UpdateRule
from ntklab.training.setup import Setup
from ntklab.training.stateful import StatefulNetwork, StatefulTwin
from ntklab.training.tuned import Tuned


def engine_of(setup: Setup, *parts: Any) -> Autodiff:
    """The learner that trains the network. `parts` are the fields of `Autodiff`."""
    if setup.network.has_modes:
        return StatefulNetwork(*parts, setup.training.center)  # type: ignore[call-arg]
    return Tuned(*parts, setup.held_steps) if setup.engine == "tuned" else Autodiff(*parts)  # type: ignore[call-arg]


def twin_of(setup: Setup, *parts: Any) -> Linearized:
    """The learner that trains the linear twin in weight space, from the same `parts`."""
    if setup.network.has_modes:
        return StatefulTwin(*parts, setup.training.center)  # type: ignore[call-arg]
    return Linearized(*parts)


@dataclass
class Runner:
    """The network or one of its twins, with the state that it has reached.

    Attributes:
        learner: The function that is trained.
        update_rule: How its steps are made.
        hyperparameters: The numbers in that rule.
        y: The training labels.
        state: How far it has moved, and its optimizer's state.
        values: For a twin, its values at every point.
        precision: The context in which it is computed.
        is_long: Whether it trains long enough for its loop to be compiled with the most effort.
    """

    learner: Learner
    update_rule: UpdateRule
    hyperparameters: Hyperparameters
    y: Float[Array, "P C"]
    state: State
    values: Any
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    is_long: bool = False

    def advance(self, segment: Segment) -> Float[Array, "seeds capacity"]:
        """Start on a segment, and return its losses without waiting for them."""
        program = loop.advance.jitted("most", self.learner) if self.is_long else loop.advance
        with self.precision():
            self.state, losses, self.values = program(
                self.update_rule, self.learner, self.y, self.hyperparameters, self.state, segment
            )
        return losses

    def saved(self, name: str, seed: int) -> dict[str, np.ndarray]:
        """One seed's state as plain arrays, whose names begin with the runner's `name`."""
        leaves = jax.tree.leaves(self.state)
        plain = [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in leaves]
        return {f"{name} {index}": np.asarray(leaf)[seed] for index, leaf in enumerate(plain)}

    def restore(self, name: str, saved: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Take up the state that the method `saved` gave for each seed.

        The state is replaced one array at a time, so that there are never two in memory.
        """
        with self.precision():
            leaves, structure = jax.tree.flatten(self.state)
            leaves = [_replaced(a, f"{name} {i}", saved) for i, a in enumerate(leaves)]
        self.state = jax.tree.unflatten(structure, leaves)


def _replaced(old: Array, name: str, saved: Sequence[Mapping[str, np.ndarray]]) -> Array:
    """Free an array, and put each seed's `saved` array of this name in its place."""
    holds_keys, sharding = is_key(old), old.sharding if old.committed else None
    old.delete()
    new: Any = np.stack([each[name] for each in saved]) if saved[1:] else saved[0][name][None]
    new = jax.random.wrap_key_data(new) if holds_keys else new
    return jax.device_put(new, sharding).block_until_ready()
