"""Twins in function space, under a kernel that does not learn.

SGD, with momentum, a schedule or a decay, is linear in the gradient. A linear model trained by it
has w - w₀ = Σ_μ a_μ ∇f(x_μ), and so f = f₀ + K a. The coefficients a follow the same optimizer,
with the loss's gradient in the outputs in place of the gradient. This is exact at any learning
rate.

A *twin* is a kernel model that is trained beside a network: its linearization (the linear twin), or
its infinite-width limit (the limit twin). Each class is a `Learner`: the training loop gets a
batch's values and gradient from `vjp`, and updates the learner's `Change`. In shapes, P counts the
training points, N these and the test points, B a batch's, and C the outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab.autodiff.jax_tools import jit_argument
from ntklab.training.limit import SHRINK_FACTORS, StreamedKernel
from ntklab.training.loop import BatchRows, Change, Learner

ValuesAndPullback = tuple[Float[Array, "B C"], Callable[..., Any]]


def _scattered(a: Float[Array, "P C"], rows: BatchRows, values: Float[Array, "B C"]) -> Array:
    """An array like `a`, which holds a batch's values in its rows, and is zero elsewhere."""
    return values if isinstance(rows, slice) else jnp.zeros_like(a).at[rows].add(values)


class KernelRows(NamedTuple):
    """A kernel's rows at the P training points and at the T others, and the initial function f₀.

    In the shapes, K is the number of outputs C if the kernel couples the outputs, as an empirical
    kernel does, and else 1.
    """

    train: Float[Array, "*#seeds P K P K"]
    others: Float[Array, "*#seeds T K P K"]
    first: Float[Array, "*seeds N C"]


def _times(kernel: Float[Array, "N K P K"], a: Float[Array, "P C"]) -> Float[Array, "N C"]:
    """The kernel times the coefficients. If its axes K have size 1, it serves each output alike."""
    count, coupled = kernel.shape[:2]
    matrix = kernel.reshape(count * coupled, len(a) * coupled)
    return (matrix @ a.reshape(len(a) * coupled, -1)).reshape(count, a.shape[1])


@jit_argument
@dataclass(frozen=True)
class MatrixTwin(Learner):
    """The twin f = f₀ + K a, with the whole kernel in memory. Its `Change` is a."""

    per_seed: KernelRows

    @classmethod
    def of(
        cls, kernel: Float[np.ndarray, "#seeds N K P K"], first: Float[np.ndarray, "seeds N C"]
    ) -> "MatrixTwin":
        """Build the twin from K and f₀ (`first`) at every point, the P training points first."""
        examples = kernel.shape[3]
        return cls(KernelRows(*np.split(kernel, [examples], axis=1), first))  # type: ignore[arg-type, call-arg]

    def vjp(self, change: Change, rows: BatchRows) -> ValuesAndPullback:
        values = self.per_seed.first[rows] + _times(self.per_seed.train[rows], change)
        return values, lambda cotangent: [_scattered(change, rows, cotangent)]

    def values_everywhere(self, change: Change) -> Float[Array, "N C"]:
        parts = [_times(part, change) for part in (self.per_seed.train, self.per_seed.others)]
        return self.per_seed.first + jnp.concatenate(parts)


@jit_argument
@dataclass(frozen=True)
class StreamedTwin(Learner):
    """The limit twin on too many points to store K. A step computes the columns for its batch.

    Its `Change` is K a, at every point.
    """

    per_seed: Float[Array, "*seeds N C"]
    """The initial function f₀, at every point."""
    kernel: StreamedKernel

    def vjp(self, change: Change, rows: BatchRows) -> ValuesAndPullback:
        values = self.per_seed[rows] + change[rows]
        return values, lambda cotangent: [self.kernel.matmul(rows, cotangent)[: len(change)]]

    def values_everywhere(self, change: Change) -> Float[Array, "N C"]:
        return self.per_seed + change


@jit_argument
@dataclass(frozen=True)
class ShrinkingTwin(Learner):
    """The limit twin under a decay toward zero, which changes even an infinitely wide kernel.

    The weights are c w₀ + δ, where c decays from 1 and δ is infinitesimal. So the function is
    f(c w₀) + ∇f(c w₀) · δ, and δ is a sum of gradients at the earlier c. Both are interpolated
    between the values c_i in SHRINK_FACTORS, with the Lagrange polynomials L_i:

        f = Σ_i L_i(c) ( f(c_i w₀) + Σ_j K_ij a_j ),    K_ij = ∇f(c_i w₀) · ∇f(c_j w₀)

    Its `Change` is the pair (the a_j, c - 1). Momentum can swing c below zero, where nothing can be
    interpolated. The twin's values are NaN from then on, so it is marked as diverged.
    """

    per_seed: Float[Array, "*seeds N node C"]
    """f(c_i w₀) at every point."""
    kernel: Float[Array, "N node node P"]
    """K_ij, from every point to the training points. A node is one of the c_i."""

    def weights(self, change: Change) -> Change:
        coefficients, c_minus_1 = change
        return coefficients, c_minus_1 + 1

    def _values(self, change: Change, rows: BatchRows) -> tuple[Array, Float[Array, " node"]]:
        """The values at these rows, and the L_i(c)."""
        (coefficients, c_minus_1), nodes = change, SHRINK_FACTORS
        c = jnp.where(c_minus_1 + 1 < -1e-3, jnp.nan, c_minus_1 + 1)
        # L_i(c) is the product over j ≠ i of (c - c_j) / (c_i - c_j).
        apart = nodes[:, None] - nodes[None] + np.eye(len(nodes))
        ratios = jnp.where(np.eye(len(nodes), dtype=bool), 1, (c - nodes[None]) / apart)
        lagrange = ratios.prod(axis=1)
        by_node = self.per_seed[rows] + jnp.tensordot(self.kernel[rows], coefficients)
        return jnp.einsum("i,nic->nc", lagrange, by_node), lagrange

    def vjp(self, change: Change, rows: BatchRows) -> ValuesAndPullback:
        values, lagrange = self._values(change, rows)

        def pull_back(cotangent: Array) -> list[Change]:
            """Each a_j gets L_j(c) times the cotangent. c gets nothing: only the decay moves it."""
            coefficients, c_minus_1 = change
            by_node = lagrange[:, None, None] * _scattered(coefficients[0], rows, cotangent)[None]
            return [(by_node, jnp.zeros_like(c_minus_1))]

        return values, pull_back

    def values_everywhere(self, change: Change) -> Float[Array, "N C"]:
        return self._values(change, slice(None))[0]
