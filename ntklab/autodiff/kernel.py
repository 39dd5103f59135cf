"""The empirical NTK of a function: from its factored gradients, or else column by column.

The weights are given as `start`, which is w₀, and `change`, which is w - w₀ or None for no change.
They may have a leading axis of seeds. The results of compiled programs always have one.

A `Function` wraps f(params, x). Its *factors* are the pairs (u, v) that give each array's gradient
as Σ u ⊗ v, such as a layer's input and the derivative of f in that layer's output. It is *coupled*
if an example's outputs depend on the rest of its batch; then it has no factors. `quick_jit` and
`brief_jit` are `jax.jit` with less effort spent on compiling.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ntklab.autodiff import inputs, jax_tools
from ntklab.autodiff.blocks import blocks_of, mirrored
from ntklab.autodiff.compiling import brief_jit, quick_jit
from ntklab.autodiff.convolutions import with_fast_convolutions
from ntklab.autodiff.factors import Factor, kernel_of_factors, most_rows
from ntklab.autodiff.function import Function, Params, Weights, add_change, trained_part
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import linearized, unit_like
from ntklab.autodiff.jax_tools import with_floats_in
from ntklab.autodiff.products import numbers_of_pass
from ntklab.autodiff.tangent import TangentKernel

Kernel = Float[Any, "P1 P2"] | Float[Any, "P1 P2 C C"]
"""The mean over the outputs; or, if it is `full`, K[p, q, i, j] = ∇f_i(x_p) · ∇f_j(x'_q)."""


def _coupled(function: Function, params: Params, x1: Inputs, x2: Inputs, full: bool) -> Kernel:
    """J₁ J₂ᵀ for the Jacobians on two batches, in which any output may depend on any example.

    A column is one backward and one forward pass, and no Jacobian is stored.
    """

    def outputs(x: Inputs, weights: Weights) -> Array:
        values = function.at_points(lambda batch: function.of_weights(params, batch)(weights), x)
        return function.projected(values)

    weights = trained_part(function.layout, params)
    _, push_forward = linearized(partial(outputs, x1), weights)
    values, pull_back = jax.vjp(partial(outputs, x2), weights)

    def column(index: Array) -> Array:
        entries = push_forward(*pull_back(unit_like(values, index)))
        return entries if full else entries[:, index % values.shape[1]]

    columns = with_fast_convolutions(lambda: lax.map(column, jnp.arange(math.prod(values.shape))))
    columns = columns.reshape(*values.shape, *columns.shape[1:])
    return (
        columns.transpose(2, 0, 3, 1) if full else columns.sum(axis=1).T / function.layout.outputs
    )


def traced_kernel(
    function: Function,
    params: Params,
    x1: Inputs,
    x2: Inputs | None,
    full: bool,
    dtype: Any = None,
    may_split: bool = False,
) -> Kernel:
    """The kernel of one network in one block, as a part of a program that is being traced.

    `x2` is None for the kernel of `x1` with itself. `dtype` is that in which the factors are
    multiplied, if not their own. `may_split` is as for `kernel_of_factors`.
    """
    if function.is_coupled:
        return _coupled(function, params, x1, x1 if x2 is None else x2, full)
    left = with_floats_in(dtype, function.factors(params, x1, full))
    right = None if x2 is None else with_floats_in(dtype, function.factors(params, x2, full))
    return kernel_of_factors(left, right, function.layout.outputs, full, may_split)


@partial(quick_jit, static_argnames="full")
def _in_one_program(
    function: Function, start: Params, change: Weights, x1: Inputs, x2: Inputs, full: bool
) -> Array:
    def of_seed(start: Params, change: Weights) -> Array:
        return traced_kernel(function, add_change(start, change), x1, x2, full)

    return function.for_each_seed(of_seed, start, change)


def _factors(
    function: Function, start: Params, change: Weights, x: Inputs, full: bool
) -> list[Factor]:
    def of_seed(start: Params, change: Weights) -> list[Factor]:
        return function.factors(add_change(start, change), x, full)

    return function.for_each_seed(of_seed, start, change)


_factors_of_block = brief_jit(numbers_of_pass, static_argnames="full")(_factors)
_factors_of_chunk = quick_jit(_factors, static_argnames="full")  # it is called hundreds of times


def _joined(numpy: Any, parts: list[Any], count: int) -> Any:
    return jax.tree.map(lambda *arrays: numpy.concatenate(arrays, axis=1)[:, :count], *parts)


_joined_on_device = jax.jit(partial(_joined, jnp), static_argnums=1)


def in_chunks(compute: Callable[[Inputs], Any], chunk: int, x: Inputs) -> Any:
    """Call a function on x in batches of exactly `chunk` examples, and join the results.

    So one compiled program serves any number of examples. The function gives a tree of arrays with
    the axes (seeds, examples, ...). On a GPU they stay there.
    """
    count, block = inputs.count(x), blocks_of(x, chunk)
    join = _joined_on_device if jax_tools.algebra_on_device() else partial(_joined, np)
    return join([compute(block(first)) for first in range(0, count, chunk)], count)


def tangent_kernel(
    function: Function, start: Params, change: Weights, full: bool, chunk: int | None = None
) -> TangentKernel:
    """The kernel of each seed, to be computed in blocks. The function must not be coupled.

    With `chunk`, gradients are taken `in_chunks` of that size. That suits kernels of many sizes.
    """
    outputs = function.layout.outputs
    seeds = len(jax.tree.leaves(start)[0]) if function.has_seeds(start) else 1
    full = full and outputs > 1
    shapes = function.factor_shapes(full)
    program = _factors_of_chunk if chunk else _factors_of_block
    factors_at = partial(program, function, start, change, full=full)
    if chunk:
        factors_at = partial(in_chunks, factors_at, min(chunk, most_rows(shapes, full)))
    # No small differences are taken of a `full` kernel, so the network's dtype will do for it.
    return TangentKernel(factors_at, shapes, outputs, full, None if full else np.float64, seeds)


def kernel_on(
    function: Function,
    start: Params,
    change: Weights,
    x1: Inputs,
    x2: Inputs | None = None,
    full: bool = False,
    **how: Any,
) -> Float[np.ndarray, "seeds P1 P2 ..."]:
    """The `Kernel` of each seed, in float64. `how` replaces attributes of its `TangentKernel`."""
    if function.is_coupled:
        kernel = np.array(_in_one_program(function, start, change, x1, x2, full=full), float)
        return kernel if x2 is not None else np.stack([(k + mirrored(k)) / 2 for k in kernel])
    tangent = replace(tangent_kernel(function, start, change, full), **how)
    kernel = tangent.matrix(x1, x1 if x2 is None else x2)
    return kernel.swapaxes(2, 3) if full else kernel[:, :, 0, :, 0]
