"""Where each weight acts in a function's program: its product, its lookup, or its sum.

The coordinate check compares the values at these *sites* before and after training.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import Float

from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jaxprs import PRODUCTS, called_by, cut_short, dependents, traced_open, uses


class Sites(NamedTuple):
    """A function's program, with the sites of its weights. Arrays are known by their numbers.

    Attributes:
        program: The function of its flat arguments: the arrays, and then those of the inputs.
        operations: For each weight, the first operation in which it meets the inputs, or is
            looked up. They are in the order of the program. A weight that is never used has none.
        products: The operations that multiply by a weight matrix or convolve with one, in their
            order, each with that weight.
    """

    program: core.ClosedJaxpr
    operations: dict[int, core.JaxprEqn]
    products: list[tuple[core.JaxprEqn, int]]

    def last_among(self, products: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
        """Those of these operations whose result reaches none of the others."""
        jaxpr, last = self.program.jaxpr, []
        ids, needed = set(map(id, products)), set[Any]()
        for eqn in reversed(jaxpr.eqns):
            if id(eqn) in ids and needed.isdisjoint(eqn.outvars):
                last.append(eqn)
            if id(eqn) in ids or not needed.isdisjoint(eqn.outvars):
                needed.update(variable for variable in eqn.invars if isinstance(variable, core.Var))
        return last[::-1]

    @property
    def at_output(self) -> list[int]:
        """The weights that stand for the output, with the readout last.

        They are those of the last products, and those that act after them, such as a bias. Without
        any product, it is the last weight that is used.
        """
        if not (last := self.last_among([eqn for eqn, _ in self.products])):
            return list(self.operations)[-1:]
        follows = dependents(self.program.jaxpr, [v for eqn in last for v in eqn.outvars])
        readouts = [weight for eqn, weight in self.products if id(eqn) in set(map(id, last))]
        later = [w for w, eqn in self.operations.items() if any(map(follows, eqn.outvars))]
        return [*(weight for weight in later if weight != readouts[-1]), readouts[-1]]


def _size(variable: Any) -> int:
    return math.prod(variable.aval.shape)


def sites_of(
    f: Callable[[Any, Inputs], Array], arrays: Sequence[Any], x: Inputs, is_weight: Sequence[bool]
) -> Sites:
    """Trace f(arrays, x), and find its sites. The arguments may be shapes."""
    program = traced_open(f, list(arrays), x)
    given = program.jaxpr.invars
    # What is computed from weights alone, with those weights; and what depends on the inputs.
    of_weights = {given[index]: {index} for index in range(len(arrays)) if is_weight[index]}
    of_inputs, sites = set(given[len(arrays) :]), Sites(program, {}, [])

    def likeness_to_a_readout(weight: int) -> tuple[bool, bool, int]:  # a loop has many weights
        shape = np.shape(arrays[weight])
        return len(shape) > 1, program.out_avals[0].shape[-1] in shape, weight

    # A normalization may multiply its gain by a statistic, and only then by the activations.
    unfinished: dict[Any, set[int]] = {}
    for eqn in program.jaxpr.eqns:
        operands = [variable for variable in eqn.invars if isinstance(variable, core.Var)]
        weights = set[int]().union(*(of_weights.get(variable, ()) for variable in operands))
        if of_inputs.isdisjoint(operands) and not (weights and eqn.primitive.name == "gather"):
            of_weights |= dict.fromkeys(eqn.outvars, weights)
            continue
        of_inputs.update(eqn.outvars)
        for weight in sorted(weights):
            sites.operations.setdefault(weight, eqn)
        if eqn.primitive.name == "mul":
            for weight in (w for variable in operands for w in unfinished.pop(variable, ())):
                sites.operations[weight] = eqn
            if all(_size(v) < _size(eqn.outvars[0]) for v in operands if v in of_inputs):
                unfinished[eqn.outvars[0]] = weights
        has_product = any(uses(inner, *PRODUCTS) for inner in called_by(eqn))
        if weights and (eqn.primitive.name in PRODUCTS or has_product):
            sites.products.append((eqn, max(weights, key=likeness_to_a_readout)))
    return sites


def squared_changes(
    sites: Sites, first: Sequence[Array], now: Sequence[Array], x: Inputs
) -> Float[Array, " array"]:
    """The mean square of the change at each array's site, from the arrays `first` to those `now`.

    It is NaN for an array that has no site. A loop's site is its largest result.
    """
    ends = [max(eqn.outvars, key=_size) for eqn in sites.operations.values()]
    before, after = (cut_short(sites.program, ends)(*w, *jax.tree.leaves(x)) for w in (first, now))
    squares = {
        weight: jnp.mean(jnp.square(jnp.asarray(new, float) - jnp.asarray(old, float)))
        for weight, old, new in zip(sites.operations, before, after, strict=True)
    }
    return jnp.array([squares.get(index, jnp.nan) for index in range(len(first))])
