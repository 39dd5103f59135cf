from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from helpers import jacobian
from training.textbook import SPHERE, TASK

import ntklab
from ntklab import MLP, Task, Training
from ntklab.training import tuned
from ntklab.training.clock import Clock
from ntklab.training.converge import train_to_convergence
from ntklab.training.routine import StateSaver
from ntklab.training.seeds import cell_key
from ntklab.training.setup import Setup


@pytest.mark.slow
def test_held_updates_equal_plain_ones_with_padding_too(monkeypatch):
    training = Training(steps=23, dtype="float64", checkpoints=2)
    assert 1 < tuned.steps_to_hold(1024, 16) < 23  # a prime: the last block needs padding
    held = ntklab.train(MLP(), SPHERE, 1024, training)
    monkeypatch.setattr(tuned, "steps_to_hold", lambda *sizes: 0)
    plain = ntklab.train(MLP(), SPHERE, 1024, training)
    np.testing.assert_allclose(held.predictions.network, plain.predictions.network, atol=1e-12)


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


@pytest.mark.slow
def test_float32_does_not_flatten_the_linear_gap():
    training = Training(steps=60, learning_rate=1e-3, checkpoints=1)
    single, double = (
        ntklab.train(MLP(activation="erf"), SPHERE, 4096, replace(training, dtype=dtype)).history
        for dtype in ("float32", "float64")
    )
    assert single.linear_gap[-1].item() == pytest.approx(double.linear_gap[-1].item(), rel=0.1)


@pytest.mark.parametrize("momentum", [pytest.param(0.0, marks=pytest.mark.slow), 0.95])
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
    kept = np.isfinite(result.step_loss.values)
    assert kept[0] and not kept[-1] and (np.diff(kept.astype(int)) <= 0).all()
    assert result.train_loss[0] == pytest.approx(result.step_loss[0].item(), rel=1e-5)
    assert result.train_loss[-1].isnull()


def test_warns_of_an_uncentred_large_scale_and_of_unscaled_inputs():
    with pytest.warns(ntklab.NTKLabWarning, match="not lazy training"):
        ntklab.train(MLP(), SPHERE, 64, Training(center=False, output_scale=256))
    x = np.linspace(-40, 40, 9)[:, None]
    with pytest.warns(ntklab.NTKLabWarning, match="inputs' scale"):
        ntklab.train(MLP(b_std=0.0), Task(x, abs(x - 4), x, abs(x - 4)), 8)


def test_batches_do_not_depend_on_the_checkpoints_and_cover_each_epoch():
    def batches(checkpoints, longest):
        segments = Clock(Training(70, 3, checkpoints=checkpoints), 7, [[1]], longest).segments()
        return np.concatenate([segment.batches[0, : segment.steps].ravel() for segment in segments])

    order = batches([0, 70], 1024)
    np.testing.assert_array_equal(order, batches([0, 1, 9, 70], 5))
    assert (np.sort(order.reshape(-1, 7)) == np.arange(7)).all()


@pytest.mark.parametrize("steps", [1, 2, 300, 10**6])
@pytest.mark.parametrize("count", [1, 12])
def test_checkpoints_include_the_first_and_the_last_step(steps, count):
    found = Training(steps=steps, checkpoints=count).checkpoint_steps()
    assert (found[0], found[-1]) == (0, steps) and len(found) <= count + 1


def test_adam_has_no_limit_twin_and_says_why():
    trained = ntklab.train(MLP(), TASK, 12, Training(45, 4, optimizer="adam", dtype="float64"))
    assert list(trained.predictions) == ["network", "linear"]
    assert not [name for name in trained.history if name.startswith("limit")]
    assert "no fixed kernel describes adam" in trained.history.left_out
    assert "no lazy limit" in trained.history.left_out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "cross_entropy"}, "needs classes, but the labels are a regression target"),
        ({"trainable": ()}, "nothing to train"),
        ({"trainable": 4}, "names '4', but this model's layers are 1, 2, 3, readout"),
        ({"optimizer": "adam", "momentum": 0.5}, "momentum belongs to sgd"),
        ({"optimizer": "adam", "relative_rate": 1}, "relative_rate belongs to sgd"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 1}, "already made"),
        ({"learning_rate": 1, "relative_rate": 1}, "both set the learning rate"),
        ({"drop_factor": 0.5}, "belong to the schedule steps"),
        ({"warmup_steps": 300}, "must be below training.steps"),
        ({"schedule": lambda step: 1 - step}, "gives -1.0 at step 2"),
        ({"checkpoints": [301]}, "beyond training.steps"),
        ({"steps": 10**6, "checkpoints": 10**6}, "limit is 100,000"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(options, message):
    with pytest.raises(ntklab.Refusal, match=message):
        ntklab.train(MLP(), SPHERE, 8, Training(**options))


def test_lazy_training_with_a_ridge_converges_to_ridge_regression(x64):
    training = Training(5000, momentum=0.5, output_scale=1e6, dtype="float64")
    setup = Setup.of(MLP(), TASK, training, 12, ridge=0.5)
    ending = train_to_convergence(setup, (0, 12, 0), 1e-14, StateSaver())
    start = ntklab.init(MLP(outputs=2), cell_key(0, 12, 0), 3, 12)
    j = jacobian(lambda params: ntklab.apply(MLP(), params, TASK.points), start).reshape(20, -1)
    kernel = j @ j[:12].T
    expected = kernel[12:] @ np.linalg.solve(kernel[:12] + 0.5 * np.eye(12), TASK.y.ravel())
    assert ending.converged and not ending.diverged and ending.steps < 5000
    np.testing.assert_allclose(ending.prediction.ravel(), expected, atol=1e-4)
