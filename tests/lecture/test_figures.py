"""What each figure must show, asserted on the numbers that are stored beside it."""

import numpy as np
import pandas as pd
import pytest
from helpers import TESTS
from PIL import Image

import ntklab
from ntklab.lecture.catalogue import FIGURES
from ntklab.store.ledger import is_ours

GALLERY = TESTS.parent / "figures"


@pytest.fixture(params=["computed", pytest.param("gallery", marks=pytest.mark.slow)])
def numbers(request, tmp_path):
    """A figure's table: a rough one that is computed now, and the full one of the gallery."""

    def make(name):
        if request.param == "gallery":
            return pd.read_csv(GALLERY / f"{name}.csv")
        ntklab.make_figures([name], tmp_path, quick=True)
        assert Image.open(tmp_path / f"{name}.png").width > 1000
        if FIGURES[name].is_animated:
            assert Image.open(tmp_path / f"{name}.gif").n_frames > 10
        return pd.read_csv(tmp_path / f"{name}.csv")

    return make


def test_degree_15_interpolates_and_generalizes_worst(numbers):
    fits = numbers("polynomial_fits").groupby("degree").first()
    assert fits.train_error[15] < 1e-12
    assert (fits.test_error.idxmin(), fits.test_error.idxmax()) == (2, 15)


def test_the_u_curve_is_lowest_at_degree_2(numbers):
    table = numbers("u_curve").set_index("degree")
    assert table.test_error.idxmin() == 2 and table.train_error.is_monotonic_decreasing


def test_networks_and_the_brain_are_overparameterized(numbers):
    ratio = numbers("parameters_and_data").set_index("learner").ratio
    assert ratio.min() > 9 and ratio["Human brain"] == 1e5


def test_random_features_peak_at_p_and_descend_to_the_kernel(numbers):
    error = numbers("double_descent").set_index("features").test_error
    assert error.idxmax() == 100 and error.loc[100:1000].is_monotonic_decreasing
    assert error[10_000] == pytest.approx(error[np.inf], rel=0.1)


@pytest.mark.slow
def test_trained_networks_descend_twice(numbers):
    wrong = numbers("deep_double_descent").set_index("width").test_percent_wrong
    assert wrong[4] > wrong[16] < wrong[64] - 10 and wrong[512] < wrong[16]


def test_wide_matrices_hardly_change(numbers):
    weights = numbers("weight_matrices").pivot(
        index=["width", "row", "column"], columns="step", values="weight"
    )
    change = (weights[1000] - weights[0]).pow(2).groupby("width").mean() ** 0.5
    assert weights[0].abs().max() <= 1 and change[10] > 3 * change[100] > 9 * change[1000] > 0


@pytest.mark.slow
def test_wider_trains_faster_only_without_forward_scaling(numbers):
    loss = numbers("training_loss").set_index(["parameterization", "step", "width"]).train_loss
    assert loss["pytorch", 50, 10] > 2 * loss["pytorch", 50, 100] > 4 * loss["pytorch", 50, 1000]
    assert loss["ntk", 50, 100] == pytest.approx(loss["ntk", 50, 1000], rel=0.25)


@pytest.mark.slow
def test_the_final_weight_changes_are_the_originals(numbers):
    end = numbers("weight_change").query("parameterization == 'pytorch' and step == 1000")
    np.testing.assert_allclose(end.weight_change, [0.305, 0.047, 0.006], rtol=0.3)


@pytest.mark.slow
def test_only_features_and_drift_tell_lazy_from_mup(numbers):
    slope = numbers("lazy_and_mup").groupby(["parameterization", "quantity"]).exponent.first()
    assert slope["ntk"].max() < -0.35 and slope["mup", "weight_change"] < -0.35
    assert slope["mup"][["feature_change", "kernel_drift"]].abs().max() < 0.2


def test_descent_ends_at_the_projection(numbers):
    for _, path in numbers("solution_manifold").groupby(["start", "method"]):
        start, end = path[["w1", "w2"]].to_numpy()[[0, -1]]
        np.testing.assert_allclose(
            end, start + np.array([1, 2]) * (2 - start @ [1, 2]) / 5, atol=1e-6
        )


@pytest.mark.slow
def test_the_three_curves_merge(numbers):
    end = numbers("linearization").query("step == 3000")
    for other in "linear", "kernel_regression":
        gap = (end.network - end[other]).abs().groupby(end.width).max()
        assert gap.iloc[-1] < min(0.06, gap.iloc[0] / 3)


