"""The hidden-to-hidden layer of `training.tuned`, where nearly all of a wide network's time goes.

Such a layer is called square, after the shape of its weights. An update is held if it is kept as
factors of low rank, and has not yet been added to the weights.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

LARGE_BATCH = 128  # for larger batches, arithmetic limits a product's speed, not the memory layout
Thin = tuple[Float[Array, "rank width"], Float[Array, "rank width"]]
"""The factors U and V of a matrix UᵀV of low rank."""


def _with_zeros(a: Float[Array, "rows columns"], count: int) -> Float[Array, "rows _padded"]:
    return jnp.pad(a, ((0, 0), (0, count)))


def padded(w: Float[Array, "width width"], batch: int) -> Float[Array, "width _padded"]:
    """The weights, followed by a few columns of zeros if that helps at this batch size.

    Rows that lie a power of two apart in memory compete for the same cache sets. At width 2048
    and batch 32, the padding makes h W almost twice as fast on a CPU.
    """
    return _with_zeros(w, 16) if 8 < batch <= LARGE_BATCH else w


def _times_transpose(thin: Float[Array, "B n"], wide: Float[Array, "m n"]) -> Float[Array, "B m"]:
    """thin @ wide.T, written so that XLA's CPU product repacks only the thin matrix."""
    if len(thin) > LARGE_BATCH:
        return lax.dot_general(thin, wide, (((1,), (1,)), ((), ())))
    return lax.optimization_barrier(wide @ lax.optimization_barrier(thin.T)).T


class Held(NamedTuple):
    """A square layer's change since its weights were last rewritten: UᵀV, and the biases' change.

    A step's rows enter U and V only when the next step begins. Written by the step that also reads
    them, they would make XLA copy both matrices twice.
    """

    earlier: Thin
    """U and V, with B rows for each step that can be held. Rows not yet written are zero."""
    latest: Thin
    """The B rows of U and of V from the most recent step, which `earlier` does not have yet."""
    b: Float[Array, " width"]
    """The biases' change since step 0."""

    @staticmethod
    def none(steps: int, batch: int, b: Float[Array, " width"]) -> "Held":
        """No updates yet, with room for so many steps of this batch size."""
        room, one = (jnp.zeros((rank, len(b)), b.dtype) for rank in (steps * batch, batch))
        return Held((room, room), (one, one), b)

    def through(self, step: Int[Array, ""]) -> Thin:
        """U and V, with the `latest` rows written into the place of held step number `step`.

        Before the first step, `step` is -1, which harmlessly writes zeros into the last place.
        """
        put = partial(lax.dynamic_update_slice_in_dim, start_index=step * len(self.latest[0]))
        (u, v), (new_u, new_v) = self.earlier, self.latest
        return put(u, new_u, axis=0), put(v, new_v, axis=0)


class Square(NamedTuple):
    """A layer with the weights W, or W + UᵀV if its latest updates are held as thin factors."""

    w: Float[Array, "width _padded"]
    """W, with the columns of zeros that `padded` adds."""
    b: Float[Array, " width"]
    held: Thin | None = None
    """The factors U and V of the updates that are held."""

    def matmul(self, h: Float[Array, "B width"]) -> Float[Array, "B width"]:
        product = (h @ self.w)[:, : len(self.b)]
        if self.held is None:
            return product
        u, v = self.held
        return product + _times_transpose(h, u) @ v

    def matmul_transpose(self, delta: Float[Array, "B width"]) -> Float[Array, "B width"]:
        product = _times_transpose(_with_zeros(delta, self.w.shape[1] - len(self.b)), self.w)
        if self.held is None:
            return product
        u, v = self.held
        return product + _times_transpose(delta, v) @ u
