"""The NTK of a finite network, from its gradients in factors. No Jacobian is formed.

The gradient of a weight matrix is Σ_s u_s ⊗ v_s, over the few *places* s at which the matrix is
used: one in a dense layer, and each position in a convolution. The *factors* are u_s, the layer's
input there, and v_s, the derivative of f with respect to the layer's output there. So the matrix
adds Σ_st (u_s · u'_t)(v_s · v'_t) to ∇f(x) · ∇f(x'). Any other gradient is the case of one place,
with u = 1. In a table, such as an embedding, u_s would be a one-hot row, so a `Lookup` holds only
the token.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.blocks import WORKING_NUMBERS, even_block, in_blocks, mirrored
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import AnyArray, by_seed

HELD_BLOCKS = 4  # the factors of so many blocks of examples are kept at once
SPLIT_ROWS = 128  # products of blocks with fewer rows than this run below their full rate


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
        """The operations for one pair of examples. Writing a number counts as 30 of them."""
        products = self.fan_in + self.outputs ** (2 if full else 1) * self.fan_out
        return 2 * self.places**2 * products + 30 * self.pair_numbers(full)


def most_rows(shapes: Sequence[FactorShape], full: bool) -> int:
    """How many examples a block of the kernel may have on each side; 0 without any factors."""
    if not shapes:
        return 0
    by_factors = WORKING_NUMBERS // sum(shape.numbers for shape in shapes)
    by_pairs = math.isqrt(WORKING_NUMBERS // max(shape.pair_numbers(full) for shape in shapes))
    return max(min(by_factors, by_pairs), 1)


def _overlap(a: Any, b: Any, columns: int) -> Any:
    return a.reshape(-1, columns) @ b.reshape(-1, columns).T


def _input_overlap(one: Factor, two: Factor) -> Any:
    """u_s · u'_t, for every place s of an example in `one` and every place t of one in `two`."""
    if isinstance(one, Lookup):
        return one.u.reshape(-1, 1) == two.u.reshape(1, -1)
    return _overlap(one.u, two.u, one.u.shape[2])


def mean_kernel(left: list[Factor], right: list[Factor], outputs: int) -> Float[AnyArray, "P1 P2"]:
    """The kernel between two sets of examples, averaged over the outputs."""
    kernel: Any = 0.0
    for one, two in zip(left, right, strict=True):
        (rows, places, _), columns = one.u.shape, len(two.u)
        terms = _overlap(one.v, two.v, math.prod(one.v.shape[2:]))
        terms *= _input_overlap(one, two)
        kernel += terms.reshape(rows, places, columns, places).sum((1, 3)) if places > 1 else terms
    return kernel / outputs


def full_kernel(left: list[Factor], right: list[Factor]) -> Float[AnyArray, "P1 P2 C C"]:
    """The kernel between two sets of examples, for every pair of outputs."""
    kernel: Any = 0.0
    for one, two in zip(left, right, strict=True):
        (rows, places, outputs, fan_out), columns = one.v.shape, len(two.v)
        gram = _input_overlap(one, two)
        terms = _overlap(one.v, two.v, fan_out).reshape(rows, places, outputs, -1, outputs)
        terms *= gram.reshape(rows, places, 1, -1, 1)
        terms = terms.reshape(rows, places, outputs, columns, places, outputs)
        kernel += terms.sum((1, 4)) if places > 1 else terms[:, 0, :, :, 0]
    return kernel.swapaxes(1, 2)


def kernel_of_factors(
    left: list[Factor],
    right: list[Factor] | None,
    outputs: int,
    full: bool,
    may_split: bool = False,
) -> Float[AnyArray, "P1 P2"] | Float[AnyArray, "P1 P2 C C"]:
    """The `full_kernel` or the `mean_kernel`, as a part of one compiled program.

    `right` is None for the kernel of `left` with itself. If that one `may_split`, a large one is
    made from its lower half, in blocks. That takes 5/8 of the operations, and longer to compile.
    """
    between = full_kernel if full else partial(mean_kernel, outputs=outputs)
    count = len(left[0].u)
    if right is not None or not may_split or count < 2 * SPLIT_ROWS:
        return between(left, left if right is None else right)
    size = max(math.ceil(count / 4), SPLIT_ROWS)
    parts = [inputs.take(left, slice(first, first + size)) for first in range(0, count, size)]
    lower = [[between(one, two) for two in parts[: i + 1]] for i, one in enumerate(parts)]
    rows = [[*row, *(mirrored(b[i]) for b in lower[i + 1 :])] for i, row in enumerate(lower)]
    return jnp.concatenate([jnp.concatenate(row, axis=1) for row in rows])


def _kernel_block(left: list[Factor], right: list[Factor], outputs: int, full: bool) -> Any:
    return full_kernel(left, right) if full else mean_kernel(left, right, outputs)[..., None, None]


@dataclass(frozen=True)
class TangentKernel:
    """The empirical NTK of one or more seeds of a network, computed in blocks that fit in memory.

    Its matrices have the axes (seeds, P1, K, P2, K). K is the number of outputs if the kernel is
    `full`, and is 1 for the mean over the outputs.

    Attributes:
        factors_at: Gives the factors at a batch of inputs, with a leading axis of seeds.
        shapes: The sizes of those factors.
        outputs: The number of outputs.
        full: Whether each pair of outputs has its own entry.
        dtype: The dtype in which a CPU sums the products; None for the dtype of the factors.
        seeds: The number of seeds.
        shows_progress: Whether a long `matrix` shows a bar.
    """

    factors_at: Callable[[Inputs], list[Factor]]
    shapes: Sequence[FactorShape]
    outputs: int
    full: bool
    dtype: Any = np.float64
    seeds: int = 1
    shows_progress: bool = False

    @property
    def most_rows(self) -> int:
        """How many examples a block may have on each side."""
        return max(most_rows(self.shapes, self.full) // self.seeds, 1)

    def between(self, left: list[Factor], right: list[Factor]) -> Float[np.ndarray, "S P K Q K"]:
        """The kernel between two batches, from their factors."""
        full = self.full and self.outputs > 1
        compute = partial(by_seed, on_host=self.dtype)
        blocks = compute(_kernel_block, left, right, outputs=self.outputs, full=full)
        return (np.stack(blocks) if self.seeds > 1 else blocks[0][None]).swapaxes(2, 3)

    def matrix(
        self, x1: Inputs, x2: Inputs, most: float = math.inf, dtype: Any = np.float64
    ) -> Float[np.ndarray, "seeds P1 K P2 K"]:
        """The kernel as an array of this dtype, from blocks of at most `most` examples a side."""
        counts, coupled = (inputs.count(x1), inputs.count(x2)), self.outputs if self.full else 1
        tall, wide = (even_block(count, int(min(most, self.most_rows))) for count in counts)
        if max(counts) <= 12 * min(counts):  # then compiling one block shape is worth the padding
            tall = wide = min(tall, wide)
        kernel = np.empty((self.seeds, counts[0], coupled, counts[1], coupled), dtype)
        examples_first = (1, 3, 0, 2, 4)

        def block(left: list[Factor], right: list[Factor]) -> np.ndarray:
            return self.between(left, right).transpose(examples_first)

        how = self.factors_at, HELD_BLOCKS, self.shows_progress
        in_blocks(kernel.transpose(examples_first), block, x1, x2, (tall, wide), *how)
        return kernel
