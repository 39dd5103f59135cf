"""The empirical NTK of any function, against the product of its Jacobians."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jacobian, normal
from jax import lax

import ntklab
from ntklab.autodiff.backward import Backward
from ntklab.autodiff.factors import contracted

NHWC = ("NHWC", "HWIO", "NHWC")


def dense(w, x):
    return jnp.tanh(x @ w[0] / 3 + w[1][None]) @ (0.5 * w[2]).T


def convolution(w, x):
    h = jnp.tanh(lax.conv_general_dilated(x, w[0] / 4, (2, 1), "SAME", dimension_numbers=NHWC))
    h = lax.conv_general_dilated(h, w[1] / 6, (1, 2), ((1, 0), (0, 1)), (1, 1), (2, 1), NHWC)
    return jnp.tanh(h).mean((1, 2)) @ w[2]


def odd_convolutions(w, x):
    """Transposed, grouped, and with the channels first."""
    h = jnp.tanh(lax.conv_transpose(x, w[0] / 3, (2,), "SAME")).swapaxes(1, 2)
    h = jnp.tanh(lax.conv_general_dilated(h, w[1] / 3, (1,), "VALID", feature_group_count=2))
    return lax.conv(h, w[2], (2,), "VALID").sum(axis=2)


def attention(w, x):
    q, k, v = (jnp.einsum("ptd,dhe->pthe", x, m) / 3 for m in w[:3])
    mix = jax.nn.softmax(jnp.einsum("pthe,pshe->phts", q, k))
    return jnp.einsum("phts,pshe,hec->pc", mix, v, w[3])


def normalization(w, x):
    return (jax.nn.standardize(x @ w[0]) * w[1][None] + w[2][None]) @ (w[3] / jnp.linalg.norm(w[3]))


def embedding(w, tokens):
    return jnp.tanh(w[0][tokens]).sum(axis=1) @ w[1]


def used_twice(w, x):
    return jnp.tanh(jnp.tanh(x @ w[0] / 3) @ w[0].T / 3) @ w[1] * w[2]


def scanned(w, x):
    def layer(h, own):
        return jnp.tanh(h @ own / 3 + h @ w[1] / 3), None

    return lax.scan(layer, x, w[0])[0] @ w[2]


def nested(w, x):
    """Under jit, remat and vmap, with a weight that is reshaped and one that is never read."""
    first = jax.checkpoint(jax.jit(lambda m, x: jax.nn.gelu(m.reshape(12, 9) @ x / 3)))
    return jax.vmap(lambda x: w[1][::-1] @ first(w[0], x))(x)


CASES = {  # the shapes of the weights, and of an input
    dense: ([(9, 12), (12,), (2, 12)], (9,)),
    convolution: ([(3, 2, 3, 8), (2, 3, 8, 9), (9, 2)], (4, 3, 3)),
    odd_convolutions: ([(3, 5, 6), (8, 3, 2), (2, 8, 3)], (3, 5)),
    attention: ([(9, 2, 6)] * 3 + [(2, 6, 2)], (3, 9)),
    normalization: ([(9, 12), (12,), (12,), (12, 2)], (9,)),
    embedding: ([(4, 12), (12, 2)], (3,)),
    used_twice: ([(9, 9), (9, 2), ()], (9,)),
    scanned: ([(3, 9, 9), (9, 9), (9, 2)], (9,)),
    nested: ([(3, 4, 9), (2, 12), (5,)], (9,)),
}


@cache
def case(f):
    shapes, shape = CASES[f]
    weights, x = [normal(*s, seed=i + 1) for i, s in enumerate(shapes)], normal(7, *shape)
    x = np.digitize(x, [-0.7, 0, 0.7]) if f is embedding else x
    j = jacobian(lambda w: f(w, x), weights)
    return weights, x, np.einsum("pin,qjn->pqij", j, j)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10 * abs(expected).max())


def mean_of(full):
    return full.trace(axis1=2, axis2=3) / full.shape[2]


@pytest.mark.parametrize("full", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("f", CASES, ids=lambda f: f.__name__)
def test_equals_the_jacobian_product(x64, f, full):
    weights, x, expected = case(f)
    found = ntklab.empirical_ntk(f, weights, x, full=full)
    assert_close(found, expected if full else mean_of(expected))


@pytest.mark.parametrize(
    "f",
    [pytest.param(f, marks=[] if "conv" in f.__name__ else pytest.mark.slow) for f in CASES],
    ids=lambda f: f.__name__,
)
def test_factors_are_right_even_where_they_are_not_the_cheaper(x64, monkeypatch, f):
    monkeypatch.setattr("ntklab.autodiff.backward.TYPICAL_COLUMNS", 1e-9)
    weights, x, expected = case(f)
    backward = Backward(f, weights, x, [True] * len(weights))
    factors = jax.tree.map(np.asarray, jax.jit(lambda: backward.factors(weights, x, True))())
    assert any(cut.shape.fan_in > 1 for cut in backward.cuts(True))
    assert_close(contracted(factors, factors, 2, full=True), expected)
    assert_close(contracted(factors, None, 2, full=False)[..., 0, 0], mean_of(expected))


def test_wide_layers_are_kept_in_factors():
    shapes = [jax.ShapeDtypeStruct(s, "f") for s in [(256, 512), (512,), (2, 512)]]
    backward = Backward(dense, shapes, np.ones((1, 256), "f"), [True] * 3)
    assert sum(cut.shape.numbers for cut in backward.cuts(False)) < 4000  # of 265,000


def test_uneven_blocks_give_the_same_kernel(x64, monkeypatch):
    weights, x, expected = case(dense)
    monkeypatch.setattr("ntklab.autodiff.tangent.block_sizes", lambda *_: (3, 2))
    assert_close(ntklab.empirical_ntk(dense, weights, x, full=True), expected)
    assert_close(ntklab.empirical_ntk(dense, weights, x), mean_of(expected))
    assert_close(ntklab.empirical_ntk(dense, weights, x[:5], x, full=True), expected[:5])


def test_a_function_that_has_changed_is_traced_again():
    class Scaled:
        def __call__(self, w, x):
            return self.factor * x @ w

    def closure(w, x):
        return factor * x @ w

    scaled, w = Scaled(), np.ones((1, 1), "f")
    for factor in 1.0, 3.0:
        scaled.factor = factor
        for f in closure, scaled, scaled.__call__:
            assert ntklab.empirical_ntk(f, w, [[1.0]]).item() == factor**2


def test_a_function_that_mixes_examples_is_refused():
    with pytest.raises(ntklab.Refusal, match="mixes the examples"):
        ntklab.empirical_ntk(lambda w, x: (x - x.mean(0)[None]) @ w, np.ones((3, 1)), normal(4, 3))


def test_zero_weights_do_not_hide_mixing_in_a_function_of_positive_numbers():
    def f(w, x):
        return jnp.sqrt(w["a"]) * (x - x.mean(axis=0)) @ w["b"]

    params = {"a": np.zeros((1, 20), np.float32), "b": np.zeros((20, 1), np.float32)}
    with pytest.raises(ntklab.Refusal, match="mixes the examples"):
        ntklab.empirical_ntk(f, params, normal(4, 20))
