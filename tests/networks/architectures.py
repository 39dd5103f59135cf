"""Architectures that people have, in plain JAX, linen and NNX, written with no thought of muP.

Each shows its layers to a test by `tap`, so that the test can measure them without ntklab.
"""

from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

VOCABULARY, HEAD = 20, 8
_rng = np.random.default_rng(0)
VECTORS = _rng.standard_normal((4, 5), np.float32)
TOKENS = _rng.integers(0, VOCABULARY, (2, 4))
IMAGES = _rng.standard_normal((2, 4, 4, 2), np.float32)
_listeners = []


def tap(name, value):
    """Show a layer to any test that listens. A name with a * is at or behind a fixed-size layer."""
    for found in _listeners:
        found[name] = value
    return value


@contextmanager
def tapped():
    _listeners.append({})
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def plain(apply, **shapes):
    """(init, apply) for arrays of these shapes, each with a variance of 1 over its fan-in."""

    def init(key, x):
        keys = jax.random.split(key, len(shapes))
        pairs = zip(keys, shapes.items(), strict=True)
        return {name: jax.random.normal(k, s) / s[-2] ** 0.5 for k, (name, s) in pairs}

    return init, apply


def _features(p, x):
    return jnp.tanh(tap("hidden", jnp.tanh(tap("first", x @ p["first"])) @ p["hidden"]))


def latent(width, outputs, normalized=False):
    def apply(p, x):
        code = tap("latent*", _features(p, x) @ p["encode"])
        code = jax.nn.standardize(code) if normalized else code
        return jnp.tanh(tap("decoded*", code @ p["decode"])) @ p["readout"]

    shapes = {"encode": (width, 8), "decode": (8, width), "readout": (width, outputs)}
    return plain(apply, first=(5, width), hidden=(width, width), **shapes)


def two_readouts(width, outputs, form=lambda policy, value, h: (policy, value)):
    def apply(p, x):
        h = _features(p, x)
        return form(h @ p["policy"], h @ p["value"], h)

    shapes = {"policy": (width, outputs), "value": (width, 1)}
    return plain(apply, first=(5, width), hidden=(width, width), **shapes)


def ending(width, outputs, end=lambda f, x: jax.nn.log_softmax(f)):
    def apply(p, x):
        return end(_features(p, x) @ p["readout"] + p["bias"], x)

    shapes = {"readout": (width, outputs), "bias": (1, outputs)}
    return plain(apply, first=(5, width), hidden=(width, width), **shapes)


def capped(width, outputs, cap=128):
    inner = min(width, cap)
    shapes = {"first": (5, width), "hidden": (width, inner), "readout": (inner, outputs)}
    return plain(lambda p, x: _features(p, x) @ p["readout"], **shapes)


def scaled_embedding(width, outputs, factor=None):
    def apply(p, tokens):
        h = tap("embedded", p["table"][tokens] * (factor or width**0.5))
        h = h + tap("hidden", jnp.tanh(jax.nn.standardize(h) @ p["hidden"]))
        return jax.nn.standardize(h) @ p["readout"]

    shapes = {"hidden": (width, width), "readout": (width, outputs)}
    return plain(apply, table=(VOCABULARY, width), **shapes)


