"""Where each weight acts in a function: its product, its lookup, or its sum.

muP's coordinate check compares the values at these *sites* before and after training, to see how
each layer's change scales with the width. A `Graph` is a jaxpr with its calls and loops spliced in:
its `Operation`s are the equations, and its `Value`s the variables.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ntklab.autodiff.graph import Graph, Operation, Value
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jaxprs import PRODUCTS

ALL_PRODUCTS = (*PRODUCTS, "ragged_dot", "ragged_dot_general")


class Site(NamedTuple):
    """An operation in which a weight meets the inputs, or is looked up."""

    weight: int
    """The weight's place among the arrays."""
    operation: Operation
    operand: Value
    """The weight as the operation takes it: perhaps transposed, cast, or joined to others."""


def _picks_matrices(operation: Operation) -> bool:
    """Whether this picks whole matrices from a stack, such as experts. They are still weights."""
    sizes = operation.eqn.params["slice_sizes"] if operation.name == "gather" else ()
    return sum(size > 1 for size in sizes) > 1


class Sites:
    """The graph of f(arrays, x), with the sites of its weights. The arguments may be shapes.

    Attributes:
        graph: The computation.
        of_inputs: The values that depend on the inputs x, or on a lookup.
        activations: Those of them that depend on weights too.
        all: Every site, in the order of the computation. A weight that is never used has none.
    """

    def __init__(
        self,
        f: Callable[[Any, Inputs], Any],
        arrays: Sequence[Any],
        x: Inputs,
        is_weight: Sequence[bool],
    ) -> None:
        self.graph = graph = Graph(f, list(arrays), x)
        weights = {place: graph.inputs[place] for place, flag in enumerate(is_weight) if flag}
        of_weights, given = graph.downstream(weights.values()), graph.inputs[len(arrays) :]
        of_x = graph.downstream(given)
        picks = {op for op in graph.operations if op.name == "gather"}
        picks = {op for op in picks if op.inputs[0] in of_weights and op.inputs[0] not in of_x}
        of_matrices = set(filter(_picks_matrices, picks))
        looked_up = [lookup.outputs[0] for lookup in picks - of_matrices]
        self.of_inputs = graph.downstream([*given, *looked_up], lambda op: op not in of_matrices)
        self.activations = self.of_inputs & of_weights
        weights_in = defaultdict[Value, list[int]](list)
        for place, weight in weights.items():
            for value in graph.downstream([weight], lambda op: not self._is_of_inputs(op)):
                weights_in[value].append(place)
        self.all = [
            Site(weight, operation, operand)
            for operation in filter(self._is_of_inputs, graph.operations)
            for operand in dict.fromkeys(operation.inputs)
            for weight in weights_in.get(operand, ())
        ]

    def _is_of_inputs(self, operation: Operation) -> bool:
        return not self.of_inputs.isdisjoint(operation.outputs)

    @property
    def first_values(self) -> dict[int, Value]:
        """For each weight that is used, the result at its first site."""
        values = dict[int, Value]()
        for weight, operation, _ in (site for site in self.all if site.weight not in values):
            result = operation.outputs[0]
            others = self.of_inputs.intersection(operation.inputs)
            # A normalization may multiply its gain by a statistic, and then by the activations.
            if operation.name == "mul" and all(other.size < result.size for other in others):
                later = (user.outputs[0] for user in self.graph.users[result] if user.name == "mul")
                result = next(later, result)
            values[weight] = result
        return values

    @property
    def at_output(self) -> list[int]:
        """The weights that stand for the output, with the readout last.

        They are those of the last products, and those that act after them, such as a bias. Without
        any product, it is the last weight that is used.
        """
        graph, firsts = self.graph, self.first_values
        if not (products := [site for site in self.all if site.operation.name in ALL_PRODUCTS]):
            return list(firsts)[-1:]
        earlier = graph.upstream(value for site in products for value in site.operation.inputs)
        last = [site for site in products if site.operation.outputs[0] not in earlier]
        last = last or products[-1:]  # in a loop, the readout may feed the next iteration

        def likeness_to_a_readout(weight: int) -> tuple[bool, bool, int]:
            shape = graph.inputs[weight].shape  # a normalized matrix has its gain beside it
            return len(shape) > 1, graph.outputs[0].shape[-1] in shape, weight

        together = [site.weight for site in last if site.operation is last[-1].operation]
        readout = max(together, key=likeness_to_a_readout)
        later = graph.downstream(site.operation.outputs[0] for site in last) - earlier
        return [*(w for w, value in firsts.items() if value in later and w != readout), readout]

    def squared_changes(
        self, first: Sequence[Array], now: Sequence[Array], x: Inputs
    ) -> Float[Array, " array"]:
        """The mean square of the change at each array's first site, from `first` to `now`.

        It is NaN for an array that has no site.
        """
        values = self.first_values
        before, after = (
            self.graph.computed(list(values.values()), [*arrays, *jax.tree.leaves(x)])
            for arrays in (first, now)
        )
        squares = {
            weight: jnp.mean(jnp.square(jnp.asarray(new, float) - jnp.asarray(old, float)))
            for weight, old, new in zip(values, before, after, strict=True)
        }
        return jnp.array([squares.get(index, jnp.nan) for index in range(len(first))])
