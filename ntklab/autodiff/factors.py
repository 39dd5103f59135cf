"""The NTK of a finite network, from its gradients in factors. No Jacobian is formed.

The gradient of a weight matrix is Σ_s u_s ⊗ v_s, over the few *places* s at which the matrix is
used: one in a dense layer, and each position in a convolution. The *factors* are u_s, the layer's
input there, and v_s, the derivative of f with respect to the layer's output there. So the matrix
adds Σ_st (u_s · u'_t)(v_s · v'_t) to ∇f(x) · ∇f(x'). Any other gradient is the case of one place,
with u = 1. In a table, such as an embedding, u_s would be a one-hot row, so a `Lookup` holds only
the token.

That sum over *paired* places costs places² for each pair of examples. With many places it is
cheaper to *form* each example's gradient of one matrix, a part at a time, and to multiply those.
Each matrix takes the way that needs fewer operations for the numbers of examples at hand.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.blocks import WORKING_NUMBERS, even_block, mirrored
from ntklab.autodiff.jax_tools import AnyArray, with_floats_in

SPLIT_ROWS = 128  # products of blocks with fewer rows than this run below their full rate
WRITING = 30  # writing a number to memory takes as long as so many operations
FORMED_NUMBERS = 2**22  # NumPy forms so many numbers at a time, which stay in the processor's cache


class Factor(NamedTuple):
    """The gradient Σ_s u_s ⊗ v_s of one array of weights, for each example and each output."""

    u: Float[AnyArray, "*seeds P places fan_in"]
    v: Float[AnyArray, "*seeds P places outputs fan_out"]


class Lookup(Factor):
    """The gradient of a table. `u` holds the number of the row that each place looks up."""


class FactorShape(NamedTuple):
    """A factor's sizes for one example, and its cost in memory and in operations."""

    places: int
    fan_in: int
    outputs: int
    fan_out: int

    @property
    def numbers(self) -> int:
        """How many numbers the factor holds for one example."""
        return self.places * (self.fan_in + self.outputs * self.fan_out)

    def pair_numbers(self, full: bool) -> int:
        """How many numbers the kernel needs for one pair of examples.

        `full` asks for an entry for each pair of outputs, and not for the mean over the outputs.
        """
        return self.places**2 * (2 + (self.outputs**2 if full else 0))

    def pair_flops(self, full: bool) -> int:
        """The operations for one pair of examples, with their places paired."""
        products = self.fan_in + self.outputs ** (2 if full else 1) * self.fan_out
        return 2 * self.places**2 * products + WRITING * self.pair_numbers(full)

    @property
    def formed(self) -> "FactorShape":
        """The shape of the plain gradient Σ u ⊗ v."""
        return FactorShape(1, 1, self.outputs, self.fan_in * self.fan_out)

    def is_better_formed(self, full: bool, rows: int, columns: int, forms: int) -> bool:
        """Whether rows × columns entries are cheaper from formed gradients, of `forms` examples."""
        forming = forms * (2 * self.places + WRITING) * self.formed.numbers
        return forming < rows * columns * (self.pair_flops(full) - self.formed.pair_flops(full))


