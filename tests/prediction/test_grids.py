"""`predict` over a grid: its numbers, which setting it calls best, and its tables and plot."""

import json
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from helpers import words_in

import ntklab
from ntklab import MLP, Data, SweepConfig, Training, plots
from ntklab.analysis.claims.settings import best_settings
from ntklab.prediction.twin.registry import why_no_forecast
from ntklab.training.plan import Plan


@pytest.mark.slow
@pytest.mark.parametrize("batch", [10, 50])
def test_depths_under_cross_entropy_are_predicted(compute, batch):
    config = SweepConfig(
        widths=(256,),
        seeds=12,
        data=Data("digits", train=100, resample=True),
        training=Training(batch_size=batch, loss="cross_entropy", output_scale=30.0),
        grid={"model.depth": [1, 2, 4]},
    )
    seeds = compute(replace(config, base_seed=5))[["test_error", "test_accuracy"]]
    run = seeds.mean("seed")
    forecast = ntklab.predict(config).sel(width=run.width, samples=100, step=run.step[1:])
    in_loss = abs(forecast.test_error / run.test_error - 1).max(skipna=False).item()
    gap = abs(forecast.test_accuracy - run.test_accuracy)
    at_end = gap.isel(step=-1).max(skipna=False).item()
    print(f"\nlargest gaps: {in_loss:.1%} in the loss; {at_end:.3f} in the last accuracy")
    print(f"largest gap in the accuracy at any step: {gap.max().item():.3f}")
    assert in_loss < 0.15 and at_end < 0.06 and forecast.simulated.all()
    # In the first steps the accuracy differs by 0.1 between training sets, so both means are rough.
    error = np.hypot(forecast.test_accuracy_se, seeds.test_accuracy.std("seed") / 12**0.5)
    assert (gap < 3.5 * error).all()
    assert run.test_error.isel(step=-1).idxmin("depth").item() == 1
    assert "the lowest predicted test error is that of depth = 1 " in forecast.best_setting


def test_a_small_cross_entropy_sweep_has_its_line_and_its_accuracy(compute):
    training = Training(60, batch_size=5, loss="cross_entropy", output_scale=30.0, checkpoints=3)
    data = Data("digits", train=30, test=200, resample=True)
    run = compute(SweepConfig(widths=(32,), seeds=8, model=MLP(1), data=data, training=training))
    end = run.isel(step=-1).mean("seed").squeeze()
    assert end.test_error.item() == pytest.approx(end.theory_test_error.item(), rel=0.15)
    assert end.test_accuracy.item() == pytest.approx(end.theory_test_accuracy.item(), abs=0.06)
    assert run.theory_test_error[0, 0].item() == pytest.approx(np.log(10))


def test_each_setting_is_its_own_prediction_and_one_that_diverges_is_named():
    config = SweepConfig(
        widths=(64,),
        model=MLP(1),
        data=Data(dim=10, train=20),
        training=Training(steps=30, batch_size=4, output_scale=30.0),
    )
    forecast = ntklab.predict(replace(config, grid={"training.learning_rate": [0.003, 0.05, 5]}))
    plain = ntklab.predict(config.with_values({"training": {"learning_rate": 0.05}}))
    xr.testing.assert_allclose(forecast.sel(learning_rate=0.05, drop=True), plain)
    end = plain.sel(width=64, samples=20, step=30)
    assert (end.test_error_se > 0).all() and (end.test_error_se < 0.1 * end.test_error).all()
    assert "is that of learning_rate = 0.05 (" in forecast.best_setting
    assert "were not compared: learning_rate = 5" in forecast.best_setting
    assert forecast.test_error.sel(learning_rate=5, step=30).isnull().all()
    notes = json.loads(forecast.theory_notes)
    assert any(text.startswith("With learning_rate = 5") and "diverges" in text for text in notes)
    assert "learning_rate = 0.003" in words_in(plots.prediction(forecast))


def made_up(errors, standard_error, key="model.depth"):
    """A prediction with these errors at the values 1, 2, ... of one key."""
    values, dim = list(range(1, len(errors) + 1)), key.partition(".")[2]
    config = SweepConfig(widths=(8,), grid={key: values})
    error = xr.DataArray(errors, {dim: values}).expand_dims(width=[8], samples=[16], step=[300])
    numbers = {"test_error": error, "test_error_se": 0 * error + standard_error, "examples": 16}
    return xr.Dataset(numbers, attrs={"kind": "prediction", "config": json.dumps(config.record())})


def test_a_setting_is_best_only_if_the_intervals_part():
    (parted,) = best_settings(made_up([0.5, 0.3, 0.4], 0.024))
    assert "that of depth = 2 (0.252 to 0.348). Next is depth = 3 (0.352 to 0.448)" in parted
    (tied,) = best_settings(made_up([0.5, 0.3, 0.4], 0.026))
    assert "no setting is clearly best" in tied and "depth = 3" in tied and "depth = 1" not in tied
    assert "fewer than two" in best_settings(made_up([np.nan, 0.3], 0.01))[0]


def test_errors_on_different_tasks_are_not_ranked():
    assert best_settings(made_up([0.5, 0.3], 0.01, "data.test")) == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"training": Training(optimizer="adam")}, "not adam"),
        ({"model": MLP(parameterization="mup")}, "learn features"),
        ({"training": Training(weight_decay=0.1)}, "decay toward zero"),
        ({"training": Training(10**6, batch_size=1)}, "at most 100,000 steps"),
    ],
)
def test_a_twin_that_cannot_be_predicted_has_its_reason(change, reason):
    config = SweepConfig(**change)
    plan = Plan(config.model, config.training, 32, ntklab.load_task(config.data).sizes)
    assert reason in why_no_forecast(plan)


@pytest.mark.slow
def test_the_command_prints_a_row_for_each_setting(cli, tmp_path):
    flags = "--data.source digits --data.train 20 --widths 64 --training.output_scale 30"
    code, output, _ = cli("predict", *flags.split(), "--grid", "model.depth=1,2", "--out", tmp_path)
    assert code == 0 and "±" in output and "test_accuracy" in output and "At width 64" in output
    assert (tmp_path / "prediction.csv").read_text("utf-8").startswith("depth,")
