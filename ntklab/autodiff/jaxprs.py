"""Small tools for reading and rewriting jaxprs, JAX's record of a function's operations."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

# Operations that at most reorder an array's entries if they keep its size, as a sum over an axis of
# length 1 does. So they change no inner product between two gradients.
REORDERING = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "rev", "copy"}
PRODUCTS = ("dot_general", "conv_general_dilated")  # the operations that multiply and sum


def dependents(jaxpr: core.Jaxpr, sources: Iterable[Any]) -> Callable[[Any], bool]:
    """A test of whether a variable of the jaxpr is computed from any of the `sources`."""
    found = set(sources)

    def depends(variable: Any) -> bool:
        return isinstance(variable, core.Var) and variable in found

    for eqn in jaxpr.eqns:
        if any(map(depends, eqn.invars)):
            found.update(eqn.outvars)
    return depends


def called_by(*eqns: core.JaxprEqn) -> list[core.Jaxpr]:
    """The jaxprs that these operations call, such as a loop's body or a condition's branches."""
    values = [value for eqn in eqns for value in eqn.params.values()]
    parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    bare = [part.jaxpr if isinstance(part, core.ClosedJaxpr) else part for part in parts]
    return [part for part in bare if isinstance(part, core.Jaxpr)]


def uses(jaxpr: core.Jaxpr, *primitives: str) -> bool:
    """Whether a jaxpr, or one that it calls, has an operation of one of these names."""
    here = any(eqn.primitive.name in primitives for eqn in jaxpr.eqns)
    return here or any(uses(inner, *primitives) for inner in called_by(*jaxpr.eqns))


def without_jit(closed_jaxpr: core.ClosedJaxpr) -> AbstractContextManager[None]:
    """A context in which tracing this jaxpr again shows the insides of nested functions.

    It does nothing if the jaxpr has a loop, which would be unrolled.
    """
    return jax.disable_jit(not uses(closed_jaxpr.jaxpr, "scan", "while"))


def cut_short(closed_jaxpr: core.ClosedJaxpr, ends: list[Any]) -> Callable[..., list[Array]]:
    """A function of the jaxpr's flat arguments, which gives these of its variables."""
    debug_info = closed_jaxpr.jaxpr.debug_info._replace(result_paths=None)
    shortened = closed_jaxpr.jaxpr.replace(outvars=ends, debug_info=debug_info)
    return core.jaxpr_as_fun(core.ClosedJaxpr(shortened, closed_jaxpr.consts))


def with_rewritten(
    compute: Callable[[], Any], primitive: str, rewrite: Callable[[core.JaxprEqn], core.JaxprEqn]
) -> Any:
    """The result of `compute()`, with each operation of this name rewritten, in loops too.

    Call it while tracing, and outside any differentiation.
    """

    def rewritten(part: Any) -> Any:
        if isinstance(part, core.Jaxpr):
            eqns = [
                rewrite(eqn)
                if eqn.primitive.name == primitive
                else eqn.replace(params={name: rewritten(v) for name, v in eqn.params.items()})
                for eqn in part.eqns
            ]
            return part.replace(eqns=eqns)
        if isinstance(part, core.ClosedJaxpr):
            return core.ClosedJaxpr(rewritten(part.jaxpr), part.consts)
        return tuple(map(rewritten, part)) if type(part) is tuple else part

    closed_jaxpr, shapes = jax.make_jaxpr(lambda: compute(), return_shape=True)()
    return jax.tree.unflatten(
        jax.tree.structure(shapes), core.jaxpr_as_fun(rewritten(closed_jaxpr))()
    )


def coarsest_epsilon(jaxpr: core.Jaxpr) -> float:
    """The machine epsilon of the least precise floats that a jaxpr computes."""
    types = {getattr(v.aval, "dtype", bool) for eqn in jaxpr.eqns for v in eqn.outvars}
    here = [float(jnp.finfo(dtype).eps) for dtype in types if jnp.issubdtype(dtype, jnp.floating)]
    return max([np.finfo(float).eps.item(), *here, *map(coarsest_epsilon, called_by(*jaxpr.eqns))])


def largest_array(jaxpr: core.Jaxpr) -> int:
    """The size of the largest array that a jaxpr makes."""
    sizes = [math.prod(v.aval.shape) for eqn in jaxpr.eqns for v in eqn.outvars]  # type: ignore[attr-defined]
    return max([1, *sizes, *map(largest_array, called_by(*jaxpr.eqns))])


def inlined(closed_jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The jaxpr, with each call of a jitted function replaced by that function's operations.

    It serves where `without_jit` cannot. A function that has constants of its own stays a call.
    """
    eqns: list[core.JaxprEqn] = []

    def spliced(jaxpr: core.Jaxpr, known: dict[Any, Any]) -> list[Any]:
        def outer(variables: Any) -> list[Any]:
            return [known.get(v, v) if isinstance(v, core.Var) else v for v in variables]

        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "jit" and not called_by(eqn)[0].constvars:
                (inner,) = called_by(eqn)
                results = spliced(inner, dict(zip(inner.invars, outer(eqn.invars), strict=True)))
            else:  # new variables, since one function may be called twice
                results = [core.Var(variable.aval) for variable in eqn.outvars]
                eqns.append(eqn.replace(invars=outer(eqn.invars), outvars=results))
            known |= zip(eqn.outvars, results, strict=True)
        return outer(jaxpr.outvars)

    results = spliced(closed_jaxpr.jaxpr, {})
    return core.ClosedJaxpr(
        closed_jaxpr.jaxpr.replace(eqns=eqns, outvars=results), closed_jaxpr.consts
    )
