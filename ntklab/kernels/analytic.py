"""Infinite-width kernels, computed by neural-tangents.

`Limit` is their interface. WORKING_NUMBERS is the most numbers that the intermediate arrays of one
block of a kernel should hold.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab._util.checks import Refusal
from ntklab.autodiff.blocks import WORKING_NUMBERS, even_block, in_blocks
from ntklab.autodiff.compiling import KeepsItsPrograms, thorough_jit
from ntklab.autodiff.jax_tools import float64
from ntklab.autodiff.jaxprs import largest_array
from ntklab.kernels import _neural_tangents


class Limit(ABC):
    """A network's NTK and NNGP kernel at infinite width. It can be an argument of `jax.jit`."""

    @abstractmethod
    def between(
        self, x1: Float[Array, "P1 ..."], x2: Float[Array, "P2 ..."], kind: str = "ntk"
    ) -> Float[Array, "P1 P2"]:
        """The "ntk" or "nngp" kernel, as one block. JAX can trace it."""

    def suited_to(self, *batches: Float[np.ndarray, "_P ..."]) -> "Limit":
        """A copy that is accurate for these inputs: a series, for example, may need more terms."""
        return self

    def numbers_per_entry(self, x: Float[np.ndarray, "P ..."]) -> int:
        """How many numbers are in memory for each entry while a block is computed."""
        return 8

    def with_exact_diagonal(self, kernel: Any, x1: Any, x2: Any, kind: str) -> Any:
        """Correct `kernel` where a row of x1 equals a row of x2. By default nothing changes."""
        return kernel

    def shrunk(self, left: float, right: float) -> "Limit | None":
        """The kernel ∇f(x; left·w₀) · ∇f(x'; right·w₀), which weight decay toward zero leads to.

        w₀ are the initial weights, of which the frozen ones are not scaled. The result is None if
        this kernel is not known.
        """
        return None

    def matrix(
        self,
        x1: Float[np.ndarray, "P1 ..."],
        x2: Float[np.ndarray, "P2 ..."] | None = None,
        kind: str = "ntk",
        block_size: int = 1024,
    ) -> Float[np.ndarray, "P1 P2"]:
        """The kernel in float64, from blocks of at most `block_size` rows and columns."""
        x2 = x1 if x2 is None else x2
        with jax.core.eval_context(), float64():
            limit = self.suited_to(x1, x2)
            largest_block = min(
                block_size, math.isqrt(WORKING_NUMBERS // limit.numbers_per_entry(x1))
            )
            block_rows, block_columns = (_block_size(len(x), largest_block) for x in (x1, x2))
            between = partial(_between, limit, kind=kind)
            kernel = in_blocks(
                np.empty((len(x1), len(x2))), between, x1, x2, (block_rows, block_columns)
            )
        if not np.isfinite(kernel).all():
            raise Refusal(
                "the kernel overflows float64, or the range of its activation's series; "
                "rescale the inputs, or lower model.w_std"
            )
        return limit.with_exact_diagonal(kernel, x1, x2, kind)


def _block_size(count: int, most: int) -> int:
    """Rows per block for `count` inputs, at most `most`; rounded up so that few shapes compile."""
    size = even_block(count, most)
    # Round up to the next power of two; or, above 256 rows, to a multiple of an eighth of that.
    unit = 2 ** math.ceil(math.log2(size)) // (8 if size > 256 else 1)
    return max(min(-(-size // unit) * unit, most), 1)


@partial(thorough_jit, static_argnames="kind")
def _between(limit: Limit, x1: Array, x2: Array, kind: str) -> Array:
    return limit.between(x1, x2, kind)


@dataclass(frozen=True)
class StaxLimit(Limit, KeepsItsPrograms):
    """The limit of any network of stax layers."""

    kernel_fn: Callable[..., Any]
    readout_only: bool = False
    """Whether only the readout is trained, so that the NTK is the NNGP kernel."""

    def between(
        self, x1: Float[Array, "P1 ..."], x2: Float[Array, "P2 ..."], kind: str = "ntk"
    ) -> Float[Array, "P1 P2"]:
        with jax.numpy_rank_promotion("allow"), _neural_tangents.quietly():
            return self.kernel_fn(x1, x2, "nngp" if self.readout_only else kind)

    def numbers_per_entry(self, x: Float[np.ndarray, "P ..."]) -> int:
        """Twice the size of the largest array in the kernel's program, traced on two inputs.

        With pooling, that array has an entry for each pair of pixels.
        """
        pair = jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype)
        jitted = _between.jitted("most", self)  # "most" is the compiler's effort
        return 2 * largest_array(jitted.trace(self, pair, pair, kind="ntk").jaxpr.jaxpr)
