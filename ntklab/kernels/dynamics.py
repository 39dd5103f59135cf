"""Training in function space, under a fixed kernel.

Gradient descent, SGD and momentum are linear in the gradient. A linear model trained by them has
w - w₀ = Σ_μ a_μ ∇f(x_μ), and so f = f₀ + K a. The coefficients a follow the same optimizer, with
the batch's residuals in place of the gradient. This is exact at any step size.

The kernels here have a row for every point, the P training points first, and P columns.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from ntklab.kernels.empirical import Factor, full_kernel, input_grams, mean_kernel
from ntklab.kernels.precision import AnyArray, current_device, float64
from ntklab.model.mlp import MLP

MOST_ENTRIES = 2**25  # of a kernel over all pairs of outputs; a larger one is left in factors


class Segment(NamedTuple):
    """A stretch of steps that one call of a compiled loop takes."""

    steps: int
    batches: Int[np.ndarray, "*seeds capacity B"] | None
    """The examples of each step, padded to one length; None for the whole training set."""
    at_checkpoint: bool
    """Whether it ends at a checkpoint."""


class SharedKernel(NamedTuple):
    """One kernel for each of several independent outputs."""

    matrix: Float[AnyArray, "N P"]

    def rows(self, index: Any) -> "SharedKernel":
        return SharedKernel(self.matrix[index])

    def times(self, a: Float[Array, "P C"]) -> Float[Array, "N C"]:
        return jnp.matmul(self.matrix, a)


class FullKernel(NamedTuple):
    """A kernel that couples the outputs, as a finite network's does."""

    tensor: Float[AnyArray, "N C P C"]

    def rows(self, index: Any) -> "FullKernel":
        return FullKernel(self.tensor[index])

    def times(self, a: Float[Array, "P C"]) -> Float[Array, "N C"]:
        return jnp.tensordot(self.tensor, a)


class FactoredKernel(NamedTuple):
    """The full kernel Σ_l G_l ⊙ (δ_l δ_lᵀ), applied without being formed."""

    grams: list[Float[AnyArray, "N P"]]
    row_deltas: list[Float[AnyArray, "N C _fan_out"]]
    column_deltas: list[Float[AnyArray, "P C _fan_out"]]

    def rows(self, index: Any) -> "FactoredKernel":
        grams, deltas = jax.tree.map(lambda leaf: leaf[index], (self.grams, self.row_deltas))
        return FactoredKernel(grams, deltas, self.column_deltas)

    def times(self, a: Float[Array, "P C"]) -> Any:
        return sum(
            jnp.einsum("ncm,nm->nc", row, gram @ jnp.einsum("pcm,pc->pm", column, a))
            for gram, row, column in zip(*self, strict=True)
        )


Kernel = SharedKernel | FullKernel | FactoredKernel


def stays_factored(points: int, train: int, outputs: int) -> bool:
    """Whether a network's full kernel is too large to be worth forming."""
    return outputs > 1 and points * train * outputs**2 > MOST_ENTRIES


def tangent_kernel(net: MLP, factors: list[Factor], train: int) -> Kernel:
    """The kernel of a network's linearization, from its `widened` factors at every point."""
    columns = jax.tree.map(lambda leaf: leaf[:train], factors)
    if stays_factored(len(factors[0].h), train, net.outputs):
        deltas = ([layer.delta for layer in side] for side in (factors, columns))
        return FactoredKernel(input_grams(net, factors, columns), *deltas)
    if net.outputs > 1:
        return FullKernel(full_kernel(net, factors, columns))
    return SharedKernel(mean_kernel(net, factors, columns))


@partial(jax.jit, static_argnames="momentum")
def _advance(
    kernel: Kernel,
    first_residual: Float[Array, "P C"],
    state: tuple[Float[Array, "P C"], Any],
    batches: Int[Array, "capacity B"] | None,
    steps: Int[Array, ""],
    learning_rate: Float[Array, ""],
    momentum: float,
) -> tuple[tuple[Float[Array, "P C"], Any], Float[Array, "N C"]]:
    optimizer = optax.sgd(learning_rate, momentum or None)
    on_training_set = kernel.rows(slice(len(first_residual)))

    def step(t: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        a, memory = state
        if batches is None:
            residual = first_residual + on_training_set.times(a)
        else:
            rows = batches[t]
            residual = (
                jnp.zeros_like(a).at[rows].add(first_residual[rows] + kernel.rows(rows).times(a))
            )
        update, memory = optimizer.update(residual, memory)
        return optax.apply_updates(a, update), memory

    state = lax.fori_loop(0, steps, step, state)
    return state, kernel.times(state[0])


def evolve(
    kernel: Kernel,
    f0: Float[np.ndarray, "N C"],
    y: Float[np.ndarray, "P C"],
    segments: Iterable[Segment],
    learning_rate: float,
    momentum: float = 0.0,
) -> Float[np.ndarray, "checkpoint N C"]:
    """The function at every point, at the start and at each checkpoint.

    Without momentum a step is f ← f - η K[:, batch] (f - y)[batch], where η is `learning_rate`.
    """
    with float64():
        zeros = np.zeros(y.shape)
        state = (zeros, optax.sgd(learning_rate, momentum or None).init(zeros))
        kernel, first_residual, state = jax.device_put(
            (kernel, f0[: len(y)] - y, state), current_device()
        )
        changes: list[Any] = [np.zeros(f0.shape)]
        for steps, batches, at_checkpoint in segments:
            state, change = _advance(
                kernel, first_residual, state, batches, steps, learning_rate, momentum
            )
            change.block_until_ready()  # so that Ctrl-C is heard
            if at_checkpoint:
                changes.append(change)
        return f0 + np.stack(changes)
