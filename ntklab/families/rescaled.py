"""A user's model under muP or NTK scaling, as a network that plain training serves.

Its parameters are u = w / g, with the gain g of each array from `families.growth`. Training puts
the factor on the output into α. Then plain SGD on u gives each w its scaled rate, and the kernel in
u weights each array by that rate. So the twins and the theory need no change.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jax
from jax import Array

from ntklab import references
from ntklab.autodiff.inputs import Inputs
from ntklab.families import vetting
from ntklab.families.building import call_build
from ntklab.families.doubts import doubts_on
from ntklab.families.function import FunctionNetwork
from ntklab.families.growth import Growth
from ntklab.families.network import NetworkSpec, Params
from ntklab.model.custom import Model
from ntklab.notes import Note


@lru_cache(maxsize=64)
def _growth_of(model: Model, spec: NetworkSpec) -> Growth:
    """How a loaded model grows from the base width `spec.width`. It serves all widths."""
    name = references.name_of(model.source)
    with vetting.as_refusals(name, spec):
        return Growth(name, lambda w: call_build(model, w, spec.outputs), spec.batch(2), spec.width)


def times(array: Array, factor: float) -> Array:
    """The product, or the same array if the factor is 1."""
    return array if factor == 1 else array * factor


@jax.tree_util.register_static
class RescaledNetwork(FunctionNetwork):
    """The network of a `Model` that has `rescale`."""

    limit, why_no_limit = None, "a rescaled model has no analytic kernel"

    def __init__(self, model: Model, spec: NetworkSpec) -> None:
        at_base = spec._replace(width=model.base_width, trainable=None)
        self.growth, self.scaling = _growth_of(model, at_base), model.scaling
        with vetting.as_refusals(self.growth.name, spec):
            self.rescaling = rescaling = self.growth.at(spec.width, -self.scaling.output_power)
        super().__init__(self.growth.name, self.growth.functions_at(spec.width), spec)
        leaves = list(self.layout.leaves)
        for index, path in enumerate(self.tree.paths):
            if path in rescaling.roles:
                gain = rescaling.gain(path)
                leaves[index] = leaves[index]._replace(
                    gain=gain, rate=rescaling.update(path) / gain
                )
        self.layout = replace(self.layout, leaves=tuple(leaves))

    def _gains(self) -> list[float]:
        roles = self.rescaling.roles
        return [self.rescaling.gain(path) if path in roles else 1 for path in self.tree.paths]

    def init(self, key: Array, x: Inputs) -> Params:
        arrays, structure = jax.tree.flatten(super().init(key, x))
        sizes = [self.rescaling.resizing.get(path, 1) for path in self.tree.paths]
        factors = [size / gain for size, gain in zip(sizes, self._gains(), strict=True)]
        return jax.tree.unflatten(structure, list(map(times, arrays, factors)))

    def as_given(self, params: Params) -> Any:
        return super().as_given(list(map(times, jax.tree.leaves(params), self._gains())))

    @cached_property
    def doubts(self) -> list[Note]:  # type: ignore[override]
        return doubts_on(self.growth, self.scaling.learns_features, self.functions.weights_in)
