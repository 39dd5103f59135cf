"""Twins in function space, under a kernel that does not learn.

SGD, with momentum, a schedule or a decay, is linear in the gradient. A linear model trained by it
has w - w₀ = Σ_μ a_μ ∇f(x_μ), and so f = f₀ + K a. The coefficients a follow the same optimizer,
with the loss's gradient in the outputs in place of the gradient. This is exact at any step size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab.kernels.precision import jit_argument
from ntklab.training.limit import NODES, Blocks
from ntklab.training.loop import Change, Learner, Rows

Pulled = tuple[Float[Array, "B C"], Callable[..., Any]]


def _scattered(
    a: Float[Array, "P C"], rows: Rows, values: Float[Array, "B C"]
) -> Float[Array, "P C"]:
    return values if isinstance(rows, slice) else jnp.zeros_like(a).at[rows].add(values)


class Matrix(NamedTuple):
    """A kernel's rows and f₀. K is C if it couples the outputs, as an empirical one does, or 1."""

    train: Float[Array, "*#seeds P K P K"]
    others: Float[Array, "*#seeds T K P K"]
    first: Float[Array, "*seeds N C"]


def _times(kernel: Float[Array, "N K P K"], a: Float[Array, "P C"]) -> Float[Array, "N C"]:
    count, coupled = kernel.shape[:2]
    return (
        kernel.reshape(count * coupled, len(a) * coupled) @ a.reshape(len(a) * coupled, -1)
    ).reshape(count, a.shape[1])


@jit_argument
@dataclass(frozen=True)
class Formed(Learner):
    """f = f₀ + K a, with the whole kernel in memory. The change is a."""

    own: Matrix

    @classmethod
    def of(
        cls, kernel: Float[np.ndarray, "#seeds N K P K"], first: Float[np.ndarray, "seeds N C"]
    ) -> "Formed":
        """From the kernel's rows at every point, the P training points first."""
        return cls(Matrix(*np.split(kernel, [kernel.shape[3]], axis=1), first))  # type: ignore[arg-type, call-arg]

    def pull(self, change: Change, rows: Rows) -> Pulled:
        values = self.own.first[rows] + _times(self.own.train[rows], change)
        return values, lambda r: [_scattered(change, rows, r)]

    def everywhere(self, change: Change) -> Float[Array, "N C"]:
        return self.own.first + jnp.concatenate([_times(part, change) for part in self.own[:2]])


@jit_argument
@dataclass(frozen=True)
class Streamed(Learner):
    """The limit twin without a matrix. The change is K a, and a step makes its batch's columns."""

    own: Float[Array, "*seeds N C"]
    """f₀"""
    kernel: Blocks

    def pull(self, change: Change, rows: Rows) -> Pulled:
        return self.own[rows] + change[rows], lambda r: [self.kernel.times(rows, r)[: len(change)]]

    def everywhere(self, change: Change) -> Float[Array, "N C"]:
        return self.own + change


@jit_argument
@dataclass(frozen=True)
class Shrinking(Learner):
    """The limit twin under a decay toward zero, which changes even an infinitely wide kernel.

    The weights are c w₀ + δ, where c decays from 1 and δ is infinitesimal. So the function is
    f(c w₀) + ∇f(c w₀) · δ, and δ is a sum of gradients at the earlier c. Both are interpolated
    between NODES, with the Lagrange polynomials L_i:

        f = Σ_i L_i(c) ( f(c_i w₀) + Σ_j K_ij a_j ),    K_ij = ∇f(c_i w₀) · ∇f(c_j w₀)

    The change is the a_j, and c - 1. Momentum can swing c below zero, where there are no nodes.
    The twin is NaN from then on.
    """

    own: Float[Array, "*seeds N node C"]
    """f(c_i w₀)"""
    kernel: Float[Array, "N node node P"]

    def weights(self, change: Change) -> Change:
        return change[0], change[1] + 1

    def _values(
        self, change: Change, rows: Rows
    ) -> tuple[Float[Array, "B C"], Float[Array, " node"]]:
        c = jnp.where(change[1] + 1 < -1e-3, jnp.nan, change[1] + 1)
        apart = NODES[:, None] - NODES[None] + np.eye(len(NODES))
        mix = jnp.where(np.eye(len(NODES), dtype=bool), 1, (c - NODES[None]) / apart).prod(axis=1)
        by_node = self.own[rows] + jnp.tensordot(self.kernel[rows], change[0])
        return jnp.einsum("i,nic->nc", mix, by_node), mix

    def pull(self, change: Change, rows: Rows) -> Pulled:
        values, mix = self._values(change, rows)

        def pull_back(r: Array) -> list[Change]:
            spread = mix[:, None, None] * _scattered(change[0][0], rows, r)[None]
            return [(spread, jnp.zeros_like(change[1]))]

        return values, pull_back

    def everywhere(self, change: Change) -> Float[Array, "N C"]:
        return self._values(change, slice(None))[0]
