"""Flax models as people write them, with no thought of how they scale with the width."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import ntklab

VOCABULARY, LENGTH = 11, 4


class Dense(nn.Module):
    width: int
    outputs: int
    mistake: str = ""

    @nn.compact
    def __call__(self, x):
        h = nn.tanh(nn.Dense(self.width, name="first")(x.reshape(len(x), -1)))
        h = nn.Dense(self.width, name="hidden", kernel_init=nn.initializers.normal(0.2))(h)
        h = nn.tanh(h / self.width**0.5 if self.mistake == "twice" else h)
        if self.mistake == "gate":  # no mistake, but an array that neither grows nor ends the model
            h *= self.param("gate", nn.initializers.ones, ())
        logits = nn.Dense(self.outputs, name="a_readout")(h)
        return nn.tanh(logits) if self.mistake == "tanh" else logits


class ConvNet(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x):
        for window in 3, 2:
            x = nn.relu(nn.Conv(self.width, (window, window), 2)(x))
        return nn.Dense(self.outputs)(x.reshape(len(x), -1))


class ResNet(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x):
        h = nn.Dense(self.width)(x.reshape(len(x), -1))
        for _ in range(2):
            h += nn.Dense(self.width)(nn.gelu(nn.Dense(self.width)(nn.LayerNorm()(h))))
        return nn.Dense(self.outputs)(nn.LayerNorm()(h))


class Transformer(nn.Module):
    width: int
    outputs: int
    tied: bool = False
    heads: int = 0  # 0: as many as keep their size
    scores: str = "root"
    dropout: float = 0.0

    @nn.compact
    def __call__(self, tokens, train=False):
        embed = nn.Embed(VOCABULARY, self.width, embedding_init=nn.initializers.normal(0.3))
        h = embed(tokens) + nn.Embed(LENGTH, self.width)(jnp.arange(LENGTH))

        def attend(query, key, value, mask=None):
            query = query / query.shape[-1] ** (0.5 if self.scores == "size" else 0)
            return nn.dot_product_attention(query, key, value, mask=mask)

        attention = nn.SelfAttention(self.heads or self.width // 8, attention_fn=attend)
        h += attention(nn.LayerNorm()(h), mask=nn.make_causal_mask(tokens))
        inner = nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(h)))
        h += nn.Dropout(self.dropout, deterministic=not train)(nn.Dense(self.width)(inner))
        h = nn.LayerNorm()(h)
        return embed.attend(h) if self.tied else nn.Dense(self.outputs)(h)


def token_task(train=12, test=6):
    """Each position's label is the token before it."""
    x = np.random.default_rng(0).integers(0, VOCABULARY, (train + test, LENGTH))
    y = np.roll(x, 1, axis=1)
    y[0, 0] = VOCABULARY - 1
    return ntklab.Task(x[:train], y[:train], x[train:], y[train:], as_is=True)
