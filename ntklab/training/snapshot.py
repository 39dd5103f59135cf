"""A network at one step of its training, as probes see it."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab.checks import Refusal
from ntklab.data.task import Task
from ntklab.families.network import Network, Params, moved
from ntklab.kernels.compiling import brief_jit
from ntklab.kernels.precision import seed_of
from ntklab.training import measure
from ntklab.training.descent import Descent
from ntklab.training.loop import Change
from ntklab.training.setup import Setup, numerics

# One program each, where JAX would compile one for every array.
_of_seed, _moved = map(brief_jit(), (seed_of, moved))


@brief_jit(measure.numbers_of_pass)
def _hidden(network: Network, start: Params, change: Change, x: jax.Array) -> list[jax.Array]:
    return network.preactivations(moved(start, change), x)[:-1]


@brief_jit(measure.numbers_of_pass)
def _output(network: Network, start: Params, change: Change, x: jax.Array) -> jax.Array:
    return measure.at_points(network, partial(network.apply, moved(start, change)), x)


@dataclass(frozen=True, eq=False)
class Fitted:
    """One network's w₀ and w - w₀, and the function that they make."""

    setup: Setup
    initial: Params
    change: Change

    @classmethod
    def of(cls, descent: Descent, seed: int) -> "Fitted":
        """A descent's network with this index, as it is now."""
        with numerics(descent.setup.training):
            return cls(descent.setup, *_of_seed((descent.start, descent.change), seed))

    def params(self, moved_too: bool = True) -> Any:
        """w, or w₀, as the model's own functions take them."""
        with numerics(self.setup.training):
            params = _moved(self.initial, self.change) if moved_too else self.initial
            return self.setup.network.as_given(params)

    def _at(self, function: Any, x: ArrayLike, change: Change) -> Any:
        setup = self.setup
        with numerics(setup.training):
            inputs = setup.inputs(x).astype(setup.training.dtype)
            return jax.tree.map(
                partial(np.asarray, dtype=float),
                function(setup.network, self.initial, change, inputs),
            )

    def predict(self, x: ArrayLike) -> Float[np.ndarray, "T C"]:
        """α (f(x; w) - f(x; w₀)), or α f(x; w) if it is not centred."""
        values = self._at(_output, x, self.change)
        if self.setup.training.center:
            values = values - self._at(_output, x, jax.tree.map(np.zeros_like, self.change))
        return self.setup.scale * values

    def features(self, x: ArrayLike) -> list[Float[np.ndarray, "T _width"]]:
        """The pre-activations of each hidden layer."""
        if not (hidden := self._at(_hidden, x, self.change)):
            raise Refusal(
                "ntklab knows the hidden layers only of an MLP; compute those of your own model "
                "from `params`"
            )
        return hidden


class Moment:
    """What is measured once at a checkpoint for all the seeds, and only if a probe asks for it."""

    def __init__(self, descent: Descent) -> None:
        self.descent, self.setup = descent, descent.setup

    @cached_property
    def look(self) -> measure.Look:
        descent = self.descent
        return descent.look(descent.change) if descent.step else descent.first

    @cached_property
    def values(self) -> dict[str, Float[np.ndarray, "seeds N C"]]:
        """Of the network and of each twin, at every point."""
        twins = {name: np.asarray(r.values, float) for name, r in self.descent.runners.items()}
        return twins | {"network": self.descent.model(self.look.output)}

    @cached_property
    def squares(self) -> Float[np.ndarray, "2 seeds layer"]:
        """|w - w₀|² and |w₀|²."""
        return np.array(jax.device_get([self.look.moved, self.look.size]), float)

    @cached_property
    def hidden_change(self) -> Float[np.ndarray, "seeds layer 2"] | None:
        return measure.hidden_change(self.look, self.descent.first) if self.look.hidden else None

    @cached_property
    def head_kernel(self) -> Any:
        descent = self.descent
        return (
            descent.head_kernel(self.look, descent.change) if descent.step else descent.first_kernel
        )

    @cached_property
    def kernel(self) -> Float[np.ndarray, "seeds P P"]:
        size, descent = self.setup.examples, self.descent
        if size == self.setup.head:
            return self.head_kernel
        return descent.kernel(descent.change, size, size)[:, :, 0, :, 0]


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


class Snapshot:
    """What a probe is given: one network, at one step of its training.

    A probe is a function of this. It returns a number, an array, or a dict of those, and each
    becomes a variable of the run with the dimension `step`. The arrays of `task` and `kernel` are
    read-only, since training goes on using them; change a `.copy()`.

    >>> import ntklab
    >>> def trace(snapshot):
    ...     return snapshot.kernel.trace()
    >>> training = ntklab.Training(steps=10, checkpoints=(5,), probes=(trace,))
    >>> task = ntklab.load_task(ntklab.Data())
    >>> ntklab.train(ntklab.MLP(), task, 32, training).history.trace.shape
    (3,)
    """

    def __init__(self, moment: Moment, seed: int) -> None:
        self._moment, self._seed = moment, seed
        self.step: int = moment.descent.step
        self.width: int = moment.setup.width
        self.task: Task = copy(moment.setup.task)
        for name in "x", "y", "x_test", "y_test":
            object.__setattr__(self.task, name, _read_only(getattr(self.task, name)))

    @cached_property
    def _fitted(self) -> Fitted:
        return Fitted.of(self._moment.descent, self._seed)

    @property
    def params(self) -> Any:
        """The weights w."""
        return self._fitted.params()

    @property
    def start(self) -> Any:
        """The initial weights w₀."""
        return self._fitted.params(moved_too=False)

    @property
    def kernel(self) -> Float[np.ndarray, "P P"]:
        """The empirical NTK of the trained layers on the training set, averaged over the outputs.

        As in training, muP's factor 1/width is left out of it.
        """
        return _read_only(self._moment.kernel[self._seed])

    def predict(self, x: ArrayLike) -> Float[np.ndarray, "T outputs"]:
        """The function that is being trained, centred and scaled."""
        return self._fitted.predict(x)

    def features(self, x: ArrayLike) -> list[Float[np.ndarray, "T _width"]]:
        """The pre-activations of each hidden layer of an MLP."""
        return self._fitted.features(x)
