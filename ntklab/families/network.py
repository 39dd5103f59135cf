"""What the rest of ntklab may ask of a network. A new family implements `Network`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float

from ntklab import checks
from ntklab.autodiff import inputs
from ntklab.autodiff.blocks import WORKING_NUMBERS, even_block
from ntklab.autodiff.factors import Factor, FactorShape
from ntklab.autodiff.inputs import Inputs
from ntklab.checks import Refusal
from ntklab.data.task import Form
from ntklab.kernels.analytic import Limit
from ntklab.notes import Note

Params = Any
"""A tree of arrays, in the family's own structure."""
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
    """For examples that are used as they are: what they are like."""
    positions: tuple[int, ...] = ()
    """The axes of its outputs that lie between the examples' and the last."""
    has_class_numbers: bool = False
    """Whether the labels are class numbers, so that it may have outputs that no label names."""

    def batch(self, size: int) -> Inputs:
        """The shapes and types of a batch of so many inputs."""
        example = self.form.empty if self.form else np.zeros((0, *self.input_shape))
        return inputs.shapes(inputs.cast(example, self.dtype), size)


class Leaf(NamedTuple):
    """One array of the parameters."""

    shape: tuple[int, ...]
    layer: int | None
    """Its place in `Layout.layers`; None for a constant, such as a running mean."""
    trained: bool
    square: bool = False
    """Whether it is a hidden-to-hidden matrix, where the family knows."""
    gain: float = 1.0
    """In a rescaled model, the weights are this times the array; see `families.rescaled`."""
    rate: float = 1.0
    """And an adaptive optimizer's update of the array is multiplied by this."""

    def count_on_each(self, devices: int) -> int:
        """How many of its numbers each of so many devices holds."""
        return math.prod(self.shape) // (1 if split_axis(self.shape, devices) is None else devices)


