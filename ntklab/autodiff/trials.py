"""Try a function on a few examples, and refuse it if what it computes rules out a kernel.

The checks are for outputs that are not real or not finite, for a *coupled* function (one whose
outputs for an example depend on the rest of the batch), for lookups beyond a table's end, and for a
model that rewrites its own weights. A `Refusal` is the error that tells the user what to change.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jaxtyping import Bool, Shaped

from ntklab._util.checks import Refusal, listed
from ntklab.autodiff import inputs, parameters
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.function import Function, Params
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import is_key, is_traced
from ntklab.autodiff.jaxprs import coarsest_epsilon, uses, with_rewritten
from ntklab.autodiff.traced import TracedFunction

TRIAL_BATCH = 8  # a function is tried on so many examples
# The relative tolerance on an example's outputs when only the other examples of its batch change.
# They usually repeat to the last bit, but a mixture of experts sorts the batch, and so rounds anew.
REPEATS_TO = 1e-5

# The refusals. Each takes the model's name.
FOR_TRAINING = (
    "To train such a model, return a Flax module or a ntklab.Stateful, and {} in its evaluation "
    "mode"
)
MIXES_EXAMPLES = (
    "{} mixes the examples of a batch, as batch statistics do, so it is not a function of one "
    "input. For the kernel of a whole batch, pass coupled=True. "
) + FOR_TRAINING.format("use running averages")
NEEDS_KEY = (
    "{} needs a random key to be applied, as dropout does, so it is not one fixed function. For a "
    "kernel, switch that off, or fix the key and pass coupled=True. "
) + FOR_TRAINING.format("draw nothing")
DRAWS_MASKS = (
    "{} draws random numbers by an example's place in the batch, as dropout does even with a fixed "
    "key, so it is not a function of one input. For the kernel of a whole batch, pass "
    "coupled=True. "
) + FOR_TRAINING.format("draw nothing")
NEEDS_WHOLE_BATCH = (
    "{} takes its whole batch, but not a part of it, as a function of one graph or of a sharded "
    "batch may not. For the kernel of a whole batch, pass coupled=True. On a part it said: {}"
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
    except Refusal:
        raise
    except Exception as error:
        for pattern, message in LIBRARY_ERRORS.items():
            if re.search(pattern, f"{type(error).__name__}: {error}"):
                raise Refusal(message.format(name)) from error
        raise


def check_real(name: str, output: Any) -> None:
    """Refuse outputs that are not real floats."""
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise Refusal(
            f"{name} gives outputs of type {output.dtype}, and ntklab differentiates only real "
            "floats; if they are complex, give the real and imaginary parts as two outputs"
        )


def _stand_in(array: Any, rng: np.random.Generator, signed: bool) -> Any:
    """Replace a traced `array` by typical values of its shape and type. Return any other as it is.

    The values are all positive unless `signed`, and scaled to keep the activations near 1.
    """
    if not is_traced(array):
        return array
    shape, dtype = array.shape, array.dtype
    if is_key(array):
        return jax.random.split(jax.random.key(0, impl=jax.random.key_impl(array)), shape)
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.zeros(shape, dtype)
    fan_in = math.prod(shape[:-1])
    if signed and len(shape) > 1:
        return np.asarray(rng.standard_normal(shape) / fan_in**0.5, dtype)
    return np.asarray(rng.uniform(0.5, 1.5, shape) / fan_in, dtype)


def _varied_array(x: Any, rng: np.random.Generator, signed: bool) -> Shaped[np.ndarray, "B ..."]:
    """TRIAL_BATCH made-up rows like those in x, which are all alike or are being traced.

    Floats that are not `signed` lie between 0 and 1, where most functions are defined.
    """
    shape, is_float = (TRIAL_BATCH, *x.shape[1:]), jnp.issubdtype(x.dtype, jnp.floating)
    if is_traced(x):
        drawn = rng.standard_normal(shape) if signed else rng.uniform(0.1, 0.9, shape)
        whole = rng.integers(0, 2, shape)
        whole.reshape(TRIAL_BATCH, -1)[:, : int(math.prod(shape) > TRIAL_BATCH)] = (
            1  # a mask must keep something
        )
        return (drawn if is_float else whole).astype(x.dtype)
    batch = np.resize(np.asarray(x)[:TRIAL_BATCH], shape)
    if is_float:
        return (np.where(batch == 0, 1, batch) * rng.uniform(0.1, 1, shape)).astype(x.dtype)
    return rng.choice(np.r_[0, 1, batch[0].ravel()], shape).astype(x.dtype)


def varied_batch(x: Inputs, rng: np.random.Generator, signed: bool) -> Inputs:
    """TRIAL_BATCH inputs like those in x. They differ, even if x has one or is being traced."""
    if not is_traced(x):
        batch = inputs.block(x, 0, TRIAL_BATCH)
        if any((array != array[0]).any() for array in jax.tree.leaves(batch)):
            return batch
    return jax.tree.map(lambda array: _varied_array(array, rng, signed), x)


def _nudged(array: Any, rng: np.random.Generator, signed: bool) -> Any:
    """`array`, or small numbers in its place if it is all zeros; positive unless `signed`."""
    if not jnp.issubdtype(array.dtype, jnp.floating) or np.any(np.asarray(array)):
        return array
    small = 0.1 * rng.standard_normal(array.shape)
    return np.asarray(small if signed else abs(small), array.dtype)


def why_coupled(
    name: str, f: Callable[[Any, Inputs], Array], weights: list[Array], x: Inputs
) -> str | None:
    """A message if an example's outputs depend on anything in its batch but itself; or None.

    They may depend on the other examples, on its place among them, or on their number. A function
    whose outputs are not finite is refused.

    Weights that are all zero get small values for this check, since they could hide the mixing.
    Inside `jax.jit`, `grad` or `vmap` the check runs during tracing, with random arrays in the
    place of the traced ones.
    """

    def together_and_last_alone(weights: list[Array], batch: Inputs) -> tuple[Array, Array]:
        return f(weights, batch), f(weights, inputs.take(batch, slice(-1, None)))

    try:
        closed_jaxpr = jax.make_jaxpr(together_and_last_alone)(
            weights, inputs.shapes(x, TRIAL_BATCH)
        )
    except Exception as error:
        return NEEDS_WHOLE_BATCH.format(name, error)
    rng, is_known = np.random.default_rng(0), not is_traced(closed_jaxpr.consts, weights, x)

    @brief_jit()
    def compiled(constants: list[Array], weights: list[Array], batch: Inputs) -> list[Array]:
        function = core.jaxpr_as_fun(core.ClosedJaxpr(closed_jaxpr.jaxpr, constants))
        return function(*weights, *jax.tree.leaves(batch))

    def run(*arguments: Any) -> list[np.ndarray]:
        with jax.core.eval_context():
            return [np.asarray(output, float) for output in compiled(*arguments)]

    if is_known:
        first, _ = run(closed_jaxpr.consts, weights, inputs.block(x, 0, TRIAL_BATCH))
        if not np.isfinite(first).all():
            raise Refusal(f"{name} gives outputs that are not finite, before any training")
    for signed in True, False:  # a function may take only positive numbers
        with jax.core.eval_context():
            constants = [_stand_in(array, rng, signed) for array in closed_jaxpr.consts]
            arrays = [_nudged(_stand_in(array, rng, signed), rng, signed) for array in weights]
            batch = varied_batch(x, rng, signed)
        together, alone = run(constants, arrays, batch)
        if np.isfinite(together).all():
            break
    else:
        raise Refusal(
            f"{name} is not finite at the trial values with which ntklab checks that it treats "
            "each example by itself; call this outside jax.jit, with two or more inputs"
        )
    if len(alone) != 1:
        return MIXES_EXAMPLES.format(name)
    rows, size = np.arange(TRIAL_BATCH), abs(together).max()
    among_others, _ = run(constants, arrays, inputs.take(batch, rows // 2 * 2))
    if not abs(among_others - together)[::2].max() <= REPEATS_TO * size:  # a NaN fails too
        return MIXES_EXAMPLES.format(name)
    # In another place or program, rounding may cost half the digits of the least precise floats.
    draws = uses(closed_jaxpr.jaxpr, "random_bits")
    allowed = min(coarsest_epsilon(closed_jaxpr.jaxpr), REPEATS_TO if draws else 1) ** 0.5 * size
    elsewhere, first_alone = run(constants, arrays, inputs.take(batch, rows[::-1]))
    if abs(np.r_[elsewhere[::-1], first_alone, alone] - together[[*rows, 0, -1]]).max() <= allowed:
        return None
    return (DRAWS_MASKS if draws else MIXES_EXAMPLES).format(name)


def _in_mode(mode: lax.GatherScatterMode, lookup: core.JaxprEqn) -> core.JaxprEqn:
    """A lookup in a table of floats, with another way to treat an index beyond the table.

    One that its author told to clip, or to fill in a value, stays. But `table[i]` for a single i
    clips without being told. It picks one row, and keeps that axis.
    """
    p, numbers = lookup.params, lookup.params["dimension_numbers"]
    sizes = zip(p["slice_sizes"], lookup.invars[0].aval.shape, strict=True)  # type: ignore[attr-defined]
    picks_a_row = all(part in (1, whole) for part, whole in sizes)
    if p["mode"] == lax.GatherScatterMode.CLIP:
        is_unguarded = picks_a_row and not numbers.collapsed_slice_dims
    else:
        is_unguarded = p["fill_value"] is None or np.isnan(p["fill_value"])
    if not (is_unguarded and jnp.issubdtype(lookup.outvars[0].aval.dtype, jnp.floating)):  # type: ignore[attr-defined]
        return lookup
    return lookup.replace(params=p | {"mode": mode, "fill_value": np.nan})


@brief_jit(lambda function, _, x: inputs.count(x) * function.layout.activations)
def _depends_on_clamping(function: Function, params: Params, x: Inputs) -> Bool[Array, "seeds P"]:
    """For each example, whether its outputs change if a row beyond a table is NaN."""

    def compute() -> Array:
        return function.for_each_seed(
            lambda params: function.at_points(partial(function.apply, params), x), params
        )

    modes = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP
    clamped, filled = (with_rewritten(compute, "gather", partial(_in_mode, mode)) for mode in modes)
    is_finite = jnp.isfinite(clamped)
    allowed = function.layout.epsilon**0.5 * jnp.max(abs(clamped), where=is_finite, initial=0)
    return (is_finite & ~(abs(filled - clamped) <= allowed)).any(axis=2)  # type: ignore[no-any-return]


def check_lookups(function: TracedFunction, params: Callable[[], Params], x: Inputs) -> None:
    """Refuse inputs that the function looks up beyond a table's end. JAX would take the last row.

    `params()` gives parameters on which to try that.
    """
    if not uses(function.forward.jaxpr, "gather"):
        return
    is_beyond = np.asarray(_depends_on_clamping(function, params(), x)).any(axis=0)
    if count := is_beyond.sum():
        raise Refusal(
            f"{function.name} looks up a row beyond the end of a table, for {count} of these "
            f"{is_beyond.size} examples, so different tokens would become one. Give the table a "
            'row for each token, or correct the tokens; if it is meant, use jnp.take(mode="clip")'
        )


def check_keeps_its_weights(
    function: TracedFunction, params: Params, x: Inputs, call: Callable[..., Any] | None = None
) -> None:
    """Refuse an NNX model that changes its weights in `call(model, x)`, which by default is f."""

    @brief_jit()
    def is_changed(params: Params, x: Inputs) -> dict[str, Array]:
        before = parameters.split(given := function.as_given(params), function.name)[1]
        with jax.numpy_rank_promotion("allow"):
            (call or function.f)(given, x)
        after = parameters.split(given, function.name)[1]
        arrays = zip(function.tree.layers, before, after, strict=False)
        return {str(layer): (abs(new - old) > 0).any() for layer, old, new in arrays if layer}

    changes = is_changed(params, x) if function.tree.graph else {}
    if changed := [layer for layer in changes if changes[layer]]:
        raise Refusal(
            f"{function.name} rewrites its own weights when it is called, as nnx.WeightNorm and "
            f"nnx.SpectralNorm do: {listed(changed, 4)}. Then they move without any descent. "
            "Normalize a copy that is not stored, as linen's layers of those names do"
        )
