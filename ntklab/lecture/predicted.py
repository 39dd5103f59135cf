"""The theory beside trained networks: in time, by width, under label noise, and as an ensemble.

The theory predicts the mean test error from the NTK's spectrum: `learning_curve` against the number
of examples P, and `training_curve` against the step. The "limit" is that of infinite width m. An
`output_scale` α makes the model α (f(w) - f(w₀)), and α = 30 keeps the networks lazy.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ntklab.analysis.summary import summarize
from ntklab.config import CurveConfig, Data, SweepConfig, Training
from ntklab.config.descriptions.mlp import MLP
from ntklab.config.variables import label_of
from ntklab.data.task import Task
from ntklab.kernels.spectrum import sphere_spectrum
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    activation_setting,
    depth_setting,
    dim_setting,
    number,
    seeds_setting,
    setting,
    several,
    steps_setting,
    whole,
    width_setting,
    widths_setting,
)
from ntklab.lecture.linearization import X  # six training inputs, between -2 and 2
from ntklab.lecture.tools import (
    quartile_note,
    quartile_points,
    quartiles,
    range_note,
    run_once,
)
from ntklab.networks.ensemble import ensemble
from ntklab.plots import style
from ntklab.plots.curve import ERROR_BARS
from ntklab.plots.theory import SAMPLES
from ntklab.theory.curves import learning_curve
from ntklab.theory.descent import training_curve
from ntklab.training.train import train

# POWERS is the mean square of the target on the sphere, in the harmonic degrees 0, 1 and 2.
NET, POWERS = MLP(depth=1), (0.0, 0.8, 0.2)
examples_setting = partial(
    setting, check=whole(20, 2000), meaning="The number of training examples P."
)


def _quartiles_of(run: xr.Dataset, names: list[str], by: list[str]) -> pd.DataFrame:
    """The median and the quartiles of these variables after step 0, for each value of `by`."""
    draws = run[names].isel(step=slice(1, None)).to_dataframe().reset_index()
    return quartiles(draws[[*by, *names]], by)


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(LectureFigure):
    """The error against training time under label noise, with its theory."""

    seconds = 150
    noise_vars: tuple[float, ...] = setting(
        (0.0, 0.25, 1.0),
        several(number(0, 100), most=5),
        "The variances σ² of the label noise.",
        rough=(0.0, 1.0),
    )
    examples: int = examples_setting(200)
    dim: int = dim_setting(20)
    steps: int = steps_setting(3000, rough=2000)
    width: int = width_setting(256)
    seeds: int = seeds_setting(7, rough=2)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(size=(13, 6.5))

    def compute(self) -> pd.DataFrame:
        """The test error by step and noise. Each seed has its own target, data and weights."""
        examples, rate = self.examples, 0.8 / self.examples
        config = SweepConfig(
            widths=(self.width,),
            seeds=1,
            model=NET,
            data=Data(dim=self.dim, train=examples, test=500, powers=POWERS),
            training=Training(self.steps, learning_rate=rate, output_scale=30.0, checkpoints=16),
            grid={"data.noise_var": self.noise_vars, "base_seed": range(self.seeds)},
        )
        parts = [_quartiles_of(run_once(config), ["test_error"], ["noise_var", "step"])]
        spectrum = sphere_spectrum(NET, self.dim, finite_width=self.width)
        theory_steps = np.unique(np.geomspace(1, self.steps, 90).round())
        for noise in self.noise_vars:
            curve = training_curve(spectrum, POWERS, examples, theory_steps, rate, noise_var=noise)
            line = pd.DataFrame(
                {"noise_var": noise, "step": theory_steps, "theory_error": curve.error}
            )
            parts.append(line.assign(best_step=curve.best_step, best_error=curve.best_error))
        return pd.concat(parts).assign(width=self.width)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,) = panels
        star = {"marker": "*", "size": 3, "fillstyle": "none", "color": style.text_colour()}
        for index, (noise, part) in enumerate(table.groupby("noise_var")):
            series, theory = style.series(index), part.dropna(subset="theory_error")
            style.line(axes, theory.step, theory.theory_error, color=series["color"], thickness=0.7)
            measured, series["label"] = part.dropna(subset="test_error"), f"σ² = {noise:g}"
            quartile_points(axes, measured, "step", "test_error", joined="none", **series)
            best = theory.iloc[0]
            style.points(axes, best.best_step, best.best_error, label="Best step", zorder=4, **star)
        style.log_log(axes, xlabel="Step", ylabel="Test error")
        noisy = table[table.noise_var > 0].groupby("noise_var").test_error
        title = "The test error in training"
        if len(noisy) and (noisy.last() > 1.1 * noisy.min()).all():
            title = "With noisy labels it pays to stop early"
        title += f" (d = {self.dim}, P = {self.examples}, m = {table.width.iloc[0]})"
        note = quartile_note(table, "trained network", "Lines: theory.")
        return Caption(title, note + range_note(self.dim))


@dataclass(frozen=True, kw_only=True)
class CurvesByWidth(LectureFigure):
    """Learning curves at several widths, with their theory."""

    seconds = 80
    widths: tuple[int, ...] = widths_setting((24, 64, 256), rough=(24, 256))
    dim: int = dim_setting(20)
    ridge: float = setting(0.1, number(0.01, 100), "The ridge.")
    seeds: int = seeds_setting(6, rough=3)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(size=(13, 6.5))

    def compute(self) -> pd.DataFrame:
        """Lazy networks' final errors, and in the column `line` the theory at each width."""
        config = CurveConfig(
            samples=(50, 200) if self.quick else (20, 50, 100, 200, 400),
            trials=self.seeds,
            widths=self.widths,
            ridge=self.ridge,
            data=Data(dim=self.dim, powers=POWERS, test=1000),
            training=Training(steps=10_000, momentum=0.95, output_scale=30.0),
        )
        parts = [summarize(run_once(config))]
        sizes = np.geomspace(config.samples[0], config.samples[-1], 30)
        for width in (*config.widths, None):
            spectrum = sphere_spectrum(NET, self.dim, finite_width=width)
            error = learning_curve(spectrum, POWERS, sizes, config.ridge).error
            parts.append(pd.DataFrame({"width": width or np.inf, "samples": sizes, "line": error}))
        return pd.concat(parts)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,), groups = panels, table.groupby("width")
        colours = [*style.ordered_colours(len(groups) - 1), style.text_colour()]
        for colour, (width, part) in zip(colours, groups, strict=True):
            theory, label = part.dropna(subset="line"), f"m = {width:g}".replace("inf", "∞")
            style.line(axes, theory.samples, theory.line, color=colour, thickness=0.7)
            errors = part.test_error, part.test_error_sem
            style.points(axes, part.samples, *errors, color=colour, label=label)
        style.log_log(axes, xlabel=SAMPLES, ylabel="Test error")
        last_by_width = groups.test_error.last()
        narrowest_is_worse = last_by_width.iloc[0] > 1.2 * last_by_width.iloc[-1]
        title = "What a finite width costs" if narrowest_is_worse else "Learning curves by width"
        bars = ERROR_BARS if table.trials.max() > 1 else "One trial."
        return Caption(
            f"{title} (d = {self.dim}, ridge {self.ridge:g}, no noise)",
            f"Lines: theory. {bars} α = 30.{range_note(self.dim)}",
        )


