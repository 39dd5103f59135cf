"""Each route of `predict`, what it takes, and what it refuses."""

import json
import runpy
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import RESIDUAL, TESTS, normal
from networks import real_models
from prediction.models import residual, small_tanh, trained, zero_head

import ntklab
from ntklab import MLP, Data, Model, SweepConfig, Task, Training
from ntklab.prediction.needed import Requirement, requirement
from ntklab.prediction.routes import choice as routes
from ntklab.prediction.routes import costs, pilots
from ntklab.prediction.setting import Prediction
from ntklab.prediction.simulation import Estimate
from ntklab.prediction.twin.forecaster import Forecast

slow = pytest.mark.slow
SHORT = Training(steps=40, checkpoints=2)
MUP = SweepConfig(widths=(4096,), model=MLP(parameterization="mup"), training=SHORT)
ADAM = {"optimizer": "adam", "learning_rate": 0.01}


class Listener(ntklab.Progress):
    def __init__(self):
        self.said, self.done = [], np.zeros(2)

    def say(self, message):
        self.said.append(message)

    def begin(self, cells, work):
        self.total = cells, work

    def advance(self, cells, work):
        self.done += cells, work


@pytest.fixture
def widths_trained(monkeypatch):
    widths, train = [], pilots.train_seeds

    def recorded(setup, *others, **keywords):
        widths.append(setup.width)
        return train(setup, *others, **keywords)

    monkeypatch.setattr(pilots, "train_seeds", recorded)
    return widths


def assert_is_the_networks(config, seeds, route, data=None, resample=True, gaps=False):
    """With `gaps`, an earlier step may have no number, as in a large run; a note must say why."""
    (width,), (mean, error) = config.widths, trained(config, seeds, data, resample)
    own = ntklab.predict(config, data=data).sel(width=width, step=mean.step).squeeze()
    print(f"\n{(own.test_error / mean).values.round(2)}, by {own.route[-1].item()}")
    is_excused = own.test_error.isnull() & (gaps and "at some steps" in own.theory_notes)
    assert ((abs(own.test_error - mean) <= 0.12 * abs(mean) + 2 * error) | is_excused).all()
    assert own.route[-1].item() in route
    return own


def test_a_wide_lazy_network_has_its_twins_error_and_only_narrow_ones_are_trained(widths_trained):
    config = SweepConfig(widths=(8192,), model=MLP(1), data=Data(dim=20, train=40), training=SHORT)
    forecast = ntklab.predict(config, progress=(progress := Listener()))
    run = forecast.sel(step=slice(0, 40))
    assert forecast.samples.values.tolist() == [40] and (run.route == "formula").all()
    xr.testing.assert_equal(run.test_error, run.linear_test_error)
    assert (run.test_error_se >= run.linear_test_error_se).all()
    assert max(widths_trained) == run.widest_pilot.max() <= 256
    later = forecast.sel(step=10**6)
    assert later.test_error.isnull().all() and later.linear_test_error.notnull().all()
    np.testing.assert_allclose(progress.done, progress.total)
    assert "minutes" not in " ".join(progress.said)


def test_a_wide_mup_network_comes_from_narrow_ones_whichever_other_widths_are_asked(widths_trained):
    alone = ntklab.predict(MUP)
    assert (alone.route == "pilots").all() and alone.width.values.tolist() == [4096, np.inf]
    assert set(widths_trained) == {64, 128, 256} and alone.linear_test_error.isnull().all()
    assert (alone.test_error_se[..., 1:] > 0).all() and alone.best_error.notnull().all()
    both = ntklab.predict(replace(MUP, widths=(64, 4096)))
    xr.testing.assert_equal(both.sel(width=alone.width), alone)
    small = both.sel(width=64)
    assert (small.route == "trained").all() and (
        small.test_error_se <= 0.05 * small.test_error
    ).all()


@slow
@pytest.mark.filterwarnings("ignore::ntklab.NTKLabWarning")
@pytest.mark.parametrize("name", ["standard", "ntk"])
def test_a_training_without_a_limit_gets_no_number_and_the_remedy(name):
    config = MUP.with_values({"model": {"parameterization": name}, "training": ADAM})
    with pytest.raises(
        ntklab.Refusal, match=r"any limit in the width.*mup.*train the width itself"
    ):
        ntklab.predict(config.with_values({"widths": [32768], "training": {"learning_rate": 1e-3}}))


