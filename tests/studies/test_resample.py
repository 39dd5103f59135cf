"""`data.resample`: each seed of a sweep draws its own training set."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from helpers import assert_same_results, normal, words_in

import ntklab
from ntklab import MLP, Data, SweepConfig, Training, plots

SMALL = SweepConfig(widths=(8, 16), seeds=3, model=MLP(1), training=Training(5, checkpoints=2))


@pytest.mark.parametrize(
    "data", [Data(), Data("digits", train=20, test=50)], ids=["sphere", "rows"]
)
def test_seeds_differ_in_their_data_and_widths_do_not(compute, tmp_path, data):
    """The limit twin's error depends on the task alone."""
    config = replace(SMALL, data=replace(data, resample=True))
    one, many = compute(replace(SMALL, data=data)), compute(config)
    fixed, drawn = (run.limit_test_error.isel(step=-1) for run in (one, many))
    assert np.ptp(fixed.values) < 1e-6 and np.diff(np.sort(drawn[0])).min() > 1e-4
    np.testing.assert_allclose(drawn[0], drawn[1], rtol=1e-5)
    xr.testing.assert_allclose(one.test_error.sel(seed=0), many.test_error.sel(seed=0))
    assert "this sweep has one. Band: their standard deviation" in words_in(plots.loss(one))
    assert "each seed has its own" in words_in(plots.loss(many))


def test_added_seeds_draw_what_they_would_have_drawn(compute, tmp_path):
    config = replace(SMALL, widths=(8,), data=Data(resample=True))
    compute(replace(config, seeds=2), tmp_path / "grown")
    assert_same_results(compute(config, tmp_path / "grown"), compute(config))


def test_with_nothing_to_draw_from_it_is_refused(compute):
    x = normal(30, 3)
    task = ntklab.Task(x[:20], x[:20, 0], x[20:], x[20:, 0])
    with pytest.raises(ntklab.Refusal, match="nothing to draw from"):
        compute(replace(SMALL, data=Data(resample=True)), data=task)


def test_the_band_is_the_spread_between_training_sets(compute):
    training = Training(30, checkpoints=1, output_scale=30.0)
    config = replace(SMALL, widths=(256,), seeds=40, data=Data(resample=True), training=training)
    end = compute(config).isel(step=-1)
    assert end.theory_test_error_std.item() == pytest.approx(end.test_error.std().item(), rel=0.3)