@dataclass(frozen=True, kw_only=True)
class Overfitting(LectureFigure):
    """Benign and harmful overfitting, on digits."""

    seconds = 80
    widths: tuple[int, ...] = widths_setting((120, 1024))
    examples: int = examples_setting(100, check=whole(20, 897))
    flip: float = setting(0.2, number(0, 0.9), "The chance that a training label is wrong.")
    steps: int = steps_setting(10_000, rough=4000)
    seeds: int = seeds_setting(3, rough=1)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 3, (17, 6.2))

    def compute(self) -> pd.DataFrame:
        """Train only the readout on mislabelled digits, by default at m near P and far above."""
        config = SweepConfig(
            widths=self.widths,
            seeds=self.seeds,
            model=NET,
            data=Data("digits", train=self.examples, test=900, flip=self.flip),
            training=Training(
                self.steps, momentum=0.95, relative_rate=1.0, trainable="readout", checkpoints=20
            ),
        )
        names = ["train_loss", "test_error", "test_accuracy", "theory_test_error"]
        return _quartiles_of(run_once(config), names, ["width", "step"])

    def _title(self, table: pd.DataFrame) -> str:
        """State the finding only if every width fits its labels, and the narrowest suffers most.

        Its test accuracy must fall from its peak by over 0.1, and over twice the widest's fall.
        """
        groups = table.groupby("width")
        lost = groups.test_accuracy.max() - groups.test_accuracy.last()
        all_fit = self.flip > 0 and groups.train_loss.last().max() < 0.02
        title = "Fitting digits with the readout"
        if all_fit and lost.iloc[0] > max(2 * lost.iloc[-1], 0.1):
            title = "Fitting wrong labels harms a narrow network far more"
        return f"{title} ({self.examples} digits, {self.flip:.0%} flipped)"

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        names = "train_loss", "test_error", "test_accuracy"
        for index, (width, part) in enumerate(table.groupby("width")):
            # The narrowest is red, which is series 3. The others take 0, 1, 2, 4, 5, … in turn.
            series = style.series(index - (index <= 3) if index else 3)
            for axes, name in zip(panels, names, strict=True):
                quartile_points(axes, part, "step", name, label=f"m = {width}", **series)
            theory = part.step, part.theory_test_error
            style.line(panels[1], *theory, color=series["color"], thickness=0.7)
        for axes, name in zip(panels, names, strict=True):
            axes.set(title=label_of(name), xlabel="Step")
            style.log_scale(axes, "x")
        panels[0].set_ylim(max(table.train_loss.min() / 2, 1e-5), 2)
        for axes in panels[:2]:
            style.log_scale(axes, "y")
        more = "Lines: theory, over training sets; the seeds share one. Only the readout trains."
        return Caption(self._title(table), quartile_note(table, "seed", more))


