"""The one type for a function f(params, x) of weights: a network, or a user's own function.

Its kernel is in `autodiff.kernel`, and its other products with vectors in `autodiff.products`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab.autodiff.blocks import WORKING_NUMBERS, even_block, map_in_blocks
from ntklab.autodiff.factors import Factor, FactorShape
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import linearized
from ntklab.autodiff.jax_tools import over_seeds

Params = Any
"""A tree of arrays: the weights w, and any constants and state beside them."""
Weights = Any
"""A tree like `Params`, with None in the place of each array that is not trained."""

# A kernel takes a backward pass for each output. So with more outputs than the first number, it can
# be estimated from a pass for each of a few random directions.
MOST_EXACT_OUTPUTS, DIRECTIONS = 128, 8


class Leaf(NamedTuple):
    """One array of the parameters."""

    shape: tuple[int, ...]
    layer: int | None
    """Its place in `Layout.layers`; None for a constant, such as a running mean."""
    trained: bool
    """Whether it is differentiated."""
    square: bool = False
    """Whether it is a hidden-to-hidden matrix, where that is known."""
    gain: float = 1.0
    """In a user's model rescaled to muP or NTK scaling, the weights are this times the array.

    Plain SGD on the array then trains the weights at gain² times the rate; see `autodiff.gains`.
    """
    rate: float = 1.0
    """In such a model, an adaptive optimizer's update of the array is multiplied by this."""


@dataclass(frozen=True)
class Layout:
    """The sizes of a function, and which of its parameters are which."""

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
    """The machine epsilon of the least precise floats that a user's function computes in."""
    positions: tuple[int, ...] = ()
    """The axes of its outputs that lie between the examples' and the last."""
    directions: int = 0
    """If not 0: the kernel's mean over the outputs is estimated from so many random directions."""
    has_own_backward_pass: bool = False
    """Whether a `custom_vjp` gives some of its gradients, which then need not be its true ones."""
    has_convolutions: bool = False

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


class Function(ABC):
    """A function f(x; w) that gives a row of outputs for each example in a batch x.

    It holds no weights, and can be an argument of `jax.jit`.
    """

    layout: Layout
    is_coupled = False
    """Whether an example's outputs depend on its batch, so that it has no gradient of its own."""

    @abstractmethod
    def apply(self, params: Params, x: Inputs) -> Float[Array, "P outputs"]:
        """The outputs f(x; w), with the weights w in `params`."""

    @abstractmethod
    def factors(self, params: Params, x: Inputs, full: bool) -> list[Factor]:
        """The gradients of the trained parameters at each input, each as a `Factor` Σ u ⊗ v.

        They are those of the `projected` outputs. If not `full`, they need only give the right
        kernel's mean over the outputs, which can be cheaper.
        """

    @abstractmethod
    def factor_shapes(self, full: bool) -> list[FactorShape]:
        """The sizes of `factors`."""

    def as_given(self, params: Params) -> Any:
        """The parameters as the user's own functions take them."""
        return params

    def projected(self, outputs: Float[Array, "P outputs"]) -> Float[Array, "P _directions"]:
        """The outputs whose kernels are summed: all of them, or `Layout.directions` mixtures.

        A mixture is v · f / √d, for each of d fixed vectors v of random signs. Its kernel's
        expectation is 1 / d of the sum over the outputs.
        """
        if not (count := self.layout.directions):
            return outputs
        signs = np.random.default_rng(0).choice([-1, 1], (self.layout.outputs, count))
        return outputs @ (signs / count**0.5).astype(outputs.dtype)

    def at_points(self, compute: Callable[[Inputs], Any], points: Inputs) -> Any:
        """Call a function of a batch on all `points`: in parts, if its activations are too many."""
        most = WORKING_NUMBERS // max(self.layout.activations, 1)
        return compute(points) if self.is_coupled else map_in_blocks(compute, points, most)

    def block_size(self, examples: int) -> int:
        """In blocks of what size derivatives are summed over so many examples."""
        most = WORKING_NUMBERS // 4 // max(self.layout.activations, 1)
        return examples if self.is_coupled else even_block(examples, most)

    def of_weights(self, params: Params, x: Inputs) -> Callable[[Weights], Array]:
        """The outputs on a batch as a function of the trained arrays. The others stay fixed."""
        return lambda weights: self.apply(with_trained(params, weights), x)

    def jvp(
        self, params: Params, x: Inputs, v: Weights
    ) -> tuple[Float[Array, "P outputs"], Float[Array, "P outputs"]]:
        """f(x; w) on a batch, and J v, where J is its Jacobian in the trained weights."""
        values, times = linearized(self.of_weights(params, x), trained_part(self.layout, params))
        return values, times(v)

    def has_seeds(self, params: Params) -> bool:
        """Whether these are the parameters of several networks, stacked along a leading axis."""
        return np.ndim(jax.tree.leaves(params)[0]) > len(self.layout.leaves[0].shape)

    def for_each_seed(self, compute: Callable[..., Any], params: Params, *others: Weights) -> Any:
        """`compute(params, *others)`, with a leading axis of seeds even if they have none."""
        if self.has_seeds(params):
            return over_seeds(compute, params, *others)
        return jax.tree.map(lambda array: array[None], compute(params, *others))


def trained_part(layout: Layout, params: Params) -> Weights:
    """`params`, with None in the place of each array that is not trained."""
    arrays, structure = jax.tree.flatten(params)
    pairs = zip(arrays, layout.leaves, strict=True)
    return jax.tree.unflatten(structure, [array if leaf.trained else None for array, leaf in pairs])


def with_trained(start: Params, trained: Weights) -> Params:
    """`start`, with the arrays of `trained` in their places."""
    return jax.tree.map(lambda w, new: w if new is None else new, start, trained)


def add_change(start: Params, change: Weights | None) -> Params:
    """w₀ + (w - w₀). `change` is None for no change."""
    if change is None:
        return start
    return jax.tree.map(lambda w, delta: w if delta is None else w + delta, start, change)
