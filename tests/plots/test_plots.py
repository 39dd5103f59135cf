import shutil

import matplotlib as mpl
import pytest
from helpers import TESTS, words_in
from matplotlib.figure import Figure
from PIL import Image

import ntklab
from ntklab import SweepConfig, Training, plots
from ntklab.plots.save import plots_of

SWEEP, CURVE, GRID = (TESTS / "reference" / name for name in ("run-v1", "curve-v1", "grid-v2"))


def every_plot():
    grid = ntklab.open_run(GRID)
    for run in grid, grid.isel(activation=0, relative_rate=0), ntklab.open_run(CURVE):
        yield from ((draw, run) for draw in plots_of(run).values())
    yield plots.compare, {"_a": SWEEP, "b": GRID}


def test_each_plot_draws_into_the_callers_axes():
    for draw, run in every_plot():
        axes = Figure().subplots()
        assert draw(run, ax=axes) is axes.figure and axes.has_data()


@pytest.mark.parametrize(
    "style", ["slides", *(pytest.param(s, marks=pytest.mark.slow) for s in ("paper", "dark"))]
)
def test_no_text_is_cut_off(style):
    for draw, run in every_plot():
        with plots.styled(style):
            figure = draw(run)
            figure.draw_without_rendering()
            drawn, page = figure.get_tightbbox(), figure.bbox_inches.padded(0.01)
        assert page.contains(drawn.x0, drawn.y0) and page.contains(drawn.x1, drawn.y1), draw


def test_rcparams_and_styles_are_followed(tmp_path, cli):
    with mpl.rc_context({"axes.prop_cycle": mpl.cycler(color=["red"]), "figure.figsize": (9, 4)}):
        figure = plots.scaling(SWEEP, names="limit_gap")
        assert mpl.colors.to_hex(figure.axes[0].lines[0].get_color()) == "#ff0000"
    assert list(figure.get_size_inches()) == [9, 4] and "slope" in words_in(figure)
    assert "An MLP of depth 2 (relu, ntk) on the sphere" in words_in(figure)
    run = shutil.copytree(CURVE, tmp_path / "run")
    (tmp_path / "own.mplstyle").write_text("savefig.facecolor: red")
    assert cli("plot", run, "--style", tmp_path / "own.mplstyle", "--dpi", 20)[0] == 0
    picture = Image.open(run / "learning_curve.png")
    assert picture.width == 240 and picture.getpixel((0, 0))[:3] == (255, 0, 0)
    assert cli("plot", run, CURVE, "--format", "svg")[0] == 0
    assert "Test error</text>" in (run / "comparison.svg").read_text("utf-8")


def test_an_empty_panel_says_why_and_a_blow_up_is_drawn(compute):
    run = compute(
        SweepConfig(widths=(8, 16), seeds=2, training=Training(steps=20, learning_rate=1.0))
    )
    assert "Every network diverged" in words_in(plots.scaling(run))
    assert "A diverged seed" in words_in(plots.loss(run))


def test_a_loss_panel_shows_one_width_and_its_points_are_the_seeds_means():
    run = ntklab.open_run(SWEEP)
    panels = {axes.get_title(): axes for axes in plots.loss(run).axes}
    for width in run.width.values[[0, -1]]:
        lines = {line.get_label(): line for line in panels[f"Test error, m = {width}"].lines}
        for label, name in ("Networks", "test_error"), ("Linear twins", "linear_test_error"):
            expected = run[name].sel(width=width).mean("seed")[1:]
            assert lines[label].get_ydata() == pytest.approx(expected.values)


def test_a_grid_must_be_narrowed_for_a_sweeps_plot():
    with pytest.raises(ntklab.Refusal, match=r"run\.sel\(activation="):
        plots.loss(GRID)
