import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from helpers import normal, reference
from hypothesis import given
from hypothesis import strategies as st
from networks.by_stax import stax_network

import ntklab
from ntklab.config.descriptions.activations import ACTIVATIONS
from ntklab.kernels.mlp_limit import MLPLimit

REFERENCE = reference("kernels")


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda c: f"{c['activation']}{c['depth']}")
def test_matches_the_reference_without_warnings(case, recwarn):
    net = ntklab.MLP(case["depth"], case["activation"], case["w_std"], case["b_std"])
    for kind, kernel in ("ntk", ntklab.analytic_ntk), ("nngp", ntklab.analytic_nngp):
        value = kernel(net, REFERENCE["x"])
        assert value.dtype == np.float64
        # The reference's quadrature of tanh is off by up to 2.2e-6. The next test is the sharp one.
        np.testing.assert_allclose(
            value, case[kind], rtol=3e-6 if net.activation == "tanh" else 1e-6
        )
    assert not recwarn.list


@pytest.mark.parametrize("case", [c for c in REFERENCE["cases"] if c["activation"] == "tanh"])
def test_the_tanh_diagonal_equals_a_fine_quadrature(case):
    net, z = (
        ntklab.MLP(case["depth"], "tanh", case["w_std"], case["b_std"]),
        np.linspace(-9, 9, 901),
    )
    mean = partial(np.average, axis=1, weights=np.exp(-(z**2) / 2))
    ntk = q = net.w_std**2 * np.mean(np.square(REFERENCE["x"]), axis=1) + net.b_std**2
    for _ in range(net.depth):
        h = np.tanh(np.outer(q**0.5, z))
        q = net.w_std**2 * mean(h**2) + net.b_std**2
        ntk = q + net.w_std**2 * mean((1 - h**2) ** 2) * ntk
    np.testing.assert_allclose(ntklab.analytic_ntk(net, REFERENCE["x"]).diagonal(), ntk, rtol=1e-8)


@given(st.sampled_from(["relu", "erf", "gelu"]), st.integers(0, 10**6), st.sampled_from([1, 4, 6]))
def test_is_a_kernel_whatever_the_blocks_and_the_order(activation, seed, block):
    net, x = ntklab.MLP(activation=activation), normal(6, 3, seed=seed)
    kernel, order = ntklab.analytic_ntk(net, x), np.random.default_rng(seed).permutation(6)
    assert (kernel == kernel.T).all() and np.linalg.eigvalsh(kernel)[0] > 0
    np.testing.assert_allclose(ntklab.analytic_ntk(net, x, block_size=block), kernel, rtol=1e-11)
    shuffled = ntklab.analytic_ntk(net, x[order], x, block_size=block)
    np.testing.assert_allclose(shuffled, kernel[order], rtol=1e-11)


@pytest.mark.parametrize("parameterization", ["ntk", "mup", "standard"])
def test_is_the_mean_of_wide_networks(parameterization):
    net, x = ntklab.MLP(parameterization=parameterization), normal(4, 3)
    draws = [ntklab.init(net, jax.random.key(seed), 3, 512) for seed in range(40)]
    mean = np.mean([ntklab.empirical_ntk(net, params, x) for params in draws], axis=0)
    limit = ntklab.analytic_ntk(net, x, width=512)
    assert np.linalg.norm(mean - limit) < 0.05 * np.linalg.norm(limit)


@pytest.mark.parametrize("activation", ["silu", "leaky_relu", "abs", "sin", "identity"])
def test_each_further_activation_has_the_limit_of_wide_networks(activation):
    net, x = ntklab.MLP(2, activation, 1.1, 0.3), normal(4, 3)
    draws = [ntklab.init(net, jax.random.key(seed), 3, 512) for seed in range(40)]
    mean = np.mean([ntklab.empirical_ntk(net, params, x) for params in draws], axis=0)
    limit = ntklab.analytic_ntk(net, x)
    assert np.linalg.norm(mean - limit) < 0.05 * np.linalg.norm(limit)


