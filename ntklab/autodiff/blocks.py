"""Work on examples, or on a kernel's matrix, in blocks that fit in memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from ntklab._util.bar import Bar
from ntklab.autodiff import inputs, jax_tools
from ntklab.autodiff.convolutions import with_fast_convolutions
from ntklab.autodiff.inputs import Inputs

WORKING_NUMBERS = 2**25  # the most numbers that a block's intermediate arrays should hold
PASS_SHARE = 1 / 64  # a backward pass for a kernel may take this share of an accelerator's memory
WAITING_SHARE = 1 / 20  # finished blocks of a kernel may take this share of a GPU's memory
PATIENCE = 5.0  # seconds of work before a progress bar appears


def mirrored(block: Any) -> Any:
    """A block of a symmetric kernel, as it stands on the other side of the diagonal."""
    return (block.swapaxes(-1, -2) if block.ndim >= 4 else block).swapaxes(0, 1)


@partial(jax.jit, static_argnums=1)
def _cut(x: Inputs, size: int) -> list[Inputs]:
    padded = inputs.take(x, rows_in_blocks(inputs.count(x), size))
    return [inputs.take(padded, index) for index in range(inputs.count(padded))]


def blocks_of(x: Inputs, size: int) -> Callable[[int], Inputs]:
    """A function that gives the block of exactly `size` examples that begins at a multiple of that.

    If x ends before the block does, examples repeat. A GPU gets all of x at once.
    """
    if not jax_tools.algebra_on_device():
        return lambda start: inputs.block(x, start, size)
    blocks = _cut(x, size)
    return lambda start: blocks[start // size]


class _Writer:
    """Writes blocks into a kernel. Those on a GPU wait there, and are fetched in one transfer."""

    def __init__(self, kernel: Float[np.ndarray, "P1 P2 ..."], is_symmetric: bool) -> None:
        self.kernel, self.is_symmetric = kernel, is_symmetric
        self.waiting: dict[tuple[int, int], Any] = {}
        is_far = jax_tools.algebra_on_device()
        self.most_bytes = WAITING_SHARE * jax_tools.total_memory() if is_far else 0

    def add(self, top: int, left: int, block: Any) -> None:
        if self.waiting:  # the host stays one block ahead of the device, and no further
            jax.block_until_ready(next(reversed(self.waiting.values())))
        self.waiting[top, left] = block
        if len(self.waiting) * block.nbytes > self.most_bytes:
            self.write()

    def write(self) -> None:
        """Write the blocks that wait, without their padding, and mirror them."""
        if len(blocks := [*self.waiting.values()]) > 1:
            with jax_tools.float64():
                blocks = np.asarray(jnp.stack(blocks))  # type: ignore[assignment]
        for (i, j), block in zip(self.waiting, map(np.asarray, blocks), strict=True):
            rows, columns = slice(i, i + len(block)), slice(j, j + block.shape[1])
            part = self.kernel[rows, columns]
            part[:] = block[: len(part), : part.shape[1]]
            if self.is_symmetric:
                self.kernel[columns, rows] = (
                    (part + mirrored(part)) / 2 if i == j else mirrored(part)
                )
        self.waiting = {}


def in_blocks(
    kernel: Float[np.ndarray, "P1 P2 ..."],
    between: Callable[[Any, Any], Any],
    x1: Inputs,
    x2: Inputs,
    block: tuple[int, int],
    prepare: Callable[[Inputs], Any] = lambda x: x,
    held: int = 1,
    shows_progress: bool = False,
) -> Float[np.ndarray, "P1 P2 ..."]:
    """Write `between(prepare(rows), prepare(columns))` into each block of `kernel`, and return it.

    Every block is padded to one shape, so that one compiled program serves them all.

    Args:
        kernel: The array to fill.
        between: Computes one block of the kernel, from its prepared rows and columns.
        x1: The inputs of the rows.
        x2: The inputs of the columns. If it is `x1` itself, only the lower half is computed, and is
            mirrored. In a kernel with two axes of outputs at its end, those swap too.
        block: The numbers of rows and of columns in a block.
        prepare: Applied to a block's inputs before `between`, for example to get their gradients.
        held: How many prepared blocks of columns are kept at once. The rows are prepared anew for
            each such panel of columns.
        shows_progress: Whether to show a bar, if the work takes more than PATIENCE seconds.
    """
    (tall, wide), is_symmetric = block, x1 is x2 and block[0] == block[1]
    tops, lefts = range(0, len(kernel), tall), range(0, kernel.shape[1], wide)
    count = math.comb(len(tops) + 1, 2) if is_symmetric else len(tops) * len(lefts)
    bar = Bar("blocks of the kernel", count, count, PATIENCE) if shows_progress else None
    writer, row_block = _Writer(kernel, is_symmetric), blocks_of(x1, tall)
    column_block = row_block if is_symmetric else blocks_of(x2, wide)
    for first in range(0, len(lefts), held):
        panel: dict[int, Any] = {}
        for j in lefts[first : first + held]:
            panel[j] = prepare(column_block(j))
        for i in tops[first if is_symmetric else 0 :]:
            rows = panel[i] if is_symmetric and i in panel else prepare(row_block(i))
            for j in (j for j in panel if j <= i or not is_symmetric):
                writer.add(i, j, between(rows, panel[j]))
                if bar:
                    bar.advance()
            del rows  # before the next ones take their memory
    writer.write()
    return kernel


def working_numbers() -> int:
    """WORKING_NUMBERS; or more on an accelerator, which is fast only on many examples at once."""
    if jax_tools.current_device().platform == "cpu":
        return WORKING_NUMBERS
    return max(WORKING_NUMBERS, int(PASS_SHARE * jax_tools.total_memory() / 4))


def rows_in_blocks(count: int, size: int) -> Int[np.ndarray, "blocks size"]:
    """The rows 0 to `count` - 1, in blocks. The last block is filled up with rows 0, 1, …"""
    return (np.arange(count + -count % size) % count).reshape(-1, size)


def map_in_blocks(function: Callable[[Inputs], Any], x: Inputs, most: int) -> Any:
    """Call a function of a batch on x, at `most` so many examples at a time, and join the results.

    It is one loop of a traced program. The function gives arrays with a row for each example.
    """
    count = inputs.count(x)
    if (size := even_block(count, most)) == count:
        return function(x)
    x, rows = jax.tree.map(jnp.asarray, x), rows_in_blocks(count, size)
    parts = with_fast_convolutions(lambda: lax.map(lambda r: function(inputs.take(x, r)), rows))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], parts)


def even_block(count: int, most: int) -> int:
    """The size of the fewest equal blocks, of at most `most` rows, that cover `count` rows."""
    return math.ceil(count / math.ceil(count / max(most, 1)))
