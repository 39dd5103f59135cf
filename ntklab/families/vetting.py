"""Refuse, before any training, a model for which ntklab's numbers would mean nothing."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import Shaped

from ntklab.checks import Refusal
from ntklab.kernels import inputs
from ntklab.kernels.compiling import brief_jit
from ntklab.kernels.jax_tools import is_traced
from ntklab.kernels.tracing import coarsest_epsilon, uses

TRIAL_BATCH = 8  # a model is tried on so many examples
# The refusals. Each takes the model's name.
MIXES_EXAMPLES = (
    "{} mixes the examples of a batch, as batch statistics do, so it is not a function of one "
    "input and has no tangent kernel; use layer normalization, or fixed running averages"
)
NEEDS_KEY = (
    "{} needs a random key to be applied, as dropout does, so it is not one fixed function; "
    "switch the randomness off (deterministic=True, inference mode), or remove it"
)
DRAWS_MASKS = (
    "{} draws random numbers by an example's place in the batch, as dropout does even with a fixed "
    "key, so it is not a function of one input; switch the randomness off (deterministic=True, "
    "inference mode), or remove it"
)
# What Flax, Equinox and stax raise if they get no random key, or no state for batch statistics.
LIBRARY_ERRORS = {
    r"InvalidRngError|requires (a key|apply_fun to be called with a PRNG)|rngs? arg": NEEDS_KEY,
    r"ModifyScopeVariableError|BatchNorm.*missing.*state": MIXES_EXAMPLES,
}


@contextmanager
def as_refusals(name: str) -> Iterator[None]:
    """Turn a library's complaint about dropout or batch statistics into a refusal."""
    try:
        yield
    except Exception as error:
        for pattern, message in LIBRARY_ERRORS.items():
            if re.search(pattern, f"{type(error).__name__}: {error}"):
                raise Refusal(message.format(name)) from error
        raise


def check_apply(name: str, apply: Callable[..., Any]) -> None:
    """Refuse an `apply` that needs more than the parameters and the inputs."""
    try:
        inspect.signature(apply).bind("params", "x")
    except TypeError as error:
        if re.search("key|rng", str(error).rpartition(":")[2]):
            raise Refusal(NEEDS_KEY.format(name)) from None
        raise Refusal(f"{name}'s apply cannot be called with (params, x): {error}") from None


def check_real(name: str, output: Any) -> None:
    """Refuse outputs that are not real floats."""
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise Refusal(
            f"{name} gives outputs of type {output.dtype}, and ntklab differentiates only real "
            "floats; if they are complex, give the real and imaginary parts as two outputs"
        )


def check_output(name: str, output: Any, examples: int, outputs: int) -> None:
    """Refuse outputs that lack a row for each example, or a column for each output."""
    if getattr(output, "shape", None) != (examples, outputs):
        found = f"shape {output.shape}" if hasattr(output, "shape") else type(output).__name__
        raise Refusal(
            f"{name} must give outputs of shape (examples, outputs), here {(examples, outputs)}, "
            f"but it gives {found}; end it with a layer of `outputs` units, and keep that axis"
        )
    check_real(name, output)


def _stand_in(array: Any, rng: np.random.Generator, signed: bool) -> Any:
    """Replace a traced `array` by typical values of its shape and type. Return any other as it is.

    The values are all positive unless `signed`, and scaled to keep the activations near 1.
    """
    if not is_traced(array):
        return array
    shape, dtype = array.shape, array.dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0, impl=jax.random.key_impl(array)), shape)
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.zeros(shape, dtype)
    fan_in = math.prod(shape[:-1])
    if signed and len(shape) > 1:
        return np.asarray(rng.standard_normal(shape) / fan_in**0.5, dtype)
    return np.asarray(rng.uniform(0.5, 1.5, shape) / fan_in, dtype)


def _varied_batch(x: Any, rng: np.random.Generator, signed: bool) -> Shaped[np.ndarray, "B ..."]:
    """TRIAL_BATCH inputs like those in x. They differ, even if x has one or is being traced.

    Made-up inputs that are not `signed` lie between 0 and 1, where most functions are defined.
    """
    shape, is_float = (TRIAL_BATCH, *x.shape[1:]), jnp.issubdtype(x.dtype, jnp.floating)
    if is_traced(x):
        drawn = rng.standard_normal(shape) if signed else rng.uniform(0.1, 0.9, shape)
        return (drawn if is_float else rng.integers(0, 2, shape)).astype(x.dtype)
    batch = np.resize(np.asarray(x)[:TRIAL_BATCH], shape)
    if not (batch == batch[0]).all():
        return batch
    if is_float:
        return (np.where(batch == 0, 1, batch) * rng.uniform(0.1, 1, shape)).astype(x.dtype)
    return rng.choice(np.r_[0, 1, batch[0].ravel()], shape).astype(x.dtype)


def _nudged(array: Any, rng: np.random.Generator, signed: bool) -> Any:
    """`array`, or small numbers in its place if it is all zeros; positive unless `signed`."""
    if not jnp.issubdtype(array.dtype, jnp.floating) or np.any(np.asarray(array)):
        return array
    small = 0.1 * rng.standard_normal(array.shape)
    return np.asarray(small if signed else abs(small), array.dtype)


def check_examples_independent(
    name: str, f: Callable[[Any, Array], Array], weights: list[Array], x: Shaped[Any, "P ..."]
) -> None:
    """Refuse `f` unless each example's output is finite, and the same alone as among others.

    Weights that are all zero get small values for this check, since they could hide the mixing.
    Inside `jax.jit`, `grad` or `vmap` the check runs during tracing, with random arrays in the
    place of the traced ones.
    """

    def together_and_alone(weights: list[Array], batch: Array) -> tuple[Array, Array]:
        return f(weights, batch), jax.vmap(lambda one: f(weights, one[None])[0])(batch)

    rng = np.random.default_rng(0)
    shape = jax.ShapeDtypeStruct((TRIAL_BATCH, *x.shape[1:]), x.dtype)
    with jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(together_and_alone)(weights, shape)
    is_known = not is_traced(program.consts, weights, x)

    @brief_jit()
    def run(constants: list[Array], weights: list[Array], batch: Array) -> list[Array]:
        return core.jaxpr_as_fun(core.ClosedJaxpr(program.jaxpr, constants))(*weights, batch)

    with jax.core.eval_context():
        if is_known:
            first, _ = run(program.consts, weights, inputs.block(x, 0, TRIAL_BATCH))
            if not np.isfinite(first).all():
                raise Refusal(f"{name} gives outputs that are not finite, before any training")
        for signed in True, False:  # a function may take only positive numbers
            constants = [_stand_in(array, rng, signed) for array in program.consts]
            arrays = [_stand_in(array, rng, signed) for array in weights]
            arrays = [_nudged(array, rng, signed) for array in arrays]
            outputs = run(constants, arrays, _varied_batch(x, rng, signed))
            together, alone = (np.asarray(output, float) for output in outputs)
            if np.isfinite(together).all():
                break
        else:
            raise Refusal(
                f"{name} is not finite at the trial values with which ntklab checks that it treats "
                "each example by itself; call this outside jax.jit, with two or more inputs"
            )
    # Rounding may cost half the digits of the least precise floats in use. A NaN fails too.
    allowed = coarsest_epsilon(program.jaxpr) ** 0.5 * abs(together).max()
    if not abs(alone - together).max() <= allowed:
        raise Refusal(
            (DRAWS_MASKS if uses(program.jaxpr, "random_bits") else MIXES_EXAMPLES).format(name)
        )
