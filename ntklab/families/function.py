"""A network that is given as functions: a user's model, or a built-in one of stax layers."""

import inspect
import reprlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from ntklab import references
from ntklab.checks import Refusal
from ntklab.families import parameters, stax_models, vetting
from ntklab.families.network import (
    Layout,
    Leaf,
    Network,
    NetworkSpec,
    Params,
    chosen_layers,
    sharding_of,
)
from ntklab.kernels.analytic import Limit, StaxLimit
from ntklab.kernels.compiling import brief_jit
from ntklab.kernels.empirical import Factor, FactorShape
from ntklab.kernels.inputs import Inputs
from ntklab.kernels.jax_tools import over_seeds
from ntklab.kernels.tracing import Backward
from ntklab.model.custom import Model
from ntklab.model.mlp import MLP


class Functions(NamedTuple):
    """A network as functions, whichever library it came from.

    Attributes:
        init: `init(key, x)` gives the parameters for a batch x.
        apply: `apply(params, x)` gives the outputs, of shape (examples, outputs).
        kernel: For stax layers, neural-tangents' `kernel_fn`.
    """

    init: Callable[[Array, Array], Any]
    apply: Callable[[Any, Array], Array]
    kernel: Callable[..., Any] | None = None


def _call_build(model: Model, width: int, outputs: int) -> Functions:
    """Call the model's `build`, and bring what it returns into one form."""
    name, options = references.name_of(model.source), deepcopy(model.options)
    if model.like_mlp:
        function, options = getattr(stax_models, name), {"like": model.like_mlp}
    else:
        function = model.source.value  # type: ignore[union-attr]
    try:
        inspect.signature(function).bind(width, outputs, **options)
    except TypeError as error:
        call = ", ".join(["width", "outputs", *options])
        raise Refusal(f"{name} cannot be called with ({call}): {error}") from None
    with references.users_code():
        built = function(width, outputs, **options)
    if hasattr(built, "init") and hasattr(built, "apply"):  # a Flax linen module
        return Functions(built.init, built.apply)
    if not (isinstance(built, tuple | list) and len(built) in (2, 3) and all(map(callable, built))):
        raise Refusal(
            f"{name} must return a pair of functions (init, apply), a Flax linen module or a stax "
            f"network, not {reprlib.repr(built)}. For Equinox, docs/models.md shows the pair"
        )
    init, apply, *kernel = built
    if kernel or "input_shape" in inspect.signature(init).parameters:  # stax, also JAX's own
        # A new wrapper, so that no program that was compiled for an earlier call serves this one.
        return Functions(lambda key, x: init(key, x.shape)[1], apply, *map(partial, kernel))
    return Functions(init, apply)