@dataclass(frozen=True, kw_only=True)
class EnsembleBand(LectureFigure):
    """Trained networks inside the limit's band."""

    seconds = 20
    depth: int = depth_setting(2)
    activation: str = activation_setting("erf")
    steps: int = steps_setting(1000)
    width: int = width_setting(512)
    seeds: int = seeds_setting(40, rough=12)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(size=(13, 6.5))

    def compute(self) -> pd.DataFrame:
        """Uncentred networks on six points of a sine, beside the Gaussian of infinite width."""
        net, grid = MLP(self.depth, self.activation, b_std=0.5), np.linspace(-4, 4, 121)
        task = Task(X[:, None], np.sin(2 * X), grid[:, None], np.sin(2 * grid))
        training = Training(self.steps, center=False, checkpoints=1)
        band = ensemble(net, task.x, task.y[:, 0], task.x_test, self.steps)
        parts = [
            pd.DataFrame({"x": X, "label": task.y[:, 0]}),
            pd.DataFrame({"x": grid, "mean": band.mean, "deviation": band.variance**0.5}),
        ]
        for seed in range(self.seeds):
            values = train(net, task, self.width, training, seed=seed).predictions.network[-1, :, 0]
            parts.append(pd.DataFrame({"x": grid, "seed": seed, "network": values}))
        return pd.concat(parts).assign(width=self.width)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,) = panels
        band, data, networks = (table.dropna(subset=name) for name in ("mean", "label", "network"))
        low, high = (band["mean"] + sign * 2 * band.deviation for sign in (-1, 1))
        label, count = "Infinite width:\n± 2 deviations", networks.seed.nunique()
        axes.fill_between(band.x, low, high, color=style.BLUE, alpha=0.25, linewidth=0, label=label)
        for _, one in networks.groupby("seed"):
            label = f"{count} network{'s' * (count > 1)},\nm = {table.width.iloc[0]}"
            style.line(axes, one.x, one.network, color=style.ORANGE, thickness=0.25, label=label)
        axes.plot(band.x, band["mean"], color=style.BLUE, label="The limit's mean")
        style.points(axes, data.x, data.label, color=style.text_colour(), label="Training data")
        axes.set(xlabel="x", ylabel="f(x)")
        both = networks[["x", "network"]].merge(band[["x", "mean", "deviation"]])
        distance = abs(both.network - both["mean"])
        spread_over_predicted = np.sqrt(np.mean(distance**2) / np.mean(both.deviation**2))
        share_in_band = np.mean(distance < 2 * both.deviation + 0.01)
        title = "Trained networks beside the infinitely wide ensemble"
        if count >= 8 and 0.7 < spread_over_predicted < 1.3 and share_in_band > 0.9:
            title = "The initial weights leave an uncertainty that the limit predicts"
        return Caption(title, f"Depth {self.depth}, {self.activation}, after {self.steps:,} steps.")
