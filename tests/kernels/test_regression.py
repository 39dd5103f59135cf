import pickle

import jax
import numpy as np
import pytest
from helpers import normal
from hypothesis import given
from hypothesis import strategies as st
from networks.by_stax import stax_network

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


def test_an_mlps_nearly_singular_kernel_is_semidefinite_and_can_be_solved_with():
    net, x = ntklab.MLP(activation="erf"), np.linspace(-1, 1, 300, dtype="f")[:, None]
    kernel = ntklab.empirical_ntk(net, ntklab.init(net, jax.random.key(0), 1, 64), x)
    values = np.linalg.eigvalsh(kernel)
    assert values[0] > -1e-14 * values[-1]
    y = np.sin(8 * x)

    def worst_error(kernel):
        with pytest.warns(ntklab.NTKLabWarning, match="ill-conditioned"):
            result = ntklab.kernel_regression(kernel[::2, ::2], y[::2], kernel[1::2, ::2])
        return abs(result.prediction - y[1::2]).max()

    # Merely rounding the entries to float32 loses the modes that this target needs.
    assert worst_error(kernel) < 0.01 < worst_error(kernel.astype("f").astype(float))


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


def kernel_of(left, right, is_full):
    """From features of shape (examples, outputs, weights). Unless full, of the first output."""
    kernel = np.einsum("pin,qjn->pqij", left, right)
    return kernel if is_full else kernel[:, :, 0, 0]


def in_weight_space(features, y, at, ridge, is_full):
    """The prediction and its variance, for weights from N(0, 1) and noise of variance `ridge`."""
    features, at = (each if is_full else each[:, :1] for each in (features, at))
    rows, size = features.reshape(-1, features.shape[2]), features.shape[2]
    if ridge:
        covariance = np.linalg.inv(rows.T @ rows / ridge + np.eye(size))
        solution = np.linalg.pinv(np.r_[rows, ridge**0.5 * np.eye(size)])[:, : len(rows)]
    else:
        solution = np.linalg.pinv(rows)
        covariance = np.eye(size) - solution @ rows
    prediction = (at @ solution @ y.reshape(len(rows), -1)).reshape(len(at), -1)
    variance = np.einsum("tin,nm,tim->ti", at, covariance, at)
    return prediction, np.broadcast_to(variance, prediction.shape)


@given(
    st.integers(0, 10**6),
    st.integers(1, 3),
    st.sampled_from([0, 0.01, 3]),
    st.booleans(),
    st.booleans(),
)
def test_the_variance_and_the_influences_equal_weight_space_and_refits(
    seed, outputs, ridge, is_full, by_cholesky
):
    features, at = normal(6, outputs, 30, seed=seed), normal(4, outputs, 30, seed=seed + 1)
    y, k_self = normal(6, outputs, seed=seed), np.einsum("tt...->t...", kernel_of(at, at, is_full))
    k_train, k_test = kernel_of(features, features, is_full), kernel_of(at, features, is_full)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regression, "CHOLESKY_FROM", 0 if by_cholesky else 1000)
        found = ntklab.kernel_regression(k_train, y, k_test, ridge, k_self=k_self)
    prediction, variance = in_weight_space(features, y, at, ridge, is_full)
    others = [np.arange(6) != i for i in range(6)]
    without = [in_weight_space(features[o], y[o], at, ridge, is_full)[0] for o in others]
    k_test *= 0  # the influences are computed later, and from copies
    y *= 0
    np.testing.assert_allclose(found.prediction, prediction, 1e-8, 1e-10)
    np.testing.assert_allclose(found.variance, variance, 1e-8)
    influence = prediction[:, None] - np.stack(without, axis=1)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(found)).influence, influence, 1e-8, 1e-10)


@pytest.mark.parametrize("is_full", [True, False])
def test_with_repeated_examples_the_variance_is_right_and_the_influence_needs_a_ridge(is_full):
    features, at, y = normal(4, 2, 30)[[0, 1, 2, 3, 3]], normal(3, 2, 30, seed=1), normal(5, 2)
    problem = kernel_of(features, features, is_full), y, kernel_of(at, features, is_full)
    k_self = np.einsum("tt...->t...", kernel_of(at, at, is_full))
    with pytest.warns(ntklab.NTKLabWarning, match="singular"):
        found = ntklab.kernel_regression(*problem, k_self=k_self)
    expected = in_weight_space(features, y, at, 0, is_full)
    np.testing.assert_allclose([found.prediction, found.variance], expected, 1e-8)
    with pytest.raises(ntklab.Refusal, match=r"singular .* ridge"):
        print(found.influence)
    whole, without = (in_weight_space(features[:n], y[:n], at, 0.1, is_full)[0] for n in (5, 4))
    influence = ntklab.kernel_regression(*problem, 0.1).influence
    np.testing.assert_allclose(influence[:, 4], whole - without, 1e-8)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"k_self": np.eye(2)}, r"in the shape \(2, 2, 2\)"),
        ({"k_self": np.zeros((2, 2, 2))}, "not of the same kernel"),
        ({"k_test": np.ones((2, 3))}, r"k_test must have the shape \(examples, examples, 2, 2\)"),
        ({"k_test": np.ones((2, 4, 2, 2))}, r"k_test must have shape \(test points, 3\)"),
        ({"y": np.ones((3, 3))}, "y has 3"),
    ],
)
def test_kernels_that_do_not_belong_together_are_refused(changed, words):
    features = normal(3, 2, 9)
    kernel = kernel_of(features, features, True)
    with pytest.raises(ntklab.Refusal, match=words):
        ntklab.kernel_regression(
            **{"k_train": kernel, "y": normal(3, 2), "k_test": kernel[:2]} | changed
        )
