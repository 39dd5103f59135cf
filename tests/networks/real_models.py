"""Models with batch statistics, dropout and tokens, as users of each library would write them."""

import jax
import jax.numpy as jnp
import numpy as np

import ntklab


def linen(width, outputs, rate=0.0, keyword="train"):
    import flax.linen as nn

    def layers(x, train):
        h = nn.BatchNorm(use_running_average=not train, momentum=0.8)(nn.Dense(width)(x))
        return nn.Dense(outputs)(nn.Dropout(rate, deterministic=not train)(nn.tanh(h)))

    class Train(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return layers(x, train)

    class Deterministic(nn.Module):
        @nn.compact
        def __call__(self, x, *, deterministic=True):
            return layers(x, not deterministic)

    class Fixed(nn.Module):
        @nn.compact
        def __call__(self, x):
            return layers(x, True)

    return {"train": Train, "deterministic": Deterministic, "none": Fixed}[keyword]()


def nnx_module(width, outputs, rngs, rate=0.0):
    from flax import nnx

    return nnx.Sequential(
        nnx.Linear(3, width, rngs=rngs),
        nnx.BatchNorm(width, momentum=0.8, rngs=rngs),
        nnx.tanh,
        nnx.Dropout(rate, rngs=rngs),
        nnx.Linear(width, outputs, rngs=rngs),
    )


def plain(width, outputs, rate=0.0):
    def init(key, x):
        first, last = jax.random.split(key)
        params = {
            "first": jax.random.normal(first, (x.shape[1], width)),
            "last": jax.random.normal(last, (width, outputs)),
        }
        return params, {"mean": jnp.zeros(width), "variance": jnp.ones(width), "count": 0}

    def apply(params, state, x, key, training):
        h = x @ params["first"]
        mean, variance = (h.mean(0), h.var(0)) if training else (state["mean"], state["variance"])
        h = jnp.tanh((h - mean[None]) / jnp.sqrt(variance[None] + 1e-3))
        if training:
            state = {
                "mean": 0.8 * state["mean"] + 0.2 * mean,
                "variance": 0.8 * state["variance"] + 0.2 * variance,
                "count": state["count"] + 1,
            }
            h = h * jax.random.bernoulli(key, 1 - rate, h.shape) / (1 - rate)
        return h @ params["last"] / width**0.5, state

    return ntklab.Stateful(init, apply)


def transformer(width, outputs, rate=0.0):
    """It takes {"tokens": int[T], "mask": bool[T]}, and has a vocabulary of 5."""
    import flax.linen as nn

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            h = nn.Embed(5, width)(x["tokens"])
            mask = nn.combine_masks(nn.make_causal_mask(x["tokens"]), x["mask"][:, None, None])
            attention = nn.MultiHeadDotProductAttention(2, dropout_rate=rate)
            h += attention(nn.LayerNorm()(h), mask=mask, deterministic=not train)
            return nn.Dense(outputs)(nn.tanh(h))

    return Transformer()


def token_task(train=6, test=4, length=4):
    """Each sequence has a length of its own, and its labels are ignored beyond that."""
    rng, count = np.random.default_rng(0), train + test
    mask = np.arange(length) < rng.integers(2, length + 1, (count, 1))
    x = {"tokens": rng.integers(0, 5, (count, length)), "mask": mask}
    y = np.where(mask, np.roll(x["tokens"], 1, axis=1), -1)
    parts = (
        {name: a[rows] for name, a in x.items()} for rows in np.split(np.arange(count), [train])
    )
    return ntklab.Task(next(parts), y[:train], next(parts), y[train:], as_is=True)


def linear_with_dropout(width, outputs):
    def apply(w, state, x, key, training):
        return (x * jax.random.bernoulli(key, 0.5, x.shape) * 2 if training else x) @ w, state

    return ntklab.Stateful(lambda key, x: (jax.random.normal(key, (3, outputs)), None), apply)
