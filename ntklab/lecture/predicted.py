"""The theory beside trained networks: in time, by width, under label noise, and as an ensemble."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from ntklab.config import CurveConfig, Data, SweepConfig, Training
from ntklab.data.task import Task
from ntklab.families.ensemble import ensemble
from ntklab.kernels.spectrum import sphere_spectrum
from ntklab.lecture.linearization import X
from ntklab.lecture.tools import FigureOptions, quartile_note, quartile_points, quartiles, run_once
from ntklab.model.mlp import MLP
from ntklab.plots import style
from ntklab.plots.curve import ERROR_BARS, SAMPLES
from ntklab.results.summary import summarize
from ntklab.theory.curves import learning_curve
from ntklab.theory.descent import training_curve
from ntklab.training.train import train
from ntklab.variables import label_of

NET, DIM, POWERS = MLP(depth=1), 20, (0.0, 0.8, 0.2)


def _by_draw(run: xr.Dataset, names: list[str], by: list[str]) -> pd.DataFrame:
    draws = run[names].isel(step=slice(1, None)).to_dataframe().reset_index()
    return quartiles(draws[[*by, *names]], by)


def early_stopping(options: FigureOptions) -> pd.DataFrame:
    """The test error by step and label noise. Each seed has its own target, data and weights."""
    width, steps = options.widths_or((256,))[-1], options.pick(3000, 2000)
    size, rate = 200, 0.004
    noises = options.pick([0.0, 0.25, 1.0], [0.0, 1.0])
    config = SweepConfig(
        widths=(width,),
        seeds=1,
        model=NET,
        data=Data(dim=DIM, train=size, test=500, powers=POWERS),
        training=Training(steps=steps, learning_rate=rate, output_scale=30.0, checkpoints=16),
        grid={"data.noise_var": noises, "base_seed": range(options.seeds_or(7, 2))},
    )
    parts = [_by_draw(run_once(config), ["test_error"], ["noise_var", "step"])]
    spectrum = sphere_spectrum(NET, DIM, finite_width=width)
    fine = np.unique(np.geomspace(1, steps, 90).round())
    for noise in noises:
        curve = training_curve(spectrum, POWERS, size, fine, rate, noise_var=noise)
        line = pd.DataFrame({"noise_var": noise, "step": fine, "theory_error": curve.error})
        parts.append(line.assign(best_step=curve.best_step, best_error=curve.best_error))
    return pd.concat(parts).assign(width=width)


def draw_early_stopping(table: pd.DataFrame) -> Figure:
    """The error against training time under label noise, with its theory."""
    width = table.width.iloc[0]
    title = f"With noisy labels it pays to stop early (d = {DIM}, P = 200, m = {width})"
    figure, (axes,) = style.new_figure(size=(13, 6.5), title=title)
    for index, (noise, part) in enumerate(table.groupby("noise_var")):
        series, theory = style.series(index), part.dropna(subset="theory_error")
        style.line(axes, theory.step, theory.theory_error, color=series["color"], thickness=0.7)
        measured, label = part.dropna(subset="test_error"), f"σ² = {noise:g}"
        quartile_points(axes, measured, "step", "test_error", label=label, joined="none", **series)
        star = {"marker": "*", "size": 3, "fillstyle": "none", "color": style.text_colour()}
        best = theory.iloc[0]
        style.points(axes, best.best_step, best.best_error, label="Best step", zorder=4, **star)
    style.log_log(axes, xlabel="Step", ylabel="Test error")
    style.legend(figure)
    quartile_note(figure, table, "trained network", "Lines: theory.")
    return figure


def curves_by_width(options: FigureOptions) -> pd.DataFrame:
    """Lazy networks' final errors, and in the column `line` the theory at each width."""
    config = CurveConfig(
        samples=options.pick((20, 50, 100, 200, 400), (50, 200)),
        trials=options.seeds_or(6, 3),
        widths=options.widths_or((24, 64, 256), (24, 256)),
        ridge=0.1,
        data=Data(dim=DIM, powers=POWERS, test=1000),
        training=Training(steps=10_000, momentum=0.95, output_scale=30.0),
    )
    parts = [summarize(run_once(config))]
    fine = np.geomspace(config.samples[0], config.samples[-1], 30)
    for width in (*config.widths, None):
        spectrum = sphere_spectrum(NET, DIM, finite_width=width)
        error = learning_curve(spectrum, POWERS, fine, config.ridge).error
        parts.append(pd.DataFrame({"width": width or np.inf, "samples": fine, "line": error}))
    return pd.concat(parts)


