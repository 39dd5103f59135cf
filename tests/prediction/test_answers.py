"""Answers where the formulas fail: narrow networks, low dimensions, skew, and no laziness."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import normal, notes_on
from prediction.witness import Problem, after_regression

import ntklab
from ntklab import MLP, CurveConfig, Data, SweepConfig, Training

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore:Below ")]
DIGITS = SweepConfig(widths=(64,), seeds=4, data=Data("digits", train=100))
TWINS = 0.394  # ± 0.003: that sweep's linear twins, over base seeds 10 to 69. Base seed 0 has 0.48


def needed(cli, folder, target, *flags):
    """The number of examples that `ntklab curve` names."""
    only = "--widths", "--samples", 20, "--trials", 1, "--target-error", target
    output = " ".join(cli("curve", *flags, *only, "--out", folder / "run")[1].split())
    return int(output.partition(f"an error of {target:g} with ")[2].split()[0])


def test_a_narrow_networks_line_on_digits_counts_its_coupled_outputs(compute):
    """With the kernel averaged over the outputs it is 0.32."""
    run = compute(replace(DIGITS, seeds=1))
    assert run.theory_test_error.isel(step=-1).item() == pytest.approx(TWINS, rel=0.07)
    assert run.theory_simulated.all()  # early on too, so that the line has no jump


@pytest.mark.slow
def test_so_does_predict():
    own = ntklab.predict(DIGITS).sel(width=64, samples=100, step=300)
    assert own.linear_test_error.item() == pytest.approx(TWINS, rel=0.07) and own.simulated


@pytest.mark.slow
def test_the_examples_needed_on_a_circle(cli, tmp_path):
    """The formula says 25."""
    assert needed(cli, tmp_path, 1e-4, "--data.dim", 2) == pytest.approx(35, rel=0.15)


@pytest.mark.slow
def test_the_examples_needed_with_log_normal_columns(cli, tmp_path):
    x = np.exp(normal(1000, 8))
    problem = Problem(
        Data("task.npz"), (x, np.log(x[:, 0]) + np.log(x[:, 1]) * np.log(x[:, 2]) / 2)
    )
    samples = needed(cli, tmp_path, 0.6, "--data.source", problem.saved(tmp_path).source)
    assert after_regression(problem, samples, 300)[0] == pytest.approx(0.6, rel=0.15)


@pytest.mark.slow
def test_beyond_the_rank_of_the_gram_matrix_the_theory_is_the_simulations(compute):
    x = np.repeat(normal(30, 3), 10, axis=0)
    run = compute(CurveConfig(samples=(100,), trials=60, widths=()), data=(x, np.sin(x[:, 0])))
    assert run.theory_error.item() == pytest.approx(run.test_error.mean().item(), rel=0.25)


def test_every_size_is_measured_and_no_cause_is_guessed():
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    gram, y = np.exp(np.cos(angles[:, None] - angles[None]) - 1), np.cos(2 * angles)
    sizes = [2, 3, 4, 5, 6, 7, 8, 9, 12]
    with pytest.warns(ntklab.NTKLabWarning, match="has rank"):
        curve = ntklab.gram_learning_curve(gram, y, sizes, ridge=1e-3)
    rng, errors = np.random.default_rng(1), []
    for _ in range(2000):
        train, test = np.split(rng.permutation(120), [8])
        a = np.linalg.solve(gram[np.ix_(train, train)] + 1e-3 * np.eye(8), y[train])
        errors.append(np.mean((gram[np.ix_(test, train)] @ a - y[test]) ** 2))
    assert np.isfinite(curve.measured).all()
    assert curve.measured[6] == pytest.approx(np.mean(errors), rel=0.3)
    said, worst = " ".join(curve.notes), np.argmax(abs(np.log(curve.measured / curve.error)))
    assert f"at {sizes[worst]} samples" in said
    assert not [word for word in ("skew", "repeat", "high", "too low") if word in said.lower()]


def test_a_curve_measures_that_its_networks_are_not_lazy(compute):
    config = CurveConfig(samples=(40,), trials=3, widths=(128,), model=MLP(3, "erf"))
    config = config.with_values({"training": {"momentum": 0.95, "schedule": "constant"}})
    run = compute(config)
    assert run.kernel_drift.sel(width=128).mean() > 0.2
    assert any("Width 128 is not lazy" in note for note in notes_on(run))


@pytest.mark.slow
def test_a_gap_is_that_of_float64_or_blank(compute):
    config = SweepConfig(widths=(64,), scales=(10, 100, 1000, 10000), seeds=3)
    single, double = (
        compute(replace(config, training=Training(dtype=dtype, batch_size=8)))
        for dtype in ("float32", "float64")
    )
    gap, true = (run.linear_gap.isel(step=-1) for run in (single, double))
    assert gap[-1].isnull().all() and gap[0].notnull().all() and (true[-1] < 1e-5).all()
    np.testing.assert_allclose(gap.fillna(true), true, rtol=0.05)
    assert "Set training.dtype to float64" in " ".join(ntklab.verify(single).reasons)


@pytest.mark.slow
def test_the_search_does_not_step_over_the_sizes_that_reach_an_error(compute):
    """At this rate a third of the training sets of 140 examples diverge, and nearly all of 178."""
    config = replace(DIGITS, widths=(256,), data=Data("digits"), training={"learning_rate": 0.008})
    samples = ntklab.predict(config, 0.27).samples_needed.sel(width=256).item()
    assert 88 < samples <= 140
    data, grid = Data("digits", train=int(samples), test=400), {"base_seed": range(1, 9)}
    run = compute(replace(config, data=data, seeds=1, grid=grid))
    assert run.test_error.isel(step=-1).mean().item() == pytest.approx(0.27, rel=0.1)


@pytest.mark.slow
def test_heavy_tails_are_named():
    x = np.random.default_rng(0).standard_cauchy((400, 5))
    try:
        said = json.loads(ntklab.predict(SweepConfig(widths=(64,)), data=(x, x[:, 0])).theory_notes)
    except ntklab.Refusal as refusal:
        said = [str(refusal)]
    assert "heavy tails" in " ".join(said) and "learning_rate is" not in " ".join(said)


def test_a_batch_of_all_the_examples_has_the_full_batch_line(compute):
    config = SweepConfig(widths=(16,), seeds=1, training=Training(steps=5))
    whole = compute(replace(config, training=Training(steps=5, batch_size=16)))
    np.testing.assert_allclose(whole.theory_test_error, compute(config).theory_test_error, 1e-5)
