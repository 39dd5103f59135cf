"""Models other than the built-in MLP: that they train, and to the right numbers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jacobian, normal

import ntklab
from ntklab import MLP, Model, Task, Training, stax
from ntklab.training.setup import Setup

LABELS = normal(6, 2, seed=1), normal(4, 2, seed=3)
FLAT = Task(normal(6, 3), LABELS[0], normal(4, 3, seed=2), LABELS[1])
IMAGES = Task(normal(6, 4, 4), LABELS[0], normal(4, 4, 4, seed=2), LABELS[1])
TRAINING = Training(steps=30, checkpoints=1, dtype="float64")
slow = pytest.mark.slow


def own_mlp(width, outputs, start):
    def apply(params, x):
        for index, (w, b) in enumerate(params):
            x = (2 / len(w)) ** 0.5 * (jax.nn.relu(x) if index else x) @ w + 0.1 * b
        return x

    return lambda key, x: start, apply


def linen(width, outputs):
    import flax.linen as nn

    return nn.Sequential([nn.Dense(width), nn.LayerNorm(), nn.tanh, nn.Dense(outputs)])


def equinox(width, outputs):
    import equinox as eqx

    def init(key, x):
        return eqx.nn.MLP(x.shape[1], outputs, width, 1, jnp.tanh, key=key)

    return init, lambda model, x: jax.vmap(model)(x)


def layers(width, outputs):
    return stax.serial(stax.Dense(width, 1.2, 0.1), stax.Erf(), stax.Dense(outputs, 1.2, 0.1))


def test_the_mlp_as_a_users_model_gives_the_fast_paths_results():
    training = Training(30, 2, 0.05, 0.5, checkpoints=2, dtype="float64")
    fast = ntklab.train(MLP(), FLAT, 12, training)
    own = ntklab.train(Model(partial(own_mlp, start=fast.start)), FLAT, 12, training)
    for name in "network", "linear":
        np.testing.assert_allclose(own.predictions[name], fast.predictions[name], atol=1e-12)
    for name in "step_loss", "test_error", "weight_change", "kernel_drift", "linear_gap":
        np.testing.assert_allclose(own.history[name], fast.history[name], atol=1e-12, err_msg=name)
    assert own.history.layer.values.tolist() == [f"{i}/{part}" for i in range(3) for part in "wb"]
    assert "limit_gap" not in own.history and "no limit twin" in own.history.left_out
    with pytest.raises(ntklab.Refusal, match="only of an MLP"):
        own.features(FLAT.x)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (Model(linen), FLAT),
        pytest.param(Model(equinox), FLAT, marks=slow),
        pytest.param(Model(layers), FLAT, marks=slow),
        pytest.param(Model("convnet"), IMAGES, marks=slow),
        pytest.param(Model("resnet"), IMAGES, marks=slow),
        pytest.param(Model("resnet", {"parameterization": "mup", "bias": False}), FLAT, marks=slow),
        pytest.param(Model("convnet", {"activation": "tanh", "depth": 1}), IMAGES, marks=slow),
    ],
    ids=lambda value: value.title if isinstance(value, Model) else "",
)
def test_it_trains_and_its_linear_twin_is_its_linearization(x64, model, task):
    trained, setup = ntklab.train(model, task, 16, TRAINING), Setup.of(model, task, TRAINING, 16)
    history, start = trained.history, [a for a in jax.tree.leaves(trained.start) if not callable(a)]
    assert history.train_loss[-1] < 0.7 * history.train_loss[0] and history.kernel_drift[-1] > 0
    np.testing.assert_allclose(trained.predict(task.x_test), trained.predictions.network[-1])
    j = jacobian(lambda w: setup.network.apply(w, setup.points), start)
    w, rate = np.zeros(j.shape[2]), history.learning_rate.item()
    for _ in range(TRAINING.steps):
        w -= rate * np.tensordot(j[:6] @ w - task.y, j[:6])
    np.testing.assert_allclose(trained.predictions.linear[-1], j[6:] @ w, atol=1e-9)
    assert ("limit_gap" in history) == (model.source not in (linen, equinox))
    if "limit_gap" not in history:
        assert rate == pytest.approx(0.5 / np.linalg.norm(j[:6].reshape(12, -1), 2) ** 2)


def test_a_stax_network_brings_its_limit():
    found = ntklab.analytic_ntk(Model(layers), FLAT.x, width=8)
    np.testing.assert_allclose(found, ntklab.analytic_ntk(MLP(1, "erf", 1.2, 0.1), FLAT.x))


@pytest.mark.parametrize(
    ("source", "options", "trainable"),
    [
        ("convnet", {"depth": 1}, None),
        pytest.param("resnet", {}, None, marks=slow),
        pytest.param("convnet", {}, None, marks=slow),
        pytest.param("convnet", {}, "readout", marks=slow),
        pytest.param("convnet", {"parameterization": "standard"}, None, marks=slow),
        pytest.param("resnet", {"parameterization": "standard", "bias": False}, None, marks=slow),
    ],
)
def test_a_wide_built_in_model_is_near_its_limit(source, options, trainable):
    model = Model(source, options | {"activation": "erf"})
    training = Training(steps=30, checkpoints=1, trainable=trainable)
    end = ntklab.train(model, IMAGES, 512, training).history.isel(step=-1)
    assert end.kernel_error < 0.1 and end.limit_gap < 0.2 * end.output_change
    assert end.train_loss < 0.7 * np.sum(IMAGES.y**2) / 6


@slow
def test_named_parameters_can_be_frozen():
    training = Training(steps=30, checkpoints=1, trainable="layers_3")
    end = ntklab.train(Model(linen), FLAT, 16, training).history.isel(step=-1)
    assert end.layer[end.layer_distance > 0].values.tolist() == ["layers_3/bias", "layers_3/kernel"]
    assert end.linear_gap < 1e-5 and end.kernel_drift == 0
