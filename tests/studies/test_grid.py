import json
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from helpers import TESTS, assert_same_results, config_from, stamps

import ntklab
from ntklab import MLP, SweepConfig, Training
from ntklab.analysis.claims.regimes import regimes
from ntklab.analysis.datasets import slices
from ntklab.config.grid import settings
from ntklab.studies.sweep import Sweep
from ntklab.training import loop

SMALL = SweepConfig(widths=(8, 16), seeds=2, training=Training(steps=20))


def test_a_cell_is_the_plain_sweeps_whatever_else_the_grid_holds(compute):
    grid = {"model.depth": [2, 1], "training.steps": [20, 7], "training.optimizer": ["sgd", "adam"]}
    run = compute(replace(SMALL, widths=(8,), grid=grid))
    assert run.train_loss.dims == ("depth", "steps", "optimizer", "width", "seed", "step")
    parts = {tuple(setting.values()): part.reset_coords(drop=True) for setting, part in slices(run)}
    assert_same_results(parts[2, 20, "sgd"], compute(replace(SMALL, widths=(8,))))
    short = parts[1, 7, "adam"]
    assert short.step[-1] == 7 and list(short.layer) == [1, 2] and "limit_gap" not in short
    assert (
        len(ntklab.summarize(run).dropna(subset="test_error"))
        == len(ntklab.verify(run).slices)
        == 8
    )


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_it_grows_by_a_value_and_numbers_share_a_compilation(compute, cli, tmp_path):
    out, config = (
        tmp_path / "run",
        replace(SMALL, grid={"training.relative_rate": [0.5], "model.w_std": [1]}),
    )
    compute(config, out)
    before, programs = stamps(out), loop.advance.jitted("some")._cache_size()
    assert (
        cli(
            "sweep",
            "--out",
            out,
            "--grid",
            "training.relative_rate=0.25",
            "--grid",
            "model.w_std=1.2",
            "--dpi",
            30,
        )[0]
        == 0
    )
    assert (
        before.items() < stamps(out).items()
        and loop.advance.jitted("some")._cache_size() == programs > 0
    )
    whole = replace(SMALL, grid={"model.w_std": [1, 1.2], "training.relative_rate": [0.5, 0.25]})
    assert_same_results(ntklab.open_run(out), compute(whole).transpose("relative_rate", ...))
    assert_same_results(compute(whole, out), ntklab.open_run(out))
    with pytest.raises(ValueError, match=r"grid\.model\.depth was None"):
        compute(replace(config, grid=config.grid | {"model.depth": [1]}), out)


@pytest.mark.slow
def test_each_setting_gets_its_verdict_its_regime_and_the_best_rate(compute, cli, tmp_path):
    grid = {"model.parameterization": ["ntk", "mup"], "training.relative_rate": [0.5, 3, 50]}
    run = compute(
        SweepConfig(widths=(16, 64, 256), seeds=4, training=Training(steps=60), grid=grid),
        tmp_path / "run",
    )
    found = regimes(run).sel(width=256)
    assert list(found.sel(parameterization="ntk")) == ["lazy", "catapult", "diverged"]
    assert found.sel(parameterization="mup", relative_rate=0.5) == "rich"
    code, output, _ = cli("verify", tmp_path / "run", "--json")
    answer = json.loads(output)
    verdicts = {tuple(part["at"].values()): part["verdict"] for part in answer["slices"]}
    assert (code, verdicts["ntk", 0.5], verdicts["mup", 0.5]) == (1, "lazy", "not lazy")
    assert ntklab.verify(run.sel(parameterization="ntk", relative_rate=0.5)).verdict == "lazy"
    losses = run.train_loss.sel(parameterization="ntk", step=60, width=256)
    assert answer["rates"][0]["best"][-1] == np.log(losses).mean("seed").idxmin()
    assert (tmp_path / "run" / "regime_map.png").exists()


def test_100_steps_extended_to_200_equal_200_steps(compute, tmp_path):
    training = Training(steps=100, batch_size=4, momentum=0.5)
    config, out = replace(SMALL, widths=(8,), training=training, keep_state=True), tmp_path / "run"
    compute(config, out)
    longer = replace(config, training=replace(training, steps=200), keep_state=False)
    extended, direct = compute(longer, out), compute(longer)
    assert_same_results(*xr.align(extended, direct))
    assert {100, 200} < set(extended.step.values) and extended.sizes["every_step"] == 200
    assert_same_results(compute(replace(longer, seeds=3), out).sel(seed=[0, 1]), extended)


def test_a_schedule_that_depends_on_the_length_cannot_be_extended(compute, tmp_path):
    config = replace(
        SMALL, widths=(8,), seeds=1, training=Training(steps=5, schedule="cosine"), keep_state=True
    )
    compute(config, tmp_path / "run")
    with pytest.raises(ValueError, match="schedule depends on training"):
        compute(replace(config, training=Training(steps=9, schedule="cosine")), tmp_path / "run")


def test_a_run_gives_back_its_config_with_adamws_decay(compute):
    config = replace(
        SMALL, widths=(8,), seeds=1, model=MLP(1), training=Training(steps=2, optimizer="adamw")
    )
    stored = SweepConfig.from_run(compute(config))
    assert stored == replace(config, training=replace(config.training, weight_decay=1e-4))


def test_an_extension_that_was_interrupted_can_be_undone(compute, tmp_path, monkeypatch):
    config, out = replace(SMALL, widths=(8,), keep_state=True), tmp_path / "run"
    first, before = compute(config, out), stamps(out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Sweep, "compute", lambda *given: 1 / 0)
        compute(replace(config, training=Training(steps=20_000)), out)
    assert_same_results(compute(config, out), first)
    assert stamps(out) == before


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ({"training": {"steps": 20, "schedule": "warmup"}}, {"training": {"warmup_steps": 0}}),
        ({"grid": {"training.steps": [3]}, "keep_state": True}, {"training": {"steps": 600}}),
    ],
)
def test_a_key_that_would_change_or_do_nothing_is_refused(compute, tmp_path, stored, asked):
    config = replace(SMALL, widths=(8,), seeds=1).with_values(stored)
    compute(config, tmp_path / "run")
    with pytest.raises(ValueError, match="different config"):
        compute(config.with_values(asked), tmp_path / "run")


def test_none_is_a_scaling_and_otherwise_leaves_a_key_unset():
    words = ["--grid", "data.scaling=none,feature", "--grid", "training.batch_size=none,2"]
    (_, first), *_ = settings(config_from("sweep", words))
    assert (first.data.scaling, first.training.batch_size) == ("none", None)


def test_a_selection_that_forgets_its_setting_is_refused():
    run = ntklab.open_run(TESTS / "reference" / "grid-v2")
    with pytest.raises(ntklab.Refusal, match="drop=True"):
        ntklab.verify(run.sel(activation="erf", relative_rate=3, drop=True))
