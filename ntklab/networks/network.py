"""What the rest of ntklab may ask of a network. A new family implements `Network`.

A family is a kind of network, such as the MLP or a user's own functions. The base class `Function`
is an f(x; w) that holds no weights. A "rescaled" model is a user's model on which ntklab imposes
muP or NTK scaling. The "output scale" is α in the model that is trained, α (f(w) - f(w₀)).
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.function import Function, Params
from ntklab.autodiff.inputs import Inputs
from ntklab.data.task import Form
from ntklab.kernels.analytic import Limit

ModelState = list[Array]
"""Those arrays of the parameters that are no weights, such as running statistics."""


class NetworkSpec(NamedTuple):
    """The sizes and settings that are needed, beside a model's description, to build a network."""

    width: int
    input_shape: tuple[int, ...]
    """The shape of one example; () for a tree."""
    outputs: int
    """How many outputs it has at each position."""
    trainable: Any = None
    """`training.trainable`: the names of the layers that train, or None for all."""
    dtype: str = "float32"
    form: Form | None = None
    """The types and shapes of one example, if the data are used as given, and not made floats."""
    positions: tuple[int, ...] = ()
    """The axes of its outputs that lie between the examples' and the last."""
    has_class_numbers: bool = False
    """Whether the labels are class numbers, so that it may have outputs that no label names."""

    features: int = 0
    """For images: how many numbers one has, if it is given flat."""
    precision: str = "highest"
    """`training.precision`."""

    @property
    def has_images(self) -> bool:
        """Whether ntklab shapes the inputs as images: (height, width, channels)."""
        return not self.form and len(self.input_shape) == 3

    def batch(self, size: int) -> Inputs:
        """The shapes and types of a batch of so many inputs."""
        example = self.form.empty if self.form else np.zeros((0, *self.input_shape))
        return inputs.shapes(inputs.cast(example, self.dtype), size)


class Network(Function):
    """A `Function` at one width, which can also draw its initial weights.

    muP's factor on the output is no part of f: training puts it into the output scale.
    """

    limit: Limit | None
    """Its kernels at infinite width, if they are known."""
    why_no_limit = "its family has no analytic kernel"
    """If `limit` is None: why, as the end of a sentence."""
    has_preactivations = False
    """Whether the method `preactivations` gives each layer's pre-activations."""
    has_tuned_engine = False
    """Whether `training.tuned` can train it."""
    bottlenecks: Sequence[str] = ()
    """For a rescaled model: its fixed-size layers that lie between wide ones."""
    behind_bottlenecks: Sequence[str] = ()
    """Those, and the layers after them or after attention scores whose heads grow with width."""
    output_layers: tuple[int, ...] = ()
    """If its weights are named: the places in `Layout.layers` of the readout and what follows."""
    other_collections: Sequence[str] = ()
    """For linen's variables: the collections beside "params" that hold no weights."""
    takes_images = False
    """Whether it gets examples that are images in their shape, and not flat."""
    is_pretrained = False
    """Whether it starts from given weights, and so has no width; see `PretrainedNetwork`."""
    has_training_mode = False
    """Whether it computes otherwise in training. A `TrainingMode` of it is then what is trained."""
    has_modes = False
    """Whether it is such a `TrainingMode`, and so has another network as its `evaluation`."""

    @property
    @abstractmethod
    def shapes(self) -> Params:
        """One seed's parameters, with a `jax.ShapeDtypeStruct` for each array."""

    @abstractmethod
    def start(self, keys: Sequence[Array], x: Inputs, mesh: Mesh | None) -> Params:
        """The w₀ of each key, stacked along a leading axis, and spread over `mesh`."""

    @property
    def evaluation(self) -> "Network":
        """The network in evaluation mode, in which it is scored and predicts."""
        return self

    def with_state(self, params: Params, state: ModelState) -> Params:
        """`params`, with the `state` that training has reached. Most networks have none."""
        return params

    def check(self, x: Inputs, other: "Network | None") -> None:
        """Refuse a network for which ntklab's numbers would mean nothing, trying it on `x`.

        `other` is the same model at another width, if a run has several widths.
        """

    def check_inputs(self, x: Inputs, params: Params = None) -> None:
        """Refuse inputs that would be misread, such as tokens beyond an embedding table's end.

        `params` are any parameters of this network, on which to try the inputs.
        """

    def preactivations(self, params: Params, x: Float[Array, "P ..."]) -> list[Array]:
        """What each layer gives out before its nonlinearity, the output last. Empty if unknown."""
        return []


def split_axis(shape: tuple[int, ...], devices: int) -> int | None:
    """Along which axis an array is split among so many devices: the longest that they divide.

    It is None if each device gets the whole array, as for a vector, which is small.
    """
    axes = [axis for axis, size in enumerate(shape) if size % devices == 0 and len(shape) > 1]
    return max(axes, key=lambda axis: shape[axis], default=None)


def count_on_each(shape: tuple[int, ...], devices: int) -> int:
    """How many numbers of an array each of so many devices holds."""
    return math.prod(shape) // (1 if split_axis(shape, devices) is None else devices)


def sharding_of(shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """How to spread an array of this shape, with a leading axis of seeds, over `mesh`."""
    split = split_axis(shape, mesh.size)
    names = ["width" if axis == split else None for axis in range(len(shape))]
    return NamedSharding(mesh, PartitionSpec(None, *names))
