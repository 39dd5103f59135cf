"""The theory beside a sweep, and without one."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import notes_on

import ntklab
from ntklab import MLP, Data, SweepConfig, Training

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
        (MLP(2), 32, 8),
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


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"training": Training(batch_size=2)}, "minibatches"),
        ({"training": Training(optimizer="adam")}, "not adam"),
        ({"training": Training(loss="cross_entropy"), "data": Data("digits")}, "not cross_entropy"),
        ({"model": MLP(parameterization="mup")}, "learn features"),
    ],
)
def test_where_it_does_not_apply_it_says_so(change, reason):
    with pytest.raises(ntklab.Refusal, match=reason):
        ntklab.predict(replace(LAZY, **change))


def test_a_sweep_says_where_its_line_is_absent_or_out_of_range(compute):
    small = SweepConfig(widths=(16,), seeds=1, training=Training(steps=20, batch_size=3))
    run = compute(small)
    assert "theory_test_error" not in run and "minibatches" in run.attrs["left_out"]
    rich = compute(replace(small, training=Training(steps=20, output_scale=0.1, relative_rate=0.2)))
    assert "does not describe those networks" in notes_on(rich)[-1]


@pytest.mark.slow
def test_predict_gives_the_sweeps_own_line_and_an_answer_that_holds(compute):
    config = replace(LAZY, widths=(256,), training=Training(steps=100, output_scale=30.0))
    forecast, run = ntklab.predict(config, target_error=0.1), compute(config)
    line = forecast.test_error.sel(width=256, samples=100, step=run.step)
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


def test_the_command_says_when_an_error_is_out_of_reach(cli, tmp_path):
    code, output, _ = cli("predict", "--widths", 16, "--target-error", 1e-6, "--out", tmp_path)
    assert code == 0 and "cannot be reached" in output and "Test error after 300 steps" in output
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"prediction.png", "prediction.csv"}
