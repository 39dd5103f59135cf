from dataclasses import replace

import numpy as np
import pytest
from helpers import notes_on

import ntklab
from ntklab import MLP, Data, SweepConfig, Training
from ntklab.analysis.claims.exponents import fit_variable
from ntklab.execution.devices import Hardware
from ntklab.store.folder import cells_of
from ntklab.studies.sweep import Sweep

SHORT = SweepConfig(widths=(64, 1024), seeds=1, model=MLP(depth=1), training=Training(steps=5))


@pytest.mark.slow
def test_on_digits_the_rates_are_one_half(compute):
    run = compute(SweepConfig(widths=(32, 128, 512), seeds=4, data=Data("digits")))
    for name in "feature_change", "kernel_error", "limit_gap":
        assert fit_variable(run, name).exponent == pytest.approx(-0.5, abs=0.15)
    assert run.test_accuracy.isel(step=-1).min() > 0.5
    assert run.layer_weight_change.dims == ("width", "seed", "step", "layer")
    assert run.step_loss.shape == (3, 4, 300) and ntklab.verify(run).verdict == "lazy"


@pytest.mark.slow
def test_uncentred_networks_approach_their_own_limit(compute):
    config = SweepConfig(
        widths=(64, 1024, 4096), model=MLP(depth=1), training=Training(center=False)
    )
    assert fit_variable(compute(config), "limit_gap").exponent == pytest.approx(-0.5, abs=0.15)


def test_the_step_depends_on_the_width_only_in_the_standard_parameterization(compute):
    runs = {
        p: compute(replace(SHORT, model=MLP(1, parameterization=p)))
        for p in ("ntk", "mup", "standard")
    }
    gram = ntklab.analytic_ntk(MLP(depth=1), ntklab.load_task(Data()).x)
    for name in "ntk", "mup":
        np.testing.assert_allclose(runs[name].learning_rate, 0.5 / np.linalg.eigvalsh(gram)[-1])
    narrow, wide = runs["standard"].learning_rate.values.ravel()
    assert 10 < narrow / wide < 16 and runs["standard"].kernel_error[1] < 0.15


def test_diverged_seeds_are_counted_and_not_averaged(compute):
    run = compute(SweepConfig(widths=(8,), seeds=12, training=Training(learning_rate=0.12)))
    row, good = ntklab.summarize(run).iloc[0], ~run.diverged.values[0]
    assert 0 < row.diverged == (~good).sum() < 12 and row.seeds == good.sum()
    assert row.test_error == pytest.approx(run.test_error.values[0, good, -1].mean())
    assert "networks diverged (width 8)" in notes_on(run)[0]


def test_on_an_accelerator_narrow_seeds_train_together():
    sweep = Sweep(SweepConfig(widths=(64, 32768)), None, Hardware("GPU", 80e9, "gpu", 1))
    groups = sweep.groups(cells_of(sweep.axes()))
    assert [len(group.cells) for group in groups] == [8] + [1] * 8


@pytest.mark.parametrize("widths", [(16, 48, 128), pytest.param(None, marks=pytest.mark.slow)])
def test_cross_entropy_is_lazy_and_its_mup_control_is_not(compute, widths):
    training, grid = (
        Training(loss="cross_entropy", steps=100 if widths else 300),
        {"model.parameterization": ["ntk", "mup"]},
    )
    run = compute(
        SweepConfig(
            widths=widths,
            seeds=4 if widths else 8,
            data=Data("digits"),
            training=training,
            grid=grid,
        )
    )
    assert [part.verdict for part in ntklab.verify(run).slices] == ["lazy", "not lazy"]


def test_a_task_is_used_as_it_is(compute):
    task = ntklab.load_task(Data(train=12, test=30), base_seed=5)
    run = compute(replace(SHORT, widths=(64,)), data=task)
    alone = ntklab.train(SHORT.model, task, 64, SHORT.training).history
    np.testing.assert_allclose(run.test_error[0, 0], alone.test_error, rtol=1e-6)
