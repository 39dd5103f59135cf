import jax
import numpy as np
import pytest
from helpers import normal
from model.by_stax import stax_network

import ntklab
from ntklab.kernels import _neural_tangents, regression


def fit(net, x, y, x_test):
    return ntklab.kernel_regression(
        ntklab.analytic_ntk(net, x), y, ntklab.analytic_ntk(net, x_test, x)
    )


def test_matches_neural_tangents(x64):
    net, x, y, x_test = (
        ntklab.MLP(activation="erf"),
        normal(9, 3),
        normal(9, 2),
        normal(4, 3, seed=1),
    )
    predict = _neural_tangents.load("predict").gradient_descent_mse_ensemble
    kernel = jax.jit(stax_network(net, 1)[2], static_argnums=2, static_argnames="get")
    expected = predict(kernel, x, y)(x_test=x_test, get="ntk")
    result = fit(net, x, y, x_test)
    np.testing.assert_allclose(result.prediction, expected, rtol=1e-8)
    assert result.rank == 9
    assert result.condition == pytest.approx(np.linalg.cond(ntklab.analytic_ntk(net, x)))


def test_repeated_inputs_are_averaged():
    with pytest.warns(ntklab.NTKLabWarning, match="rank 3 of 4"):
        result = fit(ntklab.MLP(), [[-1], [0.5], [0.5], [1]], [0, 1, 3, 0], [[0.5]])
    assert result.prediction == pytest.approx([2.0], abs=1e-9)
    assert (result.rank, result.condition) == (3, np.inf)


def test_parallel_inputs_without_a_bias_span_two_directions():
    x = normal(30, 1)
    with pytest.warns(ntklab.NTKLabWarning, match="rank 2 of 30"):
        result = fit(ntklab.MLP(b_std=0.0), x, abs(x) + 0.01 * normal(30, 1, seed=1), [[2.0]])
    assert result.prediction.item() == pytest.approx(2, abs=0.02)


def test_a_nearly_singular_kernel_is_finite_and_flagged():
    x = np.linspace(-1, 1, 20)[:, None]
    with pytest.warns(ntklab.NTKLabWarning, match="ill-conditioned"):
        result = fit(ntklab.MLP(12, "erf", 0.8, 0.3), x, np.sin(x), x)
    np.testing.assert_allclose(result.prediction, np.sin(x), atol=1e-2)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 2], [2, 1]], "eigenvalue -1,"),
        ([[1, 0.5], [0, 1]], "not symmetric"),
        ([[1, np.nan]] * 2, "nan"),
    ],
)
def test_what_is_not_a_kernel_is_refused(matrix, message):
    with pytest.raises(ValueError, match=message):
        ntklab.kernel_regression(matrix, [1, 1], [[1, 1]], ridge=5.0)


def test_the_ridge_is_absolute_and_labels_keep_their_shape():
    kernel, y = 10 * np.eye(3), np.array([1.0, 2, 3])
    for labels in y, y[:, None]:
        prediction = ntklab.kernel_regression(kernel, labels, kernel, ridge=1.0).prediction
        np.testing.assert_allclose(prediction, labels * 10 / 11, strict=True)


@pytest.mark.parametrize(("rank", "ridge"), [(200, 0.0), (200, 0.5), (40, 0.0), (40, 0.5)])
def test_large_matrices_get_the_same_answer(monkeypatch, rank, ridge):
    features, y = normal(100, rank), normal(100, seed=1)
    kernel = features @ features.T
    small = regression.regress(kernel, y, kernel, ridge)
    monkeypatch.setattr(regression, "CHOLESKY_FROM", 10)
    large = regression.regress(kernel, y, kernel, ridge)
    np.testing.assert_allclose(large.prediction, small.prediction, atol=1e-9)
    assert (large.rank, large.condition) == (small.rank, pytest.approx(small.condition, rel=0.02))


def test_a_ridge_uses_the_small_eigenvalues_of_a_float32_kernel():
    kernel, y = (
        ntklab.analytic_ntk(ntklab.MLP(activation="erf"), normal(500, 3)),
        normal(500, seed=1),
    )
    prediction = ntklab.kernel_regression(kernel.astype("f"), y, kernel, ridge=0.01).prediction
    np.testing.assert_allclose(
        prediction, kernel @ np.linalg.solve(kernel + 0.01 * np.eye(500), y), atol=1e-3
    )


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_a_float32_kernel_with_a_small_ridge_is_as_good_as_a_plain_solve(activation):
    x = np.random.default_rng(0).uniform(-5, 5, (400, 1))
    kernel, y = ntklab.analytic_ntk(ntklab.MLP(activation=activation), x), np.sin(3 * x)
    exact, plain = (
        kernel @ np.linalg.solve(k + 1e-3 * np.eye(400), y) for k in (kernel, kernel.astype("f"))
    )
    prediction = ntklab.kernel_regression(kernel.astype("f"), y, kernel, ridge=1e-3).prediction
    assert abs(prediction - exact).max() <= 1.01 * abs(plain - exact).max()
