"""Nothing that ntklab remembers may change a result, when the user's code or data has changed."""

import importlib
import itertools
import pkgutil
import sys
from dataclasses import fields, is_dataclass, replace

import jax
import numpy as np
import optax
import pytest
from helpers import normal, stamps

import ntklab
from ntklab import MLP, Data, Model, SweepConfig, Task, Training

X = normal(5, 3)
TASK = ntklab.load_task(Data(dim=3, train=6, test=4))
SMALL = SweepConfig(widths=(8,), seeds=1, training=Training(steps=3, batch_size=2, checkpoints=1))
MODEL = """
import jax
import layers

def build(width, outputs):
    def init(key, x):
        return jax.random.normal(key, (x.shape[1], width))

    return init, lambda w, x: layers.GAIN * (x @ w).mean(axis=1, keepdims=True)
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Write a module, and import it as a user's program would."""

    def call(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)
        module = importlib.import_module(name)
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return call


def with_layers(folder, gain):
    folder.mkdir(exist_ok=True)
    (folder / "model.py").write_text(MODEL)
    (folder / "layers.py").write_text(f"GAIN = {gain}\n")
    return Model(f"{folder / 'model.py'}:build")


def test_each_instance_of_an_imported_class_gets_its_own_kernel(imported):
    text = "class Net:\n def __init__(self, s): self.s = s\n"
    nets = imported("nets", text + " def __call__(self, w, x): return self.s * x @ w\n")

    def kernel(s):
        net = nets.Net(s)
        return ntklab.empirical_ntk(lambda w, x: net(w, x), np.ones((3, 1)), X)

    for s in range(1, 7):
        np.testing.assert_allclose(kernel(s), s**2 * X @ X.T)


def test_no_two_registered_classes_have_equal_structures():
    structures = {}
    for package in "autodiff", "networks", "kernels", "training":
        folder = importlib.import_module(f"ntklab.{package}").__path__
        for module in pkgutil.iter_modules(folder, f"ntklab.{package}."):
            for cls in vars(importlib.import_module(module.name)).values():
                if isinstance(cls, type) and is_dataclass(cls):
                    if getattr(cls, "__abstractmethods__", None):
                        continue
                    value = object.__new__(cls)
                    vars(value).update({key.name: 0 for key in fields(cls)})
                    if not jax.tree_util.all_leaves([value]):
                        structures[cls.__name__] = jax.tree.structure(value)
    assert {"Autodiff", "Linearized", "Tuned", "MLPNetwork"} < set(structures)
    pairs = itertools.combinations(structures, 2)
    assert [(a, b) for a, b in pairs if structures[a] == structures[b]] == []


def test_an_optimizer_sees_the_globals_of_its_module_as_they_are_now(imported):
    text = "import optax\nFACTOR = 1\ndef make(rate): return optax.sgd(FACTOR * rate)\n"
    module = imported("optimizers", text)

    def last_loss(optimizer, rate):
        training = Training(steps=10, optimizer=optimizer, learning_rate=rate, checkpoints=1)
        return ntklab.train(MLP(1), TASK, 8, training).history.train_loss[-1].item()

    before = last_loss(module.make, 0.01)
    module.FACTOR = 3
    expected = last_loss(optax.sgd, 0.03)
    assert last_loss(module.make, 0.01) == pytest.approx(expected, rel=1e-5) and expected < before


def test_two_models_each_get_the_neighbour_that_they_import(tmp_path):
    tops = [
        ntklab.train(with_layers(tmp_path / name, gain), TASK, 8, SMALL.training).history
        for name, gain in (("a", 1), ("b", 3))
    ]
    assert (tops[1].top_eigenvalue / tops[0].top_eigenvalue).item() == pytest.approx(9, rel=1e-4)


def test_a_run_does_not_go_on_after_an_imported_file_was_edited(compute, tmp_path):
    config, out = replace(SMALL, model=with_layers(tmp_path / "a", 1)), tmp_path / "run"
    compute(config, out)
    before = stamps(out)
    with_layers(tmp_path / "a", 3)
    with pytest.raises(ntklab.Refusal, match=r"layers, which model\.py:build imports, has changed"):
        compute(replace(config, seeds=2), out)
    assert stamps(out) == before
    with_layers(tmp_path / "a", 1)
    assert compute(replace(config, seeds=2), out).finished.all()


def test_a_function_from_python_resumes_only_while_it_computes_the_same(compute, tmp_path):
    gain = np.ones(1)

    def build(width, outputs):
        def init(key, x):
            return jax.random.normal(key, (x.shape[1], width))

        return init, lambda w, x: gain[0] * (x @ w).mean(axis=1, keepdims=True)

    config, out = replace(SMALL, model=Model(build)), tmp_path / "run"
    compute(config, out)
    assert compute(replace(config, seeds=2), out).finished.all()
    gain[0] = 2
    with pytest.raises(ntklab.Refusal, match="it computes something else"):
        compute(replace(config, seeds=3), out)


def test_scaled_cells_are_not_mixed_with_those_of_a_task(compute, tmp_path):
    x, y = 50 * normal(12, 3), 50 * normal(12, seed=1)
    np.savez(tmp_path / "d.npz", x_train=x[:8], y_train=y[:8], x_test=x[8:], y_test=y[8:])
    config, out = replace(SMALL, data=Data(tmp_path / "d.npz")), tmp_path / "run"
    compute(config, out)
    with pytest.raises(ntklab.Refusal, match=r"data\.source was"):
        compute(replace(config, seeds=2), out, Task(x[:8], y[:8], x[8:], y[8:]))


@pytest.mark.parametrize("array", [lambda now: now.kernel, lambda now: now.task.y])
def test_a_probe_cannot_change_what_it_is_shown(array):
    def centred(now):
        values = array(now)
        values -= values.mean()
        return values.std()

    with pytest.raises(ValueError, match="read-only"):
        ntklab.train(MLP(1), TASK, 8, replace(SMALL.training, probes=(centred,)))


def test_a_snapshot_that_is_kept_does_not_give_a_later_steps_weights():
    kept = []

    def keeper(now):
        kept.append(now)
        return 0.0

    ntklab.train(MLP(1), TASK, 8, replace(SMALL.training, probes=(keeper,)))
    with pytest.raises(ntklab.Refusal, match="moved on from this snapshot of step 0"):
        print(kept[0].params)