@dataclass(frozen=True)
class Layout:
    """The sizes of a network, and which of its parameters are which."""

    width: int
    input_shape: tuple[int, ...]
    outputs: int
    """How many outputs an example has, at all its `positions` together."""
    layers: tuple[int | str, ...]
    """The groups of parameters that are reported together: numbers or names."""
    leaves: tuple[Leaf, ...]
    """Every array of the parameters, in the order of `jax.tree.leaves`."""
    flops: int
    """Operations in one example's forward pass."""
    activations: int
    """Numbers that one example's forward pass leaves for the backward pass."""
    epsilon: float = 0.0
    """The machine epsilon of the least precise floats that a user's model computes in."""
    positions: tuple[int, ...] = ()
    """The axes of the model's outputs that lie between the examples' and the last."""
    directions: int = 0
    """If not 0: the kernel's mean over the outputs is estimated from so many random directions."""
    has_own_backward_pass: bool = False
    """Whether a `custom_vjp` gives some of its gradients, which then need not be its true ones."""
    has_convolutions: bool = False
    has_batch_stats: bool = False
    """Whether it has linen's collection of running statistics."""
    output_layers: tuple[int, ...] = ()
    """For a model of named weights: the places in `layers` of the readout and what follows it."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape in which the model gives one example's outputs. ntklab holds them flat."""
        return (*self.positions, self.outputs // math.prod(self.positions))

    def count(self, trained_only: bool = False) -> int:
        """The number of parameters."""
        leaves = [leaf for leaf in self.leaves if leaf.trained or not trained_only]
        return sum(math.prod(leaf.shape) for leaf in leaves)

    def step_flops(self, batch: int) -> float:
        """Operations in a training step, counted as three forward passes for each example.

        A batch of fewer than 16 examples counts as 16, since it is no faster.
        """
        return 3.0 * self.flops * max(batch, 16)


class Network(ABC):
    """A function f(x; w) at one width. It can be an argument of `jax.jit`.

    muP's factor on the output is no part of f: training puts it into the output scale.
    """

    layout: Layout
    limit: Limit | None
    """Its kernels at infinite width, if they are known."""
    why_no_limit = "its family has no analytic kernel"
    """If `limit` is None: why, as the end of a sentence."""
    has_preactivations = False
    """Whether the method `preactivations` gives each layer's pre-activations."""
    has_tuned_engine = False
    """Whether `training.tuned` can train it."""
    doubts: Sequence[Note] = ()
    """Warnings on the model itself."""
    is_pretrained = False
    """Whether it starts from given weights, and so has no width; see `PretrainedNetwork`."""
    has_modes = False
    """Whether it computes otherwise in training than in evaluation; see `TrainingMode`."""

    @property
    @abstractmethod
    def shapes(self) -> Params:
        """One seed's parameters, with a `jax.ShapeDtypeStruct` for each array."""

    @abstractmethod
    def start(self, keys: Sequence[Array], x: Inputs, mesh: Mesh | None) -> Params:
        """The w₀ of each key, stacked along a leading axis, and spread over `mesh`."""

    @abstractmethod
    def apply(self, params: Params, x: Inputs) -> Float[Array, "P outputs"]:
        """The outputs f(x; w), with the weights w in `params`."""

    @abstractmethod
    def factors(self, params: Params, x: Inputs, full: bool) -> list[Factor]:
        """The gradients of the trained parameters at each input, each as a `Factor` Σ u ⊗ v.

        If not `full`, they need only give the right `mean_kernel`, which can be cheaper.
        """

    @abstractmethod
    def factor_shapes(self, full: bool) -> list[FactorShape]:
        """The sizes of `factors`."""

    def at_points(self, function: Callable[[Inputs], Array], points: Inputs) -> Array:
        """Call a function of a batch on all `points`: in parts, if its activations are too many."""
        most = max(WORKING_NUMBERS // max(self.layout.activations, 1), 1)
        if inputs.count(points) <= most:
            return function(points)
        return lax.map(lambda x: function(inputs.take(x, None))[0], points, batch_size=most)

    def block_size(self, examples: int) -> int:
        """In blocks of what size derivatives are summed over a training set of so many examples."""
        return even_block(examples, WORKING_NUMBERS // 4 // max(self.layout.activations, 1))

    def in_training(self, batch: int, examples: int) -> "Network":
        """The network that is trained and compared, with batches of this size out of `examples`."""
        return self

    @property
    def evaluation(self) -> "Network":
        """The network in evaluation mode, in which it is scored and predicts."""
        return self

    def with_state(self, params: Params, state: ModelState) -> Params:
        """`params`, with the `state` that training has reached. Most networks have none."""
        return params

    def check(self, x: Inputs, other: "Network | None") -> None:  # noqa: B027
        """Refuse a network for which ntklab's numbers would mean nothing, trying it on `x`.

        `other` is the same model at another width, if a run has several widths.
        """

    def preactivations(self, params: Params, x: Float[Array, "P ..."]) -> list[Array]:
        """What each layer gives out before its nonlinearity, the output last. Empty if unknown."""
        return []

    def as_given(self, params: Params) -> Any:
        """The parameters as the user's own functions take them."""
        return params


def _matches(layer: str, pattern: str) -> bool:
    return layer == pattern or fnmatchcase(layer, pattern) or layer.startswith(f"{pattern}/")


def chosen_layers(
    layers: Sequence[int | str],
    readout: Sequence[int | str],
    patterns: Sequence[str] | None,
    key: str = "training.trainable",
) -> tuple[bool, ...]:
    """For each of the `layers`, whether one of the `patterns` selects it. None selects all.

    A pattern is a name, a shell pattern, or the part of a name before a "/". Linen's "params/" may
    stand before it or not. The pattern "readout" selects the layers in `readout`, unless a layer
    has that name. `key` is what a message calls the patterns.
    """
    if patterns is None:
        return (True,) * len(layers)
    chosen: set[int | str] = set()
    for pattern in patterns:
        named = [layer for layer in layers if _matches(str(layer), pattern)]
        inner = pattern.removeprefix("params/")
        named = named or [n for n in layers if _matches(str(n).removeprefix("params/"), inner)]
        if not (named := named or list(readout if pattern == "readout" else ())):
            known = checks.listed(dict.fromkeys([*layers, "readout"] if readout else layers), 30)
            raise Refusal(f"{key} names {pattern!r}, but this model's layers are {known}")
        chosen.update(named)
    return tuple(layer in chosen for layer in layers)


def split_axis(shape: tuple[int, ...], devices: int) -> int | None:
    """Along which axis an array is split among so many devices: the longest that they divide.

    It is None if each device gets the whole array, as for a vector, which is small.
    """
    axes = [axis for axis, size in enumerate(shape) if size % devices == 0 and len(shape) > 1]
    return max(axes, key=lambda axis: shape[axis], default=None)


def sharding_of(shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """How to spread an array of this shape, with a leading axis of seeds, over `mesh`."""
    split = split_axis(shape, mesh.size)
    names = ["width" if axis == split else None for axis in range(len(shape))]
    return NamedSharding(mesh, PartitionSpec(None, *names))


def trained_part(layout: Layout, params: Params) -> Params:
    """`params`, with None in the place of each array that is not trained."""
    arrays, structure = jax.tree.flatten(params)
    pairs = zip(arrays, layout.leaves, strict=True)
    return jax.tree.unflatten(structure, [array if leaf.trained else None for array, leaf in pairs])


def with_trained(start: Params, trained: Params) -> Params:
    """`start`, with the arrays of `trained`, which has the structure of `trained_part`."""
    return jax.tree.map(lambda w, new: w if new is None else new, start, trained)


def add_change(start: Params, change: Params) -> Params:
    """w₀ + (w - w₀). `change` has the structure of `trained_part`, or is None for no change."""
    if change is None:
        return start
    return jax.tree.map(lambda w, delta: w if delta is None else w + delta, start, change)
