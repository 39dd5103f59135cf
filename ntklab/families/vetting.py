"""Refuse, before any training, a model for which ntklab's numbers would mean nothing."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Shaped

from ntklab.checks import Refusal
from ntklab.kernels.compiling import brief_jit

MIXES = (
    "{} mixes the examples of a batch, as batch statistics do, so it is not a function of one "
    "input and has no tangent kernel; use layer normalization, or fixed running averages"
)
RANDOM = (
    "{} needs a random key to be applied, as dropout does, so it is not one fixed function; "
    "switch the randomness off (deterministic=True, inference mode), or remove it"
)
# How Flax, Equinox and stax complain of what ntklab does not give them.
COMPLAINTS = {
    r"InvalidRngError|requires (a key|apply_fun to be called with a PRNG)|rngs? argument": RANDOM,
    r"ModifyScopeVariableError|BatchNorm.*missing.*state": MIXES,
}


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a library's complaint about dropout or batch statistics into a refusal."""
    try:
        yield
    except Exception as error:
        for pattern, message in COMPLAINTS.items():
            if re.search(pattern, f"{type(error).__name__}: {error}"):
                raise Refusal(message.format(name)) from error
        raise


def check_apply(name: str, apply: Callable[..., Any]) -> None:
    """It must take the parameters and the inputs, and need nothing more."""
    try:
        inspect.signature(apply).bind("params", "x")
    except TypeError as error:
        if re.search("key|rng", str(error).rpartition(":")[2]):
            raise Refusal(RANDOM.format(name)) from None
        raise Refusal(f"{name}'s apply must take (params, x), but it is {error}") from None


def check_output(name: str, output: Any, examples: int, outputs: int) -> None:
    """It must have a row for each example, and a column for each output."""
    if getattr(output, "shape", None) != (examples, outputs):
        found = f"shape {output.shape}" if hasattr(output, "shape") else type(output).__name__
        raise Refusal(
            f"{name} must give outputs of shape (examples, outputs), here {(examples, outputs)}, "
            f"but it gives {found}; end it with a layer of `outputs` units, and keep that axis"
        )


def check_separate(
    name: str, f: Callable[[Any, Array], Array], weights: list[Array], x: Shaped[Any, "P ..."]
) -> None:
    """An example's output must be finite, and the same alone as among others.

    It is tried away from `weights` too, since a layer that starts at zero can hide the mixing.
    """
    rng, batch = np.random.default_rng(0), x[:8]

    def nudged(array: Any) -> Any:
        if not jnp.issubdtype(array.dtype, jnp.floating) or np.any(array):
            return array
        return 0.1 * rng.standard_normal(array.shape).astype(array.dtype)

    @brief_jit()
    def both(weights: list[Array], batch: Array) -> tuple[Array, Array]:
        return f(weights, batch), jax.vmap(lambda one: f(weights, one[None])[0])(batch)

    with jax.default_matmul_precision("highest"):
        if not np.isfinite(both(weights, batch)[0]).all():
            raise Refusal(f"{name} gives outputs that are not finite, before any training")
        together, alone = map(np.asarray, both(list(map(nudged, weights)), batch))
    rounding = float(jnp.finfo(together.dtype).eps) ** 0.5
    if (
        np.isfinite(together).all()
        and not abs(alone - together).max() <= rounding * abs(together).max()
    ):
        raise Refusal(MIXES.format(name))
