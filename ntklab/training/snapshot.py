"""A network at one step of its training, as probes see it.

A `Setup` is one network's model, width and training settings, with its data. A network's twins are
trained beside it: the linear twin is its linearization, and the limit twin uses the infinite-width
NTK. A *probe* is a function that measures something at each checkpoint. A `Descent` holds the
networks of several seeds in training, with a runner for the network and for each twin. The model is
α (f(x; w) - s f(x; w₀)), where α is `setup.scale` and s is `setup.subtracted`.
"""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util.checks import Refusal
from ntklab.autodiff import products
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.function import Params, add_change
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import select_seed
from ntklab.autodiff.products import numbers_of_pass
from ntklab.data import trees
from ntklab.data.task import Task
from ntklab.networks.network import Network
from ntklab.training import measure
from ntklab.training.descent import Descent
from ntklab.training.loop import Change, Running
from ntklab.training.objective import Costs
from ntklab.training.setup import Setup, numerics
from ntklab.training.stateful import twin_in_evaluation

# Each is one compiled program, where JAX would otherwise compile one for every array. The network,
# which is their first argument, keeps them.
_one_seed = brief_jit()(lambda _, stacked, seed: jax.tree.map(lambda a: a[seed][None], stacked))
_weights = brief_jit()(lambda _, start, change: select_seed(add_change(start, change), 0))


@brief_jit(numbers_of_pass)
def _hidden(network: Network, start: Params, change: Change, x: Inputs) -> list[jax.Array]:
    return network.preactivations(select_seed(add_change(start, change), 0), x)[:-1]


@dataclass(frozen=True, eq=False)
class TrainedWeights:
    """Networks after some training: w₀, w - w₀ and any state, each with a leading axis of seeds."""

    setup: Setup
    start: Params
    change: Change
    running: Running

    @classmethod
    def of(cls, descent: Descent, seed: int) -> "TrainedWeights":
        """A copy of the descent's network with this index, as it is now."""
        setup, stacked = descent.setup, (descent.start, descent.change, descent.running)
        with numerics(setup.training):
            return cls(setup, *_one_seed(setup.network, stacked, seed))

    def params(self, initial: bool = False) -> Any:
        """w, or the `initial` w₀, as the model's own functions take them."""
        with numerics(self.setup.training):
            network = self.setup.network
            now = network.with_state(self.start, self.running.model_state), self.change
            return network.as_given(_weights(network, *((self.start, None) if initial else now)))

    def values(self, x: Inputs) -> Float[np.ndarray, "seeds T C"]:
        """`predict` on inputs in the network's own form, for every seed that this holds."""
        setup, network = self.setup, self.setup.network

        def outputs(state: Any, change: Change) -> np.ndarray:
            start = network.with_state(self.start, state)
            return np.asarray(products.outputs(network.evaluation, start, change, x), float)

        with numerics(setup.training):
            values = outputs(self.running.model_state, self.change)
            if setup.subtracted:
                zero = measure.zero_change(network, self.start)
                values = values - setup.subtracted * outputs(self.running.initial, zero)
        return setup.scale * values

    def predict(self, x: Any) -> Float[np.ndarray, "T *positions C"]:
        """α (f(x; w) - s f(x; w₀)), where α is `setup.scale`, and s is `setup.subtracted`."""
        with numerics(self.setup.training):
            self.setup.network.evaluation.check_inputs(
                x := self.setup.network_inputs(x), self.start
            )
        (values,) = self.values(x)
        return values.reshape(-1, *self.setup.network.layout.output_shape)

    def features(self, x: ArrayLike) -> list[Float[np.ndarray, "T _width"]]:
        """The pre-activations of each hidden layer."""
        if not self.setup.network.has_preactivations:
            raise Refusal(
                "ntklab knows the hidden layers only of an MLP; compute those of your own model "
                "from `params`"
            )
        with numerics(self.setup.training):
            x = self.setup.network_inputs(x)
            hidden = _hidden(self.setup.network, self.start, self.change, x)
        return [np.asarray(layer, float) for layer in hidden]