@jax.tree_util.register_static
class FunctionNetwork(Network):
    """A network that is given by its functions `init` and `apply`.

    Its parameters are the arrays in the tree that `init` returns. Whatever else that tree holds is
    kept in `self.tree`, and is put back before `apply` is called.

    Args:
        name: What messages call the model.
        functions: The network.
        spec: Its sizes.
        like_mlp: For convnet and resnet, their depth, activation and scales.
    """

    def __init__(
        self, name: str, functions: Functions, spec: NetworkSpec, like_mlp: MLP | None = None
    ) -> None:
        self.name, self.functions, self.dtype, self.like_mlp = name, functions, spec.dtype, like_mlp
        x = jax.ShapeDtypeStruct((3, *spec.input_shape), spec.dtype)
        with vetting.as_refusals(name):
            self._shapes = jax.eval_shape(self.init, jax.eval_shape(jax.random.key, 0), x)
            vetting.check_apply(name, functions.apply)
            vetting.check_output(name, jax.eval_shape(self._apply, self.shapes, x), 3, spec.outputs)

        weights = list(compress(self.tree.paths, self.tree.is_weight))
        if not weights:
            raise Refusal(f"{name} has nothing to train: its init gives no arrays of floats")
        prefix = "params/" if parameters.is_linen(functions.apply) else ""
        layers = tuple(path.removeprefix(prefix) or "params" for path in weights)
        last_stax_layer = layers[-1].partition("/")[0] if functions.kernel else None
        readout = [layer for layer in layers if layer.partition("/")[0] == last_stax_layer]
        trained = chosen_layers(layers, readout, spec.trainable)
        squares, leaves = stax_models.square_matrices(weights) if like_mlp else [], []
        for path, array in zip(self.tree.paths, jax.tree.leaves(self.shapes), strict=True):
            layer = weights.index(path) if path in weights else None
            is_trained = layer is not None and trained[layer]
            leaves.append(Leaf(array.shape, layer, is_trained, path in squares))
        moving = [leaf.trained for leaf in leaves]
        self.backward = Backward(self.apply, jax.tree.leaves(self.shapes), x, moving)
        cost = self.backward.flops, self.backward.activations, self.backward.epsilon
        shapes = spec.width, spec.input_shape, spec.outputs
        self.layout = Layout(*shapes, layers, tuple(leaves), *cost)
        self._trains_only_readout = list(compress(layers, trained)) == readout
        self._trains_all = all(trained)

    @classmethod
    def of(cls, model: Model, spec: NetworkSpec) -> "FunctionNetwork":
        """The network that a `Model` describes."""
        functions = _call_build(model, spec.width, spec.outputs)
        return cls(references.name_of(model.source), functions, spec, model.like_mlp)

    @property
    def shapes(self) -> Params:
        return self._shapes

    def init(self, key: Array, x: Float[Array, "P ..."]) -> Params:
        """One seed's w₀, by the user's `init`."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            given = self.functions.init(key, x)
        is_linen = parameters.is_linen(self.functions.apply)
        self.tree, arrays = parameters.split(given, self.name, is_linen)
        cast = map(self._cast, arrays)
        leaves = [next(cast) if other is None else None for other in self.tree.others]
        return jax.tree.unflatten(self.tree.structure, leaves)

    def _cast(self, array: Any) -> Array:
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        return jnp.asarray(array, self.dtype if is_float else None)

    def as_given(self, params: Params) -> Any:
        return self.tree.joined(jax.tree.leaves(params))

    def _apply(self, params: Params, x: Float[Array, "P ..."]) -> Any:
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            return self.functions.apply(self.as_given(params), x)

    def apply(self, params: Params, x: Float[Array, "P ..."]) -> Float[Array, "P outputs"]:
        return self._apply(params, x).astype(self.dtype)

    def _init_each(self, keys: Array, x: Float[Array, "P ..."]) -> Params:
        return over_seeds(lambda key: self.init(key, x), keys)

    def start(self, keys: Sequence[Array], x: Float[Any, "P ..."], mesh: Mesh | None) -> Params:
        shardings = mesh and jax.tree.map(lambda leaf: sharding_of(leaf.shape, mesh), self.shapes)
        data: Any = np.stack([jax.random.key_data(key) for key in keys])
        # Drawing a random number takes about as long as three ordinary operations.
        brief = brief_jit(lambda *_: 3 * len(keys) * self.layout.count(), out_shardings=shardings)
        return brief(FunctionNetwork._init_each)(self, jax.random.wrap_key_data(data), x)

    def factors(self, params: Params, x: Float[Array, "P ..."], full: bool) -> list[Factor]:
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
        start = self.start([jax.random.key(0)], x, None)
        weights = [leaf[0] for leaf in jax.device_get(jax.tree.leaves(start))]
        vetting.check_examples_independent(self.name, self.apply, weights, x)

    @cached_property
    def limit(self) -> Limit | None:  # type: ignore[override]
        """The infinite-width kernel from stax; or None, and then this sets `why_no_limit`."""
        kernel, mlp = self.functions.kernel, self.like_mlp
        if kernel is None:
            self.why_no_limit = "only a network of stax layers has an analytic kernel"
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
