import re
from dataclasses import replace

import numpy as np
import pytest

import ntklab
from ntklab import MLP, Data, SweepConfig, Training
from ntklab.claims.verdict import fit_variable
from ntklab.experiments.summary import findings
from ntklab.experiments.sweep import Sweep
from ntklab.runs.devices import Hardware
from ntklab.runs.folder import cells_of

SHORT = SweepConfig(widths=(64, 1024), seeds=1, model=MLP(depth=1), training=Training(steps=5))


def test_on_digits_the_rates_are_one_half(compute):
    run = compute(SweepConfig(widths=(32, 128, 512), seeds=4, data=Data("digits")))
    for name in "feature_change", "kernel_error", "limit_gap":
        assert fit_variable(run, name).exponent == pytest.approx(-0.5, abs=0.15)
    assert run.test_accuracy.isel(step=-1).min() > 0.5
    assert run.layer_weight_change.dims == ("width", "seed", "step", "layer")
    assert run.step_loss.shape == (3, 4, 300) and ntklab.verify(run).verdict == "lazy"


def test_uncentred_networks_approach_their_own_limit(compute):
    config = SweepConfig(
        widths=(64, 1024, 4096), model=MLP(depth=1), training=Training(center=False)
    )
    assert fit_variable(compute(config), "limit_gap").exponent == pytest.approx(-0.5, abs=0.15)


def test_the_step_depends_on_the_width_only_in_the_standard_parameterization(compute):
    runs = {
        p: compute(replace(SHORT, model=MLP(1, parameterization=p)))
        for p in ("ntk", "mup", "standard")
    }
    gram = ntklab.analytic_ntk(MLP(depth=1), ntklab.load_task(Data()).x)
    for name in "ntk", "mup":
        np.testing.assert_allclose(runs[name].learning_rate, 0.5 / np.linalg.eigvalsh(gram)[-1])
    narrow, wide = runs["standard"].learning_rate.values.ravel()
    assert 10 < narrow / wide < 16 and runs["standard"].kernel_error[1] < 0.15


def test_diverged_seeds_are_counted_and_not_averaged(compute):
    run = compute(SweepConfig(widths=(8,), seeds=12, training=Training(learning_rate=0.12)))
    row, good = ntklab.summarize(run).iloc[0], ~run.diverged.values[0]
    assert 0 < row.diverged == (~good).sum() < 12 and row.seeds == good.sum()
    assert row.test_error == pytest.approx(run.test_error.values[0, good, -1].mean())
    assert "networks diverged (width 8)" in findings(run)[0]


@pytest.mark.parametrize(
    ("change", "key"),
    [({"widths": (10**7,)}, "width"), ({"data": Data(train=50_000)}, "data.train")],
)
def test_what_cannot_fit_is_refused_with_the_largest_that_would(change, key):
    hardware = Hardware("a laptop", 4e9, False, 1)
    with pytest.raises(ValueError, match=f"GB.*largest {key} that would fit") as refusal:
        Sweep(SweepConfig(**change), None, hardware)
    most = int(re.search(r"\d+$", str(refusal.value))[0])
    sized = lambda n: {"widths": (n,)} if key == "width" else {"data": Data(train=n)}  # noqa: E731
    Sweep(SweepConfig(**sized(most)), None, hardware)
    with pytest.raises(ValueError, match="GB"):
        Sweep(SweepConfig(**sized(most + 1)), None, hardware)


def test_on_an_accelerator_narrow_seeds_train_together():
    sweep = Sweep(SweepConfig(widths=(64, 32768)), None, Hardware("GPU", 80e9, True, 1))
    groups = sweep.groups(cells_of(sweep.axes()))
    assert [len(group.cells) for group in groups] == [8] + [1] * 8
