import jax
import numpy as np
import optax
import pytest
from helpers import jacobian
from jax.flatten_util import ravel_pytree
from training.textbook import TASK

import ntklab
from ntklab import MLP, Training

NET, SCALE = MLP(parameterization="mup"), 2.0


def own(snapshot):
    hidden = snapshot.features(TASK.x)[0]
    return {"at": snapshot.step, "fit": snapshot.predict(TASK.x_test), "first_layer": hidden}


def train_with(loss, *probes):
    options = {"output_scale": SCALE, "checkpoints": (4,), "dtype": "float64"}
    return ntklab.train(NET, TASK, 12, Training(20, loss=loss, probes=probes, **options))


@pytest.fixture(scope="module")
def trained():
    return train_with(
        "squared", "sharpness", "spectrum", "alignment", "predictions", "weights", own
    )


def dense_sharpness(trained, loss):
    flat, unflatten = ravel_pytree(trained.params)

    def cost(w):
        f, f0 = (ntklab.apply(NET, params, TASK.x) for params in (unflatten(w), trained.start))
        return loss(SCALE * (f - f0), TASK.y).sum()

    return np.linalg.eigvalsh(jax.jit(jax.hessian(cost))(flat))[-1] * 12 / SCALE**2


def test_sharpness_is_the_top_eigenvalue_of_the_dense_hessian(x64, trained):
    expected = dense_sharpness(trained, optax.l2_loss)
    assert trained.history.sharpness[-1].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_sharpness_under_cross_entropy_and_in_blocks(x64, monkeypatch):
    monkeypatch.setattr("ntklab.autodiff.function.WORKING_NUMBERS", 4 * 26 * 2)
    trained = train_with("cross_entropy", "sharpness")
    expected = dense_sharpness(trained, optax.softmax_cross_entropy)
    assert trained.history.sharpness[-1].item() == pytest.approx(expected, rel=1e-4)


def test_the_spectrum_and_the_alignment_are_those_of_the_jacobian_product(x64, trained):
    j = jacobian(lambda params: ntklab.apply(NET, params, TASK.x), trained.params)
    kernel, target = 12 * np.einsum("pin,qin->pq", j, j) / 2, TASK.y @ TASK.y.T
    end = trained.history.isel(step=-1)
    np.testing.assert_allclose(end.kernel_eigenvalue, np.linalg.eigvalsh(kernel)[::-1])
    cosine = np.sum(kernel * target) / np.linalg.norm(kernel) / np.linalg.norm(target)
    assert end.alignment.item() == pytest.approx(cosine)


def test_predictions_weights_and_a_users_variables_are_kept_at_each_step(x64, trained):
    history = trained.history
    assert history["at"].values.tolist() == history.step.values.tolist() == [0, 4, 20]
    np.testing.assert_array_equal(history.linear_prediction, trained.predictions.linear)
    np.testing.assert_allclose(history.fit, history.prediction, atol=1e-14)
    for step, params in (0, trained.start), (-1, trained.params):
        np.testing.assert_array_equal(history.weights[step], ravel_pytree(params)[0])


def test_a_trained_network_predicts_what_was_trained_and_has_features(trained):
    error = np.sum((trained.predict(TASK.x) - TASK.y) ** 2) / 6
    assert error == pytest.approx(trained.history.train_loss[-1].item(), rel=1e-12)
    w, b = map(np.asarray, trained.params[0])
    first, _ = trained.features(TASK.x)
    np.testing.assert_allclose(first, (2 / 3) ** 0.5 * TASK.x @ w + 0.1 * b)
    np.testing.assert_array_equal(first, trained.history.first_layer[-1])
    assert len(repr(trained)) < 200


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        (lambda snapshot: {"train_loss": 1.0}, "cannot make a variable named 'train_loss'"),
        (lambda snapshot: {"word": "text"}, "real numbers"),
        (lambda snapshot: {"grows": np.ones(snapshot.step)}, "in one shape"),
    ],
)
def test_a_bad_probe_is_refused(probe, message):
    with pytest.raises(ntklab.Refusal, match=message):
        train_with("squared", probe)
