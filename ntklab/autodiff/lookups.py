"""Find the gradient of a table, such as an embedding, as the rows that were looked up in it.

In a backward pass that gradient is a `scatter-add` of one row δ_s for each token s, into zeros as
large as the table. The tokens and the rows δ_s are all that the kernel needs.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jaxtyping import Float, Int

Producers = Mapping[Any, core.JaxprEqn]
"""For each variable of a jaxpr, the operation that computes it."""


def producer_of(variable: Any, producers: Producers) -> core.JaxprEqn | None:
    """The operation that computes a variable; None for an argument or a constant."""
    return producers.get(variable) if isinstance(variable, core.Var) else None


def is_zeros(variable: Any, producers: Producers) -> bool:
    """Whether a variable is a constant zero, in any shape."""
    if isinstance(variable, core.Literal):
        return not np.any(variable.val)
    eqn = producers.get(variable)
    is_copy = eqn is not None and eqn.primitive.name in ("broadcast_in_dim", "convert_element_type")
    return is_copy and is_zeros(eqn.invars[0], producers)  # type: ignore[union-attr]


def _row_form(scatter: core.JaxprEqn) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The table's axes that a token picks along, and the shape of the part that it picks.

    It is None unless any two tokens pick identical or disjoint parts, as with whole rows.
    """
    numbers, (table, _, updates) = scatter.params["dimension_numbers"], scatter.invars
    windows = iter(updates.aval.shape[axis] for axis in numbers.update_window_dims)  # type: ignore[attr-defined]
    if numbers.operand_batching_dims:
        return None
    whole, inserted = table.aval.shape, numbers.inserted_window_dims  # type: ignore[attr-defined]
    part = tuple(1 if axis in inserted else next(windows) for axis in range(len(whole)))
    picked = tuple(numbers.scatter_dims_to_operand_dims)
    are_apart = picked and all(part[axis] in (1, whole[axis]) for axis in picked)
    return (picked, part) if are_apart else None


def scatters_of(gradient: Any, producers: Producers) -> list[core.JaxprEqn] | None:
    """The scatters whose sum is this gradient, one for each use of the table.

    It is None if the array is used in any other way too, as an embedding that is tied to the
    readout is.
    """
    if is_zeros(gradient, producers):
        return []
    if (eqn := producer_of(gradient, producers)) is None:
        return None
    if eqn.primitive.name == "add_any":
        parts = [scatters_of(term, producers) for term in eqn.invars]
    elif eqn.primitive.name == "scatter-add" and _row_form(eqn):
        parts = [scatters_of(eqn.invars[0], producers), [eqn]]
    else:
        return None
    scatters = [scatter for part in parts for scatter in part or ()]
    return scatters if None not in parts and len(set(map(_row_form, scatters))) <= 1 else None


def token_count(scatter: core.JaxprEqn) -> int:
    """How many rows a scatter adds."""
    return math.prod(scatter.invars[1].aval.shape[:-1])  # type: ignore[attr-defined]


def looked_up(
    scatter: core.JaxprEqn, indices: Array, updates: Array
) -> tuple[Int[Array, "places 1"], Float[Array, "places columns"]]:
    """The number of each row that a scatter adds to, and what it adds, from its two operands."""
    numbers, table = scatter.params["dimension_numbers"], scatter.invars[0].aval.shape  # type: ignore[attr-defined]
    picked, part = _row_form(scatter)  # type: ignore[misc]
    sizes = tuple(table[axis] - part[axis] + 1 for axis in picked)  # where a part can start
    window, count = numbers.update_window_dims, token_count(scatter)
    rows = jnp.moveaxis(updates, window, range(-len(window), 0)).reshape(count, -1)
    indices = indices.reshape(count, -1).astype(jnp.int32)
    if scatter.params["mode"] != lax.GatherScatterMode.CLIP:  # a row beyond the table is dropped
        is_inside = ((indices >= 0) & (indices < np.array([sizes]))).all(axis=1, keepdims=True)
        rows = jnp.where(is_inside, rows, 0)
    return jnp.ravel_multi_index(tuple(indices.T), sizes, mode="clip")[:, None], rows
