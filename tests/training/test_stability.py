"""The warning that the noise of minibatches will make a run diverge, against what then happens."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from helpers import RESIDUAL

import ntklab
from ntklab import MLP, Data, SweepConfig, Training

pytestmark = pytest.mark.filterwarnings("ignore:With batches of")
NOISY = SweepConfig(
    widths=(256,),
    seeds=3,
    model=MLP(1),
    data=Data(dim=20, train=64, test=20),
    training=Training(400, batch_size=1, checkpoints=1, output_scale=30.0),
)


def is_warned(run):
    return "the noise of the batches" in run.attrs["notes"]


def both(compute, config, **training):
    """Whether a run was warned of, and the share of its linear twins that then diverged.

    The networks themselves can recover, by a catapult.
    """
    run = compute(config.with_values({"training": training}))
    return is_warned(run), run.linear_diverged.mean().item()


def test_a_run_that_is_warned_of_diverges(compute):
    """K(x, x) is 4, so a single example overshoots from a step of 0.5."""
    assert both(compute, NOISY, learning_rate=0.4) == (False, 0)
    assert both(compute, NOISY, learning_rate=0.6) == (True, 1)


def test_the_warning_comes_before_any_training(compute, tmp_path):
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(ntklab.NTKLabWarning, match="the noise"),
    ):
        compute(NOISY.with_values({"training": {"learning_rate": 0.6}}), tmp_path / "run")
    assert not list(tmp_path.glob("run/cells/*"))


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "momentum"), [(1, 0), (1, 0.9), (2, 0.5), (8, 0.9), (16, 0.97)])
def test_the_warning_and_the_divergence_begin_together(compute, batch, momentum):
    """They may differ at one of the steps, which are a factor of 1.3 apart."""
    rates = (1 - momentum) * 0.15 * 1.3 ** np.arange(16)
    rates = rates[rates < 2 * (1 + momentum) / (1.3 * batch)]  # where the mean update is stable
    given = {"batch_size": batch, "momentum": momentum, "steps": 1000}
    warned, diverged = np.transpose([both(compute, NOISY, learning_rate=r, **given) for r in rates])
    print(f"\n{rates.round(3)}\n{warned}\n{diverged}")
    assert diverged[-1] == 1 and diverged[0] == 0 and (warned != (diverged > 0.5)).sum() <= 1


@pytest.mark.slow
def test_a_model_without_a_limit_is_warned_of_too(compute, tmp_path):
    (tmp_path / "net.py").write_text(RESIDUAL)
    config = replace(NOISY, model=ntklab.Model(f"{tmp_path}/net.py:build"))
    assert both(compute, config, learning_rate=0.3) == (False, 0)
    assert both(compute, config, learning_rate=1.5) == (True, 1)
