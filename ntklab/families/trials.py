"""Try a model on a few examples, and refuse it if what it computes rules out a kernel."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import Float, Shaped

from ntklab.autodiff import inputs
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import is_key, is_traced
from ntklab.autodiff.jaxprs import REORDERING, coarsest_epsilon, cut_short, traced_open, uses
from ntklab.checks import Refusal
from ntklab.families.vetting import AS_IS, DRAWS_MASKS, MIXES_EXAMPLES

TRIAL_BATCH = 8  # a model is tried on so many examples
# Operations that only pick or move the entries of their first operand, and those that round them.
MOVING = {*REORDERING - {"reduce_sum"}, "slice", "dynamic_slice", "gather", "split", "unstack"}
ROUNDING = {"round", "floor", "ceil"}


def check_casts_only_whole_numbers(
    name: str, f: Callable[[Any, Array], Array], weights: list[Array], x: Float[Any, "P ..."]
) -> None:
    """Refuse a model that casts inputs to whole numbers, if they are not, as after scaling."""
    program = traced_open(f, weights, x)
    origins, cast = {program.jaxpr.invars[-1]: program.jaxpr.invars[-1]}, []
    for eqn in program.jaxpr.eqns:
        given, operation = eqn.invars[0] if eqn.invars else None, eqn.primitive.name
        if not (isinstance(given, core.Var) and given in origins):
            continue
        is_cast = operation == "convert_element_type"
        if is_cast and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer):  # type: ignore[attr-defined]
            cast.append(origins[given])
        elif is_cast or operation in ROUNDING:
            origins[eqn.outvars[0]] = origins[given]
        elif operation in MOVING:
            origins |= {variable: variable for variable in eqn.outvars}
    if cast and any(
        np.any(values % 1) for values in jax.jit(cut_short(program, cast))(*weights, x)
    ):
        raise Refusal(
            f"{name} casts its inputs to whole numbers, but they are not whole, perhaps because "
            f"ntklab has standardized them, so different tokens would become one; {AS_IS}"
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


def mixes_examples(f: Callable[[Any, Inputs], Array], weights: list[Array], x: Inputs) -> bool:
    """Whether the first example's output changes, beyond rounding, with the others in its batch."""
    rng = np.random.default_rng(0)
    weights, batch = [_nudged(array, rng, True) for array in weights], varied_batch(x, rng, True)
    run, copies = brief_jit()(f), inputs.take(batch, np.zeros(TRIAL_BATCH, int))
    among_others, among_copies = (np.asarray(run(weights, each)) for each in (batch, copies))
    return not abs(among_others - among_copies)[0].max() <= 1e-5 * abs(among_others).max()


def why_coupled(
    name: str, f: Callable[[Any, Inputs], Array], weights: list[Array], x: Inputs
) -> str | None:
    """A message if an example's output is not the same alone as among others; otherwise None.

    A function whose outputs are not finite is refused.
    Weights that are all zero get small values for this check, since they could hide the mixing.
    Inside `jax.jit`, `grad` or `vmap` the check runs during tracing, with random arrays in the
    place of the traced ones.
    """

    def together_and_alone(weights: list[Array], batch: Inputs) -> tuple[Array, Array]:
        alone = jax.vmap(lambda one: f(weights, inputs.take(one, None))[0])
        return f(weights, batch), alone(batch)

    rng = np.random.default_rng(0)
    with jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(together_and_alone)(weights, inputs.shapes(x, TRIAL_BATCH))
    is_known = not is_traced(program.consts, weights, x)

    @brief_jit()
    def run(constants: list[Array], weights: list[Array], batch: Inputs) -> list[Array]:
        function = core.jaxpr_as_fun(core.ClosedJaxpr(program.jaxpr, constants))
        return function(*weights, *jax.tree.leaves(batch))

    with jax.core.eval_context():
        if is_known:
            first, _ = run(program.consts, weights, inputs.block(x, 0, TRIAL_BATCH))
            if not np.isfinite(first).all():
                raise Refusal(f"{name} gives outputs that are not finite, before any training")
        for signed in True, False:  # a function may take only positive numbers
            constants = [_stand_in(array, rng, signed) for array in program.consts]
            arrays = [_stand_in(array, rng, signed) for array in weights]
            arrays = [_nudged(array, rng, signed) for array in arrays]
            outputs = run(constants, arrays, varied_batch(x, rng, signed))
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
    if abs(alone - together).max() <= allowed:
        return None
    return (DRAWS_MASKS if uses(program.jaxpr, "random_bits") else MIXES_EXAMPLES).format(name)


def check_examples_independent(
    name: str, f: Callable[[Any, Inputs], Array], weights: list[Array], x: Inputs
) -> None:
    """Refuse `f` unless each example's output is finite, and the same alone as among others."""
    if message := why_coupled(name, f, weights, x):
        raise Refusal(message)