def attention(width, outputs, power=0.5, head=None, cap=False, blocks=0):
    """Two heads that grow, unless `head` is their size. Any `blocks` are scanned."""
    size = head or width // 2

    def block(h, w):
        q, k, v = ((h @ w[name]).reshape(*h.shape[:2], -1, size) for name in "qkv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / size**power
        weights = jax.nn.softmax(30 * jnp.tanh(scores / 30) if cap else scores)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(h.shape) @ w["o"]
        return h + mixed, {"q": q, "scores" + "*" * (not head): scores, "mixed": mixed}

    def apply(p, tokens):
        h, weights = 4 * p["table"][tokens], {name: p[name] for name in "qkvo"}
        h, layers = jax.lax.scan(block, h, weights) if blocks else block(h, weights)
        for name, value in layers.items():
            tap(name, value)
        return jax.nn.standardize(h) @ p["readout"]

    matrices = dict.fromkeys("qkvo", (blocks, width, width) if blocks else (width, width))
    return plain(apply, table=(VOCABULARY, width), readout=(width, outputs), **matrices)


def scanned_adapters(width, outputs):
    def block(h, w):
        down = h @ w["down"]
        h = h + jnp.tanh(h @ w["hidden"]) + jnp.tanh(down) @ w["up"]
        return h, (down, h)

    def apply(p, x):
        stacked = {name: p[name] for name in ("hidden", "down", "up")}
        h, (down, stream) = jax.lax.scan(block, x @ p["first"], stacked)
        tap("down*", down), tap("stream", stream)
        return h @ p["readout"]

    stacks = {"hidden": (2, width, width), "down": (2, width, 4), "up": (2, 4, width)}
    return plain(apply, first=(5, width), readout=(width, outputs), **stacks)


def _rotated(x):
    """Rotary position embeddings, for (batch, position, head, unit)."""
    angles = np.arange(x.shape[1])[:, None, None] * 100.0 ** -np.linspace(0, 1, HEAD // 2)
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = np.cos(angles)[None], np.sin(angles)[None]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Llama(nn.Module):
    """Grouped-query attention, SwiGLU and RMSNorm. It may have one key head, or experts."""

    width: int
    outputs: int
    one_key_head: bool = False
    experts: int = 0
    tied: bool = False

    @nn.compact
    def __call__(self, tokens):
        dense, heads = partial(nn.DenseGeneral, use_bias=False), self.width // HEAD
        shared, star = (1, "*") if self.one_key_head else (heads // 2, "")
        embed = nn.Embed(VOCABULARY, self.width)
        h = tap(
            "embedded", embed(tokens) + nn.Embed(8, self.width)(np.arange(tokens.shape[1])[None])
        )
        x = nn.RMSNorm()(h)
        q = tap("q", dense((heads, HEAD), name="q")(x))
        k, v = (tap(name + star, dense((shared, HEAD), name=name)(x)) for name in "kv")
        mixed = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        h += tap("o" + star, dense(self.width, axis=(-2, -1), name="o")(mixed))
        x = nn.RMSNorm()(h)

        def swiglu(name):
            gate, up = (dense(2 * self.width, name=f"{part}{name}")(x) for part in ("gate", "up"))
            inner = nn.silu(tap(f"gate{name}{star}", gate)) * up
            return tap(f"down{name}{star}", dense(self.width, name=f"down{name}")(inner))

        if self.experts:
            shares = nn.softmax(tap("router*", dense(self.experts, name="router")(x)))
            h += sum(shares[..., e, None] * swiglu(e) for e in range(self.experts))
        else:
            h += swiglu("")
        h = nn.RMSNorm()(h)
        return embed.attend(h) if self.tied else dense(self.outputs, name="readout")(h)


class UNet(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x):
        def layer(name, x, features, **more):
            convolution = nn.ConvTranspose if name == "up" else nn.Conv
            z = tap(name, convolution(features, (2, 2), name=name, **more)(x))
            return nn.silu(nn.GroupNorm(4)(z))

        top = layer("top", x, self.width)
        bottom = layer("down", top, 2 * self.width, strides=2)
        both = jnp.concatenate([top, layer("up", bottom, self.width, strides=(2, 2))], axis=-1)
        return nn.Conv(self.outputs, (1, 1))(layer("joined", both, self.width))


class NormalizedCode(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x, train=False):
        h = nn.relu(nn.Dense(self.width)(x))
        code = nn.BatchNorm(not train)(nn.Dense(8)(h))
        h = nn.relu(nn.Dense(self.width)(code))
        return nn.Dense(self.outputs)(h)


class LSTM(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, tokens):
        x = tap("embedded", nn.Embed(VOCABULARY, self.width)(tokens))
        (cell, _), h = nn.RNN(nn.OptimizedLSTMCell(self.width), return_carry=True)(x)
        tap("cell", cell)
        return nn.Dense(self.outputs)(tap("state", h))


class TopTwoExperts(nnx.Module):
    """Each example goes to two of four experts, whose matrices are picked from a stack."""

    def __init__(self, width, outputs, rngs):
        self.first, self.router = nnx.Linear(5, width, rngs=rngs), nnx.Linear(width, 4, rngs=rngs)
        self.experts = nnx.Param(jax.random.normal(rngs(), (4, width, width)) / width**0.5)
        self.readout = nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, x):
        h = jnp.tanh(tap("first", self.first(x)))
        best, chosen = jax.lax.top_k(tap("router*", self.router(h)), 2)
        each = jnp.tanh(jnp.einsum("bi,beio->beo", h, self.experts[...][chosen]))
        return self.readout(h + (jax.nn.softmax(best)[..., None] * each).sum(axis=1))


class ScannedBlocks(nnx.Module):
    def __init__(self, width, outputs, rngs):
        self.first = nnx.Linear(5, width, rngs=rngs)
        make = nnx.vmap(lambda key: nnx.Linear(width, width, rngs=nnx.Rngs(key)))
        self.blocks = make(jax.random.split(rngs(), 3))
        self.readout = nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, x):
        @nnx.scan
        def block(h, layer):
            z = layer(jax.nn.standardize(h))
            return h + jax.nn.gelu(z), z

        h, inner = block(tap("first", self.first(x)), self.blocks)
        tap("blocks", inner)
        return self.readout(h)


class Case(NamedTuple):
    build: Any
    x: Any = VECTORS
    bottlenecks: tuple = ()
    """Its fixed-size layers between wide ones, for which muP under SGD is refused."""
    refusal: str = ""
    remedy: Any = None
    """The options that follow that refusal's remedy."""


HEADS = "heads of this attention grow.*divide by d"
CASES = {
    "latent code": Case(latent, bottlenecks=("encode",)),
    "one key and value head": Case(
        partial(Llama, one_key_head=True), TOKENS, ("k/kernel", "v/kernel")
    ),
    "mixture of experts": Case(partial(Llama, experts=2), TOKENS, ("router/kernel",)),
    "top two experts": Case(TopTwoExperts, bottlenecks=("router/kernel/value",)),
    "adapters in a scan": Case(scanned_adapters, bottlenecks=("down",)),
    "two readouts in a tuple": Case(two_readouts),
    "two readouts in a dict": Case(
        partial(two_readouts, form=lambda p, v, h: {"p": p, "v": jnp.tanh(v), "features": h})
    ),
    "softmax at the end": Case(ending),
    "Llama": Case(Llama, TOKENS),
    "tied Llama": Case(partial(Llama, tied=True), TOKENS),
    "U-Net": Case(UNet, IMAGES),
    "LSTM": Case(LSTM, TOKENS),
    "scanned blocks": Case(ScannedBlocks),
    "embedding times its root": Case(
        scaled_embedding, TOKENS, (), "initial size of table.*Use a constant", {"factor": 32**0.5}
    ),
    "capped hidden size": Case(capped, VECTORS, (), "leave out any cap", {"cap": 10**9}),
    "growing heads with a tanh": Case(
        partial(attention, cap=True), TOKENS, (), HEADS, {"power": 1}
    ),
    "growing heads in a scan": Case(partial(attention, blocks=2), TOKENS, (), HEADS, {"head": 8}),
}
