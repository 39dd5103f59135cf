"""The pretrained sentence encoder of the examples. These tests download it."""

import runpy
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import TESTS

import ntklab

pytestmark = pytest.mark.slow
EXAMPLES = TESTS.parent / "examples"


@pytest.fixture(scope="module")
def minilm():
    return runpy.run_path(str(EXAMPLES / "minilm.py"))


@jax.numpy_rank_promotion("allow")
def test_the_forward_pass_knows_which_sentences_are_alike(minilm):
    params, task = minilm["pretrained_params"](), minilm["opinions"]()
    params |= {"head.weight": np.eye(384, dtype="f"), "head.bias": np.zeros(384, "f")}
    forward = jax.jit(minilm["forward"])
    train, test = forward(params, task.x), forward(params, task.x_test)
    np.testing.assert_allclose(forward(params, np.pad(task.x, ((0, 0), (0, 3)))), train, atol=1e-5)
    readout = np.linalg.lstsq(np.asarray(train), 2.0 * task.y - 1, rcond=0.02)[0]
    assert np.mean((test @ readout > 0) == task.y_test) > 0.85


def test_the_example_learns_and_is_judged(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "fine_tuning.py"], cwd=tmp_path, check=True)
    run = ntklab.open_run(tmp_path / "runs" / "fine_tuning")
    assert run.train_accuracy[-1] > 0.9 and ntklab.verify(run).not_lazy_from == 24


def test_predict_is_within_a_tenth_of_a_lazy_fine_tuning(minilm):
    model = ntklab.Pretrained(minilm["forward"], minilm["pretrained_params"]())
    task = replace(minilm["opinions"](), classes=("blame", "praise"))
    training = ntklab.Training(48, 16, 3e-5, checkpoints=1)
    forecast = ntklab.predict(ntklab.SweepConfig(model=model, training=training), data=task)
    own = forecast.sel(samples=64).squeeze()
    real = ntklab.train(model, task, training=replace(training, checkpoints=own.step.values))
    errors = real.history.test_error
    print(own[["test_error", "route", "linear_test_error"]].assign(real=errors).to_dataframe())
    assert own.linear_test_error[-1] == pytest.approx(errors[-1].item(), 0.1)
    assert errors[-1] < 2 / 3 * errors[0] and own.test_error.count() > 2
    # The prediction is a mean over the orders of the batches, and that run has one.
    np.testing.assert_allclose(own.test_error.fillna(errors)[-1], errors[-1], 0.1)
