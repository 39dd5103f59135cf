"""The gradients of any JAX function in factors, read off the jaxpr of its backward pass.

One example's backward pass is traced. Where an array's gradient is a product or a convolution of
two thin arrays, and that is the cheaper form, the jaxpr is cut there, and returns those two
instead. The gradient of a table is cut likewise, at the rows that were looked up. Every other array
keeps its plain gradient, which is always right: one that is used twice, or inside a loop.

The factors of a gradient are u and v in Σ_s u_s ⊗ v_s, summed over the *places* s at which the
array is used, such as a convolution's positions. u is the layer's input, and v the derivative with
respect to its output. The NTK can be computed from them without forming the Jacobian.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.blocks import map_in_blocks, working_numbers
from ntklab.autodiff.factors import Factor, FactorShape, Lookup
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import replaced, vmapped
from ntklab.autodiff.jaxprs import (
    PRODUCTS,
    REORDERING,
    called_by,
    cut_short,
    dependents,
    inlined,
    without_jit,
)
from ntklab.autodiff.lookups import is_zeros, looked_up, producer_of, scatters_of, token_count

BatchFunction = Callable[[list[Array], Inputs], Array]
"""f(weights, x), with values of shape (examples, outputs)."""
Scalars = tuple[tuple[Any, bool], ...]
"""The scalings on the way to a gradient: pairs (scalar, multiplies), where False means divides."""

TYPICAL_COLUMNS = 64  # the cost of forming a plain gradient is spread over this many kernel columns
SMALL_GRADIENT = 2**18  # with so many numbers for each example, 128 plain gradients fit in a block
TABLE_SAVING = 8  # a table's rows are kept, at any cost, if its gradient is so many times larger


class Cut(NamedTuple):
    """Where the backward pass is cut short for one array of weights.

    Attributes:
        shape: The sizes of the factors that the cut gives.
        operands: The jaxpr's variables at which it is cut.
        factors: Makes the matrices (u, v) of one example and one output, from those variables.
        scalars: The scalings that the jaxpr applies between the cut and the gradient.
        kind: The class that holds (u, v).
    """

    shape: FactorShape
    operands: list[Any]
    factors: Callable[..., tuple[Array, Array]]
    scalars: Scalars
    kind: type[Factor] = Factor

    @property
    def variables(self) -> list[Any]:
        return [*self.operands, *(scalar for scalar, _ in self.scalars)]

    def factor(self, values: Iterator[Array]) -> Factor:
        """The factor of one example and one output. It takes its `variables` from `values`."""
        u, v = self.factors(*islice(values, len(self.operands)))
        for _, multiplies in self.scalars:
            scalar = jnp.reshape(next(values), ())
            v = v * scalar if multiplies else v / scalar
        return self.kind(u, v)


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(variable.aval.shape)


def _entries_in(variable: Any) -> int:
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
    """Its `summed_terms`; None for a batched product, a grouped convolution, or anything else."""
    p = product.params
    if product.primitive.name == "dot_general":
        is_plain = all(_shape(product.invars[1])[a] == 1 for a in p["dimension_numbers"][1][1])
    elif is_plain := product.primitive.name == "conv_general_dilated":
        is_plain = p["feature_group_count"] == p["batch_group_count"] == 1
    return summed_terms(product) if is_plain else None


def summed_terms(product: core.JaxprEqn) -> int:
    """How many terms any product or convolution sums for each entry of its result."""
    numbers = product.params["dimension_numbers"]
    axes = numbers[0][1] if product.primitive.name == "dot_general" else numbers.rhs_spec[1:]
    return math.prod(_shape(product.invars[1])[axis] for axis in axes)


def _plain_factors(gradient: Array) -> tuple[Array, Array]:
    return jnp.ones((1, 1), gradient.dtype), gradient.reshape(1, -1)


def _product_factors(product: core.JaxprEqn, side: int, *operands: Array) -> tuple[Array, Array]:
    """(u, v) from a product's operands. That at `side` is the one that differs between outputs."""
    return _operand(product, 1 - side, operands[1 - side]), _operand(product, side, operands[side])


