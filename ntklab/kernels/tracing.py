"""The gradients of any JAX function in factors, read off the program of its backward pass.

One example's backward pass is traced. Where an array's gradient is a product or a convolution of
two thin arrays, and that is the cheaper form, the program is cut there, and returns those two
instead. Every other array keeps its plain gradient, which is always right: one that is used twice,
looked up in a table, or used inside a loop.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jaxtyping import Float

from ntklab.kernels import inputs
from ntklab.kernels.empirical import Factor, FactorShape
from ntklab.kernels.inputs import Inputs
from ntklab.kernels.jax_tools import replaced
from ntklab.kernels.programs import (
    REORDERING,
    called_by,
    coarsest_epsilon,
    cut_short,
    without_jit,
)

BatchFunction = Callable[[list[Array], Inputs], Array]
"""f(weights, x), with values of shape (examples, outputs)."""
Scalars = tuple[tuple[Any, bool], ...]
"""The scalings on the way to a gradient: pairs (scalar, multiplies), where False means divides."""

TYPICAL_COLUMNS = 64  # the cost of forming a plain gradient is spread over this many kernel columns


class Cut(NamedTuple):
    """Where the backward pass is cut short for one array of weights.

    Attributes:
        shape: The sizes of the factors that the cut gives.
        dependent: The program's variable that differs from output to output: the plain gradient,
            or one operand of `product`.
        product: The product or convolution that would form the gradient. None for a plain gradient.
        side: Which of the product's operands, 0 or 1, is the dependent one.
        scalars: The scalings that the program applies between the cut and the gradient.
    """

    shape: FactorShape
    dependent: Any
    product: core.JaxprEqn | None = None
    side: int = 0
    scalars: Scalars = ()

    @property
    def variables(self) -> list[Any]:
        other = [self.product.invars[1 - self.side]] if self.product else []
        return [self.dependent, *other, *(scalar for scalar, _ in self.scalars)]


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(variable.aval.shape)


def _size(variable: Any) -> int:
    return math.prod(_shape(variable))


def _operand(product: core.JaxprEqn, side: int, value: Array) -> Float[Array, "places columns"]:
    """An operand as a matrix, such that the product is the two matrices' uᵀv, reordered."""
    if product.primitive.name == "dot_general":
        summed = product.params["dimension_numbers"][0][side]
        value = jnp.moveaxis(value, summed, range(len(summed)))
        return value.reshape(math.prod(value.shape[: len(summed)]), -1)
    numbers, window = product.params["dimension_numbers"], _shape(product.invars[1])
    value = jnp.transpose(value, numbers.rhs_spec if side else numbers.lhs_spec)
    if side:  # the filter of the gradient's convolution, which is as large as an image
        return value.reshape(len(value), -1).T
    sizes = [window[axis] for axis in numbers.rhs_spec[2:]]
    patches = _patches(value, sizes, product)
    return jnp.moveaxis(patches, 1, -1).reshape(-1, value.shape[1] * math.prod(sizes)).T


def _patches(image: Array, window: list[int], product: core.JaxprEqn) -> Array:
    """For each of the convolution's outputs, the entries of `image` that it reads."""
    p, spatial = product.params, product.params["dimension_numbers"].out_spec[2:]
    padding = [(*pad, gap - 1) for pad, gap in zip(p["padding"], p["lhs_dilation"], strict=True)]
    image = lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), (0, 0, 0), *padding])
    outputs = [_shape(product.outvars[0])[axis] for axis in spatial]
    reach = [(size - 1) * step + 1 for size, step in zip(window, p["rhs_dilation"], strict=True)]
    views = []
    for position in np.ndindex(*outputs):
        starts = np.multiply(position, p["window_strides"])
        slices = map(slice, starts, starts + reach, p["rhs_dilation"])
        views.append(image[:, :, *slices].reshape(len(image), -1))
    return jnp.stack(views, axis=-1)


def _places(product: core.JaxprEqn) -> int | None:
    """How many terms a product or a convolution sums for each entry of its result.

    None for any other operation, and for a batched product or a grouped convolution.
    """
    p, right = product.params, _shape(product.invars[-1]) if product.invars else ()
    if product.primitive.name == "dot_general":
        (_, summed), (_, batched) = p["dimension_numbers"]
        return None if any(right[a] > 1 for a in batched) else math.prod(right[a] for a in summed)
    if product.primitive.name == "conv_general_dilated":
        plain = p["feature_group_count"] == p["batch_group_count"] == 1
        return math.prod(right[a] for a in p["dimension_numbers"].rhs_spec[1:]) if plain else None
    return None


