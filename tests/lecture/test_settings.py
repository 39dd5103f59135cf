"""Each figure with a setting changed, against an independent route to its numbers."""

import json

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from helpers import TESTS
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import ntklab
from ntklab.lecture.catalogue import FIGURES, STANDARD
from ntklab.lecture.linearization import X

slow = pytest.mark.slow


def standard(name):
    return pd.read_csv(STANDARD / f"{name}.csv")


@pytest.fixture
def changed(request, tmp_path):
    """Make the figure that the test is named for. Return its table, and its picture's text."""
    name = request.node.name.removeprefix("test_")

    def make(**settings):
        options = {"quick": True, "formats": ["svg"], "style": "slides", "settings": settings}
        ntklab.make_figures([name], tmp_path, **options)
        return pd.read_csv(tmp_path / f"{name}.csv"), (tmp_path / f"{name}.svg").read_text("utf-8")

    return make


def relu_ntk(cosine, depth):
    """Of a ReLU network without biases, whose layers have unit variance."""
    covariance = kernel = cosine
    for _ in range(depth):
        angle = np.arccos(np.clip(covariance, -1, 1))
        covariance = (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / np.pi
        kernel = covariance + kernel * (1 - angle / np.pi)
    return kernel


def test_every_figure_that_has_settings_has_a_test_here():
    assert [n for n, f in FIGURES.items() if f.defaults() and f"test_{n}" not in globals()] == []


def test_polynomial_fits(changed):
    table, text = changed(degrees=(3, 6), examples=60)
    data = table[table.part == "data"]
    for degree, fit in table.groupby("degree"):
        expected = np.polyval(np.polyfit(data.x, data.y, int(degree)), fit.x)
        np.testing.assert_allclose(fit.y, expected, atol=1e-6)
    assert len(data) == 60 and "Degree 6" in text and "fitting" not in text


@slow
def test_u_curve(changed):
    table, text = changed(examples=200, noise_std=0.5, max_degree=4)
    fitted = table[table.degree >= 2]
    expected = 0.25 * stats.chi2.median(199 - fitted.degree) / 200
    np.testing.assert_allclose(fitted.train_error, expected, rtol=0.05)
    assert "with 200 examples" in text and "U-curve" not in text


@slow
def test_deep_double_descent(changed):
    table, text = changed(mislabelled=0.9, examples=100, widths=(16, 256), steps=300)
    np.testing.assert_allclose(table.test_percent_wrong, 90, atol=5)  # the labels are uniform
    assert "100 digits, 90% mislabelled" in text and "double descent" not in text


@slow
def test_double_descent(changed):
    table, text = changed(examples=30)
    assert table.set_index("features").test_error.idxmax() == 30
    assert "N = P = 30" in text and "Double descent" in text


@slow
def test_weight_matrices(changed):
    def first_change(table):
        weights = table[table.width == 10].groupby("step").weight
        return weights.get_group(1).to_numpy() - weights.get_group(0).to_numpy()

    table, text = changed(learning_rate=0.003, widths=(10, 50))
    expected = 3 * first_change(standard("weight_matrices"))
    np.testing.assert_allclose(first_change(table), expected, atol=1e-6)
    assert abs(expected).max() > 1e-3 and "η = 0.003" in text


def check_half_the_rate_takes_twice_the_steps(changed, name, column):
    table, text = changed(learning_rate=5e-4, widths=100, seeds=41)
    found = table.query("step in (20, 100, 200)")[column]
    expected = standard(name).query("width == 100 and step in (10, 50, 100)")[column]
    np.testing.assert_allclose(found, expected, rtol=0.08)
    assert "rate 0.0005" in text


@slow
def test_training_loss(changed):
    check_half_the_rate_takes_twice_the_steps(changed, "training_loss", "train_loss")


@slow
def test_weight_change(changed):
    check_half_the_rate_takes_twice_the_steps(changed, "weight_change", "weight_change")


@slow
def test_lazy_and_mup(changed):
    table, text = changed(depth=1)
    slope = table.query("quantity == 'weight_change'").groupby("parameterization").exponent.first()
    np.testing.assert_allclose(slope[["ntk", "mup"]], [-0.5, 0], atol=0.1)
    assert "Depth 1" in text and "lazy or not" not in text


@slow
def test_solution_manifold(changed):
    table, text = changed(learning_rate=0.02, steps=10)
    for _, path in table.groupby(["start", "method"]):
        residual = path.w1 + 2 * path.w2 - 2
        np.testing.assert_allclose(residual, residual.iloc[0] * 0.9**path.step, rtol=1e-5)
    assert "nearest solution" not in text and "projected" not in text


@slow
def test_linearization(changed):
    table, text = changed(activation="identity", widths=(8, 64), steps=500)
    end = table[table.step == 500]
    line = np.polyval(np.polyfit(X, np.sin(2 * X), 1), end.x)
    for name in "network", "linear", "kernel_regression":
        np.testing.assert_allclose(end[name], line, atol=1e-3)
    assert "identity" in text


@slow
def test_spherical_harmonics(changed):
    table = changed(max_degree=5)[0].query("u**2 + v**2 <= 1 and degree == 5")
    np.testing.assert_allclose(table.value.pow(2).groupby([table.u, table.v]).sum(), 11)
    height = np.sqrt(abs(1 - table.u**2 - table.v**2)) * np.sin(0.45) + table.v * np.cos(0.45)
    zonal = 11**0.5 * special.eval_legendre(5, height)
    np.testing.assert_allclose(table.value[table.order == 0], zonal[table.order == 0], atol=1e-6)


def test_spectrum_by_depth(changed):
    table, text = changed(dim=5, depths=(2, 4))
    z, weights = special.roots_jacobi(400, 1, 1)  # the density of a cosine at d = 5
    for depth, k, mass in table.query("degree <= 6")[["depth", "degree", "mass"]].itertuples(False):
        harmonic = special.eval_gegenbauer(k, 1.5, z) / special.eval_gegenbauer(k, 1.5, 1)
        expected = weights @ (relu_ntk(z, depth) * harmonic) / (weights @ harmonic**2)
        assert mass == pytest.approx(expected, rel=1e-5)
    assert "d = 5" in text and "Depth 4" in text


@slow
def test_mode_errors(changed):
    table, text = changed(dim=8, degrees=(1, 3, 4), width=256, seeds=8)
    rng, errors = np.random.default_rng(0), []
    for _ in range(100):
        x = rng.standard_normal((550, 8))
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        rows, y = relu_ntk(x @ x[:50].T, 1), 8**0.5 * x[:, 0]
        errors.append(np.mean((rows[50:] @ np.linalg.solve(rows[:50], y[:50]) - y[50:]) ** 2))
    found = table.query("degree == 1 and samples == 50 and width == inf").iloc[0]
    assert found.test_error == pytest.approx(np.mean(errors), abs=3 * found.test_error_sem)
    assert "d = 8" in text and "learned first" not in text  # this kernel never learns degree 3


@slow
def test_large_d_stages(changed):
    table, text = changed(dims=(6, 8), depth=2)
    spectrum = ntklab.sphere_spectrum(ntklab.MLP(2, b_std=0.0), 8, 30)
    values, counts = spectrum.eigenvalues, spectrum.degeneracies
    for row in table.query("dim == 8 and degree == 2").iloc[100:300:50].itertuples():
        size = row.samples
        assert size == pytest.approx(row.alpha * 10 * 7 / 2)
        kappa = optimize.brentq(
            lambda k, p: spectrum.tail / k + counts @ (values / (p * values + k)) - 1,
            1e-9,
            99,
            size,
        )
        learned = size * values / (size * values + kappa)
        expected = (1 - learned[2]) ** 2 / (1 - counts @ learned**2 / size)
        assert row.ratio == pytest.approx(expected, rel=1e-5)
    assert "At d = 8" in text and "in turn" not in text


@slow
def test_population_code(changed):
    table, text = changed(tuning_widths=(20, 60), frequencies=(2, 3))
    for width, modes in table.dropna(subset="mode").groupby("tuning_width"):
        sharpness = np.radians(width) ** -2
        powers = special.ive(np.arange(1, 8) // 2, sharpness) ** 2 / special.ive(0, 2 * sharpness)
        np.testing.assert_allclose(modes.eigenvalue[:7], powers, rtol=1e-6)
    assert "σ = 60°" in text and "cos 3θ" in text and "Broad tuning" not in text


@slow
def test_ensemble_band(changed):
    table, text = changed(activation="sin", depth=1, seeds=40, steps=300)
    band, networks = table.dropna(subset="mean"), table.groupby("x").network.agg(["mean", "std"])
    far = abs(band.x) > 2.5
    np.testing.assert_allclose(networks["std"][band.x[far]], band.deviation[far], rtol=0.35)
    assert (abs(networks["mean"][band.x].values - band["mean"]) < 0.5 * band.deviation + 0.02).all()
    assert "Depth 1, sin" in text and "the limit predicts" in text


def check_follows_the_theory(table, column, rtol):
    theory, measured = table.dropna(subset="theory_error"), table.dropna(subset=column)
    expected = np.interp(measured.step, theory.step, theory.theory_error)
    np.testing.assert_allclose(measured[column], expected, rtol=rtol)


@slow
def test_early_stopping(changed):
    table, text = changed(noise_vars=0, dim=40, examples=100, seeds=4, steps=500)
    check_follows_the_theory(table, "test_error", 0.15)
    assert "d = 40, P = 100" in text and "pays" not in text


@slow
def test_batch_sizes(changed):
    table, text = changed(batch_sizes=(5, 50), examples=100, dim=30, steps=300)
    for _, part in table.groupby("batch_size"):
        check_follows_the_theory(part, "network", 0.15)
    assert "B = 5" in text and "d = 30, P = 100" in text


@slow
def test_curves_by_width(changed):
    table, text = changed(ridge=30, widths=(128, 256))
    for _, part in table.groupby("width"):
        line, measured = part.dropna(subset="line"), part.dropna(subset="test_error")
        expected = np.interp(measured.samples, line.samples, line.line)
        np.testing.assert_allclose(measured.test_error, expected, rtol=0.15)
    assert "ridge 30" in text and "costs" not in text


@slow
def test_overfitting(changed):
    table, text = changed(flip=0.9, steps=500, seeds=2)
    np.testing.assert_allclose(table.groupby("width").test_accuracy.last(), 0.1, atol=0.06)
    assert "90% flipped" in text and "harms" not in text


@slow
def test_lazy_to_rich(changed):
    table, text = changed(scales=(4, 16), widths=(64, 256))
    drift = table.pivot(index="width", columns="output_scale", values="kernel_drift")
    np.testing.assert_allclose(drift[4] / drift[16], 4, rtol=0.15)
    assert "Laziness ends" not in text and "At these scales" in text


@slow
def test_narrow_to_wide(changed):
    table, text = changed(wide=400, depth=1)
    ends = table.query("width == 400").pivot(index="regime", columns="source", values="test_error")
    assert ends.law["Rich: muP"] == pytest.approx(ends.wide["Rich: muP"], rel=0.1)
    assert "Depth 1" in text and "400" in text
    # At depth 1 the lazy networks are too far from the law, and the figure says so.
    assert ends.law.count() == 1 and "too narrow" in text and "predict a wide one" not in text


@slow
def test_catapult(changed):
    table, text = changed(relative_rates=(1.8, 30), width=128)
    assert table.groupby("relative_rate").twins_diverged.first().tolist() == [False, True]
    assert "width 128" in text and "outlives" not in text


@slow
def test_edge_of_stability(changed):
    table, text = changed(relative_rates=(0.001, 0.002), steps=20)
    loss = table.pivot(index="step", columns="learning_rate", values="train_loss")
    slower, faster = loss.iloc[0] - loss.iloc[-1]
    assert faster == pytest.approx(2 * slower, rel=0.05) and "settles" not in text


@slow
def test_rate_transfer(changed):
    def fall(steps):
        table, text = changed(steps=steps, widths=(16, 64), seeds=3)
        assert f"after {steps} steps" in text
        loss = table.query("width == 16 and parameterization == 'standard'").train_loss
        return loss.iloc[0] - loss.iloc[1]

    assert fall(4) == pytest.approx(2 * fall(2), rel=0.1)  # Adam's first steps are all alike


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("polynomial_fits", "Underfitting: degree 1.*Desired: degree 2.*Overfitting: degree 15"),
        ("u_curve", "U-curve"),
        ("deep_double_descent", "Deep double descent"),
        ("double_descent", "Double descent"),
        ("lazy_and_mup", "tell the two apart"),
        ("solution_manifold", "nearest solution"),
        ("spectrum_by_depth", "flattens"),
        ("mode_errors", "learned first"),
        ("large_d_stages", "in turn.*approaches"),
        ("population_code", "Broad tuning learns"),
        ("ensemble_band", "the limit predicts"),
        ("early_stopping", "pays to stop"),
        ("curves_by_width", "costs"),
        ("overfitting", "harms"),
        ("lazy_to_rich", "Laziness ends"),
        ("catapult", "outlives"),
        ("edge_of_stability", "settles there"),
        ("rate_transfer", "only under muP"),
        ("narrow_to_wide", "predict a wide one"),
    ],
)
def test_the_standard_numbers_bear_out_the_findings(name, finding):
    figure = ntklab.draw_figure(name)
    titles = " ".join([figure.get_suptitle(), *(axes.get_title() for axes in figure.axes)])
    assert pd.Series([" ".join(titles.split())]).str.contains(finding).all()


