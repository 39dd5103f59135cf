import jax
import numpy as np
import pytest

import ntklab
from ntklab.autodiff import compiling
from ntklab.networks import mlp
from ntklab.training import loop, seeds


def test_a_cells_key_is_its_coordinates_folded_in_one_by_one():
    key = jax.random.key(np.uint32(2**32 - 1))
    assert seeds.cell_key(2**32 - 1) == key
    for coordinate in 128, 2**31 + 5, 0:
        key = jax.random.fold_in(key, np.uint32(coordinate))
    assert seeds.cell_key(2**32 - 1, 128, 2**31 + 5, 0) == key


def test_the_effort_follows_the_size():
    program = compiling.brief_jit()(lambda x: x.sum())
    few, many = np.ones(10, "f"), np.ones(2 * int(compiling.FEW_NUMBERS), "f")
    assert (program.effort(few), program.effort(many)) == ("least", "some")
    assert (program(few), program(many)) == (len(few), len(many))


@pytest.fixture
def optimizing():
    """The tests switch XLA's optimizations off, which would make every effort the least."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.parametrize("batch", [None, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("optimizing")
def test_every_effort_trains_to_the_same_numbers(monkeypatch, batch):
    # No other test has these shapes, so none has compiled their programs without optimization.
    task, net = ntklab.load_task(ntklab.Data(train=17, test=7)), ntklab.MLP(activation="erf")
    training = ntklab.Training(steps=20, batch_size=batch, dtype="float64")
    assert compiling.COMPILER_OPTIONS["least"] != compiling.COMPILER_OPTIONS["most"]
    monkeypatch.setattr(mlp, "quick_jit", jax.jit)  # the same float32 weights for all

    def trained_at(effort):
        """Every program is compiled so, the steps too. From JAX 0.11 on, some is the most."""
        used = set()

        def call(program, *arguments, **named):
            used.add(program)
            return program.jitted(effort, *arguments)(*arguments, **named)

        monkeypatch.setattr(compiling.Program, "__call__", call)
        history = ntklab.train(net, task, 23, training).history
        assert loop.advance in used
        return history

    thorough = trained_at("most")
    for brief in map(trained_at, ["least", "some"]):
        for name in "test_error", "linear_test_error", "kernel_drift", "weight_change":
            np.testing.assert_allclose(thorough[name], brief[name], rtol=1e-9, atol=1e-14)
