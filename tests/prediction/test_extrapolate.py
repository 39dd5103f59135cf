"""The law a + b / m: on made-up errors whose limit is known, and against wide networks."""

import json
import math
import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import TESTS, computed, words_in
from hypothesis import given
from hypothesis import strategies as st
from prediction.models import residual, trained

import ntklab
from ntklab import MLP, Data, Model, SweepConfig, Training, plots
from ntklab.analysis.width_law import fit_width_law, widened_for_few

WIDTHS = np.array([64.0, 128, 256])
MUP = MLP(parameterization="mup")


@given(st.floats(-2, 2), st.floats(-50, 50), st.sampled_from([300, 4096, math.inf]))
def test_the_law_is_exact_for_errors_that_follow_it(a, b, target):
    law = fit_width_law(WIDTHS, a + b / WIDTHS[:, None], np.zeros((1, 3, 1)), target)
    expected = a + b / target
    assert law.mean == pytest.approx(
        max(expected, 0) if a + b / 256 >= 0 <= a + b / 64 else expected, abs=1e-9
    )


def test_its_interval_covers_the_truth_with_few_seeds_and_a_further_term():
    rng = np.random.default_rng(0)
    truth = lambda m: 1 + 20 / m - 200 / m**2  # noqa: E731
    values = truth(WIDTHS)[:, None] + rng.standard_normal((4, 3, 2000)) / WIDTHS[:, None] ** 0.5
    values = values[..., None]  # one step
    noise = widened_for_few((values - values.mean(axis=0)) / 12**0.5, 4)
    law = fit_width_law(WIDTHS, values.mean(axis=0), noise, 2048)
    assert 0.93 < np.mean(abs(law.mean - truth(2048)) < 2 * law.standard_error) < 0.995
    assert law.passes.mean() > 0.95
    assert not fit_width_law(
        WIDTHS, np.array([[1], [0.9], [1.1]]), np.zeros((1, 3, 1)), 2048
    ).passes


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    training = Training(20, checkpoints=2, compare=False)
    config = SweepConfig(widths=(16, 32, 64), seeds=3, model=MUP, training=training)
    return computed(config, folder := tmp_path_factory.mktemp("run")), folder


def with_errors(run, by_width):
    return run.assign(test_error=0 * run.test_error + by_width * (1 + 0.001 * (run.seed - 1)))


def test_a_sweep_is_taken_to_its_limit_or_gets_the_reason(stored):
    run, _ = stored
    wide = ntklab.extrapolate(with_errors(run, 0.5 + 2 / run.width), [4096, math.inf])
    np.testing.assert_allclose(wide.test_error.isel(step=-1), [0.5 + 2 / 4096, 0.5])
    assert wide.test_error_se.dims == ("width", "step") and wide.theory_notes == "[]"
    rising = ntklab.extrapolate(with_errors(run, run.width / 64))
    assert rising.test_error.isnull().all() and "do not follow the law" in rising.theory_notes
    unstable = ntklab.extrapolate(run.assign(output_change=run.output_change * run.width**2))
    assert unstable.test_error.isnull().all() and "any limit in the width" in unstable.theory_notes
    with pytest.raises(ntklab.Refusal, match="three widths"):
        ntklab.extrapolate(run.isel(width=[0, 1]))
    with pytest.raises(ntklab.Refusal, match="no narrower"):
        ntklab.extrapolate(run, [8])
    with pytest.raises(ntklab.Refusal, match="whole number"):
        ntklab.extrapolate(run, [-1])


def test_outside_mup_the_errors_must_be_on_their_way_to_the_twins(stored):
    run = stored[0].assign_attrs(config=stored[0].config.replace('"mup"', '"ntk"'))
    run = with_errors(run, 0.5 + 2 / run.width).drop_vars("output_change")
    assert "only the twins show" in ntklab.extrapolate(run).theory_notes

    def limit(twins, drift):
        more = {"linear_test_error": twins, "linear_train_loss": 1 / (1 + run.step)}
        more["kernel_drift"] = drift
        more = {name: 0 * run.test_error + value for name, value in more.items()}
        return ntklab.extrapolate(run.assign(**more, linear_diverged=run.diverged), [math.inf])

    falling = 8 / run.width**0.5
    np.testing.assert_allclose(limit(0.5, falling).test_error, 0.5)
    np.testing.assert_allclose(limit(0.8, drift=2).test_error, 0.5)
    assert limit(0.8, falling).test_error.isnull().all()
    assert "another regime" in limit(0.8, falling).theory_notes


