import jax
import numpy as np
import pytest

import ntklab
from ntklab.kernels import compiling
from ntklab.training import descent


def test_a_cells_key_is_its_coordinates_folded_in_one_by_one():
    key = jax.random.key(np.uint32(2**32 - 1))
    assert descent.cell_key(2**32 - 1) == key
    for coordinate in 128, 2**31 + 5, 0:
        key = jax.random.fold_in(key, np.uint32(coordinate))
    assert descent.cell_key(2**32 - 1, 128, 2**31 + 5, 0) == key


def test_the_effort_follows_the_size():
    program = compiling.brief_jit()(lambda x: x.sum())
    few, many = np.ones(10, "f"), np.ones(2 * int(compiling.FEW_NUMBERS), "f")
    assert (program.effort(few), program.effort(many)) == ("least", "some")
    assert (program(few), program(many)) == (len(few), len(many))


@pytest.mark.parametrize("batch", [None, 4])
def test_every_effort_trains_to_the_same_numbers(monkeypatch, batch):
    task, net = ntklab.load_task(ntklab.Data(train=16, test=8)), ntklab.MLP(activation="erf")
    training = ntklab.Training(steps=20, batch_size=batch, dtype="float64")
    brief = ntklab.train(net, task, 24, training).history
    monkeypatch.setattr(compiling, "FEW_NUMBERS", 0)
    monkeypatch.setattr(descent, "LONG_RUN", 0)
    thorough = ntklab.train(net, task, 24, training).history
    for name in "test_error", "linear_test_error", "kernel_drift", "weight_change":
        np.testing.assert_allclose(thorough[name], brief[name], rtol=1e-9, atol=1e-14)
