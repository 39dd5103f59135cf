"""Muon (Jordan et al. 2024) for a model's hidden matrices, with Adam for its other arrays.

Muon replaces a matrix's momentum by the nearest matrix whose singular values are all 1. So its
update has the spectral norm η at any width, which is what muP asks of a hidden matrix. optax's Muon
takes every array with two axes: that includes embeddings and readouts, and misses the three axes of
Flax's attention. So here the matrices are those of which two axes grow with the width.

A site is an operation in which a weight acts: a product, a lookup or a sum.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from ntklab.autodiff.parameters import path_text
from ntklab.autodiff.sites import ALL_PRODUCTS, Site
from ntklab.networks.scaling.sums import terms_of
from ntklab.networks.scaling.traces import Traces


class MatrixAxes(NamedTuple):
    """An array as a matrix. Any other axes count a stack of matrices, such as blocks or experts."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def _axes_of(shape: tuple[int, ...], growing: tuple[int, ...], terms: int, size: int) -> MatrixAxes:
    """The axes of an array of which two are `growing`, as matrices that each have this `size`.

    One growing axis is among the inputs, and one among the outputs. The inputs are those whose
    sizes multiply to the `terms` that its product sums: the first, as in Flax, or else the last, as
    in Equinox.
    """
    first, second = growing
    starts = range(first, -1, -1)
    cuts = [
        MatrixAxes(tuple(range(start, middle)), tuple(range(middle, len(shape))))
        for start in [start for start in starts if math.prod(shape[start:]) == size] or starts
        for middle in range(second, first, -1)
    ]
    both = [*cuts, *(MatrixAxes(cut.outputs, cut.inputs) for cut in cuts)]
    return next((c for c in both if math.prod(shape[i] for i in c.inputs) == terms), cuts[0])


def _use_at(site: Site) -> tuple[int, int]:
    """The terms that a weight's product sums, and the entries of each matrix that it takes."""
    operation, batch = site.operation, list[int]()
    if operation.name == "dot_general":
        batch = operation.eqn.params["dimension_numbers"][1][operation.inputs.index(site.operand)]
    return terms_of(operation), site.operand.size // math.prod(site.operand.shape[i] for i in batch)


def hidden_matrices(traces: Traces) -> dict[str, MatrixAxes]:
    """The axes of each array of which two grow with the width, by its path."""
    growing, trace = traces.growing_axes(4 * traces.base), traces[4 * traces.base]
    products = (site for site in trace.sites.all if site.operation.name in ALL_PRODUCTS)
    uses = {trace.tree.paths[site.weight]: _use_at(site) for site in products}
    return {
        path: _axes_of(trace.shapes[path], axes, *uses.get(path, (0, 0)))
        for path, axes in growing.items()
        if len(axes) == 2
    }


def muon(
    axes_of: Callable[[int, str], MatrixAxes | None], learning_rate: Any, **options: Any
) -> optax.GradientTransformation:
    """`optax.contrib.muon` for the arrays to which `axes_of(place, path)` gives axes.

    The others take Adam's steps, at the same rate unless the `options` say otherwise.
    """

    def numbers(tree: Any) -> Any:
        is_masked = lambda part: isinstance(part, optax.MaskedNode)  # noqa: E731
        leaves, structure = jax.tree.flatten_with_path(tree, is_masked)
        found = [axes_of(place, path_text(path)) for place, (path, _) in enumerate(leaves)]
        made = [axes and optax.contrib.MuonDimensionNumbers(*axes) for axes in found]
        return jax.tree.unflatten(structure, made)

    return optax.contrib.muon(learning_rate, muon_weight_dimension_numbers=numbers, **options)
