from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import jacobian, normal

import ntklab
from ntklab import MLP, Task, Training
from ntklab.kernels import dynamics
from ntklab.training import loop
from ntklab.training.clock import Clock, checkpoint_steps
from ntklab.training.history import history
from ntklab.training.train import limit_kernel, train_seeds

TASK = Task(normal(6, 3), normal(6, 2, seed=1), normal(4, 3, seed=2), normal(4, 2, seed=3))
SPHERE = ntklab.load_task(ntklab.Data())


def by_optax(net, trained, training, width, linearized):
    """The model on the test inputs, and the weights, from a textbook training loop."""
    start, alpha = trained.start, training.output_scale

    def model(params, x):
        f, f0 = ntklab.apply(net, params, x), ntklab.apply(net, start, x)
        if linearized:
            change = jax.tree.map(jnp.subtract, params, start)
            f = f0 + jax.jvp(lambda p: ntklab.apply(net, p, x), (start,), (change,))[1]
        return alpha * (f - training.center * f0)

    rate = trained.history.learning_rate.item()
    if training.optimizer == "sgd":
        rate *= (width if net.parameterization == "mup" else 1) / alpha**2
        optimizer = optax.sgd(rate, training.momentum)
    else:
        optimizer = getattr(optax, training.optimizer)(rate)

    @jax.jit
    def step(params, state, x, y):
        grads = jax.grad(lambda p: jnp.sum((model(p, x) - y) ** 2) / 2)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    (whole,) = Clock([0, training.steps], 6, training.batch_size or 6).segments((0, width, 0))
    params, state = start, optimizer.init(start)
    for t in range(training.steps):
        rows = slice(None) if whole.batches is None else whole.batches[t]
        params, state = step(params, state, TASK.x[rows], TASK.y[rows])
    return model(params, TASK.x_test), params


@pytest.mark.parametrize(
    ("model", "width", "options"),
    [
        ({}, 12, {}),
        ({}, 12, {"batch_size": 1}),
        ({"activation": "erf"}, 12, {"batch_size": 4, "momentum": 0.8}),
        (
            {"activation": "gelu", "depth": 1},
            12,
            {"momentum": 0.9, "center": False, "output_scale": 1.5},
        ),
        ({"parameterization": "mup"}, 12, {"output_scale": 3.0}),
        ({"parameterization": "standard"}, 12, {"batch_size": 2}),
        ({"depth": 3}, 512, {"batch_size": 2, "checkpoints": 2}),  # holds updates back
    ],
)
def test_the_network_and_its_linear_twin_match_optax(x64, model, width, options):
    net, training = MLP(outputs=2, **model), Training(steps=45, dtype="float64", **options)
    trained = ntklab.train(net, TASK, width, training)
    for name in "network", "linear":
        expected, _ = by_optax(net, trained, training, width, name == "linear")
        np.testing.assert_allclose(trained.predictions[name][-1], expected, rtol=1e-8, atol=1e-10)


def test_held_updates_equal_plain_ones_with_padding_too(monkeypatch):
    training = Training(steps=20, dtype="float64", checkpoints=2)
    assert loop.steps_to_hold(MLP(), 1024, 16) == 8
    held = ntklab.train(MLP(), SPHERE, 1024, training)
    monkeypatch.setattr(loop, "steps_to_hold", lambda *sizes: 0)
    plain = ntklab.train(MLP(), SPHERE, 1024, training)
    np.testing.assert_allclose(held.predictions.network, plain.predictions.network, atol=1e-12)


def test_the_factored_twin_equals_the_formed_one(monkeypatch):
    for training in Training(steps=30), Training(steps=30, batch_size=2):
        formed = ntklab.train(MLP(), TASK, 12, training).predictions.linear
        with monkeypatch.context() as patch:
            patch.setattr(dynamics, "MOST_ENTRIES", 0)
            factored = ntklab.train(MLP(), TASK, 12, training).predictions.linear
        np.testing.assert_allclose(factored, formed, atol=1e-12)


def test_every_variable_means_what_the_docs_say(x64):
    net = MLP(outputs=2)
    trained = ntklab.train(net, TASK, 12, Training(steps=45, dtype="float64"))
    end, f = trained.history.isel(step=-1), trained.predictions.isel(step=-1)
    both = trained.start, trained.params

    def change(before, after):
        before, after = (
            np.concatenate([np.ravel(a) for a in jax.tree.leaves(t)]) for t in (before, after)
        )
        return np.linalg.norm(after - before) / np.linalg.norm(before)

    def features(p):
        h = np.maximum(2**0.5 * TASK.x @ p[0].w / 3**0.5 + 0.1 * p[0].b[None], 0)
        return 2**0.5 * h @ p[1].w / 12**0.5 + 0.1 * p[1].b[None]

    jacobians = [jacobian(lambda p: ntklab.apply(net, p, TASK.x), params) for params in both]
    kernels = [np.einsum("pin,qin->pq", j, j) / 2 for j in jacobians]
    fit = ntklab.apply(net, both[1], TASK.x) - ntklab.apply(net, both[0], TASK.x)
    expected = {
        "weight_change": change(*both),
        "layer_weight_change": [change(*pair) for pair in zip(*both, strict=True)],
        "feature_change": change(*map(features, both)),
        "kernel_error": change(ntklab.analytic_ntk(net, TASK.x), kernels[0]),
        "kernel_drift": change(*kernels),
        "train_loss": np.sum((fit - TASK.y) ** 2) / 6,
        "limit_test_error": np.sum((f.limit - TASK.y_test) ** 2) / 4,
        "linear_gap": np.linalg.norm(f.network - f.linear) / 2,
        "limit_gap": np.linalg.norm(f.network - f.limit) / 2,
    }
    for name, value in expected.items():
        np.testing.assert_allclose(end[name], value, rtol=1e-9, err_msg=name)
    steps = trained.history.step.values[:-1]
    np.testing.assert_allclose(trained.history.step_loss[steps], trained.history.train_loss[:-1])


