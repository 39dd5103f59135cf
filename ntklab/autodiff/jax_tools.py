"""Small tools around JAX: dataclasses as arguments of jit, precision, and an axis of seeds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import field, fields
from functools import cache, partial
from itertools import compress
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.machine import host_memory
from ntklab.config.placement import NO_CPU

# These two have moved since JAX 0.7, and no version has them in both places.
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
_trace_state = (
    core if hasattr(core, "get_opaque_trace_state") else jax.core
).get_opaque_trace_state

NO_VMAP = (
    "jax.vmap cannot take this function ({}), so ntklab loops where it would batch. The result is "
    "the same, but it takes longer."
)

AnyArray = jax.Array | np.ndarray
Class = TypeVar("Class", bound=type)


def static(**options: Any) -> Any:
    """A dataclass field that is part of a compiled program, and not one of its arguments."""
    return field(metadata={"static": True}, **options)


def jit_argument(cls: Class) -> Class:
    """Let a dataclass be an argument of `jax.jit`. Its fields are traced, unless they are `static`.

    Unlike `jax.tree_util.register_dataclass`, this puts the class into the static part. Without
    that, JAX 0.10 takes two classes with the same fields for equal, and can run one's compiled
    program for the other.
    """
    fixed = [key.name for key in fields(cls) if key.metadata.get("static")]
    traced = [key.name for key in fields(cls) if key.name not in fixed]

    def flatten(value: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(value, n) for n in traced], (cls, *(getattr(value, n) for n in fixed))

    def unflatten(static_part: tuple[Any, ...], children: Any) -> Any:
        return cls(**dict(zip(traced + fixed, (*children, *static_part[1:]), strict=True)))

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def current_device() -> Any:
    """The device on which JAX would now place a new array."""
    chosen = jax.default_device.value
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


def total_memory() -> float:
    """The bytes that JAX may take on the current device, used or not; on a CPU, the host's."""
    return (current_device().memory_stats() or {}).get("bytes_limit") or host_memory()


def is_traced(*trees: Any) -> bool:
    """Whether any of these is being traced, by `jax.jit`, `grad` or `vmap`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_key(array: Any) -> bool:
    """Whether this array holds random keys."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_tracing() -> bool:
    """Whether this call is made under `jax.jit`, `grad` or `vmap`, whatever its arguments."""
    now = _trace_state()
    with jax.core.eval_context():
        return bool(now != _trace_state())


def full_precision() -> AbstractContextManager[Any]:
    """Run matrix products at the highest precision, whatever the user's default is."""
    return jax.default_matmul_precision("highest")


@contextmanager
def float64() -> Iterator[None]:
    """Compute in float64: on the current device, or on the host if that is a TPU."""
    device = current_device()
    if device.platform == "tpu":
        try:
            device = jax.local_devices(backend="cpu")[0]
        except RuntimeError:
            raise Refusal(NO_CPU) from None
    with enable_x64(True), jax.default_device(device), full_precision():
        yield


def algebra_on_device() -> bool:
    """Whether `by_seed` computes on the device. On a CPU, NumPy is as fast without compiling."""
    return bool(current_device().platform == "gpu")


def with_floats_in(dtype: Any, tree: Any) -> Any:
    """A tree of arrays, with all its floats in this dtype; or as they are, for None."""

    def cast(array: Any) -> Any:
        is_float = jax.dtypes.issubdtype(array.dtype, np.floating)
        return array.astype(dtype, copy=False) if dtype and is_float else array

    return jax.tree.map(cast, tree)


@cache
def _compiled(function: Callable[..., Any], axis: int, options: tuple[tuple[str, Any], ...]) -> Any:
    return jax.jit(jax.vmap(partial(function, **dict(options)), out_axes=axis))


def by_seed(function: Callable[..., Any], *stacked: Any, axis: int = 0, **options: Any) -> Any:
    """Call `function(*trees, **options)` for each seed along the leading axis of `stacked`.

    The function gives an array, and those are stacked along `axis`. On a GPU it is compiled, with
    float64 allowed, and the result stays there. Otherwise NumPy computes it. So the function may
    use only what NumPy's arrays and JAX's have in common.
    """
    if algebra_on_device():
        with float64():
            return _compiled(function, axis, tuple(options.items()))(*stacked)
    arrays, seeds = jax.tree.map(np.asarray, stacked), range(len(jax.tree.leaves(stacked)[0]))
    results = [function(*select_seed(arrays, seed), **options) for seed in seeds]
    return np.stack(results, axis) if results[1:] else np.expand_dims(results[0], axis)


def replaced(arrays: Iterable[Any], chosen: Iterable[bool], new: Iterable[Any]) -> list[Any]:
    """`arrays`, with the `new` ones in the places that are `chosen`. It undoes `compress`."""
    remaining, pairs = iter(new), zip(arrays, chosen, strict=True)
    return [next(remaining) if is_chosen else array for array, is_chosen in pairs]


def scaled_by(array: Any, factor: float) -> Any:
    """The product, or the same array if the factor is 1."""
    return array if factor == 1 else array * factor


def placed_like(array: jax.Array, values: jax.Array) -> jax.Array:
    """The `values` in the shape and the dtype of `array`, and sharded like it on any mesh."""
    return jax.numpy.zeros_like(array) + values.reshape(array.shape).astype(array.dtype)


def vmapped(function: Callable[[Any], Any], stacked: Any) -> Any:
    """`jax.vmap(function)(stacked)`; or a loop, if it has an operation that vmap lacks."""
    try:
        return jax.vmap(function)(stacked)
    except Exception as error:  # any that has another cause is raised again by the loop
        results = jax.lax.map(function, stacked)
        checks.warn(NO_VMAP.format(str(error).partition("\n")[0][:200]))
        return results


def select_seed(stacked: Any, seed: int) -> Any:
    """One seed's part of a tree whose arrays have a leading axis of seeds."""
    return jax.tree.map(lambda leaf: leaf[seed], stacked)


def over_seeds(function: Callable[..., Any], *stacked: Any) -> Any:
    """`jax.vmap(function)(*stacked)`, where an array with a leading axis of 1 serves every seed.

    A single seed goes without vmap, which compiles worse.
    """
    leaves, structure = jax.tree.flatten(stacked)
    differs = [len(leaf) > 1 for leaf in leaves]
    shared = [leaf if len(leaf) > 1 else leaf[0] for leaf in leaves]

    def of_seed(own: list[Any]) -> Any:
        return function(*jax.tree.unflatten(structure, replaced(shared, differs, own)))

    if any(differs):
        return vmapped(of_seed, list(compress(leaves, differs)))
    return jax.tree.map(lambda leaf: leaf[None], of_seed([]))