class Checkpoint:
    """The networks that train together, at one checkpoint of their training.

    Each property is measured when a probe first asks for it, and then serves every probe and seed.
    A `seed` is an index into these networks.
    """

    def __init__(self, descent: Descent) -> None:
        self.descent, self.setup = descent, descent.setup

    @cached_property
    def measurement(self) -> measure.NetworkMeasurement:
        descent = self.descent
        return descent.measure(descent.change) if descent.step else descent.first

    @cached_property
    def values(self) -> dict[str, Float[np.ndarray, "seeds N C"]]:
        """The predictions on the training and then the test inputs, of the network and each twin.

        The keys are "network", and those of its twins: "linear" for its linearization, and "limit"
        for the kernel learner at infinite width. If the network has a training mode, they are taken
        in that, on its fixed batches.
        """
        twins = {name: np.asarray(r.values, float) for name, r in self.descent.runners.items()}
        return twins | {"network": self.descent.model(self.measurement.output)}

    @cached_property
    def evaluated(self) -> dict[str, Float[np.ndarray, "seeds N C"]]:
        """Like `values`, but in evaluation mode, with the running statistics."""
        if not self.setup.network.has_modes:
            return self.values
        descent = self.descent
        now = TrainedWeights(self.setup, descent.start, descent.change, descent.running)
        values = {"network": now.values(descent.points)}
        if twin := descent.runners.get("linear"):
            values["linear"] = np.asarray(twin_in_evaluation(twin.learner, twin.state), float)
        return values

    @cached_property
    def squared_change(self) -> Float[np.ndarray, "seeds layer"]:
        """|w - w₀|² of each layer."""
        return np.asarray(self.measurement.squared_change, float)

    @cached_property
    def squared_start(self) -> Float[np.ndarray, "seeds layer"]:
        """|w₀|² of each layer."""
        return np.asarray(self.measurement.squared_start, float)

    @cached_property
    def hidden_change(self) -> Float[np.ndarray, "seeds layer 2"] | None:
        """The mean square of z - z₀, and that of z₀, along the last axis.

        z are a hidden layer's pre-activations, and z₀ those at step 0. The result is None if the
        model does not give its pre-activations.
        """
        now = self.measurement
        return measure.hidden_change(now, self.descent.first) if now.hidden else None

    @cached_property
    def site_change(self) -> Float[np.ndarray, "seeds layer"]:
        """For a model of named weights: the mean square of the change in each one's product."""
        setup, weights = self.setup, (self.descent.start, self.descent.change)
        x = setup.first_points(setup.compared_count)
        return np.array(measure.site_changes(setup.network, *weights, x), float)

    @cached_property
    def compared_kernel(self) -> Any:
        """The empirical NTK on the examples at which its drift is measured."""
        if self.descent.step == 0:
            return self.descent.first_kernel
        return self.descent.compared_kernel(self.measurement, self.descent.change)

    @cached_property
    def linearization_error(self) -> Float[np.ndarray, " seeds"]:
        """The share of each network's change in output that its linearization at w₀ misses.

        It is taken on the examples at which the kernel's drift is measured.
        """
        return self.descent.linearization.against(self.descent.change)[1].errors

    @cached_property
    def kernel(self) -> Float[np.ndarray, "seeds P P"]:
        """The empirical NTK on the whole training set."""
        if self.setup.is_compared and self.setup.examples == self.setup.compared_count:
            return self.compared_kernel
        return self.descent.kernel(self.descent.change, self.setup.examples)

    @property
    def y(self) -> Float[np.ndarray, "P C"]:
        """The training labels."""
        return self.setup.y

    @property
    def predictions(self) -> dict[str, Float[np.ndarray, "seeds T C"]]:
        """The part of `evaluated` that is for the test inputs."""
        return {name: f[:, self.setup.examples :] for name, f in self.evaluated.items()}

    def sharpness(self, seed: int) -> float:
        """The top eigenvalue of the cost's Hessian, over α². Under sgd it includes the decay."""
        setup, descent, count = self.setup, self.descent, self.setup.examples
        y, offset = descent.runners["network"].y, descent.offset[seed, :count]
        costs = Costs(y, offset, descent.autodiff.scale, setup.objective)
        at = descent.start, descent.change, seed, setup.first_points(count)
        top = products.sharpness(setup.network, *at, costs, count)
        return top + (setup.training.decay if setup.training.is_sgd else 0.0)

    def snapshot(self, seed: int) -> "Snapshot":
        """What a user's probe is given."""
        return Snapshot(self, seed)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def read_only_task(task: Task) -> Task:
    """A task whose arrays are read-only views of this one's."""
    task = copy(task)
    for name in "x", "y", "x_test", "y_test":
        object.__setattr__(task, name, trees.mapped(_read_only, getattr(task, name)))
    return task


class Snapshot:
    """What a probe is given: one network, at one step of its training.

    A probe is a function of this. It returns a number, an array, or a dict of those, and each
    becomes a variable of the run with the dimension `step`. The arrays of `task` and `kernel` are
    read-only, since training goes on using them; change a `.copy()`. A snapshot serves only
    during the probe's call.

    >>> import ntklab
    >>> def trace(snapshot):
    ...     return snapshot.kernel.trace()
    >>> training = ntklab.Training(steps=10, checkpoints=(5,), probes=(trace,))
    >>> task = ntklab.load_task(ntklab.Data())
    >>> ntklab.train(ntklab.MLP(), task, 32, training).history.trace.shape  # steps 0, 5, 10
    (3,)
    """

    def __init__(self, checkpoint: Checkpoint, seed: int) -> None:
        self._taken_from, self._seed = checkpoint, seed
        self.step: int = checkpoint.descent.step
        self.width: int = checkpoint.setup.width
        self.task: Task = read_only_task(checkpoint.setup.task)

    @property
    def _moment(self) -> Checkpoint:
        if self._taken_from.descent.step != self.step:
            raise Refusal(
                f"training has moved on from this snapshot of step {self.step}; keep its params or "
                "its kernel during the probe's call, and not the snapshot"
            )
        return self._taken_from

    @cached_property
    def _fitted(self) -> TrainedWeights:
        return TrainedWeights.of(self._moment.descent, self._seed)

    @property
    def params(self) -> Any:
        """The weights w, with any running statistics."""
        return self._fitted.params()

    @property
    def start(self) -> Any:
        """The initial weights w₀."""
        return self._fitted.params(initial=True)

    @property
    def kernel(self) -> Float[np.ndarray, "P P"]:
        """The empirical NTK of the trained layers on the training set, averaged over the outputs.

        Under muP it is `empirical_ntk` times the width, since training puts muP's factor into α.
        """
        return _read_only(self._moment.kernel[self._seed])

    def predict(self, x: Any) -> Float[np.ndarray, "T *positions outputs"]:
        """The function that is being trained, centred and scaled, and in evaluation mode."""
        return self._fitted.predict(x)

    def features(self, x: ArrayLike) -> list[Float[np.ndarray, "T _width"]]:
        """The pre-activations of each hidden layer of an MLP."""
        return self._fitted.features(x)
