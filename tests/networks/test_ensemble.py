import jax
import numpy as np
import pytest
from helpers import normal
from networks.by_stax import stax_network

import ntklab
from ntklab import MLP, Task, Training
from ntklab.kernels import _neural_tangents
from ntklab.training.probes import predictions
from ntklab.training.routine import train_seeds
from ntklab.training.setup import Setup

X, Y, X_TEST = normal(4, 3), normal(4, 1, seed=1), normal(3, 3, seed=2)


@pytest.mark.parametrize(("kind", "variance"), [("ntk", 0.0197139), ("nngp", 0.0099785)])
def test_known_variances(kind, variance):
    result = ntklab.ensemble(MLP(), [[-1], [0.5], [1]], [0, 1, 0.5], [[0]], kind=kind)
    assert result.variance == pytest.approx([variance], abs=1e-7)
    assert result.mean.shape == (1,) and len(repr(result)) < 200


@pytest.mark.parametrize("kind", ["ntk", "nngp"])
def test_a_small_step_gives_neural_tangents_gradient_flow(x64, kind):
    net = MLP(activation="erf")
    with jax.numpy_rank_promotion("allow"):
        kernel = jax.jit(stax_network(net, 1)[2], static_argnums=2, static_argnames="get")
        flow = _neural_tangents.load("predict").gradient_descent_mse_ensemble(kernel, X, Y)
        expected = flow(0.5 * Y.size, X_TEST, kind, compute_cov=True)  # its time is per label
    result = ntklab.ensemble(net, X, Y, X_TEST, steps=10**7, learning_rate=0.5e-7, kind=kind)
    np.testing.assert_allclose(result.mean, expected.mean, atol=1e-6)
    np.testing.assert_allclose(result.covariance, expected.covariance, atol=1e-6)


def test_it_starts_at_the_prior_and_with_noise_ends_at_the_posterior():
    k = ntklab.analytic_nngp(MLP(), np.concatenate([X, X_TEST]))
    np.testing.assert_allclose(ntklab.ensemble(MLP(), X, Y, X_TEST, steps=0).covariance, k[4:, 4:])
    result = ntklab.ensemble(MLP(), X, Y, X_TEST, ridge=0.3, kind="nngp")
    gain = np.linalg.solve(k[:4, :4] + 0.3 * np.eye(4), k[:4, 4:]).T
    np.testing.assert_allclose(result.mean, gain @ Y)
    np.testing.assert_allclose(result.covariance, k[4:, 4:] - gain @ k[:4, 4:])


@pytest.mark.parametrize(
    ("kind", "ridge", "width", "count"),
    [
        ("ntk", 0.5, 512, 200),
        pytest.param("ntk", 0.0, 4096, 500, marks=pytest.mark.slow),
        pytest.param("nngp", 0.0, 4096, 500, marks=pytest.mark.slow),
    ],
)
def test_agrees_with_wide_networks_within_the_sampling_error(kind, ridge, width, count):
    net, trainable = MLP(depth=1), "readout" if kind == "nngp" else None
    training = Training(20, None, 0.1, center=False, checkpoints=1, trainable=trainable)
    setup = Setup.of(net, Task(X, Y, X_TEST, Y[:3]), training, width, ridge=ridge)
    found = [
        record.series["prediction"][-1]
        for first in range(0, count, 50)
        for record in train_seeds(setup, [(first + i,) for i in range(50)], [predictions]).records
    ]
    result = ntklab.ensemble(net, X, Y, X_TEST, 20, 0.1, ridge, kind)
    mean_errors = (np.mean(found, axis=0) - result.mean) / np.sqrt(result.variance / count)
    errors = (np.var(found, axis=0, ddof=1) / result.variance - 1) / np.sqrt(2 / (count - 1))
    print(f"in standard errors: mean {mean_errors.ravel()}, variance {errors.ravel()}")
    assert abs(mean_errors).max() < 3 and abs(errors).max() < 3


def test_what_has_no_ensemble_is_refused():
    with pytest.raises(ntklab.Refusal, match="learn features"):
        ntklab.ensemble(MLP(parameterization="mup"), X, Y, X_TEST)
    with pytest.raises(ntklab.Refusal, match="diverges"):
        ntklab.ensemble(MLP(), X, Y, X_TEST, steps=10, learning_rate=10.0)
