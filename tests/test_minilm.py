"""The sentence encoder that the benchmark writes by hand. These tests download it."""

import runpy
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import TESTS

import ntklab

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def minilm():
    return runpy.run_path(str(TESTS.parent / "scripts" / "benchmarks" / "minilm.py"))


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(TESTS.parent / "examples" / "fine_tuning.py"))


@jax.numpy_rank_promotion("allow")
def test_it_is_the_encoder_that_transformers_has(minilm, example):
    x, _ = example["opinions"](8, example["TRAINING_WORDS"])
    states = example["pretrained"]().bert(**x).last_hidden_state.detach().numpy()
    sentences = np.einsum("pt,ptd->pd", x["attention_mask"], states)
    params = minilm["pretrained_params"]()
    params |= {"head.weight": np.eye(384, dtype="f"), "head.bias": np.zeros(384, "f")}
    found = jax.jit(minilm["forward"])(params, x["input_ids"].numpy())
    expected = sentences / np.linalg.norm(sentences, axis=1, keepdims=True)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_predict_is_within_a_tenth_of_a_lazy_fine_tuning(minilm, example):
    model = ntklab.Pretrained(minilm["forward"], minilm["pretrained_params"]())
    x, y = example["opinions"](64, example["TRAINING_WORDS"])
    x_test, y_test = example["opinions"](128, example["TEST_WORDS"])
    sets = x["input_ids"], y, x_test["input_ids"], y_test
    task = ntklab.Task(*sets, classes=("blame", "praise"), as_is=True)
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
