"""Train a network that has a training mode, and its linear twin, and score both in evaluation mode.

Each step has its own batch and random key, which the network and its twin share. So the initial
function that centring subtracts is no fixed array. It is a copy of the network that keeps its
weights at w₀, and has running statistics of its own.

The linear twin is a network's linearization, trained by itself. A training mode is that of dropout
or batch statistics. `Running` carries the random key, the model's running statistics
(`model_state`), and those of the copy (`initial`) from step to step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.compiling import brief_jit, quick_jit
from ntklab.autodiff.function import Params, add_change, trained_part, with_trained
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import linearized
from ntklab.autodiff.jax_tools import jit_argument, over_seeds, static
from ntklab.networks.network import ModelState
from ntklab.networks.training_mode import TrainingMode
from ntklab.training.autodiff import Autodiff, Linearized
from ntklab.training.loop import BatchRows, Change, Running, State

Step = tuple[Float[Array, "B C"], Callable[..., Any], Running]


def _floats(state: ModelState) -> list[Array | None]:
    """The state, with None for each array that has no derivative, such as a count or a key."""
    return [array if jnp.issubdtype(array.dtype, jnp.floating) else None for array in state]


@jit_argument
@dataclass(frozen=True)
class StatefulNetwork(Autodiff):
    """The model α (f(x; w) - f(x; w₀)), where both terms see the step's batch and key."""

    network: TrainingMode
    is_centred: bool = static(default=True)
    """If it is not, the second term is left out."""

    def first_running(self, key: Array) -> Running:
        """The running state at step 0."""
        state = self.network.network.state_of(self.per_seed.params)
        return Running(key, state, state if self.is_centred else None)

    def in_step(self, change: Change, rows: BatchRows, running: Running) -> Step:
        (key, following), start = jax.random.split(running.key), self.per_seed.params
        x, offset, initial = inputs.take(self.points, rows), 0.0, running.initial
        if self.is_centred:
            offset, initial = self.network.step(start, initial, x, key)  # type: ignore[assignment]

        def values(change: Change) -> tuple[Array, ModelState]:
            outputs, model_state = self.network.step(
                add_change(start, change), running.model_state, x, key
            )
            return self.scale * (outputs - offset), model_state

        result, pull_back, model_state = jax.vjp(values, change, has_aux=True)
        return result, pull_back, Running(following, model_state, initial)


@jit_argument
@dataclass(frozen=True)
class StatefulTwin(Linearized):
    """The expansion of a `StatefulNetwork` to first order in w - w₀, its running statistics too.

    So at a large output scale, the network approaches its twin in both modes.
    """

    network: TrainingMode
    is_centred: bool = static(default=True)

    def first_running(self, key: Array) -> Running:
        """The running state at step 0."""
        state = self.network.network.state_of(self.per_seed.params)
        return Running(key, jax.tree.map(jnp.zeros_like, _floats(state)), state)

    def _expanded(
        self, function: Callable[[Params, ModelState], Any], change: Change, running: Running
    ) -> tuple[Array, Any]:
        """Expand `function(params, state)`, which gives outputs and a further tree of floats.

        Returns:
            The twin's values, and the first-order change of that further tree.
        """
        start, initial = self.per_seed.params, running.initial

        def of_floats(floats: tuple[Change, Any]) -> Any:
            return function(with_trained(start, floats[0]), with_trained(initial, floats[1]))

        at = trained_part(self.network.layout, start), _floats(initial)
        (first, _), push_forward = linearized(of_floats, at)
        moved, further = push_forward((change, running.model_state))
        return self.scale * (moved if self.is_centred else first + moved), further

    def in_step(self, change: Change, rows: BatchRows, running: Running) -> Step:
        (key, following), x = jax.random.split(running.key), inputs.take(self.points, rows)

        def step(params: Params, state: ModelState) -> tuple[Array, Any]:
            outputs, state = self.network.step(params, state, x, key)
            return outputs, _floats(state)

        result, pull_back, model_state = jax.vjp(
            lambda change: self._expanded(step, change, running), change, has_aux=True
        )
        _, initial = self.network.step(self.per_seed.params, running.initial, x, key)
        return result, pull_back, Running(following, model_state, initial)

    def evaluated(self, state: State) -> Float[Array, "N C"]:
        """The twin's values at every point, in evaluation mode."""
        network, evaluation = self.network, self.network.evaluation

        def on_batch(x: Inputs) -> Array:
            def apply(params: Params, model_state: ModelState) -> tuple[Array, None]:
                return evaluation.apply(network.with_state(params, model_state), x), None

            return self._expanded(apply, state.change, state.running)[0]

        return evaluation.at_points(on_batch, self.points)


@quick_jit
def twin_in_evaluation(twin: StatefulTwin, state: State) -> Float[Array, "seeds N C"]:
    """`StatefulTwin.evaluated`, for each seed."""

    def of_seed(per_seed: Any, state: State) -> Array:
        return replace(twin, per_seed=per_seed).evaluated(state)

    return over_seeds(of_seed, twin.per_seed, state)


@brief_jit()
def first_running(learner: StatefulNetwork | StatefulTwin, keys: Sequence[Array]) -> Running:
    """The running state of each seed at step 0, in new arrays, which the loop may overwrite."""
    return jax.tree.map(jnp.copy, learner.first_running(jnp.stack(keys)))
