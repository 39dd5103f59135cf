import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import normal, reference
from hypothesis import given
from hypothesis import strategies as st

import ntklab

REFERENCE = reference("kernels")


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda c: f"{c['activation']}{c['depth']}")
def test_matches_the_reference_without_warnings(case, recwarn):
    net = ntklab.MLP(case["depth"], case["activation"], case["w_std"], case["b_std"])
    for kind, kernel in ("ntk", ntklab.analytic_ntk), ("nngp", ntklab.analytic_nngp):
        value = kernel(net, REFERENCE["x"])
        assert value.dtype == np.float64
        np.testing.assert_allclose(value, case[kind], rtol=1e-6)
    assert not recwarn.list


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