def test_there_are_2k_plus_1_harmonics(numbers):
    table = numbers("spherical_harmonics").query("u**2 + v**2 <= 1")
    assert table.groupby("degree").order.nunique().tolist() == [1, 3, 5, 7]
    squares = table.value.pow(2).groupby([table.degree, table.u, table.v]).sum()
    np.testing.assert_allclose(squares, 2 * squares.index.get_level_values("degree") + 1)


def test_depth_flattens_the_spectrum(numbers):
    mass = numbers("spectrum_by_depth").pivot(index="degree", columns="depth", values="mass")
    np.testing.assert_allclose(mass[25][[1, 10, 100]], [0.798, 0.465, 0.021], atol=6e-4)
    assert (mass.loc[10] / mass.loc[1]).is_monotonic_increasing


@pytest.mark.slow
def test_networks_and_kernel_regression_follow_the_theory(numbers):
    table = numbers("mode_errors").dropna(subset="width").query("samples >= 20")
    late = table.query("samples > 100 and width == 10000")  # where the finite width shows
    np.testing.assert_allclose(late.ratio_to_width_theory, 1, atol=0.15)
    table = table.query("samples <= 100")
    assert set(table.width) == {10_000, np.inf}
    np.testing.assert_allclose(table.ratio_to_theory, 1, atol=0.15)
    at_100 = table.query("samples == 100 and width == 10000").set_index("degree").test_error
    assert at_100[1] < 0.2 * at_100[2] < 0.2 * at_100[4]


def test_degrees_are_learned_in_turn_and_approach_the_limit(numbers):
    ratio = numbers("large_d_stages").pivot(
        index="alpha", columns=["degree", "dim"], values="ratio"
    )
    middle = ratio.loc[0.3:10]
    distance = middle[2].sub(middle[2, np.inf], axis=0).abs().max()
    assert distance.is_monotonic_decreasing and distance[1000] < 0.01
    assert middle[1, 1000].max() < 0.01 and middle[3, 1000].min() > 0.9


@pytest.mark.slow
def test_each_code_learns_its_own_target_from_fewer_examples(numbers):
    error = numbers("population_code").pivot_table(
        "test_error", "samples", ["frequency", "tuning_width"]
    )
    needed = (error > 0.1).sum()
    assert needed[1, 40] < needed[1, 10] and needed[6, 10] < needed[6, 40]


def test_the_crossover_falls_as_the_root_of_the_width(numbers):
    table = numbers("lazy_to_rich")
    is_lazy = (table.kernel_drift <= 0.2) & (table.relative_gap <= 0.1)
    assert (is_lazy == (table.output_scale > table.crossover)).all()
    crossover = table.groupby("width").crossover.first()
    assert np.polyfit(np.log(crossover.index), np.log(crossover), 1)[0] == pytest.approx(
        -0.5, abs=0.1
    )


@pytest.mark.slow
def test_narrow_networks_predict_the_wide_ones(numbers):
    for _, part in numbers("narrow_to_wide").groupby("regime"):
        error = part.set_index(["source", "width"]).test_error
        wide, nearest = error["wide"].item(), error["narrow"].iloc[-1]
        assert abs(error["law"].iloc[-1] - wide) < min(0.1 * wide, abs(nearest - wide))


def test_a_catapult_converges_where_both_twins_diverge(numbers):
    rate = numbers("catapult").query("relative_rate == 3")
    assert rate.twins_diverged.all() and rate.regime.iloc[0] == "catapult"
    assert rate.loss.max() > 10 * rate.loss.iloc[0] and rate.loss.iloc[-1] < 1e-4
    assert rate.top_over_first.iloc[0] < 2 / 3


@pytest.mark.slow
def test_sharpness_rises_to_the_edge(numbers):
    for rate, part in numbers("edge_of_stability").groupby("learning_rate"):
        assert part.sharpness.iloc[-1] == pytest.approx(2 / rate, rel=0.05)
        assert part.sharpness.max() > 2 / rate
        assert part.sharpness.iloc[0] < 0.8 * 2 / rate


@pytest.mark.slow
def test_adams_rate_transfers_only_under_mup(numbers):
    loss = numbers("rate_transfer").set_index("learning_rate")
    best = loss.groupby(["parameterization", "width"]).train_loss.idxmin()
    assert best["mup"].index.max() == 16 * best["mup"].index.min()
    assert (
        best["mup"].max() <= 2 * best["mup"].min()
        and best["standard"].max() > 4 * best["standard"].min()
    )


