"""The theory beside a sweep, and without one."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import notes_on

import ntklab
from ntklab import MLP, Data, SweepConfig, Training
from ntklab.prediction.twin import descent

DATA = Data(dim=20, train=100, test=600, noise_var=0.1)
LAZY = SweepConfig(
    widths=(32,),
    seeds=1,
    model=MLP(depth=1),
    data=DATA,
    training=Training(steps=1000, output_scale=30.0, learning_rate=0.004),
)


@pytest.mark.parametrize(
    ("model", "width", "draws"),
    [
        pytest.param(MLP(2), 32, 8, marks=pytest.mark.slow),
        *(
            pytest.param(MLP(1, a), m, 24, marks=pytest.mark.slow)
            for a in ("relu", "erf", "gelu")
            for m in (24, 512)
        ),
    ],
)
def test_trained_networks_follow_the_theory_of_their_width(compute, model, width, draws):
    run = compute(replace(LAZY, model=model, widths=(width,), grid={"base_seed": range(draws)}))
    ratio = run.test_error.mean(["base_seed", "seed"]) / run.theory_test_error.mean("base_seed")
    print(f"largest gap: {float(abs(ratio - 1).max()):.1%}")
    np.testing.assert_allclose(ratio, 1, atol=0.12)
    assert "ratio_to_theory" in ntklab.summarize(run)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


DECAY = {"weight_decay": 0.05, "decay_toward": "initial"}
DIGITS = Data("digits", train=100)


@pytest.mark.parametrize(
    ("model", "data", "widths", "training"),
    [
        (MLP(1), DATA, (96,), {"batch_size": 4, "schedule": "cosine", "steps": 200} | DECAY),
        slow(MLP(1), DATA, (96, 512), {"batch_size": 1}),
        slow(MLP(2), DATA, (96, 512), {"batch_size": 1, "relative_rate": 0.4}),
        slow(MLP(3, "erf"), DATA, (128, 512), {"batch_size": 7, "momentum": 0.9}),
        slow(MLP(2, "gelu"), DATA, (96, 512), {"batch_size": 32, "schedule": "steps"} | DECAY),
        slow(MLP(2, parameterization="standard"), DATA, (128, 512), {"batch_size": 4}),
        slow(MLP(2), Data(), (128, 1024), {"batch_size": 2, "steps": 300}),
        slow(MLP(2), DIGITS, (128, 512), {"batch_size": 10, "schedule": "warmup"}),
    ],
)
def test_under_minibatches_the_networks_mean_is_the_line(compute, model, data, widths, training):
    config = replace(LAZY, model=model, data=replace(data, resample=True), widths=widths, seeds=24)
    run = compute(config.with_values({"training": {"learning_rate": None} | training}))
    ratio = run.test_error.mean("seed") / run.theory_test_error
    print(f"largest gap: {float(abs(ratio - 1).max()):.1%}")
    np.testing.assert_allclose(ratio, 1, atol=0.12)


@pytest.mark.parametrize(
    ("seed", "widths"),
    [(0, SweepConfig().widths[:3]), *(slow(seed, SweepConfig().widths) for seed in range(10, 15))],
)
def test_the_line_does_not_zigzag_with_the_width(compute, seed, widths):
    line = compute(SweepConfig(widths=widths, seeds=1, base_seed=seed)).theory_test_error
    rise = line.values[1:] / line.values[:-1] - 1
    print(f"largest rise: {rise.max():.1%}")
    assert rise.max() <= 0.02


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (MLP(2), replace(DATA, train=60)),
        slow(MLP(4, "erf"), replace(DATA, train=60)),
        slow(MLP(2), replace(DATA, train=400)),
        slow(MLP(2), replace(DIGITS, train=50)),
    ],
)
def test_a_line_from_a_narrower_width_is_that_of_its_own_simulation(
    compute, monkeypatch, model, data
):
    config = replace(LAZY, model=model, data=data, widths=(256,), training=Training(checkpoints=4))
    widened = compute(config).theory_test_error
    monkeypatch.setattr(descent, "NARROW_WIDTHS", ())
    direct = compute(config).theory_test_error
    print(f"largest gap: {float(abs(widened / direct - 1).max()):.1%}")
    np.testing.assert_allclose(widened, direct, rtol=0.025)


def test_a_sweep_says_where_its_line_is_absent_or_out_of_range(compute):
    small = SweepConfig(widths=(16,), seeds=1, training=Training(steps=20, weight_decay=0.1))
    run = compute(small)
    assert "theory_test_error" not in run and "toward zero" in run.attrs["left_out"]
    rich = compute(replace(small, training=Training(steps=20, output_scale=0.1, relative_rate=0.2)))
    assert "does not describe those networks" in notes_on(rich)[-1]


@pytest.mark.slow
def test_predict_gives_the_sweeps_own_line_and_an_answer_that_holds(compute):
    config = replace(LAZY, widths=(256,), training=Training(steps=100, output_scale=30.0))
    forecast = ntklab.predict(config, target_error=0.1)
    run = compute(replace(config, data=replace(DATA, resample=True)))
    line = forecast.linear_test_error.sel(width=256, samples=100, step=run.step)
    np.testing.assert_allclose(line, run.theory_test_error[0], rtol=1e-4)
    samples, steps = (
        int(forecast[f"{name}_needed"].sel(width=256)) for name in ("samples", "steps")
    )
    assert f"{samples} examples, width 256" in forecast.attrs["answer"]
    run = compute(
        replace(
            config,
            seeds=3,
            data=replace(DATA, train=samples),
            training=replace(config.training, steps=steps),
        )
    )
    assert run.test_error.isel(step=-1).mean().item() == pytest.approx(0.1, rel=0.2)


@pytest.mark.slow
def test_the_command_says_when_an_error_is_out_of_reach(cli, tmp_path):
    code, output, _ = cli("predict", "--widths", 16, "--target-error", 1e-6, "--out", tmp_path)
    assert code == 0 and "cannot be reached" in output and "linear_best_error" in output
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"prediction.png", "prediction.csv"}
