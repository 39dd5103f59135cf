"""A network that is given as functions: a user's model, or a built-in one of stax layers.

The constructor traces the model on shapes alone, refuses it if they are wrong, and fills in the
attributes of `Network`. Its `layout` lists the arrays, each with its layer and whether it trains.
`spec.form` is set only if the data are used as they are, and were not converted to floats.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs, parameters, trials
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.function import DIRECTIONS, MOST_EXACT_OUTPUTS, Params
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import over_seeds
from ntklab.autodiff.sites import Sites
from ntklab.autodiff.traced import TracedFunction
from ntklab.config.descriptions.mlp import MLP
from ntklab.kernels.analytic import Limit, StaxLimit
from ntklab.networks.adapters import stax_models, vetting
from ntklab.networks.adapters.building import Functions
from ntklab.networks.network import ModelState, Network, NetworkSpec, sharding_of


def _with_readout_last(layers: Sequence[str], at_output: list[int]) -> list[int]:
    """The indices of the `layers` (paths of weight arrays), with the readout's moved to the end.

    `at_output` indexes the arrays that act at the output, and its last entry is the readout.
    Nothing moves if the last of the `layers` is that readout's own bias, as with pairs (w, b).
    """
    places = range(len(layers))
    if not at_output:
        return list(places)
    last, of_readout = (layers[place].rpartition("/")[0] for place in (-1, at_output[-1]))
    is_last = places[-1] in at_output and last == of_readout != ""
    return sorted(places, key=lambda place: place == at_output[-1] and not is_last)


class FunctionNetwork(TracedFunction, Network):
    """A network that is given by its functions `init` and `apply`.

    Its parameters are the arrays in the tree that `init` returns. Whatever else that tree holds is
    kept in `self.tree`, and is put back before `apply` is called. If it has a training mode, this
    class is its evaluation mode, and `TrainingMode` is the other. Its layers are its arrays of
    weights, in the order of the tree, but with the readout last.

    Args:
        name: What messages call the model.
        functions: The network.
        spec: Its sizes.
        like_mlp: For convnet and resnet, their depth, activation and scales.
        gains: For a model that ntklab rescales to muP or NTK scaling: the constant that multiplies
            each array of weights before `apply` gets it, by the array's path.
    """

    def __init__(
        self,
        name: str,
        functions: Functions,
        spec: NetworkSpec,
        like_mlp: MLP | None = None,
        gains: Mapping[str, float] | None = None,
    ) -> None:
        self.name, self.functions, self.spec, self.like_mlp = name, functions, spec, like_mlp
        x, key = spec.batch(3), jax.eval_shape(jax.random.key, 0)
        with vetting.as_refusals(name, spec):
            self._shapes = jax.eval_shape(lambda *given: self.init(*given), key, x)
            vetting.check_apply(name, functions.apply)
            tree, arrays = self.tree, jax.tree.leaves(self.shapes)
            super().__init__(
                *(name, functions.apply, tree, arrays, x, tree.is_weight, spec.dtype),
                gains=tuple(gains.get(path, 1.0) for path in tree.paths) if gains else (),
            )
            vetting.check_output(name, self.output, 3, spec)
            self.has_training_mode = self._differs_in_training(x, key)
        if not (layers := tuple(map(str, tree.weight_layers))):
            raise Refusal(f"{name} has nothing to train: its init gives no arrays of floats")
        is_costly = spec.positions or self.has_training_mode
        if is_costly and math.prod(self.output.shape[1:]) > MOST_EXACT_OUTPUTS:
            # Estimate the NTK from a few random directions in output space, not from each output.
            self.directions = DIRECTIONS

        last_stax_layer = layers[-1].partition("/")[0] if functions.kernel else None
        readout = [layer for layer in layers if layer.partition("/")[0] == last_stax_layer]
        self.trained = tree.selected(spec.trainable, "training.trainable", readout)
        self._trains_only_readout = set(compress(tree.layers, self.trained)) == set(readout)
        sites = Sites(self.apply, arrays, x, tree.is_weight)
        at_output = [layers.index(tree.layers[index]) for index in sites.at_output]
        order = _with_readout_last(layers, at_output)
        layout = self._layout(tuple(layers[place] for place in order))
        squares = stax_models.square_matrices(list(layout.layers)) if like_mlp else []  # type: ignore[arg-type]
        pairs = zip(layout.leaves, tree.layers, strict=True)
        leaves = tuple(leaf._replace(square=layer in squares) for leaf, layer in pairs)
        self.layout = replace(layout, leaves=leaves)
        self.output_layers = tuple(map(order.index, at_output))
        if any(path.startswith("params/") for path in tree.paths):
            tops = [path.partition("/")[0] for path in tree.paths]
            self.other_collections = sorted(set(tops) - set(compress(tops, tree.is_weight)))
        self.takes_images = len(spec.input_shape) > 1
        self.backward  # noqa: B018  # it is traced now, in the dtype and at the precision of `spec`

    @property
    def shapes(self) -> Params:
        return self._shapes

    def _split(self, variables: Any) -> tuple[parameters.ParameterTree, list[Any]]:
        return self.functions.split(self.name, variables, self.spec.trainable)

    def init(self, key: Array, x: Inputs) -> Params:
        """One seed's w₀, with any initial state, by the user's `init`."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            given = self.functions.init(key, x)
        self.tree, arrays = self._split(given)
        remaining = map(self._cast, arrays)
        leaves = [next(remaining) if other is None else None for other in self.tree.others]
        return jax.tree.unflatten(self.tree.structure, leaves)

    def _cast(self, array: Any) -> Array:
        is_float = jnp.issubdtype((array := jnp.asarray(array)).dtype, jnp.floating)
        return jnp.asarray(array, self.spec.dtype if is_float else array.dtype)  # no weak type

    def state_of(self, params: Params) -> ModelState:
        """The arrays of `params` that are no weights."""
        pairs = zip(jax.tree.leaves(params), self.tree.is_weight, strict=True)
        return [array for array, is_weight in pairs if not is_weight]

    def step(self, params: Params, x: Inputs, key: Array) -> tuple[Array, ModelState]:
        """The outputs in training mode, under this random key, and the model's new state."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            outputs, variables = self.functions.train(self.as_given(params), x, key)  # type: ignore[misc]
        vetting.check_same_outputs(
            self.name, outputs, jax.eval_shape(lambda: self.shaped(params, x))
        )
        tree, arrays = self._split(variables)
        before = dict(zip(self.tree.paths, jax.tree.leaves(params), strict=True))
        vetting.check_same_state(self.name, before, dict(zip(tree.paths, arrays, strict=True)))
        pairs = zip(self.state_of(arrays), self.state_of(params), strict=True)
        return self.flattened(outputs), [jnp.asarray(new, old.dtype) for new, old in pairs]

    def _differs_in_training(self, x: Inputs, key: Any) -> bool:
        """Whether training mode is another program than evaluation, which changes no state."""

        def program(is_training: bool) -> str:
            def run(params: Params, x: Inputs, key: Array) -> tuple[Array, ModelState]:
                if is_training:
                    return self.step(params, x, key)
                return self.apply(params, x), self.state_of(params)

            return jax.jit(run).lower(self.shapes, x, key).as_text()

        return self.functions.train is not None and program(True) != program(False)

    def _init_each(self, keys: Array, x: Inputs) -> Params:
        return over_seeds(lambda key: self.init(key, x), keys)

    def start(self, keys: Sequence[Array], x: Inputs, mesh: Mesh | None) -> Params:
        shardings = mesh and jax.tree.map(lambda leaf: sharding_of(leaf.shape, mesh), self.shapes)
        data: Any = np.stack([jax.random.key_data(key) for key in keys])
        # Drawing a random number takes about as long as three ordinary operations.
        brief = brief_jit(lambda *_: 3 * len(keys) * self.layout.count(), out_shardings=shardings)
        return brief(FunctionNetwork._init_each)(self, jax.random.wrap_key_data(data), x)

    def check(self, x: Inputs, other: Network | None) -> None:
        if self.like_mlp:  # a built-in convnet or resnet needs no check
            return
        if other and other.layout.count() == self.layout.count():
            wider = cast(FunctionNetwork, other.evaluation).spec.width
            raise Refusal(
                f"the width changes nothing in {self.name}: it has {self.layout.count()} "
                f"parameters at widths {self.spec.width} and {wider}; use build's argument `width`"
            )
        self.functions.check(x)
        weights = self.trial_weights(x)
        if not self.spec.form:
            vetting.check_casts_only_whole_numbers(self.name, self.apply, weights, x)
        train = self.functions.train
        call = (lambda model, x: train(model, x, jax.random.key(0))) if train else None
        trials.check_keeps_its_weights(self, weights, x, call)
        if message := trials.why_coupled(self.name, self.apply, weights, x):
            raise Refusal(message)

    def check_inputs(self, x: Inputs, params: Params = None) -> None:
        few = inputs.first(x, 1)
        trials.check_lookups(self, lambda: self.trial_weights(few) if params is None else params, x)

    def trial_weights(self, x: Inputs) -> list[Any]:
        """The arrays of one network's initial parameters, on which it can be tried."""
        start = self.start([jax.random.key(0)], x, None)
        return [leaf[0] for leaf in jax.device_get(jax.tree.leaves(start))]

    @cached_property
    def limit(self) -> Limit | None:  # type: ignore[override]
        """The infinite-width kernel from stax; or None, and then this sets `why_no_limit`."""
        kernel, mlp = self.functions.kernel, self.like_mlp
        if kernel is None:
            self.why_no_limit = "only a network of stax layers has an analytic kernel"
            return None
        if self.layout.positions or not self.spec.input_shape:
            self.why_no_limit = "stax's kernel serves one array of inputs, and one row of outputs"
            return None
        is_nngp = False
        if mlp and mlp.scaling.unit_weights:
            kernel, is_nngp = stax_models.kernel_of(self.name, mlp), self._trains_only_readout
        if not (self.trained == self.tree.is_weight or is_nngp):
            self.why_no_limit = "stax gives the kernel of all layers, and some are frozen"
            return None
        limit, x = StaxLimit(kernel, is_nngp), np.zeros((2, *self.spec.input_shape))
        try:
            if jax.eval_shape(limit.between, x, x).shape == (2, 2):
                return limit
            self.why_no_limit = "stax's kernel is not one number for each pair"
        except (NotImplementedError, ValueError) as error:
            self.why_no_limit = f"stax cannot compute this network's kernel ({error})"
        return None