def test_the_limit_ends_at_kernel_regression_from_the_networks_own_start():
    trained = ntklab.train(MLP(), TASK, 12, Training(steps=3000, center=False))
    f0 = np.asarray(ntklab.apply(MLP(outputs=2), trained.start, TASK.points))
    rows = ntklab.analytic_ntk(MLP(), TASK.points, TASK.x)
    end = f0[6:] + ntklab.kernel_regression(rows[:6], TASK.y - f0[:6], rows[6:]).prediction
    np.testing.assert_allclose(trained.predictions.limit[-1], end, atol=1e-5)


def test_adam_trains_without_twins_and_says_why(x64):
    training = Training(steps=20, optimizer="adam", dtype="float64")
    with pytest.warns(ntklab.NTKLabWarning, match="not linear in the gradient"):
        trained = ntklab.train(MLP(), TASK, 12, training)
    expected, _ = by_optax(MLP(outputs=2), trained, training, 12, False)
    np.testing.assert_allclose(trained.predictions.network[-1], expected, rtol=1e-7)
    assert not [name for name in trained.history if name.startswith(("linear", "limit"))]


def test_float32_does_not_flatten_the_linear_gap():
    training = Training(steps=60, learning_rate=1e-3, checkpoints=1)
    single, double = (
        ntklab.train(MLP(activation="erf"), SPHERE, 4096, replace(training, dtype=dtype)).history
        for dtype in ("float32", "float64")
    )
    assert single.linear_gap[-1].item() == pytest.approx(double.linear_gap[-1].item(), rel=0.1)


def test_seeds_trained_together_equal_seeds_trained_alone():
    training, limit = (
        Training(steps=40, batch_size=2, dtype="float64"),
        limit_kernel(MLP(), SPHERE, 512),
    )
    _, together = train_seeds(MLP(), SPHERE, training, 512, [0, 1, 2], 0, limit)
    alone = ntklab.train(MLP(), SPHERE, 512, training, seed=2).history
    for name, values in history(together[2], SPHERE).items():
        np.testing.assert_allclose(values, alone[name], rtol=1e-9, atol=1e-13, err_msg=name)


@pytest.mark.parametrize("momentum", [0.0, 0.95])
@pytest.mark.parametrize("batch", [1, 4, 16])
def test_the_default_step_is_stable(batch, momentum):
    training = Training(steps=3000, batch_size=batch, momentum=momentum)
    end = ntklab.train(MLP(), SPHERE, 64, training).history.isel(step=-1)
    assert max(end.train_loss, end.linear_train_loss, end.limit_train_loss) < 0.05


@pytest.mark.parametrize("rate", [1.0, 1e30])
def test_divergence_is_flagged_and_blanked(rate):
    result = ntklab.train(MLP(), SPHERE, 64, Training(learning_rate=rate)).history
    assert result.diverged and result.limit_diverged
    assert result.test_error.isnull().all() and result.weight_change.isnull().all()


def test_warns_of_an_uncentred_large_scale_and_of_unscaled_inputs():
    with pytest.warns(ntklab.NTKLabWarning, match="not lazy training"):
        ntklab.train(MLP(), SPHERE, 64, Training(center=False, output_scale=256))
    x = np.linspace(-40, 40, 9)[:, None]
    with pytest.warns(ntklab.NTKLabWarning, match="inputs' scale"):
        ntklab.train(MLP(b_std=0.0), Task(x, abs(x - 4), x, abs(x - 4)), 8)


def test_batches_do_not_depend_on_the_checkpoints_and_cover_each_epoch():
    def batches(checkpoints, longest):
        segments = Clock(checkpoints, 7, 3, longest).segments([1])
        return np.concatenate([segment.batches[: segment.steps].ravel() for segment in segments])

    order = batches([0, 70], 1024)
    np.testing.assert_array_equal(order, batches([0, 1, 9, 70], 5))
    assert (np.sort(order.reshape(-1, 7)) == np.arange(7)).all()


@pytest.mark.parametrize("steps", [1, 2, 300, 10**6])
@pytest.mark.parametrize("count", [1, 12])
def test_checkpoints_include_the_first_and_the_last_step(steps, count):
    found = checkpoint_steps(Training(steps=steps, checkpoints=count))
    assert (found[0], found[-1]) == (0, steps) and len(found) <= count + 1
