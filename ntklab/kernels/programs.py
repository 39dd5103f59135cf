"""Small tools for reading the programs that JAX traces."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

# Operations that, if they keep an array's size, at most reorder it, which changes no inner product.
REORDERING = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "rev", "copy"}


def called_by(*eqns: core.JaxprEqn) -> list[core.Jaxpr]:
    """The programs that these operations call, such as a loop's body or a condition's branches."""
    values = [value for eqn in eqns for value in eqn.params.values()]
    parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    opened = [part.jaxpr if isinstance(part, core.ClosedJaxpr) else part for part in parts]
    return [part for part in opened if isinstance(part, core.Jaxpr)]


def uses(jaxpr: core.Jaxpr, *primitives: str) -> bool:
    """Whether a program, or one that it calls, has an operation of one of these names."""
    here = any(eqn.primitive.name in primitives for eqn in jaxpr.eqns)
    return here or any(uses(inner, *primitives) for inner in called_by(*jaxpr.eqns))


def without_jit(program: core.ClosedJaxpr) -> AbstractContextManager[None]:
    """A context in which tracing this program again shows the insides of nested functions.

    It does nothing if the program has a loop, which would be unrolled.
    """
    return jax.disable_jit(not uses(program.jaxpr, "scan", "while"))


def cut_short(program: core.ClosedJaxpr, ends: list[Any]) -> Callable[..., list[Array]]:
    """A function of the program's flat arguments, which gives these of its variables."""
    debug_info = program.jaxpr.debug_info._replace(result_paths=None)
    shortened = program.jaxpr.replace(outvars=ends, debug_info=debug_info)
    return core.jaxpr_as_fun(core.ClosedJaxpr(shortened, program.consts))


def coarsest_epsilon(jaxpr: core.Jaxpr) -> float:
    """The machine epsilon of the least precise floats that a program computes."""
    types = {getattr(v.aval, "dtype", bool) for eqn in jaxpr.eqns for v in eqn.outvars}
    here = [float(jnp.finfo(dtype).eps) for dtype in types if jnp.issubdtype(dtype, jnp.floating)]
    return max([np.finfo(float).eps.item(), *here, *map(coarsest_epsilon, called_by(*jaxpr.eqns))])


def largest_array(jaxpr: core.Jaxpr) -> int:
    """The size of the largest array that a program makes."""
    sizes = [math.prod(v.aval.shape) for eqn in jaxpr.eqns for v in eqn.outvars]  # type: ignore[attr-defined]
    return max([1, *sizes, *map(largest_array, called_by(*jaxpr.eqns))])