def test_a_harmless_excess_of_degrees_is_neither_desired_nor_overfitting():
    ax = Figure().subplots()
    ntklab.draw_figure("polynomial_fits", ax=ax, examples=30, degrees=(15,))
    assert ax.get_title().startswith("Degree 15\n")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in ("spherical_harmonics", "catapult") else slow)
        for n in FIGURES
    ],
)
def test_drawing_in_axes_touches_nothing_else(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, columns, *_ = FIGURES[name]().layout
    figure, params = Figure(), dict(mpl.rcParams)
    other, *given = figure.subplots(1, 1 + rows * columns)
    other.plot([1, 2], label="$a$")

    def state():
        outside = len(figure.axes), figure.texts, figure.legends, figure.get_layout_engine()
        return repr([*outside, other.get_children(), other.get_position(), other.axis()])

    before = state()
    assert ntklab.draw_figure(name, ax=given) is figure
    assert all(axes.has_data() for axes in given)
    assert state() == before and dict(mpl.rcParams) == params and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"depth": 3}, "no setting 'depth'.*dim=10 depths=5,10"),
        ({"dim": 1}, "dim must be.*at least 2.*depths="),
        ({"depths": (2, 0.5)}, "each of depths must be a whole number"),
        ({"depths": range(1, 12)}, "from 1 to 8"),
        ({"ax": Figure().subplots(1, 2)}, "has 1 panel, and ax holds 2"),
        ({"ax": Figure()}, "ax must be matplotlib axes"),
    ],
)
def test_a_bad_setting_is_refused(keywords, message):
    with pytest.raises(ntklab.Refusal, match=message):
        ntklab.draw_figure("spectrum_by_depth", **keywords)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "dim=5"], "name the figures"),
        (["u_curve", "--set", "dim=5"], "noise_std=0.2"),
        (["u_curve", "--set", "examples"], "KEY=VALUE"),
        (["u_curve", "--set", "seeds=2", "--seeds", 3], "given twice"),
        (["u_curve", "--set", "examples=9", "--redraw"], "computes nothing"),
        (["batch_sizes", "--set", "examples=50"], "batch_sizes goes up to 200"),
    ],
)
def test_a_bad_command_writes_nothing(cli, tmp_path, words, message):
    code, _, errors = cli("figures", *words, "--out", tmp_path / "new")
    assert code == 2 and message in errors and not (tmp_path / "new").exists()


