"""Where and in how many sittings a cell is computed changes no result."""

import os
import subprocess
import sys

import jax
import pytest
import xarray as xr
from helpers import TESTS
from training.textbook import SPHERE, TASK, assert_same, results

from ntklab import MLP, Model, Training
from ntklab.autodiff import jax_tools
from ntklab.training import descent
from ntklab.training.routine import StateSaver
from ntklab.training.setup import Setup

slow = pytest.mark.slow
ON_DEVICES = """
import sys
import jax
from training.textbook import TASK, assert_same, results
from ntklab import MLP, Model, Training
from ntklab.training.routine import StateSaver, train_seeds
from ntklab.training.setup import Setup

def build(width, outputs):
    def init(key, x):
        shapes = (x.shape[1], width), (width, width), (width, outputs)
        return [jax.random.normal(k, s) for k, s in zip(jax.random.split(key, 3), shapes)]
    return init, lambda w, x: jax.nn.tanh(jax.nn.tanh(x @ w[0]) @ w[1] / 4) @ w[2] / 4

class First(StateSaver):
    def is_due(self, finished):
        return not self.saved
    def save(self, states):
        self.saved = list(states)

model, options = map(eval, sys.argv[1:])
training = Training(20, 2, checkpoints=2, dtype="float64", **options)
whole, spread = (Setup.of(model, TASK, training, 16, devices=count) for count in (1, 4))
expected, saver = results(whole), First()
for sitting in "undisturbed", "resumed":
    assert_same(results(spread, saver=saver), expected)
ended = train_seeds(spread, [(0, 16, 0)], []).descent
for tree in ended.start, ended.change:
    (square,) = [leaf for leaf in jax.tree.leaves(tree) if leaf.shape == (1, 16, 16)]
    assert [shard.data.size for shard in square.addressable_shards] == [64] * 4
"""


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param("MLP()", {"momentum": 0.5}, marks=slow),
        pytest.param("Model(build)", {"momentum": 0.5}, marks=slow),
        pytest.param("MLP()", {"weight_decay": 0.1, "trainable": (2, 3)}, marks=slow),
        # Centred on one-hot labels, some first gradients are mere rounding, which Adam magnifies.
        pytest.param(
            "Model(build)",
            {"optimizer": "adam", "center": False, "probes": ["sharpness"]},
            marks=slow,
        ),
    ],
)
def test_a_network_on_four_devices_equals_the_one_on_one(model, options):
    extra = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(TESTS)}
    command = [sys.executable, "-c", ON_DEVICES, model, repr(options)]
    done = subprocess.run(command, env=os.environ | extra, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def dispatches(folder, work):
    """In proportion to how often a compiled program is called, as JAX's profiler sees it."""
    work()  # so that nothing is left to trace
    with jax.profiler.trace(folder):
        work()
    (path,) = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    return sum(event.name.startswith("PjitFunction(") for event in events)


@pytest.mark.parametrize(
    ("model", "task", "width", "options"),
    [
        (MLP(), TASK, 12, {}),
        pytest.param(MLP(), SPHERE, 512, {"batch_size": 2}, marks=slow),  # holds updates back
        pytest.param(MLP(), TASK, 12, {"weight_decay": 0.1, "batch_size": 2}, marks=slow),
        pytest.param(MLP(), TASK, 12, {"optimizer": "adam", "probes": ["spectrum"]}, marks=slow),
        pytest.param(Model("resnet"), TASK, 12, {"momentum": 0.5}, marks=slow),
    ],
)
def test_an_accelerators_branches_equal_the_serial_ones(monkeypatch, model, task, width, options):
    setup = Setup.of(model, task, Training(steps=45, dtype="float64", **options), width)
    serial = xr.concat([results(setup, [seed]) for seed in range(3)], "seed")
    monkeypatch.setattr(jax_tools, "algebra_on_device", lambda: True)
    assert_same(results(setup, range(3)), serial)


def test_seeds_together_on_the_device_take_no_more_dispatches(monkeypatch, tmp_path):
    setup = Setup.of(MLP(), TASK, Training(steps=45, dtype="float64"), 12)
    serial = dispatches(tmp_path / "serial", lambda: [results(setup, [seed]) for seed in range(3)])
    monkeypatch.setattr(jax_tools, "algebra_on_device", lambda: True)
    assert 0 < dispatches(tmp_path / "together", lambda: results(setup, range(3))) <= serial


class Diary(StateSaver):
    def __init__(self, saved=()):
        self.saved, self.states, self.done = saved, [], 0.0

    def advance(self, share):
        self.done += share

    def is_due(self, finished):
        return True

    def save(self, states):
        self.states.append(list(states))


@pytest.mark.parametrize(
    ("options", "seeds"),
    [
        ({"momentum": 0.8, "batch_size": 4, "schedule": "cosine"}, [0]),
        ({"optimizer": "adam", "batch_size": 4}, [0]),
        pytest.param({"weight_decay": 0.1, "momentum": 0.5, "batch_size": 1}, [0, 1], marks=slow),
    ],
)
def test_going_on_from_any_saved_state_equals_an_undisturbed_run(monkeypatch, options, seeds):
    setup = Setup.of(MLP(), TASK, Training(45, checkpoints=(9,), dtype="float64", **options), 12)
    undisturbed, diary = results(setup, seeds), Diary()
    with monkeypatch.context() as patch:
        patch.setattr(descent, "CPU_SEGMENT_FLOPS", 4e5)
        results(setup, seeds, diary)
    assert {states[0]["step"].item() for states in diary.states} > {9, 45}
    for states in diary.states:
        saver = Diary(states)
        xr.testing.assert_equal(results(setup, seeds, saver), undisturbed)
        assert saver.done == pytest.approx(1)