def draw_curves_by_width(table: pd.DataFrame) -> Figure:
    """Learning curves at several widths, with their theory."""
    title = f"What a finite width costs (d = {DIM}, ridge 0.1, no noise)"
    figure, (axes,) = style.new_figure(size=(13, 6.5), title=title)
    groups = table.groupby("width")
    colours = [*style.ordered_colours(len(groups) - 1), style.text_colour()]
    for colour, (width, part) in zip(colours, groups, strict=True):
        theory, label = part.dropna(subset="line"), f"m = {width:g}".replace("inf", "∞")
        style.line(axes, theory.samples, theory.line, color=colour, thickness=0.7)
        errors = part.test_error, part.test_error_sem
        style.points(axes, part.samples, *errors, color=colour, label=label)
    style.log_log(axes, xlabel=SAMPLES, ylabel="Test error")
    style.legend(figure)
    bars = ERROR_BARS if table.trials.max() > 1 else "One trial."
    style.footnote(figure, f"Lines: theory. {bars} α = 30.")
    return figure


def overfitting(options: FigureOptions) -> pd.DataFrame:
    """Train only the readout on 100 digits, 20% mislabelled, at widths near P and far above."""
    config = SweepConfig(
        widths=(120, 1024),
        seeds=3,
        model=NET,
        data=Data("digits", train=100, test=900, flip=0.2),
        training=Training(
            steps=options.pick(10_000, 4000),
            momentum=0.95,
            relative_rate=1.0,
            trainable="readout",
            checkpoints=20,
        ),
    )
    names = ["train_loss", "test_error", "test_accuracy", "theory_test_error"]
    return _by_draw(run_once(options.sized(config)), names, ["width", "step"])


def draw_overfitting(table: pd.DataFrame) -> Figure:
    """Benign and harmful overfitting, on digits."""
    title = "Fitting wrong labels harms a narrow network far more (100 digits, 20% flipped)"
    figure, grid = style.new_figure(1, 3, (17, 6.2), title)
    names = "train_loss", "test_error", "test_accuracy"
    for index, (width, part) in enumerate(table.groupby("width")):
        series = style.series(index - 1 if index else 3)  # the narrowest is red
        for axes, name in zip(grid, names, strict=True):
            quartile_points(axes, part, "step", name, label=f"m = {width}", **series)
        style.line(grid[1], part.step, part.theory_test_error, color=series["color"], thickness=0.7)
    for axes, name in zip(grid, names, strict=True):
        axes.set(title=label_of(name), xlabel="Step")
        style.log_scale(axes, "x")
    grid[0].set_ylim(1e-5, 2)
    for axes in grid[:2]:
        style.log_scale(axes, "y")
    style.legend(figure)
    more = "Lines: theory, over all training sets; the seeds share one. Only the readout trains."
    quartile_note(figure, table, "seed", more)
    return figure


def ensemble_band(options: FigureOptions) -> pd.DataFrame:
    """Uncentred networks on six points of a sine, beside the Gaussian of infinite width."""
    net, grid, steps = MLP(activation="erf", b_std=0.5), np.linspace(-4, 4, 121), 1000
    task = Task(X[:, None], np.sin(2 * X), grid[:, None], np.sin(2 * grid))
    width, training = options.widths_or((512,))[-1], Training(steps, center=False, checkpoints=1)
    band = ensemble(net, task.x, task.y[:, 0], task.x_test, steps)
    parts = [
        pd.DataFrame({"x": X, "label": task.y[:, 0]}),
        pd.DataFrame({"x": grid, "mean": band.mean, "deviation": band.variance**0.5}),
    ]
    for seed in range(options.seeds_or(40, 12)):
        values = train(net, task, width, training, seed=seed).predictions.network[-1, :, 0]
        parts.append(pd.DataFrame({"x": grid, "seed": seed, "network": values}))
    return pd.concat(parts).assign(width=width)


def draw_ensemble_band(table: pd.DataFrame) -> Figure:
    """Trained networks inside the limit's band."""
    title = "The initial weights leave an uncertainty that the limit predicts"
    figure, (axes,) = style.new_figure(size=(13, 6.5), title=title)
    band, data, networks = (table.dropna(subset=name) for name in ("mean", "label", "network"))
    low, high = (band["mean"] + sign * 2 * band.deviation for sign in (-1, 1))
    label = "Infinite width:\n± 2 deviations"
    axes.fill_between(band.x, low, high, color=style.BLUE, alpha=0.25, linewidth=0, label=label)
    for _, one in networks.groupby("seed"):
        label = f"{networks.seed.nunique()} networks,\nm = {table.width.iloc[0]}"
        style.line(axes, one.x, one.network, color=style.ORANGE, thickness=0.25, label=label)
    axes.plot(band.x, band["mean"], color=style.BLUE, label="Its mean")
    style.points(axes, data.x, data.label, color=style.text_colour(), label="Training data")
    axes.set(xlabel="x", ylabel="f(x)")
    style.legend(figure)
    return figure
