"""Runs with `training.compare = false`: the same networks, without twins, kernels or theory."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import RESIDUAL, normal

import ntklab
from ntklab import MLP, CurveConfig, Data, SweepConfig, Training

SHARED = ["train_loss", "test_error", "weight_change", "preactivation_change", "learning_rate"]
NARROW = SweepConfig(widths=(8, 16, 32), seeds=3, training=Training(20, 4, checkpoints=2))


def alone(config):
    return config.with_values({"training": {"compare": False}})


def with_dropout(width, outputs):
    def init(key, x):
        w, v = jax.random.split(key)
        return [jax.random.normal(w, (x.shape[1], width)), jax.random.normal(v, (width, 1))], {}

    def apply(params, state, x, key, training):
        h = jax.nn.relu(x @ params[0]) / width**0.5
        h = h * jax.random.bernoulli(key, 0.9, h.shape) / 0.9 if training else h
        return h @ params[1], state

    return ntklab.Stateful(init, apply)


@pytest.mark.parametrize(
    "model", [MLP(), pytest.param(ntklab.Model(with_dropout), marks=pytest.mark.slow)]
)
def test_the_network_is_the_same_and_has_no_twin(model):
    task, training = ntklab.load_task(Data()), Training(10, 4, checkpoints=1, probes=["alignment"])
    both = (replace(training, compare=compare) for compare in (True, False))
    whole, part = (ntklab.train(model, task, 16, each).history for each in both)
    xr.testing.assert_allclose(whole[[*SHARED, "alignment"]], part[[*SHARED, "alignment"]], 1e-4)
    assert not [name for name in part if name.startswith(("linear_", "limit_", "kernel_"))]


def test_the_commands_say_what_they_can_and_name_what_is_lacking(cli, tmp_path):
    flags = "--widths 8 16 32 --seeds 3 --training.steps 20 --training.no-compare --dpi 20"
    code, output, _ = cli("sweep", *flags.split(), "--out", tmp_path)
    assert code == 0 and "test_error" in output and "theory" not in output
    code, output, _ = cli("verify", tmp_path, "--tolerance", 0.1)
    assert code == 1 and "inconclusive" in output and "training.compare = false" in output
    assert "feature_change goes as" in output and "needs a limit twin" in output
    assert "--training.no-compare" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(ntklab.Refusal, match=r"training\.compare"):
        ntklab.plots.over_time(tmp_path)


@pytest.mark.usefixtures("undrawn")
def test_a_tuning_has_its_best_rate_and_its_coordinate_check(cli, compute, tmp_path):
    (tmp_path / "net.py").write_text(RESIDUAL.replace(" / width**", " / 8**"))
    model = ntklab.Model(f"{tmp_path}/net.py:build", rescale="mup", base_width=8)
    grid = {"training.learning_rate": [1e-4, 0.01, 100.0]}
    config = replace(NARROW, model=model, widths=(8, 32), seeds=2, grid=grid)
    run = compute(alone(config), tmp_path / "run")
    assert ntklab.verify(run).rates[0].best == (0.01, 0.01)
    output = cli("verify", tmp_path / "run")[1]
    assert "The best learning_rate" in output and "no kernel_drift" in output
    assert "At learning_rate = 0.01: The coordinate check" in output


def test_a_grid_can_vary_it(compute):
    run = compute(replace(NARROW, widths=(8,), seeds=1, grid={"training.compare": [False, True]}))
    assert run.kernel_drift.isel(step=-1).isnull().values.ravel().tolist() == [True, False]
    assert [part.largest is None for part in ntklab.verify(run).slices] == [True, False]
    assert "missing" in [text.get_text() for text in ntklab.plots.regime_map(run).axes[0].texts]


def test_a_fine_tuning_is_not_judged_and_a_curve_is_refused(cli, tmp_path):
    model = ntklab.Pretrained(lambda w, x: jnp.tanh(x @ w), normal(8, 1) / 3)
    config = alone(replace(NARROW, model=model, widths=None, seeds=1))
    run = ntklab.sweep(config, tmp_path / "run", dpi=20)
    assert np.isfinite(run.test_error).all()
    code, output, _ = cli("verify", tmp_path / "run")
    assert code == 1 and "training.compare = false" in output
    with pytest.raises(ntklab.Refusal, match="belongs to sweeps"):
        ntklab.curve(alone(CurveConfig()), tmp_path / "curve")
