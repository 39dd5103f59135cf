"""No conclusion is drawn that rounding, one seed or an untried case could have decided."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import computed, notes_on
from matplotlib.figure import Figure

import ntklab
from ntklab import MLP, Model, SweepConfig, Training
from ntklab.analysis.claims.rates import best_rates, comparable_finals
from ntklab.analysis.claims.regimes import regimes
from ntklab.report.tables import sweep_tables

RATES = [0.125, 0.25, 0.5, 1.0]


@pytest.fixture(scope="module")
def rates(tmp_path_factory):
    """A grid of rates, whose final losses the tests replace."""

    training, grid = Training(4, 2, checkpoints=1), {"training.relative_rate": RATES}
    config = SweepConfig(widths=(8, 16), seeds=3, training=training, grid=grid)
    return computed(config, tmp_path_factory.mktemp("rates"))


def ending_at(run, losses, name="train_loss"):
    """The run with these last values, by rate and seed."""
    run = run.copy(deep=True)
    run[name][..., -1] = np.array(losses)[:, None]
    run["diverged"][:] = False
    return run


def rings(figure):
    return [line for line in figure.axes[0].lines if line.get_fillstyle() == "none"]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_losses_at_rounding_level_do_not_say_whether_a_rate_transfers(compute, dtype):
    training = Training(steps=2000, checkpoints=1, dtype=dtype)
    config = SweepConfig(widths=(32, 128), seeds=3, model=MLP(parameterization="mup"))
    grid = {"training.relative_rate": [0.25, 0.5, 1, 1.5]}
    (best,) = ntklab.verify(compute(replace(config, training=training, grid=grid))).rates
    assert best.transfers is None and "rounding" in best.statement


def test_one_lucky_seed_makes_no_rate_the_best(rates):
    run = ending_at(rates, [[0.1] * 3, [1e-4] * 3, [3e-13, 0.29, 0.0016], [0.2] * 3])
    (best,) = ntklab.verify(run).rates
    table = sweep_tables(run)[0]
    assert best.best == (0.25, 0.25) and "median" in best.statement
    assert "Median" in table.title and [row[1] for row in table.rows[1:3]] == ["0.0001", "0.0016"]
    drawn = ntklab.plots.across_grid(run, name="train_loss").axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(np.array(drawn, float), [0.1, 1e-4, 0.0016, 0.2], rtol=1e-6)


@pytest.mark.parametrize(
    ("factor", "shift", "transfers"), [(2, 0, True), (2, 1, True), (10, 0, None), (10, 1, None)]
)
def test_a_rate_transfers_only_on_a_grid_that_is_fine_enough(rates, factor, shift, transfers):
    run = ending_at(rates, np.outer([3, 1, 2, 4], [1, 1.01, 1.02]))
    run["train_loss"][2, 1, :, -1] /= 1 + 3 * shift  # at the second width, the next rate is best
    config, spaced = json.loads(run.config), (0.125 * factor ** np.arange(4)).tolist()
    config["grid"] = {"training.relative_rate": spaced}
    (best,) = best_rates(
        run.assign_coords(relative_rate=spaced).assign_attrs(config=json.dumps(config))
    )
    assert best.transfers is transfers and ("a factor of 10 apart" in best.statement) == (
        factor > 2
    )


@pytest.mark.slow
def test_rates_that_are_ten_times_apart_do_not_show_that_the_standard_scaling_transfers(compute):
    training = Training(20, optimizer="adam", checkpoints=1, compare=False)
    grid = {"training.learning_rate": [2e-5, 2e-4, 2e-3, 2e-2, 0.2]}
    model = MLP(parameterization="standard")
    run = compute(SweepConfig(model=model, training=training, widths=(96, 320), grid=grid))
    (best,) = ntklab.verify(run).rates
    assert best.transfers is None and "a factor of 10 apart" in best.statement


def test_a_plot_rings_a_winner_only_if_its_interval_is_clear(rates):
    close = np.array([[1, 2, 3], [0.9, 1.9, 2.9], [2, 3, 4], [2, 3, 4]])
    figure = ntklab.plots.across_grid(ending_at(rates, close, "test_error"))
    assert not rings(figure) and all(each.has_yerr for each in figure.axes[0].containers)
    close[1] /= 10
    ring, _ = rings(ntklab.plots.across_grid(ending_at(rates, close, "test_error")))
    assert list(ring.get_xdata()) == [0.25]


def test_a_catapult_is_not_lazy(compute):
    run = compute(SweepConfig(widths=(64, 128, 256, 512), training=Training(relative_rate=3)))
    verdict = ntklab.verify(run)
    assert run.linear_diverged[-1].all() and not run.diverged.any()
    assert verdict.verdict == "not lazy" and "catapult" in verdict.reasons[0]


def test_divergence_is_told_setting_by_setting(compute):
    grid = {"training.relative_rate": [0.5, 500], "model.activation": ["relu", "abs"]}
    run = compute(SweepConfig(widths=(16,), seeds=2, training=Training(20, 8), grid=grid))
    table, notes = sweep_tables(run)[0], [note for note in notes_on(run) if "diverged" in note]
    assert [row[1] == "diverged" for row in table.rows] == ["500" in row[0] for row in table.rows]
    assert "some seeds" not in table.title and len(notes) == 2
    assert all("500" in note and "All 2 of the networks diverged" in note for note in notes)


def test_the_stability_limit_is_that_of_the_batch_size_and_probes_begin_at_step_0(compute):
    training = Training(steps=100, batch_size=4, checkpoints=3, probes=("sharpness",))
    run = compute(SweepConfig(widths=(32,), seeds=1, data={"train": 128}, training=training))
    lines = ntklab.plots.probes(run).axes[0].lines
    (limit,) = (line.get_ydata()[0] for line in lines if "limit" in line.get_label())
    assert not run.diverged.any() and limit > run.sharpness.max()
    assert limit == pytest.approx(2 * 128 / (4 * run.learning_rate.item()))
    assert lines[0].get_xdata()[0] == 0


def test_seeds_that_are_one_network_give_no_interval(compute):
    def build(width, outputs):
        def init(key, x):
            first, last = jax.random.split(jax.random.key(0))
            return jax.random.normal(first, (8, width)), jax.random.normal(last, (width, outputs))

        return init, lambda w, x: jax.nn.relu(x @ w[0] / 8**0.5) @ w[1] / width**0.5

    config = SweepConfig(widths=(16, 64, 256), seeds=3, model=Model(build))
    verdict = ntklab.verify(compute(replace(config, training=Training(batch_size=8))))
    assert verdict.verdict == "inconclusive" and "one network" in " ".join(verdict.reasons)
    assert {(claim.interval, claim.status) for claim in verdict.claims} == {(None, "inconclusive")}


def test_a_small_output_scale_is_named_as_the_cause_and_no_line_starts_there(compute):
    run = compute(SweepConfig(widths=(64,), scales=(0.001, 1, 4, 16), seeds=3))
    assert run.diverged.all("seed").values.tolist() == [True, False, False, False]
    said = " ".join(ntklab.verify(run).reasons)
    assert "far from lazy" in said and "stability limit" not in said
    for axes in ntklab.plots.scaling(run).axes:
        assert all(line.get_xdata()[0] == 1 for line in axes.lines if line.get_linestyle() == "--")


def test_math_text_works_on_ones_own_axes_and_a_runs_name_stays_text(rates):
    with ntklab.plots.styled("paper"):
        axes = Figure().subplots()
        axes.set(yscale="log", ylabel="$E_g$")
        axes.figure.draw_without_rendering()
        texts = [axes.yaxis.label, *axes.get_yticklabels()]
        assert all(text.get_parse_math() for text in texts)
        figure = ntklab.plots.across_grid(rates.assign_attrs(title="$a_$", name="$a_$"))
        figure.draw_without_rendering()  # as math, that would be an error
    assert "$a_$" in figure.get_suptitle()


def test_training_that_followed_rounding_noise_is_neither_lazy_nor_best(compute):
    grid = {"training.output_scale": [1.0, 1e6]}
    training = Training(4, checkpoints=1)
    run = compute(SweepConfig(widths=(8,), seeds=1, training=training, grid=grid))
    assert regimes(run).values.ravel().tolist()[1] in ("missing", "diverged")
    losses = comparable_finals(run, "train_loss").values.ravel()
    assert losses[0] > 0 and np.isnan(losses[1])