def signed(f, y):
    return jnp.log(jnp.cosh(f - y)).sum(axis=-1) - 3


@slow
@pytest.mark.parametrize(
    ("options", "training"),
    [
        ({"dropout": 0.1}, {"optimizer": "adamw", "learning_rate": 0.01, "weight_decay": 0.1}),
        ({}, {"learning_rate": 0.003, "weight_decay": 1.0, "schedule": "cosine", "batch_size": 8}),
        ({}, ADAM | {"loss": signed}),
    ],
)
def test_a_users_rescaled_model_is_predicted_from_pilots(options, training):
    model = Model(residual, options, rescale="mup", base_width=32)
    config = SweepConfig(widths=(4096,), model=model, training=Training(80, checkpoints=2))
    task = ntklab.load_task(Data(dim=12, train=64, test=512))
    assert_is_the_networks(config.with_values({"training": training}), 3, ["pilots"], task, False)


@slow
def test_a_model_under_ntk_scaling_has_a_twin_at_its_width_and_none_at_infinity():
    model, training = Model(residual, {}, "ntk", 8), Training(10, None, 0.002, checkpoints=1)
    end = ntklab.predict(SweepConfig(widths=(16,), model=model, training=training)).sel(step=10)
    assert end.linear_test_error.notnull().values.ravel().tolist() == [True, False]
    assert end.test_error.sel(width=16).notnull().all()


@slow
@pytest.mark.filterwarnings("ignore::ntklab.NTKLabWarning")
def test_batch_statistics_and_tokens_are_predicted():
    training = Training(30, 8, 0.01, checkpoints=2)
    config = SweepConfig(widths=(8,), model=Model(real_models.plain), training=training)
    assert_is_the_networks(replace(config, data=Data(dim=3, train=32)), 40, ["trained"])
    example = runpy.run_path(str(TESTS.parent / "examples" / "mup.py"))
    training = replace(example["training"], steps=20, learning_rate=0.008)
    config = SweepConfig(widths=(16,), model=example["model"], training=training)
    own = assert_is_the_networks(config, 6, ["trained"], example["language_task"](), False)
    assert 0.1 < own.test_accuracy[-1] < 1


def test_a_large_fine_tuning_has_numbers_only_as_far_as_it_was_run(monkeypatch, widths_trained):
    monkeypatch.setattr("ntklab.prediction.routes.trained.MINUTE", 1.2e9)
    training = Training(200, checkpoints=4, learning_rate=1e-3, output_scale=100.0)
    config = SweepConfig(model=zero_head(8, width=32), data=Data(train=20), training=training)
    own = (forecast := ntklab.predict(config)).squeeze()
    last = own.test_error.dropna("step").step[-1].item()
    assert 1 < last < 200 and len(widths_trained) == 1 and own.best_error.isnull()
    assert (own.route.sel(step=slice(0, last)) == "trained").all()
    assert own.linear_test_error.notnull().all()
    said = " ".join(json.loads(forecast.theory_notes))
    assert f"no number after step {last}" in said and "training.output_scale" in said


def test_pilots_that_cannot_fit_are_not_trained_and_long_work_is_announced(monkeypatch):
    huge = MUP.with_values({"data": {"train": 10**7, "dim": 10**4}})
    with pytest.raises(ntklab.Refusal, match=r"No network could be trained.*Lower data\.train"):
        ntklab.predict(huge.with_values({"training": ADAM}))

    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(pilots, "train_seeds", stop)
    with pytest.raises(KeyboardInterrupt):
        ntklab.predict(
            MUP.with_values({"training": {"steps": 10**6}}), progress=(log := Listener())
        )
    assert "minutes of work" in log.said[-1]


