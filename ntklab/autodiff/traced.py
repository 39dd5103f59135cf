"""A `Function` for any Python function f(params, x), which ntklab knows only by tracing it.

`Function` is the interface from which kernels are computed. It asks for the outputs, for a `Layout`
(the sizes, and which arrays are trained), and for `factors`: each trained array's gradient as Σ u ⊗
v. With `full` they must serve each pair of outputs, and otherwise only the mean over outputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jaxtyping import Float

from ntklab._util import references
from ntklab.autodiff.backward import Backward, cost_of
from ntklab.autodiff.compiling import KeepsItsPrograms
from ntklab.autodiff.factors import Factor, FactorShape
from ntklab.autodiff.function import Function, Layout, Leaf, Params
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import scaled_by
from ntklab.autodiff.jaxprs import coarsest_epsilon, uses
from ntklab.autodiff.parameters import ParameterTree


@dataclass(eq=False)
class TracedFunction(Function, KeepsItsPrograms):
    """A user's function, with the form of its parameters but without their values.

    Its methods take any tree that has the parameters' arrays as its leaves, such as a list of them.
    Build it, and first use it, in the dtype and at the precision in which it will be computed.

    Attributes:
        name: What messages call it.
        f: The user's function.
        tree: Where the arrays go in the user's parameters, and which of them are weights.
        arrays: The shapes and types of those arrays.
        x: The shapes and types of a batch of inputs.
        trained: For each array, whether it is differentiated.
        dtype: Its outputs are cast to at least this precision.
        directions: If not 0, the kernel is estimated from so many random mixtures of the outputs.
        is_coupled: Whether an example's outputs depend on its batch, which is then never split.
        gains: If given, f gets each array times its entry g here. The kernel then describes SGD
            with that array's rate multiplied by g², as under muP; see `autodiff.gains`.
        forward: The jaxpr of f on that batch. It is traced if it is not given.
        output: The shape and type of what f gives on it.
    """

    name: str
    f: Callable[[Any, Inputs], Any]
    tree: ParameterTree
    arrays: list[Any]
    x: Inputs
    trained: tuple[bool, ...]
    dtype: Any
    directions: int = 0
    is_coupled: bool = False
    gains: tuple[float, ...] = ()
    forward: core.ClosedJaxpr = None  # type: ignore[assignment]
    output: Any = None

    def __post_init__(self) -> None:
        if self.forward is None:
            trace = jax.make_jaxpr(lambda *given: self.shaped(*given), return_shape=True)
            self.forward, self.output = trace(self.arrays, self.x)

    def _layout(self, layers: tuple[int | str, ...]) -> Layout:
        """The layout, with the tree's `layers` in this order."""
        (count, *shape), jaxpr = self.output.shape, self.forward.jaxpr
        places: dict[Any, int] = {layer: place for place, layer in enumerate(layers)}
        columns = (
            self.arrays,
            self.tree.layers,
            self.trained,
            self.gains or [1.0] * len(self.arrays),
        )
        flops, activations = cost_of(jaxpr)
        return Layout(
            outputs=math.prod(shape),
            layers=layers,
            leaves=tuple(
                Leaf(array.shape, places.get(layer), is_trained, gain=gain)
                for array, layer, is_trained, gain in zip(*columns, strict=True)
            ),
            flops=flops // count,
            activations=activations // count,
            epsilon=coarsest_epsilon(jaxpr),
            positions=tuple(shape[:-1]),
            directions=self.directions,
            has_own_backward_pass=uses(jaxpr, "custom_vjp_call"),
            has_convolutions=uses(jaxpr, "conv_general_dilated"),
        )

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        return self._layout(self.tree.weight_layers)

    @cached_property
    def backward(self) -> Backward:
        """The backward pass of one example, from which `factors` are read."""

        def compared(arrays: list[Array], x: Inputs) -> Array:
            return self.projected(self.apply(arrays, x))

        return Backward(compared, self.arrays, self.x, self.trained)

    def as_given(self, params: Params) -> Any:
        arrays = jax.tree.leaves(params)
        return self.tree.joined(list(map(scaled_by, arrays, self.gains)) if self.gains else arrays)

    def shaped(self, params: Params, x: Inputs) -> Any:
        """The outputs in the shape in which f gives them."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            return self.f(self.as_given(params), x)

    def flattened(self, outputs: Float[Array, "P ..."]) -> Float[Array, "P outputs"]:
        """The outputs of `shaped` as a matrix, with a row for each example."""
        dtype = jnp.promote_types(outputs.dtype, self.dtype)
        return outputs.reshape(len(outputs), -1).astype(dtype)

    def apply(self, params: Params, x: Inputs) -> Float[Array, "P outputs"]:
        return self.flattened(self.shaped(params, x))

    def factors(self, params: Params, x: Inputs, full: bool) -> list[Factor]:
        return self.backward.factors(jax.tree.leaves(params), x, full)

    def factor_shapes(self, full: bool) -> list[FactorShape]:
        return [cut.shape for cut in self.backward.cuts(full)]