class Backward:
    """The traced backward pass of `f` for one example, with the cheapest cut for each array.

    Args:
        f: The function. It must treat each example by itself.
        weights: Arrays, or their shapes.
        x: A batch of inputs, or its shape.
        trained: Which of the arrays have gradients.
    """

    def __init__(
        self, f: BatchFunction, weights: Sequence[Any], x: Any, trained: Sequence[bool]
    ) -> None:
        one = inputs.shapes(x, 1)
        forward = jax.make_jaxpr(lambda *given: f(*given))(list(weights), one)
        ((_, self.outputs), self.dtype) = forward.out_avals[0].shape, forward.out_avals[0].dtype

        def gradients(weights: list[Array], one: Inputs, cotangent: Array) -> list[Array]:
            def of_trained(*arrays: Array) -> Array:
                return f(replaced(weights, trained, arrays), one)

            return list(jax.vjp(of_trained, *compress(weights, trained))[1](cotangent))

        with without_jit(forward):
            self.program = jax.make_jaxpr(gradients)(list(weights), one, forward.out_avals[0])
        jaxpr = self.program.jaxpr
        self.producers = {variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars}
        self.dependent = {jaxpr.invars[-1]}
        for eqn in jaxpr.eqns:
            if any(isinstance(v, core.Var) and v in self.dependent for v in eqn.invars):
                self.dependent.update(eqn.outvars)
        self.flops, self.activations = _cost(forward.jaxpr)
        self.epsilon = coarsest_epsilon(forward.jaxpr)
        self.forward = forward.jaxpr

    def _origin(self, gradient: Any, through: Collection[str]) -> tuple[Any, Scalars]:
        """Follow a gradient back through scalings, and through the operations named in `through`.

        Returns:
            The variable that it comes from, and the scalings on the way.
        """
        scalars: list[tuple[Any, bool]] = []
        while isinstance(gradient, core.Var) and (eqn := self.producers.get(gradient)):
            name, sizes = eqn.primitive.name, [_size(variable) for variable in eqn.invars]
            if name in through and sizes == [_size(gradient)]:
                gradient = eqn.invars[0]
            elif name in ("mul", "div") and sizes[1] == 1:
                scalars.append((eqn.invars[1], name == "mul"))
                gradient = eqn.invars[0]
            elif name == "mul" and sizes[0] == 1:
                scalars.append((eqn.invars[0], True))
                gradient = eqn.invars[1]
            else:
                break
        return gradient, tuple(scalars)

    def _factored(self, gradient: Any) -> Cut | None:
        """The cut at the product that a gradient comes from, if it comes from one."""
        gradient, scalars = self._origin(gradient, {*REORDERING, "convert_element_type"})
        eqn = self.producers.get(gradient) if isinstance(gradient, core.Var) else None
        if eqn is None or (places := _places(eqn)) is None:
            return None
        sides = [isinstance(v, core.Var) and v in self.dependent for v in eqn.invars]
        if sum(sides) != 1:
            return None
        side, right = sides.index(True), _size(eqn.invars[1]) // places
        columns = (_size(gradient) // right, right)
        shape = FactorShape(places, columns[1 - side], self.outputs, columns[side])
        return Cut(shape, eqn.invars[side], eqn, side, scalars)

    def cuts(self, full: bool) -> list[Cut]:
        """For each trained array, the cut that takes fewer operations: factored or plain."""
        chosen = []
        for gradient in self.program.jaxpr.outvars:
            origin, scalars = self._origin(gradient, REORDERING)  # a transpose would cost a copy
            plain = Cut(FactorShape(1, 1, self.outputs, _size(gradient)), origin, scalars=scalars)
            if cut := self._factored(gradient):
                forming = (2 * cut.shape.places + 100) * plain.shape.numbers / TYPICAL_COLUMNS
                if cut.shape.pair_flops(full) < plain.shape.pair_flops(full) + forming:
                    plain = cut
            chosen.append(plain)
        return chosen

    def factors(self, weights: list[Array], x: Inputs, full: bool) -> list[Factor]:
        """The gradient of each trained array at each input, in factors.

        `full` makes the factors cheap for the kernel of every pair of outputs, and not for the mean
        over the outputs. They are float32 or better, since sums of products overflow float16 and
        swamp bfloat16.
        """
        cuts = self.cuts(full)
        run = cut_short(self.program, [variable for cut in cuts for variable in cut.variables])

        def of_output(one: Inputs, cotangent: Array) -> list[Factor]:
            batch = jax.tree.leaves(inputs.take((one, cotangent), None))
            values, factors = map(_widened, run(*weights, *batch)), []
            for cut in cuts:
                if cut.product is None:
                    v = jnp.reshape(next(values), (1, -1))
                    u = jnp.ones((1, 1), v.dtype)
                else:
                    v = _operand(cut.product, cut.side, next(values))
                    u = _operand(cut.product, 1 - cut.side, next(values))
                for _, multiplies in cut.scalars:
                    scalar = jnp.reshape(next(values), ())
                    v = v * scalar if multiplies else v / scalar
                factors.append(Factor(u, v))
            return factors

        by_output = jax.vmap(of_output, (None, 0), [Factor(None, 1)] * len(cuts))  # type: ignore[arg-type]
        return jax.vmap(by_output, (0, None))(x, jnp.eye(self.outputs, dtype=self.dtype))


def _widened(value: Array) -> Array:
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))


def _cost(jaxpr: core.Jaxpr) -> tuple[int, int]:
    """The operations in a program's products, and the numbers that those products put out."""
    flops = numbers = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            flops += 2 * (_places(eqn) or 1) * _size(eqn.outvars[0])
            numbers += _size(eqn.outvars[0])
        for inner in called_by(eqn):
            inner_flops, inner_numbers = _cost(inner)
            flops += eqn.params.get("length", 1) * inner_flops
            numbers += eqn.params.get("length", 1) * inner_numbers
    return flops, numbers