@pytest.mark.slow
def test_networks_follow_the_theory_in_time_and_noise_makes_an_early_stop_best(numbers):
    for noise, part in numbers("early_stopping").groupby("noise_var"):
        theory, measured = part.dropna(subset="theory_error"), part.dropna(subset="test_error")
        expected = np.interp(measured.step, theory.step, theory.theory_error)
        np.testing.assert_allclose(measured.test_error, expected, rtol=0.2)
        assert (theory.best_step.iloc[0] < 500) == (noise > 0)


@pytest.mark.slow
def test_networks_and_kernel_descent_follow_the_theory_at_each_batch_size(numbers):
    for _, part in numbers("batch_sizes").groupby("batch_size"):
        theory, measured = part.dropna(subset="theory_error"), part.dropna(subset="network")
        expected = np.interp(measured.step, theory.step, theory.theory_error)
        for name in "network", "kernel_descent":
            assert (
                abs(measured[name] - expected) < 0.1 * expected + 2 * measured[f"{name}_sem"]
            ).all()


@pytest.mark.slow
def test_networks_follow_the_theory_of_their_own_width(numbers):
    table = numbers("curves_by_width").query("samples >= 50").dropna(subset="width_theory_error")
    gap = abs(table.test_error - table.width_theory_error)
    assert (gap < 0.12 * table.width_theory_error + 2 * table.test_error_sem).all()  # few trials
    assert table.ratio_to_theory.max() > 2


@pytest.mark.slow
def test_overfitting_harms_only_the_narrow_network(numbers):
    narrow, wide = (part for _, part in numbers("overfitting").groupby("width"))
    assert max(narrow.train_loss.iloc[-1], wide.train_loss.iloc[-1]) < 0.01
    assert narrow.test_accuracy.iloc[-1] < 0.5 < 0.7 < wide.test_accuracy.iloc[-1]


def test_trained_networks_lie_in_the_band(numbers):
    table = numbers("ensemble_band")
    both = table.dropna(subset="network")[["x", "network"]].merge(
        table.dropna(subset="mean")[["x", "mean", "deviation"]]
    )
    z = ((both.network - both["mean"]) / both.deviation)[both.deviation > 0.05]
    assert 0.6 < np.sqrt(np.mean(z**2)) < 1.4


def test_a_lecturers_widths_and_seeds_are_used_and_then_remembered(cli, tmp_path):
    line = [
        "figures",
        "training_loss",
        "--widths",
        4,
        "--seeds",
        1,
        "--style",
        "dark",
        "--out",
        tmp_path,
    ]
    assert (
        "stored numbers" not in cli(*line)[1]
        and "stored numbers" in cli(*line, "--format", "svg")[1]
    )
    assert set(pd.read_csv(tmp_path / "training_loss.csv").width) == {4}
    assert "One seed." in (tmp_path / "training_loss.svg").read_text("utf-8")


def test_numbers_repeat_and_redrawing_computes_nothing(cli, tmp_path, monkeypatch):
    for folder in "ab":
        assert cli("figures", "u_curve", "--quick", "--out", tmp_path / folder)[0] == 0
    assert (tmp_path / "a/u_curve.csv").read_bytes() == (tmp_path / "b/u_curve.csv").read_bytes()
    monkeypatch.setattr(FIGURES["u_curve"], "compute", lambda figure: 1 / 0)
    assert cli("figures", "u_curve", "--redraw", "--format", "svg", "--out", tmp_path / "a")[0] == 0
    assert "Rough version" in (tmp_path / "a/u_curve.svg").read_text("utf-8")
    code, _, errors = cli("figures", "u_curve", "parameters_and_data", "--out", tmp_path / "a")
    assert code == 3 and "u_curve (ZeroDivisionError" in errors
    assert {"u_curve.svg", "parameters_and_data.png"} < {
        path.name for path in (tmp_path / "a").iterdir()
    }


def test_names_are_listed_and_in_the_gallery(cli):
    code, _, errors = cli("figures", "nonesuch")
    listing, gallery = cli("figures", "--list")[1], TESTS.parent / "figures"
    assert code == 2
    for name in FIGURES:
        assert name in errors and name in listing and (gallery / f"{name}.png").exists()
        for file in gallery.glob(f"{name}.*"):
            assert file.suffix == ".toml" or is_ours(file)
        assert f"({name}.png)" in (gallery / "README.md").read_text("utf-8")
