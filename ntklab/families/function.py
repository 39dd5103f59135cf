"""A network that is given as functions: a user's model, or a built-in one of stax layers."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from ntklab import references
from ntklab.autodiff import parameters
from ntklab.autodiff.backward import Backward
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.factors import Factor, FactorShape, random_signs
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import over_seeds
from ntklab.autodiff.jaxprs import uses
from ntklab.autodiff.sites import sites_of
from ntklab.checks import Refusal
from ntklab.families import stax_models, trials, vetting
from ntklab.families.building import Functions
from ntklab.families.network import (
    Layout,
    Leaf,
    ModelState,
    Network,
    NetworkSpec,
    Params,
    chosen_layers,
    sharding_of,
)
from ntklab.families.training_mode import TrainingMode
from ntklab.kernels.analytic import Limit, StaxLimit
from ntklab.model.mlp import MLP

# A kernel takes a backward pass for each output. So if a network with positions or with a training
# mode has more outputs than the first number, it takes one for each of a few random directions.
MOST_EXACT_OUTPUTS, DIRECTIONS = 128, 8


def _with_readout_last(layers: Sequence[str], at_output: list[int]) -> list[int]:
    """The places of the `layers`, in an order that ends with the last of those `at_output`.

    It stays as it is if it ends with that readout's own bias, as pairs (w, b) do.
    """
    places = range(len(layers))
    if not at_output:
        return list(places)
    last, of_readout = (layers[place].rpartition("/")[0] for place in (-1, at_output[-1]))
    is_last = places[-1] in at_output and last == of_readout != ""
    return sorted(places, key=lambda place: place == at_output[-1] and not is_last)


@jax.tree_util.register_static
class FunctionNetwork(Network):
    """A network that is given by its functions `init` and `apply`.

    Its parameters are the arrays in the tree that `init` returns. Whatever else that tree holds is
    kept in `self.tree`, and is put back before `apply` is called. If it has a training mode, this
    class is its evaluation mode, and `in_training` gives the other. Its layers are its arrays of
    weights, in the order of the tree, but with the readout last.

    Args:
        name: What messages call the model.
        functions: The network.
        spec: Its sizes.
        like_mlp: For convnet and resnet, their depth, activation and scales.
    """

    def __init__(
        self, name: str, functions: Functions, spec: NetworkSpec, like_mlp: MLP | None = None
    ) -> None:
        self.name, self.functions, self.spec, self.like_mlp = name, functions, spec, like_mlp
        x, key = spec.batch(3), jax.eval_shape(jax.random.key, 0)
        with vetting.as_refusals(name, spec):
            self._shapes = jax.eval_shape(self.init, key, x)
            vetting.check_apply(name, functions.apply)
            output = jax.eval_shape(self._apply, self.shapes, x)
            vetting.check_output(name, output, 3, spec)
            self._has_training_mode = self._differs_in_training(x, key)
        outputs, is_costly = math.prod(output.shape[1:]), spec.positions or self._has_training_mode
        self._directions = None
        if is_costly and outputs > MOST_EXACT_OUTPUTS:
            signs = random_signs(outputs, DIRECTIONS)
            self._directions = (signs / DIRECTIONS**0.5).astype(spec.dtype)

        weights = list(compress(self.tree.paths, self.tree.is_weight))
        if not weights:
            raise Refusal(f"{name} has nothing to train: its init gives no arrays of floats")
        layers = self.tree.weight_names(functions.weights_in)
        last_stax_layer = layers[-1].partition("/")[0] if functions.kernel else None
        readout = [layer for layer in layers if layer.partition("/")[0] == last_stax_layer]
        arrays = jax.tree.leaves(self.shapes)
        at_output = sites_of(self.apply, arrays, x, self.tree.is_weight).at_output
        at_output = [weights.index(self.tree.paths[index]) for index in at_output]
        order = _with_readout_last(layers, at_output)
        layers, weights = tuple(layers[i] for i in order), [weights[i] for i in order]
        trained = chosen_layers(layers, readout, spec.trainable)
        squares, leaves = stax_models.square_matrices(weights) if like_mlp else [], []
        for path, array in zip(self.tree.paths, arrays, strict=True):
            layer = weights.index(path) if path in weights else None
            is_trained = layer is not None and trained[layer]
            leaves.append(Leaf(array.shape, layer, is_trained, path in squares))
        moving = [leaf.trained for leaf in leaves]
        self.backward = traced = Backward(self.compared, arrays, x, moving)
        self.layout = Layout(
            *(spec.width, spec.input_shape, outputs, layers, tuple(leaves)),
            *(traced.flops, traced.activations, traced.epsilon),
            positions=output.shape[1:-1],
            directions=0 if self._directions is None else DIRECTIONS,
            has_own_backward_pass=uses(traced.forward, "custom_vjp_call"),
            has_convolutions=uses(traced.forward, "conv_general_dilated"),
            has_batch_stats=any(path.startswith("batch_stats/") for path in self.tree.paths),
            output_layers=tuple(map(order.index, at_output)),
        )
        self._trains_only_readout = set(compress(layers, trained)) == set(readout)
        self._trains_all = all(trained)

    @property
    def shapes(self) -> Params:
        return self._shapes

    def _split(self, variables: Any) -> tuple[parameters.ParameterTree, list[Any]]:
        return parameters.split(variables, self.name, self.functions.weights_in)

    def init(self, key: Array, x: Inputs) -> Params:
        """One seed's w₀, with any initial state, by the user's `init`."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            given = self.functions.init(key, x)
        self.tree, arrays = self._split(given)
        cast = map(self._cast, arrays)
        leaves = [next(cast) if other is None else None for other in self.tree.others]
        return jax.tree.unflatten(self.tree.structure, leaves)

    def _cast(self, array: Any) -> Array:
        is_float = jnp.issubdtype((array := jnp.asarray(array)).dtype, jnp.floating)
        return jnp.asarray(array, self.spec.dtype if is_float else array.dtype)  # no weak type

    def as_given(self, params: Params) -> Any:
        return self.tree.joined(jax.tree.leaves(params))

    def _apply(self, params: Params, x: Inputs) -> Any:
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            return self.functions.apply(self.as_given(params), x)

    def _flat(self, outputs: Array) -> Float[Array, "P outputs"]:
        return outputs.reshape(len(outputs), -1).astype(self.spec.dtype)

    def apply(self, params: Params, x: Inputs) -> Float[Array, "P outputs"]:
        return self._flat(self._apply(params, x))

    def projected(self, outputs: Float[Array, "P outputs"]) -> Float[Array, "P _directions"]:
        """The outputs whose kernels are summed: all of them, or `Layout.directions` mixtures.

        A mixture is v · f / √d, for each of d vectors v of random signs. Its kernel's expectation
        is 1 / d of the sum over the outputs.
        """
        return outputs if self._directions is None else outputs @ self._directions

    def compared(self, params: Params, x: Inputs) -> Float[Array, "P _directions"]:
        """The `projected` outputs."""
        return self.projected(self.apply(params, x))

    def state_of(self, params: Params) -> ModelState:
        """The arrays of `params` that are no weights."""
        pairs = zip(jax.tree.leaves(params), self.tree.is_weight, strict=True)
        return [array for array, is_weight in pairs if not is_weight]

    def step(self, params: Params, x: Inputs, key: Array) -> tuple[Array, ModelState]:
        """The outputs in training mode, under this random key, and the model's new state."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            outputs, variables = self.functions.train(self.as_given(params), x, key)  # type: ignore[misc]
        vetting.check_same_outputs(self.name, outputs, jax.eval_shape(self._apply, params, x))
        tree, arrays = self._split(variables)
        before = dict(zip(self.tree.paths, jax.tree.leaves(params), strict=True))
        vetting.check_same_state(self.name, before, dict(zip(tree.paths, arrays, strict=True)))
        pairs = zip(self.state_of(arrays), self.state_of(params), strict=True)
        return self._flat(outputs), [jnp.asarray(new, old.dtype) for new, old in pairs]

    def _differs_in_training(self, x: Inputs, key: Any) -> bool:
        """Whether training mode is another program than evaluation, which changes no state."""

        def program(is_training: bool) -> str:
            def run(params: Params, x: Inputs, key: Array) -> tuple[Array, ModelState]:
                if is_training:
                    return self.step(params, x, key)
                return self.apply(params, x), self.state_of(params)

            return jax.jit(run).lower(self.shapes, x, key).as_text()

        return self.functions.train is not None and program(True) != program(False)

    def in_training(self, batch: int, examples: int) -> Network:
        return TrainingMode(self, batch, examples) if self._has_training_mode else self

    def _init_each(self, keys: Array, x: Inputs) -> Params:
        return over_seeds(lambda key: self.init(key, x), keys)

    def start(self, keys: Sequence[Array], x: Inputs, mesh: Mesh | None) -> Params:
        shardings = mesh and jax.tree.map(lambda leaf: sharding_of(leaf.shape, mesh), self.shapes)
        data: Any = np.stack([jax.random.key_data(key) for key in keys])
        # Drawing a random number takes about as long as three ordinary operations.
        brief = brief_jit(lambda *_: 3 * len(keys) * self.layout.count(), out_shardings=shardings)
        return brief(FunctionNetwork._init_each)(self, jax.random.wrap_key_data(data), x)

    def factors(self, params: Params, x: Inputs, full: bool) -> list[Factor]:
        return self.backward.factors(jax.tree.leaves(params), x, full)

    def factor_shapes(self, full: bool) -> list[FactorShape]:
        return [cut.shape for cut in self.backward.cuts(full)]

    def check(self, x: Inputs, other: Network | None) -> None:
        if self.like_mlp:  # a built-in convnet or resnet needs no check
            return
        if other and other.layout.count() == self.layout.count():
            raise Refusal(
                f"the width changes nothing in {self.name}: it has {self.layout.count()} "
                f"parameters at widths {self.layout.width} and {other.layout.width}; use build's "
                "argument `width`"
            )
        weights = self.trial_weights(x)
        if not self.spec.form:
            trials.check_casts_only_whole_numbers(self.name, self.apply, weights, x)
        trials.check_examples_independent(self.name, self.apply, weights, x)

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
        if self.layout.positions or not self.layout.input_shape:
            self.why_no_limit = "stax's kernel serves one array of inputs, and one row of outputs"
            return None
        is_nngp = False
        if mlp and mlp.scaling.unit_weights:
            kernel, is_nngp = stax_models.kernel_of(self.name, mlp), self._trains_only_readout
        if not (self._trains_all or is_nngp):
            self.why_no_limit = "stax gives the kernel of all layers, and some are frozen"
            return None
        limit, x = StaxLimit(kernel, is_nngp), np.zeros((2, *self.layout.input_shape))
        try:
            if jax.eval_shape(limit.between, x, x).shape == (2, 2):
                return limit
            self.why_no_limit = "stax's kernel is not one number for each pair"
        except (NotImplementedError, ValueError) as error:
            self.why_no_limit = f"stax cannot compute this network's kernel ({error})"
        return None
