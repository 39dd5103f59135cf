"""The network and its linear twin are what optax trains, by either engine."""

from dataclasses import fields

import numpy as np
import optax
import pytest
from training.textbook import TASK, assert_same, by_optax, results

import ntklab
from ntklab import MLP, Training
from ntklab.training import tuned
from ntklab.training.setup import Setup

CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, weight_decay=0.1))
MUP, STANDARD = {"parameterization": "mup"}, {"parameterization": "standard"}
# The keys of the MLP, and those of Training. The quick cases mix what the slow ones take in turn.
QUICK = {
    "gd": ({}, {}),
    "classifier": (
        {},
        {"loss": "cross_entropy", "schedule": "cosine", "warmup_steps": 5, "batch_size": 4}
        | {"momentum": 0.8, "weight_decay": 0.05, "decay_toward": "initial", "relative_rate": 0.5},
    ),
    "shrinking": (
        MUP,
        {"weight_decay": 0.05, "schedule": "steps", "drop_steps": (7, 30), "drop_factor": 0.5}
        | {"output_scale": 3.0, "center": False, "learning_rate": 0.02, "checkpoints": (3, 20)}
        | {"precision": "default", "probes": ("alignment",)},
    ),
    "frozen adamw": (
        {},
        {"optimizer": "adamw", "weight_decay": 0.1, "schedule": "warmup", "trainable": (1, 3)},
    ),
    "transformation": ({}, {"optimizer": CLIPPED}),
    "without twins": ({}, {"compare": False, "momentum": 0.5}),
}
SLOW = {
    "sgd": ({}, {"batch_size": 1}),
    "momentum": ({"activation": "erf"}, {"batch_size": 4, "momentum": 0.8}),
    "uncentred": (
        {"activation": "gelu", "depth": 1},
        {"momentum": 0.9, "center": False, "output_scale": 1.5},
    ),
    "mup": (MUP, {"output_scale": 3.0}),
    "standard": (STANDARD, {"batch_size": 2}),
    "no biases": (STANDARD | {"bias": False}, {"weight_decay": 0.5}),
    "cross-entropy": ({}, {"loss": "cross_entropy"}),
    **{name: ({}, {"schedule": name}) for name in ("warmup", "cosine", "steps")},
    "own schedule": ({}, {"schedule": lambda step: 1 / (1 + step / 9), "momentum": 0.5}),
    "toward zero": ({}, {"weight_decay": 0.1, "momentum": 0.5}),
    "toward initial": ({}, {"weight_decay": 0.1, "decay_toward": "initial"}),
    "readout": ({}, {"trainable": "readout"}),
    "middle": ({}, {"trainable": 2, "weight_decay": 0.1}),
    **{
        name: ({}, {"optimizer": name})
        for name in ("adam", "adamw", "adamax", "adagrad", "radam", "rmsprop")
    },
    "adam with decay": ({}, {"optimizer": "adam", "weight_decay": 0.1, "output_scale": 2.0}),
    # Centred on one-hot labels, some first gradients are mere rounding, and lion takes their sign.
    "lion": ({}, {"optimizer": "lion", "center": False}),
    "anchored lion": (
        {},
        {"optimizer": "lion", "center": False, "weight_decay": 0.1, "decay_toward": "initial"},
    ),
    "function of the step": ({}, {"optimizer": optax.lamb, "learning_rate": 0.003}),
}
CASES = [pytest.param(*case, id=name) for name, case in QUICK.items()]
CASES += [pytest.param(*case, id=name, marks=pytest.mark.slow) for name, case in SLOW.items()]


def training_with(options):
    return Training(steps=45, dtype="float64", **options)


def check_against_optax(net, training, width):
    trained = ntklab.train(net, TASK, width, training)
    for name in ("network", "linear") if training.compare else ("network",):
        expected = by_optax(net, trained, training, width, name == "linear")
        print(f"{name} is off by {abs(trained.predictions[name][-1].values - expected).max():.1e}")
        np.testing.assert_allclose(trained.predictions[name][-1], expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(("model", "options"), CASES)
def test_the_network_and_its_linear_twin_match_optax(x64, model, options):
    check_against_optax(MLP(**model), training_with(options), 12)


@pytest.mark.slow
def test_held_updates_match_optax_under_a_schedule(x64):
    options = {"batch_size": 2, "checkpoints": 2, "schedule": "cosine", "loss": "cross_entropy"}
    assert tuned.steps_to_hold(512, 2)
    check_against_optax(MLP(depth=3), training_with(options | {"output_scale": 2.0}), 512)


# With frozen layers there is only one engine. Those cases are held against optax alone.
@pytest.mark.parametrize(("model", "options"), [c for c in CASES if "trainable" not in c.values[1]])
def test_both_engines_give_the_same(monkeypatch, model, options):
    setup = Setup.of(MLP(**model), TASK, training_with(options), 12)
    assert setup.engine == "tuned"
    by_hand = results(setup)
    monkeypatch.setattr(Setup, "engine", "autodiff")
    assert_same(by_hand, results(setup))


def test_the_quick_cases_set_every_key_of_training():
    trainings = [training_with(options) for _, options in QUICK.values()]
    for key in fields(Training):
        assert any(getattr(each, key.name) != key.default for each in trainings), key.name


@pytest.mark.parametrize(
    ("options", "engine", "hold"),
    [
        ({}, "tuned", 14),
        ({"momentum": 0.5}, "tuned", 0),
        ({"weight_decay": 0.1}, "tuned", 0),
        ({"optimizer": optax.sgd}, "tuned", 0),
        ({"trainable": "readout"}, "autodiff", 0),
    ],
)
def test_only_plain_descent_has_its_updates_held(options, engine, hold):
    setup = Setup.of(MLP(), TASK, Training(**options), 512)
    assert (setup.engine, setup.held_steps) == (engine, hold)
