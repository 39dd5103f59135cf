"""How things scale with the width: the gap to the limit twin, and muP's coordinate check."""

import numpy as np
import pytest
from training.textbook import TASK, exponent, results

from ntklab import MLP, Training
from ntklab.config.training import OPTIMIZERS
from ntklab.training.probes import movement
from ntklab.training.routine import train_seeds
from ntklab.training.setup import Setup

SETTINGS = {
    "squared": {},
    "cross_entropy": {"loss": "cross_entropy"},
    "warmup": {"schedule": "warmup"},
    "cosine": {"schedule": "cosine"},
    "steps": {"schedule": "steps"},
    "toward initial": {"weight_decay": 0.3, "decay_toward": "initial"},
    "toward zero": {"weight_decay": 0.1},
    "frozen toward zero": {"weight_decay": 0.1, "trainable": (1, 3), "momentum": 0.5},
    "readout": {"trainable": "readout"},
    "hidden": {"trainable": (1, 2)},
}


def gap_exponent(net, options, widths, seeds):
    training, limits = Training(steps=100, checkpoints=1, **options), {}
    gaps = []
    for width in widths:
        cell = Setup.of(net, TASK, training, width, limits=limits)
        each = [results(cell, [seed]).limit_gap[0, -1] for seed in range(seeds)]
        gaps.append(np.mean(np.square(each)) ** 0.5)
    print(f"gaps {np.round(gaps, 4)}, exponent {exponent(widths, gaps):.3f}")
    return exponent(widths, gaps)


def test_the_gap_to_the_limit_falls_under_several_settings_at_once():
    options = {"loss": "cross_entropy", "schedule": "cosine", "weight_decay": 0.05}
    found = gap_exponent(MLP(depth=1), options, (64, 4096), seeds=12)
    assert found == pytest.approx(-0.5, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "setting"),
    [
        *((MLP(), name) for name in SETTINGS),
        (MLP(activation="erf", b_std=0.5), "toward zero"),
        (MLP(bias=False), "toward zero"),
    ],
)
def test_the_gap_to_the_limit_falls_as_the_root_of_the_width(net, setting):
    found = gap_exponent(net, SETTINGS[setting], (64, 256, 1024), seeds=16)
    assert found == pytest.approx(-0.5, abs=0.15)


def layer_exponents(net, optimizer, widths, seeds):
    """Of each layer's change in pre-activations after three steps, the output last."""
    training, changes = Training(steps=3, checkpoints=1, optimizer=optimizer), []
    for width in widths:
        cell = Setup.of(net, TASK, training, width)
        records = (train_seeds(cell, [(0, width, i)], [movement]).records[0] for i in range(seeds))
        changes.append(np.mean([r.series["preactivation_change"][-1] for r in records], axis=0))
    print(f"exponents {exponent(widths, changes).round(3)}")
    return exponent(widths, changes)


def test_mup_passes_a_small_coordinate_check():
    net = MLP(parameterization="mup")
    assert abs(layer_exponents(net, "adam", (64, 1024), seeds=6)).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("optimizer", [name for name in OPTIMIZERS if name != "sgd"])
def test_under_mup_no_layers_change_depends_on_the_width(optimizer, depth):
    net = MLP(depth, parameterization="mup")
    assert abs(layer_exponents(net, optimizer, (64, 512, 4096), seeds=3)).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("depth", [2, 3])
def test_under_standard_it_does(depth):
    net = MLP(depth, parameterization="standard")
    assert abs(layer_exponents(net, "adam", (64, 512, 4096), seeds=3)).max() > 0.1
