"""The public kernels under jit, grad and vmap."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import normal

import ntklab
from ntklab import MLP
from ntklab.config.descriptions.activations import ACTIVATIONS

X, OTHERS, MIX = normal(3, 2), normal(4, 2, seed=1), normal(3, 3, seed=2)
KERNELS = ntklab.analytic_ntk, ntklab.analytic_nngp


def finite_differences(function, x, h=1e-5):
    steps = h * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + s) - function(x - s)) / (2 * h) for s in steps], x.shape)


def check_value_and_gradient(kernel):
    """Of a sum over pairs of different inputs, and over pairs that coincide."""

    def total(x):
        return (MIX * kernel(x)).sum() + kernel(x, OTHERS).sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(X)
    np.testing.assert_allclose(value, total(X), rtol=1e-8)
    np.testing.assert_allclose(gradient, finite_differences(total, X), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("activation", "kernel"),
    [
        pytest.param(name, kernel, marks=[] if name == "relu" and not i else pytest.mark.slow)
        for name in ACTIVATIONS
        for i, kernel in enumerate(KERNELS)
    ],
)
def test_the_analytic_gradient_matches_finite_differences(x64, activation, kernel):
    check_value_and_gradient(partial(kernel, MLP(activation=activation)))


def test_the_empirical_gradient_matches_finite_differences(x64):
    net = MLP(activation="erf", outputs=2)
    params = ntklab.init(net, jax.random.key(0), 2, 5)
    check_value_and_gradient(partial(ntklab.empirical_ntk, net, params))


def test_a_functions_kernel_has_gradients_in_the_inputs_and_the_weights(x64):
    def f(w, x):
        return jax.numpy.tanh(x @ w) @ w.T

    def total(w):
        return (MIX * ntklab.empirical_ntk(f, w, X)).sum()

    w = normal(2, 5, seed=3)
    check_value_and_gradient(partial(ntklab.empirical_ntk, f, w))
    np.testing.assert_allclose(jax.jit(jax.grad(total))(w), finite_differences(total, w), rtol=1e-6)


def test_a_known_gradient_in_float32():
    def kernel(x):
        return ntklab.analytic_ntk(MLP(), x[None], [[-0.3, 1.0]])[0, 0]

    gradient = jax.jit(jax.grad(kernel))(np.array([1, 0.5], "f"))
    np.testing.assert_allclose(gradient, [0.25884, 1.51198], atol=1e-5)


@pytest.mark.parametrize("bias", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "activation",
    [pytest.param(name, marks=[] if name == "relu" else pytest.mark.slow) for name in ACTIVATIONS],
)
def test_the_gradient_is_finite_at_equal_parallel_and_zero_inputs(x64, activation, bias):
    net, x = MLP(activation=activation, bias=bias), X[[0, 0, 0, 0, 0]] * np.c_[[1, 1, 2, -1, 0]]
    assert np.isfinite(jax.jit(jax.grad(lambda x: ntklab.analytic_ntk(net, x).sum()))(x)).all()


def test_at_a_cusp_the_gradient_is_the_mean_of_the_two_sides(x64):
    def kernel(x):
        return ntklab.analytic_ntk(MLP(), x[None], X[:1])[0, 0]

    expected = finite_differences(kernel, X[0], h=1e-4)
    np.testing.assert_allclose(jax.jit(jax.grad(kernel))(X[0]), expected, rtol=1e-3)


def test_vmap_maps_over_inputs_and_over_weights(x64):
    net, sets = MLP(parameterization="mup"), np.stack([X, OTHERS[:3]])
    kernel = partial(ntklab.analytic_nngp, net, width=5)
    np.testing.assert_allclose(jax.jit(jax.vmap(kernel))(sets), list(map(kernel, sets)), rtol=1e-12)
    draws = [ntklab.init(net, jax.random.key(seed), 2, 5) for seed in (0, 1)]
    kernel = partial(ntklab.empirical_ntk, net, x1=X)
    stacked = jax.tree.map(lambda *each: np.stack(each), *draws)
    np.testing.assert_allclose(jax.jit(jax.vmap(kernel))(stacked), list(map(kernel, draws)))


def test_concrete_inputs_inside_jit_give_the_same_kernel():
    inside = jax.jit(lambda a: a * ntklab.analytic_ntk(MLP(), X))(1.0)
    np.testing.assert_allclose(inside, ntklab.analytic_ntk(MLP(), X), rtol=1e-6)
