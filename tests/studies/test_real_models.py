"""Batch statistics, dropout and tokens work with all that a sweep can do, or are refused."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from helpers import NTKLAB, TESTS, assert_same_results, config_from, stored_step, wait_for
from networks import real_models

import ntklab
from ntklab import CurveConfig, Data, Model, Refusal, SweepConfig, Training
from ntklab.store.code_record import CodeRecord
from ntklab.training.setup import Setup

slow = pytest.mark.slow
FLAGS = "--widths 8 --seeds 2 --data.dim 3 --training.batch-size 4 --training.checkpoints 2"


def flags_of(build, more):
    source = f"{real_models.__file__}:{build}"
    return ["--model.source", source, "--model.options.rate", "0.2", *f"{FLAGS} {more}".split()]


@slow
@pytest.mark.parametrize("build", ["linen", "nnx_module"])
def test_a_killed_cell_goes_on_to_the_same_numbers(compute, tmp_path, build):
    flags, out = flags_of(build, "--training.steps 40000 --training.momentum 0.5"), tmp_path / "run"
    with subprocess.Popen([*NTKLAB, "sweep", *flags, "--save-every", "0", "--out", out]) as process:
        wait_for(lambda: stored_step(out) > 1000, process)
        process.kill()
    assert 1000 < stored_step(out) < 40000
    config = config_from("sweep", flags)
    assert_same_results(resumed := compute(config, out), compute(config))
    assert not resumed.diverged.any()


@slow
@pytest.mark.parametrize("build", ["linen", "nnx_module", "plain"])
def test_a_grid_on_workers_with_spread_networks_equals_the_plain_run(compute, tmp_path, build):
    flags = flags_of(build, "--training.steps 20 --training.dtype float64 --device cpu")
    flags += ["--grid", "training.batch_size=4,16"]
    del flags[flags.index("--training.batch-size") : flags.index("--training.checkpoints")]
    placement = ["--workers", "2", "--devices-per-cell", "2", "--out", tmp_path / "spread"]
    subprocess.run([*NTKLAB, "sweep", *flags, *placement], check=True)
    plain = compute(config_from("sweep", flags))
    xr.testing.assert_allclose(ntklab.open_run(tmp_path / "spread"), plain, rtol=1e-8, atol=1e-12)
    assert np.isfinite(plain.kernel_drift).all() and "training mode" in plain.attrs["left_out"]


@slow
def test_a_file_of_tokens_is_resampled_and_a_model_with_dropout_is_trained_further(
    compute, tmp_path
):
    task = real_models.token_task(40, 1)
    np.savez(tmp_path / "a.npz", **{f"x.{name}": a for name, a in task.x.items()}, y=task.y)
    config = SweepConfig(
        widths=(4,),
        seeds=2,
        model=Model(f"{real_models.__file__}:transformer", {"rate": 0.1}),
        data=Data(tmp_path / "a.npz", 8, 8, as_is=True, resample=True),
        training=Training(5, 4, loss="cross_entropy", checkpoints=(5,)),
        keep_state=True,
    )
    longer = config.with_values({"training": {"steps": 10}})
    compute(config, tmp_path / "run")
    assert_same_results(run := compute(longer, tmp_path / "run"), compute(longer))
    assert run.outputs == 20 and (run.train_loss[..., -1] < run.train_loss[..., 0]).all()


@pytest.mark.parametrize("cause", ["batch statistics", "as_is"])
def test_curves_refuse_them_by_name(compute, cause):
    plain = ntklab.load_task(Data(dim=3))
    model, data = (
        (Model(real_models.plain), plain)
        if cause != "as_is"
        else (ntklab.MLP(), replace(plain, as_is=True))
    )
    with pytest.raises(Refusal, match=cause):
        compute(CurveConfig(samples=(4,), widths=(4,), model=model), data=data)


def test_a_run_from_before_training_modes_takes_no_cells_in_that_mode():
    stored = json.loads((TESTS / "reference" / "grid-v2" / "run.json").read_text())
    task = ntklab.load_task(Data(dim=3))
    record = CodeRecord.of([("", Setup.of(Model(real_models.plain), task, Training(), 4))])
    with pytest.raises(Refusal, match="trained this model in evaluation mode"):
        record.check_same(stored, "runs/old")