@slow
@pytest.mark.parametrize(
    ("model", "training"),
    [
        (MLP(1), {"output_scale": 0.02, "relative_rate": 0.1}),
        (MLP(1), {"relative_rate": 3}),
        (MLP(2, w_std=0.3, parameterization="standard"), {}),
        (MLP(1, w_std=0.05, b_std=0.0, parameterization="standard"), {}),
        (Model(small_tanh, {"spread": 0.02}), {}),
    ],
)
def test_rich_pilots_do_not_speak_for_a_network_that_is_lazier(monkeypatch, model, training):
    """At widths 64 to 256 these follow the law, and lead to errors that are 15 to 40% off."""
    monkeypatch.setattr(costs, "MINUTE", 10 * costs.SECOND)
    data, training = Data(train=48), Training(120, checkpoints=5, **training)
    config = SweepConfig(widths=(10**6,), model=model, data=data, training=training)
    try:
        own = ntklab.predict(config).isel(width=0).sel(step=slice(0, 120))
    except ntklab.Refusal as refusal:
        assert "catapult" in str(refusal) or "far from any limit" in str(refusal)
        return
    assert not (abs(own.test_error / own.linear_test_error - 1) > 0.1).any()


@slow
def test_a_model_that_its_user_scaled_to_mup_has_a_law(tmp_path):
    (tmp_path / "net.py").write_text(RESIDUAL)
    model = Model(f"{tmp_path}/net.py:build", {"power": 1.0})
    config = SweepConfig(widths=(2048,), model=model, data=Data(train=96, test=512))
    config = config.with_values({"training": {"steps": 150, "relative_rate": 0.3}})
    own = assert_is_the_networks(config, 8, ["pilots"], gaps=True)
    assert own.linear_test_error[-1] > 1.15 * own.test_error[-1]


def test_the_simulator_gives_the_same_modes_on_a_device(monkeypatch):
    from ntklab.autodiff import jax_tools
    from ntklab.config.descriptions.losses import SQUARED
    from ntklab.prediction.twin import fits
    from ntklab.theory.dynamics import Dynamics
    from ntklab.training.objective import Objective

    x = normal(460, 30)
    kernel, y = (x @ x[:420].T / 30 + 1) ** 2, x[:, :1] * x[:, 1:2]
    trial = fits.KernelProblem(kernel[:420], kernel[420:], y[:420], y[420:], 0 * y)
    closed = Dynamics(np.array([0.0, 3, 200]), 0, 0.5, 0.1)
    stepped = closed._replace(factors=np.ones(200))

    def errors(dynamics):
        return fits.after_descent([trial], Objective(SQUARED), dynamics, [1e-3], [[0]])[
            0
        ].test_error

    np.testing.assert_allclose(errors(closed), errors(stepped), rtol=1e-3)
    monkeypatch.setattr(jax_tools, "algebra_on_device", lambda: True)
    np.testing.assert_allclose(errors(closed), errors(stepped), rtol=1e-8)


def test_more_examples_than_the_data_have_are_refused():
    x = normal(30, 3)
    with pytest.raises(ntklab.Refusal, match="allow at most 20"):
        ntklab.predict(MUP, samples=[21], data=Task(x[:20], x[:20, 0], x[20:], x[20:, 0]))


def test_a_search_leaves_rows_to_test_on(monkeypatch):
    sizes, x = [], normal(61, 3)

    def never_good_enough(pilots, width, options, twin):
        sizes.append(pilots.samples)
        ones = np.ones((3, len(pilots.steps)))
        return Forecast(Estimate(ones, 0 * ones), "trained")

    monkeypatch.setattr(routes, "network_forecast", never_good_enough)
    monkeypatch.setattr(Prediction, "_twin_needs", lambda *_: Requirement(40, 1, 10))
    config = SweepConfig(widths=(64,), data=Data(train=20), training=ADAM)
    forecast = ntklab.predict(config, 0.1, data=(x, x[:, 0]))
    assert max(sizes) == 45 and "cannot be reached" in forecast.answer


def test_a_target_below_the_resolution_is_refused():
    steps, errors = np.arange(3), np.tile([1.0, 0.1, 0.0], (3, 1))
    forecast = Forecast(Estimate(errors, 0 * errors), "kernel")
    assert requirement(lambda size: forecast, steps, 0.01, 1, 1, 2).samples == 1
    with pytest.raises(ntklab.Refusal, match="resolves errors only down to"):
        requirement(lambda size: forecast, steps, 1e-12, 1, 1, 2)