def _lookup_factors(scatters: list[core.JaxprEqn], *operands: Array) -> tuple[Array, Array]:
    """The tokens and their rows' gradients, from the indices and the updates of each scatter."""
    tokens, rows = zip(*map(looked_up, scatters, operands[::2], operands[1::2]), strict=True)
    return jnp.concatenate(tokens), jnp.concatenate(rows)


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
            closed_jaxpr = jax.make_jaxpr(gradients)(list(weights), one, forward.out_avals[0])
        self.closed_jaxpr = inlined(closed_jaxpr)
        jaxpr = self.closed_jaxpr.jaxpr
        self.producers = {variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars}
        self.differs_by_output = dependents(jaxpr, jaxpr.invars[-1:])
        self.activations = cost_of(forward.jaxpr)[1]

    def _only_adds_zeros(self, eqn: core.JaxprEqn) -> bool:
        """Whether this sets an array among zeros, at one place for all examples.

        That is the gradient of a slice, such as the first rows of a table of positions.
        """
        if eqn.primitive.name == "pad":
            return np.min(eqn.params["padding_config"]) >= 0 and self._is_zeros(eqn.invars[1])
        if eqn.primitive.name == "dynamic_update_slice":
            is_fixed = all(isinstance(start, core.Literal) for start in eqn.invars[2:])
            return is_fixed and self._is_zeros(eqn.invars[0])
        return False

    def _is_zeros(self, variable: Any) -> bool:
        return is_zeros(variable, self.producers)

    def _origin(self, gradient: Any, through: Collection[str]) -> tuple[Any, Scalars]:
        """Follow a gradient back through scalings, and through the operations named in `through`.

        Returns:
            The variable that it comes from, and the scalings on the way.
        """
        scalars: list[tuple[Any, bool]] = []
        while eqn := producer_of(gradient, self.producers):
            name, sizes = eqn.primitive.name, [_entries_in(variable) for variable in eqn.invars]
            if name in through and sizes == [_entries_in(gradient)]:
                gradient = eqn.invars[0]
            elif self._only_adds_zeros(eqn):
                gradient = eqn.invars[1 if name == "dynamic_update_slice" else 0]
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
        """The cut at the product or the lookups that a gradient comes from, if it does."""
        gradient, scalars = self._origin(gradient, {*REORDERING, "convert_element_type"})
        if scatters := scatters_of(gradient, self.producers):
            places = sum(map(token_count, scatters))
            columns = sum(_entries_in(scatter.invars[2]) for scatter in scatters) // max(places, 1)
            operands = [variable for scatter in scatters for variable in scatter.invars[1:]]
            shape = FactorShape(places, 1, self.outputs, columns)
            return Cut(shape, operands, partial(_lookup_factors, scatters), scalars, Lookup)
        eqn = producer_of(gradient, self.producers)
        if eqn is None or not (summed := _places(eqn)):
            return None
        sides = list(map(self.differs_by_output, eqn.invars))
        if sum(sides) != 1:
            return None
        side, right = sides.index(True), _entries_in(eqn.invars[1]) // summed
        sizes = (_entries_in(gradient) // right, right)
        shape = FactorShape(summed, sizes[1 - side], self.outputs, sizes[side])
        return Cut(shape, eqn.invars, partial(_product_factors, eqn, side), scalars)

    def cuts(self, full: bool) -> list[Cut]:
        """For each trained array, its gradient in factors; or plain, if that is cheaper to keep.

        In a large model, factors that take less memory are kept even if it is cheaper to multiply
        plain gradients, since `factors.contracted` can form those, one array at a time. It cannot
        form a table's.
        """
        chosen, gradients = [], self.closed_jaxpr.jaxpr.outvars
        is_large = self.outputs * sum(map(_entries_in, gradients)) > SMALL_GRADIENT
        for gradient in gradients:
            origin, scalars = self._origin(gradient, REORDERING)  # a transpose would cost a copy
            shape = FactorShape(1, 1, self.outputs, _entries_in(origin))
            cheapest = Cut(shape, [origin], _plain_factors, scalars)
            if cut := self._factored(gradient):
                terms, saving = (0, TABLE_SAVING) if cut.kind is Lookup else (cut.shape.places, 1)
                forming = (2 * terms + 100) * shape.numbers / TYPICAL_COLUMNS
                is_cheaper = cut.shape.pair_flops(full) < shape.pair_flops(full) + forming
                if is_cheaper or (is_large and saving * cut.shape.numbers < shape.numbers):
                    cheapest = cut
            chosen.append(cheapest)
        return chosen

    @property
    def pass_numbers(self) -> int:
        """The activations of one example, with their derivatives for each output."""
        return max(self.activations, 1) * (1 + self.outputs)

    def factors(self, weights: list[Array], x: Inputs, full: bool) -> list[Factor]:
        """The gradient of each trained array at each input, in factors.

        `full` makes the factors cheap for the kernel of every pair of outputs, and not for the mean
        over the outputs. They are float32 or better, since sums of products overflow float16 and
        swamp bfloat16. The examples pass through f in parts, if their activations are too many.
        """
        cuts = self.cuts(full)
        run = cut_short(self.closed_jaxpr, [variable for cut in cuts for variable in cut.variables])

        def of_output(one: Inputs, cotangent: Array) -> list[Factor]:
            batch = jax.tree.leaves(inputs.take((one, cotangent), None))
            values = map(_widened, run(*weights, *batch))
            return [cut.factor(values) for cut in cuts]

        def of_example(one: Inputs) -> list[Factor]:
            by_output = vmapped(partial(of_output, one), jnp.eye(self.outputs, dtype=self.dtype))
            return [type(each)(each.u[0], each.v.swapaxes(0, 1)) for each in by_output]

        most = working_numbers() // self.pass_numbers
        return map_in_blocks(partial(vmapped, of_example), x, most)


def _widened(value: Array) -> Array:
    """Floats in float32 or better. Whole numbers stay as they are."""
    dtype = jnp.result_type(value)
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return jnp.asarray(value, jnp.promote_types(dtype, jnp.float32) if is_float else dtype)


def cost_of(jaxpr: core.Jaxpr) -> tuple[int, int]:
    """The operations in a jaxpr's products, and the numbers that those products put out."""
    flops = numbers = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in PRODUCTS:
            flops += 2 * (_places(eqn) or 1) * _entries_in(eqn.outvars[0])
            numbers += _entries_in(eqn.outvars[0])
        for inner in called_by(eqn):
            inner_flops, inner_numbers = cost_of(inner)
            flops += eqn.params.get("length", 1) * inner_flops
            numbers += eqn.params.get("length", 1) * inner_numbers
    return flops, numbers
