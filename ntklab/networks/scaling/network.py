"""A user's model under muP or NTK scaling, as a network that plain training serves.

Let r be the width over the base width, and a = 1 for muP or 1/2 for NTK scaling. The network's
parameters are u = w / g, for the user's weights w and each array's gain g, a power of r from
`scaling.rule`. Training puts the factor r^-a into its output scale α. Then plain SGD on u gives
each w its scaled rate, and the kernel in u weights each array by that rate. So the network's
linearization and the kernel theory need no special case.
"""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, cast

import jax
from jax import Array

from ntklab._util import references
from ntklab._util.checks import Refusal, listed
from ntklab.autodiff import parameters
from ntklab.autodiff.function import Params
from ntklab.autodiff.gains import mark
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import is_tracing, scaled_by
from ntklab.config.descriptions.architecture import Architecture
from ntklab.config.descriptions.custom import Model
from ntklab.networks.adapters import vetting
from ntklab.networks.adapters.building import Functions, builder_of
from ntklab.networks.function_network import FunctionNetwork
from ntklab.networks.network import Network, NetworkSpec
from ntklab.networks.scaling.check import refuse_unless_it_scales
from ntklab.networks.scaling.growth import Growth
from ntklab.networks.scaling.muon import MatrixAxes, hidden_matrices
from ntklab.networks.scaling.optimizers import paths_by_name
from ntklab.networks.scaling.rule import Rescaling, Role
from ntklab.networks.scaling.traces import Traces


def traces_of(model: Model, spec: NetworkSpec) -> Traces:
    """A loaded model at all widths, with the base width `spec.width`."""
    name, build = references.name_of(model.source), builder_of(model, spec.has_images)
    return Traces(name, partial(build, outputs=spec.outputs), spec.batch(2), spec.width)


def _growth_of(model: Model, spec: NetworkSpec) -> Growth:
    """How a loaded model grows from the base width `spec.width`. It serves all widths."""
    with vetting.as_refusals(references.name_of(model.source), spec):
        return Growth(traces_of(model, spec))


def _without_factor(functions: Functions, rescaling: Rescaling) -> Functions:
    """The model's functions with their outputs divided by r^-a, for weights that hold that factor.

    Training multiplies any rescaled network's outputs by that factor, which this undoes.
    """
    apply, train, inverse = functions.apply, functions.train, 1 / rescaling.output

    def undone(outputs: Any) -> Any:
        return jax.tree.map(lambda array: scaled_by(array, inverse), outputs)

    def in_training(*arguments: Any) -> tuple[Array, Any]:
        outputs, variables = train(*arguments)  # type: ignore[misc]
        return undone(outputs), variables

    return functions._replace(
        apply=lambda params, x: undone(apply(params, x)), train=train and in_training
    )


def _hidden_matrices(model: Model, spec: NetworkSpec) -> dict[str, MatrixAxes]:
    with vetting.as_refusals(references.name_of(model.source), spec):
        return hidden_matrices(traces_of(model, spec))


def muon_matrices(
    model: Architecture, network: Network, width: int
) -> list[tuple[MatrixAxes, float] | None]:
    """For each array of a network that Muon trains: its axes, and the factor on its update."""
    if not references.is_code(model.source):
        # Its weights are √width times those that act, and under muP these get Muon's update.
        rate = width**-model.scaling.square_power
        axes = [range(len(leaf.shape)) if leaf.square else None for leaf in network.layout.leaves]
        return [each and (MatrixAxes(tuple(each[:-1]), (each[-1],)), rate) for each in axes]  # type: ignore[misc]
    network = cast(RescaledNetwork, network)
    if model.scaling.is_rescaled:
        rescaling, matrices = network.rescaling, hidden_matrices(network.growth.traces)
        rates = {path: rescaling.update(path, True) / rescaling.gain(path) for path in matrices}
    else:
        matrices = model.kept(_hidden_matrices, network.spec._replace(trainable=None))
        rates = dict.fromkeys(matrices, 1.0)
    return [(matrices[p], rates[p]) if p in matrices else None for p in network.tree.paths]


def mark_gains(rescaling: Rescaling, weights_in: str | None, params: Any) -> None:
    """Mark each of the user's weights with its gain, if the function that takes them is traced."""
    if is_tracing():
        paths, (tree, arrays) = (
            paths_by_name(rescaling.roles, weights_in),
            parameters.split(params, "f"),
        )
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
        functions = self.growth.traces[spec.width].functions
        if not any(jax.tree.leaves(rescaling.takes_factor)):
            functions = _without_factor(functions, rescaling)
        super().__init__(self.growth.name, functions, spec, gains=gains)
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
        self.bottlenecks = self.growth.sums.bottlenecks
        self.behind_bottlenecks = self.growth.sums.behind_bottlenecks

    def init(self, key: Array, x: Inputs) -> Params:
        arrays, structure = jax.tree.flatten(super().init(key, x))
        sizes, gain = self.rescaling.resizing, self.rescaling.gain
        factors = [sizes[path] / gain(path) if path in sizes else 1 for path in self.tree.paths]
        return jax.tree.unflatten(structure, list(map(scaled_by, arrays, factors)))

    def check(self, x: Inputs, other: Network | None) -> None:
        super().check(x, other)
        widest = cast(FunctionNetwork, other.evaluation if other else self).spec.width
        with vetting.as_refusals(self.name, self.spec):
            refuse_unless_it_scales(self.growth, self.rescaling.a, x, widest)

    @property
    def was_scaled_otherwise(self) -> bool:
        """Whether rescaling by shapes alone, a stored run's `scaling_rule` 1, would differ here."""
        has_new_roles = not {Role.NARROWING, Role.LAST}.isdisjoint(self.rescaling.roles.values())
        has_factor = any(jax.tree.leaves(self.rescaling.takes_factor))
        return has_new_roles or not has_factor or bool(self.growth.priors)
