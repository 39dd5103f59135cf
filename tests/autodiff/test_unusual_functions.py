"""The kernel of a function with state, randomness, complex numbers or half precision."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jacobian, normal

import ntklab
from ntklab import Data, Model

X = normal(6, 3).astype("f")
W = {"in": normal(3, 8).astype("f"), "out": normal(8, 1, seed=1).astype("f")}
PATHS = {
    "plain": lambda f: ntklab.empirical_ntk(f, W, X),
    "jit": lambda f: jax.jit(lambda w, x: ntklab.empirical_ntk(f, w, x))(W, X),
    "one row": lambda f: ntklab.empirical_ntk(f, W, X[:1], X),
    "vmap": lambda f: jax.vmap(lambda x: ntklab.empirical_ntk(f, W, x))(X.reshape(2, 3, 3)),
}


def by_jacobian(function, params):
    with jax.numpy_rank_promotion("allow"):
        j = jacobian(function, params).astype(float)
    return np.einsum("pin,qin->pq", j, j) / j.shape[1]


@pytest.mark.parametrize("path", PATHS)
def test_batch_statistics_are_refused_on_every_path(path):
    def f(w, x):
        h = x @ w["in"]
        return jnp.tanh((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5)) @ w["out"]

    with pytest.raises(ntklab.Refusal, match="as batch statistics do"):
        PATHS[path](f)


@pytest.mark.parametrize("path", PATHS)
def test_dropout_with_a_fixed_key_is_refused_by_its_name(path):
    def f(w, x):
        h = jnp.tanh(x @ w["in"])
        return (h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape)) @ w["out"]

    with pytest.raises(ntklab.Refusal, match="as dropout does"):
        PATHS[path](f)


def test_linens_running_statistics_are_not_differentiated():
    module = nn.Sequential([nn.Dense(8), nn.BatchNorm(True), nn.tanh, nn.Dense(1)])
    with jax.numpy_rank_promotion("allow"):
        variables = module.init(jax.random.key(0), X)
    expected = by_jacobian(
        lambda p: module.apply(variables | {"params": p}, X), variables["params"]
    )
    for f in module.apply, lambda v, x: module.apply(v, x):
        np.testing.assert_allclose(ntklab.empirical_ntk(f, variables, X), expected, atol=1e-4)


def test_complex_weights_and_outputs_are_refused():
    mixed = W | {"phase": np.ones(8, "complex64")}

    def apply(w, x):
        return abs(x @ w["in"] * w["phase"]) @ w["out"]

    with pytest.raises(ntklab.Refusal, match=r"complex weights \(phase\)"):
        ntklab.empirical_ntk(apply, mixed, X)
    with pytest.raises(ntklab.Refusal, match=r"complex weights \(phase\)"):
        model = Model(lambda width, outputs: (lambda key, x: mixed, apply))
        ntklab.train(model, ntklab.load_task(Data(dim=3)), 8)
    with pytest.raises(ntklab.Refusal, match="real and imaginary parts as two outputs"):
        ntklab.empirical_ntk(lambda w, x: jnp.exp(1j * x @ w["in"]), W, X)


@pytest.mark.parametrize("inputs", ["float32", "bfloat16"])
def test_a_bfloat16_model_has_no_negative_eigenvalues(inputs):
    def f(w, x):
        return x.astype(jnp.bfloat16) @ w

    x, w = jnp.asarray(normal(200, 5), inputs), jnp.ones((5, 1), jnp.bfloat16)
    kernel, rounded = ntklab.empirical_ntk(f, w, x), np.asarray(x.astype(jnp.bfloat16), float)
    np.testing.assert_allclose(kernel, rounded @ rounded.T, atol=1e-5)
    with pytest.warns(ntklab.NTKLabWarning, match="rank 5 of 200"):
        fit = ntklab.kernel_regression(kernel, rounded[:, 0], kernel)
    np.testing.assert_allclose(np.ravel(fit.prediction), rounded[:, 0], atol=1e-3)


def test_a_float16_model_does_not_overflow_on_pixels():
    x = np.random.default_rng(0).integers(0, 256, (4, 20)).astype("f")
    kernel = ntklab.empirical_ntk(lambda w, x: x.astype(w.dtype) @ w, np.zeros((20, 1), "f2"), x)
    assert kernel.max() > 65504
    np.testing.assert_allclose(kernel, x @ x.T)