def test_a_mup_sweep_shows_its_limit(stored):
    from ntklab.plots.save import plots_of
    from ntklab.report.tables import sweep_tables

    run = with_errors(stored[0], 0.5 + 2 / stored[0].width)
    assert "muP's limit" in words_in(plots.loss(run))
    assert "m = ∞" in words_in(plots_of(run)["mup_limit"](run))
    assert sweep_tables(run)[-1].rows[0][1].startswith("0.5 ± ")


def test_the_command_writes_the_plot_and_its_numbers(stored, cli):
    run, folder = stored
    code, output, _ = cli("extrapolate", folder, "--widths", 256, "inf", "--dpi", 20)
    assert code == 0 and "a + b / width" in output and (folder / "extrapolation.png").exists()
    table = pd.read_csv(folder / "extrapolation.csv")
    expected = ntklab.extrapolate(run, [256, math.inf]).test_error
    np.testing.assert_allclose(table.test_error, expected.values.ravel())


@pytest.mark.slow
def test_each_setting_of_a_grid_is_fitted_by_itself(compute):
    grid = {"training.steps": [10, 30], "training.learning_rate": [0.01, 100]}
    config = SweepConfig(widths=(32, 64, 128), model=MUP, grid=grid, training={"compare": False})
    wide = ntklab.extrapolate(run := compute(config))
    one = ntklab.extrapolate(run.sel(steps=10, learning_rate=0.01))
    np.testing.assert_allclose(
        wide.test_error.sel(steps=10, learning_rate=0.01, step=one.step), one.test_error
    )
    assert one.test_error.notnull().all() and wide.test_error.sel(learning_rate=100).isnull().all()
    assert "learning_rate = 100" in json.loads(wide.theory_notes)[0]
    assert "steps = 30" in words_in(plots.extrapolation(run))


def tasks():
    """Settings under muP, each with the data that it is given, if any."""
    sphere, digits = Data(dim=12, train=96, test=512), Data("digits", train=200, test=512)
    sgd, adam = {"momentum": 0.9}, {"optimizer": "adam"}
    by_classes = {"loss": "cross_entropy", "steps": 120}
    rescaled = Model(residual, rescale="mup", base_width=32)
    example = runpy.run_path(str(TESTS.parent / "examples" / "mup.py"))
    transformer = vars(example["training"]) | {"learning_rate": 0.008, "checkpoints": 4}
    return {
        "sphere, SGD": (MUP, sphere, sgd),
        "sphere, depth 3, Adam": (replace(MUP, depth=3), sphere, adam | {"learning_rate": 0.1}),
        "noisy sphere, gelu, SGD": (
            replace(MUP, activation="gelu"),
            replace(sphere, noise_var=0.1),
            {},
        ),
        "digits, Adam, cross-entropy": (MUP, digits, adam | by_classes | {"learning_rate": 0.1}),
        "digits, depth 3, SGD": (replace(MUP, depth=3), digits, sgd),
        "digits, SGD, cross-entropy": (MUP, digits, by_classes),
        "residual, SGD": (rescaled, sphere, {"learning_rate": 0.002}),
        "residual, Adam": (rescaled, digits, adam | {"learning_rate": 0.003}),
        "transformer, Adam": (example["model"], example["language_task"](), transformer),
    }


def gaps_at_a_wide_network(name):
    """The relative gaps of `predict` by checkpoint, at 8 times its widest pilot (or 4 times).

    Each task has one training set. Over several, the mean of the few wide networks that can be
    afforded would itself be uncertain by 4 to 10%.
    """
    model, data, training = tasks()[name]
    training = Training(**{"steps": 200, "batch_size": 32, "checkpoints": 4} | training)
    task, factor, width = (
        (ntklab.load_task(data), 8, 2048) if isinstance(data, Data) else (data, 4, 512)
    )
    while True:
        config = SweepConfig(widths=(width,), model=model, training=training)
        own = ntklab.predict(config, data=task)
        own = own.sel(width=width, step=training.checkpoint_steps()[1:]).squeeze()
        if own.widest_pilot * factor <= width:
            break
        width *= 2
    mean, error = (a.squeeze()[1:] for a in trained(config, 4, task, resample=False))
    gaps = (own.test_error / mean - 1).fillna(np.inf).values
    print(
        f"\n{name}: width {width} from {own.widest_pilot.item():.0f}: {gaps.round(3)}; the last "
        f"has ± {own.test_error_se[-1] / mean[-1]:.3f}, the networks ± {error[-1] / mean[-1]:.3f}"
    )
    return abs(gaps)


@pytest.mark.slow
def test_a_far_wider_mup_network_is_predicted():
    gaps = list(map(gaps_at_a_wide_network, tasks()))
    worst, last = np.median([each.max() for each in gaps]), np.median([each[-1] for each in gaps])
    print(f"medians: {worst:.1%} at the worst checkpoint, and {last:.1%} at the last")
    assert worst <= 0.1 and last <= 0.05