def most_rows(shapes: Sequence[FactorShape], full: bool) -> int:
    """How many examples a block of WORKING_NUMBERS may have on each side; 0 without any factors."""
    if not shapes:
        return 0
    by_factors = WORKING_NUMBERS // sum(shape.numbers for shape in shapes)
    by_pairs = math.isqrt(WORKING_NUMBERS // max(s.formed.pair_numbers(full) for s in shapes))
    return max(min(by_factors, by_pairs), 1)


def _overlap(a: Any, b: Any, columns: int) -> Any:
    """The inner products of rows. If b is a, NumPy sees that, and computes only half of them."""
    rows = a.reshape(-1, columns)
    return rows @ (rows if b is a else b.reshape(-1, columns)).T


def _paired(one: Factor, two: Factor, full: bool) -> Float[AnyArray, "P1 K P2 K"]:
    """Σ_st (u_s · u'_t)(v_s · v'_t). K is the number of outputs if `full`; or 1, for their sum."""
    (rows, places, outputs, fan_out), columns = one.v.shape, len(two.v)
    if isinstance(one, Lookup):
        of_inputs = one.u.reshape(-1, 1) == two.u.reshape(1, -1)
    else:
        of_inputs = _overlap(one.u, two.u, one.u.shape[2])
    kept = outputs if full else 1
    terms = _overlap(one.v, two.v, outputs // kept * fan_out).reshape(rows * places, kept, -1, kept)
    terms *= of_inputs[:, None, :, None]
    terms = terms.reshape(rows, places, kept, columns, places, kept)
    return terms.sum((1, 4)) if places > 1 else terms[:, 0, :, :, 0]  # type: ignore[no-any-return]


def _paired_in_parts(one: Factor, two: Factor, full: bool, most: int) -> Any:
    """`_paired`, for at `most` so many of the examples in `one` at a time."""
    if (size := even_block(count := len(one.v), most)) == count:
        return _paired(one, two, full)
    parts = (inputs.take(one, slice(first, first + size)) for first in range(0, count, size))
    return one.v.__array_namespace__().concat([_paired(part, two, full) for part in parts])


def _formed(one: Factor, two: Factor, full: bool) -> Float[AnyArray, "P1 K P2 K"]:
    """The same as `_paired`, from the gradients Σ u ⊗ v, for some of v's columns at a time."""
    (rows, places, outputs, fan_out), columns, fan_in = one.v.shape, len(two.v), one.u.shape[2]
    most = FORMED_NUMBERS if isinstance(one.v, np.ndarray) else WORKING_NUMBERS
    size = even_block(fan_out, most // (max(rows, columns) * outputs * fan_in))
    kept = outputs if full else 1

    def gradients(factor: Factor, first: int) -> Any:
        v = factor.v[..., first : first + size].reshape(len(factor.v), places, -1)
        return (v.swapaxes(1, 2) @ factor.u).reshape(len(v) * kept, -1)

    kernel: Any = 0.0
    for first in range(0, fan_out, size):
        left = gradients(one, first)
        kernel += left @ (left if two is one else gradients(two, first)).T
    return kernel.reshape(rows, kept, columns, kept)  # type: ignore[no-any-return]


def contracted(
    left: list[Factor], right: list[Factor] | None, outputs: int, full: bool, dtype: Any = None
) -> Float[AnyArray, "P1 P2 K K"]:
    """The kernel between two sets of examples, from their factors in NumPy or in JAX.

    Args:
        left: The factors of the rows' examples.
        right: Those of the columns'; None if they are the same.
        outputs: The number of outputs.
        full: Whether each pair of outputs has its own entry. Otherwise K is 1, for their mean.
        dtype: The dtype in which to multiply and sum; None for the factors' own.
    """
    kernel: Any = 0.0
    for index, factor in enumerate(left):
        one = with_floats_in(dtype, factor)
        two = one if right is None else with_floats_in(dtype, right[index])
        (rows, places, *sizes), columns = one.v.shape, len(two.v)
        shape, forms = (
            FactorShape(places, one.u.shape[2], *sizes),
            rows + columns * (two is not one),
        )
        if not isinstance(one, Lookup) and shape.is_better_formed(full, rows, columns, forms):
            kernel += _formed(one, two, full)
        else:
            most = WORKING_NUMBERS // (columns * shape.pair_numbers(full))
            kernel += _paired_in_parts(one, two, full, most)
    return kernel.swapaxes(1, 2) / (1 if full else outputs)  # type: ignore[no-any-return]


def kernel_of_factors(
    left: list[Factor],
    right: list[Factor] | None,
    outputs: int,
    full: bool,
    may_split: bool = False,
) -> Float[AnyArray, "P1 P2"] | Float[AnyArray, "P1 P2 C C"]:
    """The kernel of each pair of outputs if `full`, or else their mean, in one compiled program.

    `right` is None for the kernel of `left` with itself. If that one `may_split`, a large one is
    made from its lower half, in blocks. That takes 5/8 of the operations, and longer to compile.
    """

    def between(one: list[Factor], two: list[Factor] | None) -> Any:
        kernel = contracted(one, None if two is one else two, outputs, full)
        return kernel if full else kernel[..., 0, 0]

    count = len(left[0].u)
    if right is not None or not may_split or count < 2 * SPLIT_ROWS:
        return between(left, right)  # type: ignore[no-any-return]
    size = max(math.ceil(count / 4), SPLIT_ROWS)
    parts = [inputs.take(left, slice(first, first + size)) for first in range(0, count, size)]
    lower = [[between(one, two) for two in parts[: i + 1]] for i, one in enumerate(parts)]
    rows = [[*row, *(mirrored(b[i]) for b in lower[i + 1 :])] for i, row in enumerate(lower)]
    return jnp.concatenate([jnp.concatenate(row, axis=1) for row in rows])
