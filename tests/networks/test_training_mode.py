"""Which models have a training mode, and which of them are refused."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from networks import real_models

import ntklab
from ntklab import Model, Refusal, Stateful, Task, Training
from ntklab.training.setup import Setup
from ntklab.training.setup_notes import setup_notes

TASK = Task(normal(8, 3), normal(8, 2, seed=1), normal(8, 3, seed=2), normal(8, 2, seed=3))
TRAINING = Training(6, 4, 0.02, checkpoints=1, dtype="float64", center=False)
WIDTH = 4


def check(build, training=TRAINING, **options):
    setup = Setup.of(Model(build, options), TASK, training, WIDTH)
    setup.check()
    return setup


def with_state(first, following):
    def apply(w, state, x, key, training):
        return x @ w, following(state, x) if training else state

    return lambda width, outputs: Stateful(lambda key, x: (jnp.ones((3, 2)), first(x)), apply)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (with_state(lambda x: jnp.zeros(1), lambda s, x: x[0]), r"state .* shape \(1,\) before it"),
        (with_state(lambda x: {}, lambda s, x: {"mean": x[0]}), "mean is missing before it"),
        (with_state(lambda x: 0, lambda s, x: s + x[0, 0]), "is whole numbers of shape"),
        (with_state(lambda x: x[:, 0], lambda s, x: x[:, 0]), "whatever the size of the batch"),
        (lambda *_: Stateful(lambda key, x: x[0], lambda *given: None), r"pair \(params, state\)"),
        (lambda *_: Stateful(lambda key, x: (x[0], {}), lambda w, x: x), "cannot be called with"),
        (lambda width, outputs, rngs: None, "must return an NNX module"),
    ],
)
def test_a_bad_model_is_refused_before_training(build, message):
    with pytest.raises(Refusal, match=message):
        check(build)


def test_a_batch_of_one_is_refused_only_with_batch_statistics():
    check(real_models.linear_with_dropout, replace(TRAINING, batch_size=1))
    with pytest.raises(Refusal, match="BatchNorm does, and a batch of one"):
        check(real_models.plain, replace(TRAINING, batch_size=1))


def test_a_module_that_trains_as_it_evaluates_has_no_modes():
    from flax import nnx

    def build(width, outputs, rngs, rate):
        return nnx.Sequential(nnx.Dropout(rate, rngs=rngs), nnx.Linear(3, outputs, rngs=rngs))

    networks = [Setup.of(Model(build, {"rate": r}), TASK, TRAINING, 4).network for r in (0, 0.1)]
    assert [network.has_modes for network in networks] == [False, True]
    with pytest.raises(Refusal, match="give it a keyword `rngs`"):
        check(lambda width, outputs: build(width, outputs, nnx.Rngs(0), 0))


@pytest.mark.parametrize("switch", [None, False])
def test_linen_layers_are_switched_whether_or_not_the_model_says_how(switch):
    import flax.linen as nn

    layers = [nn.BatchNorm(switch), nn.Dropout(0.5, deterministic=switch), nn.Dense(2)]
    network = Setup.of(Model(lambda *_: nn.Sequential(layers)), TASK, Training(), 4).network
    x = TASK.x.astype("f")
    params = jax.jit(network.evaluation.init)(jax.random.key(0), x)
    kernel = np.asarray(params["params"]["layers_2"]["kernel"])
    np.testing.assert_allclose(jax.jit(network.evaluation.apply)(params, x), x @ kernel, atol=1e-4)
    _, (mean, _) = jax.jit(network.evaluation.step)(params, x, jax.random.key(0))
    np.testing.assert_allclose(mean, 0.01 * x.mean(axis=0), rtol=1e-4)
    assert network.has_modes and layers[0].use_running_average is switch


@pytest.mark.slow
def test_an_nnx_class_may_hold_constants_sow_and_take_its_keys_when_called():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, width, outputs, rngs):
            self.linear, self.dropout = nnx.Linear(3, outputs, rngs=rngs), nnx.Dropout(0.5)
            self.table, self.gains = jnp.sin(jnp.arange(3.0))[None], np.full((1, 3), 2.0)

        def __call__(self, x, rngs=None):
            self.sow(nnx.Intermediate, "seen", x)
            return self.linear(self.dropout(self.gains * x + self.table, rngs=rngs))

    trained = ntklab.train(Model(Net), TASK, WIDTH, TRAINING)
    assert list(trained.history.layer) == ["linear/bias/value", "linear/kernel/value"]
    assert "training mode" in trained.history.attrs["left_out"]
    np.testing.assert_array_equal(trained.params.table, trained.start.table)
    features = 2 * TASK.x + np.sin(np.arange(3.0))
    trained.params.eval()
    kernel = ntklab.empirical_ntk(
        lambda both, x: both[1] * both[0](x), (trained.params, np.ones(())), TASK.x
    )
    outputs = trained.predict(TASK.x)
    np.testing.assert_allclose(
        kernel, features @ features.T + 1 + outputs @ outputs.T / 2, rtol=1e-6
    )


@pytest.mark.parametrize("is_passed_on", [True, False])
def test_a_linen_module_may_sow_and_one_that_stays_in_evaluation_mode_gets_a_note(is_passed_on):
    import flax.linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, use_running_average=True):
            self.sow("metrics", "mean", x.mean())
            return nn.Dense(2)(nn.BatchNorm(use_running_average or not is_passed_on)(x))

    kinds = [
        note.kind for note in setup_notes(Setup.of(Model(lambda *_: Net()), TASK, TRAINING, 4))
    ]
    assert ("training_mode" in kinds, "evaluation_mode" in kinds) == (
        is_passed_on,
        not is_passed_on,
    )


def test_a_layer_that_calls_its_base_class_is_switched_too():
    import flax.linen as nn

    class Base(nn.Module):
        deterministic: bool | None = None

        @nn.compact
        def __call__(self, x, *, gain=1.0, deterministic=None):
            is_off = nn.merge_param("deterministic", self.deterministic, deterministic)
            return gain * nn.Dense(1)(nn.Dropout(0.5)(x, deterministic=is_off))

    class Derived(Base):  # as nn.SelfAttention does
        def __call__(self, x, gain=2.0):
            return super().__call__(x, gain=gain)

    task = ntklab.load_task(ntklab.Data())
    trained = ntklab.train(ntklab.Model(lambda *_: Derived()), task, 1, ntklab.Training(1))
    dense = trained.params["params"]["Dense_0"]
    change = dense["kernel"] - trained.start["params"]["Dense_0"]["kernel"]
    np.testing.assert_allclose(
        trained.predict(task.x), 2 * (task.x @ change + dense["bias"][0]), atol=1e-5
    )
