"""Flax NNX modules, as parameters and inside a function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jacobian, normal

import ntklab
from ntklab import Data, Model, Training

# NNX uses JAX's internals, so it often cannot be imported beside the newest JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
X = normal(6, 3).astype("f")


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(3, 3, rngs=rngs)
        self.again = self.first
        self.norm = nnx.BatchNorm(3, use_running_average=True, rngs=rngs)
        self.drop = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

    def __call__(self, x):
        return self.again(self.drop(jnp.tanh(self.norm(self.first(x)))))


def test_of_an_nnx_module_each_parameter_counts_once():
    module = Tied(nnx.Rngs(0))
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    with jax.numpy_rank_promotion("allow"):
        j = jacobian(lambda p: nnx.merge(graph, p, rest, copy=True)(X), params)
    expected = np.einsum("pin,qin->pq", j, j) / j.shape[1]
    kernel = ntklab.empirical_ntk(lambda module, x: module(x), module, X)
    np.testing.assert_allclose(kernel, expected, atol=1e-4)


def test_an_nnx_modules_running_means_are_not_trained():
    def build(width, outputs):
        def init(key, x):
            rngs = nnx.Rngs(key)
            norm = nnx.BatchNorm(width, use_running_average=True, rngs=rngs)
            first, last = nnx.Linear(3, width, rngs=rngs), nnx.Linear(width, outputs, rngs=rngs)
            return nnx.Sequential(first, norm, last)

        return init, lambda module, x: module(x)

    task = ntklab.load_task(Data(dim=3, train=6, test=4))
    norm = ntklab.train(Model(build), task, 8, Training(steps=5, checkpoints=1)).params.layers[1]
    assert not np.any(norm.mean[...]) and np.all(norm.var[...] == 1) and np.any(norm.bias[...])


def test_an_nnx_module_that_was_updated_gets_its_new_kernel():
    features = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))

    def f(w, x):
        return features(x) @ w

    for matrix in normal(2, 3, 2).astype("f"):
        features.kernel[...] = jnp.asarray(matrix)
        kernel = ntklab.empirical_ntk(f, np.ones((2, 1), "f"), X)
        np.testing.assert_allclose(kernel, X @ matrix @ matrix.T @ X.T, rtol=1e-4, atol=1e-6)
