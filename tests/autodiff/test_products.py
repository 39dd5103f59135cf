"""`wrt`, `directions`, the operator and `linearize`, against Jacobians; and kernels in parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jacobian, normal
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import cg, eigsh

import ntklab
from ntklab.autodiff import blocks
from ntklab.autodiff.backward import Backward

PARAMS = {
    "body": {"kernel": normal(3, 8), "bias": normal(8, seed=1)},
    "head": {"kernel": normal(8, 2, seed=2)},
}
X = normal(7, 3, seed=3)


def f(p, x):
    return jnp.tanh(x @ p["body"]["kernel"] + p["body"]["bias"][None]) @ p["head"]["kernel"]


def mixing(p, x):
    return f(p, x - x.mean(axis=0, keepdims=True) * f(p, x).mean())


def matrix(function, params=PARAMS, columns=slice(None)):
    j = jacobian(lambda p: function(p, X), params)[..., columns]
    return j.reshape(-1, j.shape[-1]) @ j.reshape(-1, j.shape[-1]).T


def mean_of(kernel, outputs=2):
    return kernel.reshape(7, outputs, 7, outputs).trace(axis1=1, axis2=3) / outputs


@pytest.mark.parametrize(
    ("wrt", "columns"),
    [("head", slice(32, None)), (["*/kernel"], slice(8, None)), ("params/body/bias", slice(8))],
)
def test_wrt_equals_the_product_of_those_columns(x64, wrt, columns):
    expected = matrix(f, columns=columns)
    np.testing.assert_allclose(
        ntklab.empirical_ntk(f, PARAMS, X, wrt=wrt), mean_of(expected), 1e-10
    )
    operator = ntklab.ntk_operator(f, PARAMS, X, wrt=wrt)
    np.testing.assert_allclose(operator @ np.eye(14), expected, atol=1e-10)


def test_wrt_names_the_layers_of_an_mlp(x64):
    net = ntklab.MLP(depth=1, outputs=2)
    params = ntklab.init(net, jax.random.key(0), 3, 5)
    for wrt, columns in (1, slice(20)), ("readout", slice(20, None)):
        expected = matrix(lambda p, x: ntklab.apply(net, p, x), params, columns)
        np.testing.assert_allclose(ntklab.empirical_ntk(net, params, X, wrt=wrt), mean_of(expected))
    operator = ntklab.ntk_operator(net, params, X, wrt=2)
    np.testing.assert_allclose(operator @ np.eye(14), expected, atol=1e-10)


@pytest.mark.parametrize("function", [f, mixing])
def test_scipy_solves_with_the_operator(x64, monkeypatch, function):
    monkeypatch.setattr("ntklab.autodiff.function.WORKING_NUMBERS", 130)  # blocks of three
    params = jax.tree.map(np.copy, PARAMS)
    operator, expected = ntklab.ntk_operator(function, params, X), matrix(function)
    params["head"]["kernel"] *= 2  # the operator has its own copy
    np.testing.assert_allclose(eigsh(operator, 3)[0], np.linalg.eigvalsh(expected)[-3:], 1e-10)
    solution, status = cg(operator, y := normal(14), rtol=1e-12)
    assert status == 0
    np.testing.assert_allclose(expected @ solution, y, atol=1e-9)


def test_the_error_of_directions_falls_as_one_over_their_root():
    w, x = normal(300, 40).astype("f"), normal(12, 300, seed=1).astype("f")

    def wide(w, x):  # outputs that depend on each other, with gradients of unit size
        return jnp.sin(x @ w[:, :1] + x[:, :40] * 3 + w[0][None])

    exact, counts = ntklab.empirical_ntk(wide, w, x), np.array([2, 32, 512])
    errors = [
        np.linalg.norm(ntklab.empirical_ntk(wide, w, x, directions=d) - exact) for d in counts
    ]
    assert np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.15)


@given(st.integers(0, 10**6))
def test_linearize_is_the_first_order_expansion(seed):
    moved = jax.tree.map(lambda w: w + normal(*w.shape, seed=seed), PARAMS)
    change = np.concatenate(
        [a.ravel() for a in jax.tree.leaves(jax.tree.map(np.subtract, moved, PARAMS))]
    )
    expected = FIRST + JACOBIAN @ change
    np.testing.assert_allclose(LINEAR(moved, X), expected, atol=1e-4)


FIRST, JACOBIAN = f(PARAMS, X), jacobian(lambda p: f(p, X), PARAMS)
LINEAR = jax.jit(ntklab.linearize(f, PARAMS))


def test_a_linearized_function_has_a_fixed_kernel_and_outlives_donation():
    params = jax.tree.map(jnp.asarray, PARAMS)
    linear = ntklab.linearize(f, params)
    moved = jax.jit(lambda p: jax.tree.map(lambda w: 3 * w, p), donate_argnums=0)(params)
    np.testing.assert_allclose(ntklab.empirical_ntk(linear, moved, X), mean_of(matrix(f)), 1e-4)
    with pytest.raises(ntklab.Refusal, match="they lack head/kernel"):
        linear({"body": PARAMS["body"]}, X)


def test_activations_pass_in_parts_and_a_long_kernel_shows_its_progress(x64, monkeypatch, capsys):
    monkeypatch.setattr(
        "ntklab.autodiff.backward.working_numbers", lambda: 60
    )  # two examples at a time
    monkeypatch.setattr("ntklab.autodiff.tangent.block_sizes", lambda *_: (3, 2))
    np.testing.assert_allclose(ntklab.empirical_ntk(f, PARAMS, X), mean_of(matrix(f)), 1e-10)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(blocks, "PATIENCE", 0)
    np.testing.assert_allclose(ntklab.empirical_ntk(f, PARAMS, X, X), mean_of(matrix(f)), 1e-10)
    assert "6/6 blocks of the kernel" in capsys.readouterr().err


def test_the_memory_of_a_kernel_does_not_grow_with_the_activations():
    def convolved(w, x):
        return jnp.tanh(jax.lax.conv(x, w, (1, 1), "SAME")).mean((1, 2, 3))[:, None]

    w, x = np.ones((32, 3, 3, 3), "f"), jax.ShapeDtypeStruct((1000, 3, 128, 128), "f")
    backward = Backward(lambda w, x: convolved(w[0], x), [w], x, [True])
    program = jax.jit(lambda x: backward.factors([w], x, False)).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.5e9  # the activations take 2.1e9


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"wrt": "hed"}, "wrt names 'hed', but .* head/kernel"),
        ({"wrt": []}, "wrt must hold at least 1"),
        ({"directions": 0}, "directions must be a whole number"),
        ({"directions": 2, "full": True}, "excludes full"),
        (
            {"x2": np.broadcast_to(np.float32(1), (10**6, 3)), "x1": np.ones((10**6, 3), "f")},
            "8,000.0 GB",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(keywords, words):
    with pytest.raises(ntklab.Refusal, match=words):
        ntklab.empirical_ntk(f, PARAMS, **{"x1": X} | keywords)


def test_too_many_outputs_are_refused_with_a_remedy_that_works():
    def vocabulary(w, x):
        return jnp.tanh(x @ w) * np.ones((1, 10**6), "f")

    with pytest.raises(ntklab.Refusal, match=r"1,000,000 outputs .* directions=8"):
        ntklab.empirical_ntk(vocabulary, np.ones((3, 1), "f"), X)
    assert ntklab.empirical_ntk(vocabulary, np.ones((3, 1), "f"), X, directions=1).shape == (7, 7)
