"""Networks that leave their linear twins by ways that the twins' weights do not show."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import normal, notes_on, words_in
from prediction.models import small_tanh, trained, zero_head

import ntklab
from ntklab import MLP, CurveConfig, Data, Model, SweepConfig, Task, Training, plots

slow = pytest.mark.slow
SMALL_START = SweepConfig(
    widths=(64,), model=MLP(4, w_std=0.3, parameterization="standard"), data=Data(train=64)
)
TANH = SweepConfig(widths=(32,), model=Model(small_tanh), data=Data(train=32, powers=(0, 1)))


def at_the_end(forecast, config):
    return forecast.sel(width=config.widths[0], samples=int(forecast.examples)).sel(
        step=config.training.steps
    )


def check(config, seeds, data=None, resample=True):
    """The prediction at the last step, which must be that of trained networks."""
    end = at_the_end(ntklab.predict(config, data=data), config)
    mean, error = (a.isel(step=-1).item() for a in trained(config, seeds, data, resample))
    print(f"\n{end.test_error:.3g} ± {end.test_error_se:.2g}; networks {mean:.3g} ± {error:.2g}")
    assert abs(end.test_error - mean) <= 0.15 * mean + 2 * error
    return end


@slow
@pytest.mark.parametrize(("width", "right"), [(64, 0.41), (256, 0.32), (1024, 0.33)])
def test_momentum_carries_the_network_far_from_its_twin(width, right):
    config = SweepConfig(widths=(width,), data=Data(train=64), training=Training(momentum=0.99))
    end = at_the_end(ntklab.predict(config), config)
    assert end.test_error.item() == pytest.approx(right, rel=0.12)
    assert end.linear_test_error < 0.7 * right and end.route in ("trained", "pilots")


@slow
def test_a_small_start_escapes_while_its_twin_learns_nothing():
    forecast = ntklab.predict(SMALL_START, 0.3)
    end = at_the_end(forecast, SMALL_START)
    assert end.test_error.item() == pytest.approx(0.245, rel=0.12) and end.linear_test_error > 0.9
    # What lies beyond the pilots' steps has only the twin's name.
    assert forecast.test_error.sel(step=10**6).isnull().all() and end.linear_best_step > 10**5
    assert not (end.best_step > 300 or end.best_error > end.test_error)
    samples, steps = int(end.samples_needed), int(end.steps_needed)
    assert f"takes about {samples} examples" in forecast.answer and "twin" not in forecast.answer
    needed = SMALL_START.with_values({"data": {"train": samples}, "training": {"steps": steps}})
    assert trained(needed, 40)[0][0, -1].item() == pytest.approx(0.3, rel=0.15)


@slow
def test_a_small_drift_changes_a_small_error():
    config = SweepConfig(widths=(64,), model=MLP(1), data=Data(train=200), training=Training(1000))
    end = at_the_end(ntklab.predict(config), config)
    assert 0.021 < end.test_error < 0.027 and end.linear_test_error > 0.033


@slow
def test_a_users_model_with_tiny_weights():
    end = check(TANH, 24)
    assert end.test_error < 0.01 and end.linear_test_error > 0.9


def quadratic(width, outputs):
    def apply(w, x):
        h = x @ w / x.shape[1] ** 0.5
        return (h + h**2 / 8).mean(axis=1, keepdims=True)

    return lambda key, x: jax.random.normal(key, (x.shape[1], width)), apply


@slow
def test_a_drift_of_a_twentieth_that_learns_a_direction():
    x, direction = normal(1120, 30), normal(30, seed=1)
    y = (x @ direction / np.linalg.norm(direction)) ** 2 / 2
    training = Training(10_000, learning_rate=200 / 120, output_scale=4.0)
    config = SweepConfig(widths=(100,), model=Model(quadratic), training=training)
    end = check(config, 8, Task(x[:120], y[:120], x[120:], y[120:]), resample=False)
    assert end.linear_test_error > 1.2 * end.test_error


def test_a_fine_tuning_whose_head_is_zero_is_run():
    config = SweepConfig(model=zero_head(8), data=Data(train=60), training=Training(60))
    end = check(config, 1, resample=False)
    assert end.route == "trained" and end.test_error_se == 0
    assert end.linear_test_error > 1.1 * end.test_error


@slow
def test_every_number_of_examples_is_checked_and_only_those_asked_for():
    forecast = ntklab.predict(SweepConfig(widths=(64,)), samples=[750])
    assert forecast.samples.values.tolist() == [16, 750]
    end = forecast.sel(width=64, samples=750, step=300)
    assert end.test_error.item() == pytest.approx(0.045, rel=0.12)
    assert end.best_error.isnull() and "still falling" in forecast.theory_notes
    assert end.linear_best_error.item() == pytest.approx(0.038, rel=0.12)
    longer = SweepConfig(widths=(64,), data=Data(train=750), training=Training(10_000))
    assert check(longer, 6).test_error.item() == pytest.approx(0.028, rel=0.5)


@slow
def test_what_no_network_confirms_has_no_number_under_the_networks_name(monkeypatch):
    """No training is small here, and narrow networks of this start are all in other regimes."""
    monkeypatch.setattr("ntklab.prediction.routes.costs.FEWEST_DRAWS", 10**9)
    forecast = ntklab.predict(replace(SMALL_START, widths=(512,)), 0.5)
    for name in "test_error", "train_loss", "best_error", "best_step", "samples_needed":
        assert forecast[name].isnull().all()
    assert (forecast.route == "none").all() and forecast.linear_test_error.notnull().all()
    assert "cannot be told" in forecast.answer
    assert "linear twin, which no network has checked" in forecast.answer
    assert "linear twin" in words_in(plots.prediction(forecast))


def test_a_sweeps_line_is_marked_where_the_twins_miss_the_networks(compute):
    run = compute(replace(TANH, seeds=2))
    end = run.isel(step=-1).mean("seed")
    assert end.theory_test_error > 5 * end.test_error
    assert "does not describe those networks" in " ".join(notes_on(run))
    by_step = plots.loss(run).axes[1]
    (dotted,) = (line for line in by_step.lines if line.get_linestyle() == ":")
    assert dotted.get_ydata()[-1] == end.theory_test_error


@pytest.mark.parametrize(
    ("model", "width"), [(MLP(3), 128), pytest.param(Model("convnet"), 32, marks=slow)]
)
def test_a_curves_networks_end_where_they_do_without_momentum(monkeypatch, model, width):
    from ntklab.training.converge import train_to_convergence
    from ntklab.training.routine import StateSaver
    from ntklab.training.setup import Setup

    task, default = ntklab.load_task(Data("digits", train=20, test=300)), CurveConfig().training
    ends = [
        train_to_convergence(Setup.of(model, task, each, width), (0,), 1e-6, StateSaver())
        for each in (default, Training(default.steps))
    ]
    own, plain = (np.mean(np.sum((end.prediction - task.y_test) ** 2, axis=1)) for end in ends)
    assert own == pytest.approx(plain, rel=0.03) and ends[0].converged
    assert ends[0].kernel_drift < 0.2 and ends[0].steps < ends[1].steps


@slow
def test_a_short_fine_tuning_has_a_number_or_a_reason_at_each_size():
    config = SweepConfig(model=zero_head(8), data=Data(train=13), training=Training(6))
    forecast = ntklab.predict(config, samples=[10, 12]).sel(step=6)
    assert forecast.samples.values.tolist() == [10, 12, 13]
    assert (forecast.route.sel(samples=[12, 13]) == "trained").all()
    for size, error in forecast.test_error.squeeze().to_series().items():
        assert np.isnan(error) == (f"of {size} examples" in forecast.theory_notes)
