"""A user's model under muP or NTK scaling, as a network that plain training serves.

Its parameters are u = w / g, with the gain g of each array from `families.growth`. Training puts
the factor on the output into α. Then plain SGD on u gives each w its scaled rate, and the kernel in
u weights each array by that rate. So the twins and the theory need no change.
"""

from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import Any

import jax
from jax import Array

from ntklab import references
from ntklab.autodiff import parameters
from ntklab.autodiff.function import Params
from ntklab.autodiff.gains import mark
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import is_tracing, times
from ntklab.checks import Refusal, listed
from ntklab.families import vetting
from ntklab.families.building import builder_of
from ntklab.families.doubts import doubts_on
from ntklab.families.function import FunctionNetwork
from ntklab.families.growth import Growth, Rescaling
from ntklab.families.network import NetworkSpec
from ntklab.model.custom import Model
from ntklab.notes import Note


def _growth_of(model: Model, spec: NetworkSpec) -> Growth:
    """How a loaded model grows from the base width `spec.width`. It serves all widths."""
    name, build = references.name_of(model.source), builder_of(model)
    with vetting.as_refusals(name, spec):
        return Growth(name, partial(build, outputs=spec.outputs), spec.batch(2), spec.width)


def paths_by_name(rescaling: Rescaling, weights_in: str | None) -> dict[str, str]:
    """The path of each weight, by its path in a tree of the weights alone or of NNX's values."""
    paths = dict[str, str]()
    for path in rescaling.roles:
        for name in path, path.removeprefix(f"{weights_in or 'params'}/"):
            paths |= {name: path, name.removesuffix("/value"): path}
    return paths


def mark_gains(rescaling: Rescaling, weights_in: str | None, params: Any) -> None:
    """Mark each of the user's weights with its gain, if the function that takes them is traced."""
    if is_tracing():
        paths, (tree, arrays) = paths_by_name(rescaling, weights_in), parameters.split(params, "f")
        for name, array in zip(tree.paths, arrays, strict=True):
            if name in paths:
                mark(array, rescaling.gain(paths[name]) / rescaling.output)


class RescaledNetwork(FunctionNetwork):
    """The network of a `Model` that has `rescale`."""

    limit, why_no_limit = None, "a rescaled model has no analytic kernel"

    def __init__(self, model: Model, spec: NetworkSpec) -> None:
        at_base = spec._replace(width=model.base_width, trainable=None)
        self.growth, self.scaling = model.kept(_growth_of, at_base), model.scaling
        with vetting.as_refusals(self.growth.name, spec):
            self.rescaling = rescaling = self.growth.at(spec.width, -self.scaling.output_power)
        gains = {path: rescaling.gain(path) for path in rescaling.roles}
        super().__init__(self.growth.name, self.growth.functions_at(spec.width), spec, gains=gains)
        if others := set(compress(self.tree.paths, self.tree.is_weight)) - set(gains):
            raise Refusal(
                f"model.rescale scales only a model's parameters, and training.trainable names "
                f"{listed(sorted(others), 4)}; make those parameters too"
            )
        leaves = tuple(
            leaf._replace(rate=rescaling.update(path) / leaf.gain) if path in gains else leaf
            for leaf, path in zip(self.layout.leaves, self.tree.paths, strict=True)
        )
        self.layout = replace(self.layout, leaves=leaves)

    def init(self, key: Array, x: Inputs) -> Params:
        arrays, structure = jax.tree.flatten(super().init(key, x))
        sizes, gain = self.rescaling.resizing, self.rescaling.gain
        factors = [sizes[path] / gain(path) if path in sizes else 1 for path in self.tree.paths]
        return jax.tree.unflatten(structure, list(map(times, arrays, factors)))

    @cached_property
    def doubts(self) -> list[Note]:  # type: ignore[override]
        return doubts_on(self.growth, self.scaling.learns_features)
