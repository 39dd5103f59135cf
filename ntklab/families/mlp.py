"""The finite MLP: its initial weights, its forward pass and its backward pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int

from ntklab.families.network import Layout, Leaf, Network, chosen_layers, sharding_of
from ntklab.kernels.compiling import quick_jit
from ntklab.kernels.empirical import Factor, FactorShape
from ntklab.kernels.mlp_limit import MLPLimit
from ntklab.kernels.precision import AnyArray, jit_argument, static
from ntklab.model.activations import ACTIVATIONS
from ntklab.model.mlp import MLP, layer_plans


@runtime_checkable
class Affine(Protocol):
    """What the two passes need of a layer."""

    @property
    def b(self) -> Float[AnyArray, " fan_out"]: ...

    def times(self, h: Float[AnyArray, "P fan_in"]) -> Float[AnyArray, "P fan_out"]:
        """h W"""

    def times_transpose(self, delta: Float[AnyArray, "P fan_out"]) -> Float[AnyArray, "P fan_in"]:
        """δ Wᵀ"""


class Layer(NamedTuple):
    """The weights and biases of one layer."""

    w: Float[Array, "*seeds fan_in fan_out"]
    b: Float[Array, "*seeds fan_out"]

    def times(self, h: Float[AnyArray, "P fan_in"]) -> Float[AnyArray, "P fan_out"]:
        return h @ self.w

    def times_transpose(self, delta: Float[AnyArray, "P fan_out"]) -> Float[AnyArray, "P fan_in"]:
        return lax.dot_general(delta, self.w, (((1,), (1,)), ((), ())))


Layers = tuple[Layer, ...]


class Pass(NamedTuple):
    """What each layer took in (h_l) and gave out before the nonlinearity (z_l)."""

    inputs: list[Float[AnyArray, "P _fan_in"]]
    preactivations: list[Float[AnyArray, "P _fan_out"]]

    @property
    def output(self) -> Float[AnyArray, "P outputs"]:
        return self.preactivations[-1]


def _normal_block(key: Array, index: Int[Array, ""], size: int) -> Float[Array, " size"]:
    return jax.random.normal(jax.random.fold_in(key, index), (size,), jnp.float32)


def _normal_stream(key: Array, count: int, xp: Any) -> Callable[[int, int], Any]:
    """A function that gives any stretch of one key's `count` normal numbers, in float32.

    The generator is slow to compile, and needs several times the memory of what it returns. So
    all layers and widths are cut from blocks of two fixed sizes.
    """
    size = 2**17 if count <= 2**23 else 2**23
    draw = (quick_jit if xp is np else jax.jit)(_normal_block, static_argnames="size")
    block = lru_cache(2)(lambda index: xp.asarray(draw(key, index, size)))

    def stretch(first: int, end: int) -> Any:
        indices = range(first // size, math.ceil(end / size))
        return xp.concatenate(
            [block(i)[max(first - i * size, 0) : end - i * size] for i in indices]
        )

    return stretch


@jit_argument
@dataclass(frozen=True)
class MLPNetwork(Network):
    """z_l = a_l h_l W_l + c_l b_l, with h_0 = x and h_{l+1} = φ(z_l).

    The scales are arguments of its compiled programs, so networks that differ in them share those.
    """

    gains: Float[AnyArray, "layer 2"]
    """a_l and c_l."""
    spreads: Float[AnyArray, "layer 2"]
    """The standard deviations of the initial W_l and b_l."""
    infinite: MLPLimit
    activation: str = static()
    layout: Layout = static()  # noqa: RUF009

    @classmethod
    def of(
        cls,
        net: MLP,
        width: int,
        input_shape: tuple[int, ...],
        outputs: int,
        trainable: Sequence[str] | None = None,
        dtype: str = "float32",
    ) -> "MLPNetwork":
        """The network that `net` describes, at this width."""
        (dim,), numbers = input_shape, tuple(range(1, net.depth + 2))
        plans = layer_plans(replace(net, outputs=outputs), dim, width)
        trained = chosen_layers(numbers, numbers[-1:], trainable)
        leaves = []
        for index, plan in enumerate(plans):
            square = 0 < index < net.depth
            leaves.append(Leaf((plan.fan_in, plan.fan_out), index, trained[index], square))
            leaves.append(Leaf((plan.fan_out,), index, trained[index]))
        flops, units = sum(2 * plan.size for plan in plans), sum(plan.fan_out for plan in plans)
        layout = Layout(width, input_shape, outputs, numbers, tuple(leaves), flops, units)
        gains, spreads = np.split(np.array(plans)[:, 2:], 2, axis=1)
        return cls(gains, spreads, MLPLimit.of(net, width, trained), net.activation, layout)

    @property
    def shapes(self) -> tuple[Any, ...]:
        arrays = [
            jax.ShapeDtypeStruct(leaf.shape, jnp.result_type(float)) for leaf in self.layout.leaves
        ]
        return tuple(map(Layer, arrays[::2], arrays[1::2]))  # type: ignore[arg-type]

    def limit(self) -> MLPLimit:
        return self.infinite

    def drawn(self, key: Array, xp: Any) -> list[Callable[[slice], Any]]:
        """For each array of initial weights, a function that gives any stretch of its rows."""
        stream, dtype = _normal_stream(key, self.layout.count(), xp), jnp.result_type(float)

        def rows(first: int, shape: tuple[int, ...], spread: float, which: slice) -> Any:
            (top, bottom, _), length = which.indices(shape[0]), math.prod(shape[1:])
            values = stream(first + top * length, first + bottom * length).astype(dtype, copy=False)
            values *= spread
            return values.reshape(-1, *shape[1:])

        shapes = [leaf.shape for leaf in self.layout.leaves]
        firsts = np.cumsum([0, *map(math.prod, shapes[:-1])]).tolist()
        spreads = np.ravel(self.spreads).tolist()
        return [partial(rows, *each) for each in zip(firsts, shapes, spreads, strict=True)]

    def start(self, keys: Sequence[Array], x: Float[Any, "P dim"], mesh: Mesh | None) -> Layers:
        """Assembled on the host, which compiles nothing for this width, one shard at a time."""
        by_seed, arrays = [self.drawn(key, np) for key in keys], []
        for leaf, *draws in zip(self.layout.leaves, *by_seed, strict=True):
            shape, parts = (len(keys), *leaf.shape), []
            whole: dict[Any, Any] = {None: (slice(None),) * len(shape)}
            sharding = sharding_of(leaf.shape, mesh) if mesh else None
            shards = sharding.devices_indices_map(shape) if sharding else whole
            for device, index in shards.items():
                rows = [draw(index[1])[:, *index[2:]] for draw in draws]
                part = np.stack(rows) if len(rows) > 1 else rows[0][None]
                parts.append(jax.device_put(part, device).block_until_ready())
            join = jax.make_array_from_single_device_arrays
            arrays.append(join(shape, sharding, parts) if sharding else parts[0])
        return tuple(map(Layer, arrays[::2], arrays[1::2]))

    def forward(self, layers: Sequence[Affine], x: Float[AnyArray, "P dim"]) -> Pass:
        """Every layer's input and pre-activations."""
        seen = Pass([], [])
        for index, layer in enumerate(layers):
            h = ACTIVATIONS[self.activation].function(seen.output) if index else x
            product = layer.times(h)
            a, c = self.gains[index].astype(product.dtype)
            seen.inputs.append(h)
            seen.preactivations.append(a * product + c * layer.b[None])
        return seen

    def backward(
        self, layers: Sequence[Affine], seen: Pass, cotangent: Float[AnyArray, "P C"]
    ) -> list[Float[AnyArray, "P _fan_out"]]:
        """The δ_l = ∂(cotangent · f)/∂z_l of every layer, one row per example.

        δ_{l-1} = φ'(z_{l-1}) ⊙ a_l δ_l W_lᵀ. The gradient of W_l is then a_l h_lᵀ δ_l.
        """
        deltas = [cotangent]
        for index in range(len(layers) - 1, 0, -1):
            slope = ACTIVATIONS[self.activation].slope(seen.preactivations[index - 1])
            a = self.gains[index, 0].astype(slope.dtype)
            deltas.append(slope * (a * layers[index].times_transpose(deltas[-1])))
        return deltas[::-1]

    def apply(self, params: Layers, x: Float[AnyArray, "P dim"]) -> Any:
        return self.forward(params, x).output

    def preactivations(self, params: Layers, x: Float[AnyArray, "P dim"]) -> list[Any]:
        return self.forward(params, x).preactivations

    def factors(self, params: Layers, x: Float[Array, "P dim"], full: bool) -> list[Factor]:
        """A layer's factors are (a h, c) and δ."""
        seen, outputs = self.forward(params, x), self.layout.outputs
        ones = jnp.ones((len(x), 1), seen.output.dtype)

        def deltas_of(output: Float[Array, " outputs"]) -> list[Any]:
            return self.backward(params, seen, ones * output[None])

        deltas = jax.vmap(deltas_of, out_axes=1)(jnp.eye(outputs, dtype=ones.dtype))
        if not full and outputs > 1:
            # In the last hidden layer δ is φ'(z) times a readout weight. Summed over the outputs,
            # δ · δ' is therefore that of one output whose weights are the norms of those rows.
            norms = jnp.linalg.norm(params[-1].w, axis=1, keepdims=True)
            merged = (*params[:-1], params[-1]._replace(w=norms))
            deltas[-2] = self.backward(merged, seen, ones)[-2][:, None]
        return [
            Factor(jnp.concatenate([a * h, c * ones], axis=1)[:, None], delta[:, None])
            for (a, c), h, delta, leaf in zip(
                self.gains.astype(ones.dtype),
                seen.inputs,
                deltas,
                self.layout.leaves[::2],
                strict=True,
            )
            if leaf.trained
        ]

    def factor_shapes(self, full: bool) -> list[FactorShape]:
        matrices = self.layout.leaves[::2]
        return [
            FactorShape(1, leaf.shape[0] + 1, self.layout.outputs, leaf.shape[1])
            for leaf in matrices
            if leaf.trained
        ]
