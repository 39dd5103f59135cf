"""A user's own loss, and a user's own backward pass."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import normal

import ntklab
from ntklab import MLP, Model, Refusal, SweepConfig, Task, Training
from ntklab.config.training import OPTIMIZERS
from ntklab.training.setup import Setup

slow = pytest.mark.slow
TASK = Task(normal(8, 3), normal(8, 1, seed=1), normal(4, 3, seed=2), normal(4, 1, seed=3))
TRAINING = Training(10, checkpoints=1, dtype="float64")
POISSON = """
import jax.numpy as jnp

def poisson(f, y):
    return jnp.sum(jnp.exp(f) - 9 * y**2 * f, axis=1)
"""


def half_squared(f, y):
    return optax.l2_loss(f, y).sum(axis=1)


def test_half_the_squared_error_trains_as_the_built_in_loss_does():
    built_in, own = (
        ntklab.train(MLP(1), TASK, 4, replace(TRAINING, loss=loss)).history
        for loss in ("squared", half_squared)
    )
    for name in "learning_rate", "weight_change", "linear_gap", "limit_gap", "kernel_drift":
        np.testing.assert_allclose(own[name], built_in[name], rtol=1e-10, atol=1e-14)
    for name in (
        "test_error",
        "step_loss",
        "limit_train_loss",
    ):  # the built-in reports twice its cost
        np.testing.assert_allclose(2 * own[name], built_in[name], rtol=1e-10)


@slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda f, y: optax.hinge_loss(f, jnp.sign(y)).sum(1),
        lambda f, y: abs(f - y).sum(1),
        lambda f, y: 1e3 * optax.huber_loss(f, y).sum(1),
        lambda f, y: 1e-3 * optax.sigmoid_binary_cross_entropy(f, y > 0).sum(1),
    ],
)
def test_the_default_step_suits_a_loss_of_any_size_and_with_kinks(loss):
    history = ntklab.train(MLP(1), TASK, 64, replace(TRAINING, steps=500, loss=loss)).history
    assert not history.diverged and history.train_loss[-1] < 0.5 * history.train_loss[0]


@slow
def test_a_negative_loss_from_a_file_is_swept_judged_drawn_and_guarded(cli, tmp_path):
    (file := tmp_path / "own.py").write_text(POISSON)
    line = ["sweep", "--training.loss", f"{file}:poisson", "--widths", 32, 128, 512, "--seeds", 3]
    out = tmp_path / "run"
    assert cli(*line, "--out", out)[0] == 0
    run = ntklab.open_run(out)
    assert not run.diverged.any() and (run.train_loss.isel(step=-1) < 0).all()
    assert "hardly trained" not in " ".join(ntklab.verify(run).reasons)
    assert (run.theory_train_loss.isel(step=-1) < 0).all()
    (axes,) = [a for a in ntklab.plots.loss(run).axes if a.get_title() == "Training loss, step 300"]
    assert axes.get_ylabel() == "Mean poisson" and axes.get_ylim()[1] < 0
    assert "--training.loss" in cli("sweep", "--out", out, "--seeds", 4)[2]  # it is not run unasked
    file.write_text(POISSON.replace("9", "8"))
    assert "has changed" in cli(*line, "--out", out, "--seeds", 4)[2]


@slow
def test_a_loss_from_python_may_not_change_under_a_run(compute, tmp_path):
    weight = [1.0]

    def weighted(f, y):
        return weight[0] * half_squared(f, y)

    config = SweepConfig(widths=(8,), seeds=1, training=replace(TRAINING, loss=weighted))
    compute(config, tmp_path / "run")
    assert compute(replace(config, seeds=2), tmp_path / "run").finished.all()
    weight[0] = 2.0
    with pytest.raises(Refusal, match="weighted has changed"):
        compute(replace(config, seeds=3), tmp_path / "run")


@slow
def test_a_loss_is_an_axis_of_a_grid(compute):
    grid = {"training.loss": ["squared", f"{__file__}:half_squared"]}
    built_in, own = compute(SweepConfig(widths=(8,), training=TRAINING, grid=grid)).test_error
    np.testing.assert_allclose(2 * own, built_in)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda f, y: jnp.mean((f - y) ** 2), r"one number for each example.* shape \(\)"),
        (lambda f, y: (f - y) ** 2, r"one number for each example.* shape \(5, 1\)"),
        (lambda f, y: (f > y).sum(1), "here floats"),
        (lambda f, y: (f[:, 0], y), "no array"),
        (lambda f, y: ((f[:, 0] - y) ** 2).sum(1), "mixes the examples"),
    ],
)
def test_a_bad_loss_is_refused_before_training(loss, message):
    with pytest.raises(Refusal, match=message):
        Setup.of(MLP(1), TASK, Training(loss=loss), 4).check()


@jax.custom_vjp
def fused(z):
    return jnp.tanh(z)


@jax.custom_vjp
def spike(z):
    return (z > 0).astype(z.dtype)


fused.defvjp(lambda z: (fused(z), z), lambda z, g: (g / jnp.cosh(z) ** 2,))
spike.defvjp(lambda z: ((z > 0).astype(z.dtype), z), lambda z, g: (g / (1 + abs(z)) ** 2,))


def lbfgs(step):
    return optax.lbfgs()


def model_with(activation, hidden_matrices=0):
    def build(width, outputs):
        units = 20 * width
        shapes = [(3, units), *[(units, units)] * hidden_matrices, (units, outputs)]

        def init(key, x):
            return list(map(jax.random.normal, jax.random.split(key, len(shapes)), shapes))

        def apply(weights, x):
            for matrix in weights[:-1]:
                x = activation(x @ matrix) / 4
            return x @ weights[-1]

        return init, apply

    return Model(build)


@pytest.mark.parametrize(
    "optimizer",
    [pytest.param(each, marks=() if each == "adam" else slow) for each in (*OPTIMIZERS, lbfgs)],
)
def test_a_custom_vjp_gives_what_the_plain_function_gives(optimizer):
    probes = (
        ("sharpness",) if optimizer == "adam" else ("sharpness", "spectrum", "alignment", "weights")
    )
    training = replace(TRAINING, optimizer=optimizer, probes=probes)
    models = (model_with(f, hidden_matrices=int(optimizer == "muon")) for f in (fused, jnp.tanh))
    own, plain = (ntklab.train(model, TASK, 1, training).history for model in models)
    for name in plain.data_vars:
        np.testing.assert_allclose(
            own[name], plain[name], rtol=1e-4 if name == "sharpness" else 1e-9, atol=1e-12
        )


@slow
def test_a_spiking_network_follows_its_surrogate_gradient(x64):
    training = replace(TRAINING, weight_decay=0.01, center=False, probes=("sharpness",))
    trained = ntklab.train(model_with(spike), TASK, 1, training)
    flat, unflatten = jax.flatten_util.ravel_pytree(trained.start)

    def cost(flat):
        first, last = unflatten(flat)
        return jnp.sum((spike(TASK.x @ first) @ last / 4 - TASK.y) ** 2) / 2

    top = np.linalg.eigvals(jax.jacrev(jax.grad(cost))(flat)).real.max()
    assert trained.history.sharpness[0] == pytest.approx(top + 0.01, rel=1e-3)
    for _ in range(10):
        flat -= trained.history.learning_rate.item() * (jax.grad(cost)(flat) + 0.01 * flat)
    np.testing.assert_allclose(jax.flatten_util.ravel_pytree(trained.params)[0], flat, atol=1e-10)
    assert trained.history.linear_train_loss[-1] < trained.history.linear_train_loss[0]
