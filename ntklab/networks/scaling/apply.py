"""The `apply` that `rescale` gives, for any call that the model's own `apply` takes.

`rescale` puts a user's model under muP (a = 1) or NTK scaling (a = 1/2). With r for the width over
the base width, the "factor on the outputs" is r^-a; `Rescaling.takes_factor` says which outputs
get it. A readout is a last layer that sums over the width, as found by `growth.sums`. An array's
gain g is the factor by which its gradient enters the tangent kernel; see `autodiff.gains`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from ntklab._util.checks import Refusal, listed
from ntklab.autodiff import parameters
from ntklab.autodiff.jax_tools import scaled_by
from ntklab.networks.adapters.building import Functions
from ntklab.networks.scaling.growth import Growth
from ntklab.networks.scaling.network import mark_gains
from ntklab.networks.scaling.optimizers import paths_by_name
from ntklab.networks.scaling.rule import Rescaling, Role

OTHER_OUTPUTS = (
    "called in this way, {name} does not return just what it does for its inputs alone, so nothing "
    "shows which of its results need the factor on the outputs. Return the same outputs in every "
    "call, and compute any loss outside the model"
)
UNSEEN = (
    "{name} does not use {layers} when it is called with its inputs alone, so nothing shows "
    "whether that is a readout. Use it in every call, and return its outputs too"
)


@dataclass(frozen=True, eq=False)
class RescaledApply:
    """`apply(params, x, ...)`. When traced, it records each array's gain for kernel measurements.

    The factors were found for a call with the inputs alone. With more arguments a model may return
    other things, such as its features or its loss. The factor on the outputs is then put on the
    readouts' weights, which is right for any of those. Where that cannot be done, the results must
    be like the usual ones.

    Attributes:
        functions: The model as written. Its `own_apply`, if it has one, is that of its library.
        growth: Its `sums` hold the model's jaxpr as a `graph`, and the layers found in that. There
            a weight is known by its index among the arrays, and `axes` counts its growing axes.
        rescaling: The factors at this width. Its `output` is the factor on the outputs.
    """

    functions: Functions
    growth: Growth
    rescaling: Rescaling

    def __call__(self, params: Any, *arguments: Any, **keywords: Any) -> Any:
        functions, rescaling = self.functions, self.rescaling
        mark_gains(rescaling, functions.weights_in, params)
        has_only_inputs = len(arguments) == 1 and not keywords
        is_nnx = parameters.is_nnx(params)
        if has_only_inputs and not is_nnx:
            return rescaling.with_factor(functions.apply(params, *arguments))
        if self._unused_matrices and not has_only_inputs:
            raise Refusal(
                UNSEEN.format(name=self.growth.name, layers=listed(self._unused_matrices, 3))
            )
        apply = functions.own_apply or functions.apply
        if not any(jax.tree.leaves(rescaling.takes_factor)):
            return apply(params, *arguments, **keywords)
        # A copy of an NNX module would lose its new state, and linen may hand the weights back.
        mutable = keywords.get("mutable", False)
        if self._readouts and not (is_nnx or mutable is True or "params" in str(mutable)):
            return apply(self._with_small_readouts(params), *arguments, **keywords)
        return self._with_factor(apply(params, *arguments, **keywords))

    @cached_property
    def _unused_matrices(self) -> list[str]:
        """The matrices with one growing axis that a call with the inputs alone does not use."""
        sums = self.growth.sums
        unused = sums.axes.keys() - {site.weight for site in sums.sites.all}
        matrices = (weight for weight in sorted(unused) if len(sums.graph.inputs[weight].shape) > 1)
        return [sums.name_of(weight) for weight in matrices if sums.axes[weight] == 1]

    @cached_property
    def _readouts(self) -> set[str]:
        """The paths of the readouts' weights and biases, if they can take the outputs' factor.

        It is empty if a readout's weight is used elsewhere too, as tied embeddings are; or if some
        sum over the width at the outputs does not belong to exactly one readout with a weight.
        """
        sums, roles = self.growth.sums, self.rescaling.roles
        readouts = [layer for layer in sums.narrowing if sums.is_at_outputs(layer)]
        weights = {layer.weight for layer in readouts}
        are_tied = any(
            each.operand and each.weight in weights for each in set(sums.layers) - set(readouts)
        )
        last_sums = [op for op in sums.growing | sums.repeated if op.outputs[0] in sums.at_outputs]
        owner_counts = [sum(op in layer.operations for layer in readouts) for op in last_sums]
        if are_tied or set(owner_counts) != {1}:
            return set()
        biases = {path for path in roles if roles[path] is Role.OUTPUT_BIAS}
        return biases | {sums.trace.tree.paths[weight] for weight in weights}

    def _with_small_readouts(self, params: Any) -> Any:
        """`params`, with the outputs' factor put on the `_readouts`."""
        readouts = paths_by_name(self._readouts, self.functions.weights_in)
        tree, arrays = parameters.split(params, self.growth.name)
        factors = [self.rescaling.output if path in readouts else 1 for path in tree.paths]
        return tree.joined(list(map(scaled_by, arrays, factors)))

    def _with_factor(self, result: Any) -> Any:
        """Put the outputs' factor on the result of any call, or refuse it.

        The result must be like the usual outputs. Or it is a tuple that begins with those, and
        whose other arrays of floats could be neither a loss (a scalar) nor outputs (by last axis).
        """
        usual = self.growth.sums.graph.result
        takes_factor = jax.tree.leaves(self.rescaling.takes_factor)
        last_axes = [
            f.shape[-1:]
            for f, takes in zip(jax.tree.leaves(usual), takes_factor, strict=True)
            if takes
        ]
        if jax.tree.structure(result) == jax.tree.structure(usual):  # type: ignore[operator]
            found = [
                f.shape
                for f, takes in zip(jax.tree.leaves(result), takes_factor, strict=True)
                if takes
            ]
            has_no_output_axis = all(len(f.shape) < 2 for f in jax.tree.leaves(usual))
            if has_no_output_axis or [shape[-1:] for shape in found] == last_axes:
                return self.rescaling.with_factor(result)
        elif isinstance(result, tuple):
            arrays = [part for part in result[1:] if isinstance(part, jax.Array)]
            floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
            if not any(array.shape[-1:] in [(), *last_axes] for array in floats):
                return self._with_factor(result[0]), *result[1:]
        raise Refusal(OTHER_OUTPUTS.format(name=self.growth.name))
