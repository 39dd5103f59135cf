"""The analytic kernel on a task's points: as a matrix if that fits, or else block by block."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ntklab.kernels.analytic import Limit
from ntklab.kernels.blocks import WORKING_NUMBERS, even_block
from ntklab.kernels.precision import current_device, float64, jit_argument
from ntklab.kernels.regression import top_eigenvalue
from ntklab.training.loop import Rows

MOST_ENTRIES = 2**27  # of a kernel that is kept whole: a gigabyte, or about 11,000 examples
COMPARED = 256  # kernels and features are compared on at most so many training points
# Beyond MOST_EXACT examples, the default step of minibatches takes λ_max from SAMPLED of them.
MOST_EXACT, SAMPLED = 2**15, 2**12
# The factors on w₀ at which a decaying network's limit is known: Chebyshev's nodes.
NODES = 0.51 + 0.49 * np.cos(np.linspace(0, np.pi, 8))


class Curvature(NamedTuple):
    """What a kernel says of the largest stable step."""

    top: float
    """λ_max on the training set."""
    diagonal: float
    """The largest K(x, x) there."""


@jit_argument
@dataclass(frozen=True)
class Blocks:
    """A kernel that is computed anew whenever it is used."""

    limit: Limit
    points: Float[Array, "block row ..."]
    """Padded by repeating them."""

    def times(self, columns: Rows, r: Float[Array, "B C"]) -> Float[Array, "padded C"]:
        """K[:, columns] r"""
        index = jnp.arange(columns.stop) if isinstance(columns, slice) else columns
        tall = self.points.shape[1]
        wide = even_block(len(index), tall)
        spare = -len(index) % wide
        index = jnp.pad(index, (0, spare)).reshape(-1, wide)
        r = jnp.pad(r, ((0, spare), (0, 0))).reshape(len(index), wide, -1)

        def add(total: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
            x = self.points[part[0] // tall, part[0] % tall]
            return total + lax.map(
                lambda rows: self.limit.between(rows, x) @ part[1], self.points
            ), None

        total, _ = lax.scan(add, jnp.zeros((*self.points.shape[:2], r.shape[2])), (index, r))
        return total.reshape(-1, r.shape[2])


@jax.jit
def _times_training_set(kernel: Blocks, v: Float[Array, "P 1"]) -> Float[Array, "P 1"]:
    return kernel.times(slice(len(v)), v)[: len(v)]


class TaskLimit:
    """What is costly here is computed when first needed, and serves every cell that shares it.

    Args:
        limit: The kernel.
        points: The P training inputs, and then the others.
        examples: P.
    """

    def __init__(self, limit: Limit, points: Float[np.ndarray, "N ..."], examples: int) -> None:
        self.limit, self.points, self.x = limit.suited_to(points), points, points[:examples]
        self.is_formed = len(points) * examples <= MOST_ENTRIES

    @cached_property
    def matrix(self) -> Float[np.ndarray, "N P"]:
        """From every point to the training points."""
        return self.limit.matrix(self.points, self.x)

    @cached_property
    def blocks(self) -> Blocks:
        """The same, never formed."""
        with float64():
            tall = math.isqrt(WORKING_NUMBERS // self.limit.numbers_per_entry(self.x))
            tall = even_block(len(self.points), tall)
            padded = np.resize(self.points, (-(-len(self.points) // tall), tall, *self.x.shape[1:]))
            return jax.device_put(Blocks(self.limit, padded), current_device())  # type: ignore[arg-type]

    @cached_property
    def shrinking(self) -> Float[np.ndarray, "N node node P"]:
        """The matrix between the networks whose weights have shrunk to each pair of NODES."""
        kernel = np.empty((len(self.points), len(NODES), len(NODES), len(self.x)))
        for i, j in np.ndindex(len(NODES), len(NODES)):
            shrunk = self.limit.shrunk(float(NODES[i]), float(NODES[j]))
            assert shrunk is not None
            kernel[:, i, j] = shrunk.matrix(self.points, self.x)
        return kernel

    @cached_property
    def compared(self) -> Float[np.ndarray, "rows rows"]:
        """On the first training points."""
        rows = min(len(self.x), COMPARED)
        return self.matrix[:rows, :rows] if self.is_formed else self.limit.matrix(self.x[:rows])

    @cached_property
    def curvature(self) -> Curvature:
        """By Lanczos iteration, which needs only the kernel's products with vectors."""
        size = len(self.x)
        if self.is_formed:
            gram = self.matrix[:size]
            top = np.linalg.eigvalsh(gram)[-1] if size <= 500 else top_eigenvalue(gram.dot, size)
            return Curvature(float(top), gram.diagonal().max())

        def times(v: np.ndarray) -> np.ndarray:
            with float64():
                return np.asarray(_times_training_set(self.blocks, v.reshape(size, -1))).reshape(
                    v.shape
                )

        return Curvature(top_eigenvalue(times, size, tolerance=1e-6), self._largest_diagonal)

    @cached_property
    def rough_curvature(self) -> Curvature:
        """Good to a few percent, at a cost that does not grow as P²."""
        if (size := len(self.x)) <= MOST_EXACT:
            return self.curvature
        sample = self.limit.matrix(self.x[np.random.default_rng(0).permutation(size)[:SAMPLED]])
        own = sample.diagonal().mean()  # this part of λ_max does not grow with the examples
        top = own + (top_eigenvalue(sample.dot, SAMPLED) - own) * (size - 1) / (SAMPLED - 1)
        return Curvature(top, self._largest_diagonal)

    @property
    def _largest_diagonal(self) -> float:
        parts = (self.x[first : first + COMPARED] for first in range(0, len(self.x), COMPARED))
        return max(self.limit.matrix(part).diagonal().max() for part in parts)
