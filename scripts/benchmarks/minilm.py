"""The sentence encoder all-MiniLM-L6-v2 with a new head, written by hand in JAX.

The weights (90 MB, Apache 2.0) are by the Sentence Transformers project, and download by name.
"""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, SIZE = 6, 12, 384


def pretrained_params(outputs=2):
    """The pretrained weights by their names, and a random head that gives logits of size 1/2."""
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    params = {name: w for name, w in stored.items() if not ("pooler" in name or "_ids" in name)}
    head = np.random.default_rng(0).standard_normal((outputs, SIZE), np.float32) / 2
    return params | {"head.weight": head, "head.bias": np.zeros(outputs, np.float32)}


def forward(params, tokens):
    """The head's outputs on rows of tokens, which are padded with 0."""

    def dense(name, h):
        return h @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def normalized(name, h):
        h = jax.nn.standardize(h, epsilon=1e-12)
        return h * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    is_word = tokens > 0
    h = jnp.take(params["embeddings.word_embeddings.weight"], tokens, axis=0)
    h += params["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    h = normalized("embeddings", h + params["embeddings.token_type_embeddings.weight"][0])
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        query, key, value = (
            dense(f"{layer}.attention.self.{name}", h).reshape(*tokens.shape, HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bshd,bthd->bhst", query, key) / (SIZE / HEADS) ** 0.5
        shares = jax.nn.softmax(jnp.where(is_word[:, None, None], scores, -1e9))
        mixed = jnp.einsum("bhst,bthd->bshd", shares, value).reshape(h.shape)
        h += dense(f"{layer}.attention.output.dense", mixed)
        h = normalized(f"{layer}.attention.output", h)
        inner = jax.nn.gelu(dense(f"{layer}.intermediate.dense", h), approximate=False)
        h = normalized(f"{layer}.output", h + dense(f"{layer}.output.dense", inner))
    sentence = (h * is_word[..., None]).sum(axis=1)
    return dense("head", sentence / jnp.linalg.norm(sentence, axis=1, keepdims=True))
