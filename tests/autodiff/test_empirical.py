from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jacobian, normal
from hypothesis import given
from hypothesis import strategies as st

import ntklab
from ntklab.autodiff.factors import contracted
from ntklab.autodiff.jax_tools import enable_x64
from ntklab.networks.mlp import MLPNetwork
from ntklab.networks.network import NetworkSpec

KEY = jax.random.key(1)


@pytest.mark.parametrize(
    ("activation", "parameterization", "outputs"),
    [
        pytest.param(name, *scaling, marks=[] if i == j < 2 else pytest.mark.slow)
        for i, name in enumerate(["relu", "erf", "gelu", "tanh"])
        for j, scaling in enumerate([("mup", 3), ("standard", 3), ("ntk", 1)])
    ],
)
def test_equals_the_jacobian_product(x64, activation, parameterization, outputs):
    net = ntklab.MLP(2, activation, parameterization=parameterization, outputs=outputs)
    params, x = ntklab.init(net, KEY, 4, 11), normal(8, 4)
    j = jacobian(lambda p: ntklab.apply(net, p, x), params)
    expected = np.einsum("pin,qjn->pqij", j[:5], j[5:])
    full = ntklab.empirical_ntk(net, params, x[:5], x[5:], full=True)
    np.testing.assert_allclose(full, expected, rtol=1e-10, atol=1e-13)
    mean = np.einsum("pin,qin->pq", j, j) / outputs
    np.testing.assert_allclose(ntklab.empirical_ntk(net, params, x), mean, rtol=1e-10, atol=1e-13)


@given(st.integers(0, 10**6))
def test_is_a_kernel_whatever_the_order(seed):
    net, x = ntklab.MLP(activation="erf", outputs=2), normal(9, 2, seed=seed)
    params = ntklab.init(net, jax.random.key(seed), 2, 2)  # so narrow that K is nearly singular
    kernel = ntklab.empirical_ntk(net, params, x)
    np.testing.assert_allclose(kernel, kernel.T, rtol=1e-13)
    assert np.linalg.eigvalsh(kernel)[0] > -1e-13 * kernel.max()
    np.testing.assert_allclose(
        ntklab.empirical_ntk(net, params, x[::-1], x), kernel[::-1], atol=1e-5
    )


def test_jax_arrays_give_what_numpy_arrays_give(x64):
    """On a GPU the same algebra runs on JAX's arrays."""
    net = ntklab.MLP(outputs=2)
    params, x = ntklab.init(net, KEY, 3, 5), jnp.asarray(normal(4, 3))
    factors = jax.jit(partial(MLPNetwork.of(net, NetworkSpec(5, (3,), 2)).factors, full=True))(
        params, x
    )
    on_host = jax.tree.map(np.asarray, factors)
    for kernel in (partial(contracted, outputs=2, full=full) for full in (False, True)):
        np.testing.assert_allclose(jax.jit(kernel)(factors, factors), kernel(on_host, on_host))


def test_no_jacobian_is_stored():
    net, x = ntklab.MLP(depth=1, outputs=10), normal(64, 784).astype("f")
    params = ntklab.init(net, KEY, 784, 1024)
    kernel = jax.jit(partial(ntklab.empirical_ntk, net, full=True))
    with enable_x64(True):
        program = kernel.lower(params, x).compile().memory_analysis()
    assert program.temp_size_in_bytes + program.output_size_in_bytes < 0.1e9  # of 2.1e9


def test_a_large_symmetric_matrix_equals_the_general_one(x64):
    params, x = ntklab.init(ntklab.MLP(), KEY, 3, 8), normal(301, 3)
    kernels = [ntklab.empirical_ntk(ntklab.MLP(), params, x, x2) for x2 in (None, x)]
    np.testing.assert_allclose(*kernels, atol=1e-12)