@pytest.mark.parametrize(
    "activation",
    [
        pytest.param(name, marks=[] if name == "silu" else pytest.mark.slow)
        for name, row in ACTIVATIONS.items()
        if not row.kink
    ],
)
def test_one_smooth_layer_equals_a_quadrature(activation):
    row, x = ACTIVATIONS[activation], np.array([[2.0, 0.5], [-0.4, 1.5]])
    z, weights = np.linspace(-9, 9, 721), np.exp(-(np.linspace(-9, 9, 721) ** 2) / 2)
    weights, root = weights / weights.sum(), np.linalg.cholesky(x @ x.T + 0.01)
    u, v = root[0, 0] * z, root[1, 0] * z[:, None] + root[1, 1] * z[None]
    values, slopes = (weights * f(u) @ f(v) @ weights for f in (row.function, row.slope))
    expected = 2 * values + 0.01 + 2 * slopes * (x[0] @ x[1] + 0.01)
    assert ntklab.analytic_ntk(ntklab.MLP(1, activation), x)[0, 1] == pytest.approx(expected, 1e-8)


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
def test_without_biases_they_are_gone_from_the_kernels_too(x64, parameterization):
    net, x = ntklab.MLP(parameterization=parameterization, bias=False), normal(4, 3)
    params, (_, _, kernel) = ntklab.init(net, jax.random.key(0), 3, 16), stax_network(net, 16)
    for function in (
        partial(ntklab.analytic_ntk, net, width=16),
        partial(ntklab.empirical_ntk, net, params),
    ):
        np.testing.assert_allclose(function(3 * x), 9 * function(x), rtol=1e-10)  # homogeneous
    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(lambda x: kernel(x, None, "ntk"))(x)
    np.testing.assert_allclose(ntklab.analytic_ntk(net, x, width=16), expected, rtol=1e-7)


def test_standard_needs_a_width():
    with pytest.raises(ValueError, match="pass width"):
        ntklab.analytic_ntk(ntklab.MLP(parameterization="standard"), normal(2, 2))


def test_tanh_is_accurate_or_refused():
    net, z = ntklab.MLP(1, "tanh", w_std=1.0, b_std=0.0), np.linspace(-10, 10, 20001)
    exact = np.average(np.tanh(4 * z) ** 2, weights=np.exp(-(z**2) / 2))
    kernel = ntklab.analytic_nngp(net, [[4.0], [0.0]])
    np.testing.assert_allclose(kernel, [[exact, 0], [0, 0]], atol=1e-7)
    with pytest.raises(ValueError, match="scale the inputs down"):
        ntklab.analytic_ntk(net, [[40.0]])


def test_leaves_jax_and_the_module_table_as_they_were():
    program = """
import sys, ntklab
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
ntklab.analytic_ntk(ntklab.MLP(), [[1.0]])
assert all(jax.config.values[key] == value for key, value in before.items())
assert "ShapedArray" not in vars(jax) and "KeyArray" not in vars(jax.random)
assert not [name for name in sys.modules if name.startswith(("neural_tangents", "tensorflow"))]
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_deep_kernel_is_the_recursion_and_its_program_does_not_grow():
    x, sizes = normal(2, 5), []
    nngp = ntk = 2 * x @ x.T / 5 + 0.01
    for _ in range(300):
        scale = np.sqrt(np.outer(nngp.diagonal(), nngp.diagonal()))
        angle = np.arccos(np.minimum(nngp / scale, 1)) * (1 - np.eye(2))
        nngp = scale * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / np.pi + 0.01
        ntk = nngp + ntk * (np.pi - angle) / np.pi
    np.testing.assert_allclose(ntklab.analytic_ntk(ntklab.MLP(300), x), ntk, rtol=1e-9)
    for depth in 20, 300:
        between = jax.jit(MLPLimit.of(ntklab.MLP(depth), 1).between)
        sizes.append(between.lower(x, x).as_text().count("\n"))
    assert sizes[0] == sizes[1]
