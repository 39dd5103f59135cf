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
from ntklab.families.network import Layout, Leaf, Network, Params, chosen_layers, sharding_of
from ntklab.kernels.analytic import Limit, StaxLimit
from ntklab.kernels.compiling import brief_jit
from ntklab.kernels.empirical import Factor, FactorShape
from ntklab.kernels.precision import over_seeds
from ntklab.kernels.tracing import Backward
from ntklab.model.custom import Model


class Built(NamedTuple):
    """What `build` returned, in one form."""

    init: Callable[[Array, Array], Any]
    apply: Callable[[Any, Array], Array]
    kernel: Callable[..., Any] | None = None


def build(model: Model, width: int, outputs: int) -> Built:
    """Call the model's `build`."""
    name, options = references.name_of(model.source), deepcopy(model.options)
    if model.shape:
        function, options = getattr(stax_models, name), {"shape": model.shape}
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
        return Built(built.init, built.apply)
    if not (isinstance(built, tuple | list) and len(built) in (2, 3) and all(map(callable, built))):
        raise Refusal(
            f"{name} must return a pair of functions (init, apply), a Flax linen module or a stax "
            f"network, not {reprlib.repr(built)}. For Equinox, docs/models.md shows the pair"
        )
    init, apply, *kernel = built
    if kernel or "input_shape" in inspect.signature(init).parameters:  # stax, also JAX's own
        # A new wrapper, so that no program that was compiled for an earlier call serves this one.
        return Built(lambda key, x: init(key, x.shape)[1], apply, *map(partial, kernel))
    return Built(init, apply)


@jax.tree_util.register_static
class FunctionNetwork(Network):
    """Its parameters are the arrays of the user's tree. What else the tree holds is kept here."""

    def __init__(
        self,
        model: Model,
        width: int,
        input_shape: tuple[int, ...],
        outputs: int,
        trainable: Sequence[str] | None = None,
        dtype: str = "float32",
    ) -> None:
        self.model, self.dtype = model, dtype
        self.name, self.built = references.name_of(model.source), build(model, width, outputs)
        x = jax.ShapeDtypeStruct((3, *input_shape), dtype)
        with vetting.explained(self.name):
            self._shapes = jax.eval_shape(self.init, jax.eval_shape(jax.random.key, 0), x)
            vetting.check_apply(self.name, self.built.apply)
            vetting.check_output(self.name, jax.eval_shape(self._apply, self.shapes, x), 3, outputs)

        found = dict(zip(self.tree.paths, jax.tree.leaves(self.shapes), strict=True))
        under = "params/" if parameters.is_linen(self.built.apply) else ""
        weights = list(compress(self.tree.paths, self.tree.is_weight))
        if not weights:
            raise Refusal(f"{self.name} has nothing to train: its init gives no arrays of floats")
        names = tuple(path.removeprefix(under) or "params" for path in weights)
        last = names[-1].partition("/")[0] if self.built.kernel else None
        self.readout = [name for name in names if name.partition("/")[0] == last]
        trained = chosen_layers(names, self.readout, trainable)
        squares, leaves = stax_models.square_matrices(weights) if model.shape else [], []
        for path, array in found.items():
            layer = weights.index(path) if path in weights else None
            moves = layer is not None and trained[layer]
            leaves.append(Leaf(array.shape, layer, moves, path in squares))
        moving = [leaf.trained for leaf in leaves]
        self.backward = Backward(self.apply, jax.tree.leaves(self.shapes), x, moving)
        cost = self.backward.flops, self.backward.activations, self.backward.epsilon
        self.layout = Layout(width, input_shape, outputs, names, tuple(leaves), *cost)

    @property
    def shapes(self) -> Params:
        return self._shapes

    def init(self, key: Array, x: Float[Array, "P ..."]) -> Params:
        """One seed's w₀, by the user's `init`."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            given = self.built.init(key, x)
        self.tree, arrays = parameters.split(
            given, self.name, parameters.is_linen(self.built.apply)
        )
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
            return self.built.apply(self.as_given(params), x)

    def apply(self, params: Params, x: Float[Array, "P ..."]) -> Float[Array, "P outputs"]:
        return self._apply(params, x).astype(self.dtype)

    def _init_each(self, keys: Array, x: Float[Array, "P ..."]) -> Params:
        return over_seeds(lambda key: self.init(key, x), keys)

    def start(self, keys: Sequence[Array], x: Float[Any, "P ..."], mesh: Mesh | None) -> Params:
        shardings = mesh and jax.tree.map(lambda leaf: sharding_of(leaf.shape, mesh), self.shapes)
        data: Any = np.stack([jax.random.key_data(key) for key in keys])
        # A random number takes as long as several ordinary ones.
        brief = brief_jit(lambda *_: 3 * len(keys) * self.layout.count(), out_shardings=shardings)
        return brief(FunctionNetwork._init_each)(self, jax.random.wrap_key_data(data), x)

    def factors(self, params: Params, x: Float[Array, "P ..."], full: bool) -> list[Factor]:
        return self.backward.factors(jax.tree.leaves(params), x, full)

    def factor_shapes(self, full: bool) -> list[FactorShape]:
        return [cut.shape for cut in self.backward.cuts(full)]

    def limit(self) -> Limit | str:
        return self._limit

    @cached_property
    def _limit(self) -> Limit | str:
        if self.built.kernel is None:
            return "only a network of stax layers has an analytic kernel"
        shape, layout = self.model.shape, self.layout
        trained = [layout.layers[leaf.layer or 0] for leaf in layout.leaves if leaf.trained]
        readout_only = bool(shape and shape.scaling.unit_weights) and trained == self.readout
        if len(trained) < len(layout.layers) and not readout_only:
            return "stax gives the kernel of all layers, and some are frozen"
        one_for_all = shape and shape.scaling.unit_weights
        kernel = stax_models.kernel_of(self.name, shape) if one_for_all else self.built.kernel
        limit, x = StaxLimit(kernel, readout_only), np.zeros((2, *layout.input_shape))
        try:
            result = jax.eval_shape(limit.between, x, x)
        except (NotImplementedError, ValueError) as error:
            return f"stax cannot compute this network's kernel ({error})"
        return limit if result.shape == (2, 2) else "stax's kernel is not one number for each pair"
