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
    # The axes before `start` count the stack. Those from there on are cut in two at `middle`.
    starts = range(first, -1, -1)
    starts_of_that_size = [start for start in starts if math.prod(shape[start:]) == size]
    cuts = [
        MatrixAxes(tuple(range(start, middle)), tuple(range(middle, len(shape))))
        for start in starts_of_that_size or starts
        for middle in range(second, first, -1)
    ]
    either_way = [*cuts, *(MatrixAxes(cut.outputs, cut.inputs) for cut in cuts)]
    fitting = (cut for cut in either_way if math.prod(shape[i] for i in cut.inputs) == terms)
    return next(fitting, cuts[0])


def _terms_and_size_at(site: Site) -> tuple[int, int]:
    """The terms that a weight's product sums, and the entries of each matrix that it takes."""
    operation, weight, batch_axes = site.operation, site.operand, list[int]()
    if operation.name == "dot_general":
        _, batch_axes_by_operand = operation.eqn.params["dimension_numbers"]
        batch_axes = batch_axes_by_operand[operation.inputs.index(weight)]
    return terms_of(operation), weight.size // math.prod(weight.shape[i] for i in batch_axes)


def hidden_matrices(traces: Traces) -> dict[str, MatrixAxes]:
    """The axes of each array of which two grow with the width, by its path.

    `traces[width]` is the model traced at a width, and `traces.base` is its base width.
    """
    growing, trace = traces.growing_axes(4 * traces.base), traces[4 * traces.base]
    products = (site for site in trace.sites.all if site.operation.name in ALL_PRODUCTS)
    uses = {trace.tree.paths[site.weight]: _terms_and_size_at(site) for site in products}
    return {
        path: _axes_of(trace.shapes[path], axes, *uses.get(path, (0, 0)))
        for path, axes in growing.items()
        if len(axes) == 2
    }


def muon(
    axes_of: Callable[[int, str], MatrixAxes | None], learning_rate: Any, **options: Any
) -> optax.GradientTransformation:
    """`optax.contrib.muon` for the arrays to which `axes_of(place, path)` gives axes.

    The others take Adam's steps, at the same rate unless the `options` say otherwise. `place` is an
    array's index among the leaves.
    """

    def dimension_numbers(tree: Any) -> Any:
        is_masked = lambda part: isinstance(part, optax.MaskedNode)  # noqa: E731
        leaves, structure = jax.tree.flatten_with_path(tree, is_masked)
        by_leaf = [axes_of(place, path_text(path)) for place, (path, _) in enumerate(leaves)]
        for_optax = [axes and optax.contrib.MuonDimensionNumbers(*axes) for axes in by_leaf]
        return jax.tree.unflatten(structure, for_optax)

    return optax.contrib.muon(
        learning_rate, muon_weight_dimension_numbers=dimension_numbers, **options
    )
