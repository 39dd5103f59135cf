"""Users' models for the tests of `predict`, and the mean of trained networks to judge it by."""

import tempfile
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from helpers import computed, normal

import ntklab


def residual(width, outputs, dropout=0.0):
    """A plain residual MLP with the usual initial weights, and any dropout before its readout."""

    def init(key, x):
        shapes = (x[0].size, width), (width, width), (width, outputs)
        keys = jax.random.split(key, 3)
        return [
            jax.random.normal(k, s) / s[0] ** 0.5 for k, s in zip(keys, shapes, strict=True)
        ], {}

    def apply(params, state, x, key, training):
        h = x.reshape(len(x), -1) @ params[0]
        h = jax.nn.relu(h + jax.nn.gelu(h) @ params[1])
        if training and dropout:
            h = h * jax.random.bernoulli(key, 1 - dropout, h.shape) / (1 - dropout)
        return h @ params[2], state

    if dropout:
        return ntklab.Stateful(init, apply)
    return lambda key, x: init(key, x)[0], lambda params, x: apply(params, {}, x, None, False)[0]


def small_tanh(width, outputs, spread=0.005):
    """An MLP of depth 2 with an output bias, whose initial weights are too small to be lazy."""

    def init(key, x):
        shapes = (x[0].size, width), (width, width), (width, outputs)
        keys = jax.random.split(key, 3)
        weights = [spread * jax.random.normal(k, s) for k, s in zip(keys, shapes, strict=True)]
        return weights, jnp.zeros((1, outputs))

    def apply(params, x):
        (first, second, readout), bias = params
        return jnp.tanh(jnp.tanh(x.reshape(len(x), -1) @ first) @ second) @ readout + bias

    return init, apply


def _relu_network(params, x):
    first, second, head = params
    return jax.nn.relu(jax.nn.relu(x.reshape(len(x), -1) @ first) @ second) @ head


def zero_head(dim, outputs=1, width=128, seed=0, gain=0.5):
    """A pretrained relu network of depth 2, whose head is zero."""
    first, second = normal(dim, width, seed=seed), normal(width, width, seed=seed + 1)
    weights = gain * first / dim**0.5, gain * second / width**0.5, np.zeros((width, outputs))
    return ntklab.Pretrained(_relu_network, weights)


def trained(config, seeds, data=None, resample=True):
    """The mean test error of a sweep's networks by width and step, and its standard error.

    Each seed has its own training set. Those that diverge are left out, as `predict` leaves them.
    """
    values = {"data": {"resample": resample}, "training": {"compare": False}}
    with tempfile.TemporaryDirectory() as folder:
        errors = computed(replace(config.with_values(values), seeds=seeds), folder, data).test_error
    count = errors.count("seed")
    spread = errors.std("seed", ddof=min(seeds - 1, 1)) / np.sqrt(count)
    return errors.mean("seed").where(count > seeds / 2), spread
