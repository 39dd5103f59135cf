"""The finite MLP: its initial weights, its forward pass and its backward pass.

`MLP` describes the network at any width, and `MLPNetwork` is it at one width. Its `Layout` has a
`Leaf` for each of the arrays W₁, b₁, W₂, b₂, …. In shapes, P counts examples, and C outputs.
"""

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

from ntklab.autodiff.compiling import quick_jit
from ntklab.autodiff.factors import Factor, FactorShape
from ntklab.autodiff.function import Layout, Leaf
from ntklab.autodiff.jax_tools import AnyArray, jit_argument, static
from ntklab.autodiff.parameters import chosen_layers
from ntklab.config.descriptions.activations import ACTIVATIONS
from ntklab.config.descriptions.mlp import MLP, layer_scales
from ntklab.kernels.mlp_limit import MLPLimit
from ntklab.networks.network import Network, NetworkSpec, sharding_of


@runtime_checkable
class Affine(Protocol):
    """What the forward and backward passes need of a layer.

    A plain matrix is one kind. `training.square` has a matrix with pending updates of low rank.
    """

    @property
    def b(self) -> Float[AnyArray, " fan_out"]: ...

    def matmul(self, h: Float[AnyArray, "P fan_in"]) -> Float[AnyArray, "P fan_out"]:
        """The product h W of the layer's inputs h and its weights W."""

    def matmul_transpose(self, delta: Float[AnyArray, "P fan_out"]) -> Float[AnyArray, "P fan_in"]:
        """The product δ Wᵀ, which carries a gradient δ back through the layer's weights W."""


class Layer(NamedTuple):
    """The weights and biases of one layer."""

    w: Float[Array, "*seeds fan_in fan_out"]
    b: Float[Array, "*seeds fan_out"]

    def matmul(self, h: Float[AnyArray, "P fan_in"]) -> Float[AnyArray, "P fan_out"]:
        return h @ self.w

    def matmul_transpose(self, delta: Float[AnyArray, "P fan_out"]) -> Float[AnyArray, "P fan_in"]:
        return lax.dot_general(delta, self.w, (((1,), (1,)), ((), ())))


Layers = tuple[Layer, ...]


def as_layers(arrays: Sequence[Any]) -> Layers:
    """Pair up the arrays W₁, b₁, W₂, b₂, … of an MLP."""
    return tuple(map(Layer, arrays[::2], arrays[1::2]))


class ForwardPass(NamedTuple):
    """What each layer took in (h_l) and gave out before the nonlinearity (z_l)."""

    inputs: list[Float[AnyArray, "P _fan_in"]]
    preactivations: list[Float[AnyArray, "P _fan_out"]]

    @property
    def output(self) -> Float[AnyArray, "P outputs"]:
        return self.preactivations[-1]


def _normal_block(key: Array, index: Int[Array, ""], size: int) -> Float[Array, " size"]:
    return jax.random.normal(jax.random.fold_in(key, index), (size,), jnp.float32)


