import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from networks.by_stax import stax_network

import ntklab
from ntklab.autodiff.jax_tools import enable_x64
from ntklab.config.descriptions.activations import ACTIVATIONS

KEY = jax.random.key(0)


@pytest.mark.parametrize("parameterization", ["ntk", "mup", "standard"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matches_stax_on_the_same_weights(x64, activation, parameterization):
    net = ntklab.MLP(3, activation, 1.3, 0.4, parameterization, outputs=2)
    params, x = ntklab.init(net, KEY, 5, 9), normal(7, 5)
    theirs = [part for w, b in params for part in ((w, b[None]), ())][:-1]
    expected = stax_network(net, 9)[1](theirs, x) / (3 if parameterization == "mup" else 1)
    np.testing.assert_allclose(ntklab.apply(net, params, x), expected, rtol=1e-12)


def test_initial_weights_are_independent_standard_normals():
    params = ntklab.init(ntklab.MLP(), KEY, 8, 600)  # several blocks of the generator
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])
    assert abs(values.mean()) < 0.01 and abs(values.std() - 1) < 0.01
    assert abs(np.corrcoef(values[: 2**17], values[2**17 : 2**18])[0, 1]) < 0.01


def test_parameterizations_and_dtypes_start_from_the_same_function():
    x = normal(4, 3)
    values = [
        ntklab.apply(net, ntklab.init(net, KEY, 3, 16), x)
        for net in (ntklab.MLP(), ntklab.MLP(parameterization="standard"))
    ]
    with enable_x64(True):
        double = ntklab.apply(ntklab.MLP(), ntklab.init(ntklab.MLP(), KEY, 3, 16), x)
    assert (values[0].dtype, double.dtype) == (jnp.float32, jnp.float64)
    np.testing.assert_allclose(values, [double, double], atol=1e-5)


def test_wrong_shapes_are_named():
    params = ntklab.init(ntklab.MLP(), KEY, 3, 4)
    with pytest.raises(ValueError, match=r"shape \(examples, 3\)"):
        ntklab.apply(ntklab.MLP(), params, normal(2, 5))
    with pytest.raises(ValueError, match="same MLP"):
        ntklab.apply(ntklab.MLP(depth=1), params, normal(2, 3))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_slope_is_the_derivative_for_numpy_and_jax_alike(x64, name):
    row, z = ACTIVATIONS[name], 3 * normal(9)
    derivative = (row.function(z + 1e-6) - row.function(z - 1e-6)) / 2e-6
    np.testing.assert_allclose(row.slope(z), derivative, atol=1e-8)
    for function in row.function, row.slope:
        np.testing.assert_allclose(jax.jit(function)(z), function(z), atol=1e-14)


def test_weights_for_several_outputs_need_no_matching_net():
    params, x = ntklab.init(ntklab.MLP(outputs=3), KEY, 3, 16), normal(4, 3)
    expected = ntklab.apply(ntklab.MLP(outputs=3), params, x)
    np.testing.assert_array_equal(ntklab.apply(ntklab.MLP(), params, x), expected)


@pytest.mark.parametrize("key", [0, np.int64(0), jnp.array(0)], ids=["int", "numpy", "jax"])
def test_an_int_for_a_key_is_refused(key):
    with pytest.raises(ntklab.Refusal, match=r"jax\.random\.key"):
        ntklab.init(ntklab.MLP(), key, 8, 64)


def test_keys_of_either_kind_draw_the_same_weights_under_jit_too():
    def draw(key):
        return ntklab.init(ntklab.MLP(), key, 3, 16)[1].w

    np.testing.assert_array_equal(draw(jax.random.PRNGKey(0)), draw(KEY))
    np.testing.assert_allclose(jax.jit(draw)(KEY), draw(KEY), rtol=1e-6)