def test_a_changed_figure_is_never_taken_for_the_standard_one(cli, tmp_path):
    line, table = ["figures", "u_curve", "--quick", "--format", "svg"], tmp_path / "a/u_curve.csv"
    assert cli(*line, "--set", "examples=9", "--set", "max_degree=3", "--out", table.parent)[0] == 0
    record = json.loads((tmp_path / "a/figures.json").read_text())["u_curve"]
    assert record["settings"] == {"examples": 9, "max_degree": 3}
    (tmp_path / "u_curve.csv").write_bytes(table.read_bytes())  # alone, without figures.json
    assert cli(*line, "--redraw", "--out", tmp_path)[0] == 0
    assert "with 9 examples" in (tmp_path / "u_curve.svg").read_text("utf-8")
    assert "stored numbers" not in cli(*line, "--out", table.parent)[1]
    assert len(pd.read_csv(table)) == 16 and "settings" not in pd.read_csv(table)


def test_redrawing_needs_no_clone_and_computes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(FIGURES["mode_errors"], "compute", None)
    code, output, _ = cli(
        "figures", "mode_errors", "--redraw", "--style", "dark", "--out", tmp_path
    )
    assert code == 0 and "standard numbers" in output and (tmp_path / "mode_errors.png").exists()
    for name in FIGURES:
        stored = (TESTS.parent / "figures" / f"{name}.csv").read_bytes()
        assert (STANDARD / f"{name}.csv").read_bytes() == stored


def test_the_list_gives_each_setting_and_its_meaning(cli):
    assert "depths=5,10,25,50,100,250" in cli("figures", "--list")[1]
    listing = cli("figures", "spectrum_by_depth", "--list")[1]
    assert "hidden layers" in listing and "u_curve" not in listing
