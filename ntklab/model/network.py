"""The finite network: its initial weights, its forward pass and its backward pass."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from ntklab import checks
from ntklab.model.mlp import MLP, count_parameters, layer_shapes

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "erf": lax.erf,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "tanh": jnp.tanh,
}


@runtime_checkable
class Affine(Protocol):
    """What the two passes need of a layer."""

    @property
    def b(self) -> Float[Array, " fan_out"]: ...

    def times(self, h: Float[Array, "P fan_in"]) -> Float[Array, "P fan_out"]:
        """h W"""

    def times_transpose(self, delta: Float[Array, "P fan_out"]) -> Float[Array, "P fan_in"]:
        """δ Wᵀ"""


class Layer(NamedTuple):
    """The weights and biases of one layer."""

    w: Float[Array, "*seeds fan_in fan_out"]
    b: Float[Array, "*seeds fan_out"]

    def times(self, h: Float[Array, "P fan_in"]) -> Float[Array, "P fan_out"]:
        return h @ self.w

    def times_transpose(self, delta: Float[Array, "P fan_out"]) -> Float[Array, "P fan_in"]:
        return lax.dot_general(delta, self.w, (((1,), (1,)), ((), ())))


Params = tuple[Layer, ...]


class Pass(NamedTuple):
    """What each layer took in (h_l) and gave out before the nonlinearity (z_l)."""

    inputs: list[Float[Array, "P _fan_in"]]
    preactivations: list[Float[Array, "P _fan_out"]]

    @property
    def output(self) -> Float[Array, "P outputs"]:
        return self.preactivations[-1]


def full_precision() -> AbstractContextManager[Any]:
    """Run matrix products at the highest precision, unless the caller has chosen another."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def init(net: MLP, key: Array, input_dim: int, width: int) -> Params:
    """Draw the initial weights: one `Layer(w, b)` per layer, with `w` of shape (fan_in, fan_out).

    The dtype is JAX's default float. The draw is the same in float32 and in float64. With
    `b_std = 0` the biases start at zero.
    """
    input_dim, width = checks.whole("input_dim", input_dim), checks.whole("width", width)
    # The generator is slow to compile, and needs several times the memory of what it returns. So
    # all layers and widths are cut from blocks of two fixed sizes.
    count = count_parameters(net, input_dim, width)
    size = 2**17 if count <= 2**23 else 2**23
    blocks = [_normal_block(key, index, size) for index in range(math.ceil(count / size))]
    return _cut(net, blocks, input_dim, width)


@partial(jax.jit, static_argnames="size")
def _normal_block(key: Array, index: Int[Array, ""], size: int) -> Float[Array, " size"]:
    return jax.random.normal(jax.random.fold_in(key, index), (size,), jnp.float32)


@partial(jax.jit, static_argnums=(0, 2, 3))
def _cut(net: MLP, blocks: list[Float[Array, " size"]], input_dim: int, width: int) -> Params:
    normal = jnp.concatenate(blocks)
    layers, used = [], 0
    for fan_in, fan_out in layer_shapes(net, input_dim, width):
        w_end = used + fan_in * fan_out
        w = normal[used:w_end].reshape(fan_in, fan_out).astype(float)
        b = normal[w_end : (used := w_end + fan_out)].astype(float)
        if net.parameterization == "standard":
            w, b = net.w_std / math.sqrt(fan_in) * w, net.b_std * b
        layers.append(Layer(w, b if net.b_std else jnp.zeros_like(b)))
    return tuple(layers)


def gains(net: MLP, layer: int, fan_in: int) -> tuple[float, float]:
    """The factors (a, c) in a layer's `z = a h W + c b`. Layers count from 0."""
    if net.parameterization == "standard":
        return 1.0, 1.0
    scale = fan_in**-0.5 if net.parameterization == "mup" and layer == net.depth else 1.0
    return scale * net.w_std / math.sqrt(fan_in), scale * net.b_std


def forward(net: MLP, layers: Sequence[Affine], x: Float[Array, "P dim"]) -> Pass:
    """z_l = a_l h_l W_l + c_l b_l, with h_0 = x and h_{l+1} = φ(z_l)."""
    seen = Pass([], [])
    for index, layer in enumerate(layers):
        h = ACTIVATIONS[net.activation](seen.output) if index else x
        a, c = gains(net, index, h.shape[1])
        seen.inputs.append(h)
        seen.preactivations.append(a * layer.times(h) + c * layer.b[None])
    return seen


def backward(
    net: MLP, layers: Sequence[Affine], seen: Pass, cotangent: Float[Array, "P outputs"]
) -> list[Float[Array, "P _fan_out"]]:
    """The δ_l = ∂(cotangent · f)/∂z_l of every layer, one row per example.

    δ_{l-1} = φ'(z_{l-1}) ⊙ a_l δ_l W_lᵀ. The gradient of W_l is then a_l h_lᵀ δ_l.
    """
    deltas = [cotangent]
    for index in range(net.depth, 0, -1):
        z = seen.preactivations[index - 1]
        a, _ = gains(net, index, z.shape[1])
        _, pull_back = jax.vjp(ACTIVATIONS[net.activation], z)
        deltas.extend(pull_back(a * layers[index].times_transpose(deltas[-1])))
    return deltas[::-1]


def as_layers(net: MLP, params: Sequence[Any], x_shape: tuple[int, ...]) -> Params:
    """Return (w, b) pairs as layers, if they are those of `net` and fit inputs of this shape."""
    layers = tuple(Layer(jnp.asarray(w), jnp.ravel(jnp.asarray(b))) for w, b in params)
    dim, width = layers[0].w.shape
    shapes, expected = [layer.w.shape for layer in layers], layer_shapes(net, dim, width)
    if shapes != expected:
        raise ValueError(
            f"params has weights of shapes {shapes}, but this MLP needs {expected}; "
            "make them with ntklab.init and the same MLP"
        )
    if len(x_shape) != 2 or x_shape[1] != dim:
        raise ValueError(f"the inputs must have shape (examples, {dim}), not {x_shape}")
    return layers


def apply(net: MLP, params: Sequence[Any], x: ArrayLike) -> Float[Array, "P outputs"]:
    """The network's output f(x; w), for `x` of shape (P, input_dim). It can be differentiated."""
    x = jnp.asarray(x)
    with full_precision():
        return forward(net, as_layers(net, params, x.shape), x).output
