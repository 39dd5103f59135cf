"""A network that is given as functions: a user's model, or a built-in one of stax layers."""

import inspect
import reprlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from ntklab import references
from ntklab.checks import Refusal
from ntklab.families import stax_models, vetting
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
    weights_under: str = ""
    """How the paths of the weights begin. Other arrays are constants."""


def build(model: Model, width: int, outputs: int) -> Built:
    """Call the model's `build`."""
    name, options = references.name_of(model.source), model.options
    if model.shape:
        function, options = getattr(stax_models, name), {"shape": model.shape}
    else:
        function = references.load(model.source)
    try:
        inspect.signature(function).bind(width, outputs, **options)
    except TypeError as error:
        call = ", ".join(["width", "outputs", *options])
        raise Refusal(f"{name} cannot be called with ({call}): {error}") from None
    with references.users_code():
        built = function(width, outputs, **options)
    if hasattr(built, "init") and hasattr(built, "apply"):  # a Flax linen module
        return Built(built.init, built.apply, weights_under="params/")
    if not (isinstance(built, tuple | list) and len(built) in (2, 3) and all(map(callable, built))):
        raise Refusal(
            f"{name} must return a pair of functions (init, apply), a Flax linen module or a stax "
            f"network, not {reprlib.repr(built)}. For Equinox, docs/models.md shows the pair"
        )
    init, apply, *kernel = built
    if kernel or "input_shape" in inspect.signature(init).parameters:  # stax, also JAX's own
        return Built(lambda key, x: init(key, x.shape)[1], apply, *kernel)
    return Built(init, apply)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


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
            self.shapes = jax.eval_shape(self._init, jax.eval_shape(jax.random.key, 0), x)
            vetting.check_apply(self.name, self.built.apply)
            vetting.check_output(self.name, jax.eval_shape(self._apply, self.shapes, x), 3, outputs)

        found = {
            jax.tree_util.keystr(path, simple=True, separator="/"): array
            for path, array in jax.tree.leaves_with_path(self.shapes)
        }
        under = self.built.weights_under
        weights = [p for p, a in found.items() if p.startswith(under) and a.dtype == dtype]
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
        cost = self.backward.flops, self.backward.activations
        self.layout = Layout(width, input_shape, outputs, names, tuple(leaves), *cost)

    def _init(self, key: Array, x: Float[Array, "P ..."]) -> Params:
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            leaves, self.structure = jax.tree.flatten(self.built.init(key, x))
        self.others = [None if _is_array(leaf) else leaf for leaf in leaves]
        return jax.tree.unflatten(
            self.structure, [self._cast(a) if _is_array(a) else None for a in leaves]
        )

    def _cast(self, array: Any) -> Array:
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        return jnp.asarray(array, self.dtype if is_float else None)

    def as_given(self, params: Params) -> Any:
        arrays = iter(jax.tree.leaves(params))
        return jax.tree.unflatten(
            self.structure, [next(arrays) if v is None else v for v in self.others]
        )

    def _apply(self, params: Params, x: Float[Array, "P ..."]) -> Any:
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            return self.built.apply(self.as_given(params), x)

    def apply(self, params: Params, x: Float[Array, "P ..."]) -> Float[Array, "P outputs"]:
        return self._apply(params, x).astype(self.dtype)

    def _init_each(self, keys: Array, x: Float[Array, "P ..."]) -> Params:
        return over_seeds(lambda key: self._init(key, x), keys)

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
