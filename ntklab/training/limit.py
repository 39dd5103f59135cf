"""The analytic kernel on a task's points: as a matrix if that fits, or else block by block.

"Limit" means infinite width: a `Limit` computes a network's analytic NTK between any inputs. A
task's N points are its P training inputs, and then any test inputs. In shapes, B counts the
examples of a batch, and C the outputs.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ntklab.autodiff.blocks import WORKING_NUMBERS, even_block
from ntklab.autodiff.compiling import thorough_jit
from ntklab.autodiff.jax_tools import current_device, float64, jit_argument
from ntklab.kernels.analytic import Limit
from ntklab.theory.lanczos import top_eigenvalue
from ntklab.training.loop import BatchRows

# Beyond MOST_EXACT examples, the default learning rate of minibatches estimates λ_max from SAMPLED
# examples.
MOST_EXACT, SAMPLED = 2**15, 2**12
# A decay toward zero shrinks w₀ to c w₀. The limit is computed at these values of c, which are
# Chebyshev nodes from 1 down to 0.02, and is interpolated between them.
SHRINK_FACTORS = 0.51 + 0.49 * np.cos(np.linspace(0, np.pi, 8))


class Curvature(NamedTuple):
    """The two numbers of a kernel K that determine the largest stable learning rate."""

    top: float
    """λ_max, the largest eigenvalue of K on the training set."""
    diagonal: float
    """The largest K(x, x) on the training set."""


def curvature_of(kernel: Float[np.ndarray, "P*K P*K"], coupled: int = 1) -> Curvature:
    """The curvature of a kernel's matrix, which has K = `coupled` rows for each example."""
    diagonal = kernel.diagonal().reshape(-1, coupled).mean(axis=1)
    return Curvature(top_eigenvalue(kernel.dot, len(kernel), tolerance=1e-6), diagonal.max())


@jit_argument
@dataclass(frozen=True)
class StreamedKernel:
    """The analytic kernel as an operator that multiplies in blocks, and stores no P × P matrix."""

    limit: Limit
    points: Float[Array, "block row ..."]
    """All points, in blocks of one size. The last block is filled up with repeats."""

    def matmul(self, columns: BatchRows, r: Float[Array, "B C"]) -> Float[Array, "padded C"]:
        """K[:, columns] r, with a row for each of the `points`, the repeats included."""
        index = jnp.arange(columns.stop) if isinstance(columns, slice) else columns
        block_rows = self.points.shape[1]
        block_columns = even_block(len(index), block_rows)
        spare = -len(index) % block_columns  # r is padded with zeros, so spare columns add nothing
        index = jnp.pad(index, (0, spare)).reshape(-1, block_columns)
        r = jnp.pad(r, ((0, spare), (0, 0))).reshape(len(index), block_columns, -1)

        def add(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            block_index, block_r = block
            x = self.points[block_index // block_rows, block_index % block_rows]
            product = lax.map(lambda rows: self.limit.between(rows, x) @ block_r, self.points)
            return total + product, None

        total, _ = lax.scan(add, jnp.zeros((*self.points.shape[:2], r.shape[2])), (index, r))
        return total.reshape(-1, r.shape[2])


@thorough_jit
def _times_training_set(kernel: StreamedKernel, v: Float[Array, "P 1"]) -> Float[Array, "P 1"]:
    return kernel.matmul(slice(len(v)), v)[: len(v)]


class TaskLimit:
    """The analytic kernel on a task's points. Each result is computed once, when it is first used.

    Args:
        limit: The kernel.
        points: The P training inputs, and then the others.
        compared_count: On how many of the first points kernels are compared.
        examples: P.
        is_stored: Whether `matrix` is small enough to be used.
    """

    def __init__(
        self,
        limit: Limit,
        points: Float[np.ndarray, "N ..."],
        compared_count: int,
        examples: int,
        is_stored: bool,
    ) -> None:
        self.limit, self.points, self.x = limit.suited_to(points), points, points[:examples]
        self.compared_count, self.is_stored = compared_count, is_stored

    @cached_property
    def matrix(self) -> Float[np.ndarray, "N P"]:
        """The kernel from every point to the training points."""
        return self.limit.matrix(self.points, self.x)

    @cached_property
    def streamed(self) -> StreamedKernel:
        """The kernel as an operator, for when `matrix` would be too large."""
        with float64():
            # The side of the largest square block whose intermediate arrays fit in WORKING_NUMBERS.
            most_rows = math.isqrt(WORKING_NUMBERS // self.limit.numbers_per_entry(self.x))
            block_rows = even_block(len(self.points), most_rows)
            blocks = math.ceil(len(self.points) / block_rows)
            padded = np.resize(self.points, (blocks, block_rows, *self.x.shape[1:]))
            return jax.device_put(StreamedKernel(self.limit, padded), current_device())  # type: ignore[arg-type]

    @cached_property
    def shrinking(self) -> Float[np.ndarray, "N node node P"]:
        """`matrix`, between two networks whose weights have shrunk: each pair of SHRINK_FACTORS."""
        count = len(SHRINK_FACTORS)
        kernel = np.empty((len(self.points), count, count, len(self.x)))
        for i, j in np.ndindex(count, count):
            shrunk = self.limit.shrunk(float(SHRINK_FACTORS[i]), float(SHRINK_FACTORS[j]))
            assert shrunk is not None
            kernel[:, i, j] = shrunk.matrix(self.points, self.x)
        return kernel

    @cached_property
    def compared(self) -> Float[np.ndarray, "rows rows"]:
        """The kernel on the points at which a network's kernel is compared with it."""
        rows = self.compared_count
        return self.matrix[:rows, :rows] if self.is_stored else self.limit.matrix(self.x[:rows])

    @cached_property
    def curvature(self) -> Curvature:
        """λ_max and the largest diagonal entry, on the training set."""
        size = len(self.x)
        if self.is_stored:
            gram = self.matrix[:size]
            top = np.linalg.eigvalsh(gram)[-1] if size <= 500 else top_eigenvalue(gram.dot, size)
            return Curvature(float(top), gram.diagonal().max())

        def matvec(v: np.ndarray) -> np.ndarray:
            with float64():
                product = _times_training_set(self.streamed, v.reshape(size, -1))
            return np.asarray(product).reshape(v.shape)

        return Curvature(top_eigenvalue(matvec, size, tolerance=1e-6), self._largest_diagonal)

    @cached_property
    def rough_curvature(self) -> Curvature:
        """`curvature` to a few percent, from a sample, at a cost that does not grow as P²."""
        if (size := len(self.x)) <= MOST_EXACT:
            return self.curvature
        sample = self.limit.matrix(self.x[np.random.default_rng(0).permutation(size)[:SAMPLED]])
        diagonal = sample.diagonal().mean()  # this part of λ_max does not grow with the examples
        off_diagonal = top_eigenvalue(sample.dot, SAMPLED) - diagonal
        top = diagonal + off_diagonal * (size - 1) / (SAMPLED - 1)
        return Curvature(top, self._largest_diagonal)

    @property
    def _largest_diagonal(self) -> float:
        parts = (self.x[first : first + 256] for first in range(0, len(self.x), 256))
        return max(self.limit.matrix(part).diagonal().max() for part in parts)
