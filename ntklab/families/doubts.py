"""Mistakes that shapes cannot show, and that rescaling cannot mend. Programs do show them."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ntklab.autodiff import inputs
from ntklab.autodiff.backward import summed_terms
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.jaxprs import PRODUCTS, REORDERING, cut_short, dependents
from ntklab.autodiff.lookups import is_zeros
from ntklab.autodiff.sites import Sites, sites_of
from ntklab.autodiff.trials import varied_batch
from ntklab.families.growth import Growth
from ntklab.notes import Note, warning

WIDER = 4  # the programs are compared at the base width, and at so many times that
# The operations that are linear in all their floats together, and those that are in each alone.
LINEAR = {
    *REORDERING,
    *("add", "add_any", "sub", "neg", "convert_element_type", "select_n", "concatenate", "pad"),
    *("slice", "dynamic_slice", "gather", "split", "stack", "unstack", "cumsum"),
    *("reduce_window_sum", "sharding_constraint", "stop_gradient", "name"),
}
# A positive factor on their operands is one on their result, so the output's may follow them.
HOMOGENEOUS = {"max", "min", "abs", "reduce_max", "reduce_min", "reduce_window_max"}
BILINEAR = {"mul", "div", *PRODUCTS}

NONLINEAR = (
    "The output is not linear in the readout {layer}: a nonlinearity ({operation}) follows it, so "
    "the factor on the output comes too late. Return the logits, and leave any softmax or tanh to "
    "the loss."
)
ADDED = (
    "A term without weights, such as the input or a constant, is added after the readout {layer}, "
    "and the factor on the output shrinks it too. Take that term from the labels instead."
)
ATTENTION = (
    "The heads of the attention after {layer} grow with the width, and their scores are not "
    "divided by the head's size d, as muP needs: √d is too little. Add more heads of one size, or "
    "scale the scores by 1/d."
)


def _downstream(
    jaxpr: core.Jaxpr, source: Any, also: Collection[str] = ()
) -> Iterator[tuple[core.JaxprEqn, list[Any], bool]]:
    """Follow a variable through the operations that are linear in it, or are named in `also`.

    Yields each operation that is reached, the operands that were, and whether it is passed.
    """
    reached = {source}
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if used := [v for v in eqn.invars if isinstance(v, core.Var) and v in reached]:
            is_divisor = name == "div" and used[-1] is eqn.invars[1]
            is_product = name in BILINEAR and len(used) == 1 and not is_divisor
            if is_passed := name in LINEAR or name in also or is_product:
                reached.update(eqn.outvars)
            yield eqn, used, is_passed


def _wide_sums(narrow: Sites, wide: Sites) -> Iterator[tuple[core.JaxprEqn, core.JaxprEqn]]:
    """Each product whose sum has more terms in the wider network, as it stands in both programs."""
    products = [
        [eqn for eqn in sites.program.jaxpr.eqns if eqn.primitive.name in PRODUCTS]
        for sites in (narrow, wide)
    ]
    if len(products[0]) == len(products[1]):  # not so if the model loops over more heads
        pairs = zip(*products, strict=True)
        yield from ((one, two) for one, two in pairs if summed_terms(two) > summed_terms(one))


def _score_size(growth: Growth, width: int, sites: Sites, product: core.JaxprEqn) -> float:
    """How large a softmax's scores start, if they come from this product q · k; otherwise NaN.

    That is √d times the sizes of q and k and any later factor. Unlike the few scores of a trial,
    those hardly depend on the draw.
    """
    jaxpr, (dot,) = sites.program.jaxpr, product.outvars
    ends = ((eqn, used[0]) for eqn, used, is_passed in _downstream(jaxpr, dot) if not is_passed)
    end, scores = next(ends, (product, dot))
    if end.primitive.name not in ("reduce_max", "exp") or scores.aval.size != dot.aval.size:  # type: ignore[attr-defined, union-attr]
        return np.nan
    x = inputs.first(varied_batch(growth.x, np.random.default_rng(0), True), 2)
    run = brief_jit()(cut_short(sites.program, [*product.invars, dot, scores]))
    one, two = (
        [np.ravel(a).astype(float) for a in run(*growth.typical(width, seed), *jax.tree.leaves(x))]
        for seed in (0, 1)
    )
    with np.errstate(all="ignore"):  # a mask, or a bias by position, cancels between two draws
        factors = abs((one[3] - two[3]) / (one[2] - two[2]))
    if not len(factors := factors[np.isfinite(factors) & (factors > 0)]):
        return np.nan
    squares = [np.mean(np.r_[one[side], two[side]] ** 2) for side in (0, 1)]
    return float(np.median(factors) * np.sqrt(summed_terms(product) * np.prod(squares)))


def _on_attention(growth: Growth, narrow: Sites, wide: Sites, names: dict[int, str]) -> list[Note]:
    """A warning if the first attention's heads grow, and its scores are too large for muP.

    Divided by the head's size, the initial scores fall as width^-½. Divided by its root, they do
    not fall, and then training makes them grow.
    """
    of_weights = {id(eqn) for eqn, _ in narrow.products}
    for one, two in (pair for pair in _wide_sums(narrow, wide) if id(pair[0]) not in of_weights):
        if np.isnan(at_base := _score_size(growth, growth.base, narrow, one)):
            continue
        if not _score_size(growth, WIDER * growth.base, wide, two) > at_base * WIDER**-0.25:
            return []
        jaxpr = narrow.program.jaxpr
        before = [w for eqn, w in narrow.products if dependents(jaxpr, eqn.outvars)(*one.outvars)]
        return [warning("attention_grows", ATTENTION, layer=names[w]) for w in before[-1:]]
    return []


def _on_readout(sites: Sites, readout: core.JaxprEqn, layer: str, weights: list[Any]) -> list[Note]:
    """A warning if the output's factor cannot stand for a factor on this readout's product."""
    jaxpr = sites.program.jaxpr
    has_weights = dependents(jaxpr, weights)
    producers = {variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars}
    for eqn, _, is_passed in _downstream(jaxpr, readout.outvars[0], HOMOGENEOUS):
        if not is_passed:
            name = {"exp": "softmax", "logistic": "sigmoid"}.get(
                eqn.primitive.name, eqn.primitive.name
            )
            return [warning("nonlinear_output", NONLINEAR, layer=layer, operation=name)]
        terms = eqn.invars if eqn.primitive.name in ("add", "sub") else ()
        if not all(has_weights(term) or is_zeros(term, producers) for term in terms):
            return [warning("added_to_output", ADDED, layer=layer)]
    return []


def doubts_on(growth: Growth, learns_features: bool) -> list[Note]:
    """Warnings on what follows the readout; and for muP, on attention whose heads grow."""
    both = []
    for width in growth.base, WIDER * growth.base:
        apply, tree, arrays = growth.traced(width)
        both.append(sites_of(apply, arrays, growth.x, tree.is_weight))
    narrow, wide = both
    numbers = [index for index, is_weight in enumerate(tree.is_weight) if is_weight]
    names = {index: str(tree.layers[index]) for index in numbers}
    notes = _on_attention(growth, narrow, wide, names) if learns_features else []
    sums, weights = {id(eqn) for eqn, _ in _wide_sums(narrow, wide)}, narrow.program.jaxpr.invars
    weight_of = {id(eqn): weight for eqn, weight in narrow.products}
    wide_or_loops = [
        e for e, _ in narrow.products if id(e) in sums or e.primitive.name not in PRODUCTS
    ]
    for eqn in narrow.last_among(wide_or_loops):
        if id(eqn) in sums and growth.axes[tree.paths[weight := weight_of[id(eqn)]]] == 1:
            notes += _on_readout(narrow, eqn, names[weight], [weights[index] for index in numbers])
    return notes
