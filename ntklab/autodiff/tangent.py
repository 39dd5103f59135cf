"""The empirical NTK of any number of examples, from blocks of their gradients' factors.

A `Factor` holds one array's gradient as Σ u ⊗ v, such as a layer's inputs and the derivatives of f
in its outputs. A *block* is the examples whose factors are computed and held together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab.autodiff import inputs
from ntklab.autodiff.blocks import even_block, in_blocks
from ntklab.autodiff.factors import Factor, FactorShape, contracted, most_rows
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import AnyArray, by_seed, total_memory

HELD_BLOCKS = 4  # the factors of at most so many blocks of columns are kept at once
# A large model's blocks have up to so many examples, if one takes at most this share of the memory.
# Two are then kept, beside one of rows. With fewer examples, the time goes on forming gradients.
LARGE_ROWS, LARGE_SHARE = 128, 1 / 20


def block_sizes(
    shapes: Sequence[FactorShape], full: bool, seeds: int, count: int
) -> tuple[int, int]:
    """For a kernel of `count` examples: the most in a block, and how many blocks to keep.

    It goes by the device's total memory, and not by what is free, so that a run repeats.
    """
    usual = max(most_rows(shapes, full) // seeds, 1)
    is_mlp = all(shape.places == 1 and shape.fan_in > 1 for shape in shapes)  # nothing is formed
    if is_mlp or usual >= min(count, LARGE_ROWS):
        return usual, HELD_BLOCKS
    each = 4 * seeds * sum(shape.numbers for shape in shapes)
    fitting = int(LARGE_SHARE * total_memory() / each)
    rows = max(min(fitting, LARGE_ROWS), usual)
    return rows, int(np.clip(2 * fitting // rows, 2, HELD_BLOCKS))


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
        dtype: The dtype in which the products are summed; None for the dtype of the factors.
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

    def most_rows(self, count: int) -> int:
        """How many of `count` examples a block may have."""
        return block_sizes(self.shapes, self.full, self.seeds, count)[0]

    def between(self, left: list[Factor], right: list[Factor]) -> Float[AnyArray, "P Q seeds K K"]:
        """The kernel between two batches, from their factors. On a GPU it stays there."""
        how = {"outputs": self.outputs, "full": self.full and self.outputs > 1, "dtype": self.dtype}
        return by_seed(contracted, left, None if right is left else right, axis=2, **how)

    def matrix(
        self, x1: Inputs, x2: Inputs, most: float = math.inf, dtype: Any = np.float64
    ) -> Float[np.ndarray, "seeds P1 K P2 K"]:
        """The kernel as an array of this dtype, from blocks of at most `most` examples a side."""
        counts, coupled = (inputs.count(x1), inputs.count(x2)), self.outputs if self.full else 1
        rows, held = block_sizes(self.shapes, self.full, self.seeds, max(counts))
        tall, wide = (even_block(count, int(min(most, rows))) for count in counts)
        if max(counts) <= 12 * min(counts):  # then compiling one block shape is worth the padding
            tall = wide = min(tall, wide)
        kernel = np.empty((self.seeds, counts[0], coupled, counts[1], coupled), dtype)
        how = self.factors_at, held, self.shows_progress
        in_blocks(kernel.transpose(1, 3, 0, 2, 4), self.between, x1, x2, (tall, wide), *how)
        return kernel
