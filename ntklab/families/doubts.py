"""Two mistakes that shapes cannot show, and that rescaling cannot mend. Programs do show them."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ntklab.families.growth import Growth
from ntklab.families.trials import varied_batch
from ntklab.kernels.compiling import brief_jit
from ntklab.kernels.jax_tools import is_key
from ntklab.kernels.programs import PRODUCTS, REORDERING, cut_short, dependents
from ntklab.kernels.sites import Sites, sites_of
from ntklab.kernels.tracing import summed_terms
from ntklab.notes import Note, warning

WIDER = 4  # the programs are compared at the base width, and at so many times that
# The operations that are linear in all their floats together, and those that are in each alone.
LINEAR = {
    *REORDERING,
    *("add", "add_any", "sub", "neg", "convert_element_type", "select_n", "concatenate", "pad"),
    *("slice", "dynamic_slice", "gather", "split", "stack", "unstack", "cumsum"),
    *("reduce_window_sum", "sharding_constraint", "copy_p", "name"),
}
BILINEAR = {"mul", "div", *PRODUCTS}
MASKED = 1e3  # attention scores beyond this size stand for masked positions

NONLINEAR = (
    "The output is not linear in the readout {layer}: a nonlinearity ({operation}) follows it, so "
    "the factor on the output comes too late. Return the logits, and leave any softmax or tanh to "
    "the loss."
)
ATTENTION = (
    "The heads of the attention after {layer} grow with the width, and their scores are not "
    "divided by the head's size d, as muP needs: √d is too little. Add more heads of one size, or "
    "scale the scores by 1/d."
)


def _first_nonlinear(jaxpr: core.Jaxpr, source: Any) -> tuple[core.JaxprEqn, Any] | None:
    """The first operation that is not linear in the variable `source`, with its operand."""
    linear = {source}
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if not (used := [v for v in eqn.invars if isinstance(v, core.Var) and v in linear]):
            continue
        is_divisor = name == "div" and used[-1] is eqn.invars[1]
        if not (name in LINEAR or (name in BILINEAR and len(used) == 1 and not is_divisor)):
            return eqn, used[0]
        linear.update(eqn.outvars)
    return None


def _name_of(eqn: core.JaxprEqn) -> str:
    """What a user would call a nonlinear operation."""
    names = {"reduce_max": "softmax", "logistic": "sigmoid", "custom_jvp_call": "such as relu"}
    return names.get(eqn.primitive.name, eqn.primitive.name)


def _wide_sums(narrow: Sites, wide: Sites) -> Iterator[tuple[core.JaxprEqn, core.JaxprEqn]]:
    """Each product whose sum has more terms in the wider network, as it stands in both programs."""
    products = [
        [eqn for eqn in sites.program.jaxpr.eqns if eqn.primitive.name in PRODUCTS]
        for sites in (narrow, wide)
    ]
    if len(products[0]) == len(products[1]):  # not so if the model loops over more heads
        pairs = zip(*products, strict=True)
        yield from ((one, two) for one, two in pairs if summed_terms(two) > summed_terms(one))


def _typical_scores(growth: Growth, width: int, sites: Sites, scores: list[Any]) -> np.ndarray:
    """The median size of each of these variables, at random weights that follow the rule."""
    rng, (_, tree, shapes) = np.random.default_rng(0), growth.traced(width)

    def typical(path: str, array: Any) -> Any:
        if is_key(array):
            return jax.random.split(jax.random.key(0), array.shape)
        if array.ndim < 2 or not (axes := growth.axes.get(path)):
            return np.ones(array.shape, array.dtype)
        size = 0.1 if axes == 1 else width**-0.5
        return (size * rng.standard_normal(array.shape)).astype(array.dtype)

    arrays = list(map(typical, tree.paths, shapes))
    x = jax.tree.map(lambda array: array[:2], varied_batch(growth.x, rng, True))
    values = brief_jit()(cut_short(sites.program, scores))(*arrays, *jax.tree.leaves(x))
    sizes = (abs(np.asarray(value, float)) for value in values)
    return np.array([np.median(np.r_[size[(size > 0) & (size < MASKED)], 0]) for size in sizes])


def _on_attention(growth: Growth, narrow: Sites, wide: Sites, names: dict[int, str]) -> list[Note]:
    """A warning if the scores of a softmax are sums over a head that grows, and are too large.

    Divided by the head's size, the initial scores fall as width^-½. Divided by its root, they do
    not fall, and then training makes them grow.
    """
    of_weights = {id(eqn) for eqn, _ in narrow.products}
    found: list[tuple[Any, Any]] = []
    for pair in (pair for pair in _wide_sums(narrow, wide) if id(pair[0]) not in of_weights):
        ends: list[Any] = [
            _first_nonlinear(sites.program.jaxpr, eqn.outvars[0])
            for sites, eqn in zip((narrow, wide), pair, strict=True)
        ]
        if all(ends) and ends[0][0].primitive.name in ("reduce_max", "exp", "custom_jvp_call"):
            found.append((ends[0][1], ends[1][1]))
    if not found:
        return []
    at_base, at_wider = (
        _typical_scores(growth, factor * growth.base, sites, list(scores))
        for factor, sites, scores in zip(
            (1, WIDER), (narrow, wide), zip(*found, strict=True), strict=True
        )
    )
    for (scores, _), is_large in zip(found, at_wider > at_base * WIDER**-0.25, strict=True):
        before = [
            w for eqn, w in narrow.products if dependents(narrow.program.jaxpr, eqn.outvars)(scores)
        ]
        if is_large and before:
            return [warning("attention_grows", ATTENTION, layer=names[before[-1]])]
    return []


def doubts_on(growth: Growth, learns_features: bool, weights_in: str | None) -> list[Note]:
    """Warnings on a nonlinearity after the readout; and for muP, on attention whose heads grow."""
    both, x = [], growth.x
    for width in growth.base, WIDER * growth.base:
        apply, tree, arrays = growth.traced(width)
        both.append(sites_of(apply, arrays, x, tree.is_weight))
    narrow, wide = both
    numbers = [index for index, is_weight in enumerate(tree.is_weight) if is_weight]
    names = dict(zip(numbers, tree.weight_names(weights_in), strict=True))
    notes = _on_attention(growth, narrow, wide, names) if learns_features else []
    sums = {id(eqn) for eqn, _ in _wide_sums(narrow, wide)}
    for eqn, weight in [pair for pair in narrow.products if id(pair[0]) in sums][-1:]:
        is_readout = growth.axes[tree.paths[weight]] == 1
        if is_readout and (end := _first_nonlinear(narrow.program.jaxpr, eqn.outvars[0])):
            values = {"layer": names[weight], "operation": _name_of(end[0])}
            notes.append(warning("nonlinear_output", NONLINEAR, **values))
    return notes