def _normal_stream(key: Array, count: int, xp: Any) -> Callable[[int, int], Any]:
    """A function from (first, end) to that slice of one key's `count` normal numbers, in float32.

    The generator is slow to compile, and needs several times the memory of what it returns. So
    all layers and widths are cut from blocks of two fixed sizes. `xp` is the module whose arrays it
    gives: numpy, or jax.numpy under a trace.
    """
    size = 2**17 if count <= 2**23 else 2**23
    draw = (quick_jit if xp is np else jax.jit)(_normal_block, static_argnames="size")
    block = lru_cache(2)(lambda index: xp.asarray(draw(key, index, size)))

    def stretch(first: int, end: int) -> Any:
        indices = range(first // size, math.ceil(end / size))
        parts = [block(i)[max(first - i * size, 0) : end - i * size] for i in indices]
        return xp.concatenate(parts)

    return stretch


@jit_argument
@dataclass(frozen=True)
class MLPNetwork(Network):
    """An MLP at one width: z_l = a_l h_l W_l + c_l b_l, with h_0 = x and h_{l+1} = φ(z_l).

    φ is the `activation`. The scales in `gains` and `spreads` are arguments of the compiled
    programs, so networks that differ only in their scales share those programs.
    """

    gains: Float[AnyArray, "layer 2"]
    """For each layer, the factor a_l on its weights and the factor c_l on its biases."""
    spreads: Float[AnyArray, "layer 2"]
    """The standard deviations of the initial W_l and b_l."""
    limit: MLPLimit
    """Its analytic kernel, that of infinite width."""
    activation: str = static()
    layout: Layout = static()

    has_preactivations = True
    has_tuned_engine = True  # `training.tuned` has a hand-written training step for it

    @classmethod
    def of(cls, net: MLP, spec: NetworkSpec) -> "MLPNetwork":
        """The network that `net` describes. Its layers are numbered from 1."""
        (dim,), layer_numbers = spec.input_shape, tuple(range(1, net.depth + 2))
        layers = layer_scales(replace(net, outputs=spec.outputs), dim, spec.width)
        trained = chosen_layers(layer_numbers, layer_numbers[-1:], spec.trainable)
        leaves = []
        for index, layer in enumerate(layers):
            is_square = 0 < index < net.depth  # hidden-to-hidden
            leaves.append(Leaf((layer.fan_in, layer.fan_out), index, trained[index], is_square))
            leaves.append(Leaf((layer.fan_out,), index, trained[index]))
        flops = sum(2 * layer.size for layer in layers)
        units = sum(layer.fan_out for layer in layers)
        layout = Layout(spec.outputs, layer_numbers, tuple(leaves), flops=flops, activations=units)
        gains = np.array([(layer.a, layer.c) for layer in layers])
        spreads = np.array([(layer.w_start, layer.b_start) for layer in layers])
        return cls(gains, spreads, MLPLimit.of(net, spec.width, trained), net.activation, layout)

    @property
    def shapes(self) -> Layers:
        dtype = jnp.result_type(float)
        return as_layers([jax.ShapeDtypeStruct(leaf.shape, dtype) for leaf in self.layout.leaves])

    def row_drawers(self, key: Array, xp: Any) -> list[Callable[[slice], Any]]:
        """For each array of initial weights, a function from a slice of its rows to those rows.

        The arrays lie one after another in the key's stream of normal numbers, each from its own
        offset. `xp` is numpy, or jax.numpy under a trace.
        """
        stream, dtype = _normal_stream(key, self.layout.count(), xp), jnp.result_type(float)

        def rows(offset: int, shape: tuple[int, ...], spread: float, which: slice) -> Any:
            (first_row, end_row, _), row_size = which.indices(shape[0]), math.prod(shape[1:])
            values = stream(offset + first_row * row_size, offset + end_row * row_size)
            values = values.astype(dtype, copy=False)
            values *= spread
            return values.reshape(-1, *shape[1:])

        shapes = [leaf.shape for leaf in self.layout.leaves]
        offsets = np.cumsum([0, *map(math.prod, shapes[:-1])]).tolist()
        spreads = np.ravel(self.spreads).tolist()
        return [partial(rows, *each) for each in zip(offsets, shapes, spreads, strict=True)]

    def start(self, keys: Sequence[Array], x: Float[Any, "P dim"], mesh: Mesh | None) -> Layers:
        """The w₀ of each key, stacked along a leading axis, and spread over `mesh`.

        Each shard is put together on the host, so nothing is compiled for this width.
        """
        by_seed, arrays = [self.row_drawers(key, np) for key in keys], []
        for leaf, *drawers in zip(self.layout.leaves, *by_seed, strict=True):
            shape, parts = (len(keys), *leaf.shape), []
            whole: dict[Any, Any] = {None: (slice(None),) * len(shape)}
            sharding = sharding_of(leaf.shape, mesh) if mesh else None
            shards = sharding.devices_indices_map(shape) if sharding else whole
            for device, index in shards.items():  # `index` slices seeds, rows and any columns
                rows = [draw(index[1])[:, *index[2:]] for draw in drawers]
                part = np.stack(rows) if len(rows) > 1 else rows[0][None]
                parts.append(jax.device_put(part, device).block_until_ready())
            join = jax.make_array_from_single_device_arrays
            arrays.append(join(shape, sharding, parts) if sharding else parts[0])
        return as_layers(arrays)

    def forward(self, layers: Sequence[Affine], x: Float[AnyArray, "P dim"]) -> ForwardPass:
        """Every layer's input and pre-activations."""
        forward_pass = ForwardPass([], [])
        for index, layer in enumerate(layers):
            h = ACTIVATIONS[self.activation].function(forward_pass.output) if index else x
            product = layer.matmul(h)
            a, c = self.gains[index].astype(product.dtype)
            forward_pass.inputs.append(h)
            forward_pass.preactivations.append(a * product + c * layer.b[None])
        return forward_pass

    def backward(
        self, layers: Sequence[Affine], forward_pass: ForwardPass, cotangent: Float[AnyArray, "P C"]
    ) -> list[Float[AnyArray, "P _fan_out"]]:
        """The δ_l = ∂(cotangent · f)/∂z_l of every layer, one row per example.

        δ_{l-1} = φ'(z_{l-1}) ⊙ a_l δ_l W_lᵀ. The gradient of W_l is then a_l h_lᵀ δ_l.
        """
        deltas = [cotangent]
        for index in range(len(layers) - 1, 0, -1):
            slope = ACTIVATIONS[self.activation].slope(forward_pass.preactivations[index - 1])
            a = self.gains[index, 0].astype(slope.dtype)
            deltas.append(slope * (a * layers[index].matmul_transpose(deltas[-1])))
        return deltas[::-1]

    def apply(self, params: Layers, x: Float[AnyArray, "P dim"]) -> Any:
        return self.forward(params, x).output

    def preactivations(self, params: Layers, x: Float[AnyArray, "P dim"]) -> list[Any]:
        return self.forward(params, x).preactivations

    def factors(self, params: Layers, x: Float[Array, "P dim"], full: bool) -> list[Factor]:
        """Each trained layer's gradient as a product u ⊗ v, with u = (a_l h_l, c_l) and v = δ_l.

        `full` asks for the kernel between every pair of outputs, and not its mean over outputs.
        """
        forward_pass, outputs = self.forward(params, x), self.layout.outputs
        ones = jnp.ones((len(x), 1), forward_pass.output.dtype)

        def deltas_of(output: Float[Array, " outputs"]) -> list[Any]:
            return self.backward(params, forward_pass, ones * output[None])

        deltas = jax.vmap(deltas_of, out_axes=1)(jnp.eye(outputs, dtype=ones.dtype))
        if not full and outputs > 1:
            # In the last hidden layer δ is φ'(z) times a readout weight. Summed over the outputs,
            # δ · δ' is therefore that of one output whose weights are the norms of those rows.
            norms = jnp.linalg.norm(params[-1].w, axis=1, keepdims=True)
            merged = (*params[:-1], params[-1]._replace(w=norms))
            deltas[-2] = self.backward(merged, forward_pass, ones)[-2][:, None]
        gains, matrices = self.gains.astype(ones.dtype), self.layout.leaves[::2]
        return [
            Factor(jnp.concatenate([a * h, c * ones], axis=1)[:, None], delta[:, None])
            for (a, c), h, delta, leaf in zip(
                gains, forward_pass.inputs, deltas, matrices, strict=True
            )
            if leaf.trained
        ]

    def factor_shapes(self, full: bool) -> list[FactorShape]:
        shapes = [leaf.shape for leaf in self.layout.leaves[::2] if leaf.trained]
        return [  # the bias counts as one more input
            FactorShape(places=1, fan_in=rows + 1, outputs=self.layout.outputs, fan_out=columns)
            for rows, columns in shapes
        ]
