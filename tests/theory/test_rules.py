"""Every command, plot and note decides by the same two rules."""

import numpy as np
import pytest
from helpers import notes_on, words_in

import ntklab
from ntklab import SweepConfig, Training, plots
from ntklab.analysis.claims.regimes import regimes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    from helpers import computed

    grid = {"training.momentum": [0.0, 0.1]}
    config = SweepConfig(widths=(16,), seeds=1, training=Training(5, checkpoints=1), grid=grid)
    return computed(config, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("drift", "gap", "is_lazy"), [(0.19, 0.09, True), (0.35, 0.01, False), (0.05, 0.11, False)]
)
def test_the_map_the_verdict_and_a_single_network_agree_on_what_is_lazy(run, drift, gap, is_lazy):
    run = run.assign(kernel_drift=0 * run.kernel_drift + drift, linear_gap=gap * run.output_change)
    assert (regimes(run) == ("lazy" if is_lazy else "rich")).all()
    assert [part.largest.near_twin for part in ntklab.verify(run).slices] == [is_lazy] * 2
    one = run.isel(momentum=0, width=0).assign_attrs(kind="fine-tuning")
    one = one.assign(linearization_error=0 * one.kernel_drift + gap, weight_distance=one.step)
    assert ntklab.verify(one).verdict == ("lazy" if is_lazy else "not lazy")


@pytest.mark.parametrize(("ratio", "drift", "holds"), [(1.09, 3, True), (1.12, 0.01, False)])
def test_a_line_is_marked_by_the_errors_and_not_by_the_drift(run, ratio, drift, holds):
    run = run.isel(momentum=0)
    run = run.assign(linear_test_error=ratio * run.test_error, kernel_drift=0 * run.kernel_drift)
    run["kernel_drift"] += drift
    assert any("does not describe" in note for note in notes_on(run)) != holds
    figure = plots.loss(run)
    lines = [line for axes in figure.axes for line in axes.lines if "Theory" in line.get_label()]
    assert {line.get_linestyle() for line in lines} == {"-" if holds else ":"}
    assert ("twins miss" in words_in(figure)) != holds
    assert np.isfinite(run.theory_test_error).all()
